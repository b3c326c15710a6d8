"""A model's stages are source, converted, compiled and loaded. Each function here does whichever are missing."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bnnrt import compiler, late_options, sizing, winograd
from bnnrt.converters import convert as converter
from bnnrt.converters import prepare
from bnnrt.converters.convert import Options
from bnnrt.converters.forms import choose_forms
from bnnrt.converters.graph.write import encode, serialise
from bnnrt.converters.prepare.read import parse, read
from bnnrt.converters.recognise.winograd import Rule
from bnnrt.converters.record import Record
from bnnrt.converters.report import LOST_SIGN_HINT
from bnnrt.converters.verify import Verification, Verifier, compare_constants
from bnnrt.converters.verify.pieces import with_fed
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError, VerificationError
from bnnrt.core.interface import Backend
from bnnrt.core.layers import Array
from bnnrt.core.ranges import Rows, Shapes, Sizes
from bnnrt.late_options import require_built_with
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda, native, ort
from bnnrt.runtimes.engine import EngineModel, EnginesBySize, FittedEngines
from bnnrt.runtimes.engine_builder import NEEDS_RANGE, BuildOptions, EngineBuilder
from bnnrt.runtimes.manifest import Batches, Manifest, PluginLibrary, Profile, read_engine
from bnnrt.runtimes.model import Model, Signature
from bnnrt.runtimes.tensorrt import tensorrt
from bnnrt.tools.benchmark import Benchmark, feeds_for, measure, timed
from bnnrt.tools.cpu_profile import profile_on_cpu
from bnnrt.tools.profile import profile, profile_fused
from bnnrt.tools.tuning import Tuner

_LOG = logging.getLogger("bnnrt")
_VERIFIED_ELEMENTS = 1 << 25  # in a row of all tensors, up to which the usual size is verified too


@dataclass(frozen=True)
class Codegen:
    """How GPU code is made."""

    archs: Sequence[str] = ()  # none means the GPU present
    precision: Precision | None = None  # none means exact, or whichever a compiled model has
    merge: bool = True
    wgmma: bool = True
    tune: Sequence[int] = ()  # the batch sizes at which candidates are timed
    batch: int | None = None  # the largest, where an engine is built only to be run at once
    explain: Callable[[str], object] | None = None  # is handed the schedules, as text
    usual: compiler.Usual | None = None  # none means the model's own

    def targets(self) -> list[Target]:
        try:
            archs = self.archs or [cuda.gpu().arch]
        except BnnrtError as error:
            raise BnnrtError(f"{error}; name the GPU to compile for, as in --arch sm_89") from error
        return sorted({Target.parse(arch, self.wgmma) for arch in archs}, key=lambda target: target.sm)

    def chooser(self) -> tiles.Chooser:
        return Tuner(self.tune, self.targets()) if self.tune else tiles.choose


def is_compiled(model: ir.Model) -> bool:
    return any(map(nodes.is_compiled, model.graph))


def converted(model: ir.Model, options: Options, check: bool = True) -> tuple[ir.Model, Verification | None]:
    pick = winograd.Chooser(options.winograd)
    if converter.is_converted(model):
        late_options.take(model, options)
        return choose_forms(model, pick) if options.winograd.insists else model, None
    result = converter.convert(model, options, pick)
    if not check:
        return result, None
    verification = _verifier(model, result, options, Backend.CPU, Codegen()).run(None, None)
    if not verification.passed:
        raise VerificationError(f"verification failed: {verification.failures[0]}")
    return result, verification


def portable(model: ir.Model, options: Options) -> ir.Model:
    """Converts on the way to a later stage. Nobody sees the report then, so what it would warn of is logged."""
    result, _ = converted(model, options)
    if not converter.is_converted(model) and (record := Record.of(result)):
        missed = [layer for layer in record.layers if layer.missed]
        for layer in missed:
            _LOG.warning(layer.complaint)
        if missed and LOST_SIGN_HINT in record.notes:
            _LOG.warning(LOST_SIGN_HINT)
        elif all(layer.reason for layer in record.layers):
            _LOG.warning("No layer is binary: `bnnrt convert` tells why.")
    return result


def settled(model: ir.Model, options: Options, codegen: Codegen) -> ir.Model:
    """A converted model, with the float 3×3 layers in the forms that suit this precision and these GPUs."""
    record = Record.of(model)
    if record is None or not any(layer.winograd for layer in record.layers):
        return model
    rule = Options.of(record.options).winograd if options.winograd is Rule.AUTO else options.winograd
    targets, precision = codegen.targets(), codegen.precision or Precision.EXACT
    pick = winograd.Chooser(rule, precision, targets, Tuner(codegen.tune, targets).stopwatch if codegen.tune else None)
    return choose_forms(model, pick)


def compiled(model: ir.Model, options: Options, codegen: Codegen) -> ir.Model:
    targets = codegen.targets()
    if is_compiled(model):
        usual = sizing.sizes_of(model).usual
        late_options.take(model, options)
        if sizing.sizes_of(model).usual != usual:
            raise BnnrtError("a usual size comes too late for a compiled model: start again from the converted one")
        _require_code(model, targets, codegen)
        return model
    return with_code(settled(portable(model, options), options, codegen), codegen)


def with_code(model: ir.Model, codegen: Codegen) -> ir.Model:
    """Compiles a converted model's layers as they stand."""
    if codegen.tune:
        sizing.sizes_of(model).require_ranges("--tune times its usual size")
    precision, usual = codegen.precision or Precision.EXACT, codegen.usual or sizing.usual_of(model)
    targets, choose = codegen.targets(), codegen.chooser()
    compiler.add_gpu_code(model, targets, precision, codegen.merge, choose, codegen.explain, usual=usual)
    return model


