"""The experts' reference and kernels, against dense products of the dequantized weights."""

import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional

from benchmarks import experts as benchmark
from clikart_builder.graph.quantized import ELEMENTS, Quantized
from clikart_builder.layouts.packed.experts.matcher import ExpertWeights
from clikart_builder.layouts.packed.experts.stacks import Stack
from clikart_plugins.cuda.targets import RESERVED_SHARED_BYTES, TARGETS
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.experts.cpu import CpuExperts
from clikart_plugins.ops.experts.kernel import KernelExperts
from clikart_plugins.ops.experts.params import Activation, ExpertsParams, Matrices
from clikart_plugins.ops.experts.reference import plain_experts
from tests.support.triton import compile_for, compiled, resources

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [
    pytest.param(torch.float16, id="anywhere"),
    pytest.param(torch.float16, marks=pytest.mark.gpu, id="float16"),
    pytest.param(torch.bfloat16, marks=pytest.mark.gpu, id="bfloat16"),
]
FORMATS = {
    "float": None,
    "int4": ("int4", (1, 32), "FLOAT16", True),
    "int4-rows": ("int4", (1, 4096), "BFLOAT16", False),
    "int8": ("int8", (1, 48), "FLOAT", True),
    "fp8": ("fp8", (16, 128), "FLOAT", False),
    "mxfp4": ("fp4", (1, 32), "FLOAT8E8M0", False),
    "nvfp4": ("fp4", (1, 16), "FLOAT8E4M3FN", False),
}
CLAMPED = Activation(function="swish", alpha=1.702, limit=0.8, offset=1.0)
ACTIVATIONS = {
    "silu": ("halves", Activation(function="swish"), lambda g, u: functional.silu(g) * u),
    "clamped": (
        "pairs",
        CLAMPED,
        lambda g, u: (
            g.clamp(max=0.8) * (1.702 * g.clamp(max=0.8)).sigmoid() * (u.clamp(-0.8, 0.8) + 1)
        ),
    ),
    "clamped after": (
        "apart",
        Activation(function="gelu", limit=0.5, limit_after=True),
        lambda g, u: functional.gelu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5),
    ),
    "geglu": (
        "apart",
        Activation(function="gelu_tanh"),
        lambda g, u: functional.gelu(g, approximate="tanh") * u,
    ),
    "relu": ("none", Activation(function="relu"), lambda g, u: g.relu()),
    "relu2": ("none", Activation(function="relu2"), lambda g, u: g.relu() ** 2),
}


