"""The generation loop: schedule, launch, and read the step before while this one runs."""

from __future__ import annotations

import logging
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_trt.generation.batch import Arrival, Expected, PromptRows, Schedule
from clikart_trt.generation.caller import Caller, Counters
from clikart_trt.generation.request import FinishReason, Request, Sample
from clikart_trt.generation.sampling import Sampled, Sampler, Scores
from clikart_trt.generation.scheduler import Scheduler
from clikart_trt.generation.steering import Steering

if TYPE_CHECKING:
    import torch

    from clikart_trt.cache import Cache
    from clikart_trt.runner import Runner

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # a failure also reaches the caller, as the request's error

PATIENCE = 32
"""Steps that a caller may miss before it gives way to the queue. A slow reader thus gains at least
this many tokens for each time that its sequence is computed again."""
MASK_WAIT_SECONDS = 0.0005


class StepError(ClikartError):
    """The step that a request was in failed."""


class Status(NamedTuple):
    """The loop's load, from all its callers."""

    running_sequences: int
    waiting_sequences: int
    cache_used_bytes: int
    cache_capacity_bytes: int
    lost: str | None
    """Set once the device has failed for good."""


@dataclass(slots=True)
class _Flight:
    """A launched step whose tokens the host has not read."""

    expected: Expected
    sampled: Sampled | None
    scored: Sequence[PromptRows]
    scores: Scores | None


def longest_sequence(cache: Cache, step_tokens: int) -> int:
    """The most tokens of one sequence that the profile and the cache's memory allow."""
    lengths = range(1, cache.max_seq_len + 1)
    return bisect_right(
        lengths, cache.capacity_bytes, key=lambda length: cache.bytes_needed(length, step_tokens)
    )