def for_engine(model: ir.Model, options: Options) -> ir.Model:
    """A converted or compiled model with a range for each axis that varies. A compiled one may get it only now."""
    if is_compiled(model):
        late_options.take(model, options)
    else:
        model = portable(model, options)
    sizing.sizes_of(model).require_ranges(NEEDS_RANGE)
    return model


def built(model: ir.Model, options: Options, codegen: Codegen, builder: EngineBuilder) -> tuple[bytes, Manifest]:
    if not codegen.archs and not cuda.has_gpu():
        codegen = replace(codegen, archs=compiler.architectures(model))
    builder.check(codegen.targets())
    return builder.build(compiled(for_engine(model, options), options, codegen), codegen.targets())


def loaded(model: ir.Model, backend: Backend | None, options: Options, codegen: Codegen) -> Model:
    if codegen.tune and backend is Backend.CPU:
        raise BnnrtError("--tune times GPU kernels, so it does not go with the cpu backend")
    require_device(backend or (Backend.NATIVE if codegen.tune else None), model)
    if is_compiled(model):
        if backend is Backend.CPU:
            raise BnnrtError("a compiled model runs only on a GPU: give the cpu backend the converted model")
        if backend is Backend.TENSORRT:
            late_options.take(model, options)
        model = compiled(model, options, codegen)
    else:
        model = portable(model, options)
        if backend is Backend.CPU or (backend is None and not cuda.has_gpu()):
            return _picklable(model, Backend.CPU, codegen)
        model = settled(model, options, codegen)
    return _picklable(model, backend or best_backend(model), codegen)


def _picklable(model: ir.Model, backend: Backend, codegen: Codegen) -> Model:
    """Opening compiles the model in place, so a worker process gets its kernels too."""
    subject = opened(model, backend, codegen)
    subject.recipe = lambda: (_unpickled, (encode(serialise(model)), backend.value))
    return subject


def _unpickled(model: bytes, backend: str) -> Model:
    return _picklable(read(parse(model)), Backend(backend), Codegen())


def opened(model: ir.Model, backend: Backend, codegen: Codegen) -> Model:
    """Loads a converted or compiled model's layers as they stand."""
    if backend is Backend.CPU:
        return ort.CpuModel(model)
    if backend is Backend.NATIVE:
        native.require_only_ours(model.graph)
    model = model if is_compiled(model) else with_code(model, codegen)
    if backend is Backend.NATIVE:
        return native.NativeModel(model)
    if backend is Backend.CUDA:
        return ort.CudaModel(model, tf32=compiler.precision_of(model) is Precision.FP16)
    profiles, sizes = [(1, codegen.batch, codegen.batch)] if codegen.batch else [], sizing.sizes_of(model)
    if sizes.unranged:
        return EnginesBySize(Signature.of(model), lambda shapes: _engine(model, codegen, profiles, sizes.at(shapes)))
    return _engine(model, codegen, profiles, sizes)


def _fitted_engine(model: ir.Model, codegen: Codegen, shapes: Mapping[str, tuple[int, ...]]) -> EngineModel:
    profile = {name: (shape[0], shape[0], shape[0]) for name, shape in shapes.items() if shape}
    return _engine(model, codegen, [profile], sizing.sizes_of(model).at(shapes))


def _engine(model: ir.Model, codegen: Codegen, profiles: Sequence[Batches | Profile], sizes: Sizes) -> EngineModel:
    builder = EngineBuilder(BuildOptions(profiles, plugin_library=PluginLibrary.SEPARATE, sizes=sizes))
    builder.check(codegen.targets())
    return EngineModel(*builder.build(model, codegen.targets()))


