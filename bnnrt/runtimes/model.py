"""What a loaded model is, whichever backend runs it."""

import abc
import functools
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend, TensorInfo, accept, by_name
from bnnrt.core.layers import Array
from bnnrt.core.nodes import INDEPENDENT_ROWS_KEY, squeezed_outputs
from bnnrt.runtimes import cuda, device_arrays, out_arrays
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.plans import Plans
from bnnrt.runtimes.rows import sources

# What one run may take, which bounds the memory of any number of rows: for its inputs and outputs, and for the tensors
# inside it on the CPU and on a GPU.
_EDGE_BYTES = 64 << 20
HOST_BYTES = 16 << 20
DEVICE_BYTES = 1 << 30

Timer = Callable[[], float]


class Signature(NamedTuple):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    independent_rows: bool  # whether a batch may be run in slices, or joined with another
    axes: Mapping[str, str] = {}  # by input, the name of a batch axis that has one
    sources: Mapping[str, list[str]] = {}  # by output, the inputs whose rows reach it, where that is known
    squeezed: Collection[str] = ()  # the outputs that lose their batch axis when it holds one row

    @classmethod
    def of(cls, model: ir.Model) -> "Signature":
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        firsts = {str(value.name): value.shape[0] for value in inputs if value.shape}
        return cls(
            list(map(TensorInfo.of, inputs)),
            list(map(TensorInfo.of, model.graph.outputs)),
            model.metadata_props.get(INDEPENDENT_ROWS_KEY) == "1",
            {name: axis.value for name, axis in firsts.items() if isinstance(axis, ir.SymbolicDim) and axis.value},
            sources(model.graph),
            squeezed_outputs(model.graph),
        )

    def common_rows(self, rows: Mapping[str, int]) -> int | None:
        """The one batch of independent rows, if there is one. An input's only row serves all, as in broadcasting."""
        if not self.independent_rows:
            return None
        for axis in set(self.axes.values()):
            require_equal({rows[name] for name, own in self.axes.items() if own == axis})
        counts = set(rows.values())
        if len(counts) > 1 and self.sources:
            counts.discard(1)
        return counts.pop() if len(counts) == 1 else None

    def rows_of(self, output: str, rows: Mapping[str, int]) -> int:
        """For an output whose first axis is a batch."""
        names = self.sources.get(output) or [info.name for info in self.inputs if info.shape[:1] == (None,)] or rows
        return next((rows[name] for name in names if rows[name] != 1 or not self.independent_rows), 1)


class _Shapes(NamedTuple):
    """Of a call on the GPU. Each has its batch axis."""

    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]
    broadcast: int | None  # the rows to which a tensor's only row is repeated
    empty: bool


