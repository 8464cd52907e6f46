"""Sampling on the CPU."""

import math
from functools import lru_cache

import numpy as np
import torch

from clikart_plugins.sampling.base import (
    DIGITS,
    GREEDY_BELOW,
    NOT_A_NUMBER,
    SETTINGS,
    Biases,
    Masks,
    base_of,
    is_penalized,
    mix,
)

RANKED = 1024
"""The most weights of a row that are put in order, to find where its nucleus ends."""
GROUP = 64
"""At least k tokens reach the k-th highest peak of groups of this size, and seldom many more."""
_CUTS = ["top_k", "top_p", "min_p"]
_LN_2 = math.log(2)


class ReferenceSampling:
    """Holds each entry's settings and tokens."""

    def __init__(self, entries: int, longest: int) -> None:
        self._tokens = np.zeros((entries, longest), np.int32)
        self._settings = np.zeros(entries, SETTINGS)
        self._steered = np.zeros(entries, bool)
        """Whether an entry takes anything but its largest logit."""
        # One index is much faster than two.
        self._flat_tokens, self._starts = self._tokens.ravel(), np.arange(entries) * longest

    def configure(self, entry: int, settings: np.ndarray) -> None:
        """`settings` is `[1]`."""
        self._settings[entry] = settings[0]
        draws = settings["temperature"] >= GREEDY_BELOW
        self._steered[entry] = (draws | is_penalized(settings))[0]

    def write(self, entry: int, start: int, tokens: np.ndarray) -> None:
        self._tokens[entry, start : start + len(tokens)] = tokens

    def read(self, entries: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """`[T]` int32."""
        return torch.from_numpy(self._flat_tokens[self._starts[entries] + positions.astype(int)])

    def sample(
        self,
        logits: torch.Tensor,
        entries: np.ndarray,
        positions: np.ndarray,
        biases: Biases | None = None,
        masks: Masks | None = None,
    ) -> np.ndarray:
        """Picks the token at each of these positions from `[N, vocab]` logits, and keeps it."""
        scores = _steer(logits, biases, masks) if biases or masks else logits.numpy()
        settings = None
        if any(self._steered[entries].tolist()):
            settings = self._settings[entries]
            scores = self._penalize(scores, settings, entries, positions)
        tokens = scores.argmax(1)  # vectorized, where torch's is not. NaN counts as largest.
        peaks = scores.ravel()[_row_starts(*scores.shape) + tokens]
        if settings is not None:
            draws = (settings["temperature"] >= GREEDY_BELOW) & np.isfinite(peaks)
            few = (settings["top_k"] > 0) & (settings["top_k"] <= scores.shape[1] // GROUP)
            for weigh, chosen in ((_weigh_few, draws & few), (_weigh_all, draws & ~few)):
                if len(rows := chosen.nonzero()[0]):
                    weights = weigh(scores, peaks, rows, settings[rows])
                    tokens[rows] = _draw(weights, settings["key"][rows], positions[rows])
        self._flat_tokens[self._starts[entries] + positions] = tokens
        if not math.isfinite(sum(peaks.tolist())):
            tokens[~np.isfinite(peaks)] = NOT_A_NUMBER
        return tokens

    def _penalize(
        self, scores: np.ndarray, settings: np.ndarray, entries: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        rows = np.flatnonzero(is_penalized(settings)).tolist()
        scores = scores.copy() if rows else scores
        for row in rows:
            own, history = settings[row], self._tokens[entries[row], : positions[row]]
            if (repetition := own["repetition"]) != 1:
                tokens = history[history >= 0]  # An embedding is no token of the vocabulary.
                tokens = tokens[tokens < scores.shape[1]]
                seen = scores[row, tokens]
                scores[row, tokens] = np.where(seen > 0, seen / repetition, seen * repetition)
            if own["presence"] or own["frequency"]:
                tokens, counts = np.unique(history[own["prompt_length"] :], return_counts=True)
                scores[row, tokens] -= own["frequency"] * counts.astype(np.float32)
                scores[row, tokens] -= own["presence"]
        return scores


@lru_cache(maxsize=8)
def _row_starts(rows: int, vocab: int) -> np.ndarray:
    return np.arange(rows) * vocab


def _steer(logits: torch.Tensor, biases: Biases | None, masks: Masks | None) -> np.ndarray:
    if masks is None:
        scores = logits.numpy().copy()
    else:
        count, vocab = logits.shape
        allowed = np.unpackbits(masks.for_all(count), 1, vocab, "little").view(bool)
        scores = logits.where(torch.from_numpy(allowed), -math.inf).numpy()
    if biases:
        np.add.at(scores, (biases.rows, biases.tokens), biases.values)
    return scores


def _weigh_all(
    scores: np.ndarray, peaks: np.ndarray, rows: np.ndarray, settings: np.ndarray
) -> torch.Tensor:
    """Each token's probability over the likeliest one's, or 0 where a setting cuts it.

    `[rows, base ** DIGITS]`, with zeros past the vocabulary.
    """
    vocab = scores.shape[1]
    padded = torch.empty(len(rows), base_of(vocab) ** DIGITS, dtype=torch.float32)
    padded[:, vocab:] = 0
    weights, own = padded[:, :vocab], scores if len(rows) == len(scores) else scores[rows]
    torch.sub(torch.from_numpy(own), torch.from_numpy(peaks[rows, None]), out=weights)
    # `exp2` is three times as fast as `exp`, and not slowed by a mask's -inf.
    weights.div_(torch.from_numpy(settings["temperature"] * _LN_2)[:, None]).exp2_()
    for row, cuts in zip(weights.numpy(), settings[_CUTS].tolist(), strict=True):
        _cut(row, *cuts)
    return padded


def _weigh_few(
    scores: np.ndarray, peaks: np.ndarray, rows: np.ndarray, settings: np.ndarray
) -> torch.Tensor:
    """The same, for rows whose `top_k` leaves most weights out of the question."""
    vocab, scales = scores.shape[1], settings["temperature"] * _LN_2
    padded = torch.zeros(len(rows), base_of(vocab) ** DIGITS, dtype=torch.float32)
    for out, row, scale, cuts in zip(
        padded.numpy(), rows, scales, settings[_CUTS].tolist(), strict=True
    ):
        highest = scores[row, vocab % GROUP :].reshape(GROUP, -1).max(0)
        least = max(np.partition(highest, -cuts[0])[-cuts[0]], np.finfo(np.float32).min)
        tokens = (scores[row] >= least).nonzero()[0]
        weights = np.exp2((scores[row, tokens] - peaks[row]) / scale)
        _cut(weights, *cuts)
        out[tokens] = weights
    return padded


def _cut(weights: np.ndarray, top_k: int, top_p: float, floor: float) -> None:
    top_k = top_k if top_k < len(weights) else 0
    if top_k or top_p < 1:
        floor = max(floor, _floor(weights.copy(), top_k, top_p))
    if floor:
        weights *= weights >= np.float32(floor)


def _floor(weights: np.ndarray, top_k: int, top_p: float) -> float:
    """The least weight of the nucleus among the `top_k` largest, or among all for 0."""
    if top_k:
        weights.partition(-top_k)
        least = weights[-top_k]
        if top_p == 1:
            return least
        weights = weights[weights >= least] if least else weights[-top_k:]  # Ties count.
    wanted, heavier = top_p * float(weights.sum()), RANKED
    # Most nuclei end among the first few. Past those, each turn halves the weights in question.
    while len(weights) > RANKED:
        weights.partition(-heavier)
        if (mass := float(weights[-heavier:].sum())) >= wanted:
            weights = weights[-heavier:]
        else:
            weights, wanted = weights[:-heavier], wanted - mass
        heavier = len(weights) // 2
    ranked = np.sort(weights)[::-1]
    return ranked[min(int(ranked.cumsum(dtype=float).searchsorted(wanted)), len(ranked) - 1)]


def _draw(weights: torch.Tensor, keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    count, base = len(weights), round(weights.shape[1] ** (1 / DIGITS))
    streams = mix(keys + mix(positions.astype(np.uint64)))
    bits = mix(streams[:, None] + np.arange(DIGITS * base, dtype=np.uint64))
    uniform = ((bits >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23
    times = -np.log(uniform).reshape(count, DIGITS, base)
    rest, rows, tokens = weights.numpy(), np.arange(count), np.zeros(count, np.int64)
    for digit in range(DIGITS):
        parts = rest.reshape(count, base, -1)
        winners = (torch.from_numpy(parts).sum(2).numpy() / times[:, digit]).argmax(1)
        rest, tokens = parts[rows, winners], tokens * base + winners
    return tokens
