"""The `native` backend: the library's executor, called with nothing but the driver."""

import ctypes
import math
import statistics
import struct
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.compiler import constants_of, program_of
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend
from bnnrt.core.layers import Array, round_up
from bnnrt.core.library import check, library
from bnnrt.plugins.specialiser.program import Program, TensorType
from bnnrt.runtimes import cuda, device_arrays, torch_calls
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.model import DEVICE_BYTES, Signature, Timer, require_equal
from bnnrt.runtimes.pipelined import PipelinedModel
from bnnrt.runtimes.plans import Plans

_NOISE_BYTES = 1 << 20
_REPEATS = 10
_REPLAY_ROWS = 32  # the kernels of a larger batch hide their launches

Shape = tuple[int, ...]
Step = Callable[[Sequence[int], Sequence[int], int, int], None]


def foreign_nodes(graph: ir.Graph) -> list[ir.Node]:
    squeezed = nodes.squeezed_outputs(graph)
    return [node for node in graph if node.domain != nodes.DOMAIN and node.outputs[0].name not in squeezed]


def require_only_ours(graph: ir.Graph) -> None:
    if foreign := foreign_nodes(graph):
        named = ", ".join(f"{node.op_type} {node.name!r}" for node in foreign[:4])
        more = f" and {len(foreign) - 4} more" if len(foreign) > 4 else ""
        raise BnnrtError(f"the native backend runs only bnnrt's nodes, not {named}{more}: use the cuda backend")


class Executor:
    """One program and its constants on the GPU."""

    def __init__(self, program: Program, constants: Array, stream: cuda.Stream) -> None:
        self.program, self._handle = program, ctypes.c_void_p()
        if constants.nbytes != 4 * program.constant_words:
            raise BnnrtError(
                f"the weights are not the {program.constant_words} words that the program was compiled with"
            )
        words = program.encode()
        check(library().bnnrt_open(words.ctypes.data, words.size, ctypes.byref(self._handle)))
        weakref.finalize(self, library().bnnrt_close, self._handle).atexit = False
        check(library().bnnrt_load(self._handle, stream.handle))
        self._constants = cuda.Buffer(constants.nbytes)
        stream.upload(self._constants.address, constants)

    def enqueue(self, batch: int, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int) -> None:
        reads = _table(*inputs, self._constants.address)
        check(library().bnnrt_enqueue(self._handle, batch, reads, _table(*outputs), workspace, stream))

    def step(self, shapes: Sequence[Shape]) -> Step:
        """`enqueue`, for inputs of these shapes."""
        batch = shapes[0][0]
        if self.program.varies or 0 < batch <= _REPLAY_ROWS:
            return _Replay(self, shapes).enqueue
        return partial(self.enqueue, batch)


class _Replay:
    """An executor at one shape, which becomes a CUDA graph if it keeps coming."""

    def __init__(self, executor: Executor, shapes: Sequence[Shape]) -> None:
        self._executor, self._handle = executor, ctypes.c_void_p()
        listed = np.array([size for shape in shapes for size in (len(shape), *shape)], np.int64)
        check(library().bnnrt_open_shaped(executor._handle, listed.ctypes.data, ctypes.byref(self._handle)))
        cuda.release_with(self, library().bnnrt_close_replay, self._handle)

    def enqueue(self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int) -> None:
        reads = _table(*inputs, self._executor._constants.address)
        check(library().bnnrt_replay(self._handle, reads, _table(*outputs), workspace, stream))


class _Rig:
    """One program with buffers of its own."""

    def __init__(self, program: Program, constants: Array, batch: int) -> None:
        cuda.gpu().enter()
        self.stream, self._batch = cuda.Stream(), batch
        self._executor = Executor(program, constants, self.stream)
        self._workspace = cuda.Buffer(program.workspace_bytes(batch))
        self.inputs, self.outputs = (
            [cuda.Buffer(batch * t.nbytes) for t in tensors] for tensors in (program.inputs, program.outputs)
        )

    def enqueue(self, runs: int = 1) -> None:
        reads, writes = ([buffer.address for buffer in buffers] for buffers in (self.inputs, self.outputs))
        for _ in range(runs):
            self._executor.enqueue(self._batch, reads, writes, self._workspace.address, self.stream.handle)


def time_program(program: Program, constants: Array, batch: int) -> float:
    """Microseconds for one of many runs back to back, on random inputs."""
    rig, rng = _Rig(program, constants, batch), np.random.default_rng(0)
    for buffer, tensor in zip(rig.inputs, program.inputs, strict=True):
        count = min(buffer.nbytes, _NOISE_BYTES) // tensor.dtype.itemsize
        if tensor.dtype.kind != "f":
            rig.stream.tile(buffer, rng.integers(256, size=count * tensor.dtype.itemsize, dtype=np.uint8))
        else:
            rig.stream.tile(buffer, rng.normal(size=count).astype(tensor.dtype))
    graph = cuda.Graph(rig.stream, lambda: rig.enqueue(_REPEATS))
    graph.microseconds(2)  # warms the caches and the clocks
    return statistics.median(graph.microseconds(1) for _ in range(5)) / _REPEATS


