"""Completions in OpenAI's JSON forms, whole or as chunks."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from clikart_trt.server.logprobs import LogprobForms, Offsets
from clikart_trt.server.pieces import Json, listed
from clikart_trt.server.protocol import Body, ChatBody, CompletionBody

if TYPE_CHECKING:
    from clikart_trt.generation import Completion, Delta, Request
    from clikart_trt.generation.vocabulary import Vocabulary


class Reply:
    """The answer to one body. Choices are numbered by prompt, then by sample.

    Write each result out before asking for the next: its arrays are made as they are read.
    """

    def __init__(
        self, body: Body, requests: Sequence[Request], vocabulary: Vocabulary | None
    ) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._vocabulary, self._forms = vocabulary, LogprobForms(vocabulary)
        self._first_choice = {request: i * body.n for i, request in enumerate(requests)}
        self._echoes: dict[Request, str] = {}
        if isinstance(body, CompletionBody) and body.echo:
            self._echoes = dict(zip(requests, map(self._as_text, body.prompts), strict=True))
        self._opened: dict[int, Offsets] = {}
        self._calls: Counter[int] = Counter()
        self._made = 0
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self) -> Json:
        requests = self._first_choice
        self._made = sum(len(c.token_ids) for request in requests for c in request.completions)
        choices = (self._choice(r, c.index, c) for r in requests for c in r.completions)
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> Iterable[Json]:
        self._made += len(delta.token_ids)
        chunk = self._head | {"choices": [self._choice(delta.request, delta.sample, delta)]}
        has_usage = self._body.stream_options.continuous_usage_stats
        return [chunk | {"usage": self._usage()} if has_usage else chunk]

    def last_events(self) -> Iterable[Json]:
        wanted = self._body.stream_options.include_usage
        return [self._head | {"choices": [], "usage": self._usage()}] if wanted else []

    def _usage(self) -> Json:
        prompt = sum(request.prompt_tokens for request in self._first_choice)
        cached = sum(request.completions[0].cached_tokens for request in self._first_choice)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._made,
            "total_tokens": prompt + self._made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _choice(self, request: Request, sample: int, part: Completion | Delta) -> Json:
        index, completion = self._first_choice[request] + sample, request.completions[sample]
        choice: Json = {"index": index, "finish_reason": part.finish_reason, "logprobs": None}
        is_first = index not in self._opened
        echo = self._echoes.get(request) if is_first else None
        if is_first:
            self._opened[index] = Offsets(self._vocabulary, echo or "")
            if self._body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = self._forms.prompt(completion.prompt_logprobs)
        if self._chat:
            message = ({"role": "assistant"} if is_first else {}) | self._message(index, part)
            choice["delta" if self._body.stream else "message"] = message
        else:
            choice["text"] = (echo or "") + part.text
        if request.params.logprobs is not None and self._chat:
            choice["logprobs"] = self._forms.chat(part.logprobs)
        elif request.params.logprobs is not None:
            echoed = None if echo is None else completion
            choice["logprobs"] = self._forms.completions(part.logprobs, self._opened[index], echoed)
        if self._body.return_token_ids or self._vocabulary is None:
            choice["token_ids"] = listed(part.token_ids, len(part.token_ids))
        return choice

    def _message(self, index: int, part: Completion | Delta) -> Json:
        message: Json = {"content": part.text}
        if part.reasoning:  # clients differ in which of the two they read
            message["reasoning"] = message["reasoning_content"] = part.reasoning
        if part.tool_calls:
            numbered = enumerate(part.tool_calls, self._calls[index])
            message["content"] = part.text or None
            message["tool_calls"] = [
                call.as_openai | ({"index": i} if self._body.stream else {}) for i, call in numbered
            ]
            self._calls[index] += len(part.tool_calls)
        return message

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self._vocabulary.decode_whole_characters(prompt) if self._vocabulary else ""
