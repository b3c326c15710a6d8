"""The report's totals and groups, as they are printed and stored."""

import json

import numpy as np
import pytest

import bnnrt
from bnnrt.cli import show
from bnnrt.converters.record import ADVICE_KEY, KEY
from support import ROOT
from support.networks import Net

STORED = ROOT / "tests/fixtures/format-1"


def printed(report, capsys):
    show.report(report)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def metadata(model, key):
    return next(entry for entry in model.metadata_props if entry.key == key)


def interrupted(batch="N"):
    """A float stem, two binary layers with a node of the host's between them, and ±1 weights on floats."""
    net = Net(3, 8, 8, batch=batch)
    x = net.Conv(net.x, net.rng.normal(size=(8, 3, 3, 3)), pads=[1] * 4, strides=[2, 2])
    x = net.Softmax(net.Conv(net.sign(x), net.signs(16, 4, 3, 3), pads=[1] * 4, group=2), name="hosted")
    x = net.ConvTranspose(net.sign(net.Sub(x, 0.25)), net.signs(16, 5, 2, 2), strides=[2, 2])
    return net.model(net.Gemm(net.Flatten(x), net.signs(7, 5 * 64), transB=1))


@pytest.mark.parametrize("batch", ["N", 1, 3])
def test_multiply_adds_and_crossings_are_counted(batch, capsys):
    conversion = bnnrt.convert(interrupted(batch), verify=False)
    report, counts = conversion.report, [16 * 8 * 27, 16 * 16 * 36, 16 * 16 * 20, 320 * 7]
    assert [layer.multiply_adds for layer in report.layers] == counts
    assert report.binary_share == json.loads(report.to_json())["binary_share"] == sum(counts[1:3]) / sum(counts)
    assert report.crossings == ["Softmax 'hosted'"] * 2
    lines = printed(report, capsys)
    assert "Data crosses to or from the host twice, at Softmax 'hosted'." in lines
    assert any(line.startswith("2 of 4 layers are binary, with 71.6% of the multiply-adds.") for line in lines)
    facts = bnnrt.inspect(conversion.model)
    assert (facts["binary_share"], facts["host_crossings"]) == (report.binary_share, 2)


@pytest.mark.parametrize("equation", ["nij,njk->nik", "...ij,...jk->...ik"])
def test_an_einsum_of_the_hosts_is_counted(equation):
    net = Net(6, 6)
    (layer,) = bnnrt.convert(net.model(net.Einsum(net.x, net.Relu(net.x), equation=equation))).report.layers
    assert layer.multiply_adds == 6**3


def test_a_hundred_layers_fit_a_screen(capsys):
    net = Net(8)
    x = net.x
    for index in range(100):
        weights = net.signs(8, 8)
        weights[: 1 + index % 3, 0] *= 1 + 0.0123 * (index % 10 == 9)
        x = net.MatMul(net.Tanh(x) if index % 10 == 4 else net.sign(x), weights, name=f"fc{index}")
    report = bnnrt.convert(net.model(x), verify=False).report
    assert [len(group) for group in report.float_groups] == [10, 10]
    assert sorted(own.name for group in report.groups for own in group) == sorted(f"fc{i}" for i in range(100))
    lines = printed(report, capsys)
    assert len(lines) <= 24
    assert "Likewise 'fc14', 'fc24', 'fc34' and 6 more" in lines
    assert f"Cure {report.layers[9].cure}" in lines
    assert any(line.startswith("fc9 and 9 more MatMul unchanged float 10.0%") for line in lines)


def test_the_record_gains_no_key_that_the_first_release_refuses():
    def keys(model):
        record = json.loads(metadata(model, KEY).value)
        return set(record), {key for layer in record["layers"] for key in layer}

    stored = bnnrt.convert(STORED / "converted.onnx").model
    assert keys(bnnrt.convert(STORED / "source.onnx", verify=False).model) == keys(stored)


def test_a_model_of_the_first_release_is_reported_without_advice(capsys):
    report = bnnrt.convert(STORED / "converted.onnx").report
    assert (report.binary_share, {layer.cure for layer in report.layers}) == (None, {None})
    assert any(" layers are binary. Size" in line for line in printed(report, capsys))


def test_advice_is_stored_and_may_gain_keys_but_not_lose_layers():
    conversion = bnnrt.convert(interrupted(), verify=False)
    entry = metadata(conversion.model, ADVICE_KEY)
    advice = json.loads(entry.value)
    entry.value = json.dumps([own | {"later": 1} for own in advice])
    assert bnnrt.convert(conversion.model).report.layers == conversion.report.layers
    entry.value = json.dumps(advice[1:])
    with pytest.raises(bnnrt.BnnrtError, match="damaged"):
        bnnrt.inspect(conversion.model)


def test_sizes_that_vary_are_counted_at_the_first_probe():
    net = Net(4, "height", "width")
    report = bnnrt.convert(net.model(net.Conv(net.sign(net.x), np.ones((2, 4, 1, 1)))), verify=False).report
    assert (report.layers[0].multiply_adds, report.binary_share) == (24 * 40 * 8, 1)
