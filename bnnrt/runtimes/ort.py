"""The `cpu` and `cuda` backends: ONNX Runtime's providers, with our library registered."""

import contextlib
import functools
import io
import math
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt import compiler
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend
from bnnrt.core.layers import Array
from bnnrt.core.library import cpu_kernels
from bnnrt.core.sessions import onnxruntime, open_session, reported, run_session
from bnnrt.core.toolkits import INSTALLED
from bnnrt.runtimes import cuda, pipeline
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.model import DEVICE_BYTES, HOST_BYTES, Model, Signature, Timer, wall_clock
from bnnrt.runtimes.plans import Plans
from bnnrt.runtimes.rows import row_bytes, rows_within

_CUDA = "CUDAExecutionProvider"
_STAGED_BYTES = 1 << 20  # of inputs, from which we copy them faster than a session does


def has_cuda_provider() -> bool:
    return _CUDA in onnxruntime().get_available_providers()


class CpuModel(Model):
    backend = Backend.CPU

    def __init__(self, model: ir.Model, optimise: bool = True) -> None:
        super().__init__(Signature.of(model))
        self.device = f"{platform.machine()} CPU ({cpu_kernels()})"
        self._session = open_session(ir.to_proto(nodes.unsqueezed(model)).SerializeToString(), optimise=optimise)
        if self.signature.independent_rows:
            self._slice_rows = HOST_BYTES // row_bytes(model.graph)

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        return wall_clock(lambda: self.run_whole(feeds))

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return run_session(self._session, feeds)


class CudaModel(Model):
    backend = Backend.CUDA

    def __init__(self, model: ir.Model, tf32: bool = False) -> None:
        super().__init__(Signature.of(model))
        self.device = cuda.gpu().name
        if not has_cuda_provider():
            raise BnnrtError("ONNX Runtime has no CUDA provider: uninstall onnxruntime and reinstall onnxruntime-gpu")
        self._model, self._tf32 = ir.to_proto(nodes.unsqueezed(model)).SerializeToString(), tf32
        self._session = self._open(graph=False)
        self._samples: Plans[dict[str, tuple[int, ...]]] = Plans()
        self._budgets: Plans[int] = Plans()
        self._to_size = model.clone() if self._varying else None
        if self.signature.independent_rows and not self._varying:
            programs = compiler.programs(model)
            workspace = max((program.workspace_per_sample for program in programs), default=0)
            self._slice_rows = DEVICE_BYTES // (row_bytes(model.graph) + workspace)

    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        """With I/O binding, and a CUDA graph where it allows one. The time includes the launch and the wait for it."""
        try:
            replay = self.captured(feeds)
        except BnnrtError:  # it captures no model with control flow, or with nodes on the CPU
            replay = Replay(self._session, feeds, self.run_whole(feeds))
        return wall_clock(replay.run)

    def captured(self, feeds: Mapping[str, Array]) -> "Replay":
        outputs = run_session(self._open(graph=False), feeds)  # in a session of its own, whose memory goes with it
        return Replay(self._open(graph=True), feeds, outputs)

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The session places the outputs, since it alone may know their shapes."""
        if sum(x.nbytes for x in feeds.values()) < _STAGED_BYTES or any(
            x.dtype.kind not in "buif" for x in feeds.values()
        ):
            return run_session(self._session, feeds)
        binding, names = self._session.io_binding(), [info.name for info in self.outputs]
        inputs = {name: np.asarray(x, order="C") for name, x in feeds.items()}
        with reported():
            for name in names:
                binding.bind_output(name, "cpu")
            pipeline.run(functools.partial(self._run_bound, binding), [(inputs, {})], self._pool)
            return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))

    def enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        cuda.refuse_capture(stream, "the cuda backend")
        self._run_bound(self._session.io_binding(), inputs, outputs, stream)

    def _sample_shapes(self, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """A run on one row of zeros tells them, sooner than inference through the host's nodes would."""
        if not self._varying or all(None not in info.shape[1:] for info in self.outputs):
            return super()._sample_shapes(inputs)
        shapes = {name: (1, *shape[1:]) if self._any_rows else shape for name, shape in inputs.items()}
        key = tuple(shapes.values())
        samples = self._samples.get(key) or self._samples.keep(key, self._rehearse(shapes))
        # Zeros may leave an output empty whose shape depends on its values. A run refuses any other wrong guess.
        return samples if all(map(math.prod, samples.values())) else super()._sample_shapes(inputs)

    def _rehearse(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        binding, zeros = self._session.io_binding(), {n: np.zeros(shapes[n], dtype) for n, dtype, _ in self.inputs}
        with cuda.beside_captures(), reported():
            for name, array in zeros.items():
                binding.bind_cpu_input(name, array)
            for info in self.outputs:
                binding.bind_output(info.name, "cuda")
            self._session.run_with_iobinding(binding)
            return {
                info.name: tuple(y.shape()[1:]) for info, y in zip(self.outputs, binding.get_outputs(), strict=True)
            }

    def _rows_that_fit(self, inputs: Mapping[str, tuple[int, ...]]) -> int:
        """Shapes are inferred once for all sizes within a factor of two, whose memory is taken to be in proportion."""
        if self._to_size is None:
            return super()._rows_that_fit(inputs)
        places = self._places(inputs)
        if not (budget := self._budgets.get(key := places.bit_length())):
            rows = rows_within(DEVICE_BYTES, self._to_size, {name: shape[1:] for name, shape in inputs.items()})
            budget = self._budgets.keep(key, rows * places)
        return budget // places

    def _run_bound(self, binding: Any, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        """A session has a stream of its own, so this waits for the caller's, and then for the run."""
        cuda.synchronise(stream)  # binding already copies an input whose readers are on the CPU
        with reported():
            for bind, views in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name, view in views.items():
                    bind(name, "cuda", 0, view.dtype.type, view.shape, view.address)
            self._session.run_with_iobinding(binding)

    def _open(self, graph: bool) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints what it does not find
            onnxruntime().preload_dlls()
        options = {"use_tf32": int(self._tf32), "enable_cuda_graph": int(graph)}
        session = open_session(self._model, (_CUDA, options))
        if _CUDA not in session.get_providers():
            raise BnnrtError(
                f"ONNX Runtime's CUDA provider did not load: install the `cudnn{INSTALLED.suffix}` extra for cuDNN and "
                "cuBLAS"
            )
        return session


class Replay:
    """A session that runs again and again over buffers that stay on the device."""

    def __init__(self, session: Any, feeds: Mapping[str, Array], outputs_like: Mapping[str, Array]) -> None:
        self._session, self._binding = session, session.io_binding()
        self.inputs = {name: onnxruntime().OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in feeds.items()}
        self.outputs = {
            name: onnxruntime().OrtValue.ortvalue_from_shape_and_type(y.shape, y.dtype.type, "cuda")
            for name, y in outputs_like.items()
        }
        for name, value in self.inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self.outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def run(self) -> None:
        with reported():
            self._session.run_with_iobinding(self._binding)
