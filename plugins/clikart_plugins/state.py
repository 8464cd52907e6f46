"""What each layer keeps for a sequence, and the row groups: layers that share their indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, ClassVar, Literal

from clikart_plugins.errors import CacheError, require_whole

if TYPE_CHECKING:
    import torch

    from clikart_plugins.indices import IndexBuffers

CacheLayout = Literal["paged", "continuous"]
CHECKPOINTS = 9
"""The most states that a step stores for one sequence, beside its last."""
STATE_COLUMNS = 1 + 2 * (CHECKPOINTS + 1)
"""The width of the recurrent group's `kvcache_start`."""


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer's cache. `window` counts the keys that a query sees, its own included."""

    kv_heads: int
    head_dim: int
    """As stored."""
    layout: CacheLayout = "paged"
    window: int | None = None
    unpadded: tuple[int, int] | None = field(default=None, compare=False)
    """The model's own key and value sizes, where zeros fill them up to `head_dim`."""
    encoder_len: int | None = None
    """Set for cross-attention, whose keys an encoder writes once: the most that it writes."""
    latent: bool = field(default=False, compare=False)
    """The model's key and value lie end to end in one row, and are stored as its two halves."""

    def __post_init__(self) -> None:
        require_whole("LayerSpec.kv_heads", self.kv_heads, 1)
        require_whole("LayerSpec.head_dim", self.head_dim, 1)
        if self.window is not None:
            require_whole("LayerSpec.window", self.window, 1)
        if self.encoder_len is not None:
            require_whole("LayerSpec.encoder_len", self.encoder_len, 1)
        if self.layout not in ("paged", "continuous"):
            raise CacheError(
                f"LayerSpec.layout must be 'paged' or 'continuous', not {self.layout!r}."
            )

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    def first_needed(self, length: int) -> int:
        """The earliest key that the token after `length` tokens sees."""
        return 0 if self.window is None else max(0, length - self.window + 1)

    def can_rewind(self, length: int, start: int) -> bool:
        """Whether a sequence whose keys begin at position `start` can go back to `length`."""
        return not length or start <= self.first_needed(length)


@dataclass(frozen=True)
class RecurrentSpec:
    """One layer's float32 state, whose size does not grow with the sequence. It starts as zeros,
    and cannot go back to a length at which it was not stored."""

    shape: tuple[int, ...]

    layout: ClassVar = "recurrent"
    window: ClassVar[None] = None
    encoder_len: ClassVar[None] = None
    values_per_token: ClassVar = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        for size in self.shape:
            require_whole("Each size of RecurrentSpec.shape", size, 1)

    @property
    def slot_bytes(self) -> int:
        """Whole 16-byte loads."""
        return -(-prod(self.shape) // 4) * 16


Spec = LayerSpec | RecurrentSpec


@dataclass(frozen=True)
class State:
    """One layer of the cache, and the ops that use it, by their index in the model."""

    spec: Spec
    writer: int
    readers: tuple[int, ...]
    """The writer, and each later op that reads what it wrote."""


def state_bytes(layers: Sequence[Spec]) -> int:
    """Of one slot with the state of every recurrent layer. A sequence holds two."""
    return sum(spec.slot_bytes for spec in layers if isinstance(spec, RecurrentSpec))


def group_layers(layers: Sequence[Spec]) -> tuple[int, ...]:
    """Each layer's row group. Equal specs share one, numbered in the order of first use. All
    recurrent layers share the last."""
    groups = list(dict.fromkeys(spec for spec in layers if isinstance(spec, LayerSpec)))
    return tuple(groups.index(s) if isinstance(s, LayerSpec) else len(groups) for s in layers)


@dataclass(frozen=True, eq=False)
class LayerPool:
    """Where one layer's keys and values live, and the indices that address them.

    Paged: `[blocks, kv_heads, block_size, head_dim]`.
    Continuous: `[slots, kv_heads, max_seq_len, head_dim]`.
    Both are views of a larger arena with equal strides. Only the last two axes are contiguous.
    An FP8 pool stores `key / key_scale` and `value / value_scale`.
    """

    keys: torch.Tensor
    values: torch.Tensor
    group: int
    indices: IndexBuffers
    key_scale: float = 1.0
    value_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class StatePool:
    """Where one recurrent layer's states live: float32 `[slots, *shape]`, each contiguous."""

    states: torch.Tensor
    group: int
    indices: IndexBuffers


Pool = LayerPool | StatePool
