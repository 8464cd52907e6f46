"""`Runtime.load` and `step`."""

import os
import subprocess
import sys

import pytest
import torch

from clikart_plugins.ops.attention.reference import ReferenceAttention
from clikart_trt import ClikartError, Runtime
from tests.support.generation import Hooked, greedy, load, random_prompts
from tests.support.models import VOCAB, tiny_bundle, tiny_checkpoint

LAYOUTS = ["paged", "continuous", "concat"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_steps_give_the_logits_of_transformers(layout):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint())
    first, second = random_prompts(20, 9)
    want = [model(torch.tensor([prompt])).logits[0].detach() for prompt in (first, second)]
    runtime = load(layout=layout)
    a, b = runtime.cache.add_sequence(), runtime.cache.add_sequence()
    last = runtime.step([a, b], [first[:19], second[:2]])
    every = runtime.step([b, a], [second[2:], first[19:]], logits="all")
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(last, torch.stack([want[0][18], want[1][1]]), **close)
    torch.testing.assert_close(every, torch.cat([want[1][2:], want[0][19:]]), **close)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_steps_never_reach_the_backend(layout):
    runtime = load(layout=layout)
    a, b, freed = (runtime.cache.add_sequence() for _ in range(3))
    runtime.cache.free(freed)
    Hooked(runtime, lambda batch: pytest.fail("the backend ran"))
    for handles, tokens, cause in [
        ([a], [[]], "empty"),
        ([], [], "at least one"),
        ([a, b], [[1]], "2 handles"),
        ([a], [[VOCAB]], f"{VOCAB} is out of range"),
        ([a], [[-1]], "out of range"),
        ([a], [[2**32 + 1]], "out of range"),
        ([a], [[2**70]], "whole numbers"),
        ([a], [[1.5]], "whole numbers"),
        ([a], ["text"], "whole numbers"),
        ([a], [7], "flat list"),
        ([a], [[1, [2]]], "flat list"),
        ([freed], [[1]], "freed"),
        ([a, a], [[1], [2]], "twice|more than once"),
        ([a], [[1] * 257], "256"),
        ([a, b], [[1] * 1500] * 2, "--max-tokens"),
    ]:
        with pytest.raises(ClikartError, match=cause):
            runtime.step(handles, tokens)
    with pytest.raises(ClikartError, match="lists"):
        runtime.step(a, [1])
    with pytest.raises(ClikartError, match="SamplingParams"):
        runtime.generate([1], {"max_tokens": 2})
    with pytest.raises(ClikartError, match="last"):
        runtime.step([a], [[1]], logits="first")
    assert runtime.cache.length(a) == runtime.cache.length(b) == 0


def test_a_failed_step_rolls_back_and_leaves_no_prefix():
    runtime = load()
    (prompt,) = random_prompts(40)
    handle = runtime.cache.add_sequence()
    hook = Hooked(runtime, lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runtime.step([handle], [prompt])
    assert runtime.cache.length(handle) == 0
    assert runtime.cache.length(runtime.cache.add_sequence(prompt)) == 0

    hook.before = lambda batch: None
    whole = runtime.step([handle], [prompt])
    reused = runtime.cache.add_sequence(prompt)
    assert runtime.cache.length(reused) == 32
    torch.testing.assert_close(runtime.step([reused], [prompt[32:]]), whole, atol=1e-4, rtol=0)


def test_the_cache_type_and_size_are_chosen_at_load():
    exact, small = load(num_blocks=4), load(num_blocks=4, kv_dtype="fp8")
    assert exact.cache.capacity_bytes == 4 * small.cache.capacity_bytes
    want, got = (rt.step([rt.cache.add_sequence()], random_prompts(30)) for rt in (exact, small))
    assert 0 < (got - want).norm() / want.norm() < 0.2
    with pytest.raises(ClikartError, match="fp8"):
        load(kv_dtype="int3")
    with pytest.raises(ClikartError, match="num_blocks"):
        load(block_size=8)
    with pytest.raises(ClikartError, match="--layout paged"):
        Runtime.load(tiny_bundle(layout="concat"), kv_dtype="fp8")


@pytest.mark.parametrize("package", ["clikart_trt", "clikart_builder"])
def test_importing_a_package_turns_onnxruntimes_telemetry_off(package):
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    code = f"import os, {package}; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"1"


@pytest.mark.parametrize(("policy", "threads"), [("PASSIVE", 2), ("", 1)])
def test_cpu_attention_uses_only_threads_that_sleep_when_idle(policy, threads, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    seen, before = set(), torch.get_num_threads()

    class Watched(ReferenceAttention):
        def run(self, *arguments):
            seen.add(torch.get_num_threads())
            super().run(*arguments)

    torch.set_num_threads(2)
    try:
        load(attention=Watched).generate([5], greedy(1))
        assert (seen, torch.get_num_threads()) == ({threads}, 2)
    finally:
        torch.set_num_threads(before)
