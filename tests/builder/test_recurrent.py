"""Models with recurrent state, from checkpoints and from ONNX, against transformers and ONNX."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.lfm2 import modeling_lfm2

from clikart_builder import build
from clikart_builder.sources.hooks.recurrent import hook, modules
from clikart_trt import ClikartError, KVSpecOptions, Runtime, SamplingParams
from clikart_trt.backends import host
from clikart_trt.generation import Engine, scheduler
from tests.support import double, triton
from tests.support.double import memory
from tests.support.models import tiny_bundle, tiny_checkpoint

HYBRID = "qwen3_5_text"
KINDS = {
    HYBRID: {"convolution", "linear_attention", "attention"},
    "falcon_h1": {"convolution", "linear_attention", "attention"},
    "mamba": {"convolution", "selective_scan"},
}
TOKENS = np.random.default_rng(0).integers(3, 259, (2, 45)).tolist()
KV = KVSpecOptions(2, 31)


def reference(family):
    return AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family)).requires_grad_(False)


def ragged_logits(runtime, counts):
    """`[2, n, vocab]`, from steps that give the two sequences these numbers of tokens."""
    handles, logits = [runtime.cache.add_sequence() for _ in TOKENS], ([], [])
    for step in counts:
        chunks = [ids[len(own) :][:n] for ids, own, n in zip(TOKENS, logits, step, strict=True)]
        parts = runtime.step(handles, chunks, "all").cpu().split(step)
        for own, part in zip(logits, parts, strict=True):
            own += part
    return torch.stack([torch.stack(own) for own in logits])


@pytest.mark.parametrize("family", KINDS)
def test_mixed_steps_give_transformers_logits(family):
    runtime = Runtime.load(tiny_bundle(family))
    assert {op.kind for op in runtime.bundle.manifest.ops} == KINDS[family]
    got = ragged_logits(runtime, [(1, 20), (40, 1), (1, 1), (3, 23)])
    torch.testing.assert_close(
        got, reference(family)(torch.tensor(TOKENS)).logits, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("family", [HYBRID, "mamba"])
def test_reuse_samples_drafts_and_preemption_change_no_token(monkeypatch, family):
    model, runtime = reference(family), Runtime.load(tiny_bundle(family))
    greedy = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)

    def assert_greedy(prompt, completion):
        ids = [*prompt, *completion.token_ids]
        wanted = model(torch.tensor([ids[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1)
        assert list(completion.token_ids) == wanted.tolist()
        return ids

    turn = assert_greedy(TOKENS[0], *runtime.generate([TOKENS[0]], greedy))
    (second,) = runtime.generate([turn + TOKENS[1]], greedy)
    assert_greedy(turn + TOKENS[1], second)
    assert second.cached_tokens == 64

    samples = runtime.generate([TOKENS[1]], SamplingParams(temperature=0, max_tokens=4, n=3))
    assert [each.cached_tokens for each in samples] == [0, 32, 32]
    for each in samples:
        assert_greedy(TOKENS[1], each)

    # Drafts that are right for one token and then wrong.
    def propose(tokens, most):
        return np.array([turn[len(tokens)], 0, 0][:most], np.int32)

    monkeypatch.setattr(scheduler, "propose", propose)
    with Engine(runtime, speculate=3) as engine:
        request = engine.submit(TOKENS[0], greedy)
        list(engine.run())
        assert 0 < engine.counters.accepted_tokens < engine.counters.drafted_tokens
    assert_greedy(TOKENS[0], *request.completions)

    # Room for both prompts, and with keys not for both answers.
    size = 2 * runtime.cache.bytes_needed(48) + runtime.cache.bytes_needed(1)
    tight = Runtime.load(tiny_bundle(family), memory_bytes=size)
    with Engine(tight) as engine:
        requests = [engine.submit(prompt, greedy) for prompt in TOKENS]
        list(engine.run())
        assert bool(engine.counters.preemptions) == (family == HYBRID)
    for prompt, request in zip(TOKENS, requests, strict=True):
        assert_greedy(prompt, *request.completions)
    tight.cache.check_integrity()


def test_the_second_request_starts_after_the_system_prompt():
    runtime = Runtime.load(tiny_bundle("mamba"))
    system = [*TOKENS[0][:17], *runtime.eos_token_ids]
    answers = [
        runtime.generate([system + own[:20]], SamplingParams(max_tokens=1)) for own in TOKENS
    ]
    assert [answer.cached_tokens for (answer,) in answers] == [0, 16]


def test_saved_offloaded_and_rewound_sequences_go_on_alike(tmp_path):
    runtime, ids = Runtime.load(tiny_bundle(HYBRID)), TOKENS[0]
    cache, wanted = runtime.cache, reference(HYBRID)(torch.tensor([ids])).logits[0, -1]
    first = cache.add_sequence()
    runtime.step([first], [ids[:40]])
    cache.save(first, tmp_path / "saved")
    away, rewound = cache.fork(first), cache.fork(first)
    cache.offload(away)
    cache.restore(away)
    with pytest.raises(ClikartError, match=r"cannot rewind, and was last stored at 32"):
        cache.truncate(rewound, 39)
    cache.truncate(rewound, cache.rewind_point(rewound, 39))
    handles = [first, away, rewound, cache.load(tmp_path / "saved")]
    got = runtime.step(handles, [ids[cache.length(handle) :] for handle in handles])
    torch.testing.assert_close(got, wanted.expand_as(got), atol=1e-3, rtol=0)
    with pytest.raises(ClikartError, match="does not convert"):
        cache.to_past_key_values(first)


def assert_runs_on_tensorrt(folder, family, piecewise, **options):
    settings = {"kv": KV, "piecewise": piecewise, "verify": False, "progress": False}
    bundle = build(tiny_checkpoint(family), folder / "out", backend=host.TENSORRT, **settings)
    runtime = Runtime.load(bundle, check=False, **options)
    got = ragged_logits(runtime, [(3, 1), (1, 3), (2, 2), (1, 1), (1, 1), (1, 1)])
    wanted = reference(family)(torch.tensor(TOKENS)[:, :9]).logits
    assert (got - wanted).norm() < 0.02 * wanted.norm()
    return bundle.manifest.artifacts[host.TENSORRT].attention_dtype


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels")
@pytest.mark.parametrize(
    ("family", "piecewise"), [(HYBRID, False), ("falcon_h1", True), ("mamba", False)]
)
def test_on_the_double_with_capture(tmp_path, monkeypatch, family, piecewise):
    double.install(monkeypatch)
    memory.imitate_capture(monkeypatch)
    triton.scan_whole_slices(monkeypatch)
    dtype = assert_runs_on_tensorrt(tmp_path, family, piecewise)
    assert dtype == ("bfloat16" if family == "falcon_h1" else "float16")


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "piecewise"), [(HYBRID, False), ("mamba", True)])
def test_on_the_double_with_real_kernels(tmp_path, monkeypatch, family, piecewise):
    double.install(monkeypatch, device="cuda")
    assert_runs_on_tensorrt(tmp_path, family, piecewise, cuda_graphs=False)


def onnx_decoder(attributes, q_heads, k_heads, heads, gates):
    """ONNX's own two operators, with heads of 4, and no attention."""
    text = f"""<ir_version: 11, opset_import: ["": 29]>
    g (int64[b, n] ids, float[b, 8, 4] conv, float[b, {heads}, 4, 4] past)
      => (float[b, n, 260] logits, float[b, 8, 4] conv_out, float[b, {heads}, 4, 4] present) {{
        rows = Gather(table, ids)
        columns = Transpose<perm = [0, 2, 1]>(rows)
        mixed, conv_out = CausalConvWithState<dilation = 2>(columns, taps, "", conv)
        x = Transpose<perm = [0, 2, 1]>(mixed)
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        a = MatMul(x, wa)  rate = Softplus(a)  decay = Neg(rate)
        b = MatMul(x, wb)  beta = Sigmoid(b)
        out, present = LinearAttention<q_num_heads = {q_heads}, kv_num_heads = {k_heads},
            {attributes}>(q, k, v, past{gates})
        logits = MatMul(out, head)
    }}"""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    widths = {"wq": 4 * q_heads, "wk": 4 * k_heads, "wv": 4 * heads, "wa": 4 * heads, "wb": 1}
    shapes = {name: (8, width) for name, width in widths.items()}
    shapes |= {"table": (260, 8), "taps": (8, 1, 3), "head": (4 * max(q_heads, heads), 260)}
    for name, shape in shapes.items():
        weight = 0.5 * rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


