"""Which float layers become WinogradConv, when, and what the report says."""

import itertools

import numpy as np
import pytest

import bnnrt
from bnnrt import winograd
from bnnrt.converters.forms import choose_forms
from bnnrt.converters.graph.write import serialise
from bnnrt.converters.prepare.fold import Folder
from bnnrt.converters.prepare.read import read
from bnnrt.converters.recognise import Classifier
from bnnrt.converters.recognise.winograd import Decision, Rule
from bnnrt.converters.record import Record
from bnnrt.core.layers import Form
from bnnrt.plugins.specialiser.target import Precision, Target
from support.gpu_harness import here
from support.networks import Net, assert_matches, convert_and_compare, float_3x3, ops, tower


def before_a_binary_layer(channels=256):
    net = Net(channels, 14, 14)
    x = net.sign(net.norm(float_3x3(net, net.x, channels, channels, name="first"), channels))
    return net, net.Conv(x, net.signs(8, channels, 3, 3))


def decisions(model):
    return {layer.name: layer for layer in Record.of(read(model)).layers}


def test_always_takes_a_tower_with_all_that_follows_each_layer():
    conversion = convert_and_compare(*tower(), winograd="always")
    assert ops(conversion) == ["WinogradConv"] * 3
    assert [layer.fused for layer in conversion.report.layers] == [
        ["Relu"],
        ["BatchNormalization", "Relu"],
        ["Add", "Relu"],
    ]
    assert all(
        layer.form in Form.__members__.values() and "cuDNN" in layer.winograd for layer in conversion.report.layers
    )
    assert bnnrt.convert(conversion.model, winograd="always").model == conversion.model


def test_its_epilogue_packs_the_next_layers_bits():
    net, y = before_a_binary_layer(40)
    assert ops(bnnrt.convert(net.model(y), winograd="f6")) == ["WinogradConv", "BinaryConv"]


@pytest.mark.parametrize(("rule", "why"), [("auto", "`compile` decides"), ("never", "--winograd never")])
def test_convert_otherwise_leaves_it(rule, why):
    conversion = convert_and_compare(*tower(), winograd=rule)
    assert {(layer.op, layer.form, layer.winograd) for layer in conversion.report.layers} == {("Conv", None, why)}


@pytest.mark.parametrize(
    ("attributes", "why"),
    [
        ({"strides": [2, 1]}, "it has a stride"),
        ({"dilations": [1, 2]}, "it is dilated"),
        ({"group": 2}, "it has groups"),
    ],
)
def test_what_it_cannot_take_stays_with_the_reason(attributes, why):
    net = Net(8, 9, 9)
    conversion = convert_and_compare(
        net, float_3x3(net, float_3x3(net, net.x, 8, 8, **attributes), 8, 8), winograd="always"
    )
    assert ops(conversion) == ["Conv", "WinogradConv"]
    assert conversion.report.layers[0].winograd == why


@pytest.mark.parametrize(("cudnn", "taken"), [(100, True), (1, False)])
def test_auto_takes_a_layer_only_where_the_table_says_that_it_wins(monkeypatch, cudnn, taken):
    times = dict.fromkeys([*Form, winograd.TOWER], 50) | {"f2": 20}
    row = {"batch": 8, "side": 7, "channels": 24, "exact": times, "cudnn": {"fp32": cudnn}}
    monkeypatch.setattr(winograd, "_table", lambda: {"arch": "sm_89", "layers": [row]})
    net, y = tower()
    compiled = bnnrt.compile(bnnrt.convert(net.model(y), verify=False).model, arch="sm_89")
    assert ("Conv" not in [node.op_type for node in compiled.graph.node]) == taken
    first = decisions(compiled)["first"]
    assert (first.form, first.winograd) == ("f2" if taken else None, f"20 µs against cuDNN's {cudnn} at 8 × 7×7 × 24")


def test_a_layer_beside_another_is_priced_as_in_a_tower(monkeypatch):
    times = dict.fromkeys([*Form, winograd.DIRECT], 50) | {winograd.TOWER: 10}
    row = {"batch": 8, "side": 7, "channels": 24, "exact": times, "cudnn": {"fp32": 20}}
    monkeypatch.setattr(winograd, "_table", lambda: {"arch": "sm_89", "layers": [row]})
    for (net, y), form in ((tower(), "f4x4"), (before_a_binary_layer(24), None)):
        converted = read(bnnrt.convert(net.model(y), verify=False).model)
        chosen = choose_forms(converted, winograd.Chooser(Rule.AUTO, targets=[Target.parse("sm_89")]))
        assert decisions(chosen)["first"].form == form


