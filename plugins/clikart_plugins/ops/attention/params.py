"""What one layer's attention computes, what it keeps, and what the kernels take."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.base import Op
from clikart_plugins.state import CacheLayout, LayerSpec

# Rows move in 16-byte pieces. A latent row lies in two halves, each of such pieces.
HEAD_DIMS = range(8, 513, 8)
FP8_HEAD_DIMS = range(16, 513, 16)
LONGEST_LATENT = 576
NARROW = 256
"""Up to this head size, one warp's registers hold 16 rows of the output."""
WIDE_ROWS = 32
"""The tallest tile of any wider head."""


def keys_seen(positions: Any, window: int, chunked: bool) -> Any:
    """The most keys that queries at these positions see. Takes NumPy arrays and tensors alike."""
    return positions % window + 1 if chunked else window


@dataclass(frozen=True, kw_only=True)
class AttentionParams(Op):
    """Causal attention of one layer. For a query at position i, head h and a key at j <= i:

        score = scale * (q . k)
        score = softcap * tanh(score / softcap)     if softcap is set
        score = score + alibi_slopes[h] * (j - i)   if alibi_slopes is set

    The query sees the `window` latest keys, its own included. If `chunked`, it sees only those
    with `j // window == i // window`. `sinks[h]` is one more score in the softmax, with no value.
    Query head h reads KV head `h // (heads // kv_heads)`.

    If `latent`, k and v are the two halves of one row of `head_dim`, which is both the key and the
    value. That is multi-head latent attention, once the graph has moved the projections that expand
    the latent onto q and the output.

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
    chunked: bool = False
    latent: bool = False

    op_type: ClassVar = "KVCacheAttention"
    inputs: ClassVar = ("q", "k", "v")
    """q is `[T, heads, head_dim]`, and k and v are `[T, kv_heads, stored_dim]`."""
    outputs: ClassVar = ("out",)
    stored: ClassVar = ("k", "v")
    causal: ClassVar[bool] = True
    attributes: ClassVar = {
        **dict.fromkeys(("heads", "kv_heads", "head_dim", "window", "chunked", "latent"), "int32"),
        **dict.fromkeys(("scale", "softcap", "alibi_slopes", "sinks"), "float32"),
    }

    @classmethod
    def padded(
        cls, heads: int, kv_heads: int, key_dim: int, value_dim: int, *, latent: bool = False
    ) -> "AttentionParams":
        """With a scale of 1. The op has one head size, in whole 16-byte loads."""
        step = HEAD_DIMS.step * (2 if latent else 1)
        size = -(-(key_dim + value_dim if latent else max(key_dim, value_dim)) // step) * step
        unpadded = None if key_dim == value_dim == size else (key_dim, value_dim)
        return cls(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=size,
            scale=1.0,
            unpadded=unpadded,
            latent=latent,
        )

    @property
    def stored_dim(self) -> int:
        return self.head_dim // 2 if self.latent else self.head_dim

    @property
    def decode_launches(self) -> int:
        """Keys are appended apart where a KV head's queries can exceed a tile's rows."""
        rows = WIDE_ROWS if self.head_dim > NARROW else 64
        return 1 if self.heads // self.kv_heads <= rows else 2

    def state(self, layout: CacheLayout) -> LayerSpec | int:
        return LayerSpec(
            kv_heads=self.kv_heads,
            head_dim=self.stored_dim,
            layout=layout,
            window=self.window,
            unpadded=self.unpadded,
            latent=self.latent,
        )

    def check_supported(self, *, fp8: bool = False) -> None:
        sizes = FP8_HEAD_DIMS if fp8 else HEAD_DIMS
        if self.latent:
            sizes = range(2 * sizes.step, LONGEST_LATENT + 1, 2 * sizes.step)
        if self.head_dim not in sizes:
            raise ClikartError(
                f"The attention kernels take {'latent' if self.latent else 'head'} sizes that are "
                f"multiples of {sizes.step} up to "
                f"{sizes[-1]}{' with an FP8 cache' if fp8 else ''}, and this one is "
                f"{self.head_dim}. "
                + ("Use a 16-bit cache." if fp8 else "Build with --layout concat.")
            )
        if self.heads % self.kv_heads:
            raise ClikartError(
                f"{self.heads} query heads do not divide among {self.kv_heads} KV heads."
            )
        if self.chunked and self.window is None:
            raise ClikartError("Chunked attention needs a window, which is the length of a chunk.")
        for name in ("scale", "softcap", "window"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ClikartError(f"The attention {name} must be positive, and is {value}.")
        for name in ("alibi_slopes", "sinks"):
            values = getattr(self, name)
            if values is not None and len(values) != self.heads:
                raise ClikartError(f"{name} has {len(values)} values for {self.heads} heads.")


@dataclass(frozen=True, kw_only=True)
class SharedAttention(AttentionParams):
    """Attention to the keys and values that an earlier op has appended. It stores nothing.

    Its KV heads and sizes are that op's, and it sees no key that that op's window has let go.
    """

    kind: Literal["shared_attention"] = "shared_attention"  # type: ignore[assignment]
    source: int
    """The earlier op's index in the model."""

    op_type: ClassVar = "SharedKVAttention"
    inputs: ClassVar = ("q",)  # type: ignore[assignment]
    stored: ClassVar = ()  # type: ignore[assignment]
    attributes: ClassVar = AttentionParams.attributes | {"source": "int32"}

    @property
    def decode_launches(self) -> int:
        return 1

    def state(self, layout: CacheLayout) -> int:
        return self.source


@dataclass(frozen=True, kw_only=True)
class CrossAttention(AttentionParams):
    """Attention to all of an encoder's keys, which the cache holds from the sequence's start.

    It stores nothing, and has no window and no bias: the keys have no order to it.
    """

    kind: Literal["cross_attention"] = "cross_attention"  # type: ignore[assignment]
    encoder_len: int
    """The most keys."""

    op_type: ClassVar = "CrossKVAttention"
    inputs: ClassVar = ("q",)  # type: ignore[assignment]
    stored: ClassVar = ()  # type: ignore[assignment]
    causal: ClassVar = False

    @property
    def decode_launches(self) -> int:
        return 1

    def state(self, layout: CacheLayout) -> LayerSpec:
        return LayerSpec(
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            layout=layout,
            unpadded=self.unpadded,
            encoder_len=self.encoder_len,
        )

    def check_supported(self, *, fp8: bool = False) -> None:
        super().check_supported(fp8=fp8)
        if self.window or self.alibi_slopes or self.latent:
            raise ClikartError("Cross-attention takes no window, no ALiBi and no latent.")
