"""What a model's files say of how to generate: its end tokens and its sampling settings."""

from collections.abc import Iterable
from typing import Any

from clikart_builder.model_files import SourceError
from clikart_trt.generation.params import RequestError, SamplingParams

_SAME_NAME = "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty"
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_OUR_NAMES = {name: name for name in (*_SAME_NAME.split(), *_SUPPRESSED)}
_OUR_NAMES |= {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}


def end_tokens(name: str, configs: Iterable[dict[str, Any] | None]) -> tuple[int, ...]:
    """Every one that any of the configs names."""
    found: list[int] = []
    for config in filter(None, configs):
        stated = config.get("eos_token_id")
        tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
        if not all(type(token) is int for token in tokens):
            raise SourceError(f"The eos_token_id of {name} must be token ids, not {stated!r}.")
        found += tokens
    return tuple(dict.fromkeys(found))


def sampling_defaults(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """The settings of `generation_config.json`, by the names of `SamplingParams`."""
    defaults = {}
    for theirs, ours in _OUR_NAMES.items():
        if (value := config.get(theirs)) is not None:
            try:
                SamplingParams(**{ours: value})
            except RequestError as error:
                cause = str(error).replace(ours, theirs, 1)
                raise SourceError(f"In the generation_config.json of {name}, {cause}") from None
            defaults[ours] = value
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def encoder_decoder_settings(config: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    """`generation`, with what transformers takes for an encoder-decoder where it is silent.

    A transcript or a translation is not drawn at random, and older models have only a `config`.
    """
    settings = generation or {name: config.get(name) for name in (*_SUPPRESSED, "bad_words_ids")}
    words = settings.get("bad_words_ids")
    if isinstance(words, list) and isinstance(settings.get("suppress_tokens"), list | None):
        single = [word[0] for word in words if isinstance(word, list) and len(word) == 1]
        settings = settings | {"suppress_tokens": (settings.get("suppress_tokens") or []) + single}
    return {"do_sample": False} | settings


def start_tokens(name: str, config: dict[str, Any], generation: dict[str, Any]) -> list[int]:
    """What an encoder-decoder's decoder begins with: its start token, and those forced after it."""
    stated = {
        key: value for c in (config, generation) for key, value in c.items() if value is not None
    }
    tokens: list[Any] = [stated.get("decoder_start_token_id", stated.get("bos_token_id"))]
    try:
        forced = dict((generation or config).get("forced_decoder_ids") or ())
    except (TypeError, ValueError):
        raise SourceError(
            f"The forced_decoder_ids of {name} must be [position, id] pairs."
        ) from None
    forced.setdefault(1, stated.get("forced_bos_token_id"))
    while forced.get(len(tokens)) is not None:
        tokens.append(forced[len(tokens)])
    if tokens[0] is None:
        return []
    if not all(type(token) is int for token in tokens):
        raise SourceError(f"The decoder of {name} must start with token ids, not {tokens!r}.")
    return tokens
