"""The deployment sample, and a transformers model on our cache, op and scheduler."""

import sys
from copy import deepcopy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from clikart_trt import Engine, SamplingParams
from clikart_trt.specs import Limits
from samples import deploy, transformers_runtime
from tests.shim import ShimAttention
from tests.support.generation import assert_all_freed, greedy, random_prompts
from tests.support.models import tiny_bundle, tiny_checkpoint

LIMITS = Limits(max_sequences=6, max_seq_len=160, max_tokens=48)
PROMPTS = random_prompts(1, 70, 5, 33, 16, 17, 90, 2, 9)
# Requests end at different steps, so that every bucket runs, both full and padded.
LENGTHS = [12, 40, 7, 25, 60, 18, 33, 5, 48]
families = pytest.mark.parametrize("family", ["llama", "gemma2"])


def checkpoint(family):
    return AutoModelForCausalLM.from_pretrained(
        tiny_checkpoint(family), attn_implementation="eager"
    )


def complete(runtime, settings, **options):
    with Engine(runtime, **options) as engine:
        requests = [engine.submit(*pair) for pair in zip(PROMPTS, settings, strict=True)]
        list(engine.run())
    assert_all_freed(runtime)
    return [request.completions[0] for request in requests]


@families
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_overlapped_padded_steps_give_the_models_own_logprobs(family, device):
    source = checkpoint(family)
    dtype, tolerance = (torch.float16, 0.1) if device == "cuda" else (torch.float32, 1e-4)
    runtime = transformers_runtime.runtime_for(deepcopy(source).to(device, dtype), LIMITS)
    completions = complete(runtime, [greedy(n, logprobs=0) for n in LENGTHS], overlap=True)
    for prompt, completion, length in zip(PROMPTS, completions, LENGTHS, strict=True):
        logits = source(torch.tensor([prompt + completion.token_ids])).logits[0]
        want = logits[len(prompt) - 1 : -1].log_softmax(-1)
        got = torch.tensor([found.logprob for found in completion.logprobs])
        assert (got - want[range(length), completion.token_ids]).abs().max() < tolerance
        assert (got - want.amax(-1)).abs().max() < 2 * tolerance


@families
def test_the_models_step_never_waits_for_the_device(family, monkeypatch):
    """What capture needs, checked with no GPU: no value is read back, and the kernels take it."""

    class NoReadBack(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output} & {*op.tags}, op
            assert op not in (torch.ops.aten.nonzero.default, torch.ops.aten.lift_fresh.default)
            return op(*args, **kwargs or {})

    monkeypatch.setattr(transformers_runtime, "ReferenceAttention", ShimAttention)
    model, calls = checkpoint(family).half(), []
    runtime = transformers_runtime.runtime_for(model, LIMITS)
    forward = model.forward

    def watched(**inputs):
        calls.append(inputs["input_ids"].shape[1])
        with NoReadBack():
            return forward(**inputs)

    model.forward = watched
    runtime.generate(random_prompts(3, 1, 2), greedy(3))
    assert calls == [16, 4, 4]  # 6 prompt tokens, padded to their bucket


@families
@pytest.mark.gpu
def test_captured_steps_equal_uncaptured_ones(family):
    model = checkpoint(family).to("cuda", torch.float16)
    settings = [
        SamplingParams(max_tokens=n, seed=n, temperature=n % 2, top_p=0.9, ignore_eos=True)
        for n in LENGTHS
    ]
    captured, plain = (
        transformers_runtime.runtime_for(model, LIMITS, capture=capture)
        for capture in (True, False)
    )
    got, want = (complete(runtime, settings, overlap=True) for runtime in (captured, plain))
    graphs = captured.backend.graphs.graphs
    assert {bucket.decode for bucket in graphs} == {True, False} and None not in graphs.values()
    assert not plain.backend.graphs.graphs
    assert [c.token_ids for c in got] == [c.token_ids for c in want]


def test_the_transformers_sample_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sample", str(tiny_checkpoint()), "Hello", "Good day"])
    transformers_runtime.main()
    out = capsys.readouterr().out
    assert out.startswith("Hello")
    assert len(out.partition("\nGood day")[2]) > 1


def test_the_deployment_sample_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sample", str(tiny_bundle())])
    deploy.main()
    lines = [line.split(": ", 1) for line in capsys.readouterr().out.splitlines()]
    texts = {way: [text for kind, text in lines if kind == way] for way, _ in lines}
    assert texts["backend"] == ["onnxruntime"]
    assert sorted(texts["asyncio"]) == sorted(texts["batch"])
    assert texts["step"] == texts["batch"][:1]
    assert texts["stream"]
