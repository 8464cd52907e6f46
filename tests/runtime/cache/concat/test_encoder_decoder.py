"""T5 and Whisper, through the sample."""

import shutil
import wave

import numpy as np
import pytest
import torch

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime
from clikart_trt.cache import CacheError
from samples import encoder_decoder as sample
from tests.support.models import VOCAB, tiny_checkpoint

IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
TEXTS = ["short", "a much longer input", "in between"]


def save(model, folder):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.3)
    model.save_pretrained(folder)
    for file in tiny_checkpoint().glob("tokenizer*"):
        shutil.copy(file, folder)
    return str(folder)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2, **IDS)
    return save(T5ForConditionalGeneration(config), tmp_path_factory.mktemp("t5")), TEXTS


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = WhisperConfig(
        d_model=32,
        max_source_positions=50,
        bos_token_id=1,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **IDS,
    )
    WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    sounds = [str(folder / f"{pitch}.wav") for pitch in (1, 2)]
    for pitch, path in enumerate(sounds, 1):
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(np.arange(9000) * pitch**3 / 9)).astype("<i2"))
    return save(WhisperForConditionalGeneration(config), folder), sounds


@torch.no_grad()
def source_logits(model, features, tokens):
    return model(**features, decoder_input_ids=torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_the_sample_prints_the_greedy_output_of_transformers(family, request, capsys, monkeypatch):
    from transformers import PreTrainedTokenizerBase

    folder, inputs = request.getfixturevalue(family)
    model, features = sample.load(folder, inputs)
    lines = []
    for one in features:
        tokens = [1]
        while len(tokens) <= 12 and tokens[-1] != 2:
            tokens.append(int(source_logits(model, one, tokens)[-1].argmax()))
        lines.append(str(tokens[1:]))
    assert len(set(lines)) > 1, "the encoder must matter"

    # Random bytes would all print as the same replacement character.
    monkeypatch.setattr(PreTrainedTokenizerBase, "decode", lambda self, ids, **_: str(ids))
    sample.main([folder, *inputs, "--max-tokens", "12", "--backend", "onnxruntime"])
    assert capsys.readouterr().out.endswith("\n".join(lines) + "\n")


@pytest.fixture(scope="module")
def t5_parts(t5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5-bundle")
    model, features = sample.load(*t5)
    with torch.no_grad():
        encoded = [sample.encode(model, one) for one in features]
        sample.export(model, encoded[0], folder / "decoder.onnx")
    options = {"layout": "concat", "backend": "onnxruntime", "verify": False, "progress": False}
    kv = KVSpecOptions(3, past_len_max=63)
    bundle = build(folder / "decoder.onnx", folder / "bundle", kv=kv, encoder_len=24, **options)
    return model, features, encoded, bundle


def test_ragged_steps_keep_relative_bias_and_each_sequence_s_encoder(t5_parts):
    model, features, encoded, bundle = t5_parts
    runtime, rng = Runtime.load(bundle), np.random.default_rng(0)
    handles = [runtime.cache.add_sequence(encoder=one) for one in encoded]
    tokens = [[], [], []]
    for counts in ([5, 5, 2], [1, 1, 1], [1, 3, 20], [3, 1, 1], [1, 1, 1]):
        chunks = [rng.integers(3, VOCAB, count).tolist() for count in counts]
        for i, got in enumerate(runtime.step(handles, chunks)):
            tokens[i] += chunks[i]
            expected = source_logits(model, features[i], tokens[i])[-1]
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda good: None, "encoder-decoder"),
        (lambda good: good | {"typo": good["cross.0.key"]}, "'typo' is not one of"),
        (lambda good: good | {"cross.1.key": good["cross.1.key"][:, :, 1:]}, "cross.1.key must be"),
        (lambda good: {name: t.repeat(1, 1, 5, 1) for name, t in good.items()}, "takes 1 to 24"),
    ],
)
def test_a_wrong_encoder_output_is_refused(t5_parts, change, cause):
    _, _, encoded, bundle = t5_parts
    cache = Runtime.load(bundle).cache
    with pytest.raises(CacheError, match=cause):
        cache.add_sequence(encoder=change(encoded[0]))
    assert cache.stats().sequences == 0
