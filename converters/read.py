"""Reading a model into memory, with a message that names the cause wherever it is not one."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from bnnrt.errors import BnnrtError, one_line
from bnnrt.files import StrPath
from bnnrt.nodes import DOMAIN, VERSION

ModelLike = StrPath | onnx.ModelProto

STORED_BYTES = "stored bytes"  # a key of `Model.meta`

_EXPORT = "export it with torch.onnx.export"
_NOT_ONNX = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model: run `git lfs pull`",
    b"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint, not ONNX: {_EXPORT}",
    **{
        bytes([0x80, protocol]): f"is a pickle, such as a PyTorch checkpoint, not ONNX: {_EXPORT}"
        for protocol in (2, 3, 4, 5)
    },
    b"\x89HDF": "is an HDF5 file, such as a Keras model, not ONNX: export it with tf2onnx",
    **dict.fromkeys([b"ftrt", b"vtrt"], "is a TensorRT engine, not ONNX"),
}


def read(source: ModelLike) -> ir.Model:
    """A sorted model whose tensors are all NumPy arrays. It shares nothing that can change with `source`."""
    path = None if isinstance(source, onnx.ModelProto) else Path(source)
    label = str(path or "the model")
    proto = source if isinstance(source, onnx.ModelProto) else _parse(Path(source))
    if not proto.ir_version or not proto.graph.output or not proto.opset_import:
        raise BnnrtError(f"{label} is not an ONNX model, or is truncated: it lacks a graph or an opset")
    if newer := [own.version for own in proto.opset_import if own.domain == DOMAIN and own.version > VERSION]:
        raise BnnrtError(f"{label} has ops of format version {newer[0]}, newer than {VERSION}: upgrade bnnrt")
    if proto.graph.sparse_initializer:
        raise BnnrtError(f"{label} has sparse initializers, which are not supported: store them as dense ones")
    try:
        model = ir.from_proto(proto)
        model.meta[STORED_BYTES] = (path.stat().st_size if path else proto.ByteSize()) + _load_tensors(model, path)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise BnnrtError(f"{label} is damaged: {one_line(error.__cause__ or error)}") from error
    for value in (*(value for node in model.graph for value in node.inputs), *model.graph.outputs):
        if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise BnnrtError(f"{label} is damaged: nothing produces the tensor {value.name!r}")
    try:
        model.graph.sort()
    except ValueError as error:
        raise BnnrtError(f"{label} is not a valid model: its graph has a cycle") from error
    return model


def files_of(source: ModelLike) -> list[Path]:
    """The model's file and those that hold its weights, which no output may replace."""
    if isinstance(source, onnx.ModelProto):
        return []
    path = Path(source)
    stored = (tensor for tensor in _parse(path).graph.initializer if uses_external_data(tensor))
    return [
        path,
        *{path.parent / entry.value for tensor in stored for entry in tensor.external_data if entry.key == "location"},
    ]


def _parse(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            head = file.peek(64)
            for signature, complaint in _NOT_ONNX.items():
                if head.startswith(signature):
                    raise BnnrtError(f"{path} {complaint}")
            return onnx.load_model_from_string(file.read())
    except OSError as error:
        raise BnnrtError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise BnnrtError(f"{path} is not an ONNX model, or is truncated") from error


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from ir.traversal.RecursiveGraphIterator(graph)


def _load_tensors(model: ir.Model, path: Path | None) -> int:
    """Returns how many bytes came from other files."""
    external = 0

    def loaded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal external
        external += tensor.nbytes if isinstance(tensor, ir.ExternalTensor) else 0
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        array = _external(tensor, path) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
        return ir.Tensor(array, tensor.dtype, name=tensor.name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = loaded(value.const_value)
    for node in _all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, loaded(attribute.as_tensor()))
    return external


def _external(tensor: ir.ExternalTensor, model: Path | None) -> np.ndarray:
    location = str(tensor.location)
    if model is None:
        raise BnnrtError(f"the model's weights are in {location!r}: pass the model's path, or load them first")
    file = model.parent / location
    # A download cache links both the model and its data into one folder of blobs.
    if not any(file.resolve().is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise BnnrtError(f"{model} refers to external data outside its own folder: {location!r}")
    if not file.is_file():
        raise BnnrtError(f"{model} keeps its weights in {location!r}, which is missing: put it beside the model")
    offset = tensor.offset or 0
    if file.stat().st_size < offset + tensor.nbytes:
        raise BnnrtError(f"{file} is truncated, or is a Git LFS pointer: it does not hold the tensor {tensor.name!r}")
    stored = onnx.TensorProto(data_type=int(tensor.dtype), dims=tensor.shape.numpy())
    if tensor.dtype.bitwidth < 8:
        stored.raw_data = np.fromfile(file, np.uint8, tensor.nbytes, offset=offset).tobytes()
        return onnx.numpy_helper.to_array(stored)
    return np.fromfile(file, tensor.dtype.numpy(), tensor.size, offset=offset).reshape(stored.dims)
