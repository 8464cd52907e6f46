"""Products with gathered experts, which copy an expert's matrix for each token that chose it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    BOOL,
    FLOAT,
    INT64,
    ancestors,
    attribute,
    constant,
    make_node,
    op,
    operand,
    replace,
)
from clikart_builder.graph.weights import Retyped


class Gathered(NamedTuple):
    """A MatMul of vectors with `Gather(weights, choices)`."""

    node: ir.Node
    weights: ir.TensorProtocol
    """`[experts, K, N]` if `inputs_first`, or else `[experts, N, K]`."""
    inputs_first: bool
    choices: ir.Value
    x: ir.Value
    """`[..., K]`, which broadcasts against the choices."""


def gathered_products(graph: ir.Graph) -> Iterator[Gathered]:
    """Those of the form that the lowering writes."""
    for node in list(graph):
        for slot in (0, 1) if node.op_type == "MatMul" else ():
            gather, vectors = operand(node, slot).producer(), operand(node, 1 - slot).producer()
            if not (gather and vectors) or (gather.op_type, vectors.op_type) != (
                "Gather",
                "Unsqueeze",
            ):
                continue
            weights, axes = operand(gather, 0).const_value, vectors.inputs[-1]
            if weights is None or len(weights.shape) != 3 or attribute(gather, "axis", 0):
                continue
            if axes and axes.const_value and axes.const_value.numpy().tolist() == [3 - slot]:
                yield Gathered(node, weights, slot == 1, operand(gather, 1), operand(vectors, 0))


def loop_over_experts(model: ir.Model) -> None:
    """Edits a graph for onnxruntime, so that it holds one chosen expert's matrix at a time."""
    for index, product in enumerate(gathered_products(model.graph)):
        if product.weights.dtype == FLOAT:
            old, new = product.node.outputs[0], _looped(product, f"experts.{index}")
            new.name, new.type, new.shape = old.name, old.type, old.shape
            replace(old, new)


def _looped(product: Gathered, name: str) -> ir.Value:
    _, stored, inputs_first, choices, x = product
    k, n = stored.shape.numpy()[1:][:: 1 if inputs_first else -1]
    types = list[ir.DataType]()
    while isinstance(stored, Retyped):
        types, stored = [stored.dtype, *types], stored.stored
    lead, flat = op.Shape(choices), op.Reshape(choices, [-1])
    rows = op.Reshape(op.Expand(x, op.Concat(lead, [k], axis=0)), [-1, k])
    chosen, weights = op.Unique(flat), constant(stored)
    zeros = op.ConstantOfShape(op.Concat(op.Shape(flat), [n], axis=0))

    turn, going = ir.val(f"{name}.turn", INT64, []), ir.val(f"{name}.going", BOOL, [])
    before = ir.val(f"{name}.before", FLOAT, [None, n])
    expert = op.Gather(chosen, turn)
    matrix, own = op.Gather(weights, expert), op.Transpose(op.NonZero(op.Equal(flat, expert)))
    for dtype in types:
        matrix = op.Cast(matrix, to=dtype)
    made = op.Gemm(op.GatherND(rows, own), matrix, transB=int(not inputs_first))
    outputs = [op.Identity(going), op.ScatterND(before, own, made)]
    outputs[0].dtype, outputs[1].dtype = BOOL, FLOAT
    nodes = ancestors(outputs, {chosen, flat, rows}.__contains__)
    for number, node in enumerate(nodes):
        node.outputs[0].name = f"{name}.{number}"
    body = ir.Graph([turn, going, before], outputs, nodes=nodes, name=name)
    out = make_node("Loop", op.Size(chosen), np.array(True), zeros, body=body).outputs[0]
    return op.Reshape(out, op.Concat(lead, [1, n] if inputs_first else [n, 1], axis=0))
