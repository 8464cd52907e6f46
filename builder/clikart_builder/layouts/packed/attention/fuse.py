"""Has attention read its heads from one product, and apply the norms and rotary itself.

That saves a GPU two to four launches in each layer, and the CPU about thirty nodes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    FLOAT,
    ancestors,
    attribute,
    follow,
    make_node,
    name_of,
    op,
    operand,
    reads,
    replace,
    tidy,
)
from clikart_builder.graph.joined import join_weights
from clikart_builder.graph.readers import Reader, readers
from clikart_builder.layouts.packed.attention.heads import (
    Angles,
    HeadProver,
    Heads,
    Unusual,
    rows_of,
    side_by_side,
)
from clikart_builder.layouts.packed.finish import annotate, op_nodes, token_axis
from clikart_plugins.ops import AnyOp, AttentionParams, RotaryAttention
from clikart_plugins.ops.base import DOMAIN
from clikart_plugins.tensorrt.host import plugin_fields


class Fused(NamedTuple):
    model: ir.Model
    ops: tuple[AnyOp, ...]
    ranges: Mapping[str, float]


class _Linear(NamedTuple):
    reader: Reader
    bias: ir.TensorProtocol | None


def fuse_attention(
    model: ir.Model, ops: Sequence[AnyOp], ranges: Mapping[str, float], max_seq_len: int
) -> Fused:
    """A copy of a packed graph with every layer fused that can be, and its calibrated `ranges`."""
    model, ops, ranges = tidy(model), list(ops), dict(ranges)
    linears = _linears(model.graph)
    prover = HeadProver(model, linears.__contains__, max_seq_len)
    nodes, proved, taken = op_nodes(model), dict[int, Heads](), set[ir.Node]()
    for index, (node, params) in enumerate(zip(nodes, ops, strict=True)):
        with suppress(Unusual):
            if type(params) is AttentionParams and not params.latent:
                heads = prover.prove(params, reads(node))
                if taken.isdisjoint(own := {linears[s.value].reader.node for s in heads.sources}):
                    proved[index] = heads
                    taken |= own

    known, products = set(model.graph), {linear.reader.node for linear in linears.values()}
    tables: dict[str, tuple[int, ir.Value]] = {}
    for index, (fused, sources, angles) in proved.items():
        parts, (name,) = [linears[s.value] for s in sources], fused.tensor_names(index, ["qkv"])
        # The type that the range picks must hold the product, and q and k after their norms.
        sizes = [ranges.get(name_of(value), 0.0) for value in reads(nodes[index])]
        for reader, bias in parts:
            added = 0.0 if bias is None else float(abs(bias.numpy()).max())
            sizes.append(ranges.get(name_of(reader.node.outputs[0]), 0.0) + added)
        ranges[name] = max(sizes)
        if (qkv := _one_product(parts, name, ranges)) is None:
            if angles is None and fused.epsilon is None:
                continue
            qkv = side_by_side(sources)
        else:
            _read_from(qkv, [source.value for source in sources])
        inputs = [qkv]
        if angles and isinstance(fused, RotaryAttention):
            if angles.digest not in tables:
                tables[angles.digest] = len(tables), _angles(angles)
            number, table = tables[angles.digest]
            fused, inputs = dataclasses.replace(fused, table=number), [qkv, table]
        ops[index] = fused
        fields = {key: value.tolist() for key, value in plugin_fields(index, fused).items()}
        call = make_node(fused.op_type, *inputs, domain=DOMAIN, **fields)
        names = fused.tensor_names(index, (*fused.inputs, *fused.outputs))
        for value, own_name in zip((*inputs, *call.outputs), names, strict=True):
            value.name, value.dtype = own_name, FLOAT
        (old,), (new,) = nodes[index].outputs, call.outputs
        ranges[name_of(new)] = ranges.get(name_of(old), 0.0)
        _put_flat(old, new, products)
    if not any(node not in known for node in ancestors(model.graph.outputs)):
        return Fused(model, tuple(ops), ranges)

    # Ranges go by name, and a new value that is named after its node could take an old one's.
    for number, node in enumerate(ancestors(model.graph.outputs)):
        if node not in known and node.outputs[0].name == node.op_type:
            node.outputs[0].name = f"fused.{number}"
    model = tidy(model)
    annotate(model)
    return Fused(model, tuple(ops), ranges)


def _linears(graph: ir.Graph) -> dict[ir.Value, _Linear]:
    """The results of products with a weight, with their bias if they have one."""
    found = {}
    for reader in readers(graph):
        node, result = reader.node, reader.node.outputs[0]
        if reader.is_lookup or reader.value.dtype != FLOAT or not _is_token_rows(operand(node, 0)):
            continue
        if attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1:
            continue
        biases, users = reads(node)[2:], result.consumers()
        if not biases and len(users) == 1 and users[0].op_type == "Add":
            added = [value for value in reads(users[0]) if value is not result]
            if added and _is_bias(added[0], result):
                biases, result = added, users[0].outputs[0]
        if all(_is_bias(bias, result) for bias in biases):
            found[result] = _Linear(reader, biases[0].const_value if biases else None)
    return found


def _is_token_rows(x: ir.Value) -> bool:
    """Whether it is `[T, K]` but for axes of 1."""
    return token_axis(x) is not None and (rows := rows_of(x)).width == rows.shape[-1]


def _is_bias(value: ir.Value, result: ir.Value) -> bool:
    tensor, columns = value.const_value, rows_of(result).width
    return tensor is not None and tensor.size == columns and tensor.shape[-1] == columns


def _one_product(parts: list[_Linear], name: str, ranges: dict[str, float]) -> ir.Value | None:
    """`[T, width]`, if they have one input and their weights can be joined."""
    inputs = [operand(part.reader.node, 0) for part in parts]
    roots = set(map(_before_reshapes, inputs))
    if len(roots) > 1 or (weight := join_weights([part.reader for part in parts])) is None:
        return None
    x = op.Reshape(roots.pop(), [-1, rows_of(inputs[0]).width])
    x.name = f"{name}.input"
    ranges[x.name] = ranges.get(name_of(inputs[0]), 0.0)
    transposed = parts[0].reader.transposed
    if all(part.bias is None for part in parts):
        return op.MatMul(x, weight) if transposed else op.Gemm(x, weight, transB=1)
    biases = [
        np.zeros(rows_of(reader.node.outputs[0]).width) if bias is None else bias.numpy().ravel()
        for reader, bias in parts
    ]
    return op.Gemm(x, weight, np.concatenate(biases), transB=int(not transposed))


def _before_reshapes(x: ir.Value) -> ir.Value:
    while (node := x.producer()) and node.op_type == "Reshape" and _is_token_rows(operand(node, 0)):
        x = operand(node, 0)
    return x


def _read_from(qkv: ir.Value, sources: list[ir.Value]) -> None:
    """For the products' other readers, such as a gate whose columns lie between the queries."""
    first = 0
    for rows in map(rows_of, sources):
        part = op.Reshape(op.Slice(qkv, [first], [first := first + rows.width], [1]), rows.shape)
        part.name, part.type, part.shape = rows.value.name, rows.value.type, rows.value.shape
        replace(rows.value, part)


