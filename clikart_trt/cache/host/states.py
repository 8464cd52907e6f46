"""Which slots of recurrent state each sequence holds, and how a step changes that.

A step reads one slot and writes another, so it can run twice or be undone. A sequence therefore
holds two, which swap. A slot with the state at a block's end gets that block's digest, and is then
a checkpoint from which another prompt can start.
"""

from dataclasses import dataclass

import numpy as np

from clikart_plugins.state import CHECKPOINTS
from clikart_trt.cache.host.arrays import NOTHING
from clikart_trt.cache.host.pages import PagePool
from clikart_trt.cache.host.tables import NO_CELLS, Cells, PageTable, TableChange

CURRENT, PREVIOUS, FIRST_CHECKPOINT = range(3)
"""The table's columns. A step's checkpoints are held until it is committed."""
EMPTY, SPARE = 0, -1
"""In place of a length: the cell has no slot, or one with no state in it."""
PROMPT_TAIL = 8
"""Chat templates end a prompt with a few tokens that the next turn's prompt lacks."""
GUESSES = np.array([32, 64, 128, 256, 512])
"""How many tokens before its end the next prompt may part from this one. Since these double, it
computes again at most about as many shared tokens as this one had of its own."""
RECENT = 2
"""Of the checkpoints that generation passes, this many are worth keeping: the next turn may part
from the generated tokens just before their end."""
SUPERSEDED, GUESSED = range(2)
"""In place of a time of last use, for the checkpoints to evict first."""


@dataclass(slots=True)
class StateChange(TableChange):
    new: np.ndarray
    swaps: np.ndarray
    """Whether each sequence may overwrite the slot of its previous state."""
    checkpoints: Cells
    checkpoint_lengths: np.ndarray
    guessed: np.ndarray

    @property
    def new_pages(self) -> int:
        return len(self.added.at) + len(self.checkpoints.at)

    def drop_optional(self) -> bool:
        """The guesses first, and the other checkpoints on the next call."""
        cells, kept = self.checkpoints, ~self.guessed & self.guessed.any()
        self.checkpoints = Cells(cells.at[kept], cells.columns[kept], NOTHING)
        self.checkpoint_lengths, self.guessed = self.checkpoint_lengths[kept], self.guessed[kept]
        return len(kept) > 0


