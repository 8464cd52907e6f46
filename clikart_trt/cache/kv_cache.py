"""The cache's public face."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clikart_plugins.errors import CacheError, require_whole
from clikart_plugins.indices import StepIndices
from clikart_plugins.state import LayerPool, LayerSpec, Pool, Spec, StatePool, group_layers
from clikart_trt.cache.base import Cache, EncoderOutputs
from clikart_trt.cache.cross import CrossKeys
from clikart_trt.cache.device.memory import (
    allocate,
    budget,
    checked_device,
    copy_pages,
    layer_scales,
    state_views,
)
from clikart_trt.cache.device.step_buffer import StepBuffer
from clikart_trt.cache.device.transfer import read_row, read_state, write_row
from clikart_trt.cache.encoder import EncoderInputs, salted
from clikart_trt.cache.host.allocator import NO_CHANGE, Allocator
from clikart_trt.cache.host.arena import Arena
from clikart_trt.cache.host.arrays import Ints
from clikart_trt.cache.host.digests import TokenLog, block_digests, root_digest
from clikart_trt.cache.host.groups import row_groups
from clikart_trt.cache.host.pages import PagePool
from clikart_trt.cache.host.sequences import Pending, require_shorter
from clikart_trt.cache.host.states import CURRENT
from clikart_trt.cache.host.stats import CacheStats, check_tables, group_stats
from clikart_trt.cache.host.tables import PageTable
from clikart_trt.cache.snapshot import (
    FP8,
    LayerSnapshot,
    Snapshot,
    StateSnapshot,
)
from clikart_trt.tokens import Tokens, ids_of

DTYPES = (torch.float32, torch.float16, torch.bfloat16, FP8)


class KVCache(Cache):
    """Keys, values and recurrent state of many sequences, for every layer of one model.

    Give at most one budget: `num_blocks` blocks of all layers, `memory_bytes`, or `memory_fraction`
    of the device's free memory less `reserve_bytes`. With none, every sequence has room to reach
    `max_seq_len`, up to 80% of a GPU's free memory or half of the host's.

    An FP8 cache takes its scales from `kv_amax`, each attention layer's largest |key| and |value|.
    `fingerprint` names the model in saved sequences.

    A call that raises changes nothing. Copies and uploads go on torch's current stream, which must
    be the one that runs the model. One thread may use the cache at a time.
    """

    can_fork = True

    def __init__(
        self,
        layers: Sequence[Spec],
        max_sequences: int,
        max_seq_len: int,
        block_size: int = 16,
        num_blocks: int | None = None,
        device: str | torch.device = "cpu",
        *,
        dtype: torch.dtype = torch.float16,
        memory_bytes: int | None = None,
        memory_fraction: float | None = None,
        reserve_bytes: int = 0,
        kv_amax: Sequence[tuple[float, float]] = (),
        prefix_reuse: bool = True,
        fingerprint: str = "",
        encoder_inputs: EncoderInputs | None = None,
    ) -> None:
        super().__init__(layers, max_sequences, max_seq_len, dtype, checked_device(device))
        require_whole("block_size", block_size, 1)
        if dtype not in DTYPES:
            raise CacheError(f"A cache's dtype is one of {DTYPES}, not {dtype}.")
        self.block_size = block_size
        self.prefix_reuse = prefix_reuse
        self.fingerprint = fingerprint

        groups = row_groups(self.layers, block_size, max_seq_len, dtype.itemsize)
        self._scales = layer_scales(dtype, kv_amax, self.layers)
        capacity = budget(
            groups,
            self.device,
            max_sequences=max_sequences,
            max_seq_len=max_seq_len,
            num_blocks=num_blocks,
            memory_bytes=memory_bytes,
            memory_fraction=memory_fraction,
            reserve_bytes=reserve_bytes,
        )
        self._memory = allocate(groups, capacity, self.device)
        page_pools = [
            PagePool(group, len(raw), block_size, partial(copy_pages, raw))
            for group, raw in zip(groups, self._memory, strict=True)
        ]
        self._arena = Arena(capacity, page_pools, max_seq_len)
        self._allocator = Allocator(self._arena, self._sequences.lengths, max_seq_len, block_size)
        tables = self._allocator.tables
        self._tables = [table for table in tables if not table.group.spec.encoder_len]
        """Those of the decoder's own keys, which come first."""
        self._buffer = StepBuffer(tables, group_layers(self.layers), max_sequences, self.device)
        self._states = self._allocator.states
        self._log = TokenLog(max_sequences, max_seq_len, block_size)
        self._allocation = NO_CHANGE
        self._offloaded: dict[int, Snapshot] = {}
        self._prefix_counts: Counter[str] = Counter()
        self.encoder_inputs = encoder_inputs or EncoderInputs.of_layers(self.layers)
        self._cross = CrossKeys(
            self.layers, self._allocator, self._buffer, self._memory, dtype, self._scales
        )

        pools: dict[int, Pool] = {}
        for g, table in enumerate(tables):
            if table is self._states:
                for layer, states in state_views(self._memory[g], self.layers).items():
                    pools[layer] = StatePool(states, g, self._buffer.buffers[g])
                continue
            for layer, pages in zip(table.group.layers, self._memory[g].unbind(1), strict=True):
                keys, values = pages.view(dtype).unbind(1)
                indices = self._buffer.buffers[g]
                pools[layer] = LayerPool(keys, values, g, indices, *self._scales[layer])
        self.pools = tuple(pools[layer] for layer in range(len(self.layers)))

    # Sequences

    def add_sequence(
        self,
        prompt: Ints | None = None,
        *,
        salt: str | bytes | None = None,
        encoder: EncoderOutputs | None = None,
    ) -> int:
        source = self.encoder_inputs.checked(encoder)
        tokens, root = self._sequences.checked_prompt(prompt), salted(root_digest(salt), source)
        self._sequences.require_row()
        handle = self._sequences.new_handle()
        row = self._sequences.seat(handle, 0)
        if source is not None:
            try:
                self._cross.add(row, root, source, self.encoder_inputs)
            except BaseException:
                self._end(handle, row)
                raise
            if self.prefix_reuse:
                self._cross.offer(row, root)
        digests, branch = [], 0
        if self.prefix_reuse and len(tokens):
            known = self._allocator.needed_blocks
            digests = block_digests(root, tokens[:-1], self.block_size, known)
            if self._states:
                branch = self._allocator.cached_keys(digests) * self.block_size
            del digests[self._allocator.reuse(row, digests) :]
            self._prefix_counts.update(
                prefix_queries=1,
                prefix_query_tokens=len(tokens),
                prefix_hits=int(bool(digests)),
                prefix_hit_tokens=len(digests) * self.block_size,
            )
        length = self._sequences.lengths[row] = len(digests) * self.block_size
        self._log.start(row, root, tokens[:length], digests)
        if self._states:
            turns = np.isin(ids_of(tokens), self.turn_ends).nonzero()[0] + 1
            self._states.begin(
                row,
                reusable=self.prefix_reuse,
                prompt=len(tokens),
                shared=max(branch, length),
                first_turn=min(turns[turns >= self.block_size], default=0),
            )
        return handle

    def length(self, handle: int) -> int:
        if handle in self._offloaded:
            return self._offloaded[handle].length
        return super().length(handle)

    def fork(self, handle: int) -> int:
        """A new sequence that shares all of this one's blocks until one of the two writes."""
        if handle in self._offloaded:
            return self._keep_away(self._sequences.new_handle(), self._offloaded[handle])
        source = self._sequences.row(handle)
        self._sequences.require_row()
        self._settle(source)
        child = self._sequences.new_handle()
        row = self._sequences.seat(child, self.length(handle))
        self._allocator.share(source, row)
        self._log.copy(source, row)
        return child

    def truncate(self, handle: int, length: int) -> None:
        current = self.length(handle)
        require_shorter(length, current)
        if (point := self.rewind_point(handle, length)) < length:
            raise CacheError(
                f"Cannot truncate sequence {handle} to {length} tokens: recurrent state cannot "
                f"rewind, and was last stored at {point}. Truncate to rewind_point(handle, "
                "length), and feed the tokens from there again."
            )
        if snapshot := self._offloaded.get(handle):
            starts = [max(_starts(snapshot, table), default=0) for table in self._tables]
            self._require_keys(handle, length, starts)
            self._offloaded[handle] = snapshot.truncated(length)
            return
        row = self._sequences.row(handle)
        self._require_keys(handle, length, [table.starts[row] for table in self._tables])
        self._settle(row)
        if length < current:
            if self._states:
                self._states.recall(row, length, self._log.digests(row))
            self._shorten(row, length)

    def rewind_point(self, handle: int, length: int) -> int:
        if not self._states:
            return length
        current = self.length(handle)
        require_shorter(length, current)
        if handle in self._offloaded:
            return length if length == current else 0
        row = self._sequences.row(handle)
        return self._states.rewind_point(row, length, self._log.digests(row))

    def free(self, handle: int) -> None:
        """Its committed blocks stay reusable until their memory is needed."""
        if self._offloaded.pop(handle, None):
            self._sequences.away.remove(handle)
            return
        row = self._sequences.row(handle)
        if self._pending:
            self._pending.freed += (row,)
        # Again, as a block's digest may have gone to another sequence's copy that is now evicted.
        self._publish(row)
        self._end(handle, row)

    def _end(self, handle: int, row: int) -> None:
        self._shorten(row, 0)
        self._cross.drop(row)
        self._sequences.unseat(handle)

    def _shorten(self, row: int, length: int) -> None:
        self._allocator.trim(row, length)
        self._sequences.lengths[row] = length
        self._log.known[row] = min(self._log.known[row], length)
        if not length:
            self._buffer.forget(row)

    def _require_keys(self, handle: int, length: int, starts: list[int]) -> None:
        for table, start in zip(self._tables, starts, strict=True):
            spec = table.group.spec
            if isinstance(spec, LayerSpec) and spec.window and not spec.can_rewind(length, start):
                raise CacheError(
                    f"Cannot truncate sequence {handle} to {length} tokens: a window of "
                    f"{spec.window} has released its keys before position {start}. It can keep "
                    f"{start + spec.window - 1} or more, or none."
                )

    def _publish(self, row: int) -> None:
        digests = self._log.digests(row)
        self._allocator.publish(np.full(len(digests), row), np.arange(len(digests)), digests)

    # Steps

    def prepare_step(
        self, handles: Ints, counts: Ints, token_ids: Ints | None = None
    ) -> StepIndices:
        step = self._sequences.step(handles, counts)
        ids = None if token_ids is None else step.checked_ids(token_ids)
        allocation = self._allocator.propose(step)
        if not allocation.fits:
            raise self._arena.full("The step", allocation.needed_bytes)
        if self._pending:
            self.commit()
        if allocation.changes:
            self._allocator.apply(step, allocation)
        if allocation.moved:
            self._buffer.forget()
        self._sequences.lengths[step.rows] = step.new
        self._pending, self._allocation = Pending(step, ids), allocation
        return self._buffer.fill(step, allocation.busy, allocation.changes)

    def fits(self, handles: Ints, counts: Ints) -> bool:
        return self._allocator.propose(self._sequences.step(handles, counts)).fits

    def commit(self, token_ids: Ints | Tokens | None = None) -> None:
        pending = self._pending
        if not pending:
            return
        step = pending.step
        ids = pending.token_ids if token_ids is None else step.checked_ids(token_ids)
        self._pending = None
        if ids is not None and self.prefix_reuse:
            if pending.freed:
                alive = pending.alive()
                step, ids = step.only(alive), ids[np.repeat(alive, step.counts)]
            if filled := self._log.append(step, ids):
                self._allocator.publish(*filled)
        if self._states:
            self._allocator.settle()

    def rollback(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._allocator.undo(self._allocation, pending.alive())
            pending.rewind(self._sequences.lengths)
            self._buffer.forget()

    # Out of the pool and back

    def snapshot(self, handle: int) -> Snapshot:
        if handle in self._offloaded:
            return self._offloaded[handle]
        row, length = self._sequences.row(handle), self.length(handle)
        self._settle(row)
        layers: dict[int, LayerSnapshot | StateSnapshot] = {}
        for raw, table in zip(self._memory, self._tables, strict=False):
            if table is not self._states:
                layers.update(read_row(raw, table, row, length, self.dtype, self._scales))
                continue
            for i, states in state_views(raw, self.layers).items():
                layers[i] = read_state(states, int(table.pages[row, CURRENT]), length)
        ordered = tuple(
            replace(layer, unpadded=s.unpadded, latent=s.latent)
            if isinstance(layer := layers[i], LayerSnapshot) and isinstance(s, LayerSpec)
            else layers[i]
            for i, s in enumerate(self._own_layers)
        )
        tokens, root = self._log.tokens(row), self._log.root(row)
        return Snapshot(length, ordered, tokens, root, self._cross.read(row))

    def offload(self, handle: int) -> None:
        """Moves a sequence to pinned host memory. It keeps its handle, and gives up its blocks and
        its place among `max_sequences`."""
        snapshot = self.snapshot(handle)
        self.free(handle)
        self._keep_away(handle, snapshot)

    def restore(self, handle: int) -> None:
        """Brings an offloaded sequence back, sharing the blocks that are still cached."""
        if self.is_offloaded(handle):
            self._admit(self._offloaded[handle], handle=handle)
            del self._offloaded[handle]
            self._sequences.away.remove(handle)

    def is_offloaded(self, handle: int) -> bool:
        self.length(handle)
        return handle in self._offloaded

    def save(self, handle: int, path: str | os.PathLike[str]) -> None:
        """Writes a sequence to a safetensors file, with its token ids and its salt's digest."""
        self.snapshot(handle).save(Path(path), self.fingerprint)

    def load(self, path: str | os.PathLike[str]) -> int:
        """A new sequence from a file that a cache of this model saved, in any layout or dtype."""
        return self._admit(Snapshot.load(Path(path), self.fingerprint, self._is_ours))

    def _is_ours(self, snapshot: Snapshot) -> bool:
        try:
            snapshot.require_suits(self.layers, self.max_seq_len)
        except CacheError:
            return False
        return self.recomputes(snapshot)

    def _keep_away(self, handle: int, snapshot: Snapshot) -> int:
        self._offloaded[handle] = snapshot
        self._sequences.away.add(handle)
        return handle

    def _admit(
        self,
        snapshot: Snapshot,
        *,
        encoder: EncoderOutputs | None = None,
        handle: int | None = None,
    ) -> int:
        source = None if snapshot.cross else self.encoder_inputs.checked(encoder)
        snapshot.require_suits(self._own_layers, self.max_seq_len)
        self._cross.require_suits(snapshot.cross)
        self._sequences.require_row()
        length, root = snapshot.length, salted(snapshot.root, source)
        keys = snapshot.attention_layers
        if any(layer.stored.itemsize < self.dtype.itemsize for layer in keys.values()):
            root = os.urandom(len(root))  # Other prompts must not get coarser keys than their own.
        tokens = snapshot.token_ids if self.prefix_reuse else snapshot.token_ids[:0]
        digests = block_digests(root, tokens, self.block_size)
        starts = [max(_starts(snapshot, table), default=0) for table in self._tables]
        pages, new, moved = self._allocator.claim(starts, length, digests)
        if moved:
            self._buffer.forget()
        handle = self._sequences.new_handle() if handle is None else handle
        row = self._sequences.seat(handle, length)
        for table, start, held in zip(self._tables, starts, pages, strict=False):
            table.attach(row, start, held)
        try:
            for raw, table, wanted in zip(self._memory, self._tables, new, strict=False):
                if table is not self._states:
                    write_row(raw, table, row, length, keys, wanted, self.dtype, self._scales)
                elif length:
                    for i, states in state_views(raw, self.layers).items():
                        states[int(table.pages[row, CURRENT])] = snapshot.layers[i].stored
            if source is not None:
                self._cross.add(row, root, source, self.encoder_inputs)
            self._cross.write(row, root, snapshot.cross)
        except BaseException:  # The device may have no room for the copy's temporary.
            self._end(handle, row)
            raise
        if self.prefix_reuse:
            self._cross.offer(row, root)
        self._log.start(row, root, tokens, digests)
        if self._states:
            self._states.begin(row, reusable=self.prefix_reuse)
        self._publish(row)
        return handle

    # Memory

    @property
    def capacity_bytes(self) -> int:
        return self._arena.capacity

    @property
    def free_bytes(self) -> int:
        return self._arena.free_bytes

    @property
    def used_bytes(self) -> int:
        return self._arena.used_bytes

    def bytes_needed(self, length: int, chunk: int | None = None) -> int:
        counts = []
        for table in self._allocator.tables:
            window = table.group.spec.window if table.slides else None
            span = length if window is None else window + (chunk or length) + table.size - 2
            pages = table.group.pages_for(min(length, span))
            counts.append(2 * pages if table is self._states else pages)
        return self._arena.bytes_of(counts)

    def stats(self) -> CacheStats:
        groups = tuple(group_stats(table) for table in self._allocator.tables)
        counts: dict[str, Any] = dict(self._prefix_counts)
        return CacheStats(
            capacity_bytes=self.capacity_bytes,
            used_bytes=self._arena.used_bytes,
            peak_bytes=self._allocator.peak_bytes,
            cached_bytes=sum(group.cached_bytes for group in groups),
            sequences=len(self._sequences.row_of),
            offloaded_sequences=len(self._offloaded),
            evictions=self._arena.evictions,
            groups=groups,
            **counts,
        )

    def _set_peak(self, size: int) -> None:
        self._allocator.peak_bytes = size

    def check_integrity(self) -> None:
        check_tables(self._allocator.tables, self._sequences.lengths)


def _starts(snapshot: Snapshot, table: PageTable) -> list[int]:
    """The position of the first key of each of a row group's layers."""
    layers = (snapshot.layers[i] for i in table.group.layers)
    return [layer.start for layer in layers if isinstance(layer, LayerSnapshot)]
