"""The recurrent ops' reference and kernels, on the steps that a cache prepares."""

import json

import pytest
import torch

from benchmarks import recurrent as benchmark
from clikart_plugins.cuda.targets import KIB, TARGETS
from clikart_plugins.errors import ClikartError
from clikart_plugins.indices import IndexAddresses
from clikart_plugins.ops.recurrent import kernel
from clikart_plugins.ops.recurrent.cpu import CpuLinearAttention
from clikart_plugins.ops.recurrent.kernel import KernelRecurrent
from clikart_plugins.ops.recurrent.params import SelectiveScanParams
from clikart_plugins.ops.recurrent.reference import ReferenceRecurrent
from tests.support import triton
from tests.support.recurrent_problem import (
    OPS,
    REAL,
    linear,
    make_executor,
    random_inputs,
    token_by_token,
)

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels")
CASES = [
    *(
        pytest.param(CpuLinearAttention, "cpu", torch.float32, n, id=f"loops-{n}")
        for n in ("gated delta", "decay per key", "mamba 2")
    ),
    *(pytest.param(ReferenceRecurrent, "cpu", torch.float32, n, id=f"reference-{n}") for n in OPS),
    *(
        pytest.param(KernelRecurrent, "cpu", torch.float16, n, id=f"cpu-{n}", marks=interpreted)
        for n in OPS
    ),
    *(
        pytest.param(KernelRecurrent, "cuda", dtype, n, id=f"{dtype}-{n}", marks=pytest.mark.gpu)
        for names, dtype in ((OPS, torch.float16), (REAL, torch.bfloat16))
        for n in names
    ),
]


def assert_near(got, exact, dtype):
    """A few roundings of the largest value. A chunk rounds the state, u and two matrices."""
    allowed = max(4 * torch.finfo(dtype).eps, 1e-5) * exact.abs().max()
    assert (got - exact).abs().max() <= allowed


@pytest.mark.parametrize(("kind", "device", "dtype", "name"), CASES)
def test_mixed_steps_checkpoints_and_padding(monkeypatch, kind, device, dtype, name):
    # So that the same programs take one prefill after another.
    monkeypatch.setattr(kernel, "PREFILL_PROGRAMS", 1)
    triton.scan_whole_slices(monkeypatch)
    torch.manual_seed(0)
    op = (OPS | REAL)[name]
    executor, cache, weights = make_executor(kind, [op, op], dtype, device)
    length = 88
    inputs, ids = random_inputs(op, length, dtype, device), list(range(length))
    exact, _ = token_by_token(op, inputs, weights[1])

    def step(handles, counts, padding, again=False):
        starts = cache.lengths(handles).tolist()
        rows = [row for at, n in zip(starts, counts, strict=True) for row in ids[at : at + n]]
        executor.plan(cache.prepare_step(handles, counts, rows))
        given = [torch.cat([x[rows], torch.full_like(x[:padding], torch.nan)]) for x in inputs]
        for _ in range(1 + again):
            out = torch.full_like(given[0], torch.nan)
            executor.run(1, *given, out)
        cache.commit()
        assert_near(out[: len(rows)], exact[rows], dtype)
        assert not out[len(rows) :].any()

    a, b, c = (cache.add_sequence() for _ in range(3))
    step([a, b], [2, 1], 0)
    step([b, c, a], [1, 0, length - 5], 18, again=True)
    step([c, a, b], [1, 1, 1], 1, again=True)
    # From both of the checkpoints that the long chunk left inside itself.
    d = cache.add_sequence(ids[: length - 3])
    assert cache.length(d) == length - 8
    cache.free(c)
    e = cache.add_sequence(ids[: length - 10])
    assert cache.length(e) == length - 24
    step([d, a, e], [1, 2, 3], 2)
    _, last = token_by_token(op, inputs, weights[1])
    assert_near(cache.snapshot(a).layers[1].stored.to(device), last, dtype)
    assert cache.pools[0].states.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_captured_step_serves_other_sequences(name):
    op, graph = OPS[name], torch.cuda.CUDAGraph()
    executor, cache, weights = make_executor(KernelRecurrent, [op], torch.float16, "cuda")
    inputs = random_inputs(op, 96, torch.float16, "cuda")
    out = torch.empty_like(inputs[0])
    executor.plan(cache.prepare_step([cache.add_sequence()], [2]))
    executor.run(0, *inputs, out)
    with torch.cuda.graph(graph):
        addresses = [x.data_ptr() for x in (*inputs, out)]
        indices = IndexAddresses(*(x.data_ptr() for x in cache.pools[0].indices[:3]))
        executor.enqueue(0, 96, *addresses, indices, torch.cuda.current_stream().cuda_stream)
    executor.plan(cache.prepare_step([cache.add_sequence(), cache.add_sequence()], [70, 9]))
    graph.replay()
    for rows in (slice(70), slice(70, 79)):
        exact, _ = token_by_token(op, [x[rows] for x in inputs], weights[0])
        assert_near(out[rows], exact, torch.float16)


