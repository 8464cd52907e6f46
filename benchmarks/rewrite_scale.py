"""Detection and rewrite of an 8B-shaped graph of 8 to 80 layers, each in its own process."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import FLOAT, INT32, INT64, extract, make_node, op
from clikart_builder.layouts.analysis import analyze
from clikart_builder.options import BuildOptions
from clikart_builder.sources.find import resolve

VOCAB = 128_256


def write_8b_shaped(path, layers, hidden=4096, mlp=14_336, heads=32, kv_heads=8, head_dim=128):
    """Llama-3-8B's shapes in onnxruntime-genai's form. The weights are a sparse file of zeros."""
    end = 0

    def weight(*shape):
        nonlocal end
        size = 4 * int(np.prod(shape))
        end += size
        return ir.ExternalTensor(
            "weights", end - size, size, FLOAT, shape=ir.Shape(shape), name="w"
        )

    ids, mask = ir.val("ids", INT64, ["b", "new"]), ir.val("mask", INT64, ["b", "total"])
    last = op.Cast(op.Sub(op.ReduceSum(mask, [1], keepdims=0), 1), to=INT32)
    total = op.Cast(op.Squeeze(op.Shape(mask, start=1)), to=INT32)
    tables = [op.Identity(weight(8192, head_dim // 2)) for _ in range(2)]
    x, inputs, presents = op.Gather(weight(VOCAB, hidden), ids), [ids, mask], []
    for layer in range(layers):
        past = [ir.val(f"{n}{layer}", FLOAT, ["b", kv_heads, "past", head_dim]) for n in "kv"]
        normed = op.RMSNormalization(x, weight(hidden))
        qkv = op.MatMul(normed, weight(hidden, (heads + 2 * kv_heads) * head_dim))
        out, *present = make_node(
            "GroupQueryAttention",
            *(qkv, None, None, *past, last, total, *tables),
            **{"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1},
            outputs=3,
            domain="com.microsoft",
        ).outputs
        x = op.Add(x, op.MatMul(out, weight(heads * head_dim, hidden)))
        normed = op.RMSNormalization(x, weight(hidden))
        gate, up = (op.MatMul(normed, weight(hidden, mlp)) for _ in range(2))
        x = op.Add(x, op.MatMul(op.Mul(op.Mul(gate, op.Sigmoid(gate)), up), weight(mlp, hidden)))
        inputs += past
        presents += present
    outputs = [op.MatMul(x, weight(hidden, VOCAB)), *presents]
    for value in outputs:
        value.dtype = FLOAT
    ir.save(extract(inputs, outputs, {"": 23}), path)
    with (path.parent / "weights").open("wb") as file:
        file.truncate(end)
    return end


def rewrite(path):
    """The seconds that it takes, and this process's peak resident bytes."""
    start = time.perf_counter()
    analyze(resolve(path), BuildOptions())
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        for layers in (8, 32, 80):
            weights = write_8b_shaped(path, layers)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                seconds, peak = process.submit(rewrite, path).result()
            print(
                f"{layers} layers, {weights / 1e9:.0f} GB of weights: {seconds:.1f} s, "
                f"{1e3 * seconds / layers:.0f} ms a layer, peak {peak / 1e9:.2f} GB"
            )


if __name__ == "__main__":
    main()
