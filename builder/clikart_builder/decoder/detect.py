"""Finds what each input of a decoder is for, from where its content flows."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from clikart_builder.decoder.outputs import choose_outputs
from clikart_builder.decoder.states import state_inputs
from clikart_builder.decoder.token_ids import APPENDS, find_tokens, weight_sizes
from clikart_builder.graph.edit import (
    BOOL,
    MOVERS,
    PRODUCTS,
    ancestors,
    attribute,
    dependents,
    follow,
    name_of,
    reads,
)
from clikart_builder.graph.trace import StepSize, Trace, TraceError, Tracer
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.signature import Dim, Input, Role, Signature

_LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND"})
_KEEP_POSITIONS = MOVERS | _LOOKUPS | {"Add", "Clip", "Div", "Einsum", "MatMul", "Mul", "Sub"}


class CachePath(NamedTuple):
    """How one KV input reaches attention."""

    past: ir.Value
    append: ir.Node | None
    """Joins the past and the step's new rows. None for cross-attention."""
    new: ir.Value | None
    present: ir.Value | None
    products: list[ir.Node]
    other: ir.Value
    """The first product's other operand: the query, or the attention weights."""
    reached: set[ir.Value]
    """The values that carry its rows."""
    softmax: ir.Node | None
    """What exponentiates the scores. Set for values, and None for keys."""


def cache_path(
    past: ir.Value, from_tokens: set[ir.Value], *, weighted: bool = False
) -> CachePath | None:
    """The way from `past` to attention's products, or None if it is not a KV input. With
    `weighted`, the way from a growing input to its product with a weight."""
    if not (past.dtype and past.dtype.is_floating_point() and past.shape and len(past.shape) > 2):
        return None
    reached, products = {past}, []
    append = new = present = None

    def carries(node: ir.Node) -> bool:
        if node.op_type in ("Mul", "Div"):
            return all(v in reached or v not in from_tokens for v in node.inputs)
        return node.op_type in MOVERS or node.op_type in APPENDS

    for node, _ in follow(past, carries):
        if node.op_type in PRODUCTS and node not in products:
            products.append(node)
        elif carries(node):
            fresh = [v for v in reads(node) if v in from_tokens and v not in reached]
            if append is None and node.op_type in APPENDS and fresh:
                append, new = node, fresh[-1]
            reached.update(node.outputs)
            present = present or next((v for v in node.outputs if v.is_graph_output()), None)
    if products[1:] and past.graph:
        products.sort(key=past.graph.index)
    others = [v for node in products[:1] for v in reads(node) if v not in reached]
    if not others or (others[0] in from_tokens) == weighted:
        return None
    if not present and (append or weighted):
        return None
    softmax = softmax_of(others[0], from_tokens)
    return CachePath(
        past, append, new, present if append else None, products, others[0], reached, softmax
    )


def softmax_of(weights: ir.Value, from_tokens: set[ir.Value]) -> ir.Node | None:
    """What exponentiates the scores, if `weights` are attention's."""
    before = ancestors([weights], lambda v: v not in from_tokens or _made_by(v, PRODUCTS))
    # Only attention multiplies two values that both come from the tokens.
    scored = any(
        (source := v.producer())
        and source.op_type in PRODUCTS
        and all(x in from_tokens for x in reads(source))
        for node in before
        for v in reads(node)
    )
    kinds = ("Softmax", "LogSoftmax", "Exp") if scored else ("Softmax",)
    return next((node for kind in kinds for node in before if node.op_type == kind), None)


def _made_by(value: ir.Value, op_types: frozenset[str]) -> bool:
    node = value.producer()
    return node is not None and node.op_type in op_types


