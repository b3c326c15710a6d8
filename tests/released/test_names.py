"""Every module of a release still imports, with its functions, classes, members and constants."""

import importlib
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from bnnrt.core.layers import Encoding, Port
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.released import MOVES
from support import ROOT
from support.gpu_harness import assembled, in_a_row
from support.layer_cases import CASES, F16, planar, square
from support.runs import downsampling, perceptron, pooled_stem

RELEASED = [
    pytest.param(module, names.split(), id=f"{path.stem}-{module}")
    for path in sorted((ROOT / "tests/fixtures").glob("release-*.json"))
    for module, names in json.loads(path.read_bytes()).items()
]
HOPPER = Target.parse("sm_90")


def old(name):
    return importlib.import_module(f"bnnrt.plugins.specialiser.{name}")


@pytest.mark.parametrize(("module", "names"), RELEASED)
def test_a_released_module_has_all_its_names(module, names):
    loaded = importlib.import_module(module)
    for name, _, member in (name.partition(".") for name in names):
        found = getattr(loaded, name)
        fields = {field for base in getattr(found, "__mro__", ()) for field in vars(base).get("__annotations__", ())}
        assert not member or hasattr(found, member) or member in fields, f"{name}.{member}"


@pytest.mark.parametrize("path", MOVES["modules"])
def test_an_old_path_is_the_new_module(path):
    module = importlib.import_module(path)
    assert module is sys.modules[MOVES["modules"][path]]
    assert module.__spec__.name == MOVES["modules"][path]


@pytest.mark.parametrize(
    "program",
    [
        "from bnnrt.layers import Port",
        "import bnnrt.layers; bnnrt.layers.Port",
        "import bnnrt; bnnrt.layers.Port, bnnrt.converters.read.read",
        "from bnnrt.plugins.specialiser import tiles; tiles.Resident",
        "from bnnrt.benchmark import *; benchmark, measure",
    ],
)
def test_an_old_path_as_a_programs_first_import(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_was_pickled_under_an_old_path_opens():
    port = Port(Encoding.SIGNS, 3)
    assert pickle.loads(pickle.dumps(port, 0).replace(b"bnnrt.core.layers", b"bnnrt.layers")) == port


def test_the_package_uses_no_old_path():
    imports = "import pkgutil, sys, bnnrt.cli, bnnrt.released.adapters; "
    check = "assert not sys.modules.keys() & bnnrt.released.MOVES['modules'].keys()"
    subprocess.run([sys.executable, "-c", imports + check], check=True)


@pytest.mark.parametrize(
    ("layers", "precision"),
    [
        (perceptron((70, 130, 9)), Precision.EXACT),
        (pooled_stem(planar(3, 21, 20), 40, square(7, 2, 3), square(3, 2, 1)), Precision.FP16),
    ],
)
def test_joints_are_the_schedules_groups(layers, precision):
    calls = in_a_row(layers)
    assert list(old("joints").runs(calls, precision, lambda _: True)) == [range(len(layers))]
    assembly = assembled(calls, HOPPER, precision)
    joint = old("joints").joined([call.layer for call in assembly.schedule.calls], HOPPER, precision)
    assert joint.source in assembly.sources(HOPPER)


@pytest.mark.parametrize("apart", [False, True])
def test_compacted_layers_show_their_pooled_results(apart):
    calls = old("compaction").compacted(downsampling(F16, old("problem").Reduce.MEAN, apart), ["y", "z"])
    assert [call.layer.results[0].pixels for call in calls] == [15, 15]


def test_a_tile_under_its_old_names():
    problem = old("problem").Problem(CASES["fc-streamed"], Precision.EXACT)
    tile = old("tiles").split(problem)
    assert isinstance(tile, old("tiles").Split)
    assert (tile.stage_steps, problem.steps) == (tile.stage_slices, problem.slices)
    assert replace(tile, stage_steps=7) == old("tiles").Split(tile.warps, stage_steps=7) == type(tile)(tile.warps, 7)
    assert old("kernels").product(problem, HOPPER, tile) == tile.kernel(problem, HOPPER)
    assert old("kernels").product_constants(problem, HOPPER)["channels"] == problem.layer.channels
