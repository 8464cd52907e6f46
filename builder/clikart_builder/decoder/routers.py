"""Finds where a model chooses among experts. Rounding can tip such a choice over."""

import onnx_ir as ir

from clikart_builder.decoder.load import Decoder
from clikart_builder.graph.edit import PRODUCTS, SHAPE_READERS, ancestors, dependents, reads

_CHOOSERS = ("ArgMax", "TopK")


def choices(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.op_type in _CHOOSERS]


def first_routed(decoder: Decoder) -> int | None:
    """How many layers' keys no router comes before. None if the model has no router."""
    graph = decoder.model.graph
    if not (nodes := choices(graph)):
        return None
    routed = {v.name for v in dependents(graph, (n.outputs[-1] for n in nodes), shapes=False)}
    return sum(tensor.present not in routed for tensor in decoder.signature.having("key"))


def router_products(graph: ir.Graph) -> set[ir.Node]:
    """The products whose results are ranked. They are small, and stay in float32: 16 bits would
    make ties of close scores."""

    def ends(value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and node.op_type in PRODUCTS | SHAPE_READERS

    found = set()
    for choice in choices(graph):
        between = [choice, *ancestors(reads(choice), ends)]
        sources = {v.producer() for node in between for v in reads(node)}
        products = {node for node in sources if node and node.op_type in PRODUCTS}
        # Scores that come straight from the residual stream would name every layer's products.
        found |= products if len(products) <= 2 else set()
    return found