class Model(abc.ABC):
    """Call it with the inputs, in order or by name. One output comes back as an array, several as a dict.

    Arrays on the GPU are used where they lie, on `stream`, and the outputs are arrays of the same library.
    `out` takes the results in their place: an array, or a dict of one for each output.
    Several threads may call one model at once. It may be pickled, and is then loaded anew on the same backend.
    """

    backend: Backend
    device: str
    recipe: Callable[[], tuple[Callable[..., "Model"], tuple[Any, ...]]]  # for pickle. `load` sets it
    min_batch, max_batch = 1, 2**31  # of one run
    _slice_rows = 2**31  # whose inner tensors fit the memory of one run, if each size that varies were 1
    _alignment = 256  # of addresses on the GPU, as TensorRT asks and as ONNX Runtime's own tensors have

    def __init__(self, signature: Signature) -> None:
        self.signature, self.inputs, self.outputs = signature, signature.inputs, signature.outputs
        self._any_rows = signature.independent_rows and all(info.shape[:1] == (None,) for info in self.inputs)
        self._varying = [info for info in self.inputs if None in info.shape[1:]]
        self._shapes: Plans[_Shapes] = Plans()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe()

    def __call__(self, /, *ordered: Any, stream: Any = None, out: Any = None, **named: Any) -> Any:
        if out is not None and (not (ordered or named) or any(info.name == "out" for info in self.inputs)):
            named["out"], out = out, None  # an input by that name, or the lone input
        if len(ordered) > len(self.inputs):
            raise BnnrtError(f"{len(ordered)} inputs were given, and the model takes {len(self.inputs)}")
        for info, given in zip(self.inputs, ordered, strict=False):
            more = given if isinstance(given, Mapping) else {info.name: given}
            if named and (twice := named.keys() & more.keys()):
                raise BnnrtError(f"input {min(twice)!r} was given twice")
            named.update(more)
        results = self.run(named, stream, out)
        return results[self.outputs[0].name] if len(results) == 1 else results

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Any = None) -> dict[str, Any]:
        """Runs any number of rows from the host's memory, in slices if the batch is fixed or they are many."""
        named, on_gpu = by_name(self.inputs, feeds), any(map(device_arrays.is_on_gpu, feeds.values()))
        out = None if out is None else out_arrays.by_name(self.outputs, out)
        if on_gpu:
            return self._run_in_place(named, stream, out)
        arrays = {info.name: info.shaped(named[info.name]) for info in self.inputs}
        if out is None:
            return self._squeezed(self._run_from_host(arrays, None))
        out_arrays.require_on_host(out, arrays)
        # A later slice's values may not fit the model's type, and a squeezed result has another shape than the run's.
        in_place = not self.signature.squeezed and all(arrays[info.name].dtype == info.dtype for info in self.inputs)
        return out_arrays.fill(out, self._squeezed(self._run_from_host(arrays, out if in_place else None)))

    def _squeezed(self, results: dict[str, Any]) -> dict[str, Any]:
        for name in self.signature.squeezed:
            if len(results[name]) == 1:
                results[name] = results[name][0, ...]
        return results

    def _run_from_host(self, arrays: dict[str, Array], out: Mapping[str, Array] | None) -> dict[str, Array]:
        """The results may be those of `out`."""
        if self._any_rows and len(counts := set(map(len, arrays.values()))) == 1:
            return self._run_slices(arrays, counts.pop(), out)
        rows = {name: len(np.atleast_1d(array)) for name, array in arrays.items()}
        if any(info.shape[:1] not in ((None,), arrays[info.name].shape[:1]) for info in self.inputs):
            return self._run_fixed_batches(arrays, require_equal(set(rows.values())))
        if (batch := self.signature.common_rows(rows)) is None:
            return self.run_whole(accept(self.inputs, arrays))
        arrays |= {name: np.broadcast_to(x, (batch, *x.shape[1:])) for name, x in arrays.items() if len(x) != batch}
        results = self._run_slices(arrays, batch, None)
        return {name: y[: self.signature.rows_of(name, rows)] for name, y in results.items()}

    @property
    def fixed_batch(self) -> int | None:
        return next((info.shape[0] for info in self.inputs if info.shape), None)

    @abc.abstractmethod
    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        """A function that runs these inputs, already in the device's memory, and returns the microseconds it took."""

    @abc.abstractmethod
    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """One run, on arrays that already have the right types and shapes."""

    def enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        """One run on the GPU's memory, in the order of the stream."""
        raise BnnrtError(f"the {self.backend} backend takes no arrays on the GPU")

    def _sample_shapes(self, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Each output's shape less its first axis, for inputs of these shapes, which have their batch axes."""
        for info in self.outputs:
            if None in info.shape[1:]:
                raise BnnrtError(f"the shape of output {info.name!r} is not known before the run: pass NumPy arrays")
        return {info.name: tuple(size or 0 for size in info.shape[1:]) for info in self.outputs}

    def _rows_that_fit(self, inputs: Mapping[str, tuple[int, ...]]) -> int:
        """How many rows like those of these shapes one run may take. `max_batch` bounds that too."""
        return self._slice_rows // self._places(inputs)

    def _run_slice(self, arrays: Mapping[str, Array], rows: slice) -> dict[str, Array]:
        return self.run_whole({info.name: info.accept(arrays[info.name][rows]) for info in self.inputs})

    def _run_slices(self, arrays: Mapping[str, Array], rows: int, out: Mapping[str, Array] | None) -> dict[str, Array]:
        width = self._slice_width({name: x.shape for name, x in arrays.items()}) if rows > 1 else 1
        if rows <= width:
            return self._run_slice(arrays, slice(None))
        results: dict[str, Array] = {}
        for first in range(0, rows, width):
            parts = self._run_slice(arrays, taken := slice(first, first + width))
            if not first:
                results = out_arrays.or_new(out, [(name, y.dtype, y.shape) for name, y in parts.items()], rows)
            for name, part in parts.items():
                results[name][taken] = part
        return results

    def _slice_width(self, inputs: Mapping[str, tuple[int, ...]]) -> int:
        """An output whose size varies counts among the inner tensors."""
        fitting = _EDGE_BYTES // edge_bytes([*self._sized(inputs), *self.outputs])
        return max(1, min(fitting, self.max_batch, self._rows_that_fit(inputs)))

    def _sized(self, inputs: Mapping[str, tuple[int, ...]]) -> list[TensorInfo]:
        return [info.sized(inputs[info.name][1:]) for info in self.inputs] if self._varying else self.inputs

    def _places(self, inputs: Mapping[str, tuple[int, ...]]) -> int:
        """The product of a row's sizes that vary."""
        rows = (zip(info.shape[1:], inputs[info.name][1:], strict=True) for info in self._varying)
        return max([1, *(math.prod(size for own, size in row if own is None) for row in rows)])

    def _run_fixed_batches(self, arrays: Mapping[str, Array], rows: int) -> dict[str, Array]:
        fixed = next(info.shape[0] for info in self.inputs if info.shape and info.shape[0] is not None)
        if not fixed or rows % fixed or not rows:
            raise BnnrtError(f"the model's batch is fixed at {fixed}, which does not divide {rows} rows")
        for info in self.outputs:
            if fixed in info.shape[1:] and (info.shape[0] or 0) % fixed:
                raise BnnrtError(
                    f"the model's batch is fixed at {fixed}, and is not the first axis of its output {info.name!r}, "
                    f"{info.describe()}, so runs cannot be joined: give {fixed} rows at a time"
                )
        parts = [self._run_slice(arrays, slice(first, first + fixed)) for first in range(0, rows, fixed)]
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}

    @functools.cached_property
    def _pool(self) -> cuda.Pool:
        return cuda.Pool()

    def _run_in_place(self, feeds: dict[str, Any], stream: Any, out: dict[str, Any] | None) -> dict[str, Any]:
        if not all(map(device_arrays.is_on_gpu, feeds.values())):
            raise BnnrtError("some inputs are on the GPU and some are not")
        cuda.gpu().enter()
        first = feeds[self.inputs[0].name]
        handle = device_arrays.stream_handle(stream, first)
        inputs = {name: device_arrays.view(name, x, handle) for name, x in feeds.items()}
        key = tuple([(seen.shape, seen.dtype) for seen in inputs.values()])
        shapes = self._shapes.get(key) or self._shapes.keep(key, self._shapes_for(inputs))
        if out is None:
            results = {n: device_arrays.empty_like(first, shapes.outputs[n], t, handle) for n, t, _ in self.outputs}
            outputs = {name: device_arrays.view(name, y, device_arrays.UNORDERED) for name, y in results.items()}
        else:
            results, outputs = out, out_arrays.on_gpu(out, inputs, handle)
            for name, dtype, _ in self.outputs:
                shape = shapes.outputs[name]
                squeezed = name in self.signature.squeezed and shape[0] == 1
                out_arrays.require_like(name, outputs[name], shape[1:] if squeezed else shape, dtype)
        if not shapes.empty:
            try:
                self._enqueue_anywhere(_as(inputs, shapes.inputs), _as(outputs, shapes.outputs), shapes, handle)
            finally:
                device_arrays.keep(feeds, inputs, handle)
                if out:
                    device_arrays.keep(out, outputs, handle)
        results = {name: device_arrays.written(y, y if out else first, handle) for name, y in results.items()}
        return out or self._squeezed(results)

    def _shapes_for(self, given: Mapping[str, View]) -> _Shapes:
        inputs, outputs = {}, {}
        for info in self.inputs:
            inputs[info.name] = shape = info.batched(given[info.name].shape)
            if (dtype := given[info.name].dtype) != info.dtype or info.shape[:1] not in ((None,), shape[:1]):
                raise BnnrtError(
                    f"input {info.name!r} is {dtype}{list(shape)}, and on the GPU must be {info.describe()}"
                )
        rows = {name: shape[0] for name, shape in inputs.items() if shape}
        batch, samples = self.signature.common_rows(rows), self._sample_shapes(inputs)
        for name, _, sizes in self.outputs:
            first = (self.signature.rows_of(name, rows) if size is None else size for size in sizes[:1])
            outputs[name] = (*first, *samples[name])
        uneven = any(shape[:1] != (batch,) for shape in (*inputs.values(), *outputs.values()))
        return _Shapes(inputs, outputs, batch if uneven else None, all(0 in shape for shape in outputs.values()))

    def _enqueue_anywhere(
        self, inputs: dict[str, View], outputs: dict[str, View], shapes: _Shapes, stream: int
    ) -> None:
        """Through copies of the tensors that are not aligned, or lack rows."""
        misaligned = [seen for seen in (*inputs.values(), *outputs.values()) if seen.address % self._alignment]
        if not misaligned and not shapes.broadcast:
            return self.enqueue(inputs, outputs, stream)
        with device_arrays.staged(inputs, outputs, shapes.broadcast, self._alignment, self._pool, stream) as views:
            self.enqueue(*views, stream)


def _as(views: dict[str, View], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, View]:
    for name, seen in views.items():
        if seen.shape != shapes[name]:
            views[name] = seen._replace(shape=shapes[name])
    return views


def edge_bytes(tensors: Iterable[TensorInfo]) -> int:
    """Of one row of each."""
    return sum(info.dtype.itemsize * math.prod(size or 1 for size in info.shape) for info in tensors)


def wall_clock(action: Callable[[], object]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1e6

    return timer


def require_equal(counts: set[int]) -> int:
    if len(counts) > 1:
        raise BnnrtError(f"the inputs differ in their number of rows: {sorted(counts)}")
    return counts.pop()
