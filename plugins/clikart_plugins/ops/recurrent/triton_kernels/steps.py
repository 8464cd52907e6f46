"""What every recurrent kernel reads of a step: `cu_seqlens_q` as `starts`, and the recurrent
group's `kvcache_start` as `table`."""

import triton
import triton.language as tl

from clikart_plugins import state

COLUMNS = tl.constexpr(state.STATE_COLUMNS)
PAIRS = tl.constexpr(state.CHECKPOINTS + 1)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_range(*bounds):
    """Triton 3.6's interpreter turns a loaded bound into an int in a way that NumPy 2.4 refuses."""
    return range(*(n.handle.data.item() if isinstance(n, tl.tensor) else n for n in bounds))


between = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def only_if(scalar, mask):
    """`scalar & mask`, which in Triton 3.9's interpreter is an integer, and no mask."""
    return tl.where(scalar, mask, False)


@triton.jit
def source_of(table, sequence):
    return tl.load(table + sequence * COLUMNS).to(tl.int64)


@triton.jit
def pair_of(table, sequence, pair):
    """After how many of its new tokens the sequence stores a state, or 0, and in which slot."""
    at = table + sequence * COLUMNS + 1 + 2 * pair
    return tl.load(at), tl.load(at + 1).to(tl.int64)


@triton.jit
def span_of(starts, sequence):
    """The sequence's first token, and how many it has."""
    start = tl.load(starts + sequence)
    return start.to(tl.int64), tl.load(starts + sequence + 1) - start


@triton.jit
def counts_of(starts, sequences, SEQUENCES: tl.constexpr):
    """`[SEQUENCES]`: each sequence's new tokens."""
    each = tl.arange(0, SEQUENCES)
    ends = tl.load(starts + 1 + each, mask=each < sequences, other=0)
    return ends - tl.load(starts + each, mask=each < sequences, other=0)


@triton.jit
def prefills_of(starts, sequences, SEQUENCES: tl.constexpr):
    """`[SEQUENCES]`: 1 for each sequence with several new tokens."""
    return (counts_of(starts, sequences, SEQUENCES) > 1).to(tl.int32)


@triton.jit
def nth_prefill(prefills, n):
    return tl.sum((tl.cumsum(prefills, axis=0) <= n).to(tl.int32))


@triton.jit
def zero_padding(out, starts, sequences, tokens, width, columns, inside):
    """Clears `columns` of the rows of `out` `[tokens, width]` that no sequence has."""
    for first in between(tl.load(starts + sequences), tokens, 16):
        rows = first + tl.arange(0, 16)[:, None]
        at = out + rows.to(tl.int64) * width + columns[None, :]
        tl.store(at, 0.0, mask=(rows < tokens) & inside[None, :])
