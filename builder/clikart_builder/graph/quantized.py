"""The one description of a quantized weight. Every format is read into it.

In a graph it is a float32 constant, so the passes and the oracles see the dequantized model. Only
`precision/quantized/`, and ops that own their weights, look at how it is stored.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import FLOAT

Element = Literal["int4", "int8", "fp8", "fp4"]
"""fp8 is E4M3 and fp4 is E2M1. Integers of fewer bits are held in the next size."""
ELEMENTS: dict[Element, ir.DataType] = {
    "int4": ir.DataType.INT4,
    "int8": ir.DataType.INT8,
    "fp8": ir.DataType.FLOAT8E4M3FN,
    "fp4": ir.DataType.FLOAT4E2M1,
}
Read = Callable[[], np.ndarray]
"""Gives an array anew each time, so that a weight holds no memory."""

# A small float's bits, moved into a float16's places, give its value over a power of two.
_AS_HALF = {"fp8": (0x7F, 7, 8, 2.0**8), "fp4": (0x07, 9, 12, 2.0**14)}
"""The mask of the magnitude, its shift, the sign's shift, and that power."""
_AT_ONCE = 1 << 18
"""Elements. Their intermediate forms stay in the processor's cache."""


@dataclass(frozen=True)
class Activations:
    """How a checkpoint quantizes the input of a weight's product."""

    element: Element
    scale: float | None = None
    """Of the whole tensor, or for fp4 of its blocks' scales. None if it is found at run time."""
    block: int | None = None
    """The inputs that share a scale found at run time. None for a whole token."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized:
    """A weight `[..., N, K]`, for N outputs and K inputs. Leading axes count experts.

    weight[n, order[k]] = (codes[n, k] - zeros[b]) * scales[b] * factor * input_factors[order[k]],
    where b = (n // block[0], k // block[1]). The last block of each axis may be short.
    """

    element: Element
    shape: tuple[int, ...]
    block: tuple[int, int]
    codes: Read
    """`[..., N, K]`, one to a byte: signed int8 for integers, and the bits as uint8 for floats."""
    scales: Read
    """`[..., *grid]`, of any sign and any float type."""
    scale_type: ir.DataType = FLOAT
    """A type that holds `scales` exactly: FLOAT8E4M3FN in NVFP4, and FLOAT8E8M0 in MXFP4."""
    zeros: Read | None = None
    """Like `scales`, of any number type. None if all are 0."""
    factor: float = 1.0
    order: Read | None = None
    """`[K]`, for groups in activation order."""
    input_factors: Read | None = None
    """`[K]`, by which AWQ multiplies the input."""
    activations: Activations | None = None

    @property
    def grid(self) -> tuple[int, int]:
        """The number of blocks along N and along K."""
        return -(-self.shape[-2] // self.block[0]), -(-self.shape[-1] // self.block[1])

    @property
    def nbytes(self) -> int:
        """About what it takes in an engine."""
        per_block = min(self.scale_type.itemsize, 2) * (1 if self.zeros is None else 2)
        each = ELEMENTS[self.element].itemsize + per_block / (self.block[0] * self.block[1])
        return int(np.prod(self.shape) * each)

    def full_scales(self) -> np.ndarray:
        """`scales` times `factor`, in float32."""
        return self.scales().astype(np.float32) * np.float32(self.factor)

    def packed(self) -> np.ndarray:
        """The codes as uint8, two's complement. 4-bit ones go two to a byte, the first low."""
        codes = self.codes().view(np.uint8)
        return pack_nibbles(codes) if ELEMENTS[self.element].bitwidth == 4 else codes

    def swapped(self) -> "Quantized":
        """A weight with no `order` or `input_factors`, with its outputs taken for its inputs."""
        zeros = self.zeros
        return replace(
            self,
            shape=(*self.shape[:-2], *self.shape[:-3:-1]),
            block=self.block[::-1],
            codes=lambda: transpose(self.codes()),
            scales=lambda: self.scales().mT,
            zeros=(lambda: zeros().mT) if zeros else None,
        )

    def dequantize(self) -> np.ndarray:
        """float32 `[..., N, K]`."""
        rows, width = self.shape[-2:]
        codes, scales = self.codes().reshape(-1, width), self.full_scales()
        scales = scales.reshape(-1, self.grid[1])
        zeros = self.zeros().astype(np.float32).reshape(scales.shape) if self.zeros else None
        every = np.arange(len(codes))
        block_row = every // rows * self.grid[0] + every % rows // self.block[0]
        places = np.argsort(self.order()) if self.order else None
        weight, step = np.empty(codes.shape, np.float32), max(1, _AT_ONCE // width)

        def fill(start: int) -> None:
            part, picked = weight[start : start + step], block_row[start : start + step]
            if self.element in _AS_HALF:
                mask, shift, sign_shift, power = _AS_HALF[self.element]
                bits = codes[start : start + step].astype(np.uint16)
                halves = (bits & mask) << shift | (bits & mask + 1) << sign_shift
                torch.from_numpy(part).copy_(torch.from_numpy(halves.view(np.float16))).mul_(power)
            else:
                part[:] = codes[start : start + step]
            if zeros is not None:
                self._by_block(np.subtract, part, zeros[picked])
            self._by_block(np.multiply, part, scales[picked])
            if places is not None:
                part[:] = part.take(places, axis=1)

        starts = range(0, len(codes), step)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list((threads.map if len(starts) > 8 else map)(fill, starts))
        if self.input_factors:
            weight *= self.input_factors().astype(np.float32)
        return weight.reshape(self.shape)

    def _by_block(self, apply: np.ufunc, part: np.ndarray, per_block: np.ndarray) -> None:
        whole = part.shape[1] // self.block[1]
        blocks = part[:, : whole * self.block[1]].reshape(len(part), whole, self.block[1])
        apply(blocks, per_block[:, :whole, None], out=blocks)
        if whole < self.grid[1]:
            rest = part[:, whole * self.block[1] :]
            apply(rest, per_block[:, whole:], out=rest)


class Dequantized(ir.LazyTensor):
    """A quantized weight as a float32 constant: `[..., N, K]`, or `[..., K, N]` if `transposed`."""

    def __init__(self, weight: Quantized, *, transposed: bool = False) -> None:
        self.weight, self.transposed = weight, transposed
        *experts, n, k = weight.shape

        def read() -> ir.Tensor:
            array = weight.dequantize()
            return ir.Tensor(transpose(array) if transposed else array)

        super().__init__(read, FLOAT, ir.Shape([*experts, *((k, n) if transposed else (n, k))]))


def transpose(array: np.ndarray) -> np.ndarray:
    """The last two axes, in a new array. torch is several times faster at this than NumPy."""
    bits = array.view(f"i{array.itemsize}")
    flipped = torch.from_numpy(bits if bits.flags.writeable else bits.copy()).mT.contiguous()
    return flipped.numpy().view(array.dtype)


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """`[..., 2n]` to `[..., n]` uint8, the first in the low bits."""
    pairs = np.ascontiguousarray(codes).view("<u2")
    packed = np.empty(pairs.shape, np.uint8)
    for start in range(0, pairs.size, _AT_ONCE):
        part = pairs.reshape(-1)[start : start + _AT_ONCE] & np.uint16(0x0F0F)
        packed.reshape(-1)[start : start + _AT_ONCE] = part | part >> 4
    return packed


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Reads the last axis as a stream of `bits`-bit numbers, the first lowest, into uint8."""
    raw = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return raw
    if bits == 4:
        pairs = raw.astype("<u2")
        for start in range(0, pairs.size, _AT_ONCE):
            part = pairs.reshape(-1)[start : start + _AT_ONCE]
            part |= part << 4
            part &= 0x0F0F
        return pairs.view(np.uint8)
    stream = np.unpackbits(raw, axis=-1, bitorder="little")
    stream = stream[..., : stream.shape[-1] // bits * bits].reshape(*raw.shape[:-1], -1, bits)
    return np.packbits(stream, axis=-1, bitorder="little")[..., 0]


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 codes whose zero is in the middle of their range, as int8.

    It consumes those of under 8 bits, which come from `unpack`.
    """
    return np.subtract(codes, 1 << bits - 1, out=codes if bits < 8 else None).view(np.int8)


def column_order(groups: np.ndarray, size: int) -> np.ndarray | None:
    """`Quantized.order` from each input's group. None if the groups lie side by side already."""
    order, regular = np.argsort(groups, kind="stable"), np.arange(len(groups)) // size
    if not np.array_equal(groups[order], regular):
        raise ValueError(f"a g_idx whose groups do not have {size} inputs each")
    return None if np.array_equal(groups, regular) else order
