"""Opens a graph at its inner tensors: further outputs, and embeddings beside a checkpoint's ids."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    FLOAT,
    SHAPE_READERS,
    ancestors,
    follow,
    name_of,
    op,
    reads,
)
from clikart_plugins.errors import ClikartError

EMBEDDED = "clikart.embedded"
"""In our own export, the tensor for which transformers takes `inputs_embeds`."""
HIDDEN_STATES = "hidden_states"
_ADDED = "inputs_embeds"


def open_inner(
    model: ir.Model, outputs: Sequence[str], embeddings: bool
) -> tuple[list[str], str | None]:
    """Makes the tensors named `outputs` outputs, and lets our own export take embeddings.

    Returns the names of the outputs and of the input that it added. Call `tidy` afterwards.
    """
    graph = model.graph
    values = {value.name: value for node in graph for value in node.outputs}
    listed = [name_of(value) for value in graph.outputs]
    added = [name for name in dict.fromkeys(outputs) if name not in (*listed, "logits")]
    if unknown := [name for name in added if name not in values]:
        known = [name_of(value) for value in graph.outputs if _is_narrow(value)]
        known += [name for name in values if name and name.partition(".")[0] == HIDDEN_STATES]
        raise ClikartError(
            f"The model has no tensor {unknown[0]!r}. It has {', '.join(dict.fromkeys(known))}, "
            "and any inner tensor of an ONNX file may be named too."
        )
    for name in added:
        graph.outputs.append(output := op.Identity(values[name]))
        output.name = name
    embedded = values.get(EMBEDDED) if embeddings else None
    return added, _take_embeddings(graph, embedded) if embedded else None


def _is_narrow(value: ir.Value) -> bool:
    """Leaves the cache's many outputs out of a message."""
    return len(value.shape or ()) < 4


def _take_embeddings(graph: ir.Graph, embedded: ir.Value) -> str | None:
    """None if the model reads its ids elsewhere too, as with an embedding for each layer."""
    lookup = ancestors([embedded])
    sources = {v for node in lookup for v in reads(node) if v.is_graph_input()}
    if len(sources) != 1 or embedded.shape is None:
        return None
    (ids,) = sources
    if any(node not in lookup for node, _ in follow(ids, lambda n: n is not embedded.producer())):
        return None
    assert ids.dtype is not None and ids.shape is not None
    lookups = [use for use in ids.uses() if use.node.op_type not in SHAPE_READERS]
    readers, zero = list(embedded.uses()), np.zeros((), ids.dtype.numpy())
    given = ir.val(_ADDED, FLOAT, ir.Shape([*ids.shape, embedded.shape[-1]]))
    graph.inputs.append(given)
    valid = op.Max(ids, zero)
    for node, slot in lookups:
        node.replace_input_with(slot, valid)
    mixed = op.Where(op.Unsqueeze(op.Less(ids, zero), [2]), given, embedded)
    for node, slot in readers:
        node.replace_input_with(slot, mixed)
    return _ADDED
