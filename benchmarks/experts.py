"""Times one layer of experts with the sum over its choices, for us and for transformers."""

import argparse
import json
import statistics
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import torch

from benchmarks.attention.measure import describe, summary_of, time_calls
from benchmarks.gpu_options import parse_options
from clikart_plugins.ops.experts.cpu import CpuExperts
from clikart_plugins.ops.experts.kernel import KernelExperts
from clikart_plugins.ops.experts.params import Activation, ExpertsParams, Matrices
from clikart_plugins.ops.experts.reference import plain_experts

# Experts, top-k, hidden size and inner size.
SHAPES = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "gpt-oss-20b": (32, 4, 2880, 2880)}
FORMATS = {
    "16-bit": {},
    "mxfp4": {"element": "fp4", "block": (1, 32), "scales": "e8m0"},
    "int4": {"element": "int4", "block": (1, 64), "scales": "float16"},
    "fp8": {"element": "fp8", "block": (128, 128)},
}
ROUTINGS = 4  # They take turns, so that no cache holds the chosen experts.


def layer(shape, form, dtype, device):
    experts, top_k, hidden, inner = shape
    up = Matrices(rows=2 * inner, columns=hidden, **FORMATS[form])
    down = replace(up, rows=hidden, columns=inner)
    gated = {"gating": "halves", "activation": Activation(function="swish")}
    op = ExpertsParams(experts=experts, top_k=top_k, up=up, down=down, **gated)

    def random(name, weight):
        like = {"dtype": getattr(torch, weight.dtype) if weight.dtype else dtype, "device": device}
        if weight.dtype is None:
            one = torch.randn(weight.shape[1:], **like) * weight.shape[2] ** -0.5
            return torch.stack([one.roll(expert, 1) for expert in range(experts)])
        if name.endswith("values"):  # Clearing a bit leaves out FP8's NaN, and its large numbers.
            return torch.randint(256, weight.shape, **like) & (0xBF if form == "fp8" else 0xFF)
        fill = 0.01 if name.endswith("factors") else 127 if weight.dtype == "uint8" else 1
        return torch.full(weight.shape, fill, **like)

    return op, {name: random(name, weight) for name, weight in op.weights.items()}


def peer(name, op, weights):
    """One of transformers' implementations, over the same weights."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    sizes = {"hidden_size": op.width, "moe_intermediate_size": op.down.columns}
    config = SimpleNamespace(num_experts=op.experts, hidden_act="silu", **sizes)
    config.num_local_experts, config._experts_implementation = op.experts, name
    with torch.device("meta"):
        module = Qwen3MoeExperts(config).eval()
    given = {"gate_up_proj": weights["up.values"], "down_proj": weights["down.values"]}
    module.load_state_dict(given, assign=True)
    return module


def microseconds(step, device):
    """In a CUDA graph, unless the step waits for the host."""
    if device == "cuda":
        try:
            torch.cuda.set_sync_debug_mode("error")
            step(0)
        except RuntimeError:
            pass
        else:
            torch.cuda.set_sync_debug_mode("default")
            return time_calls(step, ROUTINGS, device)
        torch.cuda.set_sync_debug_mode("default")
    clock, times = time.perf_counter if device == "cuda" else time.process_time, []
    for turn in range(ROUTINGS):
        start = clock()
        step(turn).sum().item()
        times.append(1e6 * (clock() - start))
    return statistics.median(times)


def measure(op, weights, tokens, dtype, device):
    x = torch.randn(tokens, op.width, dtype=dtype, device=device)
    shares, choices = torch.rand(ROUTINGS, tokens, op.experts, device=device).topk(op.top_k)
    shares, narrow, out = shares.to(dtype), choices.int(), x.new_empty(tokens, op.top_k, op.width)
    kind = KernelExperts if device == "cuda" else CpuExperts
    executor = kind([op], [None], dtype=dtype, max_tokens=tokens, weights=[weights])

    def ours(turn):
        executor.run(0, x, narrow[turn], out)
        return (shares[turn, :, None] @ out)[:, 0]

    def theirs(name):
        module = peer(name, op, weights)
        return lambda turn: module(x.to(module.down_proj.dtype), choices[turn], shares[turn])

    # The batched one copies an expert for each choice.
    peers = ["grouped_mm", "eager", *["batched_mm"] * (tokens <= 8 and device == "cuda")]
    exact = (
        shares[0, :2, None].float() @ plain_experts(op, x[:2], narrow[0, :2], weights=weights)
    )[:, 0]
    results = {}
    for name in ["ours", *peers * (op.up.element == "float")]:
        try:
            step = ours if name == "ours" else theirs(name)
            if not (step(0)[:2] - exact).norm() <= 0.03 * exact.norm():
                raise ValueError("its result is wrong")
        except Exception as error:
            results[name] = {"error": summary_of(error)}
        else:
            results[name] = {"us": microseconds(step, device)}
    read = op.weight_bytes * len(choices.flatten(1)[0].unique()) / op.experts
    return {"results": results, "weight_bytes_read": read}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument(
        "--real-sizes", action="store_true", help="with --toy: the CPU backend's op"
    )
    options = parse_options(parser, "experts")
    deadline, device = time.monotonic() + options.seconds, "cpu" if options.toy else "cuda"
    shapes, counts, dtype = SHAPES, (1, 16, 2048), torch.bfloat16
    if options.toy:
        real = {"Qwen3-30B-A3B": SHAPES["Qwen3-30B-A3B"]}, (1, 16, 128, 512)
        shapes, counts = real if options.real_sizes else ({"toy": (4, 2, 128, 64)}, (1, 16))
    found = describe(device) | {"rows": [], "not_checked": []}
    for form, name in ((form, name) for form in FORMATS for name in shapes):
        if time.monotonic() > deadline:
            found["not_checked"].append(f"{name} in {form}: no time was left")
            continue
        op, weights = layer(shapes[name], form, dtype, device)
        for tokens in counts:
            row = measure(op, weights, tokens, torch.float32 if options.toy else dtype, device)
            case, results = f"{name}, {form}, {tokens} tokens", row["results"]
            times = {who: each["us"] for who, each in results.items() if "us" in each}
            found["not_checked"] += [
                f"{case}, {w}: {r['error']}" for w, r in results.items() if "error" in r
            ]
            line = ", ".join(f"{who} {us:,.0f} us" for who, us in times.items())
            if (us := times.pop("ours", None)) and device == "cuda":
                row["of_copy"] = (
                    1e6 * row["weight_bytes_read"] / us / found["copy_bytes_per_second"]
                )
                line += f"; reads at {row['of_copy']:.0%} of a copy"
            if us and times:
                row["ratio"] = min(times.values()) / us
                line += f"; {row['ratio']:.2f}x the best peer"
            found["rows"].append({"case": case} | row)
            print(f"{case}: {line}", flush=True)
        del weights
    options.out.write_text(json.dumps(found, indent=1) + "\n")
    return any("error" in row["results"]["ours"] for row in found["rows"])


if __name__ == "__main__":
    sys.exit(main())
