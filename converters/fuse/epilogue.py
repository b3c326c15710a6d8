"""An epilogue as it grows. Scales and shifts in a row become one of each."""

import numpy as np

from bnnrt.converters.trace.tensors import Steps
from bnnrt.core.layers import Array, Step


class Epilogue:
    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._steps: list[tuple[Step, Array]] = []
        self._scale, self._shift = np.ones(channels), np.zeros(channels)

    def extend(self, steps: Steps) -> None:
        for step, row in steps:
            if step is Step.SCALE:
                self._scale, self._shift = self._scale * row, self._shift * row
            elif step is Step.SHIFT:
                self._shift = self._shift + row
            else:
                self.add(step, None if step.is_curve else np.broadcast_to(row, (1, self._channels)))

    def add(self, step: Step, rows: Array | None = None) -> None:
        self._flush()
        self._steps.append((step, np.zeros((0, self._channels)) if rows is None else rows))

    def finish(self, stores: bool) -> tuple[tuple[Step, ...], Array]:
        """The steps and their table. If the last value is not stored, nothing after the sign matters."""
        self._flush()
        while not stores and self._steps[-1][0] is not Step.SIGN:
            self._steps.pop()
        table = np.concatenate([np.zeros((0, self._channels)), *(rows for _, rows in self._steps)])
        return tuple(step for step, _ in self._steps), table.astype(np.float32)

    def _flush(self) -> None:
        for step, row, neutral in ((Step.SCALE, self._scale, 1), (Step.SHIFT, self._shift, 0)):
            if (row != neutral).any():
                self._steps.append((step, row[None]))
        self._scale, self._shift = np.ones(self._channels), np.zeros(self._channels)
