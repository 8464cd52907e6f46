"""Decoders of a user's own: embeddings in, several heads or none, and a build of their own."""

import os
import re
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from clikart_builder import build, export
from clikart_builder.decoder.load import load_decoder
from clikart_builder.verification import verify
from clikart_trt import ClikartError, KVSpecOptions, Runtime, SamplingParams
from clikart_trt.backends import host
from clikart_trt.backends.onnxruntime import OnnxRuntimeBackend
from tests.support import cli, double
from tests.support.double import memory
from tests.support.models import once, tiny_checkpoint

ROOT = Path(__file__).parents[2]
SAMPLE = SimpleNamespace(**runpy.run_path(ROOT / "samples/feedback_loop.py"))
KV = KVSpecOptions(batch=3, past_len_opt=16, past_len_max=63)
QUIET = {"kv": KV, "progress": False}


class Ends(SAMPLE.FrameDecoder):
    """The sample's decoder with other outputs, which `ends` makes from its hidden states."""

    def __init__(self, ends):
        super().__init__()
        self.codes, self.ends = torch.nn.Linear(SAMPLE.HIDDEN, 40), ends
        self.norm.register_forward_hook(lambda module, inputs, x: setattr(self, "hidden", x))

    def forward(self, *inputs):
        _, _, *present = super().forward(*inputs)
        return *self.ends(self, self.hidden), *present


FORMS = {
    "headless": lambda m, x: [x],
    "heads": lambda m, x: [m.stop(x)[..., 0], x, m.predict(x).unflatten(2, (4, 6)), m.codes(x)],
    "last": lambda m, x: [x, m.codes(x[:, -1])],
    "sampled": lambda m, x: [m.codes(x).softmax(-1), m.codes(x), m.codes(x).argmax(-1)],
}


