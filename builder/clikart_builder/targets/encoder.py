"""Writes a bundle's encoder for each backend."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from clikart_builder.decoder.encoder import LENGTH
from clikart_builder.graph.files import write_model
from clikart_builder.targets.cost import PlanCost
from clikart_builder.targets.plans import build_plans
from clikart_trt.backends import host
from clikart_trt.bundle.manifest import Cost
from clikart_trt.bundle.signature import EncoderSignature
from clikart_trt.specs import Profile

CPU_FILE = f"{host.CPU}/encoder.onnx"


def build_encoder(
    model: ir.Model, signature: EncoderSignature, backend: str, targets: Sequence[int], folder: Path
) -> tuple[str, PlanCost | None]:
    """The plan's path inside the bundle `folder`, and its cost."""
    shapes, axis = signature.shapes, signature.length_axis or 0
    lengths = (shapes.min[axis], shapes.opt[axis], shapes.max[axis])
    profile = Profile("prefill", {LENGTH: lengths}, {signature.name: shapes})
    file, costs = f"{backend}/encoder.plan", list[PlanCost | None]()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        graph = write_model(model, Path(scratch, "encoder.onnx"))
        (plan,) = build_plans(
            [graph], [profile], backend, Path(scratch), targets=targets, on_plan=costs.append
        )
        Path(scratch, plan).rename(folder / file)
    return file, costs[0]


def with_encoder(decoder: Cost | None, encoder: PlanCost | None) -> Cost | None:
    """The encoder has scratch memory of its own, and no part in a decode step."""
    if decoder is None or encoder is None:
        return None
    return Cost(
        weight_bytes=decoder.weight_bytes + encoder.weight_bytes,
        scratch_bytes=decoder.scratch_bytes + max(encoder.scratch_bytes),
        kernels_per_step=decoder.kernels_per_step,
    )
