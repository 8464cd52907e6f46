"""Grouped products and onnxruntime's mixtures of experts, as a gather of weights and a product.

That is the form in which the packed layouts find the experts op, which copies no weight.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.decoder.lowering.dense import add_optional
from clikart_builder.graph.edit import attribute, constant, make_node, op
from clikart_builder.graph.quantized import Dequantized, Quantized, signed, unpack

_FUNCTIONS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "identity": lambda x: x,
    "relu": op.Relu,
    "relu2": lambda x: op.Mul(x, op.Relu(x)),
    "gelu": lambda x: op.Gelu(x, approximate="tanh"),
    "geglu": lambda x: op.Gelu(x, approximate="tanh"),
    "silu": lambda x: op.Mul(x, op.Sigmoid(x)),
}


def lacks_cpu_kernel(node: ir.Node) -> bool:
    """Whether onnxruntime's CPU refuses the node, or does not compute it in float32."""
    if node.op_type not in ("MoE", "QMoE"):
        return node.op_type == "GroupedMatMul"
    kind, quantized = attribute(node, "activation_type", "relu"), node.op_type == "QMoE"
    return (
        any(node.inputs[8:9] if quantized else node.inputs[6:7])
        or kind in ("relu2", "geglu")
        or (kind == "swiglu" and attribute(node, "swiglu_fusion") != 1)
        or (quantized and kind != "swiglu")
        or bool(attribute(node, "swiglu_limit_after_activation"))
        or attribute(node, "quant_type", "int") != "int"
        or (attribute(node, "expert_weight_bits") == 8 and attribute(node, "block_size", 0) > 0)
    )


def gathered_product(
    x: ir.Value, weights: ir.Value, choices: ir.Value, bias: ir.Value | None, transposed: bool
) -> ir.Value:
    """x `[M, 1 or S, K]` and choices `[M, S]` to `[M, S, N]`.

    The weights are `[experts, K, N]`, or `[experts, N, K]` if `transposed`.
    """
    picked, axis = op.Gather(weights, choices), [3 if transposed else 2]
    rows = op.Unsqueeze(x, axis)
    product = op.MatMul(picked, rows) if transposed else op.MatMul(rows, picked)
    return add_optional(op.Squeeze(product, axis), bias and op.Gather(bias, choices))


def grouped_matmul(call: Call) -> list[ir.Value]:
    x, transposed = op.Unsqueeze(call[0], [1]), bool(call.get("transB"))
    return [gathered_product(x, call[1], call[2], call.optional(3), transposed)]


def moe(call: Call) -> list[ir.Value]:
    slots = (2, 4, 6) if call.optional(6) else (2, 4)
    layers = [(call[slot], call.optional(slot + 1)) for slot in slots]
    return [_mixture(call, layers, call.weight(4).shape.numpy(), None)]


def quantized_moe(call: Call) -> list[ir.Value]:
    call.ignore("accuracy_level")
    weights = [_quantized(call, index) for index in range(3 if call.optional(8) else 2)]
    layers = [(constant(Dequantized(w)), call.optional(4 + 3 * i)) for i, w in enumerate(weights)]
    return [_mixture(call, layers, weights[1].shape, call.optional(14))]


