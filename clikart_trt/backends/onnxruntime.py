"""The CPU backend: onnxruntime runs the dense graphs between the ops."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from clikart_trt.backends import host
from clikart_trt.backends.base import Backend, PackedBatch
from clikart_trt.backends.joined_pieces import Ports, graphs_of, join
from clikart_trt.backends.program import ProgramLoop, Stage, Tensors, load_stages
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

JOINED_BYTES = 1 << 30
"""Up to this size a model's pieces share a session, which holds their weights twice."""
BOUND_TOKENS = 8
"""Up to so many tokens, a step like the last one reuses its tensors, and calls bound to them."""


@cache
def _share_one_arena() -> None:
    """With an arena each, the pieces would hold one set of activations per layer, all cold."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def _options(spin: bool) -> ort.SessionOptions:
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
    if spin:  # Through a small op. A longer one gets the cores.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "150")
    else:  # They would starve the next session's threads.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Work is handed out in shrinking blocks, so that a thread that wakes late delays no one.
        options.add_session_config_entry("session.dynamic_block_base", "4")
    # 16-bit weights are widened once, at load. By default one of over 1 GB would be at every step.
    options.add_session_config_entry(
        "optimization.constant_folding_max_output_size_in_bytes", str(1 << 40)
    )
    return options


@contextmanager
def _no_spinning_torch_threads() -> Iterator[None]:
    """Unless told to sleep, OpenMP's threads spin for about as long as the next piece takes.

    So if torch was loaded before this package could tell them, its operations run on one thread.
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


def _copied(bundle: Bundle, name: str, data: list[str], spin: bool) -> ort.InferenceSession:
    """Given a path, onnxruntime would go on reading the weights from the file."""
    options, data = _options(spin), [n for n in data if bundle.manifest.files[n].size]
    if weights := [np.memmap(bundle.file(n), mode="r") for n in data]:
        files = [PurePosixPath(n).name for n in data]
        options.add_external_initializers_from_files_in_memory(
            files, weights, list(map(len, weights))
        )
    return ort.InferenceSession(bundle.file(name).read_bytes(), options, ["CPUExecutionProvider"])


def _in_place(bundle: Bundle, name: str, *, packs: bool = False) -> ort.InferenceSession:
    """Unoptimized, it maps the weights, and widens each one at every step, just before its use."""
    options = _options(spin=False)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_reuse = False
    if not packs:
        options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(bundle.file(name), options, ["CPUExecutionProvider"])


def _files(bundle: Bundle, name: str) -> list[str]:
    """Those with a graph's weights."""
    shared = PurePosixPath(name).with_name(SHARED_WEIGHTS).as_posix()
    return [n for n in (f"{name}.data", shared) if n in bundle.manifest.files]


