"""Structured output: compiles a request's grammar, with llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from clikart_trt.generation.params import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from clikart_trt.generation.params import SamplingParams
    from clikart_trt.generation.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"
_SIGN = re.compile(r"\W")
# With free whitespace, a weak model can write it until max_tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """As Lark. `oneOf` is read as `anyOf`, which is the same where the forms exclude each other."""
    return f"%json {json.dumps({**schema, 'x-guidance': _ONE_LINE | {'coerce_one_of': True}})}"


def answer_rule(params: SamplingParams) -> str | None:
    """As Lark. None if the answer is free."""
    if params.json_schema is not None:
        return json_rule(params.json_schema)
    if params.choice:  # as one pattern, which may have many more alternatives than a rule
        return f"/{'|'.join(_SIGN.sub(_in_hex, text) for text in params.choice)}/"
    if params.regex is None:
        return None
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(params.regex)}/"


def _in_hex(sign: re.Match[str]) -> str:
    return f"\\U{ord(sign[0]):08x}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarCompiler:
    """One for a tokenizer. Any thread may use it, and compiling releases the GIL."""

    def __init__(self, vocabulary: Vocabulary, vocab: int, end_tokens: Sequence[int]) -> None:
        from llguidance import LLParserLimits, LLTokenizer, TokenizerWrapper

        backend = vocabulary.backend
        if backend is None or not end_tokens:
            raise RequestError("Structured output needs a tokenizer.json, and an end token.")
        self._backend, size = backend, max(backend.get_vocab_size(), vocab)
        source: Any = backend.to_str()
        if not vocabulary.has_bytes:  # llguidance reads no other kind of tokenizer by itself
            source = TokenizerWrapper(_Pieces(vocabulary, size, end_tokens[0]))
        try:
            self._tokenizer = LLTokenizer(source, size, list(dict.fromkeys(end_tokens)))
        except ValueError as error:
            raise RequestError(f"Structured output cannot use this tokenizer: {error}") from None
        self._limits = LLParserLimits(verbose_errors=False)
        self._start = lru_cache(32)(self._compile)

    def marker(self, text: str) -> str:
        """As Lark: a tag such as `<think>`, which may be a token that no plain text matches."""
        tag = text.strip()
        token = self._backend.token_to_id(tag)
        if token is not None and self._tokenizer.is_special_token(token):
            return f"<[{token}]>"
        return literal(tag)

    def up_to(self, name: str, text: str) -> str:
        """The Lark rule `name`: any text, up to and with the first such tag."""
        marker = self.marker(text)
        return f"{name}{'' if marker.startswith('<') else '[lazy]'}: {ANY_TEXT} {marker}"

    def compile(self, lark: str, param: str) -> Grammar:
        try:
            return Grammar(*self._start(lark))
        except ValueError as error:
            raise RequestError(f"This {param} cannot be enforced: {error}.", param) from None

    def _compile(self, lark: str) -> tuple[LLMatcher, bytes]:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=self._limits)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(cause_of_error(matcher))
        return matcher, mask


class _Pieces:
    """A tokenizer as `TokenizerWrapper` takes one."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_token: int) -> None:
        self.tokens = [vocabulary.bytes_of(token) for token in range(size)]
        self.special_token_ids = list(vocabulary.special)
        self.eos_token_id, self.bos_token_id = end_token, None
        self._ids = {piece: i for i, piece in enumerate(self.tokens) if i not in vocabulary.special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """The longest pieces first. The tokenizer's own encoding would begin with a space."""
        ids = []
        while text:
            starts = (text[:size] for size in range(self._longest, 0, -1))
            if (piece := next(filter(self._ids.__contains__, starts), None)) is None:
                break
            ids.append(self._ids[piece])
            text = text[len(piece) :]
        return ids


@dataclass(eq=False)
class Grammar:
    """What a request's samples share."""

    start: LLMatcher
    first_mask: bytes
    slow: int = 0
    """While above 0, its masks are made on its own `thread`, and its samples sit steps out."""
    thread: Executor | None = None


def cause_of_error(matcher: LLMatcher) -> str:
    """Without the lines that quote our Lark."""
    lines = matcher.get_error().splitlines()
    said = [lines[0].partition("): ")[2] or lines[0], *(x for x in lines if x.startswith("error"))]
    return " ".join(said)[:400].rstrip(". ")
