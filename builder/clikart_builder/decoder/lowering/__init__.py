"""Rewrites fused operators as standard ones, which TensorRT parses and the rewrite can measure."""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from clikart_builder.decoder.lowering import attention, dense, experts, quantized, recurrent, rotary
from clikart_builder.decoder.lowering.call import Call
from clikart_builder.graph.edit import replace, tidy
from clikart_builder.graph.recurrent import is_recurrent
from clikart_plugins.errors import ClikartError

_ORT = "com.microsoft"
_RULES: dict[tuple[str, str], Callable[[Call], Sequence[ir.Value | None]]] = {
    ("", "Attention"): attention.standard,
    ("", "GroupedMatMul"): experts.grouped_matmul,
    ("", "CausalConvWithState"): recurrent.convolution,
    ("", "LinearAttention"): recurrent.linear_attention,
    ("", "RotaryEmbedding"): rotary.standard,
    ("", "SimplifiedLayerNormalization"): dense.simplified_norm,
    (_ORT, "BiasGelu"): dense.gelu,
    (_ORT, "CausalConvWithState"): recurrent.convolution,
    (_ORT, "FastGelu"): dense.gelu,
    (_ORT, "FusedMatMul"): dense.fused_matmul,
    (_ORT, "GatedRMSNorm"): recurrent.gated_norm,
    (_ORT, "GatherBlockQuantized"): quantized.gather,
    (_ORT, "Gelu"): dense.gelu,
    (_ORT, "GroupQueryAttention"): attention.group_query,
    (_ORT, "LinearAttention"): recurrent.linear_attention,
    (_ORT, "LinearAttentionGate"): recurrent.gates,
    (_ORT, "MRotaryEmbedding"): rotary.multi_axis,
    (_ORT, "MatMulNBits"): quantized.matmul,
    (_ORT, "MoE"): experts.moe,
    (_ORT, "MultiHeadAttention"): attention.multi_head,
    (_ORT, "QMoE"): experts.quantized_moe,
    (_ORT, "QuickGelu"): dense.quick_gelu,
    (_ORT, "RotaryEmbedding"): rotary.contrib,
    (_ORT, "SkipLayerNormalization"): dense.skip_norm,
    (_ORT, "SkipSimplifiedLayerNormalization"): dense.skip_norm,
}


def lower(model: ir.Model) -> ir.Model:
    """Consumes `model`."""
    for node in list(model.graph):
        if (rule := _RULES.get((node.domain, node.op_type))) is None:
            continue
        call = Call(node, model.opset_imports[""])
        results = rule(call)
        call.check_all_read()
        for index, old in enumerate(node.outputs):
            if (new := results[index] if index < len(results) else None) is not None:
                replace(old, new)
            elif old.uses() or old.is_graph_output():
                call.refuse(f"its output {index}")
    model = tidy(model)
    nodes = (node for node in model.graph.all_nodes() if not is_recurrent(node))
    unknown = {n.op_type for n in nodes if not onnx.defs.has(n.op_type, n.domain)}
    if unknown:
        raise ClikartError(
            f"The model uses {', '.join(sorted(unknown))}, which TensorRT cannot parse and "
            "clikart-trt cannot lower. Export it without onnxruntime's fusions or quantization."
        )
    return model
