"""Chooses each step's sequences: continuous batching under a token budget and a memory limit."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_plugins.sampling.base import NOT_A_NUMBER
from clikart_trt.cache import CacheFullError
from clikart_trt.generation.request import Request, Sample
from clikart_trt.generation.speculation import accepted, propose
from clikart_trt.tokens import AnyTokens, Tokens, join

if TYPE_CHECKING:
    from clikart_trt.cache import Cache
    from clikart_trt.generation.caller import Counters
    from clikart_trt.runner import Runner, Step
    from clikart_trt.specs import Limits

NO_HANDLE = -1
WORTH_A_STEP = 64
"""A prompt waits a step to reuse this many tokens: computing them takes about as long."""


class Expected(NamedTuple):
    """Where each token that a step samples belongs. The arrays are `[N]`."""

    entries: np.ndarray
    handles: np.ndarray
    """An entry whose handle has changed since has another owner, and its token is dropped."""
    positions: np.ndarray
    has_drafts: bool


class PromptRows(NamedTuple):
    """Rows of a step whose logits score a prompt's tokens."""

    request: Request
    first_token: int
    rows: range
    """Among the step's T tokens."""


class Schedule(NamedTuple):
    """A prepared step of B sequences and T tokens, N of which predict another."""

    step: Step
    entries: np.ndarray
    counts: np.ndarray
    token_entries: np.ndarray
    """`[T]`."""
    logit_rows: np.ndarray
    """`[N]` int32."""
    expected: Expected
    admitted: list[tuple[int, Sample]]
    written: list[tuple[int, int, np.ndarray]]
    """Entry, start and ids of each run of tokens that the device does not have yet."""
    embedded: Tokens | None
    """The step's tokens, if any is an embedding. The others' ids are not filled in."""
    scored: Sequence[PromptRows]


Arrival = tuple[Sample, list[int], list[int]]
"""A sample, the tokens that it has not taken yet, and its rows of the step's logits."""


