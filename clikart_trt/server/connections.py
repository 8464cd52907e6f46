"""uvicorn, closing the connections that keep it waiting. It has no such limit of its own."""

from __future__ import annotations

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import uvicorn

SPARE_FILES = 128
"""For the model's own files, and for the clients that come before the next look."""
MOST_STALLED = 32
"""Readers that may be a second behind at once. Each keeps a reply in memory."""
GRACE_SECONDS = 1
"""After the drain deadline, for the last errors to be sent."""


class _Wait(NamedTuple):
    state: tuple[int, bool, int]
    """Its request, whether the body is still coming, and the bytes that it has yet to take."""
    since: float


class GuardedServer(uvicorn.Server):
    """A client has `patience` seconds to send its headers, its body, or to read on.

    At the drain deadline, `end_requests` is called.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        patience: float,
        drain: float,
        end_requests: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._patience, self._drain, self._end_requests = patience, drain, end_requests
        self._waits: dict[Any, _Wait] = {}
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_connections = max(files - SPARE_FILES, files // 2)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0 or len(self.server_state.connections) > self.most_connections:
            self._close_idlers()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain, self._end_requests)
        loop.call_later(self._drain + GRACE_SECONDS, self._close_all)
        await super().shutdown(sockets)

    def _close_idlers(self) -> None:
        now, waits = time.monotonic(), {}
        connection: Any
        for connection in self.server_state.connections:
            cycle, unsent = connection.cycle, connection.transport.get_write_buffer_size()
            is_answering = cycle is not None and not cycle.response_complete
            if unsent or not is_answering or cycle.more_body:
                wait = _Wait((hash(cycle), is_answering, unsent), now)
                earlier = self._waits.get(connection, wait)
                waits[connection] = earlier if earlier.state == wait.state else wait
        self._waits = waits
        oldest = sorted(waits, key=lambda connection: waits[connection].since)
        stalled = [c for c in oldest if waits[c].state[2] and now - waits[c].since > 1]
        surplus = max(len(self.server_state.connections) - self.most_connections, 0)
        late = [c for c in oldest if now - waits[c].since > self._patience]
        for connection in {*late, *oldest[:surplus], *stalled[:-MOST_STALLED]}:
            connection.transport.abort()  # `close` would wait for the reader

    def _close_all(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
