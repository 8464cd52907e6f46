"""Cross-attention on a real `KVCache`: the reference and the kernels, against PyTorch's own."""

from functools import partial

import pytest
import torch

from clikart_plugins.ops.attention.cpu import CpuAttention
from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.ops.attention.params import CrossAttention
from clikart_plugins.ops.attention.reference import ReferenceAttention, plain_attention
from clikart_trt import KVCache
from tests.shim import CapturingLauncher
from tests.support.attention_problem import layer

CROSS = CrossAttention(heads=6, kv_heads=2, head_dim=64, scale=0.2, encoder_len=700)
LENGTHS = [700, 1, 37]


class Model:
    """Three sequences, and three forks of the first, which the planner then reads once."""

    def __init__(self, make, device, layout="paged", dtype=torch.float16):
        torch.manual_seed(0)
        specs = [op.state(layout) for op in (layer(6, 2, 64), CROSS)]
        self.cache = KVCache(specs, 8, 256, device=device, dtype=dtype)
        self.cache.pools[1].keys.fill_(torch.nan)
        self.cache.pools[1].values.fill_(torch.nan)
        self.attention = make([CROSS], self.cache.pools[1:], dtype=dtype, max_tokens=256)
        self.keys = {}
        for length in LENGTHS:
            k, v = torch.randn(2, 1, 2, length, 64).to(dtype)
            self.keys[self.cache.add_sequence(encoder={"cross.0.key": k, "cross.0.value": v})] = (
                k,
                v,
            )
        self.keys |= {self.cache.fork(0): self.keys[0] for _ in range(3)}
        self.q = torch.randn(160, 6, 64).to(device, dtype)
        self.out = torch.full_like(self.q, torch.nan)

    def plan(self, handles, counts):
        self.q.normal_()
        self.attention.plan(self.cache.prepare_step(handles, counts))

    def assert_right(self, handles, counts):
        q, out = (t.float().cpu() for t in (self.q, self.out))
        assert not out[sum(counts) :].any()
        chunks = (t[: sum(counts)].split(counts) for t in (q, out))
        attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
        for handle, own, got in zip(handles, *chunks, strict=True):
            k, v = (t[0].float() for t in self.keys[handle])
            expected = attend(own.swapaxes(0, 1), k, v, scale=0.2).swapaxes(0, 1)
            torch.testing.assert_close(got, expected, atol=3e-3, rtol=2e-3)
            defined = plain_attention(CROSS, own, k.swapaxes(0, 1), v.swapaxes(0, 1))
            torch.testing.assert_close(defined, expected)


# More queries than keys, tiles of every height, and the same decode step twice.
STEPS = [([0, 1, 2], [4, 50, 70]), *[([0, 1, 2, 3, 4, 5], [1] * 6)] * 2]
STEPS += [([5, 2, 4, 0, 3, 1], [1] * 6), ([3, 0, 4, 5, 2], [1, 1, 1, 1, 9]), ([2], [1])]


def assert_steps_are_right(model):
    for handles, counts in STEPS:
        model.plan(handles, counts)
        model.attention.run(0, model.q, model.out)
        model.assert_right(handles, counts)


@pytest.mark.parametrize("layout", ["paged", "continuous"])
def test_the_kernel_sees_all_of_each_sequence_s_own_encoder(machine, layout):
    assert_steps_are_right(Model(machine.attention, machine.device, layout))


@pytest.mark.parametrize("layout", ["paged", "continuous"])
@pytest.mark.parametrize(
    ("make", "dtype"), [(CpuAttention, torch.float32), (ReferenceAttention, torch.float16)]
)
def test_so_does_the_cpu(layout, make, dtype):
    assert_steps_are_right(Model(make, "cpu", layout, dtype))


def test_one_frozen_launch_serves_every_step():
    launcher = CapturingLauncher()
    model = Model(partial(KernelAttention, launcher=launcher), "cpu")
    graph = launcher.graph = []
    model.attention.run(0, model.q, model.out)
    (launch,) = graph
    for handles, counts in STEPS:
        model.plan(handles, counts)
        launch()
        model.assert_right(handles, counts)


@pytest.mark.gpu
def test_one_graph_replays_every_step():
    with torch.cuda.stream(torch.cuda.Stream()):
        model, graph = Model(KernelAttention, "cuda"), torch.cuda.CUDAGraph()
        model.attention.run(0, model.q, model.out)
        with torch.cuda.graph(graph):
            model.attention.run(0, model.q, model.out)
        for handles, counts in STEPS:
            model.plan(handles, counts)
            graph.replay()
            model.assert_right(handles, counts)
