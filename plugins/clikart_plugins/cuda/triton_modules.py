"""Imports Triton kernels when they are needed, since a CPU build of torch has no Triton."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from clikart_plugins.errors import ClikartError


def import_kernels(module: str) -> Any:
    if find_spec("triton") is None:
        raise ClikartError(
            "This model's kernels need Triton, which CUDA builds of torch bring on Linux. "
            "Install it with `pip install triton`, or on Windows `pip install triton-windows`."
        )
    triton = import_module("triton")
    if not triton.knobs.runtime.interpret:
        try:  # Here, and not in a plugin's first launch, where TensorRT would swallow the error.
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            raise ClikartError(
                "This model's kernels need Triton, which could not start. It needs a C compiler "
                f"and Python's headers, as from `apt install gcc python3-dev`. It said: {error}"
            ) from error
    return import_module(module)
