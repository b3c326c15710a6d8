"""Finds TensorRT, and registers our plugins with it."""

import ctypes
import functools
import importlib
import importlib.util
from typing import Any, NamedTuple

from bnnrt import nodes
from bnnrt.errors import BnnrtError, one_line
from bnnrt.library import library_path

FULL, RTX = "tensorrt", "tensorrt_rtx"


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


def edition() -> str | None:
    return next(filter(importlib.util.find_spec, (FULL, RTX)), None)


@functools.cache
def tensorrt() -> TensorRT:
    """Once a process: the registry refuses the same creators twice, and keeps the logger."""
    name = edition()
    if name is None:
        raise BnnrtError("TensorRT is not installed: install bnnrt's `tensorrt` extra, or `tensorrt-rtx` for RTX GPUs")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise BnnrtError(f"{name} does not load: {one_line(error)}") from error
    if name == RTX:
        ctypes.CDLL(str(library_path().with_name("libbnnrt_rtx_alias.so")))  # see CMakeLists.txt
    elif int(trt.__version__.partition(".")[0]) < 10:
        raise BnnrtError(f"TensorRT {trt.__version__} is too old: it must be 10 or later")

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(" ".join(message.split()))

    registry = trt.get_plugin_registry()
    known = registry.get_creator(nodes.FUSED_LAYERS, "1", nodes.DOMAIN) is not None
    if not known and not registry.load_library(str(library_path())):
        raise BnnrtError(f"TensorRT could not load {library_path()}")
    return TensorRT(trt, Logger())