def opened_engine(path: Path, backend: Backend | None, options: Options, precision: Precision | None) -> EngineModel:
    engine, manifest = read_engine(path)
    if backend not in (None, Backend.TENSORRT):
        raise BnnrtError(f"{path} is a TensorRT engine, which the {backend} backend cannot run")
    require_built_with(manifest, options, precision)
    return _picklable_engine(engine, manifest)


def _picklable_engine(engine: bytes, manifest: Manifest) -> EngineModel:
    subject = EngineModel(engine, manifest)
    subject.recipe = lambda: (_picklable_engine, (engine, manifest))
    return subject


def require_device(backend: Backend | None, model: ir.Model) -> None:
    """A missing GPU is better told before a conversion than after."""
    if backend not in (None, Backend.CPU) or (backend is None and is_compiled(model)):
        cuda.gpu()
    if backend is Backend.TENSORRT:
        tensorrt()


def best_backend(model: ir.Model) -> Backend:
    if not cuda.has_gpu():
        return Backend.CPU
    if not native.foreign_nodes(model.graph):
        return Backend.NATIVE
    return Backend.CUDA if ort.has_cuda_provider() or is_compiled(model) else Backend.CPU


def benchmarked(
    model: ir.Model,
    backend: Backend | None,
    batch: int | None,
    layers: bool,
    seconds: float,
    options: Options,
    codegen: Codegen,
) -> Benchmark:
    if layers and is_compiled(model):
        raise BnnrtError("--layers times kernels one by one: it needs a model not yet compiled")
    require_device(backend or (Backend.NATIVE if codegen.tune else None), model)
    picked: Shapes = {}
    if converter.is_converted(model):
        options, picked = late_options.picked(sizing.sizes_of(model), options)
    layered = portable(model, options)
    sizes = sizing.sizes_of(layered)
    rows = _timed_size(sizes, picked)
    codegen = replace(codegen, batch=None if Signature.of(layered).inputs[0].shape[:1] != (None,) else batch)
    subject = loaded(layered.clone(), backend, options, codegen)
    on_gpu = subject.backend is not Backend.CPU
    precision = (codegen.precision or compiler.precision_of(model)) if on_gpu else Precision.EXACT
    result = timed(subject, precision, batch, seconds, rows)
    batch = result.batch
    if layers and on_gpu:
        layered = settled(layered, options, codegen)
        if rows and rows != sizes.usual:
            result.notes.append("The layers are timed as kernels for just this size, and the model as general ones.")
    if layers and rows:
        layered = sizing.fixed(layered, rows)
    if layers and not on_gpu:
        result.layers.extend(profile_on_cpu(layered, feeds_for(subject, batch, rows)))
    if layers and on_gpu:
        unmerged = with_code(layered.clone(), replace(codegen, merge=False))
        result.layers.extend(profile(unmerged, layered, batch))
    if layers and on_gpu and codegen.merge:
        for run in compiler.assemblies(layered, codegen.targets(), compiler.precision_of(unmerged), codegen.chooser()):
            result.fused.extend(profile_fused(run, batch))
    if converter.is_converted(model):
        return result
    try:
        source = prepare.runnable(model, options.shapes)
        host = ort.CudaModel(source, tf32=precision is Precision.FP16) if on_gpu else ort.CpuModel(source)
        return replace(result, source=measure(host.timer(feeds_for(host, batch, rows)), batch, seconds))
    except BnnrtError as error:
        return replace(result, notes=[*result.notes, f"The source was not timed: {error}"])


def benchmarked_engine(
    path: Path, backend: Backend | None, batch: int | None, seconds: float, options: Options, codegen: Codegen
) -> Benchmark:
    sizes = read_engine(path)[1].size_ranges
    options, picked = late_options.picked(sizes, options)
    engine = opened_engine(path, backend, options, codegen.precision)
    return timed(engine, engine.manifest.precision, batch, seconds, _timed_size(sizes, picked))


def _timed_size(sizes: Sizes, picked: Shapes) -> Rows:
    (sizes := sizes.given(picked)).require_ranges("a time is for one size", "SIZE")
    return sizes.usual if sizes.ranges else {}


