"""Puts a backend's own nodes in place of the products and lookups of quantized weights."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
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
from clikart_builder.graph.joined import join_weights
from clikart_builder.graph.quantized import Dequantized, Quantized
from clikart_builder.graph.readers import Reader, readers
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

    def joins(self, weight: Quantized) -> bool:
        """Whether it is better off as one product with the others that have its input."""

    def lookup(self, ids: ir.Value, weight: Quantized) -> ir.Value | None:
        """The rows `ids` in float32, or None to read them from floats."""


def restate(model: ir.Model, writer: Writer) -> ir.Model:
    """A copy whose quantized weights keep their size. Any other reader of one gets floats."""
    model = tidy(model)
    piece_of = _pieces(model.graph)
    by_input: dict[tuple[int, ir.Value], list[Reader]] = defaultdict(list)
    for reader in readers(model.graph):
        if (weight := reader.quantized) and not reader.is_lookup:
            by_input[piece_of[reader.node], operand(reader.node, 0)].append(reader)
        elif weight and (rows := writer.lookup(operand(reader.node, 1), weight)) is not None:
            _put(op.Cast(rows, to=reader.node.outputs[0].dtype or FLOAT), reader.node)
    for group in by_input.values():
        dtype = group[0].node.outputs[0].dtype or FLOAT
        products = _products(Operand(operand(group[0].node, 0), dtype), group, writer)
        for (node, _, _), product in zip(group, products, strict=True):
            new = _scaled(product, node, "alpha", dtype)
            for bias in reads(node)[2:]:
                new = op.Add(new, _scaled(bias, node, "beta", dtype))
            _put(new, node)
    return tidy(model)


def _products(x: Operand, group: list[Reader], writer: Writer) -> list[ir.Value]:
    weights = [weight for reader in group if (weight := reader.quantized)]
    whole = join_weights(group) if group[1:] and all(map(writer.joins, weights)) else None
    if not isinstance(whole, Dequantized):
        return [writer.product(x, weight) for weight in weights]
    product, ends = writer.product(x, whole.weight), np.cumsum([0, *(w.shape[0] for w in weights)])
    return [op.Slice(product, [start], [stop], [-1]) for start, stop in pairwise(ends)]


def _put(new: ir.Value, node: ir.Node) -> None:
    old = node.outputs[0]
    new.name, new.type, new.shape = old.name, old.type, old.shape
    replace(old, new)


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
