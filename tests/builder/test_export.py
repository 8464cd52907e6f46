"""Exports of transformers checkpoints: faithful, made once, and never running a stranger's code."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from clikart_builder.sources import checkpoint
from clikart_builder.sources.exports import exported
from clikart_trt import ClikartError
from tests.support.models import VOCAB, tiny_checkpoint, tiny_model


def worst_error(path, folder):
    """Over 60 tokens in three steps, which passes the tiny models' windows."""
    ids = np.random.default_rng(1).integers(VOCAB, size=(2, 60))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        expected = model(torch.from_numpy(ids)).logits.numpy()
    session = onnxruntime.InferenceSession(path)
    shapes = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    past = {n: np.zeros((2, s[1], 0, s[3]), np.float32) for n, s in shapes.items() if len(s) == 4}
    errors = []
    for start, stop in ((0, 31), (31, 59), (59, 60)):
        feeds = past | {
            "input_ids": ids[:, start:stop],
            "attention_mask": np.ones((2, stop), np.int64),
            "position_ids": np.tile(np.arange(start, stop), (2, 1)),
        }
        logits, *presents = session.run(None, {name: feeds[name] for name in shapes})
        assert all(present.shape[2] == stop for present in presents)
        past = dict(zip(past, presents, strict=True))
        errors.append(np.abs(logits - expected[:, start:stop]).max())
    return max(errors)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "checkpoint")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "bloom", "gpt_oss"])
def test_an_export_gives_transformers_logits(family):
    folder = tiny_model(family)
    assert worst_error(folder / "model.onnx", folder) < 1e-3


def test_weights_are_float32_in_one_external_file_and_tied_ones_are_stored_once(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True, dtype="bfloat16")
    path = exported(str(folder), folder)
    graph = onnx.load(path, load_external_data=False).graph
    assert {weight.data_type for weight in graph.initializer} == {onnx.TensorProto.FLOAT}
    size = 4 * sum(weight.numel() for weight in weights.values())
    assert path.with_suffix(".onnx.data").stat().st_size == pytest.approx(size, rel=0.02)


def test_a_branch_that_the_tracer_froze_is_caught_and_exported_symbolically(folder, monkeypatch):
    trace = checkpoint.trace

    def frozen(decoder):
        decoder.model.model.layers[0].self_attn.scaling *= 1.1
        return trace(decoder)

    monkeypatch.setattr(checkpoint, "trace", frozen)
    assert worst_error(exported("first", folder), folder) < 1e-3
    monkeypatch.setattr(checkpoint, "trace_symbolically", frozen)
    with pytest.raises(ClikartError, match=r"Could not export.*logits differ"):
        exported("second", folder)


def test_an_export_is_made_again_only_if_it_or_its_checkpoint_changed(folder, monkeypatch):
    calls = []

    def export(source, target, trust_remote_code):
        calls.append(source)
        target.write_text("graph")

    monkeypatch.setattr(checkpoint, "export", export)
    path = exported(str(folder), folder)
    for count, change in enumerate(
        [
            lambda: None,
            lambda: path.write_text("grabh"),
            lambda: (folder / "model.safetensors").write_bytes(b"tuned"),
            lambda: edit_config(folder, rms_norm_eps=0.1),
        ],
        start=1,
    ):
        change()
        assert exported(str(folder), folder).read_text() == "graph"
        assert len(calls) == count


def test_a_models_own_code_runs_only_when_asked(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(ClikartError, match=r"own Python code.*--trust-remote-code"):
        exported(str(folder), folder)
    assert not (tmp_path / "ran").exists()
    path = exported(str(folder), folder, trust_remote_code=True)
    assert worst_error(path, tiny_checkpoint()) < 1e-3


def test_pickled_weights_load_only_when_asked(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ClikartError, match=r"pickled weights.*--trust-remote-code"):
        exported(str(folder), folder)
    path = exported(str(folder), folder, trust_remote_code=True)
    assert worst_error(path, tiny_checkpoint()) < 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "config.json").unlink(), r"no config\.json"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\x10" * 9), "Cannot load"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "lfs pull"),
        (lambda f: edit_config(f, num_hidden_layers=3), r"lacks 9 .* model\.layers\.2"),
        (lambda f: edit_config(f, model_type="unheard_of"), "unheard_of"),
        (lambda f: edit_config(f, is_encoder_decoder=True), "optimum-cli"),
    ],
)
def test_a_checkpoint_that_cannot_be_exported_is_refused(folder, change, message):
    change(folder)
    with pytest.raises(ClikartError, match=message):
        exported(str(folder), folder)


def test_recurrent_state_is_refused():
    folder = tiny_checkpoint("lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(ClikartError, match="convolution"):
        exported(str(folder), folder)
