"""Host time per decode step: schedule, prepare, plan, sample and stop checks.

    python -m benchmarks.host_step [--vllm "COMMAND"] [--baseline CHECKOUT] [--scale]

The model is left out: its stand-in plans the step for the CUDA kernels and returns fixed logits
for a vocabulary of 32. COMMAND prints vLLM's time for allocation and hashing on the same trace as
JSON, `{"batch size": microseconds}`: prompts of 200 to 1,000 tokens, then 320 decode steps.
CHECKOUT is another version of this project, whose own copy of this benchmark takes turns with ours.
"""

import argparse
import gc
import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer, models

from clikart_plugins.cuda.targets import TARGETS
from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_trt import Engine, KVCache, LayerSpec, Runtime, SamplingParams
from clikart_trt.backends.graphed import GraphedBackend
from clikart_trt.specs import Limits

VOCAB, GROUP = 32, 64
LLAMA = AttentionParams(heads=32, kv_heads=8, head_dim=128, scale=128**-0.5)
SCALES = [
    (256, 1000, 200),
    (2560, 1000, 200),
    (32, 4000, 2000),
    (32, 40_000, 2000),
    (32, 4000, 20_000),
]
"""Batch, and the most tokens of a prompt and of an output."""
WORKER = """
import sys
from benchmarks.host_step import step_microseconds
for line in sys.stdin:
    batch, steps, clock, stream = line.split()
    print(step_microseconds(int(batch), int(steps), clock, stream=stream == "True"), flush=True)
"""


def runtime_with_no_model(batch: int, longest: int = 4096, blocks: int = 40_000) -> Runtime:
    """Plans for an H100. The pool is never written, so it takes no real memory."""
    limits = Limits(max_sequences=batch, max_seq_len=longest, max_tokens=max(2048, 2 * batch))
    spec = LayerSpec(kv_heads=LLAMA.kv_heads, head_dim=LLAMA.head_dim)
    cache = KVCache([spec], batch, limits.max_seq_len, num_blocks=blocks)
    no_gpu = SimpleNamespace(target=TARGETS[90], load=lambda *_, **__: None)
    attention = KernelAttention(
        [LLAMA], cache.pools, dtype=torch.float16, max_tokens=limits.max_tokens, launcher=no_gpu
    )
    logits = torch.rand(limits.max_rows, VOCAB)
    logits[:, 0] = -1  # never the end token
    backend = GraphedBackend(
        lambda step: step.logits.copy_(logits[: len(step.logits)]),
        attention,
        limits=limits,
        vocab=VOCAB,
        device="cpu",
    )
    words = Tokenizer(models.WordLevel({f"word{i}": i for i in range(VOCAB)}, "word0"))
    return Runtime(
        cache,
        backend,
        limits=limits,
        vocab=VOCAB,
        backend_name="none",
        eos_token_ids=[0],
        tokenizer=SimpleNamespace(backend_tokenizer=words),
    )


def step_microseconds(batch: int, steps: int, clock: str, *, stream: bool) -> float:
    """The median over groups of 64 steps, so that it includes new blocks and new work lists."""
    rng, now = np.random.default_rng(0), getattr(time, clock)
    params = SamplingParams(max_tokens=2000, temperature=0)
    with Engine(runtime_with_no_model(batch), overlap=True) as engine:
        for _ in range(batch):
            engine.submit(rng.integers(VOCAB, size=rng.integers(200, 1000)), params, stream=stream)
        engine.step()
        while engine.status().waiting_sequences:
            engine.step()
        engine.step()
        groups = []
        for _ in range(steps // GROUP):
            start = now()
            for _ in range(GROUP):
                engine.step()
            groups.append((now() - start) / GROUP)
        if engine.status().running_sequences != batch:
            raise RuntimeError("Some requests ended or failed, so the batch was not full.")
    return float(np.median(groups)) * 1e6


def serve_requests(batch: int, prompt: int, output: int, clock: str) -> str:
    """Three batches' worth of streamed requests, which come and go. Returns a table's row."""
    rng, now, times = np.random.default_rng(0), getattr(time, clock), []
    longest = prompt + output
    with Engine(
        runtime_with_no_model(batch, longest, batch * longest // 16), overlap=True
    ) as engine:
        gc.collect()
        gc.freeze()  # as `serve` does
        for _ in range(3 * batch):
            params = SamplingParams(max_tokens=rng.integers(output // 2, output), temperature=0)
            engine.submit(
                rng.integers(VOCAB, size=rng.integers(prompt // 2, prompt)), params, stream=True
            )
        while engine.busy:
            start = now()
            engine.step()
            times.append(now() - start)
        gc.unfreeze()
    tokens = engine.counters.prompt_tokens + engine.counters.generated_tokens
    figures = (
        f"{1e6 * sum(times) / tokens:.2f} | {1e3 * np.mean(times):.2f} | {1e3 * max(times):.1f}"
    )
    return f"| {batch} | {prompt} | {output} | {figures} |"


@contextmanager
def worker_in(checkout: Path):
    """Gives the `step_microseconds` of another checkout, which runs in a process of its own."""
    paths = os.pathsep.join(str(checkout.resolve() / name) for name in (".", "plugins", "builder"))
    options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER], **options, **pipes) as process:

        def measure(*arguments, stream):
            print(*arguments, stream, file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit("The baseline failed."))

        yield measure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vllm", metavar="COMMAND", help="prints vLLM's times as JSON")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument(
        "--scale", action="store_true", help="whole requests, at ten times each size"
    )
    args = parser.parse_args(arguments)
    if args.scale:
        print("| Batch | Prompt | Output | µs per token | Mean step, ms | Longest step, ms |")
        print("|--:|--:|--:|--:|--:|--:|")
        for sizes in SCALES:
            print(serve_requests(*sizes, args.clock), flush=True)
        return
    vllm = json.loads(subprocess.check_output(shlex.split(args.vllm))) if args.vllm else {}
    print("| Batch | Streaming | µs per step | Baseline, µs | Ratio | vLLM, µs | Ratio |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    with worker_in(args.baseline) if args.baseline else nullcontext() as baseline:
        contenders = [step_microseconds, baseline] if baseline else [step_microseconds]
        for batch, stream in product((1, 32, 256), (False, True)):
            rounds = [
                [measure(batch, args.steps, args.clock, stream=stream) for measure in contenders]
                for _ in range(args.rounds)
            ]
            ours, before = (*np.median(rounds, axis=0), None)[:2]
            peers = (before, vllm.get(str(batch)))
            beside = " | ".join(f"{p:.0f} | {ours / p:.2f}" if p else "- | -" for p in peers)
            print(f"| {batch} | {'yes' if stream else 'no'} | {ours:.0f} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
