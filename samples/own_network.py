"""Puts the attention plugin in a hand-made TensorRT network, and drives it with a bare KVCache.

    python samples/own_network.py

The network is one layer: three products, then paged attention. Two sequences take ragged steps,
and each result is compared with PyTorch's attention. It needs full TensorRT and a GPU.
"""

from types import ModuleType

import numpy as np
import torch

from clikart_plugins import AttentionParams, AttentionPlugins
from clikart_trt import KVCache

HIDDEN, HEADS, KV_HEADS, SIZE = 64, 4, 2, 32
MAX_TOKENS = 64
CACHE_SIZES = {"max_sequences": 4, "max_seq_len": 128}
LAYERS = [AttentionParams(heads=HEADS, kv_heads=KV_HEADS, head_dim=SIZE, scale=SIZE**-0.5)]
STEPS = [(20, 3), (1, 14), (1, 1), (1, 1)]
"""The new tokens of each sequence, in each step."""


def build_plan(trt: ModuleType, logger: object, weights: list[np.ndarray]) -> bytes:
    attention, builder = AttentionPlugins(trt, LAYERS), trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    x, plain, qkv = network.add_input("x", trt.DataType.HALF, (-1, HIDDEN)), trt.MatrixOperation, []
    for weight in weights:
        matrix = network.add_constant(weight.shape, weight).get_output(0)
        product = network.add_matrix_multiply(x, plain.NONE, matrix, plain.NONE)
        by_head = network.add_shuffle(product.get_output(0))
        by_head.reshape_dims = (-1, weight.shape[1] // SIZE, SIZE)
        qkv.append(by_head.get_output(0))
    out = attention.add(network, 0, *qkv)
    out.name = "out"
    network.mark_output(out)

    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    profile.set_shape("x", (1, HIDDEN), (4, HIDDEN), (MAX_TOKENS, HIDDEN))
    for name, shapes in attention.index_shapes(**CACHE_SIZES).items():
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)
    config.max_aux_streams = 0  # The layers share scratch memory, so they must run in turn.
    with attention.building():
        return bytes(builder.build_serialized_network(network, config))


def expected(x: torch.Tensor, weights: list[np.ndarray]) -> torch.Tensor:
    """PyTorch's `[n, heads, size]` for a whole sequence."""
    products = (x.float().cpu() @ torch.from_numpy(weight).float() for weight in weights)
    q, k, v = (product.view(len(x), -1, SIZE).transpose(0, 1) for product in products)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)


def run(trt: ModuleType, logger: object, device: str, stream: int) -> float:
    """Returns the largest difference from PyTorch."""
    rng = np.random.default_rng(0)
    shapes = [(HIDDEN, heads * SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    weights = [rng.normal(0, HIDDEN**-0.5, shape).astype(np.float16) for shape in shapes]
    plan = build_plan(trt, logger, weights)

    # From here on it needs only the plan and the layers, so it could be another process.
    attention, runtime = AttentionPlugins(trt, LAYERS), trt.Runtime(logger)
    engine = attention.deserialize(runtime, plan)
    context = engine.create_execution_context()
    cache = KVCache(attention.cache_layers, **CACHE_SIZES, device=device, dtype=torch.float16)
    attention.attach(cache, dtype=torch.float16, max_tokens=MAX_TOKENS)

    handles, worst = [cache.add_sequence(), cache.add_sequence()], 0.0
    seen: list[list[torch.Tensor]] = [[], []]
    for counts in STEPS:
        x = torch.tensor(rng.normal(size=(sum(counts), HIDDEN)), dtype=torch.float16, device=device)
        out = x.new_empty(len(x), HEADS, SIZE)
        context.set_input_shape("x", tuple(x.shape))
        context.set_tensor_address("x", x.data_ptr())
        context.set_tensor_address("out", out.data_ptr())
        attention.execute(context, cache.prepare_step(handles, counts), stream)

        for history, new, got in zip(seen, x.split(counts), out.split(counts), strict=True):
            history.append(new)
            wanted = expected(torch.cat(history), weights)[-len(new) :]
            worst = max(worst, float((got.cpu() - wanted).abs().max()))
    return worst


def main() -> None:
    import tensorrt

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        worst = run(tensorrt, tensorrt.Logger(), "cuda", stream.cuda_stream)
    print(f"The largest difference from PyTorch is {worst:.1e}.")


if __name__ == "__main__":
    main()
