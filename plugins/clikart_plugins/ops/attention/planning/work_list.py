"""Keeps a work list from one decode step to the next, since each only adds a key to its rows."""

import numpy as np

from clikart_plugins.indices import HostIndices
from clikart_plugins.ops.attention.planning import layout as at
from clikart_plugins.ops.attention.planning.balance import STEP_KEYS
from clikart_plugins.ops.attention.planning.planner import Planner

# A new plan would differ once a sequence begins another 64 keys, which in a large batch is every
# step. There a list is kept for up to this many steps, a quarter of those 64, and is that far out
# of balance at worst.
DRIFT_STEPS = 16


class WorkList:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._all_words = np.zeros(planner.capacity, np.int32)
        self.words = self._all_words[:0]
        self.lists_owners = False
        """Whether this step leaves the appending to a launch of its own."""
        self._follower: tuple[bytes, bytes, bytes | None] | None = None
        """The queries, keys and offsets of the step that may take the list over."""
        self._new_keys: np.ndarray = np.empty(0, np.int32)
        self._shared_pages: np.ndarray = np.empty(0, np.int32)
        self._growing: np.ndarray | None = None
        """What that adds to each word. Found when the first such step comes."""
        self._steps = 0

    def update(self, host: HostIndices) -> None:
        """Makes `words` the step's."""
        queries, keys, offsets = host.cu_seqlens_q, host.cu_seqlens_k, host.kv_position_offset
        step = queries.tobytes(), keys.tobytes(), None if offsets is None else offsets.tobytes()
        follows, self._follower = step == self._follower, None
        if not (follows and self._grow(host)):
            self.words = words = self._all_words[: self.planner.write(host, self._all_words)]
            self.lists_owners, self._growing = bool(words[at.OWNERS]), None
            if self.lists_owners or not words[at.TOKENS]:
                return
            self._new_keys = (queries[1:] - queries[:-1]) * np.int32(self.planner.causal)
            self._shared_pages = self._pages_in_runs(host)
        self._follower = step[0], (keys + self._new_keys).tobytes(), step[2]

    def _items(self, words: np.ndarray) -> np.ndarray:
        items = words[at.HEADER_WORDS :][: self.words[at.ITEMS] * at.ITEM_WORDS]
        return items.reshape(-1, at.ITEM_WORDS)

    def _pages_in_runs(self, host: HostIndices) -> np.ndarray:
        """Only the items of shared prefixes depend on the block table."""
        items = self._items(self.words)
        if len(self.words) == at.HEADER_WORDS + items.size:
            return np.empty(0, np.int32)
        end = int(items[items[:, at.MEMBERS] > 0, at.KEY_END].max())
        return host.kvcache_start[:, : -(-end // (self.planner.page_size or 1))].copy()

    def _grow(self, host: HostIndices) -> bool:
        pages = self._shared_pages
        if len(pages) and not np.array_equal(pages, host.kvcache_start[:, : pages.shape[1]]):
            return False
        if self._growing is None:
            self._growing, self._steps = self._find_growing(host)
        if self._steps <= 0:
            return False
        self._steps -= 1
        self.words += self._growing
        return True

    def _find_growing(self, host: HostIndices) -> tuple[np.ndarray, int]:
        """What a step adds to the words, and how many steps may do so, from this one on."""
        growing = np.zeros_like(self.words)
        planner, items, grows = self.planner, self._items(self.words), self._items(growing)
        if not planner.causal:
            return growing, np.iinfo(np.int32).max
        own = (items[:, at.ROWS] > 0) & (items[:, at.MEMBERS] == 0)
        grows[:, at.FIRST_POSITION] = own
        last = grows[:, at.KEY_END] = own & (items[:, at.FRESH_TOKEN] >= 0)
        begin, end = items[:, at.KEY_BEGIN], items[:, at.KEY_END]
        room = ((begin & -at.KEY_ALIGNMENT) - end)[last] % STEP_KEYS
        steps = max(int(room.min()), min(DRIFT_STEPS, len(host.cu_seqlens_k) // 2))
        if planner.window and planner.chunked:
            into_chunk = (end + items[:, at.KEY_OFFSET])[last] - 1
            steps = min(steps, planner.window - 1 - int((into_chunk % planner.window).max()))
        elif planner.window:
            short_by = planner.window + 1 - host.cu_seqlens_k[items[:, at.SEQUENCE]]
            slides = grows[:, at.KEY_BEGIN] = own & (items[:, at.PART] == 0) & (short_by <= 0)
            steps = int(short_by.min(where=own & (short_by > 0), initial=steps))
            steps = int((end - begin - 1).min(where=slides & ~last, initial=steps))
        return growing, steps
