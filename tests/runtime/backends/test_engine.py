"""`ConcatEngine` on single graphs."""

from dataclasses import replace

import onnx
import pytest
import torch

from clikart_builder.targets.plans import build_plans
from clikart_trt import ClikartError
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.concat import ConcatEngine
from clikart_trt.bundle import BundleWriter
from clikart_trt.bundle.manifest import Manifest
from clikart_trt.bundle.program import Program
from clikart_trt.bundle.signature import Signature
from clikart_trt.specs import Limits, Profile, ShapeProfile
from tests.support import toy
from tests.support.double import memory
from tests.support.double import runtime as double_runtime

pytestmark = pytest.mark.usefixtures("on_double")
GROW = """
g (float[past] old, float[new] added, int64 scale) => (float[total] all) {
    factor = Cast<to = 1>(scale)
    scaled = Mul(added, factor)
    all = Concat<axis = 0>(old, scaled)
}"""
SCATTER = """
g (float[1, 1, 4, 1] cache, float[1, 1, new, 1] added, int64[1] at) => (float[1, 1, 4, 1] all) {
    all = TensorScatter(cache, added, at)
}"""


def bundle(folder, text, backend=host.TENSORRT, damage=lambda plan: plan):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> {text}')
    onnx.save(model, folder / "model.onnx")
    shapes = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in model.graph.input
    }
    profiles = []
    for kind, new in (("prefill", (1, 2, 4)), ("decode", (1, 1, 1))):
        dims = {"batch": (1, 1, 1), "past": (0, 4, 8), "new": new}
        inputs = {name: ShapeProfile.of(shape, dims) for name, shape in shapes.items()}
        profiles.append(Profile(kind, dims, inputs, {"scale": (1, 2, 3), "at": (0, 1, 3)}))
    with BundleWriter(folder / "bundle") as writer:
        files = build_plans([folder / "model.onnx"], profiles, backend, writer.folder)
        artifact = toy.plan_artifact(backend, Program((), (), tuple(files)), "float32")
        plan = writer.folder / artifact.files[0]
        plan.write_bytes(damage(plan.read_bytes()))
        manifest = Manifest(
            source="model.onnx",
            fingerprint="",
            layout="concat",
            kv=(),
            limits=Limits(max_sequences=1, max_seq_len=9, max_tokens=4),
            profiles=tuple(profiles),
            signature=Signature(inputs=(), logits="all", vocab=1),
            ops=(),
            artifacts={},
        )
        return writer.seal(replace(manifest, artifacts={backend: artifact}))


def load(bundle, backend=host.TENSORRT):
    return ConcatEngine(bundle, backend, torch.device("cpu"), capture=True)


def run(engine, tensors, repeats=False):
    sizes = {"past": len(tensors.get("old", ())), "new": tensors["added"].numel()}
    engine.run(dict(tensors), sizes, repeats)


@pytest.fixture
def engine(tmp_path):
    return load(bundle(tmp_path, GROW))


def step(past=2, new=1, scale=1):
    return {
        "old": torch.arange(float(past)),
        "added": torch.ones(new),
        "scale": torch.tensor(scale),
        "all": torch.empty(past + new),
    }


@pytest.mark.parametrize("backend", [host.TENSORRT, host.RTX])
def test_steps_with_an_empty_past_and_a_shape_input(tmp_path, backend):
    engine = load(bundle(tmp_path, GROW, backend), backend)
    assert engine.on_host == {"scale"}
    for past, new, scale in ((0, 3, 1), (3, 1, 2), (4, 1, 3), (5, 2, 2)):
        tensors = step(past, new, scale)
        run(engine, tensors | {"unused": torch.zeros(1)})
        assert tensors["all"].tolist() == [*range(past), *[scale] * new]
    assert sorted(engine._by_profile) == [0, 1]


def test_a_binding_is_replayed_and_a_new_host_value_is_not(tmp_path, monkeypatch):
    memory.imitate_capture(monkeypatch)
    monkeypatch.setattr("clikart_trt.backends.tensorrt.concat.MOST_GRAPHS", 2)
    monkeypatch.setattr(double_runtime.IExecutionContext, "_can_capture", lambda self: True)
    engine, tensors = load(bundle(tmp_path, GROW)), step()
    for added, scale in enumerate([1, 1, 2, 1, 3, 1]):
        tensors["added"].fill_(added)
        run(engine, tensors | {"scale": torch.tensor(scale)}, repeats=True)
        assert tensors["all"].tolist() == [0, 1, added * scale]
    assert [graph.replays for graph in engine.graphs.graphs.values()] == [3, 0]


def test_only_what_changed_is_set_again(engine, monkeypatch):
    tensors, calls = step(), []
    run(engine, tensors)
    for method in ("set_input_shape", "set_tensor_address"):
        real = getattr(double_runtime.IExecutionContext, method)

        def spy(context, name, value, real=real):
            calls.append((real.__name__, name))
            return real(context, name, value)

        monkeypatch.setattr(double_runtime.IExecutionContext, method, spy)
    run(engine, tensors)
    run(engine, tensors | {"old": tensors["old"][:1], "all": tensors["all"][:2]})
    assert calls == [("set_input_shape", "old")]


def test_a_cache_that_tensorrt_updates_in_place_keeps_its_past(tmp_path):
    engine = load(bundle(tmp_path, SCATTER))
    cache, present = torch.arange(4.0).view(1, 1, 4, 1), torch.empty(1, 1, 4, 1)
    added = torch.full((1, 1, 1, 1), 9.0)
    run(engine, {"cache": cache, "added": added, "at": torch.tensor([2]), "all": present})
    assert present.flatten().tolist() == [0, 1, 9, 3]
    assert cache.flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (step(past=9), r"outside every profile.*takes past from 0 to 8, not 9"),
        (step(new=5), r"prefill profile 0 takes new from 1 to 4, not 5"),
        (step(scale=4), "values of scale are outside"),
        (step() | {"all": torch.empty(2)}, r"writes all at shape \(3,\), not \(2,\)"),
        (step() | {"old": torch.zeros(2).half()}, "takes old as a contiguous torch.float32"),
        (step() | {"old": torch.zeros(4)[::2]}, r"takes old .* with strides \(2,\)"),
        (step() | {"old": torch.zeros(3)[1:]}, "could not bind old: .*aligned to 256"),
    ],
)
def test_a_bad_step_is_refused_and_the_next_one_runs(engine, tensors, cause):
    with pytest.raises(ClikartError, match=cause):
        run(engine, tensors)
    good = step()
    run(engine, good)
    assert good["all"].tolist() == [0, 1, 1]


def test_a_plan_that_does_not_load_gets_the_command_that_rebuilds_it(tmp_path):
    foreign = bundle(tmp_path, GROW, damage=lambda plan: plan[1:])
    with pytest.raises(ClikartError, match=r"could not load .*not a plan.*clikart-trt build model"):
        load(foreign)


def test_a_plan_with_one_of_nvidias_own_plugins_loads(tmp_path):
    text = """
    g (float[past] old, int64[new] at, float[new] added) => (float[past] all) {
        all = ScatterElements<reduction = "add">(old, at, added)
    }"""
    engine = load(bundle(tmp_path, text))
    tensors = step(past=2, new=3) | {"at": torch.tensor([1, 0, 1]), "all": torch.empty(2)}
    run(engine, tensors)
    assert tensors["all"].tolist() == [1, 3]
