"""The recurrent ops' matcher. Their nodes already say what they compute."""

import math

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import attribute, dependents, op, operand
from clikart_builder.graph.recurrent import CONVOLUTION, is_recurrent
from clikart_builder.graph.trace import describe
from clikart_builder.layouts.packed.match import Match
from clikart_builder.layouts.survey import NotPageable, Survey
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.recurrent.params import (
    CausalConvParams,
    LinearAttentionParams,
    SelectiveScanParams,
)


def match_recurrent(survey: Survey, max_seq_len: int) -> list[Match]:
    graph, matches = survey.model.graph, []
    nodes = list(filter(is_recurrent, graph))
    computed = dependents(graph, graph.inputs, shapes=True) if nodes else set()
    for node in nodes:
        convolves = node.op_type == CONVOLUTION
        leading = [(s[0], s[2 if convolves else 1]) for s in survey.shapes(node.outputs[0])]
        if leading != [(step.batch, step.new) for step in survey.steps]:
            raise NotPageable(f"{describe(node)} does not run along the tokens of each sequence")
        matches.append((_convolution if convolves else _linear_attention)(survey, node, computed))
    return matches


def _convolution(survey: Survey, node: ir.Node, computed: set[ir.Value]) -> Match:
    x, weight, bias = operand(node, 0), operand(node, 1), node.inputs[2]
    channels, shape = survey.shapes(x)[0][1], survey.shapes(weight)[0]
    if not computed.isdisjoint((weight, bias)) or shape[:-1] != (channels, 1):
        raise ClikartError(f"The weights of {describe(node)} must be constants [{channels}, 1, k].")
    params = CausalConvParams(
        channels=channels,
        taps=max(shape[-1], 2),  # so that there is a state
        dilation=attribute(node, "dilation", 1),
        silu=attribute(node, "activation") != "none",
    )

    def weights() -> dict[str, torch.Tensor]:
        taps = np.pad(survey.traces[0].read(weight)[:, 0].T, [(params.taps - shape[-1], 0), (0, 0)])
        added = np.zeros(channels) if bias is None else survey.traces[0].read(bias)
        return {"weight": _tensor(taps), "bias": _tensor(added)}

    def result(out: ir.Value) -> ir.Value:
        return op.Transpose(_unpacked(survey, out, channels), perm=[0, 2, 1])

    rows = op.Reshape(op.Transpose(x, perm=[0, 2, 1]), [-1, channels])
    return Match(params, [rows], node.outputs[0], result, weights=weights)


def _linear_attention(survey: Survey, node: ir.Node, computed: set[ir.Value]) -> Match:
    def width(value: ir.Value) -> int:
        return survey.shapes(value)[0][-1]

    q, k, v = (operand(node, slot) for slot in range(3))
    rule = attribute(node, "update_rule")
    decay = node.inputs[4] if "gated" in rule else None
    beta = node.inputs[5] if "delta" in rule else None
    q_heads, v_heads = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    key_dim, value_dim = width(q) // q_heads, width(v) // v_heads
    k_heads = width(k) // max(key_dim, 1)
    fits = (
        key_dim * value_dim * k_heads > 0
        and (width(q) % q_heads, width(v) % v_heads, width(k) % key_dim, v_heads % k_heads)
        == (0,) * 4
        and (decay is None or width(decay) in (v_heads, v_heads * key_dim))
        and (beta is None or width(beta) in (v_heads, 1))
    )
    if not fits:
        raise ClikartError(f"The inputs of {describe(node)} do not divide among its heads.")
    # Query heads that share a state get one each.
    heads, key_heads = max(q_heads, v_heads), math.lcm(q_heads, k_heads)
    scale = attribute(node, "scale") or key_dim**-0.5

    def rows(value: ir.Value, size: int, count: int) -> ir.Value:
        """`[T, count, size]`, with each head repeated as often as that takes."""
        own = width(value) // size
        if own < count:
            value = op.Expand(op.Reshape(value, [-1, own, 1, size]), [1, own, count // own, size])
        return op.Reshape(value, [-1, count, size])

    def result(out: ir.Value) -> ir.Value:
        return _unpacked(survey, out, heads * value_dim)

    factors = decay and _factors(survey, decay, computed, (heads, key_dim))
    if factors and (value_dim, key_heads, scale, beta) == (1, 1, 1.0, None):
        dt, rate = factors
        inputs = [op.Reshape(x, [-1, width(x)]) for x in (v, q, k)] + [op.Reshape(dt, [-1, heads])]
        scan = SelectiveScanParams(channels=heads, size=key_dim)
        weights = lambda: {"rate": _tensor(survey.traces[0].read(rate))}  # noqa: E731
        return Match(scan, inputs, node.outputs[0], result, weights=weights)

    params = LinearAttentionParams(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        scale=scale,
        delta=beta is not None,
        decay_per_key=decay is not None and width(decay) > v_heads,
    )

    def gate(value: ir.Value | None, size: int) -> ir.Value:
        if value is not None:
            return rows(value, size, heads)
        shape = op.Concat(op.Shape(rows(v, value_dim, heads), end=2), [1], axis=0)
        return op.Expand(np.zeros((), np.float32), shape)

    inputs = [rows(v, value_dim, heads), rows(q, key_dim, key_heads), rows(k, key_dim, key_heads)]
    inputs += [gate(decay, key_dim if params.decay_per_key else 1), gate(beta, 1)]
    return Match(params, inputs, node.outputs[0], result)


def _factors(
    survey: Survey, decay: ir.Value, computed: set[ir.Value], shape: tuple[int, int]
) -> tuple[ir.Value, ir.Value] | None:
    """dt `[B, T, heads, 1]` and the constant `[heads, key_dim]` whose product the decay is."""
    node = decay.producer()
    if node is None or node.op_type != "Reshape":
        return None
    node = operand(node, 0).producer()
    if node is None or node.op_type != "Mul":
        return None
    dt, rate = sorted((operand(node, 0), operand(node, 1)), key=lambda x: x not in computed)
    shapes = survey.shapes(dt)[0][2:], survey.shapes(rate)[0]
    return (dt, rate) if rate not in computed and shapes == ((shape[0], 1), shape) else None


def _unpacked(survey: Survey, out: ir.Value, width: int) -> ir.Value:
    return op.Reshape(out, [-1, 1, width] if survey.along_batch else [1, -1, width])


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32, order="C"))
