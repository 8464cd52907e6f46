"""Makes, walks and copies nodes.

A pass makes free-standing nodes with `op`, redirects uses to them, and ends with `extract` or
`tidy`, which copy only what the outputs need, in order. So no pass inserts, sorts or deletes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT, INT32, INT64, BOOL = (ir.DataType[name] for name in ("FLOAT", "INT32", "INT64", "BOOL"))

SHAPE_READERS = frozenset({"Shape", "Size"})
PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum"})
ROW_LOOKUPS = frozenset({"Gather", "GatherND"})
RESHAPERS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
"""Ops whose output holds each element of their first input once."""
MOVERS = RESHAPERS | {"Cast", "Concat", "Expand", "Gather", "Slice", "Split", "Tile"}
"""Ops that compute nothing."""


def constant(data: Any) -> ir.Value:
    """A constant from a tensor, an array, or Python numbers (int64 or float32)."""
    if not isinstance(data, ir.TensorProtocol):
        array = np.asarray(data)
        data = ir.Tensor(array.astype(np.float32) if array.dtype == np.float64 else array)
    return ir.Value(name="c", const_value=data, type=ir.TensorType(data.dtype), shape=data.shape)


def derived(compute: Callable[[], np.ndarray], dtype: ir.DataType, shape: Any) -> ir.TensorProtocol:
    """A weight that is computed each time it is read, and so holds no memory."""
    return ir.LazyTensor(lambda: ir.Tensor(compute(), dtype), dtype, ir.Shape(shape))


def make_node(
    op_type: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any
) -> ir.Node:
    """A node. Inputs that are not values or None become constants."""
    values = [v if v is None or isinstance(v, ir.Value) else constant(v) for v in inputs]
    made = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
    for output in made.outputs:
        output.name = op_type
    return made


class _Ops:
    """`op.Add(x, 1.0)` is the output of a new Add node."""

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: make_node(op_type, *inputs, **attributes).outputs[0]


op = _Ops()


def operand(node: ir.Node, index: int) -> ir.Value:
    """A required input."""
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def branch(node: ir.Node, taken: bool) -> ir.Graph:
    return attribute(node, "then_branch" if taken else "else_branch")


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs read."""
    values = [value for value in node.inputs if value is not None]
    for attr in node.attributes.data.values():  # The plain dict: this is a build's hottest loop.
        if attr.type is ir.AttributeType.GRAPH:
            graph = attr.value
            values += [v for inner in graph for v in reads(inner) if v.graph is not graph]
    return values


def replace(old: ir.Value, new: ir.Value) -> None:
    """Makes every reader of `old` read `new`. A graph output keeps its name and place."""
    if old.is_graph_output():
        new = op.Identity(new)
        new.name, new.type, new.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def ancestors(
    outputs: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda _: False
) -> list[ir.Node]:
    """The nodes that `outputs` need, each after its inputs. Values that `stop` are given."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    stack: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(outputs))]
    while stack:
        for value in stack[-1][1]:
            node = value.producer()
            if node is not None and node not in seen and not stop(value):
                seen.add(node)
                stack.append((node, iter(reads(node))))
                break
        else:
            if (done := stack.pop()[0]) is not None:
                order.append(done)
    return order


def follow(start: ir.Value, through: Callable[[ir.Node], bool]) -> Iterator[tuple[ir.Node, int]]:
    """Each use of `start`'s content, nearest first, going on past the nodes that `through`."""
    queue, seen = [start], set()
    for value in queue:
        for use in value.uses():
            if use.node.op_type in SHAPE_READERS:
                continue
            yield use
            if use.node not in seen and through(use.node):
                seen.add(use.node)
                queue += use.node.outputs


def dependents(graph: ir.Graph, sources: Iterable[ir.Value], *, shapes: bool) -> set[ir.Value]:
    """`sources` and every value computed from their content, or also from their `shapes`."""
    found = set(sources)
    for node in graph.all_nodes():
        if (shapes or node.op_type not in SHAPE_READERS) and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def extract(
    inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], opsets: dict[str, int]
) -> ir.Model:
    """A new model that computes `outputs` from `inputs`. Weights are shared, not copied.

    Names are made unique, and those of the inputs and outputs come first.
    """
    copies: dict[ir.Value, ir.Value] = {}
    taken: set[str] = set()

    def unique(name: str | None) -> str:
        name = name or "value"
        while name in taken:
            name = f"{name}_{len(taken)}"
        taken.add(name)
        return name

    def copy(value: ir.Value) -> ir.Value:
        if value not in copies:
            # Setting a value's dtype changes its type object, so the copy needs its own.
            own = shallow_copy(value.type)
            copies[value] = ir.Value(name=unique(value.name), type=own, shape=value.shape)
        return copies[value]

    for value in (*inputs, *outputs):
        copy(value)
    given = set(inputs)
    weights: dict[ir.Value, None] = {}
    nodes = []
    for node in ancestors(outputs, given.__contains__):
        for value in reads(node):
            if value.const_value is not None and value not in given:
                copy(value).const_value = value.const_value
                weights[copy(value)] = None
        attributes = list(node.attributes.data.values())
        for index, attr in enumerate(attributes):
            if attr.type == ir.AttributeType.GRAPH:
                graph = attr.value.clone(allow_outer_scope_values=True)
                for inner in graph.all_nodes():
                    for slot, outer in enumerate(inner.inputs):
                        inner.replace_input_with(slot, copies.get(outer, outer))
                attributes[index] = ir.AttrGraph(attr.name, graph)
        # A node may be needed for one output while another of its outputs is given.
        made = [ir.Value(name=unique(v.name)) if v in given else copy(v) for v in node.outputs]
        used = [None if value is None else copies[value] for value in node.inputs]
        nodes.append(ir.Node(node.domain, node.op_type, used, attributes, outputs=made))
    domains = {"", *(node.domain for node in nodes)}
    graph = ir.Graph(
        [copies[value] for value in inputs],
        [copies[value] for value in outputs],
        nodes=nodes,
        initializers=list(weights),
        opset_imports={domain: opsets.get(domain, 1) for domain in sorted(domains)},
        name="clikart",
    )
    return ir.Model(graph, ir_version=11)


def tidy(model: ir.Model) -> ir.Model:
    """The model with its new nodes in place, and its dead ones gone."""
    return extract(model.graph.inputs, model.graph.outputs, model.opset_imports)


def name_of(value: ir.Value) -> str:
    assert value.name is not None
    return value.name
