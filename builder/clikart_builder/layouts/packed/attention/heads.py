"""Learns what a packed graph does to q, k and v between their products and the op, by running it,
and proves that a fused op does the same.

The proof has three parts. The nodes there can only move, scale, add and normalize, so nothing
begins to act at sizes or positions that were not tried. On random products and random angles, the
op's definition gives their results. And the cosines and sines that it takes to be equal are so at
every position.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
import xxhash

from clikart_builder.graph.edit import (
    FLOAT,
    MOVERS,
    ancestors,
    attribute,
    dependents,
    op,
    operand,
    reads,
)
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.layouts.packed.attention.measure import rounded
from clikart_builder.layouts.packed.attention.regions import Rows
from clikart_builder.layouts.packed.finish import token_axis
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.attention.heads import HeadSplitter
from clikart_plugins.ops.attention.params import AttentionParams, FusedAttention, RotaryAttention
from clikart_trt.bundle.program import POSITION_IDS

_PLAIN = MOVERS | {"Add", "Div", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub"}
_PLAIN |= {"ReduceMean", "ReduceSum", "RMSNormalization"}
_LARGE, _SMALL = 2.0**20, 2.0**-14
"""Inputs beside which a norm's epsilon is nothing, and is most of the sum."""
_POSITIONS_AT_ONCE = 8192


class Unusual(Exception):
    """The layer's q, k and v have another form, and stay in the graph."""


class Angles(NamedTuple):
    """Which columns of some tables hold the cosines and sines."""

    tables: tuple[Rows, ...]
    """Values that follow from the positions alone."""
    columns: np.ndarray
    """`[rotary_dim]`, into the tables side by side, from 1. A negative one is negated."""
    digest: str
    """Of their content at every position."""


class Heads(NamedTuple):
    op: FusedAttention
    sources: list[Rows]
    """Side by side, they are the op's product."""
    angles: Angles | None


class HeadProver:
    def __init__(
        self, model: ir.Model, is_source: Callable[[ir.Value], bool], max_seq_len: int
    ) -> None:
        graph, self._opsets = model.graph, model.opset_imports
        self._is_source, self._max_seq_len = is_source, max_seq_len
        self._positions = next(value for value in graph.inputs if value.name == POSITION_IDS)
        self._data = dependents(graph, set(graph.inputs) - {self._positions}, shapes=False)
        self._by_position = dependents(graph, [self._positions], shapes=False) - self._data
        self._digests: dict[tuple, str] = {}

    def prove(self, params: AttentionParams, qkv: Sequence[ir.Value]) -> Heads:
        """Raises `Unusual` unless a fused op can stand for `params` on these values."""
        sources, tables = self._bound(qkv)
        given = [*(rows.value for rows in (*sources, *tables)), self._positions]
        evaluate = Evaluator(given, qkv, self._opsets)

        def run(product: np.ndarray, angles: np.ndarray) -> list[np.ndarray]:
            """Takes `[T, width]` and the tables' columns, for each token or for all."""
            angles = np.broadcast_to(angles, (len(product), _width(tables)))
            feeds = _apart(sources, product) | _apart(tables, angles)
            results = evaluate(feeds | {self._positions: np.zeros(len(product), np.int32)})
            return [results[value] for value in qkv]

        fused, readings = _measure(params, _width(sources), _width(tables), run)
        try:
            fused.check_supported()
        except ClikartError as error:
            raise Unusual from error
        _compare(fused, fused.scale / params.scale, readings, _width(tables), run)
        angles = Angles(tables, readings[0], self._digest(tables, readings)) if tables else None
        return Heads(fused, sources, angles)

    def _bound(self, qkv: Sequence[ir.Value]) -> tuple[list[Rows], tuple[Rows, ...]]:
        """The products and the tables that q, k and v are made from."""

        def ends(value: ir.Value) -> bool:
            if (node := value.producer()) is None:
                return True
            if value in self._data:
                return self._is_source(value) or not _is_plain(node)
            inner = [v for v in reads(node) if v in self._by_position]
            return not (node.op_type in MOVERS and inner and all(map(_is_table, inner)))

        read = [*qkv, *(value for node in ancestors(qkv, ends) for value in reads(node))]
        leaves = [value for value in dict.fromkeys(read) if ends(value)]
        sources = [value for value in leaves if value in self._data]
        tables = [value for value in leaves if value in self._by_position]
        others = ancestors(set(leaves) - set(sources), self._data.__contains__)
        if any(value in self._data for node in others for value in reads(node)):
            raise Unusual
        if not (all(map(self._is_source, sources)) and all(map(_is_table, (*sources, *tables)))):
            raise Unusual
        return list(map(rows_of, sources)), tuple(map(rows_of, tables))

    def _digest(self, tables: tuple[Rows, ...], readings: np.ndarray) -> str:
        key = tables, readings.tobytes()
        if key not in self._digests:
            digest, joined = xxhash.xxh128(), side_by_side(tables)
            evaluate = Evaluator([self._positions], [joined], self._opsets)
            for first in range(0, self._max_seq_len, _POSITIONS_AT_ONCE):
                end = min(first + _POSITIONS_AT_ONCE, self._max_seq_len)
                found = evaluate({self._positions: np.arange(first, end, dtype=np.int32)})[joined]
                chosen, *others = (
                    found.take(abs(r) - 1, 1) * np.sign(r, dtype="f") for r in readings
                )
                # A vector's last elements may go through other code, and round differently.
                if not all(abs(other - chosen).max() <= 1e-6 for other in others):
                    raise Unusual
                digest.update(chosen)
            self._digests[key] = digest.hexdigest()
        return self._digests[key]


Run = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


