"""The native library: where it is, and its C interface."""

import ctypes
import functools
import importlib.metadata
import platform
from pathlib import Path

from bnnrt.core.errors import BnnrtError

# Those of this architecture. A CPU that runs one runs those after it.
CPU_KERNELS = ("neon",) if platform.machine() == "aarch64" else ("avx512", "avx2", "portable")


def library_path() -> Path:
    """The file to hand to ONNX Runtime's `register_custom_ops_library` or TensorRT's `load_library`."""
    # An editable install keeps the built files apart from the sources, so ask the distribution.
    return Path(str(importlib.metadata.distribution("bnnrt").locate_file("bnnrt/lib/libbnnrt.so")))


@functools.cache
def library() -> ctypes.CDLL:
    loaded, pointer = ctypes.CDLL(str(library_path())), ctypes.c_void_p
    signatures: dict[str, list[type]] = {
        "bnnrt_open": [pointer, ctypes.c_size_t, pointer],
        "bnnrt_load": [pointer, pointer],
        "bnnrt_enqueue": [pointer, ctypes.c_int, pointer, pointer, pointer, pointer],
        "bnnrt_open_replay": [pointer, ctypes.c_int, pointer],
        "bnnrt_open_shaped": [pointer, pointer, pointer],
        "bnnrt_replay": [pointer, pointer, pointer, pointer, pointer],
        "bnnrt_copy": [pointer, pointer, ctypes.c_size_t, ctypes.c_int],
        "bnnrt_cpu_kernels": [pointer],
    }
    for name, parameters in signatures.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = parameters, ctypes.c_char_p
    for close in (loaded.bnnrt_close, loaded.bnnrt_close_replay):
        close.argtypes, close.restype = [pointer], None
    return loaded


def check(message: bytes | None) -> None:
    if message is not None:
        raise BnnrtError(message.decode())


def cpu_kernels() -> str:
    """Which of `CPU_KERNELS` runs here."""
    name = ctypes.c_char_p()
    check(library().bnnrt_cpu_kernels(ctypes.byref(name)))
    assert name.value
    return name.value.decode()
