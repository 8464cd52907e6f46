"""Token ids to text as they arrive, in whole characters, up to a stop string."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from clikart_trt.generation.vocabulary import Vocabulary

PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
LONGEST_HOLD = 64
"""Tokens that may wait for their text. Each one that comes decodes them all again."""

# A special token that a stop string names stands in the text as a surrogate, which no text holds.
_FIRST_STAND_IN = 0xD800
_STAND_INS = re.compile("[\ud800-\udfff]")
_MAY_LOSE_ITS_SPACE = re.compile(r" .{0,2}\Z", re.DOTALL)


class TextStream:
    """Gives what the tokenizer's `decode` adds to the text of `context`, without special tokens.

    Those in `kept` stay. `verbatim` leaves the spaces before punctuation as they were generated.
    The few tokenizers written in Python cannot stream: their text comes whole, at the end.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: Sequence[int] | np.ndarray,
        stop: Sequence[str],
        *,
        kept: Collection[int] = (),
        verbatim: bool = False,
    ) -> None:
        self.stopped = False
        self._vocabulary, self._kept = vocabulary, kept
        self._cleans = vocabulary.cleans_spaces and not verbatim
        self._stop, self._stand_ins = _with_stand_ins(vocabulary, stop)
        self._words = vocabulary.words
        self._stop_starts = {text[0] for text in self._stop} or None
        self._text = ""
        """Decoded, and not yet taken."""
        self._searched = 0
        """No stop string that ends within this much of `_text` counts."""
        # How a token decodes depends on those before it: only the first word loses its space.
        self._before = _last_words(vocabulary, context)
        self._known: str | None = None
        """The text of `_before`, once it has been needed."""
        self._after_character = bool(self._before) and not self._is_unfinished("")
        self._held: list[int] = []
        self._is_clear = False
        """Whether all is taken, up to the end of a character, and none of it can change."""
        self._passed: int | None = None
        """The last token, if it was passed on. It then stands for `_before`."""

    def pass_on(self, token: int) -> str | None:
        """`push` and `take` in one, for the usual token. For any other it does nothing."""
        if not (self._is_clear and (word := self._words.get(token))):
            return None
        if self._stop_starts and not self._stop_starts.isdisjoint(word):
            return None
        self._passed = token
        return word

    def hold(self, tokens: Sequence[int]) -> None:
        """As a `push` of each, where there is no stop string. They are decoded in one go."""
        self._catch_up()
        special, kept = self._vocabulary.special, self._kept
        self._held += [token for token in tokens if token not in special or token in kept]

    def _catch_up(self) -> None:
        self._is_clear = False
        if self._passed is not None:
            self._before, self._known, self._passed = [self._passed], None, None

    def push(self, token: int, may_stop: bool = True) -> None:
        self._catch_up()
        if self._after_character and not self._held and (word := self._vocabulary.word(token)):
            self._before, self._known = [token], None  # most tokens need no decoding
            self._append(word, may_stop)
            return
        if token in self._vocabulary.special and token not in self._kept:
            if token in self._stand_ins:
                self._settle(self._decode(whole_characters=True) + self._stand_ins[token], may_stop)
            return
        self._held.append(token)
        if self._stop:
            self._advance(may_stop)

    def take(self, *, last: bool) -> str:
        """The text not yet taken. Until the `last` call, what may still change is held."""
        if self._held and not self.stopped:
            if last:
                self._settle(self._decode(whole_characters=True))
            elif not self._stop:
                self._advance()
        cut = len(self._text) if last or not (self._stop or self._cleans) else self._final_part()
        taken, self._text = self._text[:cut], self._text[cut:]
        self._searched = max(self._searched - cut, 0)
        self._is_clear = self._after_character and not (self._held or self._text or self._cleans)
        return _STAND_INS.sub("", taken) if self._stand_ins else taken

    def _advance(self, may_stop: bool = True) -> None:
        if self._vocabulary.backend is None:
            return
        # One invalid byte makes a byte-fallback tokenizer replace the whole run that it is in.
        in_a_run = self._held[-1] in self._vocabulary.byte_tokens and len(self._held) < LONGEST_HOLD
        if in_a_run and not self._stop:
            return
        piece = self._decode()
        unfinished = self._is_unfinished(piece)
        if not (in_a_run or (unfinished and len(self._held) < LONGEST_HOLD + 4)):
            self._settle(piece, may_stop)
        elif self._stop:
            piece = self._decode(whole_characters=True)
            if not may_stop:
                self._searched = len(self._text + piece)
            elif self._first_stop(self._text + piece) is not None:
                self._settle(piece)

    def _decode(self, *, whole_characters: bool = False) -> str:
        """The text of the held tokens."""
        vocabulary, tokens = self._vocabulary, self._before + self._held
        decode = vocabulary.decode_whole_characters if whole_characters else vocabulary.decode
        text, known = decode(tokens), self._text_before()
        if not text.startswith(known):  # these finish a character that the context began
            known = vocabulary.decode_whole_characters(self._before)
        return text[len(known) :]

    def _text_before(self) -> str:
        if self._known is None:
            self._known = self._vocabulary.decode(self._before)
        return self._known

    def _is_unfinished(self, piece: str) -> bool:
        return (piece or self._text_before()).endswith(PART_OF_A_CHARACTER)

    def _settle(self, piece: str, may_stop: bool = True) -> None:
        if self._held:
            self._before, self._held, self._known = self._held, [], None
            self._after_character = not self._is_unfinished(piece)
        self._append(piece, may_stop)

    def _append(self, piece: str, may_stop: bool) -> None:
        self._text += piece
        if self._cleans:
            self._text = self._vocabulary.tokenizer.clean_up_tokenization(self._text)
        if not may_stop:
            self._searched = len(self._text)
        elif self._stop and (at := self._first_stop(self._text)) is not None:
            self._text, self.stopped = self._text[:at], True

    def _first_stop(self, text: str) -> int | None:
        found = (text.find(stop, max(self._searched - len(stop) + 1, 0)) for stop in self._stop)
        return min((at for at in found if at >= 0), default=None)

    def _final_part(self) -> int:
        """The length of the text that neither a stop string nor the clean-up can still claim."""
        space = self._cleans and _MAY_LOSE_ITS_SPACE.search(self._text)
        end = space.start() if space else len(self._text)
        for at in range(end if self._stop else 0):
            if any(stop.startswith(self._text[at:end]) for stop in self._stop):
                return at
        return end


def _last_words(vocabulary: Vocabulary, tokens: Sequence[int] | np.ndarray) -> list[int]:
    """The last tokens that have text, from the start of a character."""
    words = (token for token in map(int, tokens[::-1]) if token not in vocabulary.special)
    last = list(islice(words, LONGEST_HOLD))
    is_cut = len(last) == LONGEST_HOLD
    while is_cut and last and b"\x80" <= vocabulary.byte_tokens.get(last[-1], b"") < b"\xc0":
        last.pop()
    return last[::-1]


def _with_stand_ins(
    vocabulary: Vocabulary, stop: Sequence[str]
) -> tuple[list[str], dict[int, str]]:
    """The stop strings, also with a stand-in for each special token in them, and those by token."""
    stand_ins: dict[int, str] = {}
    changed, everything = list(stop), "\n".join(stop)
    for token, spelling in vocabulary.special.items() if stop else ():
        if spelling in everything and len(stand_ins) < 0x800:
            stand_ins[token] = chr(_FIRST_STAND_IN + len(stand_ins))
            changed = [text.replace(spelling, stand_ins[token]) for text in changed]
    return list(dict.fromkeys([*stop, *changed])), stand_ins
