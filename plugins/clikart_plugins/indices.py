"""The index tensors that one step consumes. `KVCache.prepare_step` makes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    import torch


class HostIndices(NamedTuple):
    """Host copies of one row group's indices, so that planning never reads the device."""

    cu_seqlens_q: np.ndarray
    cu_seqlens_k: np.ndarray
    kvcache_start: np.ndarray
    slot_ids: np.ndarray | None
    kv_position_offset: np.ndarray | None


class IndexBuffers(NamedTuple):
    """One row group's index tensors at full size (B = `max_sequences`), on the cache's device.

    Their addresses hold for the cache's life, which is what engines and CUDA graphs bind. The
    fields of `StepIndices` are their leading rows. Where a field is None, its rows here are zero.
    The rows past a step are sequences with no new tokens and no keys.
    """

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    kvcache_start: torch.Tensor
    slot_ids: torch.Tensor
    kv_position_offset: torch.Tensor


class IndexAddresses(NamedTuple):
    """Device addresses of a row group's `IndexBuffers`, or of copies with the same strides."""

    cu_seqlens_q: int = 0
    cu_seqlens_k: int = 0
    kvcache_start: int = 0
    slot_ids: int = 0


@dataclass(slots=True, eq=False)
class StepIndices:
    """int32 device tensors for a step of B sequences, valid until the next `prepare_step`."""

    cu_seqlens_q: torch.Tensor
    """`[B+1]` cumulative query lengths, from 0."""
    cu_seqlens_k: torch.Tensor
    """`[B]` keys served after the append. Not cumulative."""
    kvcache_start: torch.Tensor
    """Paged: `[B, blocks_per_seq]` block table, whose column 0 holds served key 0. Columns past a
    sequence's last block hold stale ids. Continuous: `[B]` lengths before the append.

    Recurrent: `[B, STATE_COLUMNS]`. First the slot with the state before the step, or -1 for zeros.
    Then pairs of n and a slot, which gets the state after the sequence's first n new tokens. An n
    of 0 stands for no pair, the others ascend, and the last is all new tokens. The row of a
    sequence with no new tokens means nothing."""
    slot_ids: torch.Tensor | None
    """Continuous: `[B]` slots. None on a paged cache."""
    kv_position_offset: torch.Tensor | None
    """`[B]` position of served key 0. None until a window has released blocks."""
    max_seqlen_k: int
    host: HostIndices
    groups: tuple[StepIndices, ...] = ()
    """One entry per row group. Empty on a uniform cache."""
    group_of_layer: tuple[int, ...] = ()

    def for_group(self, group: int) -> StepIndices:
        return self.groups[group] if self.groups else self

    def for_layer(self, layer: int) -> StepIndices:
        """The view that `layer` binds: `self` on a uniform cache and for a layer out of range."""
        if 0 <= layer < len(self.group_of_layer):
            return self.groups[self.group_of_layer[layer]]
        return self
