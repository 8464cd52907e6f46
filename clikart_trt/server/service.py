"""Answers parsed bodies from one engine. It knows nothing of HTTP, so a Ray replica is one too."""

from __future__ import annotations

import asyncio
import atexit
import gc
import time
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clikart_plugins.errors import ClikartError
from clikart_trt.generation import AsyncEngine, OverloadedError, RequestError, SamplingParams
from clikart_trt.generation.prompts import TooLongError
from clikart_trt.server.metrics import Metrics
from clikart_trt.server.pieces import Json, Piece, event_fragments, fragments
from clikart_trt.server.protocol import SMALL_BODY, ApiError, Body, ConversationBody
from clikart_trt.server.replies import Reply
from clikart_trt.server.responses import ResponsesBody, ResponsesReply

if TYPE_CHECKING:
    from prometheus_client.core import Metric

    from clikart_trt.generation import Request
    from clikart_trt.runtime import Runtime
    from clikart_trt.server.options import ServerOptions

MOST_LOGPROBS = 1 << 24
"""In one reply. They take 8 bytes each until it is written."""
TURN = 16 << 10
"""Characters that a reply may write before it sleeps. Merely yielding would let the other requests
in, but keep the interpreter from the thread that runs the steps."""


class Service:
    def __init__(self, runtime: Runtime, options: ServerOptions) -> None:
        runtime.warm_up()  # before anything reports ready, so that no request waits for a compiler
        self.engine = AsyncEngine(
            runtime,
            max_queue=options.max_queue,
            speculate=options.speculate,
            max_step_tokens=options.max_step_tokens,
        )
        self.engine.warm_up()
        self.metrics = Metrics(self.engine)
        # No small request waits behind long prompts or grammars, and few of those take memory.
        self._lanes = {lane: ThreadPoolExecutor(2) for lane in ("small", "large", "grammar")}
        self._template = str(getattr(runtime.tokenizer, "chat_template", None))
        self.name = options.model_name or _default_name(runtime)
        self._default_max_tokens = runtime.sampling_defaults.get("max_tokens")
        self._created = int(time.time())

    async def describe(self) -> Json:
        """The model's card. Raises if the engine cannot serve."""
        if self.engine.fault:
            raise ApiError(503, self.engine.fault)
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "clikart"}
        return card | {"max_model_len": self.engine.max_length}

    async def measure(self) -> list[Metric]:
        return list(self.metrics.registry.collect())

    async def respond(self, body: Body) -> AsyncGenerator[Piece, None]:
        """Yields the response's body, piece by piece. Closing it early frees the blocks."""
        status = 499
        try:
            async with aclosing(self._replies(body)) as replies:
                async for piece in replies:
                    status = 200 if piece.is_last else status
                    yield piece
        except ClikartError as error:
            refusal = _as_api_error(error)
            status = refusal.status
            raise refusal from None
        finally:
            self.metrics.requests.labels(status).inc()

    async def _replies(self, body: Body) -> AsyncGenerator[Piece, None]:
        arrival = time.perf_counter()
        requests, reply = await self._accept(body)
        writer, waiting = _Writer(), True
        with self.engine.submit(requests) as deltas:
            async for delta in deltas:
                if not body.stream:
                    continue
                if waiting:
                    self.metrics.first_token.observe(time.perf_counter() - arrival)
                    waiting = False
                for event in reply.events(delta):
                    for text in writer.cut(event_fragments(event)):
                        yield Piece(text)
                        await writer.rest()
        self.metrics.duration.observe(time.perf_counter() - arrival)
        if body.stream:
            for event in reply.last_events():
                yield Piece("".join(event_fragments(event)))
            yield Piece(body.stream_end(), True)
            return
        earlier = ""
        for text in writer.cut(fragments(reply.whole())):
            if earlier:
                yield Piece(earlier)
                await writer.rest()
            earlier = text
        yield Piece(earlier, True)

    async def _accept(self, body: Body) -> tuple[list[Request], Reply | ResponsesReply]:
        if body.model != self.name:
            message = f"There is no model {body.model!r} here, only {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        sequences, most = body.prompt_count * body.n, self.engine.max_pending
        if most is not None and sequences > most:
            raise RequestError(f"This asks for {sequences} choices, and the limit is {most}.", "n")
        lane = (
            "large" if body.size > SMALL_BODY else "grammar" if body.may_need_grammar else "small"
        )
        # The places are taken before tokenizing, so that the queue's limit bounds that work too.
        with self.engine.reserve(sequences):
            return await asyncio.wrap_future(self._lanes[lane].submit(self._prepare, body))

    def _prepare(self, body: Body) -> tuple[list[Request], Reply | ResponsesReply]:
        engine, settings = self.engine, body.sampling
        asked, is_chat = settings["max_tokens"], isinstance(body, ConversationBody)
        if asked is None:
            usual = self._default_max_tokens or (None if is_chat else 16)  # as at OpenAI
            settings["max_tokens"] = usual and max(usual, settings["min_tokens"] or 0)
        if isinstance(body, ConversationBody) and body.effort:
            variables = settings["chat_template_kwargs"]
            settings["chat_template_kwargs"] = self._effort(body.effort) | variables
        params = SamplingParams(**settings)
        requests = [
            engine.request(prompt, params, stream=body.stream, salt=body.cache_salt)
            for prompt in body.prompts
        ]
        longest, asked = max(len(r.prompt) for r in requests), 1 if asked is None else asked
        if longest + asked > engine.max_length:
            raise TooLongError(
                f"The context holds {engine.max_length} tokens, but the prompt has {longest} and "
                f"asks for {asked} more. Shorten it, or lower max_tokens.",
                "max_tokens",
            )
        if (values := sum(map(_logprob_count, requests))) > MOST_LOGPROBS:
            raise RequestError(
                f"This reply could hold {values} log probabilities, and the limit is "
                f"{MOST_LOGPROBS}. Ask for fewer tokens, choices or alternatives.",
                "logprobs",
            )
        if isinstance(body, ResponsesBody):
            return requests, ResponsesReply(body, requests[0])
        return requests, Reply(body, requests, engine.vocabulary)

    def _effort(self, effort: str) -> dict[str, Any]:
        """As the template's variables."""
        if "reasoning_effort" in self._template:
            return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if effort == "none" and (
            "enable_thinking" in self._template or "think" not in self._template
        ):
            return {"enable_thinking": False}
        raise RequestError(f"This model's template has no effort {effort!r}.", "reasoning_effort")


class _Writer:
    """Joins fragments into pieces, and keeps one reply from taking all the time."""

    def __init__(self) -> None:
        self._written = 0

    def cut(self, parts: Iterable[str]) -> Iterable[str]:
        text = ""
        for part in parts:
            text += part
            self._written += len(part)
            if len(text) >= TURN:
                yield text
                text = ""
        if text:
            yield text

    async def rest(self) -> None:
        if self._written >= TURN:
            self._written = 0
            await asyncio.sleep(0.001)


def _logprob_count(request: Request) -> int:
    params, length = request.params, len(request.prompt)
    parts = ((params.logprobs, request.limit - length), (params.prompt_logprobs, length))
    return params.n * sum((1 + top) * tokens for top, tokens in parts if top is not None)


def _as_api_error(error: ClikartError) -> ApiError:
    match error:
        case ApiError():
            return error
        case TooLongError():
            return ApiError(400, str(error), error.param, "context_length_exceeded")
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


def freeze_loaded_objects() -> None:
    """Streaming makes objects fast enough to bring on full collections, and each would stall every
    request while it walks those of torch and transformers."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report themselves as leaked
