"""What a sequence of an encoder-decoder is given, and the decoder's inputs that come of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import torch

from clikart_plugins.errors import CacheError
from clikart_plugins.state import LayerSpec, Spec
from clikart_trt.bundle.signature import EncoderSignature, Input, Role
from clikart_trt.cache.snapshot import LayerSnapshot

Tensors = dict[str, torch.Tensor]
MASK = "attention_mask"
"""What tokenizers and feature extractors call the mask that they return beside their result."""
_ROLES: tuple[Role, ...] = ("cross_key", "cross_value", "encoder_states", "encoder_mask")


class Encoder(NamedTuple):
    """A bundle's own encoder."""

    signature: EncoderSignature
    run: Callable[[torch.Tensor], Tensors]
    """From one sequence's input to new tensors, under the decoder's input names."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """What the decoder reads of one sequence's encoder, by input name, with a batch size of 1."""

    length: int
    tensors: Tensors


@dataclass(eq=False)
class EncoderInput:
    """One sequence's checked input: the encoder's own, or what an encoder elsewhere made of it."""

    given: torch.Tensor | Encoded
    length: int | None
    """The encoder's positions, once they are known."""
    encoded: Callable[[], Encoded | None] = field(default=lambda: None)
    """The encoder's result, while some sequence holds it."""

    @property
    def tokens(self) -> int:
        """How many the encoder reads, if it takes text."""
        given = self.given
        return 0 if isinstance(given, Encoded) or given.is_floating_point() else given.numel()

    @cached_property
    def digest(self) -> bytes:
        digest, given = sha256(), self.given
        for name, tensor in given.tensors.items() if isinstance(given, Encoded) else [("", given)]:
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EncoderInput) and self.digest == other.digest


def salted(root: bytes, source: EncoderInput | None) -> bytes:
    """A decoder's keys follow from its encoder's, so equal tokens alone make no common prefix."""
    return root if source is None else sha256(root + source.digest).digest()


class EncoderInputs:
    """Checks and encodes the `encoder` argument of a model's sequences."""

    def __init__(
        self, inputs: Sequence[Input], longest: int | None, encoder: Encoder | None = None
    ) -> None:
        """`inputs` are the decoder's, and `longest` is the most positions that it takes."""
        self.inputs = [tensor for tensor in inputs if tensor.role in _ROLES]
        self._longest, self.encoder = longest, encoder
        self.signature = encoder.signature if encoder else None

    @classmethod
    def of_layers(cls, layers: Sequence[Spec]) -> EncoderInputs:
        """For a cache with no model: `cross.N.key` and `cross.N.value` of its Nth cross layer."""
        cross = [spec for spec in layers if isinstance(spec, LayerSpec) and spec.encoder_len]
        inputs = [
            Input(
                name=f"cross.{index}.{role.removeprefix('cross_')}",
                role=role,
                dtype="float32",
                dims=("batch", spec.kv_heads, "encoder", spec.head_dim),
                layer=index,
            )
            for index, spec in enumerate(cross)
            for role in _ROLES[:2]
        ]
        return cls(inputs, min((spec.encoder_len or 0 for spec in cross), default=None))

    def checked(self, given: Mapping[str, Any] | EncoderInput | None) -> EncoderInput | None:
        """A copy, or None for a model with no encoder. Any thread may call it."""
        if isinstance(given, EncoderInput):
            return given
        if not isinstance(given, Mapping | None):
            raise CacheError(
                f"Encoder inputs are a dict of tensors by name, not a {type(given).__name__}."
            )
        if not self.inputs:
            if given:
                raise CacheError("This model is no encoder-decoder, so it takes no encoder inputs.")
            return None
        tensors = {name: _tensor(name, value) for name, value in (given or {}).items()}
        own = self.signature
        if own and not any(t.name in tensors for t in self.inputs if t.role != "encoder_mask"):
            return EncoderInput(_own_input(own, tensors), own.fixed_length)
        encoded = self._encoded(tensors)
        copies = {name: tensor.clone() for name, tensor in encoded.tensors.items()}
        return EncoderInput(Encoded(encoded.length, copies), encoded.length)

    def blank(self) -> EncoderInput | None:
        """One position of zeros, for a sequence whose results do not matter."""
        tensors = {}
        for tensor in self.inputs:
            shape = [1 if isinstance(dim, str) else dim for dim in tensor.dims]
            shape[encoder_axis(tensor)] = 1
            tensors[tensor.name] = torch.full(shape, float(tensor.role == "encoder_mask"))
        return EncoderInput(Encoded(1, tensors), 1) if tensors else None

    def encode(self, source: EncoderInput) -> Encoded:
        """Runs the encoder if it must, on the current stream."""
        if isinstance(source.given, Encoded):
            return source.given
        if (encoded := source.encoded()) is None:
            assert self.encoder is not None
            encoded = self._encoded(self.encoder.run(source.given))
            source.length, source.encoded = encoded.length, weakref.ref(encoded)
        return encoded

    def by_layer(self, encoded: Encoded, specs: Sequence[LayerSpec]) -> list[LayerSnapshot]:
        """The keys and values of the cross layers `specs`, without the masked positions."""
        masks = [encoded.tensors[t.name][0] for t in self.inputs if t.role == "encoder_mask"]
        kept = slice(None) if not masks or masks[0].all() else masks[0].cpu() != 0
        parts = {}
        for tensor in (tensor for tensor in self.inputs if tensor.layer is not None):
            rows = encoded.tensors[tensor.name].movedim(tensor.length_axis, -2)
            parts[tensor.role, tensor.layer] = rows.flatten(0, -3)[:, kept]
        return [
            LayerSnapshot.of(0, parts["cross_key", index], parts["cross_value", index], spec)
            for index, spec in enumerate(specs)
        ]

    def _encoded(self, tensors: Tensors) -> Encoded:
        """The mask is all ones if left out."""
        names = [tensor.name for tensor in self.inputs]
        if unknown := sorted(set(tensors) - set(names)):
            raise CacheError(
                f"{unknown[0]!r} is not one of this model's encoder inputs, which are {names}."
            )
        missing = [t for t in self.inputs if t.name not in tensors and t.role != "encoder_mask"]
        if missing:
            raise CacheError(
                "This model is an encoder-decoder, so each sequence needs its encoder's output: "
                "cache.add_sequence(encoder={name: tensor}). "
                f"Missing: {[tensor.name for tensor in missing]}."
            )
        first = next(tensor for tensor in self.inputs if tensor.name in tensors)
        shape = tensors[first.name].shape
        length = shape[encoder_axis(first)] if len(shape) == len(first.dims) else 1
        if not 1 <= length <= (self._longest or length):
            raise CacheError(
                f"The encoder's output has {length} positions, and this bundle takes 1 to "
                f"{self._longest}. Build it with a larger encoder length."
            )
        found = {}
        for tensor in self.inputs:
            wanted = (1, *(length if dim == "encoder" else dim for dim in tensor.dims[1:]))
            value = found[tensor.name] = tensors.get(tensor.name, torch.ones(1, length))
            if value.shape != wanted:
                raise CacheError(f"{tensor.name} must be {wanted}, not {tuple(value.shape)}.")
            if tensor.role == "encoder_mask" and not value.any():
                raise CacheError(f"{tensor.name} hides all of the encoder's output.")
        return Encoded(length, found)


