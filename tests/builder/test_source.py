"""Models as users have them on disk, and as the hub serves them."""

import json
import shutil
from fnmatch import fnmatch

import pytest
from transformers import AutoTokenizer

from clikart_builder import build
from clikart_builder.sources.find import resolve
from clikart_trt import ClikartError, Runtime, SamplingParams
from tests.support.models import EOS, TINY_KV, VOCAB, tiny_bundle, tiny_checkpoint, tiny_model


def greedy(bundle):
    (completion,) = Runtime.load(bundle).generate("hi", SamplingParams(max_tokens=6, temperature=0))
    return completion.text, completion.token_ids


def as_saved_on_windows(folder):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def into_onnx_subfolder(folder):
    (folder / "model.safetensors").unlink()
    (folder / "onnx").mkdir()
    for path in list(folder.glob("model.onnx*")):
        path.rename(folder / "onnx" / path.name)


def as_hub_cache(folder):
    blobs = folder.with_name("blobs")
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / f"{number:040x}")
        path.symlink_to(f"../blobs/{number:040x}")


def read_only(folder):
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "mes modèles" / "tiny [v2]")


@pytest.mark.parametrize(
    "change", [as_saved_on_windows, into_onnx_subfolder, as_hub_cache, read_only]
)
def test_a_model_as_users_have_it_builds_like_a_clean_one(folder, change):
    change(folder)
    before = sorted(folder.rglob("*"))
    out = folder.with_name("été out")
    bundle = build(folder, out, kv=TINY_KV, backend="onnxruntime", progress=False)
    assert greedy(bundle) == greedy(tiny_bundle())
    assert bundle.manifest.eos_token_ids == (EOS,)
    assert sorted(folder.rglob("*")) == before


def test_a_checkpoint_with_byte_order_marks_exports(tmp_path):
    folder = shutil.copytree(tiny_checkpoint(), tmp_path / "a b")
    as_saved_on_windows(folder)
    source = resolve(folder)
    assert source.decoder().signature.vocab == VOCAB
    assert source.save_tokenizer(tmp_path / "tokenizer")
    assert AutoTokenizer.from_pretrained(tmp_path / "tokenizer").chat_template.startswith("{%")


def test_a_file_finds_its_config_above_an_onnx_folder_only(folder):
    into_onnx_subfolder(folder)
    assert resolve(folder / "onnx/model.onnx").config["model_type"] == "llama"
    (folder / "onnx").rename(folder / "another model")
    source = resolve(folder / "another model/model.onnx")
    assert (source.config, source.eos_token_ids) == ({}, ())
    assert not source.save_tokenizer(folder / "unused")


def test_a_link_to_a_file_finds_that_files_neighbours(folder, tmp_path):
    (tmp_path / "latest.onnx").symlink_to(folder / "model.onnx")
    assert resolve(tmp_path / "latest.onnx").onnx == folder / "model.onnx"


def test_of_several_files_only_the_usual_one_is_taken(folder):
    for name in ("model_fp16.onnx", "._model.onnx"):
        (folder / name).touch()
    assert resolve(folder).onnx == folder / "model.onnx"
    (folder / "model.onnx").rename(folder / "model_q4.onnx")
    with pytest.raises(ClikartError, match=r"several ONNX files: model_fp16.onnx, model_q4.onnx\."):
        resolve(folder)


def test_end_tokens_come_from_the_generation_config_first(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": 0}}')
    assert resolve(folder).eos_token_ids == (5, 7, 0)
    (folder / "generation_config.json").unlink()
    assert resolve(folder).eos_token_ids == (0,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"a": 1,}', "config.json is not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"sliding_window": "24"}', "sliding_window must be a whole number"),
        ("config.json", '{"text_config": {"n_positions": "9"}}', "n_positions must be a whole"),
        ("config.json", '{"text_config": 5}', "text_config must be an object"),
        ("config.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "must be token ids"),
        ("tokenizer.json", "{}", "Cannot load the tokenizer"),
    ],
)
def test_a_broken_side_file_is_named(folder, tmp_path, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(ClikartError, match=message):
        resolve(folder).save_tokenizer(tmp_path / "tokenizer")


def test_what_is_no_model_is_refused_without_asking_the_hub(folder, tmp_path, monkeypatch):
    monkeypatch.delattr("clikart_builder.sources.find._download")
    for model, message in [
        ("", "No model was given"),
        ("missing.onnx", "does not exist"),
        ("./missing", "does not exist"),
        (tmp_path, r"holds no \.onnx file"),
        (folder / "model.safetensors", "Name its folder"),
    ]:
        with pytest.raises(ClikartError, match=message):
            resolve(model)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as the repository team/tiny, and returns where downloads go."""
    snapshot = tmp_path / "snapshot"

    def snapshot_download(repo, *, revision, allow_patterns, ignore_patterns):
        if (repo, revision) not in (("team/tiny", None), ("team/tiny", "v1")):
            raise OSError("404 Client Error\nand a page of advice")
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            allowed, ignored = (
                any(fnmatch(name, p) for p in patterns)
                for patterns in (allow_patterns, ignore_patterns)
            )
            if allowed and not ignored:
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return snapshot


def test_the_hub_gives_one_copy_of_the_weights(folder, hub):
    (folder / "original").mkdir()
    for name in ("original/model.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).touch()
    (folder / "code.py").touch()
    assert resolve("team/tiny@v1").name == "team/tiny@v1"
    large = {p.name for p in hub.rglob("*") if p.suffix not in (".json", ".jinja")}
    assert large == {"model.safetensors"}


def test_a_repository_with_only_onnx_is_used_as_it_is(folder, hub):
    into_onnx_subfolder(folder)
    (folder / "onnx/model_q4.onnx").touch()
    source = resolve("team/tiny")
    assert {p.name for p in source.onnx.parent.iterdir()} == {"model.onnx", "model.onnx.data"}
    assert source.config == json.loads((folder / "config.json").read_text())


def test_a_repository_that_cannot_be_used_gets_one_line(folder, hub):
    with pytest.raises(ClikartError, match=r"team/tony is not a file.*404 Client Error\. Check"):
        resolve("team/tony")
    for path in list(folder.glob("model.*")):
        path.unlink()
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(ClikartError, match="--trust-remote-code"):
        resolve("team/tiny")
    assert not (hub / "pytorch_model.bin").exists()
