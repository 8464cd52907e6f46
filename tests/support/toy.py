"""A packed model written by hand, small enough to build in a moment on any TensorRT or its double.

It has two row groups and every plugin attribute, and only operators that the double can capture.
"""

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.layouts.packed.pieces import piece_models
from clikart_builder.layouts.profiles import make_profiles
from clikart_builder.targets.plans import build_plans
from clikart_builder.targets.plugin_graph import bind_plugins
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.attention.reference import plain_attention
from clikart_plugins.ops.base import DOMAIN
from clikart_trt import KVSpecOptions
from clikart_trt.backends.tensorrt.library import load_library
from clikart_trt.bundle import BundleWriter
from clikart_trt.bundle import program as packed
from clikart_trt.bundle.manifest import Artifact, Manifest, make_program
from clikart_trt.bundle.signature import Signature

VOCAB, HIDDEN, POSITIONS, HEAD_DIM = 50, 64, 96, 32
KV = KVSpecOptions(batch=6, past_len_opt=16, past_len_max=POSITIONS - 1)
LAYERS = (
    AttentionParams(heads=4, kv_heads=2, head_dim=HEAD_DIM, scale=0.2),
    AttentionParams(
        heads=2,
        kv_heads=1,
        head_dim=HEAD_DIM,
        scale=0.15,
        window=20,
        softcap=5.0,
        alibi_slopes=(0.1, 0.05),
        sinks=(0.5, -0.5),
    ),
)


def _weights():
    shapes = {"tokens": (VOCAB, HIDDEN), "positions": (POSITIONS, HIDDEN), "head": (HIDDEN, VOCAB)}
    for layer, params in enumerate(LAYERS):
        shapes[f"q{layer}"] = HIDDEN, params.heads * HEAD_DIM
        shapes[f"k{layer}"] = shapes[f"v{layer}"] = HIDDEN, params.kv_heads * HEAD_DIM
        shapes[f"o{layer}"] = params.heads * HEAD_DIM, HIDDEN
    random = np.random.default_rng(0)
    spread = {"tokens": 1.0, "positions": 0.5}
    return {
        name: random.normal(0, spread.get(name, 0.1), shape).astype(np.float32)
        for name, shape in shapes.items()
    }


WEIGHTS = _weights()


def expected_logits(tokens):
    """`[n, vocab]` for one whole sequence, in float32 with no cache."""
    w = {name: torch.from_numpy(weight) for name, weight in WEIGHTS.items()}
    x = w["tokens"][list(tokens)] + w["positions"][: len(tokens)]
    for layer, params in enumerate(LAYERS):
        q, k, v = ((x @ w[f"{part}{layer}"]).view(len(x), -1, HEAD_DIM) for part in "qkv")
        x = x + plain_attention(params, q, k, v).flatten(1) @ w[f"o{layer}"]
    return x @ w["head"]


def packed_model(attention_type=ir.DataType.FLOAT16):
    def typed(value, dtype, *dims):
        value.dtype, value.shape = dtype, ir.Shape(dims)
        return value

    def op(op_type, *inputs, **options):
        return tape.op(op_type, list(inputs), **options)

    def weight(name):
        return tape.initializer(ir.tensor(WEIGHTS[name]), name)

    def reshape(value, *shape):
        target = ir.tensor(np.array([-1, *shape]))
        return op("Reshape", value, tape.initializer(target, f"shape{len(tape.nodes)}"))

    def residual(a, b):
        return typed(op("Add", a, b), ir.DataType.FLOAT, packed.TOKENS, HIDDEN)

    ids, positions, rows = (
        typed(ir.Value(name=name), ir.DataType.INT32, dim)
        for name, dim in (
            (packed.INPUT_IDS, packed.TOKENS),
            (packed.POSITION_IDS, packed.TOKENS),
            (packed.LOGIT_ROWS, packed.ROWS),
        )
    )
    graph = ir.Graph([ids, positions, rows], [], nodes=[], opset_imports={"": 23, DOMAIN: 1})
    graph.name, tape = "toy", ir.tape.Tape(graph)
    x = residual(op("Gather", weight("tokens"), ids), op("Gather", weight("positions"), positions))
    for layer, params in enumerate(LAYERS):
        call, qkv = packed.OpCall.of(layer, params), []
        for part, heads in zip("qkv", (params.heads, *[params.kv_heads] * 2), strict=True):
            heads_apart = reshape(op("MatMul", x, weight(f"{part}{layer}")), heads, HEAD_DIM)
            rounded = op("Cast", heads_apart, attributes={"to": attention_type})
            rounded.name = call.inputs["qkv".index(part)]
            qkv.append(typed(rounded, attention_type, packed.TOKENS, heads, HEAD_DIM))
        out = op(AttentionParams.op_type, *qkv, attributes={"layer": layer}, domain=DOMAIN)
        typed(out, attention_type, *qkv[0].shape).name = call.outputs[0]
        widened = op("Cast", out, attributes={"to": ir.DataType.FLOAT})
        flat = reshape(widened, params.heads * HEAD_DIM)
        x = residual(x, op("MatMul", flat, weight(f"o{layer}")))
    logits = op("MatMul", op("Gather", x, rows), weight("head"))
    typed(logits, ir.DataType.FLOAT, packed.ROWS, VOCAB).name = packed.LOGITS
    graph.outputs.append(logits)
    return ir.Model(graph, ir_version=10)


def write_graphs(folder, layout="paged", piecewise=True, attention_type=ir.DataType.FLOAT16):
    model = packed_model(attention_type)
    if not piecewise:
        bind_plugins(model, LAYERS, layout)
    graphs = piece_models(model) if piecewise else [model]
    paths = [folder / f"{index}.onnx" for index in range(len(graphs))]
    for graph, path in zip(graphs, paths, strict=True):
        ir.save(graph, path, external_data=f"{path.name}.data")
    return paths


def plan_artifact(backend, program, dtype):
    version = load_library(backend).version
    return Artifact(
        program=program, dtype="float32", attention_dtype=dtype, tensorrt_version=version
    )


def bundle(folder, backend, *, layout="paged", piecewise=False, kv=(KV,), dtype="float16"):
    """The toy as a bundle under `folder`, built by whichever TensorRT `backend` loads."""
    piecewise = piecewise or backend == "tensorrt-rtx"
    graphs = write_graphs(folder, layout, piecewise, ir.DataType[dtype.upper()])
    signature = Signature(inputs=(), logits=packed.LOGITS, vocab=VOCAB)
    limits, profiles = make_profiles(kv, layout, signature, LAYERS, max_tokens=100)
    with BundleWriter(folder / "bundle") as writer:
        files = build_plans(graphs, profiles, backend, writer.folder)
        artifact = plan_artifact(backend, make_program(files, layout, signature, LAYERS), dtype)
        return writer.seal(
            Manifest(
                source="toy.onnx",
                fingerprint="toy",
                layout=layout,
                kv=tuple(kv),
                limits=limits,
                profiles=profiles,
                signature=signature,
                ops=LAYERS,
                kv_amax=((8.0, 8.0),) * len(LAYERS),
                artifacts={backend: artifact},
            )
        )
