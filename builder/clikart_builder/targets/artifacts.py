"""Writes what each backend runs into the bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from clikart_builder.graph.files import write_model, write_models
from clikart_builder.graph.readers import quantized_weights
from clikart_builder.graph.stored import widened_in_graph
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.layouts.packed.attention.fuse import Fused, fuse_attention
from clikart_builder.layouts.packed.pieces import piece_models
from clikart_builder.meter import advance
from clikart_builder.options import BuildOptions
from clikart_builder.precision.convert import convert, sum_in_float32
from clikart_builder.precision.encoder import convert_encoder
from clikart_builder.precision.error import measure_rounding
from clikart_builder.precision.quantized.cpu import CpuWriter, loaded_bytes
from clikart_builder.precision.quantized.restate import restate
from clikart_builder.progress import Progress
from clikart_builder.targets.cost import PlanCost, total_cost
from clikart_builder.targets.encoder import CPU_FILE, build_encoder, with_encoder
from clikart_builder.targets.gpus import choose_targets, writer_for
from clikart_builder.targets.plans import build_plans
from clikart_builder.targets.plugin_graph import bind_plugins
from clikart_builder.targets.reuse import Plans, Reuse
from clikart_plugins.ops import AnyOp
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.library import load_library
from clikart_trt.bundle.manifest import Artifact, Rounding, make_program
from clikart_trt.bundle.program import SHARED_WEIGHTS, Interface, Program
from clikart_trt.check.probe import Probe


@dataclass(frozen=True)
class ArtifactMaker:
    analysis: Analysis
    ranges: Mapping[str, float]
    samples: Probe
    reuse: Reuse
    options: BuildOptions
    folder: Path
    show: Progress

    def make(self, backend: str) -> Artifact:
        return self._cpu() if backend == host.CPU else self._plans(backend)

    @cached_property
    def _fused(self) -> Fused:
        analysis = self.analysis
        whole = Fused(analysis.model, analysis.ops, self.ranges)
        if analysis.layout == "concat":
            return whole
        return fuse_attention(*whole, analysis.limits.max_seq_len)

    def _cpu(self) -> Artifact:
        writer, rounding = CpuWriter(activations=self.options.dtype != "float32"), None
        model, ops, _ = self._fused
        model, own = restate(model, writer), self.analysis.decoder.encoder
        encoder = restate(own.model, writer) if own else None
        if activations := tuple(writer.quantized):
            with self.show.stage("Run the graph with int8 activations", passes=1):
                rounding = self._rounding(model, ops, "float32", activations, encoder)
        graphs = self._split(widened_in_graph(model))
        files = [f"{host.CPU}/{index:03}.onnx" for index in range(len(graphs))]
        with self.show.stage("Write the CPU graph", len(graphs)):
            write_models(graphs, [self.folder / file for file in files], SHARED_WEIGHTS)
        models = [model, encoder] if encoder else [model]
        tensors = (value.const_value for m in models for value in m.graph.initializers.values())
        loaded = sum(loaded_bytes(tensor) for tensor in tensors if tensor is not None)
        if encoder:
            write_model(widened_in_graph(encoder), self.folder / CPU_FILE)
        return Artifact(
            program=self._program(files, ops),
            ops=None if ops == self.analysis.ops else ops,
            dtype="float32",
            attention_dtype="float32",
            activations=activations,
            rounding=rounding,
            encoder=CPU_FILE if encoder else None,
            loaded_bytes=loaded + sum(op.weight_bytes for op in self.analysis.ops),
        )

    def _plans(self, backend: str) -> Artifact:
        analysis, signature, dtype = self.analysis, self.analysis.signature, self.options.dtype
        ids, cache = Interface.of(signature).inputs[0].name, []
        if analysis.layout == "concat":
            ids = signature.tokens.name
            cache = [name for t in signature.kv for name in (t.name, t.present) if name]
        own = analysis.decoder.encoder
        if dtype == "auto" and ((signature.has_encoder and not own) or not signature.id_count):
            dtype = "bfloat16"  # The ranges follow from an encoder or embeddings that we never saw.
        model, ops, ranges = self._fused
        converted = convert(model, ranges, dtype, ids, cache)
        weights = quantized_weights(converted.model)
        targets = choose_targets(self.options.gpu, backend, weights, self.show.say)
        writer = writer_for(backend, targets, weights, dtype, self.folder)
        model = sum_in_float32(restate(converted.model, writer))
        encoder = sum_in_float32(restate(convert_encoder(own, dtype), writer)) if own else None
        activations = tuple(sorted(writer.quantized))
        with self.show.stage(f"Run the graph in {converted.dtype} on the CPU", passes=1):
            rounding = self._rounding(model, ops, converted.dtype, activations, encoder)
        if backend == host.TENSORRT and analysis.layout != "concat" and not self.options.piecewise:
            bind_plugins(model, ops, analysis.layout)
            graphs = [model]
        else:
            graphs = self._split(model)
        with self.show.stage(f"Build for {backend} in {converted.dtype}", len(graphs)):
            files, costs = self._build(graphs, backend, targets)
        cost, encoder_file = total_cost(costs, analysis.profiles, ops), None
        if own and encoder:
            with self.show.stage(f"Build the encoder for {backend}"):
                encoder_file, more = build_encoder(
                    encoder, own.signature, backend, targets, self.folder
                )
            cost = with_encoder(cost, more)
        return Artifact(
            program=self._program(files, ops),
            ops=None if ops == analysis.ops else ops,
            dtype=converted.dtype,
            attention_dtype=converted.attention_dtype,
            tensorrt_version=load_library(backend).version,
            gpu=None if targets == host.RTX_TARGETS else ",".join(f"sm_{sm}" for sm in targets),
            activations=activations,
            rounding=rounding,
            cost=cost,
            encoder=encoder_file,
        )

    def _build(self, graphs: list[ir.Model], backend: str, targets: Sequence[int]) -> Plans:
        profiles, values = self.analysis.profiles, self.options.shape_values
        costs: list[PlanCost | None] = []

        def on_plan(cost: PlanCost | None) -> None:
            costs.append(cost)
            advance()

        def build() -> Plans:
            more: dict[str, Any] = {"targets": targets, "shape_values": values, "on_plan": on_plan}
            return build_plans(graphs, profiles, backend, self.folder, **more), costs

        # Full TensorRT's plans are for this very GPU.
        gpu = host.current_gpu(), host.driver_version()
        settings = backend, load_library(backend).version, gpu, targets, values
        return self.reuse.plans(graphs, profiles, settings, self.folder, build)

    def _rounding(
        self,
        model: ir.Model,
        ops: tuple[AnyOp, ...],
        dtype: str,
        activations: Sequence[str],
        encoder: ir.Model | None,
    ) -> Rounding:
        tokens, answers = self.samples.tokens, self.samples.answers
        analysis = replace(self.analysis, ops=ops)
        arguments = analysis, model, dtype, tokens, answers, activations, encoder
        models = [model, encoder] if encoder else [model]
        kind = " ".join(["rounding", dtype, *activations])
        return self.reuse.rounding(kind, models, lambda: measure_rounding(*arguments))

    def _split(self, model: ir.Model) -> list[ir.Model]:
        return [model] if self.analysis.layout == "concat" else piece_models(model)

    def _program(self, files: Sequence[str], ops: Sequence[AnyOp]) -> Program:
        return make_program(files, self.analysis.layout, self.analysis.signature, ops)