@interpreted
def test_tritons_own_scan_composes_the_tokens_in_order():
    """With decays from none to total within one chunk."""
    op = SelectiveScanParams(channels=2, size=1)
    executor, cache, (weights,) = make_executor(KernelRecurrent, [op], torch.float16, "cpu")
    inputs, out = random_inputs(op, 40, torch.float16), torch.empty(40, 2, dtype=torch.float16)
    inputs[-1][5:9], inputs[-1][20] = 0, 6e4
    executor.plan(cache.prepare_step([cache.add_sequence()], [40]))
    executor.run(0, *inputs, out)
    assert_near(out, token_by_token(op, inputs, weights)[0], torch.float16)


def compile_all(architectures, names):
    """Each kernel's name, shared memory and matrix instructions."""
    found = []
    for architecture in architectures:
        kernels = triton.compile_for(architecture)
        for op in map(REAL.get, names):
            executor, cache, _ = make_executor(KernelRecurrent, [op], torch.bfloat16, "cpu")
            inputs = random_inputs(op, 2, torch.bfloat16)
            for count in (1, 2):
                executor.plan(cache.prepare_step([cache.add_sequence()], [count]))
                executor.run(0, *inputs, inputs[0])
        found += [(architecture, k.name, *triton.resources(k)) for k in kernels]
    return found


def test_the_kernels_compile_and_fit_the_smallest_shared_memory():
    """`python -m tests.plugins.kernels.test_recurrent` compiles every shape for every GPU."""
    names = ["real convolution", "real gated delta", "real mamba 1"]
    assert_fit(triton.compiled(compile_all, [90], names))


def assert_fit(kernels):
    names = {"convolve", "decode", "prepare", "prefill", "scan_decode", "scan_prefill"}
    assert {name for _, name, *_ in kernels} == names
    for architecture, name, shared, instructions in kernels:
        assert shared <= TARGETS[86].shared_bytes_per_sm - KIB, (architecture, name)
        assert instructions == (["mma.sync"] if name in ("prepare", "prefill") else [])


def test_the_benchmark_runs_beside_its_peers(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "--toy", "--out", str(tmp_path / "out.json")])
    benchmark.main()
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results["cases"]) == 8
    assert not results["not_checked"]


def test_a_host_with_no_c_compiler_is_told_at_load(monkeypatch):
    def fail(self):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr("triton.runtime.driver.__class__.active", property(fail))
    with pytest.raises(ClikartError, match=r"apt install gcc.*Failed to find C compiler"):
        make_executor(KernelRecurrent, [linear()], torch.float16, "cpu")


def test_keys_too_wide_for_the_kernels_are_refused():
    with pytest.raises(ClikartError, match=r"key size is 512.*up to 256"):
        linear(key_dim=512).check_supported()


if __name__ == "__main__":
    everything = triton.compiled(compile_all, list(TARGETS), list(REAL))
    print(*everything, sep="\n")
    assert_fit(everything)
