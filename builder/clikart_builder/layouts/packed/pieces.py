"""Cuts the packed graph at its ops."""

from dataclasses import dataclass

import onnx_ir as ir

from clikart_builder.graph.edit import ancestors, dependents, extract, reads
from clikart_builder.layouts.packed.finish import op_nodes, token_axis
from clikart_builder.layouts.survey import NotPageable


@dataclass(frozen=True)
class Piece:
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    nodes: list[ir.Node]


def cut(model: ir.Model) -> list[Piece]:
    """Each node goes in the first piece that needs it. Weights go in every piece that does."""
    graph = model.graph
    live = dependents(graph, graph.inputs, shapes=True)
    made = set(graph.inputs)
    pieces: list[Piece] = []
    owner: dict[ir.Value, Piece] = {}
    for op in (*op_nodes(model), None):
        wanted = reads(op) if op else list(graph.outputs)
        # An op may read what an earlier piece has made, as every layer does the rotary angles.
        earlier = [value for value in wanted if op and value in owner]
        outputs = [value for value in wanted if value not in earlier]
        nodes = ancestors(outputs, made.__contains__)
        inputs = list(dict.fromkeys(v for node in nodes for v in reads(node) if v in made))
        for value in (*inputs, *earlier):
            if token_axis(value) is None:
                raise NotPageable(f"{value.name!r} {value.shape} passes between layers as a whole")
            if value in owner and value not in owner[value].outputs:
                owner[value].outputs.append(value)
        pieces.append(Piece(inputs, outputs, nodes))
        # A value with several rows for each token cannot be passed on, and is made again.
        passed = (v for node in nodes for v in node.outputs if v in live and not _flattened(v))
        owner.update(dict.fromkeys(passed, pieces[-1]))
        made.update(owner, op.outputs if op else ())
    return pieces


def _flattened(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.has_unknown_dim()


def piece_models(model: ir.Model) -> list[ir.Model]:
    return [extract(piece.inputs, piece.outputs, model.opset_imports) for piece in cut(model)]
