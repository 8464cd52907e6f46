"""Chooses the backend that runs a bundle on this host."""

from __future__ import annotations

from typing import TYPE_CHECKING

from clikart_trt.backends import host
from clikart_trt.backends.host import BackendError
from clikart_trt.backends.tensorrt.library import load_library

if TYPE_CHECKING:
    from clikart_trt.bundle import Bundle


def choose_backend(bundle: Bundle, asked: str | None = "auto") -> str:
    """The backend that will run `bundle` here, or a `BackendError` that says why none can.

    A host with a GPU never falls back from a bundle's plans to its CPU graph unasked.
    """
    built = [name for name in host.BACKENDS if name in bundle.manifest.artifacts]
    if asked is not None and asked != "auto":
        host.check_name(asked)
        if asked not in built:
            raise BackendError(
                f"{bundle.path} was built for {' and '.join(built)}, not for {asked}. "
                f"Build it again with --backend {asked}."
            )
        candidates = [asked]
    elif built == [host.CPU] or (host.CPU in built and not host.has_gpu()):
        candidates = [host.CPU]
    else:
        candidates = [name for name in built if name != host.CPU]

    obstacles = []
    for name in candidates:
        obstacle = host.obstacle(name) or _mismatch(bundle, name)
        if obstacle is None:
            return name
        obstacles.append(obstacle)
    if host.CPU in built:
        obstacles.append(f"To run on the CPU, pass --backend {host.CPU}.")
    elif not host.has_gpu():
        obstacles.append(f"To run on the CPU, build with --backend {host.CPU}.")
    raise BackendError("\n".join(dict.fromkeys(obstacles)))


def _mismatch(bundle: Bundle, name: str) -> str | None:
    """Why the plans for `name` belong to another host. None if they suit this one."""
    if name == host.CPU:
        return None
    artifact = bundle.manifest.artifacts[name]
    version, gpu = load_library(name).version, host.current_gpu()
    command = bundle.rebuild_command
    if artifact.tensorrt_version != version:
        fault = f"with {name} {artifact.tensorrt_version}, and {version} is installed"
    elif gpu is not None and artifact.gpu and gpu.arch not in artifact.gpu.split(","):
        fault = f"for {artifact.gpu}, and this GPU is the {gpu}"
        if "--gpu" in bundle.manifest.build_options or name == host.RTX:
            command += f" --gpu {gpu.arch}"  # The last one counts.
    else:
        return None
    return f"The plans in {bundle.path} were built {fault}. Rebuild them: {command}"
