"""Prompt lookup: guess that a sequence goes on as it did after the same few tokens before."""

import numpy as np

LONGEST_MATCH = 3
SHORTEST_MATCH = 2  # a single token matches nearly always, and predicts little


def propose(tokens: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` tokens: what followed the latest, longest earlier match of the last tokens."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    start = None
    for back in range(1, min(LONGEST_MATCH, len(tokens) - 1)):
        ends = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
        if len(ends) and back + 1 >= SHORTEST_MATCH:
            start = ends[-1] + 1
    # Where the match is nearer than `most`, the text is in a loop, and the guess goes round it.
    draft = tokens[:0] if start is None else np.resize(tokens[start : start + most], most)
    return draft[np.minimum.accumulate(draft) >= 0]  # It ends before an embedding.


def accepted(entries: np.ndarray, sampled: np.ndarray, drafted: np.ndarray) -> np.ndarray:
    """Which rows stand: those of a sequence up to the first whose sample is not the draft.

    Each row is sampled as it would be with no draft, so speculation cannot change the output.
    """
    wrong = sampled != drafted
    wrong_before = np.cumsum(wrong) - wrong
    is_first = np.diff(entries, prepend=-1) != 0
    return wrong_before == np.maximum.accumulate(np.where(is_first, wrong_before, 0))