def detect(
    model: ir.Model,
    outputs: Sequence[str] = (),
    inner: Sequence[str] = (),
    added: str | None = None,
) -> Signature:
    """`outputs` are to be kept. `inner` and `added` are the outputs and input of `open_inner`."""
    graph = model.graph
    for value in graph.inputs:
        if value.shape is None or value.dtype is None:
            raise ClikartError(f"The input {value.name!r} has no tensor type or no shape.")
    ids, table_rows = find_tokens(graph, added)
    from_tokens = dependents(graph, [ids], shapes=False)
    paths = [path for value in graph.inputs if (path := cache_path(value, from_tokens))]
    recurrent = state_inputs(graph)
    if not recurrent and not any(path.append for path in paths):
        raise ClikartError(
            "The model has no KV cache: no input is a past key or value that attention reads and "
            "an output extends. Export it with its past (in optimum, the task "
            "text-generation-with-past), or give the Hugging Face model itself."
        )
    _refuse_weighted_rows(graph, paths, from_tokens)
    found = _kv_inputs(graph, paths) | recurrent
    found |= {v: _token_input(v) for v in graph.inputs if v is ids or v.name == added}
    for value in graph.inputs:
        if value not in found:
            found[value] = _other_input(value, ids, paths)
    # Positions that make a bias of the scores reach the softmax as a mask does, but are shorter.
    masks = [v for v, tensor in found.items() if tensor.role == "mask" and v.uses()]
    short = [v for v in masks if ids.shape and v.shape == ids.shape[:2] and "pos" in name_of(v)]
    if len(masks) == 2 and len(short) == 1:
        found[short[0]] = _input(short[0], "positions", ("batch", "new"))
    for role in ("positions", "mask"):
        rivals = [value for value, t in found.items() if t.role == role and len(t.dims) == 2]
        read = [value for value in rivals if value.uses()] or rivals[:1]
        found |= {v: _input(v, "constant", (1, 1)) for v in rivals if v not in read}
        if len(read) > 1:
            raise ClikartError(
                f"The inputs {[value.name for value in read]} are all read like {role}, and a "
                "decoder has one such input. Export the model without the extra ones."
            )
    inputs = tuple(found[value] for value in graph.inputs)
    signature = Signature(
        inputs=inputs, logits=None, vocab=0, table_rows=table_rows, capacity=_capacity(paths)
    )
    signature, traced = _measure(model, signature, paths)
    states = {tensor.present for tensor in signature.inputs}
    candidates = [value for value in graph.outputs if value.name not in states]
    products = {path.products[0] for path in paths}
    last = [node for node in graph if node in products][-1:]
    late = dependents(graph, [node.outputs[0] for node in last] or [ids], shapes=False)
    unasked = [value for value in candidates if value in late and value.name not in inner]
    signature, many = choose_outputs(signature, candidates, unasked, traced, from_tokens, outputs)
    further = (replace(tensor, inner=tensor.name in inner) for tensor in signature.further)
    signature = replace(signature, further=tuple(further))
    return _with_single_axes(signature, many)


def _token_input(value: ir.Value) -> Input:
    assert value.shape is not None
    if len(value.shape) == 2:
        return _input(value, "ids", ("batch", "new"))
    return _input(value, "embeddings", ("batch", "new", _embedding_size(value)))


def _embedding_size(value: ir.Value) -> int:
    """Where the file leaves it symbolic, the first weight that meets the embeddings has it."""
    assert value.shape is not None
    if isinstance(size := value.shape[2], int):
        return size
    for node, slot in follow(value, lambda node: node.op_type not in PRODUCTS):
        if node.op_type in ("MatMul", "Gemm") and slot == 0 and (sizes := weight_sizes(node)):
            return sizes[0]
    raise ClikartError(f"The embeddings {value.name!r} have no fixed size. Export them with one.")


def _input(value: ir.Value, role: Role, dims: tuple[Dim, ...]) -> Input:
    """Where the file fixes a size, that size stands in place of the dimension's name."""
    assert value.shape is not None and value.dtype is not None
    sizes = tuple(
        size if isinstance(size, int) and dim != "total" else dim
        for size, dim in zip(value.shape, dims, strict=True)
    )
    return Input(name=name_of(value), role=role, dtype=value.dtype.numpy().name, dims=sizes)


def _length_axis(path: CachePath) -> int:
    shape = path.past.shape
    assert shape is not None
    if path.append and path.append.op_type == "Concat" and path.past in path.append.inputs:
        return attribute(path.append, "axis") % len(shape)
    dynamic = [axis for axis in range(1, len(shape)) if shape.is_dynamic(axis)]
    return dynamic[0] if len(dynamic) == 1 else len(shape) - 2


