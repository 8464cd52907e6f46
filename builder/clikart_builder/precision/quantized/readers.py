"""Finds the products and lookups that read a weight, and puts other nodes in their place."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol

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
from clikart_builder.graph.quantized import Dequantized, Quantized
from clikart_builder.graph.weights import Retyped
from clikart_plugins.ops.base import DOMAIN

_LEAST_BLOCK = 8


class Reader(NamedTuple):
    """A product `x @ weight.T` with a weight `[N, K]`, or a lookup of the weight's rows."""

    node: ir.Node
    value: ir.Value
    """The constant."""
    transposed: bool
    """The constant is `[K, N]`."""

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def quantized(self) -> Quantized | None:
        tensor = self.value.const_value
        while isinstance(tensor, Retyped):
            tensor = tensor.stored
        if not isinstance(tensor, Dequantized):
            return None
        weight = tensor.weight
        if tensor.transposed != self.transposed:
            if weight.order or weight.input_factors:
                return None
            weight = weight.swapped()
        # With a scale for every few inputs, floats take less room.
        return weight if weight.block[1] >= _LEAST_BLOCK else None


def readers(graph: ir.Graph) -> Iterator[Reader]:
    for node in list(graph):
        if node.op_type == "Gather" and attribute(node, "axis", 0) == 0:
            value, transposed = operand(node, 0), False
        elif node.op_type in ("MatMul", "Gemm") and not attribute(node, "transA"):
            value, transposed = operand(node, 1), not attribute(node, "transB")
        else:
            continue
        while (view := value.producer()) and view.op_type in ("Cast", "Identity", "Transpose"):
            transposed ^= view.op_type == "Transpose" and attribute(view, "perm", [1])[0] == 1
            value = operand(view, 0)
        if value.const_value is not None and len(value.const_value.shape) == 2:
            yield Reader(node, value, transposed)


def quantized_weights(model: ir.Model) -> list[Quantized]:
    return [weight for reader in readers(model.graph) if (weight := reader.quantized)]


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
