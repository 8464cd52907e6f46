"""One small model for each kind of attention, against transformers."""

import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.gemma3n.modeling_gemma3n import Gemma3nMultimodalEmbedder

from clikart_builder import build
from clikart_builder.graph.edit import FLOAT, make_node, op
from clikart_builder.verification import verify
from clikart_trt import KVSpecOptions, Runtime
from tests.builder.test_forms import (
    KV,
    TOKENS,
    assert_logits,
    built,
    source_logits,
    transformers_logits,
)
from tests.builder.test_refusals import refusal
from tests.support import forms
from tests.support.models import VOCAB, tiny_checkpoint, tiny_model


def test_layers_that_read_another_layers_keys_store_nothing(tmp_path):
    bundle = built(tiny_model("gemma4_text"), tmp_path)
    assert [getattr(op, "source", None) for op in bundle.manifest.ops] == [None, None, 0, 1]
    assert [(s.head_dim, s.window) for s in bundle.manifest.layers] == [(32, 24), (512, None)]
    assert_logits(bundle, transformers_logits("gemma4_text"))


def test_chunks_and_queries_scaled_by_their_position(tmp_path):
    bundle = built(tiny_model("llama4_text"), tmp_path)
    assert [(op.window, op.chunked) for op in bundle.manifest.ops] == [(24, True), (None, False)]
    assert_logits(bundle, transformers_logits("llama4_text"))


@pytest.mark.parametrize(("new", "size"), [("new", 32), (1, 21)])
def test_a_chunked_mask_is_told_from_a_window(new, size, tmp_path):
    """The built range ends with a whole chunk of 32, and in the second token of one of 21."""

    def mask(rows, columns):
        same = op.Equal(op.Div(rows, size), op.Div(columns, size))
        return op.And(forms.causal(rows, columns), same)

    path = forms.decoder(tmp_path, forms.masked(mask), forms.Parts(new=new))
    bundle = built(path, tmp_path)
    assert {(op.window, op.chunked) for op in bundle.manifest.ops} == {(size, True)}
    assert_logits(bundle, source_logits(path))


def test_the_cache_holds_the_latent_and_transformers_continues_from_it(tmp_path):
    folder = tiny_checkpoint("deepseek_v3")
    bundle = built(folder, tmp_path, verify=True)
    # 40 + 16, filled up to whole loads. Expanded, the heads would take 4 * (40 + 32).
    assert {spec.values_per_token for spec in bundle.manifest.layers} == {64}
    expected = transformers_logits("deepseek_v3")
    assert_logits(bundle, expected)

    runtime, model = Runtime.load(bundle), transformers.AutoModelForCausalLM.from_pretrained(folder)
    handle = runtime.cache.add_sequence()
    runtime.step([handle], [TOKENS[0, :30].tolist()])
    with torch.no_grad():
        past = runtime.cache.to_past_key_values(handle)
        theirs = model(torch.from_numpy(TOKENS[:1, 30:40]), past_key_values=past)
    np.testing.assert_allclose(theirs.logits[0], expected[0, 30:40], atol=1e-3)
    handle = runtime.cache.from_past_key_values(past)
    ours = runtime.step([handle], [TOKENS[0, 40:45].tolist()])
    np.testing.assert_allclose(ours[0], expected[0, 44], atol=1e-3)


def test_sparse_attention_builds_up_to_the_keys_that_it_keeps(tmp_path):
    model = tiny_model("deepseek_v32")
    for layout in ("paged", "concat"):
        message = refusal(model, tmp_path, layout=layout, kv=KVSpecOptions(3, 80))
        assert "sparse attention" in message and "--past-len 79" in message
    bundle = built(model, tmp_path, kv=None)
    assert bundle.manifest.limits.max_seq_len == 80
    assert_logits(bundle, transformers_logits("deepseek_v32"))


