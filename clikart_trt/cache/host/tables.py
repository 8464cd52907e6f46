"""Which pages each sequence holds in one row group, and how a step changes that."""

from dataclasses import dataclass

import numpy as np

from clikart_trt.cache.host.arrays import NOTHING, spans
from clikart_trt.cache.host.pages import PagePool


@dataclass(slots=True)
class Cells:
    """Table cells of some of a step's sequences, with the pages that they held before it."""

    at: np.ndarray
    """Indices into the change's sequences."""
    columns: np.ndarray
    pages: np.ndarray

    def __len__(self) -> int:
        return len(self.at)

    def only(self, kept: np.ndarray) -> "Cells":
        return Cells(self.at[kept], self.columns[kept], self.pages[kept])


NO_CELLS = Cells(NOTHING, NOTHING, NOTHING)


@dataclass(slots=True)
class TableChange:
    """What a step does to one table. It is also the record from which a rollback undoes that."""

    rows: np.ndarray
    old: np.ndarray
    starts: np.ndarray
    """`PageTable.starts` before the step. Only filled in where a window releases pages."""
    added: Cells
    """Cells past the sequence's end, which get new pages."""
    copied: Cells
    """Partly filled pages that the sequence must not write into."""
    hashed: Cells
    """Partly filled pages of one owner, whose old contents could still serve a prefix."""
    passed: Cells
    """Pages that the window has left behind."""
    copies: np.ndarray
    """The pages that took the place of `copied`."""

    @property
    def new_pages(self) -> int:
        return len(self.added.at) + len(self.copied.at)

    def drop_optional(self) -> bool:
        """Does without some pages that the step does not need, and says whether there were any."""
        return False


