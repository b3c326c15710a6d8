"""Whatever a caller hands over as a model, read once. PyTorch is imported only if the caller has imported it."""

import os
import reprlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import onnx
import onnx_ir as ir

from bnnrt.converters.prepare.read import copied, is_read, parse, read
from bnnrt.core.errors import ArgumentError
from bnnrt.core.files import StrPath
from bnnrt.core.ranges import Shapes, plain

if TYPE_CHECKING:
    import torch

AnyModel = Union[StrPath, bytes, onnx.ModelProto, ir.Model, "torch.nn.Module", "torch.onnx.ONNXProgram"]

_KINDS = "a path, ONNX as bytes, an onnx.ModelProto, an onnx_ir.Model, an ONNXProgram or a torch.nn.Module"


def model_from(given: AnyModel, example: Any = None, shapes: Shapes | None = None, name: str = "model") -> ir.Model:
    """The caller's own object is never changed. `name` is the argument's."""
    if _is_torchs(given, "nn", "Module"):
        from bnnrt.sources.torch_export import exported

        return read(exported(given, example, plain(shapes or {})))
    require_no_example(example)
    if _is_torchs(given, "onnx", "ONNXProgram"):
        return copied(getattr(given, "model"))  # noqa: B009
    if isinstance(given, ir.Model):
        return given if is_read(given) else copied(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return read(parse(bytes(given)))
    if isinstance(given, onnx.ModelProto) or path_of(given):
        return read(given)
    hint = ": its `model` is one" if isinstance(getattr(given, "model", None), onnx.ModelProto) else ""
    raise ArgumentError(f"{name} must be {_KINDS}, not a {type(given).__name__}{hint}")


def require_no_example(example: Any) -> None:
    if example is not None:
        raise ArgumentError("example goes only with a torch.nn.Module")


def path_of(given: object) -> Path | None:
    if not isinstance(given, str | os.PathLike):
        return None
    if "\0" in (path := os.fsdecode(given)):
        raise ArgumentError(f"{reprlib.repr(path)} is no path, since it holds a NUL: give a model's content as bytes")
    return Path(path)


def _is_torchs(given: object, module: str, kind: str) -> bool:
    return isinstance(given, getattr(sys.modules.get(f"torch.{module}"), kind, ()))
