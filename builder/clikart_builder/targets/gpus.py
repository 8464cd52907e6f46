"""Chooses the GPUs that plans are built for, and the quantized forms that they all take."""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import extract, op
from clikart_builder.graph.files import write_model
from clikart_builder.graph.quantized import ELEMENTS, Element, Quantized
from clikart_builder.precision.quantized.tensorrt import (
    DOCUMENTED_INT4_BLOCKS,
    INT4_BLOCKS,
    TensorRtWriter,
)
from clikart_builder.targets.plans import build_plans
from clikart_trt.backends import host
from clikart_trt.backends.host import BackendError
from clikart_trt.backends.tensorrt.library import TensorRTError
from clikart_trt.specs import Profile

_OLDEST: dict[Element, int] = {"int4": 0, "int8": 0, "fp8": 89, "fp4": 100}


def elements_of(targets: Iterable[int]) -> frozenset[Element]:
    oldest = min(targets)
    return frozenset(element for element, first in _OLDEST.items() if oldest >= first)


def named_targets(gpu: str | None, backend: str) -> tuple[int, ...] | None:
    """The compute capabilities that `--gpu` names, if `backend` can build for them."""
    if gpu is None:
        return None
    names = [re.fullmatch(r"sm_?(\d+)", name.strip().lower()) for name in str(gpu).split(",")]
    if not isinstance(gpu, str) or not all(names):
        raise BackendError(f"--gpu takes names with commas, such as sm_89,sm_120, not {gpu!r}.")
    targets = tuple(sorted({int(name[1]) for name in names if name}))
    here = host.current_gpu()
    if backend == host.TENSORRT and here and targets != (here.sm,):
        raise BackendError(
            f"Full TensorRT builds only for this host's GPU, the {here}. Leave --gpu out, or "
            f"build for other RTX cards with --backend {host.RTX}."
        )
    if backend == host.RTX and (unknown := sorted({*targets} - {*host.RTX_TARGETS})):
        raise BackendError(
            f"TensorRT-RTX builds for {listed(host.RTX_TARGETS)}, not for {listed(unknown)}. For a "
            f"data-centre GPU, build on it with --backend {host.TENSORRT}."
        )
    return targets


def choose_targets(
    gpu: str | None, backend: str, weights: Sequence[Quantized], say: Callable[[str], None]
) -> tuple[int, ...]:
    """By default, the GPUs that have the weights' types, and in any case this host's."""
    wanted = {weight.element for weight in weights}
    here, targets = host.current_gpu(), named_targets(gpu, backend)
    types = " and ".join(sorted(e.upper() for e in wanted if _OLDEST[e]))
    if targets is None and backend == host.TENSORRT and here:
        targets = (here.sm,)
    if targets is None:
        able = [sm for sm in host.RTX_TARGETS if wanted <= elements_of([sm])]
        oldest = min(able[0], here.sm) if here and here.sm in host.RTX_TARGETS else able[0]
        targets = tuple(sm for sm in host.RTX_TARGETS if sm >= oldest)
        if left := [sm for sm in host.RTX_TARGETS if sm < oldest]:
            say(
                f"The weights are {types}, so the plans are for {listed(targets)}. To run on "
                f"{listed(left)} too, more slowly, name the GPUs with --gpu."
            )
    if lacking := [sm for sm in targets if not wanted <= elements_of([sm])]:
        say(
            f"There is no {types} on {listed(lacking)}. The weights keep their size and are "
            "expanded in each step, and activations are not quantized."
        )
    return targets


def writer_for(
    backend: str, targets: Sequence[int], weights: Sequence[Quantized], dtype: str, folder: Path
) -> TensorRtWriter:
    """`folder` has room for a trial."""
    blocks: tuple[int, ...] = INT4_BLOCKS
    negative_scales = True
    if backend == host.TENSORRT:
        groups = {w.block[1] for w in weights if "int" in w.element and w.grid[1] > 1}
        blocks = tuple(
            size
            for size in INT4_BLOCKS
            if size in DOCUMENTED_INT4_BLOCKS
            or (any(group % (2 * size) == size for group in groups) and _builds(size, folder))
        )
        signed = any("int" in w.element and (w.full_scales() < 0).any() for w in weights)
        negative_scales = signed and _builds(DOCUMENTED_INT4_BLOCKS[0], folder, scale=-1)
    return TensorRtWriter(elements_of(targets), blocks, negative_scales, dtype != "float32")


def _builds(size: int, folder: Path, scale: float = 1) -> bool:
    """Whether this full TensorRT takes int4 blocks that its manual does not promise."""
    half = ir.DataType.FLOAT16
    x, codes = ir.val("x", half, ["tokens", 256]), np.ones((256, 256), ELEMENTS["int4"].numpy())
    scales = np.full((256 // size, 256), scale, np.float16)
    y = op.MatMul(x, op.DequantizeLinear(ir.Tensor(codes), scales, axis=0, block_size=size))
    y.dtype = half
    profile = Profile("decode", {"tokens": (1, 8, 64)}, {})
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        graph = write_model(extract([x], [y], {"": 23}), Path(scratch, "trial.onnx"))
        try:
            build_plans([graph], [profile], host.TENSORRT, Path(scratch))
        except TensorRTError:
            return False
    return True


def listed(targets: Iterable[int]) -> str:
    return ", ".join(f"sm_{sm}" for sm in targets)
