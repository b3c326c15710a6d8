"""Sizes as expressions, and the programs that hold them. None of this needs a GPU."""

import ctypes
import itertools
import math
import operator
import random

import numpy as np
import pytest

from bnnrt.core import expressions
from bnnrt.core.errors import BnnrtError
from bnnrt.core.expressions import Table, axis, evaluate
from bnnrt.core.layers import ceil_div
from bnnrt.core.library import check, library
from bnnrt.plugins.specialiser import nvrtc, sizing
from bnnrt.plugins.specialiser.program import Program, Space
from bnnrt.plugins.specialiser.target import Target
from support.general_runs import BLOCKS, EXACT, FP16, LONG_ATTENTION, RUNS, STEMS, any_size, general_assembly
from support.gpu_harness import assembled, general, inputs_of, opened
from support.layer_cases import F16
from support.runs import shortcut_tower
from support.schedules import HOPPER

FUNCTIONS = [operator.add, operator.sub, operator.mul, expressions.maximum, expressions.minimum, expressions.less]


def linked(assembly):
    """With each source for its cubin."""
    return assembly.link({HOPPER: {source: source.encode() for source in assembly.sources(HOPPER)}})


def shapes_of(calls):
    return [port.shape for port in inputs_of(calls).values()]


def running(program, batch):
    (code,) = program.targets
    return [(code.cubins[own.kernel].decode(), own) for own in code.launches if own.min_batch <= batch <= own.max_batch]


