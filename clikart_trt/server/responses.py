"""`/v1/responses`, with no stored state: its body as a chat, and its reply as output items."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from clikart_trt.server.pieces import Json, event_fragments
from clikart_trt.server.protocol import (
    ApiError,
    ConversationBody,
    Function,
    Items,
    JsonSchema,
    Message,
    Strict,
    schema_of,
)

if TYPE_CHECKING:
    from clikart_trt.generation import Delta, Request, ToolCall


class Part(Strict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    logprobs: Any = None
    parsed: Any = None


class Item(Strict):
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[Part]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Items[Part] = Field(default_factory=list)
    summary: Items[Part] = Field(default_factory=list)


AnyItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="Items are messages, function calls, their outputs and reasoning",
    ),
]


class FunctionTool(Function):
    type: Literal["function"]


class NamedTool(Strict):
    type: Literal["function"]
    name: str


class Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Strict):
    format: Format = Format(type="text")


class Reasoning(Strict):
    effort: str | None = None


class ResponsesBody(ConversationBody):
    input: str | Annotated[Items[AnyItem], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[Literal["reasoning.encrypted_content"]] = Field(default_factory=list)
    """Reasoning comes as plain text, and is taken back as that."""
    n: Literal[1] = 1
    prompt_logprobs: None = None

    @property
    def prompts(self) -> list[Any]:
        items = self.input
        listed = [MessageItem(role="user", content=items)] if isinstance(items, str) else items
        chat = [Message(role="system", content=self.instructions)] if self.instructions else []
        messages = [message.for_template() for message in chat]
        for item in listed:
            if isinstance(item, ResultItem):
                text = _joined(item.output)
                messages.append({"role": "tool", "content": text, "tool_call_id": item.call_id})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append(
                    Message(role=item.role, content=_joined(item.content)).for_template()
                )
            else:
                _add_to_reply(messages, item)
        return [messages]

    @property
    def sampling(self) -> dict[str, Any]:
        choice: Any = self.tool_choice
        if isinstance(choice, NamedTool):
            choice = {"type": "function", "function": {"name": choice.name}}
        settings = super().sampling | {
            "tools": [tool.as_tool() for tool in self.tools],
            "tool_choice": choice,
        }
        if self.max_output_tokens is not None:
            settings["max_tokens"] = self.max_output_tokens
        return self._with_schema(settings, schema_of(self.text.format.type, self.text.format))

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort

    def stream_end(self, error: ApiError | None = None, events: int = 0) -> str:
        if error is None:
            return ""
        event = error.body["error"] | error.body | {"type": "error", "sequence_number": events}
        return "".join(event_fragments(event))


def _add_to_reply(messages: list[Json], item: MessageItem | CallItem | ReasoningItem) -> None:
    """One turn of the assistant is its reasoning, its text and its calls, in that order."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if last is None or (
        not isinstance(item, CallItem) and (last["content"] or "tool_calls" in last)
    ):
        messages.append(last := {"role": "assistant", "content": ""})
    if isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        call = {"id": item.call_id, "type": "function", "function": function}
        last.setdefault("tool_calls", []).append(call)
    elif isinstance(item, ReasoningItem):
        last["reasoning_content"] = _joined(item.content or item.summary)
    else:
        last["content"] = _joined(item.content)


def _joined(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class ResponsesReply:
    """Has the methods of `Reply`."""

    def __init__(self, body: ResponsesBody, request: Request) -> None:
        self._request, self._numbers = request, count()
        self._output: list[Json] = []
        self._is_open = self._has_begun = False
        """Whether the last item may get more text, and whether any event has been given."""
        told = {"instructions", "max_output_tokens", "model", "parallel_tool_calls", "text"}
        told |= {"metadata", "tools", "tool_choice"}
        self._head = body.model_dump(include=told, by_alias=True, exclude_none=True) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "store": False,
            "error": None,
        }

    def whole(self) -> Json:
        whole: Any = self._request.completions[0]
        *_, last = *self.events(whole), *self.last_events()
        return last["response"]

    def events(self, delta: Delta) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            response = self._head | {"status": "in_progress", "output": []}
            yield self._event("created", response=response)
            yield self._event("in_progress", response=response)
        yield from self._text("reasoning", delta.reasoning)
        yield from self._text("message", delta.text)
        for call in delta.tool_calls:
            yield from self._call(call)

    def last_events(self) -> Iterable[Json]:
        (completion,) = self._request.completions
        is_cut = completion.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not self._output:
            yield from self._open("message")
        yield from self._close(status)
        read, made = self._request.prompt_tokens, len(completion.token_ids)
        cache = {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0}
        response = self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": cache,
                "output_tokens": made,
                "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
                "total_tokens": read + made,
            },
        }
        yield self._event(status, response=response)

    def _text(self, kind: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self._is_open or self._output[-1]["type"] != kind:
            yield from self._close()
            yield from self._open(kind)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        yield self._of_part(f"{part['type']}.delta", delta=text, logprobs=[])

    def _open(self, kind: str) -> Iterator[Json]:
        part: Json = {"type": "reasoning_text", "text": ""}
        item: Json = {"id": f"rs_{uuid.uuid4().hex}", "summary": []}
        if kind == "message":
            part = {"type": "output_text", "text": "", "annotations": []}
            item = {"id": f"msg_{uuid.uuid4().hex}", "role": "assistant"}
        item |= {"type": kind, "status": "in_progress"}
        self._output.append(item | {"content": [dict(part)]})
        self._is_open = True
        yield self._of_item("output_item.added", item=item | {"content": []})
        yield self._of_part("content_part.added", part=part)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._is_open:
            item, self._is_open = self._output[-1], False
            item["status"], (part,) = status, item["content"]
            yield self._of_part(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._of_part("content_part.done", part=part)
            yield self._of_item("output_item.done", item=item)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        own, name, arguments = f"fc_{uuid.uuid4().hex}", call.name, call.arguments
        item = {"type": "function_call", "id": own, "call_id": call.id, "name": name}
        self._output.append(item | {"arguments": arguments, "status": "completed"})
        yield self._of_item(
            "output_item.added", item=item | {"arguments": "", "status": "in_progress"}
        )
        yield self._of_item("function_call_arguments.delta", item_id=own, delta=arguments)
        yield self._of_item(
            "function_call_arguments.done", item_id=own, name=name, arguments=arguments
        )
        yield self._of_item("output_item.done", item=self._output[-1])

    def _of_part(self, kind: str, **fields: Any) -> Json:
        return self._of_item(kind, item_id=self._output[-1]["id"], content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
