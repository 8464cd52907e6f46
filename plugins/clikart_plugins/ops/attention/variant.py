"""Which specialization of the kernels a layer needs, and its tiles on a given GPU."""

import math
from dataclasses import dataclass
from pathlib import Path

from clikart_plugins.cuda.compiler import Source
from clikart_plugins.cuda.targets import RESERVED_SHARED_BYTES, Target
from clikart_plugins.ops.attention.params import NARROW, WIDE_ROWS, AttentionParams

SOURCE = Path(__file__).parent / "csrc/attention.cu"
THREADS = 128


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The compile-time settings. `csrc/args.cuh` describes them."""

    bf16: bool
    fp8: bool
    head_dim: int
    run: int
    softcap: bool
    alibi: bool
    chunked: bool
    latent: bool
    norm: bool
    rotary_dim: int
    interleaved: bool
    max_rows: int
    blocks_per_sm: int
    shared_bytes: int

    @property
    def source(self) -> Source:
        return Source(SOURCE, tuple(f"{name.upper()}={int(v)}" for name, v in vars(self).items()))


def padded_dim(head_dim: int) -> int:
    step = 32 if head_dim > NARROW else 16
    return -(-head_dim // step) * step


def append_blocks(params: AttentionParams) -> int:
    """For one token. Each head takes a power of two of threads, as `csrc/heads.cuh` has it."""
    chunks = (params.stored_dim if params.latent else padded_dim(params.head_dim)) // 8
    return -(-(2 * params.kv_heads << (chunks - 1).bit_length()) // THREADS)


def partial_floats(head_dim: int) -> int:
    """The width of a partial result, in shared memory and in the workspace."""
    return padded_dim(head_dim) + 8


def choose_variant(
    target: Target,
    head_dim: int,
    *,
    bf16: bool = False,
    fp8: bool = False,
    page_size: int = 16,
    softcap: bool = False,
    alibi: bool = False,
    chunked: bool = False,
    latent: bool = False,
    norm: bool = False,
    rotary_dim: int = 0,
    interleaved: bool = False,
) -> Variant:
    """Takes the first tiling that fits the target's shared memory.

    Two blocks per SM come first, so that one computes while the other waits at a barrier or is
    between items. Registers allow no more: a warp's 32 rows of 128 outputs and 64 scores take 192
    of a thread's 255. Then 128 rows, which halve the loads per product, up to that head size.
    Wide heads take two warps for each 16 rows, and tiles of 16 keys, or 32 in decode.
    """
    dim = padded_dim(head_dim)
    wide = head_dim > NARROW
    tilings = ((2, WIDE_ROWS), (1, WIDE_ROWS)) if wide else ((2, 128), (2, 64), (1, 64))
    for blocks_per_sm, rows in tilings:
        budget = target.shared_bytes_per_sm // blocks_per_sm - RESERVED_SHARED_BYTES
        keys = 32 if wide else 64
        queries_and_two_tiles = 2 * rows * dim + 2 * keys * dim * (1 if fp8 else 2)
        results = 4 * rows * partial_floats(head_dim)
        bookkeeping = 16 * rows
        in_registers = rows < 128 or dim <= 128
        if bookkeeping + max(queries_and_two_tiles, results) <= budget and in_registers:
            break
    return Variant(
        bf16=bf16,
        fp8=fp8,
        head_dim=head_dim,
        run=math.gcd(page_size, 16),
        softcap=softcap,
        alibi=alibi,
        chunked=chunked,
        latent=latent,
        norm=norm,
        rotary_dim=rotary_dim,
        interleaved=interleaved,
        max_rows=rows,
        blocks_per_sm=blocks_per_sm,
        shared_bytes=budget,
    )
