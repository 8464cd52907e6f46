"""Exported models, through `build` and `Runtime` on each TensorRT backend."""

import pytest

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime
from clikart_trt.backends import host
from tests.support import double
from tests.support.double import memory
from tests.support.models import tiny_model

KV = KVSpecOptions(batch=3, past_len_opt=16, past_len_max=63)
STEPS = [[[5, 9, 200, 31, 77], [8], list(range(40, 70))], [[3], [4], [5]], *[[[6], [7], [8]]] * 4]
CASES = [
    (host.TENSORRT, "gemma2", "paged"),
    (host.TENSORRT, "bloom", "continuous"),
    (host.TENSORRT, "llama", "concat"),
    (host.RTX, "llama", "paged"),
    (host.RTX, "gemma2", "concat"),
    (host.TENSORRT, "gemma4_text", "paged"),
    (host.RTX, "gemma4_text", "paged"),
    (host.TENSORRT, "deepseek_v3", "paged"),
    (host.RTX, "llama4_text", "paged"),
]


def assert_equals_the_cpu(folder, backend, family, layout, *, verify, cuda_graphs):
    options = {"kv": KV, "layout": layout, "verify": verify, "progress": False}
    bundle = build(tiny_model(family), folder / "out", backend=f"{backend},{host.CPU}", **options)
    runtimes = Runtime.load(bundle, cuda_graphs=cuda_graphs), Runtime.load(bundle, backend=host.CPU)
    assert runtimes[0].backend_name == backend
    handles = [[each.cache.add_sequence() for _ in STEPS[0]] for each in runtimes]
    for tokens in STEPS:
        got, wanted = (
            each.step(h, tokens).cpu() for each, h in zip(runtimes, handles, strict=True)
        )
        # Float16 products and keys against float32 ones.
        assert (got - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize(("backend", "family", "layout"), CASES)
def test_on_the_double(tmp_path, on_double, backend, family, layout):
    assert_equals_the_cpu(tmp_path, backend, family, layout, verify=True, cuda_graphs=False)


@pytest.mark.parametrize("backend", [host.TENSORRT, host.RTX])
def test_concat_decodes_replay_a_graph(tmp_path, on_double, monkeypatch, backend):
    memory.imitate_capture(monkeypatch)
    replays = []
    real = memory.ImitatedGraph.replay
    monkeypatch.setattr(memory.ImitatedGraph, "replay", lambda graph: replays.append(real(graph)))
    assert_equals_the_cpu(tmp_path, backend, "gemma2", "concat", verify=False, cuda_graphs=True)
    assert len(replays) >= 2


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "family", "layout"), [CASES[0], CASES[2], *CASES[-2:]])
def test_on_the_double_with_real_kernels(tmp_path, monkeypatch, backend, family, layout):
    """Its dense layers run on the host, which no graph can capture."""
    double.install(monkeypatch, device="cuda")
    assert_equals_the_cpu(tmp_path, backend, family, layout, verify=False, cuda_graphs=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        pytest.param(*case, marks=pytest.mark.rtx if case[0] == host.RTX else pytest.mark.tensorrt)
        for case in CASES
    ],
)
def test_on_real_tensorrt(tmp_path, backend, family, layout):
    if obstacle := host.obstacle(backend):
        pytest.skip(obstacle)
    assert_equals_the_cpu(tmp_path, backend, family, layout, verify=True, cuda_graphs=True)
