"""Bad input gets one line that names the cause, exit status 2, and no output."""

import pickle
import re
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

import bnnrt
from bnnrt.models import EXAMPLE
from bnnrt.runtimes import cuda, engine_builder, tensorrt
from support.networks import Net, assert_matches

no_gpu = pytest.mark.skipif(cuda.has_gpu(), reason="needs a machine without a GPU")


def small():
    net = Net(64)
    return net.model(net.MatMul(net.sign(net.x), net.signs(64, 32)))


def save_with_data(path):
    onnx.save(small(), path, save_as_external_data=True, location="model.onnx.data")
    return path.with_name("model.onnx.data")


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def data_elsewhere(location):
    def write(path):
        outside = save_with_data(path).rename(path.parent.parent / "secret")
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[-1].external_data[0].value = location or str(outside)
        path.write_bytes(model.SerializeToString())

    return write


def linked_data(path):
    data = save_with_data(path)
    data.symlink_to(data.rename(path.parent.parent / "secret"))


def cyclic(path):
    model = small()
    model.graph.node[0].input[0] = model.graph.node[1].output[0]
    onnx.save(model, path)


def huge_constant(path):
    net = Net(4)
    onnx.save(net.model(net.Add(net.x, net.ReduceSum(net.Expand(1, [1 << 20, 1 << 20]), keepdims=0))), path)


def no_weights(path):
    model = small()
    del model.graph.node[-1].input[1]
    onnx.save(model, path)


def training_mode(path):
    net = Net(64)
    x = net.Dropout(net.sign(net.x), 0.5, net.Constant(value=onnx.numpy_helper.from_array(np.array(True))))
    onnx.save(net.model(net.MatMul(x, net.signs(64, 32))), path)


BAD_FILES = {
    "missing": (lambda path: None, "No such file"),
    "folder": (lambda path: path.mkdir(), "Is a directory"),
    "empty": (lambda path: path.touch(), "not an ONNX model"),
    "text": (lambda path: path.write_text("<!DOCTYPE html>"), "not an ONNX model"),
    "truncated": (lambda path: path.write_bytes(EXAMPLE.read_bytes()[:-5000]), "truncated"),
    "lfs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "Git LFS"),
    "checkpoint": (checkpoint, "PyTorch checkpoint"),
    "old checkpoint": (lambda path: path.write_bytes(pickle.dumps({}, 2)), "PyTorch checkpoint"),
    "data missing": (lambda path: save_with_data(path).unlink(), "'model.onnx.data', which is missing"),
    "data truncated": (lambda path: save_with_data(path).write_bytes(b"0"), "model.onnx.data is truncated"),
    "data above": (data_elsewhere("../secret"), "outside its own folder"),
    "data absolute": (data_elsewhere(None), "outside its own folder"),
    "data linked": (linked_data, "outside its own folder"),
    "invalid node": (no_weights, "MatMul 'MatMul_2' is not a valid node"),
    "training mode": (training_mode, r"random numbers.*model\.eval"),
    "cyclic": (cyclic, "cycle"),
    "huge constant": (huge_constant, "constant of 1,099,511,627,776 elements"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_model_leaves_the_old_output_alone(cli, tmp_path, name):
    write, cause = BAD_FILES[name]
    (folder := tmp_path / "model").mkdir()
    write(folder / "model.onnx")
    (output := tmp_path / "out.onnx").write_text("old")
    cli.refuses(cause, "convert", folder / "model.onnx", "-o", output)
    assert output.read_text() == "old"


@pytest.mark.parametrize("name", ["model.onnx", "model.json", "model"])
@pytest.mark.parametrize(("form", "kind"), [("json", "JSON"), ("onnxtxt", "text"), ("textproto", "protobuf text")])
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_a_model_saved_as_text_is_told_its_cure(cli, name, form, kind):
    onnx.save(small(), name, form)
    cli.refuses(f"is ONNX saved as {kind},", "convert", name, "-o", "out.onnx")
    exec(re.search("run (.*)", cli.attempt("inspect", name)[2])[1], {"onnx": onnx})
    assert_matches(small(), "binary.onnx", Net(64).inputs(3))


@pytest.mark.parametrize("name", ["digit.png", "digit.npy"])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "BMP", "TIFF", "WebP"])
def test_an_image_is_not_taken_for_a_pickle(cli, name, kind):
    Image.new("L", (28, 28)).save(name, kind)
    cli.refuses(f"is a {kind} image.*numpy.save", "run", EXAMPLE, "--input", name, "-o", "y.npz")
    cli.refuses(f"is a {kind} image.*numpy.save", "verify", EXAMPLE, "--input", name)


