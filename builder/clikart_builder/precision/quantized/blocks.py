"""Brings any grouping of a weight to blocks of a size that a backend has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, op, reads
from clikart_builder.graph.quantized import ELEMENTS, Quantized, Read
from clikart_builder.precision.quantized.restate import Operand

_SCALINGS = frozenset({"Cast", "Div", "Mul", "Reshape"})


def regroup(x: Operand, weight: Quantized, sizes: Sequence[int]) -> tuple[Operand, Quantized]:
    """The same product, of a weight in whole blocks `(1, size)` and an x arranged to suit it.

    A group that is no multiple of the size is filled up, and x has zeros there.
    """
    x = smoothed(x, weight)
    regrouped, places = in_blocks(weight, sizes)
    width = weight.shape[1]
    columns = np.full(regrouped.shape[1], width, np.int32)
    columns[places] = weight.order() if weight.order else np.arange(width)
    in_place = np.array_equal(columns[:width], np.arange(width))
    if spare := len(columns) - width:
        spare = spare if in_place else 1
        x = x.form(("pad", spare), lambda value: op.Pad(value, [0, spare], None, [-1]))
    if not in_place:
        x = x.form(columns.tobytes(), partial(_gathered, columns=columns))
    return x, regrouped


def _gathered(x: ir.Value, columns: np.ndarray) -> ir.Value:
    """Taken before a norm scales x, they join the norm's kernel. After it, they would split it."""
    node = x.producer()
    if node is not None and x.shape is not None and node.op_type in _SCALINGS:
        inputs = reads(node)
        widths = [value.shape[-1] if value.shape else None for value in inputs]
        wide = [value for value, width in zip(inputs, widths, strict=True) if width == x.shape[-1]]
        live = [value for value in wide if value.const_value is None]
        known = node.op_type == "Reshape" or {*widths} <= {1, x.shape[-1]}
        if known and len(live) == 1 and len(columns) == x.shape[-1]:
            moved = [_gathered(value, columns) if value in wide else value for value in inputs]
            return ir.Node("", node.op_type, moved, list(node.attributes.values())).outputs[0]
    return op.Gather(x, columns, axis=-1)


def smoothed(x: Operand, weight: Quantized) -> Operand:
    """x times the weight's input factors."""
    if weight.input_factors is None:
        return x
    factors = weight.input_factors().astype(np.float32)
    return x.form(
        ("times", factors.tobytes()),
        lambda value: op.Cast(op.Mul(op.Cast(value, to=FLOAT), factors), to=x.dtype),
    )


def in_blocks(weight: Quantized, sizes: Sequence[int]) -> tuple[Quantized, np.ndarray]:
    """The weight in whichever of `sizes` takes least room, and the new place of each column."""
    rows, width = weight.shape
    group, bits = min(weight.block[1], width), ELEMENTS[weight.element].bitwidth
    size = min(sizes, key=lambda size: -(-group // size) * (size * bits + 16))
    parts = -(-group // size)
    places = np.arange(width) // group * parts * size + np.arange(width) % group
    blocks = int(places[-1]) // size + 1

    def codes() -> np.ndarray:
        stored = weight.codes()
        if blocks * size == width:
            return stored
        filled = np.zeros((rows, blocks * size), stored.dtype)
        filled[:, places] = stored
        return filled

    def spread(read: Read) -> np.ndarray:
        return read()[np.arange(rows) // weight.block[0]][:, np.arange(blocks) // parts]

    regrouped = replace(
        weight,
        shape=(rows, blocks * size),
        block=(1, size),
        codes=codes,
        scales=partial(spread, weight.scales),
        zeros=partial(spread, weight.zeros) if weight.zeros else None,
        order=None,
        input_factors=None,
    )
    return regrouped, places


def stored(codes: Read, dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    """A constant whose bytes `codes` gives when it is read."""

    def read() -> ir.TensorProtocol:
        raw = np.ascontiguousarray(codes()).view(np.uint8)
        if dtype.bitwidth < 8:
            return ir.PackedTensor(raw.reshape(-1), dtype, shape=shape)
        return ir.Tensor(raw.view(dtype.numpy()).reshape(shape), dtype)

    return ir.LazyTensor(read, dtype, ir.Shape(shape))
