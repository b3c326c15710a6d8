"""Finds TensorRT, and registers our plugins with it."""

import ctypes
import functools
import importlib
import importlib.util
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.library import library_path
from bnnrt.core.toolkits import INSTALLED, major

FULL, RTX = "tensorrt", "tensorrt_rtx"
_ONNX_TYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN"}  # where the names differ


class TensorRT(NamedTuple):
    module: Any
    logger: Any

    @property
    def edition(self) -> str:
        return self.module.__name__

    def failure(self, action: str) -> BnnrtError:
        """With the errors logged since the last one. The first ones name the node; the rest only follow from them."""
        reasons, self.logger.errors = self.logger.errors[:3], []
        return BnnrtError(f"TensorRT could not {action}: {'; '.join(reasons) or 'it gave no reason'}")


def numpy_dtype(data_type: Any) -> np.dtype[Any]:
    """Of one of TensorRT's types. Its own `nptype` lacks bfloat16."""
    return ir.DataType[_ONNX_TYPES.get(data_type.name, data_type.name)].numpy()


def engine_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What TensorRT's parser makes of an input's or an output's type."""
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def edition() -> str | None:
    return next(filter(importlib.util.find_spec, (FULL, RTX)), None)


@functools.cache
def tensorrt() -> TensorRT:
    """Once a process: the registry refuses the same creators twice, and keeps the logger."""
    name = edition()
    if name is None:
        full, rtx = f"tensorrt{INSTALLED.suffix}", f"tensorrt-rtx{INSTALLED.suffix}"
        raise BnnrtError(f"TensorRT is not installed: install bnnrt's `{full}` extra, or `{rtx}` for RTX GPUs")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise BnnrtError(f"{name} does not load: {one_line(error)}") from error
    if name == RTX:
        ctypes.CDLL(str(library_path().with_name("libbnnrt_rtx_alias.so")))  # see CMakeLists.txt
    elif major(trt.__version__) < 10:
        raise BnnrtError(f"TensorRT {trt.__version__} is too old: it must be 10 or later")

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(" ".join(message.split()))

    found = TensorRT(trt, Logger())
    if not trt.init_libnvinfer_plugins(found.logger, ""):  # the parser turns some standard ops into these
        raise found.failure("register its own plugins")
    registry = trt.get_plugin_registry()
    known = registry.get_creator(nodes.FUSED_LAYERS, "1", nodes.DOMAIN) is not None
    if not known and not registry.load_library(str(library_path())):
        raise BnnrtError(f"TensorRT could not load {library_path()}")
    return found
