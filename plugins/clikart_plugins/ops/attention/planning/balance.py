"""Shares out units of work, each some query rows against a range of keys, among the workers.

A worker is one block per KV head, so one list serves all heads. The units' keys are laid end to
end, in steps of 64, and that line is cut once per worker. So at most two of a worker's segments
need merging, however ragged the batch.
"""

from typing import NamedTuple

import numpy as np

from clikart_plugins.ops.attention.planning.layout import KEY_ALIGNMENT

STEP_KEYS = 64
# Starting an item takes two trips to memory and finishing it one or two: about 3 us, which is
# what an H100's block needs for 64 keys of 128 dimensions at its share of the bandwidth.
ITEM_COST = 1
# A merge adds about 2 us, in which a block on an idle GPU reads this many steps itself.
UNSPLIT_STEPS = 4


class Segments(NamedTuple):
    """One entry per item, ordered by worker."""

    unit: np.ndarray
    key_begin: np.ndarray
    key_end: np.ndarray
    part: np.ndarray
    """The segment's index within its unit."""
    worker: np.ndarray


def balance(
    begin: np.ndarray, end: np.ndarray, rows: np.ndarray, step_cost: np.ndarray, workers: int
) -> Segments:
    """All arrays are `[units]`, and no range is empty."""
    origin = begin & -KEY_ALIGNMENT
    steps = (end - origin + (STEP_KEYS - 1)) // STEP_KEYS
    edges = _edges(steps)
    cuts = _one_segment_each(edges, steps, rows, step_cost, workers)
    if cuts is None:
        cost_edges = _edges(steps * step_cost + ITEM_COST)
        shares = np.arange(workers) * (cost_edges[-1] / workers)
        cuts = np.rint(np.interp(shares, cost_edges, edges)).astype(np.int64)

    bounds = np.concatenate((edges, cuts))
    bounds.sort()
    distinct = (bounds[1:] != bounds[:-1]).nonzero()[0]
    starts, stops = bounds[distinct], bounds[distinct + 1]
    unit = edges[1:].searchsorted(starts, "right")
    shift = (origin - edges[:-1] * STEP_KEYS)[unit]
    return Segments(
        unit,
        np.maximum(starts * STEP_KEYS + shift, begin[unit]),
        np.minimum(stops * STEP_KEYS + shift, end[unit]),
        np.arange(len(unit)) - unit.searchsorted(unit),
        cuts[1:].searchsorted(starts, "right"),
    )


def balance_in_phase(
    begin: np.ndarray, end: np.ndarray, rows: np.ndarray, step_cost: np.ndarray, workers: int
) -> Segments:
    """`balance` for prefill, where many units read the same keys and should meet them in L2.

    Units are dealt like cards, longest first and back and forth, so that the workers pass over
    the keys side by side. The segments of cut units would break that rhythm, and come last.
    """
    lap, seat = np.divmod(np.arange(len(begin)), workers)
    hands = np.where(lap % 2, workers - 1 - seat, seat).argsort(kind="stable")
    dealt = ((begin - end) * step_cost).argsort(kind="stable")[hands]
    segments = balance(begin[dealt], end[dealt], rows[dealt], step_cost[dealt], workers)
    segments = segments._replace(unit=dealt[segments.unit])
    order = np.lexsort((segments.key_end < end[segments.unit], segments.part, segments.worker))
    return Segments(*(column[order] for column in segments))


def _one_segment_each(
    edges: np.ndarray, steps: np.ndarray, rows: np.ndarray, step_cost: np.ndarray, workers: int
) -> np.ndarray | None:
    """Cuts that give no worker a second item, or None if that would leave them too uneven.

    In a small step the time goes to starting and merging items, not to reading keys.
    """
    spare = workers - len(steps)
    if spare < 0:
        return None
    cost = steps * step_cost
    total = int(cost.sum())
    parts = 1 + cost * spare // total
    if (cost / parts).max() > 1.05 * total / workers + UNSPLIT_STEPS:
        return None
    # One block merges a row's parts, at about a quarter of a key's time for each. The sum
    # keys / parts + parts * rows / 4 is least at this many parts.
    useful = np.minimum(steps, np.sqrt(4 * STEP_KEYS * steps / rows).astype(np.int64))
    parts = np.where(steps > UNSPLIT_STEPS, np.minimum(parts, useful), 1)
    unit, part = ragged(parts)
    return edges[unit] + part * steps[unit] // parts[unit]


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each element's run, and its index within it."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - (counts.cumsum() - counts)[run]


def _edges(sizes: np.ndarray) -> np.ndarray:
    edges = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=edges[1:])
    return edges
