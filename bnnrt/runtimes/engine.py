"""The `tensorrt` backend: runs an engine, through pinned buffers and a CUDA graph."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from bnnrt.errors import BnnrtError
from bnnrt.layers import Array
from bnnrt.runtimes import cuda
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.manifest import Manifest, PluginLibrary, Profile
from bnnrt.runtimes.model import Backend, Model, Timer
from bnnrt.runtimes.tensorrt import TensorRT, tensorrt

Shapes = dict[str, tuple[int, ...]]


class EngineModel(Model):
    backend = Backend.TENSORRT

    def __init__(self, engine: bytes, manifest: Manifest) -> None:
        super().__init__(manifest.signature)
        self.manifest, self.device, self._trt = manifest, cuda.gpu().name, tensorrt()
        _require_host(manifest, self._trt)
        self._profiles = manifest.profiles
        self.max_batch = max(min((sizes[2] for sizes in own.values()), default=1) for own in self._profiles)
        cuda.gpu().enter()
        self._runtime = self._trt.module.Runtime(self._trt.logger)
        embedded = manifest.plugin_library == PluginLibrary.EMBEDDED
        self._runtime.engine_host_code_allowed = embedded or manifest.version_compatible
        # An embedded library goes into this runtime's own registry, where it must not meet the process's copy.
        self._runtime.get_plugin_registry().parent_search_enabled = not embedded
        self._engine = self._runtime.deserialize_cuda_engine(engine)
        if self._engine is None:
            raise self._trt.failure("open the engine")
        self._threads = threading.local()

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        lane = _Lane(self._engine, self._trt)
        self._run(lane, feeds)
        graph = cuda.Graph(lane.stream, lambda: lane.execute(lane.stream.handle))
        return lambda lane=lane: graph.microseconds()  # type: ignore[misc]  # the graph uses the lane's memory

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Rows that are too few for any profile are filled up, where that changes no result."""
        if not self.signature.independent_rows:
            return self._run(self._lane, feeds)
        rows = len(next(iter(feeds.values())))
        ranges = (next(iter(own.values())) for own in self._profiles)
        batch = min((max(rows, least) for least, _, most in ranges if rows <= most), default=rows)
        filled = {name: x if batch == rows else np.resize(x, (batch, *x.shape[1:])) for name, x in feeds.items()}
        return {name: y[:rows] for name, y in self._run(self._lane, filled).items()}

    def enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        lane, shapes = self._lane, {name: view.shape for name, view in inputs.items()}
        with lane.turn(stream):
            lane.shape(shapes, self._profile(shapes), stream)
            lane.bind({name: view.address for name, view in (*inputs.items(), *outputs.items())})
            lane.execute(stream)

    @property
    def _lane(self) -> "_Lane":
        if not hasattr(self._threads, "lane"):
            self._threads.lane = _Lane(self._engine, self._trt)
        return self._threads.lane

    def _profile(self, shapes: Shapes) -> int:
        """Of those that take these batches, the one that was tuned nearest to them."""

        def distance(profile: Profile) -> float:
            batches = [(shapes[name][0], *sizes) for name, sizes in profile.items()]
            return sum(abs(math.log(n / usual)) if low <= n <= high else math.inf for n, low, usual, high in batches)

        distances = list(map(distance, self._profiles))
        if min(distances) == math.inf:
            batches = {name: shape[0] for name, shape in shapes.items() if shape}
            raise BnnrtError(f"the batch of {batches} is in none of the engine's profiles, {self._profiles}")
        return distances.index(min(distances))

    def _run(self, lane: "_Lane", feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The second run of a shape captures it, copies included, and the later ones replay that."""
        cuda.gpu().enter()
        shapes, stream = {name: array.shape for name, array in feeds.items()}, lane.stream
        with lane.turn(stream.handle):
            repeated = shapes == lane.staged_shapes
            if not repeated:
                lane.shape(shapes, self._profile(shapes), stream.handle)
                lane.stage({info.name: info.dtype for info in (*self.inputs, *self.outputs)}, shapes)
            for name, array in feeds.items():
                lane.mirrors[name].array[...] = array

            def enqueue() -> None:
                for info in self.inputs:
                    lane.mirrors[info.name].upload(stream)
                lane.execute(stream.handle)
                for info in self.outputs:
                    lane.mirrors[info.name].download(stream)

            if repeated:
                lane.graph = lane.graph or cuda.Graph(stream, enqueue)
                lane.graph.launch()
            else:
                enqueue()
        stream.wait()
        return {info.name: lane.mirrors[info.name].array.copy() for info in self.outputs}


class _Lane:
    """One thread's execution context, stream and buffers."""

    def __init__(self, engine: Any, trt: TensorRT) -> None:
        cuda.gpu().enter()
        self._trt, self._context = trt, engine.create_execution_context()
        if self._context is None:
            raise trt.failure("make an execution context")
        self.stream = cuda.Stream()
        self.turn = cuda.Turns()  # a context's memory serves one run at a time
        self.mirrors: dict[str, cuda.Mirror] = {}
        self.staged_shapes: Shapes | None = None
        self.graph: cuda.Graph | None = None

    def shape(self, shapes: Shapes, profile: int, stream: int) -> None:
        self.staged_shapes = self.graph = None
        if profile != self._context.active_optimization_profile:
            self._require(self._context.set_optimization_profile_async(profile, stream), "change its profile")
        for name, shape in shapes.items():
            self._require(self._context.set_input_shape(name, shape), f"take {name!r} in the shape {list(shape)}")

    def stage(self, dtypes: Mapping[str, np.dtype[Any]], shapes: Shapes) -> None:
        for name, dtype in dtypes.items():
            shape = tuple(self._context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise BnnrtError(f"the shape of {name!r} depends on its values: use the cuda backend")
            self.mirrors.setdefault(name, cuda.Mirror()).hold(shape, dtype)
        self.bind({name: mirror.address for name, mirror in self.mirrors.items()})
        self.staged_shapes = shapes

    def bind(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            self._require(self._context.set_tensor_address(name, address), f"take the memory of {name!r}")

    def execute(self, stream: int) -> None:
        self._require(self._context.execute_async_v3(stream), "run the engine")

    def _require(self, done: bool, action: str) -> None:
        if not done:
            raise self._trt.failure(action)


def _require_host(manifest: Manifest, trt: TensorRT) -> None:
    built, here = f"{manifest.runtime} {manifest.runtime_version}", f"{trt.edition} {trt.module.__version__}"
    if manifest.runtime != trt.edition or (built != here and not manifest.version_compatible):
        raise BnnrtError(f"the engine needs {built}, and {here} is installed: install that, or run `bnnrt build` again")
    if (arch := cuda.gpu().arch) not in manifest.architectures:
        raise BnnrtError(
            f"the engine is for {', '.join(manifest.architectures)}, and this GPU is {arch}: build it again here"
        )
