"""Turns logits into tokens on the device. Nothing here waits for it, until `Sampled.wait`."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from clikart_trt.generation.logprobs import Logprobs
from clikart_trt.generation.request import NOT_A_NUMBER, Request

GREEDY_BELOW = 1e-5
DIGITS = 3
_LN_2 = math.log(2)

SETTINGS = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p")),
        *((name, np.float32) for name in ("presence", "frequency", "repetition")),
        *((name, np.int64) for name in ("top_k", "logprobs", "prompt_length")),
        ("key", np.uint64),
    ]
)


class Biases(NamedTuple):
    """`[K]` each: a value is added to the logit of its token in its row."""

    rows: np.ndarray
    tokens: np.ndarray
    values: np.ndarray


class Masks(NamedTuple):
    rows: np.ndarray
    """`[R]`."""
    allowed: np.ndarray
    """`[R, ceil(vocab / 8)]` uint8: a bit for each token, lowest first."""


class _Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._tensors = [t if t.is_cpu else t.to("cpu", non_blocking=True) for t in tensors]
        self._copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def _wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None


class Scores(_Download):
    """The log probabilities of `[N]` tokens under `[N, vocab]` logits, with alternatives."""

    def __init__(self, logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> None:
        everything, own = logits.log_softmax(-1), tokens.long()[:, None]
        ids = torch.cat([own, everything.topk(min(alternatives, logits.shape[1])).indices], 1)
        super().__init__(ids.int(), everything.gather(1, ids))

    def of(self, rows: list[int] | slice, alternatives: int) -> Logprobs:
        self._wait()
        return Logprobs(*(tensor.numpy()[rows, : 1 + alternatives] for tensor in self._tensors))


class Sampled(_Download):
    """One step's tokens."""

    def __init__(self, tokens: torch.Tensor, peaks: torch.Tensor, scores: Scores | None) -> None:
        super().__init__(tokens, peaks)
        self.scores = scores

    def wait(self) -> np.ndarray:
        self._wait()
        tokens, peaks = self._tensors
        return np.where(np.isfinite(peaks.numpy()), tokens.numpy(), NOT_A_NUMBER)


