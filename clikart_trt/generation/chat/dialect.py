"""How a model writes tool calls and reasoning, and what that means for a request.

No model is known by name. Its template writes a sample call, and the first response template that
reads that call back is the model's.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from clikart_trt.generation.chat import tools
from clikart_trt.generation.chat.parser import REASONING_FIELDS, ReplySyntax, functions_in
from clikart_trt.generation.chat.template import QUESTION, ChatTemplate, check_messages
from clikart_trt.generation.grammar import ANY_TEXT, GrammarCompiler, answer_rule
from clikart_trt.generation.params import RequestError

if TYPE_CHECKING:
    from clikart_trt.generation.chat.control_tokens import Rendered
    from clikart_trt.generation.params import SamplingParams

_CALL: dict[str, Any] = {"name": "look_up", "arguments": {"city": "Oslo"}}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "Finds", "parameters": _CITY},
    }
]
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": _CALL}],
}
_RESULT = {"role": "tool", "content": "Sunny", "tool_call_id": "abcdefghi", "name": "look_up"}
_NO_ANCHOR: dict[str, Any] = {"start_anchor": "\0"}


class Dialect:
    def __init__(self, template: ChatTemplate, for_tools: bool) -> None:
        self._template = template
        prompt = template.try_out([QUESTION], tools=_TOOLS)
        called = template.try_out([QUESTION, _CALLING], tools=_TOOLS, add_generation_prompt=False)
        self._shows_tools, self._shows_calls = "look_up" in prompt, "Oslo" in called
        history = template.try_out([QUESTION, _CALLING, _RESULT], tools=_TOOLS)
        self._shows_results = "Sunny" in history

        own = getattr(template.vocabulary.tokenizer, "response_template", None)
        if own:
            _check(own)
        # Finding a reader imports transformers' server, which a plain chat seldom needs.
        has_other_tags = "reasoning" in template.source and "</think>" not in template.source
        readers = self._readers_of(called) if for_tools or has_other_tags else iter(())
        self._response = own or next(readers, None) or _NO_ANCHOR | {"fields": {}}
        self._fields = fields = dict(self._response.get("fields", {}))
        self._reads_own_calls = "tool_calls" in fields or not self._shows_calls
        self._calls_in_tags = "tool_calls" not in fields or f'{tools.OPEN}\n{{"name": ' in called
        if not fields.keys() - {"tool_calls"}:
            fields["content"] = {}
        # A template that writes no calls may still ask for them, after a token of its own.
        asked = [t for t in template.added_tokens if "call" in t.lower() and t in prompt]
        fields.setdefault("tool_calls", tools.free_calls(asked))

        thinks = "</think>" in template.source or "</think>" in template.added_tokens
        name = next((name for name in REASONING_FIELDS if name in fields), None)
        if name is None and thinks:
            name = "reasoning_content"
            fields[name] = {"open": "<think>", "close": "</think>"}
        tags = (fields[name].get("open"), fields[name].get("close")) if name else (None, None)
        known = all(isinstance(tag, str) for tag in tags) and (
            own or thinks or tags[0] != "<think>"
        )
        self._thought: tuple[Any, Any] | None = tags if known else None
        """The tags around reasoning, if the model has plain ones."""
        self._always_parses = bool(own or self._thought)

    def _readers_of(self, called: str) -> Iterator[dict[str, Any]]:
        if not self._shows_calls:
            return
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
        from transformers.utils.chat_parsing import parse_response

        for response in _RESPONSE_TEMPLATE_FALLBACKS.values():
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                tail = _from_last_anchor(response, called)
                if functions_in(parse_response("", response, prefix=tail)["tool_calls"]) == [_CALL]:
                    yield response
        # Any other JSON call: what stands around it, and not around an answer, are its tags.
        answer = {"role": "assistant", "content": "Sunny"}
        plain = self._template.try_out(
            [QUESTION, answer], tools=_TOOLS, add_generation_prompt=False
        )
        head, _, end = plain.rpartition("Sunny")
        reply = called[len(commonprefix([head, called])) :].removesuffix(end)  # noqa: RUF071
        for start in (found.start() for found in re.finditer(r"[\[{]", reply)):
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                value, stop = json.JSONDecoder().raw_decode(reply, start)
                if functions_in(value) == [_CALL]:
                    before, after = reply[:start].strip(), reply[stop:].strip()
                    opening = re.escape(before) or r'(?=\[?\{\s*"(?:name|type)")'
                    field = {"open_pattern": rf"\s*{opening}", "repeats": True, "content": "json"}
                    closing = {"close": after} if after else {}
                    yield _NO_ANCHOR | {"fields": {"tool_calls": field | closing}}

    def render(self, messages: Sequence[Any], params: SamplingParams) -> Rendered:
        """What the template has no place for goes into the messages' text."""
        check_messages(messages)
        continues = params.continue_final_message
        arguments: dict[str, Any] = {"add_generation_prompt": not continues}
        arguments |= {"continue_final_message": continues, **(params.chat_template_kwargs or {})}
        listed = [tools.with_parsed_arguments(message) for message in messages]
        in_text = bool(params.tools) and not (
            self._shows_tools and (self._reads_own_calls or params.tool_choice != "auto")
        )
        if in_text or not self._shows_calls:
            listed = [tools.calls_as_text(message) for message in listed]
        if not self._shows_results or (in_text and self._shows_calls):
            listed = tools.results_as_text(listed)
        if in_text and params.tool_choice != "none":
            listed = tools.described(listed, params.tools, self._template)
        elif params.tools and not in_text:
            arguments["tools"] = params.tools
        return self._template.render(listed, **arguments)

    def is_constrained(self, params: SamplingParams) -> bool:
        is_strict = any(tool["function"].get("strict") for tool in params.callable_tools)
        return bool(params.format_name or params.must_call or (is_strict and self._calls_in_tags))

    def lark(self, params: SamplingParams, prompt: str, compiler: GrammarCompiler) -> str:
        """The grammar of a constrained reply. Reasoning before it stays free."""
        answer, forms, rules = answer_rule(params), [], []
        if params.callable_tools:
            rules += tools.call_rules(params.callable_tools, compiler)
            several = params.parallel_tool_calls and params.tool_choice in ("auto", "required")
            if params.must_call or answer:
                forms.append('call ("\\n" call)*' if several else "call")
            else:
                forms.append(f"(preface opened_call)* {ANY_TEXT}")
                rules.append(compiler.up_to("preface", tools.OPEN))
        if answer and not params.must_call:
            forms.append("answer")
            rules.append(f"answer: {answer}")
        start = ""
        if self._thought and not prompt.rstrip().endswith(self._thought[1].strip()):
            rules.append(compiler.up_to("thought", self._thought[1]))
            if self._is_thinking(params, prompt):
                start = r"thought /\n{0,2}/"
            elif not params.continue_final_message:
                start = rf"({compiler.marker(self._thought[0])} thought /\n{{0,2}}/)?"
        return "\n".join([f"start: {start} ({' | '.join(forms)})", *rules])

    def syntax(self, params: SamplingParams, prompt: str) -> ReplySyntax | None:
        """None if the reply is all answer."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        if not (params.callable_tools or self._always_parses):
            return None
        response, fields = self._response, dict(self._fields)
        prefix = self._thought[0] if self._thought and self._is_thinking(params, prompt) else ""
        if self.is_constrained(params):
            response, fields = _NO_ANCHOR, {"content": {}, "tool_calls": tools.FORCED_CALLS}
            if self._thought:
                opening, closing = (tag.strip() for tag in self._thought)
                # Only at the start: a JSON string may hold the tag.
                fields["reasoning"] = {"open_pattern": rf"\A{re.escape(opening)}", "close": closing}
        elif fields.get("content", {}).keys() & {"open", "open_pattern"}:
            prefix = _from_last_anchor(response, prompt)  # the prompt may have opened the answer
        if not params.callable_tools:
            del fields["tool_calls"]
        spelled = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        special = self._template.vocabulary.special.items()
        return ReplySyntax(
            load_response_template(response | {"fields": fields}),
            prefix,
            params.callable_tools,
            params.must_call,
            frozenset(token for token, spelling in special if spelling in spelled),
        )

    def _is_thinking(self, params: SamplingParams, prompt: str) -> bool:
        """Whether the prompt ends inside reasoning."""
        assert self._thought
        opening, closing = (tag.strip() for tag in self._thought)
        if params.continue_final_message:
            since = prompt[max(prompt.rfind(opening), 0) :]
            return since.startswith(opening) and not any(
                tag in since for tag in (closing, *self._template.vocabulary.special.values())
            )
        return prompt.rstrip().endswith(opening)


def _check(response: Any) -> None:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        load_response_template(response)
    except ValueError as error:
        raise RequestError(
            f"The response_template in this model's tokenizer_config.json is wrong: {error}. "
            "Repair or remove it, and build again."
        ) from None


def _from_last_anchor(response: dict[str, Any], text: str) -> str:
    """The last reply in `text`, with the anchor that begins it."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    anchors = load_response_template(response).start_anchor_re.finditer(text)
    return text[max((anchor.start() for anchor in anchors), default=len(text)) :]
