"""Arrays in `.npy` and `.npz` files. Nothing here loads a pickle."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import reading, replacing
from bnnrt.core.layers import Array

_IMAGES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{4}\0{4}",
    "TIFF": rb"II\*\0|MM\0\*",
    "WebP": rb"RIFF.{4}WEBP",
}
_SAVE = "save the numbers with numpy.save"


def read_arrays(path: Path) -> dict[str, Array]:
    """The one array of a `.npy` file takes the file's name."""
    try:
        with reading(path), path.open("rb") as file:
            head = file.peek()
            loaded = np.load(file, allow_pickle=False)
            arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else _members(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BnnrtError(f"{path} {_complaint(head, error)}") from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise BnnrtError(f"{path} is a zip archive, but not one of NumPy arrays: save them with numpy.savez")
    return arrays


def _complaint(head: bytes, error: Exception) -> str:
    """NumPy takes any file that it does not know for a pickle."""
    for kind, signature in _IMAGES.items():
        if re.match(signature, head, re.DOTALL):
            return f"is a {kind} image, not an array: decode and preprocess it as in training, and {_SAVE}"
    if re.match(rb"\x80[\2-\5]", head) or "Object arrays" in str(error):
        return f"holds Python objects, and pickles are never loaded: {_SAVE}"
    return f"is not a whole .npy or .npz file: {_SAVE}"


def _members(archive: Mapping[str, Array]) -> dict[str, Array]:
    """A pickled member, such as a list of file names, is left unread. It is an error only if the model wants it."""
    arrays = {}
    for name in archive:
        try:
            arrays[name] = archive[name]
        except ValueError as error:
            if "allow_pickle" not in str(error) or len(archive) == 1:
                raise
            arrays[name] = np.empty((), object)
    return arrays


def read_labels(path: Path) -> Array:
    arrays = read_arrays(path)
    if len(arrays) > 1 and "labels" not in arrays:
        raise BnnrtError(f"{path} holds {list(arrays)}, and none is named 'labels'")
    return arrays["labels"] if len(arrays) > 1 else next(iter(arrays.values()))


def write_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    """As `numpy.savez` would, which takes names as keywords and so cannot store one called `file`."""
    with replacing(path) as draft:
        if path.suffix == ".npy":
            np.save(draft, next(iter(arrays.values())), allow_pickle=False)
            return
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
