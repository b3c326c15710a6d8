"""The benchmark's part for sizes that vary: each network fixed at one size, beside the same weights at any size."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import figures
import numpy as np
from figures import Row

import bnnrt
from bnnrt.converters.graph.write import serialise, write
from bnnrt.core.ranges import Shapes
from bnnrt.models import zoo
from bnnrt.tools.benchmark import feeds_for, measure

SECONDS = 0.1
UPSCALER = "sr-x2"


class Case(NamedTuple):
    network: str
    sizes: dict[str, int]  # by axis
    batches: tuple[int, ...]
    as_usual: bool = False  # whether it is also timed with this as its usual size

    @property
    def label(self) -> str:
        return f"{self.network} {'×'.join(map(str, self.sizes.values()))}"

    def variants(self) -> dict[str, tuple[str, Shapes]]:
        """Each one's file, and the shapes that it is converted with."""
        found: dict[str, tuple[str, Shapes]] = {"fixed": (self.label, self.sizes), "varying": (self.network, {})}
        ranges = {axis: (size // 7, size, 4 * size) for axis, size in self.sizes.items()}
        return found | {"usual": (f"{self.label} usual", ranges)} if self.as_usual else found


CASES = (
    Case("birealnet18", {"height": 224, "width": 224}, (256, 1), as_usual=True),
    Case("birealnet18", {"height": 160, "width": 160}, (256,)),
    Case("birealnet18", {"height": 320, "width": 320}, (256,)),
    Case("bibert-base", {"length": 128}, (64, 1)),
    Case(UPSCALER, {"height": 1080, "width": 1920}, (1,)),
)


def sizes(root: Path, names: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Every variant must give the fixed model's bits. The super-resolution network is timed unless some are named."""
    wanted = {*names, UPSCALER} if set(names) == figures.BATCHES.keys() else set(names)
    cases, faults = [case for case in CASES if case.network in wanted], []
    files = {stem: (case.network, shapes) for case in cases for stem, shapes in case.variants().values()}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(prepare, root / f"{stem}.onnx", *how) for stem, how in files.items()]
        import peers  # while they work

        for future in futures:
            future.result()
    models = {stem: bnnrt.load(root / f"{stem}.onnx", "native") for stem in files}
    for case, batch in ((own, batch) for own in cases for batch in own.batches):
        variants = {variant: models[stem] for variant, (stem, _) in case.variants().items()}
        feeds = feeds_for(variants["fixed"], batch)
        row: Row = {"network": case.network, "size": list(case.sizes.values()), "batch": batch}
        row |= {variant: measure(model.timer(feeds), batch, SECONDS).median_us for variant, model in variants.items()}
        if case.network == UPSCALER:
            row["fp16 floor"] = peers.frame_floor(case.network, *case.sizes.values())
        fixed, *others = (next(iter(model.run_whole(feeds).values())) for model in variants.values())
        if differing := sum(np.count_nonzero(y != fixed) for y in others):
            faults.append(f"{differing:,} values differ from the fixed model's: {row}")
        else:
            yield f"{case.label} {batch}", row
    if faults:
        raise SystemExit("\n".join(faults))


def prepare(path: Path, network: str, shapes: Shapes) -> None:
    """A network of images is verified with its general kernels. The `networks` part verifies the fixed transformer."""
    source = serialise(zoo.network(network, varying=True))
    converted = bnnrt.convert(source, shapes=shapes, strict=True, verify=False).model
    write(compiled := bnnrt.compile(converted, precision="fp16"), path)
    if not shapes and network != "bibert-base" and (failures := bnnrt.verify(source, compiled).failures):
        raise SystemExit(f"{network}, varying: {failures[0]}")
