"""Answers parsed bodies from one engine. It knows nothing of HTTP, so a Ray replica is one too."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from clikart_plugins.errors import ClikartError
from clikart_trt.generation import AsyncEngine, OverloadedError, RequestError, SamplingParams
from clikart_trt.server.metrics import Metrics
from clikart_trt.server.protocol import ApiError, Body, ChatBody
from clikart_trt.server.replies import Json, Reply

if TYPE_CHECKING:
    from clikart_trt.generation import Request
    from clikart_trt.runtime import Runtime
    from clikart_trt.server.options import ServerOptions


class Service:
    def __init__(self, runtime: Runtime, options: ServerOptions) -> None:
        runtime.warm_up()  # before anything reports ready, so that no request waits for a compiler
        self.engine = AsyncEngine(
            runtime,
            max_queue=options.max_queue,
            speculate=options.speculate,
            max_step_tokens=options.max_step_tokens,
        )
        self.metrics = Metrics(self.engine)
        self.name = options.model_name or _default_name(runtime)
        self._default_max_tokens = runtime.sampling_defaults.get("max_tokens")
        self._created = int(time.time())

    async def describe(self) -> Json:
        """The model's card. Raises if the engine cannot serve."""
        if self.engine.fault:
            raise ApiError(503, self.engine.fault)
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "clikart"}
        return card | {"max_model_len": self.engine.max_length}

    async def respond(self, body: Body) -> AsyncGenerator[Json, None]:
        """Yields the whole reply, or a stream's chunks. Closing it early frees the blocks."""
        status = 499
        try:
            async with aclosing(self._replies(body)) as replies:
                async for reply in replies:
                    yield reply
            status = 200
        except ClikartError as error:
            refusal = _as_api_error(error)
            status = refusal.status
            raise refusal from None
        finally:
            self.metrics.requests.labels(status).inc()

    async def _replies(self, body: Body) -> AsyncGenerator[Json, None]:
        arrival = time.perf_counter()
        if body.model != self.name:
            message = f"There is no model {body.model!r} here, only {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        settings = body.sampling
        if settings["max_tokens"] is None:
            usual = None if isinstance(body, ChatBody) else 16  # as at OpenAI
            settings["max_tokens"] = self._default_max_tokens or usual
        params = SamplingParams(**settings)
        sequences, most = len(body.prompts) * params.n, self.engine.max_pending
        if most is not None and sequences > most:
            raise RequestError(f"This asks for {sequences} choices, and the limit is {most}.", "n")
        # The places are taken before tokenizing, so that the queue's limit bounds that work too.
        with self.engine.reserve(sequences):
            requests = await asyncio.to_thread(self._requests, body, params)
        reply, waiting = Reply(body, requests, self.engine.vocabulary), True
        with self.engine.submit(requests) as deltas:
            async for delta in deltas:
                if body.stream:
                    if waiting:
                        self.metrics.first_token.observe(time.perf_counter() - arrival)
                        waiting = False
                    yield reply.chunk(delta)
        self.metrics.duration.observe(time.perf_counter() - arrival)
        if not body.stream:
            yield reply.whole()
        elif body.stream_options.include_usage:
            yield reply.usage()

    def _requests(self, body: Body, params: SamplingParams) -> list[Request]:
        engine = self.engine
        requests = [
            engine.request(prompt, params, stream=body.stream, salt=body.cache_salt)
            for prompt in body.prompts
        ]
        longest = max(len(request.prompt) for request in requests)
        asked = body.sampling["max_tokens"] or 1
        if longest + asked > engine.max_length:
            raise ApiError(
                400,
                f"The context holds {engine.max_length} tokens, but the prompt has {longest} and "
                f"asks for {asked} more. Shorten it, or lower max_tokens.",
                "max_tokens",
                "context_length_exceeded",
            )
        return requests


def _as_api_error(error: ClikartError) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param)
        case OverloadedError():
            return ApiError(503, str(error))
    return ApiError(500, str(error))


def _default_name(runtime: Runtime) -> str:
    """A Hugging Face id as it is. For a local model, the bundle's name: paths are private."""
    if runtime.bundle is None:
        return "model"
    source = runtime.bundle.manifest.source
    return runtime.bundle.path.name if Path(source).is_absolute() else source
