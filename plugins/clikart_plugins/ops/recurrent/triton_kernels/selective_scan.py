"""Mamba 1's scan. Every element of the state has its own decay, so no product of matrices can stand
for a chunk. But a token is the map `S -> a * S + b`, and such maps compose: an associative scan
gives the states of all a chunk's tokens at once. It only multiplies and adds, and no `a` is above
1, so a strong decay underflows to zero and nothing overflows."""

import triton
import triton.language as tl

from clikart_plugins.ops.recurrent.triton_kernels.steps import (
    PAIRS,
    between,
    nth_prefill,
    only_if,
    pair_of,
    prefills_of,
    source_of,
    span_of,
    zero_padding,
)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def scan_decode(
    v, q, k, dt, out, rate, states, starts, table, sequences, tokens,
    SLOT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of channels, sequences + 1). The last row clears the padding."""
    sequence = tl.program_id(1)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, is_column = rows < CHANNELS, columns < SIZE
    if sequence == sequences:
        zero_padding(out, starts, sequences, tokens, CHANNELS, rows, is_row)
        return
    token, count = span_of(starts, sequence)
    if count != 1:
        return
    tile, inside = rows[:, None] * SIZE + columns[None, :], is_row[:, None] & is_column[None, :]
    source = source_of(table, sequence)
    state = tl.load(states + source * SLOT + tile, mask=only_if(source >= 0, inside), other=0)
    wide, small = token * CHANNELS + rows, token * SIZE + columns
    step, value = _floats(dt + wide, is_row)[:, None], _floats(v + wide, is_row)[:, None]
    key, query = _floats(k + small, is_column)[None, :], _floats(q + small, is_column)[None, :]
    state = tl.exp(step * _floats(rate + tile, inside)) * state + value * key
    tl.store(out + wide, tl.sum(state * query, axis=1), mask=is_row)
    _, target = pair_of(table, sequence, PAIRS - 1)
    tl.store(states + target * SLOT + tile, state, mask=inside)


@triton.jit
def _floats(at, mask):
    return tl.load(at, mask=mask, other=0).to(tl.float32)


@triton.jit
def _compose(earlier_factor, earlier_term, factor, term):
    return earlier_factor * factor, earlier_term * factor + term


@triton.jit(do_not_specialize=["sequences"])
def scan_prefill(
    v, q, k, dt, out, rate, states, starts, table, sequences,
    SLOT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, SEQUENCES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of channels, any). A chunk's states are `[CHUNK, COLUMNS, ROWS]`."""
    place, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, COLUMNS)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row, is_column = rows < CHANNELS, columns < SIZE
    tile, inside = rows[None, :] * SIZE + columns[:, None], is_row[None, :] & is_column[:, None]
    rates = _floats(rate + tile, inside) * 1.4426950408889634  # for exp2
    prefills = prefills_of(starts, sequences, SEQUENCES)
    for n in between(tl.program_id(1), tl.sum(prefills), tl.num_programs(1)):
        sequence = nth_prefill(prefills, n)
        start = span_of(starts, sequence)[0]
        source = source_of(table, sequence)
        state = _floats(states + source * SLOT + tile, only_if(source >= 0, inside))
        done = 0
        for pair in range(PAIRS):
            end, slot = pair_of(table, sequence, pair)
            for first in between(done, end, CHUNK):
                # Past the end, zeros give the identity, so the last row is the state at the end.
                token, real = start + first + place, first + place < end
                wide, is_wide = token * CHANNELS + rows[None, :], real & is_row[None, :]
                small, is_small = token * SIZE + columns[None, :], real & is_column[None, :]
                step, value = _floats(dt + wide, is_wide), _floats(v + wide, is_wide)
                key, query = _floats(k + small, is_small), _floats(q + small, is_small)
                factors = tl.exp2(step[:, None, :] * rates[None, :, :])
                terms = value[:, None, :] * key[:, :, None]
                terms = tl.where(place[:, :, None] == 0, factors * state[None, :, :] + terms, terms)
                chunk = tl.associative_scan((factors, terms), 0, _compose)[1]
                tl.store(out + wide, tl.sum(chunk * query[:, :, None], axis=1), mask=is_wide)
                state = tl.sum(tl.where(place[:, :, None] == CHUNK - 1, chunk, 0), axis=0)
            tl.store(states + slot * SLOT + tile, state, mask=only_if(end > 0, inside))
            done = tl.maximum(done, end)
