"""Generation with a bundle's own encoder, against transformers' greedy tokens."""

import shutil
import wave

import numpy as np
import pytest
import torch

from benchmarks import transcription
from clikart_trt import ClikartError, Runtime, SamplingParams
from clikart_trt.generation import Engine
from clikart_trt.generation.params import RequestError
from samples import encoder_decoder as sample
from tests.support import encoder_decoders as tiny

GREEDY = SamplingParams(temperature=0, max_tokens=12)
PROMPT = [tiny.START, *range(40, 73)]
"""Two whole blocks, which a cache that ignored the encoder would share."""


def counted(family, **options):
    """A runtime, and a list that grows each time its encoder runs."""
    runtime, runs = Runtime.load(tiny.bundle(family), **options), []
    inputs = runtime.cache.encoder_inputs
    run = inputs.encoder.run
    inputs.encoder = inputs.encoder._replace(run=lambda given: runs.append(1) or run(given))
    return runtime, runs


@pytest.mark.parametrize("family", ["whisper", "bart", "t5"])
def test_requests_join_and_leave_the_batch_and_share_no_prefix(family):
    runtime, given = Runtime.load(tiny.bundle(family)), tiny.inputs(family, 7)
    counts = [9, 2, 5, 12, 3, 7, 4]
    params = [SamplingParams(temperature=0, max_tokens=count) for count in counts]
    done = runtime.generate([PROMPT] * 7, params, encoders=given)
    expected = [tiny.greedy(family, one, PROMPT, n) for one, n in zip(given, counts, strict=True)]
    assert [completion.token_ids for completion in done] == expected
    assert len({tokens[0] for tokens in expected}) > 1, "the encoder must matter"
    assert not any(completion.cached_tokens for completion in done)
    assert runtime.cache.stats().sequences == 0


def test_the_same_clip_again_reuses_its_prefix_and_does_not_run_the_encoder():
    (runtime, runs), given = counted("whisper"), tiny.inputs("whisper", 1)
    first, again = (runtime.generate([PROMPT], GREEDY, encoders=given)[0] for _ in range(2))
    assert (again.token_ids, again.cached_tokens, len(runs)) == (first.token_ids, 32, 1)


@pytest.mark.parametrize("family", ["whisper", "t5"])
def test_samples_share_the_encoder_s_keys(family):
    runtime, runs = counted(family, **{"prefix_reuse": False} if family == "whisper" else {})
    (given,) = tiny.inputs(family, 1)
    with Engine(runtime) as engine:
        request = engine.submit(
            [tiny.START], SamplingParams(temperature=0, max_tokens=8, n=4), encoder=given
        )
        while runtime.cache.stats().sequences < 4:
            engine.step()
        assert [group.used_blocks for group in runtime.cache.stats().groups[1:]] in ([], [4])
        list(engine.run())
    expected = tiny.greedy(family, given, [tiny.START], 8)
    assert [completion.token_ids for completion in request.completions] == [expected] * 4
    assert len(runs) == 1


@pytest.mark.parametrize("prefix_reuse", [True, False])
def test_a_small_cache_preempts_and_still_gives_the_right_tokens(prefix_reuse):
    # Each clip takes 4 blocks of the 12, and grows to 3 more.
    runtime = Runtime.load(tiny.bundle("whisper"), num_blocks=6, prefix_reuse=prefix_reuse)
    given, params = tiny.inputs("whisper", 4), SamplingParams(temperature=0, max_tokens=40)
    with Engine(runtime) as engine:
        requests = [engine.submit([tiny.START], params, encoder=one) for one in given]
        list(engine.run())
    assert engine.counters.preemptions
    for request, one in zip(requests, given, strict=True):
        assert request.completions[0].token_ids == tiny.greedy("whisper", one, [tiny.START], 40)
    runtime.cache.check_integrity()
    with pytest.raises(ClikartError, match="encoder's keys needs"):
        Runtime.load(tiny.bundle("whisper"), num_blocks=2)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_text_goes_to_the_encoder(family):
    runtime, texts = Runtime.load(tiny.bundle(family)), ["short", "a much longer input", "x"]
    given = [{"input_ids": [runtime.tokenizer.encode(text)]} for text in texts]
    expected = [tiny.greedy(family, one, [tiny.START], 12) for one in given]
    assert [completion.token_ids for completion in runtime.generate(texts, GREEDY)] == expected
    assert [t for delta in runtime.stream(texts[0], GREEDY) for t in delta.token_ids] == expected[0]
    # As a tokenizer pads it.
    batch = runtime.tokenizer(texts, padding=True, return_tensors="pt")
    padded = [{name: batch[name][i] for name in ("input_ids", "attention_mask")} for i in range(3)]
    done = runtime.generate([""] * 3, GREEDY, encoders=padded)
    assert [completion.token_ids for completion in done] == expected


