"""What a source and a bundle give for the same tokens, and the first layer where they part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from clikart_trt.check.stand_ins import as_tokens

if TYPE_CHECKING:
    import torch

    from clikart_trt.bundle.signature import Signature
    from clikart_trt.cache import Cache
    from clikart_trt.check.schedule import Round

T = TypeVar("T")
BANNED = 1e4
FEWEST_ROWS = 4
"""Of a case that is judged by itself. With fewer, one token would decide."""
Sequences = Sequence[Sequence[int]]
"""Token ids, or numbers for which `stand_ins` has embeddings."""
Rows = Sequence[list[int]] | None
"""For each sequence, the positions whose outputs are wanted, in order. None for all."""
EncoderInputs = Mapping[str, np.ndarray]
"""An encoder's input, or what a decoder reads of its output, by name and for a batch of one."""


class Answer(NamedTuple):
    """A model's results for one sequence, in float32."""

    logits: np.ndarray
    """`[n, vocab]`. For a model with no vocabulary, its first output."""
    keys: list[np.ndarray]
    """Per attention layer, `[kv_heads, n, size]`, at the model's own sizes."""
    values: list[np.ndarray]
    further: Sequence[np.ndarray] = ()
    """The other outputs, each flattened to `[n, width]`."""

    @property
    def outputs(self) -> list[np.ndarray]:
        return [self.logits, *self.further]

    def with_outputs(self, outputs: Sequence[np.ndarray]) -> Answer:
        first, *further = (array.reshape(len(array), prod(array.shape[1:])) for array in outputs)
        return self._replace(logits=first, further=further)

    def at(self, rows: slice | list[int]) -> Answer:
        """With the outputs of only these tokens."""
        return self.with_outputs([array[rows] for array in self.outputs])

    @classmethod
    def of(
        cls, outputs: Sequence[np.ndarray], keys: list[np.ndarray], values: list[np.ndarray]
    ) -> Answer:
        return cls(outputs[0], keys, values).with_outputs(outputs)


class Stepper(Protocol):
    cache: Cache
    signature: Signature

    def step(
        self,
        handles: Sequence[int],
        tokens: Sequence[Any],
        logits: Literal["last", "all"],
        *,
        outputs: Sequence[str],
    ) -> dict[str, torch.Tensor]: ...


def encoder_of(tokens: Sequence[int], samples: Sequence[T]) -> T:
    """Which of an encoder's samples a sequence is checked with. Its first token decides, so that
    every run agrees, whichever sequences it takes and however far."""
    return samples[tokens[0] % len(samples)]


