"""Reads Q/DQ and dynamically quantized files as quantized weights among float activations.

Rounded activations cannot be compared tightly, since the least difference tips a value to the next
step. So the oracle is the dequantized model. A product notes how its input was quantized, and a
backend does that again where it can.
"""

from dataclasses import replace as changed

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    FLOAT,
    attribute,
    constant,
    derived,
    op,
    operand,
    replace,
    tidy,
)
from clikart_builder.graph.quantized import ELEMENTS, Activations, Dequantized, Element, Quantized
from clikart_builder.graph.weights import Retyped
from clikart_plugins.errors import ClikartError

_Q, _DQ, _DYNAMIC = "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"
_ELEMENTS: dict[ir.DataType, tuple[Element, int]] = {t: (e, 0) for e, t in ELEMENTS.items()}
_ELEMENTS |= {ir.DataType.UINT4: ("int4", 8), ir.DataType.UINT8: ("int8", 128)}
_QUANTIZED = (_Q, _DQ, "DynamicQuantize", "MatMulInteger", "QGemm", "QLinear", "TRT_FP")
_NEVER_NEGATIVE = ("Relu", "Sigmoid", "Softmax")


def read_qdq(model: ir.Model) -> ir.Model:
    """Consumes `model`, whose floats are all float32."""
    for node in model.graph:
        if node.op_type == "MatMulInteger":
            _integer_product(node)
        elif node.op_type == _DQ:
            _weight(node)
    for node in model.graph:
        if node.op_type == _DQ and (first := _made_by(node.inputs[0], _Q)):
            replace(node.outputs[0], _unrounded(first))
    model = tidy(model)
    for node in model.graph.all_nodes():
        if node.op_type.startswith(_QUANTIZED):
            raise ClikartError(
                f"The model computes on quantized activations, in its {node.op_type}, and that is "
                "not supported. Build the float model with --quantize int8, or quantize it to Q/DQ "
                "pairs around its linear layers alone."
            )
    return model


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.op_type in op_types else None


def _constant(node: ir.Node, slot: int) -> ir.TensorProtocol | None:
    value = node.inputs[slot] if slot < len(node.inputs) else None
    return value.const_value if value else None


def _is_static(node: ir.Node) -> bool:
    return all(value is None or value.const_value is not None for value in node.inputs[1:])


def _type_of(quantize: ir.Node) -> ir.DataType:
    zeros = _constant(quantize, 2)
    named = attribute(quantize, "output_dtype") or ir.DataType.UINT8
    return ir.DataType(named) if zeros is None else zeros.dtype


def _weight(node: ir.Node) -> None:
    """Replaces a DequantizeLinear of a constant, of a quantized one, or of a constant's rows."""
    codes, scales = _constant(node, 0), _constant(node, 1)
    if scales is None or not _is_static(node):
        return
    lookup = _made_by(node.inputs[0], "Gather") if scales.size == 1 else None
    first = _made_by(node.inputs[0], _Q)
    if lookup:
        codes = _constant(lookup, 0)
    elif first and _is_static(first) and (floats := _constant(first, 0)) is not None:
        codes = derived(lambda: _quantized(first, floats.numpy()), _type_of(first), floats.shape)
    if codes is None:
        return
    if len(codes.shape) in (2, 3) and codes.dtype in _ELEMENTS:
        axis, block = attribute(node, "axis", 1), attribute(node, "block_size")
        weight = _described(codes, scales, _constant(node, 2), axis, block)
        tensor = _as_read(changed(weight, activations=_activations(node.outputs[0])), node)
    else:
        tensor = derived(lambda: _dequantized(node, codes.numpy()), FLOAT, codes.shape)
    new = constant(tensor)
    if lookup:
        new = op.Gather(new, lookup.inputs[1], axis=attribute(lookup, "axis", 0))
    replace(node.outputs[0], new)


def _as_read(weight: Quantized, node: ir.Node) -> ir.TensorProtocol:
    readers = node.outputs[0].consumers()
    if any(
        n.op_type in ("MatMul", "Gemm", "GroupedMatMul") and not attribute(n, "transB")
        for n in readers
    ):
        return Dequantized(weight.swapped(), transposed=True)
    return Dequantized(weight)


