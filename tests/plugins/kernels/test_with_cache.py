"""The kernels on a real `KVCache`, step after step, and in CUDA graphs."""

from functools import partial

import pytest
import torch

from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.ops.attention.params import SharedAttention
from clikart_plugins.ops.attention.reference import ReferenceAttention
from clikart_trt import KVCache
from tests.shim import CapturingLauncher
from tests.support.attention_problem import layer

LAYERS = [layer(6, 2, 64), layer(6, 2, 64, window=40), layer(4, 1, 128), layer(6, 2, 64)]
LAYERS += [layer(6, 2, 64, window=27, chunked=True), layer(5, 1, 576, latent=True)]
LAYERS += [SharedAttention(heads=4, kv_heads=2, head_dim=64, scale=0.2, window=40, source=1)]
LAYOUTS = ["paged", "paged", "continuous", "paged", "paged", "paged"]


class Model:
    def __init__(self, make, device):
        specs = [p.state(layout) for p, layout in zip(LAYERS[:-1], LAYOUTS, strict=True)]
        self.cache = KVCache(
            specs, max_sequences=8, max_seq_len=640, device=device, dtype=torch.float16
        )
        for pool in self.cache.pools:
            pool.keys.fill_(torch.nan)
            pool.values.fill_(torch.nan)
        pools = [*self.cache.pools, self.cache.pools[LAYERS[-1].source]]
        self.attention = make(LAYERS, pools, dtype=torch.float16, max_tokens=512)

    def plan(self, handles, counts):
        step = self.cache.prepare_step(handles, counts)
        self.attention.plan(step)
        return step

    def run(self, inputs):
        outputs = [torch.full_like(q, torch.nan) for q, *_ in inputs]
        for index, tensors in enumerate(inputs):
            self.attention.run(index, *tensors, outputs[index])
        return outputs


def random_inputs(tokens, device):
    return [
        [
            torch.randn(tokens, *sizes, dtype=torch.float16, device=device)
            for sizes in [(p.heads, p.head_dim)] + [(p.kv_heads, p.stored_dim)] * len(p.stored)
        ]
        for p in LAYERS
    ]


def assert_alike(ours, theirs):
    # The reference attends in float32, so the two differ by our weights' rounding and the output's.
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


def prefill_and_fork(models, device):
    """Returns five forks of one prompt, and another sequence."""
    (first, other), _ = ([m.cache.add_sequence() for _ in range(2)] for m in models)
    for counts in ([250, 3], [77, 1]):
        inputs = random_inputs(sum(counts), device)
        for model in models:
            model.plan([first, other], counts)
        assert_alike(*(model.run(inputs) for model in models))
    forks, _ = ([m.cache.fork(first) for _ in range(4)] for m in models)
    return [first, *forks, other]


def test_mixed_layouts_forks_and_released_windows_match_the_reference(machine):
    torch.manual_seed(0)
    models = [Model(make, machine.device) for make in (machine.attention, ReferenceAttention)]
    handles = prefill_and_fork(models, machine.device)
    for counts in ([1] * 6, [1, 1, 1, 1, 1, 20], [1] * 6):
        inputs = random_inputs(sum(counts) + 2, machine.device)
        steps = [model.plan(handles, counts) for model in models]
        assert steps[0].for_layer(1).kv_position_offset is not None
        assert_alike(*(model.run(inputs) for model in models))


@pytest.mark.gpu
def test_a_graph_captured_with_no_step_replays_any_decode():
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        ours, reference = models = [Model(m, "cuda") for m in (KernelAttention, ReferenceAttention)]
        inputs, graph = random_inputs(8, "cuda"), torch.cuda.CUDAGraph()
        ours.run(inputs)
        with torch.cuda.graph(graph):
            outputs = ours.run(inputs)

        handles = prefill_and_fork(models, "cuda")
        for batch in [6, 1, 3, 6, 6] * 6:
            for tensor in (tensor for tensors in inputs for tensor in tensors):
                tensor.normal_()
            for model in models:
                model.plan(handles[-batch:], [1] * batch)
            graph.replay()
            assert_alike(outputs, reference.run(inputs))


def test_launches_frozen_with_no_step_serve_any_decode():
    torch.manual_seed(0)
    launcher = CapturingLauncher()
    makers = (partial(KernelAttention, launcher=launcher), ReferenceAttention)
    ours, reference = models = [Model(make, "cpu") for make in makers]
    inputs = random_inputs(8, "cpu")
    graph = launcher.graph = []
    outputs = ours.run(inputs)
    launcher.graph = None
    assert len(graph) == len(LAYERS)

    handles = prefill_and_fork(models, "cpu")
    for batch in (6, 2):
        for model in models:
            model.plan(handles[:batch], [1] * batch)
        for launch in graph:
            launch()
        assert_alike(outputs, reference.run(inputs))
