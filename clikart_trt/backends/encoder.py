"""Runs a bundle's encoder on one sequence, on any backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.engines import load_engines
from clikart_trt.cache.encoder import Encoder

if TYPE_CHECKING:
    from clikart_trt.backends.program import Stage
    from clikart_trt.bundle import Bundle


def load_encoder(bundle: Bundle, backend: str, device: torch.device) -> Encoder | None:
    """None if the bundle has none. Its scratch memory is its own, and is taken now."""
    signature, file = bundle.manifest.encoder, bundle.manifest.artifacts[backend].encoder
    if signature is None or file is None:
        return None
    stage: Stage
    if backend == host.CPU:
        from clikart_trt.backends.onnxruntime import Session

        stage = Session(bundle, file)
    else:
        stage = load_engines(bundle, backend, device, [file])[file].context(
            0,
            eager=signature.length_axis is None,
            allocate=lambda name, shape, dtype: torch.empty(shape, dtype=dtype, device=device),
        )

    def run(given: torch.Tensor) -> dict[str, torch.Tensor]:
        # A copy from pageable memory would wait for the step that is running.
        staged = given.pin_memory() if device.type == "cuda" else given
        tensors = {signature.name: torch.empty_like(given, device=device)}
        tensors[signature.name].copy_(staged, non_blocking=True)
        stage.run(tensors)
        return {name: tensors[name] for name in stage.outputs}

    return Encoder(signature, run)
