"""Attention over a float32 cache where it lies, with the norms and rotary, as Numba's loops."""

from typing import NamedTuple

import numpy as np

from clikart_plugins.loops import compiled, inlined, pasted, prefetch

F32 = np.float32
AHEAD = 32
"""Keys. Pages lie anywhere, so the processor cannot tell by itself which come next."""
QUERIES = 24
"""They meet four keys at a time, and all stay in the first-level cache."""


class Layer(NamedTuple):
    """An op's parameters. A feature that it lacks is zero or empty."""

    keys: np.ndarray
    """`[rows, stored_dim]`, like `values`."""
    values: np.ndarray
    strides: tuple[int, int, int]
    """In rows: of a page, a KV head and a key."""
    page_size: int
    kv_heads: int
    group: int
    """The query heads of one KV head."""
    columns: tuple[int, ...]
    """`q_columns`, `k_columns` and `v_columns` of a `FusedAttention`, end to end."""
    causal: bool
    window: int
    chunked: bool
    scale: float
    softcap: float
    slopes: np.ndarray
    sinks: np.ndarray
    norms: np.ndarray
    """`[2, head_dim]`, for q and k."""
    epsilon: float
    interleaved: bool


class Sequences(NamedTuple):
    starts: np.ndarray
    totals: np.ndarray
    offsets: np.ndarray
    pages: np.ndarray


@inlined
def _row(layer, pages, head, key):
    page, within = divmod(key, layer.page_size)
    return pages[page] * layer.strides[0] + head * layer.strides[1] + within * layer.strides[2]


@compiled
def _load_head(source, norm, epsilon, angles, interleaved, head):
    """Copies the start of `source`, normalizes it and turns it."""
    for d in range(len(head)):
        head[d] = source[d]
    if len(norm):
        squares = F32(0)
        for d in range(len(head)):
            squares += head[d] * head[d]
        factor = F32(1 / np.sqrt(squares / len(head) + epsilon))
        for d in range(len(head)):
            head[d] *= factor * norm[d]
    pairs = len(angles) // 2
    sines, second = angles[pairs:], head[pairs:]
    if interleaved:
        for i in range(pairs):
            a, b, cos, sin = head[2 * i], head[2 * i + 1], angles[i], sines[i]
            head[2 * i], head[2 * i + 1] = a * cos - b * sin, b * cos + a * sin
    else:
        for i in range(pairs):
            a, b, cos, sin = head[i], second[i], angles[i], sines[i]
            head[i], second[i] = a * cos - b * sin, b * cos + a * sin


@compiled
def append(part, parts, layer, step, k, v, angles):
    """k, v and `angles` have a row for each token."""
    k_first, k_step, v_first, v_step = layer.columns[3:]
    for b in range(part, len(step.totals), parts):
        for token in range(step.starts[b], step.starts[b + 1]):
            key = step.totals[b] - step.starts[b + 1] + token
            for head in range(layer.kv_heads):
                row, turn = _row(layer, step.pages[b], head, key), angles[token]
                new, norm = k[token, k_first + head * k_step :], layer.norms[1]
                _load_head(new, norm, layer.epsilon, turn, layer.interleaved, layer.keys[row])
                new = v[token, v_first + head * v_step :]
                _load_head(new, norm[:0], 0.0, turn[:0], False, layer.values[row])


@inlined
def _prefetch(table, rows, first, size):
    for j in range(first, min(first + 4, len(rows))):
        for n in range(0, size, 16):
            prefetch(table.ctypes.data + np.uint64(4) * (rows[j] * np.uint64(size) + np.uint64(n)))