def random_stack(rng, shape, form):
    """A stack, and its values."""
    spread = shape[2] ** -0.5
    if FORMATS[form] is None:
        values = rng.normal(0, spread, shape).astype(ml_dtypes.bfloat16)
        return Stack((ir.Tensor(values),), shape), torch.tensor(values.astype(np.float32))
    element, block, scale_type, has_zeros = FORMATS[form]
    most = {"int4": 8, "int8": 128, "fp8": 440, "fp4": 6}[element]
    codes = (most * rng.uniform(-1, 1, shape) ** 3 - 0.3).astype(ELEMENTS[element].numpy())
    grid = (shape[0], -(-shape[1] // block[0]), -(-shape[2] // block[1]))
    scales = rng.uniform(0.5, 3, grid).astype(ir.DataType[scale_type].numpy())
    zeros = rng.integers(-2, 3, grid)
    weight = Quantized(
        element=element,
        shape=shape,
        block=block,
        codes=lambda: codes.astype(np.int8) if "int" in element else codes.view(np.uint8),
        scales=lambda: scales,
        scale_type=ir.DataType[scale_type],
        zeros=(lambda: zeros) if has_zeros else None,
        factor=spread / most,
    )
    return Stack((weight,), shape), torch.from_numpy(weight.dequantize())


class Problem:
    def __init__(self, form="float", activation="silu", sizes=(160, 40, 72), experts=5, **options):
        """`sizes` are those of the input, the activation and the output."""
        rng, (width, inner, out) = np.random.default_rng(0), sizes
        gating, how, self.activate = ACTIVATIONS.get(activation, ("none", Activation(), None))
        shapes = {"up": (experts, inner * (2 if gating in ("halves", "pairs") else 1), width)}
        shapes |= {"gate": shapes["up"]} if gating == "apart" else {}
        shapes |= {"down": (experts, out, inner)} if activation else {}
        made = {name: random_stack(rng, shape, form) for name, shape in shapes.items()}
        self.dense = {name: values for name, (_, values) in made.items()}
        self.bias = {
            name: torch.tensor(rng.normal(0, 0.3, s[:2])).float() for name, s in shapes.items()
        }
        stacks = {name: stack for name, (stack, _) in made.items()}
        biases = {n: Stack((ir.Tensor(b.numpy()),), tuple(b.shape)) for n, b in self.bias.items()}
        self.weights = ExpertWeights(stacks, biases)()
        stored = {n: Matrices(**vars(s.matrices) | {"bias": True}) for n, s in stacks.items()}
        self.op = ExpertsParams(
            experts=experts,
            up=stored["up"],
            down=stored.get("down"),
            gating=gating,
            activation=how,
            **{"top_k": 2} | options,
        )

    def inputs(self, tokens, dtype):
        generator, op = torch.Generator().manual_seed(tokens), self.op
        x = torch.randn(
            tokens, *[op.top_k] * op.input_per_choice, op.up.columns, generator=generator
        )
        # Uneven, with repeats, and never the last expert.
        choices = torch.rand(tokens, op.top_k, generator=generator) ** 2 * (op.experts - 1)
        return x.to(dtype), choices.int()

    def expected(self, x, choices):
        x = x.float().view(len(x), -1, x.shape[-1]).expand(*choices.shape, -1)
        out = torch.zeros(*choices.shape, self.op.width)
        for e in range(self.op.experts):
            y = {
                n: x[choices == e] @ self.dense[n][e].T + self.bias[n][e]
                for n in self.dense
                if n != "down"
            }
            up = y["up"]
            if self.activate:
                pairs = {"halves": up.chunk(2, 1), "pairs": (up[:, ::2], up[:, 1::2])}
                inner = self.activate(*pairs.get(self.op.gating, (y.get("gate", up), up)))
                up = inner @ self.dense["down"][e].T + self.bias["down"][e]
            out[choices == e] = up
        return out

    def executor(self, kind, dtype, tokens, device=DEVICE):
        weights = {
            name: self.weights[name].to(device, None if own.dtype else dtype)
            for name, own in self.op.weights.items()
        }
        assert sum(w.nbytes for w in weights.values()) == self.op.weight_bytes
        return kind([self.op], [None], dtype=dtype, max_tokens=tokens, weights=[weights])

    def check(self, dtype, tokens, real=None):
        x, choices = self.inputs(tokens, dtype)
        choices[0, 0] = -1
        expected = self.expected(x, choices)
        defined = plain_experts(self.op, x, choices, weights=self.weights)
        torch.testing.assert_close(defined, expected)
        expected[real or tokens :] = 0
        for kind, device in ((CpuExperts, "cpu"), (KernelExperts, DEVICE)):
            executor = self.executor(kind, dtype, tokens, device)
            executor.plan(step_of(real or tokens))
            out = torch.full(expected.shape, torch.nan, dtype=dtype, device=device)
            executor.run(0, x.to(device), choices.to(device), out)
            assert_near(out, expected)


def step_of(tokens):
    return SimpleNamespace(host=SimpleNamespace(cu_seqlens_q=np.array([0, tokens])))


def assert_near(out, expected):
    tolerance = 2 * torch.finfo(out.dtype).eps * expected.abs().max()
    torch.testing.assert_close(out.cpu().float(), expected, atol=tolerance, rtol=0)
    assert not out.cpu()[expected == 0].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMATS)
def test_weights_of_each_format(form, dtype):
    Problem(form, experts=3).check(dtype, tokens=2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, None])
def test_each_activation(activation, dtype):
    Problem("int4", activation, (64, 24, 16), input_per_choice=not activation).check(dtype, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "real", "experts"), [(24, 21, 3), (130, 100, 24), (130, 130, 6), (1100, 1000, 3)]
)
def test_each_tiling_with_padding(tokens, real, experts, dtype):
    form = "fp8" if experts == 6 else "float"
    Problem(form, "clamped", (32, 16, 16), experts).check(dtype, tokens, real)


