"""`--quantize` and `--gpu`."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from clikart_builder.precision.samples import PROSE
from clikart_builder.sources.quantized.quantizer import Quantizer
from clikart_builder.targets.gpus import choose_targets, writer_for
from clikart_builder.verification import verify
from clikart_trt import ClikartError, Runtime
from clikart_trt.backends import host
from clikart_trt.backends.choice import choose_backend
from clikart_trt.backends.tensorrt.library import TensorRTError
from tests.builder.quantized.test_backends import WEIGHTS
from tests.builder.test_forms import TOKENS, assert_logits, built
from tests.support import double
from tests.support.models import tiny_checkpoint, tiny_model


def nearest(matrix, element):
    """The rounding that the manual describes, of `[N, K]`."""
    if element == "int4":
        blocks = matrix.reshape(-1, 64)
        scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
        return ((blocks / scales).round().clamp(-8, 7) * scales.half()).view(matrix.shape)
    scales = matrix.abs().amax(1, keepdim=True) / (127.5 if element == "int8" else 448)
    codes = (matrix / scales).round().clamp(max=127) if element == "int8" else matrix / scales
    return codes.to(torch.int8 if element == "int8" else torch.float8_e4m3fn).float() * scales


def rounded_model(family, element):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family))
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            matrix = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            matrix.copy_(nearest(matrix.contiguous(), element))
    return model


@pytest.mark.parametrize(
    ("make", "family", "element"),
    [
        (tiny_checkpoint, "llama", "int4"),
        (tiny_checkpoint, "gpt2", "fp8"),
        (tiny_model, "llama", "int8"),
    ],
)
@torch.no_grad()
def test_the_bundle_is_the_rounded_model_and_says_what_that_cost(make, family, element, tmp_path):
    bundle = built(make(family), tmp_path, quantize=element, verify=True)
    model = rounded_model(family, element)
    assert_logits(bundle, model(torch.from_numpy(TOKENS)).logits.numpy())
    assert verify(bundle, quick=True).passed

    cost, folder = bundle.manifest.quantizing, tiny_checkpoint(family)
    text = torch.tensor([AutoTokenizer.from_pretrained(folder).encode(PROSE)[: cost.tokens]])
    before, after = (m(text).logits[0] for m in (type(model).from_pretrained(folder), model))
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=rows) for rows in (before, after))
    )
    assert cost.divergence == pytest.approx(divergence.mean().item(), rel=0.02)
    same = (before.argmax(1) == after.argmax(1)).float().mean()
    assert cost.agreement == pytest.approx(same.item(), abs=0.011)


def test_each_setting_has_its_own_fingerprint_and_a_second_quantizing_is_refused(tmp_path):
    settings = (None, "int8", "int4")
    bundles = (built(tiny_model(), tmp_path, quantize=setting) for setting in settings)
    assert len({bundle.manifest.fingerprint for bundle in bundles}) == 3
    from tests.builder.test_lowering import with_int4_layers

    with pytest.raises(ClikartError, match="quantized already"):
        built(with_int4_layers(tmp_path), tmp_path, quantize="int8")


@pytest.mark.parametrize("element", ["int4", "int8", "fp8"])
def test_ragged_stacked_and_empty_rows(element):
    weight = torch.randn(3, 10, 100, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[1, 2] = 0
    quantizer = Quantizer(element)
    first = quantizer("w", weight)
    first.dequantize()
    second = quantizer("w", -weight[0])
    step = {"int4": 1 / 8, "int8": 1 / 254, "fp8": 1 / 16}[element] * weight.abs().max().item()
    np.testing.assert_allclose(first.dequantize(), weight.float(), atol=1.01 * step)
    np.testing.assert_allclose(second.dequantize(), -weight[0].float(), atol=1.01 * step)
    assert not first.dequantize()[1, 2].any()
    with pytest.raises(ClikartError, match="not finite"):
        quantizer("w", weight / 0)


@pytest.mark.parametrize(
    ("name", "gpu", "here", "targets", "said"),
    [
        ("int4", None, None, (80, 86, 89, 120, 121), ""),
        ("fp8 by tensor", None, None, (89, 120, 121), "To run on sm_80, sm_86 too"),
        ("nvfp4", None, 120, (120, 121), "the plans are for sm_120, sm_121"),
        ("nvfp4", None, 89, (89, 120, 121), "There is no FP4 on sm_89."),
        ("fp8 by tensor", "sm_120, sm_86", None, (86, 120), "There is no FP8 on sm_86."),
    ],
)
def test_the_default_targets_narrow_and_say_so(name, gpu, here, targets, said, monkeypatch):
    monkeypatch.setattr(host, "current_gpu", lambda: here and host.Gpu("card", here))
    lines = []
    assert choose_targets(gpu, host.RTX, [WEIGHTS[name]], lines.append) == targets
    assert said in " ".join(lines) and bool(said) == bool(lines)


@pytest.mark.parametrize("strict", [False, True])
def test_full_tensorrt_is_asked_for_more_than_its_manual_promises(strict, tmp_path, monkeypatch):
    def trial(graphs, *_):
        scales = [
            v.const_value.numpy()
            for v in ir.load(graphs[0]).graph.initializers.values()
            if v.dtype == ir.DataType.FLOAT16
        ]
        if strict and (len(scales[0]) > 4 or scales[0].min() < 0):
            raise TensorRTError("refused")

    monkeypatch.setattr("clikart_builder.targets.gpus.build_plans", trial)
    weights = [WEIGHTS["int4 in 32 with negative scales"]]
    writer = writer_for(host.TENSORRT, [90], weights, "auto", tmp_path)
    assert writer.int4_blocks == ((64, 128) if strict else (32, 64, 128))
    assert writer.negative_scales != strict


@pytest.mark.parametrize(("gpu", "cause"), [("4090", "such as sm_89"), ("sm_90", "not for sm_90")])
def test_a_bad_target_is_refused_before_the_model_is_read(gpu, cause, tmp_path, monkeypatch):
    double.install(monkeypatch)
    with pytest.raises(ClikartError, match=cause):
        built(tmp_path / "absent", tmp_path, gpu=gpu, backend=host.RTX)


def test_the_targets_are_recorded_and_honoured_at_load(tmp_path, monkeypatch):
    double.install(monkeypatch)
    monkeypatch.setattr(host, "current_gpu", lambda: host.Gpu("card", 89, 1 << 34))
    bundle = built(tiny_model(), tmp_path, quantize="fp8", backend=host.RTX, verify=True)
    assert bundle.manifest.artifacts[host.RTX].gpu == "sm_89,sm_120,sm_121"
    Runtime.load(bundle, check=True)
    monkeypatch.setattr(host, "current_gpu", lambda: host.Gpu("card", 86))
    with pytest.raises(ClikartError, match=r"for sm_89,.*--quantize fp8.* --gpu sm_86"):
        choose_backend(bundle)
