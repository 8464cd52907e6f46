"""One folder for each op. This list and the one in `executors.py` are all that name them."""

from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.base import Op

AnyOp = AttentionParams
OP_TYPES: dict[str, type[Op]] = {kind.op_type: kind for kind in (AttentionParams,)}
"""By the `op_type` of their ONNX nodes."""
