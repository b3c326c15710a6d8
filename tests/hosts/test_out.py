"""`out=`, on each backend and in each kind of memory."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.runtimes import ort
from support.networks import Net, run_source

gpu = pytest.mark.gpu
NET = Net(8)
WEIGHTS = [NET.signs(8, 8), NET.signs(8, 3)]
X = NET.inputs(6)


def source(outputs=1):
    net = Net(8)
    return net.model(*(net.MatMul(net.sign(net.x), weights) for weights in WEIGHTS[:outputs]))


def expected(outputs=1):
    return run_source(source(outputs), X)


(Y,) = expected().values()


@pytest.fixture(
    params=[
        ("cpu", "numpy"),
        *(pytest.param((b, kind), marks=gpu) for b in ("native", "cuda") for kind in ("numpy", "torch", "cupy")),
    ],
    ids="-".join,
)
def place(request):
    """A backend, and how to put an array where the caller has it and to get it back."""
    backend, kind = request.param
    library = pytest.importorskip(kind)
    put, get = {
        "numpy": (np.array, np.array),
        "torch": (lambda x: library.from_numpy(x).cuda(), lambda x: x.cpu().numpy()),
        "cupy": (lambda x: library.asarray(x), lambda x: x.get()),
    }[kind]
    return SimpleNamespace(load=lambda model: bnnrt.load(model, backend), put=put, get=get)


def sevens(*shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


def test_the_result_is_the_callers_array(place):
    model, out = place.load(source()), place.put(sevens(8, 8))
    middle = out[1:7]
    assert model(place.put(X), out=middle) is middle
    np.testing.assert_array_equal(place.get(out), np.vstack([sevens(1, 8), Y, sevens(1, 8)]))


def test_an_array_that_is_not_aligned(place):
    out = place.put(sevens(49))
    place.load(source())(place.put(X), out=out[1:].reshape(6, 8))
    np.testing.assert_array_equal(place.get(out), np.r_[7, Y.ravel()])


def test_several_outputs_by_name(place):
    model, wanted = place.load(source(2)), expected(2)
    out = {name: place.put(sevens(*y.shape)) for name, y in wanted.items()}
    results = model(place.put(X), out=out)
    assert all(results[name] is out[name] for name in wanted)
    np.testing.assert_equal({name: place.get(y) for name, y in out.items()}, wanted)


@pytest.mark.parametrize("rows", [1, 3])
def test_an_output_that_loses_a_batch_of_one(place, rows):
    net = Net(4, 1, 1)
    squeezing = net.model(net.MatMul(net.sign(net.Squeeze(net.x)), net.signs(4, 5)))
    model, x = place.load(squeezing), net.inputs(rows)
    (wanted,) = run_source(squeezing, x).values()
    out = place.put(sevens(*wanted.shape))
    np.testing.assert_array_equal(place.get(model(place.put(x), out=out)), wanted, strict=True)


def test_a_wrong_array_is_refused_and_nothing_is_written(place):
    model, x = place.load(source(2)), place.put(X)
    (first, second), right = expected(2), place.put(sevens(6, 8))
    for cause, wrong in (
        (r"is float32\[5, 3\], and must be float32\[6, 3\]", place.put(sevens(5, 3))),
        (r"is float64\[6, 3\], and must be float32", place.put(sevens(6, 3, dtype=np.float64))),
        ("not contiguous", place.put(sevens(12, 3))[::2]),
        ("overlaps input", x.reshape(16, 3)[10:]),
        ("overlaps out", right.reshape(16, 3)[:6]),
        ("must be (a NumPy array|on the GPU)", sevens(6, 3).tolist()),
    ):
        with pytest.raises(bnnrt.BnnrtError, match=cause):
            model(x, out={first: right, second: wrong})
    for incomplete in (right, {first: right}, {first: right, "other": right}):
        with pytest.raises(bnnrt.BnnrtError, match="an array for each of the outputs"):
            model(x, out=incomplete)
    np.testing.assert_equal([place.get(right), place.get(x)], [sevens(6, 8), X])


def test_a_read_only_array_is_refused():
    out = sevens(6, 8)
    out.flags.writeable = False
    with pytest.raises(bnnrt.BnnrtError, match="read-only"):
        bnnrt.load(source(), "cpu")(X, out=out)


@gpu
def test_a_tensor_with_a_gradient_or_in_the_other_memory_is_refused():
    torch, model = pytest.importorskip("torch"), bnnrt.load(source(), "native")
    x = torch.from_numpy(X).cuda()
    for cause, given, out in (
        ("read-only", x, torch.zeros((6, 8), device="cuda", requires_grad=True)),
        ("must be on the GPU", x, sevens(6, 8)),
        ("must be a NumPy array", X, torch.zeros_like(x)),
    ):
        with pytest.raises(bnnrt.BnnrtError, match=cause):
            model(given, out=out)


def test_slices_fill_it_unless_one_is_refused(monkeypatch):
    monkeypatch.setattr(ort, "HOST_BYTES", 1)
    model, out = bnnrt.load(source(), "cpu"), sevens(6, 8)
    with pytest.raises(bnnrt.BnnrtError, match="float32 cannot"):
        model(np.vstack([X[:5], np.full((1, 8), 1e300)]), out=out)
    np.testing.assert_array_equal(out, sevens(6, 8))
    np.testing.assert_array_equal(model(X, out=out), Y)


def test_an_input_may_still_be_called_out():
    np.testing.assert_array_equal(bnnrt.load(source(), "cpu")(out=X), Y)
    net = Net(8)
    two = net.model(net.Add(net.MatMul(net.sign(net.x), WEIGHTS[0]), "out"))
    two.graph.input.append(onnx.helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, ["N", 8]))
    np.testing.assert_array_equal(bnnrt.load(two, "cpu")(X, out=X), Y + X)
