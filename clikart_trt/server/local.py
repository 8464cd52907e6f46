"""One runtime behind uvicorn."""

from __future__ import annotations

import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI

from clikart_plugins.errors import ClikartError
from clikart_trt.server.app import create_app
from clikart_trt.server.connections import GRACE_SECONDS, GuardedServer
from clikart_trt.server.options import ServerOptions
from clikart_trt.server.service import Service, freeze_loaded_objects

if TYPE_CHECKING:
    from clikart_trt.runtime import Runtime


def create_server(service: Service, options: ServerOptions) -> GuardedServer:
    """On SIGTERM it stops listening, and finishes its requests for up to `drain_seconds`."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with service.engine:
            yield

    config = uvicorn.Config(
        create_app(service, options, lifespan=lifespan),
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=options.drain_seconds + 2 * GRACE_SECONDS,
    )
    return GuardedServer(
        config, options.client_seconds, options.drain_seconds, service.engine.end_requests
    )


def listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise ClikartError(
            f"Cannot listen on {options.host} port {options.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None


def serve(
    runtime: Runtime, options: ServerOptions, announce: Callable[[str], None] = print
) -> None:
    """Serves until SIGTERM or Ctrl-C. Call it from the main thread."""
    # A step gives the interpreter up many times. While a thread prepares a large request, it would
    # wait the default 5 ms to get it back each time.
    sys.setswitchinterval(0.0005)
    service = Service(runtime, options)
    server = create_server(service, options)
    freeze_loaded_objects()
    with listen(options) as listener:
        # After draining, uvicorn raises the signal again. A clean stop should exit with status 0.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"http://{host}:{listener.getsockname()[1]}/v1"
        announce(f"Serving {service.name} on the {runtime.backend_name} backend at {url}")
        server.run([listener])
