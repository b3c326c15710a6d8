"""Compiles kernel sources with NVRTC, through a cache on disk."""

import ctypes
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import nvrtc

from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.files import recall, remember
from bnnrt.core.progress import track
from bnnrt.core.toolkits import INSTALLED, major
from bnnrt.plugins.specialiser.target import Target

_HEADERS = Path(__file__).parent.parent / "cuda"


def cubins(sources: Iterable[str], target: Target) -> dict[str, bytes]:
    entries = {source: _entry(source, target) for source in sources}
    found = {source: _cached(entry) for source, entry in entries.items()}
    missing = [source for source, cubin in found.items() if not cubin]
    if missing and target.sm not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise BnnrtError(f"NVRTC {version()} cannot compile for {target.arch}: pip install 'cuda-bindings>=13'")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        built = threads.map(lambda source: compile_source(source, target)[0], missing)
        for source, cubin in zip(missing, track(built, f"Compiling for {target.arch}", len(missing)), strict=True):
            remember(entries[source], hashlib.sha256(cubin).digest() + cubin)  # only this thread hears a signal
            found[source] = cubin
    return found


def compile_source(source: str, target: Target, *options: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    _preload()
    flags = [f"-arch={target.nvrtc_arch}", "-std=c++20", "-default-device", *options]
    names, texts = map(list, zip(*_headers().items(), strict=True))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            first = min(text.splitlines(), key=lambda line: "error" not in line)  # warnings may come before it
            error = RuntimeError(f"a kernel did not compile: {first}")
            error.add_note(f"{text}\n{source}")
            raise error
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _entry(source: str, target: Target) -> str:
    return hashlib.sha256(f"{toolchain()} {target.nvrtc_arch} {source}".encode()).hexdigest() + ".cubin"


def _cached(entry: str) -> bytes:
    stored = recall(entry)
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else b""


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {bytes(path.relative_to(_HEADERS)): path.read_bytes() for path in sorted(_HEADERS.rglob("*.cuh"))}


def version() -> str:
    return toolchain().split()[0]


def cuda() -> int:
    """The major version that compiles. It is not the bindings' if the process had already loaded a later NVRTC."""
    return major(version())


@functools.cache
def _preload() -> None:
    """The bindings take an NVRTC that is loaded, and otherwise the newest that is installed, even of another CUDA."""
    package = next(iter(importlib.metadata.distributions(name=INSTALLED.nvrtc)), None)
    for file in (package and package.files) or ():
        if file.name.startswith(("libnvrtc.so", "libnvrtc-builtins.so")):  # 13.0.48 cannot find the second itself
            ctypes.CDLL(str(file.locate()))


@functools.cache
def toolchain() -> str:
    """All that a cubin depends on besides its source and target."""
    try:
        stamp, _ = compile_source("", Target(80))  # from 13, a cubin names its compiler's build, which no call tells
    except (RuntimeError, OSError) as error:
        raise BnnrtError(f"NVRTC did not load; reinstall {INSTALLED.nvrtc} ({one_line(error)})") from error
    _, first, second = nvrtc.nvrtcVersion()
    return f"{first}.{second} {hashlib.sha256(b''.join([stamp, *_headers().values()])).hexdigest()}"