def test_text_beside_an_encoder_s_input_begins_the_decoder():
    runtime, given = Runtime.load(tiny.bundle("whisper")), tiny.inputs("whisper", 1)
    expected = [tiny.START, *runtime.tokenizer.encode("ab")]
    for text in ("ab", "<s>ab"):
        assert runtime.generate([text], GREEDY, encoders=given)[0].prompt_token_ids == expected


MEL = np.zeros((1, 80, 100), np.float32)


@pytest.mark.parametrize(
    ("family", "given", "cause"),
    [
        ("whisper", None, "takes input_features, and no text"),
        ("whisper", {}, "needs its encoder's input"),
        ("whisper", {"mel": MEL}, "which is 'input_features'"),
        ("whisper", {"input_features": MEL[..., 1:]}, r"shape \[1, 80, 100\], not \[1, 80, 99\]"),
        ("whisper", {"input_features": MEL.repeat(2, 0)}, "One sequence's"),
        ("whisper", {"input_features": MEL + np.nan}, "finite"),
        ("whisper", {"input_features": "clip.wav"}, "array of numbers"),
        ("whisper", MEL, "dict of tensors"),
        ("bart", {"input_ids": [5] * 81}, "Shorten it"),
        ("bart", {"input_ids": [5, 260]}, "from 0 to 259"),
        ("bart", {"input_ids": [5, 6], "attention_mask": [0, 1]}, "on the right"),
    ],
)
def test_a_wrong_input_is_refused_at_once(family, given, cause):
    with pytest.raises(RequestError, match=cause):
        Engine(Runtime.load(tiny.bundle(family))).request([tiny.START], encoder=given)


def test_the_generation_config_s_tokens_are_suppressed_as_in_transformers(tmp_path):
    from transformers import GenerationConfig

    given = tiny.inputs("bart", 3)
    free = [tiny.greedy("bart", one, [tiny.START, 9], 12) for one in given]
    config = GenerationConfig(
        suppress_tokens=[free[0][0], free[1][3], 50_000],
        begin_suppress_tokens=[free[1][0], free[2][0]],
        bad_words_ids=[[free[2][5]]],
        decoder_start_token_id=tiny.START,
        forced_bos_token_id=9,
        eos_token_id=2,
        pad_token_id=0,
        max_new_tokens=13,
    )
    config.save_pretrained(shutil.copytree(tiny.checkpoint("bart"), tmp_path / "model"))
    runtime = Runtime.load(tiny.bundle("bart", tmp_path / "model", verify=False))
    prompts = [one["input_ids"][0].tolist() for one in given]
    # With no temperature given, it is greedy, as transformers is.
    done = runtime.generate(prompts, SamplingParams(max_tokens=12))
    for completion, prompt, unsuppressed in zip(done, prompts, free, strict=True):
        (expected,) = tiny.model("bart").generate(torch.tensor([prompt]), config).tolist()
        assert completion.prompt_token_ids + completion.token_ids == expected
        assert completion.token_ids != unsuppressed
    lifted = SamplingParams(max_tokens=12, suppress_tokens=(), begin_suppress_tokens=())
    assert [completion.token_ids for completion in runtime.generate(prompts, lifted)] == free


@pytest.fixture
def sounds(tmp_path):
    """By path, two WAV files' samples."""
    made = {
        str(tmp_path / f"{n}.wav"): (9000 * np.sin(np.arange(9000) * n / 9)).astype("<i2")
        for n in (1, 8)
    }
    for path, sound in made.items():
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(sound)
    return made


def test_the_sample_transcribes_files(sounds):
    from transformers import AutoFeatureExtractor

    folder = tiny.checkpoint("whisper")
    extract = AutoFeatureExtractor.from_pretrained(folder)
    mels = [extract(sound / 32768, sampling_rate=16_000) for sound in sounds.values()]
    expected = [tiny.greedy("whisper", mel, [tiny.START], 12) for mel in mels]
    done = sample.main([str(folder), *sounds, "--max-tokens", "12", "--backend", "onnxruntime"])
    assert [completion.token_ids for completion in done] == expected
    assert expected[0] != expected[1]


def test_every_runner_of_the_benchmark_gives_the_same_transcripts(sounds, tmp_path, capsys):
    (tmp_path / "paged").symlink_to(tiny.bundle("whisper"))
    (tmp_path / "concat").symlink_to(tiny.bundle("whisper", layout="concat"))
    paths = ["--model", tiny.checkpoint("whisper"), "--speech", tmp_path, "--bundles", tmp_path]
    transcription.main([*map(str, paths), "--clips", "3", "--max-tokens", "9", "--repeats", "1"])
    assert capsys.readouterr().out.count("| 3 of 3 |") == 3
