"""Keeps weights as they are stored, and has the graph convert them as it runs."""

from functools import partial

import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, attribute, constant, op, operand, replace, tidy
from clikart_builder.graph.quantized import Dequantized
from clikart_builder.graph.weights import BLOCK, Retyped, Rows, Transposed

_SMALL = 1 << 12
"""Values. Smaller weights are not worth a node."""
WRITTEN_BLOCK = 1 << 26
"""Values. A written graph splits only larger products, such as an 8B model's vocabulary."""


def widened_in_graph(model: ir.Model) -> ir.Model:
    """A copy in which a float32 weight that is stored in 16 bits stays so, under a Cast."""
    model = tidy(model)
    for value in list(model.graph.initializers.values()):
        tensor = value.const_value
        if isinstance(tensor, Retyped) and tensor.nbytes > max(tensor.stored.nbytes, 4 * _SMALL):
            stored = constant(tensor.stored)
            stored.name = value.name
            _convert_at_readers(value, stored, [tensor.dtype], flipped=False, written=True)
    return tidy(model)


def convert_in_graph(model: ir.Model) -> None:
    """Edits a graph for onnxruntime, so that no large weight is ever converted whole.

    A product widens a block of its weight at a time, which then stays in the processor's cache.
    """
    for value in list(model.graph.initializers.values()):
        tensor, types, flipped = value.const_value, list[ir.DataType](), False
        if tensor is None or tensor.size <= _SMALL:
            continue
        while isinstance(tensor, Retyped | Transposed):
            if isinstance(tensor, Retyped):
                types.insert(0, tensor.dtype)
            flipped ^= isinstance(tensor, Transposed)
            tensor = tensor.stored
        if isinstance(tensor, Dequantized) and tensor.transposed and len(tensor.shape) == 2:
            tensor, flipped = Dequantized(tensor.weight), not flipped
        for node in value.consumers():
            if node.op_type == "Cast" and attribute(node, "to") == value.dtype:
                replace(node.outputs[0], value)
        if types or flipped:
            _convert_at_readers(value, constant(tensor), types, flipped=flipped, written=False)


def _convert_at_readers(
    value: ir.Value, stored: ir.Value, types: list[ir.DataType], *, flipped: bool, written: bool
) -> None:
    """`value` is `stored`, cast to each of `types` in turn, and transposed if `flipped`."""

    def cast(part: ir.Value) -> ir.Value:
        now = stored.dtype
        for dtype in types:
            if dtype == now:
                continue
            # Casts to and from float32 are several times faster than those between other types.
            part = op.Cast(part, to=FLOAT) if FLOAT not in (now, dtype) else part
            part, now = op.Cast(part, to=dtype), dtype
        return part

    whole = op.Transpose(cast(stored), perm=[1, 0]) if flipped else cast(stored)
    matrix = value.dtype == FLOAT and len(stored.shape or ()) == 2
    for node, slot in list(value.uses()):
        result, inner = node.outputs[0], node.graph is not value.graph
        plain_gemm = node.op_type == "Gemm" and len(node.inputs) == 2
        plain_gemm &= node.attributes.keys() <= {"transB"}
        if not inner and (node.op_type, slot, flipped) == ("Gather", 0, False):
            new = cast(op.Gather(stored, operand(node, 1), axis=attribute(node, "axis", 0)))
        elif not inner and matrix and slot == 1 and (node.op_type == "MatMul" or plain_gemm):
            by_row = flipped ^ bool(attribute(node, "transB"))
            product = partial(getattr(op, node.op_type), **({"transB": 1} if by_row else {}))
            if flipped:
                product = partial(op.FusedMatMul, transB=int(by_row), domain="com.microsoft")
            parts = [
                product(operand(node, 0), cast(part))
                for part in _blocks(stored, 0 if by_row else 1, written)
            ]
            new = op.Concat(*parts, axis=-1) if parts[1:] else parts[0]
        else:
            node.replace_input_with(slot, whole)
            continue
        new.name, new.type, new.shape = result.name, result.type, result.shape
        replace(result, new)


def _blocks(matrix: ir.Value, axis: int, written: bool) -> list[ir.Value]:
    assert matrix.shape is not None
    sizes, block = matrix.shape.numpy(), WRITTEN_BLOCK if written else BLOCK
    if (step := max(1, block // sizes[1 - axis])) >= sizes[axis]:
        return [matrix]
    starts, tensor = range(0, sizes[axis], step), matrix.const_value
    # To fold a Slice when it loads a graph, onnxruntime would copy the whole matrix for each.
    if written and tensor is not None and axis == 0:
        return [constant(Rows(tensor, at, at + step)) for at in starts]
    if written and isinstance(tensor, Transposed):
        return [constant(Transposed(Rows(tensor.stored, at, at + step))) for at in starts]
    return [op.Slice(matrix, [at], [at + step], [axis]) for at in starts]
