"""Brings any export to one form: float32 throughout, and one recent opset."""

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, attribute, constant, op, operand, replace
from clikart_builder.graph.weights import Retyped
from clikart_plugins.errors import ClikartError

OLDEST_OPSET = 11
OPSET = 23
"""The first with RMSNormalization. It also has 4-bit DequantizeLinear."""
NEWEST_OPSET = 25
"""onnxruntime refuses a later one. The lowering writes out the operators that those add."""

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
# The attributes that became a second input between the two opsets.
_NOW_INPUTS = {"Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"} | {
    f"Reduce{name}": "axes" for name in _REDUCTIONS
}


def widen(model: ir.Model) -> None:
    """Makes every 16-bit float a float32, and forgets the exporter's interior types and shapes."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in _NARROW:
                value.const_value, value.dtype = Retyped(value.const_value, FLOAT), FLOAT
        for value in (*graph.inputs, *graph.outputs):
            if value.dtype in _NARROW:
                value.dtype = FLOAT
        for node in graph:
            for name in ("to", "stash_type", "output_dtype", "softmax_precision"):
                if attribute(node, name) in _NARROW:
                    node.attributes[name] = ir.AttrInt64(name, FLOAT)
            if node.op_type == "ConstantOfShape":
                fill = attribute(node, "value")
                if fill is not None and fill.dtype in _NARROW:
                    node.attributes["value"] = ir.AttrTensor("value", Retyped(fill, FLOAT))
            for output in node.outputs:
                if not output.is_graph_output():
                    output.type, output.shape = None, None


def use_tied_weights_in_place(model: ir.Model) -> None:
    """Makes `x @ Transpose(embedding)` a Gemm, since transposing a gigabyte takes seconds."""
    for node in model.graph:
        flip = operand(node, 1).producer() if node.op_type == "MatMul" else None
        if flip is None or flip.op_type != "Transpose" or attribute(flip, "perm", [1])[0] != 1:
            continue
        x, table = operand(node, 0), operand(flip, 0)
        if table.const_value is None or len(table.const_value.shape) != 2 or len(table.uses()) < 2:
            continue
        rows, width = table.const_value.shape.numpy()
        product = op.Gemm(op.Reshape(x, [-1, width]), table, transB=1)
        shape = op.Concat(op.Slice(op.Shape(x), [0], [-1], [0]), [rows], axis=0)
        replace(node.outputs[0], op.Reshape(product, shape))


def upgrade_opset(model: ir.Model) -> None:
    """Edits in place: `onnx.version_converter` stops at onnxruntime's own operators."""
    opset = model.opset_imports.get("", 0)
    if opset < OLDEST_OPSET:
        raise ClikartError(
            f"The model has ONNX opset {opset}. Export it with opset {OLDEST_OPSET} or later."
        )
    for node in model.graph.all_nodes():
        if (name := _NOW_INPUTS.get(node.op_type, "")) in node.attributes:
            moved = constant(np.array(node.attributes.pop(name).value, np.int64))
            node.resize_inputs(2)
            node.replace_input_with(1, moved)
        elif node.op_type == "Split" and opset < 18 and not any(node.inputs[1:]):
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
    model.opset_imports[""] = min(max(opset, OPSET), NEWEST_OPSET)
