"""The running samples: each one's tokens and progress, and what a step changes of those."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clikart_plugins.sampling.base import NOT_A_NUMBER
from clikart_trt.generation.request import Request, Sample
from clikart_trt.generation.speculation import accepted
from clikart_trt.tokens import AnyTokens, Tokens, join

if TYPE_CHECKING:
    from clikart_trt.cache import Cache
    from clikart_trt.generation.caller import Counters
    from clikart_trt.runner import Step

NO_HANDLE = -1


class PromptRows(NamedTuple):
    """Rows of a step whose logits score a prompt's tokens."""

    request: Request
    first_token: int
    rows: range
    """Among the step's T tokens."""


@dataclass(slots=True)
class Expected:
    """Where each token that a step samples belongs. The arrays are `[N]`."""

    entries: np.ndarray
    handles: np.ndarray
    """An entry whose handle has changed since has another owner, and its token is dropped."""
    positions: np.ndarray
    places: np.ndarray
    """Entry and position as one index, which is much faster than two."""
    has_drafts: bool = False
    may_reach_limit: bool = True


@dataclass(slots=True)
class Schedule:
    """A prepared step of B sequences and T tokens, N of which predict another."""

    step: Step
    entries: np.ndarray
    counts: np.ndarray
    token_entries: np.ndarray
    """`[T]`."""
    places: np.ndarray
    """`[T]`, as `Expected.places`."""
    logit_rows: np.ndarray
    """`[N]` int32."""
    expected: Expected
    admitted: Sequence[tuple[int, Sample]] = ()
    written: Sequence[tuple[int, int, np.ndarray]] = ()
    """Entry, start and ids of each run of tokens that the device does not have yet."""
    embedded: Tokens | None = None
    """The step's tokens, if any is an embedding. The others' ids are not filled in."""
    scored: Sequence[PromptRows] = ()


@dataclass(slots=True)
class Decoding:
    """A decode step of the whole batch, which repeats until a sample comes, goes or is full."""

    entries: np.ndarray
    counts: np.ndarray
    handles: np.ndarray
    rows: np.ndarray
    places: np.ndarray
    """Of the tokens that the next step feeds."""
    steps: int
    """Until a sample reaches its limit."""


Arrival = tuple[Sample, list[int], list[int]]
"""A sample, the tokens that it has not taken yet, and its rows of the step's logits."""
Words = Iterable[tuple[Sample, int, int]]
"""Each watched sample that goes on, with its one new token and its row."""


