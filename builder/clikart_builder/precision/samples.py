"""The sequences that a build measures and checks a model on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Prose, numbers, code and other scripts. Outliers in activations sit on a text's first token, on
# line ends and on a chat's special tokens, none of which random ids are likely to hit.
PROSE = (
    "The tide gauge at the harbour mouth was installed in 1897, and it has been read twice a day "
    "since. Its records show that the mean level rose by 21.4 cm.\n\n"
    "Why does this matter? A wall that was safe then is now overtopped every few winters.\n\n"
    "def mean(levels):\n    return sum(levels) / len(levels)\n\n"
    "Der Pegel steigt. Le niveau monte. 海面正在上升。 Уровень растёт. 🌊"
)
CHAT = (
    {"role": "user", "content": "What is 17 * 23?"},
    {"role": "assistant", "content": "17 * 23 = 391.\n\nShall I show the steps?"},
)
LENGTHS = (96, 64, 48)


def sample_sequences(
    tokenizer: PreTrainedTokenizerBase | None, vocab: int, needed: Sequence[int], longest: int
) -> list[list[int]]:
    """A text, a chat and random ids, each at least as long as `needed` says.

    Random ids make up for what is missing. They are log-uniform: tokenizers give the low ids to
    frequent tokens, so these fall as in text.
    """
    texts: list[list[int]] = [[], [], []]
    if tokenizer is not None:
        texts[0] = tokenizer.encode(PROSE)
        with suppress(Exception):  # It may have no template, or one that raises anything at all.
            chat = tokenizer.apply_chat_template(list(CHAT), tokenize=False)
            texts[1] = tokenizer.encode(chat, add_special_tokens=False)
    rng, sequences = np.random.default_rng(0), []
    for text, usual, least in zip(texts, LENGTHS, [*needed, 0, 0], strict=False):
        length = min(max(usual, least), longest)
        filler = (vocab ** rng.random(length) - 1).astype(int).tolist()
        sequences.append([*(token for token in text if token < vocab), *filler][:length])
    return sequences
