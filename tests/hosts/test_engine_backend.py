"""The `tensorrt` backend's own logic: profiles, types, slices, graphs, streams, and `build`'s trial.

A stand-in takes TensorRT's place, and runs the same plugin code through `native`. Its methods are held against the
real bindings. tests/hosts/test_tensorrt.py has the test with a real engine.
"""

import gc
import hashlib
import inspect
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from cuda.bindings import driver

import bnnrt
from bnnrt import api, compiler, sizing
from bnnrt.converters.graph.write import serialise
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.models import EXAMPLE
from bnnrt.runtimes import cuda, engine
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.manifest import Manifest
from bnnrt.runtimes.model import Signature
from bnnrt.runtimes.native import Executor, NativeModel
from bnnrt.runtimes.tensorrt import TensorRT
from bnnrt.tools.benchmark import timed
from support.networks import Net
from support.sized_networks import upscaler

PROFILES = [(1, 4, 8), (16, 32, 64)]
IMAGES = np.random.default_rng(0).integers(0, 2, (140, 1, 28, 28)).astype(np.float32)


class Runtime:
    __slots__ = ("engine_host_code_allowed",)

    def __init__(self, logger):
        pass

    def get_plugin_registry(self):
        return IPluginRegistry()

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(serialized_engine)


class IPluginRegistry:
    __slots__ = ("parent_search_enabled",)


class ICudaEngine:
    """Runs the model's one node of ours. The tests' other nodes are casts of float64, which TensorRT has not."""

    def __init__(self, serialized):
        (node,) = filter(nodes.is_compiled, read(onnx.load_from_string(serialized)).graph)
        self._executor = Executor(compiler.program_of(node), compiler.constants_of(node), cuda.Stream())

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name="FLOAT")

    def create_execution_context(self):
        return IExecutionContext(self._executor)


