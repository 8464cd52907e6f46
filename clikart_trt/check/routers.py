"""Compares the results of a model with routers, where rounding can tip a token to another expert.

Such a token is honestly far off, and moves the tokens after it a little. A fault differs in that
it moves most tokens of some kind, or keys that no router comes before. So each token is excused a
share of the errors before it, and as many are set aside as the build's own rounding makes likely.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clikart_trt.check.answers import FEWEST_ROWS, Answer, row_errors, token_errors
from clikart_trt.check.schedule import Round, rows_by_case

if TYPE_CHECKING:
    from clikart_trt.bundle.manifest import Manifest
    from clikart_trt.check.tolerance import Tolerance

_PASSED_ON = 0.25
"""Of a token's error, to a later token. One that gets more is set aside like a tipped one."""
_KEYS = 0.5
"""What an error in keys or values counts beside one in logits. A probe has few of their columns."""


class Errors(NamedTuple):
    """As shares of the largest logit, key or value, one sequence after another."""

    tokens: np.ndarray
    sequences: np.ndarray
    """The one that each token is in."""
    rows: np.ndarray
    """The indices of the tokens that have logits."""
    before_routers: np.ndarray
    """Of each token's keys and values in the layers that no router comes before."""

    def untipped(self, tokens: np.ndarray | slice, tipped: float = 0) -> float:
        """The largest error of these tokens but for tipping, if that share tipped at build.

        The build was one small draw, so the chance is taken to be twice that, and 2% more. A token
        that tips makes later ones of its sequence tip, so one whole sequence is set aside too.
        """
        errors, sequences = self.tokens[tokens], self.sequences[tokens]
        if not np.isfinite(errors).all():
            return np.inf

        def largest(kept: np.ndarray, chance: float) -> float:
            count = len(kept)
            most = int(count * chance + 4.5 * (count * chance * (1 - chance)) ** 0.5) + 1
            return float(np.sort(kept)[: max(count >= FEWEST_ROWS, count - most)].max(initial=0))

        chance, present = min(0.5, 2 * tipped + 0.02), np.unique(sequences)
        if len(present) < 2:
            return largest(errors, max(chance, 0.25))
        return min(largest(errors[sequences != left_out], chance) for left_out in present)


class Case(NamedTuple):
    name: str
    rows: list[int] | slice
    tokens: int
    error: float
    """The largest but for those that are set aside."""


def routed_errors(
    got: Sequence[Answer],
    expected: Sequence[Answer],
    first_routed: int = 0,
    rounds: Sequence[Round] | None = None,
    cache_eps: float = 0,
) -> Errors:
    """The answers have the logits of the rows of `rounds`, or else of every token."""
    lengths = [len(answer.logits) for answer in expected]
    rows = np.arange(sum(lengths))
    if rounds is not None:
        found = [(span.sequence, position) for step in rounds for span, position in step.rows()]
        lengths = [max((p + 1 for s, p in found if s == i), default=0) for i in range(len(got))]
        rows = np.sort([sum(lengths[:sequence]) + position for sequence, position in found])
    ends = np.cumsum(lengths)
    layers = np.zeros((len(expected[0].keys), ends[-1]))
    for layer, places, errors in _cache_errors(got, expected, ends):
        layers[layer, places] = np.maximum(layers[layer, places], _KEYS * (errors - cache_eps))
    moved = layers.max(axis=0, initial=0)
    moved[rows] = np.maximum(moved[rows], token_errors(got, expected))
    excused = [
        np.maximum.accumulate(np.pad(np.nan_to_num(own, posinf=0), (1, 0)))[:-1]
        for own in np.split(moved, ends[:-1])
    ]
    moved = np.maximum(0, moved - _PASSED_ON * np.concatenate(excused))
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    return Errors(moved, sequences, rows, layers[:first_routed].max(axis=0, initial=0))


def _cache_errors(
    got: Sequence[Answer], expected: Sequence[Answer], ends: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each layer's keys, and its values: the tokens that the cache holds, and their errors."""
    for layer in range(len(expected[0].keys)):
        for name in ("keys", "values"):
            held, wanted = ([getattr(a, name)[layer] for a in side] for side in (got, expected))
            wanted = [w[:, :n] for w, n in zip(wanted, np.diff(ends, prepend=0), strict=True)]
            # A window may have dropped the earliest ones.
            counts = [min(h.shape[1], w.shape[1]) for h, w in zip(held, wanted, strict=True)]
            ours, theirs = (
                np.concatenate(
                    [a[:, a.shape[1] - n :] for a, n in zip(side, counts, strict=True)], 1
                )
                for side in (held, wanted)
            )
            places = [np.arange(end - n, end) for end, n in zip(ends, counts, strict=True)]
            yield layer, np.concatenate(places), row_errors(ours, theirs).max(axis=0)


def judge(
    manifest: Manifest,
    rounds: Sequence[Round],
    got: Sequence[Answer],
    expected: Sequence[Answer],
    tolerance: Tolerance,
) -> list[Case]:
    """A bundle is right if no case's error is above `tolerance.typical`."""
    first = manifest.first_routed or 0
    errors = routed_errors(got, expected, first, rounds, tolerance.cache_eps)
    cases = [
        Case(name, rows, len(rows), errors.untipped(errors.rows[rows], tolerance.tipped))
        for name, rows in rows_by_case(rounds, manifest).items()
    ]
    every, count = slice(None), len(errors.tokens)
    cases.append(
        Case("all, with their keys", every, count, errors.untipped(every, tolerance.tipped))
    )
    if first:
        cases.append(Case("keys before a router", every, count, float(errors.before_routers.max())))
    return cases