class _Graph:
    """A `Stage`: a session, or one of the pieces that it joins."""

    def __init__(self, session: ort.InferenceSession, ports: Ports) -> None:
        self.inputs, self.outputs = list(ports.inputs), list(ports.outputs)
        self._session, self._ports = session, ports

    def _feeds(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
        given = {port: tensors[name].numpy() for name, port in self._ports.inputs.items()}
        return self._ports.fixed | given

    def run(self, tensors: Tensors) -> None:
        """Into new tensors."""
        results = self._session.run(list(self._ports.outputs.values()), self._feeds(tensors))
        tensors.update(zip(self.outputs, map(torch.from_numpy, results), strict=True))

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> Callable[[], None]:
        """A call that reads the inputs and fills the outputs in place. All must be contiguous."""
        binding = self._session.io_binding()
        for port, array in self._feeds(tensors).items():
            binding.bind_cpu_input(port, array)
        for name, port in self._ports.outputs.items():
            array = tensors[name].numpy()
            binding.bind_output(port, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return partial(self._session.run_with_iobinding, binding)


class Session(_Graph):
    """One ONNX graph on the CPU."""

    def __init__(self, bundle: Bundle, name: str, *, spin: bool = True) -> None:
        data = _files(bundle, name)
        with bundle.reading(name, *data):
            if bundle.in_place:
                session = _in_place(bundle, name)
            else:
                session = _copied(bundle, name, data, spin)
        inputs = {tensor.name: tensor.name for tensor in session.get_inputs()}
        outputs = {tensor.name: tensor.name for tensor in session.get_outputs()}
        super().__init__(session, Ports(inputs, outputs, {}))


class _Reloaded(Session):
    """Quantized products of a graph that runs from its files. Packing their weights anew for each
    step takes a sixth of the time that they need unpacked."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        super().__init__(bundle, name)
        self._load = partial(_in_place, bundle, name, packs=True)

    def run(self, tensors: Tensors) -> None:
        _Graph(self._load(), self._ports).run(tensors)

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> Callable[[], None]:
        return lambda: _Graph(self._load(), self._ports).bind(tensors)()


def _joined(bundle: Bundle, names: Sequence[str]) -> dict[str, Stage]:
    """A branch's weights can only come from files, which onnxruntime goes on reading. So each gets
    a copy of its own, which has no name afterwards, and lives as long as it is mapped."""
    files = {PurePosixPath(n).name: n for name in names for n in _files(bundle, name)}
    with bundle.reading(*names, *files.values()), tempfile.TemporaryDirectory() as folder:
        model, ports = join([onnx.load_from_string(bundle.file(n).read_bytes()) for n in names])
        tensors = (tensor for graph in graphs_of(model.graph) for tensor in graph.initializer)
        for tensor in filter(uses_external_data, tensors):
            place = ExternalDataInfo(tensor)
            source = bundle.file(files[place.location])
            if not (copy := Path(folder, f"{source.name}.{place.offset}.{place.length}")).exists():
                with source.open("rb") as file:
                    file.seek(place.offset or 0)
                    copy.write_bytes(file.read(place.length))
            tensor.ClearField("external_data")
            tensor.external_data.add(key="location", value=copy.name)
        (path := Path(folder, "model")).write_bytes(model.SerializeToString())
        session = ort.InferenceSession(path, _options(spin=True), ["CPUExecutionProvider"])
    return {name: _Graph(session, own) for name, own in zip(names, ports, strict=True)}


def _graphs(bundle: Bundle, names: Sequence[str]) -> Callable[[str], Stage]:
    files = {n for name in names for n in _files(bundle, name)}
    stored = sum(bundle.manifest.files[n].size for n in files)
    loaded = bundle.manifest.artifacts[host.CPU].loaded_bytes or stored
    loaded -= sum(op.weight_bytes for op in bundle.manifest.ops)
    if names[1:] and loaded <= JOINED_BYTES and not bundle.in_place:
        with suppress(OSError):  # There may be no room for the copies.
            return _joined(bundle, names).__getitem__
    if bundle.in_place and any(b"MatMulNBits" in bundle.file(n).read_bytes() for n in names):
        return partial(_Reloaded, bundle)
    return partial(Session, bundle, spin=False)


class OnnxRuntimeBackend(Backend):
    def __init__(self, bundle: Bundle, executors: Executors) -> None:
        program = bundle.manifest.artifacts[host.CPU].program
        self._stages: Sequence[Any] = load_stages(
            program,
            _graphs(bundle, program.files),
            executors,
            lambda name, shape, dtype: torch.empty(shape, dtype=dtype),
        )
        self._loop = ProgramLoop(self._stages, program.outputs)
        self._executors, self._outputs = executors, program.outputs
        manifest = bundle.manifest
        self._unread = torch.zeros(manifest.limits.max_tokens, manifest.signature.embedding_size)
        self._sizes, self._kept = (0, 0), dict[str, torch.Tensor]()
        self._calls: list[Callable[[], None]] = []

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
        sizes = len(batch.positions), len(batch.logit_rows)
        if sizes != self._sizes or sizes[0] > BOUND_TOKENS:
            self._sizes, self._calls = sizes, []
            self._loop.run(tensors)
            return [tensors[name] for name in self._outputs]
        if self._calls:
            for name, tensor in tensors.items():
                self._kept[name].copy_(tensor)
            for call in self._calls:
                call()
        else:
            self._kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
            for stage in self._stages:
                stage.run(self._kept)
            self._calls = [stage.bind(self._kept) for stage in self._stages]
        return [self._kept[name].clone() for name in self._outputs]
