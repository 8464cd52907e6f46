"""Feeds a bundle and its source the same tokens, and has Polygraphy compare what comes out."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from clikart_builder.decoder.oracle import Reference, encoder_noise
from clikart_builder.encoder.samples import decoder_samples
from clikart_builder.meter import advance
from clikart_builder.verification.report import Comparison, Report
from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host
from clikart_trt.check import routers
from clikart_trt.check.answers import (
    Answer,
    EncoderInputs,
    Sequences,
    all_logits,
    first_divergence,
    lengths_of,
    rows_of,
    run_rounds,
    scale_of,
)
from clikart_trt.check.probe import Probe
from clikart_trt.check.schedule import Round, rows_by_case, schedule, unreached_windows
from clikart_trt.check.stand_ins import number_count, with_embeddings
from clikart_trt.check.tolerance import Tolerance, tolerance_for
from clikart_trt.runtime import Runtime

if TYPE_CHECKING:
    from polygraphy.comparator import OutputCompareResult

    from clikart_trt.bundle import Bundle
    from clikart_trt.bundle.manifest import Manifest

MOST_LOADED_BYTES = 3 * 10**9
"""A CPU graph that would take more is run from its files."""
_AT_ONCE = 1 << 20
"""Values. Polygraphy makes a dozen arrays of the size that it compares."""


def verify_bundle(
    bundle: Bundle, oracle: Reference, *, backend: str = "auto", quick: bool = False, **load: Any
) -> Report:
    """Compares `bundle` on `backend` with `oracle`. `load` goes to `Runtime.load`.

    A quick check takes a few short sequences. A full one goes past every window, and also
    measures the FP8 cache.
    """
    rounds, rng = schedule(bundle.manifest, quick=quick), np.random.default_rng(0)
    signature = bundle.manifest.signature
    drawn = (rng.integers(number_count(signature), size=max(n, 1)) for n in lengths_of(rounds))
    tokens = [with_embeddings(signature, numbers.tolist()) for numbers in drawn]
    tokens = decoder_samples(tokens, bundle.manifest.encoder)
    expected = oracle.run(tokens, rows_of(rounds))
    del oracle  # Its copy of the weights can go before the runtime loads its own.
    return compare(bundle, rounds, tokens, expected, backend=backend, with_fp8=not quick, **load)


def compare(
    bundle: Bundle,
    rounds: list[Round],
    tokens: Sequences,
    expected: list[Answer],
    *,
    with_fp8: bool = False,
    **load: Any,
) -> Report:
    """`expected` are the source's answers at `rows_of(rounds)`."""
    manifest, load = bundle.manifest, {"check": False} | load
    encoders = encoders_of(bundle)
    cpu, bundle = manifest.artifacts.get(host.CPU), copy(bundle)
    bundle.in_place = cpu is not None and (cpu.loaded_bytes or 0) > MOST_LOADED_BYTES
    runtime = Runtime.load(bundle, **load)
    backend = runtime.backend_name
    tolerance = tolerance_for(manifest, backend, runtime.cache.dtype)
    got = run_rounds(runtime, rounds, tokens, encoders, advance)
    del runtime

    ours, theirs = _rows(got), _rows(expected)
    most = tolerance.largest * max(map(scale_of, theirs))
    comparisons = [
        _compare_logits(case, [ours[i] for i in rows], [theirs[i] for i in rows], most)
        for case, rows in rows_by_case(rounds, manifest).items()
    ]
    for index, output in list(enumerate(manifest.signature.outputs))[1:]:
        a, b = _rows(got, index), _rows(expected, index)
        most = tolerance.largest * max(map(scale_of, b))
        comparisons.append(_compare_logits(f"all, in {output.name}", a, b, most))
    notes = [
        f"No sequence passed the window of {window:,} tokens. `clikart-trt verify` goes that far."
        for window in unreached_windows(rounds, manifest)
    ]
    if manifest.first_routed is not None:
        comparisons = _compare_routed(manifest, rounds, got, expected, tolerance)
        notes.append(
            "The model has routers, which rounding can tip over. The errors leave out as many "
            "tokens as that explains."
        )
    layer = None
    if not all(comparison.passed for comparison in comparisons):
        layer, cause = first_divergence(got, expected, tolerance.keys)
        notes.append(cause)
    elif with_fp8 and _has_fp8(manifest):
        load["kv_dtype"] = "fp8"
        runtime = Runtime.load(bundle, **load)
        del got, ours
        ours = _rows(run_rounds(runtime, rounds, tokens, encoders))
        comparisons.append(_compare_logits("all, FP8 cache", ours, theirs, None))
    return Report(backend, tolerance.dtype, tuple(comparisons), layer, tuple(notes))


def encoders_of(bundle: Bundle) -> Sequence[EncoderInputs]:
    """The `encoder_samples` that the bundle was built with."""
    manifest = bundle.manifest
    if manifest.encoder is None or manifest.probe is None:
        return [encoder_noise(manifest.signature)]
    return Probe.read(bundle.file(manifest.probe)).encoders


def _compare_routed(
    manifest: Manifest,
    rounds: list[Round],
    got: list[Answer],
    expected: list[Answer],
    tolerance: Tolerance,
) -> list[Comparison]:
    theirs, most = all_logits(expected), tolerance.typical
    same, scale = all_logits(got).argmax(axis=1) == theirs.argmax(axis=1), scale_of(theirs)
    return [
        Comparison(
            name, tokens, error * scale, most * scale, float(same[rows].mean()), error <= most
        )
        for name, rows, tokens, error in routers.judge(manifest, rounds, got, expected, tolerance)
    ]


def _rows(answers: Sequence[Answer], output: int = 0) -> list[np.ndarray]:
    """As views: with a large vocabulary, each copy of them all would take hundreds of MB."""
    return [row for answer in answers for row in answer.outputs[output]]


def _compare_logits(
    case: str, got: list[np.ndarray], expected: list[np.ndarray], tolerance: float | None
) -> Comparison:
    step, most = max(1, _AT_ONCE // len(got[0])), np.inf if tolerance is None else tolerance
    results = [
        _compare(np.array(got[at : at + step]), np.array(expected[at : at + step]), most)
        for at in range(0, len(got), step)
    ]
    error = float(np.max([result.max_absdiff for result in results]))
    same_top = np.mean([a.argmax() == b.argmax() for a, b in zip(got, expected, strict=True)])
    passed = all(results) and bool(np.isfinite(error))
    return Comparison(case, len(got), error, tolerance, float(same_top), passed)


def _compare(got: np.ndarray, expected: np.ndarray, tolerance: float) -> OutputCompareResult:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    compare = SimpleCompareFunc(
        atol=tolerance, rtol=0, check_error_stat="elemwise", infinities_compare_equal=True
    )
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        return compare(IterationResult({"": got}), IterationResult({"": expected}))[""]


def _has_fp8(manifest: Manifest) -> bool:
    try:
        for op in manifest.ops:
            op.check_supported(fp8=True)
    except ClikartError:
        return False
    return bool(manifest.kv_amax)
