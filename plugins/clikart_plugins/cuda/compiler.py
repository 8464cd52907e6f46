"""Compiles the kernels with NVRTC, and keeps the result on disk."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from clikart_plugins.cuda.diskcache import cached
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.attention.variant import Variant

SOURCE_FOLDER = Path(__file__).parents[1] / "ops/attention/csrc"
MAIN_SOURCE = "attention.cu"


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str
    """Holds the assembler's report of registers, stack frames and spills."""


@cache
def sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cu*"))}


def compile_kernels(variant: Variant, architecture: int) -> Compiled:
    headers = {name.encode(): text for name, text in sources().items()}
    main = headers.pop(MAIN_SOURCE.encode())
    program = _result(
        nvrtc.nvrtcCreateProgram(
            main, MAIN_SOURCE.encode(), len(headers), list(headers.values()), list(headers)
        )
    )

    def read(kind: str) -> bytes:
        buffer = bytearray(_result(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _result(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
        return bytes(buffer)

    try:
        options = [option.encode() for option in _options(variant, architecture)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise ClikartError(f"NVRTC could not compile the kernels for sm_{architecture}:\n{log}")
        return Compiled(read("CUBIN"), read("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(variant: Variant, architecture: int) -> bytes:
    recipe = (sources(), _options(variant, architecture), nvrtc.nvrtcVersion())
    return cached(recipe, lambda: compile_kernels(variant, architecture).cubin)


def _options(variant: Variant, architecture: int) -> list[str]:
    return [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        "--device-as-default-execution-space",  # NVRTC 13.0 takes generic lambdas for host code
        "--ptxas-options=--verbose",
        "--no-cache",  # a hit in NVRTC's own cache would come without the assembler's report
        *variant.defines,
    ]


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ClikartError(f"NVRTC failed with {status.name}.")
    return values[0] if values else None
