"""A request, its samples, and what comes back from them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_plugins.sampling.base import NOT_A_NUMBER
from clikart_trt.generation.chat.parser import ReplyParser, ReplySyntax, ToolCall
from clikart_trt.generation.constraints import Constraint
from clikart_trt.generation.grammar import Grammar
from clikart_trt.generation.logprobs import Logprobs, TokenLogprob
from clikart_trt.generation.text import TextStream

if TYPE_CHECKING:
    from clikart_trt.generation.params import SamplingParams
    from clikart_trt.generation.vocabulary import Vocabulary
    from clikart_trt.tokens import Tokens

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "error"]


class _Ids:
    """A list of ids that stays an array until it is read. Each full garbage collection would walk
    every token of every waiting or running prompt, and stall all streams meanwhile."""

    def __get__(self, completion: Any, owner: object = None) -> list[int]:
        if completion is None:  # asked of the class
            return []
        if isinstance(ids := completion._ids, np.ndarray):
            ids = completion._ids = ids.tolist()
        return ids

    def __set__(self, completion: Any, ids: list[int] | np.ndarray) -> None:
        completion._ids = ids


@dataclass(kw_only=True)
class Completion:
    index: int
    """Which of the request's `n` samples this is."""
    prompt_token_ids: _Ids = field(default=_Ids(), repr=False)
    """-1 stands for an embedding."""
    text: str = ""
    """Without reasoning and tool calls. Empty if the bundle has no tokenizer."""
    reasoning: str = ""
    reasoning_tokens: int = 0
    """The tokens up to the last word of the reasoning."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: Logprobs = field(default_factory=Logprobs, repr=False)
    prompt_logprobs: Logprobs = field(default_factory=Logprobs, repr=False)
    """Of the prompt's tokens from the second on. A request's completions share it."""
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    """Prompt tokens whose keys were already in the cache."""


class Delta(NamedTuple):
    """What a completion gained. A request that is not streamed gets one per sample, at its end."""

    request: Request
    sample: int
    text: str
    token_ids: list[int]
    logprobs: Sequence[TokenLogprob]
    finish_reason: FinishReason | None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    """Each comes whole."""


@dataclass(kw_only=True, eq=False, repr=False)
class Request:
    """A checked prompt with its settings. `Engine.request` makes it."""

    prompt: np.ndarray
    params: SamplingParams
    seed: int
    limit: int
    """The length, prompt included, at which a sample ends."""
    stop_tokens: frozenset[int]
    context: np.ndarray
    """The tokens whose text the output continues. A chat reply has none."""
    stream: bool
    speculate: int
    """The most tokens to draft in a step."""
    cache_options: dict[str, Any]
    """For `add_sequence`."""
    completions: list[Completion]
    embedded: Tokens | None = None
    """The prompt with its embeddings, if it has any."""
    grammar: Grammar | None = None
    syntax: ReplySyntax | None = None
    """Set if a reply may hold reasoning or tool calls."""
    error: ClikartError | None = None

    @cached_property
    def bias(self) -> tuple[np.ndarray, np.ndarray] | None:
        """`logit_bias` as tokens and values."""
        if not (bias := self.params.logit_bias):
            return None
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    @property
    def prompt_tokens(self) -> int:
        """With those of the text that an encoder reads."""
        source = self.cache_options.get("encoder")
        return len(self.prompt) + (source.tokens if source else 0)

    @property
    def done(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)


class Sample:
    """One of a request's `n` sequences, from the queue to its end."""

    def __init__(
        self, request: Request, index: int, vocabulary: Vocabulary | None, deltas: deque[Delta]
    ) -> None:
        """`deltas` are those that its caller has yet to read."""
        self.request = request
        self.completion = request.completions[index]
        self.tokens = request.prompt
        """What to feed on admission: the prompt, and after a preemption also the output."""
        self.entry: int | None = None
        self.started = False
        self.leader: Sample | None = None
        """The sample that computes the prompt, for this one to fork."""
        self.followers: list[Sample] = []
        self.constraint = Constraint(request.grammar) if request.grammar else None
        self._vocabulary = vocabulary
        self._stream = deltas if request.stream else None
        # These are made with the first token, so that a long queue of samples is cheap to add.
        self._text: TextStream | None = None
        self._parser: ReplyParser | None = None
        self._plain_text: TextStream | None = None
        """`_text`, if a token needs nothing else."""

    def _begin(self) -> None:
        request, syntax = self.request, self.request.syntax
        self._parser = ReplyParser(syntax) if syntax else None
        if self._vocabulary is not None:
            self._text = TextStream(
                self._vocabulary,
                request.context,
                request.params.stop or (),
                kept=syntax.markers if syntax else (),
                verbatim=bool(request.grammar),
            )
        if not (syntax or request.grammar) and request.params.logprobs is None:
            self._plain_text = self._text

    @property
    def watched(self) -> bool:
        """Whether each token must be looked at as it comes. Others are read in one go."""
        request, params = self.request, self.request.params
        reads_text = request.stream or params.stop or request.syntax
        return bool(reads_text or request.grammar or params.logprobs is not None)

    @property
    def speculate(self) -> int:
        """The most tokens to draft now."""
        return 0 if self.constraint and self.constraint.is_slow else self.request.speculate

    @property
    def must_score(self) -> bool:
        """Whether it has yet to compute some of the prompt's log probabilities."""
        wanted = self.request.params.prompt_logprobs is not None and self.leader is None
        return wanted and len(self.completion.prompt_logprobs) < len(self.request.prompt) - 1

    @property
    def length(self) -> int:
        """The prompt, and the output that `advance` has taken."""
        return len(self.request.prompt) + len(self.completion.token_ids)

    def add_word(self, token: int) -> bool:
        """A short way through `advance`, for a token that is no stop token and not the last.

        It is taken for each sequence in each step. If it returns False, it has done nothing.
        """
        if not ((text := self._plain_text) and (word := text.pass_on(token))):
            return False
        completion = self.completion
        completion.token_ids.append(token)
        _add_text(completion, word)
        if self._stream is not None:
            gained: Any = (self.request, completion.index, word, [token], [], None, "", ())
            self._stream.append(tuple.__new__(Delta, gained))  # twice as fast as `Delta(...)`
        return True

    def advance(self, tokens: list[int], logprobs: Logprobs | None) -> Delta | None:
        """Takes new tokens, up to the first that ends the sample."""
        if not self.completion.token_ids:
            self._begin()
        request, completion, text = self.request, self.completion, self._text
        if request.params.max_tokens == 0:
            return self.abort("length")
        reason: FinishReason | None = None
        too_few = (request.params.min_tokens or 0) - len(completion.token_ids)
        held = 0
        if text and len(tokens) > 1 and not self.watched:  # as a rule, its whole output
            early = tokens[:-1]
            if request.stop_tokens.isdisjoint(early) and NOT_A_NUMBER not in early:
                text.hold(early)
                held = len(early)
        for count, token in enumerate(tokens[held:], held + 1):
            if token == NOT_A_NUMBER:
                raise ClikartError(
                    "The model's logits are not finite. Check it with `clikart-trt verify`."
                )
            is_stop = token in request.stop_tokens
            if text and not is_stop:
                text.push(token, count > too_few)
            if is_stop or (text and text.stopped):
                tokens, reason = tokens[:count], "stop"
                break
        completion.token_ids += tokens
        if logprobs is not None:
            logprobs.keep(len(tokens))
            completion.logprobs.extend(logprobs)
        if reason is None and self.length >= request.limit:
            reason = "length"
        if self.constraint:
            self.constraint.advance(tokens)
        piece = text.take(last=reason is not None) if text else ""
        delta = Delta(request, completion.index, piece, tokens, logprobs or [], reason)
        if self._parser:
            delta = self._parse(self._parser, delta)
        _add_text(completion, delta.text)
        completion.finish_reason = delta.finish_reason
        if request.stream:
            return delta
        return self._whole() if delta.finish_reason else None

    def abort(self, reason: FinishReason) -> Delta:
        self.completion.finish_reason = reason
        return Delta(self.request, self.completion.index, "", [], [], reason)

    def _parse(self, parser: ReplyParser, delta: Delta) -> Delta:
        completion, reason = self.completion, delta.finish_reason
        text, reasoning, calls = parser.feed(delta.text, last=reason is not None)
        if calls and not self.request.params.parallel_tool_calls:
            calls, reason = calls[:1], reason or "stop"
        if reasoning:
            completion.reasoning += reasoning
            completion.reasoning_tokens = len(completion.token_ids)
        completion.tool_calls += calls
        reason = "tool_calls" if reason == "stop" and completion.tool_calls else reason
        return delta._replace(
            text=text, reasoning=reasoning, tool_calls=calls, finish_reason=reason
        )

    def _whole(self) -> Delta:
        c = self.completion
        gained = (c.text, c.token_ids, c.logprobs, c.finish_reason, c.reasoning, c.tool_calls)
        return Delta(self.request, c.index, *gained)


def _add_text(completion: Completion, piece: str) -> None:
    """Python extends a string in place only if a local alone holds it. `completion.text += piece`
    would copy all the text for each token. No other thread runs between these lines."""
    text, completion.text = completion.text, ""
    text += piece
    completion.text = text
