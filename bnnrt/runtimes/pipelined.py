"""A model whose runs are only enqueued, so that the slices of a batch from the host's memory can overlap."""

import functools
from collections.abc import Mapping

from bnnrt.core.layers import Array
from bnnrt.runtimes import out_arrays, pipeline
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.model import Model


class PipelinedModel(Model):
    def _run_slices(self, arrays: Mapping[str, Array], rows: int, out: Mapping[str, Array] | None) -> dict[str, Array]:
        width = min(rows, self._slot_rows)
        if not width or not self._takes(width) or not self._takes(rows % width or width):
            return super()._run_slices(arrays, rows, out)
        results = out_arrays.or_new(out, self.outputs, rows)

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

    @functools.cached_property
    def _slot_rows(self) -> int:
        """0 unless every tensor is rows of a known size."""
        tensors = (*self.inputs, *self.outputs)
        if any(info.shape[:1] != (None,) or not all(info.shape[1:]) for info in tensors):
            return 0
        fitting = pipeline.rows_in_a_slot(self._edge_bytes, len(tensors))
        return max(1, min(fitting, self.max_batch, self._slice_rows // pipeline.SLOTS))