def long_rope(short):
    factors = {"short_factor": [short] * 16, "long_factor": [3.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    return {"original_max_position_embeddings": 40, "rope_parameters": rope}


def test_long_rope_gives_short_and_long_sequences_the_long_factors(tmp_path):
    """transformers takes the long ones for the 70 tokens as a whole, and we feed them in parts."""
    bundle = built(tiny_checkpoint("phi3", **long_rope(1.0)), tmp_path, long_rope=True)
    assert_logits(bundle, transformers_logits("phi3", **long_rope(1.0)))
    assert "--long-rope" in bundle.manifest.build_options
    assert verify(bundle, quick=True).passed


def test_long_rope_in_a_graph_that_picks_its_tables_with_an_if(tmp_path):
    """As onnxruntime-genai writes it."""

    def branch(table):
        value = op.Constant(value=ir.tensor(table.astype(np.float32)))
        value.name, value.dtype = f"table_{id(value)}", FLOAT
        return ir.Graph([], [value], nodes=[value.producer()], name="tables")

    def picking(parts, width):
        long = op.Greater(parts.lengths()[1], np.int32(40))
        return [
            make_node("If", long, then_branch=branch(t), else_branch=branch(t[::-1])).outputs[0]
            for t in forms.Parts.tables(parts, width)
        ]

    parts = forms.Parts()
    parts.tables = lambda width: picking(parts, width)
    path = forms.decoder(tmp_path / "if", forms.group_query(rotary=32), parts)
    assert "--long-rope" in refusal(path, tmp_path)
    always_long = forms.decoder(tmp_path / "long", forms.group_query(rotary=32))
    assert "only one" in refusal(always_long, tmp_path, long_rope=True)
    assert_logits(built(path, tmp_path, long_rope=True), source_logits(always_long))


def test_the_text_model_of_an_image_and_text_checkpoint(tmp_path, capsys):
    text = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
    }
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"initializer_range": 0.15}, vision_config=vision
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    bundle = build(tmp_path / "model", tmp_path / "bundle", kv=KV, backend="onnxruntime")
    assert "Skipped the image or audio encoder" in capsys.readouterr().err
    with torch.no_grad():
        assert_logits(bundle, model(torch.from_numpy(TOKENS)).logits.numpy())


def test_an_image_encoder_whose_library_is_missing_is_left_out(tmp_path, monkeypatch):
    """Gemma 3n's comes from timm."""
    monkeypatch.setitem(sys.modules, "timm", None)
    text = {"vocab_size": VOCAB, "vocab_size_per_layer_input": VOCAB - 2, "hidden_size": 64}
    text |= {"num_hidden_layers": 1, "num_kv_shared_layers": 0, "intermediate_size": 64}
    text |= {"activation_sparsity_pattern": [0.95], "head_dim": 32, "initializer_range": 0.15}
    config = transformers.Gemma3nConfig(
        text_config=text,
        vision_config={"vocab_offset": VOCAB, "hidden_size": 8},
        audio_config={"vocab_offset": VOCAB + 128, "hidden_size": 8, "conf_num_hidden_layers": 0},
    )
    torch.manual_seed(0)
    model = transformers.Gemma3nForCausalLM(config.text_config).eval()
    tensors = {f"model.language_model.{n}": t for n, t in model.model.state_dict().items()}
    tensors["model.vision_tower.timm_model.conv_stem.conv.weight"] = torch.ones(4)
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert "lacks model.embed_" in refusal(tmp_path, tmp_path)
    for name in ("vision", "audio"):
        own = Gemma3nMultimodalEmbedder(getattr(config, f"{name}_config"), config.text_config)
        tensors |= {f"model.embed_{name}.{n}": t for n, t in own.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with torch.no_grad():
        assert_logits(built(tmp_path, tmp_path), model(torch.from_numpy(TOKENS)).logits.numpy())


def test_query_heads_that_take_turns_at_the_kv_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "repeated", lambda x: op.Tile(x, [1, 2, 1, 1]))
    path = forms.decoder(tmp_path, forms.written_out())
    assert_logits(built(path, tmp_path), source_logits(path))
