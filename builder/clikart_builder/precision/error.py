"""Measures what rounding does to a model's logits, by running the graph that ships."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.decoder.oracle import Oracle, Reference
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.layouts.packed.finish import op_nodes
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.layouts.packed.run import PackedRun
from clikart_builder.precision.rounding import with_rounding
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.manifest import Rounding
from clikart_trt.check.answers import Answer, Sequences, token_errors, typical
from clikart_trt.check.routers import routed_errors
from clikart_trt.check.tolerance import LEAST, MARGIN

MOST_ROUNDING = 0.2
"""Of the largest logit, for a typical token. In bfloat16, SmolLM2-135M's is about 0.01."""
MOST_QUANTIZING = 0.5
"""The same, where the checkpoint quantizes activations. Unrelated logits are off by about 1."""


class _RoundedRun(PackedRun):
    """Rounds inside the ops too."""

    def __init__(self, packed: Packed, converted: ir.Model) -> None:
        super().__init__(packed)
        self._dtype = getattr(torch, str(op_nodes(converted)[0].outputs[0].dtype).lower())

    def narrow(self, name: str, value: torch.Tensor) -> torch.Tensor:
        return value.to(self._dtype).float()


def rounding_of(got: Sequence[Answer], expected: Sequence[Answer], routed: bool) -> Rounding:
    if not routed:
        errors = token_errors(got, expected)
        return Rounding(largest=float(errors.max()), typical=typical(errors))
    errors = routed_errors(got, expected).tokens
    tipped = np.isfinite(errors) & (errors > max(MARGIN * typical(errors), LEAST["float32"]))
    largest = float(errors[~tipped].max())
    return Rounding(largest=largest, typical=typical(errors), tipped=float(tipped.mean()))


def measure_rounding(
    analysis: Analysis,
    converted: ir.Model,
    dtype: str,
    tokens: Sequences,
    exact: Sequence[Answer],
    activations: Sequence[str] = (),
    encoder: ir.Model | None = None,
) -> Rounding:
    """Refuses a graph that overflows, or that no longer computes the model.

    `activations` are the types that it quantizes them to. `encoder` is converted too.
    """
    model, decoder = with_rounding(converted), analysis.decoder
    if decoder.encoder and encoder:
        decoder = replace(decoder, encoder=replace(decoder.encoder, model=with_rounding(encoder)))
    run: Reference = (
        Oracle(decoder, model)
        if analysis.layout == "concat"
        else _RoundedRun(Packed(model, analysis.ops, analysis.weights, decoder), converted)
    )
    rounding = rounding_of(run.run(tokens), exact, analysis.first_routed is not None)
    most = MOST_QUANTIZING if activations else MOST_ROUNDING
    if rounding.typical > most or not np.isfinite(rounding.largest):
        wider = {"float16": "--dtype bfloat16", "bfloat16": "--dtype float32"}
        if activations:
            dtype = " and ".join(activations)
            wider[dtype] = "--dtype float32, which quantizes no activations"
        raise ClikartError(
            f"With its products in {dtype}, the model's logits are off by {rounding.largest:.2g} "
            f"of the largest, so nothing was built. Try {wider.get(dtype, '--layout concat')}."
        )
    return rounding
