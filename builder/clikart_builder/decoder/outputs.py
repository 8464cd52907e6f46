"""Tells a decoder's heads from its hidden states, and chooses the outputs that a build keeps."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, PRODUCTS, ancestors, name_of, reads
from clikart_builder.graph.trace import StepSize, Trace
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.signature import Output, Signature
from clikart_trt.specs import Shape

_SAMPLERS = frozenset({"LogSoftmax", "ReduceMax", "Softmax", "TopK"})
Traced = Sequence[tuple[StepSize, Trace]]


def choose_outputs(
    signature: Signature,
    candidates: Sequence[ir.Value],
    final: Collection[ir.Value],
    traced: Traced,
    from_tokens: set[ir.Value],
    asked: Sequence[str],
) -> tuple[Signature, bool]:
    """Keeps every head, or with no head every per-token output, and those `asked` for.

    `candidates` are the outputs outside the cache. Only the `final` ones, which the file lists and
    the last attention reaches, are kept unasked. Also says whether `new` may exceed 1.
    """

    def shapes(steps: Traced) -> dict[ir.Value, Shape]:
        floats = (v for v in candidates if v in from_tokens and v.dtype == FLOAT)
        return {v: shape for v in floats if (shape := _per_token(v, steps)) is not None}

    def chosen(found: dict[ir.Value, Shape]) -> tuple[ir.Value | None, list[ir.Value]]:
        own = {value: shape for value, shape in found.items() if value in final}
        heads = _heads(own, from_tokens, signature.table_rows)
        logits = next((value for value in heads if len(own[value]) == 1), None)
        return logits, [value for value in own if value in heads or not heads]

    # A graph may give only its last token's logits, and then takes one token at a time.
    found, many = shapes(traced), len(traced) > 1
    logits, kept = chosen(found)
    single = shapes(traced[:1])
    if logits is None and (not kept or chosen(single)[0] is not None):
        found, many, (logits, kept) = single, False, chosen(single)
    if not kept:
        raise ClikartError(
            "The model has no output of floats for each token, such as logits or hidden states. "
            "Export it with one."
        )
    by_name = {name_of(value): value for value in found}
    by_name = ({"logits": logits} if logits else {}) | by_name
    for name in asked:
        if name not in by_name:
            raise ClikartError(
                f"{name!r} cannot be kept: it is not floats of one shape for each token. Such "
                f"outputs here are {', '.join(name_of(value) for value in found)}."
            )
    further = tuple(
        Output(name=name_of(value), shape=found[value])
        for value in dict.fromkeys([*kept, *map(by_name.__getitem__, asked)])
        if value is not logits
    )
    if logits is not None:
        signature = replace(signature, logits=name_of(logits), vocab=found[logits][0])
    return replace(signature, further=further), many


def _per_token(value: ir.Value, traced: Traced) -> Shape | None:
    """The shape of one token's part, if that is the same in every step."""
    parts = set()
    for step, trace in traced:
        shape = trace.shape(value)
        leads = ((step.batch, step.new), (step.tokens,))
        parts.add(next((shape[len(lead) :] for lead in leads if shape[: len(lead)] == lead), None))
    return parts.pop() if len(parts) == 1 else None


def _heads(
    shapes: dict[ir.Value, Shape], from_tokens: set[ir.Value], table_rows: int | None
) -> list[ir.Value]:
    """One output for each final projection, the likeliest to score the vocabulary first.

    A hidden state is no head. It is a sum along the residual stream, so it has the input itself in
    it, or one projection's result beside that of an earlier one.
    """

    def projected(value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and node.op_type in PRODUCTS and value in from_tokens

    groups: dict[frozenset[ir.Value], list[ir.Value]] = {}
    for value, shape in shapes.items():
        after = ancestors([value], lambda v: v not in from_tokens or projected(v))
        read = {value, *(v for node in after for v in reads(node) if v in from_tokens)}
        results = frozenset(filter(projected, read))
        earlier = (v for node in ancestors(results) for v in reads(node))
        residual = any(v.is_graph_input() for v in read) or not results.isdisjoint(earlier)
        if not residual or shape == (table_rows,):
            groups.setdefault(results, []).append(value)

    def depth(value: ir.Value) -> tuple[bool, int]:
        """Logits are capped or scaled after their projection, and probabilities made of them."""
        node = value.producer()
        return node is None or node.op_type not in _SAMPLERS, len(ancestors([value]))

    def rank(value: ir.Value) -> tuple[bool, int, int]:
        products = sum(node.op_type in PRODUCTS for node in ancestors([value]))
        widest = -shapes[value][-1] if shapes[value] else 0
        return shapes[value] != (table_rows,), widest, products

    return sorted((max(group, key=depth) for group in groups.values()), key=rank)
