"""Runs a packed program on TensorRT: one engine with our plugins, or engines between our ops."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from clikart_plugins.tensorrt.host import PluginHost
from clikart_plugins.tensorrt.inputs import SEQUENCES, engine_inputs
from clikart_trt.backends.graphed import Bucket, GraphedBackend, StepTensors
from clikart_trt.backends.program import ProgramLoop, Tensors, load_stages
from clikart_trt.backends.tensorrt.activations import Activations
from clikart_trt.backends.tensorrt.engines import Context, load_engines
from clikart_trt.bundle import program as names
from clikart_trt.specs import choose_profile

if TYPE_CHECKING:
    from clikart_plugins.ops.executors import Executors
    from clikart_trt.bundle import Bundle
    from clikart_trt.cache import KVCache


class PackedEngines:
    """A bundle's loaded plans. They need no cache until `attach`."""

    def __init__(self, bundle: Bundle, backend: str, device: torch.device) -> None:
        self._manifest = bundle.manifest
        self._program = bundle.manifest.artifacts[backend].program
        ops = bundle.manifest.ops_on(backend)
        self._host = PluginHost(ops) if len(self._program.stages) == 1 else None
        with self._host.adopting() if self._host else nullcontext():
            self._engines = load_engines(bundle, backend, device)
        self._activations = Activations(device)
        self._contexts: dict[Bucket, dict[str, Context]] = {}
        self._loops: dict[Bucket, tuple[ProgramLoop, Tensors]] = {}

    def attach(self, cache: KVCache, executors: Executors, *, capture: bool) -> GraphedBackend:
        """The backend over `cache`. An earlier one ends here, and must have captured nothing."""
        self._cache, self._executors = cache, executors
        self._loops.clear()
        if self._host:
            self._host.lend(executors)
        return GraphedBackend(
            self._run,
            executors,
            limits=self._manifest.limits,
            interface=names.Interface.of(self._manifest.signature),
            device=cache.device,
            capture=capture,
            capturable=lambda bucket: all(map(Context.capturable, self._contexts[bucket].values())),
            run_head=self._run_head,
        )

    def _run(self, step: StepTensors) -> None:
        loop, tensors = self._loops.get(step.bucket) or self._load(step.bucket)
        tensors.update(step.tensors)
        with self._executing():
            loop.run(tensors)

    def _run_head(self, step: StepTensors) -> None:
        """The head's inputs are where the step left them."""
        loop, tensors = self._loops[step.bucket]
        with self._executing():
            loop.run(tensors, head_only=True)

    def _executing(self) -> AbstractContextManager[None]:
        return self._host.executing() if self._host else nullcontext()

    def _load(self, bucket: Bucket) -> tuple[ProgramLoop, Tensors]:
        """A bucket has contexts of its own: reshaping a context that a CUDA graph has captured
        makes that graph's behaviour undefined."""
        manifest, allocate = self._manifest, self._activations.get
        sequences = min(bucket.tokens, manifest.limits.max_sequences)
        sizes = {names.TOKENS: bucket.tokens, names.ROWS: bucket.rows, SEQUENCES: sequences}
        profile = choose_profile(manifest.profiles, sizes)
        if bucket not in self._contexts:
            self._contexts[bucket] = {
                file: engine.context(profile, eager=True, allocate=allocate)
                for file, engine in self._engines.items()
            }
        graph = self._contexts[bucket].__getitem__
        stages = load_stages(self._program, graph, self._executors, allocate)
        self._activations.assign(stages)
        tensors = {}
        assert manifest.layout != "concat"
        for name, _, layer, field in engine_inputs(manifest.ops, manifest.layout).values():
            # Rows past a step's sequences are empty sequences, so one binding serves all steps.
            rows = manifest.profiles[profile].inputs[name].max[0]
            tensors[name] = getattr(self._cache.pools[layer].indices, field)[:rows]
        self._loops[bucket] = ProgramLoop(stages, self._program.outputs), tensors
        return self._loops[bucket]
