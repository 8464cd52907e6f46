"""What the reference and the kernels have in common.

Both cut a row's tokens at a floor on their weights, which they find without sorting the row. Then
each of three exponential races picks one digit of the id. Rounding in the logits, which differs
from batch to batch, seldom changes a race's winner. It would shift a cumulative distribution by
many rare tokens, and one race of all tokens needs a random number for each.
"""

import math
from typing import NamedTuple

import numpy as np

GREEDY_BELOW = 1e-5
DIGITS = 3
NOT_A_NUMBER = -1
"""The token of a row whose logits are not finite."""

SETTINGS = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p")),
        *((name, np.float32) for name in ("presence", "frequency", "repetition")),
        *((name, np.int32) for name in ("top_k", "prompt_length")),
        ("key", np.uint64),
    ]
)
"""One sequence's, as `csrc/sampling.cu` declares them. A `top_k` of 0 keeps every token. The key
and a token's position alone decide its random numbers."""


class Biases(NamedTuple):
    """`[K]` each: a value is added to the logit of its token in its row."""

    rows: np.ndarray
    tokens: np.ndarray
    values: np.ndarray


class Masks(NamedTuple):
    rows: np.ndarray
    """`[R]`."""
    allowed: np.ndarray
    """`[R, ceil(vocab / 8)]` uint8: a bit for each token, lowest first."""

    def for_all(self, count: int) -> np.ndarray:
        """`allowed` for `count` rows, of which the others allow every token."""
        bits = np.full((count, self.allowed.shape[1]), 255, np.uint8)
        bits[self.rows] = self.allowed
        return bits


def base_of(vocab: int) -> int:
    """The base in which an id has three digits."""
    return math.ceil(vocab ** (1 / DIGITS))


def is_penalized(settings: np.ndarray) -> np.ndarray:
    return (
        (settings["presence"] != 0) | (settings["frequency"] != 0) | (settings["repetition"] != 1)
    )


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64: neighbouring uint64 counters give independent uniform bits."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
