"""Builds TensorRT engines, with `tensorrt` 10 or 11, or else with TensorRT-RTX."""

import contextlib
import hashlib
import importlib.metadata
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bnnrt import compiler
from bnnrt.converters.graph import dims
from bnnrt.converters.graph.write import serialise
from bnnrt.converters.record import Record
from bnnrt.core import nodes, progress
from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import reading, replacing
from bnnrt.core.library import library_path
from bnnrt.core.ranges import Rows, Sizes, words
from bnnrt.plugins.specialiser.program import Program
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda
from bnnrt.runtimes.manifest import VERSION, Batches, Manifest, PluginLibrary, Profile, manifest_path
from bnnrt.runtimes.model import Signature
from bnnrt.runtimes.rows import rows_within
from bnnrt.runtimes.tensorrt import RTX, tensorrt
from bnnrt.sizing import Sized, sizes_of

DEFAULT_BATCHES = (1, 32, 256)
NEEDS_RANGE = "an engine needs its range"
_DEFAULT_BYTES = 1 << 31  # of a run at the largest size and the default batch. TensorRT takes no larger tensor
_LOG = logging.getLogger("bnnrt")


@dataclass(frozen=True)
class BuildOptions:
    profiles: Sequence[Batches | Mapping[str, Batches]] = ()  # each for all inputs, or by input
    workspace: int | None = None  # bytes
    timing_cache: Path | None = None
    optimization_level: int | None = None
    version_compatible: bool = False
    plugin_library: PluginLibrary = PluginLibrary.EMBEDDED
    sizes: Sizes | None = None  # in place of the model's own ranges

    @property
    def ranges(self) -> list[Batches]:
        return [sizes for own in self.profiles for sizes in (own.values() if isinstance(own, Mapping) else [own])]


