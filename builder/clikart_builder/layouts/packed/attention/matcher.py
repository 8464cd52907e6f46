"""Attention's matcher."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import op
from clikart_builder.layouts.packed.attention.measure import measure
from clikart_builder.layouts.packed.attention.regions import Region, Rows, find_regions
from clikart_builder.layouts.packed.match import Match
from clikart_builder.layouts.survey import Survey


def match_attention(survey: Survey, max_seq_len: int) -> list[Match]:
    return [_match(survey, region, max_seq_len) for region in find_regions(survey)]


def _match(survey: Survey, region: Region, max_seq_len: int) -> Match:
    params = measure(survey, region)
    if (params.window or 0) >= max_seq_len:  # A window that no built sequence outgrows is none.
        params = replace(params, window=None)

    def flat(rows: Rows, size: int) -> ir.Value:
        moved = op.Transpose(rows.value, perm=rows.tokens_first)
        heads = op.Reshape(moved, [-1, rows.width // size, size])
        if size < params.head_dim:
            heads = op.Pad(heads, [0, 0, 0, 0, 0, params.head_dim - size])
        return heads

    def result(out: ir.Value) -> ir.Value:
        if region.value_dim < params.head_dim:
            out = op.Slice(out, [0], [region.value_dim], [2])
        order = region.out.tokens_first
        shaped = op.Reshape(out, [region.out.shape[axis] for axis in order])
        return op.Transpose(shaped, perm=np.argsort(order).tolist())

    sizes = (region.key_dim, region.key_dim, region.value_dim)
    inputs = list(map(flat, (region.q, region.k, region.v), sizes))
    return Match(params, inputs, region.out.value, result)
