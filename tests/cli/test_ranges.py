"""`--shape` with a range, through the stages that need no GPU."""

import contextlib
import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt import compiler, sizing, stages
from bnnrt.converters.convert import Options
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.core.interface import Backend
from bnnrt.runtimes import trial
from bnnrt.runtimes.manifest import read_manifest
from bnnrt.runtimes.ort import CpuModel
from support.networks import Net, assert_matches, float_3x3
from support.sized_networks import encoder, upscaler, with_host_nodes

rtx = pytest.mark.skipif(
    bool(find_spec("tensorrt")) or not find_spec("tensorrt_rtx"), reason="needs tensorrt_rtx as the builder"
)
RANGES = {"height": (6, 12, 40), "width": (8, 20, 64)}
OPTIONS = ["--shape", "height=6:12:40", "--shape", "width=8:20:64"]
SIZES = [
    {"input": "x", "axis": 2, "name": "height", "range": [6, 12, 40]},
    {"input": "x", "axis": 3, "name": "width", "range": [8, 20, 64]},
]


@pytest.fixture(scope="module")
def converted():
    return bnnrt.convert(upscaler(), verify=False).model


@pytest.fixture
def files(cli, converted):
    onnx.save(upscaler(), "source.onnx")
    onnx.save(converted, "any.onnx")


@pytest.fixture
def usuals(monkeypatch):
    """What the compiler is told, in place of its work."""
    told = []
    monkeypatch.setattr(compiler, "add_gpu_code", lambda *_, usual: told.append(usual))
    return told


@pytest.mark.parametrize("options", [OPTIONS, ["--shape", "x=3x6:12:40x8:20:64"], ["--shape", "x=1,3,6:12:40,8:20:64"]])
@pytest.mark.parametrize("model", ["source.onnx", "any.onnx"])
def test_a_range_is_recorded_and_its_axis_still_varies(cli, files, model, options):
    cli("convert", model, "-o", "ranged.onnx", *options)
    assert bnnrt.inspect("ranged.onnx")["sizes"] == SIZES
    assert "x height 6:12:40; x width 8:20:64" in cli("inspect", "ranged.onnx")
    assert bnnrt.load("ranged.onnx", "cpu")(np.zeros((1, 3, 50, 3))).shape == (1, 3, 96, 2)


@pytest.mark.parametrize("shapes", [RANGES, {"x": (3, *RANGES.values())}, {k: np.array(v) for k, v in RANGES.items()}])
def test_ranges_from_python(shapes):
    assert bnnrt.inspect(bnnrt.convert(upscaler(), shapes=shapes, verify=False).model)["sizes"] == SIZES


def test_one_axis_may_be_fixed_and_a_later_range_wins():
    model = bnnrt.convert(upscaler(), shapes={"x": (3, 9, (3, 4, 5))}, verify=False).model
    assert bnnrt.inspect(bnnrt.convert(model, shapes={"width": RANGES["width"]}).model)["sizes"] == SIZES[1:]


@pytest.mark.parametrize(
    ("model", "shape", "cause"),
    [
        ("source.onnx", "height=6:12", "is not NAME=SIZE"),
        ("source.onnx", "height=12:6:40", "12:6:40 of height must be LEAST:USUAL:LARGEST"),
        ("source.onnx", "height=0:6:40", "1 <= LEAST"),
        ("source.onnx", "height=6x12x40", "height is one axis"),
        ("source.onnx", "N=1:2:3", "batch.*--batch"),
        ("source.onnx", "x=1:2:3x3x8x8", "batch.*--batch"),
        ("source.onnx", "x=1:3:4x8x8", "axis 1 of input 'x' is 3"),
        ("source.onnx", "x=6:12:40", "has 4 axes"),
        ("any.onnx", "height=12:6:40", "must be LEAST:USUAL:LARGEST"),
        ("any.onnx", "height=12", r"only a source model's.*axis 2 \(height\)"),
        ("any.onnx", "depth=1:2:3", "'depth' names nothing that varies"),
        ("any.onnx", "x=4x6:12:40x8:20:64", "axis 1 of input 'x' is 3"),
    ],
)
def test_a_bad_range(cli, files, model, shape, cause):
    cli.refuses(cause, "convert", model, "-o", "out.onnx", "--shape", shape)


