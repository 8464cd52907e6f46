"""What a kernel needs to know of a GPU."""

from typing import NamedTuple

OLDEST_ARCHITECTURE = 80  # the first with cp.async and bfloat16
KIB = 1024
RESERVED_SHARED_BYTES = KIB  # CUDA's own, in each block


class Target(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_bytes_per_sm: int


# One GPU of each supported architecture: A100, A10, L40S, H100, B200 and RTX 5090.
TARGETS = {
    target.architecture: target
    for target in (
        Target(80, 108, 164 * KIB),
        Target(86, 72, 100 * KIB),
        Target(89, 142, 100 * KIB),
        Target(90, 132, 228 * KIB),
        Target(100, 148, 228 * KIB),
        Target(120, 170, 100 * KIB),
    )
}