@pytest.mark.parametrize("form", [*FORMATS, torch.float32])
def test_the_cpu_computes_in_float32_at_odd_sizes_on_three_threads(form, monkeypatch):
    for name in ("ONE_THREAD", "_THREAD_WORK"):
        monkeypatch.setattr(f"clikart_plugins.loops.{name}", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    problem = Problem(form if form in FORMATS else "float", sizes=(162, 74, 131))
    weights = {n: w if form in FORMATS else w.float() for n, w in problem.weights.items()}
    (x, choices), out = problem.inputs(21, torch.float32), torch.empty(21, 2, 131)
    CpuExperts([problem.op], [None], max_tokens=21, weights=[weights]).run(0, x, choices, out)
    torch.testing.assert_close(out, problem.expected(x, choices))
    weights["up.values"] = weights["up.values"][1:]
    with pytest.raises(ClikartError, match=r"up\.values is not"):
        CpuExperts([problem.op], [None], max_tokens=21, weights=[weights])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["float", "int4", "fp8", "mxfp4"])
def test_a_captured_launch_follows_each_step_at_a_real_size(form):
    problem, dtype = Problem(form, "clamped", (2880, 736, 2880), 16, top_k=4), torch.bfloat16
    kernel = problem.executor(KernelExperts, dtype, 512)
    for tokens in (8, 128, 512):
        x, choices = (each.cuda() for each in problem.inputs(tokens, dtype))
        out = x.new_empty(tokens, 4, 2880)
        addresses = x.data_ptr(), choices.data_ptr(), out.data_ptr()
        kernel.run(0, x, choices, out)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel.enqueue(0, tokens, *addresses, None, torch.cuda.current_stream().cuda_stream)
        choices.copy_(15 - choices)
        kernel.plan(step_of(tokens - 3))
        graph.replay()
        expected = problem.expected(x.cpu(), choices.cpu())
        expected[-3:] = 0
        assert_near(out, expected)


def test_only_the_chosen_experts_are_read():
    problem = Problem(sizes=(32, 16, 16))
    x, choices = problem.inputs(3, torch.float16)
    for weight in problem.weights.values():
        weight[[e for e in range(5) if e not in choices]] = torch.nan
    out = torch.empty(3, 2, 16, dtype=x.dtype, device=DEVICE)
    problem.executor(KernelExperts, x.dtype, 3).run(0, x.to(DEVICE), choices.to(DEVICE), out)
    assert_near(out, Problem(sizes=(32, 16, 16)).expected(x, choices))


def compile_cases(cases):
    """For each launch, its shared memory and its matrix instructions."""
    found = []
    for architecture, form, tokens in cases:
        kernels, problem = compile_for(architecture), Problem(form, "clamped", (512, 256, 512), 8)
        x, choices = problem.inputs(tokens, torch.bfloat16)
        executor = problem.executor(KernelExperts, x.dtype, tokens, "cpu")
        executor.run(0, x, choices, x.new_empty(tokens, 2, 512))
        found.append([resources(kernel) for kernel in kernels])
    return found


def test_they_compile_for_each_architecture():
    cases = [(80, "fp8", 1), (86, "float", 1), (89, "int4", 1), (90, "mxfp4", 160)]
    cases += [(100, "float", 160), (120, "float", 512)]
    assert {case[0] for case in cases} == TARGETS.keys()
    for (architecture, _, tokens), launches in zip(
        cases, compiled(compile_cases, cases), strict=True
    ):
        assert len(launches) == 2 + (tokens > 1)
        own = {90: "wgmma", 100: "tcgen05.mma"}.get(architecture, "mma.sync")
        for shared, instructions in launches[-2:]:
            assert shared <= TARGETS[architecture].shared_bytes_per_sm - RESERVED_SHARED_BYTES
            assert own in instructions


def test_the_benchmark_checks_and_times_every_contender(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["experts", "--toy", "--out", str(tmp_path / "out.json")])
    assert not benchmark.main()
    found = json.loads((tmp_path / "out.json").read_text())
    assert not found["not_checked"] and len(found["rows"]) == 8 and found["rows"][0]["ratio"] > 0
