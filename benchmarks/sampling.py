"""Sampling: a decode step's launches and uploads, and the kernels' time beside plain PyTorch.
See docs/benchmarks/sampling.md."""

import argparse
import json
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.attention.measure import describe
from benchmarks.gpu_options import parse_options
from benchmarks.recurrent import microseconds
from clikart_plugins.sampling import kernel
from clikart_trt import Engine, KVCache, LayerSpec, Runtime, SamplingParams
from clikart_trt.backends.graphed import GraphedBackend
from clikart_trt.generation import sampling
from clikart_trt.specs import Limits
from tests.shim import ShimLauncher

CASES = {
    "default": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 20, top-p 0.95": {"top_k": 20, "top_p": 0.95},
}
SPREADS = {"peaked": 4.0, "flat": 1.0}
"""Of normal logits. Of 151,936 tokens, some hundreds make a nucleus of 0.9, or over half."""
COPIES = ("aten::copy_", "aten::_to_copy")


def count_step(settings, device):
    """What an engine queues for one decode step whose model does nothing."""
    counts = Counter({"in the graph": 0, "other launches": 0, "uploads": 0})
    launcher = sampling.launcher_for(torch.device(device)) or ShimLauncher()
    place = ["other launches"]

    def counted(function, name=None):
        return lambda *given: (counts.update([name or place[-1]]), function(*given))[1]

    class TorchLaunches(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), named=None):
            counts[place[-1]] += not (op.is_view or op.name() in COPIES)
            return op(*arguments, **named or {})

    def as_captured(key, launch, capturable):
        place.append("in the graph")
        launch()
        place.pop()

    limits = Limits(max_sequences=4, max_seq_len=64, max_tokens=64)
    cache = KVCache([LayerSpec(kv_heads=1, head_dim=8)], 4, 64, num_blocks=16, device=device)
    no_ops = SimpleNamespace(plan=lambda indices: None)
    backend = GraphedBackend(lambda step: None, no_ops, limits=limits, vocab=300, device=device)
    backend.graphs.run = as_captured
    backend._uploads.send = counted(backend._uploads.send, "uploads")
    counting = SimpleNamespace(
        load=lambda *source, **sizes: counted(launcher.load(*source, **sizes)),
        current_stream=launcher.current_stream,
    )
    with mock.patch.object(sampling, "launcher_for", lambda device: counting):
        runtime = Runtime(cache, backend, limits=limits, vocab=300, backend_name="none")
    with Engine(runtime, overlap=True) as engine:
        engine.submit([1, 2], SamplingParams(n=3, **settings))
        for _ in range(4):
            engine.step()
        before = counts.copy()
        with (
            TorchLaunches(),
            mock.patch.object(kernel, "upload", counted(kernel.upload, "uploads")),
        ):
            engine.step()
    return {name: counts[name] - before[name] for name in counts}


def plain(logits, top_k=0, top_p=1.0):
    """As transformers samples, without `multinomial`'s check, which would wait for the GPU."""
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    weights = logits.softmax(-1)
    if top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < top_p)
    picked = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
    return picked if ids is None else ids.gather(1, picked)


def measure(settings, logits):
    (batch, vocab), device = logits.shape, logits.device
    sampler, entries = sampling.Sampler(batch, 2, batch, vocab, device), np.arange(batch)
    params = SamplingParams(**settings).with_defaults({})
    for entry in entries:
        sampler.configure(entry, SimpleNamespace(params=params, prompt=[0], seed=entry), 0)
    rows = torch.arange(batch, dtype=torch.int32, device=device)
    positions, ids = torch.zeros_like(rows), torch.zeros_like(rows)

    def ours():
        if not sampler.kernels:
            return sampler.sample(logits, entries, np.ones_like(entries))
        sampler.kernels.feed(ids, positions, rows)
        return sampler.kernels.pick(logits, positions, rows, rows)

    calls = {"ours_us": ours, "torch_us": lambda: plain(logits, **settings)}
    return {name: microseconds(call, device.type) for name, call in calls.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-sizes", action="store_true", help="with --toy: the CPU's sampler")
    options = parse_options(parser, "sampling")
    device, deadline = "cpu" if options.toy else "cuda", time.monotonic() + options.seconds
    vocab = 100 if options.toy and not options.real_sizes else 151_936
    counts = {name: count_step(settings, device) for name, settings in CASES.items()}
    for name, counted in counts.items():
        print(f"{name}: {counted}")
    rows, gaps = {}, []
    for batch in (1, 32) if options.toy else (1, 256, 32):
        for shape, spread in SPREADS.items():
            logits = spread * torch.randn(batch, vocab, device=device)
            for case, settings in CASES.items():
                name = f"{case}, {batch} {shape}"
                if time.monotonic() > deadline:
                    gaps.append(f"{name}: out of time")
                    continue
                row = rows[name] = measure(settings, logits)
                ratio = row["torch_us"] / max(row["ours_us"], 1)
                print(
                    f"{name:<34}{row['ours_us']:>9.0f} us  {ratio:.1f}x plain PyTorch", flush=True
                )
    results = describe(device) | {"counts": counts, "cases": rows, "not_checked": gaps}
    options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
