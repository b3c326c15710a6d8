"""Writing files so that a reader sees the old content or the whole new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bnnrt.errors import BnnrtError

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft beside `path`, which takes its place if the block succeeds and is removed if not."""
    draft = path.with_name(f".bnnrt-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise BnnrtError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if draft.exists():
            draft.unlink()


def check_output(path: Path, *sources: Path) -> None:
    """Refuses, before any long work, an output that cannot be written or that would destroy an input."""
    if path.is_dir():
        raise BnnrtError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise BnnrtError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise BnnrtError(f"cannot write {path}: it is not a regular file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise BnnrtError(f"refusing to overwrite the input {path}: choose another output")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bnnrt"
    folder = Path(os.environ.get("BNNRT_CACHE") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BnnrtError(f"cannot create the cache {folder} ({error.strerror}): set BNNRT_CACHE") from error
    return folder