class PageTable:
    """Column c of a row is the page with positions from `c * page_tokens` on.

    A row of `length` tokens holds the columns from `starts[row] // page_tokens` up to
    `pages_for(length)`. Other cells are stale.
    """

    def __init__(self, pool: PagePool, max_sequences: int, max_seq_len: int, block_size: int):
        self.pool = pool
        self.group = pool.group
        self.block_size = block_size
        self.size = self.group.page_tokens
        self.width = self.group.pages_for(max_seq_len)
        self.slides = self.group.paged and self.group.spec.window is not None
        self.starts = np.zeros(max_sequences, np.int64)
        """The position of each row's earliest key."""
        # Twice the width, so that `from_column` can start anywhere.
        self.pages = np.zeros((max_sequences, 2 * self.width), np.int64)
        self.from_column = np.lib.stride_tricks.sliding_window_view(self.pages, self.width, axis=1)
        """`from_column[row, c]` is `pages[row, c : c + width]`."""
        self._window = self.group.spec.window or max_seq_len + 1
        self._max_seq_len = max_seq_len

    def columns(self, row: int, length: int) -> np.ndarray:
        return np.arange(self.starts[row] // self.size, self.group.pages_for(length))

    def held(self, row: int, length: int) -> np.ndarray:
        return self.pages[row, self.columns(row, length)]

    def share(self, source: int, target: int, length: int) -> None:
        """Gives an empty row the pages of another."""
        pages = self.held(source, length)
        self.pool.share(pages)
        self.attach(target, self.starts[source], pages)

    def served(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Where the keys of rows with these lengths end."""
        return lengths

    def propose(
        self, rows: np.ndarray, old: np.ndarray, new: np.ndarray, maybe_shared: np.ndarray
    ) -> TableChange:
        """For rows that grow from `old` to `new` tokens. Changes nothing.

        `maybe_shared` indexes those whose last page may be shared or hashed.
        """
        size = self.size
        added = Cells(*spans((old + (size - 1)) // size, (new + (size - 1)) // size), NOTHING)
        change = TableChange(rows, old, NOTHING, added, NO_CELLS, NO_CELLS, NO_CELLS, NOTHING)
        if len(maybe_shared):
            partial = maybe_shared[old[maybe_shared] % size > 0]
            self._propose_copies(change, self._cells(rows, partial, old[partial] // size))
        if self.slides:
            change.starts = self.starts[rows]
            first = change.starts // size
            needed = np.maximum((old - (self._window - 1)) // size, first)
            change.passed = self._cells(rows, *spans(first, needed))
        return change

    def _cells(self, rows: np.ndarray, at: np.ndarray, columns: np.ndarray) -> Cells:
        return Cells(at, columns, self.pages[rows[at], columns])

    def _propose_copies(self, change: TableChange, partial: Cells) -> None:
        refs, old = self.pool.refs[partial.pages], change.old[partial.at]
        shared = refs > 1
        if np.count_nonzero(shared):
            # Where all of a page's owners write, one keeps it. The longest overwrites nothing
            # that the others had, so a rollback can give it back to them.
            order = np.argsort(-old, kind="stable")
            _, first, writers = np.unique(
                partial.pages[order], return_index=True, return_counts=True
            )
            longest = order[first]
            shared[longest[writers == refs[longest]]] = False
            change.copied = partial.only(shared)
        hashed = self.pool.hashed[partial.pages] * self.block_size > old % self.size
        if np.count_nonzero(hashed):
            change.hashed = partial.only(hashed & ~shared)

    def release_passed(self, change: TableChange, clock: int) -> None:
        passed = change.passed
        if len(passed.at):
            np.maximum.at(self.starts, change.rows[passed.at], (passed.columns + 1) * self.size)
            self._release(passed.pages, passed.columns, clock)

    def grow(self, change: TableChange, clock: int) -> None:
        """Gives the step pages to write into. The pool has `change.new_pages` free ones."""
        added, copied, hashed = change.added, change.copied, change.hashed
        if len(added.at):
            added.pages = self.pool.take(len(added.at))
            self.pages[change.rows[added.at], added.columns] = added.pages
        if len(copied.at):
            copies = change.copies = self.pool.take(len(copied.at))
            self.pool.copy(copied.pages, copies, int((change.old[copied.at] % self.size).max()))
            self.pages[change.rows[copied.at], copied.columns] = copies
            self._release(copied.pages, copied.columns, clock)
        if len(hashed.at):
            self.pool.withdraw(hashed.pages, change.old[hashed.at] % self.size // self.block_size)

    def undo(self, change: TableChange, alive: np.ndarray, clock: int, *, intact: bool) -> None:
        """Undoes a step for the change's sequences where `alive`.

        The pages that it gave up come back only if they are `intact`. Otherwise the sequences keep
        their copies and their later windows, which serve the same step just as well.
        """
        dropped = [change.added.only(alive[change.added.at])]
        restored = []
        if intact:
            restored = [cells.only(alive[cells.at]) for cells in (change.copied, change.passed)]
            dropped.append(restored[0])
            if self.slides:
                self.starts[change.rows[alive]] = change.starts[alive]
        for cells in dropped:
            self._release(self.pages[change.rows[cells.at], cells.columns], cells.columns, clock)
        for cells in restored:
            self.pool.share(cells.pages)
            self.pages[change.rows[cells.at], cells.columns] = cells.pages

    def writable_until(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The length up to which rows that were just written can grow with no page changing."""
        size = self.size
        limit = (lengths + (size - 1)) // size * size
        if self.slides:
            next_release = self.starts[rows] // size * size + (size + self._window - 1)
            np.minimum(limit, next_release, out=limit)
        return limit

    def attach(self, row: int, start: int, pages: np.ndarray) -> None:
        """Gives an empty row pages that already count it as an owner."""
        self.starts[row] = start
        first = start // self.size
        self.pages[row, first : first + len(pages)] = pages

    def trim(self, row: int, length: int, keep: int, clock: int) -> None:
        """Releases the pages past `keep` tokens."""
        first = self.group.pages_for(keep) if keep else self.starts[row] // self.size
        stop = self.group.pages_for(length)
        if first < stop:
            self._release(self.pages[row, first:stop], np.arange(first, stop), clock)
        if not keep:
            self.starts[row] = 0

    def rename(self, renamed: np.ndarray, longest: int) -> None:
        used = self.pages[:, : self.group.pages_for(longest)]
        used[:] = renamed[used]

    def _release(self, pages: np.ndarray, columns: np.ndarray, clock: int) -> None:
        # Of the pages released together the deepest goes first: it is useless without the others.
        self.pool.release(pages, clock * self._max_seq_len - columns * self.size)

    def publish(self, rows: np.ndarray, blocks: np.ndarray, digests: list[bytes]) -> None:
        """Offers full blocks of rows for reuse."""
        if self.group.spec.window is not None:
            # An imported window can start inside a page, which then lacks the keys before it.
            needed = blocks * self.block_size
            if not self.group.paged:
                # The upper bound is for a window of one, whose full row may hold no slot at all.
                needed = np.clip(needed + (self.block_size - self._window + 1), 0, self.size - 1)
            whole = self.starts[rows] <= needed
            if np.count_nonzero(whole) < len(rows):
                rows, blocks = rows[whole], blocks[whole]
                digests = np.fromiter(digests, object)[whole].tolist()
        if self.group.paged:
            self.pool.publish(self.pages[rows, blocks], digests)
        else:
            self.pool.publish(self.pages[rows, 0] * self.pool.blocks_per_page + blocks, digests)

    def find(self, digests: list[bytes]) -> np.ndarray:
        """The page of each digest, or -1."""
        entries = np.array([self.pool.index.get(digest, -1) for digest in digests], np.int64)
        return entries // self.pool.blocks_per_page

    def servable(self, found: np.ndarray) -> np.ndarray:
        """For each i, whether the pages `found` can continue a prompt after its block i."""
        if not self.group.paged:
            return found >= 0
        ends = np.arange(1, len(found) + 1)
        first = np.maximum(ends * self.size - self._window + 1, 0) // self.size
        missing = np.concatenate([[0], np.cumsum(found < 0)])
        return missing[ends] == missing[first]

    def reuse(self, row: int, found: np.ndarray) -> None:
        """Starts an empty row with the servable prefix whose pages are `found`."""
        start = max(0, len(found) * self.block_size - self._window + 1)
        if self.group.paged:
            start -= start % self.size
            pages = found[start // self.size :]
        else:
            pages = found[-1:]
        self.pool.share(pages)
        self.attach(row, start, pages)
