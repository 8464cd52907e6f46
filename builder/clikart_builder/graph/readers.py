"""Finds the products and lookups that read a weight."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from clikart_builder.graph.edit import attribute, operand
from clikart_builder.graph.gathered import gathered_products
from clikart_builder.graph.quantized import Dequantized, Quantized
from clikart_builder.graph.weights import Retyped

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


def expert_readers(graph: ir.Graph) -> Iterator[Reader]:
    """The products with matrices that are gathered from one for each expert."""
    for node, _, inputs_first, _, _ in gathered_products(graph):
        gather = operand(node, int(inputs_first)).producer()
        assert gather is not None
        yield Reader(node, operand(gather, 0), inputs_first)


def tied_weights(graph: ir.Graph) -> list[ir.TensorProtocol]:
    """Embeddings that are also a head. The first plan and the last each hold them."""
    found = list(readers(graph))
    looked_up, multiplied = (
        {r.value for r in found if r.is_lookup is kind} for kind in (True, False)
    )
    return [value.const_value for value in looked_up & multiplied if value.const_value is not None]


def quantized_weights(model: ir.Model) -> list[Quantized]:
    return [weight for reader in readers(model.graph) if (weight := reader.quantized)]
