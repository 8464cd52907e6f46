"""Linear attention for a few tokens, from slot to slot, as Numba's loops."""

import numpy as np

from clikart_plugins.loops import compiled, inlined

F32 = np.float32


@inlined
def _token(state, v, q, k, factors, beta, delta, update, out):
    """Advances one head's `state` `[key_dim, value_dim]` in place."""
    width = len(v)
    for j in range(width):
        update[j], out[j] = v[j], 0
    if delta:
        for i in range(len(k)):
            row, weight = state[i], k[i] * factors[i]
            for j in range(width):
                update[j] -= weight * row[j]
        for j in range(width):
            update[j] *= beta
    for i in range(len(k)):
        row, factor, key, query = state[i], factors[i], k[i], q[i]
        for j in range(width):
            value = factor * row[j] + key * update[j]
            row[j] = value
            out[j] += query * value


@compiled
def attend(part, parts, runs, states, slot_size, v, q, k, factors, beta, out, delta, scale):
    """Each of `runs` `[B, 4]` has its first token, its count, a slot or -1, and the slot to write.
    `states` is flat. The others are `[T, heads or key_heads, size]`."""
    heads, key_dim, value_dim = v.shape[1], k.shape[2], v.shape[2]
    size, update, own = key_dim * value_dim, np.empty(value_dim, F32), np.empty(key_dim, F32)
    total = len(runs) * heads
    for index in range(total * part // parts, total * (part + 1) // parts):
        (first, count, source, target), head = runs[index // heads], index % heads
        flat, shared = states[target * slot_size + head * size :][:size], head * k.shape[1] // heads
        if source < 0:
            flat[:] = 0
        else:
            before = states[source * slot_size + head * size :][:size]
            for i in range(size):
                flat[i] = before[i]
        state = flat.reshape(key_dim, value_dim)
        for t in range(first, first + count):
            for i in range(key_dim):
                own[i] = factors[t, head, i if factors.shape[2] > 1 else 0]
            result, rate = out[t, head], beta[t, head, 0]
            _token(state, v[t, head], q[t, shared], k[t, shared], own, rate, delta, update, result)
            for j in range(value_dim):
                result[j] *= scale
