"""The Python API, which mirrors the commands. A model is a path or an `onnx.ModelProto`, at any earlier stage."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike

from bnnrt import nodes, stages
from bnnrt.benchmark import Benchmark, benchmark
from bnnrt.converters.convert import Options, Zero
from bnnrt.converters.prepare import Shapes
from bnnrt.converters.read import ModelLike, files_of, read
from bnnrt.converters.record import Record
from bnnrt.converters.report import Report
from bnnrt.converters.verify import Verification
from bnnrt.converters.write import serialise, write
from bnnrt.errors import BnnrtError
from bnnrt.files import StrPath, check_output
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes import tensorrt
from bnnrt.runtimes.model import Backend, Model
from bnnrt.stages import Codegen

_Choice = TypeVar("_Choice", bound=enum.StrEnum)
Names = str | Iterable[str]


@dataclass(frozen=True)
class Conversion:
    model: onnx.ModelProto
    report: Report
    verification: Verification | None  # None if it was skipped, or the model was converted already

    def save(self, path: StrPath) -> None:
        check_output(Path(path))
        write(self.model, Path(path))


def convert(
    model: ModelLike,
    *,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    strict: bool = False,
    verify: bool = True,
) -> Conversion:
    """Rewrites a trained network to portable custom ops, and verifies the result on generated inputs.

    `shapes` fixes axes that vary: an input's name with its shape, or an axis's name with its size. `zero="plus"` takes
    every Sign(0) as +1. `keep_float` names layers to leave alone. `strict` fails if a binary layer stays float.
    """
    result, verification = stages.converted(read(model), _options(shapes, zero, keep_float), verify)
    proto, record = serialise(result), Record.of(result)
    host_ops = dict(Counter(node.op_type for node in result.graph if node.domain != nodes.DOMAIN))
    size = proto.ByteSize()
    report = (
        Report(record.layers, record.source_bytes, size, host_ops, record.notes)
        if record
        else Report([], size, size, host_ops, [])
    )
    if strict and (missed := [layer for layer in report.layers if layer.missed]):
        more = f" (and {len(missed) - 1} more)" if len(missed) > 1 else ""
        raise BnnrtError(f"--strict: {missed[0].source_op} {missed[0].name!r} stays float: {missed[0].reason}{more}")
    return Conversion(proto, report, verification)


def verify(
    source: ModelLike,
    converted: ModelLike | None = None,
    *,
    inputs: ArrayLike | Mapping[str, ArrayLike] | None = None,
    labels: ArrayLike | None = None,
    backend: str | None = None,
    precision: str | None = None,
    wgmma: bool = True,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
) -> Verification:
    """Compares a converted or compiled model with its source, layer by layer and end to end. See `.passed`."""
    return stages.verified(
        read(source),
        None if converted is None else read(converted),
        inputs if inputs is None or isinstance(inputs, Mapping) else {"": inputs},
        None if labels is None else np.asarray(labels),
        _choice(Backend, backend),
        _options(shapes, zero, keep_float),
        Codegen(precision=_choice(Precision, precision), wgmma=wgmma),
    )


def compile(
    model: ModelLike,
    *,
    arch: Names = (),
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: Sequence[int] = (),
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
) -> onnx.ModelProto:
    """Adds GPU code for each `arch`, by default the GPU present. `tune` lists batch sizes to time candidates at."""
    codegen = Codegen(_names(arch), _choice(Precision, precision), merge, wgmma, tune)
    return serialise(stages.compiled(read(model), _options(shapes, zero, keep_float), codegen))


def build(
    model: ModelLike,
    output: StrPath,
    *,
    batch: tuple[int, int, int] | None = None,
    arch: Names = (),
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: Sequence[int] = (),
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
) -> tensorrt.Manifest:
    """Writes a TensorRT engine for batches (least, usual, most), and beside it the manifest that this returns."""
    source = read(model)
    for path in (Path(output), tensorrt.manifest_path(Path(output))):
        check_output(path, *files_of(model))
    builder = tensorrt.EngineBuilder()
    archs = _names(arch) or builder.default_architectures(source)
    codegen = Codegen(archs, _choice(Precision, precision), merge, wgmma, tune)
    builder.check(codegen.targets(), batch)
    return builder.build(
        stages.compiled(source, _options(shapes, zero, keep_float), codegen), Path(output), codegen.targets(), batch
    )


def load(
    model: ModelLike,
    backend: str | None = None,
    *,
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: Sequence[int] = (),
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
) -> Model:
    """A callable model on `backend`, by default the best one present."""
    codegen = Codegen((), _choice(Precision, precision), merge, wgmma, tune)
    return stages.loaded(read(model), _choice(Backend, backend), _options(shapes, zero, keep_float), codegen)


def bench(
    model: ModelLike,
    backend: str | None = None,
    *,
    batch: int | None = None,
    layers: bool = False,
    seconds: float = 1.0,
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: bool = False,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
) -> Benchmark:
    """Times a model on inputs that are already in the device's memory. `layers` times each GPU kernel too."""
    codegen = Codegen((), _choice(Precision, precision), merge, wgmma, (batch or 1,) if tune else ())
    options = _options(shapes, zero, keep_float)
    return benchmark(read(model), _choice(Backend, backend), batch, layers, seconds, options, codegen)


def _options(shapes: Shapes | None, zero: str, keep_float: Names) -> Options:
    sizes = {name: np.asarray(size, int).tolist() for name, size in (shapes or {}).items()}
    return Options(sizes, _choice(Zero, zero) or Zero.KEEP, _names(keep_float))


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _choice(kind: type[_Choice], name: str | None) -> _Choice | None:
    if name is not None and name not in list(kind):
        raise BnnrtError(f"{kind.__name__.lower()} {name!r} is not one of {', '.join(kind)}")
    return None if name is None else kind(name)