@pytest.mark.parametrize("shape", ["6:12:40", (6, 12), (6, 12.5, 40), [[[6]]]])
def test_a_bad_range_from_python(shape):
    with pytest.raises(bnnrt.BnnrtError, match="size"):
        bnnrt.convert(upscaler(), shapes={"height": shape})


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        (r"axis 3 \(width\).*no usual size.*--shape width=LEAST", OPTIONS[:2]),
        ("does not take the size x 3×2×20: BinaryConv 'valid'.*window", ["--shape", "height=1:2:9", *OPTIONS[2:]]),
        (r"axis 2 \(height\).*--tune.*--shape height=LEAST", ["--tune"]),
    ],
)
def test_what_cannot_be_compiled(cli, files, cause, options):
    cli.refuses(cause, "compile", "any.onnx", "-o", "out.onnx", "--arch", "sm_89", *options)


@pytest.mark.parametrize(("make", "row"), [(upscaler, (3, 12, 20)), (with_host_nodes, (3, 12, 20)), (encoder, (9, 64))])
def test_inferred_shapes_are_those_of_a_run(make, row):
    model = read(bnnrt.convert(make(), verify=False).model)
    shapes = sizing.Sized(model, {"x": row}).require_fit().shapes
    ours = (value for node in model.graph if nodes.is_portable(node) for value in (*node.inputs, *node.outputs))
    model.graph.outputs.extend({value for value in ours if value.producer()} - set(model.graph.outputs))
    found = CpuModel(model).run_whole({"x": np.zeros((2, *row), np.float32)})
    assert {name: y.shape[1:] for name, y in found.items()}.items() <= shapes.items()


def test_the_compiler_is_told_the_usual_size_or_a_guide(converted, usuals):
    for shapes in (RANGES, None):
        bnnrt.compile(converted, arch="sm_89", shapes=shapes)
    assert [(own.shapes["x"], own.specialised) for own in usuals] == [((3, 12, 20), True), ((3, 256, 256), False)]


def test_a_guide_that_the_model_does_not_take_is_no_error(usuals):
    net = Net("tokens", 32)
    table = net.Slice(net.rng.normal(size=(1, 20, 32)), [0], net.Gather(net.Shape(net.x), [1]), [1])
    bnnrt.compile(net.model(net.MatMul(net.sign(net.Add(net.x, table)), net.signs(32, 8))), arch="sm_89")
    assert usuals[0].shapes["x"] == (256, 32)


def test_a_usual_size_that_cannot_be_followed_is_only_a_guide(converted, usuals, caplog):
    model = onnx.ModelProto.FromString(converted.SerializeToString())
    model.graph.node.insert(0, onnx.helper.make_node("Opaque", ["x"], ["hidden"], domain="others"))
    model.graph.node[1].input[0] = "hidden"
    bnnrt.compile(model, arch="sm_89", shapes=RANGES)
    assert not usuals[0].specialised
    assert "no kernels of its own" in caplog.text


def test_a_fixed_copy_computes_the_same(converted):
    fixed, x = sizing.fixed(read(converted), {"x": (3, 7, 9)}), Net(3, 7, 9).inputs(2)
    assert not any(nodes.to_layer(node).varies for node in fixed.graph)
    np.testing.assert_array_equal(CpuModel(fixed)(x), bnnrt.load(converted, "cpu")(x), strict=True)


@pytest.mark.parametrize(("usual", "verified"), [((33, 35), True), ((1080, 1920), False)])
def test_verify_takes_the_usual_size_if_it_is_affordable(converted, monkeypatch, usual, verified):
    seen, run = set(), CpuModel.run
    monkeypatch.setattr(CpuModel, "run", lambda own, feeds: seen.add(feeds["x"].shape[2:]) or run(own, feeds))
    shapes = {axis: (5, size, 2000) for axis, size in zip(RANGES, usual, strict=True)}
    assert bnnrt.verify(upscaler(), converted, shapes=shapes, backend="cpu").passed
    assert (len(seen), usual in seen) == (2 + verified, verified)


@pytest.mark.parametrize(("make", "least"), [(upscaler, (3, 3, 3)), (with_host_nodes, (3, 1, 1)), (encoder, (1, 64))])
def test_verify_can_keep_to_an_engines_least_size(make, least):
    model = read(bnnrt.convert(make(), verify=False).model)
    verifier = stages._verifier(read(make()), model, Options(), Backend.CPU, stages.Codegen())
    verifier.probes, verifier.sizes = [], [{"x": least}]
    verification = verifier.run(None, None)
    assert (verification.failures, verification.matching_rows) == ([], 96)


