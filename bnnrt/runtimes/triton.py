"""Writes a Triton model repository. Its models share one copy of our libraries, at its top."""

import enum
import importlib
import json
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from bnnrt.errors import BnnrtError
from bnnrt.files import replacing
from bnnrt.library import library_path
from bnnrt.runtimes.model import Signature, TensorInfo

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
    profiles: int = 0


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
        protobuf()
        if not re.fullmatch(r"\w[\w.-]{0,127}", self.name, re.ASCII) or self.name.startswith("libbnnrt"):
            raise BnnrtError(
                f"{self.name!r} cannot name a model in a URL: give --name letters, digits, '.', '_' and '-'"
            )
        if (
            min(self.version, self.instances) < 1
            or min(self.queue_delay_us, *self.gpus, 0) < 0
            or max(self.instances, self.queue_delay_us, *self.gpus) >= 1 << 31
        ):
            raise BnnrtError("the version and the instances count from 1, and the GPUs and the queue delay from 0")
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
        newest = max((int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()), default=0)
        if newest > self.version:
            raise BnnrtError(
                f"Triton would go on serving {self.folder / str(newest)}, under the new config: "
                f"remove it, or give --model-version {newest + 1}"
            )

    def write(self, served: Served) -> Deployment:
        """Each file is replaced whole, and the config last, so a server that polls never meets half a model."""
        config = text_format.MessageToString(self._config(served), as_utf8=True).encode()
        folder, files = self.folder, dict(served.files)
        if self.backend is TritonBackend.PYTHON:
            files["model.py"] = _PYTHON_MODEL.read_bytes()
        try:
            (folder / str(self.version)).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BnnrtError(f"cannot create {error.filename}: {error.strerror}") from error
        for library in (library_path(), library_path().with_name(_LOADER)):
            with replacing(self.root / library.name) as draft:
                shutil.copy(library, draft)
        for path, content in (
            *((folder / str(self.version) / name, x) for name, x in files.items()),
            (folder / "config.pbtxt", config),
        ):
            with replacing(path) as draft:
                draft.write_bytes(content)

        command = ["tritonserver", f"--model-repository={self._seen}"]
        engines = [json.loads(path.read_bytes()) for path in self.root.glob("*/*/model.plan.json")]
        if any(self.root.glob("*/*/model.plan")):
            command.append(f"--backend-config=tensorrt,plugins={self._seen / _LOADER}")
        if any(manifest["version_compatible"] for manifest in engines):  # such an engine holds a runtime
            command.append("--backend-config=tensorrt,version-compatible=true")
        return Deployment(folder, command)

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def _seen(self) -> Path:
        return self.mount or self.root.resolve()

    def _config(self, served: Served) -> Any:
        triton, library = protobuf(), str(self._seen / library_path().name)
        config = triton.ModelConfig(name=self.name, backend=self.backend.value, max_batch_size=served.max_batch)
        for tensors, infos in ((config.input, served.signature.inputs), (config.output, served.signature.outputs)):
            for info in infos:
                _describe(tensors.add(), info, batched=served.max_batch > 0)
        if served.max_batch:
            config.dynamic_batching.max_queue_delay_microseconds = self.queue_delay_us
        config.instance_group.add(
            kind="KIND_GPU" if served.on_gpu else "KIND_CPU",
            count=self.instances,
            gpus=self.gpus,
            profile=map(str, range(served.profiles)),
        )
        if self.backend is TritonBackend.ONNXRUNTIME:
            config.model_operations.op_library_filename.append(library)
            if served.on_gpu:
                cuda = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="cuda")
                cuda.parameters["use_tf32"] = str(int(served.tf32))
        if self.backend is TritonBackend.PYTHON:
            config.parameters["library"].string_value = library
            config.parameters["use_tf32"].string_value = str(int(served.tf32))
        return config


def _describe(tensor: Any, info: TensorInfo, batched: bool) -> None:
    tensor.name = info.name
    tensor.data_type = "TYPE_" + info.dtype.name.replace("float", "fp").replace("object", "string").upper()
    tensor.dims.extend(-1 if size is None else size for size in info.shape[batched:])
    if not tensor.dims:  # Triton has no tensors without axes
        tensor.dims.append(1)
        tensor.reshape.SetInParent()


def protobuf() -> Any:
    try:
        return importlib.import_module("tritonclient.grpc.model_config_pb2")
    except (ImportError, RuntimeError) as error:  # the latter is how it says that grpcio is missing
        raise BnnrtError("writing Triton's config needs its client library: install bnnrt's `triton` extra") from error
