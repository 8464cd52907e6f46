"""One row group's pages: their owners, and the prefixes they can serve."""

from collections.abc import Callable

import numpy as np

from clikart_trt.cache.host.groups import RowGroup

CopyPages = Callable[[np.ndarray, np.ndarray, int], None]
"""Copies the first tokens of source pages to target pages."""


class PagePool:
    """Page i is bytes `[i * page_bytes, (i + 1) * page_bytes)` of the arena, and the pool owns the
    pages in `extent`. Each is live (`refs` > 0), cached (only its digests keep it) or free.

    Digests name blocks of `block_size` tokens. Page i's block j is entry `i * blocks_per_page + j`.
    """

    def __init__(self, group: RowGroup, count: int, block_size: int, copy: CopyPages) -> None:
        self.group = group
        self.page_bytes = group.page_bytes
        self.blocks_per_page = 1 if group.recurrent else -(-group.page_tokens // block_size)
        self.copy = copy
        self.extent = range(0)
        self.refs = np.zeros(count, np.int64)
        self.last_use = np.zeros(count, np.int64)
        self.hashed = np.zeros(count, np.int64)
        """How many of a page's leading blocks some digest depends on."""
        self.index: dict[bytes, int] = {}
        self.digests = np.full(count * self.blocks_per_page, None)
        self.stack = np.zeros(count, np.int64)
        """The first `free` items are the free pages."""
        self.free = 0
        self.cached = 0

    @property
    def live(self) -> int:
        return len(self.extent) - self.free - self.cached

    def take(self, count: int) -> np.ndarray:
        """Free pages, now with one owner each. `Arena.reserve` makes sure that there are enough."""
        self.free -= count
        pages = self.stack[self.free : self.free + count][::-1].copy()
        self.refs[pages] = 1
        return pages

    def share(self, pages: np.ndarray) -> None:
        """Adds an owner for each mention of a page, whatever its state."""
        idle = np.unique(pages[self.refs[pages] == 0])
        freed = idle[self.hashed[idle] == 0]
        self.cached -= len(idle) - len(freed)
        if len(freed):
            others = np.setdiff1d(self.stack[: self.free], freed, assume_unique=True)
            self.free = 0
            self._push(others)
        np.add.at(self.refs, pages, 1)

    def release(self, pages: np.ndarray, last_use: np.ndarray) -> None:
        """Removes an owner for each mention of a page."""
        self.last_use[pages] = last_use
        if np.count_nonzero(self.refs[pages] - 1):
            np.subtract.at(self.refs, pages, 1)
            pages = np.unique(pages[self.refs[pages] == 0])
        else:
            self.refs[pages] = 0
        freed = pages[self.hashed[pages] == 0]
        self.cached += len(pages) - len(freed)
        self._push(freed)

    def count_orphans(self, pages: np.ndarray) -> int:
        """How many pages `release(pages)` would leave with no owner."""
        distinct, mentions = np.unique(pages, return_counts=True)
        return int(np.count_nonzero(self.refs[distinct] == mentions))

    def publish(self, entries: np.ndarray, digests: list[bytes]) -> None:
        """Offers blocks for reuse. A digest that already has a block keeps it."""
        offered, names = entries.tolist(), np.fromiter(digests, object, len(digests))
        kept = list(map(self.index.setdefault, digests, offered))
        if kept != offered:
            won = entries == kept
            entries, names = entries[won], names[won]
        self.digests[entries] = names
        if self.blocks_per_page == 1:
            self.hashed[entries] = 1
        else:
            pages, blocks = np.divmod(entries, self.blocks_per_page)
            np.maximum.at(self.hashed, pages, blocks + 1)

    def withdraw(self, pages: np.ndarray, keep: np.ndarray) -> None:
        """Ends the reuse of all but the first `keep[i]` blocks of `pages[i]`."""
        entries = self._entries(pages)[np.arange(self.blocks_per_page) >= keep[:, None]]
        for digest in filter(None, self.digests[entries].tolist()):
            del self.index[digest]
        self.digests[entries] = None
        self.hashed[pages] = keep

    def cached_pages(self) -> np.ndarray:
        own = slice(self.extent.start, self.extent.stop)
        return ((self.refs[own] == 0) & (self.hashed[own] > 0)).nonzero()[0] + own.start

    def evict(self, pages: np.ndarray) -> None:
        self.withdraw(pages, np.zeros_like(pages))
        self.cached -= len(pages)
        self._push(pages)

    def move_to(self, extent: range) -> np.ndarray | None:
        """Owns `extent` from now on. If pages had to move into it, returns each page's new id."""
        occupied = (self.refs > 0) | (self.hashed > 0)
        vacant = (~occupied[extent.start : extent.stop]).nonzero()[0] + extent.start
        occupied[extent.start : extent.stop] = False
        sources = occupied.nonzero()[0]
        targets = vacant[: len(sources)]
        self.extent, self.free = extent, 0
        self._push(vacant[len(sources) :][::-1])
        if not len(sources):
            return None
        self.copy(sources, targets, self.group.page_tokens)
        for array in (self.refs, self.last_use, self.hashed):
            array[targets], array[sources] = array[sources], 0
        old, new = self._entries(sources).ravel(), self._entries(targets).ravel()
        self.digests[new], self.digests[old] = self.digests[old], None
        named = new[self.digests[new].astype(bool)]
        self.index.update(zip(self.digests[named].tolist(), named.tolist(), strict=True))
        renamed = np.arange(len(self.refs))
        renamed[sources] = targets
        return renamed

    def _entries(self, pages: np.ndarray) -> np.ndarray:
        return pages[:, None] * self.blocks_per_page + np.arange(self.blocks_per_page)

    def _push(self, pages: np.ndarray) -> None:
        self.stack[self.free : self.free + len(pages)] = pages
        self.free += len(pages)
