"""Holds the programs that the benchmarks time against the reference, at the batch that they are timed at."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, Layer
from bnnrt.core.packing import encode
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.program import Program
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import Executor

_SAMPLES = 3  # odd, so that their repeats fall on every row of a tile
_TOLERANCE = {Precision.EXACT: 1e-4, Precision.FP16: 3e-2}  # what `verify` allows the least exact layer


class Expectation(NamedTuple):
    """A few samples, and what a chain of layers makes of them."""

    image: Array
    result: Array
    tolerance: float  # a share of a float result or of its rms

    @classmethod
    def of(cls, layers: Sequence[Layer], precision: Precision) -> "Expectation":
        (port,) = layers[0].operands
        noise = np.random.default_rng(1).standard_normal((_SAMPLES, port.height, port.width, port.channels))
        image = result = encode(np.sign(noise) if port.encoding.packed else noise, port)
        for layer in layers:
            (result,) = reference.run(layer, [result])
        return cls(image, result, len(layers) * _TOLERANCE[precision])

    def check(self, program: Program, constants: Array, batch: int) -> None:
        """The batch repeats the samples, so every row of the output is checked."""
        found = self._run(program, constants, batch)
        if not np.array_equal(found[_SAMPLES:], found[:-_SAMPLES]):
            raise AssertionError("equal samples gave different results")
        if found.dtype.kind == "f":
            wanted = self.result.astype(np.float64)
            least = self.tolerance * np.sqrt(np.mean(wanted**2))
            np.testing.assert_allclose(found[:_SAMPLES], wanted, rtol=self.tolerance, atol=least)
        else:
            np.testing.assert_array_equal(found[:_SAMPLES], self.result)

    def _run(self, program: Program, constants: Array, batch: int) -> Array:
        cuda.gpu().enter()
        stream = cuda.Stream()
        executor, workspace = Executor(program, constants, stream), cuda.Buffer(program.workspace_bytes(batch))
        source, target = (cuda.Buffer(batch * samples[0].nbytes) for samples in (self.image, self.result))
        stream.tile(source, self.image)
        stream.fill(target, 0xFF)
        executor.enqueue(batch, [source.address], [target.address], workspace.address, stream.handle)
        return stream.download(target.address, (batch, *self.result.shape[1:]), self.result.dtype)
