"""Measures an encoder's ranges, and converts it as the decoder is converted."""

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.encoder import Encoder
from clikart_builder.graph.edit import dependents, name_of, tidy
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.layouts.concat import drop_nan_guards
from clikart_builder.options import DType
from clikart_builder.precision.calibrate import peaks_around
from clikart_builder.precision.convert import convert


def convert_encoder(encoder: Encoder, dtype: DType) -> ir.Model:
    """Its outputs are as narrow as a cache would hold them."""
    model = tidy(encoder.model)
    drop_nan_guards(model.graph)
    model, name = tidy(model), encoder.signature.name
    graph = model.graph
    peaks = peaks_around(graph, dependents(graph, graph.inputs, shapes=False), graph.outputs)
    evaluate = Evaluator(graph.inputs, list(peaks.values()), model.opset_imports)
    found = [evaluate({graph.inputs[0]: sample[name]}) for sample in encoder.samples]
    ranges = {at: float(np.max([one[peak] for one in found])) for at, peak in peaks.items()}
    return convert(model, ranges, dtype, name, map(name_of, graph.outputs)).model