def test_the_pieces_that_verify_compiles_have_the_usual_size_too(usuals, monkeypatch):
    def opened(model, backend, codegen):
        stages.with_code(model, codegen)
        assert {value.name for value in model.graph.inputs} <= usuals[-1].shapes.keys()
        return CpuModel(model)

    monkeypatch.setattr(stages, "opened", opened)
    model = read(bnnrt.convert(upscaler(), shapes=RANGES, verify=False).model)
    assert stages._verifier(read(upscaler()), model, Options(), Backend.NATIVE, stages.Codegen(["sm_89"])).run(
        None, None
    )
    assert [own.specialised for own in usuals] == [True, True]


def test_bench_says_which_size_it_timed(cli, files):
    bench = ["--backend", "cpu", "--seconds", 0]
    cli.refuses(r"axis 3 \(width\).*--shape width=SIZE", "bench", "any.onnx", *bench, "--shape", "height=9")
    assert "Batch 1 of x 3×12×20 on" in cli("bench", "source.onnx", *bench, *OPTIONS)
    cli("convert", "any.onnx", "-o", "ranged.onnx", *OPTIONS)
    found = json.loads(cli("bench", "ranged.onnx", *bench, "--shape", "height=99", "--layers", "--json"))
    assert found["sizes"] == {"x": [3, 99, 20]}
    assert "valid" in [layer["name"] for layer in found["layers"]]


@pytest.mark.parametrize(("rule", "op"), [("auto", "Conv"), ("always", "DirectConv"), ("f4x4", "DirectConv")])
def test_a_float_layer_that_varies_takes_no_form(usuals, rule, op):
    net = Net(8, "height", "width")
    source = net.model(float_3x3(net, net.Relu(float_3x3(net, net.Sin(net.x), 8, 8)), 8, 8))
    conversion = bnnrt.convert(source, winograd=rule)
    assert {(own.op, own.form, "varies" in own.winograd) for own in conversion.report.layers} == {(op, None, True)}
    net.shape = (8, 5, 6)
    assert_matches(source, bnnrt.compile(conversion.model, arch="sm_90", shapes=RANGES), net.inputs(2))
    if rule == "auto":
        with pytest.raises(bnnrt.BnnrtError, match="--winograd always comes too late"):
            bnnrt.compile(conversion.model, arch="sm_90", winograd="always")


def test_a_compiled_model_keeps_its_usual_size(cli, files, tmp_path):
    cli("compile", "any.onnx", "-o", "general.onnx", "--arch", "sm_89")
    assert bnnrt.inspect("general.onnx")["max_batch"] is None
    cli.refuses("usual size comes too late", "compile", "general.onnx", "-o", "out.onnx", "--arch", "sm_89", *OPTIONS)
    cli("compile", "any.onnx", "-o", "usual.onnx", "--arch", "sm_89", *OPTIONS)
    facts = json.loads(cli("inspect", "usual.onnx", "--json"))
    assert (facts["sizes"], facts["max_batch"] > 256, facts["workspace_bytes_per_sample"] > 0) == (SIZES, True, True)


@pytest.mark.parametrize(
    ("options", "full"), [([], True), (OPTIONS, True), (["--shape", "x=3x6:9:2000x6:9:2000"], False)]
)
def test_triton_takes_any_size_and_fewer_large_images(cli, files, tmp_path, options, full):
    pytest.importorskip("tritonclient")
    cli("deploy", "any.onnx", "--triton", "models", "--arch", "sm_89", *options)
    config = "".join((tmp_path / "models/any/config.pbtxt").read_text().split())
    assert config.count("dims:3dims:-1dims:-1") == 2
    assert ("dynamic_batching" in config, "max_batch_size:256" in config) == (True, full)


def test_triton_takes_a_late_range_and_none_that_the_model_cannot_run(cli, files, tmp_path):
    pytest.importorskip("tritonclient")
    cli("compile", "any.onnx", "-o", "general.onnx", "--arch", "sm_89")
    deploy = ["deploy", "general.onnx", "--triton", "models", "--shape"]
    cli.refuses("does not take the size x 3×99999×99999.*1 GiB", *deploy, "x=3x6:9:99999x6:9:99999")
    cli.refuses("does not take the size x 3×2×6", *deploy, "x=3x2:9:20x6:9:20")
    cli.refuses("does not take the size x 3×2×6", "deploy", "any.onnx", "--cpu", *deploy[2:], "x=3x2:9:20x6:9:20")
    cli(*deploy, "x=3x6:9:2000x6:9:2000")
    assert "max_batch_size:256" not in "".join((tmp_path / "models/general/config.pbtxt").read_text().split())


