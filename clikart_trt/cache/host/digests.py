"""Names every full block of tokens by the SHA-256 of the salt and of all tokens up to its end.

A block's ids are followed by the digest of each embedding in it. That makes it longer than any
block of ids alone, so the two kinds never hash the same bytes.
"""

from collections.abc import Container
from hashlib import sha256
from operator import add

import numpy as np

from clikart_plugins.errors import CacheError
from clikart_trt.cache.host.sequences import Growth
from clikart_trt.tokens import AnyTokens, Tokens, ids_of

_finish = type(sha256()).digest


def root_digest(salt: str | bytes | None) -> bytes:
    """What stands before a sequence's first block."""
    if salt is None:
        return bytes(sha256().digest_size)
    if not isinstance(salt, str | bytes):
        raise CacheError(f"A salt must be a string or bytes, not {type(salt).__name__}.")
    return sha256(salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt).digest()


def block_digests(
    before: bytes, tokens: AnyTokens, block_size: int, known: Container[bytes] | None = None
) -> list[bytes]:
    """The digests of the full blocks of `tokens`, which follow the digest `before`. They end
    before the first that is not `known`, if that is given."""
    data, size = ids_of(tokens).astype(np.int32).tobytes(), 4 * block_size
    digests, embedded = [], tokens.digests if isinstance(tokens, Tokens) else None
    for start in range(0, len(data) - size + 1, size):
        block = data[start : start + size]
        if embedded is not None:
            block += b"".join(embedded[start // 4 :][:block_size])
        before = sha256(before + block).digest()
        if known is not None and before not in known:
            break
        digests.append(before)
    return digests


class TokenLog:
    """Each row's token ids and block digests, up to the first step that came without ids."""

    def __init__(self, max_sequences: int, max_seq_len: int, block_size: int) -> None:
        self.block_size = block_size
        self.known = np.zeros(max_sequences, np.int64)
        self._width = max_seq_len // block_size + 1
        self._tokens = np.zeros((max_sequences, self._width * block_size), np.int32)
        self._before = np.full((max_sequences, self._width), None)
        """The digest before each block: the root, and then that of the block before."""
        # One index is much faster than two.
        self._flat_tokens = self._tokens.ravel()
        self._flat_blocks = self._flat_tokens.view(f"V{4 * block_size}")
        self._flat_before = self._before.ravel()
        # Looking these up is faster than the arithmetic, for the few tokens of a decode step.
        self._row_starts = np.arange(max_sequences) * self._tokens.shape[1]
        self._ends_block = np.arange(1, max_seq_len + 1) % block_size == 0
        self._embedded: np.ndarray | None = None
        """As `Tokens.digests`, in the shape of `_tokens`. The first embedding makes it."""

    def start(self, row: int, root: bytes, tokens: AnyTokens, digests: list[bytes]) -> None:
        """Gives a row its first tokens, with the digests of their full blocks."""
        self._before[row, : len(digests) + 1] = np.fromiter([root, *digests], object)
        first = row * self._tokens.shape[1]
        self._write(slice(first, first + len(tokens)), tokens)
        self.known[row] = len(tokens)

    def copy(self, source: int, target: int) -> None:
        known = self._tokens[source, : self.known[source]]
        self.start(target, self.root(source), known, self.digests(source))
        if self._embedded is not None:
            self._embedded[target] = self._embedded[source]

    def _write(self, places: slice | np.ndarray, tokens: AnyTokens) -> None:
        self._flat_tokens[places] = ids_of(tokens)
        if isinstance(tokens, Tokens) and self._embedded is None:
            self._embedded = np.full(self._tokens.shape, b"", object)
        if self._embedded is not None:
            self._embedded.ravel()[places] = tokens.digests if isinstance(tokens, Tokens) else b""

    def root(self, row: int) -> bytes:
        return self._before[row, 0]

    def tokens(self, row: int) -> np.ndarray:
        """The ids before the first embedding, which no id can name."""
        known = self.known[row]
        if self._embedded is not None:
            known = min(self._embedded[row, :known].nonzero()[0], default=known)
        return self._tokens[row, :known].copy()

    def digests(self, row: int) -> list[bytes]:
        return self._before[row, 1 : self.known[row] // self.block_size + 1].tolist()

    def append(
        self, step: Growth, ids: AnyTokens
    ) -> tuple[np.ndarray, np.ndarray, list[bytes]] | None:
        """Logs a step's packed ids. Returns the row, index and digest of each block it filled."""
        known = self.known[step.rows]
        if known.tobytes() != step.old.tobytes():
            unbroken = known == step.old
            step, ids = step.only(unbroken), ids[np.repeat(unbroken, step.counts)]
        self.known[step.rows] = step.new
        rows, positions = step.token_places()
        places = self._row_starts[rows] + positions
        if self._embedded is None and not isinstance(ids, Tokens):
            self._flat_tokens[places] = ids
        else:
            self._write(places, ids)
        ends = self._ends_block[positions].nonzero()[0]
        if not len(ends):
            return None
        filled = places[ends] // self.block_size
        befores, blocks = self._flat_before[filled].tolist(), self._flat_blocks[filled].tolist()
        if self._embedded is not None:
            embedded = self._embedded.reshape(-1, self.block_size)[filled].tolist()
            blocks = list(map(add, blocks, map(b"".join, embedded)))
        if step.decode:
            digests = list(map(_finish, map(sha256, map(add, befores, blocks))))
        else:
            digests, last = [], None
            for at, before, block in zip(filled.tolist(), befores, blocks, strict=True):
                digests.append(sha256((digests[-1] if last == at - 1 else before) + block).digest())
                last = at
        self._flat_before[1:][filled] = np.fromiter(digests, object, len(digests))
        return rows[ends], filled % self._width, digests
