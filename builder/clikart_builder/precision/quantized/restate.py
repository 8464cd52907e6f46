"""Puts a backend's own nodes in place of the products and lookups of quantized weights."""

from collections.abc import Callable, Hashable
from typing import Protocol

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    FLOAT,
    ancestors,
    attribute,
    op,
    operand,
    reads,
    replace,
    tidy,
)
from clikart_builder.graph.quantized import Quantized
from clikart_builder.graph.readers import readers
from clikart_plugins.ops.base import DOMAIN


class Operand:
    """A product's input, and the forms of it that several products can share.

    TensorRT joins products into one kernel only if they read the very same tensor.
    """

    def __init__(self, value: ir.Value, dtype: ir.DataType) -> None:
        self.value, self.dtype = value, dtype
        self._forms: dict[Hashable, Operand] = {}

    def form(self, key: Hashable, make: Callable[[ir.Value], ir.Value]) -> "Operand":
        if key not in self._forms:
            self._forms[key] = Operand(make(self.value), self.dtype)
        return self._forms[key]


class Writer(Protocol):
    def product(self, x: Operand, weight: Quantized) -> ir.Value:
        """`x @ weight.T`, in the type of x."""

    def lookup(self, ids: ir.Value, weight: Quantized) -> ir.Value | None:
        """The rows `ids` in float32, or None to read them from floats."""


def restate(model: ir.Model, writer: Writer) -> ir.Model:
    """A copy whose quantized weights keep their size. Any other reader of one gets floats."""
    model = tidy(model)
    piece_of, operands = _pieces(model.graph), dict[tuple[int, ir.Value], Operand]()
    for reader in readers(model.graph):
        if (weight := reader.quantized) is None:
            continue
        node, old = reader.node, reader.node.outputs[0]
        dtype = old.dtype or FLOAT
        if reader.is_lookup:
            if (rows := writer.lookup(operand(node, 1), weight)) is None:
                continue
            new = op.Cast(rows, to=dtype)
        else:
            x = operand(node, 0)
            shared = operands.setdefault((piece_of[node], x), Operand(x, dtype))
            new = _scaled(writer.product(shared, weight), node, "alpha", dtype)
            for bias in reads(node)[2:]:
                new = op.Add(new, _scaled(bias, node, "beta", dtype))
        new.name, new.type, new.shape = old.name, old.type, old.shape
        replace(old, new)
    return tidy(model)


def _scaled(value: ir.Value, gemm: ir.Node, name: str, dtype: ir.DataType) -> ir.Value:
    factor = attribute(gemm, name, 1.0)
    return value if factor == 1 else op.Mul(value, np.array(factor, dtype.numpy()))


def _pieces(graph: ir.Graph) -> dict[ir.Node, int]:
    """The piece that each node will be cut into. No form of an input may pass between two."""
    piece_of: dict[ir.Node, int] = {}
    ends = [*(reads(node) for node in graph if node.domain == DOMAIN), list(graph.outputs)]
    for index, outputs in enumerate(ends):
        nodes = ancestors(outputs, lambda value: value.producer() in piece_of)
        piece_of.update(dict.fromkeys(nodes, index))
    return piece_of
