"""Which sequences may go through a concat graph together, with results as if each ran alone.

A batch is padded on the left of its past and on the right of its new tokens:

    . . . p p | n n n        . padding, hidden by the mask
    p p p p p | n x x        x padding, which comes after every real token and so changes none

A sequence thus has no holes, and windows, ALiBi and relative bias see true distances. Padding on
the left needs a mask and per-sequence positions. Without them only equal pasts share a batch.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from clikart_trt.buckets import FREE_TOKENS, SMALLEST_PREFILL, round_up
from clikart_trt.bundle.manifest import Manifest
from clikart_trt.specs import Profile, choose_profile

SPARE_TOKENS = 16
SPARE_SHARE = 1.25
"""Padding is computed like any token. This much costs less than reading the weights again."""


class Chunk(NamedTuple):
    """What one sequence asks of one run."""

    row: int
    past: int
    new: int
    encoder: int


@dataclass(frozen=True, kw_only=True)
class Batching:
    fixed_batch: int | None
    fixed_new: int | None
    static_width: int | None
    """The columns of a static cache, which the graph writes into rather than extends."""
    max_width: int
    alone: bool
    pads_past: bool
    pads_encoder: bool
    profiles: tuple[Profile, ...]
    bucketed: bool
    """Whether runs are padded to a few shapes, for which TensorRT then compiles once."""

    @classmethod
    def of(cls, manifest: Manifest, *, bucketed: bool) -> "Batching":
        signature, longest = manifest.signature, manifest.limits.max_seq_len
        batch, new = (d if isinstance(d, int) else None for d in signature.tokens.dims[:2])
        static = "past" not in signature.having("key")[0].dims
        width = signature.capacity or longest + (new or 1) - 1
        return cls(
            fixed_batch=batch,
            fixed_new=new,
            static_width=width if static else None,
            max_width=width,
            alone=batch == 1 or manifest.mixes_tokens,
            pads_past=(
                bool(signature.having("mask", "pair_mask"))
                and any(len(tensor.dims) == 2 for tensor in signature.having("positions"))
                # Told no column to write at, a static cache writes at the positions.
                and (not static or bool(signature.having("past_length")))
            ),
            pads_encoder=bool(signature.having("encoder_mask")),
            profiles=manifest.profiles,
            bucketed=bucketed and not manifest.mixes_tokens,
        )

    @property
    def pads_width(self) -> bool:
        """Whether a past that grows is padded on the left to a bucket."""
        return self.bucketed and self.pads_past and not self.static_width

    def padded_size(self, sequences: int) -> int:
        """The lines of a batch. Each profile that takes `sequences` takes them too."""
        if self.fixed_batch or not self.bucketed:
            return self.fixed_batch or sequences
        return min([round_up(sequences), *(p.batch for p in self.profiles if p.batch >= sequences)])

    def padded(self, size: int, past: int, new: int) -> tuple[int, int]:
        """A run's past and new tokens, within the profile that takes them unpadded."""
        new = self.fixed_new or new
        if not self.bucketed:
            return past, new
        sizes = {"batch": size, "past": past, "new": new}
        dims = self.profiles[choose_profile(self.profiles, sizes)].dims
        if new > 1 and not self.fixed_new:
            new = min(round_up(max(new, SMALLEST_PREFILL)), dims["new"][2], self.max_width - past)
        if past and self.pads_width:
            past = min(round_up(max(past, FREE_TOKENS)), dims["past"][2], self.max_width - new)
        return past, new

    def repeats(self, size: int) -> bool:
        """Whether later runs will have the shapes of a padded run of `size` lines."""
        steady = self.pads_width or (self.bucketed and bool(self.static_width))
        return steady and size == self.padded_size(size)

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Each batch is sorted by row, so that the same sequences always make the same batch."""
        kinds: dict[tuple[int, ...], dict[int, list[Chunk]]] = defaultdict(dict)
        for chunk in sorted(chunks, key=lambda chunk: -chunk.new):
            kind = (
                chunk.row if self.alone else 0,
                0 if self.pads_past else chunk.past,
                0 if self.pads_encoder else chunk.encoder,
            )
            kinds[kind].setdefault(chunk.new, []).append(chunk)
        batches = []
        for by_count in kinds.values():
            longest, *shorter = by_count.values()
            batches.append(longest)
            for equals in shorter:
                if self._worth_padding(batches[-1] + equals):
                    batches[-1] += equals
                else:
                    batches.append(equals)
        return [sorted(part) for batch in batches for part in self._within_profiles(batch)]

    def _within_profiles(self, batch: list[Chunk]) -> Iterator[list[Chunk]]:
        """A build may pair a large batch with short pasts, and a small one with long pasts."""
        new, rest = batch[0].new, sorted(batch, key=lambda chunk: (-chunk.past, chunk.row))
        while rest:
            step = {"past": rest[0].past, "new": self.fixed_new or new}
            sizes = [profile.batch for profile in self.profiles if not profile.outside(step)]
            size = max(sizes, default=len(rest))  # With none, the engine says what it takes.
            yield rest[:size]
            rest = rest[size:]

    def _worth_padding(self, batch: list[Chunk]) -> bool:
        new, real = batch[0].new, sum(chunk.new for chunk in batch)
        fits = max(chunk.past for chunk in batch) + new <= self.max_width
        return fits and len(batch) * new <= SPARE_SHARE * real + SPARE_TOKENS
