"""The encoder that belongs to a decoder, as a graph from one sequence's input to cross keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from clikart_builder.graph.edit import name_of
from clikart_builder.graph.evaluate import Evaluator
from clikart_trt.bundle.signature import EncoderSignature
from clikart_trt.check.answers import EncoderInputs

LENGTH = "encoder"
"""Names the axis of the encoder's input that may vary."""


@dataclass(frozen=True)
class Encoder:
    model: ir.Model
    """float32, with standard operators only. Its outputs are named as the decoder's inputs."""
    original: ir.Model
    """The same with its fused operators: what the bundle is compared with."""
    signature: EncoderSignature
    longest: int
    """The most positions of its output."""
    samples: Sequence[EncoderInputs] = ()
    """The inputs that it is measured and checked on."""

    @cached_property
    def results(self) -> list[EncoderInputs]:
        """For each of `samples`."""
        graph = self.model.graph
        evaluate = Evaluator(graph.inputs, graph.outputs, self.model.opset_imports)
        found = (evaluate({graph.inputs[0]: one[self.signature.name]}) for one in self.samples)
        return [{name_of(value): array for value, array in one.items()} for one in found]
