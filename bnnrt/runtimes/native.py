"""The `native` backend: the library's executor, called with nothing but the driver."""

import ctypes
import statistics
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bnnrt import nodes
from bnnrt.compiler import constants_of, program_of
from bnnrt.errors import BnnrtError
from bnnrt.layers import Array
from bnnrt.library import check, library
from bnnrt.plugins.specialiser.program import Program, TensorType
from bnnrt.runtimes import cuda
from bnnrt.runtimes.model import Backend, Model, Timer

_NOISE_BYTES = 1 << 20
_REPEATS = 10


def foreign_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.domain != nodes.DOMAIN]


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
        stream.upload(self._constants, constants)

    def enqueue(self, batch: int, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int) -> None:
        def pointers(*addresses: int) -> ctypes.Array[ctypes.c_void_p]:
            return (ctypes.c_void_p * len(addresses))(*addresses)

        reads = pointers(*inputs, self._constants.address)
        check(library().bnnrt_enqueue(self._handle, batch, reads, pointers(*outputs), workspace, stream))


def time_program(program: Program, constants: Array, batch: int) -> float:
    """Microseconds for one of many runs back to back, on random inputs."""
    cuda.gpu().enter()
    stream, rng = cuda.Stream(), np.random.default_rng(0)
    executor, workspace = Executor(program, constants, stream), cuda.Buffer(program.workspace_bytes(batch))
    inputs, outputs = (
        [cuda.Buffer(batch * t.nbytes) for t in tensors] for tensors in (program.inputs, program.outputs)
    )
    for buffer, tensor in zip(inputs, program.inputs, strict=True):
        count = min(buffer.nbytes, _NOISE_BYTES) // tensor.dtype.itemsize
        packed = tensor.dtype.kind == "i"
        stream.tile(
            buffer,
            rng.integers(1 << 32, size=count, dtype=np.uint32)
            if packed
            else rng.normal(size=count).astype(tensor.dtype),
        )

    def enqueue() -> None:
        for _ in range(_REPEATS):
            executor.enqueue(
                batch, [b.address for b in inputs], [b.address for b in outputs], workspace.address, stream.handle
            )

    graph = cuda.Graph(stream, enqueue)
    return statistics.median(graph.microseconds(1) for _ in range(5)) / _REPEATS


class NativeModel(Model):
    backend = Backend.NATIVE

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        require_only_ours(graph)
        super().__init__(model)
        self.device = cuda.gpu().name
        cuda.gpu().enter()
        self._threads = threading.local()
        self._types: dict[str, TensorType] = {}
        self._steps: list[tuple[Executor, list[str], list[str]]] = []
        for node in graph:
            executor = Executor(program_of(node), constants_of(node), self._lane.stream)
            inputs, outputs = _names(node.inputs[:-1]), _names(node.outputs[:-1])
            self._types |= zip(inputs, executor.program.inputs, strict=True)
            self._steps.append((executor, inputs, outputs))
        for executor, _, outputs in self._steps:
            self._types |= zip(outputs, executor.program.outputs, strict=True)

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        lane = _Lane()
        batch = self._upload(lane, feeds)
        graph = cuda.Graph(lane.stream, lambda: self._enqueue(lane, batch))
        return lambda lane=lane: graph.microseconds()  # type: ignore[misc]  # the graph uses the lane's memory

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        lane = self._lane
        batch = self._upload(lane, feeds)
        self._enqueue(lane, batch)
        return {
            name: feeds[name]
            if name in feeds
            else lane.stream.download(lane.buffers[name], (batch, *self._types[name].shape), dtype)
            for name, dtype, _ in self.outputs
        }

    @property
    def _lane(self) -> "_Lane":
        if not hasattr(self._threads, "lane"):
            self._threads.lane = _Lane()
        return self._threads.lane

    def _upload(self, lane: "_Lane", feeds: Mapping[str, Array]) -> int:
        cuda.gpu().enter()
        used = {name: array for name, array in feeds.items() if name in self._types}
        batch = len(next(iter(used.values())))
        for name, array in used.items():
            if array.nbytes != batch * self._types[name].nbytes:
                raise BnnrtError(
                    f"input {name!r} has the shape {list(array.shape)}, which the compiled model does not take"
                )
        if batch > (limit := min(executor.program.max_batch for executor, _, _ in self._steps)):
            raise BnnrtError(f"a batch of {batch} is past this model's limit of {limit}")
        if batch > lane.capacity:
            lane.capacity, lane.buffers = -1, {}
            lane.workspace = cuda.Buffer(max(executor.program.workspace_bytes(batch) for executor, _, _ in self._steps))
            lane.buffers = {name: cuda.Buffer(batch * tensor.nbytes) for name, tensor in self._types.items()}
            lane.capacity = batch
        for name, array in used.items():
            lane.stream.upload(lane.buffers[name], array)
        return batch

    def _enqueue(self, lane: "_Lane", batch: int) -> None:
        for executor, inputs, outputs in self._steps:
            reads, writes = ([lane.buffers[name].address for name in names] for names in (inputs, outputs))
            executor.enqueue(batch, reads, writes, lane.workspace.address, lane.stream.handle)


class _Lane:
    """One thread's stream and memory, which grows to the largest batch it has seen."""

    workspace: cuda.Buffer

    def __init__(self) -> None:
        cuda.gpu().enter()
        self.stream = cuda.Stream()
        self.capacity = -1
        self.buffers: dict[str, cuda.Buffer] = {}


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value]
