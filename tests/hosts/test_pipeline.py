"""Arrays in the host's memory, on their way through pinned buffers."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnnrt
from bnnrt.converters.prepare.read import read
from bnnrt.core.library import check, library
from bnnrt.runtimes import cuda, pipeline
from bnnrt.runtimes.ort import CudaModel
from support.networks import Net

gpu = pytest.mark.gpu
MIB = 1 << 20


@pytest.mark.parametrize("threads", [1, 5])
def test_callers_share_the_copying_threads(threads):
    noise = np.random.default_rng(0).integers(1, 256, 2 * MIB, np.uint8)

    def work(seed):
        rng = np.random.default_rng(seed)
        for nbytes in (0, 1, MIB, *rng.integers(0, MIB, 50).tolist()):
            target, (to, start) = np.zeros(MIB + 200, np.uint8), rng.integers(0, 100, 2).tolist()
            check(library().bnnrt_copy(target.ctypes.data + to, noise.ctypes.data + start, nbytes, threads))
            assert np.array_equal(target[to : to + nbytes], noise[start : start + nbytes])
            assert np.count_nonzero(target) == nbytes

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, range(4)))


@pytest.mark.parametrize("wanted", ["0", "many"])
def test_a_wrong_number_of_threads(monkeypatch, wanted):
    monkeypatch.setenv("BNNRT_COPY_THREADS", wanted)
    with pytest.raises(bnnrt.BnnrtError, match="BNNRT_COPY_THREADS"):
        pipeline.copy_threads.__wrapped__()


@pytest.fixture(scope="module")
def wide():
    """Its inputs fill several slots, and so do its outputs."""
    net = Net(1000)
    weights = net.signs(1000, 1000).astype(np.float32)
    x = net.inputs(9001)
    return net.model(net.MatMul(net.sign(net.x), weights)), x, np.where(x < 0, -1, 1).astype(np.float32) @ weights


@pytest.fixture(scope="module", params=["native", "cuda"])
def model(request, wide):
    return bnnrt.load(wide[0], request.param)


def pinned(array):
    cuda.gpu().enter()
    memory = cuda.Pinned(array.nbytes)
    raw = (ctypes.c_char * array.nbytes).from_address(memory.address)
    raw.owner = memory
    copy = np.frombuffer(raw, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@gpu
@pytest.mark.parametrize("rows", [1, 17, 1100, 2097, 2098, 9001])
@pytest.mark.parametrize("place", [np.array, pinned, np.asfortranarray, np.float64])
def test_a_caller_may_reuse_its_input_at_once(model, wide, rows, place):
    _, x, y = wide
    reused = place(x[:rows].copy())
    first = model(reused)
    reused[...] = x[-rows:]
    second = model(reused)
    reused[...] = 0
    assert np.array_equal(first, y[:rows])
    assert np.array_equal(second, y[-rows:])


@gpu
def test_pinned_arrays_are_not_staged(wide, monkeypatch):
    source, x, y = wide
    model, out = bnnrt.load(source, "native"), pinned(np.zeros_like(y))
    monkeypatch.delattr(pipeline, "_copy")
    model(pinned(x), out=out)
    assert np.array_equal(out, y)


@gpu
def test_an_input_that_onnx_runtime_reads_on_the_cpu_has_arrived():
    net = Net(1000)
    model = CudaModel(read(net.model(net.Hardmax(net.x))))  # which has no CUDA kernel
    for x in (net.inputs(4000), net.inputs(4000)):
        np.testing.assert_array_equal(model(pinned(x)).argmax(1), x.argmax(1))


@gpu
def test_a_part_may_be_larger_than_a_slot(wide):
    source, x, y = wide
    model, out = bnnrt.load(source, "native"), np.zeros_like(y)
    pipeline.run(model.enqueue, [({"x": x}, {model.outputs[0].name: out})], cuda.Pool())
    assert np.array_equal(out, y)


@gpu
def test_a_refused_slice_leaves_nothing_for_the_next_call(model, wide):
    _, x, y = wide
    spoilt = x.astype(np.float64)
    spoilt[-1] = 1e300
    with pytest.raises(bnnrt.BnnrtError, match="float32 cannot"):
        model(spoilt)
    assert np.array_equal(model(x[::-1]), y[::-1])


@gpu
def test_any_number_of_threads_pins_a_bounded_memory(model, wide, monkeypatch):
    (_, x, y), sizes = wide, []
    monkeypatch.setattr(cuda, "Pinned", lambda nbytes, pin=cuda.Pinned: sizes.append(nbytes) or pin(nbytes))

    def work(first):
        return np.array_equal(model(x[first : first + 4500]), y[first : first + 4500])

    with ThreadPoolExecutor(20) as threads:
        assert all(threads.map(work, range(40)))
    assert sum(sizes) <= 256 * MIB
