"""Makes one ONNX model of several pieces, which runs the one that it is asked for.

Each onnxruntime session has threads of its own. With a session for each piece they would have to
sleep between steps, and waking them takes about as long as a small model's piece. In one session
they are still spinning when the next piece comes.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper


class Ports(NamedTuple):
    """How to call one piece of a model. Both mappings go from its own names to the model's."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    fixed: dict[str, np.ndarray]
    """The model's other inputs."""


def join(pieces: Sequence[onnx.ModelProto]) -> tuple[onnx.ModelProto, list[Ports]]:
    """Pieces share the inputs of one type and shape, and the outputs of one type."""
    graphs = [piece.graph for piece in pieces]
    inputs, input_names = _shared("input", (g.input for g in graphs), str)
    outputs, output_names = _shared(
        "output", (g.output for g in graphs), lambda kind: kind.tensor_type.elem_type
    )
    types = {name: kind.tensor_type.elem_type for name, kind in outputs.items()}

    bits = [f"clikart.piece.{bit}" for bit in range((len(graphs) - 1).bit_length())]

    def graph(first: int, count: int) -> onnx.GraphProto:
        """Chooses among the pieces from `first` on, by the lowest `count` bits of their numbers."""
        if not count:
            return _branch(graphs[first], input_names[first], output_names[first], types)
        if (middle := first + (1 << count - 1)) >= len(graphs):
            return graph(first, count - 1)
        suffix = f".{middle}" if count < len(bits) else ""
        made = {name + suffix: kind for name, kind in types.items()}
        sides = {"then_branch": graph(middle, count - 1), "else_branch": graph(first, count - 1)}
        choice = helper.make_node("If", [bits[count - 1]], list(made), **sides)
        return helper.make_graph([choice], f"choice{suffix}", [], _declared(made))

    opsets = {opset.domain: opset for piece in pieces for opset in piece.opset_import}
    model = onnx.ModelProto(
        ir_version=pieces[0].ir_version,
        opset_import=opsets.values(),
        graph=graph(0, len(bits)),
    )
    model.graph.input.extend(helper.make_value_info(*pair) for pair in inputs.items())
    model.graph.input.extend(
        helper.make_tensor_value_info(b, onnx.TensorProto.BOOL, []) for b in bits
    )
    empty = {name: _empty(kind.tensor_type) for name, kind in inputs.items()}
    return model, [
        Ports(*names, empty | {bit: np.array(index >> n & 1, bool) for n, bit in enumerate(bits)})
        for index, names in enumerate(zip(input_names, output_names, strict=True))
    ]


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and all that its nodes hold."""
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs_of(attribute.g)


def _shared(
    role: str,
    pieces: Iterable[Sequence[onnx.ValueInfoProto]],
    key: Callable[[onnx.TypeProto], Hashable],
) -> tuple[dict[str, onnx.TypeProto], list[dict[str, str]]]:
    """The model's values, and for each piece the names that its own have there."""
    known: dict[Hashable, str] = {}
    types, names = {}, list[dict[str, str]]()
    for values in pieces:
        seen: Counter[Hashable] = Counter()
        names.append({})
        for value in values:
            seen[kind := key(value.type)] += 1
            name = known.setdefault((kind, seen[kind]), f"clikart.{role}.{len(known)}")
            names[-1][value.name], types[name] = name, value.type
    return types, names


def _branch(
    piece: onnx.GraphProto, inputs: dict[str, str], outputs: dict[str, str], types: dict[str, int]
) -> onnx.GraphProto:
    nodes = [helper.make_node("Identity", [outer], [own]) for own, outer in inputs.items()]
    own_names = {outer: own for own, outer in outputs.items()}
    made = {own_names.get(name, f"{name}.unused"): kind for name, kind in types.items()}
    for name in (name for name in made if name not in outputs):
        nothing = helper.make_tensor("", made[name], [0], [])
        nodes.append(helper.make_node("Constant", [], [name], value=nothing))
    known = [*piece.input, *piece.value_info]
    return helper.make_graph(
        [*nodes, *piece.node], piece.name, [], _declared(made), piece.initializer, value_info=known
    )


def _declared(types: dict[str, int]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]


def _empty(kind: onnx.TypeProto.Tensor) -> np.ndarray:
    """With no tokens."""
    shape = [dim.dim_value for dim in kind.shape.dim]
    return np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))
