"""A request, its samples, and what comes back from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_trt.generation.text import TextStream

if TYPE_CHECKING:
    from clikart_trt.generation.params import SamplingParams
    from clikart_trt.generation.vocabulary import Vocabulary
    from clikart_trt.tokens import Tokens

FinishReason = Literal["stop", "length", "cancelled", "error"]
NOT_A_NUMBER = -1
"""The token of a row whose logits are not finite."""


class TokenLogprob(NamedTuple):
    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, best first."""


@dataclass(kw_only=True)
class Completion:
    index: int
    """Which of the request's `n` samples this is."""
    prompt_token_ids: list[int] = field(repr=False)
    """-1 stands for an embedding."""
    text: str = ""
    """Empty if the bundle has no tokenizer."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list, repr=False)
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    """Prompt tokens whose keys were already in the cache."""


class Delta(NamedTuple):
    """What a completion gained. A request that is not streamed gets one per sample, at its end."""

    request: Request
    sample: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None


@dataclass(kw_only=True, eq=False, repr=False)
class Request:
    """A checked prompt with its settings. `Engine.request` makes it."""

    prompt: np.ndarray
    params: SamplingParams
    seed: int
    limit: int
    """The length, prompt included, at which a sample ends."""
    stop_tokens: frozenset[int]
    context: list[int]
    """The tokens whose text the output continues. A chat reply has none."""
    stream: bool
    speculate: int
    """The most tokens to draft in a step."""
    cache_options: dict[str, Any]
    """For `add_sequence`."""
    completions: list[Completion]
    embedded: Tokens | None = None
    """The prompt with its embeddings, if it has any."""
    error: ClikartError | None = None

    @property
    def done(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)


class Sample:
    """One of a request's `n` sequences, from the queue to its end."""

    def __init__(self, request: Request, index: int, vocabulary: Vocabulary | None) -> None:
        self.request = request
        self.completion = request.completions[index]
        self.tokens = request.prompt
        """What to feed on admission: the prompt, and after a preemption also the output."""
        self.entry: int | None = None
        self.started = False
        self.leader: Sample | None = None
        """The sample that computes the prompt, for this one to fork."""
        self.followers: list[Sample] = []
        self._stop = request.params.stop or ()
        self._text = vocabulary and TextStream(vocabulary, request.context, self._stop)

    @property
    def watched(self) -> bool:
        """Whether each token must be looked at as it comes. Others are read in one go."""
        return self.request.stream or bool(self._stop) or self.request.params.logprobs is not None

    @property
    def length(self) -> int:
        """The prompt, and the output that `advance` has taken."""
        return len(self.request.prompt) + len(self.completion.token_ids)

    def advance(self, tokens: list[int], logprobs: list[TokenLogprob]) -> Delta | None:
        """Takes new tokens, up to the first that ends the sample."""
        request, completion, text = self.request, self.completion, self._text
        reason: FinishReason | None = None
        for count, token in enumerate(tokens, 1):
            if token == NOT_A_NUMBER:
                raise ClikartError(
                    "The model's logits are not finite. Check it with `clikart-trt verify`."
                )
            is_stop = token in request.stop_tokens
            if text and not is_stop:
                text.push(token)
            if is_stop or (text and text.stopped):
                tokens, logprobs, reason = tokens[:count], logprobs[:count], "stop"
                break
        completion.token_ids += tokens
        completion.logprobs += logprobs
        if reason is None and self.length >= request.limit:
            reason = "length"
        piece = text.take(last=reason is not None) if text else ""
        completion.text += piece
        completion.finish_reason = reason
        if request.stream:
            return Delta(request, completion.index, piece, tokens, logprobs, reason)
        return self._whole() if reason else None

    def abort(self, reason: FinishReason) -> Delta:
        self.completion.finish_reason = reason
        return Delta(self.request, self.completion.index, "", [], [], reason)

    def _whole(self) -> Delta:
        c = self.completion
        return Delta(self.request, c.index, c.text, c.token_ids, c.logprobs, c.finish_reason)
