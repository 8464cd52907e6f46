"""One request's settings."""

import math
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
    "max_tokens": (Integral, 1, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, 2**31),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "n": (Integral, 1, MAX_SAMPLES),
}
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


class Unset(int):
    """A `max_tokens` that the model's own replaces. None cannot say so: it means no limit."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Penalties apply first, then temperature, top-k, top-p and min-p.

    What is left unset comes from the model's `generation_config.json`, or else changes nothing.
    """

    max_tokens: int | None = Unset(256)
    """None runs to the end of the context."""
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
        if not all(isinstance(text, str) and text for text in stop):
            raise RequestError("stop must hold strings, none of them empty.", "stop")
        if not all(isinstance(token, Integral) for token in stop_ids):
            raise RequestError("stop_token_ids must hold whole numbers.", "stop_token_ids")
        object.__setattr__(self, "stop", None if self.stop is None else stop)
        object.__setattr__(self, "stop_token_ids", stop_ids)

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
        return replace(self, **filled)


def _as_tuple(value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
