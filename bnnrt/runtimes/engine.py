"""The `tensorrt` backend: runs an engine, as a CUDA graph where it can."""

import functools
import logging
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend
from bnnrt.core.layers import Array
from bnnrt.core.ranges import words
from bnnrt.runtimes import cuda, pipeline
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.manifest import Manifest, PluginLibrary, Profile
from bnnrt.runtimes.model import Model, Signature, Timer
from bnnrt.runtimes.pipelined import PipelinedModel
from bnnrt.runtimes.plans import Plans
from bnnrt.runtimes.tensorrt import TensorRT, numpy_dtype, tensorrt

Shapes = dict[str, tuple[int, ...]]

_LOG = logging.getLogger("bnnrt")


class ShapeOfValuesError(BnnrtError):
    """A limit of this backend, which sizes the outputs before the run. The engine itself is sound."""


class EngineModel(PipelinedModel):
    backend = Backend.TENSORRT

    def __init__(self, engine: bytes, manifest: Manifest) -> None:
        super().__init__(manifest.signature)
        self.manifest, self.device, self._trt = manifest, cuda.gpu().name, tensorrt()
        _require_host(manifest, self._trt)
        self._profiles, self._batch_ranges = manifest.profiles, manifest.batch_ranges
        self._size_ranges = manifest.size_ranges.ranges
        self.min_batch = min((own[self.inputs[0].name][0] for own in self._profiles if self.inputs[0].shape), default=1)
        self.max_batch = max(most for _, most in self._batch_ranges)
        cuda.gpu().enter()
        self._runtime = self._trt.module.Runtime(self._trt.logger)
        self._runtime.engine_host_code_allowed = manifest.holds_host_code
        # An embedded library goes into this runtime's own registry, where it must not meet the process's copy.
        self._runtime.get_plugin_registry().parent_search_enabled = manifest.plugin_library == PluginLibrary.SEPARATE
        self._engine = self._runtime.deserialize_cuda_engine(engine)
        if self._engine is None:
            raise self._trt.failure("open the engine")
        names = (info.name for info in (*self.inputs, *self.outputs))
        self.dtypes = {name: numpy_dtype(self._engine.get_tensor_dtype(name)) for name in names}  # never float64
        self._narrows = any(self.dtypes[name] != dtype for name, dtype, _ in (*self.inputs, *self.outputs))
        self._threads, self._pool = threading.local(), cuda.Pool()
        self._captured: list[_Lane] = []  # which callers' graphs use

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        lane = self._rehearsed(feeds)
        work = lane.capture() or cuda.Work(lane.stream, functools.partial(lane.execute, lane.stream.handle))
        return lambda lane=lane: work.microseconds()  # type: ignore[misc]  # the work uses the lane's memory

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Rows that are too few for any profile are filled up, where that changes no result."""
        counts = {len(x) for x in feeds.values() if x.ndim}
        if not self.signature.independent_rows or len(counts) > 1:
            return self._run(feeds)
        rows = counts.pop()
        batch = min((max(rows, least) for least, most in self._batch_ranges if rows <= most), default=rows)
        filled = {name: x if batch == rows else np.resize(x, (batch, *x.shape[1:])) for name, x in feeds.items()}
        return {name: y[:rows] for name, y in self._run(filled).items()}

    def enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        if self._narrows:
            self._run_through_host(inputs, outputs, stream)
        elif cuda.is_capturing(stream):
            self._enqueue_captured(inputs, outputs, stream)
        else:
            with (lane := self._lane).turn(stream):
                self._point(lane, inputs, outputs, stream)
                lane.execute(stream)

    def _sample_shapes(self, inputs: Mapping[str, tuple[int, ...]]) -> Shapes:
        if all(None not in info.shape[1:] for info in self.outputs):
            return super()._sample_shapes(inputs)
        cuda.gpu().enter()
        with cuda.beside_captures(), (lane := self._lane).turn(lane.stream.handle):
            self._shape_as(lane, dict(inputs), lane.stream.handle)
        return {name: shape[1:] for name, shape in lane.output_shapes.items()}

    def _takes(self, rows: int) -> bool:
        return not self._narrows and any(least <= rows <= most for least, most in self._batch_ranges)

    def _enqueue_slice(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        """The second run of a shape in the same memory captures it, and the later ones replay that."""
        with (lane := self._lane).turn(stream):
            if not self._point(lane, inputs, outputs, stream) and not lane.graph:
                lane.graph = lane.capture()
            (lane.graph.launch_on if lane.graph else lane.execute)(stream)

    def _enqueue_captured(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        """A graph uses its context's memory at each replay, so it gets a context of its own."""
        with cuda.beside_captures():
            lane = self._rehearsed({name: np.zeros(view.shape, view.dtype) for name, view in inputs.items()})
        self._captured.append(lane)
        self._point(lane, inputs, outputs, stream)
        lane.execute(stream)

    def _run_through_host(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        """For arrays whose type the engine lacks."""
        cuda.refuse_capture(stream, "an engine with float64 inputs or outputs")
        cuda.synchronise(stream)
        own = self._lane.stream
        results = self._run({name: own.download(x.address, x.shape, x.dtype) for name, x in inputs.items()})
        for name, view in outputs.items():
            _require_shape(name, results[name].shape, view)
        for name, view in outputs.items():
            own.upload(view.address, results[name])

    @property
    def _lane(self) -> "_Lane":
        if not hasattr(self._threads, "lane"):
            self._threads.lane = _Lane(self._engine, self._trt)
        return self._threads.lane

    def _rehearsed(self, feeds: Mapping[str, Array]) -> "_Lane":
        """A new lane that has run these inputs in memory of its own. TensorRT needs such a run before a capture."""
        lane, inputs = _Lane(self._engine, self._trt), self._as_built(feeds)
        self._shape(lane, inputs, lane.stream.handle)
        for name, shape in (lane.input_shapes | lane.output_shapes).items():
            lane.memory[name] = cuda.Buffer(math.prod(shape) * self.dtypes[name].itemsize)
        for name, array in inputs.items():
            lane.stream.upload(lane.memory[name].address, array)
        lane.bind({name: buffer.address for name, buffer in lane.memory.items()})
        lane.execute(lane.stream.handle)
        lane.stream.wait()
        return lane

    def _as_built(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return {info.name: info._replace(dtype=self.dtypes[info.name]).accept(feeds[info.name]) for info in self.inputs}

    def _shape(self, lane: "_Lane", inputs: Mapping[str, Array | View], stream: int) -> None:
        self._shape_as(lane, {name: x.shape for name, x in inputs.items()}, stream)

    def _shape_as(self, lane: "_Lane", shapes: Shapes, stream: int) -> None:
        if shapes != lane.input_shapes:
            lane.shape(shapes, self._profile(shapes), [info.name for info in self.outputs], stream)

    def _point(self, lane: "_Lane", inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> bool:
        """Readies the lane for these tensors, and says whether that changed it."""
        self._shape(lane, inputs, stream)
        for name, view in outputs.items():
            _require_shape(name, lane.output_shapes[name], view)
        addresses = {name: view.address for name, view in (*inputs.items(), *outputs.items())}
        if changed := addresses != lane.addresses:
            lane.bind(addresses)
        return changed

    def _profile(self, shapes: Shapes) -> int:
        """Of those that take these batches, the one that was tuned nearest to them. All take the same sizes."""
        for axis, own in self._size_ranges.items():
            if own and not own.least <= (size := shapes[axis.input][axis.index]) <= own.largest:
                takes = f"the engine takes {own.least} to {own.largest}"
                raise BnnrtError(f"{axis} is {size}, and {takes}: build it again with a wider --shape")

        def distance(profile: Profile) -> float:
            batches = [(shapes[name][0], *sizes) for name, sizes in profile.items()]
            return sum(abs(math.log(n / usual)) if low <= n <= high else math.inf for n, low, usual, high in batches)

        distances = list(map(distance, self._profiles))
        if min(distances) == math.inf:
            batches = {name: shape[0] for name, shape in shapes.items() if shape}
            raise BnnrtError(f"the batch of {batches} is in none of the engine's profiles, {self._profiles}")
        return distances.index(min(distances))

    def _run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        cuda.gpu().enter()
        lane, inputs = self._lane, self._as_built(feeds)
        with lane.turn(lane.stream.handle):
            self._shape(lane, inputs, lane.stream.handle)
        outputs = {name: np.empty(shape, self.dtypes[name]) for name, shape in lane.output_shapes.items()}
        pipeline.run(self._enqueue_slice, [(inputs, outputs)], self._pool)
        return {info.name: outputs[info.name].astype(info.dtype, copy=False) for info in self.outputs}


class FittedEngines(Model):
    """Builds an engine for each set of shapes that it meets. `verify` feeds inner tensors, and no profile that is
    chosen beforehand could say how many rows a sample has in each."""

    backend = Backend.TENSORRT

    def __init__(self, signature: Signature, build: Callable[[Shapes], Model]) -> None:
        super().__init__(signature)
        self._build, self._lock = build, threading.Lock()
        self._engines: Plans[Model] = Plans()

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        return self._fitted(feeds).timer(feeds)

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return self._fitted(feeds).run_whole(feeds)

    def _fitted(self, feeds: Mapping[str, Array | View]) -> Model:
        return self._engine({name: x.shape for name, x in feeds.items()})

    def _engine(self, shapes: Mapping[str, tuple[int, ...]]) -> Model:
        key = tuple(self._key(shapes[info.name]) for info in self.inputs)
        with self._lock:
            return self._engines.get(key) or self._engines.keep(key, self._new_engine(dict(shapes)))

    def _key(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def _new_engine(self, shapes: Shapes) -> Model:
        return self._build(shapes)


class EnginesBySize(FittedEngines):
    """For a model whose sizes vary with no range: an engine for each size that it meets, at the default batches."""

    def enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        self._fitted(inputs).enqueue(inputs, outputs, stream)

    def _sample_shapes(self, inputs: Mapping[str, tuple[int, ...]]) -> Shapes:
        return self._engine(inputs)._sample_shapes(inputs)

    def _run_slices(self, arrays: Mapping[str, Array], rows: int, out: Mapping[str, Array] | None) -> dict[str, Array]:
        return self._fitted(arrays)._run_slices(arrays, rows, out)

    def _key(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:]

    def _new_engine(self, shapes: Shapes) -> Model:
        size = words({name: shape[1:] for name, shape in shapes.items()})
        _LOG.warning(f"Building an engine for {size}. With a range from --shape, one would serve every size.")
        with cuda.beside_captures():
            return self._build(shapes)


class _Lane:
    """One thread's execution context and stream, or one graph's."""

    def __init__(self, engine: Any, trt: TensorRT) -> None:
        cuda.gpu().enter()
        self._trt, self._context = trt, engine.create_execution_context()
        if self._context is None:
            raise trt.failure("make an execution context")
        self.stream = cuda.Stream()
        self.turn = cuda.Turns()  # a context's memory serves one run at a time
        self.memory: dict[str, cuda.Buffer] = {}
        self.input_shapes: Shapes = {}
        self.output_shapes: Shapes = {}
        self.addresses: dict[str, int] = {}
        self.graph: cuda.Graph | None = None  # of those shapes and addresses
        self._captures = True

    def shape(self, shapes: Shapes, profile: int, outputs: list[str], stream: int) -> None:
        self.input_shapes, self.addresses, self.graph = {}, {}, None
        if profile != self._context.active_optimization_profile:
            self._require(self._context.set_optimization_profile_async(profile, stream), "change its profile")
        for name, shape in shapes.items():
            self._require(self._context.set_input_shape(name, shape), f"take {name!r} in the shape {list(shape)}")
        self.input_shapes, self.output_shapes = shapes, {name: self._shape_of(name) for name in outputs}

    def _shape_of(self, name: str) -> tuple[int, ...]:
        shape = tuple(self._context.get_tensor_shape(name))
        if min(shape, default=0) < 0:
            raise ShapeOfValuesError(f"the shape of {name!r} depends on its values: use the cuda backend")
        return shape

    def bind(self, addresses: dict[str, int]) -> None:
        self.addresses, self.graph = {}, None
        for name, address in addresses.items():
            self._require(self._context.set_tensor_address(name, address), f"take the memory of {name!r}")
        self.addresses = addresses

    def execute(self, stream: int) -> None:
        self._require(self._context.execute_async_v3(stream), "run the engine")

    def capture(self) -> cuda.Graph | None:
        """None once a capture has failed, as it does where a loop or a condition of TensorRT's waits for the GPU."""
        try:
            return cuda.Graph(self.stream, lambda: self.execute(self.stream.handle)) if self._captures else None
        except BnnrtError:
            self._trt.logger.errors.clear()
            self._captures = False
            return None

    def _require(self, done: bool, action: str) -> None:
        if not done:
            raise self._trt.failure(action)


def _require_shape(name: str, shape: tuple[int, ...], view: View) -> None:
    if shape != view.shape:
        raise BnnrtError(f"output {name!r} has the shape {list(shape)}, not the batch of the inputs: pass NumPy arrays")


def _require_host(manifest: Manifest, trt: TensorRT) -> None:
    built, here = f"{manifest.runtime} {manifest.runtime_version}", f"{trt.edition} {trt.module.__version__}"
    if manifest.runtime != trt.edition or (built != here and not manifest.version_compatible):
        raise BnnrtError(f"the engine needs {built}, and {here} is installed: install that, or run `bnnrt build` again")
    if (arch := cuda.gpu().arch) not in manifest.architectures:
        raise BnnrtError(
            f"the engine is for {', '.join(manifest.architectures)}, and this GPU is {arch}: build it again here"
        )