@cache
def own(form):
    """The module, and its ONNX file, whose outputs are named "a", "b" and so on."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Ends(FORMS[form]).eval().requires_grad_(False)
    names = list("abcd"[: len(model(torch.zeros(1, 1, 24), *SAMPLE.empty_past(1))) - 4])

    def make(folder):
        folder.mkdir()
        SAMPLE.export(model, folder / "model.onnx", names)

    return model, once(f"own-{form}", {}, make) / "model.onnx"


@pytest.mark.parametrize(
    ("form", "logits", "further", "new"),
    [
        ("headless", None, {"a": (64,)}, "new"),
        ("heads", "d", {"a": (), "c": (4, 6)}, "new"),
        ("last", "b", {}, 1),
        ("sampled", "b", {}, "new"),
    ],
)
def test_heads_are_told_from_hidden_states_by_dataflow(form, logits, further, new):
    signature = load_decoder(own(form)[1]).signature
    assert (signature.tokens.role, signature.tokens.dims) == ("embeddings", ("batch", new, 24))
    assert (signature.logits, {t.name: t.shape for t in signature.further}) == (logits, further)


@pytest.mark.parametrize("rows", [128, 40])
def test_ids_beside_embeddings_are_not_taken_for_positions(tmp_path, rows):
    """A table as long as the head is wide holds tokens."""
    model = onnx.load(own("heads")[1])
    graph, make = model.graph, onnx.helper.make_node
    graph.input[0].name = "floats"
    graph.input.append(onnx.helper.make_tensor_value_info("whole", 7, ["batch", "new"]))
    table = np.ones((rows, 24), np.float32)
    graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    graph.node.insert(0, make("Add", ["floats", "found"], ["frames"]))
    graph.node.insert(0, make("Gather", ["table", "whole"], ["found"]))
    onnx.save(model, tmp_path / "model.onnx")
    if rows == 40:
        with pytest.raises(ClikartError, match="ids and floats for each token"):
            load_decoder(tmp_path / "model.onnx")
    else:
        assert load_decoder(tmp_path / "model.onnx").signature.inputs[-1].role == "positions"


def test_an_embedding_size_that_the_file_leaves_open_is_found(tmp_path):
    model = onnx.load(own("headless")[1])
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "hidden"
    onnx.save(model, tmp_path / "model.onnx")
    assert load_decoder(tmp_path / "model.onnx").signature.embedding_size == 24


@pytest.mark.parametrize(
    ("form", "layout", "backend"),
    [
        ("heads", "paged", host.CPU),
        ("heads", "concat", host.CPU),
        ("headless", "continuous", host.CPU),
        ("heads", "continuous", host.TENSORRT),
        ("headless", "paged", host.RTX),
        ("heads", "concat", host.RTX),
    ],
)
def test_every_output_equals_pytorchs(tmp_path, monkeypatch, form, layout, backend):
    if backend != host.CPU:
        double.install(monkeypatch)
        memory.imitate_capture(monkeypatch)
    model, path = own(form)
    names = list("abcd" if form == "heads" else "a")
    bundle = build(path, tmp_path / "out", layout=layout, backend=backend, outputs=names, **QUIET)
    runtime, frames = Runtime.load(bundle), torch.randn(2, 22, 24, generator=torch.Generator())
    expected = model(frames, *SAMPLE.empty_past(2))
    handles, done = [runtime.cache.add_sequence() for _ in frames], [0, 0]
    for counts in ((17, 2), (1, 9), (1, 1), (1, 1)):
        spans = [slice(at, at + count) for at, count in zip(done, counts, strict=True)]
        got = runtime.step(
            handles, [frames[0, spans[0]], frames[1, spans[1]]], "all", outputs=names
        )
        for name, whole in zip(names, expected, strict=False):
            wanted = torch.cat([whole[0, spans[0]], whole[1, spans[1]]])
            atol = 1e-4 if backend == host.CPU else 0.06
            torch.testing.assert_close(got[name], wanted, atol=atol, rtol=0)
        done = [span.stop for span in spans]


@cache
def heads_bundle():
    def make(folder):
        build(own("heads")[1], folder, backend=host.CPU, verify=False, outputs=["b"], **QUIET)

    return once("own-heads-bundle", {}, make)


def test_verify_and_polygraphy_compare_every_output():
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator, SimpleCompareFunc

    from clikart_builder import ClikartRunner

    assert verify(heads_bundle(), quick=True).passed
    ours, theirs = (
        ClikartRunner(heads_bundle()),
        OnnxrtRunner(SessionFromOnnx(str(own("heads")[1]))),
    )
    results = Comparator.run([ours, theirs], data_loader=ours.sample_feeds())
    assert set(results[ours.name][0].keys()) == set("abcd")
    assert Comparator.compare_accuracy(results, compare_func=SimpleCompareFunc(atol=1e-4))


def test_a_fault_in_a_further_output_alone_fails_the_checks(monkeypatch, tmp_path):
    def forward(backend, batch, real=OnnxRuntimeBackend.forward):
        logits, stop, *others = real(backend, batch)
        return [logits, stop * 1.05, *others]

    monkeypatch.setenv("CLIKART_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(OnnxRuntimeBackend, "forward", forward)
    with pytest.raises(ClikartError, match="does not give its source's answer"):
        Runtime.load(heads_bundle())
    report = verify(heads_bundle(), quick=True)
    assert [row.case for row in report.comparisons if not row.passed] == ["all, in a"]


def test_with_its_table_a_decoder_of_embeddings_generates():
    model, table = own("heads")[0], torch.randn(40, 24, generator=torch.Generator())
    frames, wanted = torch.cat([table[[3, 9]], torch.ones(2, 24)]), []
    for _ in range(6):
        wanted.append(int(model(frames[None], *SAMPLE.empty_past(1))[3][0, -1].argmax()))
        frames = torch.cat([frames, table[wanted[-1:]]])
    runtime = Runtime.load(heads_bundle(), embedding_table=table)
    params = SamplingParams(max_tokens=6, temperature=0)
    assert runtime.generate([3, 9, torch.ones(2, 24)], params)[0].token_ids == wanted

    bare = Runtime.load(heads_bundle())
    for call in (lambda: bare.generate([3]), lambda: bare.step([bare.cache.add_sequence()], [[3]])):
        with pytest.raises(ClikartError, match="embedding_table"):
            call()
    with pytest.raises(ClikartError, match=r"floats \[40, 24\], not shape \[24, 40\]"):
        Runtime.load(heads_bundle(), embedding_table=table.T)


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (["z"], "no tensor 'z'. It has a, b, c"),
        (["c"], "'c' cannot be kept"),
        (["present0"], "'present0' cannot be kept"),
        ("a", "must be a list"),
    ],
)
def test_outputs_that_cannot_be_kept(tmp_path, outputs, cause):
    with pytest.raises(ClikartError, match=cause):
        build(own("sampled")[1], tmp_path / "out", outputs=outputs, backend=host.CPU, **QUIET)


def test_the_feedback_sample_equals_pytorch(tmp_path, monkeypatch, capsys):
    double.pretend_host(monkeypatch, None, ())
    SAMPLE.main(tmp_path)
    errors = re.findall(r"at most (\S+)", capsys.readouterr().out)
    assert len(errors) == 3 and max(map(float, errors)) < 1e-4


def test_the_vision_sample_gives_transformers_tokens(tmp_path, monkeypatch, capsys):
    from transformers import AutoConfig, LlavaConfig, LlavaForConditionalGeneration

    double.pretend_host(monkeypatch, None, ())
    torch.manual_seed(0)
    text = AutoConfig.from_pretrained(tiny_checkpoint(), initializer_range=0.12)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = sizes | {"num_hidden_layers": 2, "image_size": 40, "patch_size": 8}
    config = LlavaConfig(text_config=text, vision_config=vision, image_token_id=259)
    LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    ids = torch.tensor([[1, 50, *[259] * 25, 60, 61]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 40, 40)}
    compare = runpy.run_path(ROOT / "samples/vision.py")["compare"]
    assert compare(str(tmp_path / "llava"), inputs, str(tmp_path / "bundle"))
    assert "16 of 29 tokens came from the cache" in capsys.readouterr().out


@cache
def exported():
    def make(folder):
        assert cli.run("export", tiny_checkpoint(), "-o", folder).status == 0

    return once("exported", {}, make)


def test_an_export_stands_alone_and_builds_like_its_checkpoint(tmp_path):
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from transformers import AutoModelForCausalLM

    from clikart_builder import ClikartRunner

    onnx.checker.check_model(exported() / "model.onnx")
    assert not any(path.is_symlink() for path in exported().iterdir())
    bundle = build(exported(), tmp_path / "out", backend=host.CPU, verify=False, **QUIET)
    runtime, ours = Runtime.load(bundle), ClikartRunner(bundle)
    assert runtime.tokenizer is not None and runtime.signature.embedding_size == 128
    feeds = ours.sample_feeds()[0]
    with OnnxrtRunner(SessionFromOnnx(str(exported() / "model.onnx"))) as theirs, ours:
        found = [runner.infer(feeds)["logits"] for runner in (theirs, ours)]
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint()).requires_grad_(False)
    for logits in found:
        wanted = model(torch.from_numpy(feeds["input_ids"])).logits
        np.testing.assert_allclose(logits, wanted, atol=1e-4)


def test_an_export_replaces_nothing_and_leaves_nothing_when_it_fails(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, cause in (
        (tmp_path, "already holds notes.txt"),
        (tmp_path / "notes.txt", "not a folder"),
    ):
        with pytest.raises(ClikartError, match=cause):
            export(own("headless")[1], out)
    with pytest.raises(ClikartError, match="does not exist"):
        export(tmp_path / "absent.onnx", tmp_path / "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def blocks(language):
    page = (ROOT / "docs/own-decoder.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


def test_the_manual_leads_from_a_file_to_a_verified_bundle(tmp_path, monkeypatch):
    double.pretend_host(monkeypatch, None, ())
    monkeypatch.chdir(tmp_path)
    SAMPLE.export(SAMPLE.FrameDecoder().eval(), "model.onnx", ["next_frame", "stop"])
    results = [cli.run(*line.split()[1:]) for line in blocks("bash")[0].splitlines()]
    assert [result.status for result in results] == [0] * 3
    assert "Outputs: next_frame [24], stop [1]" in results[0].out
    exec(blocks("python")[0], names := {})
    assert names["result"]["stop"].shape == (2, 1)


@pytest.mark.rtx
def test_the_manuals_own_build_makes_a_real_engine(tmp_path):
    (script,) = (block for block in blocks("python") if "optimization_profiles" in block)
    (tmp_path / "exported").symlink_to(exported())
    environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
    assert (tmp_path / "model.plan").stat().st_size > 1 << 20
