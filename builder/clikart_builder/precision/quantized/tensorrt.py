"""Quantized weights as TensorRT takes them. `docs/quantization.md` has the forms in a table.

TensorRT has no zero points. It reads int4 in blocks, and 8 bits by channel, inside the product's
kernel. Any other form keeps its size in the engine, and is expanded into scratch memory each step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, MOVERS, constant, derived, make_node, op, operand
from clikart_builder.graph.quantized import (
    ELEMENTS,
    Element,
    Quantized,
    Read,
    pack_nibbles,
    transpose,
)
from clikart_builder.precision.quantized.blocks import in_blocks, regroup, smoothed, stored
from clikart_builder.precision.quantized.restate import Operand
from clikart_plugins.ops.base import DOMAIN

INT4_BLOCKS = (16, 32, 64, 128)
DOCUMENTED_INT4_BLOCKS = (64, 128)
FP4_QUANTIZE = "TRT_FP4DynamicQuantize"
TRT_DOMAIN = "trt"
LARGEST = {"int8": 127.0, "fp8": 448.0, "fp4": 6.0}
_INT4, _INT8, _FP8 = ELEMENTS["int4"], ELEMENTS["int8"], ELEMENTS["fp8"]
# Narrow types that hold a block's scale exactly, on any GPU.
_SCALE_TYPES = {_FP8: ir.DataType.FLOAT16, ir.DataType.FLOAT8E8M0: ir.DataType.BFLOAT16}


@dataclass
class TensorRtWriter:
    elements: frozenset[Element]
    """The types that every target has."""
    int4_blocks: tuple[int, ...]
    negative_scales: bool
    activations: bool
    """Whether to quantize them, where the checkpoint does."""
    quantized: set[Element] = field(default_factory=set)
    """The types that activations were quantized to, so far."""

    def product(self, x: Operand, weight: Quantized) -> ir.Value:
        native = weight.element in self.elements and weight.zeros is None and weight.order is None
        if native and weight.element in ("int8", "fp8") and _is_by_channel(weight):
            return self._by_channel(smoothed(x, weight), weight)
        if native and _is_nvfp4(weight):
            return self._nvfp4(smoothed(x, weight), weight)
        if weight.element in ("int4", "int8"):
            return self._in_int4_blocks(*regroup(x, weight, self.int4_blocks))
        x, weight = regroup(x, weight, (weight.block[1], _common_block(weight)))
        matrix = op.Reshape(self._expanded(weight, lambda table: table), list(weight.shape))
        return _matmul(x, op.Transpose(op.Cast(matrix, to=x.dtype)))

    def joins(self, weight: Quantized) -> bool:
        """TensorRT joins the products of one input itself, unless that input is quantized."""
        return self._quantizes(weight)

    def lookup(self, ids: ir.Value, weight: Quantized) -> ir.Value | None:
        if weight.order or weight.input_factors or _common_block(weight) < 8:
            return None
        weight = in_blocks(weight, [_common_block(weight)])[0]
        rows = self._expanded(weight, lambda table: op.Gather(table, ids))
        return op.Reshape(rows, op.Concat(op.Shape(ids), [weight.shape[1]], axis=0))

    def _quantizes(self, weight: Quantized) -> bool:
        wanted = weight.activations
        if not (self.activations and wanted and wanted.element == weight.element):
            return False
        return weight.element != "fp4" or bool(wanted.scale)

    def _by_channel(self, x: Operand, weight: Quantized) -> ir.Value:
        """The scales stay float32: those of FP8 lie among float16's subnormal numbers."""
        (n, k), dtype = weight.shape, ELEMENTS[weight.element]
        scales = weight.full_scales()[np.arange(n) // weight.block[0], 0]

        def codes() -> np.ndarray:
            return transpose(_without_rows(weight.codes(), scales == 0))

        positive = np.where(scales == 0, 1, scales).astype(np.float32)
        matrix = op.DequantizeLinear(stored(codes, dtype, [k, n]), positive, axis=1)
        if not self._quantizes(weight):
            return _matmul(x, op.Cast(matrix, to=x.dtype))
        assert weight.activations is not None
        self.quantized.add(weight.element)
        wide = x.form("wide", partial(op.Cast, to=FLOAT))
        if scale := weight.activations.scale:
            rounded = wide.form((dtype, scale), partial(_rounded, dtype=dtype, scale=scale))
            return op.Cast(op.MatMul(rounded.value, matrix), to=x.dtype)
        # TensorRT's own scales are constants, so each token is scaled around the product.
        step = wide.form(("step", dtype), partial(step_of, largest=LARGEST[weight.element])).value
        rounded = wide.form(dtype, lambda value: _rounded(op.Div(value, step), dtype, 1.0))
        return op.Cast(op.Mul(op.MatMul(rounded.value, matrix), step), to=x.dtype)

    def _nvfp4(self, x: Operand, weight: Quantized) -> ir.Value:
        scales = derived(lambda: weight.scales().astype(_FP8.numpy()), _FP8, weight.grid)
        codes = stored(weight.packed, ELEMENTS["fp4"], weight.shape)
        matrix = _from_nvfp4(constant(codes), constant(scales), weight.factor)
        if not self._quantizes(weight):
            return _matmul(x, op.Transpose(op.Cast(matrix, to=x.dtype)))
        assert weight.activations is not None and weight.activations.scale
        scale = weight.activations.scale
        self.quantized.add(weight.element)

        def rounded(value: ir.Value) -> ir.Value:
            how = {"axis": -1, "block_size": 16, "scale_type": int(_FP8)}
            wide = op.Reshape(op.Cast(value, to=FLOAT), [-1, weight.shape[1]])
            node = make_node(FP4_QUANTIZE, wide, scale, outputs=2, domain=TRT_DOMAIN, **how)
            return _from_nvfp4(node.outputs[0], node.outputs[1], scale)

        product = op.MatMul(x.form(("fp4", scale), rounded).value, op.Transpose(matrix))
        shape = op.Concat(op.Shape(x.value, end=-1), [weight.shape[0]], axis=0)
        return op.Cast(op.Reshape(product, shape), to=x.dtype)

    def _in_int4_blocks(self, x: Operand, weight: Quantized) -> ir.Value:
        """A sum of int4 products, plus each block's mean of x times what those leave out.

        That is the zero point, and under a scale that must be positive, q * s = ~q * |s| + |s|.
        """
        (n, k), size, blocks = weight.shape, weight.block[1], weight.grid[1]

        negative = not self.negative_scales and (weight.full_scales() < 0).any()
        corrected = bool(weight.zeros or weight.element == "int8" or negative)
        reduced = corrected and _follows_an_op(x.value)
        columns = blocks if reduced else blocks + -blocks % 8  # int4 columns come in eights.

        def scales() -> np.ndarray:
            """`[blocks, N]`, as the engine has them."""
            return weight.full_scales().T.astype(x.dtype.numpy()).astype(np.float32)

        def flipped() -> np.ndarray:
            return (scales() < 0) & (not self.negative_scales)

        def codes(digit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            q = transpose(weight.codes()).reshape(blocks, size, n)
            if (flips := flipped()).any():
                q ^= -flips.astype(np.int8)[:, None]
            digits, used = digit(q), scales() != 0
            return pack_nibbles((digits if used.all() else digits * used[:, None]).reshape(-1))

        def factors(times: int) -> np.ndarray:
            signed = scales()
            return (np.where(flipped(), -signed, signed) * times + (signed == 0)).astype(
                x.dtype.numpy(), "C"
            )

        def rest() -> np.ndarray:
            signed, flips = scales(), flipped()
            left = np.where(flips, -signed, signed) * (flips + 8 * (weight.element == "int8"))
            left -= weight.zeros().T.astype(np.float32) * signed if weight.zeros else 0
            return np.pad(left * size, ((0, columns - blocks), (0, 0))).astype(x.dtype.numpy(), "C")

        def product(x: Operand) -> ir.Value:
            terms = (
                _int4_product(x, partial(codes, digit), partial(factors, times), (k, n), size)
                for digit, times in _int4_digits(weight.element)
            )
            return reduce(op.Add, terms)

        if not corrected:
            return product(x)
        correction = derived(rest, x.dtype, [columns, n])
        if not reduced:
            means = x.form(("means", size), lambda _: _means_as_columns(x, blocks, size, columns))
            return op.Add(product(x), _matmul(means, correction))
        # Right after one of our ops, TensorRT does not join two products, so a reduction finds the
        # means. Of the forms that sum them, only this one with an axis more copies nothing.
        lifted = x.form("lifted", lambda value: op.Unsqueeze(value, [0]))
        means = x.form(("means", size), lambda _: _reduced_means(lifted, blocks, size))
        moved = (maker := x.value.producer()) and maker.domain != DOMAIN
        first = product(lifted) if moved else op.Unsqueeze(product(x), [0])
        return op.Squeeze(op.Add(first, _matmul(means, correction)), [0])

    def _expanded(self, weight: Quantized, pick: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """float32 `[rows, blocks, size]`, for the rows that `pick` takes from a table."""
        blocks, size = weight.grid[1], weight.block[1]

        def per_block(read: Read, dtype: ir.DataType) -> ir.Value:
            table = derived(lambda: read().astype(dtype.numpy()), dtype, weight.grid)
            return op.Cast(op.Reshape(pick(constant(table)), [-1, blocks, 1]), to=FLOAT)

        if weight.element in self.elements:
            codes = stored(weight.packed, ELEMENTS[weight.element], weight.shape)
            values = pick(op.DequantizeLinear(codes, 1.0))
        else:
            values = _decoded(weight, pick)
        values = op.Reshape(values, [-1, blocks, size])
        narrow = _SCALE_TYPES.get(weight.scale_type, weight.scale_type)
        if weight.zeros:
            values = op.Sub(values, per_block(weight.zeros, FLOAT))
        values = op.Mul(values, per_block(weight.scales, narrow))
        return values if weight.factor == 1 else op.Mul(values, weight.factor)


def step_of(x: ir.Value, largest: float) -> ir.Value:
    """The scale that takes the last axis of x to `largest`."""
    return op.Div(op.Max(op.ReduceMax(op.Abs(x), [-1]), 1e-12), largest)


def _rounded(x: ir.Value, dtype: ir.DataType, scale: float) -> ir.Value:
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, output_dtype=dtype), scale)


def _from_nvfp4(codes: ir.Value, scales: ir.Value, factor: float) -> ir.Value:
    return op.DequantizeLinear(codes, op.DequantizeLinear(scales, factor), axis=-1, block_size=16)


def _matmul(x: Operand, matrix: ir.Value | ir.TensorProtocol) -> ir.Value:
    product = op.MatMul(x.value, matrix)
    product.dtype = x.dtype
    return product


def _int4_product(
    x: Operand, codes: Read, scales: Read, shape: tuple[int, int], size: int
) -> ir.Value:
    """With scales of another type than x, TensorRT would expand the weights first."""
    factors = derived(scales, x.dtype, [shape[0] // size, shape[1]])
    matrix = op.DequantizeLinear(stored(codes, _INT4, shape), factors, axis=0, block_size=size)
    return _matmul(x, matrix)


def _int4_digits(element: Element) -> Iterator[tuple[Callable[[np.ndarray], np.ndarray], int]]:
    """An int8 is 16 * high + low + 8. TensorRT has no kernel for blocks of int8 itself."""
    if element == "int4":
        yield (lambda q: q), 1
    else:
        yield (lambda q: q >> 4), 16
        yield (lambda q: (q & 15) - 8), 1


def _follows_an_op(x: ir.Value) -> bool:
    while (maker := x.producer()) and maker.op_type in MOVERS:
        x = operand(maker, 0)
    return maker is not None and maker.domain == DOMAIN


def _reduced_means(x: Operand, blocks: int, size: int) -> ir.Value:
    shape = op.Concat(op.Shape(x.value, end=-1), [blocks, size], axis=0)
    means = op.ReduceMean(op.Reshape(op.Cast(x.value, to=FLOAT), shape), [-1], keepdims=0)
    return op.Cast(means, to=x.dtype)


def _means_as_columns(x: Operand, blocks: int, size: int, columns: int) -> ir.Value:
    """TensorRT joins them to the int4 product, so they cost no kernel."""
    return _int4_product(
        x,
        lambda: pack_nibbles(np.eye(blocks, columns, dtype=np.int8).repeat(size, 0).reshape(-1)),
        lambda: np.full((blocks, columns), 1 / size, x.dtype.numpy()),
        (blocks * size, columns),
        size,
    )


def _decoded(weight: Quantized, pick: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """The values of small floats on a GPU without their type, from their bits as an integer."""
    holder, mantissa, least = (_INT8, 8.0, 2**-9) if weight.element == "fp8" else (_INT4, 2.0, 0.5)
    sign = 1 << holder.bitwidth - 1

    def signed() -> np.ndarray:
        bits = weight.codes()
        magnitudes = (bits & sign - 1).view(np.int8)
        codes = np.where(bits & sign, -magnitudes, magnitudes)
        return codes if holder == _INT8 else pack_nibbles(codes.reshape(-1))

    codes = pick(op.DequantizeLinear(stored(signed, holder, weight.shape), 1.0))
    # With Abs, TensorRT would store the magnitudes beside the codes.
    signs = op.Sign(codes)
    magnitudes = op.Mul(codes, signs)
    doublings = op.Relu(op.Sub(op.Floor(op.Div(magnitudes, mantissa)), 1.0))
    values = op.Mul(op.Sub(magnitudes, op.Mul(doublings, mantissa)), op.Pow(2.0, doublings))
    return op.Mul(values, op.Mul(signs, least))


def _is_by_channel(weight: Quantized) -> bool:
    return weight.grid[1] == 1 and bool((weight.full_scales() >= 0).all())


def _is_nvfp4(weight: Quantized) -> bool:
    form = weight.element, weight.block, weight.scale_type, weight.shape[1] % 16
    return form == ("fp4", (1, 16), _FP8, 0)


def _common_block(weight: Quantized) -> int:
    return weight.shape[1] if weight.grid[1] == 1 else math.gcd(weight.block[1], weight.shape[1])


def _without_rows(codes: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    return codes * ~dropped[:, None] if dropped.any() else codes
