"""The double's layers for a hand-made network. They become the ONNX model that a parser gives."""

import numpy as np
import onnx
from onnx import helper

from tests.support.double.builder import TYPE_NAMES, INetworkDefinition, Strict

ONNX_TYPES = {name: code for code, name in TYPE_NAMES.items()}


class ITensor(Strict):
    name = shape = None

    def __init__(self, name, code, shape):
        self.name, self._code, self.shape = name, code, tuple(shape)

    def _info(self):
        dims = [None if size < 0 else size for size in self.shape]
        return helper.make_tensor_value_info(self.name, self._code, dims)


class ILayer(Strict):
    def __init__(self, op_type, inputs, output):
        self._op_type, self._inputs, self._output = op_type, inputs, output

    def get_output(self, index):
        return [self._output][index]


class IShuffleLayer(ILayer):
    @property
    def reshape_dims(self):
        return self._output.shape

    @reshape_dims.setter
    def reshape_dims(self, dims):
        self._output.shape = tuple(dims)


class HandMade(INetworkDefinition):
    """A network that no parser has filled."""

    def __init__(self):
        self._inputs, self._outputs, self._layers, self._weights = [], [], [], []

    def get_input(self, index):
        return super().get_input(index) if "_model" in vars(self) else self._inputs[index]

    def add_input(self, name, dtype, shape):
        self._inputs.append(ITensor(name, ONNX_TYPES[dtype.name], shape))
        self.num_inputs += 1
        return self._inputs[-1]

    def add_constant(self, shape, weights):
        """As in TensorRT, the array is read only when the network is built."""
        assert weights.flags.c_contiguous and tuple(shape) == weights.shape
        code = helper.np_dtype_to_tensor_dtype(weights.dtype)
        self._weights.append((ITensor(f"weight{len(self._weights)}", code, shape), weights))
        return ILayer("Constant", [], self._weights[-1][0])

    def add_matrix_multiply(self, input0, op0, input1, op1):
        assert op0.name == op1.name == "NONE" and input0._code == input1._code
        return self._add(ILayer, "MatMul", [input0, input1], (input0.shape[0], input1.shape[1]))

    def add_shuffle(self, input):
        return self._add(IShuffleLayer, "Reshape", [input], input.shape)

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        assert not shape_inputs
        layer = self._add(ILayer, plugin.plugin_name, inputs, inputs[0].shape)
        layer._plugin = plugin
        return layer

    def mark_output(self, tensor):
        self._outputs.append(tensor)

    def _add(self, kind, op_type, inputs, shape):
        output = ITensor(f"tensor{len(self._layers)}", inputs[0]._code, shape)
        self._layers.append(kind(op_type, inputs, output))
        return self._layers[-1]

    def _finish(self):
        nodes, self._plugins = [], []
        weights = [onnx.numpy_helper.from_array(a, tensor.name) for tensor, a in self._weights]
        for layer in self._layers:
            inputs, output = [tensor.name for tensor in layer._inputs], layer._output
            if isinstance(layer, IShuffleLayer):
                inputs.append(f"{output.name}.shape")
                weights.append(onnx.numpy_helper.from_array(np.array(output.shape), inputs[1]))
            plugin = vars(layer).get("_plugin")
            domain = plugin.plugin_namespace if plugin else ""
            nodes.append(helper.make_node(layer._op_type, inputs, [output.name], domain=domain))
            self._plugins += [(nodes[-1], plugin)] if plugin else []
        inner = [layer._output for layer in self._layers if layer._output not in self._outputs]
        inputs, outputs, inner = (
            [tensor._info() for tensor in group] for group in (self._inputs, self._outputs, inner)
        )
        graph = helper.make_graph(nodes, "hand-made", inputs, outputs, weights, value_info=inner)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("clikart", 1)]
        self._model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
