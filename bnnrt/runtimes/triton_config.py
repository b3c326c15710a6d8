"""A model's `config.pbtxt`, through Triton's own protobuf."""

import contextlib
import importlib
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.core.library import library_path

NAME = "config.pbtxt"


def protobuf() -> Any:
    try:
        return importlib.import_module("tritonclient.grpc.model_config_pb2")
    except (ImportError, RuntimeError) as error:  # the latter is how it says that grpcio is missing
        raise BnnrtError("writing Triton's config needs its client library: install bnnrt's `triton` extra") from error


def describe(tensor: Any, info: TensorInfo, batched: bool) -> None:
    if not info.shape:
        raise BnnrtError(f"Triton takes no scalars, and the model gives {info.name!r} no axes: export it with one")
    tensor.name = info.name
    tensor.data_type = "TYPE_" + info.dtype.name.replace("float", "fp").replace("object", "string").upper()
    tensor.dims.extend(-1 if size is None else size for size in info.shape[batched:])
    if not tensor.dims:  # it has only the batch
        tensor.dims.append(1)
        tensor.reshape.SetInParent()


def read(folder: Path) -> Any:
    """As much of the folder's config as parses, which is nothing if it has none."""
    config = protobuf().ModelConfig()
    with contextlib.suppress(OSError, ValueError, text_format.ParseError):
        text_format.Parse((folder / NAME).read_text("utf-8-sig"), config, allow_unknown_field=True)
    return config


def library_of(config: Any) -> Path | None:
    """Where the config expects our library."""
    named = [*config.model_operations.op_library_filename, *(own.string_value for own in config.parameters.values())]
    return next((path for path in map(Path, named) if path.name == library_path().name), None)
