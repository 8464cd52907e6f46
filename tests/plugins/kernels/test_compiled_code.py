"""What NVRTC makes of the kernels for each target. It needs no GPU."""

import re
from dataclasses import replace

import pytest
from cuda.bindings import nvrtc

from clikart_plugins.cuda.compiler import Source, compile_source
from clikart_plugins.cuda.targets import KIB, TARGETS
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.attention.params import FP8_HEAD_DIMS, HEAD_DIMS
from clikart_plugins.ops.attention.variant import choose_variant

# The most shared memory that a block can have, from the CUDA programming guide.
BLOCK_LIMITS = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MAIN = {
    "64-rotary": {"head_dim": 64, "rotary_dim": 64},
    "128-bf16-norm-rotary": {"head_dim": 128, "bf16": True, "norm": True, "rotary_dim": 128},
    "128-bf16-fp8": {"head_dim": 128, "bf16": True, "fp8": True},
    "256-bf16-softcap": {"head_dim": 256, "bf16": True, "softcap": True},
}
WIDE = {
    "512-bf16": {"head_dim": 512, "bf16": True},
    "latent-576": {"head_dim": 576, "latent": True},
}
OTHERS = {
    "32": {"head_dim": 32},
    "80-alibi": {"head_dim": 80, "alibi": True},
    "96-fp8-partial": {"head_dim": 96, "fp8": True, "rotary_dim": 20},
    "64-fp8-rotary": {"head_dim": 64, "fp8": True, "rotary_dim": 64},
    "256-interleaved": {"head_dim": 256, "norm": True, "rotary_dim": 64, "interleaved": True},
    "128-chunked": {"head_dim": 128, "chunked": True},
}


def ptx_of(program):
    """Of its last compilation. Asking cuda.core for it would compile again."""
    text = bytearray(nvrtc.nvrtcGetPTXSize(program.handle)[1])
    nvrtc.nvrtcGetPTX(program.handle, text)
    return text.decode()


@pytest.mark.parametrize(
    ("architecture", "name"),
    [(architecture, name) for architecture in TARGETS for name in MAIN]
    + [(90, name) for name in OTHERS]
    + [(architecture, name) for architecture in (89, 90) for name in WIDE],
)
def test_uses_tensor_cores_and_asynchronous_loads_without_spills(architecture, name):
    variant = choose_variant(TARGETS[architecture], **(MAIN | OTHERS | WIDE)[name])
    compiled = compile_source(variant.source, architecture)
    ptx = ptx_of(compiled.program)

    assert compiled.cubin.startswith(b"\x7fELF")
    assert "warning" not in compiled.log
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", compiled.log)
    assert local == ["0"] * 6, compiled.log  # three figures for each of two kernels
    element = "bf16" if variant.bf16 else "f16"
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{element}" in ptx
    assert set(re.findall(r"cp\.async\.c[ag]\S* \[.*\], (\d+),", ptx)) == {"16"}
    assert not re.search(r"st\.global(\.cg)?\.[fb]32", ptx)  # every store is a vector
    assert ".extern .shared" in ptx
    assert "bytes smem" not in compiled.log  # no static shared memory beside what we count


@pytest.mark.parametrize("architecture", TARGETS)
def test_shared_memory_is_within_the_limit_for_every_head_size(architecture):
    target = TARGETS[architecture]
    for fp8, sizes in ((False, HEAD_DIMS), (True, FP8_HEAD_DIMS)):
        for head_dim in sizes:
            variant = choose_variant(target, head_dim, fp8=fp8)
            assert variant.shared_bytes <= BLOCK_LIMITS[architecture] * KIB
            resident = variant.blocks_per_sm * (variant.shared_bytes + KIB)
            assert resident <= target.shared_bytes_per_sm


def test_tiles_that_do_not_fit_fail_to_compile_with_the_log():
    cramped = replace(choose_variant(TARGETS[86], 256), shared_bytes=48 * KIB)
    with pytest.raises(ClikartError, match=r"(?s)sm_86.*static assertion"):
        compile_source(cramped.source, 86)


def test_any_folder_compiles_with_its_headers_and_defines(tmp_path):
    folder = tmp_path / "a folder é"
    folder.mkdir()
    (folder / "value.cuh").write_text("constexpr int value = BASE + 1;")
    kernel = 'extern "C" __global__ void fill(int* out) { *out = value; }'
    (folder / "fill.cu").write_text(f'#include "value.cuh"\n{kernel}')
    compiled = compile_source(Source(folder / "fill.cu", ("BASE=7000",)), 80)
    assert "7001" in ptx_of(compiled.program)