def measured(monkeypatch, form, direct, cudnn, channels=24, best="f2"):
    times = dict.fromkeys([*Form, winograd.TOWER], 90) | {best: form, winograd.DIRECT: direct}
    row = {"batch": 8, "side": 7, "channels": channels, "exact": times, "fp16": times}
    row["cudnn"] = dict.fromkeys(("fp32", "tf32", "fp16"), cudnn)
    monkeypatch.setattr(winograd, "_table", lambda: {"arch": "sm_90", "layers": [row]})


def settled(source, precision=Precision.EXACT, wgmma=True):
    pick = winograd.Chooser(Rule.AUTO, precision, [Target.parse("sm_90", wgmma)])
    return choose_forms(read(bnnrt.convert(source, verify=False).model), pick)


@pytest.mark.parametrize("times", list(itertools.permutations((10, 20, 30))))
def test_auto_takes_the_fastest_and_gives_nothing_back(monkeypatch, times):
    measured(monkeypatch, *times)
    names = ("WinogradConv", "DirectConv", "Conv")
    net, y = tower()
    assert {layer.op for layer in decisions(settled(net.model(y))).values()} == {names[np.argmin(times)]}
    net, y = before_a_binary_layer(24)
    assert decisions(settled(net.model(y)))["first"].op == names[np.argmin(times[:2])]


def test_a_direct_layer_is_reported_verified_and_replayed(monkeypatch):
    measured(monkeypatch, 20, 10, 30)
    net, y = tower()
    source = net.model(net.Conv(y, net.rng.normal(size=(5, 24, 1, 1))))
    chosen = settled(source)
    assert [node.op_type for node in chosen.graph] == ["DirectConv"] * 4
    assert decisions(chosen)["first"].winograd == "DirectConv's 10 µs against cuDNN's 30 and f2's 20 at 8 × 7×7 × 24"
    assert_matches(source, serialise(chosen), net.inputs(3))
    facts = bnnrt.inspect(serialise(chosen))
    assert facts["forms"] == {} and facts["direct"] == list(decisions(chosen))[:3]
    converted = read(bnnrt.convert(source, verify=False).model)
    replayed = choose_forms(converted, winograd.as_recorded(facts["forms"], facts["direct"]))
    assert serialise(replayed).graph == serialise(chosen).graph


def test_a_layer_that_its_neighbour_draws_in_is_not_priced_against_the_host():
    def pick(candidate):
        wins = candidate.name != "first" or candidate.op
        return Decision(Form.F2 if wins else None, "")

    net, y = tower()
    chosen = choose_forms(read(bnnrt.convert(net.model(y), verify=False).model), pick)
    assert decisions(chosen)["first"].form == "f2"


@pytest.mark.parametrize(
    ("inputs", "precision", "wgmma", "op"),
    [
        (64, Precision.EXACT, True, "DirectConv"),
        (256, Precision.EXACT, True, "WinogradConv"),
        (256, Precision.FP16, True, "DirectConv"),
        (256, Precision.FP16, False, "WinogradConv"),
    ],
)
def test_one_direct_kernels_time_does_not_stand_for_another(monkeypatch, inputs, precision, wgmma, op):
    measured(monkeypatch, 20, 10, 30, channels=64, best="f4")
    net = Net(inputs, 7, 7)
    source = net.model(float_3x3(net, net.x, inputs, 64, name="only"))
    assert decisions(settled(source, precision, wgmma))["only"].op == op


@pytest.mark.parametrize(("shape", "form"), [((24, 7, 7), "f2"), ((3, 7, 7), None), ((24, 4, 2000), None)])
def test_nor_does_the_time_of_f2_on_a_halo(monkeypatch, shape, form):
    measured(monkeypatch, 10, 20, 30)
    net = Net(*shape)
    source = net.model(float_3x3(net, net.x, shape[0], 24, name="only"))
    assert decisions(settled(source, Precision.FP16))["only"].form == form


def test_auto_leaves_a_gpu_that_was_not_measured(cli, tmp_path):
    net, y = before_a_binary_layer()
    bnnrt.convert(net.model(y), verify=False).save(tmp_path / "tower.onnx")
    assert "not been measured on sm_80" in cli("compile", "tower.onnx", "-o", "gpu.onnx", "--arch", "sm_80")
    cli.refuses("too late", "compile", "gpu.onnx", "-o", "again.onnx", "--arch", "sm_80", "--winograd", "always")


def test_a_converted_model_takes_it_later():
    net = Net(8, 6, 6)
    x = net.Conv(net.sign(net.norm(float_3x3(net, net.x, 8, 8), 8)), net.signs(8, 8, 3, 3))
    source = net.model(net.Conv(net.sign(net.norm(float_3x3(net, x, 8, 8), 8)), net.signs(8, 8, 3, 3)))
    later = bnnrt.convert(bnnrt.convert(source, verify=False).model, winograd="always")
    assert ops(later) == ["WinogradConv", "BinaryConv", "WinogradConv", "PackBits", "BinaryConv"]
    assert [layer.op for layer in later.report.layers] == ["WinogradConv", "BinaryConv"] * 2
    assert bnnrt.verify(source, later.model, inputs=net.inputs(2), backend="cpu").failures == []


