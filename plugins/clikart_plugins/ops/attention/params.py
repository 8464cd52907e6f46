"""What one layer's attention computes, what it keeps, and what the kernels take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.base import Op, T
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

    The graph applies any norms and rotary to q and k, unless the op is a `FusedAttention`.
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
class FusedAttention(AttentionParams):
    """Attention that reads its heads where one product left them, and may normalize q and k:

        x = x / sqrt(mean(x ** 2) + epsilon) * q_norm or k_norm     for each head, in float32

    `heads.py` has the definition.
    """

    kind: Literal["fused_attention"] = "fused_attention"  # type: ignore[assignment]
    width: int
    q_columns: tuple[int, int, int]
    """Where head 0 starts, the step from one KV head's queries to the next one's, and that between
    the queries of one KV head."""
    k_columns: tuple[int, int]
    """Where head 0 starts, and the step between heads. `v_columns` is alike."""
    v_columns: tuple[int, int]
    q_norm: tuple[float, ...] | None = None
    k_norm: tuple[float, ...] | None = None
    epsilon: float | None = None

    op_type: ClassVar = "FusedKVCacheAttention"
    inputs: ClassVar = ("qkv",)  # type: ignore[assignment]
    """`[T, width]`"""
    attributes: ClassVar = {
        **AttentionParams.attributes,
        **dict.fromkeys(("width", "out_width", "q_columns", "k_columns", "v_columns"), "int32"),
        **dict.fromkeys(("q_norm", "k_norm", "epsilon"), "float32"),
    }

    @classmethod
    def output_shapes(
        cls, shapes: Sequence[Sequence[T]], size: Callable[[str], T]
    ) -> list[Sequence[T]]:
        return [(shapes[0][0], size("out_width"))]

    @property
    def out_width(self) -> int:
        """The output is `[T, out_width]`. Before an int4 product, a reshape would cost a launch."""
        return self.heads * self.head_dim

    def check_supported(self, *, fp8: bool = False) -> None:
        super().check_supported(fp8=fp8)
        if self.latent or self.head_dim > NARROW:
            raise ClikartError(f"Fused attention takes heads of up to {NARROW}, and no latent.")
        last = (1, self.kv_heads - 1, self.heads // self.kv_heads - 1)
        for columns in (self.q_columns, self.k_columns, self.v_columns):
            end = sum(step * count for step, count in zip(columns, last, strict=False))
            uneven = any(number < 0 or number % 8 for number in (*columns, self.width))
            if uneven or end + self.head_dim > self.width:
                raise ClikartError(
                    f"Heads must lie within the product's {self.width} columns, all in multiples "
                    f"of 8, and these start at {columns}."
                )
        sizes = {len(weights or ()) for weights in (self.q_norm, self.k_norm)}
        if sizes != {self.head_dim if (self.epsilon or 0) > 0 else 0}:
            raise ClikartError(
                f"The norms need a positive epsilon, and {self.head_dim} weights each for q and k."
            )


@dataclass(frozen=True, kw_only=True)
class RotaryAttention(FusedAttention):
    """After any norm, it turns each pair (a, b) among the first `rotary_dim` of q's and k's heads
    into (a cos - b sin, b cos + a sin).

    The graph makes the cosines and sines once per step, from the true positions and in float32, so
    any scaling of the frequencies or of the results is in them.
    """

    kind: Literal["rotary_attention"] = "rotary_attention"  # type: ignore[assignment]
    rotary_dim: int
    interleaved: bool = False
    """A pair is neighbours, and not `rotary_dim / 2` apart."""
    table: int = 0
    """Layers with the same number read the same tensor of angles."""

    op_type: ClassVar = "RotaryKVCacheAttention"
    inputs: ClassVar = ("qkv", "angles")  # type: ignore[assignment]
    """`angles` is `[T, rotary_dim]`: the pairs' cosines, then their sines."""
    wide: ClassVar = ("angles",)
    attributes: ClassVar = FusedAttention.attributes | dict.fromkeys(
        ("rotary_dim", "interleaved"), "int32"
    )

    def tensor_names(self, index: int, parts: Sequence[str]) -> tuple[str, ...]:
        own = zip(parts, super().tensor_names(index, parts), strict=True)
        return tuple(f"angles.{self.table}" if part == "angles" else name for part, name in own)

    def check_supported(self, *, fp8: bool = False) -> None:
        super().check_supported(fp8=fp8)
        if self.rotary_dim not in range(2, self.head_dim + 1, 2):
            raise ClikartError(
                f"Rotary turns pairs in a head of {self.head_dim}, not {self.rotary_dim} values."
            )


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
