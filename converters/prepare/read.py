"""Reading a model into memory, with a message that names the cause wherever it is not one."""

import contextlib
import re
from collections.abc import Callable, MutableMapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from bnnrt.converters.prepare import protos
from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.files import StrPath, reading
from bnnrt.core.nodes import DOMAIN, VERSION

ModelLike = StrPath | onnx.ModelProto | ir.Model  # the last as `read` has returned it
_Loader = Callable[[ir.TensorProtocol], ir.TensorProtocol]

STORED_BYTES, _FILES = "stored bytes", "files"  # keys of `Model.meta`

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
# By the names that `onnx.load` gives these formats.
_TEXTS = {
    "json": ("JSON", rb'"ir(_v|V)ersion"\s*:'),
    "onnxtxt": ("text", rb"ir_version\s*:\s*\d+\s*[,>]"),
    "textproto": ("protobuf text", rb"ir_version\s*:"),
}


def read(source: ModelLike) -> ir.Model:
    """A sorted model whose tensors are all NumPy arrays. It shares nothing that can change with a protobuf."""
    if isinstance(source, ir.Model):
        return source
    path = None if isinstance(source, onnx.ModelProto) else Path(source)
    label = str(path or "the model")
    proto = source if isinstance(source, onnx.ModelProto) else _parse(Path(source))
    if not proto.ir_version or not proto.graph.output or not proto.opset_import:
        raise BnnrtError(f"{label} is not an ONNX model, or is truncated: it lacks a graph or an opset")
    if newer := [own.version for own in proto.opset_import if own.domain == DOMAIN and own.version > VERSION]:
        raise BnnrtError(f"{label} has ops of format version {newer[0]}, newer than {VERSION}: upgrade bnnrt")
    stored_bytes = path.stat().st_size if path else proto.ByteSize()

    def loaded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal stored_bytes
        stored_bytes += tensor.nbytes if isinstance(tensor, ir.ExternalTensor) else 0
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        array = _external(tensor, path) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
        return ir.Tensor(array, tensor.dtype, name=tensor.name)

    try:
        model = ir.from_proto(protos.dense(proto, lambda tensor: loaded(ir.serde.deserialize_tensor(tensor)).numpy()))
        _load_graph(model.graph, loaded)
        for function in model.functions.values():
            _load_attributes(function.attributes, loaded)
            _load_graph(function.graph, loaded)
        model.meta.update({STORED_BYTES: stored_bytes, _FILES: _files(proto, path) if path else []})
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


def is_read(model: ir.Model) -> bool:
    return STORED_BYTES in model.meta


def copied(model: ir.Model) -> ir.Model:
    """Somebody else's, as `read` would return it."""
    proto, files = ir.to_proto(model), []  # `clone` would fail on a graph that is unsorted or damaged
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    external = {(x.name, str(own.location)): own for x in values if isinstance(own := x.const_value, ir.ExternalTensor)}
    for stored in filter(uses_external_data, list(protos.within(proto, onnx.TensorProto))):
        if tensor := external.get((stored.name, ExternalDataInfo(stored).location)):
            files.append(Path(tensor.path))
            array = _external(tensor, Path(tensor.base_dir, "the model") if tensor.base_dir else None)
            stored.CopyFrom(onnx.numpy_helper.from_array(array, stored.name))
    model = read(proto)
    model.meta[_FILES] = files
    return model


def files_of(source: ModelLike) -> list[Path]:
    """The model's file and those that hold its weights, which no output may replace."""
    return [] if isinstance(source, onnx.ModelProto) else read(source).meta.get(_FILES, [])


def _files(proto: onnx.ModelProto, path: Path) -> list[Path]:
    stored = filter(uses_external_data, protos.within(proto, onnx.TensorProto))
    locations = {entry.value for tensor in stored for entry in tensor.external_data if entry.key == "location"}
    return [path, *(path.parent / location for location in locations)]


def _parse(path: Path) -> onnx.ModelProto:
    with reading(path), path.open("rb") as file:
        _refuse_other_formats(file.peek(64), path)
        return parse(file.read(), path)


def _refuse_other_formats(head: bytes, label: StrPath) -> None:
    for signature, complaint in _NOT_ONNX.items():
        if head.startswith(signature):
            raise BnnrtError(f"{label} {complaint}")


def parse(content: bytes, path: Path | None = None) -> onnx.ModelProto:
    _refuse_other_formats(content, label := path or "the model")
    with contextlib.suppress(DecodeError):
        if (proto := onnx.load_model_from_string(content)).ir_version:
            return proto
    for name, (kind, mark) in _TEXTS.items():
        if re.search(mark, content):
            cure = f"onnx.save(onnx.load({str(path or 'model.txt')!r}, {name!r}), 'binary.onnx')"
            raise BnnrtError(f"{label} is ONNX saved as {kind}, and only the binary form is read: run {cure}")
    raise BnnrtError(f"{label} is not an ONNX model, or is truncated")


def _load_graph(graph: ir.Graph, loaded: _Loader) -> None:
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = loaded(value.const_value)
    for node in graph:
        _load_attributes(node.attributes, loaded)


def _load_attributes(attributes: MutableMapping[str, ir.Attr], loaded: _Loader) -> None:
    for name, attribute in list(attributes.items()):
        match None if attribute.is_ref() else attribute.type:
            case ir.AttributeType.TENSOR:
                attributes[name] = ir.AttrTensor(name, loaded(attribute.as_tensor()))
            case ir.AttributeType.TENSORS:
                attributes[name] = ir.AttrTensors(name, list(map(loaded, attribute.as_tensors())))
            case ir.AttributeType.GRAPH:
                _load_graph(attribute.as_graph(), loaded)
            case ir.AttributeType.GRAPHS:
                for graph in attribute.as_graphs():
                    _load_graph(graph, loaded)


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