def run_program(program: Program, constants: Array, batch: int, samples: Sequence[Array]) -> list[Array]:
    """The bytes of each output, when each input repeats its samples. What is not written stays 0xFF."""
    rig = _Rig(program, constants, batch)
    for buffer, rows in zip(rig.inputs, samples, strict=True):
        rig.stream.tile(buffer, rows[:batch])
    for buffer in rig.outputs:
        rig.stream.fill(buffer, 0xFF)
    rig.enqueue()
    return [rig.stream.download(buffer.address, (buffer.nbytes,), np.dtype(np.uint8)) for buffer in rig.outputs]


@dataclass(frozen=True)
class _Plan:
    """One shape on one stream. Tensors are numbered: the inputs, the outputs, and then those inside."""

    stream: int
    pool: cuda.Pool
    nbytes: int  # of a block that begins with the workspace
    places: list[int]  # in it, of the tensors inside
    copies: list[tuple[int, int, int]]  # an output, the input that it is, and its bytes
    steps: list[tuple[Step, list[int], list[int]]]

    def __call__(self, given: Sequence[int]) -> None:
        for to, source, nbytes in self.copies:
            cuda.copy(given[to], given[source], nbytes, self.stream)
        block = self.pool.take(self.nbytes, self.stream)
        try:
            addresses = [*given, *[block + place for place in self.places]]
            for step, reads, writes in self.steps:
                step([addresses[i] for i in reads], [addresses[i] for i in writes], block, self.stream)
        finally:
            self.pool.give_back(block, self.stream)


class _Sizes(NamedTuple):
    """What follows from the shapes of the inputs' samples."""

    types: dict[str, TensorType]  # of every tensor
    programs: list[Program]  # without their code

    @property
    def max_batch(self) -> int:
        return min(program.max_batch for program in self.programs)

    @property
    def row_bytes(self) -> int:
        return max(own.workspace_per_sample for own in self.programs) + sum(own.nbytes for own in self.types.values())


class _Run(NamedTuple):
    shapes: dict[str, Shape]  # of every tensor
    places: dict[str, int]  # in one block, which holds the workspace and then each tensor that is not given
    nbytes: int  # of that block


