"""The planner's host time, which needs no GPU: `python -m benchmarks.attention.planner`."""

import timeit

import numpy as np

from benchmarks.attention.cases import LLAMA_8B, K, decode, mixed, prefill, shared_prefix
from clikart_plugins.ops.attention.planning import Planner
from tests.support.attention_problem import scattered_indices

CASES = [
    decode(None, LLAMA_8B, 1, K),
    decode(None, LLAMA_8B, 32, K, ragged=True),
    decode(None, LLAMA_8B, 256, K, ragged=True),
    decode(None, LLAMA_8B, 256, 32 * K, ragged=True),
    shared_prefix(LLAMA_8B, 4, 16, 8 * K, 256),
    shared_prefix(LLAMA_8B, 1, 256, K, 256),
    shared_prefix(LLAMA_8B, 4, 64, 8 * K, 256),
    mixed(LLAMA_8B, 512, 63, 2 * K),
    prefill(LLAMA_8B, 16 * K),
]


def planner_times(repeats: int = 20) -> dict[str, float]:
    """Microseconds per step and row group, for an H100's 264 blocks."""
    planner = Planner(
        group=4,
        window=None,
        page_size=16,
        fp8=False,
        max_rows=128,
        workers=33,
        max_sequences=256,
        max_tokens=16 * K,
    )
    work = np.zeros(planner.capacity, np.int32)

    def time(case):
        host, _ = scattered_indices(case.past, case.new, shared=case.shared)
        runs = timeit.repeat(lambda: planner.write(host, work), number=5, repeat=repeats)
        return 1e6 * float(np.median(runs)) / 5

    return {case.name: time(case) for case in CASES}


if __name__ == "__main__":
    for name, microseconds in planner_times().items():
        print(f"| {name} | {microseconds:.0f} |")
