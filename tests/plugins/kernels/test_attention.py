"""The kernels against PyTorch. The same cases run on the host shim and on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from clikart_plugins.cuda.targets import TARGETS
from clikart_plugins.ops.attention.kernel import KernelAttention
from tests.shim import ShimAttention
from tests.support.attention_problem import Problem, fused, layer

BF16 = torch.bfloat16
SLOPES = tuple(2.0**-i for i in range(1, 7))
SINKS = (-30.0, -1.0, 0.5, 2.0, 6.0, 200.0)

DECODE = {"past": [0, 15, 16, 700, 5, 63, 64, 129], "new": [1, 1, 1, 1, 0, 1, 1, 1], "padding": 2}
MIXED = {"past": [0, 333, 40, 9, 130, 0], "new": [70, 1, 0, 3, 13, 1], "padding": 3}

# Each variant costs a compilation, so cases that differ only at run time share theirs.
LAYERS = {
    "gqa-128": (layer(8, 2, 128), {}),
    "gqa-128-fp8-bf16": (layer(8, 2, 128), {"fp8": True, "dtype": BF16}),
    "gqa-64": (layer(9, 3, 64), {}),
    "mha": (layer(4, 4, 64), {}),
    "mqa": (layer(20, 1, 64), {}),
    "continuous": (layer(6, 2, 64), {"page_size": None}),
    "continuous-window": (layer(6, 2, 64, window=50), {"page_size": None}),
    "pages-of-48": (layer(6, 2, 64), {"page_size": 48}),
    "window": (layer(6, 2, 64, window=37), {}),
    "window-of-1": (layer(2, 2, 64, window=1), {}),
    "long-window": (layer(6, 2, 64, window=300), {}),
    "sinks": (layer(6, 2, 64, sinks=SINKS), {}),
    "sharp": (layer(6, 2, 64, scale=2.0), {}),
    "32-alibi-pages-of-4": (layer(6, 6, 32, alibi_slopes=SLOPES), {"page_size": 4}),
    "80-fp8": (layer(4, 2, 80), {"fp8": True}),
    "72-bf16-pages-of-5": (layer(4, 2, 72), {"dtype": BF16, "page_size": 5}),
    "96-everything": (
        layer(6, 2, 96, scale=0.5, softcap=5.0, alibi_slopes=SLOPES, sinks=SINKS, window=200),
        {"dtype": BF16},
    ),
    "256-softcap": (layer(4, 2, 256, softcap=2.0), {}),
    "chunked": (layer(6, 2, 64, window=48, chunked=True), {}),
    "long-chunks": (layer(6, 2, 64, window=340, chunked=True), {}),
    "512": (layer(4, 1, 512), {"dtype": BF16}),
    "272-fp8-pages-of-5": (layer(4, 2, 272), {"fp8": True, "page_size": 5}),
    "latent-576": (layer(5, 1, 576, latent=True), {}),
    "latent-96-fp8": (layer(20, 1, 96, latent=True), {"fp8": True}),
    "in-place": (fused(layer(6, 2, 64), by_kv_head=True), {}),
    "rotary": (fused(layer(9, 3, 64), 64), {}),
    "rotary-mqa": (fused(layer(20, 1, 64), 64), {}),
    "rotary-continuous-window": (fused(layer(6, 2, 64, window=50), 64), {"page_size": None}),
    "norm-rotary-fp8": (fused(layer(8, 2, 128), 128, norm=True), {"fp8": True, "dtype": BF16}),
    "norm-partial-72": (fused(layer(4, 2, 72), 20, norm=True, by_kv_head=True), {"page_size": 5}),
    "interleaved-256": (fused(layer(4, 2, 256), 64, interleaved=True), {}),
}


def check(problem, make, **options):
    """The error may be twice PyTorch's own in that dtype, and only the new rows may change."""
    attention = problem.attention(make, **options)
    attention.workspace.fill_(torch.nan)
    out = problem.run(attention)

    exact, allowed = problem.exact_and_allowed_error()
    assert (out[: problem.tokens] - exact).abs().max() <= allowed
    assert not out[problem.tokens :].any()
    bits = torch.int8 if problem.fp8 else torch.int16
    found, expected = problem.arenas[0], problem.appended
    differs = found.view(bits) != expected.view(bits)
    if getattr(problem.params, "rotary_dim", 0):
        # Float32 sums in another order tip a few roundings of the new keys.
        new = problem.page[problem.is_new], 0, slice(None), problem.row[problem.is_new]
        ours, theirs = (
            arena.view(bits)[new].view(arena.dtype).float() for arena in (found, expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=torch.finfo(found.dtype).eps, atol=1e-6)
        assert differs[new].float().mean() < 0.01
        differs[new] = False
    assert not differs.any()
    assert not attention.counters.any()
    return attention, out


@pytest.mark.parametrize("step", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("name", LAYERS)
def test_matches_pytorch(machine, name, step):
    params, options = LAYERS[name]
    check(Problem(params, **step, **options, device=machine.device), machine.attention)


@pytest.mark.parametrize(("past", "new"), [(3000, 1), (900, 40), (0, 500)])
def test_one_long_sequence_is_split_and_merged_the_same_way_each_time(machine, past, new):
    problem = Problem(fused(layer(4, 1, 64), 64), [past], [new], device=machine.device)
    attention, first = check(problem, machine.attention)
    assert not attention.workspace.isnan().all()
    assert torch.equal(problem.run(attention), first)


@pytest.mark.parametrize(
    "name",
    ["gqa-64", "mqa", "norm-rotary-fp8", "32-alibi-pages-of-4", "sinks", "latent-576", "rotary"],
)
@pytest.mark.parametrize("neighbour", [1, 20], ids=["decode", "mixed"])
def test_shared_prefixes(machine, name, neighbour):
    """A prefix common to nine, longer ones under it, another group, and two that share nothing."""
    params, options = LAYERS[name]
    past = [800, 660, 640, 700, 650, 641, 400, 330, 272, 1100, 1057, 100, 500]
    shared = [(range(9), 272), (range(6), 640), ([9, 10], 1056)]
    new = [1] * 12 + [neighbour]
    problem = Problem(params, past, new, shared=shared, **options, device=machine.device)
    check(problem, machine.attention)


@pytest.mark.parametrize("step", [DECODE, MIXED], ids=["decode", "mixed"])
def test_a_pool_larger_than_4_gib(machine, step):
    """The pages lie far apart in memory that is otherwise untouched."""
    problem = Problem(layer(6, 2, 64), **step, device=machine.device)
    (near,), (pool,) = problem.arenas, problem.pools
    apart = near.new_empty(len(near), (5 << 29) // len(near) & -8)
    far = apart[:, : near[0].numel()].unflatten(1, near.shape[1:]).copy_(near)
    problem.arenas, problem.pools = [far], [replace(pool, keys=far[:, 0], values=far[:, 1])]
    check(problem, machine.attention)


def test_a_group_taller_than_a_tile(machine):
    problem = Problem(layer(130, 1, 64), [70, 3], [1, 1], device=machine.device)
    check(problem, machine.attention)


def test_scores_that_keep_rising(machine):
    """Each tile's maximum passes the last one's, by less than the lag and then by more."""
    problem = Problem(layer(2, 1, 64), [0], [400], device=machine.device)
    problem.q[..., 0] = 8
    problem.k[:, 0, 0] = (torch.arange(400) / 60) ** 2
    problem.appended[problem.page, 0, 0, problem.row] = problem.k[:, 0]
    check(problem, machine.attention)


@pytest.mark.parametrize(("head_dim", "dtype"), [(80, torch.float16), (128, BF16)])
def test_every_value_is_stored_as_torch_rounds_it_to_fp8_and_read_back(machine, head_dim, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[(values.abs() > 2**-20) & (values.abs() < 64)]
    tokens = -(-len(values) // head_dim)
    problem = Problem(
        layer(1, 1, head_dim, window=1), [0], [tokens], dtype=dtype, fp8=True, device=machine.device
    )
    problem.v.view(-1)[: len(values)] = values
    out = problem.run(problem.attention(machine.attention)).cpu()

    scale = problem.scales[1]
    stored = (problem.v.cpu().float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    found = problem.pools[0].values.view(torch.uint8)[problem.page, :, problem.row]
    assert torch.equal(found.cpu(), stored.view(torch.uint8))
    assert len(found.unique()) == 254  # all but the two NaNs
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(out.float(), stored.float() * scale, rtol=2 * step, atol=1e-7)


def test_an_empty_step_only_zeroes_the_output(machine):
    problem = Problem(layer(6, 2, 64), [5, 9], [0, 0], padding=4, device=machine.device)
    assert not problem.run(problem.attention(machine.attention)).any()
    assert torch.equal(problem.arenas[0].view(torch.uint8), problem.appended.view(torch.uint8))


@pytest.mark.parametrize("seed", range(6))
def test_random_steps(machine, seed):
    random = np.random.default_rng(seed)
    sequences = random.integers(2, 12)
    past = random.integers(0, 2 ** random.integers(1, 10, sequences))
    new = random.choice([1, 1, 1, 0, 2, 17, 45] if seed % 2 else [1, 1, 0], sequences)
    new[0] = 1
    params = layer(2 * int(random.integers(1, 9)), 2, 64, window=[None, 90, None][seed % 3])
    check(Problem(params, past, new, seed=seed, device=machine.device), machine.attention)


@pytest.mark.parametrize("step", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("name", ["gqa-128", "latent-576"])
def test_the_tiles_of_a_gpu_with_little_shared_memory(name, step):
    """Only two slots in the ring, and few rows."""
    target = TARGETS[86]._replace(multiprocessors=3)
    check(Problem(LAYERS[name][0], **step), ShimAttention, target=target)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [DECODE, MIXED], ids=["decode", "mixed"])
def test_a_cuda_graph_reads_the_product_and_the_angles_anew(step):
    problem = Problem(LAYERS["rotary"][0], **step, device="cuda")
    attention, first = check(problem, KernelAttention)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = problem.run(attention)
    for tensor in problem.inputs:
        tensor.mul_(0.5)
    graph.replay()
    assert torch.equal(out, problem.run(attention)) and not torch.equal(out, first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "gqa-128",
        "gqa-128-fp8-bf16",
        "256-softcap",
        "continuous",
        "512",
        "latent-576",
        "long-chunks",
        "rotary",
        "norm-rotary-fp8",
    ],
)
@pytest.mark.parametrize(
    ("past", "new"),
    [([100_000], [1]), ([0, 3000], [4096, 700]), (list(range(7, 7000, 35)), [1] * 200)],
    ids=["long", "prefill", "ragged"],
)
def test_steps_that_fill_the_gpu(name, past, new):
    """Repeated, because a missing fence shows only now and then."""
    params, options = LAYERS[name]
    problem = Problem(params, past, new, **options, device="cuda")
    attention, first = check(problem, KernelAttention)
    for _ in range(50):
        attention.workspace.fill_(torch.nan)
        assert torch.equal(problem.run(attention), first)
