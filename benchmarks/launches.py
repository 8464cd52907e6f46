"""Counts a decode step's launches in TensorRT-RTX's build log, and attention's trips to memory.

python -m benchmarks.launches [--model ID]
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import onnx
import torch

from clikart_builder import build
from clikart_plugins.cuda.targets import TARGETS
from clikart_trt.backends.host import RTX
from tests.shim import ShimAttention
from tests.support.attention_problem import Problem, fused, layer
from tests.support.models import SMOLLM2, TINY_KV, tiny_model

MODELS = {
    "Llama": ("llama", None),
    "Qwen2, with biases": ("qwen2", None),
    "Qwen3": ("qwen3", None),
    "Llama, int4": ("llama", {"is_symmetric": True}),
    "Llama, int4 with zero points": ("llama", {"is_symmetric": False}),
}
LAYERS = {
    "q, k and v apart": (layer(9, 3, 64), {}),
    "ALiBi": (layer(6, 6, 32, alibi_slopes=(0.5,) * 6), {"page_size": 4}),
    "rotary": (fused(layer(9, 3, 64), 64), {}),
    "norms, rotary and FP8": (
        fused(layer(8, 2, 128), 128, norm=True),
        {"fp8": True, "dtype": torch.bfloat16},
    ),
}


def step_launches(model, **options):
    with tempfile.TemporaryDirectory() as scratch:
        bundle = build(model, Path(scratch, "out"), backend=RTX, progress=False, **options)
        return bundle.manifest.artifacts[RTX].cost.kernels_per_step


def layer_launches(name):
    """What a third layer adds to a step."""
    (family, int4), counts = MODELS[name], []
    for layers in (2, 3):
        path = tiny_model(family, num_hidden_layers=layers) / "model.onnx"
        with tempfile.TemporaryDirectory() as scratch:
            path = quantized(path, Path(scratch, "int4.onnx"), int4) if int4 else path
            counts.append(step_launches(path, kv=TINY_KV))
    return counts[1] - counts[0]


def quantized(source, target, options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(target)
    return target


def trips(name):
    """The most that any warp makes before its first product, in a decode of four short contexts."""
    params, options = LAYERS[name]
    problem = Problem(params, [0, 20, 100, 250], [1] * 4, **options)
    attention = problem.attention(ShimAttention, target=TARGETS[90])
    problem.run(attention)
    return attention.launcher.counts.trips


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM2, help="The one whose whole step is counted.")
    options = parser.parse_args(arguments)
    logging.disable(logging.INFO)  # onnxruntime's quantizer turns it on for everyone.
    print("| Count | Found |\n|---|---|")
    for name in LAYERS:
        print(f"| Trips before the first key tile: {name} | {trips(name)} |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("CLIKART_TEST_DIR", scratch)
        for name in MODELS:
            print(f"| Launches in a layer: {name} | {layer_launches(name)} |", flush=True)
    print(f"| Launches in a step: {options.model} | {step_launches(options.model)} |")


if __name__ == "__main__":
    main()
