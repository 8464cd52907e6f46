"""Text, chat messages or token ids in; checked token ids out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch

from clikart_trt.generation.chat.template import ChatTemplate
from clikart_trt.generation.params import RequestError
from clikart_trt.generation.vocabulary import Vocabulary
from clikart_trt.tokens import is_float_array

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Mapping[str, Any] | Sequence[Any] | np.ndarray | torch.Tensor
"""Text, chat messages, token ids, embeddings, or a list that mixes ids and embeddings."""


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


class PromptEncoder:
    """A runtime's tokenizer and chat template. Any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, vocab: int) -> None:
        self.vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._vocab = vocab

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._needed_vocabulary())

    def encode_bare(self, text: str) -> list[int]:
        """With no token added."""
        check_unicode(text)
        encode = self._needed_vocabulary().tokenizer.encode if text else None
        return encode(text, add_special_tokens=False, verbose=False) if encode else []

    def encode(self, prompt: Prompt, vocab: int | None = None) -> np.ndarray:
        """`vocab` is that of an encoder, which may have its own."""
        vocab = vocab or self._vocab
        if is_chat(prompt):
            messages = [prompt] if isinstance(prompt, Mapping) else prompt
            rendered = self.template.render(messages, add_generation_prompt=True)
            check_unicode(rendered.text)
            return checked_token_ids(self.template.control_tokens.encode(rendered), vocab)
        if isinstance(prompt, str):
            return checked_token_ids(self._encode_text(prompt) if prompt else [], vocab)
        return checked_token_ids(prompt, vocab)

    def _encode_text(self, text: str) -> list[int]:
        check_unicode(text)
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


def is_chat(prompt: Any) -> TypeGuard[Any]:
    is_list = isinstance(prompt, Sequence) and bool(prompt)
    return isinstance(prompt[0] if is_list else prompt, Mapping)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode: {error.reason}.", "prompt") from None
