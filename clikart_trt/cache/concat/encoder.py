"""What an encoder-decoder's decoder reads of the encoder, for a rectangular batch."""

from collections.abc import Sequence

import torch

from clikart_trt.bundle.signature import Input
from clikart_trt.cache.encoder import Encoded, encoder_axis


def batched(
    inputs: Sequence[Input], sequences: list[Encoded], dtype: torch.dtype, device: torch.device
) -> dict[str, torch.Tensor]:
    """Padded with zeros on the right, which the mask's zeros then hide. `dtype` is the keys'."""
    longest = max(encoded.length for encoded in sequences)
    tensors = {}
    for tensor in inputs:
        parts, axis = [encoded.tensors[tensor.name] for encoded in sequences], encoder_axis(tensor)
        shape = [len(parts), *parts[0].shape[1:]]
        shape[axis] = longest
        own = dtype if "cross" in tensor.role else getattr(torch, tensor.dtype)
        tensors[tensor.name] = whole = torch.zeros(shape, dtype=own, device=device)
        for line, part in zip(whole.split(1), parts, strict=True):
            line.narrow(axis, 0, part.shape[axis]).copy_(part)
    return tensors
