"""Takes over what an earlier build of the same graph measured or made, as for another range."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import xxhash

import clikart_builder
import clikart_plugins
import clikart_trt
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.precision.calibrate import Calibration, calibrate
from clikart_builder.targets.cost import PlanCost
from clikart_plugins.cuda import diskcache
from clikart_trt.bundle import record_of
from clikart_trt.bundle.manifest import Rounding
from clikart_trt.check.probe import Probe
from clikart_trt.specs import Profile

Plans = tuple[list[str], list[PlanCost | None]]
"""Files, and their costs."""
_SMALL_BYTES = 1 << 16
"""A larger constant comes from the source's weights, which the fingerprint stands for."""


@dataclass(frozen=True)
class Reuse:
    """The last result of each kind is noted for each source. A check that fails leaves none."""

    source: str
    origin: str
    """A digest of all that the results follow from, but for the graphs."""
    bundle: Path
    """Where this build's plans will lie."""

    @classmethod
    def of(
        cls, source: str, fingerprint: str, analysis: Analysis, samples: Probe, bundle: Path
    ) -> Reuse:
        ops = analysis.ops, analysis.packed and analysis.packed.ops
        digest = xxhash.xxh128(repr((_code(), fingerprint, analysis.layout, ops)).encode())
        for tokens, answer in zip(samples.tokens, samples.answers, strict=True):
            for array in (tokens, *answer.outputs):
                digest.update(np.ascontiguousarray(array).data)
        return cls(source, digest.hexdigest(), bundle)

    def calibration(self, analysis: Analysis, samples: Probe) -> Calibration:
        """Its proof that tokens are independent also holds for a shorter range."""
        longest = analysis.limits.max_seq_len
        _, kept = self._noted(
            "calibration",
            [analysis.model],
            lambda: (longest, asdict(calibrate(analysis, samples.tokens, samples.answers))),
            holds=lambda noted: noted[0] >= longest,
        )
        fp8, amax = kept["fp8_rounding"], tuple(map(tuple, kept["kv_amax"]))
        return Calibration(**kept | {"fp8_rounding": fp8 and Rounding(**fp8), "kv_amax": amax})

    def rounding(
        self, kind: str, models: list[ir.Model], measure: Callable[[], Rounding]
    ) -> Rounding:
        return Rounding(**self._noted(kind, models, lambda: asdict(measure())))

    def plans(
        self,
        graphs: Sequence[ir.Model],
        profiles: Sequence[Profile],
        settings: object,
        folder: Path,
        build: Callable[[], Plans],
    ) -> Plans:
        """Copies them from the bundle that has them, if it is still there and they are whole.

        Pieces see no past, so their plans serve every past length.
        """
        dims = {str(dim) for g in graphs for value in g.graph.inputs for dim in value.shape or ()}
        ranges = [({d: r for d, r in p.dims.items() if d in dims}, p.values) for p in profiles]

        def make() -> dict[str, Any]:
            files, costs = build()
            hashes = {file: record_of(folder / file).xxh128 for file in files}
            figures = [cost and asdict(cost) for cost in costs]
            return {"bundle": str(self.bundle), "hashes": hashes, "costs": figures}

        def copied(noted: dict[str, Any]) -> bool:
            with suppress(OSError):
                for file, wanted in noted["hashes"].items():
                    (folder / file).parent.mkdir(exist_ok=True)
                    shutil.copyfile(Path(noted["bundle"], file), folder / file)
                    if record_of(folder / file).xxh128 != wanted:
                        return False
                return True
            return False

        kept = self._noted("plans", graphs, make, copied, (ranges, settings))
        return list(kept["hashes"]), [cost and PlanCost(**cost) for cost in kept["costs"]]

    def _noted(
        self,
        kind: str,
        models: Sequence[ir.Model],
        make: Callable[[], Any],
        holds: Callable[[Any], bool] = bool,
        settings: object = None,
    ) -> Any:
        name = repr((kind, self.source))
        key = [self.origin, repr(settings), *map(_digest_of, models)]
        entry = json.loads(diskcache.read(name) or "{}")
        if entry.get("key") != key or not holds(entry["value"]):
            entry = {"key": key, "value": make()}
            diskcache.write(name, json.dumps(entry, default=np.generic.item).encode())
        return entry["value"]


def _digest_of(model: ir.Model) -> str:
    """It reads no weight."""
    digest = xxhash.xxh128()
    for graph in model.graphs():
        declared = [(v.name, v.type, v.shape) for v in (*graph.inputs, *graph.outputs)]
        digest.update(repr(declared).encode())
        tensors = [(value.name, value.const_value) for value in graph.initializers.values()]
        for node in graph:
            ends = [value and value.name for value in (*node.inputs, *node.outputs)]
            digest.update(repr((node.op_identifier(), ends)).encode())
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR:
                    tensors.append((name, attribute.value))
                elif attribute.type != ir.AttributeType.GRAPH:
                    digest.update(repr((name, attribute.value)).encode())
        for label, tensor in tensors:
            assert tensor is not None
            digest.update(repr((label, tensor.dtype, tuple(tensor.shape))).encode())
            digest.update(tensor.tobytes() if tensor.nbytes <= _SMALL_BYTES else b"")
    return digest.hexdigest()


@cache
def _code() -> list[str]:
    homes = [Path(p.__path__[0]) for p in (clikart_builder, clikart_trt, clikart_plugins)]
    files = (file.read_bytes() for home in homes for file in sorted(home.rglob("*.py")))
    return [xxhash.xxh128_hexdigest(b"".join(files)), version("torch"), ort.__version__]
