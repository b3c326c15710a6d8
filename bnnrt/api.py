"""The Python API, which mirrors the commands. A model may be at any earlier stage.

It is a path, ONNX in memory, or a `torch.nn.Module` with `example` inputs.
"""

import enum
import logging
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from bnnrt import stages
from bnnrt.arguments import checked
from bnnrt.converters.convert import Options, Zero
from bnnrt.converters.explain.totals import crossings
from bnnrt.converters.graph.write import serialise, write
from bnnrt.converters.prepare import Shapes
from bnnrt.converters.prepare.read import files_of
from bnnrt.converters.recognise.winograd import Rule
from bnnrt.converters.record import Record
from bnnrt.converters.report import LOST_SIGN_HINT, Report
from bnnrt.converters.verify import Verification
from bnnrt.core import nodes, ranges
from bnnrt.core.errors import ArgumentError, BnnrtError, one_line
from bnnrt.core.files import StrPath, check_output
from bnnrt.core.interface import Backend
from bnnrt.deployment import served
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes import cuda
from bnnrt.runtimes import manifest as manifests
from bnnrt.runtimes.engine import EngineModel
from bnnrt.runtimes.engine_builder import BuildOptions, EngineBuilder, save
from bnnrt.runtimes.manifest import Batches, Manifest, PluginLibrary, Trial, is_engine
from bnnrt.runtimes.model import Model
from bnnrt.runtimes.trial import tried
from bnnrt.runtimes.triton import Deployment, Repository, TritonBackend
from bnnrt.sources import AnyModel, model_from, path_of, require_no_example
from bnnrt.stages import Codegen
from bnnrt.standard import standardised
from bnnrt.tools.benchmark import Benchmark

_LOG = logging.getLogger("bnnrt")
_Choice = TypeVar("_Choice", bound=enum.StrEnum)
Names = str | Iterable[str]
AnyProfile = Batches | Mapping[str, Batches]


@dataclass(frozen=True)
class Conversion:
    model: onnx.ModelProto
    report: Report
    verification: Verification | None  # None if it was skipped, or the model was converted already
    source_files: Sequence[Path] = ()

    @checked
    def save(self, path: StrPath) -> None:
        manifests.check_model_output(Path(path), *self.source_files)
        write(self.model, Path(path))


@checked
def convert(
    model: AnyModel,
    *,
    example: Any = None,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
    strict: bool = False,
    verify: bool = True,
) -> Conversion:
    """Rewrites a trained network to portable custom ops, and verifies the result on generated inputs.

    `shapes` fixes axes that vary: an input's name with its shape, or an axis's name with its size. A size that is
    (least, usual, largest) leaves its axis varying, and gives the GPU a usual size and an engine its profile.
    `zero="plus"` takes every Sign(0) as +1, and "exact" none. `keep_float` names layers to leave alone. `strict` fails
    if a binary layer stays float, and warns if there is none. `winograd` is "auto", which leaves float 3×3 layers for
    `compile` to decide, "always", "never" or a form's name.
    """
    source = model_from(model, example, shapes)
    source_files = [path.resolve() for path in files_of(source)]
    result, verification = stages.converted(source, _options(shapes, zero, keep_float, winograd), verify)
    proto, record = serialise(result), Record.of(result)
    host_ops = nodes.host_ops(result.graph)
    size = proto.ByteSize()
    layers, source_bytes, notes = (record.layers, record.source_bytes, record.notes) if record else ([], size, [])
    report = Report(layers, source_bytes, size, host_ops, notes, crossings(result.graph))
    if strict:
        _require_no_miss(report)
    if strict and record and all(layer.reason for layer in report.layers):
        _LOG.warning("--strict: no layer became binary.")
    return Conversion(proto, report, verification, source_files)


@checked
def verify(
    source: AnyModel,
    converted: AnyModel | None = None,
    *,
    example: Any = None,
    inputs: ArrayLike | Mapping[str, ArrayLike] | None = None,
    labels: ArrayLike | None = None,
    backend: str | None = None,
    precision: str | None = None,
    wgmma: bool = True,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
) -> Verification:
    """Compares a model at a later stage with its source, layer by layer and end to end. See `.passed`."""
    chosen, options = _choice(Backend, backend), _options(shapes, zero, keep_float, winograd)
    codegen = Codegen(precision=_choice(Precision, precision), wgmma=wgmma)
    trained = model_from(source, example, shapes, "source")
    subject: ir.Model | EngineModel | None = None
    if engine := _engine_path(converted):
        subject = stages.opened_engine(engine, chosen, options, codegen.precision)
    elif converted is not None:
        subject = model_from(converted, name="converted")
    feeds = inputs if inputs is None or isinstance(inputs, Mapping) else {"": inputs}
    try:
        classes = None if labels is None else np.asarray(labels)
    except (TypeError, ValueError, RuntimeError) as error:  # the last is PyTorch's
        raise ArgumentError(f"labels must be an array in the host's memory: {one_line(error)}") from error
    return stages.verified(trained, subject, feeds, classes, chosen, options, codegen)


