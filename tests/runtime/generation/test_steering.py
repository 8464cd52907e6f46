"""Grammars, logit biases, minimum lengths and prompt log probabilities."""

import hashlib
import json
import re
import threading
import time
from random import Random

import jsonschema
import pytest
import torch

from clikart_trt import ClikartError, Engine, SamplingParams
from clikart_trt.generation.constraints import Constraint
from tests.support.generation import Hooked, assert_all_freed, greedy, load, random_prompts
from tests.support.models import EOS, tiny_checkpoint
from tests.support.tokenizer_kinds import tokenizer_of

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"enum": [1, 22]}, "minItems": 4, "maxItems": 6},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
REGEX = r"( é[ab]/){8,12}[0-9]"
CHOICES = ["yes", 'no "way"\n', "🙂\x7f/"]
FORMATS = [{"json_schema": SCHEMA}, {"regex": REGEX}, {"choice": CHOICES}]


@pytest.fixture(scope="module")
def runtime():
    return load()


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_checkpoint())


def run(runtime, jobs, **options):
    with Engine(runtime, **options) as engine:
        requests = [engine.submit(prompt, params) for prompt, params in jobs]
        list(engine.run())
    return [c for request in requests for c in request.completions], engine.counters


def work_until(monkeypatch, is_done):
    """Makes each mask burn CPU time first, with the GIL released, as llguidance does."""
    make = Constraint.masks

    def masks(constraint, drafts):
        start, seconds = time.thread_time(), 0
        while not is_done(constraint, seconds):
            hashlib.sha256(bytes(200_000))
            seconds = time.thread_time() - start
        return make(constraint, drafts)

    monkeypatch.setattr(Constraint, "masks", masks)


@pytest.mark.parametrize("mode", ["overlap", "speculate", "preempt", "slow"])
def test_structured_output_is_valid_and_the_same_in_every_mode(runtime, mode, monkeypatch):
    jobs = [
        (prompt, SamplingParams(seed=1, n=2, max_tokens=150, ignore_eos=True, **form))
        for prompt, form in zip(random_prompts(30, 9, 40), FORMATS, strict=True)
    ]
    jobs.append(("free", greedy(40)))
    want, _ = run(runtime, jobs)
    for document, matched, chosen in zip(want[0:2], want[2:4], want[4:6], strict=True):
        jsonschema.validate(json.loads(document.text), SCHEMA)
        assert re.fullmatch(REGEX, matched.text)
        assert chosen.text in CHOICES
        assert {c.finish_reason for c in (document, matched, chosen)} == {"stop"}

    if mode == "slow":
        random = Random(0).random
        work_until(monkeypatch, lambda _, seconds: seconds > 0.01 or random() < 0.9 * (not seconds))
    other = load(num_blocks=10) if mode == "preempt" else runtime
    got, counters = run(other, jobs, overlap=True, speculate=4 * (mode in ("speculate", "slow")))
    assert [c.token_ids for c in got] == [c.token_ids for c in want]
    assert counters.preemptions or mode != "preempt"
    assert 0 < counters.accepted_tokens < counters.drafted_tokens or mode != "speculate"
    assert_all_freed(other)


def test_no_step_waits_for_a_slow_grammar(runtime, monkeypatch):
    go = threading.Event()
    with Engine(runtime) as engine:
        slow = engine.submit("a", SamplingParams(regex="a{9}", n=2))
        other = engine.submit("b", SamplingParams(regex="b{30}"))

        def is_done(constraint, seconds):
            is_stuck = constraint.grammar is slow.grammar and slow.completions[0].text
            return not is_stuck or go.is_set() or seconds > 30

        work_until(monkeypatch, is_done)
        while not other.done:
            engine.step()
        assert (slow.completions[0].text, other.completions[0].text) == ("a", "b" * 30)
        go.set()
        list(engine.run())
    assert [c.text for c in slow.completions] == ["a" * 9] * 2
    assert_all_freed(runtime)


@pytest.mark.parametrize("kind", ["byte-fallback", "unigram"])
def test_grammars_on_other_tokenizers(kind):
    runtime = load()
    runtime.tokenizer = tokenizer_of(kind, "{{ messages[0].content }}")
    chat = [{"role": "user", "content": "\n"}]
    for completion in runtime.generate([[5, 9]], SamplingParams(regex="[ab]{3}", n=4)):
        assert re.fullmatch("[ab]{3}", completion.text)
    if kind == "unigram":  # the other has more tokens than the model
        assert runtime.generate(chat, SamplingParams(choice=[" a ."], seed=0))[0].text == " a ."


