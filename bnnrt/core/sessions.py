"""Sessions of ONNX Runtime with our library registered, whose failures are `BnnrtError`s."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.layers import Array
from bnnrt.core.library import library_path


@functools.cache
def onnxruntime() -> Any:
    """Imported on first use, so that `doctor` can tell of a broken installation."""
    try:
        module = importlib.import_module("onnxruntime")
        module.get_device()  # uninstalling one of its two packages leaves the other an empty folder
    except (ImportError, OSError, AttributeError) as error:
        raise BnnrtError(f"ONNX Runtime does not load ({one_line(error)}): reinstall onnxruntime-gpu") from error
    return module


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions share no other base
        if isinstance(error, BnnrtError):
            raise
        raise BnnrtError(f"ONNX Runtime: {one_line(error)}") from error


def open_session(
    model: bytes, provider: Any = "CPUExecutionProvider", optimise: bool = True, profile: Path | None = None
) -> Any:
    """`profile` is a folder for the profiler's file."""
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 4  # errors reach us as exceptions
    if not optimise:
        options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile / "profile")
    with reported():
        options.register_custom_ops_library(str(library_path()))
        # That optimiser would quantise the float weights of a host's layer between two quantisers.
        unwanted = ["WeightBiasQuantization"]
        return onnxruntime().InferenceSession(
            model, options, [provider], enable_fallback=False, disabled_optimizers=unwanted
        )


def run_session(session: Any, feeds: Mapping[str, Array]) -> dict[str, Array]:
    with reported():
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, dict(feeds)), strict=True))
