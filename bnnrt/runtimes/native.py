"""The `native` backend: the library's executor, called with nothing but the driver."""

import ctypes
import math
import statistics
import struct
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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


class _Replay:
    """One batch of an executor, which becomes a CUDA graph if it keeps coming."""

    def __init__(self, executor: Executor, batch: int) -> None:
        self._executor, self._handle = executor, ctypes.c_void_p()
        check(library().bnnrt_open_replay(executor._handle, batch, ctypes.byref(self._handle)))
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
    steps: list[tuple[Callable[[Sequence[int], Sequence[int], int, int], None], list[int], list[int]]]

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
        self._types: dict[str, TensorType] = {}
        self._programs: list[tuple[Executor, list[str], list[str]]] = []
        for node in model.graph:
            executor = Executor(program_of(node), constants_of(node), self._stream)
            inputs, outputs = _names(node.inputs[:-1]), _names(node.outputs[:-1])
            self._types |= zip(inputs, executor.program.inputs, strict=True)
            self._programs.append((executor, inputs, outputs))
        for executor, _, outputs in self._programs:
            self._types |= zip(outputs, executor.program.outputs, strict=True)
        self.max_batch = min(executor.program.max_batch for executor, _, _ in self._programs)
        workspace = max(executor.program.workspace_per_sample for executor, _, _ in self._programs)
        self._slice_rows = DEVICE_BYTES // (workspace + sum(tensor.nbytes for tensor in self._types.values()))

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
        stream, rows = cuda.Stream(), self._rows(feeds)
        places, size = self._layout(rows, ())
        memory = cuda.Buffer(size)
        addresses = {name: memory.address + place for name, place in places.items()}
        for name in feeds.keys() & addresses:
            stream.upload(addresses[name], feeds[name])
        graph = cuda.Graph(stream, lambda: self._launch(rows, addresses, memory.address, stream.handle))
        return lambda memory=memory: graph.microseconds()  # type: ignore[misc]  # the graph uses that memory

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        cuda.gpu().enter()
        stream, rows = self._stream, self._rows(feeds)
        places, size = self._layout(rows, ())
        with self._pool.lend(size, stream.handle) as workspace:
            addresses = {name: workspace + place for name, place in places.items()}
            for name in feeds.keys() & addresses:
                stream.upload(addresses[name], feeds[name])
            self._launch(rows, addresses, workspace, stream.handle)
            return {
                name: feeds[name].copy()
                if name in feeds
                else stream.download(addresses[name], (rows[name], *self._types[name].shape), dtype)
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
        rows = self._rows(dict(zip(names[: len(self.inputs)], views, strict=False)))
        for name, view in zip(names, views, strict=True):
            if name in self._types and view.nbytes != rows[name] * self._types[name].nbytes:
                raise BnnrtError(f"output {name!r} has not the shape that the model declares")
        places, nbytes = self._layout(rows, names)
        number = [*names, *places].index
        copies = [(i, number(name), views[i].nbytes) for i, name in enumerate(names) if number(name) != i]
        plan = _Plan(stream, self._pool, nbytes, list(places.values()), copies, [])
        for executor, reads, writes in self._programs:
            batch = rows[reads[0]]
            step = _Replay(executor, batch).enqueue if 0 < batch <= _REPLAY_ROWS else partial(executor.enqueue, batch)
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

    def _rows(self, feeds: Mapping[str, Array | View]) -> dict[str, int]:
        """Of every tensor. Nodes that share none may differ in their batch."""
        rows = {}
        for name in feeds.keys() & self._types:
            shape = feeds[name].shape
            if math.prod(shape[1:]) != math.prod(self._types[name].shape):
                raise BnnrtError(f"input {name!r} has the shape {list(shape)}, which the compiled model does not take")
            if shape[0] > self.max_batch:
                raise BnnrtError(f"a batch of {shape[0]} is past this model's limit of {self.max_batch}")
            rows[name] = shape[0]
        for _, inputs, outputs in self._programs:
            rows |= dict.fromkeys(outputs, require_equal({rows[name] for name in inputs}))
        return rows

    def _layout(self, rows: Mapping[str, int], given: Container[str]) -> tuple[dict[str, int], int]:
        """One block holds the workspace and then each tensor that is not given. Returns their places, and its size."""
        places = {}
        end = max(executor.program.workspace_bytes(rows[inputs[0]]) for executor, inputs, _ in self._programs)
        for name, tensor in self._types.items():
            if name not in given:
                places[name] = round_up(end, 256)
                end = places[name] + rows[name] * tensor.nbytes
        return places, end

    def _launch(self, rows: Mapping[str, int], addresses: Mapping[str, int], workspace: int, stream: int) -> None:
        for executor, inputs, outputs in self._programs:
            reads, writes = ([addresses[name] for name in names] for names in (inputs, outputs))
            executor.enqueue(rows[inputs[0]], reads, writes, workspace, stream)


def _table(*addresses: int) -> bytes:
    return struct.pack("P" * len(addresses), *addresses)


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value]
