"""Lets work deep inside a stage report how far it is, without being handed a callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Unit = Literal["parts", "weights"]
Count = Callable[[int], None]
_listener: ContextVar[tuple[Unit, Count | None]] = ContextVar("meter", default=("parts", None))


@contextmanager
def listening(unit: Unit, count: Count | None) -> Iterator[None]:
    before = _listener.set((unit, count))
    try:
        yield
    finally:
        _listener.reset(before)


def advance() -> None:
    """One more part is done."""
    _report("parts", 1)


def read(values: int) -> None:
    """So many values of the weights were read."""
    _report("weights", values)


def _report(unit: Unit, amount: int) -> None:
    wanted, count = _listener.get()
    if count and unit == wanted:
        count(amount)
