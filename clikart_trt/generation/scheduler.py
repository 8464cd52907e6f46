"""Chooses each step's sequences: continuous batching under a token budget and a memory limit."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_trt.cache import CacheFullError
from clikart_trt.generation.batch import Batch, Schedule
from clikart_trt.generation.request import Request, Sample
from clikart_trt.generation.speculation import propose
from clikart_trt.tokens import join

if TYPE_CHECKING:
    from clikart_trt.cache import Cache
    from clikart_trt.generation.caller import Counters
    from clikart_trt.runner import Runner
    from clikart_trt.specs import Limits

WORTH_A_STEP = 64
"""A prompt waits a step to reuse this many tokens: computing them takes about as long."""


class Scheduler:
    """First come, first served. When memory runs out the youngest gives way, to resume first.

    The oldest sequence is never preempted, so none starves.
    """

    def __init__(self, cache: Cache, limits: Limits, *, longest: int, vocab: int) -> None:
        self._cache = cache
        self._max_rows = limits.max_rows
        self._max_tokens = limits.max_tokens
        """The budget of the step being scheduled."""
        # So that every sequence can decode in every step.
        self.size = size = min(cache.max_sequences, limits.max_tokens)
        self.batch = Batch(cache, size, longest, vocab)
        self._leaders: list[Sample] = []
        """Running samples whose followers join the queue once the prompt is computed."""
        self._refused: tuple[Sample, int] | None = None
        self.refusals: list[tuple[Request, Exception]] = []
        """The requests that can never be admitted, each with its reason. The loop takes them."""

        self._waiting: deque[Sample] = deque()
        self.sitting_out: list[int] = []
        """Entries that the next step leaves out."""

    @property
    def running(self) -> int:
        return len(self.batch.running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, samples: list[Sample]) -> None:
        """Queues one request's samples. The first computes the prompt for all."""
        leader, *followers = samples
        leader.followers = followers
        for follower in followers:
            follower.leader = leader
        self._waiting.append(leader)

    def put_first(self, samples: list[Sample]) -> None:
        self._waiting.extendleft(reversed(samples))

    def schedule(self, runner: Runner, max_tokens: int, counters: Counters) -> Schedule | None:
        """Admits or preempts, and prepares the step. None when nothing can run."""
        self._max_tokens, batch = max_tokens, self.batch
        last = None if self.sitting_out else batch.decoding
        if last and not (self._waiting and len(last.entries) < max_tokens and self._may_admit()):
            try:
                return batch.describe_again(runner.prepare(last.handles, last.counts), last)
            except CacheFullError:
                pass  # One gives way, below.
        entries, counts = self._continue()
        admitted, written = [], []
        while self._waiting and (budget := max_tokens - int(counts.sum())) > 0:
            entry = self._admit(entries, counts)
            if entry is None:
                break
            count = min(batch.known[entry] - batch.fed[entry], budget)
            entries, counts = np.append(entries, entry), np.append(counts, count)
            counts = self._within_rows(entries, counts) if batch.scoring else counts
            admitted.append((entry, batch.samples[entry]))
            written.append((entry, 0, batch.samples[entry].tokens))
        drafted = self._draft(entries, counts, written) if batch.drafting else None
        counts = counts if drafted is None else drafted
        while len(entries):
            try:
                step = runner.prepare(batch.handle[entries], counts)
            except CacheFullError:  # so nothing was admitted or drafted: both ask first
                youngest = batch.samples[int(batch.running[-1])]
                self.preempt(youngest)
                counters.preemptions += 1
                if not len(batch.running):  # even alone it does not fit
                    self._refused = (youngest, self._cache.free_bytes)
                entries, counts = self._continue()
                continue
            drafts, whole = drafted is not None, not self.sitting_out
            schedule = batch.describe(step, entries, counts, drafts=drafts, whole=whole)
            schedule.admitted, schedule.written = admitted, written
            return schedule
        if self._waiting and self._refused and not len(batch.running):
            full = ClikartError("The cache has no room: sequences added to it directly hold it.")
            self.refusals.append((self._waiting[0].request, full))
        return None

    def requests(self, schedule: Schedule) -> list[Request]:
        samples = self.batch.samples
        return [samples[e].request for e in schedule.entries.tolist() if e in samples]

    def tokens(self, entry: int, start: int, end: int) -> list[int]:
        return self.batch.tokens[entry, start:end].tolist()

    def is_in_flight(self, entry: int) -> bool:
        """Whether its newest token is still on the device."""
        return bool(self.batch.known[entry] > self.batch.arrived[entry])

    def advance(self, schedule: Schedule) -> None:
        """Notes a launched step, and queues the samples whose prompt it completes."""
        self.batch.advance(schedule)
        for sample in self._leaders[::-1] if self._leaders else ():
            if self.batch.fed[sample.entry] >= len(sample.request.prompt):
                self._leaders.remove(sample)
                self.put_first(sample.followers)
                sample.followers = []

    def preempt(self, sample: Sample) -> None:
        """A token that is on its way to it is dropped, and sampled again."""
        self.withdraw(sample)
        self.put_first([sample])

    def withdraw(self, sample: Sample) -> bool:
        """Releases a sample so that it can be queued again. False if it was not queued or running.

        Its blocks stay reusable until evicted, so resuming often recomputes little.
        """
        if (entry := sample.entry) is not None:
            sample.tokens = self.batch.tokens[entry, : self.batch.arrived[entry]].copy()
        elif sample not in self._waiting:
            return False
        self.release(sample)
        return True

    def release(self, sample: Sample) -> None:
        """Takes a sample out of the queue or the batch, and frees its blocks."""
        self._refused = None
        if sample.entry is not None:
            self.batch.unseat(sample.entry)
            if sample.followers:
                self._leaders.remove(sample)
        elif sample in self._waiting:
            self._waiting.remove(sample)

    def _continue(self) -> tuple[np.ndarray, np.ndarray]:
        """One token for each running sequence, and the rest of the budget to the oldest prompts."""
        batch = self.batch
        entries = batch.running[batch.known[batch.running] < batch.limit[batch.running]]
        if self.sitting_out:
            entries = entries[~np.isin(entries, self.sitting_out)]
        more = batch.known[entries] - batch.fed[entries] - 1
        if np.count_nonzero(more):
            more = self._within_rows(entries, more + 1) - 1 if batch.scoring else more
            spare = max(self._max_tokens - len(entries), 0)
            more = np.diff(np.minimum(np.cumsum(more), spare), prepend=0)
        return entries, more + 1

    def _within_rows(self, entries: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each token of a scored prompt takes a row of logits, and a step has `max_rows`."""
        scoring, spare = np.isin(entries, list(self.batch.scoring)), self._max_rows - len(entries)
        counts = counts.copy()
        more = np.minimum(np.cumsum(counts[scoring] - 1), max(spare, 0))
        counts[scoring] = 1 + np.diff(more, prepend=0)
        return counts

    def _may_admit(self) -> bool:
        """False where the head of the queue is known to find no room."""
        cache, sample, refused = self._cache, self._waiting[0], self._refused
        if not self.batch.free or not cache.free_sequences:
            self._refused = (sample, 0)
            return False
        # Looking again would hash its prompt again, every step.
        return not (refused and refused[0] is sample and cache.free_bytes <= refused[1])

    def _admit(self, entries: np.ndarray, counts: np.ndarray) -> int | None:
        """Gives the head of the queue an entry, if there is room for it beside this step."""
        batch = self.batch
        cache, sample = self._cache, self._waiting[0]
        if not self._may_admit():
            return None
        try:
            handle = self._open(sample)
        except CacheFullError:  # for its encoder's keys
            self._refused = (sample, cache.free_bytes)
            return None
        except Exception as error:  # its salt or its encoder inputs: the others go on
            self.refusals.append((sample.request, error))
            return None
        fed = cache.length(handle)
        if self._prefix_is_coming(sample, fed, entries[counts > 1]):
            cache.free(handle)
            return None
        # Beside others the whole prompt must fit, or it would be preempted half way. Alone, one
        # chunk is enough: a window may release blocks as it goes.
        needed = len(sample.tokens) - fed
        needed = needed if len(batch.running) else min(needed, self._max_tokens)
        if not cache.fits(np.append(batch.handle[entries], handle), np.append(counts, needed)):
            cache.free(handle)
            self._refused = (sample, cache.free_bytes)
            return None

        self._waiting.popleft()
        self._refused = None
        if not sample.started:
            sample.started, sample.completion.cached_tokens = True, fed
        if sample.followers:
            self._leaders.append(sample)
        return batch.seat(sample, handle, fed)

    def _prefix_is_coming(self, sample: Sample, fed: int, computing: np.ndarray) -> bool:
        """Whether this step computes the sample's next tokens anyway, for another prompt."""
        batch = self.batch
        end = fed + WORTH_A_STEP
        if not self._cache.prefix_reuse or end >= len(sample.tokens) or sample.must_score:
            return False
        alike = computing[(batch.tokens[computing, :end] == sample.tokens[:end]).all(axis=1)]
        options = sample.request.cache_options
        return any(
            batch.fed[entry] < end <= batch.known[entry]
            and batch.samples[entry].request.cache_options == options
            for entry in alike.tolist()
        )

    def _open(self, sample: Sample) -> int:
        """Forks the leader if it has just computed the prompt. Else finds the cached prefix."""
        batch = self.batch
        cache, length = self._cache, len(sample.tokens)
        leader = sample.leader.entry if sample.leader and not sample.started else None
        if leader is None or not cache.can_fork or batch.fed[leader] != length:
            tokens: Any = sample.tokens
            if prompt := sample.request.embedded:
                tokens = join([prompt, tokens[len(prompt) :]])
            if sample.must_score:  # a cached token has no logits
                tokens = tokens[: len(sample.completion.prompt_logprobs) + 1]
            return cache.add_sequence(tokens, **sample.request.cache_options)
        handle = cache.fork(int(batch.handle[leader]))
        batch.rewind(handle, length - 1)  # the last token is fed again, for its logits
        return handle

    def _draft(
        self, entries: np.ndarray, counts: np.ndarray, written: list[tuple[int, int, np.ndarray]]
    ) -> np.ndarray | None:
        """The counts with guesses added, if any. They never cause a preemption.

        Each takes a token of the budget and a row of logits, and rows past `max_rows` are slow.
        """
        batch = self.batch
        longer, drafts = counts.copy(), []
        budget = min(self._max_tokens - int(counts.sum()), self._max_rows - len(entries))
        budget -= sum(len(part.rows) - 1 for part in batch.prompt_rows(entries, counts))
        for index, entry in enumerate(entries.tolist()):
            known, request = int(batch.known[entry]), batch.samples[entry].request
            most = min(batch.samples[entry].speculate, budget, int(batch.limit[entry]) - known - 1)
            if most > 0 and batch.fed[entry] + 1 == known > len(request.prompt):
                draft = propose(batch.tokens[entry, :known], most)
                if len(draft):
                    batch.tokens[entry, known : known + len(draft)] = draft
                    drafts.append((entry, known, draft))
                    longer[index] += len(draft)
                    budget -= len(draft)
        if not drafts or not self._cache.fits(batch.handle[entries], longer):
            return None
        written += drafts
        return longer
