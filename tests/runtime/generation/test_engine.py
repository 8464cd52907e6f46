"""Whatever the scheduler does to a request, its answer is the one that it gets alone."""

import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from clikart_trt import ClikartError, Engine, Runtime, SamplingParams
from clikart_trt.generation import RequestError, StepError
from tests.support.generation import (
    Hooked,
    assert_all_freed,
    greedy,
    load,
    random_prompts,
    stepwise_greedy,
)

MODES = {"plain": {}, "overlap": {"overlap": True}, "speculate": {"speculate": 3}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def run(runtime, prompts, params, **options):
    with Engine(runtime, **options) as engine:
        requests = [engine.submit(prompt, params) for prompt in prompts]
        list(engine.run())
    assert_all_freed(runtime)
    return [c.token_ids for request in requests for c in request.completions], engine


@every_mode
@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", "paged"), ("gemma2", "paged"), ("llama", "continuous"), ("llama", "concat")],
)
def test_more_requests_than_the_batch_in_chunks(family, layout, mode):
    runtime, prompts = load(family, layout), random_prompts(1, 90, 5, 33, 16, 17, 2, 64, 48, 7, 3)
    widths = []
    Hooked(runtime, lambda batch: widths.append(len(batch.positions)))
    got, _ = run(runtime, prompts, greedy(20), max_step_tokens=24, **mode)
    assert max(widths) == 24
    assert got == [stepwise_greedy(runtime, prompt, 20) for prompt in prompts]


@every_mode
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("prefix_reuse", [True, False])
def test_preempted_requests_resume_with_the_same_samples(family, prefix_reuse, mode):
    prompts = random_prompts(20, 9, 31, 14, 3, 25)
    params = SamplingParams(max_tokens=60, seed=5, ignore_eos=True, frequency_penalty=0.3, n=2)
    tight = load(family, num_blocks=10, prefix_reuse=prefix_reuse)
    got, engine = run(tight, prompts, params, **mode)
    assert engine.counters.preemptions > 0
    assert got == run(load(family), prompts, params)[0]


def test_requests_end_in_their_order_of_arrival_under_pressure():
    with Engine(load(num_blocks=6)) as engine:
        requests = [engine.submit(prompt, greedy(50)) for prompt in random_prompts(*[10] * 12)]
        assert [delta.request for delta in engine.run()] == requests


@every_mode
def test_requests_join_and_leave_with_their_own_settings(mode):
    runtime, prompts = load(), random_prompts(12, 40, 3, 21)
    settings = [
        greedy(25),
        SamplingParams(max_tokens=9, seed=1, top_p=0.8, logprobs=2),
        SamplingParams(max_tokens=15, seed=2, top_k=5, repetition_penalty=1.5),
        SamplingParams(max_tokens=7, seed=3, min_p=0.1, temperature=1.5),
    ]
    with Engine(runtime, **mode) as engine:
        requests = []
        for prompt, params in zip(prompts, settings, strict=True):
            requests.append(engine.submit(prompt, params))
            dropped = engine.submit(prompt, greedy(99))
            engine.step(), engine.step()
            engine.cancel(dropped)
            assert dropped.completions[0].finish_reason == "cancelled"
        list(engine.run())
    for request, prompt, params in zip(requests, prompts, settings, strict=True):
        assert request.completions[0].token_ids == runtime.generate(prompt, params)[0].token_ids
    assert_all_freed(runtime)


def test_overlap_launches_a_step_before_reading_the_last():
    runtime, seen = load(), []
    with Engine(runtime, overlap=True) as engine:
        request = engine.submit([5, 6], greedy(4), stream=True)
        Hooked(runtime, lambda batch: seen.append(len(request.completions[0].token_ids)))
        list(engine.run())
    assert seen == [0, 0, 1, 2]


@every_mode
def test_generated_tokens_become_a_reusable_prefix_of_their_own_salt(mode):
    runtime, (prompt,) = load(), random_prompts(10)
    (first,), _ = run(runtime, [prompt], greedy(45), **mode)
    with Engine(runtime) as engine:
        same, other = (engine.submit(prompt + first, greedy(), salt=salt) for salt in (None, "b"))
        list(engine.run())
    assert [r.completions[0].cached_tokens for r in (same, other)] == [48, 0]
    assert same.completions[0].token_ids == other.completions[0].token_ids


def test_prompts_that_arrive_together_compute_their_shared_opening_once():
    opening, *endings = random_prompts(96, 3, 20, 9, 1)
    completions = load().generate([opening + ending for ending in endings], greedy())
    assert [completion.cached_tokens for completion in completions] == [0, 96, 96, 96]


def test_n_samples_fork_one_prompt():
    runtime, fed = load(prefix_reuse=False), []
    Hooked(runtime, lambda batch: fed.append(len(batch.positions)))
    params = SamplingParams(max_tokens=5, n=4, seed=0, ignore_eos=True)
    samples, _ = run(runtime, random_prompts(100), params)
    assert sum(fed) == 100 + 3 + 4 * 4
    assert len({tuple(sample) for sample in samples}) == 4
    assert samples == run(load(layout="concat"), random_prompts(100), params)[0]


def test_speculation_saves_steps_on_repetitive_text():
    runtime, prompts = load(), random_prompts(4, 9)
    looping = greedy(100, repetition_penalty=0.2)
    want, plain = run(runtime, prompts, looping)
    got, drafting = run(runtime, prompts, looping, speculate=4)
    assert got == want
    assert drafting.counters.steps < plain.counters.steps / 2


