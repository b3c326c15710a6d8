"""The functions take a model in any form, and name a wrong argument. A loaded model can go to another process."""

import inspect
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import bnnrt
from bnnrt.models import EXAMPLE
from support.networks import Net

IMAGES = np.random.default_rng(0).random((5, 1, 28, 28), np.float32)
FUNCTIONS = ["bench", "build", "compile", "convert", "deploy", "export", "inspect", "load", "verify"]


@pytest.fixture(scope="module")
def converted():
    return bnnrt.convert(EXAMPLE, verify=False).model


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, lambda _: ir.load(EXAMPLE)])
def test_a_model_in_memory_converts_as_its_file_does(form, converted):
    given = form(EXAMPLE.read_bytes())
    before = str(given)
    assert bnnrt.convert(given, verify=False).model.graph == converted.graph
    assert bnnrt.inspect(given)["stage"] == "source"
    assert str(given) == before


def test_a_callers_ir_model_is_not_compiled_in_place(converted):
    given = ir.from_proto(converted)
    assert bnnrt.inspect(bnnrt.compile(given, arch="sm_90").SerializeToString())["stage"] == "compiled"
    assert bnnrt.inspect(given)["stage"] == "converted"


def test_an_ir_model_may_be_unsorted_but_not_damaged(converted):
    given = ir.load(EXAMPLE)
    given.graph.remove(first := given.graph[0])
    with pytest.raises(bnnrt.BnnrtError, match="damaged: nothing produces"):
        bnnrt.convert(given)
    given.graph.append(first)
    np.testing.assert_array_equal(bnnrt.load(given, "cpu")(IMAGES), bnnrt.load(converted, "cpu")(IMAGES))
    assert given.graph[-1] is first


def test_an_ir_models_external_weights_are_read_and_kept(tmp_path, converted):
    ir.save(ir.load(EXAMPLE), tmp_path / "split.onnx", external_data="weights.bin")
    conversion = bnnrt.convert(ir.load(tmp_path / "split.onnx"), verify=False)
    assert conversion.model.graph == converted.graph
    with pytest.raises(bnnrt.BnnrtError, match="overwrite"):
        conversion.save(tmp_path / "weights.bin")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "not an ONNX model"),
        (b"PK\x03\x04", "zip archive, such as a PyTorch checkpoint"),
        ("\x08\x08\0", "give a model's content as bytes"),
        (None, "model must be a path, .* not a NoneType"),
        (IMAGES, "not a ndarray"),
        ({"weight": 1}, "not a dict"),
    ],
)
def test_what_is_no_model(given, cause):
    with pytest.raises(bnnrt.BnnrtError, match=cause):
        bnnrt.load(given)


@pytest.mark.parametrize("function", [getattr(bnnrt, name) for name in FUNCTIONS], ids=lambda own: own.__name__)
def test_every_argument_is_named_when_it_is_wrong(function, tmp_path):
    parameters = inspect.signature(function).parameters
    model, *others = (name for name, own in parameters.items() if own.default is own.empty)
    right = {model: EXAMPLE} | dict.fromkeys(others, tmp_path / "out.plan")
    for name in parameters:
        with pytest.raises(bnnrt.BnnrtError, match=name.rstrip("s")):
            function(**right | {name: object()})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ({"precison": "fp16"}, "no argument 'precison': did you mean 'precision'"),
        ({"tune": 8}, "tune must be a list of whole numbers, not 8"),
        ({"tune": np.array(8)}, "tune must be a list of whole numbers"),
        ({"keep_float": iter([[3]])}, "keep_float must be a name"),
        ({"merge": "false"}, "merge must be True or False"),
        ({"keep_float": [3]}, "keep_float must be a name"),
        ({"shapes": (1, 28, 28)}, "shapes must be a dict"),
        ({"example": IMAGES}, "example goes only with a torch.nn.Module"),
    ],
)
def test_a_wrong_argument_is_a_type_error_too(named, cause):
    with pytest.raises(TypeError, match=cause) as raised:
        bnnrt.load(EXAMPLE, **named)
    assert isinstance(raised.value, bnnrt.BnnrtError)


