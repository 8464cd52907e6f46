"""Loops that Numba compiles for this CPU, and the threads that share their work."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

_HOW: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},  # Sums in any order. NaN and infinity still count.
}
READ = 8
"""Multiply-adds, in the time that it takes to read a float32 from memory."""
ONE_THREAD = 12_000_000
"""Multiply-adds, about 0.2 ms. Less is over before onnxruntime's threads have left their cores."""
_THREAD_WORK = 1_000_000
"""In the time that it takes to wake a thread."""


def compiled(function: Callable[..., Any]) -> Any:
    """Compiles on its first call, and keeps the code on disk. It checks no index."""
    try:
        return numba.njit(cache=True, **_HOW)(function)
    except RuntimeError:  # No folder can be written.
        return numba.njit(**_HOW)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """For use in `compiled` functions of the same file: a change to another would go unseen."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_HOW)(function)


def pasted(function: Callable[..., Any]) -> Any:
    """Like `inlined`, for a long function with one caller, which is then optimized only once."""
    return numba.njit(inline="always", **_HOW)(function)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Starts to read the cache line at an address, without waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(call, [builder.inttoptr(arguments[0], pointer), *map(number, (0, 2, 1))])

    return numba.void(address), emit


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "clikart-cpu")


def share(loop: Callable[..., None], threads: int, work: int, *arguments: Any) -> None:
    """Calls `loop(part, parts, *arguments)` for every part, on as many `threads` as `work` repays.

    Threads are woken one by one, so their best number goes with the root of the work.
    """
    threads = min(math.isqrt(work // _THREAD_WORK), threads)
    if threads < 2 or work < ONE_THREAD:
        return loop(0, 1, *arguments)
    # With a few parts for each, a thread that starts late delays no one.
    parts = 4 * threads
    left = iter(range(parts))

    def take() -> None:
        for part in left:
            loop(part, parts, *arguments)

    helpers = [_threads().submit(take) for _ in range(threads - 1)]
    try:
        take()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
