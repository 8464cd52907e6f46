"""What a bundle says of itself in `manifest.json`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import PureWindowsPath
from typing import Any, Literal

import xxhash

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops import AnyOp, CrossAttention
from clikart_plugins.ops.base import Op, states_of
from clikart_plugins.state import LayerSpec, Spec
from clikart_plugins.tensorrt.inputs import engine_inputs
from clikart_trt.bundle.program import Interface, Program
from clikart_trt.bundle.signature import EncoderSignature, Signature
from clikart_trt.specs import KVSpecOptions, Layout, Limits, Profile

FORMAT_VERSION = 2


class ManifestError(ClikartError):
    """A manifest that cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a backend's plans ask of a GPU, beside the cache."""

    weight_bytes: int
    scratch_bytes: int
    kernels_per_step: int
    """The launches of one decode step, TensorRT's and ours, without sampling."""


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How far rounding moved the tokens' logits at build, as shares of the largest logit."""

    largest: float
    typical: float
    """The upper quartile."""
    tipped: float = 0.0
    """The share of the tokens that a router tipped over, which `largest` leaves out."""


@dataclass(frozen=True, kw_only=True)
class Quantizing:
    """What `--quantize` made of the weights, and what that cost on a sample."""

    element: Literal["int4", "int8", "fp8", "fp4"]
    tokens: int
    divergence: float
    """Kullback-Leibler, of the next token's distribution from the source's, in nats."""
    agreement: float
    """The share of tokens with the source's most likely next one."""


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """What one backend runs."""

    program: Program
    ops: tuple[AnyOp, ...] | None = None
    """In place of the manifest's, where its attention is fused. Their states are the same."""
    dtype: str
    attention_dtype: str
    """The type of the ops' inputs and outputs, and of the cache."""
    tensorrt_version: str | None = None
    gpu: str | None = None
    """What the plans run on, such as "sm_90" or "sm_89,sm_120". None for any supported GPU."""
    activations: tuple[str, ...] = ()
    """The types that products quantize their inputs to, such as "fp8"."""
    cost: Cost | None = None
    """None on the CPU, and in a bundle of format 1."""
    rounding: Rounding | None = None
    """Of this backend's graph, run on the CPU. None where it is all float32, and in format 1."""
    encoder: str | None = None
    """The encoder's graph, which runs once for each sequence and is no part of the program."""
    loaded_bytes: int | None = None
    """The CPU backend's weights once they are widened. None in format 1, which stores them so."""

    @property
    def files(self) -> tuple[str, ...]:
        return self.program.files


