"""LoRA adapters, saved and run by peft itself."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.sources.find import resolve
from clikart_builder.verification import verify
from clikart_trt import ClikartError, Runtime
from tests.support.models import TINY_KV, VOCAB, tiny_checkpoint

IDS = torch.tensor([[5, 90, 200, 17, 3, 44]])


def trained(base, folder, vocab=None, **settings):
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
        model.save_pretrained(folder)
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
