"""The inputs that a build measures and checks an encoder on."""

from collections.abc import Sequence

import numpy as np

from clikart_trt.bundle.signature import EncoderSignature
from clikart_trt.check.answers import EncoderInputs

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
