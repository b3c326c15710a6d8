"""How a loaded model divides its inputs' rows between runs, and inputs whose batches differ."""

import numpy as np
import onnx_ir as ir
import pytest

import bnnrt
from bnnrt.converters.graph.write import serialise
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.core.nodes import model_of
from bnnrt.plugins import reference
from bnnrt.runtimes import ort
from bnnrt.runtimes.rows import row_bytes
from support.batch_axes import ADDING, marked
from support.layer_cases import CASES, operands_of
from support.networks import Net, run_source

gpu = pytest.mark.gpu
WIDE = 512


def our_wide_layers():
    net = Net(3, 4, 4)
    y = net.Conv(net.sign(net.x), net.signs(WIDE, 3, 1, 1))
    return net, net.GlobalAveragePool(y), 16 * WIDE * 4


def the_hosts_wide_layers():
    net = Net(8)
    y = net.Tile(net.MatMul(net.sign(net.x), net.signs(8, 16)), [1, WIDE])
    return net, net.ReduceMax(y, axes=[1]), 16 * WIDE * 4


def a_row_in_many_places_of_the_batch():
    net = Net(16, 8)
    y = net.Tile(net.MatMul(net.sign(net.Reshape(net.x, [-1, 8])), net.signs(8, 1)), [1, WIDE])
    return net, net.Reshape(net.ReduceMax(y, axes=[1]), [-1, 16]), 16 * WIDE * 4


@pytest.mark.parametrize("make", [our_wide_layers, the_hosts_wide_layers, a_row_in_many_places_of_the_batch])
def test_slices_are_sized_by_the_widest_activation(make, monkeypatch):
    net, y, widest = make()
    source, x, sizes = net.model(y), net.inputs(23), []
    monkeypatch.setattr(ort, "HOST_BYTES", 11 * widest // 2)
    model = bnnrt.load(source, "cpu")
    monkeypatch.setattr(
        model, "run_whole", lambda feeds, run=model.run_whole: sizes.append(len(feeds["x"])) or run(feeds)
    )
    np.testing.assert_array_equal(model(x), run_source(source, x)[y], strict=True)
    assert sizes == [5, 5, 5, 5, 3]


def test_only_the_tensors_alive_at_one_time_count():
    net = Net(100)
    y = net.x
    for _ in range(9):
        y = net.Sin(y)
    assert row_bytes(read(net.model(y)).graph) == 2 * 400
    assert row_bytes(read(net.model(net.Add(y, net.x))).graph) == 3 * 400


ALONE = CASES["fc-odd"]


def two_towers():
    """`y0` comes from `x0` alone, and `y1` from `x1`."""
    model = model_of(ALONE)
    graph, (port,), batch = model.graph, ALONE.operands, ir.SymbolicDim("M")
    graph.inputs.append(nodes.result_value("x1", port, port.shape, batch))
    result = nodes.result_value("y1", ALONE.bits, ALONE.bits.shape, batch)
    graph.append(nodes.to_node(ALONE, "second", graph.inputs[1:], [result], graph))
    graph.outputs.append(result)
    return model


def results(model, operands, on_gpu):
    if not on_gpu:
        return model.run({f"x{i}": x for i, x in enumerate(operands)})
    cupy = pytest.importorskip("cupy")
    return {name: y.get() for name, y in model.run({f"x{i}": cupy.asarray(x) for i, x in enumerate(operands)}).items()}


@pytest.fixture(
    params=[("cpu", False), *(pytest.param((b, g), marks=gpu) for b in ("native", "cuda") for g in (0, 1))], ids=str
)
def run(request):
    backend, on_gpu = request.param
    return lambda model, operands: results(bnnrt.load(model, backend), operands, on_gpu)


@pytest.mark.parametrize("rows", [(6, 1), (1, 6), (0, 1), (6, 6)])
def test_one_row_of_a_fused_shortcut_serves_all(run, rows):
    batch = rows[rows[0] == 1]
    operands = [x[:count] for x, count in zip(operands_of(ADDING, 6), rows, strict=True)]
    expected = reference.run(ADDING, [np.resize(x, (6, *x.shape[1:])) for x in operands])[0][:batch]
    np.testing.assert_array_equal(run(marked(model_of(ADDING), "N", "M"), operands)["y0"], expected, strict=True)


@pytest.mark.parametrize("independent", [True, False])
@pytest.mark.parametrize("rows", [(6, 1), (1, 6), (6, 4)])
def test_each_output_has_the_rows_of_its_own_input(run, rows, independent):
    model = marked(two_towers(), "N", "M") if independent else serialise(two_towers())
    operands = [operands_of(ALONE, count, seed)[0] for seed, count in enumerate(rows)]
    for found, x in zip(run(model, operands).values(), operands, strict=True):
        np.testing.assert_array_equal(found, reference.run(ALONE, [x])[0], strict=True)


def test_inputs_that_share_an_axis_must_share_their_rows(run):
    x, shortcut = operands_of(ADDING, 6)
    with pytest.raises(bnnrt.BnnrtError, match=r"differ in their number of rows: \[1, 6\]"):
        run(marked(model_of(ADDING), "N", "N"), [x, shortcut[:1]])
