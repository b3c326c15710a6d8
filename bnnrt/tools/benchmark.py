"""Times a loaded model."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bnnrt.converters.graph.inputs import generated
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend
from bnnrt.core.layers import Array
from bnnrt.core.ranges import Rows
from bnnrt.runtimes.model import Model, Timer, wall_clock
from bnnrt.tools.profile import LayerTime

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
    fused: list[LayerTime] = field(default_factory=list)
    call: Timing | None = None  # on a GPU, what a caller with NumPy arrays waits for
    sizes: Rows = field(default_factory=dict)  # where those vary, the shape of the rows that were timed, by input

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


def feeds_for(model: Model, batch: int, sizes: Rows | None = None) -> dict[str, Array]:
    if batch < 1:
        raise BnnrtError(f"cannot time a batch of {batch}")
    if model.fixed_batch not in (None, batch):
        raise BnnrtError(f"the model's batch is fixed at {model.fixed_batch}, so --batch cannot be {batch}")
    return generated([info.sized(sizes[info.name]) if sizes else info for info in model.inputs], batch, "normal")


def timed(model: Model, precision: str, batch: int | None, seconds: float, sizes: Rows | None = None) -> Benchmark:
    batch = batch or model.fixed_batch or model.min_batch
    feeds = feeds_for(model, batch, sizes)
    timing = measure(model.timer(feeds), batch, seconds)
    call = None if model.backend is Backend.CPU else measure(wall_clock(lambda: model.run(feeds)), batch, seconds)
    return Benchmark(model.backend.value, model.device, str(precision), batch, timing, call=call, sizes=sizes or {})
