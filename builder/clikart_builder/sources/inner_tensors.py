"""Names, in an export, the embeddings and hidden states that transformers knows.

They are traced as outputs, since that is the one way to find them in the graph, and then become
inner tensors again. `decoder/inner.py` opens the graph at them.
"""

from typing import Any

import onnx_ir as ir
import torch

from clikart_builder.decoder.inner import EMBEDDED, HIDDEN_STATES


def run_with_inner(model: Any, **inputs: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """The model's output, and its inner tensors by name, in the order in which they are made."""
    embedded: list[torch.Tensor] = []

    def keep(module: Any, arguments: Any, output: torch.Tensor) -> None:
        embedded.append(output.clone())  # Some models go on to change it in place.

    with model.get_input_embeddings().register_forward_hook(keep):
        output = model(**inputs, output_hidden_states=True)
    inner = {EMBEDDED: embedded[0]} if len(embedded) == 1 and embedded[0].ndim == 3 else {}
    states = output.get(HIDDEN_STATES) or ()
    inner |= {f"{HIDDEN_STATES}.{index}": state for index, state in enumerate(states)}
    return output, inner | ({HIDDEN_STATES: states[-1]} if states else {})


def demote(graph: ir.Graph, shapes: dict[str, list[int | str]]) -> None:
    """Takes the last outputs out of the list, and puts each on its tensor's way to its readers."""
    for name, shape in reversed(shapes.items()):
        source = graph.outputs.pop()
        source.name = f"before {name}"
        while (node := source.producer()) and node.op_type == "Identity" and _is_copy(source):
            source = node.inputs[0] or source
        if node is None:
            continue
        readers, copy = list(source.uses()), ir.node("Identity", [source])
        named = copy.outputs[0]
        named.name, named.dtype, named.shape = name, ir.DataType.FLOAT, ir.Shape(shape)
        graph.insert_after(node, copy)
        for reader, slot in readers:
            reader.replace_input_with(slot, named)


def _is_copy(value: ir.Value) -> bool:
    """Made only to be an output."""
    return not value.uses()
