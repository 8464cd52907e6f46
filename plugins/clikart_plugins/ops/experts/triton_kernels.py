"""The experts' Triton kernels.

A *pair* is a token and one of its choices, numbered `token * TOP_K + choice`. A *tile* is up to
`PAIRS` pairs of one expert. Padding counts as one more expert, whose tiles get zeros.

A program multiplies `ROWS` rows of an expert's matrix with a tile. The weights are on the left:
tensor cores then take as few as 16 pairs, and take dequantized weights straight from registers.
"""

import triton
import triton.language as tl


@triton.jit
def _experts_of(choices, pairs, count, live, EXPERTS: tl.constexpr):
    """EXPERTS for padding, and one more past the last pair."""
    chosen = tl.load(choices + pairs, mask=pairs < count, other=0)
    real = (pairs < live) & (chosen >= 0) & (chosen < EXPERTS)
    return tl.where(pairs < count, tl.where(real, chosen, EXPERTS), EXPERTS + 1)


@triton.jit(do_not_specialize=["count"])
def sort_pairs(
    choices, tokens, order, counts, count,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    """Each program lists one expert's pairs, after those of the experts before it."""
    expert, live, lanes = tl.program_id(0), tl.load(tokens) * TOP_K, tl.arange(0, SCAN)
    before, start = tl.zeros([SCAN], tl.int32), 0
    while start < count:
        before += (_experts_of(choices, start + lanes, count, live, EXPERTS) < expert).to(tl.int32)
        start += SCAN
    first = tl.sum(before)
    place, start = first, 0
    while start < count:
        own = _experts_of(choices, start + lanes, count, live, EXPERTS) == expert
        tl.store(order + place + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, mask=own)
        place += tl.sum(own.to(tl.int32))
        start += SCAN
    tl.store(counts + expert, place - first)


@triton.jit
def _sorted_tile(
    tile, order, counts, EXPERTS: tl.constexpr, SCAN: tl.constexpr, PAIRS: tl.constexpr
):
    """A tile's expert, its pairs, and how many of them are real."""
    experts, slots = tl.arange(0, SCAN), tl.arange(0, PAIRS)
    sizes = tl.load(counts + experts, mask=experts <= EXPERTS, other=0)
    tiles = (sizes + PAIRS - 1) // PAIRS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    done = (tile - tl.sum(tl.where(earlier, tiles, 0))) * PAIRS
    size = tl.sum(tl.where(experts == expert, sizes, 0)) - done
    first = tl.sum(tl.where(earlier, sizes, 0)) + done
    return expert, tl.load(order + first + slots, mask=slots < size, other=0), size


@triton.jit
def _unsorted_tile(
    pair, choices, count, live, EXPERTS: tl.constexpr, SCAN: tl.constexpr, PAIRS: tl.constexpr
):
    """The same for the tile that begins at `pair`. It is empty if an earlier tile has that pair."""
    pairs, slots = tl.arange(0, SCAN), tl.arange(0, PAIRS)
    experts = _experts_of(choices, pairs, count, live, EXPERTS)
    expert = tl.sum(tl.where(pairs == pair, experts, 0))
    own = (experts == expert).to(tl.int32)
    done = tl.sum(tl.where(pairs < pair, own, 0))
    size = tl.where(done % PAIRS == 0, tl.sum(own) - done, 0)
    # A slot's pair comes after all those at which fewer of the expert's have been seen.
    passed = (tl.cumsum(own, 0) - done)[None, :] <= slots[:, None]
    return expert, tl.where(slots < size, tl.sum(passed.to(tl.int32), 1), 0), size


@triton.jit
def _from_e4m3(byte):
    """By its bits, since GPUs before sm_89 have no FP8 type."""
    bits = byte.to(tl.uint16)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return (half * 256.0).to(tl.float16)


@triton.jit
def _from_nibble(nibble, ELEMENT: tl.constexpr):
    if ELEMENT == "fp4":
        bits = ((nibble & 7) << 9 | (nibble & 8) << 12).to(tl.uint16)
        value = bits.to(tl.float16, bitcast=True) * 16384.0
    else:  # 0x6400 is 1,024, where float16 counts in ones.
        value = (nibble ^ 0x6408).to(tl.uint16).to(tl.float16, bitcast=True) - 1032.0
    return value.to(tl.float16)


@triton.jit
def _load_rows(base, rows, start, LENGTH: tl.constexpr, DEPTH: tl.constexpr):
    """`[rows, DEPTH]` of a matrix whose rows have `LENGTH` elements."""
    columns = start + tl.arange(0, DEPTH)[None, :]
    if LENGTH % DEPTH == 0:
        found = tl.load(base + rows[:, None] * LENGTH + columns)
    else:
        found = tl.load(base + rows[:, None] * LENGTH + columns, mask=columns < LENGTH, other=0)
    return found


@triton.jit
def _add_product(
    total, x, values, scales, zeros, expert, rows, start,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SHARE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Adds `rows` of the expert's matrix, from column `start`, times x `[DEPTH, PAIRS]`.

    Runs of `SHARE` columns have one scale.
    """
    if ELEMENT == "float":
        total = tl.dot(_load_rows(values + expert * N * K, rows, start, K, DEPTH), x, total)
    else:
        if ELEMENT == "fp8":
            codes = _from_e4m3(_load_rows(values + expert * N * K, rows, start, K, DEPTH))
        elif ELEMENT == "int8":
            byte = _load_rows(values + expert * N * K, rows, start, K, DEPTH)
            codes = byte.to(tl.int8, bitcast=True).to(tl.float16)
        else:
            base = values + expert * N * (K // 2)
            two = _load_rows(base, rows, start // 2, K // 2, DEPTH // 2).to(tl.uint16)
            codes = tl.interleave(_from_nibble(two & 15, ELEMENT), _from_nibble(two >> 4, ELEMENT))
        blocks = tl.minimum(start + tl.arange(0, DEPTH // SHARE) * SHARE, K - 1) // BLOCK_K
        at = expert * ((N + BLOCK_N - 1) // BLOCK_N) + rows // BLOCK_N
        at = at[:, None] * ((K + BLOCK_K - 1) // BLOCK_K) + blocks[None, :]
        stored = tl.load(scales + at)
        if SCALES == "e8m0":
            scale = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif SCALES == "e4m3":
            scale = _from_e4m3(stored).to(tl.float32)
        else:
            scale = stored.to(tl.float32)
        runs = tl.reshape(codes, [ROWS, DEPTH // SHARE, SHARE])
        if zeros is not None:
            runs -= tl.load(zeros + at)[:, :, None]
        if SHARE == DEPTH and PAIRS < DEPTH:  # The sums are fewer than the weights.
            total += tl.dot(tl.reshape(runs, [ROWS, DEPTH]).to(x.dtype), x) * scale
        else:
            weights = (runs.to(tl.float32) * scale[:, :, None]).to(x.dtype)
            total = tl.dot(tl.reshape(weights, [ROWS, DEPTH]), x, total)
    return total


@triton.jit
def _finish(total, factors, bias, expert, rows, N: tl.constexpr):
    if factors is not None:
        total *= tl.load(factors + expert)
    if bias is not None:
        total += tl.load(bias + expert * N + rows)[:, None]
    return total


@triton.jit
def _function(x, FUNCTION: tl.constexpr, ALPHA: tl.constexpr):
    if FUNCTION == "swish":
        x *= tl.sigmoid(ALPHA * x)
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "relu":
        x = tl.maximum(x, 0.0)
    elif FUNCTION == "relu2":
        x *= tl.maximum(x, 0.0)
    return x


@triton.jit(do_not_specialize=["count"])
def grouped_product(
    x, out, choices, tokens, order, counts, count,
    values, scales, zeros, factors, bias,
    gate_values, gate_scales, gate_zeros, gate_factors, gate_bias,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, GATING: tl.constexpr,
    ELEMENT: tl.constexpr, SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SHARE: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, OFFSET: tl.constexpr,
    LIMIT: tl.constexpr, LIMIT_AFTER: tl.constexpr,
    SCAN: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """out `[count, WIDTH]` = activation(x times each pair's matrix `[N, K]`).

    `order` and `counts` come from `sort_pairs`, or are None. A tensor that is absent is None too.
    """
    tile = tl.program_id(1)
    if order is None:
        live = tl.load(tokens) * TOP_K
        expert, pairs, size = _unsorted_tile(tile, choices, count, live, EXPERTS, SCAN, PAIRS)
    else:
        expert, pairs, size = _sorted_tile(tile, order, counts, EXPERTS, SCAN, PAIRS)
    if size <= 0:
        return
    expert, pairs = expert.to(tl.int64), pairs.to(tl.int64)
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    result = tl.zeros([ROWS, PAIRS], tl.float32)
    if expert < EXPERTS:
        gate_rows = tl.minimum(columns, WIDTH - 1) * (2 if GATING == "pairs" else 1)
        rows = gate_rows + (1 if GATING == "pairs" else N - WIDTH)
        up, gate = result, result
        for start in range(0, K, DEPTH):
            part = tl.trans(_load_rows(x, pairs // PAIRS_PER_INPUT, start, K, DEPTH))
            up = _add_product(
                up, part, values, scales, zeros, expert, rows, start,
                N, K, ELEMENT, SCALES, BLOCK_N, BLOCK_K, SHARE, PAIRS, ROWS, DEPTH,
            )  # fmt: skip
            if GATING != "none":
                gate = _add_product(
                    gate, part, gate_values, gate_scales, gate_zeros, expert, gate_rows, start,
                    N, K, ELEMENT, SCALES, BLOCK_N, BLOCK_K, SHARE, PAIRS, ROWS, DEPTH,
                )  # fmt: skip
        up = _finish(up, factors, bias, expert, rows, N)
        gate = (
            up if GATING == "none" else _finish(gate, gate_factors, gate_bias, expert, gate_rows, N)
        )
        if LIMIT is None:
            result = _function(gate, FUNCTION, ALPHA)
        else:
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
            if LIMIT_AFTER:
                result = tl.minimum(_function(gate, FUNCTION, ALPHA), LIMIT)
            else:
                result = _function(tl.minimum(gate, LIMIT), FUNCTION, ALPHA)
        if GATING != "none":
            result *= up + OFFSET
    real = (tl.arange(0, PAIRS) < size)[None, :] & (columns < WIDTH)[:, None]
    tl.store(out + pairs[None, :] * WIDTH + columns[:, None], result, mask=real)
