from typing import NamedTuple

import pytest

from clikart_plugins.ops.attention.kernel import KernelAttention
from tests.shim import ShimAttention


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
