"""Times a loaded model, and its source beside it."""

import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt import compiler, stages
from bnnrt.converters.convert import Options, is_converted
from bnnrt.converters.inputs import generated
from bnnrt.converters.prepare import runnable
from bnnrt.errors import BnnrtError
from bnnrt.interface import Backend
from bnnrt.layers import Array
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.profile import LayerTime, profile
from bnnrt.runtimes import ort
from bnnrt.runtimes.model import Model, Signature, Timer
from bnnrt.stages import Codegen

_MIN_RUNS = 9


@dataclass(frozen=True)
class Timing:
    median_us: float
    p90_us: float
    p99_us: float
    samples_per_second: float
    runs: int


@dataclass(frozen=True)
class Benchmark:
    backend: str
    device: str
    precision: str
    batch: int
    timing: Timing
    source: Timing | None = None  # in ONNX Runtime, on the same device
    layers: list[LayerTime] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return fields.pop("timing") | fields


def measure(timer: Timer, batch: int, seconds: float) -> Timing:
    """After a warm-up of a fifth as long, which brings the clocks up."""

    def sample(runs: int, duration: float) -> list[float]:
        times: list[float] = []
        deadline = time.monotonic() + duration
        while len(times) < runs or time.monotonic() < deadline:
            times.append(timer())
        return times

    sample(3, seconds / 5)
    times = sample(_MIN_RUNS, seconds)
    median, p90, p99 = np.percentile(times, [50, 90, 99]).tolist()
    return Timing(median, p90, p99, 1e6 * batch / median, len(times))


def feeds_for(model: Model, batch: int) -> dict[str, Array]:
    if batch < 1:
        raise BnnrtError(f"cannot time a batch of {batch}")
    if model.fixed_batch not in (None, batch):
        raise BnnrtError(f"the model's batch is fixed at {model.fixed_batch}, so --batch cannot be {batch}")
    return generated(model.inputs, batch, "normal")


def timed(model: Model, precision: str, batch: int | None, seconds: float) -> Benchmark:
    batch = batch or model.fixed_batch or model.min_batch
    timing = measure(model.timer(feeds_for(model, batch)), batch, seconds)
    return Benchmark(model.backend.value, model.device, str(precision), batch, timing)


def benchmark(
    model: ir.Model,
    backend: Backend | None,
    batch: int | None,
    layers: bool,
    seconds: float,
    options: Options,
    codegen: Codegen,
) -> Benchmark:
    if layers and (backend is Backend.CPU or stages.is_compiled(model)):
        raise BnnrtError("--layers times GPU kernels one by one: it needs a GPU backend, and a model not yet compiled")
    stages.require_device(backend or (Backend.NATIVE if layers or codegen.tune else None), model)
    portable = stages.portable(model, options)
    codegen = replace(codegen, batch=None if Signature.of(portable).inputs[0].shape[:1] != (None,) else batch)
    loaded = stages.loaded(portable.clone(), backend, options, codegen)
    on_gpu = loaded.backend is not Backend.CPU
    precision = (codegen.precision or compiler.precision_of(model)) if on_gpu else Precision.EXACT
    result = timed(loaded, precision, batch, seconds)
    batch = result.batch
    if layers:
        portable = stages.settled(portable, options, codegen)
        unmerged = stages.with_code(portable.clone(), replace(codegen, merge=False))
        result.layers.extend(profile(unmerged, portable, batch))
    if is_converted(model):
        return result
    try:
        source = runnable(model, options.shapes)
        host = ort.CudaModel(source, tf32=precision is Precision.FP16) if on_gpu else ort.CpuModel(source)
        return replace(result, source=measure(host.timer(feeds_for(host, batch)), batch, seconds))
    except BnnrtError as error:
        return replace(result, notes=[f"The source was not timed: {error}"])
