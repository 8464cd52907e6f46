"""Divides a request between an encoder-decoder's encoder and its decoder."""

from collections.abc import Mapping
from typing import Any

from clikart_plugins.errors import CacheError
from clikart_trt.cache.encoder import EncoderInput, EncoderInputs
from clikart_trt.generation.params import RequestError
from clikart_trt.generation.prompts import Prompt, PromptEncoder


def split_prompt(
    prompt: Prompt,
    given: Mapping[str, Any] | None,
    inputs: EncoderInputs,
    prompts: PromptEncoder,
    longest: int,
) -> tuple[Prompt, EncoderInput | None]:
    """The decoder's prompt, and the encoder's checked input. None for a model with no encoder.

    `longest` is the most tokens of the decoder.
    """
    own = inputs.signature
    if own is None and bool(given) != bool(inputs.inputs):
        raise RequestError("Encoder-decoders, and only they, need `encoder` inputs.", "prompt")
    if own is not None and given is None:
        if own.vocab is None:
            raise RequestError(
                f"This model's encoder takes {own.name}, and no text. Pass "
                f"encoders=[{{{own.name!r}: array}}] to `generate`.",
                "prompt",
            )
        given, prompt = {own.name: prompts.encode(prompt, own.vocab, own.shapes.max[-1])}, ""
    if own is not None and isinstance(prompt, str):
        # The tokenizer's own special tokens are for the encoder, or would end the text.
        ids = prompts.encode_bare(prompt, longest)
        prompt = ids if own.start and own.start[0] in ids else [*own.start, *ids]
    try:
        source = inputs.checked(given)
    except CacheError as error:
        raise RequestError(str(error), "prompt") from None
    return prompt, source
