"""`--tune`: chooses each layer's tiles by timing the candidates on the GPU present."""

import contextlib
import hashlib
import math
from collections.abc import Sequence

from bnnrt.errors import BnnrtError
from bnnrt.files import cache_folder, replacing
from bnnrt.plugins.specialiser import kernels, nvrtc, tiles
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.problem import Problem
from bnnrt.plugins.specialiser.target import Target
from bnnrt.progress import track
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import time_program

_MARGIN = 0.98  # of the default's time, which a candidate must beat


class Tuner:
    """A `Chooser`. The winner at a batch serves from half that batch to twice it, and the defaults serve elsewhere."""

    def __init__(self, batches: Sequence[int], targets: Sequence[Target]) -> None:
        self._batches, self._gpu = sorted(set(batches)), cuda.gpu()
        if self._batches[0] < 1:
            raise BnnrtError(f"cannot tune for a batch of {self._batches[0]}")
        if all(target.sm != self._gpu.sm for target in targets):
            raise BnnrtError(f"--tune times kernels on the GPU present, so --arch must include sm_{self._gpu.sm}")

    def __call__(self, problem: Problem, target: Target) -> tiles.Choices:
        defaults = tiles.choose(problem, target)
        if target.sm != self._gpu.sm:
            return defaults
        winners = {batch: self._best(problem, target, batch, tiles.at(defaults, batch)) for batch in self._batches}

        def tile_at(batch: int) -> tiles.Tile:
            nearest = min(winners, key=lambda tuned: abs(math.log(tuned / batch)))
            return winners[nearest] if nearest // 2 < batch <= 2 * nearest else tiles.at(defaults, batch)

        between = (math.isqrt(low * high) + 1 for low, high in zip(self._batches, self._batches[1:], strict=False))
        edges = (edge for batch in winners for edge in (batch // 2 + 1, 2 * batch + 1))
        choices: tiles.Choices = []
        for start in sorted({*(start for start, _ in defaults), *between, *edges}):
            if not choices or choices[-1][1] != tile_at(start):
                choices.append((start, tile_at(start)))
        return choices

    def _best(self, problem: Problem, target: Target, batch: int, default: tiles.Tile) -> tiles.Tile:
        candidates = list(dict.fromkeys([default, *tiles.candidates(problem, target, batch)]))
        sources = [kernels.product(problem, target, tile).source for tile in candidates]
        key = f"{self._gpu.name} {batch} {nvrtc.toolchain()} {sources}"
        path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.choice"
        with contextlib.suppress(OSError, ValueError, IndexError):
            return candidates[int(path.read_text())]

        nvrtc.cubins(sources, target)  # side by side
        times = []
        for tile in track(candidates, f"Tuning a {problem.layer.op} for batch {batch}", len(candidates)):
            program, constants = assemble_alone(problem.layer, target, problem.precision, tile)
            times.append(
                time_program(program, constants, min(batch, program.max_batch)) * (_MARGIN if tile == default else 1)
            )
        best = times.index(min(times))
        with replacing(path) as draft:
            draft.write_text(str(best))
        return candidates[best]
