"""The short convolution. Tokens do not depend on one another's results, so a program takes a tile
of packed tokens, whatever sequences they belong to."""

import triton
import triton.language as tl

from clikart_plugins.ops.recurrent.triton_kernels.steps import PAIRS, pair_of, source_of

PAIR_TILE = tl.constexpr(triton.next_power_of_2(PAIRS.value))


@triton.jit(do_not_specialize=["sequences", "tokens"])
def convolve(
    x, out, weight, bias, states, starts, table, sequences, tokens,
    SLOT: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr,
    SILU: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of tokens, tiles of channels)."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < CHANNELS
    each = tl.arange(0, SEQUENCES)
    ends = tl.load(starts + 1 + each, mask=each < sequences, other=tokens)
    sequence = tl.sum((ends[None, :] <= rows[:, None]).to(tl.int32), axis=1)
    real = (sequence < sequences)[:, None] & inside
    sequence = tl.minimum(sequence, sequences - 1)
    place = rows - tl.load(starts + sequence)
    source = source_of(table, sequence)[:, None]
    pairs = tl.arange(0, PAIR_TILE)[None, :]
    stops, slots = pair_of(table, sequence[:, None], tl.minimum(pairs, PAIRS - 1))
    target = tl.max(tl.where(stops == place[:, None] + 1, slots, -1), axis=1)
    rows, place, target = rows.to(tl.int64)[:, None], place[:, None], target[:, None]

    history: tl.constexpr = (TAPS - 1) * DILATION
    total = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(bias + columns, mask=inside)
    for back in tl.static_range(history + 1):
        new = tl.load(x + (rows - back) * CHANNELS + columns, mask=real & (place >= back), other=0)
        kept = states + source * SLOT + (history + place - back) * CHANNELS + columns
        value = new.to(tl.float32) + tl.load(
            kept, mask=real & (place < back) & (source >= 0), other=0
        )
        if back % DILATION == 0:
            tap = weight + (TAPS - 1 - back // DILATION) * CHANNELS + columns
            total += value * tl.load(tap, mask=inside)
        if back < history:
            kept = states + target * SLOT + (history - 1 - back) * CHANNELS + columns
            tl.store(kept, value, mask=real & (target >= 0))
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(
        out + rows * CHANNELS + columns, tl.where(real, total, 0), mask=(rows < tokens) & inside
    )
