"""Weights that are converted when they are read."""

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT

BLOCK = 1 << 22
"""So many values of a large matrix are widened at a time, for a product on the CPU."""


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


class Rows(ir.LazyTensor):
    """The rows `start:stop` of the matrix `whole`. In a file they share its bytes."""

    def __init__(self, whole: ir.TensorProtocol, start: int, stop: int) -> None:
        rows, columns = whole.shape.numpy()
        self.whole, self.offset = whole, start * whole.nbytes // rows
        super().__init__(
            lambda: ir.Tensor(whole.numpy()[start:stop], whole.dtype),
            whole.dtype,
            ir.Shape([min(stop, rows) - start, columns]),
        )


class Transposed(ir.LazyTensor):
    """The matrix `stored` with its axes swapped, each time it is read."""

    def __init__(self, stored: ir.TensorProtocol) -> None:
        self.stored = stored
        super().__init__(self._swap, stored.dtype, ir.Shape(stored.shape.numpy()[::-1]))

    def _swap(self) -> ir.Tensor:
        array = self.stored.numpy()
        bits = array.view(f"u{array.itemsize}")
        swapped = np.empty(bits.shape[::-1], bits.dtype)
        # With a few rows at a time, both sides stay in the processor's cache.
        for start in range(0, len(bits), 8):
            swapped[:, start : start + 8] = bits[start : start + 8].T
        return ir.Tensor(swapped.view(array.dtype), self.dtype)