@dataclass(frozen=True, kw_only=True)
class FileRecord:
    size: int
    xxh128: str
    """What `xxhsum -H2` prints. It finds damage at memory speed; it is no signature."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    source: str
    """The Hugging Face id or absolute path that was built."""
    adapter: str | None = None
    """Likewise, an adapter that was given apart from it."""
    quantizing: Quantizing | None = None
    fingerprint: str
    """Identifies all that decides the keys and values, but for the backend's rounding."""
    build_options: tuple[str, ...] = ()
    """The `clikart-trt build` flags that make this bundle again."""
    layout: Layout
    kv: tuple[KVSpecOptions, ...]
    limits: Limits
    profiles: tuple[Profile, ...]
    signature: Signature
    """The source model's inputs. In the concat layout they are the engine's too."""
    ops: tuple[AnyOp, ...]
    """In the order in which they run. Empty in the concat layout."""
    encoder: EncoderSignature | None = None
    """Set if the bundle holds its decoder's encoder."""
    amended: bool = False
    """The ops follow `config.json` where the source graph does not."""
    long_rope: bool = False
    """LongRoPE's long factors apply at every position."""
    mixes_tokens: bool = False
    """Batching or padding would change this concat graph's results, so sequences run alone."""
    first_routed: int | None = None
    """The first layer whose keys come after a router. None if the model has no router."""
    kv_amax: tuple[tuple[float, float], ...] = ()
    """Each layer's largest measured |key| and |value|, from which FP8 scales come."""
    fp8_rounding: Rounding | None = None
    """Of an FP8 cache alone."""
    probe: str | None = None
    """The file with the source's answers, which the first load checks. None in format 1."""
    artifacts: dict[str, Artifact]
    """By backend: "tensorrt", "tensorrt-rtx" or "onnxruntime"."""
    tokenizer: str | None = None
    """The folder inside the bundle that `AutoTokenizer` reads."""
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    """What `generation_config.json` sets, by the names of `SamplingParams`."""
    files: dict[str, FileRecord] = field(default_factory=dict)

    @property
    def layers(self) -> Sequence[Spec]:
        return cache_layers(self.layout, self.signature, self.ops)

    def ops_on(self, backend: str) -> tuple[AnyOp, ...]:
        return self.artifacts[backend].ops or self.ops

    @property
    def encoder_len(self) -> int | None:
        """The most positions of an encoder's output that the decoder takes."""
        lengths = [op.encoder_len for op in self.ops if isinstance(op, CrossAttention)]
        lengths += [p.dims["encoder"][2] for p in self.profiles if "encoder" in p.dims]
        return max(lengths, default=None)

    @property
    def checksum(self) -> str:
        return checksum_of(self._as_json())

    def to_json(self) -> str:
        return json.dumps(self._as_json() | {"checksum": self.checksum}, indent=1) + "\n"

    def _as_json(self) -> dict[str, Any]:
        # NumPy scalars reach here from measurements.
        return json.loads(json.dumps(asdict(self), default=lambda scalar: scalar.item()))

    def check_paths(self) -> None:
        for name in [*self.files, *([self.tokenizer] if self.tokenizer else [])]:
            # Windows paths take both kinds of slash, so this covers every platform.
            path = PureWindowsPath(name)
            if path.anchor or ".." in path.parts:
                raise ManifestError(f"the path {name!r} leads outside the bundle")
        for backend, artifact in self.artifacts.items():
            for name in (*artifact.files, *filter(None, [artifact.encoder])):
                if name not in self.files:
                    raise ManifestError(f"it has no size and hash for {backend}'s file {name!r}")


def checksum_of(data: dict[str, Any]) -> str:
    """Of the values, so that other spacing or line ends do not matter."""
    return xxhash.xxh128_hexdigest(json.dumps(data, sort_keys=True).encode())


def cache_layers(layout: Layout, signature: Signature, ops: Sequence[Op]) -> Sequence[Spec]:
    """What a model keeps for each sequence."""
    if layout == "concat":
        return signature.layer_specs()
    return [state.spec for state in states_of(ops, layout)]


def values_per_token(layout: Layout, signature: Signature, ops: Sequence[Op]) -> int:
    """The cache's numbers for each token, padding included. Only the concat layout has none."""
    return sum(
        spec.kv_heads * sum(spec.unpadded)
        if layout == "concat" and spec.unpadded
        else spec.values_per_token
        for spec in cache_layers(layout, signature, ops)
        if isinstance(spec, LayerSpec) and not spec.encoder_len
    )


def make_program(
    files: Sequence[str], layout: Layout, signature: Signature, ops: Sequence[Op]
) -> Program:
    """The program of a model's graphs: its pieces, or one that is the whole model."""
    if layout == "concat":
        presents = (tensor.present for tensor in signature.inputs if tensor.present)
        inputs = tuple(tensor.name for tensor in signature.inputs)
        outputs = tuple(tensor.name for tensor in signature.outputs)
        return Program(inputs, (*outputs, *presents), tuple(files))
    interface = Interface.of(signature)
    if len(files) == 1:
        inputs, outputs = interface.names
        return Program((*inputs, *engine_inputs(ops, layout)), outputs, tuple(files))
    return Program.in_pieces(files, ops, interface)