@inlined
def _products(queries, table, rows, scores, size):
    """Adds `queries @ table[rows].T` to the scores."""
    for j in range(len(rows) // 4):
        a, b, c, d = rows[4 * j], rows[4 * j + 1], rows[4 * j + 2], rows[4 * j + 3]
        _prefetch(table, rows, 4 * j + AHEAD, size)
        for i in range(len(queries)):
            sa = sb = sc = sd = F32(0)
            for n in range(size):
                x = queries[i, n]
                sa += x * table[a, n]
                sb += x * table[b, n]
                sc += x * table[c, n]
                sd += x * table[d, n]
            scores[i, 4 * j] += sa
            scores[i, 4 * j + 1] += sb
            scores[i, 4 * j + 2] += sc
            scores[i, 4 * j + 3] += sd


@inlined
def _sums(weights, table, rows, sums, size):
    """Adds `weights @ table[rows]` to the sums."""
    for j in range(len(rows) // 4):
        a, b, c, d = rows[4 * j], rows[4 * j + 1], rows[4 * j + 2], rows[4 * j + 3]
        _prefetch(table, rows, 4 * j + AHEAD, size)
        for i in range(len(sums)):
            wa, wb = weights[i, 4 * j], weights[i, 4 * j + 1]
            wc, wd = weights[i, 4 * j + 2], weights[i, 4 * j + 3]
            for n in range(size):
                sums[i, n] += (
                    wa * table[a, n] + wb * table[b, n] + wc * table[c, n] + wd * table[d, n]
                )


@inlined
def _exp(x):
    """Of x <= 0, to float32's precision. The library's would be called for one value at a time."""
    bounded = F32(-87) if x < -87 else x
    power = np.floor(bounded * F32(1 / np.log(2)) + F32(0.5))
    r = bounded - power * F32(np.log(2))
    series = F32(1 / 24) + r * (F32(1 / 120) + r * F32(1 / 720))
    series = F32(1) + r * (F32(1) + r * (F32(1 / 2) + r * (F32(1 / 6) + r * series)))
    return F32(0) if x < -87 else series * np.int32((np.int32(power) + 127) << 23).view(F32)


@compiled
def _softmax(scores, low, high, softcap, slope, sink):
    """In place, over the keys `low` to `high`, but for the factor that it returns."""
    if softcap:
        for j in range(len(scores)):
            scores[j] = softcap * np.tanh(scores[j] / softcap)
    if slope:
        for j in range(len(scores)):
            scores[j] += slope * (j + 1 - high)
    for j in range(len(scores)):
        scores[j] = scores[j] if low <= j < high else F32(-np.inf)
    # A maximum of integers becomes vector code, and these are in the order of their floats.
    bits, most = scores.view(np.int32), np.int32(-(2**31))
    for j in range(len(bits)):
        most = max(most, np.int32(bits[j] ^ (bits[j] >> 31 & 0x7FFFFFFF)))
    peak = max(sink, np.int32(most ^ (most >> 31 & 0x7FFFFFFF)).view(F32))
    total = _exp(sink - peak)
    for j in range(len(scores)):
        scores[j] = _exp(scores[j] - peak)
        total += scores[j]
    return F32(1) / total


@inlined
def _first_seen(layer, own, offset):
    if layer.chunked:
        return max(0, own - (own + offset) % layer.window)
    return max(0, own + 1 - layer.window) if layer.window else 0


@pasted
def _attend_tile(layer, step, b, head, start, stop, q, angles, out):
    """The tokens `start` to `stop` of sequence b, with all queries of one KV head."""
    size, group, total, offset = layer.keys.shape[1], layer.group, step.totals[b], step.offsets[b]
    halves, count = out.shape[2] // size, (stop - start) * group  # Only a latent has two.
    shift = total - step.starts[b + 1]
    first = _first_seen(layer, start + shift, offset)
    end = stop + shift if layer.causal else total
    # The last key fills them up to fours, with no weight. No other row is read.
    rows = np.empty((end - first + 3) // 4 * 4, np.uint64)
    key = first
    while key < end:
        row, run = _row(layer, step.pages[b], head, key), layer.page_size - key % layer.page_size
        run = rows[key - first : min(key + run, end) - first]
        for j in range(len(run)):
            run[j] = row + j * layer.strides[2]
        key += len(run)
    for j in range(end - first, len(rows)):
        rows[j] = rows[j - 1]

    for j in range(0, AHEAD, 4):
        _prefetch(layer.keys, rows, j, size)
    queries, one = np.empty((halves, count, size), F32), np.empty(out.shape[2], F32)
    for i in range(count):
        token, column = start + i // group, head * layer.columns[1] + i % group * layer.columns[2]
        source = q[token, layer.columns[0] + column :]
        _load_head(source, layer.norms[0], layer.epsilon, angles[token], layer.interleaved, one)
        for half in range(halves):
            source = one[half * size :]
            for n in range(size):
                queries[half, i, n] = source[n] * F32(layer.scale)
    scores = np.zeros((count, (len(rows) + 15) // 16 * 16), F32)
    for half in range(halves):
        table = layer.values if half else layer.keys
        if size == 64:
            _products(queries[half], table, rows, scores, 64)
        elif size == 128:
            _products(queries[half], table, rows, scores, 128)
        else:
            _products(queries[half], table, rows, scores, size)

    for j in range(0, AHEAD, 4):
        _prefetch(layer.values, rows, j, size)
    factors = np.empty(count, F32)
    for i in range(count):
        own, h = start + i // group + shift if layer.causal else total - 1, head * group + i % group
        low, high = _first_seen(layer, own, offset) - first, own + 1 - first
        factors[i] = _softmax(
            scores[i], low, high, F32(layer.softcap), layer.slopes[h], layer.sinks[h]
        )

    for half in range(halves):
        table, sums = (
            layer.values if half == halves - 1 else layer.keys,
            np.zeros((count, size), F32),
        )
        if size == 64:
            _sums(scores, table, rows, sums, 64)
        elif size == 128:
            _sums(scores, table, rows, sums, 128)
        else:
            _sums(scores, table, rows, sums, size)
        for i in range(count):
            result = out[start + i // group, head * group + i % group, half * size :]
            for n in range(size):
                result[n] = sums[i, n] * factors[i]


@compiled
def attend(part, parts, layer, step, q, k, v, angles, out):
    """q and `angles` have a row for each token. `out` is `[T, heads, head_dim]`.

    A lone part first appends k and v, unless they are empty. That saves a small step a call.
    """
    if len(k):
        append(part, parts, layer, step, k, v, angles)
    tokens, tile = max(1, QUERIES // layer.group), 0
    # A page's heads lie side by side, and are read faster in one go.
    together = layer.kv_heads if len(step.totals) >= parts else 1
    for b in range(len(step.totals)):
        end = np.int64(step.starts[b + 1])
        for head in range(layer.kv_heads):
            for start in range(step.starts[b], end, tokens):
                if tile // together % parts == part:
                    _attend_tile(
                        layer, step, b, head, start, min(start + tokens, end), q, angles, out
                    )
                tile += 1
