"""Measures what `--quantize` costs, against the model before it."""

from collections.abc import Sequence

import numpy as np
import torch

from clikart_builder.decoder.oracle import encoder_samples
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.sources.encoders import with_same_encoder
from clikart_builder.sources.quantize import QuantizedSource
from clikart_builder.verification.oracles import oracle_for
from clikart_trt.bundle.manifest import Quantizing


def measure_quantizing(
    source: QuantizedSource, analysis: Analysis, tokens: Sequence[int], logits: np.ndarray
) -> Quantizing:
    """`logits` are the quantized model's for `tokens`, `[n, vocab]`."""
    further = [output.name for output in analysis.signature.further]
    plain = source.plain.decoder(outputs=further)
    plain = with_same_encoder(
        plain, source.plain, analysis.decoder.encoder_len, encoder_samples(analysis.decoder)
    )
    oracle = oracle_for(source.plain, plain, analysis)
    before, after = (
        torch.tensor(rows).double().log_softmax(-1).nan_to_num()
        for rows in (oracle.run([tokens])[0].logits, logits[: len(tokens)])
    )
    return Quantizing(
        element=source.quantizer.element,
        tokens=len(tokens),
        divergence=max(0.0, float((before.exp() * (before - after)).sum(-1).mean())),
        agreement=float((before.argmax(-1) == after.argmax(-1)).double().mean()),
    )