@checked
def compile(
    model: AnyModel,
    *,
    example: Any = None,
    arch: Names = (),
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: Sequence[int] = (),
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
    explain: Callable[[str], object] | None = None,
) -> onnx.ModelProto:
    """Adds GPU code for each `arch`, by default the GPU present. `tune` lists batch sizes to time candidates at.

    `explain`, such as `print`, is handed a text of each launch, what it fused and why, and where each tensor lives.
    """
    codegen = Codegen(_architectures(arch), _choice(Precision, precision), merge, wgmma, tune, explain=explain)
    return serialise(
        stages.compiled(model_from(model, example, shapes), _options(shapes, zero, keep_float, winograd), codegen)
    )


@checked
def build(
    model: AnyModel,
    output: StrPath,
    *,
    example: Any = None,
    batch: int | AnyProfile | list[AnyProfile] | None = None,
    workspace: int | None = None,
    timing_cache: StrPath | None = None,
    optimization_level: int | None = None,
    version_compatible: bool = False,
    plugin_library: str = "embedded",
    arch: Names = (),
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: Sequence[int] = (),
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
    verify: bool = True,
) -> Manifest:
    """Writes a TensorRT engine, and beside it the manifest that this returns.

    `batch` is one size, or (least, usual, most), or a dict of those by input, or a list of either for several profiles.
    `workspace` is a limit in bytes. `verify` first runs the engine on a few rows, where the GPU is present: the
    manifest's `trial` tells what was seen, and a `VerificationError` means that nothing was written.
    """
    source, cache = model_from(model, example, shapes), None if timing_cache is None else Path(timing_cache)
    source_files = files_of(source)
    check_output(Path(output), *source_files)  # first, since a folder may have no name to give the manifest
    outputs = [Path(output), manifests.manifest_path(Path(output))]
    check_output(outputs[1], *source_files)
    if Path(output).suffix.lower() == ".onnx":
        raise BnnrtError(f"an engine is not ONNX, so {output} would mislead: end its name in .plan")
    if cache:
        check_output(cache, *source_files)
        if cache.resolve() in [path.resolve() for path in outputs]:
            raise BnnrtError(f"{cache} cannot be both the timing cache and an output")
    library = _choice(PluginLibrary, plugin_library) or PluginLibrary.EMBEDDED
    settings = BuildOptions(_profiles(batch), workspace, cache, optimization_level, version_compatible, library)
    builder = EngineBuilder(settings)
    codegen = Codegen(_architectures(arch), _choice(Precision, precision), merge, wgmma, tune)
    engine, manifest = _built(source, _options(shapes, zero, keep_float, winograd), codegen, builder, verify)
    save(engine, manifest, Path(output))
    return manifest


@checked
def deploy(
    model: AnyModel,
    triton: StrPath,
    backend: str | None = None,
    *,
    example: Any = None,
    name: str | None = None,
    version: int = 1,
    max_batch: int | None = None,
    queue_delay_us: int = 100,
    instances: int = 1,
    gpus: Sequence[int] = (),
    cpu: bool = False,
    mount: StrPath | None = None,
    arch: Names = (),
    precision: str | None = None,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
) -> Deployment:
    """Adds a model to the Triton repository `triton`.

    The backend is by default tensorrt for an engine, and else onnxruntime.
    `instances` run on each of `gpus`, by default all. `mount` is where the server will see the repository.
    """
    if cpu and gpus:
        raise BnnrtError("--cpu and --gpus contradict each other")
    path, engine = path_of(model), _engine_path(model, example)
    chosen = _choice(TritonBackend, backend) or (TritonBackend.TENSORRT if engine else TritonBackend.ONNXRUNTIME)
    name = name or (path.stem if path else "model")
    repository = Repository(
        Path(triton), name, chosen, version, instances, gpus, queue_delay_us, Path(mount) if mount else None
    )
    if path and path.resolve().is_relative_to(repository.folder.resolve()):
        raise BnnrtError(f"refusing to overwrite the input {path}: choose another --name or repository")
    source = engine or model_from(model, example, shapes)
    for old in filter(Path.is_file, repository.folder.rglob("*")):  # which may be links to the input
        check_output(old, *(files_of(source) if isinstance(source, ir.Model) else [source]))
    codegen = Codegen(_architectures(arch), _choice(Precision, precision))
    options = _options(shapes, zero, keep_float, winograd)
    return repository.write(served(source, chosen, max_batch, cpu, options, codegen))


