"""Turns a model into an ONNX graph whose weights are inputs, named as its parameters."""

import io

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from clikart_builder.graph.files import flatten
from clikart_builder.sources.cached_decoder import Traceable, shape_of
from clikart_builder.sources.hooks.base import restore_domains
from clikart_builder.sources.inner_tensors import demote

OPSET = 18


class _WeightsAsInputs(torch.nn.Module):
    """Hides a module's weights from the exporter, which would copy them into one protobuf.

    They are passed as trailing inputs instead, and the tracer knows them by identity.
    """

    def __init__(self, module: Traceable) -> None:
        super().__init__()
        self.call = module.forward
        self.count = len(module.example)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(*inputs[: self.count])


def trace(module: Traceable) -> ir.Model:
    """Exports with the TorchScript tracer."""
    inputs = module.example | _tensors(module)
    buffer = io.BytesIO()
    with module.hooked():
        torch.onnx.export(
            _WeightsAsInputs(module).eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=[*module.output_shapes, *module.inner_shapes],
            dynamic_axes=module.input_axes,
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    model = ir.from_proto(onnx.load_from_string(buffer.getvalue()))
    restore_domains(model)
    return _finish(model, module)


def trace_symbolically(module: Traceable) -> ir.Model:
    """Exports with torch.export, which knows more operators and follows sizes symbolically."""
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in module.input_axes.values()]
    with module.hooked():
        program = torch.onnx.export(
            module.eval(),
            tuple(module.example.values()),
            input_names=list(module.example),
            output_names=[*module.output_shapes, *module.inner_shapes],
            dynamic_shapes=(tuple(shapes),),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # Not yet: it would fold the zeros that stand for weights.
            verbose=False,
        )
    assert program is not None
    graph, stored = program.model.graph, module.state_dict()
    for name in [name for name in graph.initializers if name in stored]:
        value = graph.initializers.pop(name)
        value.const_value, value.name = None, name.removeprefix("model.")
        graph.inputs.append(value)
    program.optimize()
    for value, name in zip(graph.outputs, module.output_shapes, strict=False):
        value.name = name  # The optimizer may have put another in its place.
    return _finish(program.model, module)


def _tensors(module: Traceable) -> dict[str, torch.Tensor]:
    return dict(module.model.named_parameters()) | dict(module.model.named_buffers())


def _finish(model: ir.Model, module: Traceable) -> ir.Model:
    """Names the dynamic axes, and drops the repeats that make up most of a traced graph."""
    passes.InlinePass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    flatten(model)
    graph = model.graph
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    demote(graph, module.inner_shapes)
    for value in graph.inputs:
        if (name := str(value.name)) in module.example:
            value.shape = ir.Shape(shape_of(module.example[name], module.input_axes[name]))
    for value, shape in zip(graph.outputs, module.output_shapes.values(), strict=True):
        value.shape = ir.Shape(shape)
    for hook in module.hooks:
        hook.finish(model)
    return model