def test_the_libraries_add_no_lines_of_their_own(tmp_path):
    """In a process of its own, since pytest takes the logs of this one."""
    model = small()
    model.graph.node[0].input[0] = "nowhere"
    onnx.save(model, tmp_path / "model.onnx")
    command = [sys.executable, "-m", "bnnrt", "convert", "model.onnx", "-o", "out.onnx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        2,
        "bnnrt: model.onnx is damaged: nothing produces the tensor 'nowhere'\n",
    )


def test_the_host_does_not_warn_of_an_old_attribute(cli):
    net = Net(2, 4, 4)
    x = net.Resize(net.x, "", np.array([1, 1, 2, 2]), coordinate_transformation_mode="tf_half_pixel_for_nn")
    onnx.save(net.model(net.Conv(net.sign(x), net.signs(2, 2, 3, 3))), "model.onnx")
    assert cli.attempt("convert", "model.onnx", "-o", "out.onnx")[::2] == (0, "")


def test_another_librarys_op_converts_unverified(cli):
    net = Net(8)
    model = net.model(net.Relu(net.MatMul(net.sign(net.x), net.signs(8, 2))))
    model.graph.node[-1].domain = "example"
    model.opset_import.add(domain="example", version=1)
    onnx.save(model, "model.onnx")
    cli.refuses("--no-verify.*example:Relu", "convert", "model.onnx", "-o", "out.onnx")
    cli("convert", "model.onnx", "-o", "out.onnx", "--no-verify")
    assert [node.domain for node in onnx.load("out.onnx").graph.node] == ["bnnrt", "bnnrt", "example"]


def test_external_data_converts(tmp_path):
    save_with_data(tmp_path / "model.onnx")
    assert_matches(small(), bnnrt.convert(tmp_path / "model.onnx").model, Net(64).inputs(3))


@pytest.mark.parametrize("command", [["convert"], ["compile", "--arch", "sm_89"], ["build", "--arch", "sm_89"]])
@pytest.mark.parametrize("output", ["model.onnx", "model.onnx.data", "link"])
def test_the_source_is_never_overwritten(cli, tmp_path, command, output):
    save_with_data(tmp_path / "model.onnx")
    (tmp_path / "link").symlink_to("model.onnx")
    cli.refuses("refusing to overwrite the input", *command, "model.onnx", "-o", output)


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("there is no folder", ["convert", EXAMPLE, "-o", "nowhere/out.onnx"]),
        ("is not NAME=SIZE", ["convert", EXAMPLE, "-o", "out", "--shape", "image"]),
        ("no input or axis 'depth'", ["convert", EXAMPLE, "-o", "out", "--shape", "depth=3"]),
        ("'sm_61' is not supported", ["compile", EXAMPLE, "-o", "out", "--arch", "sm_61"]),
        ("is not MIN:OPT:MAX", ["build", EXAMPLE, "-o", "out", "--batch", "1:8"]),
        ("no network 'lenet'", ["zoo", "lenet", "-o", "out"]),
        ("cannot read x.npy", ["run", EXAMPLE, "-o", "out", "--input", "x.npy"]),
        ("not one of NumPy|not a whole .npy", ["run", EXAMPLE, "-o", "out", "--input", EXAMPLE]),
    ],
)
def test_a_bad_option(cli, cause, arguments):
    cli.refuses(cause, *arguments)


