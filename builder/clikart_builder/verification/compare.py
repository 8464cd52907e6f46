"""Feeds a bundle and its source the same tokens, and has Polygraphy compare what comes out."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clikart_builder.decoder.oracle import Reference, empty_state
from clikart_builder.verification.report import Comparison, Report
from clikart_builder.verification.schedule import Round, cases_of, schedule, unreached_windows
from clikart_plugins.errors import ClikartError
from clikart_trt.runtime import Runtime

if TYPE_CHECKING:
    from polygraphy.comparator import OutputCompareResult

    from clikart_trt.bundle import Bundle
    from clikart_trt.bundle.manifest import Manifest
    from clikart_trt.bundle.signature import Signature

# Shares of a tensor's largest magnitude. Rounding every product of SmolLM2-135M or GPT-2 moves
# their logits by 0.002 of it in float16, and by 0.014 in bfloat16. Deeper models need the margin.
TOLERANCES = {"float32": 5e-4, "float16": 2e-2, "bfloat16": 8e-2}


class Outputs(NamedTuple):
    logits: np.ndarray
    """`[rows, vocab]`, in the order of the steps' rows."""
    cache: list[list[tuple[np.ndarray, np.ndarray]]]
    """By sequence and layer, the latest keys and values `[kv_heads, n, size]`."""


def verify_bundle(
    bundle: Bundle, oracle: Reference, *, backend: str = "auto", quick: bool = False, **load: Any
) -> Report:
    """Compares `bundle` on `backend` with `oracle`. `load` goes to `Runtime.load`.

    A quick check takes a few short sequences. A full one goes past every window, and also
    measures the FP8 cache.
    """
    manifest = bundle.manifest
    steps = schedule(manifest, quick=quick)
    tokens = _random_tokens(steps, manifest.signature.vocab)
    expected = _run_oracle(oracle, steps, tokens)
    del oracle  # Its copy of the weights can go before the runtime loads its own.

    runtime = Runtime.load(bundle, backend=backend, **load)
    backend, artifact = runtime.backend_name, manifest.artifacts[runtime.backend_name]
    used = (artifact.dtype, artifact.attention_dtype, str(runtime.cache.dtype).split(".")[-1])
    dtype = max((name for name in used if name in TOLERANCES), key=TOLERANCES.__getitem__)
    got = _run_bundle(runtime, steps, tokens)
    del runtime

    tolerance = TOLERANCES[dtype] * _scale(expected.logits)
    comparisons = [
        _compare_logits(case, got.logits[rows], expected.logits[rows], tolerance)
        for case, rows in _rows_by_case(steps, manifest).items()
    ]
    notes = [
        f"No sequence passed the window of {window:,} tokens. `clikart-trt verify` goes that far."
        for window in unreached_windows(steps, manifest)
    ]
    layer = None
    if not all(comparison.passed for comparison in comparisons):
        layer, cause = _first_divergence(got, expected, TOLERANCES[dtype])
        notes.append(cause)
    elif not quick and _has_fp8(manifest):
        load["kv_dtype"] = "fp8"
        runtime = Runtime.load(bundle, backend=backend, **load)
        logits = _run_bundle(runtime, steps, tokens).logits
        comparisons.append(_compare_logits("all, FP8 cache", logits, expected.logits, None))
    return Report(backend, dtype, tuple(comparisons), layer, tuple(notes))


def encoder_options(signature: Signature, feeds: dict[str, np.ndarray], row: int) -> dict[str, Any]:
    """What `add_sequence` needs for one row of an encoder-decoder's inputs. Otherwise nothing."""
    inputs = signature.having("cross_key", "cross_value", "encoder_states", "encoder_mask")
    return {"encoder": {t.name: feeds[t.name][row : row + 1] for t in inputs}} if inputs else {}


def _random_tokens(steps: list[Round], vocab: int) -> list[list[int]]:
    lengths = {chunk.sequence: chunk.stop for step in steps for chunk in step.chunks}
    rng = np.random.default_rng(0)
    return [rng.integers(vocab, size=lengths.get(s, 1)).tolist() for s in range(max(lengths) + 1)]


