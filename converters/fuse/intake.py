"""What a layer without weights reads. It looks past the nodes before its core that need no layer of their own."""

from collections.abc import Container
from typing import NamedTuple

from bnnrt.converters.recognise.steps import steps_of
from bnnrt.converters.trace.tensors import Bordered, Map, Pick, Pool, Steps, Tensor, Upsampled
from bnnrt.core.layers import Reduce, Step


class Intake(NamedTuple):
    sources: list[Tensor]
    picks: tuple[int, ...] = ()
    steps: Steps | None = None  # that follow its pool, though the source has them before it


def intake_of(core: Tensor, ours: Container[Tensor]) -> Intake:
    image = core.inputs[0] if isinstance(core, Pool | Bordered) and core.inputs[0] in ours else core
    if isinstance(image, Pick):
        return Intake(image.inputs, () if image.takes_all else image.picks)
    if isinstance(core, Pool) and isinstance(image, Map) and _may_come_first(core, image):
        return Intake(image.sources, steps=steps_of(image))
    return Intake(core.sources, core.picks if isinstance(core, Upsampled) else ())


def _may_come_first(pool: Pool, image: Map) -> bool:
    """Whether it is the mean of a scaled and shifted image, which something else needs as it was."""
    kinds = {step for step, _ in steps_of(image) or ()}
    mean = pool.reduce is not Reduce.MAX and pool.extent[1:] == (1, 1) and not pool.window.padded
    return mean and bool(kinds) and kinds <= {Step.SCALE, Step.SHIFT} and len(image.sources[0].consumers) > 1
