"""Restates int4 weights for full TensorRT, which takes fewer forms than TensorRT-RTX.

It wants blocks of 64 or 128 with positive scales. By default onnxruntime writes blocks of 32, and
about half of its scales are negative.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.lowering.quantized import in_blocks
from clikart_builder.graph.edit import attribute, constant, derived, op, operand, replace, tidy

BLOCK_SIZES = (64, 128)
_INT4 = ir.DataType.INT4


def restate_int4(model: ir.Model) -> ir.Model:
    """Call this after `convert`, since narrowing can round a scale to 0."""
    model = tidy(model)
    for node in model.graph:
        if node.op_type != "DequantizeLinear" or not (block := attribute(node, "block_size")):
            continue
        stored, scales, zeros = (v.const_value if v else None for v in (*node.inputs, None)[:3])
        if stored is None or scales is None or stored.dtype != _INT4:
            continue
        if block in BLOCK_SIZES and (scales.numpy() > 0).all():
            continue
        axis, weights = attribute(node, "axis", 1), node.outputs[0]
        plain = axis == 0 and zeros is None and len(stored.shape) == 2
        whole_blocks = stored.shape.numpy()[0] % block == 0 and block.bit_count() == 1
        for product, slot in list(weights.uses()):
            if plain and whole_blocks and (product.op_type, slot) == ("MatMul", 1):
                old = product.outputs[0]
                new = _product(operand(product, 0), stored, scales, block)
                new.type, new.shape = old.type, old.shape
                replace(old, new)
        # Any other reader gets floats.
        dtype = ir.DataType(attribute(node, "output_dtype") or scales.dtype)
        compute = partial(_dequantize, stored, scales, zeros, axis, block, dtype)
        replace(weights, constant(derived(compute, dtype, stored.shape)))
    return tidy(model)


def _product(
    x: ir.Value, stored: ir.TensorProtocol, scales: ir.TensorProtocol, block: int
) -> ir.Value:
    """x times `[K, N]` weights, which stay int4.

    Under a negative scale, q * s = (-q - 1) * |s| + |s|, and the second term needs only each
    block's sum of x. A short block is filled up with zeros, and a long one is cut.
    """
    blocks, columns = scales.shape.numpy()
    size = min(max(block, min(BLOCK_SIZES)), max(BLOCK_SIZES))
    spare, parts = max(size - block, 0), max(block // size, 1)

    def weights() -> np.ndarray:
        q = stored.numpy().astype(np.int8).reshape(blocks, block, columns)
        signs = np.sign(scales.numpy().astype(np.float32)).astype(np.int8)[:, None]
        padded = np.pad(q * signs - (signs < 0), ((0, 0), (0, spare), (0, 0)))
        return padded.reshape(-1, columns).astype(_INT4.numpy())

    def factors() -> np.ndarray:
        signed = scales.numpy()
        return (abs(signed) + (signed == 0).astype(signed.dtype)).repeat(parts, axis=0)

    def shift() -> np.ndarray:
        return abs(scales.numpy()) * (scales.numpy() < 0).astype(scales.dtype.numpy())

    rows, grouped = blocks * (block + spare), in_blocks(x, blocks, block)
    if spare:
        shape = op.Concat(op.Shape(x, end=-1), [rows], axis=0)
        x = op.Reshape(op.Pad(grouped, [0, spare], None, [-1]), shape)
    restated = op.DequantizeLinear(
        derived(weights, _INT4, [rows, columns]),
        derived(factors, scales.dtype, [blocks * parts, columns]),
        axis=0,
        block_size=size,
    )
    sums = op.ReduceSum(grouped, [-1], keepdims=0)
    terms = op.MatMul(x, restated), op.MatMul(sums, derived(shift, scales.dtype, scales.shape))
    for term in terms:
        term.dtype = scales.dtype
    return op.Add(*terms)


def _dequantize(
    stored: ir.TensorProtocol,
    scales: ir.TensorProtocol,
    zeros: ir.TensorProtocol | None,
    axis: int,
    block: int,
    dtype: ir.DataType,
) -> np.ndarray:
    weights = stored.numpy().astype(np.float32)
    blocks = np.arange(weights.shape[axis]) // block
    if zeros is not None:
        weights -= zeros.numpy().astype(np.float32).take(blocks, axis)
    weights *= scales.numpy().astype(np.float32).take(blocks, axis)
    return weights.astype(dtype.numpy(), copy=False)
