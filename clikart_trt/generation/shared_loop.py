"""Lets any thread use a runtime's loop. Whoever waits for tokens runs the steps for everyone.

The loop has no thread of its own, so nothing touches the cache while no caller is inside a call.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from clikart_plugins.errors import ClikartError
from clikart_trt.generation.caller import Caller, Counters
from clikart_trt.generation.loop import Loop
from clikart_trt.generation.request import Request, Sample
from clikart_trt.runner import Runner
from clikart_trt.signals import DeferredSignals


class SharedLoop:
    """The runner owns it, and is passed in: a cycle would keep a dropped runtime's GPU memory."""

    def __init__(self, runner: Runner) -> None:
        with runner.exclusive():
            self._loop = Loop(runner)
        self.status = self._loop.status
        self._turn = threading.Lock()
        """Never waited for: a stream may be collected in the middle of its own thread's step."""
        self._orders: deque[Callable[[], None]] = deque()
        """Changes for the thread that has the turn to make, between steps."""
        self._waiters: dict[Caller, None] = {}

    def add(self, caller: Caller, request: Request, samples: list[Sample]) -> None:
        with DeferredSignals():
            caller.requests[request] = samples
            self._orders.append(partial(self._loop.add, caller, request))

    def cancel(self, runner: Runner, caller: Caller, *requests: Request) -> None:
        """Takes effect now, or when the running step ends."""
        with DeferredSignals():
            self._orders.extend([partial(self._loop.cancel, caller, r) for r in requests])
            self._hand_over(runner)

    def step(self, runner: Runner, caller: Caller) -> None:
        """Runs a step. If another thread is running them, sleeps until there is news or a turn."""
        if runner.is_held:
            raise ClikartError("A runtime cannot generate from inside one of its own steps.")
        with DeferredSignals(caller.wake):
            self._waiters[caller], caller.waiting = None, True
            try:
                if not self._take_turn(runner, caller) and caller.requests and not caller.deltas:
                    caller.bell.get()
            finally:
                del self._waiters[caller]
                caller.waiting, caller.steps_away = False, 0
                self._hand_over(runner)

    def _take_turn(self, runner: Runner, stepping: Caller | None = None) -> bool:
        if not self._turn.acquire(False):
            return False
        try:
            with runner.exclusive():
                if self._orders:
                    self._apply_orders()
                if stepping:
                    self._loop.step(runner, stepping)
        except Exception as error:  # no request's own: waiting for the device, most likely
            self._apply_orders()
            self._loop.fail(runner, stepping.counters if stepping else Counters(), error)
        finally:
            self._turn.release()
        return True

    def _apply_orders(self) -> None:
        while self._orders:
            self._orders.popleft()()

    def _hand_over(self, runner: Runner) -> None:
        """Wakes those who have news, and one more, since this thread may never come back."""
        while self._orders and not runner.is_held and self._take_turn(runner):
            pass
        for order, waiter in enumerate(list(self._waiters)) if self._waiters else ():
            if waiter.deltas or not waiter.requests or not (order or self._turn.locked()):
                waiter.wake()