@pytest.mark.parametrize(
    "form",
    [
        ("v_num_heads = 4", 2, 2, 4, ", decay, beta"),
        ('update_rule = "linear", scale = 0.3', 4, 2, 2, ""),
    ],
)
def test_onnx_operators_give_the_logits_of_onnx_reference(tmp_path, form):
    onnx.save(model := onnx_decoder(*form), tmp_path / "model.onnx")
    bundle = build(tmp_path / "model.onnx", tmp_path / "out", kv=KV, backend=host.CPU)
    got = ragged_logits(Runtime.load(bundle), [(1, 20), (22, 1), (1, 3)])
    zeros = {
        "conv": np.zeros((2, 8, 4), np.float32),
        "past": np.zeros((2, form[3], 4, 4), np.float32),
    }
    (wanted,) = ReferenceEvaluator(model).run(["logits"], zeros | {"ids": np.array(TOKENS)[:, :24]})
    np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
    with pytest.raises(ClikartError, match="recurrent layers.*--layout paged"):  # noqa: RUF043
        build(tmp_path / "model.onnx", tmp_path / "concat", layout="concat")


@pytest.mark.parametrize("family", ["minimax", "zaya", "qwen4_moe_text", "recurrent_gemma"])
def test_modules_with_a_state_of_their_own_keep_their_results(family):
    sizes = {"hidden_size": 32, "head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 70000, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 7}
    sizes |= {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 1}
    if family.startswith("qwen4"):
        sizes |= {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 101}
    if family == "recurrent_gemma":
        sizes |= {"num_hidden_layers": 3, "intermediate_size": 32}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    ids = torch.tensor([[69999, 256, 7, 255, 65535, 3, 7, 7, 12]])
    wanted = model(ids, use_cache=False).logits
    forms = {m: modules.lightning(m) for m in model.modules() if modules.is_lightning(m)}
    forms |= {m: modules.windowed(m) for m in model.modules() if modules.is_windowed(m)}
    forms |= {m: modules.griffin(m) for m in model.modules() if modules.is_griffin(m)}
    assert forms
    for module, forward in forms.items():
        module.forward = forward
    torch.testing.assert_close(model(ids, use_cache=False).logits, wanted)


def test_a_function_that_only_looks_like_the_convolution_is_refused(monkeypatch):
    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None):
        return hidden_states * weight[:, -1:]

    causal_conv1d_fn.__module__ = modeling_lfm2.__name__
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", causal_conv1d_fn)
    with pytest.raises(ClikartError, match="causal_conv1d_fn, which does not compute"):
        hook._stand_ins.__wrapped__(modeling_lfm2)
