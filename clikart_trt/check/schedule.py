"""The steps that a check feeds a bundle: as awkward as its limits allow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from clikart_plugins.state import Spec
from clikart_trt.specs import KVSpecOptions, Layout, Limits

# New tokens per step with which each sequence opens. With 0 it waits, and so joins late.
_OPENINGS = ((13, 7), (5, 1, 8), (0, 0, 9), (16,), (1, 15, 2), (0, 17), (3, 3, 3), (0, 0, 0, 31))
_DECODE_STEPS = {True: 4, False: 12}
# A build's own check stays within seconds. A full one is long enough to split keys between SMs.
_QUICK_LONGEST = 160
_FULL_SHORTEST = 520
_CHUNK = 200
# Longer steps give only their last logits, which bounds the memory that a long window needs.
_ALL_LOGITS_UP_TO = 48


class Built(Protocol):
    """A manifest, or what will become one."""

    @property
    def layout(self) -> Layout: ...
    @property
    def kv(self) -> Sequence[KVSpecOptions]: ...
    @property
    def limits(self) -> Limits: ...
    @property
    def layers(self) -> Sequence[Spec]: ...


class Span(NamedTuple):
    """The tokens `start:stop` of one sequence."""

    sequence: int
    start: int
    stop: int


class Round(NamedTuple):
    chunks: tuple[Span, ...]

    @property
    def all_logits(self) -> bool:
        tokens = sum(chunk.stop - chunk.start for chunk in self.chunks)
        return len(self.chunks) < tokens <= _ALL_LOGITS_UP_TO

    def rows(self) -> Iterator[tuple[Span, int]]:
        """The chunk and the position of each row of the step's logits."""
        for chunk in self.chunks:
            first = chunk.start if self.all_logits else chunk.stop - 1
            yield from ((chunk, position) for position in range(first, chunk.stop))


def schedule(manifest: Built, *, quick: bool) -> list[Round]:
    """Ragged prefills, further chunks mixed with decodes, then decodes across a block edge."""
    limits = manifest.limits
    sequences, max_seq_len = limits.max_sequences, limits.max_seq_len
    if manifest.layout == "concat":
        growing = [kv for kv in manifest.kv if kv.past_len_min <= 1 <= kv.past_len_max]
        if not growing:
            return _fixed_past_schedule(manifest, quick)
        sequences, max_seq_len = growing[0].batch, growing[0].past_len_max + 1
    count = min(sequences, 3 if quick else len(_OPENINGS))
    windows = [layer.window for layer in manifest.layers if layer.window]
    # Two blocks past a window, the cache has released its first ones.
    reaches = [w + 2 * limits.block_size for w in windows if w < limits.max_seq_len]
    if quick:
        longest = max((reach for reach in reaches if reach <= _QUICK_LONGEST), default=0)
    else:
        longest = max([_FULL_SHORTEST, *reaches])
    wanted = [
        _chunk_sizes(
            _OPENINGS[i], longest if i == 0 else 0, limits.block_size, _DECODE_STEPS[quick]
        )
        for i in range(count)
    ]
    return _interleave(wanted, max_seq_len, limits.max_tokens)


def rows_by_case(rounds: Sequence[Round], manifest: Built) -> dict[str, list[int]]:
    """The rounds' logits in each case, counted one sequence after another."""
    rows = sorted((row for step in rounds for row in step.rows()), key=lambda r: r[0].sequence)
    cases = defaultdict(list)
    for index, (span, position) in enumerate(rows):
        for case in _cases_of(span, position, manifest):
            cases[case].append(index)
    return cases


def _cases_of(chunk: Span, position: int, manifest: Built) -> Iterator[str]:
    """The report's rows that the logits at `position` count towards."""
    decode = chunk.start > 0 and chunk.stop - chunk.start == 1
    yield "decode" if decode else "chunked prefill" if chunk.start else "ragged prefill"
    if manifest.layout == "paged" and position and position % manifest.limits.block_size == 0:
        yield "across a block edge"
    if any(layer.window and position >= layer.window for layer in manifest.layers):
        yield "past the window"


def unreached_windows(steps: list[Round], manifest: Built) -> list[int]:
    """The windows that a sequence of this bundle can pass, but none in `steps` does."""
    reach = max(chunk.stop for step in steps for chunk in step.chunks)
    windows = {layer.window for layer in manifest.layers if layer.window}
    return sorted(w for w in windows if reach <= w < manifest.limits.max_seq_len)


def _chunk_sizes(opening: tuple[int, ...], reach: int, block: int, decodes: int) -> list[int]:
    """One sequence's new tokens per step. Its decodes start two short of a block edge."""
    start = sum(opening)
    stop = -(-max(reach, start + 2) // block) * block - 2
    middle = [min(_CHUNK, stop - at) for at in range(start, stop, _CHUNK)]
    return [*opening, *middle, *[1] * decodes]


def _interleave(wanted: list[list[int]], max_seq_len: int, max_tokens: int) -> list[Round]:
    """Takes each sequence's next chunk in every step, as far as the limits go."""
    queues = [_fitted(sizes, max_seq_len) for sizes in wanted]
    lengths = [0] * len(queues)
    steps: list[Round] = []
    while any(queues):
        chunks, room = [], max_tokens
        # The order changes, so that no sequence keeps its row.
        for sequence, queue in list(enumerate(queues))[:: -1 if len(steps) % 2 else 1]:
            if not queue:
                continue
            count = min(queue[0], room)
            queue[0] -= count
            if not queue[0]:
                del queue[0]
            if count:
                chunks.append(Span(sequence, lengths[sequence], lengths[sequence] + count))
                lengths[sequence] += count
                room -= count
        if chunks:
            steps.append(Round(tuple(chunks)))
    return steps


def _fitted(sizes: list[int], max_seq_len: int) -> list[int]:
    """Shortens a sequence that is too long from its largest chunks, so that its decodes stay."""
    sizes = list(sizes)
    for _ in range(sum(sizes) - max_seq_len):
        sizes[sizes.index(max(sizes))] -= 1
    return sizes


def _fixed_past_schedule(manifest: Built, quick: bool) -> list[Round]:
    """For a concat engine whose profiles admit an empty past, and then none or only a long one."""
    limits = manifest.limits
    kv = min(manifest.kv, key=lambda kv: (not kv.past_len_max, kv.past_len_min))
    if 0 < kv.past_len_min <= limits.max_tokens:
        decodes = min(_DECODE_STEPS[quick], kv.past_len_max - kv.past_len_min + 1)
        sizes = [kv.past_len_min, *[1] * decodes]
        return _interleave([sizes], limits.max_seq_len, limits.max_tokens)
    count = min(limits.max_sequences, 3)
    longest = min(limits.max_seq_len, limits.max_tokens // count)
    return _interleave([[13], [5], [9]][:count], longest, limits.max_tokens)
