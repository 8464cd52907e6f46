"""Makes a packed graph's op nodes into nodes of the TensorRT plugin."""

from collections.abc import Sequence

import onnx_ir as ir

from clikart_plugins.ops.base import DOMAIN, Op
from clikart_plugins.state import CacheLayout
from clikart_plugins.tensorrt.host import plugin_fields
from clikart_plugins.tensorrt.inputs import engine_inputs, index_inputs
from clikart_plugins.tensorrt.plugin import VERSION


def bind_plugins(model: ir.Model, ops: Sequence[Op], layout: CacheLayout) -> None:
    """Adds the index inputs to the graph and its op nodes, and each op's attributes."""
    indices = {
        name: ir.val(name, ir.DataType.INT32, tensor.dims)
        for name, tensor in engine_inputs(ops, layout).items()
    }
    model.graph.inputs.extend(indices.values())
    model.opset_imports[DOMAIN] = 1
    by_op = index_inputs(ops, layout)
    for node in (node for node in model.graph if node.domain == DOMAIN):
        index = node.attributes["layer"].as_int()
        for tensor in by_op.get(index, ()):
            node.resize_inputs(len(node.inputs) + 1)
            node.replace_input_with(len(node.inputs) - 1, indices[tensor.name])
        attributes = {
            name: data.tolist() for name, data in plugin_fields(index, ops[index]).items()
        }
        attributes |= {"plugin_version": VERSION, "plugin_namespace": DOMAIN}
        node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
