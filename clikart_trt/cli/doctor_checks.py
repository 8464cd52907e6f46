"""Reports what this host has, and builds and runs a tiny model on each backend that it can."""

from __future__ import annotations

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host
from clikart_trt.specs import KVSpecOptions

if TYPE_CHECKING:
    from clikart_trt.bundle import Bundle

Build = Callable[..., "Bundle"]
"""`clikart_builder.build`, which the caller passes in, as this package may not import it."""

LOWEST_CUDA = 13000
# One layer of grouped-query attention: 2 heads of 32 on one KV head, with 16 tokens.
TINY_DECODER = """
<ir_version: 10, opset_import: ["": 23]>
tiny (int64[batch, new] input_ids, float[batch, 1, past, 32] past_key,
      float[batch, 1, past, 32] past_value)
  => (float[batch, new, 16] logits, float[batch, 1, total, 32] present_key,
      float[batch, 1, total, 32] present_value)
{
    x = Gather(embedding, input_ids)
    q = MatMul(x, to_q)
    k = MatMul(x, to_k)
    v = MatMul(x, to_v)
    attended, present_key, present_value = Attention
        <is_causal = 1, q_num_heads = 2, kv_num_heads = 1> (q, k, v, "", past_key, past_value)
    mixed = Add(x, attended)
    logits = MatMul(mixed, head)
}
"""
TINY_WEIGHTS = {
    "embedding": (16, 64),
    "to_q": (64, 64),
    "to_k": (64, 32),
    "to_v": (64, 32),
    "head": (64, 16),
}


class Finding(NamedTuple):
    subject: str
    status: Literal["ok", "absent", "failed"]
    """Only "failed" is a fault: a host need not have every backend, nor a GPU."""
    detail: str


def diagnose(build: Build) -> Iterator[Finding]:
    yield from check_gpu()
    yield check_nvrtc()
    for backend in host.BACKENDS:
        if not host.installed(backend):
            yield Finding(backend, "absent", host.not_installed(backend))
            continue
        # TensorRT can abort its process, and its two editions are not meant to share one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                yield worker.submit(try_backend, backend, build).result()
            except BrokenProcessPool:
                yield Finding(backend, "failed", "It crashed on the tiny model. Install it again.")


def check_gpu() -> list[Finding]:
    import torch

    cuda, gpu = host.driver_version(), host.current_gpu()
    if cuda is None:
        return [Finding("GPU", "absent", "No NVIDIA driver with a GPU was found.")]
    release = f"CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    driver = Finding("driver", "ok", release)
    if cuda < LOWEST_CUDA:
        driver = Finding("driver", "failed", f"{release}. Install release 580 or later (CUDA 13).")
    if gpu is None:
        return [driver, Finding("GPU", "failed", str(host.obstacle(host.TENSORRT)))]
    found = [driver, Finding("GPU", "ok", f"{gpu}, with torch {torch.__version__}")]
    if host.obstacle(host.TENSORRT) and (obstacle := host.obstacle(host.RTX)):
        found.append(Finding("engines", "failed", f"No TensorRT can use this GPU. {obstacle}"))
    return found


def check_nvrtc() -> Finding:
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        status: Literal["absent", "failed"] = "failed" if host.has_gpu() else "absent"
        return Finding("NVRTC", status, "The kernels need it: pip install 'nvidia-cuda-nvrtc<14'")
    return Finding("NVRTC", "ok", f"{major}.{minor}")


def try_backend(backend: str, build: Build) -> Finding:
    """Builds the tiny model and, where `backend` can run, compares it with its source."""
    from clikart_trt.backends.tensorrt.library import load_library

    try:
        release = version(host.CPU) if backend == host.CPU else load_library(backend).version
        obstacle = host.obstacle(backend)
        if obstacle and backend == host.TENSORRT:
            return Finding(backend, "absent", f"{release} is installed. {obstacle}")
        with tempfile.TemporaryDirectory() as folder:
            model = write_tiny_decoder(Path(folder))
            kv = KVSpecOptions(batch=3, past_len_opt=16, past_len_max=63)
            build(model, Path(folder, "bundle"), kv=kv, backend=backend, progress=False)
    except Exception as error:  # Whatever went wrong is the finding.
        cause = str(error) if isinstance(error, ClikartError) else repr(error)
        return Finding(backend, "failed", cause)
    if obstacle:
        return Finding(
            backend, "ok", f"{release} built a tiny model, but did not run it. {obstacle}"
        )
    return Finding(backend, "ok", f"{release} built and ran a tiny model, with the right logits.")


def write_tiny_decoder(folder: Path) -> Path:
    import onnx

    model = onnx.parser.parse_model(TINY_DECODER)
    random = np.random.default_rng(0)
    for name, shape in TINY_WEIGHTS.items():
        weight = random.normal(0, 1 if name == "embedding" else 0.125, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
