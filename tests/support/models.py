"""Models and bundles for tests, each made once per run even under xdist. Do not change them."""

import json
import os
import shutil
from pathlib import Path

import torch
import xxhash
from filelock import FileLock

from clikart_trt import KVSpecOptions

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 260
"""Three special tokens, one token for each byte, and one spare id."""
EOS = 2
TINY_KV = KVSpecOptions(batch=8, past_len_opt=32, past_len_max=255)

_SIZES = {"vocab_size": VOCAB, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS, "tie_word_embeddings": False}
_GQA = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 128}
_GQA |= {"max_position_embeddings": 1024}
_MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"kv_lora_rank": 40, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24}
_LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "intermediate_size": 128}
_LATENT |= {"first_k_dense_replace": 2}
_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_MAMBA_2 = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
FAMILIES = {
    "bloom": {},  # ALiBi
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 80, "index_n_heads": 2, "index_head_dim": 32},
    "gemma2": _GQA | _MIXED | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 4.0},
    "gemma3_text": _GQA | _MIXED | {"query_pre_attn_scalar": 32},
    # The last two layers read the keys of the first two. Those without a window have heads of 512.
    "gemma4_text": _GQA
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 512}
    | {"sliding_window": 24, "layer_types": _MIXED["layer_types"] * 2}
    | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 16},
    "gpt2": {"n_inner": 128},
    "gpt_neox": {"intermediate_size": 128},  # partial rotary
    "gpt_oss": _GQA | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},  # sinks
    # Chunks and complex rotary, then a layer that scales each query by its position.
    "llama4_text": _GQA
    | {"attention_chunk_size": 24, "no_rope_layers": [1, 0], "floor_scale": 8, "attn_scale": 0.5}
    | {"moe_layers": [], "intermediate_size_mlp": 128},
    "mamba": {"state_size": 4, "expand": 1},
    "mistral": _GQA | {"sliding_window": 24},
    "falcon_h1": _GQA | _MAMBA_2,  # Mamba 2 beside attention
    "qwen3_5_text": _GQA | _DELTA | {"layer_types": ["linear_attention", "full_attention"]},
}
"""What sets each transformers `model_type` apart. Any other one gets Llama's settings."""

_CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def tiny_checkpoint(family="llama", **config):
    """A transformers folder with random weights: 2 layers, 4 heads of 32, a byte tokenizer."""

    def make(folder):
        from transformers import AutoConfig, AutoModelForCausalLM

        settings = _SIZES | FAMILIES.get(family, _GQA) | config
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
            # At the usual 0.02, attention is almost uniform and no fault in it would show.
            for name, weight in model.named_parameters():
                if weight.ndim > 1 or name.endswith("sinks"):
                    weight.normal_(std=0.12 if weight.ndim > 1 else 2.0)
                elif family == "gemma4_text" and name.endswith("q_norm.weight"):
                    weight.fill_(2 * len(weight) ** -0.5)  # Its scores have no other scale.
        model.save_pretrained(folder)
        _byte_tokenizer().save_pretrained(folder)

    return once(f"{family}-checkpoint", config, make)


def tiny_model(family="llama", **config):
    """`tiny_checkpoint`'s files, and its export as `model.onnx` with `model.onnx.data`."""

    def make(folder):
        from clikart_builder.sources.export import export

        shutil.copytree(tiny_checkpoint(family, **config), folder)
        export(folder, folder / "model.onnx")

    return once(f"{family}-model", config, make)


def tiny_bundle(family="llama", *, config=None, **options):
    """`tiny_model(family, **config)`, built with `build`'s `options`: unverified, for the CPU."""
    return _bundle(family, tiny_model(family, **(config or {})), {"kv": TINY_KV} | options)


def smollm2_bundle(**options):
    """The real SmolLM2-135M-Instruct, for the CPU. It is downloaded, so the test needs the hub."""
    return _bundle("smollm2", SMOLLM2, {"kv": TINY_KV} | options)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def once(label, key, make):
    """The path that `make(path)` creates. The first process to ask for `key` calls it."""
    digest = xxhash.xxh32(repr(sorted(key.items())).encode()).hexdigest()
    path = Path(os.environ["CLIKART_TEST_DIR"], f"{label}-{digest}")
    with FileLock(f"{path}.lock"):
        if not path.with_suffix(".done").exists():
            shutil.rmtree(path, ignore_errors=True)
            make(path)
            path.with_suffix(".done").touch()
    return path


def _bundle(label, model, options):
    from clikart_builder import build

    options = {"layout": "paged", "backend": "onnxruntime", "verify": False} | options
    return once(
        f"{label}-bundle",
        options | {"model": model},
        lambda folder: build(model, folder, progress=False, **options),
    )


def _byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "<spare>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_CHAT_TEMPLATE,
    )
