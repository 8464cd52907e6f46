"""Tokens per second from a 1B-shaped model: our scheduler, CUDA graphs and attention kernels,
beside transformers' `generate_batch`. Both run transformers' own dense layers."""

import argparse
import json
import sys
import time
import traceback
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu_options import parse_options
from clikart_trt import SamplingParams
from clikart_trt.specs import Limits
from samples.transformers_runtime import runtime_for

OURS = "ours"
TIMED_RUNS = 2
CHECKED_SEQUENCES = 8


class Workload(NamedTuple):
    config: dict
    batches: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int
    step_tokens: int


def llama(vocab, hidden, intermediate, layers, heads, kv_heads):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        # A product keeps the size of its input. With less, attention is almost uniform and the
        # check would pass over a fault in it.
        "initializer_range": hidden**-0.5,
        "tie_word_embeddings": True,
    }


LLAMA_3_2_1B = Workload(llama(128_256, 2048, 8192, 16, 32, 8), (1, 64), 128, 128, 2048)
TOY = Workload(llama(512, 128, 256, 2, 4, 2), (1, 3), 20, 8, 32)


@contextmanager
def ours(model, workload, batch):
    """Each contender gives `generate(prompts)`, which returns the new tokens and the seconds."""
    length = workload.prompt_tokens + workload.new_tokens
    limits = Limits(max_sequences=batch, max_seq_len=length, max_tokens=workload.step_tokens)
    runtime = runtime_for(deepcopy(model), limits)
    runtime.warm_up()
    if None in runtime.backend.graphs.graphs.values():
        raise RuntimeError("a bucket could not be captured as a CUDA graph")
    params = SamplingParams(max_tokens=workload.new_tokens, temperature=0, ignore_eos=True)

    def generate(prompts):
        start = time.perf_counter()
        completions = runtime.generate(prompts, params)
        return [list(each.token_ids) for each in completions], time.perf_counter() - start

    yield generate


@contextmanager
def generate_batch(model, workload, batch, **options):
    model = deepcopy(model)
    settings = GenerationConfig(
        max_new_tokens=workload.new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    # Blocks of 256 tokens, with room to spare. By default it takes most of the device's memory.
    batching = ContinuousBatchingConfig(
        num_blocks=3 * batch + 16, max_batch_tokens=workload.step_tokens, **options
    )

    def generate(prompts):
        results = model.generate_batch(prompts, settings, batching, persistent_manager=True)
        results = list(results.values())
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])
        # By its own clock, which leaves out starting and stopping its thread.
        seconds = max(r.lifespan[1] for r in results) - min(r.created_time for r in results)
        return [result.generated_tokens for result in results], seconds

    try:
        yield generate
    finally:
        model.destroy_cached_continuous_batching_manager()


CONTENDERS = {
    OURS: ours,
    "generate_batch": generate_batch,
    # Without FlashAttention it captures no graphs unasked, and then pads the keys to 16k.
    "generate_batch-graphs": partial(
        generate_batch, use_cuda_graph=True, kv_padding_interval_size=2048
    ),
}


@torch.no_grad()
def check(model, exact, prompts, outputs, new_tokens):
    """Raises unless each token is the best one of `exact`, the float32 model, or a near tie.

    Random weights give many near ties, after which greedy texts part for good. So the model is fed
    the contender's own tokens. A tie is near within twice the largest error of the 16-bit model.
    """
    if [len(output) for output in outputs] != [new_tokens] * len(prompts):
        raise RuntimeError(f"it did not give {new_tokens} tokens for each prompt")
    for index in range(0, len(prompts), -(-len(prompts) // CHECKED_SEQUENCES)):
        ids = torch.tensor([prompts[index] + outputs[index]], device=model.device)
        wanted, rounded = (
            each(ids[:, :-1], logits_to_keep=new_tokens, use_cache=False).logits[0]
            for each in (exact, model)
        )
        allowed = 2 * (rounded - wanted).abs().max().item()
        chosen = wanted.gather(1, ids[0, -new_tokens:, None])[:, 0]
        gap = (wanted.amax(1) - chosen).max().item()
        if not gap <= allowed:
            raise RuntimeError(
                f"wrong: a token's logit is {gap:.3g} below the best, and {allowed:.3g} is allowed"
            )


def measure(contender, model, exact, workload, batch):
    """Tokens per second in the faster of the runs after the first."""
    random = np.random.default_rng(batch)
    times = []
    with CONTENDERS[contender](model, workload, batch) as generate:
        for _ in range(1 + TIMED_RUNS):
            # New prompts each time, so that no run reuses a prefix.
            shape = (batch, workload.prompt_tokens)
            prompts = random.integers(model.config.vocab_size, size=shape).tolist()
            outputs, seconds = generate(prompts)
            times.append(seconds)
    check(model, exact, prompts, outputs, workload.new_tokens)
    return batch * workload.new_tokens / min(times[1:])


def random_model(workload, device):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**workload.config)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def run(workload, device, out, deadline):
    """Saves after each figure, so that a run that is stopped keeps what it has measured."""
    model = random_model(workload, device)
    exact = deepcopy(model).float()
    rates = {batch: {} for batch in workload.batches}
    # Ours go first: a peer that fails in a capture may leave the process unfit for more.
    missing = {(name, batch): "it was not started" for name in CONTENDERS for batch in rates}
    found = {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else "none: toy sizes on the CPU",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "peer_has_flash_attention": transformers.utils.is_flash_attn_2_available()
        or transformers.utils.is_flash_attn_3_available(),
        "workload": workload._asdict(),
        "tokens_per_second": rates,
    }
    for name, batch in list(missing):
        if name == OURS or time.monotonic() < deadline:
            try:
                rates[batch][name] = measure(name, model, exact, workload, batch)
                del missing[name, batch]
            except Exception as error:
                traceback.print_exc()
                missing[name, batch] = f"{type(error).__name__}: {error}".splitlines()[0]
        found["ratios"] = {size: against_best_peer(row) for size, row in rates.items()}
        found["not_checked"] = [f"{n} at batch {b}: {why}" for (n, b), why in missing.items()]
        out.write_text(json.dumps(found, indent=1) + "\n")
    return found


def against_best_peer(rates):
    peers = [rate for name, rate in rates.items() if name != OURS]
    return rates[OURS] / max(peers) if peers and OURS in rates else None


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    options = parse_options(parser, "generation")
    workload, device = (TOY, "cpu") if options.toy else (LLAMA_3_2_1B, "cuda")
    found = run(workload, device, options.out, time.monotonic() + options.seconds)
    print(*found["not_checked"], f"GPU: {found['gpu']}", sep="\n")
    for batch, rates in found["tokens_per_second"].items():
        figures = ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
        ratio = found["ratios"][batch]
        print(f"batch {batch}, tokens/s: {figures}" + (f"; ratio {ratio:.2f}" if ratio else ""))
    return any(OURS not in rates for rates in found["tokens_per_second"].values())


if __name__ == "__main__":
    sys.exit(main())
