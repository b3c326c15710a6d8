"""`bnnrt deploy`: brings a model to the stage that a Triton backend serves."""

import logging
from dataclasses import replace

from bnnrt import compiler, late_options, stages
from bnnrt.converters.convert import Options
from bnnrt.converters.graph.write import encode, serialise
from bnnrt.converters.prepare.read import ModelLike, read
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes.engine_builder import DEFAULT_BATCHES, BuildOptions, EngineBuilder, default_batches
from bnnrt.runtimes.manifest import Manifest, PluginLibrary, is_engine, read_engine
from bnnrt.runtimes.model import Signature
from bnnrt.runtimes.tensorrt import RTX, engine_dtype
from bnnrt.runtimes.triton import Served, TritonBackend
from bnnrt.sizing import Sized, sizes_of
from bnnrt.sources import path_of
from bnnrt.stages import Codegen

_LOG = logging.getLogger("bnnrt")
_NEEDS = "needs a model whose rows are independent, at any batch from 1"
_NO_RTX = "Triton cannot load an engine from TensorRT-RTX: build it with `tensorrt`, or use --backend onnxruntime"


def served(
    file: ModelLike, backend: TritonBackend, max_batch: int | None, cpu: bool, options: Options, codegen: Codegen
) -> Served:
    if max_batch is not None and not 1 <= max_batch < 1 << 31:
        raise BnnrtError(f"--max-batch {max_batch} is out of range")
    if cpu and (backend is TritonBackend.TENSORRT or codegen.archs):
        raise BnnrtError("--cpu goes with neither --arch nor --backend tensorrt")
    if (path := path_of(file)) and is_engine(path):
        if backend is not TritonBackend.TENSORRT:
            raise BnnrtError(f"{path} is a TensorRT engine, which the {backend} backend cannot serve")
        engine, manifest = read_engine(path)
        late_options.require_built_with(manifest, options, codegen.precision)
        if others := {target.arch for target in map(Target.parse, codegen.archs)} - set(manifest.architectures):
            raise BnnrtError(f"the engine is for {', '.join(manifest.architectures)}, not {min(others)}")
        return _engine(engine, manifest, max_batch)

    model = read(file)
    compiler.require_intact(model)
    if backend is TritonBackend.TENSORRT:
        profiles = [(1, min(DEFAULT_BATCHES[1], max_batch), max_batch)] if max_batch else []
        builder = EngineBuilder(BuildOptions(profiles, plugin_library=PluginLibrary.SEPARATE))
        if builder.rtx:
            raise BnnrtError(_NO_RTX)
        return _engine(*stages.built(model, options, codegen, builder), max_batch)
    if cpu and stages.is_compiled(model):
        raise BnnrtError("a compiled model runs only on a GPU: give --cpu the converted model")
    if cpu:
        model = stages.portable(model, options)
    else:
        if stages.is_compiled(model):  # a late range sets only the largest batch
            late_options.take(model, options)
        model = stages.compiled(model, options, replace(codegen, archs=codegen.archs or compiler.architectures(model)))
    programs = compiler.programs(model)
    if (sizes := sizes_of(model)).ranges:  # with no range, the limit is known only to each run
        points = (sizes.least, sizes.usual, sizes.largest) if sizes.has_ranges else ()
        programs = [own for rows in points for own in Sized(model, rows).require_fit().programs.values()]
    limit = min((program.max_batch for program in programs), default=1 << 31)
    signature, tf32 = Signature.of(model), compiler.precision_of(model) is Precision.FP16
    batch = _joinable(signature, max_batch, min(default_batches(model, sizes)[2], limit), limit)
    return Served(signature, {"model.onnx": encode(serialise(nodes.unsqueezed(model)))}, batch, not cpu, tf32)


def _engine(engine: bytes, manifest: Manifest, max_batch: int | None) -> Served:
    if manifest.runtime == RTX:
        raise BnnrtError(_NO_RTX)
    if manifest.plugin_library == PluginLibrary.EMBEDDED:
        raise BnnrtError(
            "engines that each hold the plugins collide in one server: build with --plugin-library separate"
        )
    # The batcher makes batches of every size up to its limit, so the profiles must leave no gap below it.
    limit = 0
    for least, most in sorted(manifest.batch_ranges):
        limit = max(limit, most) if least <= limit + 1 else limit
    batch = _joinable(manifest.signature, max_batch, limit, limit)
    files = {"model.plan.json": manifest.encode(), "model.plan": engine}
    # Triton tries each profile at no more than the largest batch, and fails on one that begins above it.
    profiles = [index for index, (least, _) in enumerate(manifest.batch_ranges) if not batch or least <= batch]
    return Served(_as_built(manifest.signature), files, batch, True, profiles=profiles)


def _as_built(signature: Signature) -> Signature:
    """Triton refuses a config whose types are not the engine's, and converts nothing."""

    def as_built(info: TensorInfo) -> TensorInfo:
        if (dtype := engine_dtype(info.dtype)) != info.dtype:
            _LOG.warning(f"TensorRT has no {info.dtype}, so Triton serves {info.name!r} as {dtype}.")
        return info._replace(dtype=dtype)

    return signature._replace(inputs=[*map(as_built, signature.inputs)], outputs=[*map(as_built, signature.outputs)])


def _joinable(signature: Signature, wanted: int | None, default: int, limit: int) -> int:
    """How many rows of separate requests may be joined. None may if the model could mix them, or its batch is fixed."""
    varies = all(info.shape[:1] == (None,) for info in (*signature.inputs, *signature.outputs))
    if not (signature.independent_rows and varies):
        default = limit = 0
    if wanted and wanted > limit:
        why = f"is past this model's limit of {limit}" if limit else _NEEDS
        raise BnnrtError(f"--max-batch {wanted} {why}")
    if not limit:
        _LOG.warning(f"Dynamic batching is off: it {_NEEDS}.")
    return wanted or default