def _capacity(paths: list[CachePath]) -> int | None:
    """The length of a cache that the file fixes."""
    for path in paths:
        assert path.past.shape is not None
        if path.append and isinstance(length := path.past.shape[_length_axis(path)], int):
            if path.append.op_type == "Concat":
                raise ClikartError(
                    f"The KV input {path.past.name!r} has a fixed past length of {length}. "
                    "Export the model with that axis dynamic."
                )
            return length
    return None


def _refuse_weighted_rows(
    graph: ir.Graph, paths: list[CachePath], from_tokens: set[ir.Value]
) -> None:
    """A cache whose rows first meet a weight has no path, and would pass for another input."""
    known = {path.past for path in paths}
    for past in (value for value in graph.inputs if value not in known):
        if cache_path(past, from_tokens, weighted=True):
            raise ClikartError(
                f"The model multiplies all cached rows of {past.name!r} by a weight in every step, "
                "to make a bias of the scores from them or to expand a latent. No layout does "
                "that. For a latent, build the Hugging Face model in place of its ONNX file."
            )


def _kv_inputs(graph: ir.Graph, paths: list[CachePath]) -> dict[ir.Value, Input]:
    order = {node: index for index, node in enumerate(graph)}
    counts: dict[Role, int] = {}
    found = {}
    for path in sorted(paths, key=lambda path: order[path.products[0]]):
        role: Role
        if path.append is None:
            role, length = "cross_value" if path.softmax else "cross_key", "encoder"
        else:
            # A latent is read as key and as value. The rotary key beside it takes the second place.
            beside = any(
                other.products[0] is path.products[0] and len(other.products) > len(path.products)
                for other in paths
            )
            role = "value" if path.softmax or beside else "key"
            length = "past" if path.append.op_type == "Concat" else "total"
        # Sizes that the file leaves symbolic start at 1, until `_measure` finds them.
        dims: list[Dim] = ["batch"] + [1] * (len(path.past.shape or ()) - 1)
        dims[_length_axis(path)] = length
        counts[role] = counts.get(role, 0) + 1
        found[path.past] = replace(
            _input(path.past, role, tuple(dims)),
            layer=counts[role] - 1,
            present=path.present.name if path.present else None,
        )
    if counts.get("key") != counts.get("value"):
        raise ClikartError(
            f"Attention reads {counts.get('key', 0)} of the model's inputs as past keys and "
            f"{counts.get('value', 0)} as past values, and needs one of each per layer. A cache "
            "that joins both in one tensor is not supported."
        )
    return found


def _other_input(value: ir.Value, ids: ir.Value, paths: list[CachePath]) -> Input:
    assert value.shape is not None and value.dtype is not None and ids.shape is not None
    rank, integer = len(value.shape), value.dtype.is_integer()
    softmaxes = {path.softmax for path in paths}
    near = {node for node, _ in follow(value, lambda node: node not in softmaxes)}
    masked = [path for path in paths if path.softmax in near]
    if rank == 0 or value.shape == [1] or (rank == 1 and value.dtype == BOOL):
        counts = integer and (masked or any(path.append in near for path in paths))
        tensor = _input(value, "past_length" if counts else "constant", (1,) * rank)
        # A flag picks the branch with a past. A count of logits to keep is 0 for all of them.
        return replace(tensor, fill=int(value.dtype == BOOL))
    if rank == 1 and integer:
        kept = follow(value, lambda node: node.op_type in MOVERS)
        if any(node.op_type == "TensorScatter" for node, _ in kept):
            return _input(value, "past_length", ("batch",))
        return _input(value, "positions", ("new",))
    if rank == 2:
        if integer and (_is_position(value) or (not masked and value.shape == ids.shape[:2])):
            return _input(value, "positions", ("batch", "new"))
        if masked and not any(path.append for path in masked):
            return _input(value, "encoder_mask", ("batch", "encoder"))
        return _input(value, "mask", ("batch", "total"))
    if rank == 3 and integer and _is_position(value) and value.shape.is_static(0):
        return _input(value, "positions", (1, "batch", "new"))  # one row for each rotary axis
    before_products = follow(value, lambda node: node.op_type not in PRODUCTS)
    if rank == 4 and any(node in softmaxes for node, _ in before_products):
        if integer:
            raise ClikartError(
                f"The 4-D mask {value.name!r} holds integers. Export it as bool or additive floats."
            )
        return _input(value, "pair_mask", ("batch", 1, "new", "total"))
    outputs = value.graph.outputs if value.graph else ()
    stateful = any(out.shape and out.shape[1:] == value.shape[1:] for out in outputs)
    if rank == 3 and not stateful and value.shape.is_static(2):
        return _input(value, "encoder_states", ("batch", "encoder", 1))
    raise ClikartError(
        f"The input {value.name!r} {value.shape} is not token ids, positions, a mask or a KV "
        "cache. Other state is taken only where it feeds a CausalConvWithState or LinearAttention "
        "node. Export the model with those, as onnxruntime-genai does, or build its checkpoint."
    )