class IExecutionContext:
    active_optimization_profile = 0
    _executions = 0

    def __init__(self, executor):
        self._executor, self._addresses = executor, {}
        self._workspace = cuda.Buffer(executor.program.workspace_bytes(PROFILES[-1][-1]))

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.active_optimization_profile = profile_index
        return True

    def set_input_shape(self, name, shape):
        self._batch, (least, _, most) = shape[0], PROFILES[self.active_optimization_profile]
        return name == "image" and least <= shape[0] <= most

    def get_tensor_shape(self, name):
        return {"image": (self._batch, 1, 28, 28), "logits": (self._batch, 10)}[name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % 256 == 0

    def execute_async_v3(self, stream_handle):
        IExecutionContext._executions += 1
        inputs, outputs = [self._addresses["image"]], [self._addresses["logits"]]
        self._executor.enqueue(self._batch, inputs, outputs, self._workspace.address, stream_handle)
        return True


@pytest.mark.parametrize("edition", ["tensorrt", "tensorrt_rtx", "tensorrt_lean"])
def test_the_stand_in_has_only_what_the_real_bindings_have(edition):
    if not find_spec(edition):
        pytest.skip(f"needs {edition}")
    members = [
        (kind.__name__, name, member)
        for kind in (Runtime, IPluginRegistry, ICudaEngine, IExecutionContext)
        for name, member in vars(kind).items()
        if not name.startswith("_")
    ]
    script = f"import {edition} as trt\n" + "".join(
        f"print(repr(trt.{kind}.{name}.__doc__))\n" for kind, name, _ in members
    )
    docs = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    for (_, name, member), doc in zip(members, docs.splitlines(), strict=True):
        if inspect.isfunction(member):
            assert re.search(rf"{name}\(" + ".*?".join(f"{own}: " for own in inspect.signature(member).parameters), doc)


class Builder:
    def __init__(self, options):
        pass

    def check(self, targets):
        pass

    def build(self, model, targets):
        built, signature = serialise(model).SerializeToString(), Signature.of(model)
        return built, Manifest(
            bnnrt="0",
            program_version=1,
            runtime="stand-in",
            runtime_version="1",
            version_compatible=False,
            architectures=[target.arch for target in targets],
            precision="exact",
            profiles=[{signature.inputs[0].name: sizes} for sizes in PROFILES],
            inputs=[info.to_dict() for info in signature.inputs],
            outputs=[info.to_dict() for info in signature.outputs],
            independent_rows=signature.independent_rows,
            plugins=[nodes.FUSED_LAYERS],
            host_ops=nodes.host_ops(model.graph),
            plugin_library="separate",
            options=None,
            forms={},
            engine_bytes=len(built),
            engine_sha256=hashlib.sha256(built).hexdigest(),
            sizes=sizing.sizes_of(model).to_list(),
        )


@pytest.fixture(scope="module")
def converted():
    return bnnrt.convert(EXAMPLE, verify=False).model


@pytest.fixture
def in_float64(converted):
    model = onnx.ModelProto()
    model.CopyFrom(converted)
    graph = model.graph
    graph.node[0].input[0], graph.node[-1].output[0] = "narrow image", "narrow logits"
    graph.node.insert(0, onnx.helper.make_node("Cast", ["image"], ["narrow image"], to=onnx.TensorProto.FLOAT))
    graph.node.append(onnx.helper.make_node("Cast", ["narrow logits"], ["logits"], to=onnx.TensorProto.DOUBLE))
    for value in (*graph.input, *graph.output):
        graph.value_info.add(name=f"narrow {value.name}", type=value.type)
        value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return model


@pytest.fixture
def stand_in(monkeypatch):
    module = SimpleNamespace(Runtime=Runtime, __name__="stand-in", __version__="1")
    monkeypatch.setattr(engine, "tensorrt", lambda: TensorRT(module, SimpleNamespace(errors=[])))
    monkeypatch.setattr(api, "EngineBuilder", Builder)


@pytest.fixture
def load(stand_in, tmp_path):
    def built(model):
        bnnrt.build(model, tmp_path / "model.plan", verify=False)
        return bnnrt.load(tmp_path / "model.plan")

    return built


@pytest.fixture
def model(load, converted):
    return load(converted)


def after_each_run(monkeypatch, action):
    def execute_async_v3(self, stream_handle, execute=IExecutionContext.execute_async_v3):
        return execute(self, stream_handle) and action(self, stream_handle)

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", execute_async_v3)


@pytest.mark.gpu
def test_any_number_of_rows_and_repeated_shapes_replay_a_graph(model):
    expected = bnnrt.load(EXAMPLE, "cpu")(IMAGES)
    for rows in (3, 0, 12, 140, 64, 1):
        np.testing.assert_array_equal(model(IMAGES[:rows]), expected[:rows], strict=True)
    before = IExecutionContext._executions
    for first in range(9):
        np.testing.assert_array_equal(model(IMAGES[first : first + 5]), expected[first : first + 5])
    assert IExecutionContext._executions - before == 2  # one plain run and one capture
    assert model.timer({"image": IMAGES[:20]})() > 0


@pytest.mark.gpu
def test_bench_begins_at_the_least_batch_of_the_profiles(monkeypatch, request):
    monkeypatch.setitem(globals(), "PROFILES", PROFILES[1:])
    assert timed(request.getfixturevalue("model"), "exact", None, 0).batch == 16


@pytest.mark.gpu
def test_arrays_on_the_gpu(model):
    cupy = pytest.importorskip("cupy")
    expected = model(IMAGES[:20])
    np.testing.assert_array_equal(model(cupy.asarray(IMAGES[:20])).get(), expected)
    np.testing.assert_array_equal(model(IMAGES[:20]), expected)
    with pytest.raises(bnnrt.BnnrtError, match="none of the engine's profiles"):
        model(cupy.asarray(IMAGES))


@pytest.mark.gpu
def test_threads_fill_their_own_arrays_in_slices(model, converted):
    expected = bnnrt.load(converted, "cpu")(IMAGES)

    def work(rows):
        return np.array_equal(model(IMAGES[-rows:], out=np.zeros((rows, 10), np.float32)), expected[-rows:])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(60, 141, 4)))


