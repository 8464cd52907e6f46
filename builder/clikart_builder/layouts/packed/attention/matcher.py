"""Attention's matcher."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import ancestors, op
from clikart_builder.layouts.packed.attention.measure import measure
from clikart_builder.layouts.packed.attention.regions import Region, find_regions
from clikart_builder.layouts.packed.match import Match
from clikart_builder.layouts.survey import NotPageable, Survey
from clikart_plugins.ops.attention.params import AttentionParams, SharedAttention


def match_attention(survey: Survey, max_seq_len: int) -> list[Match]:
    matches = []
    for regions in find_regions(survey):
        writer, *readers = (_match(survey, region, max_seq_len) for region in regions)
        matches += [writer, *map(_sharing, [writer] * len(readers), readers, regions[1:])]
    return matches


def _match(survey: Survey, region: Region, max_seq_len: int) -> Match:
    params, order = measure(survey, region)
    if (params.window or 0) >= max_seq_len:  # A window that no built sequence outgrows is none.
        params = replace(params, window=None, chunked=False)

    size, stored = params.head_dim, zip((region.k, region.v), region.stored_dims, strict=True)
    k, v = (rows.by_head(own, 0 if region.latent else size) for rows, own in stored)
    if region.latent:
        row, half = op.Concat(k, v, axis=2), params.stored_dim
        if region.key_dim < size:
            row = op.Pad(row, [0, 0, 0, 0, 0, size - region.key_dim])
        k, v = (op.Slice(row, [start], [start + half], [2]) for start in (0, half))

    def reordered(heads: ir.Value, picks: np.ndarray) -> ir.Value:
        return heads if (np.diff(picks) > 0).all() else op.Gather(heads, picks, axis=1)

    def result(out: ir.Value) -> ir.Value:
        return region.out.of(reordered(out, order.argsort()), region.value_dim, size)

    q = reordered(region.q.by_head(region.key_dim, size), order)
    return Match(params, [q, k, v], region.out.value, result)


def _sharing(writer: Match, reader: Match, region: Region) -> Match:
    """`reader` without its own keys and values."""
    assert isinstance(writer.op, AttentionParams) and isinstance(reader.op, AttentionParams)
    if (reader.op.window or math.inf) > (writer.op.window or math.inf):
        raise NotPageable(
            f"a later layer reads keys of layer {region.layer} that have left its window"
        )
    # TensorRT cannot see the cache, so only this keeps the read behind the write.
    if writer.replaces.producer() not in ancestors([region.q.value]):
        raise NotPageable(f"two attentions read the keys of layer {region.layer} side by side")
    fields = {name: value for name, value in vars(reader.op).items() if name != "kind"}
    shared = SharedAttention(**fields, source=0)
    return reader._replace(op=shared, inputs=reader.inputs[:1], source=writer.replaces)
