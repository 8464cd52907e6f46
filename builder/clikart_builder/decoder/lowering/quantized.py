"""onnxruntime's block-quantized operators, read into the one description of a quantized weight."""

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.decoder.lowering.dense import add_optional
from clikart_builder.graph.edit import op
from clikart_builder.graph.quantized import (
    Activations,
    Dequantized,
    Quantized,
    column_order,
    signed,
    unpack,
)
from clikart_builder.graph.weights import Retyped

_INT8_PRODUCTS = 4


def matmul(call: Call) -> list[ir.Value]:
    """`MatMulNBits`: weights `[N, blocks, bytes]`, and a scale and zero point per block."""
    call.require(weight_prepacked=0)
    k, n, block, bits = call.get("K"), call.get("N"), call.get("block_size"), call.get("bits", 4)
    if bits not in (2, 4, 8):
        call.refuse(f"bits={bits}")
    order = None
    if call.optional(4) is not None:
        try:
            order = column_order(call.weight(4).numpy()[:k], block)
        except ValueError as error:
            call.refuse(str(error))
    in_int8 = call.get("accuracy_level") == _INT8_PRODUCTS
    activations = Activations("int8", block=block) if in_int8 else None
    weight = _described(call, 1, (n, k), block, bits, order, activations)
    product = op.MatMul(call[0], Dequantized(weight, transposed=True))
    return [add_optional(product, call.optional(5))]


def gather(call: Call) -> list[ir.Value]:
    """`GatherBlockQuantized`, an embedding."""
    call.require(gather_axis=0, quantize_axis=1)
    bits, block, table = call.get("bits", 4), call.get("block_size", 128), call.weight(0)
    rows, width = table.shape.numpy()
    width *= 8 // bits if table.dtype == ir.DataType.UINT8 else 1
    return [op.Gather(Dequantized(_described(call, 0, (rows, width), block, bits)), call[1])]


def _described(
    call: Call,
    slot: int,
    shape: tuple[int, int],
    block: int,
    bits: int,
    order: np.ndarray | None = None,
    activations: Activations | None = None,
) -> Quantized:
    """Both operators have the scales as input 2, and the zero points as input 3."""
    (rows, width), table, scales = shape, call.weight(slot), call.weight(2)
    blocks, middle = -(-width // block), 1 << bits - 1
    # Bytes count from the middle. The 4-bit types stand for themselves.
    lowered_by = 0 if table.dtype == ir.DataType.INT4 else middle

    def numbers(tensor: ir.TensorProtocol, count: int) -> np.ndarray:
        array = tensor.numpy().reshape(rows, -1)
        if array.dtype == np.uint8:
            return signed(unpack(array, bits)[:, :count], bits)
        return array[:, :count].astype(np.float32) - lowered_by

    def codes() -> np.ndarray:
        found = numbers(table, width).astype(np.int8, copy=False)
        return found if order is None else found.take(order, axis=1)

    given = None if call.optional(3) is None else call.weight(3)

    def zeros() -> np.ndarray:
        return np.full((rows, blocks), -middle) if given is None else numbers(given, blocks)

    has_zeros = (given is not None or table.dtype == ir.DataType.UINT4) and zeros().any()
    return Quantized(
        element="int8" if bits == 8 else "int4",
        shape=shape,
        block=(1, block),
        codes=codes,
        scales=lambda: scales.numpy().reshape(rows, -1)[:, :blocks],
        scale_type=(scales.stored if isinstance(scales, Retyped) else scales).dtype,
        zeros=zeros if has_zeros else None,
        order=None if order is None else lambda: order,
        activations=activations,
    )
