"""The three fused attention operators, written out as two products around a softmax."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.decoder.lowering.dense import add_optional
from clikart_builder.decoder.lowering.rotary import join_heads, rotate, split_heads
from clikart_builder.graph.edit import BOOL, FLOAT, INT64, make_node, op

_HIDDEN = np.finfo(np.float32).min


def standard(call: Call) -> list[ir.Value]:
    """ONNX `Attention`."""
    call.ignore("qk_matmul_output_mode", "softmax_precision")
    heads, kv_heads = call.get("q_num_heads"), call.get("kv_num_heads")
    q, k, v = call[0], call[1], call[2]
    if flat := call.rank(0) == 3:
        q, k, v = split_heads(q, heads), split_heads(k, kv_heads), split_heads(v, kv_heads)
    past = call.optional(4)
    k, v = _append(past, k), _append(call.optional(5), v)
    seen, bias, columns = [], None, _indices(k)
    first = _length(past) if past is not None else 0
    if (real := call.optional(6)) is not None:
        real = op.Reshape(real, [-1, 1, 1, 1])
        seen.append(op.Less(columns, real))
        first = op.Sub(real, _length(q))
    rows = op.Add(op.Unsqueeze(_indices(q), [1]), first)
    if call.get("is_causal"):
        seen.append(op.LessOrEqual(columns, rows))
    if (right := call.get("right_window_size", -1)) >= 0:
        seen.append(op.LessOrEqual(columns, op.Add(rows, right)))
    if (left := call.get("left_window_size", -1)) >= 0:
        seen.append(op.GreaterOrEqual(columns, op.Sub(rows, left)))
    if (mask := call.optional(3)) is not None:
        call.rank(3)  # also finds its type
        if mask.dtype == BOOL:
            seen.append(mask)
        else:
            bias = op.Cast(mask, to=FLOAT)
    out = _attend(q, k, v, call.get("scale"), seen, bias, softcap=call.get("softcap"))
    return [join_heads(out) if flat else out, k, v]


def group_query(call: Call) -> list[ir.Value]:
    """onnxruntime's `GroupQueryAttention`, with the whole past in an exact-size tensor."""
    call.require(causal=1, k_quant_type="NONE", v_quant_type="NONE")
    call.ignore(6, "sliding_window_cache", "qk_output", "kv_cache_bit_width")
    heads, kv_heads = call.get("num_heads"), call.get("kv_num_heads")
    if call.optional(1) is None:
        packed = split_heads(call[0], heads + 2 * kv_heads)
        q, k, v = make_node("Split", packed, [heads, kv_heads, kv_heads], axis=1, outputs=3).outputs
    else:
        q, k, v = (split_heads(call[i], n) for i, n in enumerate((heads, kv_heads, kv_heads)))
    epsilon = call.get("qk_norm_epsilon", 1e-6)
    q_epsilon, k_epsilon = call.get("q_norm_epsilon", epsilon), call.get("k_norm_epsilon", epsilon)
    if call.optional(14) is not None:
        q = op.RMSNormalization(q, call[14], axis=-1, epsilon=q_epsilon)
        k = op.RMSNormalization(k, call[15], axis=-1, epsilon=k_epsilon)
    real = op.Reshape(op.Add(op.Cast(call[5], to=INT64), 1), [-1, 1])
    call.ignore(7, 8, 9, "rotary_interleaved")
    if call.get("do_rotary"):
        positions = call.optional(9) or op.Add(op.Sub(real, _length(q)), _indices(q))
        cos, sin = op.Gather(call[7], positions), op.Gather(call[8], positions)
        q, k = (rotate(x, cos, sin, call.get("rotary_interleaved", 0)) for x in (q, k))
    k, v = _append(call.optional(3), k), _append(call.optional(4), v)
    columns, rows = _indices(k), _last_rows(q, k)
    # A short sequence of a batch is padded on the left.
    padding = op.Unsqueeze(op.Sub(_length(k), real), [2, 3])
    seen = [op.LessOrEqual(columns, rows), op.GreaterOrEqual(columns, padding)]
    if (window := call.get("local_window_size", -1)) > 0:
        seen.append(op.Greater(columns, op.Sub(rows, window)))
    sinks = call.optional(11)
    if call.get("smooth_softmax") == 1 and sinks is None:
        sinks = op.Identity(np.zeros(heads))
    out = _attend(q, k, v, call.get("scale"), seen, call.optional(10), call.get("softcap"), sinks)
    return [join_heads(out), k, v]


