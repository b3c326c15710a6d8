"""Writes a Triton model repository. Its models share one copy of our libraries, at its top."""

import enum
import logging
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import replacing
from bnnrt.core.library import library_path
from bnnrt.runtimes import triton_config
from bnnrt.runtimes.manifest import read_manifest
from bnnrt.runtimes.model import Signature

_LOG = logging.getLogger("bnnrt")
_FILES = {"model.onnx", "model.py", "model.plan", "model.plan.json"}  # that a version may hold
_LOADER = "libbnnrt_loader.so"
_PYTHON_MODEL = Path(__file__).with_name("triton_model.py")


class TritonBackend(enum.StrEnum):
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"
    PYTHON = "python"


@dataclass(frozen=True)
class Deployment:
    folder: Path  # the model's own
    command: list[str]  # that starts the server

    @property
    def shell_command(self) -> str:
        return shlex.join(self.command)


@dataclass(frozen=True)
class Served:
    """What the config must know of a model."""

    signature: Signature
    files: Mapping[str, bytes]
    max_batch: int  # 0 where requests cannot be joined
    on_gpu: bool
    tf32: bool = False
    profiles: Sequence[int] = ()  # of an engine


@dataclass(frozen=True)
class Repository:
    root: Path
    name: str
    backend: TritonBackend
    version: int = 1
    instances: int = 1  # on each GPU
    gpus: Sequence[int] = ()  # none means all
    queue_delay_us: int = 100
    mount: Path | None = None  # where the server sees the repository

    def __post_init__(self) -> None:
        triton_config.protobuf()
        if not re.fullmatch(r"\w[\w.-]{0,127}", self.name, re.ASCII) or self.name.startswith("libbnnrt"):
            raise BnnrtError(
                f"{self.name!r} cannot name a model in a URL: give --name letters, digits, '.', '_' and '-'"
            )
        for option, numbers, least, bits in (
            ("--model-version", [self.version], 1, 63),
            ("--instances", [self.instances], 1, 31),
            ("--gpus", self.gpus, 0, 31),
            ("--queue-delay", [self.queue_delay_us], 0, 31),
        ):
            if not all(least <= number < 1 << bits for number in numbers):
                raise BnnrtError(f"{option} must count from {least}, and be below 2^{bits}")
        if self.mount and not self.mount.is_absolute():
            raise BnnrtError(f"--mount {self.mount} must be an absolute path")
        if ";" in str(self._seen):
            raise BnnrtError(f"Triton splits its list of plugins at ';', so it cannot serve from {self._seen}")
        if self.backend is TritonBackend.PYTHON and (odd := re.search(r"[^\w@%+=:,./-]", str(self._seen), re.ASCII)):
            raise BnnrtError(
                "Triton's Python backend takes only ASCII paths, and gives them to a shell unquoted, "
                f"so it cannot serve from {self._seen}, which holds {odd[0]!r}"
            )
        if self.root.exists() and not self.root.is_dir():
            raise BnnrtError(f"cannot write {self.root}: it is not a folder")
        if any(map(_is_someone_elses, self.folder.glob("[0-9]*/"))):
            raise BnnrtError(
                f"{self.folder} holds a model that bnnrt did not deploy: remove it, or give another --name"
            )
        if (newest := max(self._versions(), default=0)) > self.version:
            raise BnnrtError(
                f"Triton would go on serving {self.folder / str(newest)}, under the new config: "
                f"remove it, or give --model-version {newest + 1}"
            )

    def write(self, served: Served) -> Deployment:
        """Each file is replaced whole, and the config last, so a server that polls never meets half a model."""
        config, version, files = self._config(served), self.folder / str(self.version), dict(served.files)
        if self.backend is TritonBackend.PYTHON:
            files["model.py"] = _PYTHON_MODEL.read_bytes()
        self._warn_of_conflicts(config)
        try:
            version.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BnnrtError(f"cannot create {error.filename}: {error.strerror}") from error
        for library in (library_path(), library_path().with_name(_LOADER)):
            with replacing(self.root / library.name) as draft:
                shutil.copy(library, draft)
        contents = {version / name: content for name, content in files.items()}
        contents[self.folder / triton_config.NAME] = text_format.MessageToString(config, as_utf8=True).encode()
        for path, content in contents.items():
            with replacing(path) as draft:
                draft.write_bytes(content)
        for name in _FILES - files.keys():  # another backend's
            (version / name).unlink(missing_ok=True)
        return Deployment(self.folder, self._command())

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def _seen(self) -> Path:
        return self.mount or self.root.resolve()

    def _versions(self) -> set[int]:
        return {int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()}

    def _warn_of_conflicts(self, config: Any) -> None:
        old, earlier = triton_config.read(self.folder), self._versions() - {self.version}
        if earlier and (old.backend, old.input, old.output) != (config.backend, config.input, config.output):
            _LOG.warning(
                "The backend or the tensors have changed. Earlier versions share the config, and may no longer run."
            )
        for other in sorted(set(self.root.glob("*/")) - {self.folder}):
            if (library := triton_config.library_of(triton_config.read(other))) and library.parent != self._seen:
                _LOG.warning(
                    f"{other.name} expects the repository at {library.parent}, not {self._seen}: "
                    "deploy both with the same --mount."
                )

    def _command(self) -> list[str]:
        command = ["tritonserver", f"--model-repository={self._seen}"]
        if any(self.root.glob("*/*/model.plan")):
            command.append(f"--backend-config=tensorrt,plugins={self._seen / _LOADER}")
        if any(map(_holds_host_code, self.root.glob("*/*/model.plan.json"))):
            command.append("--backend-config=tensorrt,version-compatible=true")
        return command

    def _config(self, served: Served) -> Any:
        triton, library = triton_config.protobuf(), str(self._seen / library_path().name)
        config = triton.ModelConfig(name=self.name, backend=self.backend.value, max_batch_size=served.max_batch)
        for tensors, infos in ((config.input, served.signature.inputs), (config.output, served.signature.outputs)):
            for info in infos:
                triton_config.describe(tensors.add(), info, batched=served.max_batch > 0)
        if served.max_batch:
            config.dynamic_batching.max_queue_delay_microseconds = self.queue_delay_us
        kind = "KIND_GPU" if served.on_gpu else "KIND_CPU"
        config.instance_group.add(kind=kind, count=self.instances, gpus=self.gpus, profile=map(str, served.profiles))
        if self.backend is TritonBackend.ONNXRUNTIME:
            config.model_operations.op_library_filename.append(library)
            if served.on_gpu:
                cuda = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="cuda")
                cuda.parameters["use_tf32"] = str(int(served.tf32))
        if self.backend is TritonBackend.PYTHON:
            config.parameters["library"].string_value = library
            config.parameters["use_tf32"].string_value = str(int(served.tf32))
        return config


def _is_someone_elses(version: Path) -> bool:
    def says(name: str, mark: bytes) -> bool:
        return (version / name).is_file() and mark in (version / name).read_bytes()

    if (version / "model.py").exists() and not says("model.py", b"`bnnrt deploy`"):
        return True
    return any(version.glob("[!._]*")) and not (says("model.plan.json", b"bnnrt") or says("model.onnx", b"bnnrt"))


def _holds_host_code(manifest: Path) -> bool:
    try:
        return read_manifest(manifest).holds_host_code
    except BnnrtError as error:
        _LOG.warning(f"The command may lack what an engine needs: {error}")
        return False
