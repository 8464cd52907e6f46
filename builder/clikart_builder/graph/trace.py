"""Follows one step through a graph without its weights.

Every value gets its concrete shape. Control values, which follow from positions, masks and shapes
alone, can also be read; they are computed on demand. Layers repeat, so most nodes are a cache hit.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from clikart_builder.graph import recurrent
from clikart_builder.graph.edit import SHAPE_READERS, ancestors, attribute, branch, name_of, reads
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops import OP_TYPES
from clikart_plugins.ops.base import DOMAIN
from clikart_trt.bundle.feeds import control_feeds
from clikart_trt.bundle.signature import Signature
from clikart_trt.specs import Shape

_SMALL = 16
"""Shapes, axes and bounds have at most this many elements."""


class TraceError(ClikartError):
    """The graph cannot take the step."""


class StepSize(NamedTuple):
    """A step: `new` tokens after `past`, for each of `batch` sequences."""

    new: int
    past: int
    batch: int = 1

    @property
    def tokens(self) -> int:
        return self.batch * self.new

    @property
    def positions(self) -> np.ndarray:
        """`[batch, new]`."""
        return np.tile(self.past + np.arange(self.new), (self.batch, 1))


class Tracer:
    """Makes and remembers the traces of one graph. Make a new one after editing the graph."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._forms: dict[ir.Node, Hashable] = {}
        self._inferred: dict[Hashable, list[tuple[ir.DataType, Shape]]] = {}
        self._computed: dict[Hashable, list[np.ndarray]] = {}
        self._steps: dict[StepSize, Trace] = {}

    def step(self, signature: Signature, step: StepSize) -> "Trace":
        if step not in self._steps:
            self._steps[step] = self.start(signature, step).run()
        return self._steps[step]

    def start(self, signature: Signature, step: StepSize) -> "Trace":
        total = signature.capacity or step.past + step.new
        sizes = {**step._asdict(), "total": total, "encoder": 5}
        real = np.tile(np.arange(total) < step.past + step.new, (step.batch, 1))
        feeds = control_feeds(signature, step.positions, step.positions, real, step.past)
        feeds.pop(signature.tokens.name, None)
        shapes = {
            tensor.name: tuple(sizes[d] if isinstance(d, str) else d for d in tensor.dims)
            for tensor in signature.inputs
        }
        feeds |= {
            t.name: np.ones(shapes[t.name], t.dtype) for t in signature.having("encoder_mask")
        }
        return Trace(self, shapes, feeds)

    def form(self, node: ir.Node) -> Hashable:
        """What two nodes share when they compute the same function."""
        if node not in self._forms:
            attributes = tuple(
                (name, _key(a.value.numpy()) if a.type == ir.AttributeType.TENSOR else str(a.value))
                for name, a in node.attributes.items()
            )
            given = tuple(value is not None for value in node.inputs)
            self._forms[node] = (node.op_type, attributes, given, len(node.outputs))
        return self._forms[node]

    def infer(
        self, node: ir.Node, inputs: list[tuple[ir.DataType, Shape, np.ndarray | None]]
    ) -> list[tuple[ir.DataType, Shape]]:
        key = (self.form(node), *((t, s) if a is None else _key(a) for t, s, a in inputs))
        if key not in self._inferred:
            types = infer_types(node, self.model.opset_imports[""], inputs)
            self._inferred[key] = [_concrete(proto.tensor_type) for proto in types]
        return self._inferred[key]

    def compute(self, node: ir.Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        small = all(array.size <= _SMALL for array in arrays)
        key = (self.form(node), *map(_key, arrays)) if small else None
        if key in self._computed:
            return self._computed[key]
        proto = _proto(node)
        feeds = dict(zip(filter(None, proto.input), arrays, strict=True))
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets=self.model.opset_imports).run(None, feeds)
        results = [np.asarray(result) for result in results]
        if small:
            self._computed[key] = results
        return results


