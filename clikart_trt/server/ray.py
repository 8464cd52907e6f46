"""The server on Ray Serve: one replica per GPU, with requests routed by their prefix.

    serve run clikart_trt.server.ray:build_app bundle=/models/llama replicas=4

Ray does the routing, the health checks and the restarts.
"""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError

from clikart_plugins.errors import ClikartError
from clikart_trt.bundle import Bundle
from clikart_trt.server.app import create_app
from clikart_trt.server.options import ServerOptions
from clikart_trt.server.protocol import ApiError, Body

if TYPE_CHECKING:
    from fastapi import FastAPI
    from prometheus_client.core import Metric

    from clikart_trt.server.pieces import Piece

# Its public name, in ray.serve.llm, cannot be imported without vLLM or SGLang.
PREFIX_ROUTER = (
    "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router"
    ".PrefixCacheAffinityRouter"
)
ATTEMPTS = 3
ROUTED_CHARACTERS = 1 << 15
"""The router keeps what it has seen, and matches it on the one event loop."""


class Route(NamedTuple):
    """Ray's router looks for an argument with a `prompt`, and matches it as text."""

    prompt: str

    @classmethod
    def of(cls, body: Body) -> Route:
        prompt = body.prompts[0]
        if not isinstance(prompt, str):
            parts = prompt[:ROUTED_CHARACTERS]
            prompt = " ".join(
                p.get("content", "") if isinstance(p, dict) else str(p) for p in parts
            )
        return cls(prompt[:ROUTED_CHARACTERS])


class Replica:
    async def __init__(  # type: ignore[misc]  # Ray Serve awaits it
        self, bundle: str, options: ServerOptions, load_options: dict[str, Any]
    ) -> None:
        from clikart_trt.runtime import Runtime
        from clikart_trt.server.service import Service, freeze_loaded_objects

        self._service = Service(Runtime.load(bundle, **load_options), options)
        freeze_loaded_objects()
        await self._service.engine.__aenter__()

    async def describe(self, route: Route) -> dict[str, Any]:
        return await self._service.describe()

    async def measure(self) -> list[Metric]:
        families = await self._service.measure()
        label = {"replica": serve.get_replica_context().replica_id.unique_id}
        for family in families:
            family.samples = [s._replace(labels=s.labels | label) for s in family.samples]
        return families

    async def respond(self, route: Route, body: Body) -> AsyncGenerator[Piece, None]:
        async with aclosing(self._service.respond(body)) as replies:
            async for reply in replies:
                yield reply

    async def check_health(self) -> None:
        """Raises once the GPU is lost, and Ray then replaces this replica."""
        await self._service.describe()


class Replicas:
    """A `Responder` that passes each body to a replica."""

    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _handle(self) -> Any:
        return serve.get_deployment_handle(self._name)

    async def describe(self) -> dict[str, Any]:
        try:
            return await self._handle.describe.remote(Route(""))
        except (RayTaskError, RayActorError, BackPressureError) as error:
            raise _as_api_error(error) from error

    async def measure(self) -> list[Metric]:
        """Every replica's, but for those that fail to answer."""
        asked = self._handle.broadcast("measure")
        merged: dict[str, Metric] = {}
        for families in await asked.results_async(timeout_s=5, return_exceptions=True):
            for family in families if isinstance(families, list) else ():
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return list(merged.values())

    async def respond(self, body: Body) -> AsyncGenerator[Piece, None]:
        """Until a reply has been passed on, a dead replica's request can go to another."""
        started = False
        for attempt in range(1, ATTEMPTS + 1):
            replies = self._handle.options(stream=True).respond.remote(Route.of(body), body)
            try:
                async for reply in replies:
                    started = True
                    yield reply
                return
            except (RayTaskError, RayActorError, BackPressureError) as error:
                if started or attempt == ATTEMPTS or not isinstance(error, RayActorError):
                    raise _as_api_error(error) from error
            finally:
                replies.cancel()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, BackPressureError):
        return ApiError(503, "Every replica's queue is full. Try again shortly.")
    if isinstance(error, RayActorError):
        return ApiError(503, "The replica that served this request was lost. Try again.")
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, ApiError) else ApiError(500, "The replica failed.")


def build_app(args: dict[str, Any]) -> serve.Application:
    """Ray Serve's application builder.

    `args` has `bundle`, a path that every node can read, `replicas`, and each replica's `gpus`
    (default 1) and `cpus`. Others are fields of `ServerOptions`, or go to `Runtime.load`.
    """
    args = {name: _parsed(name, value) for name, value in args.items()}
    if "bundle" not in args:
        raise ClikartError("The deployment needs the argument bundle=PATH.")
    bundle = Bundle.open(args.pop("bundle"))
    replicas = args.pop("replicas", 1)
    resources = {"num_gpus": args.pop("gpus", 1), "num_cpus": args.pop("cpus", 1)}
    settings = {f.name: args.pop(f.name) for f in fields(ServerOptions) if f.name in args}
    settings.setdefault("api_key", os.environ.get("CLIKART_API_KEY"))
    options = ServerOptions(**settings)
    if not (options.api_key or options.allow_unauthenticated):
        raise ClikartError(
            "Ray's proxy may listen on every address. Set CLIKART_API_KEY, or pass "
            "allow_unauthenticated=true."
        )
    batch = bundle.manifest.limits.max_sequences

    model = serve.deployment(
        Replica,
        name="model",
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=batch + options.max_queue,
        max_queued_requests=max(options.max_queue, 1),
        graceful_shutdown_timeout_s=options.drain_seconds,
        request_router_config=RequestRouterConfig(
            request_router_class=PREFIX_ROUTER,
            # A warm prefix is not worth waiting behind a whole batch more. The router remembers
            # prompts, so it must also forget them.
            request_router_kwargs={"imbalanced_threshold": batch, "do_eviction": True},
        ),
    )

    def make_app() -> FastAPI:
        return create_app(Replicas("model"), options)

    class Ingress:
        def __init__(self, model: Any) -> None:
            """Taking the model's handle is what deploys it."""

    ingress = serve.deployment(
        serve.ingress(make_app)(Ingress),
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=(replicas + 1) * (batch + options.max_queue) + 1,
        # It outlives the replicas, to end their requests with an error.
        graceful_shutdown_timeout_s=options.drain_seconds + 5,
    )
    return ingress.bind(model.bind(str(bundle.path), options, args))


def _parsed(name: str, value: Any) -> Any:
    """`serve run` gives every argument as a string."""
    is_text = name in ("bundle", "api_key", "model_name")
    return yaml.safe_load(value) if isinstance(value, str) and not is_text else value
