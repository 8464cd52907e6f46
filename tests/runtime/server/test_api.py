"""The API through the official `openai` client."""

import openai
import pytest

from clikart_trt import SamplingParams
from tests.support.generation import greedy, load, openai_client, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
GREEDY = {"model": "tiny", "max_tokens": 12, "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def direct():
    return load()


@pytest.fixture(scope="module")
def client():
    with serving(load()) as (port, _), openai_client(port) as client:
        yield client


def test_models(client):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len) == ("tiny", 256)
    assert client.models.retrieve("tiny") == card
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="only 'tiny'"):
        client.completions.create(model="other", prompt="Hi")


@pytest.mark.parametrize("prompt", ["Hello", ["Hello", "Hi"], [5, 6], [[5, 6], [7]]], ids=str)
def test_completions_equal_generate(client, direct, prompt):
    settings = {"max_tokens": 9, "seed": 3, "n": 2, "top_p": 0.9, "presence_penalty": 0.5}
    extras = {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2}
    want = direct.generate(prompt, SamplingParams(**settings, **extras))
    reply = client.completions.create(
        model="tiny", prompt=prompt, **settings, extra_body=extras | {"return_token_ids": True}
    )
    assert [(c.index, c.text, c.token_ids, c.finish_reason) for c in reply.choices] == [
        (i, c.text, c.token_ids, c.finish_reason) for i, c in enumerate(want)
    ]
    assert reply.usage.completion_tokens == sum(len(c.token_ids) for c in want)
    assert reply.usage.prompt_tokens == sum(len(c.prompt_token_ids) for c in want[::2])


def test_chat_whole_and_streamed(client, direct):
    (want,) = direct.generate(CHAT, greedy())
    message = client.chat.completions.create(messages=CHAT, **GREEDY).choices[0].message
    assert (message.role, message.content) == ("assistant", want.text)

    in_parts = [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
    *chunks, last = client.chat.completions.create(
        messages=in_parts, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == want.text
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * 11
    assert [choice.finish_reason for choice in choices] == [None] * 11 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert last.usage.prompt_tokens_details.cached_tokens == 32

    # A reply, sent back as the client gave it, is a valid message.
    again = client.chat.completions.create(
        messages=[*CHAT, message.model_dump(), CHAT[1]], **GREEDY
    )
    assert again.usage.prompt_tokens > last.usage.total_tokens


def test_a_salt_keeps_cached_tokens_apart(client):
    def cached(salt):
        reply = client.completions.create(
            model="tiny", prompt="s" * 40, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 32]


def test_a_stop_string_ends_a_stream(client, direct):
    text = direct.generate("Hello", greedy())[0].text
    stop = text[4:6]
    chunks = list(client.completions.create(prompt="Hello", stop=stop, stream=True, **GREEDY))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_logprobs_in_both_forms(client, direct):
    (want,) = direct.generate(CHAT, greedy(logprobs=2))
    values = pytest.approx([found.logprob for found in want.logprobs], abs=1e-4)
    chat = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **GREEDY)
    entries = chat.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == values
    assert [entry.token for entry in entries] == [
        direct.tokenizer.decode([t]) for t in want.token_ids
    ]
    assert all(len(entry.top_logprobs) == 2 for entry in entries)
    plain = client.completions.create(prompt=want.prompt_token_ids, logprobs=2, **GREEDY)
    logprobs = plain.choices[0].logprobs
    assert logprobs.token_logprobs == values
    assert [max(top.values()) for top in logprobs.top_logprobs] == values


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"store": True}, "store"),
        ({"guided_regex": "("}, "regex"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs"),
        ({"best_of": 2}, "best_of"),
        ({"made_up": 1}, "made_up"),
        ({"stream_options": {"made_up": 1}}, "stream_options"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 255}, "max_tokens"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [9999]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": "x" * 300}, "prompt"),
        ({"prompt": ["x"] * 300}, "n"),
        ({"stop": ["x"] * 17}, "stop"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_served_is_refused_by_name(client, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt="Hi", stream=stream, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_schema"}},
        {"top_logprobs": 2},
        {"reasoning_effort": "high"},
        {"tool_choice": "required"},
        {"chat_template_kwargs": {"chat_template": "x"}},
    ],
    ids=lambda value: str(value)[:40],
)
def test_chat_refuses_what_it_cannot_do(client, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=CHAT, extra_body=fields)
    assert refusal.value.param in fields


def test_unsupported_parameters_pass_when_they_ask_for_nothing(client):
    idle = {"echo": False, "best_of": 1, "logit_bias": {}, "suffix": None, "stop": None}
    assert client.completions.create(prompt="Hi", **idle, **GREEDY).usage.completion_tokens == 12


def test_with_no_tokenizer_the_reply_has_token_ids(direct):
    runtime = load()
    runtime.tokenizer = None
    with serving(runtime) as (port, _), openai_client(port) as client:
        (choice,) = client.completions.create(prompt=[5, 6], logprobs=0, **GREEDY).choices
    assert choice.token_ids == direct.generate([5, 6], greedy())[0].token_ids
