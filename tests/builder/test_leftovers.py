"""All that changes a model is used or refused, and a checkpoint's oracle is transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from clikart_builder import build
from clikart_builder.sources.checkpoint import Checkpoint
from clikart_builder.sources.find import resolve
from clikart_builder.verification import verify
from clikart_trt import ClikartError
from tests.support.models import TINY_KV, edit_config, tiny_checkpoint, tiny_model

UP = "model.layers.1.mlp.up_proj"
BUILD = {"kv": TINY_KV, "backend": "onnxruntime", "progress": False}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "checkpoint")


def add(folder, tensors):
    save_file(load_file(file := folder / "model.safetensors") | tensors, file)


def shard(folder, keep=False):
    weights = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: w for name, w in weights.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if not keep:
        (folder / "model.safetensors").unlink()
    return folder


def index(folder, places):
    (shard(folder) / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: add(f, {f"{UP}.my_scale": torch.ones(1)}), r"up_proj\.my_scale.*quantizer"),
        (lambda f: add(f, {f"{UP}.bias": torch.ones(128)}), r"up_proj\.bias that the model does"),
        (lambda f: add(f, {f"{UP}.lora_A.weight": torch.ones(2, 128)}), "--adapter"),
        (lambda f: add(f, {f"{UP}.weight": torch.ones(128, 128).char()}), "no scales"),
        (lambda f: edit_config(f, num_hidden_layers=1), "up to layer 1, but config.json has 1"),
        (lambda f: edit_config(f, intermediate_size=64), r"config\.json needs \[128, 64\]"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "odd"}), "odd"),
        (lambda f: edit_config(f, rms_norm_eps="small"), "rms_norm_eps.*small"),
        (lambda f: (f / "quant_config.json").write_text('{"w_bit": 4}'), "quant"),
        (lambda f: (f / "adapter_model.safetensors").touch(), r"no adapter_config\.json"),
        (lambda f: next(shard(f).glob("model-00002*")).unlink(), "lacks 1 of the 2 files"),
        (lambda f: index(f, {"a": "../other.safetensors"}), "outside the model's folder"),
        (lambda f: index(f, []), "weight_map"),
        (
            lambda f: save_file({"medusa.0": torch.ones(1)}, shard(f) / "more.safetensors"),
            r"medusa\.0 \(in more\.safetensors\)",
        ),
        (
            lambda f: add(shard(f, keep=True), {f"{UP}.weight": torch.ones(128, 128)}),
            "two checkpoints",
        ),
    ],
)
def test_what_would_be_left_out_is_named(folder, change, message):
    change(folder)
    with pytest.raises(ClikartError, match=message) as refusal:
        resolve(folder)
    assert "\x1b" not in str(refusal.value) and "\n" not in str(refusal.value)


def test_harmless_leftovers_are_named_and_skipped(folder):
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.w", f"{UP}.weight"]
    names[-1] = names[-1].replace(".1.", ".2.")
    add(folder, {name: torch.ones(2) for name in names} | {"lm_head.weight": embedding})
    edit_config(folder, tie_word_embeddings=True, num_nextn_predict_layers=1)
    shard(folder)
    save_file({"lm_head.weight": embedding * 2}, folder / "model-00003-of-00009.safetensors")
    (folder / "consolidated.safetensors").touch()
    checkpoint = resolve(folder).checkpoint
    for name in (*names, "lm_head.weight", "00003-of-00009", "consolidated"):
        assert any(name in note for note in checkpoint.notes)
    assert torch.equal(checkpoint.weights["lm_head.weight"].read(), embedding)


def test_a_fault_in_our_export_fails_build_and_verify(folder, tmp_path, monkeypatch):
    bundle = build(folder, tmp_path / "right", **BUILD)
    bind = Checkpoint.bind

    def mixed_up(self, graph):
        swap = {f"{UP}.weight": self.weights["model.layers.0.mlp.up_proj.weight"]}
        return bind(type(self)(self.folder, self.model, self.weights | swap, [], []), graph)

    monkeypatch.setattr(Checkpoint, "bind", mixed_up)
    with pytest.raises(ClikartError, match="differ from the source"):
        build(folder, tmp_path / "wrong", **BUILD)
    assert verify(bundle, quick=True).passed


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "is an adapter"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "dropped their scales"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "awq.*--follow graph"),
        ("config.json", {"rope_scaling": {"original_max_position_embeddings": "9"}}, "whole"),
        ("config.json", {"model_type": "llama", "rms_norm_eps": "x"}, r"config\.json .*is wrong"),
    ],
)
def test_what_lies_beside_an_onnx_file_counts(tmp_path, file, content, message):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(ClikartError, match=message):
        build(folder / "model.onnx", tmp_path / "bundle", **BUILD)
    if "quant" in file:
        build(folder, tmp_path / "bundle", follow="graph", verify=False, **BUILD)
