"""Log probabilities, kept as arrays: as Python objects they would take ten times the memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class TokenLogprob(NamedTuple):
    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, best first."""


class Logprobs(Sequence[TokenLogprob]):
    """Reads like a list."""

    __slots__ = ("_ids", "_values", "_width")

    def __init__(self, ids: np.ndarray | None = None, values: np.ndarray | None = None) -> None:
        """`[n, 1 + alternatives]` int32 and float32. Each row begins with the token itself."""
        self._width = 1 if ids is None else ids.shape[1]
        self._ids = array("i", b"" if ids is None else ids.tobytes())
        self._values = array("f", b"" if values is None else values.tobytes())

    def extend(self, more: Logprobs) -> None:
        self._width = more._width
        self._ids += more._ids
        self._values += more._values

    def keep(self, count: int) -> None:
        del self._ids[count * self._width :], self._values[count * self._width :]

    def __len__(self) -> int:
        return len(self._ids) // self._width

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start = range(len(self))[index] * self._width
        token, *others = self._ids[start : start + self._width]
        logprob, *theirs = self._values[start : start + self._width]
        return TokenLogprob(token, logprob, dict(zip(others, theirs, strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