def _is_position(value: ir.Value) -> bool:
    """Positions reach an angle or a table as they are. A mask gets there only by being summed."""
    moved = follow(value, lambda node: node.op_type in MOVERS)
    if any(node.op_type in ("CumSum", "ReduceSum") for node, _ in moved):
        return False

    def keeps(node: ir.Node) -> bool:
        return node.op_type in _KEEP_POSITIONS and attribute(node, "to") != BOOL

    return any(
        node.op_type in ("Cos", "Sin") or (node.op_type in _LOOKUPS and slot == 1)
        for node, slot in follow(value, keeps)
    )


def _measure(
    model: ir.Model, signature: Signature, paths: list[CachePath]
) -> tuple[Signature, list[tuple[StepSize, Trace]]]:
    """Fills in the sizes that the file names symbolically, or claims and does not keep.

    Also gives the traces of the smallest step and, if the graph takes one, of a longer.
    """
    tracer = Tracer(model)
    batch, new = (size if isinstance(size, int) else 1 for size in signature.tokens.dims[:2])
    step = StepSize(new=new, past=2, batch=batch)
    for _ in range(len(paths) + 1):
        trace, failure = tracer.start(signature, step), None
        try:
            trace.run()
        except TraceError as error:
            failure = error
        resolved = _with_head_sizes(signature, paths, trace, step.tokens)
        if resolved == signature:
            break
        signature = resolved
    if failure:
        raise failure
    traced = [(step, trace)]
    with suppress(TraceError):
        traced.append((step._replace(new=3), tracer.step(signature, step._replace(new=3))))
    return signature, traced if signature.tokens.dims[1] == "new" else traced[:1]


def _with_single_axes(signature: Signature, many: bool) -> Signature:
    """Fixes at 1 the axes that the file calls dynamic, but that work at no other size."""
    single = set() if many else {"new"}
    if any(t.dims[0] != "batch" for t in signature.kv) and signature.tokens.dims[0] == "batch":
        single.add("batch")
    inputs = (
        replace(tensor, dims=tuple(1 if dim in single else dim for dim in tensor.dims))
        for tensor in signature.inputs
    )
    return replace(signature, inputs=tuple(inputs))


def _with_head_sizes(
    signature: Signature, paths: list[CachePath], trace: Trace, tokens: int
) -> Signature:
    """Takes symbolic sizes from the rows being appended. Untraced layers copy the last traced."""
    tensors = {tensor.name: tensor for tensor in signature.inputs}
    sizes: list[int] = []
    for path in sorted(paths, key=lambda path: tensors[name_of(path.past)].layer or 0):
        tensor, declared = tensors[name_of(path.past)], path.past.shape or ()
        axes = [axis for axis in range(1, len(tensor.dims)) if axis != _length_axis(path)]
        if len(tensor.dims) == 3:  # its first axis may be batch x heads
            axes.insert(0, 0)
        if path.new in trace.shapes and path.append:
            rows = trace.shapes[path.new]
            if path.past in path.append.inputs:
                sizes = [rows[axis] for axis in axes]
            else:  # a scatter takes its rows with the leading axes in some other order
                sizes = [math.prod(rows[:-1]) // tokens, rows[-1]]
        dims = list(tensor.dims)
        for axis, size in zip(axes, sizes, strict=False):
            if not isinstance(declared[axis], int) and (axis or size > 1):
                dims[axis] = size
        tensors[tensor.name] = replace(tensor, dims=tuple(dims))
    return replace(signature, inputs=tuple(tensors.values()))
