"""What an encoder-decoder's decoder reads of the encoder: fixed for each sequence."""

from dataclasses import dataclass

import torch

from clikart_plugins.errors import CacheError
from clikart_trt.bundle.manifest import Manifest
from clikart_trt.bundle.signature import Input
from clikart_trt.cache.base import EncoderOutputs


@dataclass(frozen=True, eq=False)
class Encoded:
    length: int
    tensors: dict[str, torch.Tensor]


class EncoderInputs:
    def __init__(self, manifest: Manifest, dtype: torch.dtype, device: torch.device) -> None:
        self._inputs = manifest.signature.having(
            "cross_key", "cross_value", "encoder_states", "encoder_mask"
        )
        self._dtype, self._device = dtype, device
        ranges = [p.dims["encoder"] for p in manifest.profiles if "encoder" in p.dims]
        self._longest = max((high for _, _, high in ranges), default=None)

    def checked(self, given: EncoderOutputs | None) -> Encoded:
        """A copy of one sequence's tensors on the device. Its mask is all ones if left out."""
        given = given or {}
        if unknown := sorted(set(given) - {tensor.name for tensor in self._inputs}):
            raise CacheError(
                f"{unknown[0]!r} is not one of this model's encoder inputs, which are "
                f"{[tensor.name for tensor in self._inputs]}."
            )
        missing = [t.name for t in self._inputs if t.name not in given and t.role != "encoder_mask"]
        if missing:
            raise CacheError(
                "This model is an encoder-decoder, so each sequence needs its encoder's output: "
                f"cache.add_sequence(encoder={{name: tensor}}). Missing: {missing}."
            )
        if not given:
            return Encoded(0, {})
        tensors = {name: torch.as_tensor(value).detach() for name, value in given.items()}
        first = next(tensor for tensor in self._inputs if tensor.name in tensors)
        shape = tensors[first.name].shape
        length = shape[_axis(first)] if len(shape) == len(first.dims) else 1
        if not 1 <= length <= (self._longest or length):
            raise CacheError(
                f"The encoder's output has {length} positions, and this bundle takes 1 to "
                f"{self._longest}. Build it with a larger encoder length."
            )
        for tensor in self._inputs:
            wanted = (1, *(length if dim == "encoder" else dim for dim in tensor.dims[1:]))
            value = tensors.get(tensor.name, torch.ones(1, length))
            if value.shape != wanted:
                raise CacheError(f"{tensor.name} must be {wanted}, not {tuple(value.shape)}.")
            dtype = self._dtype if "cross" in tensor.role else getattr(torch, tensor.dtype)
            tensors[tensor.name] = value.to(self._device, dtype, copy=True)
        return Encoded(length, tensors)

    def batched(self, sequences: list[Encoded]) -> dict[str, torch.Tensor]:
        """Padded with zeros on the right, which the mask's own zeros then hide."""
        longest = max(encoded.length for encoded in sequences)
        batched = {}
        for tensor in self._inputs:
            parts, axis = [encoded.tensors[tensor.name] for encoded in sequences], _axis(tensor)
            shape = [len(parts), *parts[0].shape[1:]]
            shape[axis] = longest
            batched[tensor.name] = whole = parts[0].new_zeros(shape)
            for line, part in zip(whole.split(1), parts, strict=True):
                line.narrow(axis, 0, part.shape[axis]).copy_(part)
        return batched


def _axis(tensor: Input) -> int:
    return tensor.length_axis if "cross" in tensor.role else 1
