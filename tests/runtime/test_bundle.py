"""Bundles on disk: whatever goes wrong, nothing is lost and nothing damaged is used."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from clikart_trt import ClikartError
from clikart_trt.bundle import Bundle, BundleWriter, atomic
from clikart_trt.bundle.formats import read_manifest
from clikart_trt.bundle.manifest import Artifact
from clikart_trt.bundle.program import Program

VERSION_1 = Path(__file__).parent / "fixtures" / "manifest-v1.json"
GRAPH, WEIGHTS = "cpu/model.onnx", "cpu/model.onnx.data"


def manifest():
    artifact = Artifact(
        program=Program((), (), (GRAPH,)), dtype="float32", attention_dtype="float32"
    )
    saved = read_manifest(VERSION_1.read_bytes())
    return replace(saved, artifacts={"onnxruntime": artifact}, tokenizer=None)


def fill(writer, weights):
    (writer.folder / "cpu").mkdir()
    (writer.folder / GRAPH).write_text("graph")
    (writer.folder / WEIGHTS).write_text(weights)
    return writer.seal(manifest())


def write(target, weights="old"):
    with BundleWriter(target) as writer:
        return fill(writer, weights)


def weights_of(target):
    return Bundle.open(target).file(WEIGHTS).read_text()


def edit_manifest(target, change):
    data = json.loads((target / "manifest.json").read_text())
    change(data)
    (target / "manifest.json").write_text(json.dumps(data))


@pytest.fixture
def target(tmp_path):
    return write(tmp_path / "mon modèle [1]").path


@pytest.fixture(params=["exchange", "two renames"])
def either_swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(atomic, "_exchange", lambda first, second: False)


def test_a_version_1_manifest_opens():
    saved = read_manifest(VERSION_1.read_bytes())
    assert (saved.layout, saved.limits.max_seq_len, saved.kv[0].batch) == ("paged", 128, 4)
    assert [layer.window for layer in saved.layers] == [24, None]
    assert saved.signature.having("key")[0].dims == ("batch", 2, "past", 32)
    assert saved.profiles[1].inputs["input_ids"].max == (4,)
    assert read_manifest(saved.to_json()) == saved


@pytest.mark.usefixtures("either_swap")
def test_a_rebuild_replaces_the_bundle_and_leaves_nothing_beside_it(target):
    assert write(target, "new").path == target
    assert weights_of(target) == "new"
    assert list(target.parent.iterdir()) == [target]


def test_a_failed_build_leaves_the_old_bundle(target):
    with pytest.raises(KeyboardInterrupt), BundleWriter(target) as writer:
        fill(writer, "new")
        raise KeyboardInterrupt
    assert weights_of(target) == "old"
    assert list(target.parent.iterdir()) == [target]


def test_a_full_disk_is_named_and_leaves_the_old_bundle(target, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(ClikartError, match=r"unchanged.*No space left.*free some space"):
        write(target, "new")
    assert weights_of(target) == "old"


def test_a_killed_build_leaves_the_old_bundle_and_the_next_one_tidies_up(target):
    script = (
        "import os, sys; from clikart_trt.bundle import BundleWriter\n"
        "with BundleWriter(sys.argv[1]) as writer:\n"
        "    (writer.folder / 'half').write_text('x'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, target]).returncode == -signal.SIGKILL
    assert weights_of(target) == "old"
    assert len(list(target.parent.iterdir())) == 2
    write(target, "new")
    assert list(target.parent.iterdir()) == [target]


def test_a_kill_between_two_renames_is_undone_by_the_next_build(target):
    stage = target.with_name(f".{target.name}.clikart-staging-x")
    stage.mkdir()
    target.rename(stage / "old")
    with pytest.raises(RuntimeError), BundleWriter(target):
        raise RuntimeError
    assert weights_of(target) == "old"


@pytest.mark.usefixtures("either_swap")
def test_two_builds_at_once_do_not_disturb_each_other(target):
    with BundleWriter(target) as slow:
        write(target, "quick")
        fill(slow, "slow")
    assert weights_of(target) == "slow"


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"files": {}}')
    with pytest.raises(ClikartError, match="not a bundle"):
        write(tmp_path)
    assert (tmp_path / name).exists()


def test_a_file_and_the_working_folder_are_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ClikartError, match="working folder"):
        write(".")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ClikartError, match="is a file"):
        write("file")


def test_a_users_file_in_a_bundle_is_kept_even_if_it_comes_during_the_build(target):
    with pytest.raises(ClikartError, match=r"cpu/notes\.txt"), BundleWriter(target) as writer:
        fill(writer, "new")
        (target / "cpu/notes.txt").write_text("mine")
    assert (target / "cpu/notes.txt").exists()
    assert weights_of(target) == "old"


def test_a_link_to_a_bundle_stays_a_link(target):
    link = target.with_name("current")
    link.symlink_to(target)
    write(link, "new")
    assert link.is_symlink()
    assert weights_of(target) == "new"


@pytest.mark.parametrize(
    ("content", "fault"), [(None, "is missing"), ("o", "has 1 bytes"), ("odd", "hash")]
)
def test_a_damaged_file_is_refused_by_name_and_can_be_rebuilt(target, content, fault):
    (target / WEIGHTS).unlink()
    if content:
        (target / WEIGHTS).write_text(content)
    with pytest.raises(ClikartError, match=f"{WEIGHTS}.*{fault}.*clikart-trt build .* -o '"):
        Bundle.open(target).file(GRAPH)
    write(target, "new")
    assert weights_of(target) == "new"


@pytest.mark.parametrize("path", ["../secret", "/etc/hostname", "cpu/../../x", "..\\x", "C:x"])
def test_no_path_leads_outside_the_bundle(target, path):
    edit_manifest(target, lambda data: data["files"].update({path: data["files"][GRAPH]}))
    with pytest.raises(ClikartError, match="outside the bundle"):
        Bundle.open(target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format_version=3), "version is 3.*Upgrade"),
        (lambda data: data.update(tokenizer="../x"), "outside the bundle"),
        (lambda data: data.update(layout="ring"), "layout: Input should be 'paged'"),
        (lambda data: data.pop("limits"), "limits: Field required"),
        (lambda data: data["files"].pop(GRAPH), "no size and hash"),
        (
            lambda data: data["ops"][1].update(heads="4"),
            r"ops.1.heads: Input should be a valid integer",
        ),
        (lambda data: data["ops"][0].update(dilation=2), "dilation: Unexpected"),
    ],
)
def test_a_wrong_manifest_is_refused_with_the_cause(target, change, message):
    edit_manifest(target, change)
    with pytest.raises(ClikartError, match=f"manifest.json.*{message}"):
        Bundle.open(target)


def test_what_is_not_a_bundle_does_not_open(target):
    (target / "manifest.json").write_text('{"format_ver')
    with pytest.raises(ClikartError, match="not valid JSON"):
        Bundle.open(target)
    with pytest.raises(ClikartError, match=r"has no manifest\.json"):
        Bundle.open(target / "cpu")
    shutil.rmtree(target)
    with pytest.raises(ClikartError, match="no such folder"):
        Bundle.open(target)
