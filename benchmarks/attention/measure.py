"""Checks and times one contender on one case. It runs in a process that a peer may crash."""

import statistics
import time
from functools import lru_cache

import torch

from benchmarks.attention.cases import Case
from benchmarks.attention.peers import PEERS, WIDE_PEERS
from clikart_plugins.ops.attention.kernel import KernelAttention
from tests.support.attention_problem import Problem, layer

OURS, OURS_FP8 = "ours", "ours-fp8"
MIN_CALLS_PER_GRAPH = 8  # so that starting the graph is a small part of its time
REPLAYS = 15


def describe(device: str) -> dict:
    """The device's name, and the bytes per second that a large copy reads plus writes."""
    on_gpu = device == "cuda"
    source = torch.randn(1 << (28 if on_gpu else 16), device=device)
    target = torch.empty_like(source)
    # In a graph `copy_` is the driver's copy node. A slow one would flatter us.
    copies = (lambda _: target.copy_(source), lambda _: torch.neg(source, out=target))
    microseconds = min(time_calls(copy, 1, device) for copy in copies)
    return {
        "gpu": torch.cuda.get_device_name() if on_gpu else "none: toy sizes on the host shim",
        "torch": torch.__version__,
        "copy_bytes_per_second": 2e6 * source.nbytes / microseconds,
    }


@torch.no_grad()
def measure(contender: str, case: Case, device: str) -> dict:
    """`{"us": ...}`, or `{"error": ...}`. It raises only if the process is no longer usable."""
    try:
        problem, exact, allowed = _problem(case, contender == OURS_FP8, device)
        step = (PEERS | WIDE_PEERS).get(contender, _ours)(problem)
        wrong = (step(0).reshape(exact.shape) - exact).abs().max().item()
    except Exception as error:
        if device == "cuda":
            torch.cuda.synchronize()  # a bad access ruins the context, and raises again here
        return {"error": summary_of(error)}
    if not wrong <= allowed:
        return {"error": f"wrong by {wrong:.3g}, where {allowed:.3g} is allowed"}
    # Not caught: a failed capture leaves torch's stream and allocator in their capturing state.
    return {"us": time_calls(step, len(problem.pools), device)}


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]


@lru_cache(maxsize=1)
def _problem(case: Case, fp8: bool, device: str):
    copies = 2
    if device == "cuda":
        torch.cuda.empty_cache()
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        copies = -(-3 * l2_bytes // (case.kv_bytes // (1 + fp8)))
    problem = Problem(
        layer(*case.shape, latent=case.latent),
        case.past,
        case.new,
        dtype=torch.bfloat16,
        fp8=fp8,
        shared=case.shared,
        layers=copies,
        device=device,
    )
    return problem, *problem.exact_and_allowed_error()


def _ours(problem: Problem):
    if problem.device == "cuda":
        attention = problem.attention(KernelAttention)
    else:
        from tests.shim import ShimAttention

        attention = problem.attention(ShimAttention)
    out = torch.full_like(problem.q, torch.nan)

    def step(copy):
        attention.run(copy, problem.q, problem.k, problem.v, out)
        return out

    return step


def time_calls(step, copies: int, device: str) -> float:
    """Microseconds per call: on a GPU, the median over replays of a graph through all copies."""
    if device != "cuda":
        start = time.perf_counter()
        step(copies - 1)
        return 1e6 * (time.perf_counter() - start)

    calls = copies * -(-MIN_CALLS_PER_GRAPH // copies)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(copies - 1)
    with torch.cuda.graph(graph, stream=stream):
        for call in range(calls):
            step(call % copies)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for _ in range(3):
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / calls
