"""Keeps Ctrl-C, and any other signal with a Python handler, out of a half-made change."""

from __future__ import annotations

import threading

# The wrappers in `signal` turn each result into an enum, which is too slow for every step.
from _signal import getsignal, signal, valid_signals
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any

SIGNALS = tuple(valid_signals())


class DeferredSignals:
    """Signals that come during the block are handled at its end. `wake` is called at once.

    Python runs handlers on the main thread only, whichever thread the system picks, so a signal
    mask would not do. This stands in for each handler instead.
    """

    def __init__(self, wake: Callable[[], None] | None = None) -> None:
        self._wake = wake
        self._handlers: dict[int, Any] = {}
        self._caught: list[tuple[int, FrameType | None]] = []
        self._deferring = False

    def __enter__(self) -> DeferredSignals:
        if threading.get_ident() == threading.main_thread().ident:
            for number in compress(SIGNALS, map(callable, map(getsignal, SIGNALS))):
                self._handlers[number] = getsignal(number)
                signal(number, self)
        self._deferring = True
        return self

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._deferring:  # another signal may have cut `__enter__` or `__exit__` short
            self._handlers[number](number, frame)
            return
        self._caught.append((number, frame))
        if self._wake:
            self._wake()

    def deliver(self) -> None:
        """Runs the handlers of the signals so far. Call it where the block may safely raise."""
        if self._caught:
            number, frame = self._caught.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def __exit__(self, *exception: object) -> None:
        try:
            for number, handler in self._handlers.items():
                if getsignal(number) is self:
                    signal(number, handler)
        finally:
            self._deferring = False
            if self._caught:
                self.deliver()
