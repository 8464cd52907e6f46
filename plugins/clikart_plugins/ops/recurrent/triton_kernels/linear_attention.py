"""Linear attention. `decode` takes the sequences with one new token, and the others go in chunks.

With g the decay summed from a chunk's start, and S the state there:

    A[i, j] = beta[i] * k[i] . (exp(g[i] - g[j]) * k[j])   for j < i
    P[i, j] = q[i] . (exp(g[i] - g[j]) * k[j])             for j <= i
    U = (I + A)^-1 beta (V - (exp(g) K) S)                 or V, without the delta rule
    out = (exp(g) Q) S + P U
    S = exp(g[-1]) S + (exp(g[-1] - g) K)^T U

P and the inverse do not depend on S, so `prepare` makes them for all chunks at once, and `prefill`
is left with five products for each chunk in turn. Both are triangular, so their leading rows also
serve a state that is wanted inside a chunk.

No product has 64 rows or more, which is why `prefill` holds S and U transposed. From 64 rows on,
Triton takes Hopper's wgmma, and releases 3.4 to 3.7 miscompile some chains of such products
(flash-linear-attention's issues 640 and 984).
"""

import triton
import triton.language as tl

from clikart_plugins.ops.recurrent.triton_kernels.steps import (
    INTERPRETED,
    PAIRS,
    between,
    counts_of,
    nth_prefill,
    only_if,
    pair_of,
    prefills_of,
    source_of,
    span_of,
    zero_padding,
)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def decode(
    v, q, k, decay, beta, out, states, starts, table, sequences, tokens, scale,
    SLOT: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, DELTA: tl.constexpr, PER_KEY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of values, heads, sequences + 1). The last plane clears the padding."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY, columns < VALUE
    if sequence == sequences:
        zero_padding(
            out, starts, sequences, tokens, HEADS * VALUE, head * VALUE + columns, is_column
        )
        return
    token, count = span_of(starts, sequence)
    if count != 1:
        return
    tile = (head * KEY + rows[:, None]) * VALUE + columns[None, :]
    inside = is_row[:, None] & is_column[None, :]
    source = source_of(table, sequence)
    state = tl.load(states + source * SLOT + tile, mask=only_if(source >= 0, inside), other=0)
    own, shared = token * HEADS + head, (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY
    key = tl.load(k + shared + rows, mask=is_row, other=0).to(tl.float32)[:, None]
    query = tl.load(q + shared + rows, mask=is_row, other=0).to(tl.float32)[:, None]
    update = tl.load(v + own * VALUE + columns, mask=is_column, other=0).to(tl.float32)
    if PER_KEY:
        state *= tl.exp(tl.load(decay + own * KEY + rows, mask=is_row, other=0).to(tl.float32))[
            :, None
        ]
    else:
        state *= tl.exp(tl.load(decay + own).to(tl.float32))
    if DELTA:
        update = tl.load(beta + own).to(tl.float32) * (update - tl.sum(state * key, axis=0))
    state += key * update[None, :]
    tl.store(out + own * VALUE + columns, scale * tl.sum(state * query, axis=0), mask=is_column)
    _, target = pair_of(table, sequence, PAIRS - 1)
    tl.store(states + target * SLOT + tile, state, mask=inside)


@triton.jit
def _dot(a, b, dtype: tl.constexpr):
    """Of operands rounded to `dtype`, summed in float32."""
    a, b = a.to(dtype), b.to(dtype)
    if INTERPRETED:  # Triton's interpreter would multiply the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)


@triton.jit
def _rows(tensor, rows, real, WIDTH: tl.constexpr, columns):
    """A tile of a `[rows, WIDTH]` tensor, with zeros outside."""
    inside = real[:, None] & (columns < WIDTH)[None, :]
    return tl.load(tensor + rows[:, None] * WIDTH + columns[None, :], mask=inside, other=0)


@triton.jit
def _floored(decay):
    """A factor below e^-64 is as good as zero, and a huge term would swamp the sums after it."""
    return tl.maximum(decay.to(tl.float32), -64.0)


@triton.jit(do_not_specialize=["sequences"])
def prepare(
    q, k, decay, beta, scores, inverses, starts, sequences,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, DELTA: tl.constexpr,
    PER_KEY: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The grid is (at least the chunks, heads). It fills P and (I + A)^-1 beta, as
    `[tokens, heads, CHUNK]`."""
    index, head = tl.program_id(0), tl.program_id(1)
    counts = counts_of(starts, sequences, SEQUENCES)
    chunks = tl.where(counts > 1, (counts + CHUNK - 1) // CHUNK, 0)
    before = tl.cumsum(chunks, axis=0) <= index
    sequence = tl.sum(before.to(tl.int32), axis=0)
    if sequence >= sequences:
        return
    start, count = span_of(starts, sequence)
    place, features = tl.arange(0, CHUNK), tl.arange(0, ROWS)
    token = (index - tl.sum(tl.where(before, chunks, 0), axis=0)) * CHUNK + place
    real = token < count
    own = (start + token) * HEADS + head
    shared = (start + token) * KEY_HEADS + head // (HEADS // KEY_HEADS)
    query, key = _rows(q, shared, real, KEY, features), _rows(k, shared, real, KEY, features)
    i, j = place[:, None], place[None, :]
    if PER_KEY:
        total = tl.cumsum(_floored(_rows(decay, own, real, KEY, features)), axis=0)
        query, key = query.to(tl.float32), key.to(tl.float32)
        with_query = tl.zeros([CHUNK, CHUNK], tl.float32)
        with_key = tl.zeros([CHUNK, CHUNK], tl.float32)
        for column in range(CHUNK):
            earlier = tl.sum(tl.where(i == column, total, 0), axis=0)[None, :]
            faded = tl.exp(tl.where(i >= column, total - earlier, 0))
            faded *= tl.sum(tl.where(i == column, key, 0), axis=0)[None, :]
            with_query = tl.where(j == column, tl.sum(query * faded, axis=1)[:, None], with_query)
            with_key = tl.where(j == column, tl.sum(key * faded, axis=1)[:, None], with_key)
    else:
        total = tl.cumsum(_floored(tl.load(decay + own, mask=real, other=0)), axis=0)
        faded = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], 0))
        with_query = _dot(query, tl.trans(key), key.dtype) * faded
        with_key = _dot(key, tl.trans(key), key.dtype) * faded
    tile = own[:, None] * CHUNK + j
    tl.store(scores + tile, tl.where(i >= j, with_query, 0), mask=real[:, None])
    if DELTA:
        rates = tl.load(beta + own, mask=real, other=0).to(tl.float32)
        lower = tl.where(i > j, rates[:, None] * with_key, 0)
        # From the inverses of the diagonal blocks of one size to those of twice that size.
        inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i // 2 == j // 2, lower, 0)
        for level in tl.static_range(1, 5):
            if (1 << level) < CHUNK:
                corner = tl.where((i ^ j) >> level == 1, lower, 0)
                # Plain TF32 would cut each operand to 10 bits, at every level.
                corner = tl.dot(inverse, corner, input_precision="tf32x3")
                inverse -= tl.dot(corner, inverse, input_precision="tf32x3")
        tl.store(inverses + tile, inverse * rates[None, :], mask=real[:, None])


@triton.jit
def _advance(
    state, v, q, k, decay, out, scores, inverses, first, count, writes, head, columns, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, PER_KEY: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The state `[values, keys]` after `count` tokens of the chunk at `first`. With `writes`, their
    outputs too."""
    dtype: tl.constexpr = out.dtype.element_ty
    place, features = tl.arange(0, CHUNK), tl.arange(0, ROWS)
    real, own = place < count, (first + place) * HEADS + head
    shared = (first + place) * KEY_HEADS + head // (HEADS // KEY_HEADS)
    query, key = _rows(q, shared, real, KEY, features), _rows(k, shared, real, KEY, features)
    if PER_KEY:
        decays = _floored(_rows(decay, own, real, KEY, features))
        total, whole = tl.cumsum(decays, axis=0), tl.sum(decays, axis=0)[None, :]
        result = _dot(state, tl.trans(query.to(tl.float32) * tl.exp(total)), dtype)
    else:
        decays = _floored(tl.load(decay + own, mask=real, other=0))
        total, whole = tl.cumsum(decays, axis=0)[None, :], tl.sum(decays, axis=0)
        result = _dot(state, tl.trans(query), dtype) * tl.exp(total)
    update = tl.trans(_rows(v, own, real, VALUE, columns)).to(tl.float32)
    if DELTA:
        if PER_KEY:
            update -= _dot(state, tl.trans(key.to(tl.float32) * tl.exp(total)), dtype)
        else:
            update -= _dot(state, tl.trans(key), dtype) * tl.exp(total)
        update = _dot(update, tl.trans(_rows(inverses, own, real, CHUNK, place)), dtype)
    result += _dot(update, tl.trans(_rows(scores, own, real, CHUNK, place)), dtype)
    inside = only_if(writes, real[None, :] & (columns < VALUE)[:, None])
    tl.store(out + own[None, :] * VALUE + columns[:, None], scale * result, mask=inside)
    if PER_KEY:
        added = _dot(update, key.to(tl.float32) * tl.exp(whole - total), dtype)
    else:
        added = _dot(update * tl.exp(whole - total), key, dtype)
    return tl.exp(whole) * state + added


@triton.jit(do_not_specialize=["sequences"])
def prefill(
    v, q, k, decay, out, scores, inverses, states, starts, table, sequences, scale,
    SLOT: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, DELTA: tl.constexpr, PER_KEY: tl.constexpr, SEQUENCES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of values, heads, any)."""
    head, prefills = tl.program_id(1), prefills_of(starts, sequences, SEQUENCES)
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tile = (head * KEY + rows[None, :]) * VALUE + columns[:, None]
    inside = (rows < KEY)[None, :] & (columns < VALUE)[:, None]
    for n in between(tl.program_id(2), tl.sum(prefills), tl.num_programs(2)):
        sequence = nth_prefill(prefills, n)
        start, count = span_of(starts, sequence)
        source = source_of(table, sequence)
        state = tl.load(states + source * SLOT + tile, mask=only_if(source >= 0, inside), other=0)
        done = 0
        for pair in range(PAIRS):
            end, slot = pair_of(table, sequence, pair)
            if end > 0:
                last = (end - 1) // CHUNK * CHUNK
                for first in between(done, last, CHUNK):
                    state = _advance(
                        state, v, q, k, decay, out, scores, inverses, start + first, CHUNK, True,
                        head, columns, scale,
                        HEADS, KEY_HEADS, KEY, VALUE, DELTA, PER_KEY, ROWS, CHUNK,
                    )  # fmt: skip
                done = last
                # On the side: a later pair takes this chunk again, from its start.
                stored = _advance(
                    state, v, q, k, decay, out, scores, inverses, start + last, end - last,
                    end == count, head, columns, scale,
                    HEADS, KEY_HEADS, KEY, VALUE, DELTA, PER_KEY, ROWS, CHUNK,
                )  # fmt: skip
                tl.store(states + slot * SLOT + tile, stored, mask=inside)
