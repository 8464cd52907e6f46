"""Lets only the chat template write the tokens that give a conversation its structure.

Before rendering, a random number is put behind the first character of whatever could become such
a token in a caller's string. Digits pass through `tojson`, `trim` and the like. After rendering,
the numbers come out again, and a control token that holds a marked character is encoded as text.
"""

from __future__ import annotations

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from clikart_trt.generation.vocabulary import Vocabulary

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_LETTER, _SIGN = re.compile(r"\w"), re.compile(r"[^\w\s]")


class Rendered(NamedTuple):
    text: str
    marked: list[int]
    """Where the marked characters are, in order."""

    @classmethod
    def of(cls, text: str, mark: str) -> Rendered:
        parts = text.split(mark)
        return cls("".join(parts), [end - 1 for end in accumulate(map(len, parts[:-1]))])


def new_mark() -> str:
    return str(10**19 + secrets.randbelow(9 * 10**19))


class ControlTokens:
    """The special tokens, and the added tokens that are markup.

    One is markup if it looks like `<|this|>`, or has a letter and a sign and occurs in `markup`:
    the template and samples of what it writes. Added words and runs of spaces are ordinary text.
    """

    def __init__(self, vocabulary: Vocabulary, markup: str) -> None:
        self._vocabulary = vocabulary
        self._added = vocabulary.tokenizer.added_tokens_decoder
        self.ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content.strip()
            and (
                token_id in vocabulary.special
                or _BARRED.fullmatch(token.content)
                or (
                    token.content in markup
                    and _LETTER.search(token.content)
                    and _SIGN.search(token.content)
                )
            )
        }
        # Plain text gives the unknown token too.
        self._forgeable = set(self.ids.values()) - {vocabulary.tokenizer.unk_token_id}
        self._pattern = re.compile(_any_of(self.ids) or "(?!)")
        self._starts = {token[:n] for token in self.ids for n in range(1, len(token))}
        self._longest = max(map(len, self.ids), default=0)

    def mark(self, value: Any, mark: str, allowed: Collection[str] = ()) -> Any:
        """A copy with every string marked, keys included. The `allowed` tokens are left alone."""
        if isinstance(value, Mapping):
            return {self.mark(k, mark): self.mark(v, mark, allowed) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item, mark, allowed) for item in value]
        if not isinstance(value, str):
            return value
        places = {m.start() for m in self._pattern.finditer(value) if m[0] not in allowed}
        # The template may trim the string, and write the rest of a token behind it.
        body = value.rstrip()
        tail = range(max(len(body) - self._longest, 0), len(body))
        places.update(at for at in tail if body[at:] in self._starts and not body[at].isalnum())
        cuts = [0, *(at + 1 for at in sorted(places))]
        return mark.join(value[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))

    def mark_name(self, name: str, mark: str) -> str:
        """A template may put a name in brackets, and so make `[INST]` of `INST`."""
        if name and any(name in token for token in self.ids):
            return name[0] + mark + name[1:]
        return self.mark(name, mark)

    def encode(self, rendered: Rendered) -> list[int]:
        text, marked = rendered
        tokenizer = self._vocabulary.tokenizer
        found = list(self._pattern.finditer(text))
        own = [m for m in found if bisect_left(marked, m.start()) == bisect_left(marked, m.end())]
        if len(own) == len(found):
            ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            # A normalizer can make a token of other text, such as its full-width spelling.
            written = [token for m in own if (token := self.ids[m[0]]) in self._forgeable]
            if written == [token for token in ids if token in self._forgeable]:
                return ids
        starts, ends = [0, *(m.end() for m in own)], [*(m.start() for m in own), len(text)]
        between = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        if self._vocabulary.backend is None:
            return self._encode_apart(between, [self.ids[m[0]] for m in own])
        encoder, names, real_ids = self._renamed
        tokens = [*(names[m[0]] for m in own), ""]
        renamed = "".join(part + token for part, token in zip(between, tokens, strict=True))
        (encoding,) = encoder.encode_batch_fast([renamed], add_special_tokens=False)
        ids = []
        for token in encoding.ids:
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in self._forgeable:  # a Unigram model has "</s>" as a piece of its own
                letters = self._added[token].content
                ids += [piece.id for letter in letters for piece in encoder.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    def _encode_apart(self, between: list[str], tokens: list[int]) -> list[int]:
        """For a tokenizer written in Python."""
        encode, ids = self._vocabulary.tokenizer.encode, []
        for index, text in enumerate(between):
            ids += encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            ids += tokens[index : index + 1]
        return ids

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[str, str], dict[int | None, int]]:
        """A tokenizer that knows the control tokens by secret names alone, the names, and the real
        id of each of its added tokens. Encoding the text between them apart would differ: a
        SentencePiece tokenizer would start each part with a space.
        """
        from tokenizers import AddedToken, Tokenizer

        backend, secret = self._vocabulary.backend, new_mark()
        assert backend is not None
        encoder = Tokenizer(backend.model)
        encoder.normalizer, encoder.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        names = {spelling: f"<{secret}x{token}>" for spelling, token in self.ids.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        added = {
            token_id: AddedToken(
                names.get(token.content, token.content), **{f: getattr(token, f) for f in flags}
            )
            for token_id, token in self._added.items()
        }
        encoder.add_tokens(list(added.values()))
        return encoder, names, {encoder.token_to_id(t.content): i for i, t in added.items()}


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, as a tree: some tokenizers have thousands."""
    groups = groupby(sorted(words), key=lambda word: word[:1])
    branches = [
        first and re.escape(first) + _any_of(word[1:] for word in group) for first, group in groups
    ]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else "".join(branches)
