"""Finds the input that carries the tokens: ids, which positions may resemble, or embeddings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.states import state_inputs
from clikart_builder.graph.edit import (
    FLOAT,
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
from clikart_builder.graph.recurrent import is_recurrent
from clikart_plugins.errors import ClikartError

APPENDS = frozenset({"Concat", "ScatterElements", "ScatterND", "TensorScatter"})
_KEEP_INDICES = MOVERS - ROW_LOOKUPS | {"Clip", "Max", "Min", "Where"}
_VIEWS = frozenset({"Cast", "Identity", "Transpose"})


class TokenInput(NamedTuple):
    value: ir.Value
    table_rows: int | None
    """Of the table that ids look up, where the graph shows that."""


def find_tokens(graph: ir.Graph, added: str | None = None) -> TokenInput:
    """Embeddings are floats `[batch, new, hidden]` from which every layer's new keys come.

    An encoder's states have that shape too, but the first layer's keys come before they are read.
    `added` names the embeddings that we put beside a checkpoint's ids.
    """
    tables, states = _tables(graph), state_inputs(graph)
    floats = [v for v in graph.inputs if v.dtype == FLOAT and len(v.shape or ()) == 3]
    floats = [value for value in floats if value.name != added and value not in states]
    pasts = (v for v in graph.inputs if floats and v.dtype == FLOAT and len(v.shape or ()) > 2)
    appended = {new for past in pasts for new in _appended(past)}
    appended |= {operand(node, 0) for node in graph if is_recurrent(node)}
    embeddings = [
        v for v in floats if appended and appended <= dependents(graph, [v], shapes=False)
    ]
    if embeddings and any(_rivals(graph, v, tables[v], embeddings[0], appended) for v in tables):
        if any(value.shape and value.shape.is_dynamic(1) for value in embeddings):
            raise ClikartError(
                f"The model takes both ids and floats for each token ({embeddings[0].name!r}), "
                "and a decoder takes one or the other. Combine them outside the model, and export "
                "it with one input of embeddings."
            )
        embeddings = []
    if len(embeddings) > 1:
        raise ClikartError(
            f"The inputs {[value.name for value in embeddings]} are all read like embeddings, and "
            "a decoder has one such input. Add them up outside the model."
        )
    if embeddings:
        return TokenInput(embeddings[0], None)
    if not tables:
        raise ClikartError(
            "The model takes neither token ids nor embeddings: no integer input [batch, tokens] "
            "looks up a table, and no float input [batch, tokens, hidden] reaches a KV cache. "
            f"Its inputs begin {[value.name for value in graph.inputs][:4]}."
        )
    ids = _find_ids(graph, tables)
    return TokenInput(ids, next(iter(_sizes(tables[ids])), None))


def _rivals(
    graph: ir.Graph, indices: ir.Value, table: ir.Value, floats: ir.Value, appended: set[ir.Value]
) -> bool:
    """Whether `indices` are token ids, and not the learned positions of the embeddings `floats`."""
    if not appended <= dependents(graph, [indices], shapes=False):
        return False
    assert floats.shape is not None and indices.shape is not None
    own = ancestors([table])
    has_rotary = any(node.op_type == "Sin" and node not in own for node in graph)
    scored = not _widths(graph).isdisjoint(_sizes(table)[:1]) and "pos" not in name_of(indices)
    once = floats.shape.is_static(1) and not indices.shape.is_static(1)
    return has_rotary or scored or once or _is_tied(graph, table)


def _widths(graph: ir.Graph) -> set[object]:
    """The sizes that the vocabulary may have."""
    widths: set[object] = {v.shape[-1] for v in graph.outputs if v.shape and len(v.shape) < 4}
    # The file may leave the vocabulary symbolic, but its projection has a size.
    for head in [node for node in graph if node.op_type in ("MatMul", "Gemm")][-1:]:
        widths.update(weight_sizes(head)[-1:])
    return widths


def _appended(past: ir.Value) -> list[ir.Value]:
    """What is joined to `past` on its way to an output, if it is a cache."""
    for node, slot in follow(past, lambda node: node.op_type in MOVERS):
        if node.op_type in APPENDS and slot == 0 and len(reads(node)) > 1:
            new = operand(node, 1 if node.op_type == "TensorScatter" else -1)
            if any(maker.op_type in PRODUCTS for maker in ancestors([new])):
                return [new]
    return []


def _tables(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """The table that each integer input `[batch, tokens]` looks up."""
    tables: dict[ir.Value, ir.Value] = {}
    for value in graph.inputs:
        if value.dtype and value.dtype.is_integer() and len(value.shape or ()) == 2:
            uses = follow(value, lambda node: node.op_type in _KEEP_INDICES)
            found = [
                operand(node, 0) for node, slot in uses if node.op_type in ROW_LOOKUPS and slot
            ]
            tables |= {value: found[0]} if found else {}
    return tables


def _find_ids(graph: ir.Graph, tables: dict[ir.Value, ir.Value]) -> ir.Value:
    """Each test needs evidence to prefer an input: a wrong choice agrees with its own oracle."""
    widths = _widths(graph)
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


def weight_sizes(product: ir.Node) -> tuple[int, ...]:
    """The sizes into and out of a product with a weight. Empty for any other."""
    return _sizes(operand(product, 1))[:: -1 if attribute(product, "transB") else 1]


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
