"""How a kind of module gets its own form in an export."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

# The sizes that are traced. All different, and none of them 0 or 1, which pass for constants.
BATCH, NEW, PAST = 2, 3, 4


@dataclass(frozen=True)
class StateTensor:
    """An input of the export, and the output that feeds it in the next step."""

    name: str
    present: str
    example: torch.Tensor
    axes: dict[int, str] = field(default_factory=lambda: {0: "batch"})
    """Its dynamic axes. One named `past` starts empty, and is `total` in the output."""


@dataclass(frozen=True)
class LayerState:
    """One layer of transformers' cache, as plain tensors."""

    tensors: Sequence[StateTensor]
    to_layer: Callable[..., Any]
    """Makes the cache's layer from the values of `tensors`."""
    from_layer: Callable[[Any], Sequence[torch.Tensor]]
    """Their values after a step."""


class Hook:
    """Made anew for each export. Override what is needed, and add the class to `HOOKS`."""

    states: Sequence[StateTensor] = ()
    """Those that `finish` adds to the graph."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def first_cache(self) -> Any:
        """An empty cache for a model that fills the one it is given, but returns none."""
        return None

    def tracing(self) -> AbstractContextManager[Any]:
        """Entered around the trace, while all modules are still transformers' own."""
        return nullcontext()

    def forward_of(self, name: str, module: Any) -> Callable[..., Any] | None:
        """What runs in place of `module.forward` while tracing, or None to leave the module.

        It may call `emit_node`. Large parameters hold zeros then, so it passes them on as they are.
        """
        return None

    def state_of(self, index: int, layer: Any) -> LayerState | None:
        """Claims a layer of the cache that the unchanged model left after `[BATCH, PAST]` ids."""
        return None

    def finish(self, model: ir.Model) -> None:
        """Edits the traced graph. Its weights are still inputs, named as the parameters."""

    def make_runnable(self, model: ir.Model) -> None:
        """Rewrites nodes that onnxruntime lacks, in the copy that is checked against the model."""


def emit_node(
    op_type: str,
    inputs: Sequence[torch.Tensor | None],
    like: Sequence[torch.Tensor],
    domain: str = "",
    **attributes: int | float | str | list[int] | list[float],
) -> Sequence[torch.Tensor]:
    """Traces as one ONNX node, whose outputs have the shapes and types of `like`."""
    if not torch.jit.is_tracing():
        return torch.onnx.ops.symbolic_multi_out(
            f"{domain}::{op_type}",
            inputs,
            dict(attributes),
            dtypes=[tensor.dtype for tensor in like],
            shapes=[tensor.shape for tensor in like],
            version=1 if domain else None,
        )
    outlines = [([int(size) for size in tensor.shape], tensor.dtype) for tensor in like]
    kinds = {bool: "i", int: "i", float: "f", str: "s"}
    typed = {
        f"{name}_{kinds[type(value[0] if isinstance(value, list) else value)]}": value
        for name, value in attributes.items()
    }

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *given: Any) -> tuple[torch.Tensor, ...]:
            return tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in outlines)

        @staticmethod
        def symbolic(graph: Any, *given: Any) -> Any:
            values = [_absent(graph) if value is None else value for value in given]
            made = graph.op(
                f"{domain or _STANDARD}::{op_type}", *values, outputs=len(like), **typed
            )
            for value, (shape, dtype) in zip(made if like[1:] else [made], outlines, strict=True):
                tensor = torch._C.TensorType.get().with_dtype(dtype)
                value.setType(tensor.with_sizes([None] * len(shape)))
            return made

    return Node.apply(*inputs)


_STANDARD = "standard"
"""Stands for ONNX's own domain while tracing, since the tracer checks that against its opset."""


def restore_domains(model: ir.Model) -> None:
    model.opset_imports.pop(_STANDARD, None)
    for node in model.graph.all_nodes():
        if node.domain == _STANDARD:
            node.domain = ""


def _absent(graph: Any) -> Any:
    value = graph.op("prim::Constant")
    value.setType(torch._C.OptionalType.ofTensor())
    return value
