"""Builds one TensorRT plan from an ONNX file. It imports little, so a worker starts quickly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clikart_builder.targets.cost import BuildLog, PlanCost
from clikart_plugins.cuda import diskcache
from clikart_plugins.tensorrt.host import PluginHost
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.library import Library, load_library
from clikart_trt.specs import Profile, ShapeProfile, SpecError

if TYPE_CHECKING:
    from clikart_builder.options import ShapeValues


def build_plan(
    backend: str,
    graph: Path,
    plan: Path,
    profiles: Sequence[Profile],
    values: ShapeValues,
    targets: Sequence[int],
) -> PlanCost | None:
    """The cost is None if the build's log does not show it."""
    library, log = load_library(backend), BuildLog()
    library.forget_errors()
    with library.listening(log.read):
        _build_plan(library, graph, plan, profiles, values, targets)
    return log.cost(len(profiles))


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
