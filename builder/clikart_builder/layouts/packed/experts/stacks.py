"""The experts' weights as a graph holds them, and as the op stores them."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import FLOAT, attribute, operand, reads
from clikart_builder.graph.quantized import Dequantized, Quantized
from clikart_builder.graph.weights import Retyped
from clikart_plugins.ops.experts.params import Matrices
from clikart_trt.specs import Shape

KEEP_ORDER = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
"""Ops whose output lists the elements as their input does."""
_SCALES: dict[ir.DataType, Any] = {
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
    ir.DataType.FLOAT8E4M3FN: "e4m3",
    ir.DataType.FLOAT8E8M0: "e8m0",
}


@dataclass(frozen=True)
class Stack:
    """Constants that, end to end, fill `shape`. The graph may see its last two axes swapped."""

    parts: tuple[ir.TensorProtocol | Quantized, ...]
    shape: Shape
    transposed: bool = False

    def flipped(self) -> "Stack":
        return replace(self, transposed=not self.transposed)

    @property
    def matrices(self) -> Matrices:
        """What the op stores, if the graph sees `[experts, rows, columns]`."""
        rows, columns = self.shape[:0:-1] if self.transposed else self.shape[1:]
        formats = {_format(part, rows, columns) for part in self.parts}
        if self.transposed or len(formats) > 1:
            return Matrices(rows=rows, columns=columns)
        return formats.pop()

    def for_inputs(self, field: str, default: np.ndarray) -> np.ndarray | None:
        """Each expert's `Quantized.order` or `input_factors`, which the op's kernels leave out."""
        reads = [getattr(part, field, None) for part in self.parts]
        if self.matrices.element == "float" or not any(reads):
            return None
        tables = np.stack([read() if read else default for read in reads]).astype(default.dtype)
        sizes = [math.prod(p.shape) for p in self.parts if isinstance(p, Quantized)]
        return tables.repeat([size // math.prod(self.shape[1:]) for size in sizes], 0)

    def read(self) -> dict[str, torch.Tensor]:
        """The tensors that `matrices.weights` names."""
        matrices, experts = self.matrices, self.shape[0]
        if matrices.element == "float":
            return {"values": self.floats()}

        def joined(read: Callable[[Any], np.ndarray], *shape: int) -> torch.Tensor:
            return _join([_to_torch(read(part)) for part in self.parts]).view(experts, *shape)

        def factors(part: Quantized) -> np.ndarray:
            count = int(np.prod(part.shape)) // (matrices.rows * matrices.columns)
            return np.full(count, part.factor, np.float32)

        def scales(part: Quantized) -> np.ndarray:
            exact = part.scale_type if part.scale_type in _SCALES else FLOAT
            return part.scales().astype(exact.numpy())

        found = {
            "values": joined(Quantized.packed, matrices.rows, -1),
            "scales": joined(scales, *matrices.grid),
            "factors": joined(factors),
        }
        if matrices.zeros:
            found["zeros"] = joined(lambda part: part.zeros().astype(np.float16), *matrices.grid)
        return found

    def floats(self) -> torch.Tensor:
        """As the graph sees it, in the type of the source's file."""
        arrays = (p.dequantize() if isinstance(p, Quantized) else p.numpy() for p in self.parts)
        whole = _join(list(map(_to_torch, arrays))).view(self.shape)
        return whole.mT.contiguous() if self.transposed else whole


def stack_of(value: ir.Value, shape: Callable[[ir.Value], Shape]) -> Stack | None:
    """Reads no weight. None unless `value` is constants that were only moved."""
    tensor, node = value.const_value, value.producer()
    if isinstance(tensor, Dequantized):
        return Stack((tensor.weight,), tensor.weight.shape, tensor.transposed)
    if tensor is not None:
        stored = tensor.stored if isinstance(tensor, Retyped) else tensor
        return Stack((stored,), shape(value)) if tensor.dtype == FLOAT else None
    if node is None or node.op_type not in (*KEEP_ORDER, "Concat", "Transpose"):
        return None
    first, sizes = stack_of(operand(node, 0), shape), shape(value)
    if first is None or value.dtype != FLOAT:
        return None
    if node.op_type == "Transpose":
        return first.flipped() if swaps_last_axes(node, len(sizes)) else None
    stored_shape = (*sizes[:-2], *sizes[:-3:-1]) if first.transposed else sizes
    if node.op_type == "Concat":
        stacks = [stack_of(each, shape) for each in reads(node)]
        alike = [each for each in stacks if each and each.transposed == first.transposed]
        if len(alike) < len(stacks) or attribute(node, "axis") % len(sizes):
            return None
        if first.transposed and len(sizes) < 3:
            return None
        return Stack(sum((each.parts for each in alike), ()), stored_shape, first.transposed)
    if first.transposed and stored_shape[-2:] != first.shape[-2:]:
        return None
    return replace(first, shape=stored_shape)


def swaps_last_axes(transpose: ir.Node, rank: int) -> bool:
    order = attribute(transpose, "perm") or range(rank)[::-1]
    return [axis % rank for axis in order] == [*range(rank - 2), rank - 1, rank - 2]


def _format(part: ir.TensorProtocol | Quantized, rows: int, columns: int) -> Matrices:
    plain = Matrices(rows=rows, columns=columns)
    if not isinstance(part, Quantized) or columns % 2:
        return plain
    if part.shape[-1] != columns or (part.shape[-2] != rows and rows % part.block[0]):
        return plain
    if np.prod(part.shape) % (rows * columns):
        return plain
    return replace(
        plain,
        element=part.element,
        block=(int(part.block[0]), int(part.block[1])),
        scales=_SCALES.get(part.scale_type, "float32"),
        zeros=part.zeros is not None,
    )


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = [tensor.flatten() for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


def _to_torch(array: np.ndarray) -> torch.Tensor:
    """It shares the array's memory, which may be a file's. Types of one byte become uint8."""
    dtype = torch.uint8 if array.itemsize == 1 else getattr(torch, array.dtype.name)
    with warnings.catch_warnings(action="ignore"):  # of memory that cannot be written
        return torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}")).view(dtype)
