"""Structured output, tools, reasoning, echo and `/v1/responses`, through the `openai` client."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.generation import greedy, load, openai_client, serving
from tests.support.scripted import scripted
from tests.support.tokenizer_kinds import tokenizer_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions

ASK = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.name or m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    windy: bool


OSLO = Weather(city="Oslo", windy=True)
TOOL = openai.pydantic_function_tool(Weather)
CALL = f'<tool_call>\n{{"name": "Weather", "arguments": {OSLO.model_dump_json()}}}\n</tool_call>'


@pytest.fixture(scope="module")
def client():
    with serving(load()) as (port, _), openai_client(port) as client:
        yield client


@pytest.fixture(scope="module")
def told():
    """A client, and the script that its model follows."""
    runtime = scripted(tokenizer_of("byte-fallback", TEMPLATE))
    with serving(runtime) as (port, _), openai_client(port) as client:
        yield client, runtime.backend


def test_parse_and_stream_give_the_model_of_a_schema(client):
    ask = {"model": "tiny", "messages": ASK, "response_format": Weather, "n": 2, "seed": 0}
    parsed = [choice.message.parsed for choice in client.chat.completions.parse(**ask).choices]
    assert all(isinstance(value, Weather) for value in parsed)
    with client.chat.completions.stream(**ask) as stream:
        assert [c.message.parsed for c in stream.get_final_completion().choices] == parsed
    ask = {"model": "tiny", "input": "Hi", "text_format": Weather}
    assert isinstance(client.responses.parse(**ask).output_parsed, Weather)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["[7]"]}},
        {"structured_outputs": {"regex": r"\[7\]"}},
        {"structured_outputs": {"json": {"const": [7]}}},
        {"guided_choice": ["[7]"]},
        {"guided_regex": r"\[7\]"},
        {"guided_json": '{"const": [7]}'},
    ],
    ids=str,
)
def test_the_formats_of_vllm(client, fields):
    (choice,) = client.completions.create(model="tiny", prompt="Hi", extra_body=fields).choices
    assert (choice.text, choice.finish_reason) == ("[7]", "stop")


def test_json_mode_takes_any_object_and_nothing_else(told):
    client, script = told
    ask = {"model": "tiny", "messages": ASK, "response_format": {"type": "json_object"}}
    script.reply = '"a": [1, null]}'  # after a space, where the grammar wants a brace
    (choice,) = client.chat.completions.create(**ask, temperature=0).choices
    assert choice.message.content == '{"a": [1, null]}'


def test_a_named_call_is_valid_on_a_random_model():
    runtime = load()
    runtime.tokenizer.chat_template = "{{ tools[0].function.name }}"
    choice = {"type": "function", "function": {"name": "Weather"}}
    with serving(runtime) as (port, _), openai_client(port) as client:
        reply = client.chat.completions.parse(
            model="tiny", messages=ASK, tools=[TOOL], tool_choice=choice
        )
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)


def test_reasoning_and_parallel_calls_go_out_and_come_back(told):
    client, script = told
    script.reply = f"<think>Hm.</think>{CALL}\n{CALL}"
    ask = {"model": "tiny", "tools": [TOOL], "tool_choice": "required", "temperature": 0}
    with client.chat.completions.stream(messages=ASK, **ask) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (streamed, client.chat.completions.parse(messages=ASK, **ask).choices[0]):
        message = choice.message
        assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "Hm.")
        assert [call.function.parsed_arguments for call in message.tool_calls] == [OSLO, OSLO]
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in message.tool_calls
        ]
        script.reply = "Fine."
        chat = [*ASK, message, *results]
        answer = client.chat.completions.create(model="tiny", messages=chat, tools=[TOOL])
        assert answer.choices[0].message.content == "Fine."
        assert script.tokenizer.decode(script.prompt).count("Sun") == 2
        script.reply = f"<think>Hm.</think>{CALL}\n{CALL}"


def test_responses_whole_and_streamed(told):
    client, script = told
    script.reply = f"<think>Hm.</think>So:{CALL}"
    tool = {"type": "function", "name": "Weather", "parameters": Weather.model_json_schema()}
    ask = {"model": "tiny", "input": "Hi", "instructions": "Be brief.", "tools": [tool]}
    raw = client.responses.with_raw_response.create(**ask)
    whole = Response.model_validate_json(raw.http_response.text)
    with client.responses.stream(**ask) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_response()
    assert (kinds[0], kinds[-1]) == ("response.created", "response.completed")
    for event in client.responses.create(**ask, stream=True):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "So:")
        assert Weather.model_validate_json(call.arguments) == OSLO

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    script.reply = "Fine and dry."
    again = client.responses.create(
        model="tiny", input=[*ASK, *streamed.output, result], max_output_tokens=5
    )
    assert (again.status, again.output_text, again.usage.output_tokens) == ("incomplete", "Fine", 5)
    assert "assistant: So:\n<tool_call>" in script.tokenizer.decode(script.prompt)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="tiny", input="Hi", previous_response_id=again.id)


def test_names_template_variables_and_harmless_fields(told):
    client, script = told
    script.reply, named = "a", [ASK[0] | {"name": "Ann"}]
    harmless = {
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "prompt_cache_key": "k",
        "top_k": -1,
    }
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        chunks = client.chat.completions.create(
            model="tiny",
            messages=named,
            stream=True,
            stream_options={"include_usage": True, "continuous_usage_stats": True},
            extra_body=harmless | off,
        )
        assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 2]
        assert script.tokenizer.decode(script.prompt) == "Ann: Hi</s><think></think>"


def test_logprobs_keep_the_bytes_and_offsets_of_parts_of_a_character(told):
    client, script = told
    script.reply = "aé!"
    ask = {"model": "tiny", "max_tokens": 4}
    chat = client.chat.completions.create(messages=ASK, logprobs=True, **ask).choices[0]
    assert [entry.bytes for entry in chat.logprobs.content] == [[32, 97], [0xC3], [0xA9], [33]]
    (whole,) = client.completions.create(prompt="bé", echo=True, logprobs=0, **ask).choices
    parts = ["bytes:\\xc3", "bytes:\\xa9"]
    assert whole.text == "bé aé!"
    assert whole.logprobs.tokens == ["<s>", " ", "b", *parts, " a", *parts, "!"]
    assert whole.logprobs.text_offset == [0, 0, 0, 1, 1, 2, 4, 4, 5]
    chunks = client.completions.create(prompt="bé", echo=True, logprobs=0, stream=True, **ask)
    offsets = [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(client, max_tokens):
    prompt = "The same opening, twice over, " * 3
    (want,) = load().generate(prompt, greedy(0, prompt_logprobs=1))
    values = pytest.approx([None, *(found.logprob for found in want.prompt_logprobs)], abs=1e-4)
    ask = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens}
    (choice,) = client.completions.create(**ask, echo=True, logprobs=1).choices
    assert choice.logprobs.token_logprobs[: len(prompt)] == values
    assert len(choice.logprobs.top_logprobs) == len(prompt) + max_tokens
    assert choice.text.startswith(prompt)
    (choice,) = client.completions.create(**ask, extra_body={"prompt_logprobs": 0}).choices
    assert [e and next(iter(e.values()))["logprob"] for e in choice.prompt_logprobs] == values


def test_logit_bias_and_min_tokens(client):
    ask = {"model": "tiny", "prompt": "Hi", "logit_bias": {"2": 100}}
    assert client.completions.create(**ask).usage.completion_tokens == 1
    reply = client.completions.create(**ask, max_tokens=30, extra_body={"min_tokens": 20})
    assert reply.usage.completion_tokens == 21
    assert reply.choices[0].finish_reason == "stop"
