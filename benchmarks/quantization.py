"""Perplexity, size and CPU speed of a model under each `--quantize` setting.

python -m benchmarks.quantization [--model ID] [--text FILE] [--windows N]
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import clikart_trt  # isort: skip  (before torch, whose threads it configures)
import torch
from transformers import AutoTokenizer

from clikart_builder import build

WINDOW = 512


def score(runtime, windows):
    """Each window's log-probabilities, `[WINDOW - 1, vocab]`."""
    for window in windows:
        handle = runtime.cache.add_sequence()
        yield runtime.step([handle], [window[:-1].tolist()], "all").float().log_softmax(-1).cpu()
        runtime.cache.free(handle)


def decode_milliseconds(runtime):
    """The best of 30 steps of one sequence."""
    handle, times = runtime.cache.add_sequence(), []
    for token in range(30):
        start = time.perf_counter()
        runtime.step([handle], [[token]]).cpu()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="Default: Python's language reference.")
    parser.add_argument("--windows", type=int, default=8, help=f"Of {WINDOW} tokens each.")
    parser.add_argument("--backend", default="onnxruntime")
    options = parser.parse_args(arguments)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False))
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    windows = windows[:: max(1, len(windows) // options.windows)][: options.windows]

    print("| Weights | Perplexity | KL divergence | Same top token | Bundle | Decode step |")
    print("|---|---|---|---|---|---|")
    kv, source = clikart_trt.KVSpecOptions(1, WINDOW), []
    for setting in (None, "int8", "fp8", "int4"):
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"quantize": setting, "backend": options.backend, "progress": False}
            bundle = build(options.model, Path(scratch, "bundle"), kv=kv, **settings)
            runtime, sums = clikart_trt.Runtime.load(bundle), torch.zeros(3)
            for index, (window, got) in enumerate(
                zip(windows, score(runtime, windows), strict=True)
            ):
                source += [] if setting else [got]
                loss = torch.nn.functional.nll_loss(got, window[1:])
                divergence = (source[index].exp() * (source[index] - got)).sum(-1).mean()
                same = (source[index].argmax(-1) == got.argmax(-1)).float().mean()
                sums += torch.stack([loss, divergence, same])
            loss, divergence, same = sums / len(windows)
            size = sum(record.size for record in bundle.manifest.files.values())
            print(
                f"| {setting or 'source'} | {loss.exp():.2f} | {divergence:.4f} | {same:.1%} "
                f"| {size / 1e6:.0f} MB | {decode_milliseconds(runtime):.1f} ms |",
                flush=True,
            )


if __name__ == "__main__":
    main()
