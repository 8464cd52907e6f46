"""Runs an ONNX graph with its 16-bit rounding, in stages that end at its plugin nodes.

Between stages, every float is a float32 that holds the rounded value.
"""

from itertools import groupby

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import reads
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.precision.rounding import with_rounding

FLOATS = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}
# A stage made only of these runs on torch, where a real CUDA graph can capture it.
TORCH_OPS = {
    "Add": torch.add,
    "Cast": lambda x, to: x.to(FLOATS[to]),
    "Gather": lambda data, indices, axis=0: data.index_select(axis, indices),
    "MatMul": torch.matmul,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape),
}


def is_plugin(node):
    return node.domain not in ("", "ai.onnx", "trt")


def stages(proto, device):
    """`Dense` stages, with the plugin nodes of `proto` between them."""
    model = ir.from_proto(proto)
    for value in model.graph.initializers.values():  # or each run would parse them again
        value.const_value = ir.Tensor(value.const_value.numpy(), value.const_value.dtype)
    model = with_rounding(model)
    plugins = {node.output[0]: node for node in proto.graph.node if is_plugin(node)}
    found = []
    for are_plugins, group in groupby(model.graph, is_plugin):
        if are_plugins:
            found += [plugins[node.outputs[0].name] for node in group]
        else:
            found.append(Dense(list(group), model.opset_imports, device))
    return found


class Dense:
    def __init__(self, nodes, opsets, device):
        own = set(nodes)
        read = dict.fromkeys(v for node in nodes for v in reads(node) if v.producer() not in own)
        self._inputs = [value for value in read if value.const_value is None]
        self._outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not own.issuperset(value.consumers())
        ]
        self._nodes, self._opsets, self._device, self._evaluate = nodes, opsets, device, None
        self._on_torch = all(
            node.op_type in TORCH_OPS and node.attributes.get_int("to", 1) in FLOATS
            for node in nodes
        )
        # An imitated capture records Python calls, so it holds onnxruntime's too.
        self.capturable = self._on_torch or device == "cpu"
        if self._on_torch:
            arrays = {v.name: v.const_value.numpy() for v in read if v.const_value is not None}
            self._operands = {
                name: x.tolist() if x.dtype == np.int64 else torch.tensor(x, device=device)
                for name, x in arrays.items()
            }

    def on_host(self, values):
        """NumPy arrays in and out, on onnxruntime."""
        feeds = {value: values[value.name] for value in self._inputs}
        if self._evaluate is None:
            for value, array in feeds.items():
                value.dtype, value.shape = (
                    ir.DataType.from_numpy(array.dtype),
                    ir.Shape(array.shape),
                )
            self._evaluate = Evaluator(self._inputs, self._outputs, self._opsets)
        return {value.name: array for value, array in self._evaluate(feeds).items()}

    def on_device(self, values):
        if not self._on_torch:
            results = self.on_host({v.name: values[v.name].cpu().numpy() for v in self._inputs})
            return {name: torch.tensor(x, device=self._device) for name, x in results.items()}
        values = values | self._operands
        for node in self._nodes:
            operands = (values[value.name] for value in node.inputs)
            attributes = {name: a.value for name, a in node.attributes.items()}
            values[node.outputs[0].name] = TORCH_OPS[node.op_type](*operands, **attributes)
        return {value.name: values[value.name] for value in self._outputs}
