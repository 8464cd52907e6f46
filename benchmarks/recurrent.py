"""The recurrent ops beside transformers' functions, which call FLA, mamba-ssm and causal-conv1d
where those are installed, and plain PyTorch where not. See docs/benchmarks/recurrent.md."""

import argparse
import json
import math
import time
from importlib import import_module
from importlib.util import find_spec

import torch

from benchmarks.attention.measure import describe, summary_of, time_calls
from benchmarks.gpu_options import parse_options
from clikart_plugins.ops.executors import IMPLEMENTATIONS
from clikart_plugins.ops.recurrent.params import CausalConvParams, SelectiveScanParams
from tests.support.recurrent_problem import OPS, REAL, make_executor, random_inputs

LAYERS = ("gated delta", "mamba 2", "convolution", "mamba 1")
LIBRARIES = ("fla", "mamba_ssm", "causal_conv1d")
STEPS = {"cuda": [(64, 1), (1, 2048)], "cpu": [(8, 1), (1, 256)], "toy": [(2, 1), (1, 20)]}
"""Sequences, and the new tokens of each."""


def peer(op, weights, inputs, sequences):
    """One call for the whole batch, with inputs already in its own layout and its state at hand."""

    def own(family, name):
        return getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)

    v, *others = (x.unflatten(0, (sequences, -1)) for x in inputs)
    decode, state = v.shape[1] == 1, v.new_zeros(sequences, *op.state_shape, dtype=torch.float32)
    if isinstance(op, CausalConvParams):
        x, kept = v.mT.contiguous(), state.mT.contiguous().to(v.dtype)
        taps = weights["weight"].T.contiguous().to(v.dtype), weights["bias"].to(v.dtype)
        function = own("qwen3_5", "causal_conv1d_update" if decode else "causal_conv1d_fn")
        return lambda: function(x, *[kept] * decode, *taps, activation="silu")
    if isinstance(op, SelectiveScanParams):
        x, q, k, dt = (part.mT.contiguous() for part in (v, *others))
        if decode:
            function = own("mamba", "mamba_selective_state_update")
            return lambda: function(
                state, x[..., 0], dt[..., 0], weights["rate"], k[..., 0], q[..., 0]
            )
        return lambda: own("mamba", "mamba_selective_scan")(x, dt, weights["rate"], k, q)
    q, k, decay, beta = *others[:2], others[2][..., 0].float(), others[3][..., 0]
    if op.delta:
        q, k = (x.repeat_interleave(op.heads // op.key_heads, dim=2) for x in (q, k))
        function = own("qwen3_5", f"torch_{'recurrent' if decode else 'chunk'}_gated_delta_rule")
        return lambda: function(
            q, k, v, g=decay, beta=beta, initial_state=state, output_final_state=True
        )
    rate, state = -torch.ones(op.heads, device=v.device), state.mT.contiguous()
    if decode:
        dt, rates = (
            beta.mT.expand(-1, -1, op.value_dim),
            rate[:, None, None].expand(state.shape[1:]),
        )
        function = own("mamba2", "mamba2_selective_state_update")
        return lambda: function(state, v[:, 0], dt, rates, k[:, 0], q[:, 0])
    return lambda: own("mamba2", "mamba2_chunk_scan")(
        v, beta, rate, k, q, 64, return_final_states=True
    )


def microseconds(call, device):
    """On a GPU, in a CUDA graph. On the CPU, the least processor time of three calls."""
    if device == "cuda":
        return time_calls(lambda _: call(), 1, device)
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return 1e6 * min(times)


@torch.no_grad()
def measure(op, sequences, count, device):
    on_gpu, tokens = device == "cuda", sequences * count
    own = IMPLEMENTATIONS[type(op)]
    kind, dtype = (own.kernel, torch.bfloat16) if on_gpu else (own.reference, torch.float32)
    sizes = {"sequences": sequences, "longest": count + 1, "tokens": tokens}
    executor, cache, (weights,) = make_executor(kind, [op], dtype, device, **sizes)
    cache.pools[0].states.zero_()
    handles = [cache.add_sequence() for _ in range(sequences)]
    cache.prepare_step(handles, [1] * sequences)
    executor.plan(cache.prepare_step(handles, [count] * sequences))
    inputs = random_inputs(op, tokens, dtype, device)
    out = torch.empty_like(inputs[0])
    moved = sum(x.nbytes for x in (*inputs, out)) + 8 * sequences * math.prod(op.state_shape)
    row = {"bytes": moved, "ours_us": microseconds(lambda: executor.run(0, *inputs, out), device)}
    try:
        call = peer(op, weights, inputs, sequences)
        call()
    except Exception as error:  # Another release of transformers, or too little memory.
        return row | {"peer_error": summary_of(error)}
    return row | {"peer_us": microseconds(call, device)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--real-sizes", action="store_true", help="with --toy: the CPU backend's ops"
    )
    options = parse_options(parser, "recurrent")
    device, deadline = "cpu" if options.toy else "cuda", time.monotonic() + options.seconds
    tiny = options.toy and not options.real_sizes
    results = describe(device) | {"libraries": [name for name in LIBRARIES if find_spec(name)]}
    rows, gaps = {}, []
    for layer in LAYERS:
        for sequences, count in STEPS["toy" if tiny else device]:
            name = f"{layer}, {sequences} x {count}"
            if time.monotonic() > deadline:
                gaps.append(f"{name}: out of time")
                continue
            op = OPS[layer] if tiny else REAL[f"real {layer}"]
            row = rows[name] = measure(op, sequences, count, device)
            line = f"{name:<24}{row['ours_us']:>10.0f} us"
            if device == "cuda":
                share = 1e6 * row["bytes"] / row["ours_us"] / results["copy_bytes_per_second"]
                line += f"  {share:.0%} of a copy's speed"
            if "peer_us" in row:
                line += f"  {row['peer_us'] / max(row['ours_us'], 1):.2f}x the peer"
            else:
                gaps.append(f"{name}: {row['peer_error']}")
            print(line, flush=True)
    print(f"The peer's libraries: {', '.join(results['libraries']) or 'none, so plain PyTorch'}")
    options.out.write_text(json.dumps(results | {"cases": rows, "not_checked": gaps}, indent=1))


if __name__ == "__main__":
    main()