def _put_flat(old: ir.Value, flat: ir.Value, products: set[ir.Node]) -> None:
    """Puts `flat` `[T, heads * D]` for `old` `[T, heads, D]`. Products that get it whole and in
    order read it directly, since TensorRT would copy it to reshape it for an int4 one."""
    whole = rows_of(old)
    order = np.arange(2 * whole.width).reshape(2, *whole.shape[1:])
    forms = {old: order}
    for node, slot in list(follow(old, lambda node: node.op_type in ("Reshape", "Transpose"))):
        x, result = forms.get(operand(node, 0)), node.outputs[0]
        if x is None or slot or token_axis(result) is None:
            continue
        if node.op_type == "Transpose":
            forms[result] = x.transpose(attribute(node, "perm"))
        elif node.op_type == "Reshape":
            forms[result] = x.reshape(rows_of(result).shape)
        elif node in products and np.array_equal(x.reshape(-1, x.shape[-1]), order.reshape(2, -1)):
            inputs, kept = [flat, *node.inputs[1:]], list(node.attributes.values())
            product = ir.Node("", node.op_type, inputs, kept).outputs[0]
            shaped = op.Reshape(product, rows_of(result).shape)
            product.name, shaped.type, shaped.shape = result.name, result.type, result.shape
            replace(result, shaped)
    replace(old, op.Reshape(flat, whole.shape))


def _angles(angles: Angles) -> ir.Value:
    picked = op.Gather(side_by_side(angles.tables), abs(angles.columns) - 1, axis=1)
    signs = np.sign(angles.columns, dtype=np.float32)
    return op.Mul(picked, signs) if (signs < 0).any() else picked
