"""Whole models in standard ops, held against the converted ones. BNNRT_SEEDS=0:5000 chooses other random graphs."""

import json
import os

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.converters.graph.write import serialise
from bnnrt.core.sessions import open_session, run_session
from bnnrt.models import EXAMPLE, zoo
from support import ROOT, STORED, sized_networks
from support.networks import Net, feed_forward
from support.plain_host import plain_session
from support.random_graphs import Graph
from support.varying_graphs import VaryingGraph

SEEDS = range(*map(int, os.environ.get("BNNRT_SEEDS", "120:200").split(":")))


def exported(converted):
    model = bnnrt.export(converted)
    assert (model.graph.input, model.graph.output) == (converted.graph.input, converted.graph.output)
    assert model.opset_import[0] in converted.opset_import
    return plain_session(model)


def assert_same(converted, *feeds, rounded=()):
    theirs, ours = exported(converted), open_session(converted.SerializeToString())
    for own in feeds:
        found = theirs(own)
        for name, expected in run_session(ours, own).items():
            tolerance = 8 * np.finfo(expected.dtype).eps if name in rounded else 0
            np.testing.assert_allclose(found[name], expected, tolerance, tolerance, err_msg=name, strict=True)


def converted(source):
    return bnnrt.convert(source, verify=False).model


def rows_for(model):
    return model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 5


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_the_same_bits(seed):
    graph = Graph(seed)
    model = converted(graph.model())
    assert_same(model, graph.feeds(rows_for(model)), rounded=graph.rounded)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS[::2] if VaryingGraph(seed).axes["x0"]])
def test_a_random_graph_whose_sizes_vary_gives_the_same_bits(seed):
    graph = VaryingGraph(seed)
    model, drawn = converted(graph.model()), np.array([graph.ports[0][2][axis] for axis in graph.axes["x0"]])
    feeds = (graph.feeds_at(rows_for(model), sizes.tolist()) for sizes in (drawn, drawn + [24, 48][: len(drawn)]))
    assert_same(model, *feeds, rounded=graph.rounded)


@pytest.mark.parametrize("seed", range(8))
def test_scales_that_round_give_the_same_bits(seed):
    """Many sums land on a threshold, where a scale that is folded into the weights would move them."""
    net, outputs, _ = feed_forward(seed)
    model = converted(net.model(*outputs))
    assert_same(model, {"x": net.inputs(rows_for(model))})


@pytest.mark.parametrize(
    ("network", "shape"),
    [("upscaler", (3, 5, 8)), ("with_host_nodes", (3, 7, 10)), ("encoder", (1, 64)), ("encoder", (37, 64))],
)
def test_a_network_whose_sizes_vary_gives_the_same_bits(network, shape):
    x = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    assert_same(converted(getattr(sized_networks, network)()), {"x": x})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_hosts_layers_round_as_they_did(dtype):
    """Its optimiser would take our shift and shortcut into its Conv, our scale into its MatMul, and keep no halves."""
    net = Net(16, 6, 6, dtype=dtype)
    x = net.Conv(net.sign(net.x), net.signs(16, 16, 3, 3) * 0.3, pads=[1] * 4)
    y = net.Conv(x, net.rng.normal(size=(16, 8, 3, 3)), pads=[1] * 4, group=2, name="host")
    y = net.Add(net.Mul(y, net.rng.normal(size=(16, 1, 1))), x)
    z = net.Mul(net.Add(net.Conv(net.sign(y), net.signs(16, 16, 1, 1)), y), 0.37)
    model = converted(net.model(net.MatMul(z, net.rng.normal(size=(6, 5)))))
    assert {"Conv", "MatMul"} < {node.op_type for node in model.graph.node}
    assert_same(model, {"x": net.inputs(4)})


@pytest.mark.parametrize("opset", [11, 17])
def test_no_threshold_is_nan_and_none_needs_subnormal_numbers(opset):
    """OpenVINO takes every number to reach a NaN, and flushes subnormal numbers to zero."""
    net = Net(3, opset=opset)
    signs = net.Sign(net.x), net.Sign(net.Mul(net.x, np.array([1, -1, 0])))
    model = converted(net.model(*(net.MatMul(own, net.signs(3, 4)) for own in signs)))
    flushed, feeds = bnnrt.export(model), {"x": np.float32([[0, 0, 0], [-1, 0, 2]])}
    for tensor in (own for own in flushed.graph.initializer if own.data_type == onnx.TensorProto.FLOAT):
        numbers = onnx.numpy_helper.to_array(tensor)
        tensor.raw_data = np.where(np.abs(numbers) >= np.finfo(np.float32).tiny, numbers, 0).tobytes()
    np.testing.assert_equal(plain_session(flushed)(feeds), bnnrt.load(model, "cpu").run(feeds))