@pytest.mark.parametrize(
    ("cause", "save"),
    [
        ("pickles are never loaded", lambda file: np.save(file, np.array([{}]))),
        (r"has the shape \[2, 27, 28\]", lambda file: np.save(file, np.zeros((2, 27, 28)))),
        ("not numbers", lambda file: np.save(file, np.full((1, 1, 28, 28), "a"))),
        ("pickles are never loaded", lambda file: np.savez(file, {})),
        ("pickles are never loaded", lambda file: pickle.dump(np.ones(3), file)),
        ("not a whole .npy or .npz file: save", lambda file: np.savetxt(file, np.ones((2, 3)), delimiter=",")),
        ("'image' holds object", lambda file: np.savez(file, image={}, labels=[1])),
        ("input 'image' is missing", lambda file: np.savez(file, a=0, b=1)),
    ],
)
def test_bad_arrays(cli, tmp_path, cause, save):
    with (tmp_path / "x").open("wb") as file:
        save(file)
    cli.refuses(cause, "run", EXAMPLE, "--input", "x", "-o", "y.npz", "--backend", "cpu")


@no_gpu
@pytest.mark.parametrize(
    "arguments",
    [
        ["compile", EXAMPLE, "-o", "out"],
        ["compile", EXAMPLE, "-o", "out", "--arch", "sm_90", "--tune"],
        ["bench", EXAMPLE, "--backend", "native"],
        ["bench", EXAMPLE, "--backend", "native", "--layers"],
        ["verify", EXAMPLE, "--backend", "cuda"],
    ],
)
def test_a_missing_gpu(cli, arguments):
    cli.refuses("no NVIDIA driver|no GPU", *arguments)


def test_a_missing_tensorrt(cli, monkeypatch):
    monkeypatch.setattr(engine_builder, "tensorrt", tensorrt.tensorrt.__wrapped__)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    cli.refuses("TensorRT is not installed", "build", EXAMPLE, "-o", "out.plan", "--arch", "sm_89")


def test_a_conversion_is_not_saved_over_its_source(tmp_path):
    (source := tmp_path / "trained.onnx").write_bytes(EXAMPLE.read_bytes())
    with pytest.raises(bnnrt.BnnrtError, match="refusing to overwrite"):
        bnnrt.convert(source, verify=False).save(source)


def test_ops_of_a_newer_version(cli):
    model = bnnrt.convert(EXAMPLE, verify=False).model
    next(own for own in model.opset_import if own.domain == "bnnrt").version = 3
    onnx.save(model, "newer.onnx")
    cli.refuses("format version 3", "inspect", "newer.onnx")


@pytest.mark.parametrize(
    ("cause", "command", "output"),
    [
        ("too long", ["convert"], "x" * 300),
        ("taken for an engine", ["convert"], "model.plan"),
        ("not ONNX", ["build"], "model.onnx"),
        ("must end in .npz", ["run", "--input", "x.npy"], "scores.csv"),
    ],
    ids=range(4),
)
def test_a_bad_name_for_the_output(cli, cause, command, output):
    cli.refuses(cause, *command, EXAMPLE, "-o", output)


def test_a_name_that_the_locale_could_not_decode(cli):
    onnx.save(small(), "model.onnx")
    cli.refuses("does not fit the locale", "deploy", "model.onnx", "--cpu", "--triton", "d\udce9p\udcf4t")


def test_inputs_that_python_can_pass():
    model, x = bnnrt.load(small(), "cpu"), np.ones(64)
    with pytest.raises(bnnrt.BnnrtError, match="'x' was given twice"):
        model(x, x=-x)
    with pytest.raises(bnnrt.BnnrtError, match="'x' is not an array"):
        model([[1, 2], [3]])


def test_runs_of_a_fixed_batch_that_cannot_be_joined():
    net = Net(8, batch=4)
    model = bnnrt.load(net.model(net.Transpose(net.MatMul(net.sign(net.x), net.signs(8, 3)))), "cpu")
    assert model(net.inputs(4)).shape == (3, 4)
    with pytest.raises(bnnrt.BnnrtError, match="give 4 rows at a time"):
        model(net.inputs(8))


def test_runs_of_a_fixed_batch_join_what_has_no_batch():
    net = Net(8, batch=4)
    y = net.MatMul(net.sign(net.x), net.signs(8, 3))
    outputs = bnnrt.load(net.model(y, net.ReduceMean(y, keepdims=0)), "cpu")(net.inputs(8))
    assert [array.shape for array in outputs.values()] == [(8, 3), (2,)]