def encoder_axis(tensor: Input) -> int:
    return tensor.length_axis if "cross" in tensor.role else 1


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise CacheError(f"The encoder input {name!r} must be an array of numbers.") from None


def _own_input(signature: EncoderSignature, tensors: Tensors) -> torch.Tensor:
    """On the host, with its batch axis and without its padding."""
    name, shapes = signature.name, signature.shapes
    if unknown := sorted(set(tensors) - {name, MASK}):
        raise CacheError(f"{unknown[0]!r} is not this model's encoder input, which is {name!r}.")
    if name not in tensors:
        raise CacheError(
            f"This model is an encoder-decoder, so each sequence needs its encoder's input: "
            f"{{{name!r}: array}}."
        )
    value, axis = tensors[name].cpu(), signature.length_axis
    value = value[None] if value.ndim == len(shapes.max) - 1 else value
    if MASK in tensors and axis is not None and value.ndim == len(shapes.max):
        real = tensors[MASK].cpu().flatten() != 0
        if len(real) != value.shape[axis] or not real[: real.sum()].all():
            raise CacheError(f"{MASK} must be as long as {name}, with any padding on the right.")
        value = value.narrow(axis, 0, int(real.sum()))
    if not shapes.admits(tuple(value.shape)):
        ranges = zip(shapes.min, shapes.max, strict=True)
        sizes = (f"{low}" if low == high else f"{low} to {high}" for low, high in ranges)
        long = axis is not None and value.ndim > axis and value.shape[axis] > shapes.max[axis]
        fix = " Shorten it, or build with a larger --encoder-len." if long else ""
        raise CacheError(
            f"One sequence's {name} must have the shape [{', '.join(sizes)}], "
            f"not {list(value.shape)}.{fix}"
        )
    if signature.vocab is not None:
        if value.is_floating_point() or not 0 <= value.min() <= value.max() < signature.vocab:
            raise CacheError(f"{name} must be token ids, from 0 to {signature.vocab - 1}.")
    elif not value.is_floating_point() or not value.float().isfinite().all():
        raise CacheError(f"{name} must be finite floats.")
    return value.to(getattr(torch, signature.dtype), copy=True).contiguous()
