"""Tokens per second of one model in the paged and the concat layout, beside transformers.

    python -m benchmarks.paged_against_concat [--model ID] [--backend NAME] [--bundles FOLDER]

All get the same requests of mixed lengths at once. The concat baseline runs under the same
scheduler: it decodes them as one padded batch, computes prompts with little or no padding, and
drops a sequence from the batch as soon as it ends.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import clikart_trt  # noqa: F401  # before torch, as in the command line: see its __init__

# isort: split
import torch
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedModel,
)

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime
from clikart_trt.cli.bench_workloads import WORKLOADS, Job, make_jobs

CONTEXT = 1024
Outputs = list[list[int]]


def ours(runtime: Runtime, jobs: list[Job]) -> Outputs:
    completions = runtime.generate([job.prompt for job in jobs], [job.params for job in jobs])
    return [completion.token_ids for completion in completions]


def padded_generate(model: PreTrainedModel, jobs: list[Job]) -> Outputs:
    """One static batch, which runs until its longest request ends."""
    width, steps = max(len(job.prompt) for job in jobs), max(job.output for job in jobs)
    ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in jobs])
    mask = torch.arange(width) >= torch.tensor([[width - len(job.prompt)] for job in jobs])
    tokens = model.generate(
        ids.to(model.device),
        attention_mask=mask.long().to(model.device),
        max_new_tokens=steps,
        do_sample=False,
        eos_token_id=None,
    )
    return [row[width : width + job.output] for row, job in zip(tokens.tolist(), jobs, strict=True)]


def generate_batch(model: PreTrainedModel, jobs: list[Job]) -> Outputs:
    """Through `generate_batch`'s manager, since only that takes a length for each request."""
    config = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=CONTEXT)
    # Room for every request at once. Left to itself, it fills most of the host's memory.
    pages = sum((len(job.prompt) + job.output) // 256 + 2 for job in jobs)
    batching = ContinuousBatchingConfig(num_blocks=2 * pages, max_batch_tokens=2048)
    with model.continuous_batching_context_manager(
        config, continuous_batching_config=batching
    ) as manager:
        names = [manager.add_request(job.prompt, max_new_tokens=job.output) for job in jobs]
        results = [manager.get_result(timeout=3600) for _ in jobs]
    by_name = {result.request_id: result.generated_tokens for result in results}
    return [by_name[name] for name in names]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bundles", type=Path, help="keeps the two bundles for the next run")
    parser.add_argument("--no-transformers", action="store_true")
    args = parser.parse_args(arguments)

    runners: dict[str, Callable[[list[Job]], Outputs]] = {}
    kv = KVSpecOptions(batch=args.requests, past_len_opt=256, past_len_max=CONTEXT - 1)
    with tempfile.TemporaryDirectory() as scratch:
        for layout in ("paged", "concat"):
            folder = (args.bundles or Path(scratch)) / layout
            if not folder.exists():
                build(
                    args.model, folder, kv=kv, layout=layout, backend=args.backend, progress=False
                )
            runtime = Runtime.load(folder, backend=args.backend)
            runtime.warm_up()
            runtime.generate([[0, 0]], Job([], 3).params)
            runners[layout] = partial(ours, runtime)
        if not args.no_transformers:
            dtype = torch.float32 if runtime.device.type == "cpu" else torch.bfloat16
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(runtime.device)
            padded_generate(model, [Job([0, 0], 3)])
            runners["transformers `generate`"] = partial(padded_generate, model)
            runners["transformers `generate_batch`"] = partial(generate_batch, model)
        compare(
            runners, make_jobs(WORKLOADS["chat"], args.requests, CONTEXT, runtime.vocab, args.seed)
        )


def compare(runners: dict[str, Callable[[list[Job]], Outputs]], jobs: list[Job]) -> None:
    tokens = sum(job.output for job in jobs)
    print(f"{sum(len(job.prompt) for job in jobs)} prompt tokens, {tokens} output tokens.\n")
    print("| Runner | Seconds | CPU seconds | Output tokens/s | Paged is faster by | Same output |")
    print("|---|--:|--:|--:|--:|--:|")
    first: tuple[float, Outputs] | None = None
    for name, run in runners.items():
        start, cpu_start = time.perf_counter(), time.process_time()
        outputs = run(jobs)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
        first = first or (seconds, outputs)
        same = sum(a == b for a, b in zip(outputs, first[1], strict=True))
        print(
            f"| {name} | {seconds:.1f} | {cpu:.1f} | {tokens / seconds:.1f} "
            f"| {seconds / first[0]:.2f}x | {same} of {len(jobs)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
