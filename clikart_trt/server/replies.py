"""Completions in OpenAI's JSON forms, whole or as chunks."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clikart_trt.generation.text import PART_OF_A_CHARACTER
from clikart_trt.server.protocol import Body, ChatBody

if TYPE_CHECKING:
    from clikart_trt.generation import Completion, Delta, Request
    from clikart_trt.generation.vocabulary import Vocabulary

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class Reply:
    """The answer to one body. Choices are numbered by prompt, then by sample."""

    def __init__(
        self, body: Body, requests: Sequence[Request], tokenizer: Vocabulary | None
    ) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._tokenizer = tokenizer
        self._first_choice = {request: i * body.n for i, request in enumerate(requests)}
        self._opened: set[int] = set()
        self._offsets = [0] * (len(requests) * body.n)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self) -> Json:
        choices = [
            self._choice(first + completion.index, completion)
            for request, first in self._first_choice.items()
            for completion in request.completions
        ]
        return self.usage() | {"choices": choices}

    def chunk(self, delta: Delta) -> Json:
        index = self._first_choice[delta.request] + delta.sample
        return self._head | {"choices": [self._choice(index, delta)]}

    def usage(self) -> Json:
        """A stream's last chunk."""
        requests = self._first_choice
        prompt = sum(len(request.prompt) for request in requests)
        cached = sum(request.completions[0].cached_tokens for request in requests)
        made = sum(len(c.token_ids) for request in requests for c in request.completions)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return self._head | {"choices": [], "usage": usage}

    def _choice(self, index: int, part: Completion | Delta) -> Json:
        choice: Json = {"index": index, "finish_reason": part.finish_reason, "logprobs": None}
        if not self._chat:
            choice["text"] = part.text
        else:
            role = {} if index in self._opened else {"role": "assistant"}
            self._opened.add(index)
            choice["delta" if self._body.stream else "message"] = role | {"content": part.text}
        if part.logprobs:
            choice["logprobs"] = self._logprobs(index, part)
        if self._body.return_token_ids or self._tokenizer is None:
            choice["token_ids"] = part.token_ids
        return choice

    def _logprobs(self, index: int, part: Completion | Delta) -> Json:
        chosen = [self._entry(token, logprob) for token, logprob, _ in part.logprobs]
        tops = [[self._entry(*pair) for pair in found.top.items()] for found in part.logprobs]
        if self._chat:
            pairs = zip(chosen, tops, strict=True)
            return {"content": [entry | {"top_logprobs": top} for entry, top in pairs]}
        offsets = []
        for entry in chosen:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            # Worst first, so that the best stands among tokens that decode alike.
            "top_logprobs": [{e["token"]: e["logprob"] for e in reversed(top)} for top in tops],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = f"token_id:{token}"
        if self._tokenizer is not None:
            # Alone, a token may lose its leading space. After a copy of itself it keeps it.
            alone, twice = (self._tokenizer.decode([token] * n) for n in (1, 2))
            text = twice[len(alone) :] or alone
        data = None if PART_OF_A_CHARACTER in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": data}