def test_a_branch_of_the_hosts_reads_our_result_and_keeps_its_names():
    net = Net(8)
    y = net.MatMul(net.sign(net.x), net.signs(8, 4))
    branches = {
        f"{name}_branch": onnx.helper.make_graph(
            [onnx.helper.make_node(op, [y], [result])], name, [], [onnx.helper.make_tensor_value_info(result, 1, None)]
        )
        for name, op, result in (("then", "Neg", "_9"), ("else", "Abs", "_10"))
    }
    model = converted(net.model(net.If(net.Greater(net.ReduceSum(net.x, keepdims=0), 0), **branches)))
    assert "BinaryFC" in {node.op_type for node in model.graph.node}
    assert_same(model, {"x": net.inputs(1) + 2}, {"x": net.inputs(1) - 2})


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)
def test_a_stored_model_exports(stored):
    sample, model = np.load(stored / "sample.npz"), onnx.load(stored / "converted.onnx")
    (found,) = exported(model)({model.graph.input[0].name: sample["x"]}).values()
    np.testing.assert_allclose(found, sample["y"], rtol=1e-4, atol=1e-5)


def test_a_real_exporters_model_meets_its_tolerance(corpus_case):
    model, facts = converted(corpus_case / "model.onnx"), json.loads((corpus_case / "case.json").read_text())
    run, inputs = exported(model), dict(np.load(corpus_case / "inputs.npz"))
    for name, expected in np.load(corpus_case / "outputs.npz").items():
        step = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or len(expected)
        parts = [run({key: x[i : i + step] for key, x in inputs.items()})[name] for i in range(0, len(expected), step)]
        close = np.abs(np.concatenate(parts).astype(float) - expected) <= facts["tolerance"] * np.abs(expected).max()
        assert close.reshape(len(close), -1).all(1).sum() >= facts.get("rows_that_must_match", len(close))


@pytest.mark.parametrize("name", ["mlp-mnist", "vgg-cifar-w2a2"])
def test_weights_stay_packed(name):
    model = converted(serialise(zoo.network(name)))
    assert bnnrt.export(model).ByteSize() < 1.02 * model.ByteSize()


def test_the_command_converts_a_source_and_writes_the_same_bytes_each_time(cli):
    cli("convert", EXAMPLE, "-o", "converted.onnx", "--no-verify")
    assert "Wrote first.onnx" in cli("export", "--standard", EXAMPLE, "-o", "first.onnx")
    cli("export", "converted.onnx", "-o", "second.onnx")
    assert onnx.load("first.onnx") == onnx.load("second.onnx")
    assert bnnrt.inspect("first.onnx")["stage"] == "source"
    images = np.random.default_rng(0).integers(0, 2, (4, 1, 28, 28)).astype(np.float32)
    (found,) = plain_session(onnx.load("first.onnx"))({"image": images}).values()
    np.testing.assert_allclose(found, bnnrt.load("converted.onnx", "cpu")(images), atol=1e-6)


def test_the_command_takes_a_conversions_options(cli):
    onnx.save(sized_networks.upscaler(), "model.onnx")
    cli("export", "model.onnx", "-o", "out.onnx", "--shape", "x=1x3x6x7", "--keep-float", "valid")
    graph = onnx.load("out.onnx").graph
    assert [axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim[2:]] == [6, 7]
    assert "valid" in [node.name for node in graph.node]


def test_what_cannot_be_exported_is_refused(cli, tmp_path):
    stored = ROOT / "tests/fixtures/format-1"
    model = onnx.load(stored / "converted.onnx")
    onnx.save(model, "converted.onnx")
    (window,) = (own for own in model.graph.node[0].attribute if own.name == "window")
    window.ints[1] = 0
    onnx.save(model, "damaged.onnx")
    (tmp_path / "model.plan").write_bytes(b"ftrt")
    for cause, *arguments in (
        ("a compiled model holds GPU code", stored / "compiled.onnx", "-o", "out.onnx"),
        ("is a TensorRT engine.*export the converted model", "model.plan", "-o", "out.onnx"),
        ("is not a valid bnnrt", "damaged.onnx", "-o", "out.onnx"),
        ("refusing to overwrite", "converted.onnx", "-o", "converted.onnx"),
        ("already converted", "converted.onnx", "-o", "out.onnx", "--zero", "plus"),
    ):
        cli.refuses(cause, "export", "--standard", *arguments)
