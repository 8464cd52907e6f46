"""Runs part of a surveyed graph on given values, which is how a matcher learns what it does."""

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, ancestors, op, reads
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.graph.trace import StepSize
from clikart_builder.layouts.survey import Survey


class Subgraph:
    """Its masks and shapes come from the survey's traces."""

    def __init__(self, survey: Survey, inputs: list[ir.Value], outputs: list[ir.Value]) -> None:
        nodes = ancestors(outputs, lambda value: value in inputs or value not in survey.data)
        outside = (v for node in nodes for v in reads(node) if v not in survey.data)
        self._controls = list(dict.fromkeys(v for v in outside if v.const_value is None))
        self._outputs = [op.Identity(value) for value in outputs]
        for value in self._outputs:
            value.dtype = FLOAT
        self._survey = survey
        opsets = survey.model.opset_imports
        self._evaluate = Evaluator([*inputs, *self._controls], self._outputs, opsets)

    def __call__(self, step: StepSize, feeds: dict[ir.Value, np.ndarray]) -> list[np.ndarray]:
        trace = self._survey.trace(step)
        results = self._evaluate(feeds | {value: trace.read(value) for value in self._controls})
        return [results[value] for value in self._outputs]
