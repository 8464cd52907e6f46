"""Chooses each step's sequences: continuous batching under a token budget and a memory limit."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clikart_trt.cache import CacheFullError
from clikart_trt.generation.speculation import propose

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_trt.cache import Cache
    from clikart_trt.generation.request import Sample

NO_HANDLE = -1
WORTH_A_STEP = 64
"""A prompt waits a step to reuse this many tokens: computing them takes about as long."""


class Schedule(NamedTuple):
    slots: np.ndarray
    counts: np.ndarray
    indices: StepIndices
    written: list[tuple[int, int, int]]
    """Slot, start and end of each run of tokens that the host has put in `Scheduler.tokens`."""


class Scheduler:
    """First come, first served. When memory runs out the youngest gives way, to resume first.

    The oldest sequence is never preempted, so none starves. A running sample owns a slot, which is
    a row of each array here: a decode step has no Python loop over sequences.
    """

    def __init__(self, cache: Cache, *, max_tokens: int, longest: int, speculate: int) -> None:
        self._cache = cache
        self._max_tokens = max_tokens
        self._speculate = speculate
        size = min(cache.max_sequences, max_tokens)  # so that every sequence can decode every step
        self._free = list(reversed(range(size)))
        self._leaders: list[Sample] = []
        """Running samples whose followers join the queue once the prompt is computed."""
        self._refused: tuple[Sample, int] | None = None

        self.waiting: deque[Sample] = deque()
        self.running = np.empty(0, np.int64)
        """Slots, oldest first."""
        self.samples: dict[int, Sample] = {}
        self.tokens = np.zeros((size, longest), np.int32)
        self.handle = np.full(size, NO_HANDLE)
        self.fed = np.zeros(size, np.int64)
        """Tokens whose keys are in the cache."""
        self.known = np.zeros(size, np.int64)
        """Tokens given or sampled. The last may still be on its way from the device."""
        self.arrived = np.zeros(size, np.int64)
        """Tokens on the host."""
        self.limit = np.zeros(size, np.int64)
        self.preemptions = 0
        self.peak_bytes = 0

    def schedule(self) -> Schedule | None:
        """Admits or preempts, and prepares the step in the cache. None when nothing can run."""
        slots, counts = self._continue()
        written: list[tuple[int, int, int]] = []
        while self.waiting and (budget := self._max_tokens - int(counts.sum())):
            slot = self._admit(slots, counts)
            if slot is None:
                break
            count = min(self.known[slot] - self.fed[slot], budget)
            slots, counts = np.append(slots, slot), np.append(counts, count)
            written.append((slot, 0, int(self.known[slot])))
        if self._speculate and len(slots):
            counts = self._draft(slots, counts, written)
        while len(slots):
            try:
                indices = self._cache.prepare_step(self.handle[slots], counts)
            except CacheFullError:  # so nothing was admitted or drafted: both ask first
                self._preempt(int(self.running[-1]))
                if not len(self.running):  # even alone it does not fit
                    self._refused = (self.waiting[0], self._cache.free_bytes)
                slots, counts = self._continue()
            else:
                return Schedule(slots, counts, indices, written)
        return None

    def advance(self, schedule: Schedule) -> None:
        """Notes a launched step. A sequence that it took to its end has one more token coming."""
        slots, cache = schedule.slots, self._cache
        self.peak_bytes = max(self.peak_bytes, cache.capacity_bytes - cache.free_bytes)
        self.fed[slots] += schedule.counts
        self.known[slots] += self.fed[slots] >= self.known[slots]
        for sample in self._leaders[::-1]:
            if self.fed[sample.slot] >= len(sample.request.prompt):
                self._leaders.remove(sample)
                self.waiting.extendleft(reversed(sample.followers))
                sample.followers = []

    def receive(self, slots: np.ndarray, positions: np.ndarray, tokens: np.ndarray) -> None:
        """Stores sampled tokens, and takes rejected drafts back out of the cache."""
        self.tokens[slots, positions] = tokens
        np.maximum.at(self.arrived, slots, positions.astype(np.int64) + 1)
        if self._speculate:
            self.known[slots] = self.arrived[slots]
            for slot in np.unique(slots[self.fed[slots] >= self.known[slots]]).tolist():
                self.fed[slot] = self.known[slot] - 1
                self._cache.truncate(int(self.handle[slot]), int(self.fed[slot]))

    @property
    def stuck(self) -> bool:
        """Whether the head of the queue has been refused with nothing left to wait for."""
        return bool(self.waiting) and not len(self.running) and self._refused is not None

    def release(self, sample: Sample) -> None:
        """Takes a sample out of the queue or the batch, and frees its blocks."""
        slot, sample.slot = sample.slot, None
        self._refused = None
        if slot is not None:
            self._cache.free(int(self.handle[slot]))
            self.handle[slot] = NO_HANDLE
            self.running = self.running[self.running != slot]
            self._free.append(slot)
            del self.samples[slot]
            if sample.followers:
                self._leaders.remove(sample)
        elif sample in self.waiting:
            self.waiting.remove(sample)

    def _continue(self) -> tuple[np.ndarray, np.ndarray]:
        """One token for each running sequence, and the rest of the budget to the oldest prompts."""
        slots = self.running[self.known[self.running] < self.limit[self.running]]
        more = self.known[slots] - self.fed[slots] - 1
        if more.any():
            spare = self._max_tokens - len(slots)
            more = np.diff(np.minimum(np.cumsum(more), spare), prepend=0)
        return slots, more + 1

    def _preempt(self, slot: int) -> None:
        """Its blocks stay reusable until evicted, so resuming often recomputes little."""
        sample = self.samples[slot]
        sample.tokens = self.tokens[slot, : self.arrived[slot]].copy()
        self.release(sample)
        self.waiting.appendleft(sample)
        self.preemptions += 1

    def _admit(self, slots: np.ndarray, counts: np.ndarray) -> int | None:
        """Gives the head of the queue a slot, if there is room for it beside this step."""
        cache, sample = self._cache, self.waiting[0]
        if not self._free or not cache.free_sequences:
            self._refused = (sample, 0)
            return None
        if self._refused and self._refused[0] is sample and cache.free_bytes <= self._refused[1]:
            return None  # looking again would hash its prompt again, every step
        handle = self._open(sample)
        fed = cache.length(handle)
        if self._prefix_is_coming(sample, fed, slots[counts > 1]):
            cache.free(handle)
            return None
        # Beside others the whole prompt must fit, or it would be preempted half way. Alone, one
        # chunk is enough: a window may release blocks as it goes.
        needed = len(sample.tokens) - fed
        needed = needed if len(self.running) else min(needed, self._max_tokens)
        if not cache.fits(np.append(self.handle[slots], handle), np.append(counts, needed)):
            cache.free(handle)
            self._refused = (sample, cache.free_bytes)
            return None

        self.waiting.popleft()
        self._refused = None
        if not sample.started:
            sample.started, sample.completion.cached_tokens = True, fed
        slot = sample.slot = self._free.pop()
        self.samples[slot] = sample
        if sample.followers:
            self._leaders.append(sample)
        self.running = np.append(self.running, slot)
        self.tokens[slot, : len(sample.tokens)] = sample.tokens
        self.handle[slot], self.fed[slot], self.limit[slot] = handle, fed, sample.request.limit
        self.known[slot] = self.arrived[slot] = len(sample.tokens)
        return slot

    def _prefix_is_coming(self, sample: Sample, fed: int, computing: np.ndarray) -> bool:
        """Whether this step computes the sample's next tokens anyway, for another prompt."""
        end = fed + WORTH_A_STEP
        if not self._cache.prefix_reuse or end >= len(sample.tokens):
            return False
        alike = computing[(self.tokens[computing, :end] == sample.tokens[:end]).all(axis=1)]
        options = sample.request.cache_options
        return any(
            self.fed[slot] < end <= self.known[slot]
            and self.samples[slot].request.cache_options == options
            for slot in alike.tolist()
        )

    def _open(self, sample: Sample) -> int:
        """Forks the leader if it has just computed the prompt. Else finds the cached prefix."""
        cache, length = self._cache, len(sample.tokens)
        leader = sample.leader.slot if sample.leader and not sample.started else None
        if leader is None or not cache.can_fork or self.fed[leader] != length:
            return cache.add_sequence(sample.tokens, **sample.request.cache_options)
        handle = cache.fork(int(self.handle[leader]))
        cache.truncate(handle, length - 1)  # the last token is fed again, for its logits
        return handle

    def _draft(
        self, slots: np.ndarray, counts: np.ndarray, written: list[tuple[int, int, int]]
    ) -> np.ndarray:
        """Spends what is left of the budget on guesses. They never cause a preemption."""
        longer, budget = counts.copy(), self._max_tokens - int(counts.sum())
        for row, slot in enumerate(slots.tolist()):
            known = int(self.known[slot])
            most = min(self._speculate, budget, int(self.limit[slot]) - known - 1)
            if most > 0 and self.fed[slot] + 1 == known > len(self.samples[slot].request.prompt):
                draft = propose(self.tokens[slot, :known], most)
                if len(draft):
                    self.tokens[slot, known : known + len(draft)] = draft
                    written.append((slot, known, known + len(draft)))
                    longer[row] += len(draft)
                    budget -= len(draft)
        return longer if self._cache.fits(self.handle[slots], longer) else counts
