"""The experts' products as Numba's loops. Weights are widened four rows at a time."""

from typing import NamedTuple

import numpy as np

from clikart_plugins.loops import compiled, inlined, prefetch

F32, I32 = np.float32, np.int32
TYPES = ("float32", "bfloat16", "float16", "fp8", "e8m0", "int8", "int4", "fp4")
FLOAT32, BFLOAT16, FLOAT16, FP8, E8M0, INT8, INT4, FP4 = range(len(TYPES))
ROWS = 128
"""Of a matrix, for one thread."""


class Stack(NamedTuple):
    """The weights of a `Matrices` as uint8 `[experts, rows, bytes]`, empty where it has none."""

    values: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    factors: np.ndarray
    """`[experts]` float32"""
    value_type: int
    scale_type: int
    block: tuple[int, int]


@inlined
def _from_bits(bits):
    return I32(bits).view(F32)


@inlined
def _small_float(code, exponent, mantissa):
    """A finite one, with so many bits. No step makes a subnormal, which would be slow."""
    size, bias = I32(code & (1 << exponent + mantissa) - 1), (1 << exponent - 1) - 1
    normal = _from_bits((size << 23 - mantissa) + (127 - bias << 23))
    value = (
        F32(size) * _from_bits(128 - bias - mantissa << 23) if size < I32(1 << mantissa) else normal
    )
    return _from_bits(F32(value).view(I32) | I32(code << 31 - exponent - mantissa & 1 << 31))


@inlined
def _fp4(code):
    """Of the low four bits. Its sizes are 0.5 apart up to 2, then 1 apart up to 4, and then 2."""
    n = F32(I32(code & 7))
    size = max(n * F32(0.5), n - F32(2), n + n - F32(8))
    return -size if code & 8 else size


@compiled
def _widen(kind, raw, out):
    if kind == FLOAT32:
        singles = raw.view(F32)
        for i in range(len(singles)):
            out[i] = singles[i]
    elif kind == BFLOAT16:
        halves = raw.view(np.uint16)
        for i in range(len(halves)):
            out[i] = _from_bits(halves[i] << 16)
    elif kind == FLOAT16:
        halves = raw.view(np.uint16)
        for i in range(len(halves)):
            out[i] = _small_float(I32(halves[i]), 5, 10)
    elif kind == FP8:
        for i in range(len(raw)):
            out[i] = _small_float(I32(raw[i]), 4, 3)
    elif kind == E8M0:
        for i in range(len(raw)):
            out[i] = _from_bits(raw[i] << 23)
    elif kind == INT8:
        for i in range(len(raw)):
            out[i] = np.int8(raw[i])
    elif kind == INT4:
        for i in range(len(raw)):
            out[2 * i], out[2 * i + 1] = np.int8(raw[i] << 4) >> 4, np.int8(raw[i]) >> 4
    else:
        for i in range(len(raw)):
            out[2 * i], out[2 * i + 1] = _fp4(raw[i]), _fp4(raw[i] >> 4)


@compiled
def _scale(row, zeros, scales, size):
    for block in range(len(scales)):
        zero, scale = zeros[block], scales[block]
        for i in range(size):
            at = np.uint64(block * size + i)
            row[at] = (row[at] - zero) * scale


@inlined
def _prefetch(matrix, row):
    """Past the matrix's end, it does nothing."""
    for at in range(0, matrix.strides[0], 64):
        prefetch(np.int64(matrix.ctypes.data) + row * matrix.strides[0] + at)


@inlined
def _column(weights, rows, k):
    """uint16 stands for bfloat16."""
    a, b, c, d = weights[rows[0], k], weights[rows[1], k], weights[rows[2], k], weights[rows[3], k]
    if isinstance(a, np.uint16):
        return _from_bits(a << 16), _from_bits(b << 16), _from_bits(c << 16), _from_bits(d << 16)
    return a, b, c, d


@inlined
def _add(sums, x, w):
    return sums[0] + x * w[0], sums[1] + x * w[1], sums[2] + x * w[2], sums[3] + x * w[3]


@compiled
def _multiply(weights, x, factor, out, first):
    """`x @ weights.T`, into the columns of `out` from `first` on. Four rows by four at a time."""
    zero, last = (F32(0), F32(0), F32(0), F32(0)), len(weights) - 1
    apart = last // 4 + 1  # Four long streams, which the processor reads ahead.
    for row in range(apart):
        rows = row, min(row + apart, last), min(row + 2 * apart, last), min(row + 3 * apart, last)
        for t in range(0, len(x) - 3, 4):
            if apart > 1:  # The next rows arrive meanwhile.
                for n in range(t // 4, 4, len(x) // 4):
                    _prefetch(weights, rows[n] + 1)
            p = q = r = s = zero
            for k in range(x.shape[1]):
                w = _column(weights, rows, k)
                p, q = _add(p, x[t, k], w), _add(q, x[t + 1, k], w)
                r, s = _add(r, x[t + 2, k], w), _add(s, x[t + 3, k], w)
            for n in range(4):
                at = first + rows[n]
                out[t, at], out[t + 1, at] = p[n] * factor, q[n] * factor
                out[t + 2, at], out[t + 3, at] = r[n] * factor, s[n] * factor
        for t in range(len(x) // 4 * 4, len(x)):
            p = zero
            for k in range(x.shape[1]):
                p = _add(p, x[t, k], _column(weights, rows, k))
            for n in range(4):
                out[t, first + rows[n]] = p[n] * factor


@compiled
def product(part, parts, stack, experts, starts, inputs, outputs):
    """`experts[i]` takes the rows `starts[i]` to `starts[i + 1]` of the inputs."""
    rows, (height, size), item = outputs.shape[1], stack.block, 0
    blocks = -(-inputs.shape[1] // size) if len(stack.scales) else 0
    width = -(-max(blocks * size, inputs.shape[1]) // 16) * 16
    room = np.zeros(4 * width + 16, F32)  # Rows start on cache lines.
    wide = room[-np.int64(room.ctypes.data) % 64 // 4 :][: 4 * width].reshape(4, width)
    zeros, scales = np.zeros(blocks, F32), np.zeros(blocks, F32)
    for i, expert in enumerate(experts):
        x, out = inputs[starts[i] : starts[i + 1]], outputs[starts[i] : starts[i + 1]]
        values, factor = stack.values[expert], stack.factors[expert]
        for top in range(0, rows, ROWS):
            item += 1
            if item % parts != part:
                continue
            if stack.value_type == FLOAT32:
                _multiply(values[top : top + ROWS].view(F32), x, factor, out, top)
            elif stack.value_type == BFLOAT16:
                _multiply(values[top : top + ROWS].view(np.uint16), x, factor, out, top)
            else:
                for row in range(top, min(top + ROWS, rows)):
                    _prefetch(values, row + 4)
                    _widen(stack.value_type, values[row], wide[row % 4])
                    if len(stack.zeros):
                        _widen(FLOAT16, stack.zeros[expert, row // height], zeros)
                    if blocks:
                        _widen(stack.scale_type, stack.scales[expert, row // height], scales)
                        _scale(wide[row % 4], zeros, scales, size)
                    if row % 4 == 3 or row + 1 == rows:
                        _multiply(wide[: row % 4 + 1], x, factor, out, row - row % 4)
