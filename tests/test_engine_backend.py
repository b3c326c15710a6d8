"""The `tensorrt` backend's own logic: profiles, pinned buffers, graphs and streams.

A stand-in takes TensorRT's place, and runs the same plugin code through `native`. Its methods are held against the
real bindings. tests/test_tensorrt.py has the test with a real engine.
"""

import inspect
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

import bnnrt
from bnnrt import compiler
from bnnrt.benchmark import timed
from bnnrt.converters.read import read
from bnnrt.models import EXAMPLE
from bnnrt.runtimes import cuda, engine
from bnnrt.runtimes.model import Signature
from bnnrt.runtimes.native import Executor
from bnnrt.runtimes.tensorrt import TensorRT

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
    def __init__(self, node):
        self._executor = Executor(compiler.program_of(node), compiler.constants_of(node), cuda.Stream())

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
        return True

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


@pytest.fixture
def model(monkeypatch):
    module = SimpleNamespace(Runtime=Runtime, __name__="stand-in", __version__="1")
    monkeypatch.setattr(engine, "tensorrt", lambda: TensorRT(module, SimpleNamespace(errors=[])))
    compiled = read(bnnrt.compile(bnnrt.convert(EXAMPLE, verify=False).model))
    manifest = SimpleNamespace(
        signature=Signature.of(compiled),
        profiles=[{"image": sizes} for sizes in PROFILES],
        batch_ranges=[(least, most) for least, _, most in PROFILES],
        holds_host_code=False,
        runtime="stand-in",
        runtime_version="1",
        architectures=compiler.architectures(compiled),
        version_compatible=False,
        plugin_library="separate",
    )
    cuda.gpu().enter()
    return engine.EngineModel(compiled.graph[0], manifest)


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
def test_an_output_that_would_overrun_its_array_is_refused(model, monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(IExecutionContext, "get_tensor_shape", lambda self, name: (2 * self._batch, 10))
    before = IExecutionContext._executions
    with pytest.raises(bnnrt.BnnrtError, match=r"has the shape \[8, 10\]"):
        model(cupy.asarray(IMAGES[:4]))
    assert IExecutionContext._executions == before
