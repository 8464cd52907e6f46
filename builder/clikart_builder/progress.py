"""What a build tells the user, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal

from clikart_builder.layouts.analysis import Analysis
from clikart_trt.bundle.manifest import values_per_token


class Progress:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def stage(self, title: str, parts: int = 0) -> Iterator[Callable[[], None]]:
        """Shows a spinner, then the time taken. Call what it yields after each of `parts`."""
        start, done = time.perf_counter(), 0
        with self._console.status(title) as status:

            def advance() -> None:
                nonlocal done
                done += 1
                status.update(f"{title}: {done} of {parts}")

            yield advance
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
        weights = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        floats = sum(t.nbytes for t in tensors if t is not None and t.dtype.is_floating_point())
        on_gpu = weights if dtype == "float32" else weights - floats // 2
        on_gpu += sum(op.weight_bytes for op in analysis.ops)
        per_token = 2 * values_per_token(analysis.layout, signature, analysis.ops)
        cross = sum(s.values_per_token * s.encoder_len for s in analysis.layers if s.encoder_len)
        cache = (per_token * limits.max_seq_len + 2 * cross) * limits.max_sequences
        self.say(
            f"Memory estimate: the build needs up to {decimal(2 * weights + 10**9)} of RAM. A GPU "
            f"needs {decimal(on_gpu)} for weights and {decimal(per_token)} a token for a 16-bit "
            f"cache ({decimal(cache)} at the full range), plus activations."
        )
