import os
import sys
from typing import NamedTuple

import pytest

from clikart_plugins.ops.attention.kernel import KernelAttention
from tests.gpu_check import ISOLATED
from tests.shim import ShimAttention

# What `make gpu-check` must do without.
ABSENT = ["pydantic", "pydantic_core", "platformdirs", "polygraphy", "fastapi", "starlette"]
ABSENT += ["uvicorn", "openai", "ray", "tensorrt", "tensorrt_lean", "tensorrt_rtx"]


class Machine(NamedTuple):
    device: str
    attention: type


@pytest.fixture(
    params=[
        pytest.param(Machine("cpu", ShimAttention), id="shim"),
        pytest.param(Machine("cuda", KernelAttention), id="gpu", marks=pytest.mark.gpu),
    ]
)
def machine(request):
    """Where the kernels run."""
    return request.param


@pytest.fixture
def bare_host(tmp_path):
    """An environment in which Python, and any Python that it starts, is offline and lacks those."""
    (tmp_path / "site").mkdir()
    block = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "site/sitecustomize.py").write_text(block)
    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    return os.environ | {"PYTHONPATH": paths} | ISOLATED
