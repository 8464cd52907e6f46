"""Whisper on 16 clips of mixed lengths: paged, in the concat layout, and in transformers.

    python -m benchmarks.transcription [--model ID] [--speech FOLDER] [--backend NAME]

The clips are the folder's 16 kHz WAV files, end to end in runs of one to seven. The default folder
is that of Debian's pocketsphinx-testdata. "Encoder" is the encoder and the projection of its output
to cross-attention keys, and "decoder" is all the rest of the call.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import clikart_trt  # noqa: F401  # before torch, as in the command line: see its __init__

# isort: split
import numpy as np
import torch
import transformers

from clikart_builder import build
from clikart_trt import Runtime, SamplingParams
from samples.encoder_decoder import read_wav

SPEECH = Path("/usr/share/pocketsphinx/test/data")
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
"""Of a multilingual model. Any other has its own start."""
Outputs = list[list[int]]


class Stopwatch:
    """Adds up the time inside the functions that it wraps."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self.seconds = clock, 0.0

    def now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return self._clock()

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self.now()
            result = function(*args, **kwargs)
            self.seconds += self.now() - start
            return result

        return timed


def make_clips(folder: Path, count: int, extractor: Any) -> np.ndarray:
    """`[count, bins, frames]`."""
    rate, rng = extractor.sampling_rate, np.random.default_rng(0)
    sounds = [read_wav(path, rate) for path in sorted(folder.rglob("*.wav")) if _suits(path, rate)]
    if not sounds:
        raise SystemExit(
            f"{folder} has no speech. Install pocketsphinx-testdata, or give --speech."
        )
    runs = [rng.permutation(len(sounds))[: 1 + index % 7] for index in range(count)]
    clips = [np.concatenate([sounds[i] for i in run])[: extractor.n_samples] for run in runs]
    return extractor(clips, sampling_rate=rate, return_tensors="np").input_features


def _suits(path: Path, rate: int) -> bool:
    try:
        return bool(len(read_wav(path, rate)))
    except SystemExit:
        return False


def ours(
    runtime: Runtime, multilingual: bool, clips: np.ndarray, most: int, watch: Stopwatch
) -> Callable[[], Outputs]:
    inputs = runtime.cache.encoder_inputs
    inputs.encoder = inputs.encoder._replace(run=watch.wrap(inputs.encoder.run))
    params = SamplingParams(temperature=0, max_tokens=most)
    prompt = PROMPT if multilingual else ""

    def run() -> Outputs:
        encoders = [{"input_features": clip} for clip in clips]
        done = runtime.generate([prompt] * len(clips), params, encoders=encoders)
        return [[t for t in one.token_ids if t not in runtime.eos_token_ids] for one in done]

    return run


def theirs(
    model: Any, multilingual: bool, clips: np.ndarray, most: int, watch: Stopwatch
) -> Callable[[], Outputs]:
    crosses = [layer.encoder_attn for layer in model.model.decoder.layers]
    for module in (model.model.encoder, *(p for c in crosses for p in (c.k_proj, c.v_proj))):
        module.forward = watch.wrap(module.forward)
    task = {"language": "en", "task": "transcribe"} if multilingual else {}
    ends = (model.generation_config.eos_token_id, model.generation_config.pad_token_id)

    def run() -> Outputs:
        features = torch.from_numpy(clips).to(model.device, model.dtype)
        rows = model.generate(features, max_new_tokens=most, **task)
        return [[token for token in row if token not in ends] for row in rows.tolist()]

    return run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--speech", type=Path, default=SPEECH)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--bundles", type=Path, help="keeps the two bundles for later runs")
    parser.add_argument("--clips", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy host")
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(args.model)
    clips = make_clips(args.speech, args.clips, extractor)
    watch = Stopwatch(time.process_time if args.cpu_time else time.perf_counter)

    generation = transformers.GenerationConfig.from_pretrained(args.model)
    runners, work = (
        {},
        (getattr(generation, "is_multilingual", False), clips, args.max_tokens, watch),
    )
    with tempfile.TemporaryDirectory() as scratch:
        # Without prefix reuse, or a second run would find the encoder's keys in the cache.
        for layout, options in (("paged", {"prefix_reuse": False}), ("concat", {})):
            if not (path := Path(args.bundles or scratch, layout)).exists():
                build(args.model, path, layout=layout, batch=args.clips, backend=args.backend)
            runtime = Runtime.load(path, **options)
            runners[f"clikart-trt, {layout}"] = ours(runtime, *work)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        args.model, dtype=runtime.cache.dtype
    )
    peer = "transformers `generate`"
    runners[peer] = theirs(model.to(runtime.device), *work)

    outputs, times = {}, {name: [] for name in runners}
    for _ in range(args.repeats):  # in turns, so that the host's load meets them alike
        for name, run in runners.items():
            watch.seconds, start = 0.0, watch.now()
            outputs[name] = run()
            times[name].append((watch.seconds, watch.now() - start - watch.seconds))
    best = {name: np.min(found, axis=0) for name, found in times.items()}
    lengths = sorted(map(len, outputs[peer]))
    spread = f"from {lengths[0]} to {lengths[-1]} a clip"
    print(f"{sum(lengths)} tokens, {spread}, on {runtime.backend_name}")
    print("| Runner | Encoder, s | Decoder, s | Decoder speed | Whole speed | Same transcripts |")
    print("|---|---|---|---|---|---|")
    for name, (encoder, decoder) in best.items():
        same = sum(a == b for a, b in zip(outputs[name], outputs[peer], strict=True))
        print(
            f"| {name} | {encoder:.2f} | {decoder:.2f} | {best[peer][1] / decoder:.2f}x | "
            f"{best[peer].sum() / (encoder + decoder):.2f}x | {same} of {len(clips)} |"
        )


if __name__ == "__main__":
    main()
