"""Tokens that come as embeddings, alone or among ids."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
import torch

from clikart_plugins.errors import ClikartError

EMBEDDED = -1
"""The id of a token that comes as an embedding."""


@dataclass(frozen=True)
class Tokens:
    """A run of n tokens, m of which are embeddings."""

    ids: np.ndarray
    """`[n]` int32."""
    embeddings: np.ndarray
    """`[m, hidden]` float32, in the order of their places."""
    digests: np.ndarray
    """`[n]` bytes: the SHA-256 of each embedding, and nothing for an id."""

    @classmethod
    def of(cls, ids: np.ndarray, embeddings: np.ndarray) -> Tokens:
        digests = np.full(len(ids), b"", object)
        hashed = (sha256(row.data).digest() for row in embeddings)
        digests[ids == EMBEDDED] = np.fromiter(hashed, object, len(embeddings))
        return cls(ids, embeddings, digests)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: slice | np.ndarray) -> Tokens:
        embedded, ids = self.ids == EMBEDDED, self.ids[which]
        rows = (embedded.cumsum() - 1)[which][ids == EMBEDDED]
        return Tokens(ids, self.embeddings[rows], self.digests[which])

    def dense(self) -> np.ndarray:
        """`[n, hidden]`, with zeros for the ids."""
        if len(self.embeddings) == len(self.ids):
            return self.embeddings
        rows = np.zeros((len(self.ids), self.embeddings.shape[1]), np.float32)
        rows[self.ids == EMBEDDED] = self.embeddings
        return rows


AnyTokens = np.ndarray | Tokens
"""Ids alone stay a plain array."""


def ids_of(tokens: AnyTokens) -> np.ndarray:
    return tokens.ids if isinstance(tokens, Tokens) else tokens


def join(parts: Sequence[AnyTokens]) -> AnyTokens:
    if len(parts) == 1:
        return parts[0]
    embeddings = [part.embeddings for part in parts if isinstance(part, Tokens)]
    ids = np.concatenate([ids_of(part) for part in parts])
    if not embeddings:
        return ids
    if len(sizes := {array.shape[1] for array in embeddings}) > 1:
        raise ClikartError(f"The embeddings have different sizes: {sorted(sizes)}.")
    digests = [p.digests if isinstance(p, Tokens) else np.full(len(p), b"", object) for p in parts]
    return Tokens(ids.astype(np.int32), np.concatenate(embeddings), np.concatenate(digests))


def is_float_array(given: object) -> bool:
    if isinstance(given, torch.Tensor):
        return given.is_floating_point()
    # ml_dtypes' floats are of no NumPy kind.
    return isinstance(given, np.ndarray) and "float" in given.dtype.name and given.size > 0


def has_embeddings(given: object) -> bool:
    if isinstance(given, list | tuple):
        return not {int}.issuperset(map(type, given)) and any(map(is_float_array, given))
    return isinstance(given, Tokens) or is_float_array(given)


def read_tokens(given: Any, check_ids: Callable[[Any], np.ndarray]) -> AnyTokens:
    """From ids, embeddings `[n, hidden]`, or a list that mixes ids, lists of ids and embeddings."""
    if not has_embeddings(given):
        return check_ids(given)
    if isinstance(given, Tokens):
        return given
    parts: list[AnyTokens] = []
    part: Any
    listed = given if isinstance(given, list | tuple) else [given]
    for bare, run in groupby(listed, lambda part: isinstance(part, Integral)):
        for part in [list(run)] if bare else run:
            if is_float_array(part):
                parts.append(_embedded(part))
            elif not (isinstance(part, list | tuple) and not part):
                parts.append(check_ids(part))
    return join(parts)


def _embedded(given: np.ndarray | torch.Tensor) -> Tokens:
    """A copy on the host, since the caller may change its own before a request is admitted."""
    array = given.detach().float().cpu().numpy() if isinstance(given, torch.Tensor) else given
    if array.ndim != 2 or not array.size:
        raise ClikartError(
            "Tokens must be whole numbers, or embeddings [tokens, hidden] of at least one token. "
            f"These are floats of shape {list(array.shape)}."
        )
    with np.errstate(over="ignore"):
        array = np.array(array, np.float32, order="C")
    if not np.isfinite(array).all():
        raise ClikartError("The embeddings hold NaN or infinity.")
    return Tokens.of(np.full(len(array), EMBEDDED, np.int32), array)
