"""Weights that are converted when they are read."""

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import FLOAT


class Retyped(ir.LazyTensor):
    """The weight `stored` in another type, converted each time it is read."""

    def __init__(self, stored: ir.TensorProtocol, dtype: ir.DataType) -> None:
        # Widening loses nothing, so a later conversion can start from the file's own type.
        source = stored.stored if isinstance(stored, Retyped) and stored.dtype == FLOAT else stored
        self.stored: ir.TensorProtocol = source
        super().__init__(
            lambda: ir.Tensor(source.numpy().astype(dtype.numpy(), copy=False), dtype),
            dtype,
            ir.Shape(stored.shape.numpy()),
        )


class Transposed(ir.LazyTensor):
    """The matrix `stored` with its axes swapped, each time it is read."""

    def __init__(self, stored: ir.TensorProtocol) -> None:
        self.stored = stored
        super().__init__(self._swap, stored.dtype, ir.Shape(stored.shape.numpy()[::-1]))

    def _swap(self) -> ir.Tensor:
        array = self.stored.numpy()
        # torch transposes in blocks, several times faster than NumPy.
        bits = torch.from_numpy(np.require(array, requirements="W").view(f"i{array.itemsize}"))
        return ir.Tensor(bits.T.contiguous().numpy().view(array.dtype), self.dtype)