class Loop:
    """Continuous batching of every caller's requests. `SharedLoop` lets one thread in at a time."""

    def __init__(self, runner: Runner) -> None:
        self._cache = cache = runner.cache
        # One more than the cache holds: the last token sampled is never fed.
        longest = longest_sequence(cache, 1) + 1
        self._scheduler = Scheduler(cache, runner.limits, longest=longest, vocab=runner.vocab)
        size = self._scheduler.size
        rows = max(size, runner.limits.max_rows)
        self._sampler = Sampler(size, longest, rows, runner.vocab, runner.device)
        if self._sampler.kernels:
            runner.backend.offer(self._sampler.kernels)
        self._steering = Steering(self._scheduler, runner.vocab)
        self._owners: dict[Request, Caller] = {}
        self._callers: dict[Caller, None] = {}
        """Those with requests, unless paused."""
        self._paused: dict[Caller, list[Sample]] = {}
        self._flight: _Flight | None = None
        self._lost: str | None = None

    def status(self) -> Status:
        """Reads plain numbers only, so any thread may ask."""
        used, capacity = self._cache.used_bytes, self._cache.capacity_bytes
        return Status(self._scheduler.running, self._scheduler.waiting, used, capacity, self._lost)

    def add(self, caller: Caller, request: Request) -> None:
        self._resume(caller)
        self._owners[request] = caller
        self._scheduler.add(caller.requests[request])

    def cancel(self, caller: Caller, request: Request) -> None:
        if request in caller.requests:
            self._abort(request, "cancelled")

    def step(self, runner: Runner, driver: Caller) -> None:
        """Runs one step. If it fails, its requests end with an `error`, and the others go on."""
        for caller in (*self._callers, *self._paused):
            if caller.engine() is None:
                for request in list(caller.requests):
                    self._abort(request, "cancelled")
            elif caller.waiting and caller in self._paused:
                self._resume(caller)
        # A step is as small and as cautious as any of its callers asks.
        overlap, budget = True, runner.limits.max_tokens
        for caller in self._callers:
            overlap, budget = overlap and caller.overlap, min(budget, caller.max_step_tokens)
            caller.steps_away += not caller.waiting
        if not overlap and self._flight:
            self._read(driver.counters)
        self._step(runner, driver, budget)
        if not overlap:
            self._read(driver.counters)
        if self._scheduler.waiting:
            for caller in [c for c in self._callers if c.steps_away > PATIENCE and not c.waiting]:
                self._pause(caller)

    def _step(self, runner: Runner, driver: Caller, budget: int) -> None:
        scheduler, counters, flight = self._scheduler, driver.counters, None
        steering = self._steering
        is_steered = steering.samples or steering.withdrawn
        scheduler.sitting_out = steering.waiting_for_masks() if is_steered else []
        schedule = scheduler.schedule(runner, budget, counters)
        if schedule is None:
            if (scheduler.sitting_out or steering.withdrawn) and not self._flight:
                time.sleep(MASK_WAIT_SECONDS)
            self._read(counters)
        else:
            try:
                with schedule.step as step:
                    logits, sampled = self._launch(runner, schedule)
                    if steering.samples and steering.has_grammars:
                        # The device runs the model while the host reads and makes the masks.
                        own, schedule = schedule, None
                        self._read(counters)
                        schedule = own
                    flight = self._sample(schedule, logits, sampled)
                    counters.steps += 1
                    used = self._cache.used_bytes
                    if used > driver.peak_bytes:
                        driver.peak_bytes = used
                    schedule = None  # from here on, a failure is not this step's alone
                    self._read(counters)
                    # Only now does the host have every id of this step, for the prefix cache.
                    step.token_ids = scheduler.batch.token_ids()
            except Exception as error:
                if schedule is None:
                    raise
                self.fail(runner, counters, error, scheduler.requests(schedule))
                self._read(counters)
        self._flight = flight
        while scheduler.refusals:
            request, cause = scheduler.refusals.pop(0)
            self._abort(request, "error", _as_step_error(cause))
        while steering.failures:
            request, cause = steering.failures.pop()
            self._abort(request, "error", cause)

    def _launch(self, runner: Runner, schedule: Schedule) -> tuple[torch.Tensor, bool]:
        """Queues the model. Returns its logits, with the rows to sample and then those to score,
        and whether it samples them itself."""
        sampler, step, rows = self._sampler, schedule.step, schedule.logit_rows
        for entry, sample in schedule.admitted:
            sampler.configure(entry, sample.request, sample.completion.index)
            self._steering.admit(entry, sample)
        for entry, start, tokens in schedule.written:
            sampler.write(entry, start, tokens)
        if schedule.scored:
            rows = np.concatenate([rows, *(part.rows for part in schedule.scored)], dtype=np.int32)
        rows = rows if len(rows) else np.zeros(1, np.int32)
        embeddings = None if schedule.embedded is None else schedule.embedded.dense()
        samples = False
        if (
            sampler.kernels
            and runner.backend.sampler is sampler.kernels
            and runner.embedding_table is None
            and len(rows) <= runner.limits.max_rows
        ):
            entries = schedule.expected.entries
            samples = not (self._steering.samples or sampler.spoils_logprobs(entries))
            both = schedule.token_entries, entries if samples else entries[:0]
            logits = step.run_and_sample(both, rows, embeddings)[0]
        else:
            ids = sampler.read(schedule.token_entries, step.positions)
            logits = step.run(ids, rows, embeddings)[0]
        self._scheduler.advance(schedule)
        return logits, samples

    def _sample(self, schedule: Schedule, logits: torch.Tensor, is_sampled: bool) -> _Flight:
        expected, scored, count = schedule.expected, schedule.scored, len(schedule.logit_rows)
        sampled = scores = None
        if scored:
            tokens = [request.prompt[first : first + len(rows)] for request, first, rows in scored]
            most = max(part.request.params.prompt_logprobs or 0 for part in scored)
            scores = self._sampler.score(logits[count:], np.concatenate(tokens), most)
            logits = logits[:count]
        if count and is_sampled:
            sampled = self._sampler.collect(logits, expected.entries)
        elif count:
            steered = self._steering.inputs(expected) if self._steering.samples else ()
            sampled = self._sampler.sample(logits, expected.entries, expected.positions, *steered)
        return _Flight(expected, sampled, scored, scores)

    def _read(self, counters: Counters) -> None:
        """Takes the tokens of the step in flight, if there is one."""
        flight, self._flight = self._flight, None
        if flight and flight.scores:
            _keep_scores(flight.scored, flight.scores)
        if not (flight and flight.sampled):
            return
        tokens, scores = flight.sampled.wait(), flight.sampled.scores
        words, arrivals = self._scheduler.batch.receive(flight.expected, tokens, counters)
        for sample, token, row in words:
            if not sample.add_word(token):
                arrivals.append((sample, [token], [row]))
        for arrival in arrivals:
            try:
                self._report(arrival, scores)
            except Exception as error:  # its logits or its text: no reason to end the others
                self._abort(arrival[0].request, "error", _as_step_error(error))

    def _report(self, arrival: Arrival, scores: Scores | None) -> None:
        sample, tokens, rows = arrival
        request, wanted = sample.request, sample.request.params.logprobs
        caller = self._owners.get(request)
        if caller is None:  # another of its samples has just failed
            return
        logprobs = None if wanted is None or scores is None else scores.of(rows, wanted)
        if delta := sample.advance(tokens, logprobs):
            caller.deltas.append(delta)
            if delta.finish_reason:
                self._scheduler.release(sample)
                if request.done:
                    self._forget(request)

    def _pause(self, caller: Caller) -> None:
        samples = [sample for samples in caller.requests.copy().values() for sample in samples]
        self._paused[caller] = [sample for sample in samples if self._scheduler.withdraw(sample)]
        del self._callers[caller]

    def _resume(self, caller: Caller) -> None:
        paused, caller.steps_away = self._paused.pop(caller, []), 0
        self._scheduler.put_first([s for s in paused if not s.completion.finish_reason])
        if caller.requests:
            self._callers[caller] = None

    def _abort(
        self, request: Request, why: FinishReason, error: ClikartError | None = None
    ) -> None:
        if caller := self._owners.get(request):
            request.error = error
            for sample in caller.requests[request]:
                if not sample.completion.finish_reason:
                    self._scheduler.release(sample)
                    delta = sample.abort(why)
                    if error:
                        caller.deltas.append(delta)
            self._forget(request)

    def _forget(self, request: Request) -> None:
        """Comes after its last delta, or its caller's thread might leave without that."""
        caller = self._owners.pop(request)
        if (first := request.completions[0]).token_ids:
            caller.counters.prompt_tokens += request.prompt_tokens
            caller.counters.cached_tokens += first.cached_tokens
        del caller.requests[request]
        if not caller.requests:
            self._callers.pop(caller, None)
            self._paused.pop(caller, None)

    def fail(
        self, runner: Runner, counters: Counters, cause: Exception, requests: Sequence[Request] = ()
    ) -> None:
        """Ends these requests with an error, or all if none is named or the device is lost."""
        log.error("A step failed", exc_info=cause)
        counters.failed_steps += 1
        try:
            runner.synchronize()
        except RuntimeError as lost:
            self._lost = f"The GPU is lost, and the process must be restarted: {lost}"
            requests = ()
        for request in requests or list(self._owners):
            self._abort(request, "error", _as_step_error(cause, self._lost))


def _keep_scores(scored: Sequence[PromptRows], scores: Scores) -> None:
    start = 0
    for request, first, rows in scored:
        kept, end = request.completions[0].prompt_logprobs, start + len(rows)
        again = len(kept) + 1 - first  # a preempted prompt computes some a second time
        if again >= 0:
            kept.extend(scores.of(slice(start + again, end), request.params.prompt_logprobs or 0))
        start = end


def _as_step_error(cause: Exception, message: str | None = None) -> StepError:
    error = StepError(message or f"A step failed: {cause}")
    error.__cause__ = cause
    return error
