"""Encoder-decoders, from a checkpoint and from ONNX files, on each backend."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from clikart_builder import build, export, generate_kv_input_specs
from clikart_builder.inspection import describe
from clikart_builder.verification import verify
from clikart_trt import ClikartError, Runtime
from clikart_trt.backends import host
from clikart_trt.bundle import Bundle, BundleWriter
from clikart_trt.check.first_load import CheckError
from tests.support import double
from tests.support import encoder_decoders as tiny

QUIET = {"kv": tiny.KV, "progress": False}


@pytest.mark.parametrize(
    ("family", "asked", "layout"),
    [
        ("whisper", None, "paged"),
        ("whisper", "concat", "concat"),
        ("bart", None, "paged"),
        ("t5", None, "concat"),
        ("marian", None, "paged"),
        ("m2m_100", None, "concat"),
        ("moonshine", None, "paged"),
    ],
)
def test_a_checkpoint_gives_the_logits_of_transformers(family, asked, layout):
    options = {"layout": asked} if asked else {"encoder_len": 50} if family == "moonshine" else {}
    runtime = Runtime.load(tiny.bundle(family, **options))
    assert runtime.bundle.manifest.layout == layout
    assert not runtime.bundle.manifest.mixes_tokens
    tiny.assert_ragged_steps_are_right(runtime, family)


def test_so_do_onnx_files_and_verify_finds_them_again():
    bundle = tiny.bundle("bart", tiny.onnx_folder("bart"))
    assert Bundle.open(bundle).manifest.layout == "paged"
    tiny.assert_ragged_steps_are_right(Runtime.load(bundle), "bart")
    assert verify(bundle).passed


def test_an_export_holds_the_encoder_and_builds_again(tmp_path):
    folder = export(tiny.checkpoint("whisper"), tmp_path / "export").parent
    runtime = Runtime.load(tiny.bundle("whisper", folder, verify=False))
    tiny.assert_ragged_steps_are_right(runtime, "whisper")


def test_the_encoder_holds_none_of_the_decoder_but_its_projections():
    graph = onnx.load(
        tiny.bundle("bart", tiny.onnx_folder("bart")) / "onnxruntime/encoder.onnx"
    ).graph
    assert sum(node.op_type == "Softmax" for node in graph.node) == 2


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_a_decoder_s_file_alone_takes_cross_keys_from_elsewhere(layout):
    file = tiny.onnx_folder("bart") / "decoder_with_past_model.onnx"
    runtime = Runtime.load(tiny.bundle("bart", file, layout=layout, encoder_len=40))
    keys = [tiny.cross_keys("bart", given) for given in tiny.inputs("bart", 3)]
    # Masked positions do not count, wherever they are.
    keys[1] = {name: np.concatenate([9 + t[:, :, :3], t], axis=2) for name, t in keys[1].items()}
    keys[1]["encoder_attention_mask"] = np.arange(21)[None] >= 3
    tiny.assert_ragged_steps_are_right(runtime, "bart", encoders=keys)

    good, name = keys[2], "past_key_values.1.encoder.key"
    for given, cause in [
        (None, "encoder-decoder"),
        (good | {"typo": good[name]}, "'typo' is not one of"),
        (good | {name: good[name][:, :, 1:]}, f"{name} must be"),
        ({name: t.repeat(1, 1, 2, 1) for name, t in good.items()}, "takes 1 to 40"),
    ]:
        with pytest.raises(ClikartError, match=cause):
            runtime.cache.add_sequence(encoder=given)
    assert runtime.cache.stats().sequences == 0


def test_a_layout_that_was_asked_for_is_never_changed(tmp_path):
    assert "position bias" in describe(tiny.checkpoint("t5"))["notes"][0]
    with pytest.raises(ClikartError, match=r"cannot be paged.*position bias"):
        build(tiny.checkpoint("t5"), tmp_path / "out", layout="paged", **QUIET)


def test_the_encoder_s_range_ends_with_its_table_of_positions(tmp_path):
    """Even with no config to say so, since TensorRT would read zeros past it."""
    folder = shutil.copytree(tiny.onnx_folder("bart"), tmp_path / "model")
    (folder / "config.json").unlink()
    specs = generate_kv_input_specs(folder)
    assert specs["past_key_values.0.encoder.key"].max == (1, 2, 80, 16)
    with pytest.raises(ClikartError, match="--encoder-len 80"):
        generate_kv_input_specs(folder, encoder_len=81)
    (folder / "decoder_model.onnx").unlink()
    with pytest.raises(ClikartError, match=r"decoder_model\.onnx is missing"):
        generate_kv_input_specs(folder)


def test_a_wrong_encoder_fails_the_first_load_and_verify(tmp_path):
    good = Bundle.open(tiny.bundle("whisper"))
    with BundleWriter(tmp_path / "wrong") as writer:
        shutil.copytree(good.path, writer.folder, dirs_exist_ok=True)
        weights = np.memmap(writer.folder / "onnxruntime/encoder.onnx.data", np.float32)
        weights[: len(weights) // 8] *= 1.1
        weights.flush()
        wrong = writer.seal(replace(good.manifest))
    with pytest.raises(CheckError):
        Runtime.load(wrong)
    assert verify(good, quick=True).passed
    assert not verify(wrong, quick=True).passed


def test_an_fp8_cache_holds_the_encoder_s_keys_too():
    runtime = Runtime.load(tiny.bundle("whisper"), kv_dtype="fp8")
    tiny.assert_ragged_steps_are_right(runtime, "whisper", atol=0.25)


def assert_tensorrt_is_right(folder, family, backend, **options):
    bundle = build(
        tiny.checkpoint(family), folder, backend=backend, verify=False, **QUIET, **options
    )
    artifact = bundle.manifest.artifacts[backend]
    assert artifact.dtype == "float16" and 0 < artifact.rounding.largest < 0.02
    runtime = Runtime.load(bundle)
    tiny.assert_ragged_steps_are_right(runtime, family, atol=0.02)
    return runtime


FORMS = [
    ("whisper", host.TENSORRT, {}),
    ("bart", host.TENSORRT, {"piecewise": True, "layout": "continuous"}),
    ("bart", host.RTX, {}),
    ("t5", host.RTX, {}),
]


@pytest.mark.parametrize(("family", "backend", "options"), FORMS)
def test_on_the_double(monkeypatch, tmp_path, family, backend, options):
    double.install(monkeypatch)
    assert_tensorrt_is_right(tmp_path / "out", family, backend, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        pytest.param(*form, marks=pytest.mark.rtx if form[1] == host.RTX else pytest.mark.tensorrt)
        for form in FORMS
    ],
)
def test_on_tensorrt(tmp_path, family, backend, options):
    assert_tensorrt_is_right(tmp_path / "out", family, backend, **options)


@pytest.mark.rtx
def test_tensorrt_rtx_builds_an_encoder_of_any_length(tmp_path):
    bundle = build(tiny.checkpoint("t5"), tmp_path / "out", backend=host.RTX, verify=False, **QUIET)
    artifact = bundle.manifest.artifacts[host.RTX]
    assert bundle.file(artifact.encoder).stat().st_size and artifact.cost.weight_bytes
