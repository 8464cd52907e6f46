"""What each recurrent op computes, and what it keeps. States are float32, and start as zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.base import Op, Weight
from clikart_plugins.state import CacheLayout, RecurrentSpec

LARGEST_KEY = 256
"""A program holds all of a head's key rows in registers."""


@dataclass(frozen=True, kw_only=True)
class RecurrentOp(Op):
    """Its output has the shape of its first input."""

    outputs: ClassVar = ("out",)

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """For one token."""
        raise NotImplementedError

    def state(self, layout: CacheLayout) -> RecurrentSpec:
        return RecurrentSpec(self.state_shape)


@dataclass(frozen=True, kw_only=True)
class CausalConvParams(RecurrentOp):
    """ONNX's CausalConvWithState. For each channel, with zeros before the first token:

        out[t] = bias + sum(weight[j] * x[t - (taps - 1 - j) * dilation] for j in range(taps))

    and then SiLU, if `silu`. The state is the latest inputs, oldest first.
    """

    kind: Literal["convolution"] = "convolution"
    channels: int
    taps: int
    dilation: int = 1
    silu: bool = False

    op_type: ClassVar = "CausalConv"
    inputs: ClassVar = ("x",)
    attributes: ClassVar = dict.fromkeys(("channels", "taps", "dilation", "silu"), "int32")

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.taps - 1) * self.dilation, self.channels

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [(self.channels,)]

    @property
    def weights(self) -> dict[str, Weight]:
        return {
            "weight": Weight((self.taps, self.channels), "float32"),
            "bias": Weight((self.channels,), "float32"),
        }


@dataclass(frozen=True, kw_only=True)
class LinearAttentionParams(RecurrentOp):
    """ONNX's LinearAttention. Each head has a matrix S `[key_dim, value_dim]`. For each token:

        S = exp(decay) * S
        u = beta * (v - S^T k)  if `delta`, else v
        S = S + outer(k, u)
        out = scale * S^T q

    Head h reads the q and k of head `h // (heads // key_heads)`. With `delta` this is a gated
    delta net, and without it Mamba 2, whose C, B and dt * x are q, k and v.
    """

    kind: Literal["linear_attention"] = "linear_attention"
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    scale: float
    delta: bool
    decay_per_key: bool = False
    """Whether each row of S has its own decay. Otherwise each head has."""

    op_type: ClassVar = "RecurrentAttention"
    inputs: ClassVar = ("v", "q", "k", "decay", "beta")
    attributes: ClassVar = {
        **dict.fromkeys(("heads", "key_heads", "key_dim", "value_dim"), "int32"),
        **{"delta": "int32", "decay_per_key": "int32", "scale": "float32"},
    }

    @classmethod
    def grows(cls, size: Callable[[str], Any]) -> bool:
        """The delta rule replaces what S holds. Without it, a head that barely decays sums on."""
        return not size("delta")

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dim, self.value_dim

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        keys = self.key_heads, self.key_dim
        decay = self.heads, self.key_dim if self.decay_per_key else 1
        return [(self.heads, self.value_dim), keys, keys, decay, (self.heads, 1)]

    def check_supported(self, *, fp8: bool = False) -> None:
        _require_small("Linear attention's key size", self.key_dim)


@dataclass(frozen=True, kw_only=True)
class SelectiveScanParams(RecurrentOp):
    """Mamba 1's scan: linear attention with one head for each channel, values of size 1, and a
    decay that is never written out. With S `[channels, size]`, for each token:

        S = exp(dt[:, None] * rate) * S + outer(v, k)
        out = S @ q
    """

    kind: Literal["selective_scan"] = "selective_scan"
    channels: int
    size: int

    op_type: ClassVar = "SelectiveScan"
    inputs: ClassVar = ("v", "q", "k", "dt")
    attributes: ClassVar = {"channels": "int32", "size": "int32"}

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.channels, self.size

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [(self.channels,), (self.size,), (self.size,), (self.channels,)]

    @property
    def weights(self) -> dict[str, Weight]:
        return {"rate": Weight(self.state_shape, "float32")}

    def check_supported(self, *, fp8: bool = False) -> None:
        _require_small("A selective scan's state size", self.size)


def _require_small(what: str, size: int) -> None:
    if size > LARGEST_KEY:
        raise ClikartError(
            f"{what} is {size}, and the GPU kernels take up to {LARGEST_KEY}. "
            "`--backend onnxruntime` builds it for the CPU."
        )
