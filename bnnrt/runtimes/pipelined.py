"""A model whose runs are only enqueued, so that the slices of a batch from the host's memory can overlap."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array
from bnnrt.runtimes import out_arrays, pipeline
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.model import Model, Signature, edge_bytes
from bnnrt.runtimes.plans import Plans

_Slots = tuple[int, list[TensorInfo]]  # the rows of a slice, and the outputs at that size
_Outputs = list[tuple[str, np.dtype[Any], tuple[Any, ...]]]


class PipelinedModel(Model):
    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self._slots: Plans[_Slots] = Plans()
        self._input_names = [info.name for info in self.inputs]
        self._lone_slices: Plans[_Outputs | None] = Plans()

    def __call__(self, /, *ordered: Any, stream: Any = None, out: Any = None, **named: Any) -> Any:
        """Arrays like those of an earlier call of one slice are not checked again."""
        key = None if named or out is not None else _key(ordered)
        if outputs := self._lone_slices.get(key):
            inputs = dict(zip(self._input_names, ordered, strict=True))
            results = {name: np.empty(shape, dtype) for name, dtype, shape in outputs}
            pipeline.run(self._enqueue_slice, [(inputs, results)], self._pool)
            return results[self.outputs[0].name] if len(outputs) == 1 else results
        result = super().__call__(*ordered, stream=stream, out=out, **named)
        if key and key not in self._lone_slices:
            self._lone_slices.keep(key, self._lone_slice(ordered))
        return result

    def _lone_slice(self, arrays: Sequence[Array]) -> _Outputs | None:
        """The outputs, if these inputs, which have just run, are one slice as they stand."""
        if [(x.dtype, x.ndim) for x in arrays] != [(info.dtype, len(info.shape)) for info in self.inputs]:
            return None
        if not self._any_rows or self.signature.squeezed or len(counts := set(map(len, arrays))) > 1:
            return None
        most, outputs = self._slots_at(dict(zip(self._input_names, arrays, strict=True)))
        if not 0 < (rows := counts.pop()) <= most or not self._takes(rows):
            return None
        return [(name, dtype, (rows, *shape[1:])) for name, dtype, shape in outputs]

    def _run_slices(self, arrays: Mapping[str, Array], rows: int, out: Mapping[str, Array] | None) -> dict[str, Array]:
        most, outputs = self._slots_at(arrays)
        width = min(rows, most)
        if not width or not self._takes(width) or not self._takes(rows % width or width):
            return super()._run_slices(arrays, rows, out)
        results = out_arrays.or_new(out, outputs, rows)

        def part(first: int) -> pipeline.Part:
            taken = slice(first, first + width)
            inputs = {info.name: info.accept(arrays[info.name][taken]) for info in self.inputs}
            return inputs, {name: y[taken] for name, y in results.items()}

        pipeline.run(self._enqueue_slice, map(part, range(0, rows, width)), self._pool)
        return results

    def _takes(self, rows: int) -> bool:
        """Whether so many rows run as they are."""
        return True

    def _enqueue_slice(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        self.enqueue(inputs, outputs, stream)

    def _slots_at(self, arrays: Mapping[str, Array]) -> _Slots:
        key = tuple([arrays[info.name].shape[1:] for info in self._varying])
        return self._slots.get(key) or self._slots.keep(key, self._slots_for(arrays))

    def _slots_for(self, arrays: Mapping[str, Array]) -> _Slots:
        """No rows unless every tensor is rows of a known size. One row that outgrows a slot passes it in pieces."""
        if any(info.shape[:1] != (None,) for info in (*self.inputs, *self.outputs)) or not self._takes(self.min_batch):
            return 0, []
        shapes = {name: (self.min_batch, *x.shape[1:]) for name, x in arrays.items()}
        samples = self._sample_shapes(shapes)
        outputs = [info.sized(samples[info.name]) for info in self.outputs]
        tensors = (*self._sized(shapes), *outputs)
        if not all(all(info.shape[1:]) for info in tensors):
            return 0, []
        fitting = pipeline.rows_in_a_slot(edge_bytes(tensors), len(tensors))
        return max(1, min(fitting, self.max_batch, self._rows_that_fit(shapes) // pipeline.SLOTS)), outputs


def _key(inputs: Sequence[Any]) -> Hashable:
    """All that a call's checks depend on. None unless its inputs are plain arrays in C order."""
    key = tuple([(x.shape, x.dtype) for x in inputs if type(x) is np.ndarray and x.flags.c_contiguous])
    return key if len(key) == len(inputs) else None
