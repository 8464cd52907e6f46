"""The recurrent references against the test cases that ONNX ships for its two operators."""

from importlib import import_module

import numpy as np
import torch
from onnx.helper import get_attribute_value

from clikart_plugins.ops.recurrent.params import CausalConvParams
from clikart_plugins.ops.recurrent.reference import attend, convolve
from tests.support.recurrent_problem import linear


def cases(module, op_type):
    """Each one's attributes, inputs by position and outputs. Our ops never get an empty chunk."""
    node_cases = import_module("onnx.backend.test.case.node")
    import_module(f"{node_cases.__name__}.{module}")
    for case in node_cases._NodeTestCases:
        (node, *others), (given, outputs) = case.model.graph.node, case.data_sets[0]
        if node.op_type == op_type and not others and outputs[0].size:
            arrays = (torch.from_numpy(array.astype(np.float32)) for array in given)
            inputs = {slot: next(arrays) for slot, name in enumerate(node.input) if name}
            yield {a.name: get_attribute_value(a) for a in node.attribute}, inputs, outputs


def assert_equal(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=False):
        share = {"float32": 1e-5, "float16": 1e-3}.get(theirs[0].dtype.name, 8e-3)
        wanted = wanted.astype(np.float32)
        np.testing.assert_allclose(got, wanted, atol=share * np.abs(wanted).max(initial=0))


def test_causal_conv_with_state():
    found = list(cases("causal_conv_with_state", "CausalConvWithState"))
    assert len(found) >= 10
    for attributes, inputs, outputs in found:
        x, weight = inputs[0].mT, inputs[1][:, 0].T
        silu = attributes.get("activation", b"none") != b"none"
        op = CausalConvParams(
            channels=x.shape[2], taps=len(weight), dilation=attributes.get("dilation", 1), silu=silu
        )
        state = inputs[3].mT if 3 in inputs else torch.zeros(len(x), *op.state_shape)
        out, state = convolve(op, state, x, weight=weight, bias=inputs.get(2, torch.zeros(1)))
        assert_equal((out.mT, state.mT), outputs)


def test_linear_attention():
    found = list(cases("linear_attention", "LinearAttention"))
    assert len(found) >= 10
    for attributes, inputs, outputs in found:
        q_heads, k_heads = attributes["q_num_heads"], attributes["kv_num_heads"]
        v_heads = attributes.get("v_num_heads") or k_heads
        heads, zeros = max(q_heads, v_heads), torch.zeros(*inputs[0].shape[:2], v_heads)

        def per_head(x, own, heads=heads):
            return x.unflatten(2, (own, -1)).repeat_interleave(heads // own, dim=2)

        q, k = per_head(inputs[0], q_heads, q_heads), per_head(inputs[1], k_heads, q_heads)
        v, decay, beta = (
            per_head(x, v_heads)
            for x in (inputs[2], inputs.get(4, zeros), inputs.get(5, zeros).expand_as(zeros))
        )
        options = {"delta": 5 in inputs, "decay_per_key": decay.shape[3] > 1}
        options["scale"] = attributes.get("scale") or q.shape[3] ** -0.5
        op, copies = linear(heads, q_heads, q.shape[3], v.shape[3], **options), heads // v_heads
        state = inputs.get(3, torch.zeros(len(q), v_heads, *op.state_shape[1:]))
        out, state = attend(op, state.repeat_interleave(copies, dim=1), v, q, k, decay, beta)
        assert_equal((out.flatten(2), state[:, ::copies]), outputs)
