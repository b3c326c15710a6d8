"""Holds the programs that the benchmarks time against the reference, at the batch that they are timed at."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, Layer
from bnnrt.core.packing import encode
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.program import Program
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes.native import run_program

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
        (output,) = run_program(program, constants, batch, [self.image])
        found = output.view(self.result.dtype).reshape(batch, *self.result.shape[1:])
        if not np.array_equal(found[_SAMPLES:], found[:-_SAMPLES]):
            raise AssertionError("equal samples gave different results")
        if found.dtype.kind == "f":
            wanted = self.result.astype(np.float64)
            least = self.tolerance * np.sqrt(np.mean(wanted**2))
            np.testing.assert_allclose(found[:_SAMPLES], wanted, rtol=self.tolerance, atol=least)
        else:
            np.testing.assert_array_equal(found[:_SAMPLES], self.result)
