"""What a tokenizer's ids stand for: their text and their bytes."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.backend = backend = getattr(tokenizer, "backend_tokenizer", None)
        """The `tokenizers` object. The few tokenizers written in Python have none."""
        added = backend.get_added_tokens_decoder() if backend else tokenizer.added_tokens_decoder
        self.special = {i: token.content for i, token in added.items() if token.special}
        """The spelling of each token that is left out of text."""
        decoder = str(backend.decoder.__getstate__()) if backend and backend.decoder else ""
        self.byte_tokens: dict[int, bytes] = {}
        """A byte-fallback tokenizer's `<0x00>` to `<0xFF>`."""
        self._alphabet: dict[str, int] = {}
        if backend and "ByteFallback" in decoder:
            found = {backend.token_to_id(f"<0x{byte:02X}>"): bytes([byte]) for byte in range(256)}
            self.byte_tokens = {token: byte for token, byte in found.items() if token is not None}
        elif "ByteLevel" in decoder:
            from transformers.convert_slow_tokenizer import bytes_to_unicode

            self._alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.has_bytes = bool(self.byte_tokens or self._alphabet)
        self.cleans_spaces = bool(
            getattr(tokenizer, "clean_up_tokenization_spaces", False)
            and backend
            and type(backend.model).__name__ != "BPE"
        )
        """Whether transformers takes out the space before punctuation when it decodes."""
        self._bytes = dict(self.byte_tokens)
        # These two decoders look at the tokens around each one.
        self._has_words = bool(backend) and "BPEDecoder" not in decoder and "CTC" not in decoder
        self.words: dict[int, str | None] = {}
        """What `word` has found so far."""

    def decode(self, tokens: Sequence[int]) -> str:
        """With any special tokens among them."""
        return (self.backend or self.tokenizer).decode(tokens, skip_special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        if token not in self._bytes:
            piece = self.backend.id_to_token(token) if self.backend and self._alphabet else None
            if piece and all(letter in self._alphabet for letter in piece):
                self._bytes[token] = bytes(self._alphabet[letter] for letter in piece)
            else:
                # Alone, a token may lose its leading space. After a copy of itself it keeps it.
                alone, twice = self.decode([token]), self.decode([token, token])
                self._bytes[token] = (twice[len(alone) :] or alone).encode()
        return self._bytes[token]

    def word(self, token: int) -> str | None:
        """The text that the token adds after any whole character, if that is always the same."""
        if token not in self.words:
            self.words[token] = self._word(token)
        return self.words[token]

    def _word(self, token: int) -> str | None:
        if not self._has_words or token in self.byte_tokens or token in self.special:
            return None
        try:
            return self.bytes_of(token).decode() or None
        except UnicodeDecodeError:
            return None

    def decode_whole_characters(self, tokens: Sequence[int]) -> str:
        """Without the start of a character that the last tokens leave unfinished."""
        reader = codecs.getincrementaldecoder("utf-8")("replace")
        if self.has_bytes:
            reader.decode(b"".join(map(self.bytes_of, tokens[-3:])))
        if not (unfinished := len(reader.getstate()[0])):
            return self.decode(tokens)
        return self.decode(tokens[:-unfinished]) if self.byte_tokens else self.decode(tokens)[:-1]
