"""Compares the graph with its `config.json`, since exporters drop things without a word."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clikart_builder.decoder.load import Decoder
from clikart_builder.layouts.survey import past_limit_error
from clikart_builder.model_files import first_line
from clikart_builder.options import Follow
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops import AnyOp, AttentionParams

# Of transformers' layer types.
_SLIDING = ("sliding_attention", "hybrid_sliding")
_WITHOUT_KEYS = ("conv", "linear_attention", "mamba", "mlp", "moe")


class Disagreement(ClikartError):
    """The graph and its config describe different attention."""


def declared_limit(config: dict[str, Any]) -> int | None:
    """The longest sequence that the model was trained for."""
    names = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
    return next(filter(None, map(config.get, names)), None)


def reconcile(
    ops: Sequence[AnyOp], decoder: Decoder, max_seq_len: int, follow: Follow | None
) -> tuple[AnyOp, ...]:
    """The ops to build: the graph's, or on request the config's. Unasked, they must agree."""
    if follow == "graph":
        return tuple(ops)
    config = decoder.config
    if not decoder.long_rope:
        _check_rotary(config, max_seq_len)
    if follow is None and not decoder.files:  # Our own export, which is compared with transformers.
        return tuple(ops)
    layers = [op for op in ops if isinstance(op, AttentionParams) and op.causal]
    declared = list(layers)
    for index, window in enumerate(_windows(config, layers, max_seq_len)):
        declared[index] = replace(declared[index], window=window)
    if "attn_logit_softcapping" in config:
        softcap = config["attn_logit_softcapping"] or None
        declared = [replace(layer, softcap=softcap and float(softcap)) for layer in declared]
    for index, (found, wanted) in enumerate(zip(layers, declared, strict=True)):
        if follow is None and found != wanted:
            what = "window" if found.window != wanted.window else "softcap"
            raise Disagreement(
                f"In layer {index} the graph has {_words(found, what)}, but config.json declares "
                f"{_words(wanted, what)}: the exporter probably dropped it. Pass `--follow config` "
                "to build the model as it was trained, or `--follow graph` to build the file as is."
            )
    return tuple(
        declared.pop(0) if isinstance(op, AttentionParams) and op.causal else op for op in ops
    )


def _words(layer: AttentionParams, what: str) -> str:
    value = getattr(layer, what)
    return f"no attention {what}" if value is None else f"an attention {what} of {value:g}"


def _windows(
    config: dict[str, Any], layers: Sequence[AttentionParams], max_seq_len: int
) -> list[int | None]:
    """Each layer's declared window within the built range. Empty where the config is silent."""
    window = config.get("sliding_window")
    if not isinstance(window, int) or window <= 0 or config.get("use_sliding_window") is False:
        return []
    if window >= max_seq_len:
        return []
    kinds = config.get("layer_types")
    if kinds is None:
        if any(layer.window == window for layer in layers):
            return []
        kinds = _default_layer_types(config) or ["sliding_attention"] * len(layers)
    pairs = zip((kind for kind in kinds if kind not in _WITHOUT_KEYS), layers, strict=False)
    return [
        window if kind in _SLIDING else layer.window if layer.chunked else None
        for kind, layer in pairs
    ]


def _default_layer_types(config: dict[str, Any]) -> list[str] | None:
    """Older configs leave the pattern of windowed layers to the model's class."""
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        return None
    try:
        return getattr(CONFIG_MAPPING[config["model_type"]].from_dict(config), "layer_types", None)
    except Exception as error:  # its validators raise errors of several kinds
        raise ClikartError(f"The model's config.json is wrong: {first_line(error)}.") from error


def _check_rotary(config: dict[str, Any], max_seq_len: int) -> None:
    """A traced export keeps only the branch it saw of a rotary that switches with the length."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type", "default")
    original = "original_max_position_embeddings"
    switch = {
        "longrope": config.get(original) or rope.get(original),
        "dynamic": config.get("max_position_embeddings"),
    }.get("longrope" if kind == "su" else kind)
    if switch and switch < max_seq_len:
        raise past_limit_error(
            f"config.json declares {kind} rotary, which changes past {switch} positions, but the "
            "graph's rotary never changes. `--follow graph` builds the file as it is.",
            switch,
        )