class StateTable(PageTable):
    def __init__(self, pool: PagePool, lengths: np.ndarray, max_seq_len: int, block_size: int):
        super().__init__(pool, len(lengths), max_seq_len, block_size)
        self.pages = np.zeros((len(lengths), FIRST_CHECKPOINT + CHECKPOINTS), np.int64)
        self.ends = np.zeros_like(self.pages)
        """The length of the sequence whose state each cell holds."""
        self._lengths = lengths
        self._reusable = np.zeros(len(lengths), bool)
        self._prompts = np.zeros_like(lengths)
        self._branches = np.zeros((len(lengths), 2), np.int64)
        self._guessed = np.zeros(self.pages.shape, bool)
        self._recent: list[list[bytes]] = [[] for _ in lengths]
        self._checkpointed = NOTHING

    def begin(
        self, row: int, *, reusable: bool, prompt: int = 0, shared: int = 0, first_turn: int = 0
    ) -> None:
        """For a new sequence, whose first `prompt` tokens are known. It has `shared` of them in
        common with an earlier one, so a later one probably will too. A chat's first message, which
        is most often its system prompt, ends at `first_turn`."""
        self._reusable[row], self._prompts[row] = reusable, prompt
        self._branches[row] = shared, first_turn
        self._recent[row] = []

    def held(self, row: int, length: int) -> np.ndarray:
        return self.pages[row, self.ends[row] != EMPTY]

    # Steps

    def propose(
        self, rows: np.ndarray, old: np.ndarray, new: np.ndarray, maybe_shared: np.ndarray
    ) -> StateChange:
        previous, holds = self.pages[rows, PREVIOUS], self.ends[rows, PREVIOUS] != EMPTY
        swaps = holds & (self.pool.refs[previous] == 1) & (self.pool.hashed[previous] == 0)
        added = passed = NO_CELLS
        if np.count_nonzero(swaps) < len(rows):
            # A first step takes both slots, so that one which fits is not preempted by its second.
            at, columns = np.stack([~swaps, old == 0], axis=1).nonzero()
            added = Cells(at, columns, NOTHING)
            at = (holds & ~swaps).nonzero()[0]
            passed = Cells(at, np.zeros_like(at), previous[at])
        cells = added, NO_CELLS, NO_CELLS, passed
        wanted = self._checkpoints(rows, old, new)
        return StateChange(rows, old, NOTHING, *cells, NOTHING, new, swaps, *wanted)

    def _checkpoints(
        self, rows: np.ndarray, old: np.ndarray, new: np.ndarray
    ) -> tuple[Cells, np.ndarray, np.ndarray]:
        """The block ends inside the step from which another prompt is likely to go on, and which
        of them are guesses."""
        if not np.count_nonzero(new - old > 1):
            return NO_CELLS, NOTHING, np.zeros(0, bool)
        prompts, branches = self._prompts[rows], self._branches[rows]
        before_tail = np.where(new >= prompts, new - PROMPT_TAIL, 0)
        # A guess is worth a slot only if it could double what is known to be shared.
        guesses = prompts[:, None] - GUESSES
        guesses *= guesses >= 2 * branches[:, :1]
        ends = np.column_stack([branches, before_tail, new - 1, guesses])
        ends -= ends % self.block_size
        order = ends.argsort(kind="stable")
        ends = np.take_along_axis(ends, order, axis=1)
        wanted = (old[:, None] < ends) & (ends < new[:, None]) & self._reusable[rows, None]
        wanted[:, 1:] &= ends[:, 1:] > ends[:, :-1]
        at, columns = wanted.nonzero()
        guessed = order[wanted] >= CHECKPOINTS - len(GUESSES)
        return Cells(at, columns + FIRST_CHECKPOINT, NOTHING), ends[wanted], guessed

    def release_passed(self, change: TableChange, clock: int) -> None:
        if len(change.passed.at):
            self._release(change.passed.pages, change.passed.columns, clock)

    def grow(self, change: TableChange, clock: int) -> None:
        assert isinstance(change, StateChange)
        rows = change.rows
        self.pages[rows, :FIRST_CHECKPOINT] = self.pages[rows, PREVIOUS::-1]
        self.ends[rows, CURRENT] = change.new
        self.ends[rows, PREVIOUS] = np.where(change.old, change.old, SPARE)
        for cells in (change.added, change.checkpoints):
            if len(cells.at):
                self.pages[rows[cells.at], cells.columns] = self.pool.take(len(cells.at))
        if len((cells := change.checkpoints).at):
            self.ends[rows[cells.at], cells.columns] = change.checkpoint_lengths
            self._guessed[rows[cells.at], cells.columns] = change.guessed
            self._checkpointed = np.unique(rows[cells.at])

    def describe(self, rows: np.ndarray, table: np.ndarray) -> None:
        """Fills `[B, STATE_COLUMNS]`, as `StepIndices.kvcache_start` documents it."""
        pages, ends = self.pages[rows], self.ends[rows]
        old = np.maximum(ends[:, PREVIOUS], 0)
        table[:, 0] = np.where(old, pages[:, PREVIOUS], -1)
        if len(self._checkpointed):
            inside = ends[:, FIRST_CHECKPOINT:]
            table[:, 1:-2:2] = np.maximum(inside - old[:, None], 0)
            table[:, 2:-2:2] = pages[:, FIRST_CHECKPOINT:]
        else:
            table[:, 1:-2] = 0
        table[:, -2], table[:, -1] = ends[:, CURRENT] - old, pages[:, CURRENT]

    def settle(self, clock: int) -> None:
        """Lets go of the last step's checkpoints. Those that were published stay cached."""
        for row in self._checkpointed.tolist():
            guessed = self.pages[row, self._guessed[row] & (self.ends[row] != EMPTY)]
            self._drop(row, slice(FIRST_CHECKPOINT, None), clock)
            self.pool.last_use[guessed] = GUESSED
        self._checkpointed = NOTHING

    def undo(self, change: TableChange, alive: np.ndarray, clock: int, *, intact: bool) -> None:
        """The state before the step is always intact. The one before that is given up."""
        assert isinstance(change, StateChange)
        self.settle(clock)
        for row, swapped in zip(change.rows[alive].tolist(), change.swaps[alive], strict=True):
            if self.ends[row, PREVIOUS] == SPARE:
                self._drop(row, slice(None), clock)
                continue
            self.pages[row, :FIRST_CHECKPOINT] = self.pages[row, PREVIOUS::-1].copy()
            self.ends[row, :FIRST_CHECKPOINT] = self.ends[row, PREVIOUS], SPARE
            if not swapped:
                self._drop(row, slice(PREVIOUS, None), clock)

    def writable_until(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return lengths

    # Whole sequences

    def attach(self, row: int, start: int, pages: np.ndarray) -> None:
        if len(pages):
            self.pages[row, CURRENT], self.ends[row, CURRENT] = pages[0], self._lengths[row]

    def share(self, source: int, target: int, length: int) -> None:
        self.pages[target], self.ends[target] = self.pages[source], self.ends[source].clip(EMPTY)
        self.pool.share(self.held(target, length))
        self.begin(target, reusable=self._reusable[source], prompt=self._prompts[source])

    def rewind_point(self, row: int, length: int, digests: list[bytes]) -> int:
        """The greatest length up to `length` whose state is at hand. `digests` are the row's."""
        ends = self.ends[row, :FIRST_CHECKPOINT]
        best = int(ends.max(where=ends <= length, initial=0))
        for blocks in range(min(length // self.block_size, len(digests)), 0, -1):
            if blocks * self.block_size <= best or digests[blocks - 1] in self.pool.index:
                return max(best, blocks * self.block_size)
        return best

    def recall(self, row: int, length: int, digests: list[bytes]) -> None:
        """Makes the row hold its state at the rewind point `length`, for `trim`."""
        if length and length not in self.ends[row]:
            slot = self.find([digests[length // self.block_size - 1]])
            self.pool.share(slot)
            self.pages[row, FIRST_CHECKPOINT], self.ends[row, FIRST_CHECKPOINT] = slot[0], length

    def trim(self, row: int, length: int, keep: int, clock: int) -> None:
        kept = self.pages[row, self.ends[row] == keep][:1] if keep else NOTHING
        self.pool.share(kept)
        self._drop(row, slice(None), clock)
        if keep:
            self.pages[row, CURRENT], self.ends[row, CURRENT] = kept[0], keep

    def rename(self, renamed: np.ndarray, longest: int) -> None:
        self.pages[:] = renamed[self.pages]

    def _drop(self, row: int, columns: slice, clock: int) -> None:
        pages = self.pages[row, columns][self.ends[row, columns] != EMPTY]
        self._release(pages, np.zeros_like(pages), clock)
        self.ends[row, columns] = EMPTY

    # Checkpoints

    def publish(self, rows: np.ndarray, blocks: np.ndarray, digests: list[bytes]) -> None:
        ends = (blocks + 1) * self.block_size
        which, columns = (self.ends[rows] == ends[:, None]).nonzero()
        rows, names = rows[which], [digests[index] for index in which.tolist()]
        self.pool.publish(self.pages[rows, columns], names)
        before = np.maximum(self.ends[rows, PREVIOUS], 0)
        generated = (before >= self._prompts[rows]) & (before > 0)
        generated &= self.ends[rows, CURRENT] - before < self.block_size
        for index in generated.nonzero()[0].tolist():
            self._supersede(self._recent[rows[index]], names[index])

    def _supersede(self, recent: list[bytes], digest: bytes) -> None:
        """A state is as large as many blocks of keys. Left to age, the checkpoints that generation
        passes every block would push all else out of the cache."""
        if digest not in recent:
            recent.append(digest)
        if len(recent) > RECENT and (slot := self.pool.index.get(recent.pop(0))) is not None:
            self.pool.last_use[slot] = SUPERSEDED

    def reuse(self, row: int, found: np.ndarray) -> None:
        self.pool.share(found[-1:])
        self.pages[row, CURRENT], self.ends[row, CURRENT] = found[-1], len(found) * self.block_size
