"""A bundle proves itself where it runs, and its files stay the ones that were checked."""

import json
import shutil

import numpy as np
import pytest
import torch

from clikart_builder import build
from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_trt import ClikartError, KVSpecOptions, Runtime
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.engines import load_engines
from clikart_trt.bundle import Bundle, BundleWriter
from clikart_trt.check import first_load
from clikart_trt.check.first_load import CheckError
from tests.shim import ShimAttention
from tests.support import cli, double
from tests.support.double import memory
from tests.support.models import once, tiny_bundle, tiny_model

DEEP = {"num_hidden_layers": 3}
KV = KVSpecOptions(batch=3, past_len_opt=16, past_len_max=95)


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    remembered = {}
    books = type("Books", (), {"read": remembered.get, "write": remembered.__setitem__})
    monkeypatch.setattr(first_load, "diskcache", books)
    return remembered


@pytest.fixture
def plans(monkeypatch):
    """Gives a bundle for the double, which then captures."""
    double.install(monkeypatch)
    memory.imitate_capture(monkeypatch)

    def make(piecewise=False, family="mistral", **options):
        options |= {"kv": KV, "max_tokens": 64, "backend": "tensorrt", "piecewise": piecewise}
        model = tiny_model(family, **DEEP)
        return once(
            f"{family}-plans",
            options,
            lambda out: build(model, out, verify=False, progress=False, **options),
        )

    return make


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_honest_rounding_passes_and_leaves_the_cache_empty(plans, dtype, kv_dtype):
    stats = Runtime.load(plans(dtype=dtype), kv_dtype=kv_dtype).cache.stats()
    assert (stats.sequences, stats.used_bytes, stats.cached_bytes, stats.peak_bytes) == (0,) * 4
    assert stats.prefix_queries == 0


def test_it_is_remembered_for_one_device_and_cache_type(plans, monkeypatch, nothing_remembered):
    bundle, runs, real = plans(), [], first_load.Probe.read
    monkeypatch.setattr(first_load.Probe, "read", lambda path: runs.append(1) or real(path))
    for options in ({}, {}, {"check": False, "kv_dtype": "fp8"}):
        Runtime.load(bundle, **options)
    assert len(runs) == 1
    Runtime.load(bundle, kv_dtype="fp8")
    monkeypatch.setattr(host, "driver_version", lambda: 13020)
    Runtime.load(bundle)
    assert len(runs) == 3


@pytest.mark.parametrize("piecewise", [False, True])
def test_a_wrong_kernel_is_caught_at_its_layer(plans, monkeypatch, piecewise, nothing_remembered):
    bundle, real = plans(piecewise), KernelAttention.enqueue

    def enqueue(self, layer, tokens, q, k, v, *rest):
        self._layers[1].args.scale = 1.2 * 32**-0.5
        real(self, layer, tokens, q, k, v, *rest)

    monkeypatch.setattr(ShimAttention, "enqueue", enqueue)
    with pytest.raises(CheckError, match="Layer 1 is the first to diverge"):
        Runtime.load(bundle)
    assert not nothing_remembered
    assert "--no-check" in cli.refusal("generate", bundle, "--token-ids", "5", "--max-tokens", 1)
    assert not cli.run(
        "generate", bundle, "--token-ids", "5", "--max-tokens", 1, "--no-check"
    ).status


def test_a_wrong_replay_is_caught(plans, monkeypatch):
    bundle, real = plans(), memory.ImitatedGraph.replay

    def replay(graph):
        if graph.replays < 1:  # Later replays leave the logits of an earlier step.
            real(graph)

    monkeypatch.setattr(memory.ImitatedGraph, "replay", replay)
    with pytest.raises(CheckError, match="does not give its source's answer"):
        Runtime.load(bundle)
    Runtime.load(bundle, cuda_graphs=False)


def resealed(path, target, change):
    with BundleWriter(target) as writer:
        shutil.copytree(path, writer.folder, dirs_exist_ok=True)
        change(writer.folder / "tensorrt")
        return writer.seal(Bundle.open(path).manifest)