class EngineBuilder:
    def __init__(self, options: BuildOptions) -> None:
        """This, and `check`, refuse what cannot be built before any long work."""
        self._options, self._runtime = options, tensorrt()
        self._trt, self.rtx = self._runtime.module, self._runtime.edition == RTX
        for sizes in options.ranges:
            if len(sizes) != 3 or not 1 <= sizes[0] <= sizes[1] <= sizes[2]:
                raise BnnrtError(f"--batch {':'.join(map(str, sizes))} must be MIN:OPT:MAX with 1 <= MIN <= OPT <= MAX")
        if options.optimization_level not in (None, *range(6)):
            raise BnnrtError(f"--optimization-level {options.optimization_level} is not from 0 to 5")
        if options.workspace is not None and not 0 <= options.workspace < 1 << 63:
            raise BnnrtError(f"a workspace of {options.workspace} bytes is out of range")
        if options.version_compatible and self.rtx:
            raise BnnrtError("TensorRT-RTX cannot build version-compatible engines: install `tensorrt`")

    def check(self, targets: Sequence[Target]) -> None:
        if self.rtx:
            known = [f"sm_{name[2:]}" for name in self._trt.ComputeCapability.__members__ if name.startswith("SM")]
            why = f"TensorRT-RTX builds only for {', '.join(known)}; install `tensorrt` on a machine with that GPU"
        else:
            known = [cuda.gpu().arch]
            why = f"TensorRT builds only for the GPU present, which is {known[0]}"
        for target in targets:
            if target.arch not in known:
                raise BnnrtError(f"cannot build for {target.arch}: {why}")

    def build(self, model: ir.Model, targets: Sequence[Target]) -> tuple[bytes, Manifest]:
        model = nodes.unsqueezed(model)
        signature, record = Signature.of(model), Record.of(model)
        sizes = self._options.sizes or sizes_of(model)
        sizes.require_ranges(NEEDS_RANGE)
        profiles = [_profile(signature, own) for own in self._options.profiles]
        profiles = profiles or [_profile(signature, None, default_batches(model, sizes))]
        for profile in profiles:
            _warn_of_unequal_batches(model.graph, profile)
        parsed = compiler.with_widened_pixels(model)
        self._check_limits(parsed, sizes, profiles)
        if sizes.ranges:
            _unname_unequal_axes(parsed.graph)
        self._runtime.logger.errors.clear()
        builder = self._trt.Builder(self._runtime.logger)
        network, _parser = self._parse(builder, parsed)  # the parser owns the weights until the build is over
        config = builder.create_builder_config()
        _add_profiles(builder, config, sizes, profiles)
        self._configure(config, targets, compiler.precision_of(model))
        with self._timing_cache(config), self._progress(config):
            built = builder.build_serialized_network(network, config)
            if built is None:
                raise self._runtime.failure("build the engine")
        engine = bytes(built)
        programs = compiler.programs(parsed)
        return engine, Manifest(
            bnnrt=importlib.metadata.version("bnnrt"),
            program_version=max((program.version for program in programs), default=1),
            runtime=self._runtime.edition,
            runtime_version=self._trt.__version__,
            version_compatible=self._options.version_compatible,
            architectures=[target.arch for target in targets],
            precision=compiler.precision_of(model).value,
            profiles=profiles,
            inputs=[info.to_dict() for info in signature.inputs],
            outputs=[info.to_dict() for info in signature.outputs],
            independent_rows=signature.independent_rows,
            plugins=sorted({node.op_type for node in model.graph if nodes.is_compiled(node)}),
            host_ops=nodes.host_ops(model.graph),
            plugin_library=self._options.plugin_library.value,
            options=record.options if record else None,
            forms=record.forms if record else {},
            direct=record.direct if record else [],
            engine_bytes=len(engine),
            engine_sha256=hashlib.sha256(engine).hexdigest(),
            min_driver=compiler.min_driver(programs),
            manifest_version=VERSION if sizes.ranges else 1,
            sizes=sizes.to_list(),
        )

    def _check_limits(self, model: ir.Model, sizes: Sizes, profiles: list[Profile]) -> None:
        if not sizes.ranges:
            batch = max((batches[2] for own in profiles for batches in own.values()), default=1)
            for node in filter(nodes.is_compiled, model.graph):
                self._check_program(node, compiler.program_of(node), batch, {})
            return
        for profile in profiles:
            for point, rows in enumerate((sizes.least, sizes.usual, sizes.largest)):
                found = Sized(model, rows, {name: batches[point] for name, batches in profile.items()}).require_fit()
            for node, program in found.programs.items():
                self._check_program(node, program, (dims(node.outputs[0]) or (1,))[0], rows)

    def _check_program(self, node: ir.Node, program: Program, batch: int, rows: Rows) -> None:
        allowed, size = self._options.workspace, f" of {words(rows)}" if rows else ""
        if batch > program.max_batch:
            raise BnnrtError(f"a batch of {batch}{size} is past this model's limit of {program.max_batch}")
        if allowed is not None and (needed := program.workspace_bytes(batch)) > allowed:
            raise BnnrtError(
                f"{node.op_type} {node.name!r} needs {-(-needed >> 20)} MiB of workspace at a batch of {batch}{size}: "
                "raise --workspace, or lower the largest batch"
            )

    def _parse(self, builder: Any, model: ir.Model) -> tuple[Any, Any]:
        network = builder.create_network(1 << int(self._trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = self._trt.OnnxParser(network, self._runtime.logger)
        if not parser.parse(serialise(model).SerializeToString()):
            error = parser.get_error(0)
            why = f"{error.code().name.lower().replace('_', ' ')} ({' '.join(error.desc().split())})"
            raise BnnrtError(f"TensorRT cannot read {error.node_operator()} {error.node_name()!r}: {why}")
        return network, parser

    def _configure(self, config: Any, targets: Sequence[Target], precision: Precision) -> None:
        trt, options = self._trt, self._options
        if options.plugin_library is PluginLibrary.EMBEDDED:
            config.plugins_to_serialize = [str(library_path())]
        if options.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
        if options.optimization_level is not None:
            config.builder_optimization_level = options.optimization_level
        if options.version_compatible:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if precision is Precision.EXACT:
            config.clear_flag(trt.BuilderFlag.TF32)  # its rounding can flip a following sign
        if self.rtx:
            config.num_compute_capabilities = len(targets)
            for index, target in enumerate(targets):
                config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{target.sm}"), index)

    @contextlib.contextmanager
    def _timing_cache(self, config: Any) -> Iterator[None]:
        """A file that TensorRT does not take for a cache is refused, not overwritten."""
        path = self._options.timing_cache
        if path is None:
            yield
            return
        if self.rtx:
            raise BnnrtError("TensorRT-RTX times nothing as it builds, so it has no --timing-cache")
        with reading(path):
            cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            raise self._runtime.failure(f"use {path} as the timing cache of this GPU and version")
        yield
        with replacing(path) as draft:
            draft.write_bytes(config.get_timing_cache().serialize())

    @contextlib.contextmanager
    def _progress(self, config: Any) -> Iterator[None]:
        base = self._trt.IProgressMonitor

        class Monitor(base):  # type: ignore[misc,valid-type]
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                phases.start(phase, steps)

            def step_complete(self, phase: str, step: int) -> bool:
                phases.advance(phase, step + 1)
                return True

            def phase_finish(self, phase: str) -> None:
                phases.finish(phase)

        with progress.Phases() as phases:
            config.progress_monitor = _monitor = Monitor()  # TensorRT keeps only a pointer
            yield


def save(engine: bytes, manifest: Manifest, path: Path) -> None:
    with replacing(manifest_path(path)) as manifest_draft, replacing(path) as engine_draft:
        engine_draft.write_bytes(engine)
        manifest_draft.write_bytes(manifest.encode())


def default_batches(model: ir.Model, sizes: Sizes) -> Batches:
    """Of a compiled model. Large images get fewer, since an engine keeps the memory for its largest run."""
    least, usual, most = DEFAULT_BATCHES
    if sizes.has_ranges:
        most = min(most, 1 << (rows_within(_DEFAULT_BYTES, model, sizes.largest).bit_length() - 1))
    return least, min(usual, most), most


def _add_profiles(builder: Any, config: Any, sizes: Sizes, profiles: list[Profile]) -> None:
    for own in profiles:
        profile = builder.create_optimization_profile()
        for name in (info.name for info in sizes.inputs if None in info.shape):
            points = zip(own[name], (sizes.least, sizes.usual, sizes.largest), strict=True)
            profile.set_shape(name, *((batch, *rows[name]) for batch, rows in points))
        config.add_optimization_profile(profile)


def _unname_unequal_axes(graph: ir.Graph) -> None:
    """TensorRT holds axes of one name to be equal. Two of one input need not be, nor any that are called "?"."""
    for value in graph.inputs:
        if axes := list(value.shape or ()):
            loose = [own for own in axes if not isinstance(own, int) and (own.value == "?" or axes.count(own) > 1)]
            value.shape = ir.Shape([None if own in loose else own for own in axes])


def _warn_of_unequal_batches(graph: ir.Graph, profile: Profile) -> None:
    """TensorRT holds axes of one name to be equal."""
    firsts: dict[str, str] = {}
    for value in graph.inputs:
        if value.shape and isinstance(axis := value.shape[0], ir.SymbolicDim) and axis.value:
            first = firsts.setdefault(axis.value, str(value.name))
            if profile[first] != profile[str(value.name)]:
                _LOG.warning(
                    f"{first!r} and {value.name!r} share the axis {axis.value!r}, "
                    "so the engine takes only the batches that --batch gives to both."
                )


def _profile(
    signature: Signature, wanted: Batches | Mapping[str, Batches] | None, default: Batches = DEFAULT_BATCHES
) -> Profile:
    firsts = {info.name: info.shape[0] for info in signature.inputs if info.shape}
    varying = [name for name, size in firsts.items() if size is None]
    given = dict(wanted) if isinstance(wanted, Mapping) else dict.fromkeys(varying or firsts, wanted) if wanted else {}
    for name, sizes in given.items():
        if name not in firsts:
            raise BnnrtError(f"--batch names {name!r}, and the inputs with a batch are {list(firsts)}")
        if (fixed := firsts[name]) and sizes != (fixed,) * 3:
            raise BnnrtError(f"the batch of {name!r} is fixed at {fixed}, so --batch can only be {fixed}")
    if wanted and (missing := [name for name in varying if name not in given]):
        raise BnnrtError(f"--batch gives no sizes for the input {missing[0]!r}")
    return {name: (size, size, size) if size else given.get(name, default) for name, size in firsts.items()}
