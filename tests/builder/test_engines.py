"""Plans: really built by TensorRT-RTX, and on the test double for what only full TensorRT does."""

import errno
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import onnx
import pytest

from clikart_builder.layouts.profiles import make_profiles
from clikart_builder.targets.plans import backends_for_host, build_plans
from clikart_plugins.cuda import diskcache
from clikart_trt import ClikartError
from clikart_trt.backends import host
from clikart_trt.bundle.signature import Signature
from clikart_trt.specs import Profile
from tests.builder.test_forms import built
from tests.support import double, forms, toy
from tests.support.double import builder as double_builder

PROFILE = Profile("prefill", {"tokens": (1, 2, 8)}, {})
SLICE = """
g (float[tokens] x, int64[1] count) => (float[n] y) <int64[1] zero = {0}> {
    y = Slice(x, zero, count)
}"""
RELU = "g (float[tokens] x) => (float[tokens] y) { y = Relu(x) }"


def plans(folder, graphs, backend=host.RTX, profiles=(PROFILE,), **options):
    return build_plans(graphs, profiles, backend, folder, **options)


def graph(folder, text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23, "x": 1]> {text}')
    onnx.save(model, folder / f"{model.graph.name}.onnx")
    return [folder / f"{model.graph.name}.onnx"]


@pytest.mark.rtx
class TestRealRtx:
    def test_pieces_with_external_weights_become_plans(self, tmp_path):
        folder = tmp_path / "modèle à tester"
        folder.mkdir()
        _, profiles = make_profiles([toy.KV], "paged", Signature.plain(toy.VOCAB), toy.LAYERS)
        done = []
        graphs = toy.write_graphs(folder)
        files = plans(folder, graphs, profiles=profiles, on_plan=done.append)
        assert files == [f"tensorrt-rtx/00{index}.plan" for index in range(3)]
        assert len(done) == 3
        assert toy.WEIGHTS["tokens"].tobytes() in (folder / files[0]).read_bytes()

    def test_many_pieces_build_side_by_side(self, tmp_path):
        files = plans(tmp_path, graph(tmp_path, RELU) * 16)
        assert len({(tmp_path / name).stat().st_size for name in files}) == 1
        assert len(files) == 16

    def test_an_unknown_operator_is_named(self, tmp_path):
        text = "g (float[tokens] x) => (float[tokens] y) { [odd] y = x.Frobnicate(x) }"
        with pytest.raises(ClikartError, match="could not read the graph: at its Frobnicate node"):
            plans(tmp_path, graph(tmp_path, text))

    def test_a_failed_build_gives_tensorrts_reason_and_prints_nothing(self, tmp_path, capfd):
        text = "g (float[tokens] x) => (float[5] y) <int64[1] to = {5}> { y = Reshape(x, to) }"
        with pytest.raises(ClikartError, match=r"could not build the engine: .*reshape") as raised:
            plans(tmp_path, graph(tmp_path, text))
        assert "Error Code" not in str(raised.value)
        assert "\n" not in str(raised.value)
        assert capfd.readouterr() == ("", "")

    def test_a_dimension_with_no_range_is_named(self, tmp_path):
        with pytest.raises(ClikartError, match=r"Axis 0 of the input x is dynamic \(other\)"):
            plans(tmp_path, graph(tmp_path, RELU.replace("tokens", "other")))

    @pytest.mark.parametrize(
        ("values", "cause"),
        [
            ({}, "values of the input count.*--shape-value count=MIN:OPT:MAX"),
            ({"count": (3, 2, 1)}, "count must satisfy min <= opt <= max"),
            ({"count": (1, 2)}, "no range for count"),
            ({"count": ([1, 1], [2, 2], [3, 3])}, "no range for count"),
        ],
    )
    def test_a_shape_input_needs_a_range(self, tmp_path, values, cause):
        with pytest.raises(ClikartError, match=cause):
            plans(tmp_path, graph(tmp_path, SLICE), shape_values=values)

    def test_a_shape_input_takes_the_users_range_or_the_profiles(self, tmp_path):
        graphs = graph(tmp_path, SLICE)
        assert plans(tmp_path, graphs, shape_values={"count": (1, 2, [8])})
        known = Profile("prefill", PROFILE.dims, {}, {"count": (1, 2, 8)})
        assert plans(tmp_path, graphs, profiles=[known]) == ["tensorrt-rtx/model.plan"]

    def test_a_full_disk_is_reported_as_such(self, tmp_path, monkeypatch):
        class Full(io.BytesIO):
            def write(self, data):
                raise OSError(errno.ENOSPC, "No space left on device")

        graphs = graph(tmp_path, RELU)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
            patch.setattr(Path, "open", lambda path, mode: Full())
            plans(tmp_path, graphs)

    def test_the_plugin_is_never_registered(self, tmp_path):
        """Were it registered, the parser would abort the process instead."""
        _, profiles = make_profiles([toy.KV], "paged", Signature.plain(toy.VOCAB), toy.LAYERS)
        with pytest.raises(ClikartError, match="KVCacheAttention"):
            plans(tmp_path, toy.write_graphs(tmp_path, piecewise=False), profiles=profiles)


