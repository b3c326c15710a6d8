"""Building engines with a real TensorRT. The RTX edition does that without a GPU."""

import json
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt import stages
from bnnrt.converters.convert import Options
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.core.interface import Backend
from bnnrt.core.layers import Op
from bnnrt.models import EXAMPLE
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.runtimes import cuda, trial
from bnnrt.runtimes.engine import ShapeOfValuesError
from bnnrt.runtimes.ort import CpuModel
from bnnrt.runtimes.tensorrt import engine_dtype, numpy_dtype, tensorrt
from support.networks import Net, tower, uint8_classifier

rtx = pytest.mark.skipif(
    bool(find_spec("tensorrt")) or not find_spec("tensorrt_rtx"), reason="needs tensorrt_rtx as the builder"
)


@rtx
def test_two_engines_in_one_process(cli, tmp_path):
    plugins = {"--merge": ["FusedLayers"], "--no-merge": ["BinaryConv", "BinaryFC", "DirectConv"]}
    for flag, expected in plugins.items():
        cli("build", EXAMPLE, "-o", "digits.plan", "--arch", "sm_89", "--batch", "1:8:64", flag)
        engine, manifest = (
            (tmp_path / "digits.plan").read_bytes(),
            json.loads((tmp_path / "digits.plan.json").read_text()),
        )
        assert bnnrt.library_path().read_bytes() in engine
        assert manifest["plugins"] == expected
        assert manifest["profiles"] == [{"image": [1, 8, 64]}]
        assert manifest["inputs"] == [{"name": "image", "dtype": "float32", "shape": [-1, 1, 28, 28]}]
        assert (manifest["architectures"], manifest["engine_bytes"]) == (["sm_89"], len(engine))


@rtx
@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("cannot build for sm_90", ["--arch", "sm_90"]),
        ("MIN <= OPT <= MAX", ["--arch", "sm_89", "--batch", "8:4:16"]),
        ("past this model's limit", ["--arch", "sm_89", "--batch", "1:1:999999999"]),
        ("needs \\d+ MiB of workspace", ["--arch", "sm_89", "--batch", "1:1:9999", "--workspace", "1"]),
        ("inputs with a batch are", ["--arch", "sm_89", "--batch", "picture=1:2:3"]),
        ("not from 0 to 5", ["--arch", "sm_89", "--optimization-level", "9"]),
        ("cannot build version-compatible", ["--arch", "sm_89", "--version-compatible"]),
    ],
)
def test_what_cannot_be_built_is_refused(cli, cause, options):
    cli.refuses(cause, "build", EXAMPLE, "-o", "digits.plan", *options)


def two_inputs(second_axis):
    net = Net(8)
    model = net.model(net.MatMul(net.sign(net.x), net.signs(8, 2)))
    model.graph.input.add().CopyFrom(model.graph.input[0])
    model.graph.output.add().CopyFrom(model.graph.input[0])
    model.graph.input[1].name, model.graph.output[1].name = "a=b, c", "z"
    for value in (model.graph.input[1], model.graph.output[1]):
        value.type.tensor_type.shape.dim[0].dim_param = second_axis
    model.graph.node.append(onnx.helper.make_node("Relu", ["a=b, c"], ["z"]))
    return model


@rtx
def test_batches_by_input_from_python(tmp_path, caplog):
    with pytest.raises(bnnrt.BnnrtError, match="is not one size"):
        bnnrt.build(two_inputs("M"), tmp_path / "two.plan", arch="sm_89", batch="1:2:4")
    batch = [{"x": np.array([1, 2, 4]), "a=b, c": np.int64(3)}]
    bnnrt.build(two_inputs("M"), tmp_path / "two.plan", arch="sm_89", batch=batch)
    assert bnnrt.inspect(tmp_path / "two.plan")["profiles"] == [{"x": (1, 2, 4), "a=b, c": (3, 3, 3)}]
    assert not caplog.text
    bnnrt.build(two_inputs("N"), tmp_path / "two.plan", arch="sm_89", batch={"x": (1, 8, 64), "a=b, c": (1, 8, 32)})
    assert "share the axis 'N'" in caplog.text


