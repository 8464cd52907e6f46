"""The memory and disk that a build needs, from the sizes of the weights alone."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from clikart_builder.graph.readers import tied_weights
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.options import BuildOptions
from clikart_builder.sources.find import Source
from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host

# From builds with TensorRT-RTX: see docs/benchmarks/commands.md.
_LIBRARIES = 15 * 10**8
_PLAN_COPIES = 2
"""Of the weights of the graph that TensorRT is building."""
_BYTES_PER_VALUE = {"int4": 0.55, "int8": 1.0, "fp8": 1.0}


@dataclass(frozen=True)
class Footprint:
    values: int
    """Of all weights."""
    largest: int
    """The values of the largest weight, which is usually the embedding."""
    vocabulary: int
    """With those of an untied head of the same size. `--quantize` leaves both."""
    layers: int
    stored: int
    """The bytes of the source's files."""
    tied: int
    """The values that an embedding shares with the head, which plans hold twice."""

    def describe(self, options: BuildOptions, backends: list[str]) -> str:
        whole = any(_is_whole(backend, options) for backend in backends if backend != host.CPU)
        less = " With --piecewise it needs less." if whole and options.layout != "concat" else ""
        return (
            f"The build needs about {decimal(self.memory(options, backends))} of memory and "
            f"{decimal(self.disk(options, backends))} of disk.{less}"
        )

    def memory(self, options: BuildOptions, backends: list[str]) -> int:
        held = [
            2 * self.largest if name == host.CPU else _PLAN_COPIES * self._at_once(name, options)
            for name in backends
        ]
        return _LIBRARIES + int(max(held))

    def disk(self, options: BuildOptions, backends: list[str]) -> int:
        """The bundle, and the graph that TensorRT reads, which goes when its plan is written."""
        # The quantized weights lie in the cache folder until the build ends.
        written = peak = self._quantized(options)
        for name in backends:
            written += self._size(name, options)
            peak = max(peak, written + (0 if name == host.CPU else self._at_once(name, options)))
        return int(peak)

    def require_disk(self, options: BuildOptions, backends: list[str], folder: Path) -> None:
        needed, free = self.disk(options, backends), shutil.disk_usage(folder).free
        if needed > free:
            fewer = ", or build for one --backend" if backends[1:] else ""
            raise ClikartError(
                f"The build needs about {decimal(needed)} in {folder.parent}, which has "
                f"{decimal(free)} free. Free some space or choose another folder{fewer}."
            )

    def _size(self, backend: str, options: BuildOptions) -> float:
        """The bytes of a backend's files."""
        width = self.stored / max(self.values, 1)
        if backend != host.CPU and width > 1.9:  # Below that it is quantized, and keeps its size.
            width = 4 if options.dtype == "float32" else 2
        again = 0 if backend == host.CPU else self.tied * (4 if options.dtype == "float32" else 2)
        if options.quantize:
            return self._quantized(options) + width * self.vocabulary + again
        return width * self.values + again

    def _quantized(self, options: BuildOptions) -> float:
        return _BYTES_PER_VALUE.get(options.quantize or "", 0) * (self.values - self.vocabulary)

    def _at_once(self, backend: str, options: BuildOptions) -> float:
        """The bytes of the largest graph that TensorRT gets."""
        size = self._size(backend, options)
        if _is_whole(backend, options):
            return size
        each = 4 if options.dtype == "float32" else 2
        return each * self.largest + max(0, size - each * (self.vocabulary + self.tied)) / max(
            self.layers, 1
        )


def footprint_of(model: Source | Analysis) -> Footprint:
    """Of a checkpoint before its export, or of an ONNX file's analysis."""
    if isinstance(model, Source):
        assert model.checkpoint is not None
        sizes = [math.prod(weight.shape) for weight in set(model.checkpoint.weights.values())]
        config = model.checkpoint.model.config.get_text_config()
        layers, files = getattr(config, "num_hidden_layers", 1), model.checkpoint.files
        tied = sum(math.prod(w.shape) for w in model.checkpoint.weights.values()) - sum(sizes)
    else:
        tensors = (value.const_value for value in model.decoder.model.graph.initializers.values())
        sizes = [tensor.size for tensor in tensors if tensor is not None]
        layers, files = len(model.layers), model.decoder.files
        tied = sum(tensor.size for tensor in tied_weights(model.model.graph))
    stored = sum(file.stat().st_size for file in files)
    largest = max(sizes, default=0)
    return Footprint(
        sum(sizes), largest, largest * min(sizes.count(largest), 2), layers, stored, tied
    )


def _is_whole(backend: str, options: BuildOptions) -> bool:
    return options.layout == "concat" or (backend == host.TENSORRT and not options.piecewise)
