"""Tells a zero that arrives at a Sign by design from one that is a rounding accident, by running the source.

It is by design if a black image gives one, if noise, pixels or small whole numbers give one more often than chance
does, or if whole numbers give evenly spaced values that would reach it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import activations, op_of
from bnnrt.converters.graph.inputs import generated
from bnnrt.converters.graph.source_runner import SourceRunner
from bnnrt.converters.trace.tensors import Map
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array

_HALF_CHANCE, _CHANCE = 2e-3, 2e-5  # above the share of zeros that rounding gives, in float16 and otherwise
_WHOLE_ELEMENTS = 1 << 16  # of input, in one run of whole numbers
_WHOLE_RUNS = 6
_UNIT = 2.0**-24  # in which values are counted


def zero_arrives(model: ir.Model, probes: Sequence[Mapping[str, Sequence[int]]] = ()) -> Callable[[Map], bool]:
    @functools.cache
    def by_design() -> set[str] | None:
        names = [str(value.name) for node in model.graph if op_of(node) == "Sign" for value in activations(node)]
        try:
            runner = SourceRunner(model, names)
            return set(_reached(runner, next(runner.probed(probes)), names))
        except BnnrtError:
            return None

    def arrives(sign: Map) -> bool:
        found = by_design()  # where that cannot be told, keeping the zero is never wrong
        return found is None or any(value.name in found for value in activations(sign.node))

    return arrives


def _reached(runner: SourceRunner, inputs: list[TensorInfo], names: list[str]) -> Iterator[str]:
    noise = generated(inputs, runner.fixed_batch or 2, "normal")
    black, seen = runner.run({name: np.zeros_like(array) for name, array in noise.items()}), runner.run(noise)
    yield from (name for name in names if not black[name].all() or _often_zero(seen[name]))

    elements = sum(math.prod(size or 1 for size in info.shape[1:]) for info in inputs)
    rows = runner.fixed_batch or int(np.clip(_WHOLE_ELEMENTS // elements, 2, 32))
    pixels = np.random.default_rng(0).integers
    given = generated(inputs, rows, "normal")
    seen = runner.run(
        {k: pixels(0, 256, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for k, x in given.items()}
    )
    yield from (name for name in names if _often_zero(seen[name]))

    lattices: dict[str, _Lattice] = {}
    for seed in range(_WHOLE_RUNS):
        given = generated(inputs, rows, "normal", seed)
        seen = runner.run({name: np.rint(x * (1 + seed)) if x.dtype.kind == "f" else x for name, x in given.items()})
        for name in names:
            lattices.setdefault(name, _Lattice()).add(np.atleast_1d(seen[name]))
            if _often_zero(seen[name]):
                yield name
    yield from (name for name, lattice in lattices.items() if lattice.holds_zero())


def _often_zero(values: Array) -> bool:
    return bool((values == 0).mean() > (_HALF_CHANCE if values.dtype == np.float16 else _CHANCE))


class _Lattice:
    """For each element, a value that it has taken, and the largest spacing that leads from there to all the others."""

    first: Array | None = None

    def add(self, rows: Array) -> None:
        rows = np.nan_to_num(rows.reshape(len(rows), -1)[:, :: 1 + rows[0].size // _WHOLE_ELEMENTS])
        counts = (rows.astype(np.float64).clip(-(2**30), 2**30) / _UNIT).astype(np.int64)
        if self.first is None:
            self.first, self.spacing, self.grain = counts[0], np.zeros_like(counts[0]), np.ones(len(counts[0]))
        self.spacing = np.gcd(self.spacing, np.gcd.reduce(counts - self.first))
        self.grain = np.maximum(self.grain, np.spacing(np.abs(rows).max(0)).astype(np.float64) / _UNIT)

    def holds_zero(self) -> bool:
        """The closer a spacing is to the type's own, the more elements must have it."""
        assert self.first is not None
        coarseness = self.spacing / self.grain * (self.first % np.maximum(self.spacing, 1) == 0)
        return bool((coarseness >= 16).mean() > 0.01 or (coarseness >= 2).mean() > 0.5)
