"""What a build tells the user, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from rich.console import Console
from rich.filesize import decimal

from clikart_builder import meter
from clikart_builder.graph.quantized import Dequantized
from clikart_builder.graph.readers import tied_weights
from clikart_builder.layouts.analysis import Analysis
from clikart_plugins.state import state_bytes
from clikart_trt.bundle.manifest import values_per_token

_LOG_SECONDS = 30
"""A log has no spinner, so it gets a line this often."""


class Progress:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self.weights = 0
        """The model's values, once they are known."""

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def stage(self, title: str, parts: int = 0, *, passes: int = 0) -> Iterator[None]:
        """Shows how far a stage is, then the time taken.

        It counts `parts` by `meter.advance`, or else `passes` over the weights by `meter.read`.
        """
        start = said = time.perf_counter()
        done, total = 0, parts or passes * self.weights
        with self._console.status(title) as status:

            def count(amount: int) -> None:
                nonlocal done, said
                done += amount
                share = f"{min(done / (total or 1), 0.99):.0%}"
                status.update(text := f"{title}: {f'{done} of {parts}' if parts else share}")
                if not self._console.is_terminal and time.perf_counter() > said + _LOG_SECONDS:
                    said = time.perf_counter()
                    self.say(text)

            with meter.listening("parts" if parts else "weights", count if total else None):
                yield
        self.say(f"{title}: {time.perf_counter() - start:.1f} s")

    def estimate(self, analysis: Analysis, dtype: str) -> None:
        limits, signature = analysis.limits, analysis.signature
        self.say(
            f"Range: {limits.max_sequences} sequences of up to {limits.max_seq_len:,} tokens, and "
            f"{limits.max_tokens:,} new tokens a step."
        )
        for note in analysis.notes:
            self.say(note)
        if not any(options.past_len_max for options in analysis.kv):
            self.say("This range has no past, so it cannot generate. Give --past-len for that.")
        elif analysis.layout == "concat" and (low := min(o.past_len_min for o in analysis.kv)) > 1:
            self.say(f"On TensorRT this range cannot generate from a prompt under {low} tokens.")
        encoder = analysis.decoder.encoder
        models = [analysis.model, *([encoder.model] if encoder else [])]
        tensors = [v.const_value for model in models for v in model.graph.initializers.values()]
        tensors += tied_weights(analysis.model.graph)
        on_gpu = sum(_engine_bytes(tensor, dtype) for tensor in tensors if tensor is not None)
        on_gpu += sum(op.weight_bytes for op in analysis.ops)
        per_token = 2 * values_per_token(analysis.layout, signature, analysis.ops)
        cross = sum(s.values_per_token * s.encoder_len for s in analysis.layers if s.encoder_len)
        states = 2 * state_bytes(analysis.layers)
        cache = (per_token * limits.max_seq_len + 2 * cross + states) * limits.max_sequences
        self.say(
            f"Memory estimate: a GPU needs {decimal(on_gpu)} for weights and {decimal(per_token)} "
            f"a token for a 16-bit cache ({decimal(cache)} at the full range), plus activations."
        )


def _engine_bytes(tensor: ir.TensorProtocol, dtype: str) -> int:
    if isinstance(tensor, Dequantized):
        return tensor.weight.nbytes
    halved = dtype != "float32" and tensor.dtype.is_floating_point()
    return tensor.nbytes // (2 if halved else 1)
