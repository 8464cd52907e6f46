"""Weights that are converted when they are read."""

import onnx_ir as ir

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
