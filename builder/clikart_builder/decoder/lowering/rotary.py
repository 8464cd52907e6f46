"""Rotary embedding as elementwise ops, which TensorRT fuses into their neighbours."""

import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.graph.edit import op

_END = 2**62


def rotate(x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool) -> ir.Value:
    """Turns the first `2 * half` of x `[B, H, S, D]`, with cos and sin `[B or 1, S, half]`.

    Where that is all of it, the rest is an empty slice, which the rewrite later drops.
    """
    cos, sin = op.Unsqueeze(cos, [1]), op.Unsqueeze(sin, [1])
    half = op.Shape(cos, start=-1)
    width = op.Mul(half, 2)
    if interleaved:
        a, b = (op.Slice(x, [start], width, [3], [2]) for start in (0, 1))
    else:
        a, b = op.Slice(x, [0], half, [3]), op.Slice(x, half, width, [3])
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(a, sin), op.Mul(b, cos))]
    if interleaved:
        pairs = op.Concat(*(op.Unsqueeze(part, [4]) for part in parts), axis=4)
        parts = [op.Reshape(pairs, [0, 0, 0, -1])]
    return op.Concat(*parts, op.Slice(x, width, [_END], [3]), axis=3)


def split_heads(x: ir.Value, heads: int) -> ir.Value:
    """`[B, S, H * D]` to `[B, H, S, D]`."""
    return op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def join_heads(x: ir.Value) -> ir.Value:
    """`[B, H, S, D]` to `[B, S, H * D]`."""
    return op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def standard(call: Call) -> list[ir.Value]:
    cos, sin = call[1], call[2]
    if (positions := call.optional(3)) is not None:
        cos, sin = op.Gather(cos, positions), op.Gather(sin, positions)
    return [_rotate_input(call, cos, sin, call.get("num_heads"))]


def contrib(call: Call) -> list[ir.Value]:
    call.require(is_packed_batching=0, scale=1.0)
    positions = call[1]
    if call.rank(1) < 2:  # only the first token's
        length = op.Squeeze(op.Shape(call[0], start=-2, end=-1))
        positions = op.Unsqueeze(op.Add(positions, op.Range(0, length, 1)), [0])
    cos, sin = op.Gather(call[2], positions), op.Gather(call[3], positions)
    return [_rotate_input(call, cos, sin, call.get("num_heads"))]


def multi_axis(call: Call) -> list[ir.Value]:
    """Of text, whose positions are the same on all three axes."""
    call.require(is_packed_batching=0, scale=1.0)
    call.ignore("mrope_section", "mrope_layout")
    positions = op.Gather(call[1], 0)
    cos, sin = op.Gather(call[2], positions), op.Gather(call[3], positions)
    return [_rotate_input(call, cos, sin, call.get("num_heads"))]


def _rotate_input(call: Call, cos: ir.Value, sin: ir.Value, heads: int | None) -> ir.Value:
    call.ignore("rotary_embedding_dim")  # it is twice the tables' width
    x, interleaved = call[0], call.get("interleaved", 0)
    if call.rank(0) == 4:
        return rotate(x, cos, sin, interleaved)
    if heads:
        return join_heads(rotate(split_heads(x, heads), cos, sin, interleaved))
    shape = op.Concat([0, 0, -1], op.Mul(op.Shape(cos, start=-1), 2), axis=0)
    x = op.Transpose(op.Reshape(x, shape), perm=[0, 2, 1, 3])
    return join_heads(rotate(x, cos, sin, interleaved))
