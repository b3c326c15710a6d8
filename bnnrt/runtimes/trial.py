"""Runs a new engine on a few rows before `build` publishes it, so that each machine proves its own."""

import math
from collections.abc import Iterator, Mapping
from typing import get_args

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph.inputs import Kind, generated
from bnnrt.core.errors import BnnrtError, VerificationError
from bnnrt.core.layers import Array
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes import cuda, ort
from bnnrt.runtimes.engine import EngineModel, ShapeOfValuesError
from bnnrt.runtimes.manifest import Manifest, Trial
from bnnrt.runtimes.model import Model
from bnnrt.runtimes.native import NativeModel
from bnnrt.runtimes.tensorrt import engine_dtype

_ROWS = 8
_ELEMENTS = 1 << 21  # of a run's inputs, where their size varies and a row has no more
_TOLERANCE = {Precision.EXACT: 1e-4, Precision.FP16: 2e-2}  # as shares of an output's largest value


def tried(engine: bytes, manifest: Manifest, compiled: ir.Model, portable: ir.Model | None) -> Trial:
    """Raises a `VerificationError` if the engine fails. `portable` is what was compiled, where that is at hand."""
    if (arch := cuda.gpu().arch) not in manifest.architectures:
        return Trial(not_run=f"it is for {', '.join(manifest.architectures)}, and this GPU is {arch}")
    exact, samples = bool(manifest.plugins) and not manifest.host_ops, list(_samples(manifest))
    reference = _reference(compiled, portable, manifest, exact)
    try:
        expected = [reference.run_whole(feeds) for feeds in samples] if reference else []
    except BnnrtError as error:
        return Trial(not_run=f"the model itself does not take generated inputs ({error})")
    try:
        subject = EngineModel(engine, manifest)
        found = [subject.run_whole(feeds) for feeds in samples]
    except ShapeOfValuesError as error:
        return Trial(not_run=str(error))
    except BnnrtError as error:
        raise _failure(f"does not run: {error}") from error
    for name, dtype, _ in (*subject.inputs, *subject.outputs):
        if subject.dtypes[name] != engine_dtype(dtype):
            raise _failure(f"has {name!r} as {subject.dtypes[name]}, not {engine_dtype(dtype)}")

    rows = [next((len(x) for x in feeds.values() if x.ndim), 1) for feeds in samples]
    if reference is None:
        for info in subject.outputs:
            _require_shape(info.name, found[0][info.name].shape, info.shape or found[0][info.name].shape)
        return Trial(rows=sum(rows))
    tolerance = None if exact else _TOLERANCE[Precision(manifest.precision)]
    matching = sum(_matching_rows(*run, tolerance) for run in zip(found, expected, rows, strict=True))
    if exact and matching < sum(rows):
        raise _failure(f"differs from the native backend in {sum(rows) - matching} of {sum(rows)} rows")
    return Trial(reference.backend.value, sum(rows), matching)


def _failure(what: str) -> VerificationError:
    return VerificationError(f"verification failed: the new engine {what}")


def _reference(compiled: ir.Model, portable: ir.Model | None, manifest: Manifest, exact: bool) -> Model | None:
    """With host nodes, the CPU where it can: TensorRT's users need not have the CUDA provider's libraries."""
    if exact:
        return NativeModel(compiled)
    try:
        if portable is not None:
            return ort.CpuModel(portable)
        return ort.CudaModel(compiled, tf32=manifest.precision == Precision.FP16)
    except BnnrtError:
        return None


def _samples(manifest: Manifest) -> Iterator[dict[str, Array]]:
    """Three for each profile: a plain run, one that is captured, and a replay. Then the least size, if that varies."""
    sizes = manifest.size_ranges
    runs = [(sizes.usual, kind) for kind in get_args(Kind)] + [(sizes.least, "normal")] * (sizes.least != sizes.usual)
    for profile, (least, most) in zip(manifest.profiles, manifest.batch_ranges, strict=True):
        for shapes, kind in runs:
            feeds: dict[str, Array] = {}
            wanted = min(_ROWS, _ELEMENTS // sum(map(math.prod, shapes.values()))) if sizes.ranges else _ROWS
            for seed, info in enumerate(sizes.inputs):
                low, _, high = profile.get(info.name, (1, 1, 1))
                rows = np.clip(wanted, least, most) if least <= most else np.clip(wanted, low, high)
                feeds |= generated([info.sized(shapes[info.name])], int(rows), kind, seed)
            yield feeds


def _require_shape(name: str, found: tuple[int, ...], wanted: tuple[int | None, ...]) -> None:
    if len(found) != len(wanted) or any(size not in (None, own) for own, size in zip(found, wanted, strict=True)):
        raise _failure(f"gives {name!r} the shape {list(found)}, not {list(wanted)}")


def _matching_rows(
    found: Mapping[str, Array], expected: Mapping[str, Array], rows: int, tolerance: float | None
) -> int:
    """With no tolerance, every bit must match."""
    matches = np.ones(rows, bool)
    for name, wanted in expected.items():
        given = found[name]
        _require_shape(name, given.shape, wanted.shape)
        if tolerance is None or wanted.dtype.kind != "f":
            same = given.view(bits := f"u{wanted.itemsize}") == wanted.view(bits)
        else:
            share = _TOLERANCE[Precision.FP16] if wanted.dtype == np.float16 else tolerance
            largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
            same = np.isclose(given, wanted, rtol=0, atol=share * largest, equal_nan=True)
        matches &= same.all(tuple(range(1, same.ndim))) if same.shape[:1] == (rows,) else same.all()
    return int(matches.sum())
