"""A model's stages are source, converted, compiled and loaded. Each function here does whatever steps are missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from bnnrt import compiler, nodes
from bnnrt.converters import convert as converter
from bnnrt.converters.convert import Options
from bnnrt.converters.record import Record
from bnnrt.converters.verify import Verification, Verifier, compare_constants
from bnnrt.errors import BnnrtError, VerificationError
from bnnrt.layers import Array
from bnnrt.plugins.specialiser import tiles
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda, native, ort
from bnnrt.runtimes.model import Backend, Model
from bnnrt.tuning import Tuner


@dataclass(frozen=True)
class Codegen:
    """How GPU code is made."""

    archs: Sequence[str] = ()  # none means the GPU present
    precision: Precision | None = None  # none means exact, or whichever a compiled model has
    merge: bool = True
    wgmma: bool = True
    tune: Sequence[int] = ()  # the batch sizes at which candidates are timed

    def targets(self) -> list[Target]:
        try:
            archs = self.archs or [f"sm_{cuda.gpu().sm}"]
        except BnnrtError as error:
            raise BnnrtError(f"{error}; name the GPU to compile for, as in --arch sm_90") from error
        return sorted({Target.parse(arch, self.wgmma) for arch in archs}, key=lambda target: target.sm)


def is_compiled(model: ir.Model) -> bool:
    return any(map(nodes.is_compiled, model.graph))


def converted(model: ir.Model, options: Options, check: bool = True) -> tuple[ir.Model, Verification | None]:
    if converter.is_converted(model):
        _require_options(model, options)
        return model, None
    result = converter.convert(model, options)
    if not check:
        return result, None
    verification = _verifier(model, result, options, Backend.CPU, Codegen()).run(None, None)
    if not verification.passed:
        raise VerificationError(f"verification failed: {verification.failures[0]}")
    return result, verification


def compiled(model: ir.Model, options: Options, codegen: Codegen) -> ir.Model:
    targets = codegen.targets()
    if is_compiled(model):
        _require_options(model, options)
        _require_code(model, targets, codegen.precision)
        return model
    choose = Tuner(codegen.tune, targets) if codegen.tune else tiles.choose
    model, _ = converted(model, options)
    compiler.add_gpu_code(model, targets, codegen.precision or Precision.EXACT, codegen.merge, choose)
    return model


def loaded(model: ir.Model, backend: Backend | None, options: Options, codegen: Codegen) -> Model:
    require_device(backend, model)
    model, _ = converted(model, options)
    backend = backend or best_backend(model)
    if backend is Backend.CPU:
        if is_compiled(model):
            raise BnnrtError("a compiled model runs only on a GPU: give the cpu backend the converted model")
        return ort.CpuModel(model)
    if backend is Backend.NATIVE:
        native.require_only_ours(model.graph)
        return native.NativeModel(compiled(model, options, codegen))
    model = compiled(model, options, codegen)
    return ort.CudaModel(model, tf32=compiler.precision_of(model) is Precision.FP16)


def require_device(backend: Backend | None, model: ir.Model) -> None:
    """A missing GPU is better told before a conversion than after."""
    if backend in (Backend.CUDA, Backend.NATIVE) or (backend is None and is_compiled(model)):
        cuda.gpu()


def best_backend(model: ir.Model) -> Backend:
    if not cuda.has_gpu():
        return Backend.CPU
    if not native.foreign_nodes(model.graph):
        return Backend.NATIVE
    return Backend.CUDA if ort.has_cuda_provider() or is_compiled(model) else Backend.CPU


def verified(
    source: ir.Model,
    subject: ir.Model | None,
    inputs: Mapping[str, Any] | None,
    labels: Array | None,
    backend: Backend | None,
    options: Options,
    codegen: Codegen,
) -> Verification:
    """A compiled subject cannot be cut into layers. Its source is converted anew, and must then give the same bits."""
    if converter.is_converted(source):
        raise BnnrtError("the first model is already converted: give the trained model first, then the converted one")
    if labels is not None and inputs is None:
        raise BnnrtError("labels need the inputs that they belong to")
    require_device(backend, subject or source)
    if subject is not None:
        record = Record.of(subject)
        if record is None:
            raise BnnrtError("the second model was not converted by bnnrt, or has lost its metadata")
        _require_options(subject, options)
        options = Options.of(record)
    fresh = converter.convert(source, options)
    deployed = None
    if subject is not None and is_compiled(subject):
        deployed = loaded(subject, backend, options, codegen)
        backend, codegen = deployed.backend, replace(codegen, precision=compiler.precision_of(subject))
    portable = fresh if subject is None or deployed else subject
    verifier = _verifier(source, portable, options, backend or best_backend(portable), codegen)
    verification = verifier.run(inputs, labels, deployed)
    if portable is not fresh:
        compare_constants(portable, fresh, verification)
    return verification


def _verifier(source: ir.Model, portable: ir.Model, options: Options, backend: Backend, codegen: Codegen) -> Verifier:
    def load(model: ir.Model) -> Model:
        # The host's own fusions would round differently from the source, which runs node by node.
        return (
            ort.CpuModel(model, optimise=False) if backend is Backend.CPU else loaded(model, backend, options, codegen)
        )

    half = backend is not Backend.CPU and codegen.precision is Precision.FP16
    if half:
        portable = portable.clone()
        compiler.narrow_inner_floats(portable.graph)
    return Verifier(converter.runnable(source, options.shapes), portable, load, half)


def _require_options(model: ir.Model, options: Options) -> None:
    """Options that came too late must not pass as if they had been applied."""
    record = Record.of(model)
    if options != Options() and (record is None or options != Options.of(record)):
        raise BnnrtError("--shape, --zero and --keep-float act on a source model, and this one is already converted")


def _require_code(model: ir.Model, targets: Sequence[Target], precision: Precision | None) -> None:
    held, own = compiler.architectures(model), compiler.precision_of(model)
    for target in targets:
        if target.arch not in held:
            raise BnnrtError(
                f"the model holds code for {', '.join(held)}, not {target.arch}: "
                f"run `bnnrt compile --arch {target.arch}` on the converted model"
            )
    if precision not in (None, own):
        raise BnnrtError(f"the model was compiled with --precision {own}: start again from the converted model")
