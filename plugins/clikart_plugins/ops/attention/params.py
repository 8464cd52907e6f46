"""What one layer's attention computes, what it keeps, and what the kernels take."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.base import Op
from clikart_plugins.state import CacheLayout, LayerSpec

# Rows move in 16-byte pieces, and a warp's output accumulators fill its registers at 256.
HEAD_DIMS = range(8, 257, 8)
FP8_HEAD_DIMS = range(16, 257, 16)


@dataclass(frozen=True, kw_only=True)
class AttentionParams(Op):
    """Causal attention of one layer. For a query at position i, head h and a key at j <= i:

        score = scale * (q . k)
        score = softcap * tanh(score / softcap)     if softcap is set
        score = score + alibi_slopes[h] * (j - i)   if alibi_slopes is set

    The query sees the `window` latest keys, its own included. `sinks[h]` is one more score in the
    softmax, with no value. Query head h reads KV head `h // (heads // kv_heads)`.

    Rotary is no part of the op: the graph applies it to q and k, at each token's true position.
    """

    kind: Literal["attention"] = "attention"
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    sinks: tuple[float, ...] | None = None
    unpadded: tuple[int, int] | None = None
    """The model's own key and value sizes, where zeros fill them up to `head_dim`."""

    op_type: ClassVar = "KVCacheAttention"
    inputs: ClassVar = ("q", "k", "v")
    """q is `[T, heads, head_dim]`, and k and v are `[T, kv_heads, head_dim]`."""
    outputs: ClassVar = ("out",)
    stored: ClassVar = ("k", "v")
    attributes: ClassVar = {
        **dict.fromkeys(("heads", "kv_heads", "head_dim", "window"), "int32"),
        **dict.fromkeys(("scale", "softcap", "alibi_slopes", "sinks"), "float32"),
    }

    @classmethod
    def padded(cls, heads: int, kv_heads: int, key_dim: int, value_dim: int) -> "AttentionParams":
        """With a scale of 1. The op has one head size, in whole 16-byte loads."""
        size = -(-max(key_dim, value_dim) // HEAD_DIMS.step) * HEAD_DIMS.step
        unpadded = None if key_dim == value_dim == size else (key_dim, value_dim)
        return cls(heads=heads, kv_heads=kv_heads, head_dim=size, scale=1.0, unpadded=unpadded)

    @property
    def decode_launches(self) -> int:
        """Keys are appended apart where a KV head's queries can exceed a tile's 64 rows."""
        return 1 if self.heads // self.kv_heads <= 64 else 2

    def state(self, layout: CacheLayout) -> LayerSpec:
        return LayerSpec(
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            layout=layout,
            window=self.window,
            unpadded=self.unpadded,
        )

    def check_supported(self, *, fp8: bool = False) -> None:
        sizes = FP8_HEAD_DIMS if fp8 else HEAD_DIMS
        if self.head_dim not in sizes:
            raise ClikartError(
                f"The attention kernels take head sizes that are multiples of {sizes.step} up to "
                f"{sizes[-1]}{' with an FP8 cache' if fp8 else ''}, and this one is "
                f"{self.head_dim}. "
                + ("Use a 16-bit cache." if fp8 else "Build with --layout concat.")
            )
        if self.heads % self.kv_heads:
            raise ClikartError(
                f"{self.heads} query heads do not divide among {self.kv_heads} KV heads."
            )
        for name in ("scale", "softcap", "window"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ClikartError(f"The attention {name} must be positive, and is {value}.")
        for name in ("alibi_slopes", "sinks"):
            values = getattr(self, name)
            if values is not None and len(values) != self.heads:
                raise ClikartError(f"{name} has {len(values)} values for {self.heads} heads.")