def _mixture(
    call: Call,
    layers: list[tuple[ir.Value, ir.Value | None]],
    down_shape: Sequence[int],
    mixing: ir.Value | None,
) -> ir.Value:
    """`layers` are the weights and biases of FC1, FC2 and any FC3."""
    call.require(use_sparse_mixer=0)
    experts, hidden, inner = down_shape
    scores = op.Reshape(call[1], [-1, experts])
    _, choices = make_node("TopK", scores, [call.get("k", 1)], outputs=2).outputs
    mixing = op.Softmax(scores) if mixing is None else op.Reshape(mixing, [-1, experts])
    shares = op.GatherElements(mixing, choices, axis=1)
    if call.get("normalize_routing_weights"):
        shares = op.Div(shares, op.ReduceSum(shares, [1]))

    def product(x: ir.Value, index: int) -> ir.Value:
        weights, bias = layers[index]
        return gathered_product(x, weights, choices, bias, transposed=True)

    x = op.Reshape(call[0], [-1, 1, hidden])
    gate, up = product(x, 0), product(x, 2) if layers[2:] else None
    kind, fusion = call.get("activation_type", "relu"), call.get("swiglu_fusion", 0)
    if kind in ("swiglu", "geglu") and up is None:
        # Files from before the attribute existed leave it out, and are interleaved.
        cuts = (
            ((0, inner, 1), (inner, 2 * inner, 1))
            if fusion == 2
            else ((0, 2 * inner, 2), (1, 2 * inner, 2))
        )
        gate, up = (op.Slice(gate, [first], [end], [2], [step]) for first, end, step in cuts)
    out = op.Mul(product(_activation(call, kind, gate, up), 1), op.Unsqueeze(shares, [2]))
    return op.Reshape(op.ReduceSum(out, [1], keepdims=0), op.Shape(call[0]))


def _activation(call: Call, kind: str, gate: ir.Value, up: ir.Value | None) -> ir.Value:
    alpha, beta = call.get("activation_alpha", 1.0), call.get("activation_beta", 0.0)
    limit, after = call.get("swiglu_limit", np.inf), call.get("swiglu_limit_after_activation")
    if kind in _FUNCTIONS:
        return _FUNCTIONS[kind](gate) if up is None else op.Mul(_FUNCTIONS[kind](gate), up)
    if kind != "swiglu":
        call.refuse(f"activation_type={kind}")
    gate = gate if after else op.Min(gate, limit)
    gate = op.Mul(gate, op.Sigmoid(op.Mul(gate, alpha)))
    return op.Mul(op.Min(gate, limit) if after else gate, op.Add(op.Clip(up, -limit, limit), beta))


def _quantized(call: Call, index: int) -> Quantized:
    """QMoE's FC1, FC2 or FC3, for `index` 0, 1 or 2."""
    kind, block = call.get("quant_type", "int"), max(call.get("block_size", 0), 0)
    bits = call.get(f"fc{index + 1}_expert_weight_bits", call.get("expert_weight_bits", 4))
    if kind not in ("int", "fp8") or (kind == "fp8" and not block):
        call.refuse(f"quant_type={kind}" + " and no block_size" * (kind == "fp8"))
    if call.get("weights_prepacked") == 1:
        call.refuse("weights that are prepacked for its CUDA kernels")
    stored, scales = call.weight(2 + 3 * index), call.weight(3 + 3 * index)
    experts, rows, row_bytes = stored.shape.numpy()
    scale_type = getattr(scales, "stored", scales).dtype
    if kind == "fp8":
        return Quantized(
            element="fp8",
            shape=(experts, rows, row_bytes),
            block=(block, block),
            codes=lambda: stored.numpy().view(np.uint8),
            scales=scales.numpy,
            scale_type=scale_type,
        )
    columns = row_bytes * 8 // bits
    blocks = scales.size // (experts * rows)
    zeros = call.weight(11 + index) if call.optional(11 + index) else None

    def numbers(tensor: ir.TensorProtocol, count: int) -> np.ndarray:
        return signed(unpack(tensor.numpy(), bits)[..., :count], bits)

    def points(tensor: ir.TensorProtocol) -> np.ndarray:
        """Those of whole rows are packed along the rows."""
        return numbers(tensor, rows if len(tensor.shape) == 2 else blocks).reshape(
            experts, rows, -1
        )

    return Quantized(
        element="int8" if bits == 8 else "int4",
        shape=(experts, rows, columns),
        block=(1, columns // blocks),
        codes=lambda: numbers(stored, columns),
        scales=lambda: scales.numpy().reshape(experts, rows, blocks),
        scale_type=scale_type,
        zeros=None if zeros is None else lambda: points(zeros),
    )
