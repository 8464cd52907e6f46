"""The inputs that a build measures and checks an encoder-decoder on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clikart_trt.bundle.signature import EncoderSignature
from clikart_trt.check.answers import EncoderInputs, Sequences

_TOKENS = (90, 23)
"""Each ends inside a block."""


def sample_inputs(signature: EncoderSignature, text: Sequence[int]) -> list[EncoderInputs]:
    """Two that differ, also in length if they can. `text` is tokenized prose, or empty."""
    rng, samples = np.random.default_rng(0), list[EncoderInputs]()
    shapes, axis = signature.shapes, signature.length_axis
    for index, tokens in enumerate(_TOKENS):
        shape = list(shapes.max)
        if axis is not None:
            wanted = tokens if signature.vocab else shapes.max[axis] // (2 + 3 * index)
            shape[axis] = min(max(wanted, shapes.min[axis]), shapes.max[axis])
        if signature.vocab:
            array = (signature.vocab ** rng.random(shape) - 1).astype(int)
            own = [token for token in text if token < signature.vocab]
            # A tokenizer begins and ends each text with special tokens, which hold the outliers.
            head = own[:-1][: 1 if index else array.size - 1]
            array[0, : len(head)] = head
            array[0, -1] = own[-1] if own else array[0, -1]
        else:
            array = 0.5 * rng.standard_normal(shape)
            if index:  # Silence, which pads most clips, is as flat and as low as this.
                array[..., shape[-1] // 4 :] = -0.7
        samples.append({signature.name: array.astype(signature.dtype)})
    return samples


def padding_token(config: dict[str, Any]) -> int | None:
    """The decoder's."""
    own = config.get("decoder") if isinstance(config.get("decoder"), dict) else None
    found = (own or config).get("pad_token_id")
    return found if isinstance(found, int) else None


def without_padding(tokens: Sequence[int], padding: int | None) -> list[int]:
    """Some decoders skip padding as they count a step's positions, but not in their past. Then even
    their own answer depends on where the steps are cut, and no check can hold them to it."""
    return [token + (2 if token < 2 else -2) if token == padding else token for token in tokens]


def decoder_samples(sequences: Sequences, encoder: EncoderSignature | None) -> list[list[int]]:
    """`sequences`, made fit to check an encoder-decoder: the first two get different samples."""
    listed = list(map(list, sequences))
    if encoder is None:
        return listed
    for tokens in listed[1:2]:
        tokens[0] = 1 - listed[0][0] % 2
    return [without_padding(tokens, encoder.padding) for tokens in listed]
