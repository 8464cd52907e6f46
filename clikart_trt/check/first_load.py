"""Runs a bundle's probe through the serving path, once for each device and set of libraries."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import xxhash

import clikart_plugins
from clikart_plugins.cuda import diskcache
from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host
from clikart_trt.check import answers, routers
from clikart_trt.check.probe import Probe, thinned
from clikart_trt.check.schedule import Round, rows_by_case, schedule
from clikart_trt.check.tolerance import tolerance_for

if TYPE_CHECKING:
    from clikart_trt.bundle import Bundle
    from clikart_trt.bundle.manifest import Manifest
    from clikart_trt.cache import Cache


class CheckError(ClikartError):
    """A bundle that does not give its source's answer on this host."""


def check_once(
    runtime: answers.Stepper, bundle: Bundle, backend: str, *, replays: bool, remember: bool
) -> None:
    """Raises unless `runtime`, whose cache is empty, gives the probe's answers."""
    manifest, cache = bundle.manifest, runtime.cache
    if manifest.probe is None:
        return
    key = repr((manifest.checksum, backend, cache.dtype, replays, _setting(backend)))
    if remember and diskcache.read(key) is not None:
        return
    probe, rounds = Probe.read(bundle.file(manifest.probe)), _rounds_that_fit(manifest, cache)
    expected = answers.at_rows(probe.answers, rounds)
    tolerance = tolerance_for(manifest, backend, cache.dtype)
    # A bucket's first step is not captured. The second time through, every step is a replay.
    for replayed in range(1 + replays):
        with cache.trial():
            got = list(
                map(thinned, answers.run_rounds(runtime, rounds, probe.tokens, probe.encoders))
            )
        errors = answers.token_errors(got, expected)
        cases = [
            rows
            for rows in rows_by_case(rounds, manifest).values()
            if len(rows) >= answers.FEWEST_ROWS
        ]
        error = max(map(answers.typical, [errors, *(errors[rows] for rows in cases)]))
        if manifest.first_routed is not None:
            error = max(c.error for c in routers.judge(manifest, rounds, got, expected, tolerance))
        if error > tolerance.typical or not np.isfinite(errors).all():
            _, layer = answers.first_divergence(got, expected, tolerance.keys)
            replay = " It differs only when CUDA graphs are replayed." if replayed else ""
            raise CheckError(
                f"On {backend}, {bundle.path} does not give its source's answer, so it will not "
                f"serve: logits are off by {errors.max():.2g} of the largest, and rounding "
                f"explains {tolerance.typical:.2g}.{replay} {layer} Build it again on this host, "
                "and report it if that fails too. --no-check, or check=False, loads it regardless."
            )
    if remember:
        diskcache.write(key, b"")


def _rounds_that_fit(manifest: Manifest, cache: Cache) -> list[Round]:
    """The build's quick check, with shorter or fewer sequences where the cache is small."""
    limits = manifest.limits
    while True:
        rounds = schedule(replace(manifest, limits=limits), quick=True)
        lengths = answers.lengths_of(rounds)
        if sum(map(cache.bytes_needed, lengths)) <= cache.capacity_bytes:
            return rounds
        if max(lengths) > limits.block_size or len(lengths) == 1:
            limits = replace(limits, max_seq_len=max(lengths) // 2)
        else:
            limits = replace(limits, max_sequences=len(lengths) - 1)


def _setting(backend: str) -> tuple[object, ...]:
    """All outside the bundle that a result depends on. The manifest has TensorRT's version."""
    if backend == host.CPU:
        device: object = (
            import_module(host.CPU).__version__,
            torch.backends.cpu.get_cpu_capability(),
        )
    else:
        device = host.current_gpu(), host.driver_version(), host.driver_release()
    return device, torch.__version__, _own_code()


@cache
def _own_code() -> str:
    """A checkout keeps its version number through many changes."""
    digest = xxhash.xxh128()
    for package in (Path(clikart_plugins.__file__).parent, Path(__file__).parents[1]):
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.cu*")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()
