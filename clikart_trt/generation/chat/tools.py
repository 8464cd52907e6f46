"""Tools for any model: their description, the grammar of a call, and its text in a history."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clikart_trt.generation.grammar import json_rule, literal
from clikart_trt.generation.params import RequestError

if TYPE_CHECKING:
    from clikart_trt.generation.chat.template import ChatTemplate, Message
    from clikart_trt.generation.grammar import GrammarCompiler

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FORCED_CALLS = {
    "open_pattern": rf'\s*{OPEN}\n\{{"name": "(?P<name>[^"]+)", "arguments": ',
    "close": f"}}\n{CLOSE}",  # no JSON string holds a line break
    "repeats": True,
    "transform": {"name": "{name}", "arguments": "{content}"},
}
"""As a field of a response template: the calls that `call_rules` allow."""


def free_calls(openings: Sequence[str]) -> dict[str, Any]:
    """As such a field: calls in the form that `described` asks for, or after one of these tags."""
    tags = "|".join(map(re.escape, sorted({OPEN, *openings} - {CLOSE})))
    return {"open_pattern": rf"\s*(?:{tags})", "close": CLOSE, "repeats": True, "content": "json"}


def call_rules(tools: Sequence[Mapping[str, Any]], compiler: GrammarCompiler) -> list[str]:
    """Lark for `call`, and for `opened_call`: what follows its first tag."""
    forms, rules = [], []
    for index, tool in enumerate(tool["function"] for tool in tools):
        # Without `additionalProperties`, JSON Schema would allow arguments that are made up.
        schema = {"type": "object", **(tool.get("parameters") or {"properties": {}})}
        if "properties" in schema and "allOf" not in schema:
            schema.setdefault("additionalProperties", False)
        head = f'\n{{"name": "{tool["name"]}", "arguments": '
        forms.append(f"{literal(head)} arguments_{index}")
        rules.append(f"arguments_{index}: {json_rule(schema)}")
    end = literal("}\n")
    return [
        f"call: {compiler.marker(OPEN)} opened_call",
        f"opened_call: ({' | '.join(forms)}) {end} {compiler.marker(CLOSE)}",
        *rules,
    ]


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI gives a call's arguments as JSON text, and templates expect an object."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = [{**call, "function": {**call["function"]}} for call in message["tool_calls"]]
        for function in (call["function"] for call in calls):
            arguments = function.get("arguments") or {}
            function["arguments"] = (
                json.loads(arguments) if isinstance(arguments, str) else arguments
            )
            function["name"] = str(function["name"])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise RequestError(
            "Each of a message's tool_calls needs a function, with a name and JSON arguments.",
            "messages",
        ) from None
    return {**message, "tool_calls": calls}


def described(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], template: ChatTemplate
) -> list[Message]:
    """With the tools in the first message, for a template that has no place for them."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n"
        + _call_text({"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}})
    )
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{_text_of(first)}\n\n{text}"}, *rest]
    if template.takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{text}\n\n{_text_of(first)}"}, *rest]


def calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    parts = [_text_of(message), *(_call_text(call["function"]) for call in message["tool_calls"])]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of `tool` messages as one of the user's."""
    changed: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = f"{changed.pop()['content']}\n" if before.get("role") == "tool" else ""
            text = f"{earlier}<tool_response>\n{_text_of(message)}\n</tool_response>"
            message = {"role": "user", "content": text}
        changed.append(message)
    return changed


def _call_text(function: Mapping[str, Any]) -> str:
    call = {"name": function["name"], "arguments": function["arguments"]}
    return f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}"


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    return (
        "\n".join(p["text"] for p in content) if isinstance(content, list | tuple) else str(content)
    )