class Scheduler:
    """First come, first served. When memory runs out the youngest gives way, to resume first.

    The oldest sequence is never preempted, so none starves. A running sample owns one entry of
    each array here, so a decode step has no Python loop over sequences.
    """

    def __init__(self, cache: Cache, limits: Limits, *, longest: int, vocab: int) -> None:
        self._cache = cache
        self._max_rows = limits.max_rows
        self._max_tokens = limits.max_tokens
        """The budget of the step being scheduled."""
        # So that every sequence can decode in every step.
        self.size = size = min(cache.max_sequences, limits.max_tokens)
        self._free = list(reversed(range(size)))
        self._leaders: list[Sample] = []
        """Running samples whose followers join the queue once the prompt is computed."""
        self._refused: tuple[Sample, int] | None = None
        self._refusals: list[tuple[Request, Exception]] = []

        self._waiting: deque[Sample] = deque()
        self._running = np.empty(0, np.int64)
        """Entries, oldest first."""
        self._samples: dict[int, Sample] = {}
        self._tokens = np.zeros((size, longest), np.int32)
        self._handle = np.full(size, NO_HANDLE)
        self._fed = np.zeros(size, np.int64)
        """Tokens whose keys are in the cache."""
        self._known = np.zeros(size, np.int64)
        """Tokens given or sampled. The last may still be on its way from the device."""
        self._arrived = np.zeros(size, np.int64)
        """Tokens on the host."""
        self._limit = np.zeros(size, np.int64)
        self._watched = np.zeros(size, bool)
        self._noticed = np.zeros(vocab + 1, np.int64)
        """For each token, how many running samples it would end."""
        self._noticed[NOT_A_NUMBER] = 1
        self._drafting = 0
        """Running samples that speculate."""
        self._embedding = 0
        """Running samples whose prompts have embeddings."""
        self._scoring: dict[int, Request] = {}
        """By entry, those that are computing prompt log probabilities."""
        self.sitting_out: list[int] = []
        """Entries that the next step leaves out."""
        self._last_fed = (self._running, self._running)
        self._last_embedded: Tokens | None = None

    @property
    def running(self) -> int:
        return len(self._running)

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
        self._max_tokens = max_tokens
        entries, counts = self._continue()
        admitted, written = [], []
        while self._waiting and (budget := max_tokens - int(counts.sum())) > 0:
            entry = self._admit(entries, counts)
            if entry is None:
                break
            count = min(self._known[entry] - self._fed[entry], budget)
            entries, counts = np.append(entries, entry), np.append(counts, count)
            counts = self._within_rows(entries, counts) if self._scoring else counts
            admitted.append((entry, self._samples[entry]))
            written.append((entry, 0, self._samples[entry].tokens))
        drafted = self._draft(entries, counts, written) if self._drafting else None
        counts = counts if drafted is None else drafted
        while len(entries):
            handles = self._handle[entries]
            try:
                step = runner.prepare(handles, counts)
            except CacheFullError:  # so nothing was admitted or drafted: both ask first
                youngest = self._samples[int(self._running[-1])]
                self.preempt(youngest)
                counters.preemptions += 1
                if not len(self._running):  # even alone it does not fit
                    self._refused = (youngest, self._cache.free_bytes)
                entries, counts = self._continue()
                continue
            token_entries, ahead = entries.repeat(counts), step.positions.astype(np.int64) + 1
            # A sequence's newest token predicts the next, and so does each draft after it.
            rows = (ahead >= self._known[token_entries]).nonzero()[0]
            if len(rows) == len(ahead) == len(entries):  # all are decoding
                expected = Expected(entries, handles, ahead, False)
            else:
                owners = token_entries[rows]
                expected = Expected(owners, self._handle[owners], ahead[rows], drafted is not None)
            rows = rows.astype(np.int32)
            embedded = self._embedded(entries, counts) if self._embedding else None
            scored = self._prompt_rows(entries, counts) if self._scoring else ()
            return Schedule(
                step,
                entries,
                counts,
                token_entries,
                rows,
                expected,
                admitted,
                written,
                embedded,
                scored,
            )
        if self._waiting and self._refused and not len(self._running):
            full = ClikartError("The cache has no room: sequences added to it directly hold it.")
            self._refusals.append((self._waiting[0].request, full))
        return None

    def take_refusals(self) -> list[tuple[Request, Exception]]:
        """The requests that can never be admitted, each with its reason."""
        refusals, self._refusals = self._refusals, []
        return refusals

    def requests(self, schedule: Schedule) -> list[Request]:
        return [self._samples[e].request for e in schedule.entries.tolist() if e in self._samples]

    def tokens(self, entry: int, start: int, end: int) -> list[int]:
        return self._tokens[entry, start:end].tolist()

    def is_in_flight(self, entry: int) -> bool:
        """Whether its newest token is still on the device."""
        return bool(self._known[entry] > self._arrived[entry])

    def token_ids(self) -> AnyTokens:
        """`[T]`: what the last step was fed. Right once the step before it has been received."""
        ids = self._tokens[self._last_fed]
        return ids if self._last_embedded is None else replace(self._last_embedded, ids=ids)

    def _embedded(self, entries: np.ndarray, counts: np.ndarray) -> Tokens | None:
        if not (self._tokens[entries, self._fed[entries]] < 0).any() and counts.max() == 1:
            return None
        parts: list[AnyTokens] = []
        for entry, count in zip(entries.tolist(), counts.tolist(), strict=True):
            prompt, fed = self._samples[entry].request.embedded, self._fed[entry]
            given = prompt[fed : fed + count] if prompt and fed < len(prompt) else ()
            parts += [given] if isinstance(given, Tokens) else []
            parts.append(np.zeros(count - len(given), np.int32))
        tokens = join(parts)
        return tokens if isinstance(tokens, Tokens) and len(tokens.embeddings) else None

    def advance(self, schedule: Schedule) -> None:
        """Notes a launched step. A sequence that it took to its end has one more token coming."""
        entries = schedule.entries
        self._last_fed = (schedule.token_entries, schedule.step.positions)
        self._last_embedded = schedule.embedded
        fed, known = self._fed[entries] + schedule.counts, self._known[entries]
        self._fed[entries], self._known[entries] = fed, known + (fed >= known)
        if self._scoring:
            scoring = self._scoring.items()
            self._scoring = {e: r for e, r in scoring if self._fed[e] < len(r.prompt) - 1}
        for sample in self._leaders[::-1]:
            if self._fed[sample.entry] >= len(sample.request.prompt):
                self._leaders.remove(sample)
                self.put_first(sample.followers)
                sample.followers = []

    def receive(self, expected: Expected, tokens: np.ndarray, counters: Counters) -> list[Arrival]:
        """Stores `[N]` sampled tokens, and takes rejected drafts back out of the cache.

        Returns only the samples that are watched or may have ended.
        """
        entries, handles, positions, has_drafts = expected
        stands = self._handle[entries] == handles
        if has_drafts:
            stands &= accepted(entries, tokens, self._tokens[entries, positions])
            sequences = len(np.unique(entries))
            counters.drafted_tokens += len(stands) - sequences
            counters.accepted_tokens += int(stands.sum()) - sequences
        rows = stands.nonzero()[0]
        if len(rows) < len(stands):
            entries, positions, tokens = entries[rows], positions[rows], tokens[rows]
        counters.generated_tokens += len(rows)
        self._tokens[entries, positions] = tokens
        ends = positions + 1
        if has_drafts:
            np.maximum.at(self._arrived, entries, ends)
            self._known[entries] = self._arrived[entries]
            for entry in np.unique(entries[self._fed[entries] >= self._known[entries]]).tolist():
                self._fed[entry] = self._rewind(int(self._handle[entry]), self._known[entry] - 1)
        else:
            self._arrived[entries] = ends

        ending = self._noticed[tokens].astype(bool) | (ends == self._limit[entries])
        notable = (self._watched[entries] | ending).nonzero()[0]
        if not len(notable):
            return []
        arrivals: dict[int, Arrival] = {}
        for entry, row in zip(entries[notable].tolist(), rows[notable].tolist(), strict=True):
            if entry in arrivals:
                arrivals[entry][2].append(row)
            else:
                sample = self._samples[entry]
                unseen = self._tokens[entry, sample.length : self._arrived[entry]].tolist()
                arrivals[entry] = (sample, unseen, [row])
        return list(arrivals.values())

    def preempt(self, sample: Sample) -> None:
        """A token that is on its way to it is dropped, and sampled again."""
        self.withdraw(sample)
        self.put_first([sample])

    def withdraw(self, sample: Sample) -> bool:
        """Releases a sample so that it can be queued again. False if it was not queued or running.

        Its blocks stay reusable until evicted, so resuming often recomputes little.
        """
        if sample.entry is not None:
            sample.tokens = self._tokens[sample.entry, : self._arrived[sample.entry]].copy()
        elif sample not in self._waiting:
            return False
        self.release(sample)
        return True

    def release(self, sample: Sample) -> None:
        """Takes a sample out of the queue or the batch, and frees its blocks."""
        entry, sample.entry = sample.entry, None
        self._refused = None
        if entry is not None:
            self._cache.free(int(self._handle[entry]))
            self._handle[entry] = NO_HANDLE
            self._running = self._running[self._running != entry]
            self._free.append(entry)
            del self._samples[entry]
            self._scoring.pop(entry, None)
            self._count(sample.request, -1)
            if sample.followers:
                self._leaders.remove(sample)
        elif sample in self._waiting:
            self._waiting.remove(sample)

    def _count(self, request: Request, change: int) -> None:
        self._noticed[list(request.stop_tokens)] += change
        self._drafting += change * bool(request.speculate)
        self._embedding += change * bool(request.embedded)

    def _continue(self) -> tuple[np.ndarray, np.ndarray]:
        """One token for each running sequence, and the rest of the budget to the oldest prompts."""
        entries = self._running[self._known[self._running] < self._limit[self._running]]
        if self.sitting_out:
            entries = entries[~np.isin(entries, self.sitting_out)]
        more = self._known[entries] - self._fed[entries] - 1
        if np.count_nonzero(more):
            more = self._within_rows(entries, more + 1) - 1 if self._scoring else more
            spare = max(self._max_tokens - len(entries), 0)
            more = np.diff(np.minimum(np.cumsum(more), spare), prepend=0)
        return entries, more + 1

    def _within_rows(self, entries: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each token of a scored prompt takes a row of logits, and a step has `max_rows`."""
        scoring, spare = np.isin(entries, list(self._scoring)), self._max_rows - len(entries)
        counts = counts.copy()
        more = np.minimum(np.cumsum(counts[scoring] - 1), max(spare, 0))
        counts[scoring] = 1 + np.diff(more, prepend=0)
        return counts

    def _prompt_rows(self, entries: np.ndarray, counts: np.ndarray) -> list[PromptRows]:
        found = []
        for entry, count, end in zip(
            *(a.tolist() for a in (entries, counts, counts.cumsum())), strict=True
        ):
            if request := self._scoring.get(entry):
                first, start = int(self._fed[entry]) + 1, end - count
                rows = range(start, start + min(count, len(request.prompt) - first))
                found.append(PromptRows(request, first, rows))
        return found

    def _admit(self, entries: np.ndarray, counts: np.ndarray) -> int | None:
        """Gives the head of the queue an entry, if there is room for it beside this step."""
        cache, sample = self._cache, self._waiting[0]
        if not self._free or not cache.free_sequences:
            self._refused = (sample, 0)
            return None
        if self._refused and self._refused[0] is sample and cache.free_bytes <= self._refused[1]:
            return None  # looking again would hash its prompt again, every step
        try:
            handle = self._open(sample)
        except CacheFullError:  # for its encoder's keys
            self._refused = (sample, cache.free_bytes)
            return None
        except Exception as error:  # its salt or its encoder inputs: the others go on
            self._refusals.append((sample.request, error))
            return None
        fed = cache.length(handle)
        if self._prefix_is_coming(sample, fed, entries[counts > 1]):
            cache.free(handle)
            return None
        # Beside others the whole prompt must fit, or it would be preempted half way. Alone, one
        # chunk is enough: a window may release blocks as it goes.
        needed = len(sample.tokens) - fed
        needed = needed if len(self._running) else min(needed, self._max_tokens)
        if not cache.fits(np.append(self._handle[entries], handle), np.append(counts, needed)):
            cache.free(handle)
            self._refused = (sample, cache.free_bytes)
            return None

        self._waiting.popleft()
        self._refused = None
        if not sample.started:
            sample.started, sample.completion.cached_tokens = True, fed
        entry = sample.entry = self._free.pop()
        self._samples[entry], self._watched[entry] = sample, sample.watched
        self._count(sample.request, 1)
        if sample.must_score:
            self._scoring[entry] = sample.request
        if sample.followers:
            self._leaders.append(sample)
        self._running = np.append(self._running, entry)
        self._tokens[entry, : len(sample.tokens)] = sample.tokens
        self._handle[entry], self._fed[entry], self._limit[entry] = (
            handle,
            fed,
            sample.request.limit,
        )
        self._known[entry] = self._arrived[entry] = len(sample.tokens)
        return entry

    def _prefix_is_coming(self, sample: Sample, fed: int, computing: np.ndarray) -> bool:
        """Whether this step computes the sample's next tokens anyway, for another prompt."""
        end = fed + WORTH_A_STEP
        if not self._cache.prefix_reuse or end >= len(sample.tokens) or sample.must_score:
            return False
        alike = computing[(self._tokens[computing, :end] == sample.tokens[:end]).all(axis=1)]
        options = sample.request.cache_options
        return any(
            self._fed[entry] < end <= self._known[entry]
            and self._samples[entry].request.cache_options == options
            for entry in alike.tolist()
        )

    def _open(self, sample: Sample) -> int:
        """Forks the leader if it has just computed the prompt. Else finds the cached prefix."""
        cache, length = self._cache, len(sample.tokens)
        leader = sample.leader.entry if sample.leader and not sample.started else None
        if leader is None or not cache.can_fork or self._fed[leader] != length:
            tokens: Any = sample.tokens
            if prompt := sample.request.embedded:
                tokens = join([prompt, tokens[len(prompt) :]])
            if sample.must_score:  # a cached token has no logits
                tokens = tokens[: len(sample.completion.prompt_logprobs) + 1]
            return cache.add_sequence(tokens, **sample.request.cache_options)
        handle = cache.fork(int(self._handle[leader]))
        self._rewind(handle, length - 1)  # the last token is fed again, for its logits
        return handle

    def _rewind(self, handle: int, length: int) -> int:
        """Returns the length kept. Recurrent state goes further back, and is fed from there."""
        length = self._cache.rewind_point(handle, int(length))
        self._cache.truncate(handle, length)
        return length

    def _draft(
        self, entries: np.ndarray, counts: np.ndarray, written: list[tuple[int, int, np.ndarray]]
    ) -> np.ndarray | None:
        """The counts with guesses added, if any. They never cause a preemption.

        Each takes a token of the budget and a row of logits, and rows past `max_rows` are slow.
        """
        longer, drafts = counts.copy(), []
        budget = min(self._max_tokens - int(counts.sum()), self._max_rows - len(entries))
        budget -= sum(len(part.rows) - 1 for part in self._prompt_rows(entries, counts))
        for index, entry in enumerate(entries.tolist()):
            known, request = int(self._known[entry]), self._samples[entry].request
            most = min(self._samples[entry].speculate, budget, int(self._limit[entry]) - known - 1)
            if most > 0 and self._fed[entry] + 1 == known > len(request.prompt):
                draft = propose(self._tokens[entry, :known], most)
                if len(draft):
                    self._tokens[entry, known : known + len(draft)] = draft
                    drafts.append((entry, known, draft))
                    longer[index] += len(draft)
                    budget -= len(draft)
        if not drafts or not self._cache.fits(self._handle[entries], longer):
            return None
        written += drafts
        return longer
