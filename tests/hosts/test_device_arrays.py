"""Arrays that are already on the GPU, from each library."""

import gc
import os
import queue
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver

import bnnrt
from bnnrt.models import EXAMPLE
from bnnrt.runtimes import cuda
from support import ROOT
from support.networks import Net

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


def test_a_library_with_an_old_array_interface(model, expected):
    cupy = pytest.importorskip("cupy")

    array = cupy.asarray(IMAGES)
    fields = {"version": 2, "shape": array.shape, "typestr": array.dtype.str, "data": (array.data.ptr, False)}
    logits = model(SimpleNamespace(__cuda_array_interface__=fields))
    np.testing.assert_array_equal(cupy.from_dlpack(logits).get(), expected)


def test_an_array_that_is_not_aligned_is_copied(model, expected):
    cupy = pytest.importorskip("cupy")
    images = cupy.asarray(np.r_[np.float32(0), IMAGES.ravel()])[1:].reshape(IMAGES.shape)
    np.testing.assert_array_equal(model(images).get(), expected)


@pytest.fixture(scope="module")
def native(converted):
    """The `cuda` backend waits for its runs."""
    model = bnnrt.load(converted, "native")
    model(IMAGES)
    return model


def busy_stream():
    cuda.gpu().enter()
    torch, stream = pytest.importorskip("torch"), cuda.Stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        torch.cuda._sleep(20 * SPIN)
    return stream


def test_an_input_lives_until_it_has_been_read_and_no_longer(native, expected):
    """Only the capsule owns this producer's memory."""
    cupy, when_freed = pytest.importorskip("cupy"), queue.SimpleQueue()
    arrays, stream = [cupy.asarray(IMAGES)], busy_stream()
    weakref.finalize(arrays[0], lambda: when_freed.put(driver.cuStreamQuery(stream.handle)))

    class Foreign:
        def __dlpack__(self, **options):
            return arrays.pop().__dlpack__(**options)

        def __dlpack_device__(self):
            return 2, 0

    logits = native(Foreign(), stream=stream)
    assert when_freed.get(timeout=60) == (driver.CUresult.CUDA_SUCCESS,)
    np.testing.assert_array_equal(cupy.asarray(logits).get(), expected)


@pytest.mark.parametrize("named", [False, True])
def test_pytorch_may_drop_an_input_at_once(native, expected, named):
    torch = pytest.importorskip("torch")
    images, stream = torch.from_numpy(IMAGES).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        native(torch.zeros_like(images))  # so the next call repeats it
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * SPIN)
        logits = None if named else native(images)
    logits, address = native(images, stream=stream) if named else logits, images.data_ptr()
    del images
    others = [torch.ones(IMAGES.shape, device="cuda") for _ in range(20)]
    assert stream.query() or address not in [other.data_ptr() for other in others]
    stream.synchronize()
    np.testing.assert_array_equal(logits.cpu().numpy(), expected)


@pytest.mark.parametrize("rows", [3, len(IMAGES)])
def test_pytorch_can_capture_calls(native, expected, rows):
    """More of them than would make a graph of our own."""
    torch = pytest.importorskip("torch")
    images, graph = torch.zeros(IMAGES[:rows].shape, device="cuda"), torch.cuda.CUDAGraph()
    out = native(images)
    gc.collect()
    with torch.cuda.graph(graph):
        results = [*(native(images) for _ in range(5)), native(images, out=out)]
    images.copy_(torch.from_numpy(IMAGES[:rows]))
    graph.replay()
    for logits in results:
        np.testing.assert_array_equal(logits.cpu().numpy(), expected[:rows])


def test_the_cuda_backend_refuses_a_capture_without_spoiling_it(converted, native, expected):
    torch, hosted = pytest.importorskip("torch"), bnnrt.load(converted, "cuda")
    images, graph = torch.from_numpy(IMAGES).cuda(), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        with pytest.raises(bnnrt.BnnrtError, match="cannot be captured"):
            hosted(images)
        logits = native(images)
    graph.replay()
    np.testing.assert_array_equal(logits.cpu().numpy(), expected)


