"""Log probabilities in the JSON forms of chat, of completions and of vLLM."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from clikart_trt.server.pieces import Json, listed

if TYPE_CHECKING:
    from clikart_trt.generation import Completion, TokenLogprob
    from clikart_trt.generation.vocabulary import Vocabulary

LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class LogprobForms:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary

    def chat(self, found: Sequence[TokenLogprob]) -> Json:
        entries = (
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*p) for p in top.items()]}
            for token, logprob, top in found
        )
        return {"content": listed(entries, len(found))}

    def completions(
        self, found: Sequence[TokenLogprob], offsets: Offsets, echoed: Completion | None
    ) -> Json:
        """An echoed prompt comes first. Nothing predicts its first token."""
        prompt = echoed.prompt_token_ids if echoed else []
        scored, nothing = (echoed.prompt_logprobs, [None]) if echoed else ([], [])
        # Worst first, so that the best stands among tokens that read alike.
        tops = (
            {self._spelling(token): _finite(value) for token, value in reversed(f.top.items())}
            for f in chain(scored, found)
        )
        columns: dict[str, Iterable[Any]] = {
            "tokens": map(self._spelling, chain(prompt, (f.token_id for f in found))),
            "token_logprobs": chain(nothing, (_finite(f.logprob) for f in chain(scored, found))),
            "top_logprobs": chain(nothing, tops),
            "text_offset": chain(offsets.in_echo(prompt), (offsets.of(f.token_id) for f in found)),
        }
        return {name: listed(items, len(prompt) + len(found)) for name, items in columns.items()}

    def prompt(self, found: Sequence[TokenLogprob]) -> Iterable[Json | None]:
        entries = (
            {
                str(token): {"logprob": _finite(value), "decoded_token": self._spelling(token)}
                for token, value in ({f.token_id: f.logprob} | f.top).items()
            }
            for f in found
        )
        return listed(chain([None], entries), len(found))

    def _entry(self, token: int, logprob: float) -> Json:
        data = _bytes(self._vocabulary, token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

    def _spelling(self, token: int) -> str:
        data = _bytes(self._vocabulary, token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # as OpenAI writes part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Offsets:
    """Where in a choice's text each token begins. The tokens of one character all begin at it."""

    def __init__(self, vocabulary: Vocabulary | None, echo: str) -> None:
        self._vocabulary, self._echo = vocabulary, echo
        self._special = vocabulary.special if vocabulary else {}
        self._reader = codecs.getincrementaldecoder("utf-8")("replace")
        self._at = 0

    def in_echo(self, prompt: Sequence[int]) -> Iterator[int]:
        """The tokenizer may have added a BOS or a space that the prompt's text lacks."""
        for token in prompt:
            start, text = self._read(token)
            yield min(start, len(self._echo))
            usual = "" if token in self._special else text
            forms = (form for form in (text, text.lstrip()) if self._echo.startswith(form, start))
            self._at = start + len(next(forms, usual))
        if prompt:
            self._at = len(self._echo)

    def of(self, token: int) -> int:
        if token in self._special:
            return self._at
        start, text = self._read(token)
        self._at = start + len(text)
        return start

    def _read(self, token: int) -> tuple[int, str]:
        data = _bytes(self._vocabulary, token)
        continues = b"\x80" <= data < b"\xc0"
        left_unfinished = "" if continues else self._reader.decode(b"", final=True)
        return self._at + len(left_unfinished), self._reader.decode(data)


def _bytes(vocabulary: Vocabulary | None, token: int) -> bytes:
    return vocabulary.bytes_of(token) if vocabulary else f"token_id:{token}".encode()


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
