"""Arrays that are already on the GPU, from each library."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from networks import Net

import bnnrt
from bnnrt.models import EXAMPLE

pytestmark = pytest.mark.gpu

IMAGES = np.random.default_rng(0).integers(0, 2, (37, 1, 28, 28)).astype(np.float32)
SPIN = 50_000_000  # cycles, for which a stream holds back the input


@pytest.fixture(scope="module")
def converted():
    return bnnrt.convert(EXAMPLE, verify=False).model


@pytest.fixture(scope="module")
def expected(converted):
    return bnnrt.load(converted, "cpu")(IMAGES)


@pytest.fixture(scope="module", params=["native", "cuda"])
def model(request, converted):
    return bnnrt.load(converted, request.param)


@pytest.mark.parametrize("named", [False, True])
def test_pytorch_on_the_callers_stream(model, expected, named):
    torch = pytest.importorskip("torch")
    images, late, stream = (
        torch.from_numpy(IMAGES).cuda(),
        torch.zeros(IMAGES.shape, device="cuda"),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SPIN)
        late.copy_(images)
        logits = None if named else model(late)
    logits = model(late, stream=stream) if named else logits
    stream.synchronize()
    np.testing.assert_array_equal(logits.cpu().numpy(), expected)
    np.testing.assert_array_equal(model(images[4]).cpu().numpy(), expected[4:5])
    assert model(images[:0]).shape == (0, 10)


def test_cupy(model, expected):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_array_equal(model(cupy.asarray(IMAGES)).get(), expected)
    np.testing.assert_array_equal(model(cupy.asarray(IMAGES)).get(), expected)


def test_a_library_that_speaks_only_dlpack(model, expected):
    cupy = pytest.importorskip("cupy")

    class Foreign:
        array = cupy.asarray(IMAGES)
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    np.testing.assert_array_equal(cupy.asarray(model(Foreign())).get(), expected)


def test_what_would_need_a_copy_is_refused(model):
    cupy = pytest.importorskip("cupy")
    images = cupy.asarray(IMAGES)
    for cause, array in (
        ("not contiguous", images[::2]),
        ("must be float32", images.astype("f2")),
        ("shape", images[:, :, 1:].copy()),
    ):
        with pytest.raises(bnnrt.BnnrtError, match=cause):
            model(array)


def test_an_output_with_rows_of_its_own_is_not_overrun():
    cupy, net = pytest.importorskip("cupy"), Net(8)
    model = bnnrt.load(net.model(net.Reshape(net.MatMul(net.sign(net.x), net.signs(8, 6)), [-1, 3])), "cuda")
    assert model(net.inputs(4)).shape == (8, 3)
    with pytest.raises(bnnrt.BnnrtError, match=r"(?i)shape"):
        model(cupy.asarray(net.inputs(4)))


def test_the_pycuda_example():
    pytest.importorskip("pycuda")
    example = Path(__file__).parent.parent / "examples/with_pycuda.py"
    assert (
        subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
        == "GPUArray [1 7]\n"
    )