def test_numpy_scalars_and_iterators_are_arguments(converted):
    assert bnnrt.bench(converted, "cpu", batch=np.int64(2), seconds=np.float32(0), layers=np.False_).batch == 2
    kept = bnnrt.convert(EXAMPLE, verify=False).report.layers[1].name
    assert bnnrt.convert(EXAMPLE, keep_float=iter([kept]), verify=0).report.layers[1].reason


def test_numpy_numbers_reach_tritons_config(converted, tmp_path):
    pytest.importorskip("tritonclient")

    def config(**named):
        return (bnnrt.deploy(converted, tmp_path, cpu=True, **named).folder / "config.pbtxt").read_text()

    assert config(max_batch=np.int64(4), instances=np.uint8(2), gpus=None) == config(max_batch=4, instances=2)
    with pytest.raises(bnnrt.BnnrtError, match="contradict"):
        config(gpus=np.array([0, 1]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: bnnrt.convert(model).save(None), "save: path must be a path, not None"),
        (lambda model: bnnrt.build(model, ""), "it is a folder"),
        (lambda model: bnnrt.bench(model, seconds=10**400), "seconds must be a finite number"),
        (lambda model: bnnrt.bench(model, "cpu", batch=10**12), r"'image' of shape \[10{12}, .* not fit in memory"),
        (lambda model: bnnrt.bench(model, "cpu", batch=10**20), r"'image' of shape \[10{20}, .* not fit in memory"),
        (lambda model: bnnrt.verify(EXAMPLE, model, inputs=IMAGES, labels=[[1], [1, 2]]), "labels must be an array"),
        (lambda model: bnnrt.load(model, "cpu").run(IMAGES), "feeds must be a dict of arrays by name, not ndarray"),
        (lambda _: bnnrt.inspect("n" * 300), "name too long"),
        (lambda _: bnnrt.deploy("model.plan", "repository", example=IMAGES), "example goes only with"),
    ],
)
def test_what_fails_only_in_use_is_named_too(converted, call, cause):
    with pytest.raises(bnnrt.BnnrtError, match=cause):
        call(converted)


@pytest.mark.parametrize("function", [bnnrt.load, bnnrt.inspect, lambda file: bnnrt.deploy(file, "repository")])
def test_an_engine_may_be_any_kind_of_path(tmp_path, function):
    (tmp_path / "model.plan").touch()
    with os.scandir(tmp_path) as entries, pytest.raises(bnnrt.BnnrtError, match=re.escape(f"{tmp_path}/model.plan")):
        function(next(entries))


def test_pytorch_is_not_imported():
    code = f"import sys, bnnrt; bnnrt.inspect(open({str(EXAMPLE)!r}, 'rb').read()); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("backend", ["cpu", *(pytest.param(own, marks=pytest.mark.gpu) for own in ("native", "cuda"))])
def test_a_worker_process_takes_a_loaded_model(converted, backend, tmp_path):
    onnx.save(converted, tmp_path / "gone.onnx")
    model = bnnrt.load(tmp_path / "gone.onnx", backend, precision=None if backend == "cpu" else "fp16")
    (tmp_path / "gone.onnx").unlink()
    again = pickle.loads(pickle.dumps(model))
    assert again.backend == backend
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(again, IMAGES).result(), model(IMAGES), strict=True)


def test_a_pickled_model_keeps_its_signature():
    net = Net(4, 1, 1)
    model = bnnrt.load(net.model(net.Squeeze(net.Relu(net.x))), "cpu")
    assert pickle.loads(pickle.dumps(model)).signature == model.signature


@pytest.mark.parametrize("backend", ["cpu", pytest.param("native", marks=pytest.mark.gpu)])
def test_a_fork(backend):
    code = f"""
import os, numpy, bnnrt
model, x = bnnrt.load({str(EXAMPLE)!r}, {backend!r}), numpy.ones((300, 1, 28, 28))
y = model(x)
if os.fork():
    os.wait()
else:
    try:
        print((model(x) == y).all(), flush=True)
    except bnnrt.BnnrtError as error:
        print(error, flush=True)
    os._exit(0)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300).stdout
    assert ("True" if backend == "cpu" else "does not survive a fork") in printed
