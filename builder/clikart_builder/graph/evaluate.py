"""Runs part of a graph on onnxruntime, exactly as it is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from clikart_builder.graph.edit import ancestors, extract, name_of, reads, tidy
from clikart_builder.graph.gathered import loop_over_experts
from clikart_builder.graph.stored import convert_in_graph
from clikart_builder.meter import read
from clikart_builder.model_files import first_line
from clikart_plugins.errors import ClikartError

_EMBEDDED_BYTES = 1 << 16
SEGMENT_BYTES = 1 << 29
"""The weights that one run of onnxruntime gets, unless a single one is larger."""


class Evaluator:
    """Computes `outputs` from `inputs`.

    Large weights are fed like inputs, in their stored type, to one segment of the graph at a time.
    So a model of any size starts at once, and holds no memory between runs.
    """

    def __init__(
        self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], opsets: dict[str, int]
    ) -> None:
        given = set(inputs)
        used = {v for n in ancestors(outputs, given.__contains__) for v in reads(n)} | {*outputs}
        self.inputs = [value for value in inputs if value in used]
        self._outputs = list(dict.fromkeys(outputs))
        model = extract(self.inputs, self._outputs, opsets)
        loop_over_experts(model)
        convert_in_graph(model)
        self._model = tidy(model)
        self._segments = _segments(self._model)

    def __call__(self, feeds: Mapping[ir.Value, np.ndarray]) -> dict[ir.Value, np.ndarray]:
        graph, arrays = self._model.graph, [feeds[value] for value in self.inputs]
        held = {
            value: onnxruntime.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
            for value, array in zip(graph.inputs, arrays, strict=True)
        }
        for segment in self._segments:
            held |= segment.run(held, keep=len(self._segments) == 1)
            held = {value: held[value] for value in held if value in segment.still_needed}
        results = (
            held[value].numpy().copy() if value in held else value.const_value.numpy()  # type: ignore[union-attr]
            for value in graph.outputs
        )
        return dict(zip(self._outputs, results, strict=True))


class _Segment:
    def __init__(self, nodes: list[ir.Node], later: set[ir.Value], opsets: dict[str, int]) -> None:
        made = [value for node in nodes for value in node.outputs]
        own = set(made)
        needed = dict.fromkeys(value for node in nodes for value in reads(node) if value not in own)
        self.inputs = [value for value in needed if value.const_value is None]
        self.outputs = [value for value in made if value in later]
        self.still_needed, self._opsets = later, opsets
        self._weights = {
            value: tensor
            for value in needed
            if (tensor := value.const_value) is not None
            and tensor.nbytes > _EMBEDDED_BYTES
            and tensor.dtype.bitwidth >= 8
        }
        self._session: tuple[Any, list[str], list[str]] | None = None

    def run(self, held: Mapping[ir.Value, Any], *, keep: bool) -> dict[ir.Value, Any]:
        """A session has threads and the 4-bit weights, so only a graph's single one is kept."""
        given = [held[value] for value in self.inputs]
        session, inputs, outputs = started = self._session or self._start(given)
        self._session = started if keep else None
        feeds = dict(zip(inputs, [*given, *map(_fed, self._weights.values())], strict=True))
        read(sum(tensor.size for tensor in self._weights.values()))
        try:
            return dict(zip(self.outputs, session.run_with_ort_values(outputs, feeds), strict=True))
        except Exception as error:  # onnxruntime's errors have no common base
            raise ClikartError(f"onnxruntime cannot run the model: {first_line(error)}") from error

    def _start(self, given: list[Any]) -> tuple[Any, list[str], list[str]]:
        model = extract([*self.inputs, *self._weights], self.outputs, self._opsets)
        graph = model.graph
        # Declared sizes may be wrong. Ranks stay, as onnxruntime 1.30 infers fused ops from them.
        for value, tensor in zip(graph.inputs, given, strict=False):
            value.type = value.type or ir.TensorType(ir.DataType(tensor.element_type()))
            value.shape = ir.Shape([None] * len(tensor.shape()))
        for value in (output for node in graph for output in node.outputs):
            value.shape = None
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the graph's own
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.enable_mem_reuse = False  # It would hold a buffer until a later node of its size.
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = onnxruntime.InferenceSession(
                ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            raise ClikartError(f"onnxruntime cannot load the model: {first_line(error)}") from error
        return session, list(map(name_of, graph.inputs)), list(map(name_of, graph.outputs))


def _segments(model: ir.Model) -> list[_Segment]:
    """Runs of nodes, cut before a weight that would take one past `SEGMENT_BYTES`."""
    runs: list[list[ir.Node]] = [[]]
    sizes: dict[ir.Value, int] = {}
    for node in model.graph:
        own = {
            value: tensor.nbytes
            for value in reads(node)
            if (tensor := value.const_value) is not None and tensor.nbytes > _EMBEDDED_BYTES
        }
        if sizes and own.keys() - sizes.keys() and sum((sizes | own).values()) > SEGMENT_BYTES:
            runs, sizes = [*runs, []], {}
        runs[-1].append(node)
        sizes |= own
    segments, later = list[_Segment](), set(model.graph.outputs)
    for nodes in filter(None, reversed(runs)):
        segments.insert(0, _Segment(nodes, later, model.opset_imports))
        later = later | set(segments[0].inputs)
    return segments


def _fed(tensor: ir.TensorProtocol) -> Any:
    """NumPy has no bfloat16 of its own, so the type goes beside the bytes."""
    array = np.ascontiguousarray(tensor.numpy())  # onnxruntime ignores strides here.
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(tensor.dtype))