@rtx
@pytest.mark.parametrize("batch", ["N", 300])
def test_verify_builds_engines_that_take_its_rows(monkeypatch, batch):
    """The real builder makes them, and the CPU runs in their place. A sample has five rows in the inner tensors."""
    net, portable = Net(5, 8, batch=batch), {}
    y = net.MatMul(net.sign(net.Reshape(net.x, [-1, 8])), net.signs(8, 3))
    source = net.model(net.Reshape(y, [-1, 5, 3]))
    with_code = stages.with_code

    def remember(model, codegen):
        portable[len(model.graph.inputs)] = CpuModel(model)
        return with_code(model, codegen)

    def run_on_the_cpu(engine, manifest):
        def run_whole(feeds):
            assert all(least <= len(feeds[name]) <= most for name, (least, _, most) in manifest.profiles[0].items())
            return portable[len(feeds)].run_whole(feeds)

        return SimpleNamespace(run_whole=run_whole)

    monkeypatch.setattr(stages, "with_code", remember)
    monkeypatch.setattr(stages, "EngineModel", run_on_the_cpu)
    converted, codegen = read(bnnrt.convert(source, verify=False).model), stages.Codegen(["sm_89"])
    verifier = stages._verifier(read(source), converted, Options(), Backend.TENSORRT, codegen)
    assert verifier.run({"x": net.inputs(307)}, None).matching_rows == 307


@rtx
def test_several_profiles_for_several_inputs_with_a_separate_library(cli, tmp_path):
    onnx.save(two_inputs("M"), tmp_path / "two.onnx")
    profiles = ["--batch", "1:2:4", "--batch", "x=5:8:16,a=b, c=3"]
    options = ["--plugin-library", "separate", "--workspace", 64, "--optimization-level", 1]
    cli("build", "two.onnx", "-o", "two.plan", "--arch", "sm_89", *profiles, *options)
    facts = json.loads(cli("inspect", "two.plan", "--json"))
    assert facts["profiles"] == [{"x": [1, 2, 4], "a=b, c": [1, 2, 4]}, {"x": [5, 8, 16], "a=b, c": [3, 3, 3]}]
    assert "libbnnrt.so, loaded first" in cli("inspect", "two.plan")
    engine = (tmp_path / "two.plan").read_bytes()
    assert bnnrt.library_path().read_bytes() not in engine
    cli.refuses("TensorRT-RTX", "deploy", "two.plan", "--triton", "repository")
    cli.refuses("is a TensorRT engine, not ONNX", "build", "two.plan", "-o", "again.plan")
    (tmp_path / "two.plan").write_bytes(engine[:-1])
    cli.refuses("damaged or truncated", "inspect", "two.plan")
    (tmp_path / "two.plan.json").unlink()
    cli.refuses("writes it beside the engine", "inspect", "two.plan")


@rtx
def test_tensorrts_own_error_names_the_node(cli, tmp_path):
    net = Net(3, 3)
    onnx.save(net.model(net.Det(net.MatMul(net.sign(net.x), net.signs(3, 3)), name="awkward")), tmp_path / "det.onnx")
    cli.refuses(
        "TensorRT cannot read Det 'awkward': unsupported node", "build", "det.onnx", "-o", "det.plan", "--arch", "sm_89"
    )


