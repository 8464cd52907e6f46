"""Tells the token ids from the other inputs that look up a table, as learned positions do."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    MOVERS,
    PRODUCTS,
    ROW_LOOKUPS,
    ancestors,
    attribute,
    dependents,
    follow,
    name_of,
    operand,
    reads,
)
from clikart_plugins.errors import ClikartError

_KEEP_INDICES = MOVERS - ROW_LOOKUPS | {"Clip", "Max", "Min", "Where"}
_VIEWS = frozenset({"Cast", "DequantizeLinear", "Identity", "Transpose"})


def find_ids(graph: ir.Graph) -> ir.Value:
    """Each test needs evidence to prefer an input: a wrong choice agrees with its own oracle."""
    tables: dict[ir.Value, ir.Value] = {}
    for value in graph.inputs:
        if value.dtype and value.dtype.is_integer() and len(value.shape or ()) == 2:
            uses = follow(value, lambda node: node.op_type in _KEEP_INDICES)
            found = [
                operand(node, 0) for node, slot in uses if node.op_type in ROW_LOOKUPS and slot
            ]
            tables |= {value: found[0]} if found else {}
    if not tables:
        raise ClikartError(
            "The model takes no token ids: no integer input [batch, tokens] looks up an embedding. "
            f"Its inputs begin {[value.name for value in graph.inputs][:4]}."
        )
    widths = {value.shape[-1] for value in graph.outputs if value.shape and len(value.shape) < 4}
    # The file may leave the vocabulary symbolic, but its projection has a size.
    for head in [node for node in graph if node.op_type in ("MatMul", "Gemm")][-1:]:
        sizes = _sizes(operand(head, 1))
        widths.update(sizes[:1] if attribute(head, "transB") else sizes[-1:])
    tests: list[Callable[[ir.Value], int]] = [
        # Rotary positions never reach the first layer's values.
        lambda value: len(dependents(graph, [value], shapes=False) & {*graph.outputs}),
        # Learned positions do, but their table is seldom as long as the vocabulary.
        lambda value: not widths.isdisjoint(_sizes(tables[value])[:1]),
        lambda value: _is_tied(graph, tables[value]),
        lambda value: "pos" not in name_of(value),
    ]
    candidates = list(tables)
    for test in tests:
        if len(candidates) > 1:
            scores = [test(value) for value in candidates]
            candidates = [v for v, s in zip(candidates, scores, strict=True) if s == max(scores)]
    return candidates[0]


def _sizes(matrix: ir.Value) -> tuple[int, ...]:
    """The shape of a weight, or of a view of one. Empty for anything else."""
    if matrix.const_value is not None:
        return tuple(matrix.const_value.shape.numpy())
    node = matrix.producer()
    if node is None or node.op_type not in _VIEWS:
        return ()
    return _sizes(operand(node, 0))[:: -1 if node.op_type == "Transpose" else 1]


def _is_tied(graph: ir.Graph, table: ir.Value) -> bool:
    """Whether a product has the table's weights too, as an output projection often does."""
    makers = ancestors([table])
    weights = [v for node in makers for v in reads(node) if len(_sizes(v)) > 1]
    for weight in (table, *weights):
        uses = follow(weight, lambda node: node.op_type in _VIEWS | {"Reshape"})
        if any(node.op_type in PRODUCTS and node not in makers for node, _ in uses):
            return True
    if table.const_value is None:
        return False
    rows = table.const_value.numpy()
    others = [value.const_value for value in graph.initializers.values() if value is not table]
    flipped = [t for t in others if t is not None and t.shape.numpy() == rows.shape[::-1]]
    return any(np.array_equal(tensor.numpy()[:, 0], rows[0]) for tensor in flipped)
