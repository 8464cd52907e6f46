"""Checkpoints packed here as each maker's source packs them, against the floats they stand for."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from clikart_builder import export
from clikart_builder.sources.checkpoint import load_checkpoint
from clikart_builder.targets.plans import build_plans
from clikart_builder.verification import verify
from clikart_trt import ClikartError
from tests.builder.test_forms import TOKENS, assert_logits, built
from tests.support.models import tiny_checkpoint

FP8 = torch.float8_e4m3fn
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def words(codes, bits):
    """Each row as one long number, with its first code lowest, in int32 words."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view(np.int32))


def integers(n, k, bits, group):
    """Unsigned codes, zero points, scales, and the weight."""
    codes, zeros = torch.randint(1 << bits, (n, k)), torch.randint(1 << bits, (n, k // group))
    scales = (torch.rand(zeros.shape) * 0.4 / (1 << bits)).half()
    return codes, zeros, scales, (codes - spread(zeros, k)) * spread(scales.float(), k)


def spread(per_block, k, n=None):
    rows = per_block.repeat_interleave((n or len(per_block)) // len(per_block), 0)
    return rows.repeat_interleave(k // per_block.shape[1], 1)


def gptq(bits, group, v2=False, act_order=False):
    def pack(n, k):
        codes, zeros, scales, weight = integers(n, k, bits, group or k)
        places = torch.tensor(np.random.permutation(k) if act_order else range(k))
        points = words(zeros.T, bits)
        if not v2:
            points -= words(torch.ones_like(zeros.T), bits)
        tensors = {"qweight": words(codes[:, places], bits).T, "qzeros": points, "scales": scales.T}
        return tensors | {"g_idx": (places // (group or k)).int()}, weight[:, places]

    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1}
    return config | {"checkpoint_format": "gptq_v2" if v2 else "gptq"}, pack


def awq(n, k):
    codes, zeros, scales, weight = integers(n, k, 4, 64)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    packed = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return packed | {"scales": scales.T}, weight


def ct_packed(n, k):
    codes, zeros, scales, weight = integers(n, k, 4, 32)
    places = torch.randperm(k)
    tensors = {"weight_packed": words(codes[:, places], 4), "weight_g_idx": (places // 32).int()}
    tensors |= {"weight_zero_point": words(zeros.T, 4).T, "weight_shape": torch.tensor([n, k])}
    return tensors | {"weight_scale": scales}, weight[:, places]


def fp8(grid, name="weight_scale", **more):
    def pack(n, k):
        codes, scales = (torch.randn(n, k) * 100).clamp(-448, 448).to(FP8), torch.rand(grid(n, k))
        tensors = {"weight": codes, name: scales / 500} | {k: v.clone() for k, v in more.items()}
        return tensors, codes.float() * spread(scales / 500, k, n)

    return pack


def fp4_codes(*shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    return codes[..., ::2] | codes[..., 1::2] << 4, values


def nvfp4(n, k):
    (codes, values), scales = fp4_codes(n, k), (torch.rand(n, k // 16) * 400).to(FP8)
    factor = torch.tensor(np.random.default_rng(int(codes.sum())).choice([1e-4, 2e-4]).item())
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}
    return tensors | {"input_scale": torch.tensor(0.004)}, values * spread(
        scales.float(), k
    ) * factor


def modelopt_awq(n, k):
    codes, scales, inputs = (
        torch.randint(-8, 8, (n, k)),
        torch.rand(n, k // 128) / 20,
        torch.rand(k),
    )
    packed = (codes[::2] & 15 | (codes[1::2] & 15) << 4).to(torch.uint8)
    tensors = {"weight": packed, "weight_scale": scales, "pre_quant_scale": inputs}
    return tensors, codes * spread(scales, k) * inputs


def modelopt_w4a8(n, k):
    """The second scale serves ModelOpt's FP8 product, and is no part of the weight."""
    tensors, weight = modelopt_awq(n, k)
    return tensors | {"weight_scale_2": torch.tensor(0.3), "input_scale": torch.tensor(0.1)}, weight


def smoothquant(n, k):
    codes, scales, inputs = torch.randint(-128, 128, (n, k)), torch.rand(n) / 300, torch.rand(k)
    tensors = {"weight": codes.to(torch.int8), "weight_scale": scales, "pre_quant_scale": inputs}
    return tensors | {"input_scale": torch.tensor(0.1)}, codes * scales[:, None] * inputs


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def ct(*groups, **more):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor"}
MIXED = ct(
    {"targets": ["Linear", "Embedding"], "weights": INT4},
    {"targets": ["re:.*down_proj"], "weights": STATIC, "input_activations": STATIC},
)
BY_TENSOR = fp8(lambda n, k: (1, 1), input_scale=torch.tensor([0.02]))
BLOCK_FP8 = (
    {"quant_method": "fp8", "weight_block_size": [64, 64]},
    fp8(lambda n, k: (n // 64, k // 64), "weight_scale_inv"),
)
NVFP4 = modelopt("NVFP4"), nvfp4
FORMATS = {
    "gptq in activation order": gptq(4, 32, act_order=True),
    "gptq v2, 3 bits": gptq(3, 64, v2=True),
    "gptq, 8 bits by channel": gptq(8, None),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, awq),
    "compressed-tensors": (MIXED, ct_packed),
    "block fp8": BLOCK_FP8,
    "modelopt awq": (modelopt("W4A16_AWQ"), modelopt_awq),
    "modelopt w4a8": (modelopt("W4A8_AWQ"), modelopt_w4a8),
    "modelopt smoothquant": (modelopt("W8A8_SQ_PER_CHANNEL"), smoothquant),
    "modelopt nvfp4": NVFP4,
}


def write(folder, config, pack, family="llama", also=(), **settings):
    """Returns the quantized folder, and transformers' model of the dequantized weights."""
    source, torch_state = tiny_checkpoint(family, **settings), torch.manual_seed(0)
    np.random.seed(0)
    floats, stored = load_file(source / "model.safetensors"), {}
    for name, weight in floats.items():
        module = name.removesuffix("weight")
        skipped = (
            "1.self_attn.o_proj" in name or ".gate." in name or not (".0." in name or ".1." in name)
        )
        if weight.ndim != 2 or (skipped and module not in also):
            stored[name] = weight
            continue
        conv1d = family == "gpt2"
        own = BY_TENSOR if config is MIXED and "down_proj" in name else pack
        if ".experts." in name:  # An expert's gate and up have one input, and so one order.
            np.random.seed(int(name.split(".")[-3]))
        tensors, matrix = own(*(weight.T if conv1d else weight).shape)
        stored |= {module + part: tensor.contiguous() for part, tensor in tensors.items()}
        floats[name] = (matrix.T if conv1d else matrix).contiguous()
    if family == "llama":
        stored["model.layers.0.self_attn.k_scale"] = torch.rand((), generator=torch_state)
    for label, tensors in (("floats", floats), ("quantized", stored)):
        shutil.copytree(source, folder / label)
        save_file(tensors, folder / label / "model.safetensors", {"format": "pt"})
    declare(folder / "quantized", config)
    return folder / "quantized", AutoModelForCausalLM.from_pretrained(folder / "floats")


def declare(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def assert_weights(folder, model):
    weights = load_checkpoint(folder).weights
    for name, expected in model.state_dict().items():
        torch.testing.assert_close(weights[name].read().float(), expected, atol=1e-6, rtol=1e-5)
    return weights


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_weights_that_were_packed(name, tmp_path):
    weights = assert_weights(*write(tmp_path, *FORMATS[name]))
    assert sum(hasattr(weight, "quantized") for weight in weights.values()) == 13


@pytest.mark.parametrize(
    ("name", "family", "settings"),
    [
        ("gptq in activation order", "gpt2", {}),
        ("compressed-tensors", "llama", {"also": ("lm_head.", "model.embed_tokens.")}),
    ],
)
@torch.no_grad()
def test_the_cpu_bundle_is_the_dequantized_model(name, family, settings, tmp_path, monkeypatch):
    if "also" in settings:
        settings = settings | {"vocab_size": 264}
    folder, model = write(tmp_path, *FORMATS[name], family, **settings)
    bundle = built(folder, tmp_path, dtype="float32")
    assert_logits(bundle, model(torch.from_numpy(TOKENS)).logits.numpy())
    monkeypatch.setattr("clikart_builder.verification.compare.MOST_LOADED_BYTES", 0)  # As an 8B.
    assert verify(bundle, quick=True).passed


@torch.no_grad()
def test_the_export_is_the_dequantized_model_and_says_so(tmp_path):
    folder, model = write(tmp_path, *FORMATS["gptq in activation order"], "gpt2")
    bundle = built(export(folder, tmp_path / "exported"), tmp_path, dtype="float32")
    assert_logits(bundle, model(torch.from_numpy(TOKENS)).logits.numpy())


@pytest.mark.parametrize("scheme", [BLOCK_FP8, NVFP4, gptq(4, 32)], ids=["fp8", "nvfp4", "gptq"])
def test_experts_stay_quantized_when_transformers_stacks_them(scheme, tmp_path):
    weights = assert_weights(*write(tmp_path, *scheme, "qwen3_moe", **MOE))
    for name in ("gate_up_proj", "down_proj"):
        stack = weights[f"model.layers.0.mlp.experts.{name}"]
        parts = getattr(stack, "experts", None) or [stack.quantized]
        joined = np.concatenate([part.dequantize() for part in parts])
        np.testing.assert_array_equal(joined, stack.read())


@torch.no_grad()
def test_experts_in_activation_order_keep_their_size(tmp_path):
    scheme = FORMATS["gptq in activation order"]
    folder, model = write(tmp_path, *scheme, "qwen3_moe", num_hidden_layers=1, **MOE)
    bundle = built(folder, tmp_path, dtype="float32")
    assert_logits(bundle, model(torch.from_numpy(TOKENS)).logits.numpy())
    assert [op.up.element for op in bundle.manifest.ops if op.kind == "experts"] == ["int4"] * 2


def mxfp4(name, experts, n, k):
    codes, values = fp4_codes(experts, n, k // 32, 32)
    exponents = torch.randint(118, 124, (experts, n, k // 32))
    tensors = {f"{name}_blocks": codes, f"{name}_scales": exponents.to(torch.uint8)}
    return tensors, torch.ldexp(values, exponents[..., None] - 127).flatten(2)


def stacked(pack):
    """ModelOpt turns each tensor of the stack as the model has it, and shares lone scales."""

    def packed(name, experts, n, k):
        tensors, weight = pack(experts * n, k)
        turned = {
            name + f"_{part}" * (part != "weight"): t.view(experts, n, -1).mT
            if t.numel() > 1
            else t
            for part, t in tensors.items()
        }
        return turned, weight.view(experts, n, k)

    return packed


def as_layers(pack, sorts_rows=False, restack=False):
    """As llm-compressor and GPTQModel save them. The first takes the gate from the even rows."""

    def packed(name, experts, n, k):
        owner, roles = name.rpartition(".")[0], ["gate", "up"] if "gate" in name else ["down"]
        made = {(e, role): pack(n // len(roles), k) for e in range(experts) for role in roles}
        tensors = {
            f"{owner}.{e}.{role}_proj.{part}": tensor
            for (e, role), (own, _) in made.items()
            for part, tensor in own.items()
        }
        if restack:
            tensors = {
                f"{name}.{part}": torch.cat([own[part] for own, _ in made.values()]).unflatten(
                    0, (experts, -1)
                )
                for part in made[0, roles[0]][0]
            }
        weight = torch.stack([weight for _, weight in made.values()]).view(
            experts, len(roles), -1, k
        )
        return tensors, (weight.swapaxes(1, 2) if sorts_rows else weight).reshape(experts, n, k)

    return packed


BY_ROW = ct({"targets": ["Linear"], "weights": STATIC}), fp8(lambda n, k: (n, 1))


@pytest.mark.parametrize(
    ("config", "pack"),
    [
        ({"quant_method": "mxfp4"}, mxfp4),
        (modelopt("NVFP4"), stacked(nvfp4)),
        (modelopt("FP8"), stacked(BY_TENSOR)),
        (gptq(4, 32)[0], as_layers(gptq(4, 32)[1])),
        (BY_ROW[0], as_layers(BY_ROW[1], sorts_rows=True)),
        (BY_ROW[0], as_layers(BY_ROW[1], sorts_rows=True, restack=True)),
    ],
)
def test_the_experts_of_gpt_oss_as_each_maker_saves_them(config, pack, tmp_path):
    folder = shutil.copytree(tiny_checkpoint("gpt_oss"), tmp_path / "model")
    stored, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, k, n = stored.pop(name).shape
        tensors, expected[name] = pack(name, experts, n, k)
        stored |= {part: tensor.contiguous() for part, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    declare(folder, config)
    weights = load_checkpoint(folder).weights
    assert len(expected) == 4
    for name, values in expected.items():
        torch.testing.assert_close(torch.from_numpy(weights[name].quantized.dequantize()), values)
        torch.testing.assert_close(weights[name].read(), values.mT)


def test_a_fused_layer_that_the_quantizer_split(tmp_path):
    folder, model = write(tmp_path, *BY_ROW, "phi3")
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if "gate_up" in name]:
        for role, half in zip(("gate", "up"), stored.pop(name).chunk(2), strict=True):
            stored[name.replace("gate_up", role)] = half.clone()
    save_file(stored, folder / "model.safetensors")
    assert assert_weights(folder, model)["model.layers.0.mlp.gate_up_proj.weight"].quantized


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"])
@torch.no_grad()
def test_what_compressed_tensors_itself_saves(scheme, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    model, expected = (AutoModelForCausalLM.from_pretrained(tiny_checkpoint()) for _ in range(2))
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for name, layer in model.named_modules():
        if how := getattr(getattr(layer, "quantization_scheme", None), "weights", None):
            weight, (rows, groups) = layer.weight, layer.weight_scale.shape
            factor = getattr(layer, "weight_global_scale", None)
            factor = None if factor is None else factor.fill_(3000)
            blocks = weight.view(rows, len(weight) // rows, groups, -1)
            scales, zeros = q.utils.calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), how, factor
            )
            layer.weight_scale.copy_(scales)
            getattr(layer, "weight_zero_point", zeros).copy_(zeros)
            rounded = q.fake_quantize(weight, scales, zeros, how, global_scale=factor)
            expected.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert sum(hasattr(w, "quantized") for w in assert_weights(tmp_path, expected).values()) == 14


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (modelopt("NVFP4_SVD"), "NVFP4_SVD"),
        (modelopt("W8A16"), "fp8 codes under the algorithm"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "scales of shape"),
        ({"quant_method": "fp8", "weight_block_size": 7}, "damaged"),
        (ct(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (ct({"targets": ["Linear"], "weights": {"num_bits": 6, "type": "float"}}), "6-bit float"),
        (
            ct(transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}),
            "transforms",
        ),
    ],
)
def test_what_is_not_read_is_refused_by_name(config, named, tmp_path):
    folder, _ = write(tmp_path, config, BY_TENSOR)
    with pytest.raises(ClikartError, match=named):
        load_checkpoint(folder)


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("zeros", "order", "launches"),
    [(False, False, 8), (False, True, 9), (True, False, 13), (True, True, 13)],
)
def test_the_launches_of_an_int4_layer(zeros, order, launches, tmp_path, monkeypatch):
    config, asymmetric = gptq(4, 16, act_order=order)

    def pack(n, k):
        np.random.seed(0)  # Layers with one input have one order.
        tensors, weight = asymmetric(n, k)
        if not zeros:
            tensors["qzeros"][:] = 0x77777777
        return tensors, weight

    def second_piece(graphs, profiles, backend, folder, targets, **_):
        costs = []
        build_plans(
            graphs[1:2], profiles[-1:], backend, folder, targets=targets, on_plan=costs.append
        )
        raise ClikartError(f"{costs[0].kernels[0] + 1} launches with attention")

    monkeypatch.setattr("clikart_builder.targets.artifacts.build_plans", second_piece)
    folder, _ = write(tmp_path, config, pack)
    with pytest.raises(ClikartError, match=f"^{launches} launches"):
        built(folder, tmp_path, backend="tensorrt-rtx", gpu="sm_86")
