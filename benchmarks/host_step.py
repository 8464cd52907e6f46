"""Host time per decode step: schedule, prepare, plan, sample and stop checks.

    python -m benchmarks.host_step [--vllm "COMMAND"]

The model is left out: its stand-in plans the step for the CUDA kernels and returns fixed logits
for a vocabulary of 32. COMMAND prints vLLM's time for allocation and hashing on the same trace as
JSON, `{"batch size": microseconds}`: prompts of 200 to 1,000 tokens, then 320 decode steps.
"""

import argparse
import json
import shlex
import subprocess
import time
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

VOCAB, GROUP = 32, 16
LLAMA = AttentionParams(heads=32, kv_heads=8, head_dim=128, scale=128**-0.5)


def runtime_with_no_model(batch: int) -> Runtime:
    """Plans for an H100. The pool is never written, so it takes no real memory."""
    limits = Limits(max_sequences=batch, max_seq_len=4096, max_tokens=2048)
    spec = LayerSpec(kv_heads=LLAMA.kv_heads, head_dim=LLAMA.head_dim)
    cache = KVCache([spec], batch, limits.max_seq_len, num_blocks=40_000)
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
    """The median over groups of 16 steps, so that it includes allocating and hashing blocks."""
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


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vllm", metavar="COMMAND", help="prints vLLM's times as JSON")
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    args = parser.parse_args(arguments)
    vllm = json.loads(subprocess.check_output(shlex.split(args.vllm))) if args.vllm else {}
    print(
        "| Batch | µs per step | vLLM's bookkeeping, µs | Ours over vLLM's | Streaming text, µs |"
    )
    print("|--:|--:|--:|--:|--:|")
    for batch in (1, 32, 256):
        ours, streaming = (
            step_microseconds(batch, args.steps, args.clock, stream=s) for s in (False, True)
        )
        peer = vllm.get(str(batch))
        beside = f"{peer:.0f} | {ours / peer:.2f}" if peer else "- | -"
        print(f"| {batch} | {ours:.0f} | {beside} | {streaming:.0f} |")


if __name__ == "__main__":
    main()