def _described(
    codes: ir.TensorProtocol,
    scales: ir.TensorProtocol,
    zeros: ir.TensorProtocol | None,
    axis: int,
    size: int | None = None,
) -> Quantized:
    """A matrix, or one for each expert, as it is stored."""
    (element, middle), shape = _ELEMENTS[codes.dtype], tuple(codes.shape.numpy())
    block = list(shape)
    if scales.size > 1:
        block = [1] * len(shape) if size else block
        block[axis] = size or 1

    grid = [-(-length // step) for length, step in zip(shape, block, strict=True)]

    def by_block(array: np.ndarray) -> np.ndarray:
        """Experts that share their scales each get them."""
        return array.reshape(grid).repeat(block[0] if shape[2:] else 1, axis=0)[: shape[0]]

    def read() -> np.ndarray:
        if "int" in element:
            return (codes.numpy().astype(np.uint8) - np.uint8(middle)).view(np.int8)
        return codes.numpy().view(np.uint8)

    def points() -> np.ndarray:
        found = 0 if zeros is None else by_block(zeros.numpy().astype(np.float32))
        return by_block(np.zeros(grid, np.float32)) + found - middle

    weight = Quantized(
        element=element,
        shape=shape,
        block=(block[-2], block[-1]),
        codes=read,
        scales=lambda: by_block(scales.numpy()),
        scale_type=(scales.stored if isinstance(scales, Retyped) else scales).dtype,
    )
    if scales.size != np.prod(grid):
        raise ClikartError(
            f"The model has a quantized weight {list(shape)} whose scales, of shape "
            f"{list(scales.shape.numpy())}, do not fit it. Quantize it again."
        )
    return changed(weight, zeros=points) if points().any() else weight


def _activations(weight: ir.Value) -> Activations | None:
    """TensorRT has no zero points, so asymmetric ones get a scale for each token instead."""
    for reader in weight.consumers():
        if reader.op_type == "Transpose":
            return _activations(reader.outputs[0])
        last = _made_by(reader.inputs[0], _DQ) if reader.op_type in ("MatMul", "Gemm") else None
        first = _made_by(last.inputs[0], _Q) if last else None
        if first is None or _type_of(first) not in _ELEMENTS:
            continue
        (element, middle), scale = _ELEMENTS[_type_of(first)], _constant(first, 1)
        zeros = _constant(first, 2)
        symmetric = np.all((0 if zeros is None else zeros.numpy().astype(np.float32)) == middle)
        if scale is not None and scale.size == 1 and symmetric:
            return Activations(element, float(scale.numpy().item()))
        return Activations(element)
    return None


def _unrounded(quantize: ir.Node) -> ir.Value:
    """A quantizer drops a Relu or a Clip before a range that starts at 0, so that stays."""
    x, dtype, scale = operand(quantize, 0), _type_of(quantize), _constant(quantize, 1)
    if not dtype.is_integer() or scale is None or scale.size > 1 or not _is_static(quantize):
        return x
    zeros = _constant(quantize, 2)
    if (0 if zeros is None else int(zeros.numpy().item())) != dtype.min:
        return x
    if _made_by(x, *_NEVER_NEGATIVE):
        return x
    return op.Clip(x, 0.0, float(scale.numpy().item()) * (dtype.max - dtype.min))


def _integer_product(node: ir.Node) -> None:
    """onnxruntime's dynamic quantizer writes Cast(MatMulInteger(a, b)) * (a_scale * b_scale)."""
    cast = next(iter(node.outputs[0].consumers()), None)
    last = next(iter(cast.outputs[0].consumers()), None) if cast else None
    both = _made_by(last.inputs[1], "Mul") if last and last.op_type == "Mul" else None
    first = _made_by(node.inputs[0], _DYNAMIC)
    if not (cast and last and both and first and first.outputs[1] in both.inputs):
        return
    slot = 1 - list(both.inputs).index(first.outputs[1])
    second, codes = _made_by(node.inputs[1], _DYNAMIC), _constant(node, 1)
    matrix: ir.Value | ir.TensorProtocol
    if second and both.inputs[slot] is second.outputs[1]:
        matrix = operand(second, 0)
    elif (
        codes is not None
        and len(codes.shape) == 2
        and (scales := _constant(both, slot)) is not None
    ):
        weight = _described(codes, scales, _constant(node, 3), 1).swapped()
        matrix = Dequantized(changed(weight, activations=Activations("int8")), transposed=True)
    else:
        return
    replace(last.outputs[0], op.MatMul(first.inputs[0], matrix))


def _spread(node: ir.Node, slot: int, shape: tuple[int, ...]) -> np.ndarray:
    """The scales or zero points of a Q or DQ, to broadcast against its input."""
    tensor = _constant(node, slot)
    found = np.zeros(()) if tensor is None else tensor.numpy()
    found, axis = found.astype(np.float32), attribute(node, "axis", 1)
    if found.size == 1:
        return found.reshape(())
    if block := attribute(node, "block_size"):
        return found.take(np.arange(shape[axis]) // block, axis)
    return found.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _quantized(node: ir.Node, floats: np.ndarray) -> np.ndarray:
    dtype, scaled = _type_of(node), floats / _spread(node, 1, floats.shape)
    scaled = np.rint(scaled) if dtype.is_integer() else scaled
    shifted = scaled + _spread(node, 2, floats.shape)
    return np.clip(shifted, float(dtype.min), float(dtype.max)).astype(dtype.numpy())


def _dequantized(node: ir.Node, codes: np.ndarray) -> np.ndarray:
    zeros, scales = (_spread(node, slot, codes.shape) for slot in (2, 1))
    return np.asarray((codes.astype(np.float32) - zeros) * scales)
