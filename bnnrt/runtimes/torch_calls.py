"""A call with PyTorch tensors like those of an earlier one. Checking it again would outlast a small network."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from bnnrt.runtimes import cuda, device_arrays


def key(inputs: Sequence[Any], out: Any) -> Hashable:
    """All that a call's checks depend on, but for its addresses. None unless its tensors are plain ones."""
    tensors = inputs if out is None else (*inputs, out)
    if not inputs or not all(map(device_arrays.is_plain_tensor, tensors)):
        return None
    return (device_arrays.torch_stream(), len(inputs), *[(tensor.shape, tensor.dtype) for tensor in tensors])


class Repeat:
    """Of a call that gave this lone result on the current stream. `enqueue` takes the addresses, the result's last."""

    def __init__(self, enqueue: Callable[[Sequence[int]], None], result: Any, alignment: int) -> None:
        torch = sys.modules["torch"]
        self._enqueue, self._alignment = enqueue, alignment
        self._shape, self._dtype = result.shape, result.dtype
        self._stream, self._enter = torch.cuda.current_stream(0), cuda.gpu().enter

    def __call__(self, inputs: Sequence[Any], out: Any) -> Any:
        """None, with nothing done, if this call needs the general way."""
        if out is not None and (out.requires_grad or any(_overlap(tensor, out) for tensor in inputs)):
            return None
        result = inputs[0].new_empty(self._shape, dtype=self._dtype) if out is None else out
        addresses = [tensor.data_ptr() for tensor in (*inputs, result)]
        for address in addresses:
            if address % self._alignment:
                return None
        self._enter()
        try:
            self._enqueue(addresses)
        finally:
            for tensor in inputs if out is None else (*inputs, out):
                tensor.record_stream(self._stream)
        return result


def _overlap(one: Any, other: Any) -> bool:
    return -other.nbytes < other.data_ptr() - one.data_ptr() < one.nbytes