@pytest.mark.parametrize("rows", [1, 8, 20])
def test_each_replay_has_its_own_tensors_though_none_has_begun(native, expected, rows):
    torch = pytest.importorskip("torch")
    images = torch.from_numpy(IMAGES).cuda()
    torch.cuda._sleep(4 * SPIN)
    results = [native(images[first : first + rows]) for first in range(16)]
    for first, logits in enumerate(results):
        np.testing.assert_array_equal(logits.cpu().numpy(), expected[first : first + rows])


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_replay_while_others_wait_for_the_whole_gpu(native, expected, own_streams):
    torch = pytest.importorskip("torch")
    images = torch.from_numpy(IMAGES).cuda()
    torch.cuda.synchronize()

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else torch.cuda.default_stream()):
            for first, rows in np.random.default_rng(seed).integers(1, [30, 6], (100, 2)).tolist():
                logits = native(images[first : first + rows])
                torch.cuda.synchronize()
                np.testing.assert_array_equal(logits.cpu().numpy(), expected[first : first + rows])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_a_repeated_call_is_checked_as_the_first_was(native, expected):
    torch = pytest.importorskip("torch")
    memory = torch.from_numpy(np.r_[np.float32(0), IMAGES[:4].ravel()]).cuda()
    images, out = torch.from_numpy(IMAGES[:4]).cuda(), torch.zeros((4, 10), device="cuda")
    for given in (images, images, memory[1:].view(images.shape)):
        assert native(given, out=out.zero_()) is out
        np.testing.assert_equal([out.cpu().numpy(), native(given).cpu().numpy()], [expected[:4]] * 2)
    for cause, given, wrong in (
        ("overlaps input", images, images.view(-1)[-40:].view(4, 10)),
        ("read-only", images, out.clone().requires_grad_()),
        ("not contiguous", images.transpose(2, 3), out),
    ):
        with pytest.raises(bnnrt.BnnrtError, match=cause):
            native(given, out=wrong)


def test_repeated_calls_keep_their_shapes():
    torch, net = pytest.importorskip("torch"), Net(4, 1, 1)
    squeezing = net.model(net.MatMul(net.sign(net.Squeeze(net.x)), net.signs(4, 5)))
    model, on_cpu = (bnnrt.load(squeezing, backend) for backend in ("native", "cpu"))
    for x in [net.inputs(1), net.inputs(3), net.inputs(1)[0]] * 2:
        np.testing.assert_array_equal(model(torch.from_numpy(x).cuda()).cpu().numpy(), on_cpu(x), strict=True)


@pytest.fixture(scope="module")
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    return module


@pytest.mark.parametrize("named", [False, True])
def test_we_wait_for_jax(jax, model, expected, named, monkeypatch):
    """It can order only a stream that it is told of. An allocation may wait too, so the values alone prove little."""

    @jax.jit
    def late(images, square):
        for _ in range(40):
            square = jax.numpy.tanh(square @ square)
        return images + square[0, 0]

    stream, zeros = cuda.Stream() if named else None, jax.numpy.zeros((8192, 8192))
    model(late(jax.numpy.asarray(1 - IMAGES), zeros).block_until_ready(), stream=stream)
    told, export = [], type(zeros).__dlpack__
    monkeypatch.setattr(
        type(zeros), "__dlpack__", lambda x, **given: told.append(given["stream"]) or export(x, **given)
    )
    logits = model(late(jax.numpy.asarray(IMAGES), zeros), stream=stream)
    assert told == [stream.handle if named else 1]
    np.testing.assert_array_equal(jax.numpy.asarray(logits), expected)
    assert isinstance(logits, jax.Array)


@pytest.mark.parametrize("way", ["its own array", "DLPack", "the array interface"])
def test_jax_waits_for_us(jax, native, expected, way):
    def doubled(images, stream):
        foreign = SimpleNamespace(__dlpack__=images.__dlpack__, __dlpack_device__=images.__dlpack_device__)
        logits = native(images if way == "its own array" else foreign, stream=stream)
        return np.asarray(double(jax.dlpack.from_dlpack(logits) if way == "DLPack" else jax.numpy.asarray(logits)))

    double = jax.jit(lambda y: 2 * y)
    images, others = (jax.numpy.asarray(x).block_until_ready() for x in (IMAGES, 1 - IMAGES))
    doubled(others, None)
    np.testing.assert_array_equal(doubled(images, busy_stream()), 2 * expected)


def test_jax_may_donate_an_input_at_once(jax, native, expected):
    clear = jax.jit(lambda x: 0 * x, donate_argnums=0)
    clear(jax.numpy.asarray(IMAGES))
    images, stream = jax.numpy.asarray(IMAGES).block_until_ready(), busy_stream()
    logits = native(images, stream=stream)
    assert not np.asarray(clear(images)).any()
    stream.wait()
    np.testing.assert_array_equal(jax.numpy.asarray(logits), expected)


def test_jax_arrays_are_not_written(jax, native, expected):
    with pytest.raises(bnnrt.BnnrtError, match="read-only"):
        native(jax.numpy.asarray(IMAGES), out=jax.numpy.zeros(expected.shape))


def test_a_tensor_of_another_layout_or_type_is_refused(model):
    images = pytest.importorskip("torch").from_numpy(IMAGES).cuda()
    model(images[:19])
    for cause, tensor in (("not contiguous", images[::2]), ("must be float32", images[:19].half())):
        with pytest.raises(bnnrt.BnnrtError, match=cause):
            model(tensor)


def test_another_layout_type_or_shape_is_refused(model):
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
    example = ROOT / "examples/with_pycuda.py"
    assert (
        subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
        == "GPUArray [1 7]\n"
    )
