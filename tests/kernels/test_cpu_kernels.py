from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Form, Op, Port
from bnnrt.core.nodes import model_of
from bnnrt.core.packing import filters, pack
from bnnrt.plugins import reference
from bnnrt.runtimes.ort import CpuModel
from support.layer_cases import CASES, F16, F32, SIGNS, U8, assert_same, conv, dense, make, operands_of, run, square
from support.random_layers import random_layer


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name, instruction_set):
    layer = CASES[name]
    model = CpuModel(model_of(layer))
    for batch in (1, 19):
        operands = operands_of(layer, batch)
        assert_same(run(model, operands), reference.run(layer, operands))


@pytest.mark.parametrize("seed", range(350))
def test_a_random_layer_matches_the_reference(seed, instruction_set):
    layer = random_layer(seed, modern=seed >= 200)
    operands = operands_of(layer, (1, 2, 5)[seed % 3] * (1 + 20 // layer.inputs[0].pixels))
    assert_same(run(CpuModel(model_of(layer)), operands), reference.run(layer, operands))


@pytest.mark.parametrize("float_weights", [False, True])
def test_a_float_layer_rounds_each_product_and_adds_them_in_order(float_weights, instruction_set):
    """So every instruction set, batch and number of threads gives the same bits."""
    rng, layer = np.random.default_rng(0), dense(Port(F32, 77), 70, Op.DIRECT_CONV, steps=(), values=F32)
    if float_weights:
        layer = replace(layer, weights=rng.standard_normal((70, 1, 1, 77), np.float32))
    x = rng.standard_normal((9, 1, 1, 77), np.float32)
    expected = np.cumsum(x[..., None, :] * filters(layer).reshape(70, 77).astype(np.float32), axis=-1)[..., -1]
    assert_same(run(CpuModel(model_of(layer)), [x]), [expected])


@pytest.mark.parametrize("inputs", [252, 253, 4097])
def test_no_counter_overflows_when_every_bit_differs(inputs, instruction_set):
    layer = dense(Port(SIGNS, inputs), 33, steps=(), values=F32)
    layer = replace(layer, weights=pack(np.ones((33, 1, 1, inputs), bool)))
    signs = np.array([-1, -1, -1, 1, 1, -1, 1]).reshape(-1, 1, 1, 1)
    (sums,) = run(CpuModel(model_of(layer)), [pack(np.tile(signs > 0, inputs))])
    np.testing.assert_array_equal(sums, np.tile(signs * inputs, 33))


def test_a_max_pool_keeps_a_nan_wherever_it_lies(instruction_set):
    layer = make(Op.POINTWISE, Port(F32, 4, 2, 2), window=square(2), steps=(), values=F32)
    image = np.where(np.eye(4, k=1), np.nan, 1).astype(np.float32).T.reshape(1, 2, 2, 4)
    np.testing.assert_array_equal(run(CpuModel(model_of(layer)), [image])[0].ravel(), [np.nan] * 3 + [1])


def test_a_vast_dilation_needs_no_memory_for_its_gaps():
    near, far = (conv(Port(SIGNS, 40, 5, 5), 20, square(3, 1, gap, gap)) for gap in (5, 1 << 24))
    operands = operands_of(near, 3)
    assert_same(run(CpuModel(model_of(far)), operands), reference.run(near, operands))


@pytest.mark.parametrize("name", CASES)
def test_a_node_reads_back_as_its_layer(name):
    layer, read = CASES[name], nodes.to_layer(model_of(CASES[name]).graph[0])
    assert read == layer
    assert_same(*([own.weights, own.table, own.zero_points] for own in (read, layer)))  # which equality leaves out


def test_an_empty_batch_gives_empty_results():
    layer = CASES["residual"]
    assert [result.shape for result in run(CpuModel(model_of(layer)), operands_of(layer, 0))] == [
        (0, 6, 6, 64),
        (0, 6, 6, 2),
    ]


def test_half_conversion_is_numpys():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, 1, 1, -1)
    widen = make(Op.POINTWISE, Port(F16, 1 << 16), steps=(), values=F32)
    np.testing.assert_array_equal(run(CpuModel(model_of(widen)), [halves])[0], halves.astype(np.float32))

    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.float32([65520, 1e9, np.inf, np.nan]))
    floats = np.stack([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])[:, None, None]
    narrow = make(Op.POINTWISE, Port(F32, len(ties)), steps=(), values=F16)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(CpuModel(model_of(narrow)), [floats])[0], floats.astype(np.float16))


@pytest.mark.parametrize(
    ("attribute", "fields", "complaint"),
    [
        ("core", [65, 1, 0, 0], "does not match the core"),
        ("core", [64, 3, 0, 0], "groups do not divide"),
        ("window", [3, 0, 1, 1, 1] * 2, "out of range"),
        ("window", [9, 1, 1, 1, 1] * 2, "larger than its padded input"),
        ("inputs", [2, 128, 6, 6, 1], "weights have the wrong shape"),
        ("inputs", [2, 64, 6], "too short"),
        ("steps", [0, 5, 6], "table has the wrong"),
        ("steps", [0], "steps do not match"),
    ],
)
def test_a_damaged_node_is_refused(attribute, fields, complaint):
    model = model_of(CASES["residual"])
    attributes = model.graph[0].attributes
    attributes[attribute] = type(attributes[attribute])(attribute, attributes[attribute].type, fields)
    with pytest.raises(BnnrtError, match=complaint):
        CpuModel(model)


@pytest.mark.parametrize(
    "change",
    [
        {"zero_points": None},
        {"zero_points": np.zeros(4, np.float32)},
        {"zero_points": np.zeros(3, np.int32)},
        {"zero_points": np.float32([0, 1025, 0])},
        {"zero_points": np.float32([0, np.nan, 0])},
        {"values": Port(U8, 40, 9, 7)},
        {"op": Op.WINOGRAD_CONV, "form": Form.F2X2, "zero_points": None},
        {"op": Op.BINARY_CONV, "zero_points": None},
    ],
)
def test_both_parsers_refuse_a_damaged_layer_on_uint8(change):
    model = model_of(replace(CASES["uint8"], **change))
    with pytest.raises(BnnrtError, match="is not a valid"):
        nodes.to_layer(model.graph[0])
    with pytest.raises(BnnrtError, match=r"zero point|wrong number of inputs|'values' does not match|wrong kind"):
        CpuModel(model)