@every_mode
def test_stop_tokens_and_the_end_of_the_context(mode):
    runtime, (prompt, long) = load(), random_prompts(8, 250)
    free = stepwise_greedy(runtime, prompt, 12)
    until = free[: free.index(free[6]) + 1]
    assert run(runtime, [prompt], greedy(stop_token_ids=[free[6]]), **mode)[0] == [until]
    runtime.eos_token_ids = (free[6],)
    (ended,) = runtime.generate(prompt, greedy(ignore_eos=False))
    assert (ended.token_ids, ended.finish_reason) == (until, "stop")
    assert ended.text == runtime.generate(prompt, greedy(len(until) - 1))[0].text
    assert len(run(runtime, [long], greedy(None), **mode)[0][0]) == 7


@every_mode
def test_logprobs_are_the_models(mode):
    runtime, (prompt,) = load(), random_prompts(8)
    params = SamplingParams(max_tokens=20, seed=0, logprobs=3, repetition_penalty=0.2)
    with Engine(runtime, **mode) as engine:
        (completion,) = engine.submit(prompt, params).completions
        list(engine.run())
    whole = runtime.step([runtime.cache.add_sequence()], [prompt + completion.token_ids], "all")
    rows = whole[len(prompt) - 1 : -1].log_softmax(-1)
    for row, token, found in zip(rows, completion.token_ids, completion.logprobs, strict=True):
        assert (found.token_id, list(found.top)) == (token, row.topk(3).indices.tolist())
        assert found.logprob == pytest.approx(float(row[token]), abs=1e-4)


@every_mode
def test_a_failed_step_fails_only_its_own_requests(mode):
    runtime, prompts = load(), random_prompts(*[6] * 10)
    with Engine(runtime, **mode) as engine:
        requests = [engine.submit(prompt, greedy()) for prompt in prompts]
        engine.step()
        hook = Hooked(runtime, lambda batch: 1 / 0)
        assert [delta.finish_reason for delta in engine.step()] == ["error"] * 8
        hook.before = lambda batch: None
        list(engine.run())
    assert all(isinstance(request.error, StepError) for request in requests[:8])
    assert engine.status().lost is None
    for request, prompt in zip(requests[8:], prompts[8:], strict=True):
        assert request.completions[0].token_ids == stepwise_greedy(runtime, prompt, 12)
    assert_all_freed(runtime)


@pytest.mark.parametrize("params", [greedy(), SamplingParams(max_tokens=5, top_p=0.5)])
def test_logits_that_are_not_finite_fail_that_request_alone(params):
    runtime = load()
    with Engine(runtime) as engine:
        bad, good = (
            engine.submit(p, replace(params, ignore_eos=True)) for p in random_prompts(4, 4)
        )
        forward = runtime.backend.forward
        runtime.backend.forward = lambda batch: [
            forward(batch)[0].index_fill(0, torch.tensor(0), math.nan)
        ]
        engine.step()
        runtime.backend.forward = forward
        list(engine.run())
    assert "not finite" in str(bad.error)
    assert good.completions[0].finish_reason == "length"


def test_drafts_stay_within_the_rows_of_the_head():
    loaded, rows, prompts = load(), [], random_prompts(4, 9, 5)
    limits = replace(loaded.limits, max_rows=8)
    runtime = Runtime(
        loaded.cache, loaded.backend, limits=limits, vocab=loaded.vocab, backend_name=""
    )
    Hooked(runtime, lambda batch: rows.append(len(batch.logit_rows)))
    looping = greedy(60, repetition_penalty=0.2)
    assert run(runtime, prompts, looping, speculate=6)[0] == run(runtime, prompts, looping)[0]
    assert max(rows) == 8


@pytest.mark.parametrize("prefix_reuse", [True, False])
def test_a_cache_held_by_others_gives_an_error_and_no_endless_loop(prefix_reuse):
    runtime = load(num_blocks=6, prefix_reuse=prefix_reuse)
    runtime.step([runtime.cache.add_sequence()], random_prompts(60))
    with pytest.raises(ClikartError, match="no room"):
        run(runtime, random_prompts(50, seed=1), greedy(), max_step_tokens=8)


def test_prompts_come_as_text_ids_or_chat():
    runtime, chat = load(), [{"role": "user", "content": "Hi"}]
    ids = runtime.tokenizer.encode("<s>user: Hi</s><s>assistant: ")
    answers = runtime.generate([chat, ids, "<s>user: Hi</s><s>assistant: "], greedy())
    assert [c.prompt_token_ids for c in answers] == [ids] * 3
    for single in (chat, ids, torch.tensor([ids])):
        assert runtime.generate(single, greedy())[0].text == answers[0].text
    assert runtime.generate([]) == []
    (completion,) = runtime.generate([given := np.array(ids, np.int32)], greedy())
    given[:] = 0
    assert json.loads(json.dumps(asdict(completion), default=list))["prompt_token_ids"] == ids


def test_a_bundle_with_no_tokenizer_takes_and_gives_ids():
    runtime = load()
    runtime.tokenizer = None
    (completion,) = runtime.generate([[5, 6]], greedy())
    assert (completion.text, completion.token_ids) == ("", stepwise_greedy(runtime, [5, 6], 12))
    for prompt, params in (("text", None), ([5], greedy(stop="x"))):
        with pytest.raises(RequestError, match="tokenizer"):
            runtime.generate([prompt], params)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([999], "out of range"),
        ("\ud800", "Unicode"),
        ([1] * 65, "more memory"),
        ([{"content": "Hi"}], "role"),
        (None, "whole numbers"),
    ],
)
def test_one_bad_prompt_is_refused_before_any_step(prompt, cause):
    runtime = load(num_blocks=4)
    Hooked(runtime, lambda batch: pytest.fail("the backend ran"))
    with pytest.raises(RequestError, match=cause):
        runtime.generate(["fine", prompt])
    assert_all_freed(runtime)
