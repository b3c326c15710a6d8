"""A model whose runs are only enqueued, so that the slices of a batch from the host's memory can overlap."""

from collections.abc import Mapping

from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array
from bnnrt.runtimes import out_arrays, pipeline
from bnnrt.runtimes.device_arrays import View
from bnnrt.runtimes.model import Model, Signature, edge_bytes
from bnnrt.runtimes.plans import Plans

_Slots = tuple[int, list[TensorInfo]]  # the rows of a slice, and the outputs at that size


class PipelinedModel(Model):
    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self._slots: Plans[_Slots] = Plans()

    def _run_slices(self, arrays: Mapping[str, Array], rows: int, out: Mapping[str, Array] | None) -> dict[str, Array]:
        key = tuple([arrays[info.name].shape[1:] for info in self._varying])
        most, outputs = self._slots.get(key) or self._slots.keep(key, self._slots_for(arrays))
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