@pytest.mark.parametrize("seed", range(300))
def test_an_expression_keeps_its_value(seed):
    def drawn(a, b):
        rng, sizes = random.Random(seed), [a, b]
        for _ in range(7):
            first, other = rng.choice(sizes[-3:]), rng.choice([*sizes, rng.randint(-9, 9)])
            divided = rng.choice([operator.floordiv, operator.floordiv, operator.mod, ceil_div])
            sizes.append(rng.choice([rng.choice(FUNCTIONS)(first, other), divided(first, rng.choice([1, 2, 3, 4, 6]))]))
        return [*sizes, sizes[-1] // a, expressions.gcd(sizes[-1], 64), expressions.equal(sizes[-1], sizes[-2])]

    table, sizes = Table(), drawn(axis(0, 0, 11), axis(0, 1, 6))
    fields = list(map(table.field, sizes))
    assert list(map(int, sizes)) == drawn(11, 6)
    for given in itertools.product((1, 2, 7, 96), repeat=2):
        assert list(map(evaluate(table.expressions, lambda _, at, given=given: given[at]), fields)) == drawn(*given)


def test_two_ways_to_one_size_meet():
    n = axis(0, 0, 224)
    assert ((n + 6 - 7) // 2 + 1 + 2 - 3) // 2 + 1 == ceil_div(n, 4)
    assert (4 * n + 8) % 4 == 0
    assert n * 6 // 4 == 3 * n // 2
    assert n // 2 != ceil_div(n, 2)
    assert n != 224
    with pytest.raises(TypeError, match="no order"):
        max(n, 1)


@pytest.mark.parametrize(
    "name", ["residual-max-padded", "whole-mean", "halo", "attention-2", *STEMS, *list(BLOCKS)[:6]]
)
def test_at_every_size_and_batch_each_result_is_written_once(name):
    program = linked(general_assembly(name, HOPPER))
    stored, rng, workspaces = Program.decode(program.encode()), np.random.default_rng(0), []
    for size in np.sort(rng.integers(1, 100, (12, 2)), axis=0).tolist():
        if not (calls := RUNS[name][0](*size)):
            continue
        sized = program.at(shapes_of(calls))
        assert sized == stored.at(shapes_of(calls))
        assert [own.shape for own in sized.outputs] == [port.shape for port in calls[-1].layer.results]
        workspaces.append(sized.workspace_per_sample)
        for start in {launch.min_batch for launch in sized.targets[0].launches}:
            for batch in {max(1, start - 1), start}:
                pointers = [own for _, launch in running(sized, batch) for own in launch.pointers]
                assert sorted(at for space, at in pointers if space is Space.OUTPUT) == [*range(len(sized.outputs))]
    assert len(workspaces) > 6
    assert workspaces == sorted(workspaces)


@pytest.mark.parametrize("name", ["norm", "softmax", "whole-mean", "halo", "conv-pooled", "attention-2", "stem"])
@pytest.mark.parametrize("size", [(9, 9), (70, 90), (600, 800)])
def test_the_library_opens_a_program_with_kernels_for_one_size(name, size):
    at_size, precision = RUNS[name]
    usual = general(any_size(name), HOPPER, precision, at_size(*size), specialise=True)
    calls = sizing.fixed(any_size(name), {key: port.shape for key, port in inputs_of(at_size(*size)).items()})
    fixed, usual = linked(assembled(calls, HOPPER, precision)), linked(usual)
    for program in (fixed, usual):
        words, executor = program.encode(), ctypes.c_void_p()
        check(library().bnnrt_open(words.ctypes.data, words.size, ctypes.byref(executor)))
        library().bnnrt_close(executor)
    sized = usual.at(shapes_of(calls))
    assert [source for source, _ in running(sized, 1)] == [source for source, _ in running(fixed, 1)] != []


def test_scores_count_towards_the_limit_only_where_they_are_stored():
    long = RUNS[LONG_ATTENTION][0](30_000, 30_000)
    fused = linked(general(any_size(LONG_ATTENTION), HOPPER, EXACT))
    assert fused.at(shapes_of(long)).workspace_per_sample == assembled(long, HOPPER, EXACT).workspace_per_sample == 0
    for refused in (
        lambda: assembled(long, HOPPER, EXACT, merge=False),
        lambda: linked(general(any_size(LONG_ATTENTION), HOPPER, EXACT, merge=False)).at(shapes_of(long)),
        lambda: fused.at(shapes_of(RUNS[LONG_ATTENTION][0](32_769, 32_768))),
    ):
        with pytest.raises(BnnrtError, match="over 1 GiB a sample"):
            refused()


def test_the_usual_size_runs_the_fixed_models_kernels():
    fixed = shortcut_tower(3, side=28)
    program = linked(general(opened(fixed), HOPPER, FP16, fixed, specialise=True))
    for batch in (1, 300):
        assert running(program.at(shapes_of(fixed)), batch) != []
        sources = (
            [source for source, _ in running(own, batch)]
            for own in (program.at(shapes_of(fixed)), linked(assembled(fixed, HOPPER, FP16)))
        )
        assert operator.eq(*sources)
        assert all(launch.sizes for _, launch in running(program.at(shapes_of(shortcut_tower(3, side=27))), batch))


@pytest.mark.parametrize(("side", "launches"), [(1, 1), (28, 1), (56, 1), (57, 3)])
def test_a_block_takes_twice_its_likely_width(side, launches):
    likely = shortcut_tower(3, F16, 28)
    program = linked(general(opened(likely), HOPPER, FP16, likely)).at(shapes_of(shortcut_tower(3, F16, side)))
    assert len(running(program, 10**6 // side**2)) == launches


def test_a_likely_size_grows_until_the_windows_fit():
    calls = any_size("direct-pooled")
    (call,) = sizing.general(calls, {0: (1, 2, 2)}).calls
    assert tuple(map(int, call.layer.inputs[0].extent)) == (8, 8)
    with pytest.raises(BnnrtError, match="too small for a window"):
        sizing.fixed(calls, {0: (1, 2, 2)})


@pytest.mark.parametrize(
    ("name", "shapes", "cause"),
    [
        ("direct-pooled", [(1, 1, 5, 9)], "too small for a window of the DirectConv"),
        ("direct-pooled", [(1, 1, 0, 9)], "too small for a window"),
        ("pad-reflect", [(1, 2, 9, 16)], "too small for a window"),
        ("residual", [(1, 4, 5, 2), (1, 4, 4, 64)], "operands of the BinaryConv .* differ in height or width"),
        ("gate-map", [(1, 4, 5, 1), (1, 2, 5, 1), (1, 4, 5, 21)], "gate of the BinaryConv .* differs"),
        ("direct-pooled", [(1, 81)], "too few axes"),
        ("direct-pooled", [(1, 1, 1 << 15, 1 << 15)], "over 1 GiB a sample"),
        ("direct-pooled", [(1, 1, 1 << 40, 1 << 40)], "past the (largest size|GPU kernels' limit)"),
        ("direct-pooled", [(1, 2, 9, 9)], "has 162 elements a sample, not 81"),
        ("direct-pooled", [(1 << 20, 1, 99, 99)], "past this model's limit of .* at this size"),
    ],
)
def test_the_library_refuses_a_size_before_any_launch(name, shapes, cause):
    program, executor = linked(general(any_size(name), HOPPER, EXACT)), ctypes.c_void_p()
    words, listed = program.encode(), np.array([size for shape in shapes for size in (len(shape), *shape)])
    check(library().bnnrt_open(words.ctypes.data, words.size, ctypes.byref(executor)))
    with pytest.raises(BnnrtError, match=cause):
        check(library().bnnrt_open_shaped(executor, listed.ctypes.data, ctypes.byref(ctypes.c_void_p())))
    with pytest.raises(BnnrtError, match="needs its inputs' shapes"):
        check(library().bnnrt_enqueue(executor, 1, None, None, None, None))
    library().bnnrt_close(executor)
    if "elements" not in cause and "model's limit" not in cause:
        with pytest.raises(BnnrtError, match=cause):
            program.at([shape[1:] for shape in shapes])


@pytest.mark.parametrize("name", ["block-1", "block-4", "stem-exact", "upsampling-0", "attention-2"])
def test_tensors_that_one_launch_touches_never_overlap(name):
    schedule = general(any_size(name), HOPPER, RUNS[name][1], merge=False).schedule
    for size in ((1, 1), (2, 90), (61, 3), (40, 40)):
        given = shapes_of(RUNS[name][0](*size) or RUNS[name][0](9, 9))

        def at(number, given=given):
            field = (table := Table()).field(number)
            return evaluate(table.expressions, lambda i, n: math.prod(given[i]) if n < 0 else given[i][n])(field)

        for call in schedule.calls:
            keys = dict.fromkeys((*call.operands, *call.results))
            if (
                call.layer.shortcut
                and len({schedule.tensors[key].home for key in (call.operands[-1], call.results[0])}) == 1
            ):
                del keys[call.operands[-1]]  # written in place
            tensors = (schedule.tensors[key] for key in keys)
            inside = [
                (at(own.home.position), at(own.layout.nbytes)) for own in tensors if own.home.space is Space.WORKSPACE
            ]
            ends = [(0, 0), *sorted(inside), (at(schedule.workspace_per_sample), 0)]
            assert all(start + size <= later for (start, size), (later, _) in itertools.pairwise(ends))


@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    "name", ["conv-pooled", "same-padding", "streamed", "halo", "stem-pixels", "block-12", "attention-0", "whole-mean"]
)
def test_general_kernels_compile(name, arch):
    """The one for the largest batches, or the block."""
    target = Target.parse(arch)
    source = general_assembly(name, target).sources(target)[0 if name in BLOCKS else -1]
    assert "Sizes<" in source
    assert nvrtc.compile_source(source, target)[1] == ""
