"""Mamba 1's scan. Every element of the state has its own decay, so no product of matrices can stand
for a chunk. The channels alone fill a GPU: a program keeps some in registers, and takes the tokens
in unrolled chunks, whose loads do not wait for the state."""

import triton
import triton.language as tl

from clikart_plugins.ops.recurrent.triton_kernels.steps import (
    PAIRS,
    between,
    only_if,
    pair_of,
    source_of,
    span_of,
    zero_padding,
)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def scan(
    v, q, k, dt, out, rate, states, starts, table, sequences, tokens,
    SLOT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of channels, sequences + 1). The last row clears the padding."""
    sequence = tl.program_id(1)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    if sequence == sequences:
        zero_padding(out, starts, sequences, tokens, CHANNELS, rows, rows < CHANNELS)
        return
    start, count = span_of(starts, sequence)
    if count == 0:
        return
    tile = rows[:, None] * SIZE + columns[None, :]
    inside = (rows < CHANNELS)[:, None] & (columns < SIZE)[None, :]
    rates = tl.load(rate + tile, mask=inside, other=0)
    source = source_of(table, sequence)
    state = tl.load(states + source * SLOT + tile, mask=only_if(source >= 0, inside), other=0)
    done = 0
    for pair in range(PAIRS):
        end, slot = pair_of(table, sequence, pair)
        for first in between(done, end, CHUNK):
            for offset in tl.static_range(CHUNK):
                token, real = start + first + offset, first + offset < end
                wide, is_wide = token * CHANNELS + rows, only_if(real, rows < CHANNELS)
                small, is_small = token * SIZE + columns, only_if(real, columns < SIZE)
                step = tl.load(dt + wide, mask=is_wide, other=0).to(tl.float32)
                value = tl.load(v + wide, mask=is_wide, other=0).to(tl.float32)
                key = tl.load(k + small, mask=is_small, other=0).to(tl.float32)
                query = tl.load(q + small, mask=is_small, other=0).to(tl.float32)
                state = tl.exp(step[:, None] * rates) * state + value[:, None] * key[None, :]
                tl.store(out + wide, tl.sum(state * query[None, :], axis=1), mask=is_wide)
        tl.store(states + slot * SLOT + tile, state, mask=only_if(end > 0, inside))
        done = tl.maximum(done, end)
