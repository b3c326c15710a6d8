"""The values at which spellings of a sign part ways."""

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.converters.recognise import functions
from support.networks import SIGNS, Net, assert_matches, ops, run_source

BACKENDS = ["cpu", pytest.param("native", marks=pytest.mark.gpu)]
DEFINITE = {
    **{name: SIGNS[name] for name in ("where", "greater", "clipped", "scaled", "inverted")},
    "at-most": lambda n, x: n.Where(n.LessOrEqual(x, 0.25), -1, 1),
    "not-below": lambda n, x: n.cast(n.Not(n.Less(x, 0))),
    "nested": lambda n, x: n.Where(n.Less(x, -0.5), -1, n.Where(n.Less(x, 0.5), 0, 1)),
    "own-relu": lambda n, x: n.Where(n.Greater(n.Sub(0.5, n.Where(n.Greater(x, 0), x, 0)), 0), 1, -1),
}


def with_odd_values(net, rows=24, values=(np.nan,)):
    x = net.inputs(rows)
    x.reshape(rows, -1)[np.arange(rows), net.rng.integers(x[0].size, size=rows)] = np.resize(values, rows)
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "before",
    [
        lambda n, sums: n.Add(sums, n.rng.integers(1, 5, 8)),
        lambda n, sums: n.Add(n.Mul(sums, 0.25), 1.75),
        lambda n, sums: n.Sub(sums, 40),  # further out than small whole numbers reach
        lambda n, sums: n.Mul(n.Sub(sums, 3), n.rng.uniform(0.5, 2, 8)),
    ],
)
def test_a_zero_that_whole_numbers_reach_is_kept(before, dtype):
    net = Net(4, dtype=dtype)
    source = net.model(net.MatMul(net.Sign(before(net, net.MatMul(net.x, net.signs(4, 8)))), net.signs(8, 3)))
    conversion = bnnrt.convert(source)
    assert conversion.report.layers[1].inputs == "ternary"
    assert_matches(source, conversion.model, net.rng.integers(-20, 21, (400, 4)).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "before",
    [
        lambda n: n.Slice(n.Div(n.Sub(n.x, 128), 58), [0], [8], [1]),
        lambda n: n.Add(n.MatMul(n.x, n.signs(9, 8)), n.rng.integers(100, 200, 8)),
    ],
)
def test_a_zero_that_pixels_reach_is_kept(before, dtype):
    net = Net(9, dtype=dtype)
    source = net.model(net.MatMul(net.Sign(before(net)), net.signs(8, 3)))
    assert bnnrt.convert(source).report.layers[-1].inputs == "ternary"


def halfway(net):
    return net.model(net.MatMul(net.Sign(net.Add(net.MatMul(net.x, net.signs(4, 8)), 0.5)), net.signs(8, 3)))


def test_zero_exact_keeps_even_an_accident():
    source, x = halfway(Net(4)), Net(4).inputs(200)
    assert bnnrt.convert(source).report.layers[1].zero_is_plus
    conversion = bnnrt.convert(source, zero="exact")
    assert conversion.report.layers[1].inputs == "ternary"
    assert_matches(source, conversion.model, x)


