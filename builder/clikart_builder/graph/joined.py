"""Joins the weights of products that read the same input. Nothing is read until they are."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, derived
from clikart_builder.graph.quantized import Dequantized, Quantized, Read
from clikart_builder.graph.readers import Reader
from clikart_builder.graph.weights import Retyped, Transposed


def join_weights(readers: Sequence[Reader]) -> ir.TensorProtocol | None:
    """One weight with the outputs of all, laid out as the first. None if no one form holds them."""
    tensors = [tensor for reader in readers if (tensor := reader.value.const_value) is not None]
    transposed = readers[0].transposed
    if quantized := [weight for reader in readers if (weight := reader.quantized)]:
        weight = _join_quantized(quantized) if len(quantized) == len(readers) else None
        return Dequantized(weight, transposed=transposed) if weight else None
    tensors = [
        tensor if reader.transposed == transposed else Transposed(tensor)
        for tensor, reader in zip(tensors, readers, strict=True)
    ]
    return _join_floats(tensors, int(transposed))


def _join_floats(tensors: Sequence[ir.TensorProtocol], axis: int) -> ir.TensorProtocol:
    """As they are stored, so that the result too is converted a block at a time."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    stored = [t.stored for t in tensors if isinstance(t, Retyped | Transposed)]
    if len(stored) == len(tensors) and len({(type(t), t.stored.dtype) for t in tensors}) == 1:  # type: ignore[attr-defined]
        if isinstance(first, Retyped):
            return Retyped(_join_floats(stored, axis), first.dtype)
        return Transposed(_join_floats(stored, 1 - axis))
    shape = list(first.shape.numpy())
    shape[axis] = sum(tensor.shape.numpy()[axis] for tensor in tensors)
    return derived(lambda: np.concatenate([t.numpy() for t in tensors], axis), first.dtype, shape)


def _join_quantized(weights: Sequence[Quantized]) -> Quantized | None:
    first = weights[0]
    if len(weights) == 1:
        return first
    if len({(w.element, w.block[1], w.scale_type, w.activations) for w in weights}) > 1:
        return None
    if not (_alike([w.order for w in weights]) and _alike([w.input_factors for w in weights])):
        return None
    # Different factors go into the scales, but NVFP4's must stay FP8.
    one_factor = len({w.factor for w in weights}) == 1
    if not one_factor and first.scale_type.itemsize == 1:
        return None
    rows = math.gcd(*(size for w in weights for size in (w.block[0], w.shape[0])))

    def per_block(arrays: list[np.ndarray]) -> np.ndarray:
        pairs = zip(arrays, weights, strict=True)
        return np.concatenate([a[np.arange(0, w.shape[0], rows) // w.block[0]] for a, w in pairs])

    def zeros() -> np.ndarray:
        return per_block([w.zeros() if w.zeros else np.zeros(w.grid, np.int8) for w in weights])

    return replace(
        first,
        shape=(sum(w.shape[0] for w in weights), first.shape[1]),
        block=(rows, first.block[1]),
        codes=lambda: np.concatenate([w.codes() for w in weights]),
        scales=lambda: per_block([w.scales() if one_factor else w.full_scales() for w in weights]),
        scale_type=first.scale_type if one_factor else FLOAT,
        zeros=zeros if any(w.zeros for w in weights) else None,
        factor=first.factor if one_factor else 1.0,
    )


def _alike(reads: Sequence[Read | None]) -> bool:
    arrays = [read() for read in reads if read]
    return len(arrays) in (0, len(reads)) and all(np.array_equal(a, arrays[0]) for a in arrays)