def _measure(
    params: AttentionParams, width: int, columns: int, run: Run
) -> tuple[FusedAttention, np.ndarray]:
    """The op that the graph would be, and `Angles.columns` as each element of a pair reads them."""
    size, ones = params.head_dim, np.ones(columns)
    if width % size:
        raise Unusual
    q, k, v = map(_starts, run(np.eye(width // size).repeat(size, 1), ones))
    fields: dict[str, Any] = {name: value for name, value in vars(params).items() if name != "kind"}
    fields |= {"q_columns": _steps(q.reshape(params.kv_heads, -1) * size), "width": width}
    fields |= {"k_columns": _steps(k * size), "v_columns": _steps(v * size)}

    def response(height: float, angles: np.ndarray) -> np.ndarray:
        """`[2, D, D]`: what one element of the first head of q and of k becomes."""
        q, k, _ = run(np.tile(np.eye(size) * height, width // size), angles)
        return np.stack([q[:, 0], k[:, 0]]).astype(float)

    large, small = response(_LARGE, ones), response(_SMALL, ones)
    gains = large.diagonal(axis1=1, axis2=2)
    if not (np.isfinite(large).all() and small.any()):
        raise Unusual
    growth = abs(large).max() / abs(small).max()
    if growth < 0.5 * _LARGE / _SMALL:
        q_norm, k_norm = (tuple(float(f"{g:.7g}") for g in row) for row in gains / math.sqrt(size))
        epsilon = rounded((growth**2 - 1) * _SMALL**2 / size)
        fields |= {"q_norm": q_norm, "k_norm": k_norm, "epsilon": epsilon}
    elif gains[0, 0] != _LARGE:
        fields["scale"] = rounded(params.scale * gains[0, 0] / _LARGE)
    if not columns:
        return FusedAttention(**fields), np.zeros((1, 0), int)

    one, other = np.triu((large != 0).any(0) | (large != 0).any(0).T, 1).nonzero()
    if not len(one):
        raise Unusual
    rotary_dim, interleaved = int(other.max()) + 1, bool(other[0] - one[0] == 1)
    if rotary_dim % 2:
        raise Unusual
    dims = np.arange(rotary_dim)
    a, b = dims.reshape(-1, 2).T if interleaved else dims.reshape(2, -1)
    # With each column set to its own number, an element's results name the ones that it met.
    marked = response(_LARGE, np.arange(columns) + 1)
    met = [
        np.hstack([marked[:, x, x], sign * marked[:, x, y]])
        for x, y, sign in ((a, b, 1), (b, a, -1))
    ]
    weight = np.vstack([np.tile(gains[:, x], 2) for x in (a, b)])
    readings = np.rint(np.vstack(met) / np.where(weight, weight, np.inf)).astype(int)
    # A norm's weight of 0 hides a column, which then cannot matter.
    readings = np.where(weight, readings, readings[abs(weight).argmax(0), dims])
    if not readings.all() or abs(readings).max() > columns:
        raise Unusual
    fused = RotaryAttention(**fields, rotary_dim=rotary_dim, interleaved=interleaved)
    return fused, np.unique(readings, axis=0)


def _starts(heads: np.ndarray) -> np.ndarray:
    """For each head of `[T, heads, D]`, the one token at which it is not zero."""
    touched = heads.any(2)
    if (touched.sum(0) != 1).any():
        raise Unusual
    return touched.argmax(0)


def _steps(starts: np.ndarray) -> tuple[int, ...]:
    """The first, and the first step along each axis."""
    steps = (np.diff(starts, axis=axis).ravel()[:1].sum() for axis in range(starts.ndim))
    return tuple(map(int, (starts.flat[0], *steps)))


def _compare(
    fused: FusedAttention, q_factor: float, readings: np.ndarray, columns: int, run: Run
) -> None:
    rng = np.random.default_rng(0)
    # From where epsilon is all of a norm's sum, to float16's end.
    heights = np.float32(10) ** np.arange(-5, 5, dtype=np.float32)[:, None]
    product = rng.standard_normal((len(heights), fused.width), np.float32) * heights
    tables = rng.standard_normal((len(heights), columns), np.float32)
    angles = rng.standard_normal((len(heights), readings.shape[1]), np.float32)
    for reading in readings:
        tables[:, abs(reading) - 1] = angles * np.sign(reading)
    ours = HeadSplitter(fused)(*map(torch.from_numpy, (product, angles)))
    ours[0] *= q_factor
    for mine, theirs in zip(ours, run(product, tables), strict=True):
        if not (abs(mine.numpy() - theirs).max(2) <= 2e-5 * abs(theirs).max(2)).all():
            raise Unusual


def _is_plain(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return attribute(node, "to") == operand(node, 0).dtype
    return node.op_type in _PLAIN and not node.domain


def _is_table(value: ir.Value) -> bool:
    return value.dtype == FLOAT and token_axis(value) is not None


def rows_of(value: ir.Value) -> Rows:
    axis = token_axis(value)
    assert axis is not None and value.shape is not None
    return Rows(value, axis, tuple(dim if isinstance(dim, int) else -1 for dim in value.shape))


def side_by_side(parts: Sequence[Rows]) -> ir.Value:
    """`[T, width]`"""
    flat = [op.Reshape(op.Transpose(p.value, perm=p.tokens_first), [-1, p.width]) for p in parts]
    joined = op.Concat(*flat, axis=1)
    joined.dtype = FLOAT
    return joined


def _width(parts: Sequence[Rows]) -> int:
    return sum(rows.width for rows in parts)


def _apart(parts: Sequence[Rows], array: np.ndarray) -> dict[ir.Value, np.ndarray]:
    pieces = np.split(array.astype(np.float32), np.cumsum([p.width for p in parts], dtype=int), 1)
    return {p.value: p.from_packed(piece) for p, piece in zip(parts, pieces, strict=False)}
