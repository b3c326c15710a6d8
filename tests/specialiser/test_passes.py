"""Each of the specialiser's passes by itself, on a few layers. Nothing is compiled."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from bnnrt import BnnrtError
from bnnrt.core.layers import UNIT_WINDOW, Form, Op, Port, Reduce, Step
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.assemble import assemble_alone, passes
from bnnrt.plugins.specialiser.kernels import MAX_INDEX, Buffers
from bnnrt.plugins.specialiser.kernels.resident_conv import ResidentTile
from bnnrt.plugins.specialiser.kernels.split_conv import SplitTile
from bnnrt.plugins.specialiser.kernels.streamed_conv import StreamedTile
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.passes.chains import chain_small_layers
from bnnrt.plugins.specialiser.passes.emit import emit
from bnnrt.plugins.specialiser.passes.forms import choose_forms
from bnnrt.plugins.specialiser.passes.memory import place_memory
from bnnrt.plugins.specialiser.passes.pools import fuse_pools
from bnnrt.plugins.specialiser.passes.shortcuts import store_shortcuts_pooled
from bnnrt.plugins.specialiser.passes.towers import fuse_transforms
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.program import NULL, Pointer, Space
from bnnrt.plugins.specialiser.schedule import Call, scratch
from bnnrt.plugins.specialiser.target import Precision, Target
from support.gpu_harness import assembled, in_a_row
from support.layer_cases import CASES, F16, F32, SAME, SIGNS, conv, dense, make, planar, square
from support.runs import doubling, downsampling, perceptron, pooled_stem, shortcut_tower, winograd
from support.schedules import HOPPER, TURING, after, families

STEM = pooled_stem(planar(3, 21, 20), 40, square(7, 2, 3), square(3, 2, 1))


def tower(count, channels=32, window=SAME):
    layers = [winograd(Form.F4X4, Port(F16, 32, 8, 8), channels, values=F16)]
    while len(layers) < count:
        layers.append(winograd(Form.F4X4, layers[-1].values, channels, window, values=F16))
    return in_a_row(layers)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conv-pooled", ["product"]),
        ("conv-overlapping-pool", ["product", "pool_bits"]),
        ("pack-pooled", ["weightless", "pool_bits"]),
        ("softmax", ["weightless"]),
        ("winograd", ["winograd"]),
    ],
)
def test_a_layer_takes_a_second_launch_only_for_a_pool_that_its_kernel_lacks(name, expected):
    (call,) = in_a_row([CASES[name]])
    schedule = after([call], choose_forms)
    assert [group.family for group in schedule.groups] == expected
    assert (scratch(call, "unpooled") in schedule.tensors) == ("pool_bits" in expected)


@pytest.mark.parametrize(("precision", "size"), [(Precision.FP16, 2), (Precision.EXACT, 4)])
def test_f4x4_takes_three_launches_through_the_domain(precision, size):
    schedule = after(tower(1, channels=40), choose_forms, precision=precision)
    entering, multiplying, leaving = schedule.groups
    assert families(schedule) == [("transform", 1), ("multiply", 1), ("transform", 1)]
    assert (entering.domain_in, leaving.domain_out) == (None, None)
    assert (entering.domain_out, leaving.domain_in) == (multiplying.domain_in, multiplying.domain_out)
    sizes = [schedule.tensors[group.domain_out].layout.nbytes for group in (entering, multiplying)]
    assert sizes == [4 * 36 * 32 * size, 4 * 36 * 64 * size]  # tiles, points, and channels in whole groups


def test_a_layer_past_the_kernels_limits_is_refused():
    layer = make(Op.PACK_BITS, Port(F32, 1, 1 << 14, (1 << 14) + 1))
    with pytest.raises(BnnrtError, match="over 1 GiB a sample"):
        after(in_a_row([layer]), choose_forms)


@pytest.mark.parametrize(("reduce", "stored"), [(Reduce.MAX, F16), (Reduce.MEAN, F32)])
def test_a_shortcuts_pool_moves_to_the_producer(reduce, stored):
    schedule = after(downsampling(F16, reduce, apart=False), store_shortcuts_pooled)
    writer, reader = schedule.calls
    assert schedule.problem(writer).pooled == (Port(stored, 40, 3, 5), reduce)
    assert reader.layer.shortcut == (Port(stored, 40, 3, 5), 8, 80, UNIT_WINDOW, Reduce.MAX)


def test_a_pool_layer_moves_to_the_producer():
    schedule = after(downsampling(F16, Reduce.MEAN, apart=True), store_shortcuts_pooled)
    writer, _ = schedule.calls
    assert writer.results == ["pooled", "bits"]
    assert schedule.problem(writer).pooled == (Port(F16, 40, 3, 5), Reduce.MEAN)
    assert "values" not in schedule.tensors


@pytest.mark.parametrize("apart", [False, True])
def test_an_image_that_is_read_whole_too_is_stored_whole(apart):
    calls = downsampling(F16, Reduce.MAX, apart)
    packed = Call(make(Op.PACK_BITS, calls[0].layer.values), ["values"], ["signs"])
    for schedule in (after(calls, outputs=["values"]), after([*calls, packed])):
        assert store_shortcuts_pooled(schedule) == schedule


def test_a_stem_takes_its_pool_and_stores_nothing_between():
    schedule = after(in_a_row(STEM), choose_forms, fuse_pools)
    assert families(schedule) == [("pooled_stem", 2)]
    assert schedule.tensors[1].home == NULL


@pytest.mark.parametrize(
    ("pool", "options"),
    [
        (STEM[1], {"outputs": [1]}),
        (replace(STEM[1], reduce=Reduce.MEAN), {}),
        (make(Op.POINTWISE, STEM[0].values, window=square(3, 1, 1), values=F16), {}),
    ],
)
def test_any_other_pool_stays_apart(pool, options):
    schedule = after(in_a_row([STEM[0], pool]), choose_forms, **options)
    assert fuse_pools(schedule) == schedule


def test_a_tower_stays_in_the_domain_and_stores_only_what_is_read_outside():
    schedule = after(tower(3), choose_forms, fuse_transforms, outputs=[2])
    assert families(schedule) == [("transform", 1), *[("multiply", 1), ("transform", 2)] * 2, *families(schedule)[-2:]]
    assert [group.domain_out for group in schedule.groups[:-1]] == [group.domain_in for group in schedule.groups[1:]]
    assert [schedule.tensors[key].home.space for key in (1, 2)] == [Space.NULL, Space.OUTPUT]


def test_a_layer_that_reads_past_a_patch_or_another_image_enters_the_domain_itself():
    side_by_side = [call._replace(operands=[0]) for call in tower(2)]
    for calls in (tower(2, window=square(3, pad=3)), side_by_side):
        schedule = after(calls, choose_forms)
        assert fuse_transforms(schedule) == schedule


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        ([64] * 8, [("chain", 8)]),
        ([64] * 9, [("chain", 8), ("product", 1)]),
        ([64] * 10, [("chain", 8), ("chain", 2)]),
        ([64, 64, 2049, 64, 64, 10], [("chain", 2), ("product", 1), ("product", 1), ("chain", 2)]),
    ],
)
def test_small_layers_are_chained_eight_at_a_time(widths, expected):
    schedule = after(in_a_row(perceptron(widths)), choose_forms, chain_small_layers)
    assert families(schedule) == expected
    assert [link.calls[0].results for link in schedule.groups[0].fallback] == [[i + 1] for i in range(expected[0][1])]


def test_the_chooser_is_asked_for_each_product_and_target():
    def choose(problem, target):
        return [(1, SplitTile(problem.layer.channels, target.sm))]

    schedule = after(in_a_row(perceptron((64, 3, 5))), choose_forms, chain_small_layers, targets=[TURING, HOPPER])
    (chain,) = tiles.choose_tiles(schedule, choose).groups
    expected = [{TURING: [(1, SplitTile(width, 75))], HOPPER: [(1, SplitTile(width, 90))]} for width in (3, 5)]
    assert [link.tiles for link in chain.fallback] == [{}, *expected]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # 264 blocks of 16 rows by 32 columns, then 132 of 64 by 128, then 264 of 64 by 256
        ("fc", [(1, SplitTile, 0), (528, ResidentTile, 32), (4224, ResidentTile, 128), (16896, ResidentTile, 256)]),
        # 66 blocks of 128 rows by 128 columns, then 264 of 256 by 128
        (
            "fc-past-16-bit-sums",
            [(1, SplitTile, 0), (1408, SplitTile, 0), (8448, StreamedTile, 64), (67584, StreamedTile, 128)],
        ),
        ("residual-half", [(1, SplitTile, 0), (24, ResidentTile, 32), (79, ResidentTile, 64)]),
        ("direct", [(1, ResidentTile, 32), (59, ResidentTile, 64), (118, ResidentTile, 128)]),
        ("direct-fc-deep", [(1, SplitTile, 0)]),
    ],
)
def test_a_wider_tile_takes_over_once_its_blocks_fill_the_gpu(name, expected):
    layer = CASES[name]
    call = Call(layer, range(len(layer.operands)), range(-len(layer.results), 0))
    (group,) = tiles.choose_tiles(after([call], choose_forms, precision=Precision.EXACT), tiles.choose).groups
    assert [(start, type(tile), getattr(tile, "columns", 0)) for start, tile in group.tiles[HOPPER]] == expected


@pytest.mark.parametrize("arch", ["sm_75", "sm_87", "sm_90"])
def test_every_batch_has_one_tile(arch):
    wide = [conv(Port(SIGNS, depth, side, side), 512, SAME) for depth in (64, 256, 2048) for side in (2, 56)]
    for layer in (*wide, *(layer for layer in CASES.values() if layer.op.has_weights and not layer.form)):
        starts = [start for start, _ in tiles.choose(Problem(layer, Precision.EXACT), Target.parse(arch))]
        assert starts == sorted({1, *starts})


def test_a_tile_that_would_start_too_early_takes_the_place_of_the_one_before():
    assert tiles._rising([(1, "a"), (9, "b"), (4, "c"), (20, "c")]) == [(1, "a"), (9, "c")]


def spans(schedule, keys):
    tensors = [schedule.tensors[key] for key in keys]
    return [
        range(own.home.position, own.home.position + own.layout.nbytes)
        for own in tensors
        if own.home.space is Space.WORKSPACE
    ]


@pytest.mark.parametrize(
    "calls",
    [
        in_a_row(perceptron([256] * 6)),
        in_a_row([conv(Port(SIGNS, 64, 9, 9), 64, SAME, pool=square(3, 1, 1))] * 4),
        downsampling(F32, Reduce.MAX, apart=True),
        tower(3, channels=40, window=square(3, pad=2)),
    ],
)
def test_no_launch_has_two_tensors_in_one_place(calls):
    schedule = after(calls, choose_forms, fuse_transforms, chain_small_layers, place_memory)
    for group in schedule.groups:
        keys = {key for call in group.calls for key in (*call.operands, *call.results, scratch(call, "unpooled"))}
        keys |= {group.domain_out} if group.family == "multiply" else {group.domain_in, group.domain_out}
        own = spans(schedule, keys & schedule.tensors.keys())
        assert all(a.stop <= b.start or b.stop <= a.start for a, b in combinations(own, 2))
    assert schedule.workspace_per_sample - max(span.stop for span in spans(schedule, schedule.tensors)) in range(16)


def test_a_tensors_place_is_used_again_after_its_last_reader():
    schedule = after(in_a_row([dense(Port(SIGNS, 256), 256)] * 6), choose_forms, place_memory)
    assert [schedule.tensors[key].home.position for key in range(1, 6)] == [0, 32, 0, 32, 0]
    assert schedule.workspace_per_sample == 64


def test_a_tower_of_one_width_works_in_place():
    schedule = after(tower(3), choose_forms, fuse_transforms, place_memory)
    assert schedule.workspace_per_sample == 4 * 36 * 32 * 2


def test_at_each_batch_either_the_chain_runs_or_all_its_layers_do():
    schedule = after(in_a_row(perceptron((64, 96, 10))), *passes(), targets=[TURING, HOPPER])
    _, launches = emit(schedule)
    for batch in (1, 47, 48, 512, 513, MAX_INDEX):
        for target, planned in launches.items():
            running = [kernel for kernel, _ in planned if kernel.min_batch <= batch <= kernel.max_batch]
            chained = target is HOPPER and 48 <= batch <= 512
            assert ["SplitChain" in kernel.source for kernel in running] == ([True] if chained else [False] * 3)


def test_a_launch_points_at_its_own_tensors_and_constants():
    layer = CASES["residual-pooled-bits"]
    schedule = after([Call(layer, ["x", "shortcut"], ["values", "bits"])], *passes(), targets=[TURING, HOPPER])
    constants, launches = emit(schedule)
    problem, unpooled = schedule.problem(schedule.calls[0]), Pointer(Space.WORKSPACE, 0)
    for target, planned in launches.items():
        product, pool = (Buffers(*pointers[:-1], pointers[-1:]) for _, pointers in (planned[0], planned[-1]))
        assert (*product.inputs, product.shortcut) == (Pointer(Space.INPUT, 0), Pointer(Space.INPUT, 1))
        assert (product.values, product.bits) == (Pointer(Space.OUTPUT, 0), unpooled)
        assert pool == Buffers(masks=product.masks, bits=Pointer(Space.OUTPUT, 1), inputs=(unpooled,))
        offsets = operands.offsets(problem, problem.math_on(target))
        arrays = operands.arranged_filters(problem), offsets, operands.table(layer), operands.masks(layer)
        for pointer, array in zip(product[:4], arrays, strict=True):
            np.testing.assert_array_equal(
                constants[pointer.position // 4 :][: array.size], array.view(np.int32).ravel()
            )


@pytest.mark.parametrize(
    "calls",
    [
        in_a_row(STEM),
        in_a_row(perceptron((64, 96, 10))),
        tower(2),
        downsampling(F16, Reduce.MAX, apart=True),
        shortcut_tower(2),
        doubling(F16),
    ],
)
def test_without_merging_nothing_is_fused(calls):
    assert any(group.why for group in after(calls, *passes()).groups)
    schedule = after(calls, *passes(merge=False))
    assert not any(group.why or len(group.calls) > 1 for group in schedule.groups)
    assert [call[1:] for call in schedule.calls] == [call[1:] for call in calls]


def test_the_tuner_times_the_kernel_that_a_merged_run_has(monkeypatch):
    monkeypatch.setattr(nvrtc, "cubins", lambda sources, _: {source: source.encode() for source in sources})
    merged = assembled(downsampling(F16, Reduce.MEAN, apart=False), HOPPER, Precision.EXACT)
    problem, (_, tile) = merged.schedule.problem(merged.schedule.calls[0]), merged.schedule.groups[0].tiles[HOPPER][0]
    program, _ = assemble_alone(problem.layer, HOPPER, Precision.EXACT, tile, problem.pooled)
    assert program.targets[0].cubins == (merged.sources(HOPPER)[0].encode(),)
    assert program.outputs[0].shape == (3, 5, 40)


def test_a_schedule_prints_what_was_fused_and_why():
    pool = make(Op.POINTWISE, STEM[0].values, window=square(3, 2, 1), steps=(Step.SIGN,))
    calls = [Call(STEM[0], ["x"], ["stem"]), Call(pool, ["stem"], ["bits"]), Call(dense(pool.bits, 9), ["bits"], ["y"])]
    assert str(after(calls, *passes(lambda *_: [(1, SplitTile(8, 1))]))).splitlines() == [
        "pooled_stem: DirectConv -> stem; Pointwise -> bits",
        "  fused: only the 3x3 max-pool reads the first layer's values",
        "  sm_90, from batch 1: StemTile(columns=64, teams=2, lines=3, blocks_per_sm=2, holds_filters=False)",
        "  sm_90, from batch 66: StemTile(columns=64, teams=2, lines=13, blocks_per_sm=2, holds_filters=False)",
        "product: BinaryFC -> y",
        "  sm_90, from batch 1: SplitTile(warps=8, stage_slices=1)",
        "tensor x: float32 3x21x20 planar, input 0",
        "tensor stem: float16 11x10x40, on chip",
        "tensor bits: signs 6x5x40, workspace 0",
        "tensor y: signs 1x1x9, output 0",
    ]
