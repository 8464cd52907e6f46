"""Quantized weights as onnxruntime's CPU kernels take them."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, derived, op
from clikart_builder.graph.quantized import ELEMENTS, Element, Quantized, pack_nibbles, transpose
from clikart_builder.precision.quantized.blocks import in_blocks, regroup, stored
from clikart_builder.precision.quantized.restate import Operand

ORT_DOMAIN = "com.microsoft"
INT8_PRODUCTS = 4
"""The `accuracy_level` at which MatMulNBits quantizes each block of its input."""
_FLOAT_PRODUCTS = 1
_BLOCKS = (16, 32, 64, 128, 256)
_UINT8 = ir.DataType.UINT8
_TWICE_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


@dataclass
class CpuWriter:
    activations: bool
    """Whether to quantize them, where the source asks for int8."""
    quantized: set[Element] = field(default_factory=set)
    """The types that activations were quantized to, so far."""

    def product(self, x: Operand, weight: Quantized) -> ir.Value:
        if weight.element == "fp4":
            weight = _as_int8(weight)
        if weight.element == "fp8" or not _has_whole_zeros(weight):
            x, weight = regroup(x, weight, [min(weight.block[1], weight.shape[1])])
            return op.MatMul(x.value, _expanded_at_load(weight))
        x, weight = regroup(x, weight, _BLOCKS)
        if self.activations and weight.activations and weight.activations.element == "int8":
            self.quantized.add("int8")
            return _product(x, weight, INT8_PRODUCTS)
        if weight.element == "int4":
            return _product(x, weight, _FLOAT_PRODUCTS)
        # With float products onnxruntime expands 8-bit weights in each step, which takes 12 times
        # as long for one token as two 4-bit products do.
        return op.Add(*(_product(x, _half(weight, shift), _FLOAT_PRODUCTS) for shift in (4, 0)))

    def joins(self, weight: Quantized) -> bool:
        return False

    def lookup(self, ids: ir.Value, weight: Quantized) -> ir.Value | None:
        width, bits = weight.shape[1], ELEMENTS[weight.element].bitwidth
        group = min(weight.block[1], width)
        sizes = [size for size in _BLOCKS if not group % size and not width % size]
        plain = "int" in weight.element and not (weight.order or weight.input_factors)
        if not (plain and sizes and _has_whole_zeros(weight)):
            return None
        weight = in_blocks(weight, sizes)[0]
        codes, *rest = _operands(weight, [weight.shape[0], width * bits // 8])
        how = {"bits": bits, "block_size": weight.block[1], "gather_axis": 0, "quantize_axis": 1}
        return op.GatherBlockQuantized(codes, ids, *rest, domain=ORT_DOMAIN, **how)


def loaded_bytes(tensor: ir.TensorProtocol) -> int:
    """What a constant of the graph takes once it is loaded. FP8 is expanded then."""
    return 4 * tensor.size if tensor.dtype == ELEMENTS["fp8"] else tensor.nbytes


def _product(x: Operand, weight: Quantized, accuracy_level: int) -> ir.Value:
    (n, k), bits, size = weight.shape, ELEMENTS[weight.element].bitwidth, weight.block[1]
    how = {"K": k, "N": n, "bits": bits, "block_size": size, "accuracy_level": accuracy_level}
    operands = _operands(weight, [n, weight.grid[1], size * bits // 8])
    return op.MatMulNBits(x.value, *operands, domain=ORT_DOMAIN, **how)


def _half(weight: Quantized, shift: int) -> Quantized:
    """The high or the low four bits of int8 codes, and of their zero points."""

    def bits(numbers: np.ndarray) -> np.ndarray:
        return numbers >> 4 if shift else (numbers & 15) - 8

    zeros = weight.zeros or (None if shift else partial(np.zeros, weight.grid))
    return replace(
        weight,
        element="int4",
        codes=lambda: bits(weight.codes()),
        zeros=(lambda: bits(zeros().astype(np.int8))) if zeros else None,
        factor=weight.factor * (1 << shift),
    )


def _operands(weight: Quantized, shape: list[int]) -> list[ir.TensorProtocol]:
    """Unsigned codes, scales and zero points."""
    bits, (n, blocks) = ELEMENTS[weight.element].bitwidth, weight.grid
    middle = np.uint8(0x88 if bits == 4 else 0x80)

    def zeros() -> np.ndarray:
        assert weight.zeros is not None
        signed = weight.zeros().astype(np.int8)
        if bits == 4:
            return pack_nibbles(np.pad(signed, ((0, 0), (0, blocks % 2)))) ^ middle
        return signed.view(np.uint8) ^ middle

    return [
        stored(lambda: weight.packed() ^ middle, _UINT8, shape),
        derived(weight.full_scales, FLOAT, weight.grid),
        *([stored(zeros, _UINT8, [n, -(-blocks * bits // 8)])] if weight.zeros else []),
    ]


def _has_whole_zeros(weight: Quantized) -> bool:
    """Whether the zero points are numbers of the codes' own type."""
    if weight.zeros is None:
        return True
    zeros, limit = weight.zeros().astype(np.float32), 1 << ELEMENTS[weight.element].bitwidth - 1
    return np.array_equal(zeros, zeros.round().clip(-limit, limit - 1))


def _as_int8(weight: Quantized) -> Quantized:
    return replace(
        weight, element="int8", codes=lambda: _TWICE_FP4[weight.codes()], factor=weight.factor / 2
    )


def _expanded_at_load(weight: Quantized) -> ir.Value:
    """`[K, N]`, where onnxruntime has no kernel. It folds these nodes into floats when it loads."""
    (n, k), blocks = weight.shape, weight.grid[1]
    dtype = ELEMENTS["fp8" if weight.element == "fp8" else "int8"]
    codes = stored(lambda: transpose(weight.codes()), dtype, [blocks, weight.block[1], n])
    values = op.Cast(codes, to=FLOAT)
    if (zeros := weight.zeros) is not None:
        points = derived(lambda: zeros().T.astype(np.float32)[:, None], FLOAT, [blocks, 1, n])
        values = op.Sub(values, points)
    scales = derived(lambda: weight.full_scales().T[:, None], FLOAT, [blocks, 1, n])
    return op.Reshape(op.Mul(values, scales), [k, n])
