"""Builds TensorRT engines, with `tensorrt` 10 or 11, or else with TensorRT-RTX."""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bnnrt import compiler, nodes
from bnnrt.converters.write import serialise
from bnnrt.errors import BnnrtError, one_line
from bnnrt.files import replacing
from bnnrt.library import library_path
from bnnrt.plugins.specialiser import program
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda
from bnnrt.runtimes.model import TensorInfo

Batches = tuple[int, int, int]
Manifest = dict[str, Any]

DEFAULT_BATCHES = (1, 32, 256)
MANIFEST_VERSION = 1
_RTX = "tensorrt_rtx"


def manifest_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


@functools.cache
def _tensorrt() -> tuple[Any, Any]:
    """The module and its logger. Once a process: the registry refuses the same creators twice, and keeps the logger."""
    name = next(filter(importlib.util.find_spec, ("tensorrt", _RTX)), None)
    if name is None:
        raise BnnrtError("TensorRT is not installed: install bnnrt's `tensorrt` extra, or `tensorrt-rtx` for RTX GPUs")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise BnnrtError(f"{name} does not load: {one_line(error)}") from error
    if name == _RTX:
        ctypes.CDLL(str(library_path().with_name("libbnnrt_rtx_alias.so")))  # see CMakeLists.txt
    elif int(trt.__version__.partition(".")[0]) < 10:
        raise BnnrtError(f"TensorRT {trt.__version__} is too old: it must be 10 or later")

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(" ".join(message.split()))

    registry = trt.get_plugin_registry()
    if registry.get_creator(nodes.FUSED_LAYERS, "1", nodes.DOMAIN) is None and not registry.load_library(
        str(library_path())
    ):
        raise BnnrtError(f"TensorRT could not load {library_path()}")
    return trt, Logger()


class EngineBuilder:
    def __init__(self) -> None:
        self._trt, self._logger = _tensorrt()
        self._rtx = self._trt.__name__ == _RTX

    def default_architectures(self, model: ir.Model) -> Sequence[str]:
        """With no GPU to build for, those that a compiled model holds."""
        return () if cuda.has_gpu() else compiler.architectures(model)

    def check(self, targets: Sequence[Target], batches: Batches | None) -> None:
        """Refuses what cannot be built, before any long work."""
        if batches and not 1 <= batches[0] <= batches[1] <= batches[2]:
            raise BnnrtError(f"--batch {':'.join(map(str, batches))} must be MIN:OPT:MAX with 1 <= MIN <= OPT <= MAX")
        if self._rtx:
            known = [f"sm_{name[2:]}" for name in self._trt.ComputeCapability.__members__ if name.startswith("SM")]
            why = f"TensorRT-RTX builds only for {', '.join(known)}; install `tensorrt` on a machine with that GPU"
        else:
            known = [f"sm_{cuda.gpu().sm}"]
            why = f"TensorRT builds only for the GPU present, which is {known[0]}"
        for target in targets:
            if target.arch not in known:
                raise BnnrtError(f"cannot build for {target.arch}: {why}")

    def build(self, model: ir.Model, path: Path, targets: Sequence[Target], batches: Batches | None) -> Manifest:
        inputs = [TensorInfo.of(value) for value in model.graph.inputs]
        batches = _batch_range(model, inputs, batches)
        self._logger.errors.clear()
        builder = self._trt.Builder(self._logger)
        network = self._parse(builder, model)
        config = self._configure(builder, inputs, targets, batches, compiler.precision_of(model))
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise BnnrtError(
                f"TensorRT could not build the engine: {next(iter(self._logger.errors), 'it gave no reason')}"
            )

        manifest = {
            "manifest_version": MANIFEST_VERSION,
            "bnnrt": importlib.metadata.version("bnnrt"),
            "program_version": program.VERSION,
            "runtime": self._trt.__name__,
            "runtime_version": self._trt.__version__,
            "architectures": [target.arch for target in targets],
            "min_driver": 580,
            "precision": compiler.precision_of(model).value,
            "batch": dict(zip(("min", "opt", "max"), batches, strict=True)),
            "inputs": [_describe(info) for info in inputs],
            "outputs": [_describe(TensorInfo.of(value)) for value in model.graph.outputs],
            "plugins": sorted({node.op_type for node in model.graph if nodes.is_compiled(node)}),
            "plugin_library": "embedded",
            "engine_bytes": engine.nbytes,
        }
        with replacing(manifest_path(path)) as manifest_draft, replacing(path) as engine_draft:
            engine_draft.write_bytes(engine)
            manifest_draft.write_text(json.dumps(manifest, indent=2) + "\n")
        return manifest

    def _parse(self, builder: Any, model: ir.Model) -> Any:
        trt = self._trt
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._parser = trt.OnnxParser(network, self._logger)  # it owns the weights until the build is over
        if not self._parser.parse(serialise(model).SerializeToString()):
            error = self._parser.get_error(0)
            raise BnnrtError(
                f"TensorRT cannot read {error.node_operator()} {error.node_name()!r}: {' '.join(error.desc().split())}"
            )
        return network

    def _configure(
        self, builder: Any, inputs: list[TensorInfo], targets: Sequence[Target], batches: Batches, precision: Precision
    ) -> Any:
        trt, config, profile = self._trt, builder.create_builder_config(), builder.create_optimization_profile()
        for info in inputs:
            if info.shape[:1] == (None,):
                profile.set_shape(info.name, *((batch, *info.shape[1:]) for batch in batches))
        config.add_optimization_profile(profile)
        config.plugins_to_serialize = [str(library_path())]
        if precision is Precision.EXACT:
            config.clear_flag(trt.BuilderFlag.TF32)  # its rounding can flip a following sign
        if self._rtx:
            config.num_compute_capabilities = len(targets)
            for index, target in enumerate(targets):
                config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{target.sm}"), index)
        return config


def _batch_range(model: ir.Model, inputs: list[TensorInfo], wanted: Batches | None) -> Batches:
    fixed = next((info.shape[0] for info in inputs if info.shape), None)
    if fixed and wanted not in (None, (fixed,) * 3):
        raise BnnrtError(f"the model's batch is fixed at {fixed}, so --batch can only be {fixed}")
    batches = (fixed, fixed, fixed) if fixed else wanted or DEFAULT_BATCHES
    for node in filter(nodes.is_compiled, model.graph):
        if batches[2] > (limit := compiler.program_of(node).max_batch):
            raise BnnrtError(f"a batch of {batches[2]} is past this model's limit of {limit}")
    return batches


def _describe(info: TensorInfo) -> dict[str, Any]:
    return {"name": info.name, "dtype": info.dtype.name, "shape": [-1 if size is None else size for size in info.shape]}