def run_rounds(
    runtime: Stepper,
    rounds: Sequence[Round],
    tokens: Sequences,
    encoders: Sequence[EncoderInputs],
    after_step: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """Each sequence's outputs at the rounds' rows, and the latest keys and values of its cache."""
    cache, handles = runtime.cache, []
    signature = runtime.signature
    given: list[list[tuple[np.ndarray, ...]]] = [[] for _ in lengths_of(rounds)]
    try:
        for own in tokens[: len(given)]:
            handles.append(cache.add_sequence(encoder=encoder_of(own, encoders or [{}])))
        for step in rounds:
            found = runtime.step(
                [handles[span.sequence] for span in step.chunks],
                [as_tokens(signature, tokens[s.sequence][s.start : s.stop]) for s in step.chunks],
                "all" if step.all_logits else "last",
                outputs=[tensor.name for tensor in signature.outputs],
            )
            arrays = [tensor.cpu().numpy() for tensor in found.values()]
            for (span, _), *row in zip(step.rows(), *arrays, strict=True):
                given[span.sequence].append(tuple(row))
            after_step()
        answers = []
        for handle, rows in zip(handles, given, strict=True):
            layers = [layer.read() for layer in cache.snapshot(handle).attention_layers.values()]
            keys, values = ([pair[part].numpy() for pair in layers] for part in (0, 1))
            outputs = [np.array([row[i] for row in rows]) for i in range(len(signature.outputs))]
            rows.clear()
            answers.append(Answer.of(outputs, keys, values))
        return answers
    finally:
        for handle in handles:
            cache.free(handle)


def lengths_of(rounds: Sequence[Round]) -> list[int]:
    """How far each sequence gets."""
    stops = {span.sequence: span.stop for step in rounds for span in step.chunks}
    return [stops.get(sequence, 0) for sequence in range(max(stops) + 1)]


def rows_of(rounds: Sequence[Round]) -> list[list[int]]:
    """For each sequence, the positions at which `run_rounds` gives outputs."""
    rows = [(span.sequence, position) for step in rounds for span, position in step.rows()]
    return [[at for own, at in rows if own == i] for i in range(len(lengths_of(rounds)))]


def at_rows(answers: Sequence[Answer], rounds: Sequence[Round]) -> list[Answer]:
    """Whole answers, cut to what `run_rounds` gives."""
    return [
        answer.at(rows)._replace(
            keys=[keys[:, :length] for keys in answer.keys],
            values=[values[:, :length] for values in answer.values],
        )
        for answer, rows, length in zip(answers, rows_of(rounds), lengths_of(rounds), strict=False)
    ]


def all_logits(answers: Sequence[Answer]) -> np.ndarray:
    return np.concatenate([answer.logits for answer in answers if len(answer.logits)])


def all_outputs(answers: Sequence[Answer]) -> list[np.ndarray]:
    given = (answer.outputs for answer in answers if len(answer.logits))
    return [np.concatenate(parts) for parts in zip(*given, strict=True)]


def token_errors(got: Sequence[Answer], expected: Sequence[Answer]) -> np.ndarray:
    """Each token's `row_errors` in its worst output. Each output has its own scale."""
    pairs = zip(all_outputs(got), all_outputs(expected), strict=True)
    return np.max([row_errors(*pair) for pair in pairs], axis=0)


def row_errors(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest difference, as a share of `scale_of(expected)`. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        # A model may pin a logit at a huge value to ban a token, and rounding then moves it far.
        banned = (expected <= -BANNED) & (got <= -BANNED / 2)
        errors = np.where(banned, 0, np.abs(got - expected)).max(axis=-1, initial=0)
    return np.where(np.isnan(errors), np.inf, errors / (scale_of(expected) or 1))


def typical(errors: np.ndarray) -> float:
    """The upper quartile. One token may honestly be far off, where a router tips over."""
    return float(np.quantile(errors, 0.75, method="lower"))


def scale_of(reference: np.ndarray) -> float:
    """The largest magnitude, but for the logits of banned tokens."""
    highest = reference.max(initial=0, where=reference < BANNED)
    return float(max(highest, -reference.min(initial=0, where=reference > -BANNED)))


def first_divergence(
    got: Sequence[Answer], expected: Sequence[Answer], share: float
) -> tuple[int, str]:
    """The first faulty layer, and how we know. A layer's keys and values come from its input."""
    layers = len(expected[0].keys)
    if not layers:
        return 0, "The model has no attention layer whose keys would show where it diverges."
    for layer in range(layers):
        wrong = []
        for name in ("keys", "values"):
            held, wanted = ([getattr(a, name)[layer] for a in side] for side in (got, expected))
            # A window may have dropped the earliest ones.
            wanted = [w[:, w.shape[1] - h.shape[1] :] for w, h in zip(wanted, held, strict=True)]
            errors = row_errors(np.concatenate(held, axis=1), np.concatenate(wanted, axis=1))
            if errors.max(initial=0) > share:
                wrong.append(name)
        if wrong == ["keys"]:
            return layer, (
                f"Layer {layer} is the first to diverge: its keys differ and its values match, "
                "which points to positions or rotary embedding."
            )
        if wrong and layer == 0:
            return 0, f"Layer 0 is the first to diverge: its {' and '.join(wrong)} already differ."
        if wrong:
            return layer - 1, (
                f"Layer {layer - 1} is the first to diverge: its keys and values match, and layer "
                f"{layer}'s do not, which points to its attention or its MLP."
            )
    return layers - 1, (
        f"Layer {layers - 1}, the last, is the first to diverge: all keys and values match, which "
        "points to its attention, its MLP or the vocabulary projection."
    )