class Sampler:
    """Holds each entry's settings, and its tokens on the device.

    A step reads its input from those, so it can start before the host has seen the last one's end.
    """

    def __init__(self, entries: int, longest: int, device: torch.device) -> None:
        self._device = device
        self._tokens = torch.zeros((entries, longest), dtype=torch.int32, device=device)
        self._all_tokens = self._tokens.view(-1)
        self._settings = np.zeros(entries, SETTINGS)
        self._plain = np.ones(entries, bool)

    def configure(self, entry: int, request: Request, sample: int) -> None:
        params = request.params
        penalties = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty)
        self._settings[entry] = (
            *(params.temperature, params.top_p, params.min_p, *penalties, params.top_k),
            -1 if params.logprobs is None else params.logprobs,
            len(request.prompt),
            _mix(_mix(np.array([request.seed], np.uint64)) + np.uint64(sample))[0],
        )
        is_greedy = self._settings["temperature"][entry] < GREEDY_BELOW
        self._plain[entry] = is_greedy and penalties == (0, 0, 1) and params.logprobs is None

    def write(self, entry: int, start: int, tokens: np.ndarray) -> None:
        self._tokens[entry, start : start + len(tokens)] = self._upload(tokens)

    def read(self, entries: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """`[T]` int32 input ids."""
        return self._all_tokens.index_select(0, self._flat(entries, positions))

    def score(self, logits: torch.Tensor, tokens: np.ndarray, alternatives: int) -> Scores:
        return Scores(logits, self._upload(tokens), alternatives)

    def sample(
        self,
        logits: torch.Tensor,
        entries: np.ndarray,
        positions: np.ndarray,
        biases: Biases | None = None,
        masks: Masks | None = None,
    ) -> Sampled:
        """Picks the token at each of these positions from `[N, vocab]` logits, and keeps it."""
        logprobs = None
        scores = self._steer(logits, biases, masks) if biases or masks else logits
        if np.count_nonzero(self._plain[entries]) == len(entries):  # quicker than `all`
            peak, tokens = _best(scores)
        else:
            settings = self._settings[entries]
            scores = self._penalize(scores, settings, entries, positions)
            peak, tokens = _best(scores)
            if len(rows := np.flatnonzero(settings["temperature"] >= GREEDY_BELOW)):
                at = self._upload(rows)
                weights = self._weigh(
                    scores.index_select(0, at).sub_(peak[at, None]), settings[rows]
                )
                tokens[at] = self._draw(weights, settings["key"][rows], positions[rows])
            if (most := int(settings["logprobs"].max())) >= 0:
                logprobs = Scores(logits, tokens, most)
        self._all_tokens.index_copy_(0, self._flat(entries, positions), tokens.int())
        return Sampled(tokens, peak, logprobs)

    def _steer(
        self, logits: torch.Tensor, biases: Biases | None, masks: Masks | None
    ) -> torch.Tensor:
        if masks is None:
            scores = logits.clone()
        else:
            bits = np.full((len(logits), masks.allowed.shape[1]), 255, np.uint8)
            bits[masks.rows] = masks.allowed
            scores = logits.where(_unpack(self._upload(bits))[:, : logits.shape[1]], -math.inf)
        if biases:
            rows, tokens, values = map(self._upload, biases)
            scores.index_put_((rows, tokens), values, accumulate=True)
        return scores

    def _penalize(
        self, logits: torch.Tensor, settings: np.ndarray, entries: np.ndarray, positions: np.ndarray
    ) -> torch.Tensor:
        rows = np.flatnonzero(
            (settings["presence"] != 0)
            | (settings["frequency"] != 0)
            | (settings["repetition"] != 1)
        )
        if not len(rows):
            return logits
        settings, positions, at = settings[rows], positions[rows], self._upload(rows)
        presence, frequency, repetition, prompt_length = (
            self._upload(settings[name])[:, None]
            for name in ("presence", "frequency", "repetition", "prompt_length")
        )
        history = self._tokens[self._upload(entries[rows]), : positions.max()].long()
        columns = torch.arange(history.shape[1], device=self._device)
        earlier = columns < self._upload(positions)[:, None]
        earlier &= history >= 0  # An embedding is no token of the vocabulary.
        # Only tokens of the history change. Other columns repeat one of them, if there is one.
        filler = history.where(earlier, -1).amax(1, keepdim=True)
        history = history.where(earlier, filler.clamp(min=0))
        repetition = repetition.where(filler >= 0, 1)
        generated = (earlier & (columns >= prompt_length)).float()
        scores = logits.index_select(0, at)
        counts = torch.zeros_like(scores).scatter_add_(1, history, generated).gather(1, history)
        seen = scores.gather(1, history)
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        scores.scatter_(1, history, seen - frequency * counts - presence * (counts > 0))
        return logits.index_copy(0, at, scores)

    def _weigh(self, below_peak: torch.Tensor, settings: np.ndarray) -> torch.Tensor:
        """Each token's probability over the likeliest one's, or 0 where a setting cuts it."""
        vocab = below_peak.shape[1]
        # On the CPU, `exp2` is three times as fast as `exp`, and not slowed by a mask's -inf.
        weights = below_peak.div_(self._upload(settings["temperature"] * _LN_2)[:, None]).exp2_()
        floor = self._upload(settings["min_p"])
        top_k = np.where(settings["top_k"] > 0, np.minimum(settings["top_k"], vocab), vocab)
        if len(rows := np.flatnonzero((top_k < vocab) | (settings["top_p"] < 1))):
            at = self._upload(rows)
            last = self._upload(top_k[rows] - 1)[:, None]
            ranked = _largest(weights.index_select(0, at), int(top_k[rows].max()))
            mass = ranked.cumsum(1)
            wanted = mass.gather(1, last) * self._upload(settings["top_p"][rows])[:, None]
            cut = torch.searchsorted(mass, wanted).minimum(last)
            floor[at] = floor[at].maximum(ranked.gather(1, cut)[:, 0])
        elif not settings["min_p"].any():
            return weights
        return weights.mul_(weights >= floor[:, None])

    def _draw(self, weights: torch.Tensor, keys: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """One token per row, by random numbers that only its key and position decide.

        Each of three exponential races picks one digit of the id. Rounding in the logits, which
        differs from batch to batch, then seldom changes the winner. It would shift a cumulative
        distribution by many rare tokens, and one race of all tokens needs a number for each.
        """
        count, vocab = weights.shape
        base = math.ceil(vocab ** (1 / DIGITS))
        streams = _mix(keys + _mix(positions.astype(np.uint64)))
        bits = _mix(streams[:, None] + np.arange(DIGITS * base, dtype=np.uint64))
        uniform = ((bits >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23
        times = self._upload(-np.log(uniform)).view(count, DIGITS, base)

        rest = torch.nn.functional.pad(weights, (0, base**DIGITS - vocab))
        rows = torch.arange(count, device=self._device)
        tokens = torch.zeros_like(rows)
        for digit in range(DIGITS):
            parts = rest.view(count, base, -1)
            winners = (parts.sum(2) / times[:, digit]).argmax(1)
            rest, tokens = parts[rows, winners], tokens * base + winners
        return tokens.clamp_(max=vocab - 1)  # only a row of NaN can pick the padding

    def _flat(self, entries: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        return self._upload(entries * self._tokens.shape[1] + positions)

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())
        if self._device.type == "cpu":
            return tensor
        # A copy from pageable memory would wait for the running step. torch keeps pinned memory
        # out of use until the copy is done.
        return tensor.pin_memory().to(self._device, non_blocking=True)


def _best(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest score and its index. NaN counts as largest."""
    if not scores.is_cpu:
        return scores.max(dim=1)
    array = scores.numpy()
    tokens = array.argmax(axis=1)  # vectorized, where torch's is not
    return torch.from_numpy(array[np.arange(len(array)), tokens]), torch.from_numpy(tokens)


def _largest(weights: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` largest values, in descending order."""
    if not weights.is_cpu:
        return weights.topk(count).values
    return torch.from_numpy(np.sort(weights.numpy())[:, -count:]).flip(1)  # likewise


def _unpack(bits: torch.Tensor) -> torch.Tensor:
    """`[N, 8 * bytes]` bool, from `[N, bytes]` uint8."""
    if bits.is_cpu:
        return torch.from_numpy(np.unpackbits(bits.numpy(), 1, bitorder="little").view(bool))
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return ((bits[:, :, None] >> shifts) & 1).bool().flatten(1)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64: neighbouring uint64 counters give independent uniform bits."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
