"""Binarized neural networks on 1-bit tensor cores, as ONNX Runtime and TensorRT plugins."""

from bnnrt.api import Conversion, bench, build, compile, convert, deploy, load, verify
from bnnrt.benchmark import Benchmark
from bnnrt.converters.report import Report
from bnnrt.converters.verify import Verification
from bnnrt.diagnosis import doctor
from bnnrt.errors import BnnrtError, VerificationError
from bnnrt.inspection import inspect
from bnnrt.library import library_path
from bnnrt.runtimes.manifest import Manifest
from bnnrt.runtimes.model import Model
from bnnrt.runtimes.triton import Deployment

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
    "inspect",
    "library_path",
    "load",
    "verify",
]
