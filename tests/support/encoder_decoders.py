"""Tiny encoder-decoders with random weights, and transformers' own answers to them."""

import shutil
import warnings
from functools import cache

import numpy as np
import torch

from clikart_trt import KVSpecOptions
from tests.support.models import EOS, VOCAB, once, tiny_checkpoint

START = 1
KV = KVSpecOptions(4, past_len_opt=16, past_len_max=63)
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS, "decoder_start_token_id": START}
_SIZES = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
_BART = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in _SIZES.items()}
_WAVEFORM = {"hidden_size": 32, "intermediate_size": 32}
_WAVEFORM |= {
    f"{side}_num_{name}": 2
    for side in ("encoder", "decoder")
    for name in ("hidden_layers", "attention_heads")
}
FAMILIES = {
    "whisper": _BART | {"max_source_positions": 50, "begin_suppress_tokens": None},
    "bart": _BART | {"max_position_embeddings": 80, "forced_eos_token_id": None},
    "marian": _BART | {"forced_eos_token_id": None},  # computes its table of positions
    "m2m_100": _BART,  # counts positions from the ids
    "moonshine": _WAVEFORM,
    "t5": {"d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2},
}


def _auto(family):
    import transformers

    kind = "SpeechSeq2Seq" if family in ("whisper", "moonshine") else "Seq2SeqLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def checkpoint(family):
    def make(folder):
        from transformers import AutoConfig, WhisperFeatureExtractor

        config = AutoConfig.for_model(
            family, vocab_size=VOCAB, d_model=32, **_IDS | FAMILIES[family]
        )
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = _auto(family).from_config(config)
            for name, weight in model.named_parameters():
                if (
                    weight.ndim > 1 and weight.requires_grad
                ):  # T5 leaves the scaling of scores to its queries' weights.
                    weight.normal_(std=0.075 if name.endswith(".q.weight") else 0.3)
        model.save_pretrained(folder)
        for file in tiny_checkpoint().glob("tokenizer*"):
            shutil.copy(file, folder)
        if family == "whisper":
            WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)

    return once(f"{family}-checkpoint", {}, make)


def bundle(family, source=None, **options):
    from clikart_builder import build

    source = source or checkpoint(family)
    options = {"kv": KV, "backend": "onnxruntime", "progress": False} | options
    return once(
        f"{family}-bundle", options | {"source": source}, lambda out: build(source, out, **options)
    )


@cache
def model(family):
    return _auto(family).from_pretrained(checkpoint(family), attn_implementation="eager").eval()


def inputs(family, count):
    """Encoder inputs that all differ: in length too, where they can."""
    rng = np.random.default_rng(0)
    if family == "whisper":
        return [
            {"input_features": rng.standard_normal((1, 80, 100), np.float32)} for _ in range(count)
        ]
    if family == "moonshine":
        return [
            {"input_values": rng.standard_normal((1, 900 + 7001 * i), np.float32)}
            for i in range(count)
        ]
    return [{"input_ids": rng.integers(3, VOCAB, (1, 1 + 17 * i % 60))} for i in range(count)]


@torch.no_grad()
def logits(family, given, tokens):
    tensors = {name: torch.as_tensor(np.array(array)) for name, array in given.items()}
    return model(family)(**tensors, decoder_input_ids=torch.tensor([tokens])).logits[0]


def greedy(family, given, prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and EOS not in tokens[len(prompt) :]:
        tokens.append(int(logits(family, given, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def assert_ragged_steps_are_right(runtime, family, atol=1e-4, encoders=None):
    """`encoders` stand for `inputs(family, 3)`. `atol` is a share of the largest logit."""
    given, rng = inputs(family, 3), np.random.default_rng(0)
    handles = [runtime.cache.add_sequence(encoder=one) for one in encoders or given]
    tokens = [[], [], []]
    for turn, counts in enumerate([(5, 5, 2), (1, 1, 1), (1, 3, 20), (1, 1, 1), (1, 1, 1)]):
        order = [0, 1, 2][:: (-1) ** turn]
        chunks = [rng.integers(3, VOCAB, counts[i]).tolist() for i in order]
        found = runtime.step([handles[i] for i in order], chunks).cpu()
        for i, chunk, got in zip(order, chunks, found, strict=True):
            tokens[i] += chunk
            expected = logits(family, given[i], tokens[i])[-1]
            torch.testing.assert_close(got, expected, atol=atol * expected.abs().max(), rtol=0)
    for handle in handles:
        runtime.cache.free(handle)


class _Function(torch.nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *tensors):
        return self.function(*tensors)


def onnx_folder(family):
    """A text model's encoder and two decoders, with the files and tensors that optimum writes."""
    from transformers import DynamicCache, EncoderDecoderCache

    source = model(family)
    kv = [
        f"{i}.{side}.{part}"
        for i in (0, 1)
        for side in ("decoder", "encoder")
        for part in ("key", "value")
    ]

    def decode(ids, mask, states, *past):
        layers = (zip(past[i::4], past[i + 1 :: 4], strict=True) if past else None for i in (0, 2))
        cache = EncoderDecoderCache(*map(DynamicCache, layers))
        given = {"attention_mask": mask, "encoder_outputs": (states,), "past_key_values": cache}
        found = source(decoder_input_ids=ids, use_cache=True, **given).logits
        sides = (cache.self_attention_cache, cache.cross_attention_cache)[: 1 if past else 2]
        return found, *(
            t for i in (0, 1) for s in sides for t in (s.layers[i].keys, s.layers[i].values)
        )

    def with_past(ids, mask, *past):
        return decode(ids, mask, torch.zeros(past[2].shape[0], past[2].shape[2], 32), *past)

    def export(path, function, tensors, outputs):
        axes = {
            name: {0: "batch", 2 if t.ndim == 4 else 1: f"{t.shape[-2 if t.ndim > 2 else 1]}s"}
            for name, t in tensors.items()
        }
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Function(source, function).eval(),
                tuple(tensors.values()),
                path,
                input_names=list(tensors),
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=18,
                dynamo=False,
            )

    def make(folder):
        shutil.copytree(checkpoint(family), folder, ignore=shutil.ignore_patterns("*.safetensors"))
        text = torch.ones(2, 7).long()
        step = {"input_ids": torch.ones(2, 3).long(), "encoder_attention_mask": text}
        past = {f"past_key_values.{n}": torch.zeros(2, 2, 7 if "enc" in n else 5, 16) for n in kv}
        export(
            folder / "encoder_model.onnx",
            lambda ids, mask: source.get_encoder()(ids, attention_mask=mask).last_hidden_state,
            {"input_ids": text, "attention_mask": text.clone()},
            ["last_hidden_state"],
        )
        presents = ["logits", *(f"present.{name}" for name in kv)]
        states = {"encoder_hidden_states": torch.zeros(2, 7, 32)}
        export(folder / "decoder_model.onnx", decode, step | states, presents)
        own = [name for name in presents if "encoder" not in name]
        export(folder / "decoder_with_past_model.onnx", with_past, step | past, own)

    return once(f"{family}-onnx", {}, make)


@torch.no_grad()
def cross_keys(family, given):
    """transformers' own, under the names of the decoder's inputs."""
    tensors = {name: torch.as_tensor(array) for name, array in given.items()}
    output = model(family)(**tensors, decoder_input_ids=torch.tensor([[START]]), use_cache=True)
    return {
        f"past_key_values.{index}.encoder.{name}": part
        for index, layer in enumerate(output.past_key_values.cross_attention_cache.layers)
        for name, part in (("key", layer.keys), ("value", layer.values))
    }
