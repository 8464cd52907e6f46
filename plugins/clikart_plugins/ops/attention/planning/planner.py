"""Writes a row group's work list: cut the step into units, share prefixes, balance and link."""

from dataclasses import dataclass

import numpy as np

from clikart_plugins.indices import HostIndices
from clikart_plugins.ops.attention.params import keys_seen
from clikart_plugins.ops.attention.planning import layout as at
from clikart_plugins.ops.attention.planning.balance import (
    Segments,
    balance,
    balance_in_phase,
    ragged,
)
from clikart_plugins.ops.attention.planning.prefixes import MAX_LEVELS, SharedRuns, find_shared_runs


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Layers whose planners are equal share a work list."""

    group: int
    """Query heads per KV head."""
    window: int | None
    chunked: bool = False
    causal: bool = True
    page_size: int | None
    """None on a continuous cache."""
    fp8: bool
    max_rows: int
    workers: int
    max_sequences: int
    max_tokens: int

    @property
    def capacity(self) -> int:
        """The most words that a work list can take."""
        members = MAX_LEVELS * self.max_sequences
        units = self.max_sequences + self.max_tokens * self.group // self.max_rows + members
        items = units + 2 * self.workers
        return at.HEADER_WORDS + items * at.ITEM_WORDS + members * at.MEMBER_WORDS + self.max_tokens

    @property
    def workspace_rows(self) -> int:
        """The most partial results per KV head. A cut makes two, and a member one per level."""
        members = (MAX_LEVELS + 1) * self.max_sequences if self._may_share else 0
        return 2 * self.workers * self.max_rows + members * self.group

    @property
    def decode_appends(self) -> bool:
        """Whether decode is one launch. A block may append only a key that no other one reads."""
        return self.group <= self.max_rows

    @property
    def _may_share(self) -> bool:
        # Under a window the members would see different parts of a run, and runs are short.
        paged = self.page_size is not None
        return paged and self.window is None and 2 * self.group <= self.max_rows

    def write(self, host: HostIndices, work: np.ndarray) -> int:
        """Fills the start of `work` `[capacity]` int32, and returns how many words that took."""
        words = at.HEADER_WORDS + self.workers * at.ITEM_WORDS
        work[:words] = 0  # every worker idle
        tokens = int(host.cu_seqlens_q[-1])
        if not tokens:
            return words
        counts = host.cu_seqlens_q[1:] - host.cu_seqlens_q[:-1]
        decode = self.decode_appends and counts.max() == 1
        units = self._decode_units(host, counts) if decode else self._tiled_units(host, counts)
        own = len(units)
        shared = self._shared_runs(host, counts, units)
        if shared is not None:
            units = self._with_shared_units(host, units, shared)

        rows = units[:, at.ROWS]
        # On an H100 a 16-bit key takes a block about 50 ns, whether memory bounds it (decode) or
        # the tensor cores (128 rows). FP8 halves only the first.
        step_cost = 1 + (self.fp8 & (rows > at.DECODE_ROWS))
        segments = (balance if decode else balance_in_phase)(
            units[:, at.KEY_BEGIN], units[:, at.KEY_END], rows, step_cost, self.workers
        )
        words += len(segments.unit) * at.ITEM_WORDS
        work[at.ITEMS] = self.workers + len(segments.unit)
        units[:, at.PARTS] = np.bincount(segments.unit)
        if shared is None:
            _assign_slots(units)
            members = np.empty(0, np.int32)
        else:
            members = _join_members(units[:own], units[own:], shared, words)
        self._link(units, segments, work[at.HEADER_WORDS : words].reshape(-1, at.ITEM_WORDS))
        work[words : words + len(members)] = members
        words += len(members)

        work[at.TOKENS] = tokens
        if not decode:
            work[at.OWNERS] = words
            work[words : words + tokens] = np.arange(len(counts)).repeat(counts)
            words += tokens
        return words

    def _decode_units(self, host: HostIndices, counts: np.ndarray) -> np.ndarray:
        """`[units, ITEM_WORDS]`: the items that there would be with no cuts."""
        sequence = counts.nonzero()[0]
        end = host.cu_seqlens_k[sequence]
        units = self._units(host, sequence, end, end)
        units[:, at.ROWS] = self.group
        units[:, at.FRESH_TOKEN] = units[:, at.FIRST_TOKEN] = np.arange(len(sequence))
        units[:, at.FIRST_POSITION] = end - 1
        return units

    def _tiled_units(self, host: HostIndices, counts: np.ndarray) -> np.ndarray:
        all_rows = counts * self.group
        sequence, tile = ragged(-(-all_rows // self.max_rows))
        first_row = tile * self.max_rows
        rows = np.minimum(all_rows[sequence] - first_row, self.max_rows)
        first_end = (host.cu_seqlens_k - counts + 1)[sequence]
        units = self._units(
            host,
            sequence,
            first_end + first_row // self.group,
            first_end + (first_row + rows - 1) // self.group,
        )
        if not self.causal:
            units[:, at.KEY_END] = first_end = host.cu_seqlens_k[sequence]
        units[:, at.FIRST_TOKEN] = host.cu_seqlens_q[sequence]
        units[:, at.FIRST_POSITION] = first_end - 1
        units[:, at.FIRST_ROW] = first_row
        units[:, at.ROWS] = rows
        units[:, at.FRESH_TOKEN] = -1
        return units

    def _units(
        self, host: HostIndices, sequence: np.ndarray, first_end: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        """The keys of each unit's first row end at `first_end`, and those of its last at `end`."""
        units = np.zeros((len(sequence), at.ITEM_WORDS), np.int32)
        units[:, at.SEQUENCE] = sequence
        units[:, at.KEY_END] = end
        if self.window is not None:
            if host.kv_position_offset is not None:
                units[:, at.KEY_OFFSET] = host.kv_position_offset[sequence]
            seen = keys_seen(first_end - 1 + units[:, at.KEY_OFFSET], self.window, self.chunked)
            units[:, at.KEY_BEGIN] = np.maximum(first_end - seen, 0)
        return units

    def _shared_runs(
        self, host: HostIndices, counts: np.ndarray, units: np.ndarray
    ) -> SharedRuns | None:
        """Its members index `units`."""
        if not self._may_share or len(units) < 2:
            return None
        assert self.page_size is not None
        sequence = units[:, at.SEQUENCE]
        past = (units[:, at.KEY_END] - 1) * (counts[sequence] == 1)
        tile_members = self.max_rows // self.group
        return find_shared_runs(host.kvcache_start, sequence, past, self.page_size, tile_members)

    def _with_shared_units(
        self, host: HostIndices, own: np.ndarray, shared: SharedRuns
    ) -> np.ndarray:
        reader = shared.member[shared.size.cumsum() - 1]
        units = self._units(host, own[reader, at.SEQUENCE], shared.key_end, shared.key_end)
        units[:, at.KEY_BEGIN] = shared.key_begin
        units[:, at.ROWS] = shared.size * self.group
        units[:, at.FRESH_TOKEN] = -1
        ends = shared.key_end.repeat(shared.size).astype(np.int32)
        np.maximum.at(own[:, at.KEY_BEGIN], shared.member, ends)
        return np.concatenate((own, units))

    def _link(self, units: np.ndarray, segments: Segments, table: np.ndarray) -> None:
        items = table[self.workers :]
        units.take(segments.unit, axis=0, out=items, mode="clip")
        items[segments.key_end < items[:, at.KEY_END], at.FRESH_TOKEN] = -1
        items[:, at.KEY_BEGIN] = segments.key_begin
        items[:, at.KEY_END] = segments.key_end
        items[:, at.PART] += segments.part
        continues = segments.worker[1:] == segments.worker[:-1]
        items[:-1, at.NEXT] = np.arange(self.workers + 1, len(table)) * continues
        table[0] = items[0]
        others = items[1:][~continues]
        table[1 : 1 + len(others)] = others


def _assign_slots(units: np.ndarray) -> None:
    parts = units[:, at.PARTS]
    needed = units[:, at.ROWS] * parts * (parts > 1)
    units[:, at.SLOT] = needed.cumsum() - needed


def _join_members(
    own: np.ndarray, common: np.ndarray, shared: SharedRuns, members_at: int
) -> np.ndarray:
    """Makes the shared units' segments parts of their members' rows. Returns the members' words."""
    level = shared.level.repeat(shared.size)
    before = np.zeros((MAX_LEVELS + 1, len(own)), np.int32)
    before[level + 1, shared.member] = common[:, at.PARTS].repeat(shared.size)
    before = before.cumsum(axis=0)
    own[:, at.PART] = before[-1]
    own[:, at.PARTS] += before[-1]
    _assign_slots(own)
    common[:, at.PARTS] = 0
    common[:, at.MEMBERS] = members_at + (shared.size.cumsum() - shared.size) * at.MEMBER_WORDS
    members = own[shared.member][:, (at.SEQUENCE, at.PART, at.PARTS, at.SLOT)]
    members[:, 1] = before[level, shared.member]
    return members.ravel()
