"""One request's settings."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from clikart_plugins.errors import ClikartError

MAX_LOGPROBS = 20
MAX_SAMPLES = 128


class RequestError(ClikartError, ValueError):
    """A prompt or setting that cannot be served. `param` names it."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, 2**31),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "n": (Integral, 1, MAX_SAMPLES),
}
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0}
_FORMATS = ("json_schema", "regex", "choice")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
# Arguments of `apply_chat_template` that are no variables of the template.
_RESERVED = re.compile(
    "chat_template|continue_final_message|conversations?|max_length|messages|padding|return_.*"
    "|sanitize_control_tokens|self|tokenize|tokenizer_kwargs|tools|truncation"
)


class Unset(int):
    """A `max_tokens` that the model's own replaces. None cannot say so: it means no limit."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Penalties apply first, then temperature, top-k, top-p and min-p.

    What is left unset comes from the model's `generation_config.json`, or else changes nothing.
    """

    max_tokens: int | None = Unset(256)
    """None runs to the end of the context. 0 gives only `prompt_logprobs`."""
    min_tokens: int | None = None
    """No stop token or stop string ends a sample before it has this many."""
    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    """0 or -1 keeps every token."""
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    """Subtracted from the logit of each token already generated."""
    frequency_penalty: float | None = None
    """Subtracted once for each time that a token was generated."""
    repetition_penalty: float | None = None
    """Divides the positive logits, and multiplies the negative, of prompt and generated tokens."""
    seed: int | None = None
    """A seeded request draws the same random numbers whatever it is batched with."""
    stop: str | Sequence[str] | None = None
    """The text ends before the first of these."""
    stop_token_ids: Sequence[int] = ()
    """Like the model's end tokens, these end `token_ids` and are left out of the text."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Reports each token's log probability before any setting, and this many alternatives."""
    n: int = 1
    """Samples of this prompt. They share its blocks."""
    logit_bias: Mapping[int, float] | None = None
    """By token id, from -100 to 100. It is added before the penalties."""
    suppress_tokens: Sequence[int] | None = None
    """Never generated. Ids past the vocabulary are ignored, as in transformers."""
    begin_suppress_tokens: Sequence[int] | None = None
    """Likewise, for the first token alone."""
    prompt_logprobs: int | None = None
    """As `logprobs`, for each token of the prompt but the first."""

    json_schema: Any = None
    """The text is JSON of this schema: a dict, JSON text or a pydantic model. `{}` is any JSON."""
    regex: str | None = None
    """The whole text matches it."""
    choice: Sequence[str] | None = None
    """The text is one of these."""

    tools: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's form. Like the settings below, they are for chat prompts."""
    tool_choice: Any = "auto"
    """Or "none", "required", or `{"type": "function", "function": {"name": ...}}`."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    """The template's variables, such as `enable_thinking`."""
    continue_final_message: bool = False
    """The reply goes on from the end of the last message."""

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value: Any = getattr(self, name)
            if value is None and name != "n":
                continue
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if not (is_number and low <= value <= high):
                what = "a whole number" if kind is Integral else "a number"
                span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"{name} must be {what} {span}, not {value!r}.", name)
        stop, stop_ids = _as_tuple(self.stop), _as_tuple(self.stop_token_ids)
        if not all(_is_text(text) and text for text in stop):
            raise RequestError("stop must hold strings, none of them empty.", "stop")
        if not all(isinstance(token, Integral) for token in stop_ids):
            raise RequestError("stop_token_ids must hold whole numbers.", "stop_token_ids")
        object.__setattr__(self, "stop", None if self.stop is None else stop)
        object.__setattr__(self, "stop_token_ids", stop_ids)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError("max_tokens must be at least 1, not 0.", "max_tokens")
        self._check_bias()
        self._check_format()
        self._check_chat()

    @property
    def format_name(self) -> str | None:
        """The setting that constrains the answer, if one does."""
        return next((name for name in _FORMATS if getattr(self, name) is not None), None)

    @property
    def callable_tools(self) -> Sequence[Mapping[str, Any]]:
        if isinstance(self.tool_choice, str):
            return () if self.tool_choice == "none" else self.tools
        return [tool for tool in self.tools if _name_of(tool) == _name_of(self.tool_choice)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def _check_bias(self) -> None:
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            if (tokens := getattr(self, name)) is not None:
                object.__setattr__(self, name, tokens := _as_tuple(tokens))
                if not all(isinstance(t, Integral) and abs(int(t)) < 2**31 for t in tokens):
                    raise RequestError(f"{name} must hold token ids.", name)
        bias = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(bias, Mapping) or not all(
            isinstance(token, Integral) and isinstance(value, Real) and abs(float(value)) <= 100
            for token, value in bias.items()
        ):
            raise RequestError("logit_bias maps token ids to -100 to 100.", "logit_bias")

    def _check_format(self) -> None:
        if sum(getattr(self, name) is not None for name in _FORMATS) > 1:
            raise RequestError("Give one of json_schema, regex and choice.", self.format_name)
        if (schema := self.json_schema) is not None:
            schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
            object.__setattr__(self, "json_schema", _json_object(schema, "json_schema"))
        if self.regex is not None and not _is_text(self.regex):
            raise RequestError("regex must be a string of valid Unicode.", "regex")
        if self.choice is not None:
            object.__setattr__(self, "choice", choice := _as_tuple(self.choice))
            if not choice or not all(map(_is_text, choice)):
                raise RequestError("choice must hold at least one string.", "choice")

    def _check_chat(self) -> None:
        listed = [self.tools] if isinstance(self.tools, Mapping) else _as_tuple(self.tools)
        object.__setattr__(self, "tools", [_json_object(t, "tools") for t in listed] or ())
        names = [_name_of(tool) for tool in self.tools]
        if not all(names) or len(set(names)) < len(names):
            raise RequestError(
                'Each tool is {"type": "function", "function": {"name": ..., "parameters": {...}}}'
                ", with a name of its own: up to 128 letters, digits and signs of _.:/-",
                "tools",
            )
        if self.must_call and (
            not self.callable_tools
            or (isinstance(self.tool_choice, str) and self.tool_choice != "required")
        ):
            raise RequestError(
                'tool_choice must be "auto" or "none", or with tools "required" or one of them, as '
                '{"type": "function", "function": {"name": ...}}.',
                "tool_choice",
            )
        variables = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(variables, Mapping):
            raise RequestError("chat_template_kwargs must be a dict.", "chat_template_kwargs")
        for name in variables:
            if not isinstance(name, str) or _RESERVED.fullmatch(name):
                message = f"chat_template_kwargs sets a template's variables, and {name!r} is none."
                raise RequestError(message, "chat_template_kwargs")

    def with_defaults(self, model: Mapping[str, Any]) -> "SamplingParams":
        """With no setting left unset. `model` has the model's own, by our names."""
        defaults = {"stop": (), **_NEUTRAL, **model}
        filled = {
            name: value
            for name, value in defaults.items()
            if (
                isinstance(self.max_tokens, Unset)
                if name == "max_tokens"
                else getattr(self, name) is None
            )
        }
        if (least := self.min_tokens) and self.max_tokens is not None:
            if isinstance(self.max_tokens, Unset):
                filled["max_tokens"] = max(filled.get("max_tokens", self.max_tokens), least)
            elif least > self.max_tokens:
                raise RequestError("min_tokens is more than max_tokens.", "min_tokens")
        return replace(self, **filled)


def _json_object(value: object, param: str) -> dict[str, Any]:
    """A copy, so that the caller may go on to change theirs."""
    try:
        copy = json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not JSON: {error}.", param) from None
    if not isinstance(copy, dict):
        raise RequestError(f"{param} takes JSON objects, not a {type(copy).__name__}.", param)
    return copy


def _name_of(tool: object) -> str | None:
    """None unless it is a function in OpenAI's form."""
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}}:
            has_schema = isinstance(rest.get("parameters"), dict | None)
            return name if has_schema and _TOOL_NAME.fullmatch(name) else None
    return None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _as_tuple(value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
