"""The description of a quantized weight, against ONNX's own types and a plain loop."""

import numpy as np
import onnx_ir as ir
import pytest

from clikart_builder.graph.quantized import ELEMENTS, Dequantized, Quantized, unpack


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("block", [(1, 4), (2, 3), (5, 10)])
def test_dequantizing_follows_the_formula(element, block):
    rng, dtype = np.random.default_rng(0), ELEMENTS[element]
    values = rng.uniform(-6, 6, (2, 5, 10)).astype(dtype.numpy())
    codes = values.astype(np.int8) if "int" in element else values.view(np.uint8)
    grid = (2, -(-5 // block[0]), -(-10 // block[1]))
    scales, zeros = rng.normal(size=grid), rng.integers(-3, 3, grid)
    order, factors = rng.permutation(10), rng.normal(size=10)
    weight = Quantized(
        element=element,
        shape=values.shape,
        block=block,
        codes=lambda: codes,
        scales=lambda: scales,
        zeros=lambda: zeros,
        factor=0.5,
        order=lambda: order,
        input_factors=lambda: factors,
    )
    expected = np.zeros(values.shape)
    for e, n, k in np.ndindex(values.shape):
        b = e, n // block[0], k // block[1]
        value = (float(values[e, n, k]) - zeros[b]) * scales[b] * 0.5
        expected[e, n, order[k]] = value * factors[order[k]]
    np.testing.assert_allclose(weight.dequantize(), expected, rtol=1e-6)
    flipped = Dequantized(weight, transposed=True).numpy()
    np.testing.assert_allclose(flipped, expected.swapaxes(1, 2), rtol=1e-6)
    assert weight.packed().tobytes() == ir.Tensor(values, dtype).tobytes()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_unpacking(bits):
    numbers = np.random.default_rng(0).integers(1 << bits, size=32).tolist()
    stream = sum(number << bits * index for index, number in enumerate(numbers))
    words = np.frombuffer(stream.to_bytes(4 * bits, "little"), np.int32)
    assert unpack(words[None], bits).tolist() == [numbers]
