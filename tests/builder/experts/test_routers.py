"""A router that tips over is no fault, and hides none."""

from types import SimpleNamespace

import numpy as np
import pytest

from clikart_builder.precision.error import rounding_of
from clikart_trt.check.answers import Answer, at_rows, lengths_of
from clikart_trt.check.routers import judge
from clikart_trt.check.schedule import schedule
from clikart_trt.check.tolerance import MARGIN, Tolerance

LIMITS = SimpleNamespace(max_sequences=3, max_seq_len=64, block_size=16, max_tokens=64)
MANIFEST = SimpleNamespace(layout="paged", limits=LIMITS, layers=[], first_routed=1)
ROUNDS = schedule(MANIFEST, quick=True)


def answers(seed=None):
    """Of two layers. With a seed, they are rounded."""
    exact, noise = np.random.default_rng(0), np.random.default_rng(seed)

    def values(*shape):
        return exact.uniform(-1, 1, shape) + (seed is not None) * noise.normal(0, 3e-4, shape)

    return [
        Answer(values(n, 32), *([values(1, n, 8) for _ in range(2)] for _ in "kv"))
        for n in lengths_of(ROUNDS)
    ]


def tip(got):
    """One token goes to another expert, which moves the later ones, and tips a few of them."""
    got[0].logits[3] += 0.6
    got[0].values[1][:, 3] += 0.6
    got[0].logits[4:] += 0.05
    got[0].logits[5::3] += 0.4
    got[1].logits[-2] += 0.5


def wrong_decodes(got):
    for answer in got:
        answer.logits[-4:] += 0.05


def wrong_later_keys(got):
    for answer in got:
        answer.keys[1][:] *= -1


def one_wrong_first_key(got):
    got[2].keys[0][:, 7] = 0


def not_finite(got):
    got[1].logits[2, 0] = np.nan


@pytest.mark.parametrize("at_build", [False, True])
@pytest.mark.parametrize(
    ("change", "failing"),
    [
        (tip, None),
        (wrong_decodes, "decode"),
        (wrong_later_keys, "all, with their keys"),
        (one_wrong_first_key, "keys before a router"),
        (not_finite, "ragged prefill"),
    ],
)
def test_whether_or_not_one_tipped_at_build(change, failing, at_build):
    built, got = answers(1), answers(2)
    built[1].logits[6] += 0.7 * at_build
    rounding = rounding_of(built, answers(), routed=True)
    assert rounding.largest < 2e-3 and (rounding.tipped > 0) == at_build
    tolerance = Tolerance("float16", 0, MARGIN * rounding.typical, 0, rounding.tipped)
    change(got)
    cases = judge(MANIFEST, ROUNDS, at_rows(got, ROUNDS), at_rows(answers(), ROUNDS), tolerance)
    failed = [case.name for case in cases if case.error > tolerance.typical]
    assert failing in failed if failing else not failed