@pytest.mark.parametrize("zero", ["keep", "plus"])
def test_rows_that_a_zero_taken_as_plus_changes_count_as_differing(zero):
    source, x = halfway(Net(4)), Net(4).inputs(200)
    same = (bnnrt.load(source, "cpu", zero=zero)(x) == next(iter(run_source(source, x).values()))).all(1)
    verification = bnnrt.verify(source, inputs=x, backend="cpu", zero=zero)
    assert verification.passed
    assert verification.matching_rows == same.sum() < 200


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spelling", DEFINITE)
def test_nan_gives_what_the_source_gives(spelling, backend):
    net = Net(40)
    gains = net.rng.choice([-2, 1], 40)
    source = net.model(net.MatMul(DEFINITE[spelling](net, net.Mul(net.x, gains)), net.signs(40, 5)))
    conversion, x = bnnrt.convert(source), with_odd_values(net, values=(np.nan, np.inf, np.nan, -np.inf))
    assert ops(conversion) == ["PackBits", "BinaryFC"]
    assert_matches(source, conversion.model, x, backend)
    assert bnnrt.verify(source, inputs=x, backend=backend).matching_rows == len(x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("binary_stem", [False, True])
@pytest.mark.parametrize("spelling", ["where", "greater"])
def test_nan_through_a_first_layer_a_pool_and_a_shortcut(spelling, binary_stem, backend):
    net, sign = Net(3, 8, 8), SIGNS[spelling]
    weights = net.signs(12, 3, 3, 3) * (1 if binary_stem else net.rng.integers(1, 5, (12, 3, 3, 3)))
    stem = net.Mul(net.Conv(net.x, weights, pads=[1] * 4), net.rng.choice([-0.5, 2], (12, 1, 1)))
    block = net.Add(net.Conv(sign(net, stem), net.signs(12, 12, 3, 3), pads=[1] * 4), stem)
    pooled = net.MaxPool(sign(net, net.Mul(block, net.signs(12, 1, 1))), kernel_shape=[2, 2], strides=[2, 2])
    source = net.model(net.Conv(pooled, net.signs(4, 12, 3, 3)), net.Relu(block))
    conversion, x = bnnrt.convert(source), with_odd_values(net)
    assert ops(conversion) == ["DirectConv", "BinaryConv", "BinaryConv"]
    for got, wanted in zip(
        bnnrt.load(conversion.model, backend)(x).values(), run_source(source, x).values(), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("after_a_layer", [False, True])
@pytest.mark.parametrize(
    ("imputed", "hosted"),
    [
        (lambda n, x: n.Sign(n.Where(n.IsNaN(x), 0, x)), {"IsNaN", "Where"}),
        (lambda n, x: n.Sign(n.Where(n.Equal(x, x), x, 0)), {"Equal", "Where"}),
        (lambda n, x: n.Where(n.IsNaN(x), 0, n.Sign(x)), {"IsNaN", "Where"}),
        (lambda n, x: n.sign(n.Where(n.IsInf(x), 0, x)), {"IsInf", "Where"}),
        (lambda n, x: n.Sign(n.Where(n.Less(n.Abs(x), np.inf), x, 0)), {"Less", "Where"}),
        (lambda n, x: n.sign(n.Where(n.IsNaN(x), 0, x)), set()),
        (lambda n, x: n.sign(n.Where(n.IsNaN(x), -1, x)), set()),
    ],
)
def test_only_a_test_that_no_threshold_can_stand_for_is_left_to_the_host(imputed, hosted, after_a_layer):
    net = Net(16)
    x = net.Gemm(net.x, net.rng.normal(size=(16, 16)), net.rng.normal(size=16)) if after_a_layer else net.x
    source = net.model(net.MatMul(imputed(net, x), net.signs(16, 5)))
    conversion = bnnrt.convert(source)
    assert set(conversion.report.host_ops) - {"Abs", "Gemm", "Sign"} == hosted
    assert conversion.report.layers[-1].op == "BinaryFC"
    assert_matches(source, conversion.model, with_odd_values(net, values=(np.nan, -np.inf, np.inf)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", ["bare", "dead-zone"])
def test_nan_is_the_lowest_of_three_levels_and_its_rows_count_as_differing(spelling, dtype):
    net = Net(16, dtype=dtype)
    source, x = net.model(net.MatMul(SIGNS[spelling](net, net.x), net.signs(16, 5))), with_odd_values(net)
    (wanted,) = run_source(source, np.nan_to_num(x, nan=-1)).values()
    np.testing.assert_array_equal(bnnrt.load(source, "cpu")(x), wanted)
    verification = bnnrt.verify(source, inputs=x, backend="cpu")
    assert (verification.passed, verification.matching_rows) == (True, 0)


@pytest.mark.parametrize("spelling", SIGNS)
def test_channels_give_the_same_thresholds_a_few_at_a_time(spelling, monkeypatch):
    net = Net(21)
    x = net.MatMul(SIGNS[spelling](net, net.norm(net.x, 21)), net.signs(21, 13))
    source = net.model(net.MatMul(SIGNS[spelling](net, net.norm(x, 13, 4)), net.signs(13, 3)))
    together = bnnrt.convert(source, verify=False).model
    monkeypatch.setattr(functions, "_BLOCK_ELEMENTS", 100)
    assert bnnrt.convert(source, verify=False).model == together


@pytest.mark.parametrize("zero", ["keep", "plus"])
def test_a_sign_that_stays_the_hosts_keeps_its_zero(zero):
    net = Net(4)
    padded = net.Pad(net.Sign(net.Add(net.Gather(net.x, [0, 0, 2, 3], axis=1), 0.3)), [0, 0, 0, 1], 1)
    source = net.model(net.MatMul(padded, net.signs(5, 3)))
    conversion = bnnrt.convert(source, zero=zero)
    assert conversion.report.layers[0].inputs == "ternary"
    assert_matches(source, conversion.model, np.array([[-0.3, 0, 1, -2]], np.float32))


def test_the_report_tells_of_a_zero_taken_as_plus_that_no_layer_reads():
    net = Net(8)
    sums = net.MatMul(net.cast(net.Greater(net.x, 0)), net.signs(8, 6))
    conversion = bnnrt.convert(net.model(net.Sign(sums)), zero="plus")
    assert any(note.startswith("Sign(0) is taken as +1 in") for note in conversion.report.notes)


def test_a_hosts_sign_in_float16_may_round_otherwise_beside_our_layer():
    """ONNX Runtime keeps |x| in float32 in the source, and rounds it once we read it."""
    net = Net(2000, dtype=np.float16)
    size = net.Abs(net.cast(net.x))
    hosted = net.Sign(net.Add(net.Sign(net.Sub(size, 1)), 0.1))
    source = net.model(hosted, net.MatMul(net.cast(net.Greater(size, 2)), net.signs(2000, 3)))
    source.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    assert bnnrt.convert(source).verification.passed
