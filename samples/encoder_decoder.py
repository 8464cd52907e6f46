"""Builds an encoder-decoder into one bundle, and runs all inputs in one continuous batch.

    python samples/encoder_decoder.py google-t5/t5-small "translate English to German: Thank you."
    python samples/encoder_decoder.py openai/whisper-tiny speech.wav other.wav

The model is a Hugging Face id, a checkpoint's folder, or a folder of optimum's ONNX files.
"""

import argparse
import tempfile
import wave
from pathlib import Path

import numpy as np
from transformers import AutoFeatureExtractor

from clikart_builder import build
from clikart_trt import Runtime, SamplingParams
from clikart_trt.generation import Completion


def read_wav(path: str | Path, rate: int) -> np.ndarray:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, rate):
            raise SystemExit(f"{path} must be mono 16-bit audio at {rate} Hz.")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def transcribe(runtime: Runtime, features: list[dict], params: SamplingParams) -> list[Completion]:
    # An empty prompt is the model's own start.
    prompts, start = [""] * len(features), runtime.bundle.manifest.encoder.start
    if "<|transcribe|>" in runtime.tokenizer.get_vocab() and len(start) == 1:
        # A multilingual Whisper names the language first, and is then told its task. The second
        # call finds each clip's keys in the cache, so the encoder does not run again.
        first = SamplingParams(temperature=0, max_tokens=1)
        languages = runtime.generate(prompts, first, encoders=features)
        names = runtime.tokenizer.convert_ids_to_tokens([one.token_ids[0] for one in languages])
        prompts = [f"{name}<|transcribe|><|notimestamps|>" for name in names]
    return runtime.generate(prompts, params, encoders=features)


def main(argv: list[str] | None = None) -> list[Completion]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("inputs", nargs="+", help="texts, or WAV files of up to 30 seconds")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args(argv)
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)

    with tempfile.TemporaryDirectory() as folder:
        bundle = build(args.model, Path(folder, "bundle"), backend=args.backend)
        runtime, encoder = Runtime.load(bundle), bundle.manifest.encoder
        if encoder.vocab:
            completions = runtime.generate(args.inputs, params)
        else:
            extractor = AutoFeatureExtractor.from_pretrained(args.model)
            rate = extractor.sampling_rate
            features = [extractor(read_wav(path, rate), sampling_rate=rate) for path in args.inputs]
            completions = transcribe(runtime, features, params)
    for completion in completions:
        print(completion.text.strip())
    return completions


if __name__ == "__main__":
    main()
