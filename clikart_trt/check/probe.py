"""A few sequences and the source's answer to them, which a bundle carries to prove itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load, save

from clikart_trt.check.answers import Answer, EncoderInputs, Sequences

FILE = "probe.safetensors"
# A fault in a layer moves every logit, and every key of the next. So a few columns show it.
LOGIT_COLUMNS = 256
KEY_COLUMNS = 8


class Probe(NamedTuple):
    tokens: Sequences
    answers: Sequence[Answer]
    """In a bundle, each as `thinned` gives it."""
    encoders: Sequence[EncoderInputs]

    def write(self, path: Path) -> None:
        arrays = {
            f"encoder.{index}.{name}": array
            for index, sample in enumerate(self.encoders)
            for name, array in sample.items()
        }
        for index, (tokens, answer) in enumerate(zip(self.tokens, self.answers, strict=True)):
            arrays[f"tokens.{index}"] = np.array(tokens, np.int32)
            arrays |= {f"{part}.{index}": np.array(a) for part, a in answer._asdict().items()}
        path.write_bytes(save({name: np.ascontiguousarray(a) for name, a in arrays.items()}))

    @classmethod
    def read(cls, path: Path) -> "Probe":
        arrays = load(path.read_bytes())
        indices = range(sum(name.startswith("tokens.") for name in arrays))
        encoders: dict[int, dict[str, np.ndarray]] = {}
        for key in (key for key in arrays if key.startswith("encoder.")):
            _, index, name = key.split(".", 2)
            encoders.setdefault(int(index), {})[name] = arrays[key]
        return cls(
            [arrays[f"tokens.{i}"].tolist() for i in indices],
            [
                Answer(
                    arrays[f"logits.{i}"],
                    *([*arrays[f"{part}.{i}"]] for part in ("keys", "values", "further")),
                )
                for i in indices
            ],
            [encoders[index] for index in sorted(encoders)],
        )


def thinned(answer: Answer) -> Answer:
    """Evenly spaced columns of each output. Keys and values become `[1, n, KEY_COLUMNS]`."""

    def columns(array: np.ndarray, count: int) -> np.ndarray:
        return array[..., np.linspace(0, array.shape[-1] - 1, count).astype(int)]

    keys, values = (
        [columns(np.concatenate(layer, axis=-1)[None], KEY_COLUMNS) for layer in part]
        for part in (answer.keys, answer.values)
    )
    return Answer.of([columns(array, LOGIT_COLUMNS) for array in answer.outputs], keys, values)
