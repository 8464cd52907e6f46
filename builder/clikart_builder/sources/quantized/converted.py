"""Keeps weights quantized where transformers joins or splits them on load, as it does experts."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import FLOAT, op
from clikart_builder.graph.edit import replace as replace_value
from clikart_builder.graph.quantized import Dequantized, Quantized, Read
from clikart_builder.sources.parameters import by_parameter
from clikart_builder.sources.quantized.module import QuantizedWeight
from clikart_builder.sources.weights import Weight, Weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(Weight):
    """Each has a `factor` or an `order` of its own, so they cannot be one `Quantized`."""

    experts: list[Quantized]
    transposed: bool

    def bind(self, placeholder: ir.Value, transposed: bool) -> None:
        each = (Dequantized(expert, transposed=self.transposed) for expert in self.experts)
        replace_value(placeholder, op.Concat(*each, axis=0))


def keep_quantized(model: Any, stored: Weights, weights: Weights) -> Weights:
    """Learns what transformers does to each row, by having it convert the rows' numbers."""
    parts = {name: [p for group in w.parts.values() for p in group] for name, w in weights.items()}
    parts = {name: own for name, own in parts.items() if own and all(map(_is_matrix, own))}
    if not parts:
        return weights
    numbered: dict[Weight, Weight] = {}
    for own in parts.values():
        starts = np.cumsum([0, *(part.shape[0] for part in own)])
        numbered |= {part: _numbered(part, at) for part, at in zip(own, starts, strict=False)}
    with suppress(Exception):  # A conversion that needs the real width may raise anything.
        moved = by_parameter(model, {name: numbered.get(w, w) for name, w in stored.items()})
        for name, own in parts.items():
            numbers = moved[name].read().numpy()
            rows = numbers[..., 0] // 2
            if np.array_equal(numbers, np.stack([2 * rows, 2 * rows + 1], axis=-1)):
                weights[name] = joined(weights[name], own, rows)
    return weights


def _is_matrix(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and len(weight.shape) == 2 and not weight.transposed


def _numbered(weight: Weight, start: int) -> Weight:
    """Two columns, so that a change to the columns shows."""
    numbers = torch.arange(2 * start, 2 * (start + weight.shape[0])).view(-1, 2)
    return Weight(tuple(numbers.shape), numbers.dtype, numbers.clone, weight.sources)


def joined(
    weight: Weight, matrices: list[Weight], rows: np.ndarray, transposed: bool = False
) -> Weight:
    """`weight` in quantized form, if it is these `rows` of quantized `matrices` that are alike."""
    parts = [w.quantized for w in matrices if isinstance(w, QuantizedWeight) and _is_matrix(w)]
    shape = (*weight.shape[:-2], *weight.shape[:-3:-1]) if transposed else weight.shape
    if len(parts) < len(matrices) or len(set(map(_form, parts))) > 1:
        return weight
    if (*rows.shape, parts[0].shape[1]) != shape:
        return weight
    owners = np.repeat(np.arange(len(parts)), [part.shape[0] for part in parts])[rows]
    factors = np.array([part.factor for part in parts])[owners]
    kinds: dict[tuple, int] = {}
    inputs = np.array([kinds.setdefault(inputs_of(part), len(kinds)) for part in parts])[owners]
    zeros = any(part.zeros for part in parts)
    if np.ptp(inputs, axis=-1).any():
        return weight
    if rows.ndim == 2 and (np.ptp(inputs) or (np.ptp(factors) and not np.ptp(factors, 1).any())):
        experts = [_rows_of(parts, own[None], zeros) for own in rows]
        plain = weight.shape, weight.dtype, weight.read, weight.sources
        return Experts(*plain, experts=experts, transposed=transposed)
    return QuantizedWeight.of(_rows_of(parts, rows, zeros), weight.sources, transposed)


def _form(part: Quantized) -> tuple:
    return part.element, part.shape[1], part.block[1], part.scale_type


def inputs_of(part: Quantized) -> tuple:
    return tuple(read().tobytes() if read else None for read in (part.order, part.input_factors))


def _rows_of(parts: list[Quantized], rows: np.ndarray, zeros: bool) -> Quantized:
    """`rows` count through all the parts."""
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    owners = np.searchsorted(starts, rows.ravel(), "right") - 1
    within, used = rows.ravel() - starts[owners], [parts[owner] for owner in np.unique(owners)]
    height = used[0].block[0]
    whole_blocks = (
        all(part.block[0] == height and not part.shape[0] % height for part in used)
        and not rows.shape[-1] % height
        and not np.ptp(rows.reshape(-1, height) // height, axis=1).any()
    )
    height = height if whole_blocks else 1

    def gather(read: Any, blocked: bool) -> Read:
        def gathered() -> np.ndarray:
            step = height if blocked else 1
            picked, places = [], []
            for owner in np.unique(owners):
                places.append(np.flatnonzero(owners[::step] == owner))
                own = within[::step][places[-1]] // (parts[owner].block[0] if blocked else 1)
                picked.append(read(parts[owner])[own])
            in_order = np.concatenate(picked)[np.argsort(np.concatenate(places))]
            return in_order.reshape(*rows.shape[:-1], rows.shape[-1] // step, -1)

        return gathered

    def points(part: Quantized) -> np.ndarray:
        return part.zeros() if part.zeros else np.zeros(part.grid, np.int8)

    alike = len({part.factor for part in used}) == 1
    return replace(
        used[0],
        shape=(*rows.shape, used[0].shape[1]),
        block=(height, used[0].block[1]),
        codes=gather(lambda part: part.codes(), blocked=False),
        scales=gather(lambda part: part.scales() if alike else part.full_scales(), blocked=True),
        scale_type=used[0].scale_type if alike else FLOAT,
        factor=used[0].factor if alike else 1.0,
        zeros=gather(points, blocked=True) if zeros else None,
    )
