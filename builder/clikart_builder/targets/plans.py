"""Builds TensorRT plans from ONNX files, with full TensorRT or with TensorRT-RTX."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.files import write_model
from clikart_builder.options import ShapeValues
from clikart_builder.targets.cost import BuildLog, PlanCost, check_scratch
from clikart_plugins.cuda import diskcache
from clikart_plugins.tensorrt.host import PluginHost
from clikart_trt.backends import host
from clikart_trt.backends.host import BackendError
from clikart_trt.backends.tensorrt.library import Library, load_library
from clikart_trt.specs import Profile, ShapeProfile, SpecError

_FURTHER_BYTES = 10**9
"""The weights of all pieces that are built beside the first. A build holds about two copies."""
PIECES_PER_BUILD = 8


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
    library = load_library(backend)
    library.forget_errors()
    files = [f"{backend}/{index:03}.plan" for index in range(len(graphs))]
    if len(graphs) == 1:
        files = [f"{backend}/model.plan"]
    (folder / backend).mkdir(parents=True, exist_ok=True)

    def build(graph: Path | ir.Model, file: str) -> PlanCost | None:
        log = BuildLog()
        # Beside the bundle, since the system's temporary folder is often small or in memory.
        with library.listening(log.read), TemporaryDirectory(dir=folder) as scratch:
            if isinstance(graph, ir.Model):
                graph = write_model(graph, Path(scratch, "graph.onnx"))
            _build_plan(library, graph, folder / file, profiles, shape_values or {}, targets)
        if cost := log.cost(len(profiles)):
            check_scratch(cost, profiles, backend)
        return cost

    # Full TensorRT times kernels on the GPU, where a second build would disturb the first.
    workers = 1
    if backend == host.RTX:
        fitting = 1 + _FURTHER_BYTES // max(1, median_low(map(_weight_bytes, graphs)))
        workers = max(1, min(os.cpu_count() or 1, len(graphs) // PIECES_PER_BUILD, fitting))
    with ThreadPoolExecutor(workers) as threads:
        for cost in (threads.map if workers > 1 else map)(build, graphs, files):
            if on_plan is not None:
                on_plan(cost)
    return files


def _weight_bytes(graph: Path | ir.Model) -> int:
    if isinstance(graph, Path):
        return 0
    return sum(v.const_value.nbytes for v in graph.graph.initializers.values() if v.const_value)


def _build_plan(
    library: Library,
    graph: Path,
    plan: Path,
    profiles: Sequence[Profile],
    values: ShapeValues,
    targets: Sequence[int],
) -> None:
    trt = library.trt
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    # The parser owns the weights, so it must outlive the build.
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(graph)):
        raise library.failure("read the graph", _parser_error(parser))

    config = builder.create_builder_config()
    # Float32 products, rotary angles among them, must not be rounded to ten bits.
    config.clear_flag(trt.BuilderFlag.TF32)
    # The layers share the attention kernels' scratch memory, so they must run one at a time.
    config.max_aux_streams = 0
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # The log then lists kernels.
    if library.backend == host.RTX:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or no CUDA graph captures it.
        config.num_compute_capabilities = len(targets)
        for index, sm in enumerate(targets):
            if not config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), index):
                raise library.failure(f"target sm_{sm}")
    for profile in profiles:
        ranges = builder.create_optimization_profile()
        for index in range(network.num_inputs):
            _set_range(ranges, network.get_input(index), profile, values)
        if config.add_optimization_profile(ranges) < 0:
            raise library.failure(f"take the {profile.kind} profile")

    timings = _timing_cache(library, config) if library.backend == host.TENSORRT else nullcontext()
    with timings, PluginHost.building():
        _build_into(plan, library, builder, network, config)


def _build_into(plan: Path, library: Library, builder: Any, network: Any, config: Any) -> None:
    """Streams the plan to its file, where building it in memory would copy all the weights."""
    errors: list[BaseException] = []

    class Writer(library.trt.IStreamWriter):  # type: ignore[name-defined]
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except BaseException as error:  # TensorRT would swallow a full disk, or Ctrl-C.
                errors.append(error)
                return -1

    with plan.open("wb") as file:
        built = builder.build_serialized_network_to_stream(network, config, Writer())
    if errors:
        raise errors[0]
    if not built:
        raise library.failure("build the engine")


def _parser_error(parser: Any) -> str | None:
    if not parser.num_errors:
        return None
    error = parser.get_error(0)
    if not error.node_operator():
        return error.desc()
    return f"at its {error.node_operator()} node {error.node_name()!r}, {error.desc()}"


def _set_range(ranges: Any, tensor: Any, profile: Profile, values: ShapeValues) -> None:
    """Gives one network input its shapes or, if TensorRT computes shapes from it, its values."""
    dims = [
        size if size >= 0 else tensor.get_dimension_name(axis)
        for axis, size in enumerate(tensor.shape)
    ]
    for axis, dim in enumerate(dims):
        if not isinstance(dim, int) and dim not in profile.dims:
            raise SpecError(
                f"Axis {axis} of the input {tensor.name} is dynamic ({dim or 'unnamed'}), and no "
                f"range applies to it. The profile has ranges for {', '.join(profile.dims)}."
            )
    shapes = ShapeProfile.of(dims, profile.dims)
    if tensor.is_shape_tensor:
        ranges.set_shape_input(tensor.name, *_value_range(tensor.name, shapes, profile, values))
    elif dims:
        ranges.set_shape(tensor.name, shapes.min, shapes.opt, shapes.max)


def _value_range(
    name: str, shapes: ShapeProfile, profile: Profile, values: ShapeValues
) -> list[list[int]]:
    """The min, opt and max of each element of a shape input."""
    given = values.get(name, profile.values.get(name))
    how = f"--shape-value {name}=MIN:OPT:MAX, or shape_values={{{name!r}: (min, opt, max)}}"
    if given is None:
        raise SpecError(
            f"TensorRT computes shapes from the values of the input {name}, so it needs their "
            f"range. Give {how}."
        )
    try:
        low, opt, high = (np.broadcast_to(point, shapes.max).ravel() for point in given)
    except (TypeError, ValueError):
        raise SpecError(
            f"{given} is no range for {name}, of shape {shapes.max}. Give {how}."
        ) from None
    if (low > opt).any() or (opt > high).any():
        raise SpecError(f"The values of {name} must satisfy min <= opt <= max, but are {given}.")
    return [low.tolist(), opt.tolist(), high.tolist()]


@contextmanager
def _timing_cache(library: Library, config: Any) -> Iterator[None]:
    """Starts full TensorRT's build from the kernel timings of earlier ones, and keeps the new."""
    name = f"timings-{library.version}-{host.current_gpu()}"
    timings = config.create_timing_cache(b"")

    def add_saved() -> None:
        # `combine` leaves out timings from another driver or device, which costs only time.
        if (saved := diskcache.read(name)) and (theirs := config.create_timing_cache(saved)):
            timings.combine(theirs, ignore_mismatch=False)
        library.forget_errors()

    add_saved()
    if not config.set_timing_cache(timings, ignore_mismatch=False):
        raise library.failure("attach a timing cache")
    yield
    add_saved()  # Another build may have saved its own meanwhile.
    diskcache.write(name, bytes(timings.serialize()))
