"""Writes out the quantizing that only TensorRT, or only a loaded onnxruntime session, would do."""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from clikart_builder.graph.edit import FLOAT, attribute, constant, derived, op, operand, replace
from clikart_builder.graph.quantized import ELEMENTS, signed, unpack
from clikart_builder.precision.quantized.blocks import stored
from clikart_builder.precision.quantized.cpu import INT8_PRODUCTS
from clikart_builder.precision.quantized.tensorrt import FP4_QUANTIZE, LARGEST, step_of

_FP4, _FP8 = ELEMENTS["fp4"], ELEMENTS["fp8"]
_FP4_AS_FP8 = np.arange(16, dtype=np.uint8).view(_FP4.numpy()).astype("f4").astype(_FP8.numpy())


def simulate_quantizing(model: ir.Model) -> None:
    """Edits in place. onnxruntime has no FP4 on the CPU, so FP8 holds those values."""
    for value in model.graph.initializers.values():
        if (tensor := value.const_value) is not None and tensor.dtype == _FP4:
            value.const_value, value.dtype = _as_fp8(tensor), _FP8
    for node in list(model.graph):
        if node.op_type == FP4_QUANTIZE:
            for old, new in zip(node.outputs, _to_nvfp4(node), strict=True):
                replace(old, new)
        elif node.op_type == "DequantizeLinear" and (weight := _int4_blocks(node)) is not None:
            replace(node.outputs[0], constant(weight))
        elif node.op_type == "MatMulNBits" and attribute(node, "accuracy_level") == INT8_PRODUCTS:
            x = operand(node, 0)
            blocks = op.Reshape(x, [-1, attribute(node, "block_size")])
            step = step_of(blocks, LARGEST["int8"])
            rounded = op.Mul(op.Round(op.Div(blocks, step)), step)
            node.replace_input_with(0, op.Reshape(rounded, op.Shape(x)))
            del node.attributes["accuracy_level"]


def _int4_blocks(node: ir.Node) -> ir.TensorProtocol | None:
    """The 16-bit matrix that TensorRT makes of them. onnxruntime would take three times as long."""
    codes, scales = (operand(node, index).const_value for index in (0, 1))
    if codes is None or scales is None or codes.dtype != ELEMENTS["int4"] or node.inputs[2:]:
        return None
    if attribute(node, "axis") != 0 or codes.shape[0] != scales.shape[0] * attribute(
        node, "block_size", 0
    ):
        return None

    def read() -> np.ndarray:
        factors = torch.from_numpy(scales.numpy().astype(np.float32))
        packed = np.frombuffer(codes.tobytes(), np.uint8).reshape(len(factors), -1)
        matrix = np.empty(codes.shape.numpy(), scales.dtype.numpy())
        raw = torch.from_numpy(matrix.view(np.uint8)).view(to_torch_dtype(scales.dtype))
        for block, bits, factor in zip(raw.chunk(len(factors)), packed, factors, strict=True):
            numbers = torch.from_numpy(signed(unpack(bits ^ 0x88, 4), 4))
            block.copy_(numbers.view_as(block).float().mul_(factor))
        return matrix

    return derived(read, scales.dtype, codes.shape.numpy())


def _as_fp8(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def codes() -> np.ndarray:
        return _FP4_AS_FP8[unpack(np.frombuffer(tensor.tobytes(), np.uint8), 4)[: tensor.size]]

    return stored(codes, _FP8, tensor.shape.numpy())


def _to_nvfp4(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    x, factor = operand(node, 0), operand(node, 1)
    blocks = op.Reshape(x, [-1, attribute(node, "block_size")])
    scales = op.QuantizeLinear(step_of(blocks, LARGEST["fp4"]), factor, output_dtype=_FP8)
    step = op.Max(op.DequantizeLinear(scales, factor), 1e-30)
    scaled = op.Clip(op.Div(blocks, step), -LARGEST["fp4"], LARGEST["fp4"])
    # FP4's values are 0.5 apart up to 2, then 1 apart up to 4, and then 2.
    size = op.Abs(scaled)
    gap = op.Where(op.Less(size, 2.0), 0.5, op.Where(op.Less(size, 4.0), 1.0, 2.0))
    codes = op.Reshape(op.Mul(op.Round(op.Div(scaled, gap)), gap), op.Shape(x))
    by_block = op.Concat(op.Shape(x, end=-1), [-1], axis=0)
    return op.Cast(codes, to=_FP8), op.Cast(
        op.Reshape(op.Cast(scales, to=FLOAT), by_block), to=_FP8
    )
