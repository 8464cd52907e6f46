"""The CPU backend: onnxruntime runs the dense graphs between the ops."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort
import torch

from clikart_trt.backends.base import Backend, PackedBatch
from clikart_trt.backends.program import ProgramLoop, Tensors, load_stages
from clikart_trt.bundle.program import (
    EMBEDDINGS,
    INPUT_IDS,
    LOGIT_ROWS,
    POSITION_IDS,
    SHARED_WEIGHTS,
)

if TYPE_CHECKING:
    from clikart_plugins.ops.executors import Executors
    from clikart_trt.bundle import Bundle


@cache
def _share_one_arena() -> None:
    """With an arena each, the pieces would hold one set of activations per layer, all cold."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def _options() -> ort.SessionOptions:
    _share_one_arena()
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
    options.log_severity_level = 4  # errors arrive as exceptions
    for key in (
        "session.use_env_allocators",
        "session.use_device_allocator_for_initializers",
        # Float32 products. The default would quantize the activations of int4 layers.
        "session.qdq_matmulnbits_accuracy_level",
    ):
        options.add_session_config_entry(key, "1")
    # Each piece has its own threads. Left spinning, they would starve the next piece's.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Work is handed out in shrinking blocks, so that a thread that wakes late delays no one.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return options


@contextmanager
def _no_spinning_torch_threads() -> Iterator[None]:
    """Unless told to sleep, OpenMP's threads spin for about as long as the next piece takes.

    So if torch was loaded before this package could tell them, attention runs on one thread.
    """
    threads = torch.get_num_threads()
    if threads == 1 or os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE":
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _copied(bundle: Bundle, name: str, data: list[str]) -> ort.InferenceSession:
    """Given a path, onnxruntime would go on reading the weights from the file."""
    options, data = _options(), [n for n in data if bundle.manifest.files[n].size]
    # 16-bit weights are widened once, here. By default one of over 1 GB would be at every step.
    options.add_session_config_entry(
        "optimization.constant_folding_max_output_size_in_bytes", str(1 << 40)
    )
    if weights := [np.memmap(bundle.file(n), mode="r") for n in data]:
        files = [PurePosixPath(n).name for n in data]
        options.add_external_initializers_from_files_in_memory(
            files, weights, list(map(len, weights))
        )
    return ort.InferenceSession(bundle.file(name).read_bytes(), options, ["CPUExecutionProvider"])


def _in_place(bundle: Bundle, name: str, data: list[str]) -> ort.InferenceSession:
    """Unoptimized, it maps the weights, and widens each one at every step, just before its use."""
    options = _options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(bundle.file(name), options, ["CPUExecutionProvider"])


class Session:
    """One ONNX graph on the CPU."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        shared = PurePosixPath(name).with_name(SHARED_WEIGHTS).as_posix()
        data = [n for n in (f"{name}.data", shared) if n in bundle.manifest.files]
        with bundle.reading(name, *data):
            self._session = (_in_place if bundle.in_place else _copied)(bundle, name, data)
        self.inputs = [tensor.name for tensor in self._session.get_inputs()]
        self.outputs = [tensor.name for tensor in self._session.get_outputs()]

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Reads the inputs and fills the outputs in place. All are contiguous and named."""
        binding = self._session.io_binding()
        for name in self.inputs:
            binding.bind_cpu_input(name, tensors[name].numpy())
        for name in self.outputs:
            array = tensors[name].numpy()
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(binding)

    def run(self, tensors: Tensors) -> None:
        """As a `Stage`, into new tensors."""
        feeds = {name: tensors[name].numpy() for name in self.inputs}
        results = map(torch.from_numpy, self._session.run(self.outputs, feeds))
        tensors.update(zip(self.outputs, results, strict=True))


class OnnxRuntimeBackend(Backend):
    def __init__(self, bundle: Bundle, executors: Executors) -> None:
        program = bundle.manifest.artifacts["onnxruntime"].program
        stages = load_stages(
            program,
            lambda file: Session(bundle, file),
            executors,
            lambda name, shape, dtype: torch.empty(shape, dtype=dtype),
        )
        self._loop = ProgramLoop(stages, program.outputs)
        self._executors, self._outputs = executors, program.outputs
        manifest = bundle.manifest
        self._unread = torch.zeros(manifest.limits.max_tokens, manifest.signature.embedding_size)

    @_no_spinning_torch_threads()
    def forward(self, batch: PackedBatch) -> list[torch.Tensor]:
        self._executors.plan(batch.indices)
        given = batch.embeddings
        tensors = {
            INPUT_IDS: batch.input_ids,
            EMBEDDINGS: self._unread[: len(batch.positions)] if given is None else given,
            POSITION_IDS: torch.from_numpy(batch.positions),
            LOGIT_ROWS: torch.from_numpy(batch.logit_rows),
        }
        self._loop.run(tensors)
        return [tensors[name] for name in self._outputs]
