"""Learns what a layer's attention computes by running it, and proves that our op does the same."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from clikart_builder.graph.edit import operand, reads
from clikart_builder.graph.trace import StepSize
from clikart_builder.layouts.packed.attention.regions import Region
from clikart_builder.layouts.packed.subgraph import Subgraph
from clikart_builder.layouts.survey import NotPageable, Survey, cropped_error
from clikart_plugins.ops.attention.params import AttentionParams, keys_seen
from clikart_plugins.ops.attention.reference import plain_attention

_HIDDEN = -1e3
"""A key whose score is lowered by this much is masked. The mildest mask in use is -10,000."""
_HUGE = 1e6
"""A product that saturates any softcap."""


class _Mask(NamedTuple):
    seen: np.ndarray
    """`[T, H, keys]`"""
    distance: np.ndarray
    """`[T, 1, keys]`: each key's position less the query's."""

    def follows(self, window: int | None, *, chunked: bool) -> bool:
        reach = keys_seen(-self.distance[..., :1], window, chunked) if window else math.inf
        return bool((self.seen == ((self.distance <= 0) & (-self.distance < reach))).all())


def measure(survey: Survey, region: Region) -> tuple[AttentionParams, np.ndarray]:
    """The op, and for each of its query heads, which of the source's that is."""
    measurement = _Measurement(survey, region)
    return measurement.params(), measurement.order


