"""Finds the runs of blocks that several decoding sequences share, so that they are read once."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clikart_plugins.ops.attention.planning.layout import KEY_ALIGNMENT

# Sharing makes each member merge partial results, which costs as much as some 100 keys, and it adds
# an item. Below these sizes that eats the gain, since L2 serves part of the repeated reads anyway.
MIN_SHARED_KEYS = 256
MIN_SAVED_KEYS = 1024
# A system prompt, a document, a conversation and its samples. Each level needs workspace.
MAX_LEVELS = 4


class SharedRuns(NamedTuple):
    """U ranges of keys, each read once for a tile of members, and all M members in that order."""

    key_begin: np.ndarray
    key_end: np.ndarray
    size: np.ndarray
    """`[U]` members."""
    level: np.ndarray
    """`[U]` how many shared runs lie before this one in its members' keys."""
    member: np.ndarray
    """`[M]` indices into the sequences that were given."""


def find_shared_runs(
    table: np.ndarray, sequences: np.ndarray, past: np.ndarray, page_size: int, tile_members: int
) -> SharedRuns | None:
    """`sequences` are rows of the block table, of which `past` keys were there before this step."""
    blocks = past // page_size
    needed = -(-MIN_SHARED_KEYS // page_size)
    candidates = (blocks >= needed).nonzero()[0]
    if len(candidates) < 2:
        return None

    # One column settles the usual case, in which nothing is shared.
    probe = table[sequences[candidates], needed - 1]
    by_probe = probe.argsort()
    probe = probe[by_probe]
    repeats = probe[1:] == probe[:-1]
    if not repeats.any():
        return None
    candidates = candidates[by_probe[np.append(repeats, False) | np.append(False, repeats)]]

    # Sorted as strings of bytes, the rows that share any prefix are neighbours.
    second_longest = np.sort(blocks[candidates])[-2]
    rows = table[sequences[candidates], :second_longest]
    order = rows.view(f"V{rows[0].nbytes}").ravel().argsort(kind="stable")
    rows, candidates = rows[order], candidates[order]
    differs = rows[1:] != rows[:-1]
    first = differs.argmax(axis=1)
    common = np.where(differs[np.arange(len(first)), first], first, rows.shape[1])
    held = blocks[candidates]
    common = np.minimum(common, np.minimum(held[1:], held[:-1]))

    # A run must end where a tile may start, or the next item would see its last keys again.
    runs = _choose_runs(tuple((common * page_size & -KEY_ALIGNMENT).tolist()), tile_members)
    return None if runs is None else runs._replace(member=candidates[runs.member])


@lru_cache(maxsize=8)  # from one decode step to the next, the answer seldom changes
def _choose_runs(common: tuple[int, ...], tile_members: int) -> SharedRuns | None:
    """Walks the prefix tree in which sequences i and i + 1 have `common[i]` keys in common.

    A node that does not pay leaves its keys to its children.
    """
    runs: list[tuple[int, int, int, int]] = []
    members: list[int] = []
    nodes = [(0, len(common) + 1, 0, 0)]
    while nodes:
        first, stop, begin, level = nodes.pop()
        end = min(common[first : stop - 1])
        tiles = range(first, stop, tile_members)
        keys = end - begin
        if keys >= MIN_SHARED_KEYS and keys * (stop - first - len(tiles)) >= MIN_SAVED_KEYS:
            runs += [(begin, end, min(tile_members, stop - tile), level) for tile in tiles]
            members += range(first, stop)
            begin, level = end, level + 1
        if level == MAX_LEVELS:
            continue
        deeper = max(end + 1, begin + MIN_SHARED_KEYS)
        child = first
        for index in range(first + 1, stop + 1):
            if index == stop or common[index - 1] < deeper:
                if index - child > 1:
                    nodes.append((child, index, begin, level))
                child = index
    if not runs:
        return None
    key_begin, key_end, size, levels = np.array(runs).T
    return SharedRuns(key_begin, key_end, size, levels, np.array(members))
