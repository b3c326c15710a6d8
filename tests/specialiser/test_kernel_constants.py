"""What Python hands to CUDA: each dataclass against the concept of the same name."""

import dataclasses
import importlib
import pkgutil
import re

import pytest

from bnnrt.core.layers import Form, Port
from bnnrt.plugins.specialiser import kernels, nvrtc
from bnnrt.plugins.specialiser.kernels import resident_conv
from bnnrt.plugins.specialiser.kernels.rolling_block import RollingLayout
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision, Target
from support import ROOT
from support.gpu_harness import assembled, in_a_row
from support.layer_cases import CASES, F16, planar, square
from support.runs import SPLIT_STEM, perceptron, pooled_stem, shortcut_tower, winograd

FAMILIES = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
MODULES = kernels, *(importlib.import_module(family.name) for family in FAMILIES)
STRUCTS = {
    name: own
    for module in MODULES
    for name, own in vars(module).items()
    if dataclasses.is_dataclass(own)
    and own.__module__ == module.__name__
    and not issubclass(own, (kernels.Kernel, Problem, RollingLayout))
}
HEADERS = "".join(path.read_text("utf-8") for path in (ROOT / "plugins/cuda").rglob("*.cuh"))
CONCEPTS = dict(re.findall(r"^BNNRT_CONCEPT\((\w+),([^;]*);", HEADERS, re.MULTILINE))


def members(concept):
    inherited = (members(base) for base in re.findall(r"(\w+)<Its>", CONCEPTS[concept]))
    return set(re.findall(r"Its::(\w+)", CONCEPTS[concept])).union(*inherited)


@pytest.mark.parametrize("name", sorted(STRUCTS.keys() | CONCEPTS.keys()))
def test_a_dataclass_and_its_concept_name_the_same_members(name):
    assert {field.name for field in dataclasses.fields(STRUCTS[name])} == members(name)
    assert STRUCTS[name].__dataclass_params__.frozen


def test_each_template_argument_is_held_to_the_concept_of_its_struct():
    target, image = Target.parse("sm_90"), Port(F16, 32, 6, 6)
    runs = [
        [CASES[name]]
        for name in ("fc-past-16-bit-sums", "conv-overlapping-pool", "direct-11x11", "winograd", "softmax")
    ]
    runs += [perceptron((70, 9)), pooled_stem(planar(3, 21, 20), 40, square(7, 2, 3), square(3, 2, 1))]
    runs += [[winograd(Form.F4X4, image, 32, values=F16)]]
    runs = [(in_a_row(layers), Precision.FP16) for layers in runs]
    runs += [(in_a_row(SPLIT_STEM), Precision.EXACT), (shortcut_tower(2), Precision.FP16)]
    sources = [source for calls, precision in runs for source in assembled(calls, target, precision).sources(target)]
    templates = {name: own for own, name in re.findall(r"template <(BlockShape .*)>\n(?:class|struct) (\w+)", HEADERS)}
    for source in sources:
        (template,) = re.findall(r"(\w+)<Block, .*>::run", source)
        given = [
            set(re.findall(r"(\w+)(?:\[\])? = ", body))
            for body in re.findall(r"struct \w+ \{\n(.*?)\n\};", source, re.DOTALL)
        ]
        wanted = [members(concept) for concept in re.findall(r"(\w+)(?:\.\.\.)? \w+", templates[template])]
        if template == "SplitChain":  # its layers are of two kinds
            wanted[1:] = members("PointwiseLayer"), members("ProductLayer")
        if template == "RollingBlock":
            wanted.append(wanted[-1])
        assert given == wanted, template


@pytest.mark.parametrize(
    ("struct", "member"), [("Block", "unit"), ("Layer", "narrow"), ("Layer", "run"), ("Tile", "waves")]
)
def test_a_missing_member_is_named_before_the_kernel_is_instantiated(struct, member):
    problem, target = Problem(CASES["fc"], Precision.EXACT), Target(89)
    source = resident_conv.resident(problem, target, 32).kernel(problem, target).source
    with pytest.raises(RuntimeError) as caught:
        nvrtc.compile_source(re.sub(rf".* {member} = .*\n", "", source), target)
    (line,) = str(caught.value).splitlines()
    assert line.endswith(f'error: class "{struct}" has no member "{member}"')