def _run_oracle(oracle: Reference, steps: list[Round], tokens: list[list[int]]) -> Outputs:
    """Runs each sequence alone and in one piece, so that it shares no fault with the bundle."""
    rows = np.array([(chunk.sequence, at) for step in steps for chunk, at in step.rows()])
    logits: dict[int, np.ndarray] = {}
    cache = []
    for sequence, ids in enumerate(tokens):
        answer = oracle.run(ids)
        (mine,) = np.nonzero(rows[:, 0] == sequence)
        logits |= dict(zip(mine.tolist(), answer.logits[rows[mine, 1]], strict=True))
        cache.append(list(zip(answer.keys, answer.values, strict=True)))
    return Outputs(np.stack([logits[row] for row in range(len(rows))]), cache)


def _run_bundle(runtime: Runtime, steps: list[Round], tokens: list[list[int]]) -> Outputs:
    assert runtime.bundle is not None
    signature = runtime.bundle.manifest.signature
    # The oracle's own stand-in for an encoder's outputs.
    options = encoder_options(signature, empty_state(signature, 1, 0), 0)
    handles = [runtime.cache.add_sequence(**options) for _ in tokens]
    logits = [
        runtime.step(
            [handles[chunk.sequence] for chunk in step.chunks],
            [tokens[chunk.sequence][chunk.start : chunk.stop] for chunk in step.chunks],
            logits="all" if step.all_logits else "last",
        )
        .cpu()
        .numpy()
        for step in steps
    ]
    cache = []
    for handle in handles:
        layers = (layer.read() for layer in runtime.cache.snapshot(handle).layers)
        cache.append([(keys.cpu().numpy(), values.cpu().numpy()) for keys, values in layers])
    return Outputs(np.concatenate(logits), cache)


def _rows_by_case(steps: list[Round], manifest: Manifest) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, (chunk, position) in enumerate(row for step in steps for row in step.rows()):
        for case in cases_of(chunk, position, manifest):
            rows[case].append(row)
    return rows


def _compare_logits(
    case: str, got: np.ndarray, expected: np.ndarray, tolerance: float | None
) -> Comparison:
    result = _compare(got, expected, np.inf if tolerance is None else tolerance)
    same_top = float(np.mean(got.argmax(axis=1) == expected.argmax(axis=1)))
    passed = bool(result) and bool(np.isfinite(result.max_absdiff))
    return Comparison(case, len(got), result.max_absdiff, tolerance, same_top, passed)


def _first_divergence(got: Outputs, expected: Outputs, share: float) -> tuple[int, str]:
    """The first faulty layer, and how we know. A layer's keys and values come from its input."""
    layers = len(expected.cache[0])
    for layer in range(layers):
        wrong = []
        for part, name in enumerate(("keys", "values")):
            held = [cache[layer][part] for cache in got.cache]
            # A window may have dropped the earliest ones.
            wanted = [
                cache[layer][part][:, cache[layer][part].shape[1] - mine.shape[1] :]
                for cache, mine in zip(expected.cache, held, strict=True)
            ]
            reference = np.concatenate(wanted, axis=1)
            if not _compare(np.concatenate(held, axis=1), reference, share * _scale(reference)):
                wrong.append(name)
        if wrong == ["keys"]:
            return layer, (
                f"Layer {layer} is the first to diverge: its keys differ and its values match, "
                "which points to positions or rotary embedding."
            )
        if wrong and layer == 0:
            return 0, f"Layer 0 is the first to diverge: its {' and '.join(wrong)} already differ."
        if wrong:
            return layer - 1, (
                f"Layer {layer - 1} is the first to diverge: its keys and values match, and layer "
                f"{layer}'s do not, which points to its attention or its MLP."
            )
    return layers - 1, (
        f"Layer {layers - 1}, the last, is the first to diverge: all keys and values match, which "
        "points to its attention, its MLP or the vocabulary projection."
    )


def _compare(got: np.ndarray, expected: np.ndarray, tolerance: float) -> OutputCompareResult:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    compare = SimpleCompareFunc(
        atol=tolerance, rtol=0, check_error_stat="elemwise", infinities_compare_equal=True
    )
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        return compare(IterationResult({"": got}), IterationResult({"": expected}))[""]


def _scale(reference: np.ndarray) -> float:
    """The largest magnitude, but for logits that a model pins at a huge value to ban a token."""
    magnitudes = np.abs(reference)
    return float(magnitudes.max(initial=0, where=magnitudes < 1e4))


def _has_fp8(manifest: Manifest) -> bool:
    try:
        for op in manifest.ops:
            op.check_supported(fp8=True)
    except ClikartError:
        return False
    return bool(manifest.kv_amax)