class Trace:
    """The shapes and control values of one step. It also gives each value its type."""

    def __init__(
        self, tracer: Tracer, shapes: Mapping[str, Shape], feeds: Mapping[str, np.ndarray]
    ) -> None:
        self._tracer = tracer
        inputs = tracer.model.graph.inputs
        self.shapes = {value: shapes[name_of(value)] for value in inputs}
        self._arrays = {value: feeds[name_of(value)] for value in inputs if value.name in feeds}
        self.data = {value for value in inputs if value not in self._arrays}
        """The values that depend on the tokens or the cache. All others are control values."""
        self._chosen: dict[ir.Value, ir.Value] = {}

    def run(self) -> "Trace":
        self._visit(self._tracer.model.graph)
        return self

    def shape(self, value: ir.Value) -> Shape:
        tensor = value.const_value
        return self.shapes[value] if tensor is None else tuple(tensor.shape.numpy())

    def read(self, value: ir.Value) -> np.ndarray:
        """The content of a control value."""
        if value.const_value is not None:
            return value.const_value.numpy()
        for node in ancestors([value], lambda v: v in self._arrays or v in self._chosen):
            arrays = [self.read(v) for v in reads(node)]
            try:
                results = self._tracer.compute(node, arrays)
            except Exception as error:  # each reference op raises what NumPy raises
                raise _failed(node, error) from error
            self._arrays.update(zip(node.outputs, results, strict=True))
        return self.read(self._chosen[value]) if value in self._chosen else self._arrays[value]

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            inputs = [value for value in node.inputs if value is not None]
            if node.op_type in SHAPE_READERS:
                shape = self.shape(inputs[0])[attribute(node, "start") : attribute(node, "end")]
                array = np.array(shape if node.op_type == "Shape" else math.prod(shape), np.int64)
                self._arrays[node.outputs[0]] = array
                self._record(node.outputs[0], ir.DataType.INT64, array.shape, data=False)
            elif node.domain == DOMAIN:
                kind = OP_TYPES[node.op_type]
                types = kind.output_types([_dtype(value) for value in inputs])
                shapes = kind.output_shapes([*map(self.shape, inputs)], node.attributes.get_int)
                for output, dtype, sizes in zip(node.outputs, types, shapes, strict=True):
                    self._record(output, dtype, tuple(sizes), data=True)
            elif recurrent.is_recurrent(node):
                sized = recurrent.output_shapes(node, [*map(self.shape, inputs)])
                for output, shape in zip(node.outputs, sized, strict=True):
                    self._record(output, ir.DataType.FLOAT, shape, data=True)
            elif node.op_type == "If" and inputs[0] not in self.data:
                taken = branch(node, bool(self.read(inputs[0])))
                self._visit(taken)
                for output, inner in zip(node.outputs, taken.outputs, strict=True):
                    self._chosen[output] = inner
                    self._record(output, _dtype(inner), self.shape(inner), inner in self.data)
            elif node.op_type == "NonZero" and inputs[0] not in self.data:
                shape = self.read(node.outputs[0]).shape
                self._record(node.outputs[0], ir.DataType.INT64, shape, data=False)
            else:
                described = [self._describe(node, value) for value in inputs]
                try:
                    results = self._tracer.infer(node, described)
                except Exception as error:  # onnx's schema, checker and inference errors
                    raise _failed(node, error) from error
                data = not self.data.isdisjoint(inputs)
                for output, (dtype, shape) in zip(node.outputs, results, strict=True):
                    self._record(output, dtype, shape, data)

    def _describe(
        self, node: ir.Node, value: ir.Value
    ) -> tuple[ir.DataType, Shape, np.ndarray | None]:
        dtype, shape = _dtype(value), self.shape(value)
        sets_shape = (
            (dtype.is_integer() or node.op_type == "Range")
            and value not in self.data
            and len(shape) <= 1
            and math.prod(shape) <= _SMALL
        )
        return dtype, shape, self.read(value) if sets_shape else None

    def _record(self, value: ir.Value, dtype: ir.DataType, shape: Shape, data: bool) -> None:
        self.shapes[value] = shape
        if value.type is None:
            value.dtype = dtype
        if data:
            self.data.add(value)


def infer_types(node: ir.Node, opset: int, inputs: Sequence[tuple]) -> list[onnx.TypeProto]:
    """ONNX's inference for one node, from each given input's type, shape and content if known."""
    proto = _proto(node)
    named = dict(zip(filter(None, proto.input), inputs, strict=True))
    types = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset, node.domain),
        proto,
        {name: onnx.helper.make_tensor_type_proto(t, s) for name, (t, s, _) in named.items()},
        {
            name: onnx.numpy_helper.from_array(a)
            for name, (_, _, a) in named.items()
            if a is not None
        },
    )
    return [types[name] for name in proto.output]


def _dtype(value: ir.Value) -> ir.DataType:
    dtype = value.dtype if value.const_value is None else value.const_value.dtype
    assert dtype is not None
    return dtype


def _key(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, array.tobytes()


def _proto(node: ir.Node) -> onnx.NodeProto:
    proto = ir.to_proto(node)
    proto.input[:] = ["" if value is None else f"x{i}" for i, value in enumerate(node.inputs)]
    proto.output[:] = [f"y{i}" for i in range(len(node.outputs))]
    return proto


def _concrete(tensor: onnx.TypeProto.Tensor) -> tuple[ir.DataType, Shape]:
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        raise ValueError("its shape depends on the data, which TensorRT profiles cannot bound")
    return ir.DataType(tensor.elem_type), tuple(d.dim_value for d in tensor.shape.dim)


def describe(node: ir.Node) -> str:
    return f"the {node.op_type} that makes {node.outputs[0].name!r}"


def _failed(node: ir.Node, error: Exception) -> TraceError:
    return TraceError(f"The model cannot be followed past {describe(node)}: {error}")
