"""How far honest rounding may move a bundle's results, as a share of the largest."""

from typing import NamedTuple

import torch

from clikart_trt.bundle.manifest import Manifest, Rounding

MARGIN = 5
"""A GPU sums in another order, rounds the attention weights too, and sees other tokens. Its error
is another draw of the measured one, and seldom twice as large."""
QUANTIZED_MARGIN = 2.5
"""For a typical token, where activations are quantized. That error is large, and is the same on
any device but for the values that tip to the next step."""
LEAST = {"float32": 5e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""In case the build's draw was a lucky one."""
UNMEASURED = {"float32": 5e-4, "float16": 2e-2, "bfloat16": 8e-2}
"""For bundles of format 1."""
NO_ROUNDING = Rounding(largest=0.0, typical=0.0)


class Tolerance(NamedTuple):
    dtype: str
    """The coarsest type on the path, FP8 aside."""
    largest: float
    """For any logit."""
    typical: float
    """For the upper quartile of the tokens' errors."""
    keys: float
    tipped: float = 0.0
    """The share of the tokens that a router tipped over at build."""
    cache_eps: float = 0.0


def tolerance_for(manifest: Manifest, backend: str, cache: torch.dtype) -> Tolerance:
    artifact, eps = manifest.artifacts[backend], torch.finfo(cache).eps
    used = (artifact.dtype, artifact.attention_dtype, str(cache).removeprefix("torch."))
    dtype = max((name for name in used if name in LEAST), key=LEAST.__getitem__)
    least = (UNMEASURED if manifest.probe is None else LEAST)[dtype]
    dense, fp8 = artifact.rounding or NO_ROUNDING, manifest.fp8_rounding or NO_ROUNDING
    # The error of a coarser cache than the graph's own follows that of FP8, bit for bit.
    coarser = eps > torch.finfo(getattr(torch, artifact.attention_dtype)).eps
    share = coarser * eps / torch.finfo(torch.float8_e4m3fn).eps
    largest = max(least, MARGIN * (dense.largest + share * fp8.largest))
    margin = QUANTIZED_MARGIN if artifact.activations else MARGIN
    typical = max(least, margin * dense.typical + MARGIN * share * fp8.typical)
    tipped = max(dense.tipped, coarser * fp8.tipped)
    return Tolerance(dtype, largest, typical, max(largest, 2 * eps), tipped, eps)
