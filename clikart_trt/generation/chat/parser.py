"""Parts a reply's text into reasoning, answer and tool calls, with transformers' parser."""

from __future__ import annotations

import json
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LONGEST_GAP = 256
"""Whitespace in a row, outside a call. The parser's search is quadratic in it."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON text."""

    @property
    def as_openai(self) -> dict[str, Any]:
        """The form in a message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Parts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class ReplySyntax:
    """How one request's replies are read."""

    template: Any
    """A loaded response template."""
    prefix: str
    """What the prompt has already written of the reply."""
    tools: Sequence[Mapping[str, Any]]
    only_calls: bool
    markers: frozenset[int]
    """The special tokens that the parser must see."""


def functions_in(value: Any) -> list[Mapping[str, Any]]:
    """The name and arguments of each call in a parsed region. Raises if it holds anything else."""
    calls = value if isinstance(value, list) else [value]
    functions = [call.get("function", call) for call in calls]
    return [
        {"name": f["name"], "arguments": f.get("arguments", f.get("parameters", {}))}
        for f in functions
    ]


class ReplyParser:
    """From a call that cannot be read, or that names no given tool, the rest is plain text."""

    def __init__(self, syntax: ReplySyntax) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._syntax = syntax
        self._parser: Any = ResponseParser(syntax.template, syntax.prefix, tools=syntax.tools)
        self._unclaimed = ""
        """Text that has not come out as any part."""
        self._gap: str | None = None
        """The whitespace that ends the reasoning so far. None before its first word."""
        self._in_call = self._has_answer = False
        self._after_markup = bool(syntax.prefix)

    def feed(self, text: str, *, last: bool) -> Parts:
        if self._parser is None:
            return Parts(text, "", [])
        self._unclaimed += text
        answer, reasoning, calls = "", "", []
        try:
            for event in self._events(text, last):
                field, kind = event["field"], event["type"]
                self._after_markup |= field != "content"
                if field == "tool_calls":
                    self._in_call = kind != "region_close"
                    calls += [] if self._in_call else self._calls(event["value"])
                elif kind == "region_chunk":
                    self._unclaimed = self._unclaimed.partition(event["text"])[2]
                    answer += self._answer(event["text"]) if field == "content" else ""
                    reasoning += self._reasoning(event["text"]) if field in REASONING_FIELDS else ""
                elif kind == "region_close" and field != "content":
                    end = self._syntax.template.fields[field].close_re
                    self._unclaimed = end.sub("", self._unclaimed, 1) if end else self._unclaimed
            gap = self._unclaimed[-_LONGEST_GAP:]
            is_readable = self._in_call or len(gap) < _LONGEST_GAP or not gap.isspace()
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            is_readable = False
        if not is_readable:
            self._parser, answer = None, answer + self._answer(self._unclaimed)
        return Parts(answer, reasoning, calls)

    def _events(self, text: str, last: bool) -> Any:
        yield from self._parser.feed(text) if text else ()
        yield from self._parser.finalize()[1] if last else ()

    def _answer(self, text: str) -> str:
        if self._syntax.only_calls:
            return ""
        text = text.lstrip("\n") if self._after_markup and not self._has_answer else text
        self._has_answer |= bool(text)
        return text

    def _reasoning(self, text: str) -> str:
        """Without the whitespace at its two ends."""
        text = text.lstrip() if self._gap is None else self._gap + text
        words = text.rstrip()
        self._gap = text[len(words) :] if text else self._gap
        return words

    def _calls(self, value: Any) -> list[ToolCall]:
        names, calls = {tool["function"]["name"] for tool in self._syntax.tools}, []
        for function in functions_in(value):
            name, arguments = function["name"], function["arguments"]
            if name not in names:
                raise LookupError(name)
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            # Mistral's template takes no other form of id.
            letters = [secrets.choice(string.ascii_letters + string.digits) for _ in range(9)]
            calls.append(ToolCall("".join(letters), name, arguments))
        self._unclaimed = ""
        return calls
