"""Compiles a folder of CUDA C++ with NVRTC, and keeps the result on disk."""

from __future__ import annotations

from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cuda.bindings import nvrtc

from clikart_plugins.cuda.diskcache import cached
from clikart_plugins.errors import ClikartError

if TYPE_CHECKING:
    from cuda.core import Program

OPTIONS = {
    "std": "c++17",
    "device_as_default_execution_space": True,  # NVRTC 13.0 takes generic lambdas for host code
    "ptxas_options": "--verbose",
    "no_cache": True,  # a hit in NVRTC's own cache would come without the assembler's report
}


class Source(NamedTuple):
    """One specialization of a file, which may include the `.cuh` files beside it."""

    path: Path
    defines: tuple[str, ...] = ()
    """Each as "NAME=value"."""

    def files(self) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in sorted(self.path.parent.glob("*.cu*"))}


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """Holds the assembler's report of registers, stack frames and spills."""
    program: Program


def compile_source(source: Source, architecture: int) -> Compiled:
    from cuda.core import Program, ProgramOptions  # slow to import, and rarely needed

    options = ProgramOptions(
        name=source.path.name,
        arch=f"sm_{architecture}",
        include_path=str(source.path.parent),
        define_macro=list(source.defines),
        **OPTIONS,
    )
    program, log = Program(source.path.read_text(encoding="utf-8"), "c++", options), StringIO()
    try:
        cubin = program.compile("cubin", logs=log).code
    except Exception as error:  # cuda.core does not export its error's class
        raise ClikartError(
            f"NVRTC could not compile {source.path.name} for sm_{architecture}: {error}"
        ) from None
    return Compiled(bytes(cubin), log.getvalue(), program)


def cached_cubin(source: Source, architecture: int) -> bytes:
    inputs = (source.path.name, source.files(), source.defines)
    recipe = (inputs, architecture, OPTIONS, nvrtc.nvrtcVersion())
    return cached(recipe, lambda: compile_source(source, architecture).cubin)
