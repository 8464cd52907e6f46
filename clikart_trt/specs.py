"""The ranges that an engine is built for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

from clikart_plugins.errors import ClikartError as ClikartError

Layout = Literal["paged", "continuous", "concat"]
Shape = tuple[int, ...]
Range = tuple[int, int, int]
"""Min, opt and max."""
DEFAULT_ENCODER_LEN = 512
HEAD_ROWS = 256
"""Scratch and logits grow with rows times vocabulary: at 128k, by 0.8 MB a row."""


class SpecError(ClikartError, ValueError):
    """A range that no engine can have."""


@dataclass(frozen=True, init=False)
class KVSpecOptions:
    """The batch size and past lengths at which every detected KV input is specced.

    `KVSpecOptions(4, 128)` fixes all three lengths at 128. Give the fields by keyword for a range.
    The defaults describe a prefill step with an empty past.
    """

    batch: int
    past_len_min: int
    past_len_opt: int
    past_len_max: int

    def __init__(
        self,
        batch_size: int | None = None,
        past_len: int = 0,
        *,
        batch: int | None = None,
        past_len_min: int | None = None,
        past_len_opt: int | None = None,
        past_len_max: int | None = None,
    ) -> None:
        if batch is not None and batch_size is not None:
            raise SpecError("KVSpecOptions got both batch_size and batch. Give one.")
        fields = {
            "batch": next((n for n in (batch, batch_size) if n is not None), 1),
            "past_len_min": past_len if past_len_min is None else past_len_min,
            "past_len_opt": past_len if past_len_opt is None else past_len_opt,
            "past_len_max": past_len if past_len_max is None else past_len_max,
        }
        for name, value in fields.items():
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise SpecError(f"KVSpecOptions.{name} must be a whole number, not {value!r}.")
            object.__setattr__(self, name, int(value))
        if self.batch < 1:
            raise SpecError(f"KVSpecOptions.batch must be at least 1, not {self.batch}.")
        if not 0 <= self.past_len_min <= self.past_len_opt <= self.past_len_max:
            raise SpecError(
                "Past lengths must satisfy 0 <= min <= opt <= max, but they are "
                f"min={self.past_len_min}, opt={self.past_len_opt}, max={self.past_len_max}."
            )


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_sequences: int
    max_seq_len: int
    max_tokens: int
    """New tokens in one step, over all its sequences."""
    block_size: int = 16
    max_rows: int = 0
    """Tokens that go through the vocabulary projection at once, on a GPU. 0 takes the default."""

    def __post_init__(self) -> None:
        rows = max(self.max_sequences, min(self.max_tokens, HEAD_ROWS))
        object.__setattr__(self, "max_rows", self.max_rows or rows)


@dataclass(frozen=True)
class ShapeProfile:
    """One input's smallest and largest shape, and the shape that TensorRT specializes for."""

    min: Shape
    opt: Shape
    max: Shape

    @classmethod
    def of(cls, dims: Iterable[int | str], ranges: Mapping[str, Range]) -> "ShapeProfile":
        """The shapes of a tensor whose dimensions are sizes, or names in `ranges`."""
        axes = [ranges[dim] if isinstance(dim, str) else (dim, dim, dim) for dim in dims]
        return cls(*(tuple(axis[point] for axis in axes) for point in range(3)))

    def admits(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )


@dataclass(frozen=True)
class Profile:
    """One TensorRT optimization profile."""

    kind: Literal["prefill", "decode"]
    dims: dict[str, Range]
    """Min, opt and max of each named dimension."""
    inputs: dict[str, ShapeProfile]
    """The same ranges as shapes of the whole model's inputs."""
    values: dict[str, Range] = field(default_factory=dict)
    """The range of each input that holds a length, for when TensorRT computes shapes from it."""

    @property
    def batch(self) -> int:
        """The most sequences that it takes."""
        return (self.dims.get("sequences") or self.dims["batch"])[2]

    def outside(self, sizes: Mapping[str, int]) -> str | None:
        """Which of these dimensions' sizes it does not take. None if it takes them all."""
        for dim, size in sizes.items():
            low, _, high = self.dims[dim]
            if not low <= size <= high:
                return f"{dim} from {low} to {high}, not {size}"
        return None


def choose_profile(profiles: Sequence[Profile], sizes: Mapping[str, int]) -> int:
    """The index of the profile for a step: a decode one if possible, for the smallest batch."""
    fitting = [i for i, profile in enumerate(profiles) if profile.outside(sizes) is None]
    if not fitting:
        faults = (f"{p.kind} profile {i} takes {p.outside(sizes)}" for i, p in enumerate(profiles))
        raise SpecError(
            f"The step is outside every profile of the engine: {'; '.join(faults)}. "
            "Take a smaller step, or build with a wider --batch, --past-len or --max-tokens."
        )
    return min(fitting, key=lambda i: (profiles[i].kind != "decode", profiles[i].batch))
