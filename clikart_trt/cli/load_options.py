"""The options of every command that runs a bundle."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from clikart_trt.runtime import Runtime

BundlePath = Annotated[Path, typer.Argument(help="A folder that `build` wrote.")]
Backend = Annotated[str, typer.Option(help="auto, tensorrt, tensorrt-rtx or onnxruntime.")]
KVDtype = Annotated[str, typer.Option(help="The cache's type: auto, or fp8 for half the memory.")]
CacheGib = Annotated[
    float | None,
    typer.Option(
        min=0, max=2**20, help="The cache's size. Default: a full batch, if there is room."
    ),
]
Check = Annotated[
    bool, typer.Option(help="At a first load on this device, compare with the source's answers.")
]
Speculate = Annotated[
    int, typer.Option(min=0, help="Tokens to draft per step from each sequence's own text.")
]


def load(
    bundle: Path, backend: str, kv_dtype: str, cache_gib: float | None, check: bool
) -> "Runtime":
    from clikart_trt.runtime import Runtime

    size: dict[str, Any] = {} if cache_gib is None else {"memory_bytes": int(cache_gib * 2**30)}
    return Runtime.load(bundle, backend=backend, kv_dtype=kv_dtype, check=check, **size)
