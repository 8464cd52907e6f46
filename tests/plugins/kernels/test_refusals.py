"""What would make a kernel read or write the wrong memory never reaches one."""

from dataclasses import replace

import pytest
import torch

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.support import check_supported
from tests.shim import ShimAttention
from tests.support.attention_problem import Problem, fused, layer

PARAMS = layer(4, 2, 64)


@pytest.mark.parametrize(
    ("params", "fp8", "message"),
    [
        (layer(4, 2, 100), False, "multiples of 8 up to 512, and this one is 100"),
        (layer(4, 2, 520), False, "--layout concat"),
        (layer(4, 2, 72), True, "16-bit cache"),
        (layer(5, 2, 64), False, "5 query heads"),
        (layer(4, 2, 64, scale=0.0), False, "scale must be positive"),
        (layer(4, 2, 64, sinks=(1.0,)), False, "1 values for 4 heads"),
        (replace(fused(PARAMS), width=512), False, "within the product's 512 columns"),
        (replace(fused(PARAMS), k_columns=(4, 64)), False, "multiples of 8"),
        (replace(fused(PARAMS, norm=True), k_norm=(1.0,)), False, "64 weights each"),
        (fused(PARAMS, 66), False, "not 66 values"),
    ],
)
def test_unsupported_layers(params, fp8, message):
    with pytest.raises(ClikartError, match=message):
        check_supported(params, fp8=fp8)


def test_a_cache_on_the_cpu():
    with pytest.raises(ClikartError, match="on a GPU"):
        Problem(PARAMS, [1], [1]).attention(KernelAttention)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pool: pool.bfloat16(), "holds torch.bfloat16"),
        (lambda pool: pool[:, :1], "its cache 1 of 64"),
        (lambda pool: pool[:, :, ::2], "contiguous blocks"),
    ],
)
def test_a_pool_that_does_not_suit_the_layer(change, message):
    (pool,) = Problem(PARAMS, [1], [1]).pools
    pool = replace(pool, keys=change(pool.keys), values=change(pool.values))
    with pytest.raises(ClikartError, match=message):
        ShimAttention([PARAMS], [pool], dtype=torch.float16, max_tokens=4)


def test_tensors_that_do_not_suit_the_plan():
    problem = Problem(PARAMS, [1, 0], [1, 3])
    attention = problem.attention(ShimAttention)
    q, k, v, out = problem.q, problem.k, problem.v, torch.empty_like(problem.q)
    for tensors, message in [
        ((q[:2], k[:2], v[:2], out[:2]), "has 4 tokens"),
        ((q, q[:, :2], v, out), "needs k contiguous"),
        ((q, k, v.bfloat16(), out), "needs v"),
        ((q, k, v, out[:3]), "needs out"),
    ]:
        with pytest.raises(ClikartError, match=message):
            attention.run(0, *tensors)
    with pytest.raises(ClikartError, match="limit is 4"):
        attention.plan(Problem(PARAMS, [1, 0], [2, 3]).step)
    assert attention.launcher.counts.launches == 0
