"""A real model generates through the TensorRT backend's own code, as far as a CPU allows.

The double runs the graphs that TensorRT is given, with their 16-bit rounding. Attention is the
kernels' source on the shim, and steps replay imitated CUDA graphs.
"""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime, SamplingParams
from clikart_trt.backends import host
from tests.support.double import memory
from tests.support.models import SMOLLM2

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
]
TOKENS = 8
KV = KVSpecOptions(batch=2, past_len_opt=16, past_len_max=47)


@pytest.fixture(scope="module")
def expected():
    """Each prompt's ids, and transformers' greedy tokens after them."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = AutoTokenizer.from_pretrained(SMOLLM2)(PROMPTS).input_ids
    texts = [
        model.generate(torch.tensor([p]), max_new_tokens=TOKENS, do_sample=False) for p in prompts
    ]
    return prompts, [text[0, len(p) :].tolist() for p, text in zip(prompts, texts, strict=True)]


@pytest.fixture
def folder(tmp_path):
    """pytest keeps the folders of its last runs, and each bundle is 300 MB."""
    yield tmp_path / "bundle"
    shutil.rmtree(tmp_path)


@pytest.mark.usefixtures("on_double")
@pytest.mark.parametrize(
    ("backend", "plans"), [(host.TENSORRT, 1), (host.RTX, 31)], ids=["plugin", "piecewise"]
)
def test_greedy_tokens_are_those_of_transformers(folder, monkeypatch, expected, backend, plans):
    memory.imitate_capture(monkeypatch)
    options = {"kv": KV, "max_tokens": 16, "verify": False, "progress": False}
    bundle = build(SMOLLM2, folder, backend=backend, **options)
    artifact = bundle.manifest.artifacts[backend]
    assert (len(artifact.files), artifact.attention_dtype) == (plans, "float16")
    assert artifact.dtype in ("float16", "bfloat16")

    # The prompts take two steps of 16 tokens, so the second replays what the first captured.
    runtime, (prompts, tokens) = Runtime.load(bundle, num_blocks=8), expected
    results = runtime.generate(prompts, SamplingParams(max_tokens=TOKENS, temperature=0))
    assert [list(result.token_ids) for result in results] == tokens
    replays = {bucket: graph.replays for bucket, graph in runtime.backend.graphs.graphs.items()}
    assert sum(count for bucket, count in replays.items() if not bucket.decode) >= 1
    assert sum(count for bucket, count in replays.items() if bucket.decode) >= TOKENS - 3
