"""onnxruntime's fused norms, activations and products."""

import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.graph.edit import op


def add_optional(x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return x if bias is None else op.Add(x, bias)


def simplified_norm(call: Call) -> list[ir.Value]:
    call.ignore("stash_type")
    axis, epsilon = call.get("axis", -1), call.get("epsilon", 1e-5)
    return [op.RMSNormalization(call[0], call[1], axis=axis, epsilon=epsilon)]


def skip_norm(call: Call) -> list[ir.Value | None]:
    rms = call.node.op_type == "SkipSimplifiedLayerNormalization"
    total = add_optional(op.Add(call[0], call[1]), call.optional(3 if rms else 4))
    epsilon = call.get("epsilon", 1e-12)
    if rms:
        normed = op.RMSNormalization(total, call[2], axis=-1, epsilon=epsilon)
    else:
        normed = op.LayerNormalization(total, call[2], call.optional(3), axis=-1, epsilon=epsilon)
    return [normed, None, None, total]


def gelu(call: Call) -> list[ir.Value]:
    approximate = "tanh" if call.node.op_type == "FastGelu" else "none"
    return [op.Gelu(add_optional(call[0], call.optional(1)), approximate=approximate)]


def quick_gelu(call: Call) -> list[ir.Value]:
    return [op.Mul(call[0], op.Sigmoid(op.Mul(call[0], call.get("alpha", 1.702))))]


def fused_matmul(call: Call) -> list[ir.Value]:
    call.require(transBatchA=0, transBatchB=0)

    sides = [call[0], call[1]]
    for index, flag in enumerate(("transA", "transB")):
        if call.get(flag):
            *outer, rows, columns = range(call.rank(index))
            sides[index] = op.Transpose(sides[index], perm=[*outer, columns, rows])
    return [op.Mul(op.MatMul(*sides), call.get("alpha", 1.0))]
