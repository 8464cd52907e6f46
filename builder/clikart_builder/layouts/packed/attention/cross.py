"""Cross-attention's matcher: it bounds each layer's, measures it, and proves our op equal."""

import math
from functools import partial

import numpy as np
import torch

from clikart_builder.decoder.detect import cache_path
from clikart_builder.graph.edit import ancestors, operand, reads
from clikart_builder.graph.trace import StepSize
from clikart_builder.layouts.packed.attention.measure import scaled_as
from clikart_builder.layouts.packed.attention.regions import rows_at, unscaled
from clikart_builder.layouts.packed.match import Match
from clikart_builder.layouts.packed.subgraph import Subgraph
from clikart_builder.layouts.survey import NotPageable, Survey
from clikart_plugins.ops.attention.params import AttentionParams, CrossAttention
from clikart_plugins.ops.attention.reference import plain_attention
from clikart_trt.bundle.signature import Input


def match_cross_attention(survey: Survey, encoder_len: int) -> list[Match]:
    keys, values = (
        sorted(survey.signature.having(role), key=lambda tensor: tensor.layer or 0)
        for role in ("cross_key", "cross_value")
    )
    if survey.signature.has_encoder and not len(keys) == len(values) > 0:
        raise NotPageable("it does not take each layer's cross-attention keys and values as inputs")
    return [_match(survey, *pair, encoder_len) for pair in zip(keys, values, strict=True)]


def _match(survey: Survey, key: Input, value: Input, encoder_len: int) -> Match:
    def refuse(cause: str) -> NotPageable:
        return NotPageable(f"in layer {key.layer}, cross-attention {cause}")

    keys, values = (cache_path(survey.inputs[t.name], survey.from_tokens) for t in (key, value))
    assert keys is not None and values is not None and values.softmax is not None
    if len(keys.products) > 1 or len(values.products) > 1:
        raise refuse("shares its keys with another layer")
    where = f"of layer {key.layer}'s cross-attention"
    q = rows_at(survey, unscaled(survey, keys.other), f"query {where}")
    out = rows_at(survey, values.products[0].outputs[0], f"output {where}", forward=True)
    given = [q.value, keys.past, values.past]
    inside = ancestors([out.value], lambda v: v in given or v not in survey.data)
    leaves = {v for node in inside for v in reads(node) if v.is_graph_input() and v in survey.data}
    if leaves - set(given):
        raise refuse("reads more than its q, k and v")
    stage = Subgraph(survey, given, [out.value, operand(values.softmax, 0)])

    def shape_of(tensor: Input, step: StepSize) -> tuple[int, ...]:
        return survey.trace(step).shape(survey.inputs[tensor.name])

    def run(step: StepSize, *arrays: np.ndarray) -> list[np.ndarray]:
        """Takes q `[T, H, D]`, and k and v `[keys, Hkv, D]`."""
        feeds = {q.value: q.from_packed(arrays[0])}
        for tensor, past, array in zip((key, value), given[1:], arrays[1:], strict=True):
            feeds[past] = np.empty(shape_of(tensor, step), np.float32)
            by_position = np.moveaxis(feeds[past], tensor.length_axis, 0)
            by_position[:] = array.reshape(by_position.shape)
        return stage(step, feeds)

    first, dims = StepSize(new=1, past=1), (key.head_size, value.head_size)
    length = shape_of(key, first)[key.length_axis]
    heads, kv_heads = q.width // dims[0], math.prod(shape_of(key, first)) // (length * dims[0])
    ones = np.ones((1, heads, dims[0]), np.float32)
    k, v = (np.zeros((length, kv_heads, size), np.float32) for size in dims)
    k[0, :, 0] = 1
    padded = scaled_as(
        AttentionParams.padded(heads, kv_heads, *dims),
        lambda product: float(run(first, product * ones, k, v)[1].flat[0]),
    )
    if padded is None or out.width != heads * dims[1]:
        raise refuse("is not a scaled product of q and k, with as many heads of values")
    fields = {name: held for name, held in vars(padded).items() if name != "kind"}
    params = CrossAttention(**fields, encoder_len=encoder_len)

    rng = np.random.default_rng(key.layer)
    for step in (step._replace(batch=1) for step in survey.steps):
        # Scores of a few units: neither a flat softmax nor one that picks a single key.
        spread = 2 / (params.scale * math.sqrt(dims[0]))
        arrays = [spread * rng.standard_normal((step.new, heads, dims[0]), np.float32)]
        arrays += [rng.standard_normal(array.shape, np.float32) for array in (k, v)]
        ours = plain_attention(params, *map(torch.from_numpy, arrays)).numpy()
        if not (error := abs(run(step, *arrays)[0] - out.from_packed(ours)).max()) < 1e-3:
            raise refuse(f"differs from ours by {error:.2g} on random input")
    result = partial(out.of, size=dims[1], padded=params.head_dim)
    return Match(params, [q.by_head(dims[0], params.head_dim)], out.value, result)
