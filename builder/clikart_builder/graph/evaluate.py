"""Runs part of a graph on onnxruntime, exactly as it is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from clikart_builder.graph.edit import ancestors, extract, name_of, op, reads, tidy
from clikart_builder.graph.weights import Retyped
from clikart_plugins.errors import ClikartError

_EMBEDDED_BYTES = 1 << 16


class Evaluator:
    """Computes `outputs` from `inputs`.

    Large weights are fed like inputs, straight from their files. So a model of any size starts at
    once, and holds no memory between runs.
    """

    def __init__(
        self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], opsets: dict[str, int]
    ) -> None:
        given = set(inputs)
        used = dict.fromkeys(v for n in ancestors(outputs, given.__contains__) for v in reads(n))
        self.inputs = [value for value in inputs if value in used]
        self._weights = {
            value: tensor.stored if isinstance(tensor, Retyped) else tensor
            for value in used
            if (tensor := value.const_value) is not None
            and tensor.nbytes > _EMBEDDED_BYTES
            and tensor.dtype.bitwidth >= 8
        }
        self._outputs = list(dict.fromkeys(outputs))
        model = extract([*self.inputs, *self._weights], self._outputs, opsets)
        fed = model.graph.inputs[len(self.inputs) :]
        for value, tensor in zip(fed, self._weights.values(), strict=True):
            if value.dtype != tensor.dtype:  # widened as it is used, not all at once
                readers, wide = list(value.uses()), op.Cast(value, to=value.dtype)
                value.type = ir.TensorType(tensor.dtype)
                for node, slot in readers:
                    node.replace_input_with(slot, wide)
        model = tidy(model)
        # Declared sizes may be wrong. Ranks stay, as onnxruntime 1.30 infers fused ops from them.
        for value in model.graph.inputs[: len(self.inputs)]:
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
        for value in (output for node in model.graph for output in node.outputs):
            value.shape = None
        self._names = [name_of(value) for value in model.graph.inputs]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the graph's own
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(
                ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # onnxruntime's errors have no common base
            raise ClikartError(f"onnxruntime cannot load the model: {error}") from error

    def __call__(self, feeds: Mapping[ir.Value, np.ndarray]) -> dict[ir.Value, np.ndarray]:
        arrays = [feeds[value] for value in self.inputs]
        arrays += map(_fed, self._weights.values())
        try:
            results = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        except Exception as error:
            raise ClikartError(f"onnxruntime cannot run the model: {error}") from error
        return dict(zip(self._outputs, results, strict=True))


def _fed(tensor: ir.TensorProtocol) -> Any:
    """NumPy has no bfloat16 of its own, so the type goes beside the bytes."""
    array = tensor.numpy()
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(tensor.dtype))
