"""What plans cost, from real TensorRT-RTX builds and on the test double."""

import os

import pytest
from safetensors.numpy import load_file

from benchmarks.launches import step_launches
from clikart_builder.targets import plans as plans_module
from clikart_builder.targets.cost import BuildLog, PlanCost, check_scratch, total_cost
from clikart_builder.targets.workers import Workers
from clikart_trt import ClikartError
from clikart_trt.backends import host
from clikart_trt.bundle import Bundle
from clikart_trt.bundle.formats import read_manifest
from clikart_trt.bundle.manifest import Cost
from clikart_trt.specs import Profile
from tests.builder.test_engines import RELU, graph, plans
from tests.builder.test_forms import built
from tests.runtime.test_bundle import VERSION_1
from tests.support import double, toy
from tests.support.models import TINY_KV, tiny_bundle, tiny_model

GIB = 1 << 30


def profiles(tokens, batch=8):
    return [
        Profile("prefill", {"tokens": (1, batch, tokens)}, {}),
        Profile("decode", {"tokens": (1, batch, batch)}, {}),
    ]


def products(count):
    """A chain that takes one kernel for each link."""
    links = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(count))
    ends = f"(float[tokens, 64] x0, float[64, 64] w) => (float[tokens, 64] x{count})"
    return f"g{count} {ends} {{ {links} }}"


# A matrix of 64 MiB for each token, as where experts are gathered.
GATHERED = """
big (float[tokens, 1, 4096] x, float[4, 4096, 4096] w, int32[tokens] i)
    => (float[tokens, 1, 4096] y) {
    chosen = Gather(w, i)
    y = MatMul(x, chosen)
}"""


@pytest.mark.rtx
class TestRealRtx:
    def test_a_bundle_weighs_what_its_checkpoint_does_in_16_bits(self):
        artifact = Bundle.open(tiny_bundle(backend=host.RTX)).manifest.artifacts[host.RTX]
        weights = load_file(tiny_model() / "model.safetensors").values()
        assert artifact.cost.weight_bytes == pytest.approx(
            2 * sum(w.size for w in weights), rel=0.02
        )
        # A Llama layer takes 7 kernels and attention. The embedding and the head take a few more.
        assert 2 * 8 < artifact.cost.kernels_per_step <= 2 * 8 + 5
        assert artifact.gpu is None

    def test_the_q_and_k_norms_take_no_launch(self):
        assert step_launches(tiny_model("qwen3"), kv=TINY_KV) <= 2 * 8 + 5

    def test_builds_side_by_side_each_get_their_own_figures(self, tmp_path, monkeypatch):
        monkeypatch.setattr(plans_module, "PIECES_PER_BUILD", 1)
        counts, costs = [1, 5, 2, 7, 3, 1, 6, 4], []
        graphs = [graph(tmp_path, products(count))[0] for count in counts]
        plans(tmp_path, graphs, profiles=profiles(64), on_plan=costs.append)
        assert [cost.kernels for cost in costs] == [(count, count) for count in counts]

    def test_a_worker_that_refuses_or_dies_is_reported(self, tmp_path, monkeypatch):
        monkeypatch.setattr(plans_module, "PIECES_PER_BUILD", 1)
        with pytest.raises(ClikartError, match="no range applies"):
            plans(tmp_path, graph(tmp_path, RELU), profiles=[Profile("decode", {}, {})])
        with Workers(1) as workers, pytest.raises(ClikartError, match="status 3"):
            workers.call(os._exit, 3)

    def test_scratch_that_fits_no_gpu_stops_the_build_and_the_advice_works(self, tmp_path):
        graphs = graph(tmp_path, GATHERED) + graph(tmp_path, RELU)
        advice = r"step of 770 tokens needs 51\.7 GB of scratch.*--max-tokens to 64 or less"
        with pytest.raises(ClikartError, match=advice):
            plans(tmp_path, graphs, profiles=profiles(770))
        assert not (tmp_path / host.RTX / "001.plan").exists()
        assert plans(tmp_path, graphs, profiles=profiles(64))


def test_kernels_are_counted_by_profile():
    log = BuildLog()
    for total in ("Activation Memory: 70", "Activation Memory: 9", "Weights Memory: 5"):
        log.read(f"Total {total} bytes")
    assert log.cost(2) is None
    layers = [
        ("a_myl0_0", "shape_call", ""),
        ("b_myl0_1", "gemm", "x"),
        ("attention", "PluginV3", "q"),
        ("c_myl1_0", "kgen", "out"),
        ("iota_myl2_0", "kgen", ""),
        ("d_myl2_1", "gemm", "x [profile 1]"),
        ("copy [profile 1]", "NoOp", ""),
    ]
    lines = [f"Name: {n}, LayerType: {kind}, Inputs: [ {{ Name: {x} }}]" for n, kind, x in layers]
    log.read("\n".join(["Layers:", *lines]))
    assert log.cost(2) == PlanCost(5, (70, 9), (3, 2))


def test_pieces_add_up_but_share_their_scratch():
    pieces = [
        PlanCost(10, (70, 9), (9, 4)),
        PlanCost(20, (5, 80), (9, 5)),
        PlanCost(1, (1, 1), (9, 1)),
    ]
    cost = total_cost(pieces, profiles(64), toy.LAYERS)
    assert cost == Cost(weight_bytes=31, scratch_bytes=80, kernels_per_step=10 + len(toy.LAYERS))
    assert total_cost([*pieces, None], profiles(64), toy.LAYERS) is None


def test_a_bundle_of_format_1_has_no_cost():
    artifacts = read_manifest(VERSION_1.read_bytes()).artifacts
    assert {artifact.cost for artifact in artifacts.values()} == {None}


def test_a_plugin_is_counted_once():
    assert total_cost([PlanCost(1, (1, 1), (9, 7))], profiles(64), toy.LAYERS).kernels_per_step == 7


@pytest.mark.parametrize(
    ("backend", "memory", "refusal"),
    [
        (host.TENSORRT, 24, r"Test double \(sm_89\) has 25.8 GB"),
        (host.TENSORRT, 80, None),
        (host.RTX, 24, "largest GeForce RTX card has 34.4 GB"),
        (host.RTX, 96, None),
    ],
)
def test_the_limit_follows_the_gpus_that_a_plan_is_for(monkeypatch, backend, memory, refusal):
    monkeypatch.setattr(double, "GPU", double.GPU._replace(memory_bytes=memory * GIB))
    double.pretend_host(monkeypatch, 89, host.BACKENDS)
    plan = PlanCost(0, (40 * GIB, GIB), (1, 1))
    if refusal:
        with pytest.raises(ClikartError, match=refusal):
            check_scratch(plan, profiles(2048), backend)
    else:
        assert check_scratch(plan, profiles(2048), backend) is None


@pytest.mark.parametrize(("layout", "flag"), [("paged", "--max-tokens"), ("concat", "--past-len")])
def test_a_refused_build_writes_nothing(tmp_path, monkeypatch, layout, flag):
    monkeypatch.setattr(double, "GPU", double.GPU._replace(memory_bytes=1000))
    double.install(monkeypatch)
    with pytest.raises(ClikartError, match=f"scratch memory on tensorrt.*Lower .*{flag}"):
        built(tiny_model(), tmp_path, backend=host.TENSORRT, layout=layout)
    assert not list(tmp_path.iterdir())
