"""Binarized neural networks on 1-bit tensor cores, as ONNX Runtime and TensorRT plugins."""

from bnnrt.api import Conversion, bench, build, compile, convert, load, verify
from bnnrt.benchmark import Benchmark
from bnnrt.converters.report import Report
from bnnrt.converters.verify import Verification
from bnnrt.errors import BnnrtError, VerificationError
from bnnrt.library import library_path
from bnnrt.runtimes.model import Model

__all__ = [
    "Benchmark",
    "BnnrtError",
    "Conversion",
    "Model",
    "Report",
    "Verification",
    "VerificationError",
    "bench",
    "build",
    "compile",
    "convert",
    "library_path",
    "load",
    "verify",
]
