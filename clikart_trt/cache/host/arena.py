"""One budget for every row group.

Each group owns a run of the arena. When one runs out while another has room, the borders move, and
the pages left outside their group's run move with them. So a step fits exactly when its bytes do.
"""

from collections.abc import Sequence
from operator import le

import numpy as np

from clikart_plugins.errors import CacheFullError
from clikart_trt.cache.host.groups import RowGroup
from clikart_trt.cache.host.pages import PagePool

EVICTION_BATCHES = 128
"""Finding the oldest pages scans the arena, so an eviction frees 1/128 of it beyond the need. The
scan then costs the same per allocated page at any size."""


def _in_arena_order(groups: Sequence[RowGroup]) -> list[int]:
    """Slots and large pages first: the first run needs no alignment, and never moves."""
    return sorted(range(len(groups)), key=lambda i: (groups[i].paged, -groups[i].page_bytes))


def slack(groups: Sequence[RowGroup]) -> int:
    """Room for each later run to start at a multiple of its page size."""
    return sum(groups[i].page_bytes for i in _in_arena_order(groups)[1:])


class Arena:
    """Lists of page counts have one item for each row group."""

    def __init__(
        self,
        capacity: int,
        pools: list[PagePool],
        max_seq_len: int,
    ) -> None:
        groups = [pool.group for pool in pools]
        least = sum(group.page_bytes for group in groups)
        self.capacity = capacity
        self.pools = pools
        self.evictions = 0
        self.epoch = 0
        """Changes whenever a page with no owner may have been overwritten."""
        self._order = _in_arena_order(groups)
        self._headroom = capacity // EVICTION_BATCHES // least * least
        self._divide([0] * len(groups), [group.pages_for(max_seq_len) for group in groups])

    def bytes_of(self, counts: Sequence[int]) -> int:
        return sum([n * pool.page_bytes for n, pool in zip(counts, self.pools, strict=True)])

    @property
    def used_bytes(self) -> int:
        used = 0
        for pool in self.pools:  # Each step asks, and `sum` would take twice as long.
            used += pool.live * pool.page_bytes
        return used

    @property
    def free_bytes(self) -> int:
        """Cached pages count as free."""
        return self.capacity - self.used_bytes

    def full(self, what: str, needed: int) -> CacheFullError:
        return CacheFullError(
            f"{what} needs {needed:,} more bytes of KV cache, and {self.free_bytes:,} of "
            f"{self.capacity:,} are free. Free or offload a sequence, or give the cache more "
            "memory.",
            needed,
            self.free_bytes,
        )

    def has_free(self, counts: Sequence[int]) -> bool:
        return all(map(le, counts, [pool.free for pool in self.pools]))

    def reserve(self, counts: Sequence[int]) -> dict[int, np.ndarray]:
        """Gives each group that many free pages. Their bytes must not exceed `free_bytes`.

        Returns, for each group whose pages moved, every page's new id.
        """
        self.epoch += 1
        if self.has_free(counts):
            return {}
        spare = self.capacity - self.bytes_of(self._wanted(counts))
        if 2 * spare < self._headroom:
            self._evict(self._headroom - spare)
        if self.has_free(counts):
            return {}
        wanted = self._wanted(counts)
        return self._divide(wanted, [n + 1 for n in wanted])

    def _wanted(self, counts: Sequence[int]) -> list[int]:
        return [pool.live + pool.cached + n for n, pool in zip(counts, self.pools, strict=True)]

    def _evict(self, size: int) -> None:
        """Frees `size` bytes, or all it can, from the least recently used pages of any group."""
        cached = [(pool, pool.cached_pages()) for pool in self.pools if pool.cached]
        if not cached:
            return
        last_use = np.concatenate([pool.last_use[pages] for pool, pages in cached])
        pages = np.concatenate([pages for _, pages in cached])
        owner = np.repeat(np.arange(len(cached)), [len(pages) for _, pages in cached])
        page_bytes = np.array([pool.page_bytes for pool, _ in cached])
        most = min(len(pages), -(-size // page_bytes.min()))
        oldest = np.argpartition(last_use, most - 1)[:most]
        oldest = oldest[np.argsort(last_use[oldest])]
        oldest = oldest[: np.searchsorted(page_bytes[owner[oldest]].cumsum(), size) + 1]
        for i, (pool, _) in enumerate(cached):
            pool.evict(pages[oldest[owner[oldest] == i]])
        self.evictions += len(oldest)

    def _divide(self, wanted: Sequence[int], weights: Sequence[int]) -> dict[int, np.ndarray]:
        """Gives each group its wanted pages, and the rest in proportion to `weights`."""
        spare, whole = self.capacity - self.bytes_of(wanted), self.bytes_of(weights)
        extents, end = {}, 0
        for i in self._order:
            page_bytes = self.pools[i].page_bytes
            start = -(-end // page_bytes)
            extents[i] = range(start, start + wanted[i] + spare * weights[i] // whole)
            end = extents[i].stop * page_bytes
        # As in memmove, a run moves only once its neighbour has left the bytes that it takes over.
        rising = [i for i in self._order if extents[i].stop > self.pools[i].extent.stop]
        turns = [i for i in self._order if i not in rising] + rising[::-1]
        moves = {i: self.pools[i].move_to(extents[i]) for i in turns}
        return {i: renamed for i, renamed in moves.items() if renamed is not None}
