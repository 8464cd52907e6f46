"""The kernels under AddressSanitizer, and proof that the shim notices what it claims to."""

import subprocess
import sys
from pathlib import Path

import pytest

from clikart_plugins.cuda.compiler import Source
from clikart_plugins.ops.attention.variant import SOURCE
from tests import shim
from tests.support.attention_problem import Problem, layer

HERE = Path(__file__).parent


def test_the_kernels_pass_under_address_sanitizer():
    chosen = (
        "gqa-64 or continuous or mqa or 128-fp8 or 72-bf16 or long_sequence or taller or partial"
    )
    tests = [HERE / "test_attention.py", "-m", "not gpu", "-k", chosen]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *tests],
        env=shim.sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]


def planted(monkeypatch, file, right, wrong):
    """Runs a step on kernels with one edit. Returns whether it came out right, and the counts."""
    edited = Source(SOURCE).files()
    assert right.encode() in edited[file]
    edited[file] = edited[file].replace(right.encode(), wrong.encode())
    monkeypatch.setattr(Source, "files", lambda self: edited)
    monkeypatch.setattr(shim, "_library", shim._library.__wrapped__)
    problem = Problem(layer(4, 1, 64), [2000, 900], [1, 30])
    attention = problem.attention(
        shim.ShimAttention, target=shim.SMALL_HOPPER._replace(multiprocessors=1)
    )
    exact, allowed = problem.exact_and_allowed_error()
    return (problem.run(attention) - exact).abs().max() <= allowed, attention.launcher.counts


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("else sync_block();", ""),
        ("wait_copies<S::SLOTS - 2>();\n    //", "if (tile == tiles - 1) wait_copies<0>();\n //"),
        ("into_item + i < item_chunks", "true"),
    ],
    ids=["missing-barrier", "missing-wait", "stale-rows"],
)
def test_a_planted_fault_gives_a_wrong_result(monkeypatch, right, wrong):
    assert not planted(monkeypatch, "pool.cuh", right, wrong)[0]


def test_tiles_with_no_swizzle_are_counted_as_bank_conflicts(monkeypatch):
    correct, counts = planted(monkeypatch, "tiles.cuh", "row / (8 / WAYS) % WAYS * 16", "0")
    assert correct
    assert counts.bank_conflicts > 1000
