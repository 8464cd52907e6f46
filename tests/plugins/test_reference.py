"""The op's definition against hand arithmetic, and both cached versions against the definition."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from clikart_plugins.indices import HostIndices, StepIndices
from clikart_plugins.ops.attention.cpu import CpuAttention
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.attention.reference import ReferenceAttention, plain_attention
from clikart_plugins.state import LayerPool
from tests.support.attention_problem import Problem, fused

BASE = AttentionParams(heads=4, kv_heads=2, head_dim=8, scale=0.4)
SLOPES, SINKS = (0.5, 0.25, 0.125, 0.0625), (0.0, 1.0, -2.0, 3.0)
FEATURES = {
    "plain": BASE,
    "window": replace(BASE, window=6),
    "softcap": replace(BASE, softcap=1.5),
    "alibi": replace(BASE, alibi_slopes=SLOPES),
    "sinks": replace(BASE, sinks=SINKS),
    "all": replace(BASE, window=19, softcap=1.5, alibi_slopes=SLOPES, sinks=SINKS),
    "chunked": replace(BASE, window=6, chunked=True),
    "chunked-softcap": replace(BASE, window=7, chunked=True, softcap=1.5),
    "latent": replace(BASE, head_dim=16, latent=True),
    "one-kv-head": AttentionParams(heads=26, kv_heads=1, head_dim=64, scale=0.1),
    "heads-of-128": replace(BASE, head_dim=128, scale=0.1),
}
STEPS = [[9, 1, 0], [1, 3, 21], [1, 1, 1], [17, 0, 2], [1, 1, 1]]
BLOCK, LONGEST = 4, 29


def random_qkv(params, tokens):
    k, v = torch.randn(2, tokens, params.kv_heads, params.stored_dim)
    return [torch.randn(tokens, params.heads, params.head_dim), k, v]


def test_the_definition_equals_scalar_arithmetic():
    torch.manual_seed(0)
    params = replace(FEATURES["all"], window=3)
    q, k, v = random_qkv(params, 6)
    got = plain_attention(params, q[2:], k, v)
    for i in range(2, 6):
        for h in range(4):
            seen = range(i - 2, i + 1)
            products = [0.4 * float(q[i, h] @ k[j, h // 2]) for j in seen]
            weights = [
                math.exp(1.5 * math.tanh(product / 1.5) + SLOPES[h] * (j - i))
                for product, j in zip(products, seen, strict=True)
            ]
            mixed = sum(w * v[j, h // 2] for w, j in zip(weights, seen, strict=True))
            torch.testing.assert_close(got[i - 2, h], mixed / (sum(weights) + math.exp(SINKS[h])))


def test_each_chunk_is_a_sequence_of_its_own():
    torch.manual_seed(0)
    qkv = random_qkv(BASE, 20)
    apart = zip(*(tensor.split(6) for tensor in qkv), strict=True)
    expected = torch.cat([plain_attention(BASE, *chunk) for chunk in apart])
    torch.testing.assert_close(plain_attention(FEATURES["chunked"], *qkv), expected)


def test_a_latent_row_is_both_key_and_value():
    torch.manual_seed(0)
    q, k, v = random_qkv(FEATURES["latent"], 9)
    row = torch.cat([k, v], -1).transpose(0, 1)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1), row, row, is_causal=True, scale=0.4, enable_gqa=True
    )
    got = plain_attention(FEATURES["latent"], q, k, v)
    torch.testing.assert_close(got, expected.transpose(0, 1))


def test_a_long_prompt_equals_its_tokens_taken_one_by_one():
    torch.manual_seed(0)
    q, k, v = random_qkv(BASE, 600)
    whole = plain_attention(BASE, q[30:], k, v)
    for i in (30, 285, 286, 599):
        alone = plain_attention(BASE, q[i : i + 1], k[: i + 1], v[: i + 1])
        torch.testing.assert_close(whole[i - 30], alone[0])


def nan_pool(params, pages, page_size, dtype, spare, scale):
    """Keys and values inside an arena whose pages end in `spare` unused elements."""
    shape = (2, params.kv_heads, page_size, params.stored_dim)
    arena = torch.full((pages, math.prod(shape) + spare), math.nan).to(dtype)
    keys, values = arena[:, : math.prod(shape)].unflatten(1, shape).unbind(1)
    return LayerPool(keys, values, 0, None, scale, scale)


def step_indices(counts, lengths, table, window):
    """A paged step drops the blocks that the window has passed, as the cache does."""
    starts = np.cumsum([0, *counts], dtype=np.int32)
    past = lengths - counts
    if table is None:
        host = HostIndices(starts, lengths, past, np.arange(len(counts))[::-1], None)
    else:
        released = np.maximum(past - (window or LONGEST) + 1, 0) // BLOCK
        rows = np.stack([np.roll(row, -n) for row, n in zip(table, released, strict=True)])
        host = HostIndices(starts, lengths - released * BLOCK, rows, None, released * BLOCK)
    return StepIndices(*[None] * 5, int(lengths.max()), host)


@pytest.mark.parametrize("paged", [True, False], ids=["paged", "continuous"])
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    ("dtype", "spare"),
    [(torch.float32, 0), (torch.float32, 4), (torch.bfloat16, 0), (torch.float8_e4m3fn, 0)],
    ids=["in-place", "odd-strides", "bfloat16", "fp8"],
)
def test_ragged_steps_on_a_nan_filled_pool_equal_the_definition(feature, paged, dtype, spare):
    torch.manual_seed(0)
    params, scale = FEATURES[feature], 0.005 if dtype.itemsize == 1 else 1.0
    table = np.random.default_rng(0).permutation(24).reshape(3, -1) if paged else None
    pool = nan_pool(params, *((24, BLOCK) if paged else (3, LONGEST)), dtype, spare, scale)
    kind = CpuAttention if CpuAttention.takes(pool) else ReferenceAttention
    assert (kind is CpuAttention) == (dtype == torch.float32 and not spare)
    attention = kind([params], [pool], dtype=torch.float32, max_tokens=32)
    history = [random_qkv(params, LONGEST) for _ in range(3)]

    def as_stored(tensor):
        return (tensor / scale).clamp(-448, 448).to(dtype).float() * scale

    lengths = np.zeros(3, np.int32)
    for counts in STEPS:
        lengths = lengths + counts
        spans = [slice(end - new, end) for end, new in zip(lengths, counts, strict=True)]
        padding = [torch.full_like(tensor, math.nan) for tensor in random_qkv(params, 2)]
        q, k, v = (
            torch.cat([*(h[i][span] for h, span in zip(history, spans, strict=True)), padding[i]])
            for i in range(3)
        )
        out = torch.full_like(q, math.nan)
        attention.plan(step_indices(counts, lengths, table, params.window))
        attention.run(0, q, k, v, out)
        expected = [
            plain_attention(params, q[span], as_stored(k[: span.stop]), as_stored(v[: span.stop]))
            for (q, k, v), span in zip(history, spans, strict=True)
            if span.stop > span.start
        ]
        torch.testing.assert_close(out, torch.cat([*expected, torch.zeros_like(padding[0])]))


@pytest.mark.parametrize("size", [1, 300], ids=["usual", "huge-scores"])
def test_threads_share_a_long_prompt(size, monkeypatch):
    for name in ("loops.ONE_THREAD", "loops._THREAD_WORK", "ops.attention.cpu.ONE_THREAD"):
        monkeypatch.setattr(f"clikart_plugins.{name}", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    pool = nan_pool(BASE, 100, BLOCK, torch.float32, 0, 1.0)
    attention = CpuAttention([BASE], [pool])
    q, k, v = random_qkv(BASE, 398)
    k[-1, 0], out = math.nan, torch.empty_like(q.mul_(size))
    attention.plan(step_indices([398, 0], np.array([398, 0]), np.tile(range(100), (2, 1)), 400))
    attention.run(0, q, k, v, out)
    expected = plain_attention(BASE, q.double(), k.double(), v.double()).float()
    assert expected[-1, :2].isnan().all()
    torch.testing.assert_close(out, expected, atol=2e-6 * size, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "form",
    [
        {"rotary_dim": 8},
        {"rotary_dim": 4, "interleaved": True, "norm": True, "by_kv_head": True},
        {"norm": True},
    ],
)
def test_the_cpu_reads_heads_from_one_product(form):
    problem = Problem(fused(BASE, **form), [0, 20, 3], [30, 1, 2], dtype=torch.float32, padding=2)
    out = problem.run(problem.attention(CpuAttention))
    torch.testing.assert_close(out[:-2], problem.exact_and_allowed_error()[0])
    torch.testing.assert_close(problem.arenas[0], problem.appended, equal_nan=True)