@pytest.mark.gpu
def test_a_callers_graph_outlives_other_runs(model):
    torch, expected = pytest.importorskip("torch"), model(IMAGES[:20])
    images, graph = torch.zeros(IMAGES[:20].shape, device="cuda"), torch.cuda.CUDAGraph()
    model(images)
    gc.collect()
    with torch.cuda.graph(graph):
        logits = model(images)
    np.testing.assert_array_equal(model(IMAGES[:3]), expected[:3])
    images.copy_(torch.from_numpy(IMAGES[:20]))
    graph.replay()
    np.testing.assert_array_equal(logits.cpu().numpy(), expected)


@pytest.mark.gpu
def test_an_output_that_would_overrun_its_array_is_refused(model, monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(IExecutionContext, "get_tensor_shape", lambda self, name: (2 * self._batch, 10))
    before = IExecutionContext._executions
    for _ in range(2):
        with pytest.raises(bnnrt.BnnrtError, match=r"has the shape \[8, 10\]"):
            model(cupy.asarray(IMAGES[:4]))
    assert IExecutionContext._executions == before


@pytest.mark.gpu
def test_an_array_that_is_not_aligned_for_tensorrt_is_copied(model):
    images = pytest.importorskip("cupy").asarray(IMAGES)[1:6]
    assert images.data.ptr % 256
    np.testing.assert_array_equal(model(images).get(), model(IMAGES[1:6]))


@pytest.mark.gpu
def test_float64_is_converted_at_the_edges(load, converted, in_float64):
    model, expected = load(in_float64), bnnrt.load(converted, "cpu")(IMAGES[:5]).astype(np.float64)
    images = IMAGES[:5].astype(np.float64)
    for _ in range(3):
        np.testing.assert_array_equal(model(images), expected, strict=True)
    with pytest.raises(bnnrt.BnnrtError, match="float32 cannot"):
        model(images * 1e300)
    np.testing.assert_array_equal(model(pytest.importorskip("cupy").asarray(images)).get(), expected, strict=True)


@pytest.mark.gpu
def test_an_engine_that_cannot_be_captured_is_enqueued(model, converted, monkeypatch):
    def wait(context, stream):
        return driver.cuStreamSynchronize(stream) == (driver.CUresult.CUDA_SUCCESS,)

    after_each_run(monkeypatch, wait)
    expected, before = bnnrt.load(converted, "cpu")(IMAGES[:13]), IExecutionContext._executions
    for first in range(9):
        np.testing.assert_array_equal(model(IMAGES[first : first + 5]), expected[first : first + 5])
    assert IExecutionContext._executions - before == 10  # one capture is tried
    assert model.timer({"image": IMAGES[:20]})() > 0


class AnySizeEngine(ICudaEngine):
    def __init__(self, serialized):
        self._model = NativeModel(read(onnx.load_from_string(serialized)))

    def create_execution_context(self):
        return AnySizeContext(self._model)


class AnySizeContext(IExecutionContext):
    def __init__(self, model):
        self._model, self._addresses = model, {}

    def set_input_shape(self, name, shape):
        batch, _, height, width = self._shape = shape
        least, _, most = PROFILES[self.active_optimization_profile]
        return least <= batch <= most and 3 <= height <= 40 and 3 <= width <= 64

    def get_tensor_shape(self, name):
        return (*self._shape[:2], *(2 * size - 4 for size in self._shape[2:]))

    def execute_async_v3(self, stream_handle):
        shapes = {"x": self._shape} | {name: self.get_tensor_shape(name) for name, _, _ in self._model.outputs}
        views = [{name: View(self._addresses[name], shape, np.dtype(np.float32))} for name, shape in shapes.items()]
        self._model.enqueue(*views, stream_handle)
        return True


@pytest.fixture
def any_size(stand_in, monkeypatch, tmp_path):
    monkeypatch.setitem(globals(), "ICudaEngine", AnySizeEngine)
    shapes = {"height": (3, 12, 40), "width": (3, 20, 64)}
    return bnnrt.build(upscaler(), path := tmp_path / "any.plan", shapes=shapes), path


@pytest.mark.gpu
def test_an_engine_takes_every_size_in_its_range(any_size):
    torch, model, on_cpu = pytest.importorskip("torch"), bnnrt.load(any_size[1]), bnnrt.load(upscaler(), "cpu")
    for rows, *size in ((2, 12, 20), (2, 12, 20), (2, 20, 12), (20, 3, 3), (12, 40, 64), (70, 5, 9)):
        y = on_cpu(x := Net(3, *size).inputs(rows))
        np.testing.assert_array_equal(model(x), y, strict=True)
        np.testing.assert_array_equal(model(torch.from_numpy(x[:2]).cuda()).cpu().numpy(), y[:2], strict=True)
    for x in (np.zeros((1, 3, 41, 9), np.float32), torch.zeros(1, 3, 2, 9, device="cuda")):
        with pytest.raises(bnnrt.BnnrtError, match=r"axis 2 \(height\) of input 'x' is \d+, and .* takes 3 to 40"):
            model(x)


@pytest.mark.gpu
def test_the_trial_and_bench_keep_to_an_engines_range(any_size):
    manifest, path = any_size
    assert (manifest.trial.rows, manifest.trial.matching_rows) == (96, 96)
    assert bnnrt.bench(path, seconds=0, shapes={"width": 7}).sizes == {"x": (3, 12, 7)}
    with pytest.raises(bnnrt.BnnrtError, match="cannot change"):
        bnnrt.load(path, shapes={"width": (3, 20, 65)})


def spoil_one_byte(context, stream):
    return driver.cuMemsetD8Async(context._addresses["logits"], 0x5B, 1, stream) == (driver.CUresult.CUDA_SUCCESS,)


@pytest.mark.gpu
def test_build_runs_the_engine_in_every_profile(cli, stand_in, converted):
    onnx.save(converted, "model.onnx")
    assert "72 of 72 rows match the native backend, bit for bit" in cli("build", "model.onnx", "-o", "model.plan")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cause", "action"),
    [("differs from the native backend in 6 of 72 rows", spoil_one_byte), ("does not run", lambda *_: False)],
)
def test_build_publishes_no_faulty_engine(cli, stand_in, converted, monkeypatch, tmp_path, cause, action):
    after_each_run(monkeypatch, action)
    onnx.save(converted, "model.onnx")
    status, _, error = cli.attempt("build", "model.onnx", "-o", "model.plan")
    assert (status, cause in error, [path.name for path in tmp_path.iterdir()]) == (1, True, ["model.onnx"])
    assert "Ran the engine" not in cli("build", "model.onnx", "-o", "model.plan", "--no-verify")
    assert (tmp_path / "model.plan").exists()


@pytest.mark.gpu
def test_with_host_nodes_the_cpu_is_the_reference(stand_in, in_float64, tmp_path):
    trial = bnnrt.build(in_float64, tmp_path / "model.plan").trial
    assert (trial.reference, trial.rows, trial.matching_rows) == ("cpu", 72, 72)


@pytest.mark.gpu
def test_an_engine_for_another_gpu_is_not_run(stand_in, converted, tmp_path):
    other = "sm_80" if cuda.gpu().sm != 80 else "sm_89"
    assert f"this GPU is {cuda.gpu().arch}" in bnnrt.build(converted, tmp_path / "e.plan", arch=other).trial.not_run