class Batch:
    """A running sample owns one *entry* of each array here, so a step has no loop over them."""

    def __init__(self, cache: Cache, size: int, longest: int, vocab: int) -> None:
        self._cache, self._longest = cache, longest
        self.free = list(reversed(range(size)))
        self.running = np.empty(0, np.int64)
        """Entries, oldest first."""
        self.samples: dict[int, Sample] = {}
        self.tokens = np.zeros((size, longest), np.int32)
        self._flat_tokens = self.tokens.ravel()
        self.handle = np.full(size, NO_HANDLE)
        self.fed = np.zeros(size, np.int64)
        """Tokens whose keys are in the cache."""
        self.known = np.zeros(size, np.int64)
        """Tokens given or sampled. The last may still be on its way from the device."""
        self.arrived = np.zeros(size, np.int64)
        """Tokens on the host."""
        self.limit = np.zeros(size, np.int64)
        self._watched = np.zeros(size, bool)
        self._watching = 0
        self._noticed = np.zeros(vocab + 1, np.int64)
        """For each token, how many running samples it would end."""
        self._noticed[NOT_A_NUMBER] = 1
        self.drafting = 0
        """Running samples that speculate."""
        self.embedding = 0
        """Running samples whose prompts have embeddings."""
        self.scoring: dict[int, Request] = {}
        """By entry, those that are computing prompt log probabilities."""
        self.decoding: Decoding | None = None
        self._last_places = self.running
        self._last_embedded: Tokens | None = None

    def seat(self, sample: Sample, handle: int, fed: int) -> int:
        entry = sample.entry = self.free.pop()
        self.samples[entry], self._watched[entry] = sample, sample.watched
        self._count(sample, 1)
        if sample.must_score:
            self.scoring[entry] = sample.request
        self.running = np.append(self.running, entry)
        self.tokens[entry, : len(sample.tokens)] = sample.tokens
        self.handle[entry], self.fed[entry], self.limit[entry] = handle, fed, sample.request.limit
        self.known[entry] = self.arrived[entry] = len(sample.tokens)
        return entry

    def unseat(self, entry: int) -> None:
        """Frees the sample's blocks too."""
        sample = self.samples.pop(entry)
        sample.entry = None
        self._cache.free(int(self.handle[entry]))
        self.handle[entry] = NO_HANDLE
        self.running = self.running[self.running != entry]
        self.free.append(entry)
        self.scoring.pop(entry, None)
        self._count(sample, -1)

    def _count(self, sample: Sample, change: int) -> None:
        self.decoding = None
        self._noticed[list(sample.request.stop_tokens)] += change
        self._watching += change * sample.watched
        self.drafting += change * bool(sample.request.speculate)
        self.embedding += change * bool(sample.request.embedded)

    def describe(
        self, step: Step, entries: np.ndarray, counts: np.ndarray, *, drafts: bool, whole: bool
    ) -> Schedule:
        """`whole` says that no sample sits the step out."""
        token_entries, ahead = entries.repeat(counts), step.positions.astype(np.int64) + 1
        places = token_entries * self._longest + step.positions
        # A sequence's newest token predicts the next, and so does each draft after it.
        rows = (ahead >= self.known[token_entries]).nonzero()[0]
        owners = token_entries[rows]
        expected = Expected(owners, self.handle[owners], ahead[rows], places[rows] + 1, drafts)
        rows = rows.astype(np.int32)
        schedule = Schedule(step, entries, counts, token_entries, places, rows, expected)
        schedule.embedded = self._embedded(entries, counts) if self.embedding else None
        schedule.scored = self.prompt_rows(entries, counts) if self.scoring else ()
        self.decoding = None
        decodes = len(rows) == len(ahead) == len(entries) and schedule.embedded is None
        if decodes and whole and not self.drafting:
            steps = int((self.limit[entries] - ahead).min())
            self.decoding = Decoding(entries, counts, expected.handles, rows, places, steps)
        return schedule

    def describe_again(self, step: Step, last: Decoding) -> Schedule:
        entries, ones, places = last.entries, last.counts, last.places
        expected = Expected(
            entries, last.handles, self.known[entries], places + ones, False, last.steps == 1
        )
        return Schedule(step, entries, ones, entries, places, last.rows, expected)

    def prompt_rows(self, entries: np.ndarray, counts: np.ndarray) -> list[PromptRows]:
        found = []
        for entry, count, end in zip(
            *(a.tolist() for a in (entries, counts, counts.cumsum())), strict=True
        ):
            if request := self.scoring.get(entry):
                first, start = int(self.fed[entry]) + 1, end - count
                rows = range(start, start + min(count, len(request.prompt) - first))
                found.append(PromptRows(request, first, rows))
        return found

    def _embedded(self, entries: np.ndarray, counts: np.ndarray) -> Tokens | None:
        if not (self.tokens[entries, self.fed[entries]] < 0).any() and counts.max() == 1:
            return None
        parts: list[AnyTokens] = []
        for entry, count in zip(entries.tolist(), counts.tolist(), strict=True):
            prompt, fed = self.samples[entry].request.embedded, self.fed[entry]
            given = prompt[fed : fed + count] if prompt and fed < len(prompt) else ()
            parts += [given] if isinstance(given, Tokens) else []
            parts.append(np.zeros(count - len(given), np.int32))
        tokens = join(parts)
        return tokens if isinstance(tokens, Tokens) and len(tokens.embeddings) else None

    def advance(self, schedule: Schedule) -> None:
        """Notes a launched step. A sequence that it took to its end has one more token coming."""
        entries, counts, expected = schedule.entries, schedule.counts, schedule.expected
        self._last_places, self._last_embedded = schedule.places, schedule.embedded
        if decoding := self.decoding:
            self.fed[entries], self.known[entries] = expected.positions, expected.positions + counts
            decoding.places, decoding.steps = expected.places, decoding.steps - 1
            self.decoding = decoding if decoding.steps else None
        else:
            fed, known = self.fed[entries] + counts, self.known[entries]
            self.fed[entries], self.known[entries] = fed, known + (fed >= known)
        if self.scoring:
            scoring = self.scoring.items()
            self.scoring = {e: r for e, r in scoring if self.fed[e] < len(r.prompt) - 1}

    def token_ids(self) -> AnyTokens:
        """`[T]`: what the last step was fed. Right once the step before it has been received."""
        ids = self._flat_tokens[self._last_places]
        return ids if self._last_embedded is None else replace(self._last_embedded, ids=ids)

    def receive(
        self, expected: Expected, tokens: np.ndarray, counters: Counters
    ) -> tuple[Words, list[Arrival]]:
        """Stores `[N]` sampled tokens, and takes rejected drafts back out of the cache.

        Returns only the samples that are watched or may have ended.
        """
        entries, positions, places = expected.entries, expected.positions, expected.places
        if (decoding := self.decoding) and decoding.handles is expected.handles:
            rows, ends = decoding.rows, positions + decoding.counts
        else:
            stands = self.handle[entries] == expected.handles
            if expected.has_drafts:
                stands &= accepted(entries, tokens, self._flat_tokens[places])
                sequences = len(np.unique(entries))
                counters.drafted_tokens += len(stands) - sequences
                counters.accepted_tokens += int(stands.sum()) - sequences
            rows = stands.nonzero()[0]
            entries, places, tokens = entries[rows], places[rows], tokens[rows]
            ends = positions[rows] + 1
        counters.generated_tokens += len(rows)
        self._flat_tokens[places] = tokens
        if expected.has_drafts:
            np.maximum.at(self.arrived, entries, ends)
            self.known[entries] = self.arrived[entries]
            for entry in np.unique(entries[self.fed[entries] >= self.known[entries]]).tolist():
                self.fed[entry] = self.rewind(int(self.handle[entry]), self.known[entry] - 1)
        else:
            self.arrived[entries] = ends

        ending = self._noticed[tokens]
        if expected.may_reach_limit:
            ending += ends == self.limit[entries]
        if expected.has_drafts:
            ending += self._watched[entries]
        words: Words = ()
        notable = ending.nonzero()[0]
        if self._watching and not expected.has_drafts:
            going: np.ndarray | slice = slice(None)
            if len(notable) or self._watching < len(self.samples):
                going = self._watched[entries] & (ending == 0)
            samples = map(self.samples.__getitem__, entries[going].tolist())
            words = zip(samples, tokens[going].tolist(), rows[going].tolist(), strict=True)
        return words, self._arrivals(entries[notable], rows[notable]) if len(notable) else []

    def _arrivals(self, entries: np.ndarray, rows: np.ndarray) -> list[Arrival]:
        arrivals: dict[int, Arrival] = {}
        for entry, row in zip(entries.tolist(), rows.tolist(), strict=True):
            if entry in arrivals:
                arrivals[entry][2].append(row)
            else:
                sample = self.samples[entry]
                unseen = self.tokens[entry, sample.length : self.arrived[entry]].tolist()
                arrivals[entry] = (sample, unseen, [row])
        return list(arrivals.values())

    def rewind(self, handle: int, length: int) -> int:
        """Returns the length kept. Recurrent state goes further back, and is fed from there."""
        length = self._cache.rewind_point(handle, int(length))
        self._cache.truncate(handle, length)
        return length
