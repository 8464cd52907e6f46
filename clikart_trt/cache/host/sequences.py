"""Handles, the rows that hold their state, and the checks on a step's description."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count

import numpy as np

from clikart_plugins.errors import CacheError, CacheFullError, require_whole
from clikart_trt.cache.host.arrays import NOTHING, Ints, spans, whole_numbers
from clikart_trt.tokens import AnyTokens, Tokens, read_tokens


@dataclass(slots=True)
class Growth:
    """A checked step of B sequences. The arrays are `[B]` int64."""

    rows: np.ndarray
    counts: np.ndarray
    old: np.ndarray
    """Lengths before the step."""
    new: np.ndarray
    decode: bool
    """Whether every sequence has exactly one new token."""
    tokens: int

    def token_places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each packed token's row and position, `[T]`."""
        if self.decode:
            return self.rows, self.old
        which, positions = spans(self.old, self.new)
        return self.rows[which], positions

    def checked_ids(self, token_ids: Ints | Tokens | None) -> AnyTokens | None:
        if token_ids is None:
            return None
        ids = token_ids if isinstance(token_ids, Tokens) else whole_numbers(token_ids, "Token ids")
        if len(ids) != self.tokens:
            raise CacheError(f"The step has {self.tokens} new tokens, but {len(ids)} token ids.")
        return ids

    def only(self, kept: np.ndarray) -> "Growth":
        """The step of the sequences where `kept` `[B]` is true."""
        counts = self.counts[kept]
        return Growth(
            self.rows[kept], counts, self.old[kept], self.new[kept], self.decode, int(counts.sum())
        )


@dataclass(slots=True)
class Pending:
    """A step between `prepare_step` and its `commit` or `rollback`."""

    step: Growth
    token_ids: AnyTokens | None
    freed: tuple[int, ...] = ()
    """Rows whose sequences were freed since. They may already belong to new ones."""

    def holds(self, row: int) -> bool:
        return row in self.step.rows and row not in self.freed

    def alive(self) -> np.ndarray:
        return np.isin(self.step.rows, self.freed, invert=True)

    def rewind(self, lengths: np.ndarray) -> None:
        alive = self.alive()
        lengths[self.step.rows[alive]] = self.step.old[alive]


class Sequences:
    """Gives each sequence on the device a row. Rows are reused, and handles never are."""

    def __init__(self, max_sequences: int, max_seq_len: int) -> None:
        require_whole("max_sequences", max_sequences, 1)
        require_whole("max_seq_len", max_seq_len, 1)
        self.max_seq_len = max_seq_len
        self.lengths = np.zeros(max_sequences, np.int64)
        self.row_of: dict[int, int] = {}
        self.away: set[int] = set()
        """Live handles with no row."""
        self.free_rows = list(range(max_sequences))
        self._handles = count()
        # Decode steps repeat their batch, so the last one's rows are kept.
        self._last_handles: Sequence[int] | None = None
        self._last_rows = self._last_ones = NOTHING

    def new_handle(self) -> int:
        return next(self._handles)

    def require_row(self) -> None:
        if not self.free_rows:
            raise CacheFullError(
                f"The cache already holds its max_sequences of {len(self.lengths)}. Free one."
            )

    def seat(self, handle: int, length: int) -> int:
        row = self.row_of[handle] = heappop(self.free_rows)
        self.lengths[row] = length
        return row

    def unseat(self, handle: int) -> None:
        row = self.row_of.pop(handle)
        self.lengths[row] = 0
        heappush(self.free_rows, row)
        self._last_handles = None

    def row(self, handle: int) -> int:
        try:
            return self.row_of[handle]
        except (KeyError, TypeError):
            raise self._unknown(handle) from None

    def rows(self, handles: Ints) -> np.ndarray:
        """`[B]` rows of distinct handles. The same batch gets the same array: do not change it."""
        listed = handles.tolist() if hasattr(handles, "tolist") else copy(handles)
        if listed != self._last_handles:
            try:
                rows = np.fromiter(map(self.row_of.__getitem__, listed), np.int64, len(listed))
            except KeyError as error:
                raise self._unknown(error.args[0]) from None
            except TypeError:
                raise CacheError("Handles must be one flat list of whole numbers.") from None
            if len(set(listed)) < len(listed):
                twice = next(handle for handle in listed if listed.count(handle) > 1)
                raise CacheError(f"Sequence {twice} is named twice in one step.")
            self._last_handles, self._last_rows = listed, rows
            self._last_ones = np.ones_like(rows)
        return self._last_rows

    def step(self, handles: Ints, counts: Ints) -> Growth:
        """Checks a step, and changes nothing."""
        rows = self.rows(handles)
        ones = self._last_ones
        if isinstance(counts, np.ndarray):
            alike = counts.dtype is ones.dtype and counts.ndim == 1
            decode = alike and counts.tobytes() == ones.tobytes()
        else:
            decode = isinstance(counts, list) and counts.count(1) == len(counts) == len(rows)
        if decode:
            counts = ones
        else:
            counts = whole_numbers(counts, "Token counts")
            decode = not np.count_nonzero(counts - 1)
        if len(counts) != len(rows):
            raise CacheError(f"The step has {len(rows)} sequences, but {len(counts)} token counts.")
        if not len(rows):
            raise CacheError("A step needs at least one sequence.")
        old = self.lengths[rows]
        new = old + counts
        if new.item(at := new.argmax()) > self.max_seq_len:
            raise CacheError(
                f"Sequence {handles[at]} would reach {new[at]} tokens, and the limit is "
                f"{self.max_seq_len}."
            )
        return Growth(rows, counts, old, new, decode, len(rows) if decode else int(counts.sum()))

    def checked_prompt(self, prompt: Ints | None) -> AnyTokens:
        check = partial(whole_numbers, what="A prompt's token ids")
        ids = NOTHING if prompt is None else read_tokens(prompt, check)
        if len(ids) > self.max_seq_len:
            raise CacheError(
                f"The prompt has {len(ids)} tokens, and the limit is {self.max_seq_len}."
            )
        return ids

    def _unknown(self, handle: object) -> CacheError:
        if isinstance(handle, int | np.integer) and handle in self.away:
            return CacheError(f"Sequence {handle} is offloaded. Call restore({handle}) first.")
        return CacheError(f"There is no sequence {handle!r}: it was freed, or never added.")


def require_shorter(length: int, current: int) -> None:
    require_whole("The length to keep", length, 0)
    if length > current:
        raise CacheError(f"Cannot truncate a sequence of {current} tokens to {length}.")