class _Measurement:
    def __init__(self, survey: Survey, region: Region) -> None:
        self.survey, self.region = survey, region
        self.steps = [step._replace(batch=1) for step in survey.steps]
        self.logits = operand(region.softmax, 0)
        inputs = [region.q.value, region.k.value, region.v.value, *(v for v, _ in region.past)]
        self.whole = Subgraph(survey, inputs, [region.out.value, self.logits])
        self.after_product = Subgraph(survey, [region.scores], [self.logits])

    def refuse(self, cause: str) -> NotPageable:
        return NotPageable(f"in layer {self.region.layer}, {cause}")

    def params(self) -> AttentionParams:
        region = self.region
        key_dim, value_dim = region.key_dim, region.value_dim
        stored = region.stored_dims
        heads, kv_heads = region.q.width // key_dim, region.k.width // stored[0]
        if (region.out.width, region.v.width) != (heads * value_dim, kv_heads * stored[1]):
            raise self.refuse("keys and values have different numbers of heads")
        params = AttentionParams.padded(heads, kv_heads, *stored, latent=region.latent)
        self.order = np.arange(heads)
        params = self.with_sinks(self.with_scale(self.with_mask(params)))
        self.order = self.head_order(params)
        self.prove(params)
        self.check_long_sequences(params)
        return params

    def bias(self, step: StepSize, heads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What is added to scores of zero, less what the query's own key gets.

        Returns that `[T, H, keys]`, the same for the softmax's extra columns `[T, H, extra]`, and
        each key's position less the query's `[T, 1, keys]`.
        """
        shape = self.survey.trace(step).shape(self.region.scores)
        (logits,) = self.after_product(step, {self.region.scores: np.zeros(shape, np.float32)})
        if step.new > 1:
            axes = [a for a in self.survey.varying_axes(self.logits) if a < logits.ndim - 1]
            if len(axes) != 1 or logits.shape[axes[0]] % step.new:
                raise self.refuse("the scores have no axis of tokens")
            # The axis may hold the tokens once for each query head of a group.
            inner = math.prod(logits.shape[axes[0] + 1 :])
            logits = logits.reshape(-1, step.new, inner).swapaxes(0, 1)
        logits = logits.reshape(step.new, heads, -1).clip(-1e30)
        keys = self.survey.signature.capacity or step.past + step.new
        if logits.shape[-1] < keys:
            raise self.refuse("attention reads only part of the cache")
        positions = step.positions[0]
        logits = logits - logits[np.arange(step.new), :, positions][..., None]
        return logits[..., :keys], logits[..., keys:], np.arange(keys) - positions[:, None, None]

    def with_mask(self, params: AttentionParams) -> AttentionParams:
        """Reads the window, ALiBi slopes and sinks, with the mask out to the longest length."""
        # One row of a chunked mask looks like a window. The row before it tells them apart.
        last = self.steps[-1]
        earlier = [last._replace(past=last.past - 1)] if last.new == 1 else []
        steps = [*self.steps[:-1], *earlier, last]
        biases = {step: self.bias(step, params.heads) for step in steps}
        bias, extra, _ = biases[steps[0]]
        slopes = -bias[-1, :, 0].clip(_HIDDEN)  # the step ends at position 1
        sinks = tuple(extra[0, :, 0].tolist()) if extra.size else None
        alibi = tuple(slopes.tolist()) if slopes.any() else None
        params = replace(params, alibi_slopes=alibi, sinks=sinks)

        def mask(step: StepSize) -> _Mask:
            bias, _, distance = biases.get(step) or self.bias(step, params.heads)
            rest = bias - slopes[:, None] * distance.astype(np.float32)
            seen = rest > _HIDDEN
            if (seen & (distance > 0)).any():
                raise self.refuse("the mask is not causal: tokens see the tokens after them")
            # An exporter may write ALiBi as slope * position, whose rounding grows with it.
            if (seen & (abs(rest) > 1e-4 + 1e-5 * slopes[:, None] * bias.shape[-1])).any():
                raise self.refuse("the mask adds a position bias that is not ALiBi")
            return _Mask(seen, distance)

        masks = [mask(step) for step in steps]
        count = int(masks[-1].seen[-1, 0].sum())
        hidden = last.past + last.new - count
        window = count if hidden else None
        if all(one.follows(window, chunked=False) for one in masks):
            return replace(params, window=window)
        # The last chunk starts at a multiple of the size, which is where key 0 is first hidden.
        sizes = [size for size in range(max(count, 2), hidden + 1) if hidden % size == 0]
        at = bisect_left(sizes, True, key=lambda n: not mask(StepSize(1, n)).seen[0, 0, 0])
        for size in sizes[at : at + 1]:
            masks += [mask(StepSize(1, past)) for past in (size - 1, size)]
            if all(one.follows(size, chunked=True) for one in masks):
                return replace(params, window=size, chunked=True)
        raise self.refuse("the mask is not causal, nor a causal sliding window, nor causal chunks")

    def with_scale(self, params: AttentionParams) -> AttentionParams:
        """Reads the scale and softcap off the score of one key whose product with q is known."""
        step = StepSize(new=1, past=1)
        k = np.zeros((2, params.kv_heads, params.head_dim), np.float32)
        k[1, :, 0] = 1

        def gap(product: float) -> float:
            q = np.full((1, params.heads, params.head_dim), product, np.float32)
            logits = self.run(step, q, k, k)[1].ravel()
            return float(logits[1]) - float(logits[0])

        if (found := scaled_as(params, gap)) is None:
            raise self.refuse("the scores are not a scaled product of q and k")
        return found

    def with_sinks(self, params: AttentionParams) -> AttentionParams:
        """A sink that is no column of the softmax shows as the weight that two keys lose."""
        if params.sinks is not None:
            return params
        q = np.zeros((1, params.heads, params.head_dim), np.float32)
        v = np.ones((2, params.kv_heads, params.head_dim), np.float32)
        v[0] = 0
        kept = self.run(StepSize(new=1, past=1), q, v, v)[0].reshape(params.heads, -1)[:, 0]
        earlier = np.exp(-np.array(params.alibi_slopes or 0.0)) * (params.window != 1)
        sinks = 1 / kept.astype(float).clip(1e-30) - 1 - earlier
        if (sinks < 1e-5).all():
            return params
        return replace(params, sinks=tuple(np.log(sinks.clip(1e-30)).tolist()))

    def head_order(self, params: AttentionParams) -> np.ndarray:
        """The query heads, sorted by their KV head. A model may deal them out in turns instead."""
        q = np.zeros((1, params.heads, params.head_dim), np.float32)
        ones = np.ones((2, params.kv_heads, params.head_dim), np.float32)
        numbers = ones * np.arange(params.kv_heads, dtype=np.float32)[:, None]
        read, whole = (
            self.run(StepSize(new=1, past=1), q, v, v)[0].reshape(params.heads, -1)[:, 0]
            for v in (numbers, ones)
        )
        # A large sink leaves nothing to read, and such a head stays where it is.
        usual = self.order * params.kv_heads // params.heads
        owners = np.where(whole > 1e-6, np.rint(read / whole.clip(1e-6)), usual)
        return owners.argsort(kind="stable")

    def check_long_sequences(self, params: AttentionParams) -> None:
        """`prove` runs short steps only. This finds what begins to act after them."""
        survey, last = self.survey, self.steps[-1]
        for node in self.region.nodes:
            for value in reads(node) if node.op_type in ("Mul", "Div") else ():
                if value not in survey.data and value.const_value is None:
                    *short, longest = map(np.unique, survey.contents(value))
                    if not np.isin(longest, np.concatenate(short)).all():
                        raise self.refuse("attention is scaled by the position or the length")
        for _, tensor in self.region.past:
            kept = survey.kept_rows(tensor)
            if kept is not None and kept < (params.window or last.past + last.new) - 1:
                raise cropped_error(tensor, kept)

    def prove(self, params: AttentionParams) -> None:
        rng = np.random.default_rng(self.region.layer)
        # Scores of a few units: neither a flat softmax nor one that picks a single key.
        spread = 2 / (params.scale * math.sqrt(params.head_dim))
        for step in (*self.steps[:-1], StepSize(new=1, past=4)):
            q = spread * rng.standard_normal((step.new, params.heads, params.head_dim), np.float32)
            shape = (2, step.past + step.new, params.kv_heads, params.head_dim)
            k, v = rng.standard_normal(shape, np.float32)
            q[..., self.region.key_dim :] = 0
            stored = np.split(k, 2, axis=-1) if params.latent else (k, v)
            ours = plain_attention(params, *map(torch.from_numpy, (q, *stored))).numpy()
            back = self.order.argsort()
            q, ours = q[:, back], ours[:, back, : self.region.value_dim]
            error = abs(self.run(step, q, k, v)[0] - self.region.out.from_packed(ours)).max()
            if not error < 1e-3:
                raise self.refuse(f"attention differs from ours by {error:.2g} on random input")

    def run(self, step: StepSize, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        """The source's output and softmax input for q `[T, H, D]`, k and v `[total, Hkv, D]`.

        A latent's whole row is k.
        """
        region, trace = self.region, self.survey.trace(step)
        q, k, v = q[..., : region.key_dim], k[..., : region.key_dim], v[..., : region.value_dim]
        if region.latent:
            k, v = np.split(k, [region.value_dim], axis=-1)
        feeds = {region.q.value: region.q.from_packed(q)}
        for rows, (past, tensor), array in zip(
            (region.k, region.v), region.past, (k, v), strict=True
        ):
            feeds[rows.value] = rows.from_packed(array[step.past :])
            feeds[past] = np.zeros(trace.shape(past), np.float32)
            by_position = np.moveaxis(feeds[past], tensor.length_axis, 0)[: step.past]
            by_position[:] = array[: step.past].reshape(by_position.shape)
        return self.whole(step, feeds)


def scaled_as(params: AttentionParams, score: Callable[[float], float]) -> AttentionParams | None:
    """With the scale and softcap that turn a product of q and k into its `score`, if any do."""
    zero = score(0)
    one, huge, twice = (score(product) - zero for product in (1, _HUGE, 2 * _HUGE))
    if twice > 1.5 * huge:
        return replace(params, scale=rounded(huge / _HUGE))
    if not 0 < one < huge:
        return None
    return replace(params, scale=rounded(huge * math.atanh(one / huge)), softcap=rounded(huge))


def rounded(number: float) -> float:
    """Without the measurement's noise, so that 50 is 50."""
    return float(f"{number:.6g}")