def test_swapped_plans_are_caught(plans, tmp_path):
    def swap(folder):
        (folder / "001.plan").rename(folder / "spare")
        (folder / "002.plan").rename(folder / "001.plan")
        (folder / "spare").rename(folder / "002.plan")

    with pytest.raises(ClikartError, match="not in the order of its program"):
        Runtime.load(resealed(plans(True), tmp_path / "swapped", swap))

    other = build(
        tiny_model("mistral", **DEEP, rms_norm_eps=0.5),
        tmp_path / "other",
        **{"kv": KV, "max_tokens": 64, "backend": "tensorrt", "piecewise": True},
        verify=False,
        progress=False,
    )
    foreign = other.path / "tensorrt/002.plan"
    mixed = resealed(plans(True), tmp_path / "mixed", lambda folder: shutil.copy(foreign, folder))
    with pytest.raises(CheckError, match="Layer 1 is the first to diverge"):
        Runtime.load(mixed)


def test_a_plugin_outside_the_runtime_fails(plans, capsys):
    bundle = Bundle.open(plans())
    (engine,) = load_engines(bundle, "tensorrt", "cpu").values()
    shapes = {name: shape.min for name, shape in bundle.manifest.profiles[0].inputs.items()}
    tensors = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in shapes.items()}
    tensors["embeddings"] = tensors["embeddings"].float()
    context = engine.context(0, allocate=lambda name, shape, dtype: torch.empty(shape, dtype=dtype))
    with pytest.raises(ClikartError, match="could not run the engine"):
        context.run(tensors)
    assert "clikart_trt.Runtime" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"num_blocks": 1}, {"num_blocks": 4}, {"kv_dtype": "bfloat16"}]
)
def test_small_and_coarse_caches_pass_on_the_cpu(options, nothing_remembered):
    Runtime.load(tiny_bundle("gemma2"), **options)
    assert len(nothing_remembered) == 1


def test_a_graph_that_rounds_badly_is_not_built(tmp_path, monkeypatch):
    double.install(monkeypatch)
    from clikart_builder.targets import artifacts

    def convert(*arguments, real=artifacts.convert):
        converted = real(*arguments)
        next(n for n in converted.model.graph if n.op_type == "Sigmoid").op_type = "Exp"
        return converted

    monkeypatch.setattr(artifacts, "convert", convert)
    with pytest.raises(ClikartError, match="With its products in float16, the model's logits"):
        build(tiny_model(), tmp_path / "b", kv=KV, backend="tensorrt", verify=False, progress=False)


def test_the_tolerance_is_the_bundles_own(plans):
    half, brain = (
        Bundle.open(plans(dtype=dtype)).manifest.artifacts["tensorrt"].rounding
        for dtype in ("auto", "bfloat16")
    )
    # bfloat16 has three bits fewer.
    assert 0 < half.typical <= half.largest < 0.01
    assert 4 < brain.typical / half.typical < 16


def test_an_edited_manifest_is_refused_and_a_reformatted_one_is_not(tmp_path):
    path = shutil.copytree(tiny_bundle("gemma2"), tmp_path / "b") / "manifest.json"
    text = path.read_text()
    path.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(json.loads(text), indent=4).replace("\n", "\r\n").encode()
    )
    Bundle.open(path.parent)
    for old, new in (('"window": 24', '"window": 14'), ('"checksum": "', '"checksum": "0')):
        path.write_text(text.replace(old, new))
        with pytest.raises(ClikartError, match="checksum is wrong"):
            Bundle.open(path.parent)


def test_files_overwritten_under_a_runtime_give_the_old_model_or_an_error(tmp_path):
    live = shutil.copytree(tiny_bundle(), tmp_path / "live")
    runtime, opened = Runtime.load(live), Bundle.open(live)
    opened.check()
    before = runtime.step([runtime.cache.add_sequence()], [[5, 6, 7]])
    for path in (path for path in live.rglob("*") if path.is_file()):
        path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))
    assert runtime.step([runtime.cache.add_sequence()], [[5, 6, 7]]).equal(before)
    for late in (lambda: runtime.tokenizer, lambda: Runtime.load(opened)):
        with pytest.raises(ClikartError, match="is damaged"):
            late()


def test_following_the_config_changes_the_fingerprint(tmp_path):
    source = shutil.copytree(tiny_model(), tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"attn_logit_softcapping": 2.0}
    (source / "config.json").write_text(json.dumps(config))
    options = {"kv": KV, "backend": "onnxruntime", "progress": False}
    graph, amended = (
        Runtime.load(build(source, tmp_path / follow, follow=follow, **options))
        for follow in ("graph", "config")
    )
    handle = graph.cache.add_sequence()
    graph.step([handle], [[5, 6, 7]])
    graph.cache.save(handle, tmp_path / "saved")
    with pytest.raises(ClikartError, match="another model"):
        amended.cache.load(tmp_path / "saved")
