import subprocess
import sys
from pathlib import Path

import pytest

from clikart_plugins.cuda import compiler, diskcache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKART_CACHE_DIR", str(tmp_path / "cache é"))
    return tmp_path / "cache é"


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_kernels_compile_once_for_each_variant_target_and_source(monkeypatch, tmp_path):
    calls = []

    def compile_source(source, architecture):
        calls.append(architecture)
        return compiler.Compiled(b"cubin %d" % len(calls), "", None)

    monkeypatch.setattr(compiler, "compile_source", compile_source)
    small, large = (compiler.Source(tmp_path / "a.cu", (f"SIZE={size}",)) for size in (64, 128))
    asked = [(small, 90), (large, 90), (small, 100), (small, 90)]
    found = [compiler.cached_cubin(*arguments) for arguments in asked]
    assert found == [b"cubin 1", b"cubin 2", b"cubin 3", b"cubin 1"]
    (tmp_path / "header.cuh").write_text("a later release")
    assert compiler.cached_cubin(small, 90) == b"cubin 4"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:20] + b"?" + b[21:]]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    diskcache.cached("recipe", lambda: b"the first result")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert diskcache.cached("recipe", lambda: b"the second") == b"the second"
    assert diskcache.cached("recipe", pytest.fail) == b"the second"


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file where the folder should be")
    assert diskcache.cached("recipe", lambda: b"result") == b"result"


def test_processes_that_race_see_only_whole_entries(folder):
    script = """
import sys
sys.path.insert(0, sys.argv[2])
from clikart_plugins.cuda import diskcache
for _ in range(200):
    diskcache.write("name", sys.argv[1].encode() * 200_000)
    assert diskcache.read("name") in (b"a" * 200_000, b"b" * 200_000)
"""
    root = str(Path(diskcache.__file__).parents[2])
    racers = [subprocess.Popen([sys.executable, "-c", script, letter, root]) for letter in "ab"]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert len(entries(folder)) == 1
