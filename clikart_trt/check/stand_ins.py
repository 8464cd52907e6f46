"""The embeddings that checks feed. Their sequences are lists of numbers for every model.

A negative number stands for an embedding, which the number alone decides. For a model that takes
no ids, every number does.
"""

from collections.abc import Sequence

import numpy as np

from clikart_trt.bundle.signature import Signature
from clikart_trt.tokens import EMBEDDED, Tokens

_KINDS = 1 << 16
_EMBEDDED_PLACES = slice(5, 8)


def stand_ins(numbers: np.ndarray, size: int) -> np.ndarray:
    """`[*numbers.shape, size]` float32 noise, at the scales that embedding tables have."""
    rows = np.empty((numbers.size, size), np.float32)
    # Bundles hold the answers to these, and NumPy promises only this generator's stream.
    random = np.random.RandomState()
    for row, number in zip(rows, np.abs(numbers).ravel().tolist(), strict=True):
        random.seed(number)
        row[:] = random.standard_normal(size) * 30 ** -random.random_sample()
    return rows.reshape(*numbers.shape, size)


def number_count(signature: Signature) -> int:
    """A check draws its tokens from the numbers below this."""
    return min(signature.id_count, signature.vocab or signature.id_count) or _KINDS


def with_embeddings(signature: Signature, sequence: Sequence[int]) -> list[int]:
    """For a model that takes both kinds of token, makes a few of the ids embeddings."""
    tokens = list(sequence)
    if signature.id_count and signature.embedding_size:
        tokens[_EMBEDDED_PLACES] = [-1 - token for token in tokens[_EMBEDDED_PLACES]]
    return tokens


def as_tokens(signature: Signature, sequence: Sequence[int]) -> Sequence[int] | Tokens:
    """What `Runtime.step` takes."""
    numbers = np.array(sequence, np.int32)
    embedded = numbers < 0 if signature.id_count else np.ones(len(numbers), bool)
    if not embedded.any():
        return sequence
    embeddings = stand_ins(numbers[embedded], signature.embedding_size)
    return Tokens.of(np.where(embedded, EMBEDDED, numbers), embeddings)


def embedding_feeds(signature: Signature, numbers: np.ndarray) -> dict[str, np.ndarray]:
    """A decoder's input of embeddings for `[batch, new]` numbers, if it has one."""
    return {
        tensor.name: stand_ins(numbers, signature.embedding_size)
        for tensor in signature.having("embeddings")
    }