def multi_head(call: Call) -> list[ir.Value]:
    """onnxruntime's `MultiHeadAttention`."""
    call.ignore("mask_filter_value")
    heads, bias = call.get("num_heads"), call.optional(3)
    parts = [call[0]]
    if call.rank(0) == 5 or call.rank(1) == 5:  # `[B, S, H, 3, D]`, or `[B, S, H, 2, D]` after q
        packed, parts = (call[0], []) if call.rank(0) == 5 else (call[1], parts)
        slices = (op.Gather(packed, index, axis=3) for index in range(3 - len(parts)))
        parts += [op.Reshape(part, [0, 0, -1]) for part in slices]
    elif call.rank(1) == 3:
        parts += [call[1], call[2]]
    biases = make_node("Split", bias, num_outputs=3, outputs=3).outputs if bias else [None] * 3
    parts = [split_heads(add_optional(x, b), heads) for x, b in zip(parts, biases, strict=False)]
    # Cross-attention's keys and values come already split into heads.
    q, k, v = parts if len(parts) == 3 else (parts[0], call[1], call[2])
    k, v = _append(call.optional(6), k), _append(call.optional(7), v)
    seen = [op.LessOrEqual(_indices(k), _last_rows(q, k))] if call.get("unidirectional") else []
    if (mask := call.optional(4)) is not None:
        if call.rank(4) == 1:  # each sequence's length
            seen.append(op.Less(_indices(k), op.Unsqueeze(op.Cast(mask, to=INT64), [1, 2, 3])))
        else:
            seen.append(op.Unsqueeze(op.Cast(mask, to=BOOL), [1, 2][: 4 - call.rank(4)]))
    return [join_heads(_attend(q, k, v, call.get("scale"), seen, call.optional(5))), k, v]


def _attend(
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    scale: float | None,
    seen: Sequence[ir.Value],
    bias: ir.Value | None,
    softcap: float | None = None,
    sinks: ir.Value | None = None,
) -> ir.Value:
    """q is `[B, H, S, D]`, and k and v `[B, Hkv, total, D]`. A key counts where all of `seen`."""
    factor = scale or op.Reciprocal(op.Sqrt(op.Cast(op.Shape(q, start=3), to=FLOAT)))
    scores = op.Mul(op.MatMul(q, op.Transpose(_repeat(k, q), perm=[0, 1, 3, 2])), factor)
    if softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    scores = add_optional(scores, bias)
    for condition in seen:
        scores = op.Where(condition, scores, _HIDDEN)
    if sinks is None:
        return op.MatMul(op.Softmax(scores, axis=-1), _repeat(v, q))
    shape = op.Concat(op.Shape(q, end=3), [1], axis=0)
    scores = op.Concat(scores, op.Expand(op.Reshape(sinks, [-1, 1, 1]), shape), axis=3)
    return op.MatMul(op.Slice(op.Softmax(scores, axis=-1), [0], [-1], [3]), _repeat(v, q))


def _repeat(x: ir.Value, q: ir.Value) -> ir.Value:
    """Gives each query head its KV head."""
    heads = op.Shape(q, start=1, end=2)
    copies = op.Concat([1, 1], op.Div(heads, op.Shape(x, start=1, end=2)), [1, 1], axis=0)
    shape = op.Concat(op.Shape(x, end=1), heads, op.Shape(x, start=2), axis=0)
    return op.Reshape(op.Expand(op.Unsqueeze(x, [2]), copies), shape)


def _append(past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else op.Concat(past, new, axis=2)


def _length(x: ir.Value) -> ir.Value:
    return op.Squeeze(op.Shape(x, start=2, end=3))


def _indices(x: ir.Value) -> ir.Value:
    return op.Range(0, _length(x), 1)


def _last_rows(q: ir.Value, k: ir.Value) -> ir.Value:
    """`[S, 1]`: each query's own column, when the queries are the last keys."""
    return op.Unsqueeze(op.Add(_indices(q), op.Sub(_length(k), _length(q))), [1])
