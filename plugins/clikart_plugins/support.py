"""What the kernels take. Cheap to import, so that a build can refuse the rest early."""

from clikart_plugins.ops.base import Op


def check_supported(params: Op, *, fp8: bool = False) -> None:
    """Raises unless the kernels can run this op, on an FP8 cache if `fp8`."""
    params.check_supported(fp8=fp8)
