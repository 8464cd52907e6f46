"""Tool calls and reasoning, for templates of several forms."""

import copy
import json

import jsonschema
import pytest

from clikart_trt import ClikartError, SamplingParams
from tests.support.generation import load
from tests.support.models import EOS
from tests.support.scripted import scripted
from tests.support.tokenizer_kinds import tokenizer_of

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "</tool_call>"]}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"required": ["city"]}},
    },
    {"type": "function", "function": {"name": "time"}},
]
ASK = [{"role": "user", "content": "Hi"}]
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
CALLS = {
    "tags": "{% for f in fs %}<tool_call>\n{{ f | tojson }}\n</tool_call>{% endfor %}",
    "xml": "{% for f in fs %}<tool_call>\n<function={{ f.name }}>{% for k in f.arguments %}"
    "<parameter={{ k }}>{{ f.arguments[k] }}</parameter>{% endfor %}</function>\n</tool_call>"
    "{% endfor %}",
    "list": "[CALLS] {{ fs | tojson }}",
    "bare": '{"name": "{{ fs[0].name }}", "parameters": {{ fs[0].arguments | tojson }}}',
}


def model(form="tags", opening="", special=()):
    """Its template writes calls in that form, and `opening` at the start of a reply."""
    tokenizer = copy.deepcopy(tokenizer_of("byte-level"))
    tokenizer.add_tokens(["<|im_start|>", "[CALLS]", *special], special_tokens=True)
    tokenizer.chat_template = (
        "{{ tools | tojson if tools }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% set fs = m.tool_calls | map(attribute='function') | list %}"
        + CALLS[form]
        + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% if enable_thinking is false %}<think></think>\n{% endif %}{% endif %}"
    )
    return scripted(tokenizer)


def reply(runtime, text, chat=ASK, **settings):
    """The reasoning, answer, calls and finish reason, which a stream must also give."""
    runtime.backend.reply = text
    params = SamplingParams(temperature=0, **{"max_tokens": 300} | settings)
    (whole,), deltas = runtime.generate(chat, params), list(runtime.stream(chat, params))
    assert "".join(d.text for d in deltas) == whole.text
    assert "".join(d.reasoning for d in deltas) == whole.reasoning
    assert [c[1:] for d in deltas for c in d.tool_calls] == [c[1:] for c in whole.tool_calls]
    calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in whole.tool_calls]
    return whole.reasoning, whole.text, calls, whole.finish_reason


def written(runtime, *functions):
    """These calls, as the model's own template writes them."""
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": f} for f in functions],
    }
    text = runtime.tokenizer.apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|im_start|>assistant\n").removesuffix("</s>")


@pytest.mark.parametrize("form", CALLS)
def test_calls_are_read_in_the_form_that_the_template_writes(form):
    runtime = model(form)
    calls = [OSLO] if form == "bare" else [OSLO, {"name": "time", "arguments": {}}]
    text = f"<think>\nWell.\n</think>\n\nSure.\n{written(runtime, *calls)}"
    assert reply(runtime, text, tools=TOOLS) == ("Well.", "Sure.", calls, "tool_calls")
    want = runtime.tokenizer.apply_chat_template(
        ASK, tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert runtime.backend.prompt == want
    assert reply(runtime, text, tools=TOOLS, parallel_tool_calls=False)[2] == [OSLO]
    assert reply(runtime, text, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


@pytest.mark.parametrize(
    "text",
    [
        "a <tool_call>{oops</tool_call> b",
        '<tool_call>{"name": "other"}</tool_call>',
        "<tool_call>{",
    ],
)
def test_a_call_that_cannot_be_read_stays_text(text):
    assert reply(model(), f"<think>a</think>{text}", tools=TOOLS) == ("a", text, [], "stop")


def test_the_tokenizers_own_response_template_comes_first():
    runtime = model(special=["<plan>", "</plan>"])
    fields = {"thinking": {"open": "<plan>", "close": "</plan>"}, "content": {}}
    runtime.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    assert reply(runtime, "<plan>a b</plan>c<s>d") == ("a b", "cd", [], "stop")


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_grammar_leaves_reasoning_free(opening):
    runtime = model(opening=opening)
    text = "<think>\nWell {</think>\n\n".removeprefix(opening) + '"<\0think>"'
    assert reply(runtime, text, json_schema={"type": "string"})[:2] == ("Well {", '"<think>"')


def test_template_arguments_and_a_continued_message():
    runtime, off = model(), {"chat_template_kwargs": {"enable_thinking": False}}
    assert reply(runtime, "<think>a</think>b", choice=["c"], **off)[:2] == ("", "c")
    assert runtime.tokenizer.decode(runtime.backend.prompt).endswith("<think></think>\n")
    chat = [*ASK, {"role": "assistant", "content": "It is"}]
    assert reply(runtime, " so", chat, continue_final_message=True)[1] == " so"
    assert runtime.tokenizer.decode(runtime.backend.prompt).endswith("assistant\nIt is")


@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")])
def test_a_strict_tool_is_free_to_call_but_not_to_call_wrongly(special):
    runtime = model(special=special)
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert reply(runtime, "No need.", tools=tools) == ("", "No need.", [], "stop")
    text = "So:" + written(runtime, OSLO).replace("Oslo", "Osaa")
    assert reply(runtime, text, tools=tools) == ("", "So:", [OSLO], "tool_calls")


def test_forced_calls_are_valid_on_a_model_that_knows_no_tools():
    runtime, counts = load(), set()
    tools = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]
    runtime.tokenizer.chat_template = "{{ tools[0].function.name }}{{ messages[-1].content }}"
    for choice in ("required", {"type": "function", "function": {"name": "f"}}):
        params = SamplingParams(tools=tools, tool_choice=choice, n=8, seed=0, logit_bias={EOS: 2})
        for completion in runtime.generate(ASK, params):
            if completion.finish_reason != "length":
                assert (completion.text, completion.finish_reason) == ("", "tool_calls")
                counts.add((choice == "required", len(completion.tool_calls) > 1))
                for call in completion.tool_calls:
                    jsonschema.validate(json.loads(call.arguments), CITY)
    assert counts == {(True, True), (True, False), (False, False)}


def test_a_template_with_no_place_for_tools_gets_them_as_text():
    template = (
        "{% for m in messages %}{{ raise_exception('role') if m.role in ['system', 'tool'] }}"
        "{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    )
    runtime = scripted(tokenizer_of("byte-level", template))
    text = f"<tool_call>\n{json.dumps(OSLO)}\n</tool_call>"
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]
    assert reply(runtime, text, chat, tools=TOOLS)[2] == [OSLO]
    prompt = runtime.tokenizer.decode(runtime.backend.prompt)
    assert all(part in prompt for part in (json.dumps(TOOLS[0]["function"]), text, "Sun"))


def test_calls_are_read_after_a_token_that_the_template_only_asks_for():
    runtime = model(special=["<|call|>"])
    runtime.tokenizer.chat_template = "{{ 'Write <|call|> and a list' ~ tools if tools }}Go"
    text = f"<|call|>{json.dumps([OSLO, OSLO])}"
    assert reply(runtime, text, tools=TOOLS) == ("", "", [OSLO, OSLO], "tool_calls")


def test_a_wrong_response_template_is_named():
    runtime = model()
    runtime.tokenizer.response_template = {"fields": {"content": {"shut": "x"}}}
    with pytest.raises(ClikartError, match=r"response_template .* unknown keys"):
        runtime.generate(ASK)
