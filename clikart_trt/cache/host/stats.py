"""What a cache reports of itself, and the check of its own books."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_plugins.state import Spec
from clikart_trt.cache.host.arrays import NOTHING
from clikart_trt.cache.host.tables import PageTable


@dataclass(frozen=True, kw_only=True)
class GroupStats:
    """One row group. A continuous or recurrent group's blocks are its slots."""

    spec: Spec
    layers: tuple[int, ...]
    block_bytes: int
    used_blocks: int
    cached_blocks: int

    @property
    def used_bytes(self) -> int:
        return self.used_blocks * self.block_bytes

    @property
    def cached_bytes(self) -> int:
        return self.cached_blocks * self.block_bytes


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    capacity_bytes: int
    used_bytes: int
    """Held by live sequences."""
    peak_bytes: int
    """The largest `used_bytes` so far."""
    sequences: int
    """Those on the device."""
    cached_bytes: int = 0
    """Prefixes that no sequence holds. They count as free."""
    offloaded_sequences: int = 0
    prefix_queries: int = 0
    """Prompts looked up."""
    prefix_query_tokens: int = 0
    prefix_hits: int = 0
    """Prompts of which some tokens were reused."""
    prefix_hit_tokens: int = 0
    evictions: int = 0
    """Cached blocks and slots given up for new keys."""
    groups: tuple[GroupStats, ...] = ()

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.used_bytes


def group_stats(table: PageTable) -> GroupStats:
    return GroupStats(
        spec=table.group.spec,
        layers=table.group.layers,
        block_bytes=table.group.page_bytes,
        used_blocks=table.pool.live,
        cached_blocks=table.pool.cached,
    )


def check_tables(tables: Sequence[PageTable], lengths: np.ndarray) -> None:
    """Recounts everything from the tables, and raises where the books disagree."""
    faults = [
        f"group {g}: {count} {fault} ({table.pool.live} live, {table.pool.cached} cached and "
        f"{table.pool.free} free of {len(table.pool.extent)})"
        for g, table in enumerate(tables)
        for fault, count in _count_faults(table, lengths).items()
        if count
    ]
    for (g, one), (h, other) in combinations(enumerate(table.pool for table in tables), 2):
        start = max(pool.extent.start * pool.page_bytes for pool in (one, other))
        stop = min(pool.extent.stop * pool.page_bytes for pool in (one, other))
        if start < stop:
            faults.append(f"groups {g} and {h} both own {stop - start} bytes")
    if faults:
        raise ClikartError("The KV cache's books are wrong: " + "; ".join(faults) + ".")


def _count_faults(table: PageTable, lengths: np.ndarray) -> dict[str, int]:
    pool, rows = table.pool, table.served(np.arange(len(lengths)), lengths).nonzero()[0]
    held = [table.held(row, lengths[row]) for row in rows.tolist()]
    owners = np.bincount(np.concatenate([NOTHING, *held]), minlength=len(pool.refs))
    cached = (owners == 0) & (pool.hashed > 0)
    states = np.bincount(pool.stack[: pool.free], minlength=len(owners)) + (owners > 0) + cached
    own = np.zeros_like(states)
    own[pool.extent.start : pool.extent.stop] = 1
    entries = np.fromiter(pool.index.values(), np.int64)
    pages, blocks = np.divmod(entries, pool.blocks_per_page)
    return {
        "blocks with a wrong owner count": int(np.count_nonzero(owners != pool.refs)),
        "blocks leaked": int(np.count_nonzero(states < own)),
        "blocks owned twice": int(np.count_nonzero(states > own)),
        "blocks held twice by one sequence": sum(len(row) - len(set(row.tolist())) for row in held),
        "cached blocks miscounted": abs(int(np.count_nonzero(cached)) - pool.cached),
        "digests that name another block": sum(
            pool.digests[entry] != digest for digest, entry in pool.index.items()
        ),
        "digests missing from the index": int(np.count_nonzero(pool.digests)) - len(pool.index),
        "digests of blocks open to writes": int(np.count_nonzero(pool.hashed[pages] <= blocks)),
    }
