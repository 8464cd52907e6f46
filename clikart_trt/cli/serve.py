"""`clikart-trt serve`."""

import logging
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from clikart_plugins.errors import ClikartError
from clikart_trt.cli.load_options import (
    Backend,
    BundlePath,
    CacheGib,
    Check,
    KVDtype,
    Speculate,
    load,
)
from clikart_trt.server.options import ServerOptions


def serve(
    bundle: BundlePath,
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs a key.")
    ] = ServerOptions.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one.")
    ] = ServerOptions.port,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="CLIKART_API_KEY", help="Clients send it as a bearer token."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve other machines with no key.")
    ] = False,
    model_name: Annotated[
        str | None,
        typer.Option(help="What clients call the model. Default: its id, or the bundle's name."),
    ] = None,
    max_body_bytes: Annotated[int, typer.Option(min=1)] = ServerOptions.max_body_bytes,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Sequences that may wait beyond a full batch.")
    ] = ServerOptions.max_queue,
    max_step_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Lower it, and long prompts stall other streams for less time."),
    ] = None,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long SIGTERM waits for running requests.")
    ] = ServerOptions.drain_seconds,
    client_seconds: Annotated[
        float, typer.Option(min=1, help="How long a client may take to send, or to read on.")
    ] = ServerOptions.client_seconds,
    speculate: Speculate = 0,
    backend: Backend = "auto",
    kv_dtype: KVDtype = "auto",
    cache_gib: CacheGib = None,
    check: Check = True,
) -> None:
    """Serve a bundle with an OpenAI-compatible API."""
    options = ServerOptions(
        host=host,
        port=port,
        api_key=api_key,
        allow_unauthenticated=allow_unauthenticated,
        model_name=model_name,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        max_step_tokens=max_step_tokens,
        speculate=speculate,
        drain_seconds=drain_seconds,
        client_seconds=client_seconds,
    )
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ClikartError(
            "The server is not installed. Install it: pip install fastapi uvicorn prometheus-client"
        )

    from clikart_trt.server import local

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    runtime = load(bundle, backend, kv_dtype, cache_gib, check)
    local.serve(runtime, options, announce=lambda line: print(line, file=sys.stderr, flush=True))
