"""Random graphs, converted and held against ONNX Runtime on the source. BNNRT_SEEDS=0:5000 chooses other seeds."""

import os
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import bnnrt
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.runtimes.native import foreign_nodes
from support.random_graphs import Graph
from support.varying_graphs import VaryingGraph

SEEDS = range(*map(int, os.environ.get("BNNRT_SEEDS", "0:270").split(":")))
VARYING = [seed for seed in SEEDS[::2] if VaryingGraph(seed).axes["x0"]]


def run_source(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    rows, batch = len(feeds["x0"]), session.get_inputs()[0].shape[0]
    step = batch if isinstance(batch, int) else rows
    parts = [session.run(None, {name: x[i : i + step] for name, x in feeds.items()}) for i in range(0, rows, step)]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def converted(graph):
    """By default a zero that looks like an accident is taken as +1, and the report says so. Here none is one."""
    conversion = bnnrt.convert(graph.model())
    if any("Sign(0)" in note for note in conversion.report.notes):
        return bnnrt.convert(graph.model(), zero="exact")
    return conversion


def assert_same(seed, graph, model, rows):
    feeds = graph.feeds(rows)
    assert_equal(graph, bnnrt.load(model, "cpu").run(feeds), run_source(Graph(seed, standard=True).model(), feeds))


def assert_equal(graph, got, expected, roundings=8):
    assert list(got) == list(dict.fromkeys(graph.outputs))
    for (name, array), wanted in zip(got.items(), expected, strict=True):
        tolerance = roundings * np.finfo(graph.dtype).eps if name in graph.rounded else 0
        np.testing.assert_allclose(array, wanted, tolerance, tolerance, equal_nan=False, err_msg=name, strict=True)


def live_layers(seed, kind=Graph):
    """The binary layers, less those whose input is all zeros, as after a gamma of zero: one level makes no step."""
    graph = kind(seed, standard=True)
    graph.outputs += [bits for _, bits in graph.binary]
    seen = dict(zip(dict.fromkeys(graph.outputs), run_source(graph.model(), graph.feeds(12)), strict=True))
    return [name for name, bits in graph.binary if seen[bits].any()]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_converts_and_computes_the_same(seed):
    graph = Graph(seed)
    conversion = converted(graph)
    assert conversion.verification.passed
    onnx.checker.check_model(conversion.model)
    assert_same(seed, graph, conversion.model, 12)
    assert_same(seed, graph, conversion.model, 1 if graph.batch == "N" else graph.batch)

    wanted = [] if graph.dtype == np.float64 else live_layers(seed)
    left = {layer.name: layer.reason for layer in conversion.report.layers if not layer.op.startswith("Binary")}
    assert not {name: left[name] for name in wanted if name in left}
    assert sum(node.op_type.startswith("Binary") for node in conversion.model.graph.node) >= len(wanted)


@pytest.mark.parametrize("seed", VARYING)
def test_with_sizes_that_vary_it_computes_the_same_from_one_pixel_up(seed):
    graph, rng = VaryingGraph(seed), np.random.default_rng(seed)
    conversion, source = converted(graph), VaryingGraph(seed, standard=True).model()
    onnx.checker.check_model(conversion.model)
    left = {layer.name: layer.reason for layer in conversion.report.layers if not layer.op.startswith("Binary")}
    assert not {name: left[name] for name in live_layers(seed, VaryingGraph) if name in left}

    model, drawn = bnnrt.load(conversion.model, "cpu"), [graph.ports[0][2][axis] for axis in graph.axes["x0"]]
    for sizes in (drawn, [1, 1], *rng.integers(1, [[4], [9], [20], [45]], (4, 2)).tolist()):
        feeds, small = graph.feeds_at(2, sizes), any(map(int.__lt__, sizes, drawn))
        try:
            expected = run_source(source, feeds)
        except Exception:  # its exceptions share no other base
            assert sizes != drawn
            continue
        try:
            assert_equal(graph, model.run(feeds), expected)
        except bnnrt.BnnrtError as error:
            # In the last case the source's Add spreads a lone pixel, where ours takes only equal sizes.
            causes = "larger than its padded input|no pixels|suit the border|match the core"
            assert small and re.search(causes, str(error))


@pytest.mark.parametrize("seed", VARYING)
def test_every_pass_takes_sizes_that_vary(seed, monkeypatch):
    monkeypatch.setattr(nvrtc, "cubins", lambda sources, _: dict.fromkeys(sources, b"cubin"))
    model = bnnrt.convert(VaryingGraph(seed).model(), verify=False).model
    compiled = read(bnnrt.compile(model, arch="sm_90", precision="fp16" if seed % 4 else "exact"))
    assert not any(map(nodes.is_portable, compiled.graph))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", VARYING)
def test_the_general_kernels_compute_what_the_cpu_does(seed):
    graph = VaryingGraph(seed)
    model = bnnrt.convert(graph.model(), verify=False).model
    if foreign_nodes(read(model).graph):
        pytest.skip("some of this graph's nodes are the host's")
    on_cpu, on_gpu = bnnrt.load(model, "cpu"), bnnrt.load(model, "native")
    drawn = [graph.ports[0][2][axis] for axis in graph.axes["x0"]]
    for more in (0, 48):  # which leaves each stride the same remainder
        feeds = graph.feeds_at(3, [size + more for size in drawn])
        assert_equal(graph, on_gpu.run(feeds), on_cpu.run(feeds).values(), roundings=32)


def with_a_wrong_weight(model, layer):
    """One bit of the middle tap of the layer's first filter."""
    faulty = onnx.ModelProto.FromString(model.SerializeToString())
    (stored,) = (t for t in faulty.graph.initializer if t.name in layer.input and t.data_type == onnx.TensorProto.INT32)
    weights = numpy_helper.to_array(stored).copy()
    weights[0, weights.shape[1] // 2, weights.shape[2] // 2, 0] ^= 1
    stored.CopyFrom(numpy_helper.from_array(weights, stored.name))
    return faulty


def test_the_comparison_catches_one_wrong_bit():
    """Not every time: a sign, a pool or a gamma of zero may hide the bit from every output."""
    caught = []
    for seed in range(12):
        graph = Graph(seed)
        model = converted(graph).model
        assert_same(seed, graph, model, 12)
        for layer in (node for node in model.graph.node if node.op_type.startswith("Binary")):
            try:
                assert_same(seed, graph, with_a_wrong_weight(model, layer), 12)
                caught.append(False)
            except AssertionError:
                caught.append(True)
    assert len(caught) > 20
    assert np.mean(caught) > 0.6
