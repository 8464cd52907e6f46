"""Chooses the backends, and builds a program's plans with full TensorRT or TensorRT-RTX."""

import logging
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory

import onnx_ir as ir

from clikart_builder.graph.files import write_model
from clikart_builder.options import ShapeValues
from clikart_builder.targets.cost import PlanCost, check_scratch
from clikart_builder.targets.plan import build_plan
from clikart_builder.targets.workers import Workers
from clikart_trt.backends import host
from clikart_trt.backends.host import BackendError
from clikart_trt.backends.tensorrt import library
from clikart_trt.specs import Profile

_FURTHER_BYTES = 10**9
"""The weights of all pieces that are built beside the first. A build holds about two copies."""
PIECES_PER_BUILD = 8
"""So many are worth starting a process for."""


def backends_for_host(asked: str = "auto") -> list[str]:
    """The backends to build for: those that `asked` lists with commas, or what suits this host."""
    if asked != "auto":
        names = list(dict.fromkeys(asked.split(",")))
        for name in names:
            host.check_name(name)
            if not host.installed(name):
                raise BackendError(host.not_installed(name))
            # Full TensorRT times its kernels on the GPU. TensorRT-RTX builds anywhere.
            if name == host.TENSORRT and (obstacle := host.obstacle(name)):
                raise BackendError(f"{obstacle} --backend {host.RTX} builds without one.")
        return names
    if not host.has_gpu():
        return [name for name in (host.RTX, host.CPU) if host.installed(name)]
    for name in (host.TENSORRT, host.RTX):
        if host.obstacle(name) is None:
            return [name]
    obstacle = host.obstacle(host.RTX if host.installed(host.RTX) else host.TENSORRT)
    raise BackendError(f"{obstacle}\nTo build for the CPU, pass --backend {host.CPU}.")


def build_plans(
    graphs: Sequence[Path | ir.Model],
    profiles: Sequence[Profile],
    backend: str,
    folder: Path,
    *,
    targets: Sequence[int] = host.RTX_TARGETS,
    shape_values: ShapeValues | None = None,
    on_plan: Callable[[PlanCost | None], object] | None = None,
) -> list[str]:
    """Writes one plan for each graph under `folder / backend`, and gives `on_plan` its cost.

    Every plan gets all the profiles, in order. Its inputs take their ranges from `Profile.dims`,
    by the names of their dimensions. The precision is the graph's own. `targets` are the
    compute capabilities that TensorRT-RTX builds for.
    """
    files = [f"{backend}/{index:03}.plan" for index in range(len(graphs))]
    if len(graphs) == 1:
        files = [f"{backend}/model.plan"]
    (folder / backend).mkdir(parents=True, exist_ok=True)

    # Full TensorRT times kernels on the GPU, where a second build would disturb the first. And a
    # worker's log would not reach this process's handlers.
    count = 0
    if backend == host.RTX and not library.log.isEnabledFor(logging.DEBUG):
        fitting = 1 + _FURTHER_BYTES // max(1, median_low(map(_weight_bytes, graphs)))
        count = min(len(os.sched_getaffinity(0)), len(graphs) // PIECES_PER_BUILD, fitting)
    workers = Workers(count)
    call = workers.call if count else operator.call

    def build(graph: Path | ir.Model, file: str) -> PlanCost | None:
        # Beside the bundle, since the system's temporary folder is often small or in memory.
        with TemporaryDirectory(dir=folder) as scratch:
            if isinstance(graph, ir.Model):
                graph = write_model(graph, Path(scratch, "graph.onnx"))
            settings = profiles, dict(shape_values or {}), targets
            cost = call(build_plan, backend, graph, folder / file, *settings)
        if cost:
            check_scratch(cost, profiles, backend)
        return cost

    # With a thread to spare, the next graph is written while the workers build.
    with ThreadPoolExecutor(count + 1) as threads, workers:
        for cost in (threads.map if count else map)(build, graphs, files):
            if on_plan is not None:
                on_plan(cost)
    return files


def _weight_bytes(graph: Path | ir.Model) -> int:
    if isinstance(graph, Path):
        return 0
    return sum(v.const_value.nbytes for v in graph.graph.initializers.values() if v.const_value)