class NativeModel(PipelinedModel):
    backend = Backend.NATIVE
    _alignment = 16

    def __init__(self, model: ir.Model) -> None:
        require_only_ours(model.graph)
        super().__init__(Signature.of(model))
        model = nodes.unsqueezed(model)
        self.device = cuda.gpu().name
        cuda.gpu().enter()
        self._threads = threading.local()
        self._pool = cuda.Pool()
        self._plans: Plans[_Plan] = Plans()
        self._repeats: Plans[torch_calls.Repeat | None] = Plans()
        self._sizes: Plans[_Sizes] = Plans()
        self._programs: list[tuple[Executor, list[str], list[str]]] = []
        for node in model.graph:
            executor = Executor(program_of(node), constants_of(node), self._stream)
            self._programs.append((executor, _names(node.inputs[:-1]), _names(node.outputs[:-1])))
        if not any(executor.program.varies for executor, _, _ in self._programs):
            self.max_batch = min(executor.program.max_batch for executor, _, _ in self._programs)

    def __call__(self, /, *ordered: Any, stream: Any = None, out: Any = None, **named: Any) -> Any:
        key = None if named or stream is not None else torch_calls.key(ordered, out)
        if (repeat := self._repeats.get(key)) and (result := repeat(ordered, out)) is not None:
            return result
        result = super().__call__(*ordered, stream=stream, out=out, **named)
        if key and key not in self._repeats:
            self._repeats.keep(key, self._repeat(ordered, result))
        return result

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        cuda.gpu().enter()
        stream, run = cuda.Stream(), self._run(feeds, ())
        memory = cuda.Buffer(run.nbytes)
        addresses = {name: memory.address + place for name, place in run.places.items()}
        for name in feeds.keys() & addresses:
            stream.upload(addresses[name], feeds[name])
        graph = cuda.Graph(stream, lambda: self._launch(run, addresses, memory.address, stream.handle))
        return lambda memory=memory: graph.microseconds()  # type: ignore[misc]  # the graph uses that memory

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        cuda.gpu().enter()
        stream, run = self._stream, self._run(feeds, ())
        with self._pool.lend(run.nbytes, stream.handle) as workspace:
            addresses = {name: workspace + place for name, place in run.places.items()}
            for name in feeds.keys() & addresses:
                stream.upload(addresses[name], feeds[name])
            self._launch(run, addresses, workspace, stream.handle)
            return {
                name: feeds[name].copy() if name in feeds else stream.download(addresses[name], run.shapes[name], dtype)
                for name, dtype, _ in self.outputs
            }

    def enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        views = [inputs[info.name] for info in self.inputs] + [outputs[info.name] for info in self.outputs]
        self._plan(views, stream)([view.address for view in views])

    def _plan(self, views: Sequence[View], stream: int) -> _Plan:
        key = (stream, *[view.shape for view in views])
        return self._plans.get(key) or self._plans.keep(key, self._new_plan(views, stream))

    def _new_plan(self, views: Sequence[View], stream: int) -> _Plan:
        names = [info.name for info in (*self.inputs, *self.outputs)]
        run = self._run(dict(zip(names[: len(self.inputs)], views, strict=False)), names)
        for name, view in zip(names, views, strict=True):
            if name in run.shapes and math.prod(view.shape) != math.prod(run.shapes[name]):
                raise BnnrtError(f"output {name!r} has not the shape that the model declares")
        number = [*names, *run.places].index
        copies = [(i, number(name), views[i].nbytes) for i, name in enumerate(names) if number(name) != i]
        plan = _Plan(stream, self._pool, run.nbytes, list(run.places.values()), copies, [])
        for executor, reads, writes in self._programs:
            step = executor.step([run.shapes[name] for name in reads])
            plan.steps.append((step, list(map(number, reads)), list(map(number, writes))))
        return plan

    def _repeat(self, inputs: Sequence[Any], result: Any) -> torch_calls.Repeat | None:
        """Where the call gave every input in order and a lone result, each with all its axes and the same rows."""
        tensors, infos = (*inputs, result), (*self.inputs, *self.outputs)
        if len(self.outputs) > 1 or [x.ndim for x in tensors] != [len(info.shape) for info in infos]:
            return None
        if any(x.shape[:1] != result.shape[:1] or not x.numel() for x in tensors):
            return None
        views = [View(0, tuple(x.shape), info.dtype) for x, info in zip(tensors, infos, strict=True)]
        return torch_calls.Repeat(self._plan(views, device_arrays.torch_stream()), result, self._alignment)

    @property
    def _stream(self) -> cuda.Stream:
        """This thread's."""
        if not hasattr(self._threads, "stream"):
            self._threads.stream = cuda.Stream()
        return self._threads.stream

    def _sample_shapes(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        if not self._varying:
            return super()._sample_shapes(inputs)
        types = self._sizes_at(inputs).types
        return {name: inputs[name][1:] if name in inputs else types[name].shape for name, _, _ in self.outputs}

    def _rows_that_fit(self, inputs: Mapping[str, Shape]) -> int:
        sizes = self._sizes_at(inputs)
        return min(sizes.max_batch, DEVICE_BYTES // sizes.row_bytes)

    def _sizes_at(self, inputs: Mapping[str, Shape]) -> _Sizes:
        key = tuple([inputs[info.name][1:] for info in self.inputs])
        return self._sizes.get(key) or self._sizes.keep(key, self._new_sizes(inputs))

    def _new_sizes(self, inputs: Mapping[str, Shape]) -> _Sizes:
        samples, sizes = {name: shape[1:] for name, shape in inputs.items()}, _Sizes({}, [])
        for executor, reads, writes in self._programs:
            program = replace(executor.program, targets=()).at([samples[name] for name in reads])
            for name, tensor in zip(reads, program.inputs, strict=True):
                if math.prod(samples[name]) != math.prod(tensor.shape):
                    shape = [*inputs.get(name, (1, *samples[name]))]
                    raise BnnrtError(f"input {name!r} has the shape {shape}, which the compiled model does not take")
                sizes.types[name] = tensor._replace(shape=samples[name])
            sizes.types.update(zip(writes, program.outputs, strict=True))
            samples |= {name: sizes.types[name].shape for name in writes}
            sizes.programs.append(program)
        return sizes

    def _run(self, feeds: Mapping[str, Array | View], given: Container[str]) -> _Run:
        """Nodes that share no tensor may differ in their batch."""
        sizes = self._sizes_at({name: tuple(x.shape) for name, x in feeds.items()})
        rows, end, places = {name: feeds[name].shape[0] for name in feeds.keys() & sizes.types}, 0, {}
        if (batch := max(rows.values())) > sizes.max_batch:
            raise BnnrtError(f"a batch of {batch} is past this model's limit of {sizes.max_batch}")
        for program, (_, inputs, outputs) in zip(sizes.programs, self._programs, strict=True):
            rows |= dict.fromkeys(outputs, require_equal({rows[name] for name in inputs}))
            end = max(end, program.workspace_bytes(rows[inputs[0]]))
        for name, tensor in sizes.types.items():
            if name not in given:
                places[name] = round_up(end, 256)
                end = places[name] + rows[name] * tensor.nbytes
        return _Run({name: (rows[name], *tensor.shape) for name, tensor in sizes.types.items()}, places, end)

    def _launch(self, run: _Run, addresses: Mapping[str, int], workspace: int, stream: int) -> None:
        for executor, inputs, outputs in self._programs:
            reads, writes = ([addresses[name] for name in names] for names in (inputs, outputs))
            executor.step([run.shapes[name] for name in inputs])(reads, writes, workspace, stream)


def _table(*addresses: int) -> bytes:
    return struct.pack("P" * len(addresses), *addresses)


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value]
