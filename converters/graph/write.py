"""Writing a model so that the oldest hosts that can run it will open it."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from bnnrt.core.errors import BnnrtError
from bnnrt.core.files import replacing


def stamp_versions(model: ir.Model) -> None:
    imports = model.graph.opset_imports
    used = {node.domain for node in ir.traversal.RecursiveGraphIterator(model.graph)}
    for domain in set(imports) - used - {""}:
        del imports[domain]
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", imports[""])], ignore_unknown=True)
    model.ir_version = max(7, needed)


def serialise(model: ir.Model) -> onnx.ModelProto:
    """Constants need no value_info, and in a small converted model it would outweigh them."""
    proto = ir.to_proto(model)
    described = [info for info in proto.graph.value_info if info.name not in model.graph.initializers]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(described)
    return proto


def encode(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString(deterministic=True)
    except (EncodeError, ValueError) as error:
        raise BnnrtError("the model is past ONNX's limit of 2 GiB for one file") from error


def write(model: onnx.ModelProto, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(encode(model))
