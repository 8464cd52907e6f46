"""OpenAI's request bodies and its error form. A field that is not listed here is refused."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from clikart_plugins.errors import ClikartError
from clikart_trt.server.pieces import event_fragments

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
SMALL_BODY = 32 << 10
"""Bytes. Larger bodies are handled apart, so that no small one waits behind them."""

# Clients send these with the value that asks for nothing. Any other value is refused.
NEUTRAL: dict[str, object] = {
    "annotations": [],
    "background": False,
    "best_of": 1,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "store": False,
    "suffix": "",
    "top_logprobs": 0,
    "truncation": "disabled",
    "use_beam_search": False,
    "verbosity": "medium",
}
# These cannot change the answer, whatever their value.
HARMLESS = {
    "cache_control",
    "include_obfuscation",
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "user",
}
_AS_THEY_ARE = (
    "max_tokens min_tokens temperature top_p top_k min_p presence_penalty frequency_penalty "
    "repetition_penalty seed stop stop_token_ids ignore_eos n prompt_logprobs"
)

Item = TypeVar("Item")
# Without fail_fast, a long list of the wrong kind would cost one error for each item.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class ApiError(ClikartError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)  # all of them, so that it pickles for Ray
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        said = ((k, v) for k, v in fields.items() if v is not None and k not in HARMLESS)
        return {k: v for k, v in said if v != NEUTRAL.get(k)}


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    """The schema is enforced, strict or not."""

    document: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


class StructuredOutputs(Strict):
    document: str | dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


def schema_of(kind: str, given: JsonSchema) -> dict[str, Any] | None:
    if kind == "json_schema" and given.document is None:
        raise ApiError(400, "A format of type json_schema needs a schema.", "response_format")
    return {"json_schema": given.document, "json_object": {"type": "object"}}.get(kind)


class Body(Strict):
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: Annotated[dict[TokenId, float], Field(max_length=MAX_BIASES)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    metadata: dict[str, Any] | None = None

    # Beyond OpenAI's, with vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    cache_salt: str | None = None
    return_token_ids: bool = False
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None

    _size: int = PrivateAttr(0)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as invalid:
            # Of a union's errors, the deepest comes from the form that the client meant.
            error = max(invalid.errors(), key=lambda found: len(found["loc"]))
            if not error["loc"]:
                raise ApiError(400, f"The body must be a JSON object. {error['msg']}.") from None
            param = str(error["loc"][0])
            if error["type"] == "extra_forbidden":
                message = f"The parameter {error['loc'][-1]!r} is not supported."
                raise ApiError(400, message, param, "unsupported_parameter") from None
            raise ApiError(400, f"Invalid {param}: {error['msg']}.", param) from None
        body._size = len(raw)
        return body

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def may_need_grammar(self) -> bool:
        names = {"response_format", "structured_outputs", "text", "tools"}
        return any(name in names or name.startswith("guided_") for name in self.model_fields_set)

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def sampling(self) -> dict[str, Any]:
        """Arguments for `SamplingParams`."""
        settings = {name: getattr(self, name) for name in _AS_THEY_ARE.split()}
        settings["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        wanted, form = self.structured_outputs, self.response_format
        settings["regex"] = _only(wanted.regex, self.guided_regex)
        settings["choice"] = _only(wanted.choice, self.guided_choice)
        settings["json_schema"] = _only(
            wanted.document,
            {"type": "object"} if wanted.json_object else None,
            self.guided_json,
            schema_of(form.type, form.json_schema),
        )
        return settings

    def stream_end(self, error: ApiError | None = None, events: int = 0) -> str:
        """What follows a stream's last event, of which there were `events`."""
        return "".join([*(event_fragments(error.body) if error else ()), "data: [DONE]\n\n"])

    @staticmethod
    def _with_schema(settings: dict[str, Any], schema: dict[str, Any] | None) -> dict[str, Any]:
        return settings | {"json_schema": _only(settings["json_schema"], schema)}


def _only(*formats: Any) -> Any:
    given = [form for form in formats if form is not None]
    if len(given) > 1:
        raise ApiError(400, "Give the answer one format, not several.", "response_format")
    return given[0] if given else None


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = None
    echo: bool = False

    @cached_property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]

    @property
    def prompt_count(self) -> int:
        return len(self.prompts)

    @property
    def sampling(self) -> dict[str, Any]:
        settings = super().sampling | {"logprobs": self.logprobs}
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            if self.prompt_logprobs not in (None, self.logprobs):
                message = "With echo, prompt_logprobs must equal logprobs."
                raise ApiError(400, message, "prompt_logprobs")
            settings["prompt_logprobs"] = self.logprobs or 0
        return settings


class TextPart(Strict):
    type: Literal["text"]
    text: str


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = Field(None, exclude=True)


class Call(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = Field(0, exclude=True)


class Message(Strict):
    """A reply may be sent back as the `openai` client gave it, with what that has parsed."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[Call] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    parsed: Any = None

    def for_template(self) -> dict[str, Any]:
        content, reasoning = self.content, self.reasoning_content or self.reasoning
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(p.text for p in content) if isinstance(content, list) else content,
            "name": self.name,
            "tool_calls": [call.model_dump() for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": reasoning,
        }
        return {name: value for name, value in fields.items() if value is not None}


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_tool(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": self.model_dump(exclude={"type"}, exclude_none=True),
        }


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ConversationBody(Body):
    """What chat and `/v1/responses` share."""

    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def effort(self) -> str | None:
        """How much reasoning is asked for."""
        raise NotImplementedError

    @property
    def sampling(self) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        return super().sampling | {
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": variables,
            "continue_final_message": self.continue_final_message,
        }


class ChatBody(ConversationBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[Tool] = []
    tool_choice: str | dict[str, Any] = "auto"
    reasoning_effort: str | None = None

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort

    @property
    def sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        newer = self.max_completion_tokens
        return super().sampling | {
            "max_tokens": self.max_tokens if newer is None else newer,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [tool.function.as_tool() for tool in self.tools],
            "tool_choice": self.tool_choice,
        }