def verified(
    source: ir.Model,
    subject: ir.Model | EngineModel | None,
    inputs: Mapping[str, Any] | None,
    labels: Array | None,
    backend: Backend | None,
    options: Options,
    codegen: Codegen,
) -> Verification:
    if converter.is_converted(source):
        raise BnnrtError("the first model is already converted: give the trained model first, then the converted one")
    if labels is not None and inputs is None:
        raise BnnrtError("labels need the inputs that they belong to")
    if isinstance(subject, EngineModel):
        manifest = subject.manifest
        options = Options.of(manifest.options) if manifest.options else options
        codegen = replace(codegen, precision=Precision(manifest.precision))
        verifier = _replica(source, options, manifest, subject.backend, codegen)
        if manifest.host_ops:  # TensorRT's own layers need not round alike in two builds
            verifier.whole = subject
        if (sizes := manifest.size_ranges).ranges:  # it need take no probe
            verifier.probes, verifier.sizes = [], [sizes.least, *(own for own in verifier.sizes if own != sizes.least)]
        return verifier.run(inputs, labels, subject)

    require_device(backend, subject or source)
    if subject is not None:
        record = Record.of(subject)
        if record is None:
            raise BnnrtError("the second model was not converted by bnnrt, or has lost its metadata")
        subject = subject.clone()
        late_options.take(subject, options)
        record = Record.of(subject) or record
        options = Options.of(record.options)
        if is_compiled(subject):
            deployed = loaded(subject, backend, options, codegen)
            codegen = replace(codegen, precision=compiler.precision_of(subject), wgmma=compiler.allows_wgmma(subject))
            return _replica(source, options, record, deployed.backend, codegen).run(inputs, labels, deployed)
    fresh = converter.convert(source, options, winograd.Chooser(options.winograd))
    layered = fresh if subject is None else subject
    if backend is not Backend.CPU and cuda.has_gpu():
        layered = settled(layered.clone(), options, codegen)
    verification = _verifier(source, layered, options, backend or best_backend(layered), codegen).run(inputs, labels)
    if subject is not None:
        compare_constants(subject, fresh, verification)
    return verification


def _replica(
    source: ir.Model, options: Options, chosen: Record | Manifest, backend: Backend, codegen: Codegen
) -> Verifier:
    """What is compiled cannot be cut into layers. So its source is converted anew, and must then give the same bits."""
    model = converter.convert(source, options, winograd.Chooser(options.winograd))
    model = choose_forms(model, winograd.as_recorded(chosen.forms, chosen.direct))
    return _verifier(source, model, options, backend, codegen)


def _verifier(source: ir.Model, layered: ir.Model, options: Options, backend: Backend, codegen: Codegen) -> Verifier:
    def load(model: ir.Model) -> Model:
        if backend is Backend.CPU:  # its fusions would round differently from the source, which runs node by node
            return ort.CpuModel(model, optimise=False)
        if backend is Backend.TENSORRT:
            return FittedEngines(Signature.of(with_code(model, codegen)), partial(_fitted_engine, model, codegen))
        return opened(model, backend, codegen)

    sizes = sizing.sizes_of(layered)
    at_usual = sizing.Sized(layered, sizes.usual).require_fit() if sizes.has_ranges else None
    if backend is not Backend.CPU and (usual := sizing.usual_of(layered)):
        codegen = replace(codegen, usual=compiler.Usual(with_fed(usual.shapes), usual.specialised))
    half = backend is not Backend.CPU and codegen.precision is Precision.FP16
    if half:
        layered = layered.clone()
        compiler.narrow_inner_floats(layered.graph)
    # Our layers stand for an Einsum's parts, and for tensors in the layouts that the converter gave them.
    rearranged = record.rearranged if (record := Record.of(layered)) else []
    respelt = rearranged or any(node.op_type == "Einsum" for node in source.graph)
    written = prepare.as_written(source, options.shapes) if respelt else None
    if rearranged:
        source = prepare.rearranged(source, options.shapes, rearranged)
    else:
        source = prepare.as_written(source, options.shapes, {"Einsum"})
    verifier = Verifier(source, layered, load, half, ort.CpuModel if backend is Backend.CPU else load, written)
    if at_usual and at_usual.elements <= _VERIFIED_ELEMENTS:
        verifier.sizes = [sizes.usual]
    return verifier


def _require_code(model: ir.Model, targets: Sequence[Target], codegen: Codegen) -> None:
    held, own = compiler.architectures(model), compiler.precision_of(model)
    for target in targets:
        if target.arch not in held:
            raise BnnrtError(
                f"the model holds code for {', '.join(held)}, not {target.arch}: "
                f"run `bnnrt compile --arch {target.arch}` on the converted model"
            )
    if codegen.precision not in (None, own):
        raise BnnrtError(f"the model was compiled with --precision {own}: start again from the converted model")
    unmet = {
        "--tune": codegen.tune,
        "--explain": codegen.explain,
        "--no-merge": not codegen.merge and any(node.op_type == nodes.FUSED_LAYERS for node in model.graph),
        "--no-wgmma": not codegen.wgmma and "sm_90" in held and compiler.allows_wgmma(model),
    }
    if option := next(filter(unmet.get, unmet), None):
        raise BnnrtError(f"{option} comes too late for a compiled model: start again from the converted one")
