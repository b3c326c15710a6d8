"""Which CUDA each installed part is for. They share a process well: what must hold is that the driver runs each."""

import contextlib
import importlib.metadata
import platform
from typing import NamedTuple

from bnnrt.core.errors import BnnrtError
from bnnrt.core.sessions import onnxruntime
from bnnrt.core.toolkits import BINDINGS, CUDA, INSTALLED, TOOLKITS, major
from bnnrt.runtimes import cuda


class Part(NamedTuple):
    package: str
    version: str
    cuda: int

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


def described() -> str:
    """Raises unless the driver fits."""
    parts = _parts()
    majors = sorted({part.cuda for part in parts})
    listed = "; ".join(f"CUDA {own}: {', '.join(str(part) for part in parts if part.cuda == own)}" for own in majors)
    if not (driver := _driver()):
        return f"{listed}. With no GPU here, what it compiles needs driver {INSTALLED.driver} or later"
    if unfit := [part.package for part in parts if not runs(part.cuda)]:
        raise BnnrtError(f"{listed}. The driver runs up to CUDA {driver}, which does not fit {', '.join(unfit)}")
    return f"{listed}. The driver runs up to CUDA {driver}, which fits"


def cure() -> str:
    """TensorRT's packages are named for their CUDA, so no extra replaces them."""
    unfit = [part.package for part in _tensorrts() if not runs(part.cuda)]
    removed = " ".join(f"{package} {package}-libs {package}-bindings" for package in unfit)
    return f"pip uninstall -y {removed} && " * bool(unfit) + "pip install '.[cu12]'"


def runs(cuda_major: int) -> bool:
    return not (driver := _driver()) or cuda_major <= major(driver)


def wanted() -> int:
    """The CUDA to install further parts for."""
    return CUDA if runs(CUDA) else min(TOOLKITS)


def onnxruntime_cuda() -> int:
    """onnxruntime-gpu was built for CUDA 12 until 1.26."""
    return major(getattr(onnxruntime(), "cuda_version", "") or "13")


def has_onnxruntime(cuda_major: int) -> bool:
    """Whether there is a wheel of onnxruntime-gpu for it."""
    return cuda_major > 12 or platform.machine() == "x86_64"


def _driver() -> str | None:
    try:
        return cuda.driver_version()
    except BnnrtError:
        return None


def _parts() -> list[Part]:
    parts = [Part("cuda-bindings", BINDINGS, CUDA)]
    if has_onnxruntime(wanted()):  # or it serves only on the CPU
        with contextlib.suppress(BnnrtError):  # it has a finding of its own
            parts += _installed("onnxruntime-gpu", onnxruntime_cuda())
    return parts + _tensorrts()


def _tensorrts() -> list[Part]:
    editions = ("tensorrt", "tensorrt-rtx")
    return [part for own in TOOLKITS for edition in editions for part in _installed(f"{edition}-cu{own}", own)]


def _installed(package: str, cuda_major: int) -> list[Part]:
    return [Part(package, found.version, cuda_major) for found in importlib.metadata.distributions(name=package)]