class TestOnTheDouble:
    @pytest.fixture(autouse=True)
    def on_double(self, monkeypatch, tmp_path):
        double.install(monkeypatch)
        monkeypatch.setenv("CLIKART_CACHE_DIR", str(tmp_path / "cache"))

    @staticmethod
    def timed_graphs():
        return json.loads(diskcache.read(f"timings-{double.VERSION}-{double.GPU}"))

    def test_a_plan_is_tied_to_the_gpu_and_has_no_tf32(self, tmp_path):
        bundle = built(
            forms.decoder(tmp_path, forms.standard_with_past), tmp_path, backend="tensorrt"
        )
        artifact = bundle.manifest.artifacts[host.TENSORRT]
        assert (artifact.gpu, artifact.tensorrt_version) == ("sm_89", double.VERSION)
        assert not double_builder.read_plan(bundle.file(artifact.files[0]).read_bytes()).flags

    def test_timings_outlast_a_build_and_a_corrupt_entry(self, tmp_path):
        for name in "ab":
            plans(tmp_path, graph(tmp_path, name + RELU), host.TENSORRT)
        assert self.timed_graphs() == ["ag", "bg"]
        (entry,) = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
        entry.write_bytes(entry.read_bytes()[:-3])
        plans(tmp_path, graph(tmp_path, "c" + RELU), host.TENSORRT)
        assert self.timed_graphs() == ["cg"]

    def test_two_builds_at_once_keep_both_timings(self, tmp_path, monkeypatch):
        both_started = Barrier(2)
        real = double_builder.Builder.build_serialized_network_to_stream

        def overlapping(builder, network, *arguments):
            both_started.wait(30)
            if network._model.graph.name == "bg":
                first.result()
            return real(builder, network, *arguments)

        def build(name):
            return plans(tmp_path / name, graph(tmp_path, name + RELU), host.TENSORRT)

        monkeypatch.setattr(double_builder.Builder, real.__name__, overlapping)
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(build, "a")
            build("b")
        assert self.timed_graphs() == ["ag", "bg"]


@pytest.mark.parametrize(
    ("asked", "sm", "installed", "outcome"),
    [
        ("auto", None, [host.RTX], [host.RTX, host.CPU]),
        ("auto", None, [host.TENSORRT], [host.CPU]),
        ("auto", 89, [host.TENSORRT, host.RTX], [host.TENSORRT]),
        ("auto", 89, [host.RTX], [host.RTX]),
        ("auto", 90, [host.RTX], r"(?s)sm_90.*pip install 'tensorrt>.*--backend onnxruntime"),
        ("auto", 90, [], r"tensorrt is not installed.*pip install 'tensorrt>"),
        ("tensorrt-rtx", 90, [host.RTX], [host.RTX]),
        ("tensorrt-rtx,onnxruntime", 89, [host.RTX], [host.RTX, host.CPU]),
        ("tensorrt-rtx", None, [], r"pip install 'tensorrt-rtx"),
        ("tensorrt", None, [host.TENSORRT], "needs an NVIDIA GPU.*tensorrt-rtx builds without"),
        ("trt", None, [], "no backend 'trt'"),
    ],
)
def test_backends_for_host(monkeypatch, asked, sm, installed, outcome):
    double.pretend_host(monkeypatch, sm, installed)
    if isinstance(outcome, list):
        assert backends_for_host(asked) == outcome
    else:
        with pytest.raises(ClikartError, match=outcome):
            backends_for_host(asked)
