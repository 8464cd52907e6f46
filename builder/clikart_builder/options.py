"""The options of a build, as one value."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args

from clikart_plugins.errors import ClikartError
from clikart_trt.specs import KVSpecOptions, Layout

KV = KVSpecOptions | Sequence[KVSpecOptions] | None
DType = Literal["auto", "float16", "bfloat16", "float32"]
Quantize = Literal["int8", "fp8", "int4"]
Follow = Literal["graph", "config"]
ShapeValues = Mapping[str, Sequence[int | Sequence[int]]]
"""By input name, its min, opt and max values: each one number, or one for each element."""

_CHOICES = {
    "layout": (None, *get_args(Layout)),
    "dtype": get_args(DType),
    "quantize": (None, *get_args(Quantize)),
    "follow": (None, *get_args(Follow)),
}
_NOT_PLAIN_FLAGS = ("kv", "batch", "shape_values", "outputs", "verify", "progress")


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """The keyword arguments of `build`. `docs/building.md` explains each."""

    kv: KV = None
    batch: int | None = None
    layout: Layout | None = None
    """None is paged, but for an encoder-decoder that cannot be."""
    dtype: DType = "auto"
    backend: str = "auto"
    max_tokens: int | None = None
    quantize: Quantize | None = None
    gpu: str | None = None
    piecewise: bool = False
    verify: bool = True
    follow: Follow | None = None
    long_rope: bool = False
    encoder_len: int | None = None
    shape_values: ShapeValues | None = None
    outputs: Sequence[str] = ()
    adapter: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                listed = ", ".join(map(repr, choices))
                raise ClikartError(f"{name} must be one of {listed}, not {given!r}.")
        names = self.outputs
        if not (isinstance(names, list | tuple) and all(isinstance(n, str) and n for n in names)):
            raise ClikartError(f'outputs must be a list such as ["hidden_states"], not {names!r}.')
        if self.kv is not None and self.batch is not None:
            raise ClikartError("Give the batch size either as batch or in kv, not in both.")
        if not all(isinstance(entry, KVSpecOptions) for entry in self.ranges or ()):
            raise ClikartError(f"kv must be a KVSpecOptions or a list of them, not {self.kv!r}.")

    @property
    def ranges(self) -> tuple[KVSpecOptions, ...] | None:
        if self.kv is None:
            return None
        return tuple(self.kv) if isinstance(self.kv, Sequence) else (self.kv,)

    def flags(self, ranges: Sequence[KVSpecOptions]) -> tuple[str, ...]:
        """The command line of this build, with the `ranges` that it came to."""
        flags = []
        for entry in ranges:
            lengths = f"{entry.past_len_min}:{entry.past_len_opt}:{entry.past_len_max}"
            flags += ["--batch", str(entry.batch), "--past-len", lengths]
        for name in (option.name for option in fields(self)):
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            if value and value != "auto" and name not in _NOT_PLAIN_FLAGS:
                flags += [flag] if value is True else [flag, str(value)]
        for name, points in (self.shape_values or {}).items():
            flags += ["--shape-value", f"{name}={':'.join(map(str, points))}"]
        return (*flags, *(flag for name in self.outputs for flag in ("--outputs", name)))
