"""Binarized neural networks on 1-bit tensor cores, as ONNX Runtime and TensorRT plugins."""

from bnnrt import released
from bnnrt.api import Conversion, bench, build, compile, convert, deploy, export, load, verify
from bnnrt.converters.report import Report
from bnnrt.converters.verify import Verification
from bnnrt.core.errors import BnnrtError, VerificationError
from bnnrt.core.library import library_path
from bnnrt.runtimes.manifest import Manifest
from bnnrt.runtimes.model import Model
from bnnrt.runtimes.triton import Deployment
from bnnrt.tools.benchmark import Benchmark
from bnnrt.tools.diagnosis import doctor
from bnnrt.tools.inspection import inspect

__all__ = [
    "Benchmark",
    "BnnrtError",
    "Conversion",
    "Deployment",
    "Manifest",
    "Model",
    "Report",
    "Verification",
    "VerificationError",
    "bench",
    "build",
    "compile",
    "convert",
    "deploy",
    "doctor",
    "export",
    "inspect",
    "library_path",
    "load",
    "verify",
]

released.install()
