"""ONNX's and onnxruntime's recurrent operators in one form, and the gates that come with them."""

from typing import Any

import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.graph.edit import FLOAT, make_node, op
from clikart_builder.graph.recurrent import DOMAIN


def convolution(call: Call) -> list[ir.Value]:
    call.require(ndim=1, channels_last=0, state_window=0, state_length=0, state_update_capacity=0)
    call.require(input_channel_offset=0, input_channels=0)
    call.ignore("state_channels_last")
    activation = _one_of(call, "activation", "none", "silu", "swish")
    dilation = call.get("dilation", 1)
    if dilation < 1:
        call.refuse(f"dilation={dilation}")
    return _node(call, 4, activation=activation, dilation=dilation if dilation > 1 else None)


def linear_attention(call: Call) -> list[ir.Value]:
    """onnxruntime's `kv_num_heads` counts the value heads, and the key's width gives the others."""
    call.require(state_window=0)
    call.ignore("chunk_size")
    rule = _one_of(call, "update_rule", "gated_delta", "gated", "delta", "linear")
    for index, name, needed in ((4, "decay", "gated" in rule), (5, "beta", "delta" in rule)):
        if needed and call.optional(index) is None:
            call.refuse(f"the update rule {rule} and no {name}")
    q_heads, kv_heads = call.get("q_num_heads", 0), call.get("kv_num_heads", 0)
    heads = call.get("v_num_heads") or kv_heads
    if min(q_heads, heads) < 1 or max(q_heads, heads) % min(q_heads, heads):
        call.refuse(f"{q_heads} query heads and {heads} value heads")
    sizes = {"q_num_heads": q_heads, "kv_num_heads": heads}
    return _node(call, 6, update_rule=rule, scale=call.get("scale", 0.0), **sizes)


def _one_of(call: Call, name: str, *known: str) -> str:
    """The first is the default."""
    if (value := call.get(name, known[0])) not in known:
        call.refuse(f"{name}={value}")
    return value


def _node(call: Call, inputs: int, **attributes: Any) -> list[ir.Value]:
    given = map(call.optional, range(inputs))
    node = make_node(call.node.op_type, *given, outputs=2, domain=DOMAIN, **attributes)
    # ONNX cannot infer them, and later rules ask for ranks.
    node.outputs[0].dtype, node.outputs[0].shape = FLOAT, ir.Shape([None] * 3)
    return list(node.outputs)


def gates(call: Call) -> list[ir.Value | None]:
    decay, b = op.Mul(op.Softplus(op.Add(call[0], call[1])), call[2]), call.optional(3)
    return [decay, None if b is None else op.Sigmoid(b)]


def gated_norm(call: Call) -> list[ir.Value]:
    """Each run of the scale's length is normalized by itself."""
    x, gate = call[0], call[2]
    runs = op.Reshape(x, [0] * (call.rank(0) - 1) + [-1, call.weight(1).size])
    normed = op.RMSNormalization(runs, call[1], axis=-1, epsilon=call.get("epsilon", 1e-5))
    factor = op.Sigmoid(gate)
    if _one_of(call, "activation", "silu", "swish", "sigmoid") != "sigmoid":
        factor = op.Mul(gate, factor)
    return [op.Mul(op.Reshape(normed, [0] * (call.rank(0) - 1) + [-1]), factor)]
