"""The pages of cross-attention: an encoder's keys, which are written once and then only read."""

from hashlib import sha256

import numpy as np

from clikart_trt.cache.host.arrays import NOTHING
from clikart_trt.cache.host.pages import PagePool
from clikart_trt.cache.host.tables import NO_CELLS, PageTable, TableChange


class CrossTable(PageTable):
    """A row holds its pages from `hold` until `drop`, whatever its decoder's length.

    So steps, truncation and prefixes of tokens leave them alone. Pages are named by the sequence's
    root digest, which covers the encoder's input.
    """

    def __init__(self, pool: PagePool, max_sequences: int, max_seq_len: int, block_size: int):
        super().__init__(pool, max_sequences, max_seq_len, block_size)
        self.lengths = np.zeros(max_sequences, np.int64)
        """Each row's encoder positions."""

    def page_digests(self, root: bytes, length: int) -> list[bytes]:
        return [sha256(b"%b%d" % (root, start)).digest() for start in range(0, length, self.size)]

    def hold(self, row: int, length: int, pages: np.ndarray) -> None:
        """Gives a row pages that already count it as an owner."""
        self.lengths[row] = length
        self.attach(row, 0, pages)

    def offer(self, row: int, root: bytes) -> None:
        """Lets later sequences with the same root take the row's pages, once they are filled."""
        digests = self.page_digests(root, int(self.lengths[row]))
        self.pool.publish(self.held(row, 0) * self.pool.blocks_per_page, digests)

    def drop(self, row: int, clock: int) -> None:
        if self.lengths[row]:
            # All alike in age, since no page is of use without the others.
            pages = self.held(row, 0)
            self._release(pages, np.zeros_like(pages), clock)
            self.lengths[row] = 0

    def columns(self, row: int, length: int) -> np.ndarray:
        return np.arange(-(-self.lengths[row] // self.size))

    def share(self, source: int, target: int, length: int) -> None:
        super().share(source, target, length)
        self.lengths[target] = self.lengths[source]

    def served(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self.lengths[rows]

    def propose(
        self, rows: np.ndarray, old: np.ndarray, new: np.ndarray, maybe_shared: np.ndarray
    ) -> TableChange:
        return TableChange(rows, old, NOTHING, NO_CELLS, NO_CELLS, NO_CELLS, NO_CELLS, NOTHING)

    def writable_until(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.full(len(rows), self._max_seq_len)

    def trim(self, row: int, length: int, keep: int, clock: int) -> None:
        pass

    def publish(self, rows: np.ndarray, blocks: np.ndarray, digests: list[bytes]) -> None:
        pass

    def servable(self, found: np.ndarray) -> np.ndarray:
        return np.ones(len(found), bool)

    def reuse(self, row: int, found: np.ndarray) -> None:
        pass
