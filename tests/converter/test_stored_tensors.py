"""Weights in every place where ONNX allows a tensor, in the model's file and beside it."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import bnnrt
from bnnrt.converters.prepare.read import read

WEIGHTS = np.array([[0, 2, 0], [-3, 0, 5]], np.float32)
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def inline(array, name="w"):
    return numpy_helper.from_array(array, name)


def external(array, name="w"):
    tensor = inline(array, name)
    Path(f"{name}.data").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, f"{name}.data")
    tensor.ClearField("raw_data")
    return tensor


def sparse(store, indices=None, shape=WEIGHTS.shape):
    indices = np.flatnonzero(WEIGHTS) if indices is None else indices
    return helper.make_sparse_tensor(store(WEIGHTS[WEIGHTS != 0]), store(indices, "indices"), shape)


def node(op_type, *inputs, **attributes):
    return helper.make_node(op_type, inputs, ["w"], domain="" if onnx.defs.has(op_type) else "local", **attributes)


def info(name, shape=WEIGHTS.shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def branch(*nodes, **tensors):
    return helper.make_graph([*nodes, helper.make_node("Identity", ["w"], ["v"])], "branch", [], [info("v")], **tensors)


def either(graph):
    condition = helper.make_node("Constant", [], ["condition"], value=inline(np.array(True), "condition"))
    choice = helper.make_node("If", ["condition"], ["chosen"], then_branch=graph, else_branch=graph)
    return [condition, choice]


def model(*nodes, functions=(), **tensors):
    """It adds what the last node gives to its input."""
    add = helper.make_node("Add", ["x", nodes[-1].output[0] if nodes else "w"], ["y"])
    shape = ["N", *WEIGHTS.shape]
    graph = helper.make_graph([*nodes, add], "test", [info("x", shape)], [info("y", shape)], **tensors)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions, ir_version=10)


def called(*body, defaults=(), **given):
    function = helper.make_function("local", "Weights", [], body[-1].output, body, OPSETS[:1], list(given), defaults)
    return model(node("Weights", **given), functions=[function])


def referring():
    constant = node("Constant")
    constant.attribute.add(name="value", type=AttributeProto.TENSOR, ref_attr_name="weights")
    return constant


RUNNABLE = {
    "initializer": lambda store: model(initializer=[store(WEIGHTS)]),
    "constant": lambda store: model(node("Constant", value=store(WEIGHTS))),
    "sparse initializer": lambda store: model(sparse_initializer=[sparse(store)]),
    "sparse by coordinates": lambda store: model(sparse_initializer=[sparse(store, np.argwhere(WEIGHTS))]),
    "sparse constant": lambda store: model(node("Constant", sparse_value=sparse(store))),
    "subgraph's initializer": lambda store: model(*either(branch(initializer=[store(WEIGHTS)]))),
    "subgraph's constant": lambda store: model(*either(branch(node("Constant", value=store(WEIGHTS))))),
    "subgraph's sparse": lambda store: model(*either(branch(sparse_initializer=[sparse(store)]))),
    "function's constant": lambda store: called(node("Constant", value=store(WEIGHTS))),
    "function's subgraph": lambda store: called(*either(branch(initializer=[store(WEIGHTS)]))),
    "function's argument": lambda store: called(referring(), weights=store(WEIGHTS)),
    "function's default": lambda store: called(
        referring(), defaults=[helper.make_attribute("weights", store(WEIGHTS))]
    ),
}
# Only another library's op takes a list.
LISTS = {
    "tensors": lambda store: model(node("Foreign", tables=[store(WEIGHTS)])),
    "graphs": lambda store: model(node("Foreign", bodies=[branch(initializer=[store(WEIGHTS)])])),
}
UNREAD = {"sparse tensors": lambda store: model(node("Foreign", tables=[sparse(store)]))}


def save(made):
    Path("model.onnx").write_bytes(made.SerializeToString())


@pytest.mark.parametrize("store", [inline, external])
@pytest.mark.parametrize("place", RUNNABLE)
def test_the_weights_are_found_from_another_folder(cli, monkeypatch, tmp_path, place, store):
    save(RUNNABLE[place](store))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("convert", "../model.onnx", "-o", "out.onnx")
    np.testing.assert_array_equal(bnnrt.load("out.onnx", "cpu")(np.ones((1, 2, 3))), [WEIGHTS + 1])


@pytest.mark.parametrize("place", LISTS)
def test_a_lists_weights_are_loaded(cli, place):
    save(LISTS[place](external))
    assert WEIGHTS.tobytes() not in Path("model.onnx").read_bytes()
    assert WEIGHTS.tobytes() in ir.to_proto(read("model.onnx")).SerializeToString()


@pytest.mark.parametrize("place", RUNNABLE | LISTS | UNREAD)
def test_no_output_replaces_the_weights(cli, place):
    save((RUNNABLE | LISTS | UNREAD)[place](external))
    cause = "may be sparse" if place in UNREAD else "refusing to overwrite the input"
    for name in ["w.data", "indices.data"] if "sparse" in place else ["w.data"]:
        cli.refuses(cause, "convert", "model.onnx", "-o", name)
        cli.refuses(cause, "run", "model.onnx", "--input", "x.npy", "-o", name)


@pytest.mark.parametrize("place", RUNNABLE | LISTS)
def test_missing_weights_are_named(cli, place):
    save((RUNNABLE | LISTS)[place](external))
    Path("w.data").unlink()
    cli.refuses("'w.data', which is missing", "convert", "model.onnx", "-o", "out.onnx")


@pytest.mark.parametrize(
    ("cause", "made"),
    [
        ("only a Constant's attribute may be sparse", UNREAD["sparse tensors"](inline)),
        ("1,099,511,627,776 elements", model(sparse_initializer=[sparse(inline, shape=[1 << 20, 1 << 20])])),
        ("damaged", model(sparse_initializer=[sparse(inline, np.array([1, 3, 6]))])),
        ("damaged", model(sparse_initializer=[sparse(inline, np.argwhere(WEIGHTS) - 1)])),
    ],
    ids=["attribute", "huge", "past the end", "negative"],
)
def test_a_bad_sparse_tensor(cli, cause, made):
    save(made)
    cli.refuses(cause, "convert", "model.onnx", "-o", "out.onnx")


def test_the_callers_model_stays_sparse():
    source = RUNNABLE["sparse initializer"](inline)
    bnnrt.convert(source)
    assert source == RUNNABLE["sparse initializer"](inline)