@checked
def load(
    model: AnyModel,
    backend: str | None = None,
    *,
    example: Any = None,
    precision: str | None = None,
    merge: bool = True,
    wgmma: bool = True,
    tune: Sequence[int] = (),
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
) -> Model:
    """A callable model on `backend`, by default the best one present."""
    codegen = Codegen((), _choice(Precision, precision), merge, wgmma, tune)
    chosen, options = _choice(Backend, backend), _options(shapes, zero, keep_float, winograd)
    if engine := _engine_path(model, example):
        return stages.opened_engine(engine, chosen, options, codegen.precision)
    return stages.loaded(model_from(model, example, shapes), chosen, options, codegen)


@checked
def bench(
    model: AnyModel,
    backend: str | None = None,
    *,
    example: Any = None,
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
    winograd: str = "auto",
) -> Benchmark:
    """Times a model on inputs that are already in the device's memory. `layers` times each kernel too.

    Where sizes vary it takes the usual one, or the one that `shapes` gives.
    """
    codegen = Codegen((), _choice(Precision, precision), merge, wgmma, (batch or 1,) if tune else ())
    options = _options(shapes, zero, keep_float, winograd)
    if engine := _engine_path(model, example):
        if layers or tune:
            raise BnnrtError("--layers and --tune need the ONNX model, not an engine")
        return stages.benchmarked_engine(engine, _choice(Backend, backend), batch, seconds, options, codegen)
    return stages.benchmarked(
        model_from(model, example, shapes), _choice(Backend, backend), batch, layers, seconds, options, codegen
    )


@checked
def export(
    model: AnyModel,
    *,
    example: Any = None,
    shapes: Shapes | None = None,
    zero: str = "keep",
    keep_float: Names = (),
    winograd: str = "auto",
) -> onnx.ModelProto:
    """The converted model in standard ops alone, with the same results, for a host that cannot load our library."""
    if engine := _engine_path(model):
        raise BnnrtError(f"{engine} is a TensorRT engine, which does not hold its layers: export the converted model")
    source = model_from(model, example, shapes)
    return serialise(standardised(stages.portable(source, _options(shapes, zero, keep_float, winograd))))


def _engine_path(model: AnyModel | None, example: Any = None) -> Path | None:
    if not is_engine(model):
        return None
    require_no_example(example)
    return path_of(model)


def _require_no_miss(report: Report) -> None:
    if missed := [layer for layer in report.layers if layer.missed]:
        first, more = missed[0], f" (and {len(missed) - 1} more)" if missed[1:] else ""
        if first.cure:
            advice = f". Stopped at {first.stopped_at}. Cure: {first.cure}"
        else:  # 0.1 converted it
            advice = f". {LOST_SIGN_HINT}" if LOST_SIGN_HINT in report.notes else ""
        raise BnnrtError(f"--strict: {first.complaint}{more}{advice}")


def _built(
    model: ir.Model, options: Options, codegen: Codegen, builder: EngineBuilder, verify: bool
) -> tuple[bytes, Manifest]:
    if not (verify and cuda.has_gpu()):
        engine, manifest = stages.built(model, options, codegen, builder)
        return engine, replace(manifest, trial=Trial(not_run="this machine has no GPU") if verify else None)
    builder.check(codegen.targets())
    model = stages.for_engine(model, options)
    portable = None if stages.is_compiled(model) else model.clone()
    compiled = stages.compiled(model, options, codegen)
    engine, manifest = builder.build(compiled, codegen.targets())
    return engine, replace(manifest, trial=tried(engine, manifest, compiled, portable))


def _options(shapes: Shapes | None, zero: str, keep_float: Names, winograd: str) -> Options:
    sizes = ranges.plain(shapes or {})
    return Options(sizes, _choice(Zero, zero) or Zero.KEEP, _names(keep_float), _choice(Rule, winograd) or Rule.AUTO)


def _profiles(batch: int | AnyProfile | list[AnyProfile] | None) -> list[AnyProfile]:
    def sizes(given: Any) -> Any:
        try:
            return tuple(map(operator.index, given if isinstance(given, Iterable) else [given] * 3))
        except TypeError as error:
            raise BnnrtError(f"the batch {given!r} is not one size, or (least, usual, most)") from error

    several = isinstance(batch, Sequence) and not any(np.isscalar(part) for part in batch)
    given: Any = [] if batch is None else batch if several else [batch]
    return [{name: sizes(own[name]) for name in own} if isinstance(own, Mapping) else sizes(own) for own in given]


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _architectures(arch: Names) -> tuple[str, ...]:
    return tuple(name.strip() for listed in _names(arch) for name in listed.split(","))


def _choice(kind: type[_Choice], name: str | None) -> _Choice | None:
    if name is not None and name not in list(kind):
        raise BnnrtError(f"{kind.__name__.lower()} {name!r} is not one of {', '.join(kind)}")
    return None if name is None else kind(name)
