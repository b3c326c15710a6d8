"""Writing files so that a reader sees the old content or the whole new one."""

import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bnnrt.core.errors import BnnrtError

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft, which takes the place and the mode of the file that `path` leads to, if the block succeeds."""
    check_output(path)
    target = _target(path)
    draft = target.with_name(f".bnnrt-{secrets.token_hex(8)}{path.suffix}")
    with _signals_as_exits():
        try:
            draft.touch(0o600 if target.exists() else 0o666)  # the old file may be private
            yield draft
            if target.exists():
                with suppress(OSError):  # only root may give a file away
                    os.chown(draft, target.stat().st_uid, target.stat().st_gid)
                shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            raise BnnrtError(f"cannot write {path}: {error.strerror}") from error
        finally:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports a failure of the block to read that file."""
    try:
        yield
    except OSError as error:
        raise BnnrtError(f"cannot read {path}: {error.strerror}") from error


def check_output(path: Path, *sources: Path) -> None:
    """Refuses, before any long work, an output that cannot be written or that would destroy an input."""
    target = _target(path)
    if path.is_dir():
        raise BnnrtError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise BnnrtError(f"cannot write {path}: there is no folder {target.parent}")
    if target.is_symlink():
        raise BnnrtError(f"cannot write {path}: its links form a loop")
    if path.exists() and not target.is_file():
        raise BnnrtError(f"cannot write {path}: it is not a regular file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise BnnrtError(f"refusing to overwrite the input {path}: choose another output")


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path  # `resolve` raises on a loop


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """Lets `finally` run where a signal would kill. Only briefly, since a handler waits for any native call to end."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def cache_folder() -> Path:
    try:
        folder = Path(
            os.environ.get("BNNRT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bnnrt")
        )
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # a container's user may have no home
        raise BnnrtError(f"cannot create the cache ({error}): set BNNRT_CACHE") from error
    return folder


def recall(name: str) -> bytes:
    """An entry of the cache, or nothing if it cannot be read."""
    try:
        return (cache_folder() / name).read_bytes()
    except (BnnrtError, OSError):
        return b""


def remember(name: str, content: bytes) -> None:
    """The cache only saves time, so one that is read-only or full fails nothing."""
    with suppress(BnnrtError, OSError), replacing(cache_folder() / name) as draft:
        draft.write_bytes(content)
