"""LoRA adapters, saved and run by peft itself."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.graph.readers import quantized_weights
from clikart_builder.sources.find import resolve
from clikart_builder.verification import verify
from clikart_trt import ClikartError, Runtime
from tests.builder.quantized.test_checkpoints import FORMATS, write
from tests.builder.test_forms import built
from tests.support.models import TINY_KV, VOCAB, tiny_checkpoint

IDS = torch.tensor([[5, 90, 200, 17, 3, 44]])


def trained(base, folder, vocab=None, embeddings="auto", **settings):
    """Saves an adapter with random weights, and returns peft's logits with it."""
    import peft  # Not at the top: a GPU host collects this file without it.

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(0.05 * torch.randn_like(parameter))
        model.save_pretrained(folder, save_embedding_layers=embeddings)
        return model(IDS).logits[0].numpy()


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {"intermediate_size": 640}, {"use_dora": True}),
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {}, {"alpha_pattern": {r"layers\.1\..*v_proj": 40}}),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"], "vocab": VOCAB + 4}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("gpt2", {}, {"bias": "all", "use_dora": True}),
        ("gpt_neox", {}, {"lora_bias": True}),
    ],
)
def test_the_merged_model_is_pefts(family, config, settings, tmp_path):
    expected = trained(base := tiny_checkpoint(family, **config), tmp_path, **settings)
    got = resolve(base, adapter=tmp_path).checkpoint.run(input_ids=IDS).logits[0]
    np.testing.assert_allclose(got, expected, atol=2e-4)


def test_a_bundle_holds_its_adapter_and_verify_finds_it_again(tmp_path, monkeypatch):
    expected = trained(tiny_checkpoint(), tmp_path / "lora")
    monkeypatch.chdir(tmp_path)
    options = {"kv": TINY_KV, "backend": "onnxruntime", "progress": False}
    bundle = build(tiny_checkpoint(), "bundle", adapter="lora", **options)
    runtime = Runtime.load(bundle)
    got = runtime.step([runtime.cache.add_sequence()], IDS.tolist(), logits="all")
    np.testing.assert_allclose(got, expected, atol=2e-4)
    assert f"--adapter {tmp_path / 'lora'}" in bundle.rebuild_command
    base = resolve(tiny_checkpoint())
    assert bundle.manifest.fingerprint != base.fingerprint(base.decoder())
    assert verify(bundle, quick=True).passed
    trained(tiny_checkpoint(), tmp_path / "lora", lora_alpha=6)
    report = verify(bundle, quick=True)
    assert not report.passed and "has changed" in report.notes[-1]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj", "down_proj"]}),
    ],
)
def test_a_quantized_base_keeps_its_size(family, settings, tmp_path):
    also = {"also": ("model.embed_tokens.",), "vocab_size": 264}
    base, _ = write(tmp_path, *FORMATS["compressed-tensors"], family, **also)
    expected = trained(tmp_path / "floats", tmp_path / "lora", embeddings=False, **settings)
    bundle = built(base, tmp_path, adapter=tmp_path / "lora", dtype="float32", verify=True)
    runtime = Runtime.load(bundle)
    got = runtime.step([runtime.cache.add_sequence()], IDS.tolist(), logits="all")
    np.testing.assert_allclose(got, expected, atol=5e-4)
    source = resolve(base, adapter=tmp_path / "lora")
    with_it, without = (quantized_weights(each.graph()) for each in (source, resolve(base)))
    assert len(with_it) == len(without) > 0
    assert "keep their size" in source.checkpoint.notes[-1]


def test_the_build_says_which_quantized_weights_become_floats(tmp_path):
    base, _ = write(tmp_path, *FORMATS["awq"])
    trained(
        tmp_path / "floats",
        tmp_path / "lora",
        target_modules=["q_proj"],
        modules_to_save=["up_proj"],
    )
    note = resolve(base, adapter=tmp_path / "lora").checkpoint.notes[-1]
    assert "2 quantized weights, such as model.layers.0.mlp.up_proj.weight, become floats" in note


def test_the_adapter_and_its_base_may_be_hugging_face_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def cached(name, revision):
        repository = tmp_path / f"models--team--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / revision).write_text("a" * 40)
        return repository / "snapshots" / ("a" * 40)

    shutil.copytree(tiny_checkpoint(), cached("base", "v2"))
    expected = trained(tiny_checkpoint(), lora := cached("lora", "main"))
    config = json.loads((lora / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": "team/base", "revision": "v2"}
    (lora / "adapter_config.json").write_text(json.dumps(config))
    given = resolve("team/base@v2", adapter="team/lora")
    for source in (given, resolve("team/lora"), resolve(lora)):
        got = source.checkpoint.run(input_ids=IDS).logits[0]
        np.testing.assert_allclose(got, expected, atol=2e-4)
    assert (given.name, given.adapter) == ("team/base@v2", "team/lora")
    with pytest.raises(ClikartError, match="team/absent is not a file or folder here"):
        resolve("team/base@v2", adapter="team/absent")


def test_an_adapter_may_name_its_base_or_lie_beside_it(tmp_path):
    expected = trained(tiny_checkpoint(), lora := tmp_path / "lora")
    both = shutil.copytree(lora, tmp_path / "both")
    shutil.copytree(tiny_checkpoint(), both, dirs_exist_ok=True)
    for source in map(resolve, (lora, both)):
        got = source.checkpoint.run(input_ids=IDS).logits[0]
        np.testing.assert_allclose(got, expected, atol=2e-4)
        assert source.save_tokenizer(tmp_path / "tokenizer")
    with pytest.raises(ClikartError, match="Only one"):
        resolve(both, adapter=lora)
    for base, message in ((tiny_checkpoint("gpt2"), "model has no"), (lora, "adapter itself")):
        with pytest.raises(ClikartError, match=message):
            resolve(base, adapter=lora)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "IA3, not a LoRA"),
        ({"init_lora_weights": "pissa"}, "changed the base"),
        ({"alora_invocation_tokens": [4]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"of_a_later_release": True}, "of_a_later_release"),
        ({"r": 8}, "does not fit"),
        ({"use_dora": True}, "does not fit"),
        ({"lora_alpha": "12"}, "positive numbers"),
        ({"base_model_name_or_path": "/no/such/base"}, "Cannot find /no/such/base.*--adapter"),
    ],
)
def test_what_cannot_be_merged_is_refused(change, message, tmp_path):
    trained(tiny_checkpoint(), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ClikartError, match=message):
        resolve(tmp_path)
