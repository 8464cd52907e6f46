"""onnxruntime's block-quantized weights, in the one form TensorRT keeps quantized.

That form is a signed `[K, N]` weight under DequantizeLinear, with no zero point.
"""

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.lowering.call import Call
from clikart_builder.decoder.lowering.dense import add_optional
from clikart_builder.graph.edit import FLOAT, constant, derived, op


def matmul(call: Call) -> list[ir.Value]:
    """`MatMulNBits`: weights `[N, blocks, bytes]`, and a scale and zero point per block."""
    call.ignore("accuracy_level")
    call.require(weight_prepacked=0)
    k, n, block, bits = call.get("K"), call.get("N"), call.get("block_size"), call.get("bits", 4)
    if bits not in (2, 4, 8):
        call.refuse(f"bits={bits}")
    blocks, middle = -(-k // block), 1 << (bits - 1)
    packed, scales = call.weight(1), call.weight(2)

    def by_block(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.reshape(n, -1)[:, :blocks].T)

    def signed() -> np.ndarray:
        return (_unpack(packed.numpy().reshape(n, -1), bits).T - middle).view(np.int8)

    x = call[0]
    if spare := blocks * block - k:
        x = op.Pad(x, [0, spare], None, [-1])
    factors = derived(lambda: by_block(scales.numpy()), FLOAT, [blocks, n])
    if bits == 8:  # TensorRT has no 8-bit blocks
        weights = constant(
            derived(
                lambda: signed() * factors.numpy().repeat(block, axis=0), FLOAT, [blocks * block, n]
            )
        )
    else:
        int4 = ir.DataType.INT4
        stored = derived(lambda: signed().astype(int4.numpy(), "C"), int4, [blocks * block, n])
        weights = op.DequantizeLinear(stored, factors, axis=0, block_size=block)
    out = op.MatMul(x, weights)
    if call.optional(3) is not None:
        # (q - zero) * scale = (q - middle) * scale + (middle - zero) * scale, and the second term
        # needs only each block's sum of x.
        zeros = call.weight(3)

        def shift() -> np.ndarray:
            raw = zeros.numpy().reshape(n, -1)
            points = _unpack(raw, bits) if raw.dtype == np.uint8 else raw
            return (middle - by_block(points).astype(np.float32)) * factors.numpy()

        sums = op.ReduceSum(in_blocks(x, blocks, block), [-1], keepdims=0)
        out = op.Add(out, op.MatMul(sums, derived(shift, FLOAT, [blocks, n])))
    return [add_optional(out, call.optional(5))]


def in_blocks(x: ir.Value, blocks: int, block: int) -> ir.Value:
    """`[..., K]` as `[..., blocks, block]`."""
    return op.Reshape(x, op.Concat(op.Shape(x, end=-1), [blocks, block], axis=0))


def gather(call: Call) -> list[ir.Value]:
    """`GatherBlockQuantized`, an embedding. TensorRT gathers from plain floats only."""
    call.require(gather_axis=0, quantize_axis=1)
    bits, block = call.get("bits", 4), call.get("block_size", 128)
    stored, scales = call.weight(0), call.weight(2)
    zeros = None if call.optional(3) is None else call.weight(3)
    in_bytes = stored.dtype == ir.DataType.UINT8
    rows, width = stored.shape.numpy()
    width *= 8 // bits if in_bytes else 1

    def integers(tensor: ir.TensorProtocol) -> np.ndarray:
        array = tensor.numpy().reshape(rows, -1)
        return (_unpack(array, bits) if in_bytes else array).astype(np.float32)

    def table() -> np.ndarray:
        blocks = np.arange(width) // block
        zero = (1 << (bits - 1)) * in_bytes if zeros is None else integers(zeros)[:, blocks]
        return (integers(stored) - zero) * scales.numpy().reshape(rows, -1)[:, blocks]

    return [op.Gather(derived(table, FLOAT, [rows, width]), call[1])]


def _unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """`[rows, bytes]` uint8 to `[rows, values]` uint8. The first value is in the low bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return ((packed[..., None] >> shifts) & np.uint8((1 << bits) - 1)).reshape(len(packed), -1)
