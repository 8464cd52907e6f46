"""Names every full block of tokens by the SHA-256 of the salt and of all tokens up to its end."""

from hashlib import sha256
from operator import add

import numpy as np

from clikart_plugins.errors import CacheError
from clikart_trt.cache.host.arrays import NOTHING
from clikart_trt.cache.host.sequences import Growth

_finish = type(sha256()).digest


def root_digest(salt: str | bytes | None) -> bytes:
    """What stands before a sequence's first block."""
    if salt is None:
        return bytes(sha256().digest_size)
    if not isinstance(salt, str | bytes):
        raise CacheError(f"A salt must be a string or bytes, not {type(salt).__name__}.")
    return sha256(salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt).digest()


def block_digests(before: bytes, tokens: np.ndarray, block_size: int) -> list[bytes]:
    """The digests of the full blocks of `tokens`, which follow the digest `before`."""
    data, size = tokens.astype(np.int32).tobytes(), 4 * block_size
    digests = []
    for start in range(0, len(data) - size + 1, size):
        before = sha256(before + data[start : start + size]).digest()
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

    def start(self, row: int, root: bytes, tokens: np.ndarray, digests: list[bytes]) -> None:
        """Gives a row its first tokens, with the digests of their full blocks."""
        self._before[row, : len(digests) + 1] = np.fromiter([root, *digests], object)
        self._tokens[row, : len(tokens)] = tokens
        self.known[row] = len(tokens)

    def copy(self, source: int, target: int) -> None:
        self.start(target, self.root(source), self.tokens(source), self.digests(source))

    def root(self, row: int) -> bytes:
        return self._before[row, 0]

    def tokens(self, row: int) -> np.ndarray:
        return self._tokens[row, : self.known[row]].copy()

    def digests(self, row: int) -> list[bytes]:
        return self._before[row, 1 : self.known[row] // self.block_size + 1].tolist()

    def append(self, step: Growth, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[bytes]]:
        """Logs a step's packed ids. Returns the row, index and digest of each block it filled."""
        known = self.known[step.rows]
        if known.tobytes() != step.old.tobytes():
            unbroken = known == step.old
            step, ids = step.only(unbroken), ids[np.repeat(unbroken, step.counts)]
        self.known[step.rows] = step.new
        rows, positions = step.token_places()
        places = rows * self._tokens.shape[1] + positions
        self._flat_tokens[places] = ids
        ends = (positions % self.block_size == self.block_size - 1).nonzero()[0]
        if not len(ends):
            return NOTHING, NOTHING, []
        filled = places[ends] // self.block_size
        befores, blocks = self._flat_before[filled].tolist(), self._flat_blocks[filled].tolist()
        if step.decode:
            digests = list(map(_finish, map(sha256, map(add, befores, blocks))))
        else:
            digests, last = [], None
            for at, before, block in zip(filled.tolist(), befores, blocks, strict=True):
                digests.append(sha256((digests[-1] if last == at - 1 else before) + block).digest())
                last = at
        self._flat_before[1:][filled] = np.fromiter(digests, object, len(digests))
        return rows[ends], filled % self._width, digests
