"""A node as a lowering rule sees it."""

from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import ancestors, attribute, derived, operand
from clikart_builder.graph.trace import infer_types
from clikart_plugins.errors import ClikartError


class Call:
    """Notes what a rule reads, so that an input or attribute it does not know is never dropped."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node = node
        self._opset = opset
        self._read: set[int | str] = set()

    def __getitem__(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            self.refuse(f"no input {index}")
        return value

    def optional(self, index: int) -> ir.Value | None:
        self._read.add(index)
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def rank(self, index: int) -> int:
        """An input's rank. Everything upstream is already lowered, so ONNX can infer it."""
        for node in ancestors([self[index]], lambda value: value.type is not None):
            inputs = [value for value in node.inputs if value is not None]
            described = [(v.dtype, _sizes(v), _small(v)) for v in inputs]
            try:
                types = infer_types(node, self._opset, described)
            except Exception:  # onnx's schema, checker and inference errors
                self.refuse(f"an input that comes from {node.op_type}, whose rank is unknown")
            for output, proto in zip(node.outputs, types, strict=True):
                output.type = ir.serde.deserialize_type_proto_for_type(proto)
                output.shape = ir.serde.deserialize_type_proto_for_shape(proto)
        if (shape := self[index].shape) is None:
            self.refuse(f"an input {index} of unknown rank")
        return len(shape)

    def weight(self, index: int) -> ir.TensorProtocol:
        """A constant input, or one under a Reshape, as a tied embedding is."""
        tensor, node = self[index].const_value, self[index].producer()
        if node is not None and node.op_type == "Reshape":
            whole, shape = (operand(node, slot).const_value for slot in (0, 1))
            if whole is not None and shape is not None:
                sizes = np.broadcast_to(0, whole.shape.numpy()).reshape(shape.numpy()).shape
                return derived(lambda: whole.numpy().reshape(sizes), whole.dtype, sizes)
        if tensor is None:
            self.refuse(f"a computed input {index}")
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return attribute(self.node, name, default)

    def ignore(self, *parts: int | str) -> None:
        """Passes over inputs and attributes that do not change the result."""
        self._read.update(parts)

    def require(self, **values: Any) -> None:
        """These attributes are absent, or have these values."""
        for name, value in values.items():
            if (found := self.get(name, value)) != value:
                self.refuse(f"{name}={found}")

    def check_all_read(self) -> None:
        for name in self.node.attributes.keys() - self._read:
            self.refuse(f"the attribute {name}")
        for index, value in enumerate(self.node.inputs):
            if value is not None and index not in self._read:
                self.refuse(f"its input {index} ({value.name!r})")

    def refuse(self, what: str) -> NoReturn:
        raise ClikartError(
            f"The model uses {self.node.op_type} with {what}, which is not supported. "
            "Export it without that option."
        )


def _sizes(value: ir.Value) -> list[int | None] | None:
    if value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def _small(value: ir.Value) -> np.ndarray | None:
    tensor = value.const_value
    return tensor.numpy() if tensor is not None and tensor.size <= 16 else None
