"""Text, chat messages or token ids in; checked token ids out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from clikart_trt.generation.chat.dialect import Dialect
from clikart_trt.generation.chat.parser import ReplySyntax
from clikart_trt.generation.chat.template import ChatTemplate
from clikart_trt.generation.grammar import Grammar, GrammarCompiler
from clikart_trt.generation.params import RequestError, SamplingParams
from clikart_trt.generation.vocabulary import Vocabulary
from clikart_trt.tokens import is_float_array

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Mapping[str, Any] | Sequence[Any] | np.ndarray | torch.Tensor
"""Text, chat messages, token ids, embeddings, or a list that mixes ids and embeddings."""
SLICE = 8192
TOKENS_PER_CUT = 32
"""More than cutting a text in two can add."""


class TooLongError(RequestError):
    """A prompt that cannot fit."""

    @classmethod
    def of(cls, count: int | None, longest: float) -> TooLongError:
        """`count` is None where counting stopped at the limit."""
        return cls(
            f"The prompt has {count or f'over {longest}'} tokens, and a sequence can hold "
            f"{longest}. Shorten it.",
            "prompt",
        )


def as_prompts(prompts: Any) -> list[Prompt]:
    """A list of prompts, from that or from a single one."""
    if is_float_array(prompts):
        return list(prompts) if prompts.ndim == 3 else [prompts]
    if isinstance(prompts, torch.Tensor):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if any(isinstance(item, Integral | Mapping) for item in items) else items


def checked_token_ids(tokens: Any, vocab: int) -> np.ndarray:
    """`[n]` int32, with n >= 1 and every id in the vocabulary."""
    wrong_kind = "Tokens must be a flat list of whole numbers that fit the vocabulary."
    try:
        ids = np.asarray(tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens)
    except ValueError:
        raise RequestError(wrong_kind, "prompt") from None
    if not ids.size:
        raise RequestError("The prompt is empty: a sequence needs at least one token.", "prompt")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise RequestError(wrong_kind, "prompt")
    if (outside := ids[(ids < 0) | (ids >= vocab)]).size:
        raise RequestError(
            f"Token id {outside[0]} is out of range: the vocabulary has ids 0 to {vocab - 1}.",
            "prompt",
        )
    return ids.astype(np.int32)


class Encoded(NamedTuple):
    ids: np.ndarray
    grammar: Grammar | None = None
    syntax: ReplySyntax | None = None


class PromptEncoder:
    """A runtime's tokenizer, chat template and grammars. Any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, vocab: int) -> None:
        self.vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._vocab = vocab
        self._dialects: dict[bool, Dialect] = {}
        self._compilers: dict[tuple[int, ...], GrammarCompiler] = {}

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._needed_vocabulary())

    def dialect(self, *, for_tools: bool) -> Dialect:
        if for_tools not in self._dialects:
            self._dialects[for_tools] = Dialect(self.template, for_tools)
        return self._dialects[for_tools]

    def compiler(self, vocab: int, end_tokens: Sequence[int]) -> GrammarCompiler:
        key = (vocab, *end_tokens)
        if key not in self._compilers:
            self._compilers[key] = GrammarCompiler(self._needed_vocabulary(), vocab, end_tokens)
        return self._compilers[key]

    def encode_bare(self, text: str, longest: float) -> list[int]:
        """With no token added."""
        self._check_text(text, longest)
        encode = self._needed_vocabulary().tokenizer.encode if text else None
        return encode(text, add_special_tokens=False, verbose=False) if encode else []

    def encode(
        self, prompt: Prompt, vocab: int | None = None, longest: float = math.inf
    ) -> np.ndarray:
        """`vocab` is that of an encoder, which may have its own.

        Text far beyond `longest` tokens is refused part of the way in.
        """
        if is_chat(prompt):
            prompt = self._encode_chat(prompt, SamplingParams(), longest)[0]
        elif isinstance(prompt, str):
            self._check_text(prompt, longest)
            prompt = self._encode_text(prompt) if prompt else []
        return checked_token_ids(prompt, vocab or self._vocab)

    def encode_chat(
        self,
        messages: Any,
        params: SamplingParams,
        longest: int,
        compiler: Callable[[], GrammarCompiler],
    ) -> Encoded:
        ids, text = self._encode_chat(messages, params, longest)
        dialect, grammar = self.dialect(for_tools=bool(params.tools)), None
        if dialect.is_constrained(params):
            lark = dialect.lark(params, text, compiler())
            grammar = compiler().compile(lark, params.format_name or "tools")
        return Encoded(checked_token_ids(ids, self._vocab), grammar, dialect.syntax(params, text))

    def _encode_chat(
        self, messages: Any, params: SamplingParams, longest: float
    ) -> tuple[list[int], str]:
        messages = [messages] if isinstance(messages, Mapping) else messages
        if len(messages) > longest:
            raise TooLongError.of(None, longest)
        rendered = self.dialect(for_tools=bool(params.tools)).render(messages, params)
        self._check_text(rendered.text, longest)
        return self.template.control_tokens.encode(rendered), rendered.text

    def _check_text(self, text: str, longest: float) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"The prompt is not valid Unicode: {error.reason}."
            raise RequestError(message, "prompt") from None
        if len(text) <= max(longest, SLICE):
            return
        # Tokenizing takes hundreds of bytes for each character, so count a slice at a time.
        tokenizer, count = self._needed_vocabulary().tokenizer, 0
        for start in range(0, len(text), SLICE):
            ids = tokenizer.encode(text[start : start + SLICE], verbose=False)
            count += len(ids) - TOKENS_PER_CUT
            if count > longest:
                raise TooLongError.of(None, longest)

    def _encode_text(self, text: str) -> list[int]:
        ids = self._needed_vocabulary().tokenizer.encode(text, verbose=False)
        start = self._start_tokens
        return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids

    @cached_property
    def _start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text, such as BOS. The text may have them already."""
        encoded = self._needed_vocabulary().tokenizer("a", return_special_tokens_mask=True)
        added = takewhile(bool, encoded["special_tokens_mask"])
        return encoded["input_ids"][: len(list(added))]

    def _needed_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise RequestError(
                "This bundle has no tokenizer, so prompts must be token ids. For text, build it "
                "again with the tokenizer's files beside the model.",
                "prompt",
            )
        return self.vocabulary


def is_chat(prompt: Any) -> bool:
    is_list = isinstance(prompt, Sequence) and bool(prompt)
    return isinstance(prompt[0] if is_list else prompt, Mapping)
