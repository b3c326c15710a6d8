"""What onnx-ir does not reach in a model's protobuf: every message of a kind, and sparse tensors."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import Message

from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array

_Kind = TypeVar("_Kind")
_MOST_ELEMENTS = 1 << 27  # of all sparse tensors, since a few bytes can declare any size


def within(message: Any, kind: type[_Kind]) -> Iterator[_Kind]:
    """It follows the fields that are set, and so misses no place where ONNX allows one."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):  # listing a tensor's fields would copy its data
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from within(child, kind)


def dense(model: onnx.ModelProto, load: Callable[[onnx.TensorProto], Array]) -> onnx.ModelProto:
    """With its sparse initializers and constants written out, in a copy if it has any."""
    sizes = [math.prod(map(abs, sparse.dims)) for sparse in within(model, onnx.SparseTensorProto)]
    if not sizes:
        return model
    if sum(sizes) > _MOST_ELEMENTS:
        raise BnnrtError(f"the model's sparse tensors have {sum(sizes):,} elements: store them as dense ones")
    model = copy.deepcopy(model)
    for graph in list(within(model, onnx.GraphProto)):
        graph.initializer.extend(_scattered(sparse, load) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for node in list(within(model, onnx.NodeProto)):
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _scattered(attribute.sparse_tensor, load)))
    if any(within(model, onnx.SparseTensorProto)):
        raise BnnrtError("only a Constant's attribute may be sparse: store the others as dense tensors")
    return model


def _scattered(sparse: onnx.SparseTensorProto, load: Callable[[onnx.TensorProto], Array]) -> onnx.TensorProto:
    """An index is either a place in the flattened tensor, or a row of coordinates."""
    values, indices = load(sparse.values), load(sparse.indices)
    array = np.zeros(sparse.dims, values.dtype)
    places = np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices
    array[np.unravel_index(places, array.shape)] = values  # both refuse an index outside the shape
    return onnx.numpy_helper.from_array(array, sparse.values.name)
