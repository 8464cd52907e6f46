"""OpenAI's request bodies and its error form. A field that is not listed here is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from clikart_plugins.errors import ClikartError

MAX_STOPS = 16
MAX_STOP_LENGTH = 256

# Clients send these with the value that asks for nothing. Any other value is refused.
NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tools": [],
    "tool_calls": [],
    "tool_choice": "none",
    "annotations": [],
}

Item = TypeVar("Item")
# Without fail_fast, a long list of the wrong kind would cost one error for each item.
Items = Annotated[list[Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class ApiError(ClikartError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)  # all of them, so that it pickles for Ray
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and v != NEUTRAL.get(k)}


class StreamOptions(Strict):
    include_usage: bool = False


class Body(Strict):
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] | None = None
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    # Beyond OpenAI's, with vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    cache_salt: str | None = None
    return_token_ids: bool = False

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw)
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

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def sampling(self) -> dict[str, Any]:
        """Arguments for `SamplingParams`."""
        others = {"model", "stream", "stream_options", "user", "cache_salt", "return_token_ids"}
        return {name: getattr(self, name) for name in Body.model_fields.keys() - others}


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]

    @property
    def sampling(self) -> dict[str, Any]:
        return super().sampling | {"logprobs": self.logprobs}


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        }


class ChatBody(Body):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    @property
    def sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        newer = self.max_completion_tokens
        return super().sampling | {
            "max_tokens": self.max_tokens if newer is None else newer,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
