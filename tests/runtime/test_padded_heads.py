"""A head size of 20, which the op pads to 24."""

import json

import onnxruntime
import pytest
import torch
from transformers import AutoModelForCausalLM

import clikart_builder
from clikart_trt import Runtime
from tests.support import cli
from tests.support.generation import random_prompts
from tests.support.models import tiny_bundle, tiny_checkpoint, tiny_model

ODD = {"head_dim": 20}


def test_inspect_counts_the_padding_that_the_cache_holds():
    bundle = tiny_bundle(config=ODD)
    facts = json.loads(cli.run("inspect", bundle, "--json").out)
    assert facts["kv_bytes_per_token"]["16-bit"] == 2 * 2 * 2 * 24 * 2  # layers, k and v, heads
    assert Runtime.load(bundle, kv_dtype="float16").cache.bytes_needed(16) == 16 * 384


def test_the_polygraphy_runner_takes_its_own_feeds():
    source = onnxruntime.InferenceSession(tiny_model(**ODD) / "model.onnx")
    with clikart_builder.ClikartRunner(tiny_bundle(config=ODD)) as runner:
        for feeds in runner.sample_feeds():
            (wanted,) = source.run(["logits"], feeds)
            assert runner.infer(feeds)["logits"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("layout", ["paged", "concat"])
@torch.no_grad()
def test_transformers_continues_our_sequence_and_we_continue_its(layout):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(**ODD))
    runtime, (prompt,) = Runtime.load(tiny_bundle(config=ODD, layout=layout)), random_prompts(12)
    wanted = model(torch.tensor([prompt])).logits[0]
    handle = runtime.cache.add_sequence()
    runtime.step([handle], [prompt[:10]])
    past = runtime.cache.to_past_key_values(handle)
    theirs = model(torch.tensor([prompt[10:11]]), past_key_values=past).logits[0]
    ours = runtime.step([runtime.cache.from_past_key_values(past)], [prompt[11:]])
    torch.testing.assert_close(torch.cat([theirs, ours]), wanted[10:], atol=1e-4, rtol=0)
