"""What an engine holds and needs. Only TensorRT, on the right GPU, can open the engine, so this lies beside it."""

import enum
import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import check_output, reading
from bnnrt.core.interface import Backend, TensorInfo
from bnnrt.core.ranges import Sizes
from bnnrt.runtimes.model import Signature

VERSION = 2  # the newest, which only an engine whose sizes vary needs
_LATER = ("direct", "sizes")  # left out unless they are set, since 0.1 refuses them
_SUFFIXES = (".plan", ".engine", ".trt")

Batches = tuple[int, int, int]  # least, usual, most
Profile = dict[str, Batches]  # by input


class PluginLibrary(enum.StrEnum):
    EMBEDDED = "embedded"
    SEPARATE = "separate"


@dataclass(frozen=True)
class Trial:
    """What `build` saw when it ran the new engine."""

    reference: str | None = None  # the backend that it was compared with
    rows: int = 0
    matching_rows: int = 0
    not_run: str | None = None  # why

    def describe(self) -> str:
        if self.not_run:
            return f"The engine was not run: {self.not_run}."
        if not self.reference:
            return f"Ran the engine on {self.rows} rows. No other backend here loads the model, to compare with."
        how = "bit for bit" if self.reference == Backend.NATIVE else "within rounding"
        return f"Ran the engine: {self.matching_rows} of {self.rows} rows match the {self.reference} backend, {how}."


@dataclass(frozen=True)
class Manifest:
    bnnrt: str
    program_version: int
    runtime: str  # the Python module's name
    runtime_version: str
    version_compatible: bool
    architectures: list[str]
    precision: str
    profiles: list[Profile]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    independent_rows: bool
    plugins: list[str]
    host_ops: dict[str, int]
    plugin_library: str
    options: dict[str, Any] | None  # of the conversion
    forms: dict[str, str]  # of the Winograd layers
    engine_bytes: int
    engine_sha256: str
    min_driver: int = 580  # that our kernels need
    manifest_version: int = 1
    trial: Trial | None = field(default=None, compare=False)  # only from `build`: the file does not hold it
    direct: list[str] = field(default_factory=list)  # the 3×3 layers that were taken from the host as DirectConv
    sizes: list[dict[str, Any]] = field(default_factory=list)  # the inputs' axes that vary, with every profile's range

    @property
    def signature(self) -> Signature:
        def info(fields: dict[str, Any]) -> TensorInfo:
            shape = tuple(None if size < 0 else size for size in fields["shape"])
            return TensorInfo(fields["name"], np.dtype(fields["dtype"]), shape)

        inputs, outputs = list(map(info, self.inputs)), list(map(info, self.outputs))
        varying = [own.name for own in inputs if own.shape[:1] == (None,)]
        # Of several outputs, the file does not say which inputs each depends on.
        sources = {outputs[0].name: varying} if len(outputs) == 1 else {}
        return Signature(inputs, outputs, self.independent_rows, sources=sources)

    @property
    def size_ranges(self) -> Sizes:
        return Sizes.from_list(self.signature.inputs, self.sizes)

    @property
    def holds_host_code(self) -> bool:
        """Our library, or the runtime that makes an engine version-compatible."""
        return self.plugin_library == PluginLibrary.EMBEDDED or self.version_compatible

    @property
    def batch_ranges(self) -> list[tuple[int, int]]:
        """For each profile, the least and the most rows that all its inputs take."""
        return [
            (max((sizes[0] for sizes in own.values()), default=1), min((sizes[2] for sizes in own.values()), default=1))
            for own in self.profiles
        ]

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "trial" and (value or key not in _LATER)}

    def encode(self) -> bytes:
        return f"{json.dumps(self.to_dict(), indent=2)}\n".encode()


def manifest_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def is_engine(file: object) -> bool:
    if not isinstance(file, str | os.PathLike):
        return False
    path = Path(os.fsdecode(file))
    beside = os.path.isfile(f"{path}.json")  # noqa: PTH113, since Path's raises for a name that is too long
    return path.suffix.lower() in _SUFFIXES or (path.suffix.lower() != ".onnx" and beside)


def check_model_output(path: Path, *sources: Path) -> None:
    check_output(path, *sources)
    if path.suffix.lower() in _SUFFIXES:
        raise BnnrtError(f"{path} would be taken for an engine: end its name in .onnx, or use `bnnrt build`")


def read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if fields["manifest_version"] > VERSION:
            raise BnnrtError(
                f"{path} has format version {fields['manifest_version']}, newer than {VERSION}: upgrade bnnrt"
            )
        fields["profiles"] = [{name: tuple(sizes) for name, sizes in own.items()} for own in fields["profiles"]]
        manifest = Manifest(**fields)
        _require_sizes(manifest)
    except OSError as error:
        raise BnnrtError(f"cannot read {path}: {error.strerror}; `bnnrt build` writes it beside the engine") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BnnrtError(f"{path} is damaged, or is not the manifest of an engine") from error
    return manifest


def _require_sizes(manifest: Manifest) -> None:
    inputs = manifest.signature.inputs
    varying = {(name, index) for name, _, shape in inputs for index, size in enumerate(shape) if index and size is None}
    try:
        ranged = {(axis.input, axis.index) for axis in manifest.size_ranges.ranges}
    except BnnrtError as error:
        raise ValueError from error
    if ranged != varying:
        raise ValueError


def read_engine(path: Path) -> tuple[bytes, Manifest]:
    with reading(path):
        engine = path.read_bytes()
    manifest = read_manifest(beside := manifest_path(path))
    if hashlib.sha256(engine).hexdigest() != manifest.engine_sha256:
        raise BnnrtError(f"{path} is damaged or truncated, or is not the engine that {beside.name} describes")
    return engine, manifest
