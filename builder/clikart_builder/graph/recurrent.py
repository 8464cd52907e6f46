"""The two nodes that carry recurrent state, in the form that onnxruntime runs.

TensorRT has neither, so they stay as they are until the rewrite makes them ops.
"""

from collections.abc import Sequence

import onnx_ir as ir

from clikart_builder.graph.edit import attribute
from clikart_trt.specs import Shape

DOMAIN = "com.microsoft"
CONVOLUTION, LINEAR_ATTENTION = "CausalConvWithState", "LinearAttention"
PAST = 3
"""The input with the state, in both. Output 1 has the next state."""


def is_recurrent(node: ir.Node) -> bool:
    return node.op_type in (CONVOLUTION, LINEAR_ATTENTION) and node.domain == DOMAIN


def output_shapes(node: ir.Node, shapes: Sequence[Shape]) -> list[Shape]:
    """From those of the node's given inputs."""
    if node.op_type == CONVOLUTION:
        x, weight = shapes[:2]
        return [x, (*x[:2], (weight[-1] - 1) * attribute(node, "dilation", 1))]
    q, _, v = shapes[:3]
    q_heads, heads = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    value_dim = v[-1] // heads
    return [(*v[:2], max(q_heads, heads) * value_dim), (v[0], heads, q[-1] // q_heads, value_dim)]