def test_a_schema_may_be_a_pydantic_model_or_text(runtime):
    import pydantic

    class Light(pydantic.BaseModel, extra="forbid"):
        on: bool

    for schema in (Light, json.dumps(Light.model_json_schema())):
        Light.model_validate_json(runtime.generate("a", SamplingParams(json_schema=schema))[0].text)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"json_schema": {"not": {"type": "string"}}}, "Unimplemented keys"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {}, "regex": "a"}, "one of"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"choice": []}, "at least one"),
        ({"logit_bias": {999: 1}}, "end at 259"),
        ({"logit_bias": {1: float("nan")}}, "-100 to 100"),
        ({"min_tokens": 9, "max_tokens": 8}, "more than max_tokens"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "is none"),
        ({"continue_final_message": True}, "chat messages"),
        ({"tool_choice": "required"}, "with tools"),
        ({"tools": [{"name": "f"}]}, "Each tool"),
    ],
)
def test_bad_settings_are_refused(runtime, settings, cause):
    with pytest.raises(ClikartError, match=cause):
        runtime.generate("a", SamplingParams(**settings))


@pytest.mark.parametrize("options", [{"overlap": True}, {"speculate": 3}], ids=str)
def test_bias_and_min_tokens_equal_transformers(runtime, reference, options):
    bias = {EOS: 50.0, 7: 3.0, 9: -100.0}
    want = reference.generate(
        torch.tensor([[5, 6]]),
        max_new_tokens=30,
        min_new_tokens=20,
        sequence_bias={(token,): value for token, value in bias.items()},
    )
    params = SamplingParams(temperature=0, min_tokens=20, logit_bias=bias, logprobs=0)
    (got, _), _ = run(runtime, [([5, 6], params), ([5], greedy())], **options)
    assert got.token_ids == want[0, 2:].tolist()
    assert got.logprobs[-1].logprob < -1  # of the raw logits


def test_min_tokens_holds_off_stop_strings_but_not_a_finished_grammar(runtime):
    params = SamplingParams(regex="a{9}", stop="a", min_tokens=3)
    assert runtime.generate("a", params)[0].text == "aaa"
    assert runtime.generate("a", SamplingParams(choice=["ab"], min_tokens=9))[0].text == "ab"


@pytest.mark.parametrize(
    ("layout", "options"),
    [("paged", {}), ("paged", {"num_blocks": 12}), ("continuous", {}), ("concat", {})],
)
def test_prompt_logprobs_equal_transformers_cached_or_not(reference, layout, options):
    runtime, rows = load(layout=layout, **options), []
    object.__setattr__(runtime.limits, "max_rows", 16)
    runtime.loop = type(runtime.loop)(runtime)
    Hooked(runtime, lambda batch: rows.append(len(batch.logit_rows)))
    prompts = random_prompts(90, 1, 33, 70)
    runtime.generate(prompts, greedy(1))
    jobs = [(p, greedy(30 * (i % 3), prompt_logprobs=i, n=2)) for i, p in enumerate(prompts)]
    got, _ = run(runtime, [("first", greedy(120)), *jobs], overlap=True)
    assert max(rows) == 16
    for index, prompt in enumerate(prompts):
        with torch.no_grad():
            want = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        found = got[2 + 2 * index].prompt_logprobs
        assert len(got[2 + 2 * index].token_ids) == 30 * (index % 3)
        assert [f.token_id for f in found] == prompt[1:]
        chosen = want[range(len(want)), prompt[1:]].tolist()
        assert [f.logprob for f in found] == pytest.approx(chosen, abs=1e-3)
        assert [list(f.top) for f in found] == want.topk(index).indices.tolist()


def test_a_long_text_is_refused_after_a_slice_of_it(monkeypatch):
    runtime, seen = load(), []
    encode = type(runtime.tokenizer).encode
    monkeypatch.setattr(
        type(runtime.tokenizer),
        "encode",
        lambda self, text, **more: seen.append(len(text)) or encode(self, text, **more),
    )
    for prompt in ("1 " * 500_000, [{"role": "user", "content": "1 " * 500_000}]):
        with pytest.raises(ClikartError, match="over 256 tokens"):
            runtime.generate(prompt)
    assert sum(seen) < 20_000