def test_forms_are_chosen_without_folding_or_classifying_again(monkeypatch):
    net, y = tower()
    source = net.model(net.Conv(y, net.rng.normal(size=(5, 24, 1, 1))))
    converted, at_once = bnnrt.convert(source, verify=False).model, bnnrt.convert(source, winograd="f4").model
    monkeypatch.delattr(Folder, "run")
    monkeypatch.delattr(Classifier, "__init__")
    later = bnnrt.convert(converted, winograd="f4")
    assert ops(later) == ["WinogradConv"] * 3 + ["DirectConv"]
    assert (later.model.graph.node, later.model.graph.initializer) == (at_once.graph.node, at_once.graph.initializer)
    assert decisions(later.model) == decisions(at_once)


def test_a_sign_after_a_layer_that_gets_its_form_later_is_ours_too():
    net, y = tower()
    source = net.model(net.Sign(net.Sub(y, 0.5)))
    later = bnnrt.convert(bnnrt.convert(source, verify=False).model, winograd="f4")
    assert ops(later) == ["WinogradConv"] * 3 + ["UnpackBits"]
    assert bnnrt.verify(source, later.model, backend="cpu").failures == []


@pytest.mark.parametrize(
    ("before", "after", "axes", "expected"),
    [
        (None, [-1, 16], ["rows", 16], ["WinogradConv", "Reshape"]),
        ([-1, 4, 2, 4], None, ["frames", 4, 2, 4], ["Reshape", "WinogradConv"]),
        ([-1, 4, 2, 4], [-1, 8], ["rows", 8], ["Reshape", "WinogradConv", "Reshape"]),
    ],
)
def test_a_later_form_keeps_a_reshape_that_changes_the_rows(before, after, axes, expected):
    net = Net(4, 4, 4)
    y = float_3x3(net, net.Reshape(net.x, before) if before else net.x, 4, 4)
    source = net.model(net.Reshape(y, after) if after else y)
    source.graph.output[0].type.tensor_type.shape.dim[0].dim_param = axes[0]
    converted = bnnrt.convert(source, verify=False).model
    del converted.graph.value_info[:]
    later = bnnrt.convert(converted, winograd="f2x2")
    assert ops(later) == expected
    assert [axis.dim_param or axis.dim_value for axis in later.model.graph.output[0].type.tensor_type.shape.dim] == axes
    assert_matches(source, later.model, net.inputs(3))


def test_filters_too_deep_for_f4x4_get_another_form():
    net = Net(400, 3, 3)
    compiled = bnnrt.compile(net.model(float_3x3(net, net.x, 400, 8, name="deep")), arch="sm_75", winograd="f4x4")
    assert decisions(compiled)["deep"].form != "f4x4"
    assert "do not fit" in decisions(compiled)["deep"].winograd


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
@pytest.mark.parametrize("form", Form)
def test_each_form_is_verified_and_merging_changes_no_bit(form, precision):
    net, y = tower(side=11)
    source, x = net.model(y), net.inputs(5)
    compiled = bnnrt.compile(source, winograd=form, precision=precision)
    assert bnnrt.verify(source, compiled).failures == []
    apart = bnnrt.load(source, "cuda", winograd=form, precision=precision, merge=False)
    np.testing.assert_array_equal(bnnrt.load(compiled, "native")(x), apart(x))


@pytest.mark.gpu
@pytest.mark.parametrize("tune", [(), (32,)])
def test_auto_beside_a_binary_layer(tune):
    net, y = before_a_binary_layer()
    source = net.model(y)
    compiled = bnnrt.compile(source, tune=tune)
    assert ("here" in decisions(compiled)["first"].winograd) == bool(tune)
    assert bnnrt.verify(source, compiled, inputs=net.inputs(4)).failures == []


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
def test_direct_layers_are_verified_and_merging_changes_no_bit(monkeypatch, precision):
    if here().sm != 90:
        pytest.skip("the table is for sm_90")
    measured(monkeypatch, 20, 10, 30)
    net, y = tower(side=10)
    source, x = net.model(net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])), net.inputs(5)
    compiled, apart = (bnnrt.compile(source, precision=precision, merge=merge) for merge in (True, False))
    assert len(bnnrt.inspect(compiled)["direct"]) == 3
    assert bnnrt.verify(source, compiled, backend="native").failures == []
    np.testing.assert_array_equal(bnnrt.load(compiled, "native")(x), bnnrt.load(apart, "native")(x))


@pytest.mark.gpu
def test_a_half_precision_model():
    net, y = tower(dtype=np.float16)
    assert_matches(net.model(y), bnnrt.compile(net.model(y), winograd="always"), net.inputs(3), "cuda", 4e-3)
