"""Changes the pages of rows in every row group at once, all or nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clikart_trt.cache.host.arena import Arena
from clikart_trt.cache.host.arrays import NOTHING
from clikart_trt.cache.host.cross import CrossTable
from clikart_trt.cache.host.sequences import Growth
from clikart_trt.cache.host.states import StateChange, StateTable
from clikart_trt.cache.host.tables import NO_CELLS, Cells, PageTable, TableChange


@dataclass(slots=True)
class Allocation:
    """What one step does to the pages."""

    busy: np.ndarray
    """The step's sequences that may need a page or release one. The changes are for these."""
    changes: Sequence[TableChange] = ()
    needed_bytes: int = 0
    fits: bool = True
    tight: bool = False
    """Whether the step fits only in pages that its own windows release."""
    moved: bool = False
    """Whether pages got new ids to make room."""
    epoch: int = -1
    """While the arena's epoch is this one, the pages that the step gave up are intact."""


NO_CHANGE = Allocation(NOTHING)
GUESS_SHARE = 0.25
"""The most of what is cached that a step's guessed checkpoints may evict."""


class Allocator:
    def __init__(self, arena: Arena, lengths: np.ndarray, max_seq_len: int, block_size: int):
        self.arena = arena
        self.tables = [
            StateTable(pool, lengths, max_seq_len, block_size)
            if pool.group.recurrent
            else (CrossTable if pool.group.spec.encoder_len else PageTable)(
                pool, len(lengths), max_seq_len, block_size
            )
            for pool in arena.pools
        ]
        self.states = next((t for t in self.tables if isinstance(t, StateTable)), None)
        whole = (t for t in self.tables if type(t) is PageTable and t.group.paged and not t.slides)
        self.needed_blocks = next((table.pool.index for table in whole), None)
        """The digests of a group that must have every block of a prefix, if there is one."""
        self.peak_bytes = 0
        self._lengths = lengths
        self._writable_until = np.zeros_like(lengths)
        """A row can grow to this length with no page changing. Fifteen in sixteen decodes do.
        Zero where its last page may be shared or hashed."""
        self._clock = 0

    def propose(self, step: Growth) -> Allocation:
        """Changes nothing."""
        writable_until = self._writable_until[step.rows]
        busy = (step.new > writable_until).nonzero()[0]
        if not step.decode:
            busy = busy[step.counts[busy] > 0]
        if not len(busy):
            return NO_CHANGE
        rows, old, new = step.rows[busy], step.old[busy], step.new[busy]
        maybe_shared = NOTHING
        if np.count_nonzero(writable_until) < len(writable_until):
            maybe_shared = (writable_until[busy] == 0).nonzero()[0]
        changes = [table.propose(rows, old, new, maybe_shared) for table in self.tables]
        vacant = self.arena.has_free([change.new_pages for change in changes])
        if vacant and not len(maybe_shared):
            return Allocation(busy, changes)
        if not vacant and isinstance(last := changes[-1], StateChange):
            guessed = np.count_nonzero(last.guessed) * self.tables[-1].group.page_bytes
            if guessed > GUESS_SHARE * self.arena.free_bytes:
                last.drop_optional()
        needed = self.arena.bytes_of([change.new_pages for change in changes])
        while needed > self.arena.free_bytes and changes[-1].drop_optional():
            needed = self.arena.bytes_of([change.new_pages for change in changes])
        room = self.arena.free_bytes - needed
        if room < 0:
            released = self.arena.bytes_of(
                [
                    table.pool.count_orphans(change.passed.pages)
                    for table, change in zip(self.tables, changes, strict=True)
                ]
            )
            return Allocation(busy, changes, needed - released, room + released >= 0, tight=True)
        for table, change in zip(self.tables, changes, strict=True):
            # With no room for the copy, the page is overwritten and its prefix is given up. So is
            # a slot's tail, which is not worth a copy of the whole slot.
            extra = len(change.hashed.at) * table.group.page_bytes
            if 0 < extra <= room and table.group.paged:
                room -= extra
                change.copied, change.hashed = _joined(change.copied, change.hashed), NO_CELLS
        return Allocation(busy, changes, needed)

    def apply(self, step: Growth, allocation: Allocation) -> None:
        """Carries out a change that fits."""
        self._clock += 1
        pairs = list(zip(self.tables, allocation.changes, strict=True))
        if allocation.tight:
            for table, change in pairs:
                table.release_passed(change, self._clock)
        for g, renamed in self.reserve([change.new_pages for change in allocation.changes]).items():
            allocation.moved = True
            change = allocation.changes[g]
            for cells in (change.copied, change.hashed, change.passed):
                cells.pages = renamed[cells.pages]
        rows, new = allocation.changes[0].rows, step.new[allocation.busy]
        limit = None
        for table, change in pairs:
            table.grow(change, self._clock)
            if not allocation.tight:
                table.release_passed(change, self._clock)
            own = table.writable_until(rows, new)
            limit = own if limit is None else np.minimum(limit, own)
        self._writable_until[rows] = limit
        if not allocation.tight:
            allocation.epoch = self.arena.epoch
        self.note_peak()

    def undo(self, allocation: Allocation, alive: np.ndarray) -> None:
        """Takes back an applied change, for the step's sequences where `alive`."""
        intact = allocation.epoch == self.arena.epoch
        self._clock += 1
        for table, change in zip(self.tables, allocation.changes, strict=False):
            table.undo(change, alive[allocation.busy], self._clock, intact=intact)
        self.recheck()

    def reserve(self, counts: Sequence[int]) -> dict[int, np.ndarray]:
        """As `Arena.reserve`, and the tables follow the pages that moved."""
        moves = self.arena.reserve(counts)
        for g, renamed in moves.items():
            self.tables[g].rename(renamed, int(self._lengths.max()))
        return moves

    def recheck(self, row: int | slice = slice(None)) -> None:
        """Makes the next step of a row, or of all, look at the pages before it writes."""
        self._writable_until[row] = 0

    def tick(self) -> int:
        """The time of a release, by which cached pages are evicted."""
        self._clock += 1
        return self._clock

    def note_peak(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self.arena.used_bytes)

    def share(self, source: int, target: int) -> None:
        for table in self.tables:
            table.share(source, target, self._lengths[source])
        self.recheck(source)

    def trim(self, row: int, keep: int) -> None:
        self._clock += 1
        length = int(self._lengths[row])
        for table in self.tables:
            table.trim(row, length, keep, self._clock)
        self.recheck(row)

    def publish(self, rows: np.ndarray, blocks: np.ndarray, digests: list[bytes]) -> None:
        if digests:
            for table in self.tables:
                table.publish(rows, blocks, digests)

    def settle(self) -> None:
        """Ends a committed step, once its blocks are published."""
        if self.states:
            self.states.settle(self._clock)

    def cached_keys(self, digests: list[bytes]) -> int:
        """The blocks of the longest prefix whose keys are cached, with or without its state."""
        tables = [table for table in self.tables if table is not self.states]
        servable = [table.servable(table.find(digests)) for table in tables]
        return (
            int(np.logical_and.reduce(servable).nonzero()[0].max(initial=-1)) + 1 if tables else 0
        )

    def reuse(self, row: int, digests: list[bytes]) -> int:
        """Starts an empty row with the longest prefix that every group has. Returns its blocks."""
        found = [table.find(digests) for table in self.tables]
        servable = [table.servable(pages) for table, pages in zip(self.tables, found, strict=True)]
        ends = np.logical_and.reduce(servable).nonzero()[0]
        if not len(ends):
            return 0
        blocks = int(ends[-1]) + 1
        for table, pages in zip(self.tables, found, strict=True):
            table.reuse(row, pages[:blocks])
            if table.group.spec.layout == "continuous":
                self.recheck()  # The slot may be one that a live sequence is appending to.
        self.note_peak()
        return blocks

    def claim(
        self, starts: Sequence[int], length: int, digests: list[bytes]
    ) -> tuple[list[np.ndarray], list[np.ndarray], bool]:
        """Pages for a sequence from outside, which has each group's keys from `starts` on.

        Full blocks that the cache still has are shared. Returns what `take` does. The groups past
        `starts`, which are cross-attention's, get none.
        """
        pages = [NOTHING] * len(self.tables)
        for g, (table, start) in enumerate(zip(self.tables, starts, strict=False)):
            found = np.full(table.group.pages_for(length), -1)
            if table.group.paged:
                found[: len(digests)] = table.find(digests)
            pages[g] = found[start // table.size :]
        return self.take(pages)

    def take(self, pages: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray], bool]:
        """Shares each group's `pages`, and puts a new one in place of each -1.

        Returns each group's pages, which of them must be filled, and whether other pages moved.
        """
        pages, needed = [found.copy() for found in pages], 0
        for table, found in zip(self.tables, pages, strict=True):
            live = np.count_nonzero(table.pool.refs[found[found >= 0]])
            needed += (len(found) - int(live)) * table.group.page_bytes
        if needed > self.arena.free_bytes:
            raise self.arena.full("The sequence", needed)
        missing = [found < 0 for found in pages]
        for table, found, new in zip(self.tables, pages, missing, strict=True):
            table.pool.share(found[~new])
        counts = [int(new.sum()) for new in missing]
        moves = self.reserve(counts)
        for g, table in enumerate(self.tables):
            if g in moves:
                pages[g] = moves[g][pages[g]]
            pages[g][missing[g]] = table.pool.take(counts[g])
        self.note_peak()
        return pages, [new.nonzero()[0] for new in missing], bool(moves)


def _joined(one: Cells, other: Cells) -> Cells:
    return Cells(
        np.concatenate([one.at, other.at]),
        np.concatenate([one.columns, other.columns]),
        np.concatenate([one.pages, other.pages]),
    )
