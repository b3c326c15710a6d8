"""Whole models whose sizes vary, on the GPU backends. tests/hosts/test_engine_backend.py has those for `tensorrt`."""

import functools

import numpy as np
import pytest

import bnnrt
from bnnrt import compiler
from bnnrt.converters.prepare.read import read
from bnnrt.runtimes import cuda, pipeline
from bnnrt.runtimes.model import Signature
from bnnrt.runtimes.ort import CpuModel
from bnnrt.runtimes.pipelined import PipelinedModel
from support.networks import Net
from support.sized_networks import classifier, encoder, upscaler, with_host_nodes

gpu = pytest.mark.gpu
RANGES = {"height": (3, 12, 40), "width": (3, 20, 64)}
IMAGES = [(2, 3, 12, 20), (5, 3, 3, 3), (1, 3, 47, 9), (2, 3, 12, 20), (40, 3, 20, 12), (0, 3, 5, 5)]
TOKENS = [(2, 16, 64), (3, 1, 64), (1, 77, 64), (2, 16, 64)]
CASES = [
    (upscaler, "native", IMAGES),
    (upscaler, "cuda", IMAGES),
    (classifier, "native", IMAGES),
    (with_host_nodes, "cuda", IMAGES[:-1]),
    (encoder, "native", TOKENS),
]
each_case = pytest.mark.parametrize(
    ("make", "backend", "shapes"), CASES, ids=[f"{m.__name__}-{b}" for m, b, _ in CASES]
)


@functools.cache
def converted(make):
    return bnnrt.convert(make(), shapes=RANGES if make is upscaler else None, verify=False).model


@functools.cache
def loaded(make, backend):
    return bnnrt.load(converted(make), backend)


def sample(make, shape):
    x = Net(*shape[1:]).inputs(shape[0])
    return x, loaded(make, "cpu")(x)


@pytest.mark.parametrize("make", [upscaler, classifier, with_host_nodes, encoder])
def test_each_model_compiles_for_any_size(make):
    assert all(program.varies for program in compiler.programs(read(bnnrt.compile(converted(make), arch="sm_90"))))


class PipelinedOnCpu(PipelinedModel):
    timer = run_whole = None

    def _sample_shapes(self, inputs):
        return {self.outputs[0].name: (3, *(2 * size - 4 for size in inputs["x"][2:]))}


def test_a_slice_has_as_many_rows_as_a_slot_holds_at_that_size(monkeypatch):
    on_cpu, rows = CpuModel(read(converted(upscaler))), []

    def run(enqueue, parts, pool):
        for inputs, outputs in parts:
            rows.append(len(inputs["x"]))
            on_cpu.run(inputs, out=outputs)

    monkeypatch.setattr(pipeline, "run", run)
    monkeypatch.setattr(pipeline, "_SLOT_BYTES", 1 << 15)
    monkeypatch.setattr(PipelinedOnCpu, "_pool", None)
    model = PipelinedOnCpu(Signature.of(read(converted(upscaler))))
    for shape, slices in (((5, 3, 4, 4), [5]), ((5, 3, 16, 16), [2, 2, 1]), ((2, 3, 40, 40), [1, 1])):
        (x, y), rows[:] = sample(upscaler, shape), []
        np.testing.assert_array_equal(model(x, out=np.zeros_like(y)), y, strict=True)
        assert rows == slices


@gpu
@each_case
def test_numpy_arrays_may_change_their_size(make, backend, shapes):
    for x, y in (sample(make, shape) for shape in shapes):
        np.testing.assert_array_equal(loaded(make, backend)(x), y, strict=True)
        np.testing.assert_array_equal(loaded(make, backend)(x, out=np.zeros_like(y)), y)


@gpu
@each_case
def test_tensors_on_the_gpu_may_change_their_size(make, backend, shapes):
    torch, model = pytest.importorskip("torch"), loaded(make, backend)
    for x, y in (sample(make, shape) for shape in shapes):
        given, out = torch.from_numpy(x).cuda(), torch.zeros(y.shape, device="cuda")
        for _ in range(5):  # the last ones are replayed
            np.testing.assert_array_equal(model(given).cpu().numpy(), y, strict=True)
        np.testing.assert_array_equal(model(given, out=out).cpu().numpy(), y)
    with pytest.raises(bnnrt.BnnrtError, match="must be float32"):
        model(torch.zeros(shapes[0], device="cuda"), out=torch.zeros(2, 3, 4, device="cuda"))


@gpu
@pytest.mark.parametrize("backend", ["native", "cuda"])
@pytest.mark.parametrize("size", [(2, 9), (9, 1), (0, 9)])
def test_a_size_that_is_too_small_is_an_error_and_spoils_nothing(backend, size):
    torch, model = pytest.importorskip("torch"), loaded(upscaler, backend)
    for small in (np.zeros((2, 3, *size), np.float32), torch.zeros(2, 3, *size, device="cuda")):
        with pytest.raises(bnnrt.BnnrtError):
            model(small)
    x, y = sample(upscaler, IMAGES[0])
    np.testing.assert_array_equal(model(x), y)


@gpu
@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_a_frame_that_outgrows_a_slot_pins_no_more(backend, monkeypatch):
    (x, y), sizes = sample(upscaler, (2, 3, 1080, 1920)), []
    monkeypatch.setattr(cuda, "Pinned", lambda nbytes, pin=cuda.Pinned: sizes.append(nbytes) or pin(nbytes))
    assert np.array_equal(loaded(upscaler, backend)(x), y)
    assert sum(sizes) <= 32 << 20


@gpu
@pytest.mark.parametrize(("make", "backend"), [(upscaler, "native"), (with_host_nodes, "cuda")])
def test_verify_takes_the_gpu_by_default(make, backend):
    verification = bnnrt.verify(make(), converted(make))
    assert (verification.backend, verification.failures) == (backend, [])
    assert bnnrt.load(converted(make)).backend == backend


@gpu
def test_bench_takes_any_size_of_a_compiled_model_and_the_layers_of_a_converted_one():
    compiled = bnnrt.compile(converted(upscaler))
    assert bnnrt.bench(compiled, seconds=0, shapes={"height": 9}).sizes == {"x": (3, 9, 20)}
    result = bnnrt.bench(converted(upscaler), seconds=0, layers=True)
    assert (result.sizes, result.notes) == ({"x": (3, 12, 20)}, [])
    assert "valid" in [layer.name for layer in result.layers]


@gpu
def test_tuning_the_usual_size_changes_no_bit():
    model = bnnrt.load(converted(upscaler), "native", tune=[2])
    for x, y in (sample(upscaler, shape) for shape in IMAGES[:3]):
        np.testing.assert_array_equal(model(x), y)
