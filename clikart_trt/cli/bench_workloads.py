"""Latency, throughput and cache memory of a runtime, under three kinds of load."""

from __future__ import annotations

import time
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_trt.generation import Engine, Request, SamplingParams

if TYPE_CHECKING:
    from clikart_trt.runtime import Runtime


class Workload(NamedTuple):
    """Token counts, as ranges. All shrink together to fit a shorter context."""

    shared: int
    prompt: tuple[int, int]
    output: tuple[int, int]
    batch_share: float
    """Requests in flight, as a share of the bundle's batch."""


WORKLOADS = {
    "chat": Workload(0, (16, 512), (16, 128), 1.0),
    "shared-prefix": Workload(1024, (16, 64), (16, 64), 1.0),
    "long-context": Workload(0, (2048, 4000), (32, 64), 0.25),
}


class Job(NamedTuple):
    prompt: list[int]
    output: int

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(max_tokens=self.output, temperature=0, ignore_eos=True, stop=())


@dataclass(frozen=True, kw_only=True)
class Measurement:
    requests: int
    concurrency: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    seconds: float
    tokens_per_second: float
    """Output tokens only."""
    first_token_ms_p50: float
    first_token_ms_p99: float
    token_ms_p50: float | None
    """Gaps between one request's tokens. None if no request got a second token."""
    token_ms_p99: float | None
    peak_cache_bytes: int


def make_jobs(workload: Workload, count: int, context: int, vocab: int, seed: int) -> list[Job]:
    rng = np.random.default_rng(seed)
    fewest = min(8, context // 4)  # outputs keep some length, or no time per token could be told
    scale = min(1, (context - fewest) / (workload.shared + workload.prompt[1] + workload.output[1]))

    def length(span: tuple[int, int]) -> int:
        """Log-uniform: real traffic has many short texts and a few long ones."""
        return max(1, int(np.exp(rng.uniform(*np.log(span))) * scale))

    lengths = [
        (length(workload.prompt), max(fewest, length(workload.output))) for _ in range(count)
    ]
    shared = rng.integers(vocab, size=int(workload.shared * scale)).tolist()
    return [Job(shared + rng.integers(vocab, size=own).tolist(), out) for own, out in lengths]


def measure(runtime: Runtime, jobs: Sequence[Job], concurrency: int, salt: str) -> Measurement:
    """Streams the jobs, `concurrency` at a time. A new `salt` starts from a cold prefix cache."""
    queue = deque(jobs)
    first: list[float] = []
    gaps: list[float] = []
    last_heard: dict[Request, float] = {}
    answered: set[Request] = set()
    with Engine(runtime) as engine:

        def start_next() -> None:
            if queue:
                job, now = queue.popleft(), time.perf_counter()
                last_heard[engine.submit(job.prompt, job.params, stream=True, salt=salt)] = now

        start = time.perf_counter()
        for _ in range(concurrency):
            start_next()
        for delta in engine.run():
            now = time.perf_counter()
            (gaps if delta.request in answered else first).append(now - last_heard[delta.request])
            answered.add(delta.request)
            last_heard[delta.request] = now
            if delta.finish_reason:
                start_next()
        seconds = time.perf_counter() - start

    def milliseconds(times: list[float], percentile: int) -> float:
        return float(np.percentile(times, percentile)) * 1e3

    counters = engine.counters
    return Measurement(
        requests=len(jobs),
        concurrency=concurrency,
        prompt_tokens=counters.prompt_tokens,
        cached_tokens=counters.cached_tokens,
        output_tokens=counters.generated_tokens,
        seconds=seconds,
        tokens_per_second=counters.generated_tokens / seconds,
        first_token_ms_p50=milliseconds(first, 50),
        first_token_ms_p99=milliseconds(first, 99),
        token_ms_p50=milliseconds(gaps, 50) if gaps else None,
        token_ms_p99=milliseconds(gaps, 99) if gaps else None,
        peak_cache_bytes=engine.peak_bytes,
    )


def run_workload(runtime: Runtime, name: str, requests: int | None = None) -> Measurement:
    """With no count given, it sends twice as many requests as it keeps in flight."""
    if name not in WORKLOADS:
        raise ClikartError(f"There is no workload {name!r}. Use {', '.join(WORKLOADS)}.")
    workload = WORKLOADS[name]
    concurrency = max(1, int(runtime.cache.max_sequences * workload.batch_share))
    count = requests or 2 * concurrency
    jobs = make_jobs(workload, count, Engine(runtime).max_length, runtime.vocab, seed=0)
    return measure(runtime, jobs, min(concurrency, count), salt=uuid.uuid4().hex)
