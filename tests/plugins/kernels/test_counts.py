"""Speed, as far as the host shim can count it. Run with -s to see the figures."""

import pytest
import torch

from benchmarks.attention.cases import ragged_lengths
from benchmarks.launches import LAYERS, trips
from clikart_plugins.cuda.targets import TARGETS
from tests.shim import ShimAttention
from tests.support.attention_problem import Problem, fused, layer

# The steps here are small, so the GPU is too: an H100's blocks for one of eight KV heads.
SIXTEEN_SMS = TARGETS[90]._replace(multiprocessors=16)


def count(problem, **options):
    attention = problem.attention(ShimAttention, **options)
    assert not problem.run(attention).isnan().any()
    return attention.launcher.counts


@pytest.mark.parametrize(
    ("past", "window", "options"),
    [
        (ragged_lengths(24, 500), None, {}),
        ([16000], None, {}),
        (ragged_lengths(8, 3000), 700, {}),
        (ragged_lengths(12, 1000), None, {"fp8": True, "dtype": torch.bfloat16}),
    ],
    ids=["ragged", "long", "window", "fp8"],
)
def test_decode_is_one_launch_that_reads_little_more_than_it_must(past, window, options):
    problem = Problem(layer(8, 2, 128, window=window), past, [1] * len(past), **options)
    counts = count(problem, target=SIXTEEN_SMS)
    keys = problem.lengths.clip(max=window).sum()
    needed = 2 * keys * 2 * 128 * problem.arenas[0].itemsize + problem.q.nbytes
    print(f"read {counts.bytes_read / needed:.3f} times the bytes needed")
    assert counts.launches == 1
    assert needed <= counts.bytes_read <= 1.05 * needed


@pytest.mark.parametrize("name", LAYERS)
def test_a_short_decode_makes_three_trips_to_memory_before_its_first_product(name):
    """The item; the pages, q and the new key; the tile. Each needs the one before."""
    assert trips(name) == 3


def test_decode_reads_a_latent_once_as_key_and_value():
    problem = Problem(layer(5, 1, 576, latent=True), [4000], [1])
    counts = count(problem, target=TARGETS[90]._replace(multiprocessors=2))
    assert counts.launches == 1
    assert counts.bytes_read <= 1.05 * 4001 * 576 * 2


def test_a_shared_prefix_is_read_once_for_its_group():
    """The benchmark's case with one KV head of 64, and a quarter of the keys."""
    step = (layer(4, 1, 64), [2048 + 63] * 64, [1] * 64)
    alone = count(Problem(*step), target=SIXTEEN_SMS)
    groups = [(range(group, 64, 4), 2048) for group in range(4)]
    shared = count(Problem(*step, shared=groups), target=SIXTEEN_SMS)
    print(f"read {alone.bytes_read / shared.bytes_read:.1f} times fewer bytes")
    assert shared.launches == 1
    assert 8 * shared.bytes_read <= alone.bytes_read


def test_prefill_skips_the_tiles_that_the_mask_or_the_window_hides():
    tokens = 1024
    square = 2 * (4 * tokens // 16) * (tokens // 8) * (64 // 16)
    assert count(Problem(layer(4, 1, 64), [0], [tokens])).products < 0.6 * square
    assert count(Problem(layer(4, 1, 64, window=64), [0], [tokens])).products < 0.15 * square


@pytest.mark.parametrize(
    ("params", "options"),
    [
        (layer(4, 1, 32, alibi_slopes=(0.5,) * 4), {"page_size": 4}),
        (layer(4, 1, 64), {}),
        (layer(4, 1, 72), {"dtype": torch.bfloat16, "page_size": 5}),
        (layer(4, 1, 80), {"fp8": True}),
        (layer(4, 1, 96), {}),
        (layer(4, 1, 128), {}),
        (layer(4, 1, 128), {"fp8": True, "dtype": torch.bfloat16}),
        (layer(4, 1, 256, softcap=2.0), {}),
        (layer(4, 1, 512), {"dtype": torch.bfloat16}),
        (layer(4, 1, 576, latent=True), {}),
        (fused(layer(4, 1, 64), 64), {}),
        (fused(layer(4, 1, 72), 20, norm=True), {"page_size": 5}),
        (fused(layer(4, 1, 128), 128, norm=True), {"fp8": True, "dtype": torch.bfloat16}),
    ],
    ids=lambda value: getattr(value, "head_dim", ""),
)
def test_no_bank_conflicts_in_any_tile_shape(params, options):
    counts = count(Problem(params, [200, 100, 70], [1, 10, 32], **options))
    assert counts.products > 0
    assert counts.bank_conflicts == 0
