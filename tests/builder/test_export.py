"""Exports of transformers checkpoints: faithful, made once, and never running a stranger's code."""

import os
import shutil
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from clikart_builder.sources import export
from clikart_builder.sources.find import resolve
from clikart_builder.sources.hooks import HOOKS
from clikart_builder.sources.hooks.base import Hook, emit_node
from clikart_plugins.cuda.diskcache import cache_folder
from clikart_trt import ClikartError
from tests.support.models import VOCAB, edit_config, tiny_checkpoint, tiny_model


def worst_error(path, folder, auto=AutoModelForCausalLM):
    """Over 60 tokens in three steps, which passes the tiny models' windows."""
    ids = np.random.default_rng(1).integers(VOCAB, size=(2, 60))
    model = auto.from_pretrained(folder, attn_implementation="eager")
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


def exported(folder, **options):
    export.export(folder, target := folder.with_name("exported") / "model.onnx", **options)
    return target


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "checkpoint")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "bloom", "gpt_oss"])
def test_an_export_gives_transformers_logits(family):
    folder = tiny_model(family)
    assert worst_error(folder / "model.onnx", folder) < 1e-3


def test_the_kept_export_holds_no_weights_and_tied_ones_are_bound_once(folder, monkeypatch):
    monkeypatch.setenv("CLIKART_CACHE_DIR", str(folder.with_name("cache")))
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True, dtype="bfloat16")
    bound = resolve(folder).decoder().original.graph.initializers.values()
    size = sum(weight.numel() for weight in weights.values())
    assert sum(value.const_value.size for value in bound) == pytest.approx(size, rel=0.02)
    (kept,) = cache_folder("exports").rglob("model.onnx*")
    assert max(np.prod(tensor.dims) for tensor in onnx.load(kept).graph.initializer) < 100


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mixtral", {"num_local_experts": 4}),  # Its experts are renamed and stacked on load.
        ("gpt2", {"n_inner": 640, "vocab_size": 600, "tie_word_embeddings": True}),
        ("llama", {"intermediate_size": 640, "mlp_bias": True}),
    ],
)
def test_weights_too_large_to_hold_are_read_when_they_are_used(family, config):
    folder = tiny_model(family, **config)
    assert worst_error(folder / "model.onnx", folder) < 1e-3


def test_a_tied_head_that_is_stored_with_other_values_keeps_them(folder):
    edit_config(folder, tie_word_embeddings=True)
    assert worst_error(exported(folder), tiny_checkpoint()) < 1e-3


def test_a_branch_that_the_tracer_froze_is_caught_and_exported_symbolically(folder, monkeypatch):
    trace = export.trace

    def frozen(decoder):
        attention = decoder.model.model.layers[0].self_attn
        with patch.object(attention, "scaling", attention.scaling * 1.1):
            return trace(decoder)

    monkeypatch.setattr(export, "trace", frozen)
    assert worst_error(exported(folder), folder) < 1e-3
    monkeypatch.setattr(export, "trace_symbolically", frozen)
    with pytest.raises(ClikartError, match=r"Could not export.*logits differ"):
        exported(folder)


def test_a_hook_replaces_a_module_by_a_node(folder, monkeypatch):
    class Norms(Hook):
        def forward_of(self, name, module):
            def forward(x):
                epsilon = module.variance_epsilon
                return emit_node("RMSNormalization", [x, module.weight], [x], epsilon=epsilon)[0]

            return forward if name.endswith("norm") else None

    monkeypatch.setattr("clikart_builder.sources.cached_decoder.HOOKS", [Norms, *HOOKS])
    monkeypatch.setattr(export, "trace_symbolically", export.trace)
    path = exported(folder)
    assert [node.op_type for node in onnx.load(path).graph.node].count("RMSNormalization") == 5
    assert worst_error(path, folder) < 1e-3


def test_an_export_is_made_again_only_if_it_or_its_checkpoint_changed(folder, monkeypatch):
    monkeypatch.setenv("CLIKART_CACHE_DIR", str(folder.with_name("cache")))
    graph, calls = export.weightless_graph(resolve(folder).checkpoint), []
    monkeypatch.setattr(export, "weightless_graph", lambda _: calls.append(1) or graph)
    file = folder / "model.safetensors"

    def tune():
        before = file.stat()
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    for count, change in enumerate(
        [
            lambda: None,
            lambda: next(cache_folder("exports").rglob("model.onnx")).write_text("damaged"),
            tune,
            lambda: edit_config(folder, rms_norm_eps=0.1),
        ],
        start=1,
    ):
        change()
        resolve(folder).decoder()
        file.touch()
        resolve(folder).decoder()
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
        exported(folder)
    assert not (tmp_path / "ran").exists()
    path = exported(folder, trust_remote_code=True)
    assert worst_error(path, tiny_checkpoint()) < 1e-3


def test_pickled_weights_load_only_when_asked(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ClikartError, match=r"pickled weights.*--trust-remote-code"):
        exported(folder)
    path = exported(folder, trust_remote_code=True)
    assert worst_error(path, tiny_checkpoint()) < 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "config.json").unlink(), r"no config\.json"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\x10" * 9), "Cannot load"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "lfs pull"),
        (lambda f: edit_config(f, num_hidden_layers=3), r"lacks 9 .* model\.layers\.2"),
        (lambda f: edit_config(f, model_type="unheard_of"), "unheard_of"),
        (lambda f: edit_config(f, is_encoder_decoder=True), "Cannot load"),
    ],
)
def test_a_checkpoint_that_cannot_be_exported_is_refused(folder, change, message):
    change(folder)
    with pytest.raises(ClikartError, match=message):
        exported(folder)


def test_a_state_outside_the_cache_is_refused():
    folder = tiny_checkpoint("rwkv")
    with pytest.raises(ClikartError, match="a state of its own"):
        exported(folder)


@pytest.mark.parametrize(("family", "inner"), [("gemma3", "gemma3_text"), ("llava", "llama")])
def test_an_image_and_text_checkpoint_gives_its_language_model(family, inner, tmp_path):
    text = AutoConfig.from_pretrained(tiny_checkpoint(inner)).to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 2}
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder := tmp_path / "both")
    assert worst_error(exported(folder), folder, AutoModelForImageTextToText) < 1e-3
