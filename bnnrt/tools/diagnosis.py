"""`bnnrt doctor`: what this machine has, and the command that gets what it lacks."""

import importlib.metadata
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import cache_folder
from bnnrt.core.library import cpu_kernels, library, library_path
from bnnrt.core.sessions import onnxruntime
from bnnrt.core.toolkits import CUDA, INSTALLED, TOOLKITS
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.target import Target
from bnnrt.runtimes import cuda, triton_config
from bnnrt.runtimes.engine_builder import BuildOptions, EngineBuilder
from bnnrt.runtimes.tensorrt import tensorrt
from bnnrt.tools import combination

_CHECKOUT = "(in bnnrt's checkout)"
_ONE_RUNTIME = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


@dataclass(frozen=True)
class Finding:
    component: str
    needed_for: str
    ok: bool
    found: str
    fix: str | None


def doctor() -> list[Finding]:
    wanted = combination.wanted()
    cudnn = f"pip install '.[cudnn{TOOLKITS[wanted].suffix}]' {_CHECKOUT}"
    if not combination.has_onnxruntime(wanted):
        cudnn = f"move to CUDA 13: this architecture has no onnxruntime-gpu for CUDA {wanted}"
    checks: list[tuple[str, str, Callable[[], str], str]] = [
        ("Native library", "everything", _library, f"pip install --force-reinstall --no-deps . {_CHECKOUT}"),
        ("CPU kernels", "the cpu backend", cpu_kernels, "unset BNNRT_CPU"),
        ("ONNX Runtime", "convert, the cpu and cuda backends", _onnxruntime, _ONE_RUNTIME),
        ("NVRTC", "compile", nvrtc.version, f"pip install '{INSTALLED.nvrtc}=={CUDA}.*'"),
        ("Kernel cache", "a quicker compile", _cache, "export BNNRT_CACHE=/a/writable/folder"),
        ("GPU", "the GPU backends", _gpu, "apt install nvidia-driver-580, or docker run --gpus all"),
        ("CUDA", "the GPU backends", combination.described, f"{combination.cure()} {_CHECKOUT}"),
        ("cuDNN", "the cuda backend", _cudnn, cudnn),
        ("TensorRT", "build, the tensorrt backend", _tensorrt, f"pip install tensorrt-cu{wanted}"),
        ("Triton's client", "deploy", _triton_client, "pip install 'tritonclient[grpc]'"),
        ("Triton's server", "serving", _triton, "docker pull nvcr.io/nvidia/tritonserver:26.06-py3"),
    ]
    findings = []
    for component, needed_for, check, fix in checks:
        try:
            findings.append(Finding(component, needed_for, True, check(), None))
        except (BnnrtError, OSError) as error:
            findings.append(Finding(component, needed_for, False, str(error), fix))
    return findings


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError as error:
        raise BnnrtError(f"the package {package} is not installed") from error


def _library() -> str:
    library()
    return str(library_path())


def _onnxruntime() -> str:
    if any(importlib.metadata.distributions(name="onnxruntime")):
        both = any(importlib.metadata.distributions(name="onnxruntime-gpu"))
        raise BnnrtError(
            "onnxruntime and onnxruntime-gpu have overwritten each other"
            if both
            else f"{_version('onnxruntime')} runs only on the CPU"
        )
    onnxruntime()
    return _version("onnxruntime-gpu")


def _cache() -> str:
    with tempfile.TemporaryFile(dir=cache_folder()):
        return str(cache_folder())


def _gpu() -> str:
    return f"{cuda.gpu().name}, {Target.parse(cuda.gpu().arch).arch}"


def _cudnn() -> str:
    if not combination.runs(cuda_major := combination.onnxruntime_cuda()):
        raise BnnrtError(f"onnxruntime-gpu is for CUDA {cuda_major}, which the driver does not run")
    return _version(f"nvidia-cudnn-cu{cuda_major}")


def _tensorrt() -> str:
    if cuda.has_gpu():
        EngineBuilder(BuildOptions()).check([Target.parse(cuda.gpu().arch)])
    return f"{tensorrt().edition} {tensorrt().module.__version__}"


def _triton_client() -> str:
    triton_config.protobuf()
    return _version("tritonclient")


def _triton() -> str:
    if path := shutil.which("tritonserver"):
        return path
    raise BnnrtError("tritonserver is not on the PATH")
