"""One folder for each op. This list and the one in `executors.py` are all that name them."""

from typing import get_args

from clikart_plugins.ops.attention.params import (
    AttentionParams,
    CrossAttention,
    FusedAttention,
    RotaryAttention,
    SharedAttention,
)
from clikart_plugins.ops.base import Op
from clikart_plugins.ops.experts.params import ExpertsParams
from clikart_plugins.ops.recurrent.params import (
    CausalConvParams,
    LinearAttentionParams,
    SelectiveScanParams,
)

AnyOp = (
    AttentionParams
    | FusedAttention
    | RotaryAttention
    | SharedAttention
    | CrossAttention
    | ExpertsParams
    | CausalConvParams
    | LinearAttentionParams
    | SelectiveScanParams
)
OP_TYPES: dict[str, type[Op]] = {kind.op_type: kind for kind in get_args(AnyOp)}
"""By the `op_type` of their ONNX nodes."""
