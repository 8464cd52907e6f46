"""Coverage: builds a tiny random checkpoint of each causal model in transformers, and compares.

A family is right if mixed prefill and decode steps give transformers' logits for whole sequences.
One that cannot be made small, or is no causal decoder with a cache, is not counted.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from clikart_builder import build
from clikart_trt import ClikartError, KVSpecOptions, Runtime

DEPTH, VOCAB, TOKENS = 4, 320, 48
TOLERANCE = 2e-3
"""Of the largest logit."""
MOST_PARAMETERS = 40_000_000
TEXT_MODELS = ("idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
"""Image-and-text checkpoints that have no causal class of their own."""

LAYER_COUNTS = r"num_(hidden_)?layers|n_layers?|num_blocks"
# A setting that is a positive integer takes the size of the first pattern that matches its name.
SIZES = {
    LAYER_COUNTS: DEPTH,
    r".*vocab_size.*": VOCAB,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|depth": 1,
    r".*(key_value|kv|key)_heads|.*experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"num_kv_shared_layers|index(er)?_n_heads": 2,
    r"(mamba_n|mamba_num|n_mamba)_heads|.*_experts|.*(laurel|dt|step)_rank": 8,
    r".*(n_heads?|num_heads|attention_heads|value_heads)(_per_layer)?": 4,
    r"qk_rope_head_dim|rotary_dim|.*state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r"(mamba_)?chunk_size": 16,
    r".*window(_size)?|attention_chunk_size": 20,
    r".*head_dim|mamba_d_head|kv_channels|.*lora_rank": 32,
    r"(moe|shared|expert).*(intermediate|hidden)_size": 64,
    r".*intermediate_size.*|n_inner|ffn_dim|ffn_hidden_size|dff|mamba_d_ssm": 256,
    r"(out_|attention_)?hidden_size|n_embd|d_model|embedding_size|emb_dim": 128,
    r"word_embed_proj_dim|lru_width": 128,
}
# Where the defaults cannot be built, or would leave out what sets the family apart.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "gemma4_text": {"global_head_dim": 512, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], DEPTH // 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * (DEPTH // 2)},
    "hunyuan_v1_*": {"head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2*": {"layer_types": ["conv", "full_attention"] * (DEPTH // 2)},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(settings: dict) -> dict:
    depth = next((n for name, n in settings.items() if re.fullmatch(LAYER_COUNTS, str(name))), None)
    small = {name: _shrunk(str(name), value, depth) for name, value in settings.items()}
    small.pop("per_layer_config", None)  # derived from the rest
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small = {name: n for name, n in small.items() if name not in ("head_dim", "qk_head_dim")}
    if re.fullmatch(r"qwen.*_vl.*_text", small.get("model_type", "")):
        small["rope_parameters"]["mrope_section"] = [6, 5, 5]
    return small


def _size_of(name: object) -> int | None:
    return next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, str(name))), None)


def _shrunk(name: str, value: object, depth: int | None) -> object:
    if isinstance(value, dict):
        return shrink(value)
    if name == "mrope_section":
        return [6, 5, 5]
    if isinstance(value, list) and value and len(value) == depth:  # one of each kind of layer
        kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
        return [_shrunk(name, kinds[layer % len(kinds)], None) for layer in range(DEPTH)]
    if value is not None and re.search(r"token_(id|index)$", name):
        return {"pad": 0, "bos": 1, "eos": 1}.get(name[:3], VOCAB - 1)
    if name == "initializer_range":
        return 0.06  # At the usual 0.02, attention is almost uniform and hides its faults.
    return _size_of(name) or value if type(value) is int and value > 0 else value


@torch.no_grad()
def save_tiny(family: str, folder: Path, ids: torch.Tensor) -> np.ndarray:
    """Returns the saved model's logits for each row of `ids`."""
    auto = transformers.AutoModelForCausalLM
    if family in TEXT_MODELS:
        auto = transformers.AutoModelForImageTextToText
    usual = transformers.AutoConfig.for_model(family)
    if usual.is_encoder_decoder:
        raise ValueError("an encoder-decoder")
    own = next((own for pattern, own in OVERRIDES.items() if fnmatch(family, pattern)), {})
    config = usual.from_dict(shrink(usual.to_dict()) | own)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it does not get small")
    model = auto.from_config(config, dtype=torch.float32)
    for weight in (weight for weight in model.parameters() if weight.unique().numel() == 1):
        weight.add_(torch.randn_like(weight), alpha=0.05)  # or a lost bias would not show
    model.save_pretrained(folder)
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    logits = torch.cat([model(input_ids=row).logits for row in ids.split(1)]).numpy()
    start = model(input_ids=ids[:1, : TOKENS // 2], use_cache=True)
    if (
        len(start) < 2
        or error_of(start.logits[0].numpy(), logits[0, : TOKENS // 2]) > TOLERANCE / 4
    ):
        raise ValueError("no causal decoder with a cache")
    return logits


def error_of(got: np.ndarray, expected: np.ndarray) -> float:
    return float(abs(got - expected).max() / abs(expected).max())


def stepwise_logits(runtime: Runtime, ids: torch.Tensor, rng: np.random.Generator) -> np.ndarray:
    """Each step gives a random few of the sequences a chunk or a single token."""
    handles = [runtime.cache.add_sequence() for _ in ids]
    rows: list[list[torch.Tensor]] = [[] for _ in ids]
    while waiting := [i for i, done in enumerate(rows) if len(done) < TOKENS]:
        taken = rng.permutation(waiting)[: rng.integers(1, len(ids) + 1)]
        chunks = [ids[i, len(rows[i]) :][: rng.choice([1, 1, 1, 2, 7, 19])].tolist() for i in taken]
        logits = runtime.step([handles[i] for i in taken], chunks, logits="all")
        for i, own in zip(taken, logits.split(list(map(len, chunks))), strict=True):
            rows[i] += own
    return np.array(rows)


def try_family(family: str, seed: int, backend: str) -> tuple[str, str]:
    torch.manual_seed(seed)
    ids = torch.randint(2, VOCAB - 8, (3, TOKENS))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CLIKART_CACHE_DIR"] = scratch
        model, bundle = Path(scratch, family), Path(scratch, "bundle")
        try:
            expected = save_tiny(family, model, ids)
        except Exception as error:
            return "not counted", repr(error)
        try:
            kv = KVSpecOptions(batch=len(ids), past_len=127)
            build(model, bundle, kv=kv, backend=backend, progress=False)
        except ClikartError as error:
            return "refused", str(error).replace(f"{scratch}/", "")
        runtime = Runtime.load(bundle, backend="onnxruntime")
        error = error_of(stepwise_logits(runtime, ids, np.random.default_rng(seed)), expected)
        return "right" if error <= TOLERANCE else "wrong", f"off by {error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.families", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, such as 'qwen*'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rtx", action="store_true", help="build TensorRT-RTX plans as well")
    parser.add_argument("--out", type=Path, help="a JSON file for each family's outcome")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    backend = "onnxruntime" + ",tensorrt-rtx" * options.rtx
    families = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *TEXT_MODELS})
    found = {}
    for family in (f for f in families if any(fnmatch(f, p) for p in options.patterns)):
        start = time.monotonic()
        # A process for each, so that one that aborts ends nothing else. Forked, it starts at once.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                outcome, detail = pool.submit(try_family, family, options.seed, backend).result()
            except Exception as error:
                outcome, detail = "crashed", repr(error)
        found[family] = {"outcome": outcome, "detail": detail, "seconds": time.monotonic() - start}
        print(f"{family:<28}{outcome:<13}{' '.join(detail.split())[:200]}", flush=True)
    if options.out:
        options.out.write_text(json.dumps(found, indent=1) + "\n")
    counts = Counter(entry["outcome"] for entry in found.values())
    others = ", ".join(f"{counts[name]} {name}" for name in ("refused", "wrong", "crashed"))
    counted = counts.total() - counts["not counted"]
    print(
        f"transformers {transformers.__version__}: {counts['right']} of {counted} right; {others}"
    )
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
