"""Turns biases, suppressed tokens, minimum lengths and grammars into the sampler's inputs."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_plugins.sampling.base import Biases, Masks
from clikart_trt.generation.constraints import MaskMaker

if TYPE_CHECKING:
    from clikart_trt.generation.batch import Expected
    from clikart_trt.generation.request import Request, Sample
    from clikart_trt.generation.scheduler import Scheduler

TOO_EARLY = -1e9
"""The bias of a stop token before `min_tokens`, and of a suppressed token. Finite, since a grammar
may allow nothing else."""


class Steering:
    """Follows the running samples that have any of these. The others cost it nothing."""

    def __init__(self, scheduler: Scheduler, vocab: int) -> None:
        self._scheduler = scheduler
        self._vocab, self._mask_bytes = vocab, -(-vocab // 8)
        self._maker = MaskMaker()
        self.samples: dict[int, Sample] = {}
        """By entry."""
        self.withdrawn: list[Sample] = []
        """Those whose masks came too late for their step. Each is queued again with its mask."""
        self.failures: list[tuple[Request, ClikartError]] = []

    def admit(self, entry: int, sample: Sample) -> None:
        self.samples.pop(entry, None)
        params = sample.request.params
        suppresses = params.suppress_tokens or params.begin_suppress_tokens
        if sample.constraint or sample.request.bias or params.min_tokens or suppresses:
            self.samples[entry] = sample

    def waiting_for_masks(self) -> list[int]:
        """The entries that must sit the next step out."""
        late, self.withdrawn = [s for s in self.withdrawn if not s.completion.finish_reason], []
        for sample in late:
            if sample.constraint and sample.constraint.is_ready():
                self._scheduler.put_first([sample])
            else:
                self.withdrawn.append(sample)
        self.samples = {e: sample for e, sample in self.samples.items() if sample.entry == e}
        return [
            entry
            for entry, sample in self.samples.items()
            if sample.constraint
            and sample.constraint.is_slow
            and (self._scheduler.is_in_flight(entry) or not sample.constraint.is_ready())
        ]

    @property
    def has_grammars(self) -> bool:
        """If so, a step's masks follow from the tokens of the step before."""
        return any(sample.constraint for sample in self.samples.values())

    def inputs(self, expected: Expected) -> tuple[Biases | None, Masks | None]:
        rows: dict[int, list[int]] = defaultdict(list)
        for row, entry in enumerate(expected.entries.tolist()):
            if entry in self.samples and self.samples[entry].entry == entry:
                rows[entry].append(row)
        positions = expected.positions.tolist()
        return self._biases(rows, positions), self._masks(rows, positions)

    def _biases(self, rows: dict[int, list[int]], positions: list[int]) -> Biases | None:
        parts: list[tuple[int, np.ndarray, np.ndarray]] = []
        for entry, own in rows.items():
            request = self.samples[entry].request
            always, first = request.params.suppress_tokens, request.params.begin_suppress_tokens
            for row in own:
                if always:
                    parts.append((row, *_suppressed(always, self._vocab)))
                if first and positions[row] == len(request.prompt):
                    parts.append((row, *_suppressed(first, self._vocab)))
                if request.bias:
                    parts.append((row, *request.bias))
                if positions[row] < len(request.prompt) + (request.params.min_tokens or 0):
                    stops = np.fromiter(request.stop_tokens, np.int64)
                    parts.append((row, stops, np.full(len(stops), TOO_EARLY, np.float32)))
        if not parts:
            return None
        at, tokens, values = zip(*parts, strict=True)
        counts = [len(part) for part in tokens]
        return Biases(np.repeat(at, counts), np.concatenate(tokens), np.concatenate(values))

    def _masks(self, rows: dict[int, list[int]], positions: list[int]) -> Masks | None:
        drafts = {
            constraint: self._scheduler.tokens(entry, positions[own[0]], positions[own[-1]])
            for entry, own in rows.items()
            if (constraint := self.samples[entry].constraint)
        }
        made = self._maker.make(drafts)
        masked: list[int] = []
        masks: list[bytes] = []
        for entry, own in rows.items():
            sample = self.samples[entry]
            if not (constraint := sample.constraint):
                continue
            try:
                found = made[constraint].result() if constraint in made else []
            except ClikartError as error:
                self.failures.append((sample.request, error))
                found = []
            if not found:  # this step's token is dropped
                self._scheduler.withdraw(sample)
                self.withdrawn.append(sample)
            # No row after a forbidden draft can stand, and a late mask may be for other drafts.
            found = found[:1] if constraint.coming else found
            masked += own[: len(found)]
            masks += found
        if not masks:
            return None
        bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
        return Masks(np.array(masked), bits[:, : self._mask_bytes])


@lru_cache(maxsize=16)  # every request of a model has its list
def _suppressed(tokens: tuple[int, ...], vocab: int) -> tuple[np.ndarray, np.ndarray]:
    known = np.array([token for token in tokens if 0 <= token < vocab], np.int64)
    return known, np.full(len(known), TOO_EARLY, np.float32)
