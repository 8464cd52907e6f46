"""Finds the inputs that hold recurrent state."""

import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, follow, name_of, operand
from clikart_builder.graph.recurrent import PAST, is_recurrent
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.signature import Input

_COPIES = ("Cast", "Identity")


def state_inputs(graph: ir.Graph) -> dict[ir.Value, Input]:
    """Each goes into one node and nowhere else, and that node's next state into one output."""
    found = {}
    for layer, node in enumerate(filter(is_recurrent, graph)):
        if (past := node.inputs[PAST]) is None:
            continue
        while (source := past.producer()) and source.op_type in _COPIES:
            past = operand(source, 0)
        after = [user for user, _ in follow(node.outputs[1], _copies)]
        made = [node.outputs[1], *(user.outputs[0] for user in after)]
        present = next((value for value in made if value.is_graph_output()), None)
        readers = [use for use in follow(past, _copies) if not _copies(use[0])]
        private = readers == [(node, PAST)] and all(map(_copies, after))
        if not (past.is_graph_input() and present is not None and private):
            raise ClikartError(
                f"The state of the model's {node.op_type} must come straight from an input, and go "
                f"straight to an output, with no other reader. {past.name!r} does not."
            )
        assert past.shape is not None
        sizes = [size for size in past.shape[1:] if isinstance(size, int)]
        if len(sizes) < len(past.shape) - 1:
            raise ClikartError(
                f"The state {past.name!r} is {past.shape}. Export it with fixed sizes but for "
                "the batch."
            )
        found[past] = Input(
            name=name_of(past),
            role="state",
            dtype=FLOAT.numpy().name,
            dims=(past.shape[0] if isinstance(past.shape[0], int) else "batch", *sizes),
            layer=layer,
            present=present.name,
        )
    return found


def _copies(node: ir.Node) -> bool:
    return node.op_type in _COPIES
