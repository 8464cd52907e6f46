"""Brings an exported encoder to the form that is built, and finds how long its input may be."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.encoder import LENGTH, Encoder
from clikart_builder.decoder.lowering import lower
from clikart_builder.decoder.normalize import upgrade_opset, widen
from clikart_builder.decoder.qdq import read_qdq
from clikart_builder.encoder.samples import padding_token
from clikart_builder.encoder.shapes import find_input_shape
from clikart_builder.graph.edit import (
    ROW_LOOKUPS,
    ancestors,
    attribute,
    constant,
    dependents,
    name_of,
    operand,
    reads,
    replace,
    tidy,
)
from clikart_builder.graph.trace import Trace, TraceError, Tracer
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.signature import EncoderSignature, Signature
from clikart_trt.specs import DEFAULT_ENCODER_LEN, Shape, ShapeProfile, SpecError

_MOST_BY_DEFAULT = 4096
_USUAL_OF_SOUND = 1500
"""Positions, of which a speech encoder gives about 50 a second."""
_LONGEST_STRIDE = 1024
"""Of the input's steps to one position of the output. A waveform's is about 400."""


def encoder_of(
    original: ir.Model,
    decoder: Signature,
    config: dict[str, Any],
    *,
    encoder_len: int | None,
    start: Sequence[int],
) -> Encoder:
    """`original` has one input, and outputs named as the inputs of `decoder`. Reads no weights."""
    widen(original)
    upgrade_opset(original)
    original = tidy(read_qdq(original))
    model = lower(tidy(original))
    lengths = _Lengths(model, decoder)
    shape, axis = find_input_shape(lengths.input, config, lambda shape: lengths.of(shape) > 0)

    def sized(size: int) -> Shape:
        return tuple(size if index == axis else dim for index, dim in enumerate(shape))

    low = high = 0
    if axis is not None:
        low, high = _range(lambda size: lengths.of(sized(size)), shape[axis], config, encoder_len)
    sizes = {low, min(low + 1, high), (low + high) // 2, high}
    vocab = lengths.vocab(sized(high))
    _fold_sizes(model, [lengths.trace(sized(size)) for size in sizes])
    lengths.input.shape = ir.Shape([LENGTH if i == axis else dim for i, dim in enumerate(shape)])
    for value in model.graph.outputs:
        value.shape = None
    assert lengths.input.dtype is not None
    signature = EncoderSignature(
        name=name_of(lengths.input),
        dtype=lengths.input.dtype.numpy().name,
        shapes=ShapeProfile(sized(low), sized(max(low, high // 2)), sized(high)),
        vocab=vocab,
        fixed_length=lengths.of(shape) if axis is None else None,
        start=tuple(start),
        padding=padding_token(config),
    )
    longest = lengths.of(sized(high))
    return Encoder(tidy(model), original, signature, longest)


class _Lengths:
    """Follows inputs of any shape through the encoder."""

    def __init__(self, model: ir.Model, decoder: Signature) -> None:
        (self.input,) = model.graph.inputs
        self._graph, self._tracer = model.graph, Tracer(model)
        tensor = decoder.having("cross_key", "encoder_states")[0]
        self._output = next(value for value in model.graph.outputs if value.name == tensor.name)
        self._axis = tensor.length_axis
        self._traces: dict[Shape, Trace] = {}

    def trace(self, shape: Shape) -> Trace:
        if shape not in self._traces:
            self._traces[shape] = Trace(self._tracer, {name_of(self.input): shape}, {}).run()
        return self._traces[shape]

    def of(self, shape: Shape) -> int:
        """The output's positions, or 0 if the graph cannot take this input.

        TensorRT reads zeros past the end of a table of positions, without a word.
        """
        try:
            trace = self.trace(shape)
            for node in self._graph:
                if node.op_type == "Gather" and node.outputs[0] not in trace.data:
                    rows = trace.shape(operand(node, 0))[attribute(node, "axis", 0)]
                    if trace.read(operand(node, 1)).max(initial=0) >= rows:
                        return 0
        except TraceError:
            return 0
        return max(trace.shape(self._output)[self._axis], 0)

    def vocab(self, shape: Shape) -> int | None:
        """The rows of the embedding that an input of token ids looks up."""
        if not (self.input.dtype and self.input.dtype.is_integer()):
            return None
        trace = self.trace(shape)
        for node in self._graph:
            if node.op_type in ROW_LOOKUPS and operand(node, 1) in trace.data:
                return trace.shape(operand(node, 0))[0]
        raise ClikartError(f"The encoder's integer input {self.input.name!r} looks up no table.")


def _range(
    positions: Callable[[int], int], known: int, config: dict[str, Any], asked: int | None
) -> tuple[int, int]:
    """The shortest and the longest input. `known` is a length that the encoder takes."""
    declared, usual = config.get("max_source_positions"), _USUAL_OF_SOUND
    if positions(known) == known:  # as with text
        declared, usual = declared or config.get("max_position_embeddings"), DEFAULT_ENCODER_LEN
    most = asked or min(declared or usual, _MOST_BY_DEFAULT)
    low = 1 if positions(1) else bisect_left(range(known), True, key=lambda n: positions(n) > 0)
    if positions(most) == most:
        return low, most
    stride = min(-(-known // positions(known)), _LONGEST_STRIDE)
    sizes = range(low, (most + 2) * stride + low)
    high = low + bisect_left(sizes, True, key=lambda n: not 0 < positions(n) <= most) - 1
    if asked is not None and positions(high) < asked:
        raise SpecError(
            f"The encoder's positions end at {positions(high):,}, and the range asks for "
            f"{asked:,}. Use `--encoder-len {positions(high)}` or less."
        )
    return low, high


def _fold_sizes(model: ir.Model, traces: Sequence[Trace]) -> None:
    """Makes constants of the sizes that never change.

    The keys' projections belong to the decoder, and may read their batch size off its activations.
    All of the decoder would otherwise stay in the graph for that.
    """
    graph, first = model.graph, traces[0]
    from_shapes = dependents(graph, graph.inputs, shapes=True) - first.data
    folded: dict[ir.Value, np.ndarray] = {}

    def is_fixed(value: ir.Value) -> bool:
        if value in from_shapes and all(math.prod(t.shape(value)) <= 8 for t in traces):
            arrays = [trace.read(value) for trace in traces]
            if all(np.array_equal(array, arrays[0]) for array in arrays):
                folded[value] = arrays[0]
        return value in folded

    for node in ancestors(graph.outputs, is_fixed):
        for value in reads(node):
            is_fixed(value)
    for value, array in folded.items():
        replace(value, constant(ir.Tensor(array)))
