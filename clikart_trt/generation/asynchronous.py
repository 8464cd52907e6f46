"""The engine for asyncio: it runs on its own thread, so that a step never blocks the loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from clikart_plugins.errors import ClikartError
from clikart_trt.generation.engine import Engine, LanguageModel

if TYPE_CHECKING:
    from clikart_trt.generation.params import SamplingParams
    from clikart_trt.generation.prompts import Prompt
    from clikart_trt.generation.request import Completion, Delta, Request

_Order = tuple[Callable[["Request"], None], "Request"] | None


class OverloadedError(ClikartError):
    """The engine takes no request now. Another try, or another replica, may succeed."""


@dataclass(eq=False)
class _Inbox:
    places: int
    """Those that it holds in the queue: one for each sequence that has not ended."""
    deltas: asyncio.Queue[Delta | None] = field(default_factory=asyncio.Queue)


class AsyncEngine:
    """Use it from one event loop, inside `async with`. Cancelling a task frees its blocks.

    `max_queue` bounds the sequences that wait beyond a full batch. `options` go to `Engine`.
    """

    def __init__(
        self, runtime: LanguageModel, *, max_queue: int | None = None, **options: Any
    ) -> None:
        self._engine = engine = Engine(runtime, **options)
        self.request, self.max_length = engine.request, engine.max_length
        self.counters, self.status = engine.counters, engine.status
        self.vocabulary, self.warm_up = engine.vocabulary, engine.warm_up
        self.pending = 0
        """Sequences accepted and not yet ended."""
        self.max_pending = None if max_queue is None else engine.max_batch + max_queue
        self._orders: SimpleQueue[_Order] = SimpleQueue()
        self._inboxes: dict[Request, _Inbox] = {}
        self._has_ended = False
        self._thread: threading.Thread | None = None

    async def __aenter__(self) -> AsyncEngine:
        loop, self._has_ended = asyncio.get_running_loop(), False
        self._thread = threading.Thread(target=self._serve, args=(loop,), daemon=True)
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._send(None)
            await asyncio.to_thread(thread.join)

    @property
    def fault(self) -> str | None:
        """Why no request can be served, or None while healthy."""
        if lost := self.status().lost:
            return lost
        if self._has_ended or self._thread is None or not self._thread.is_alive():
            return "The engine is not running."
        return None

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, salt: str | None = None
    ) -> list[Completion]:
        """The prompt's `n` completions."""
        request = await asyncio.to_thread(self.request, prompt, params, salt=salt)
        with self.submit([request]) as deltas:
            async for _ in deltas:
                pass
        return request.completions

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, salt: str | None = None
    ) -> AsyncIterator[Delta]:
        request = await asyncio.to_thread(self.request, prompt, params, stream=True, salt=salt)
        with self.submit([request]) as deltas:
            async for delta in deltas:
                yield delta

    @contextmanager
    def reserve(self, sequences: int) -> Iterator[None]:
        """Holds places in the queue, or raises `OverloadedError`."""
        self._take_places(sequences)
        try:
            yield
        finally:
            self.pending -= sequences

    def _take_places(self, sequences: int) -> None:
        if self.fault:
            raise OverloadedError(self.fault)
        if self.max_pending is not None and self.pending + sequences > self.max_pending:
            raise OverloadedError(
                f"The queue is full: {self.pending} sequences are pending, and the limit is "
                f"{self.max_pending}. Try again shortly."
            )
        self.pending += sequences

    @contextmanager
    def submit(self, requests: Sequence[Request]) -> Iterator[AsyncIterator[Delta]]:
        """Queues all the requests or none, and gives their deltas. Leaving cancels what is left."""
        sequences = sum(request.params.n for request in requests)
        self._take_places(sequences)
        inbox = _Inbox(sequences)
        self._inboxes |= dict.fromkeys(requests, inbox)
        try:
            for request in requests:
                self._send((self._engine.add, request))
            yield _read(inbox.deltas, sequences)
        finally:
            self.pending -= inbox.places
            for request in requests:
                del self._inboxes[request]
                if not request.done:
                    self._send((self._engine.cancel, request))

    def end_requests(self) -> None:
        """Every unfinished request raises `OverloadedError` now, and so does any later one."""
        self._has_ended = True
        for inbox in set(self._inboxes.values()):
            if inbox.places:
                while not inbox.deltas.empty():
                    inbox.deltas.get_nowait()
                inbox.deltas.put_nowait(None)

    def _send(self, order: _Order) -> None:
        self._orders.put(order)
        self._engine.wake()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with self._engine as engine:
                while True:
                    while not engine.busy or not self._orders.empty():
                        order = self._orders.get()
                        if order is None:
                            return
                        order[0](order[1])
                    if deltas := engine.step():
                        loop.call_soon_threadsafe(self._deliver, deltas)
        finally:
            with suppress(RuntimeError):  # the loop has closed, and no one is left to tell
                loop.call_soon_threadsafe(self._hang_up)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if inbox := self._inboxes.get(delta.request):
                inbox.deltas.put_nowait(delta)
                if delta.finish_reason:  # its reader may be far behind
                    inbox.places -= 1
                    self.pending -= 1

    def _hang_up(self) -> None:
        self._thread = None
        self.end_requests()


async def _read(inbox: asyncio.Queue[Delta | None], unfinished: int) -> AsyncIterator[Delta]:
    while unfinished:
        delta = await inbox.get()
        if delta is None:
            raise OverloadedError("The engine stopped before this request had ended. Try again.")
        if delta.finish_reason == "error" and delta.request.error:
            raise delta.request.error
        unfinished -= delta.finish_reason is not None
        yield delta