@rtx
@pytest.mark.parametrize("name", ["double", "float", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"])
def test_we_know_what_the_parser_makes_of_each_type(name):
    trt, logger = tensorrt()
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({name}[N, 4] x) => ({name}[N, 4] y) {{ y = Identity(x) }}'
    model, builder = onnx.parser.parse_model(text), trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    expected = engine_dtype(read(model).graph.inputs[0].dtype.numpy())
    assert numpy_dtype(network.get_input(0).dtype) == numpy_dtype(network.get_output(0).dtype) == expected


@rtx
def test_tensorrts_own_plugins_are_registered(monkeypatch):
    module, calls = tensorrt().module, []
    monkeypatch.setattr(module, "init_libnvinfer_plugins", lambda *given: calls.append(given) or True)
    logger = tensorrt.__wrapped__().logger
    assert calls == [(logger, "")]


def with_a_host_node():
    net = Net(8)
    return net.model(net.Sin(net.MatMul(net.sign(net.x), net.signs(8, 3)), name="y"))


@rtx
def test_build_says_where_it_cannot_run_the_engine(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "has_gpu", lambda: False)
    onnx.save(with_a_host_node(), "model.onnx")
    assert "not run: this machine has no GPU" in cli("build", "model.onnx", "-o", "e.plan", "--arch", "sm_89")
    assert "trial" not in json.loads((tmp_path / "e.plan.json").read_text())


def fail(error):
    raise error


@rtx
@pytest.mark.parametrize(
    ("status", "message", "change", "dtype"),
    [
        (0, "24 of 24 rows match the cpu backend", lambda y: y + 1e-6, "f4"),
        (0, "21 of 24 rows match the cpu backend", lambda y: y + (np.arange(8) == 2)[:, None], "f4"),
        (0, "not run: by its values", lambda y: fail(ShapeOfValuesError("by its values")), "f4"),
        (1, "does not run: no way", lambda y: fail(bnnrt.BnnrtError("no way")), "f4"),
        (1, "the shape [8, 2], not [8, 3]", lambda y: y[:, :2], "f4"),
        (1, "'y:0' as float16, not float32", lambda y: y, "f2"),
    ],
)
def test_the_trial_of_an_engine_with_host_nodes(cli, monkeypatch, tmp_path, status, message, change, dtype):
    """The real builder makes it, and the CPU runs in its place."""
    onnx.save(source := with_a_host_node(), "model.onnx")
    cpu = bnnrt.load(source, "cpu")
    stand_in = SimpleNamespace(
        inputs=cpu.inputs,
        outputs=cpu.outputs,
        dtypes={"x": np.dtype("f4"), "y:0": np.dtype(dtype)},
        run_whole=lambda feeds: {"y:0": change(cpu(feeds))},
    )
    monkeypatch.setattr(cuda, "gpu", lambda: SimpleNamespace(arch="sm_89"))
    monkeypatch.setattr(trial, "EngineModel", lambda *_: stand_in)
    found, output, error = cli.attempt("build", "model.onnx", "-o", "e.plan")
    assert (found, message in output + error) == (status, True), output + error
    assert len(list(tmp_path.glob("e.plan*"))) == (0 if status else 2)


@rtx
def test_a_corpus_model_builds(corpus_case, tmp_path, monkeypatch):
    """TensorRT does not look into a program, so one kernel for each layer will do."""
    monkeypatch.setattr(tiles, "choose", lambda *given, choose=tiles.choose: choose(*given)[:1])
    converted = bnnrt.convert(corpus_case / "model.onnx", verify=False).model
    manifest = bnnrt.build(converted, tmp_path / "model.plan", arch="sm_89")
    assert manifest.engine_bytes == (tmp_path / "model.plan").stat().st_size
    assert manifest.inputs[0]["shape"][0] == -1


@rtx
def test_an_engine_takes_uint8_although_no_plugin_can(tmp_path, capfd):
    compiled = bnnrt.compile(uint8_classifier(), arch="sm_89")
    manifest = bnnrt.build(compiled, tmp_path / "model.plan", arch="sm_89")
    assert manifest.inputs == [{"name": "x", "dtype": "uint8", "shape": [-1, 12, 16, 3]}]
    assert (manifest.host_ops, manifest.program_version, manifest.manifest_version) == ({}, 1, 1)

    trt, logger = tensorrt()  # as NVIDIA's tools would read it
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert not trt.OnnxParser(network, logger).parse(compiled.SerializeToString())
    assert "make the engine with `bnnrt build`" in capfd.readouterr().err


@rtx
def test_a_winograd_tower_builds(tmp_path):
    net, y = tower()
    assert len(bnnrt.build(net.model(y), tmp_path / "model.plan", arch="sm_89", winograd="always").forms) == 3


@pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="needs tensorrt_lean")
def test_the_lean_runtime_finds_every_creator():
    """In a process of its own, since two editions of TensorRT cannot share one."""
    script = """
import sys, tensorrt_lean as trt
registry = trt.get_plugin_registry()
assert registry.load_library(sys.argv[1])
for creator in registry.all_creators:
    found = registry.get_creator(creator.name, "1", "bnnrt")
    print(*([found.name, *(field.name for field in found.field_names)] if found else []))
"""
    listed = subprocess.run(
        [sys.executable, "-c", script, bnnrt.library_path()], check=True, capture_output=True, text=True
    )
    assert set(listed.stdout.splitlines()) - {""} == {f"{op} program" for op in (*Op, nodes.FUSED_LAYERS)}


@pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="needs tensorrt_lean")
def test_a_host_that_only_opens_the_loader_gets_the_plugins():
    script = """
import ctypes, sys, tensorrt_lean as trt
def found(): return trt.get_plugin_registry().get_creator("FusedLayers", "1", "bnnrt") is not None
print(found(), bool(ctypes.CDLL(sys.argv[1])), found())
"""
    loader = bnnrt.library_path().with_name("libbnnrt_loader.so")
    done = subprocess.run([sys.executable, "-c", script, loader], check=True, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False True True\n", "")


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("tensorrt"), reason="needs the full TensorRT, which runs engines")
@pytest.mark.parametrize("library", ["embedded", "separate"])
def test_an_engine_gives_the_cpus_results_in_a_fresh_process(tmp_path, library):
    bnnrt.build(EXAMPLE, tmp_path / "digits.plan", batch=[(1, 8, 16), (17, 32, 64)], plugin_library=library)
    np.save(tmp_path / "x.npy", images := np.random.default_rng(0).integers(0, 2, (261, 1, 28, 28)))
    for command in (["run", "digits.plan", "--input", "x.npy", "-o", "y.npy"], ["verify", EXAMPLE, "digits.plan"]):
        subprocess.run([sys.executable, "-m", "bnnrt", *command], check=True, cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), bnnrt.load(EXAMPLE, "cpu")(images))