@rtx
@pytest.mark.parametrize("model", ["source.onnx", "any.onnx", "general.onnx"])
def test_an_engine_has_the_ranges_in_every_profile(cli, files, tmp_path, model):
    cli("compile", "any.onnx", "-o", "general.onnx", "--arch", "sm_89")
    build = ["build", model, "-o", "any.plan", "--arch", "sm_89"]
    cli.refuses(r"axis 2 \(height\) of input 'x' varies.*--shape height=LEAST:USUAL:LARGEST", *build)
    cli(*build, *OPTIONS, "--batch", "1:2:4", "--batch", "5:8:16")
    facts = json.loads(cli("inspect", "any.plan", "--json"))
    assert (facts["manifest_version"], facts["program_version"], facts["sizes"]) == (2, 2, SIZES)
    assert facts["profiles"] == [{"x": [1, 2, 4]}, {"x": [5, 8, 16]}]
    assert facts["outputs"][0]["shape"] == [-1, 3, -1, -1]
    tried = [feeds["x"].shape for feeds in trial._samples(read_manifest(tmp_path / "any.plan.json"))]
    assert tried == [shape for rows in (4, 8) for shape in (*[(rows, 3, 12, 20)] * 3, (rows, 3, 6, 8))]
    (tmp_path / "any.plan.json").write_text((tmp_path / "any.plan.json").read_text().replace('"axis": 3', '"axis": 4'))
    cli.refuses("is damaged", "inspect", "any.plan")


@rtx
@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("does not take the size x 3×2×8", ["--shape", "height=2:12:40", *OPTIONS[2:]]),
        ("999999999 of x 3×40×64 is past this model's limit", [*OPTIONS, "--batch", "1:1:999999999"]),
        ("MiB of workspace at a batch of 256 of x 3×40×64", [*OPTIONS, "--workspace", 1]),
    ],
)
def test_what_cannot_be_built(cli, files, cause, options):
    cli.refuses(cause, "build", "any.onnx", "-o", "any.plan", "--arch", "sm_89", *options)


@rtx
@pytest.mark.parametrize(
    ("make", "shapes", "full"),
    [
        (with_host_nodes, RANGES, True),
        (encoder, {"length": (1, 16, 70)}, True),
        (upscaler, dict.fromkeys(RANGES, (8, 64, 2000)), False),
        (lambda: upscaler("side", "side"), {"x": (3, *RANGES.values())}, True),
    ],
)
def test_engines_and_their_default_batches(tmp_path, make, shapes, full):
    (profile,) = bnnrt.build(make(), tmp_path / "any.plan", arch="sm_89", shapes=shapes).profiles
    assert (profile["x"] == (1, 32, 256)) == full


@rtx
def test_an_engine_of_one_size_has_the_first_manifest(tmp_path):
    bnnrt.build(upscaler(), tmp_path / "one.plan", arch="sm_89", shapes={"height": 8, "width": 8})
    fields = json.loads((tmp_path / "one.plan.json").read_text())
    assert (fields["manifest_version"], "sizes" in fields) == (1, False)
    assert not read_manifest(tmp_path / "one.plan.json").size_ranges.ranges


@rtx
def test_with_no_range_the_backend_builds_an_engine_for_each_size(converted, monkeypatch, caplog):
    """The real builder makes them, and the CPU runs in their place."""
    built, on_cpu = [], bnnrt.load(converted, "cpu")
    monkeypatch.setattr(stages, "EngineModel", lambda _, manifest: built.append(manifest.size_ranges.usual) or on_cpu)
    monkeypatch.setattr("bnnrt.runtimes.cuda.beside_captures", contextlib.nullcontext)
    model = stages.opened(read(converted), Backend.TENSORRT, stages.Codegen(["sm_89"]))
    for shape in ((2, 3, 6, 7), (5, 3, 6, 7), (1, 3, 9, 4)):
        np.testing.assert_array_equal(model(x := Net(*shape[1:]).inputs(shape[0])), on_cpu(x))
    assert built == [{"x": (3, 6, 7)}, {"x": (3, 9, 4)}]
    assert "Building an engine for x 3×9×4" in caplog.text


@rtx
def test_verify_builds_engines_for_its_own_sizes(converted, monkeypatch):
    portable, with_code = {}, stages.with_code

    def remember(model, codegen):
        portable[len(model.graph.inputs)] = CpuModel(model)
        return with_code(model, codegen)

    monkeypatch.setattr(stages, "with_code", remember)
    monkeypatch.setattr(stages, "EngineModel", lambda _, manifest: portable[len(manifest.inputs)])
    verifier = stages._verifier(
        read(upscaler()), read(converted), Options(), Backend.TENSORRT, stages.Codegen(["sm_89"])
    )
    assert verifier.run({"x": Net(3, 7, 9).inputs(3)}, None).matching_rows == 3
