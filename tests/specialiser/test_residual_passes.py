"""The passes that residual networks need, each by itself. Nothing is compiled."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import Op, Port, Reduce, Slide, Step, Window
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.assemble import passes
from bnnrt.plugins.specialiser.kernels import MAX_INDEX
from bnnrt.plugins.specialiser.passes.blocks import fuse_blocks
from bnnrt.plugins.specialiser.passes.emit import emit
from bnnrt.plugins.specialiser.passes.forms import choose_forms
from bnnrt.plugins.specialiser.passes.halves import compute_in_halves, in_halves
from bnnrt.plugins.specialiser.passes.memory import place_memory
from bnnrt.plugins.specialiser.passes.shortcuts import store_shortcuts_pooled
from bnnrt.plugins.specialiser.passes.siblings import merge_siblings
from bnnrt.plugins.specialiser.passes.stems import normalise_stems
from bnnrt.plugins.specialiser.program import NULL, Space
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision
from support.gpu_harness import in_a_row
from support.layer_cases import (
    AFFINE,
    F16,
    F32,
    SAME,
    SIGNS,
    assert_same,
    conv,
    dense,
    direct,
    make,
    operands_of,
    square,
)
from support.runs import SPLIT_STEM, doubling, downsampling, residual_block, shortcut_tower
from support.schedules import HOPPER, TURING, after, computed, families, take_any_plan


@pytest.mark.parametrize(
    ("row", "size", "first"),
    [(0, 1e-3, Step.ROUND), (1, 20, Step.ROUND), (0, 1e-6, Step.AFFINE), (1, 5000, Step.AFFINE)],
)
def test_a_sum_is_scaled_as_a_half_unless_that_loses_its_scale_or_cancels(row, size, first):
    (call,) = shortcut_tower(1)
    call.layer.table[row, 7] = size
    halved = in_halves(call.layer)
    assert halved.steps == (first, *{Step.ROUND, Step.AFFINE} - {first}, Step.SHORTCUT, Step.SIGN)
    operands = operands_of(halved, 3)
    (got, _), (expected, _) = (reference.run(own, operands) for own in (halved, call.layer))
    np.testing.assert_allclose(got, expected, rtol=2**-9, atol=2**-9 * max(20, np.abs(operands[1]).max()))


def test_other_streams_keep_float32():
    for schedule in (after(shortcut_tower(1), precision=Precision.EXACT), after(shortcut_tower(1, F32))):
        assert compute_in_halves(schedule).calls == schedule.calls


@pytest.mark.parametrize(("step", "size"), [(Step.SHIFT, 1e5), (Step.SCALE, 1e5), (Step.SCALE, 1e-6)])
def test_a_parameter_that_no_half_can_hold_keeps_float32(step, size):
    layer = conv(Port(SIGNS, 32, 2, 2), 32, SAME, steps=(Step.SHORTCUT, step), values=F16)
    assert Step.ROUND in in_halves(layer).steps
    layer.table[0, 7] = size
    assert in_halves(layer) is layer


@pytest.mark.parametrize("steps", [(), AFFINE])
@pytest.mark.parametrize(("float_weights", "precision"), [(True, Precision.EXACT), (False, Precision.FP16)])
def test_a_normalised_stem_computes_the_same_with_a_positive_scale(float_weights, precision, steps):
    stem = direct(SPLIT_STEM[0].inputs[0], 40, square(7, 2, 3), float_weights=float_weights, steps=steps, values=F32)
    (call,) = normalise_stems(after(in_a_row([stem]), precision=precision)).calls
    assert (call.layer.table[:1] > 0).all()
    if float_weights:
        assert set(np.frexp(np.abs(call.layer.weights).max((1, 2, 3)))[1]) == {0}
    assert_same(reference.run(call.layer, operands_of(stem, 2)), reference.run(stem, operands_of(stem, 2)))


def test_only_a_split_stem_finds_its_samples_ranges():
    calls = in_a_row(SPLIT_STEM)
    ranges, stem = after(calls, *passes(), precision=Precision.EXACT).groups
    assert (ranges.family, stem.family, stem.domain_in) == ("range", "pooled_stem", ranges.domain_out)
    assert families(after(calls, *passes())) == [("pooled_stem", 2)]


@pytest.mark.parametrize(("stored", "precision"), [(F16, Precision.FP16), (F32, Precision.EXACT)])
def test_siblings_become_one_layer_with_the_same_bits(stored, precision):
    apart = after(doubling(stored, 3), compute_in_halves, precision=precision)
    merged = merge_siblings(apart)
    assert [call.layer.channels for call in merged.calls] == [120]
    assert merged.tensors.keys() == set("xsyz")
    assert_same(computed(merged.calls), computed(apart.calls))


def test_siblings_stay_apart_if_they_differ_or_one_is_read_elsewhere():
    first, second, joined = doubling(F32)
    for schedule in (
        after([first, second, joined], outputs=[0]),
        after([first, second._replace(operands=["x", 0]), joined]),
        after([first, second._replace(layer=replace(second.layer, pad_value=1)), joined]),
        after(doubling(F16), precision=Precision.EXACT),  # the wide layer would skip a rounding
    ):
        assert merge_siblings(schedule) == schedule


@pytest.mark.parametrize(
    ("count", "channels", "target", "expected"),
    [
        (1, 64, HOPPER, [("product", 1)]),
        (3, 64, HOPPER, [("block", 3)]),
        (9, 32, HOPPER, [("block", 4), ("block", 5)]),
        (2, 512, HOPPER, [("block", 2)]),
        (2, 512, TURING, [("product", 1)] * 2),
        (2, 1024, HOPPER, [("product", 1)] * 2),
    ],
)
def test_blocks_are_as_long_as_a_launch_and_a_cluster_s_shared_memory_allow(count, channels, target, expected):
    schedule = after(shortcut_tower(count, channels=channels), choose_forms, fuse_blocks, targets=[target])
    assert families(schedule) == expected


@pytest.mark.parametrize(
    ("extent", "size", "fused"),
    [((1, 1), 3, False), ((1, 2), 3, True), ((48000, 1), 3, True), ((1, 99), 15, True), ((1, 99), 17, False)],
)
def test_a_block_takes_neither_one_pixel_nor_more_padding_than_it_has_flags_for(extent, size, fused, monkeypatch):
    take_any_plan(monkeypatch)
    window = Window(*(Slide(size, 1, 1, size // 2, size // 2) if side == max(extent) else Slide(1) for side in extent))
    layer = conv(Port(SIGNS, 32, *extent), 32, window, steps=(Step.SHORTCUT, Step.SIGN), values=F32)
    calls = [call._replace(layer=layer) for call in shortcut_tower(2)]
    schedule = after([*calls, Call(dense(layer.bits, 8), ["bits2"], ["y"])], *passes())
    assert (schedule.groups[0].family == "block") == fused
    assert len(schedule.calls) == 3


@pytest.mark.parametrize(("side", "fused"), [(380, True), (390, False)])
def test_a_stream_waits_no_longer_than_a_turn(side, fused, monkeypatch):
    take_any_plan(monkeypatch)
    schedule = after(shortcut_tower(2, side=side, channels=32), choose_forms, fuse_blocks)
    assert (schedule.groups[0].family == "block") == fused


@pytest.mark.parametrize(("steps", "stored"), [((Step.ROUND, Step.SHORTCUT), F16), ((Step.SHORTCUT, Step.ROUND), F32)])
def test_a_mean_is_stored_as_halves_only_if_it_is_added_as_halves(steps, stored):
    writer, reader = downsampling(F16, Reduce.MEAN, apart=False)
    reader = reader._replace(layer=replace(reader.layer, steps=(*steps, Step.SIGN)))
    assert after([writer, reader], store_shortcuts_pooled).tensors["values"].layout.encoding is stored


def test_layers_that_pass_on_only_bits_are_no_block():
    schedule = after(in_a_row([conv(Port(SIGNS, 64, 12, 12), 64, SAME)] * 3), choose_forms)
    assert fuse_blocks(schedule) == schedule


@pytest.mark.parametrize(("target", "expected"), [(HOPPER, [("product", 1)] * 2), (TURING, [("block", 2)])])
def test_a_float_layer_that_stages_halos_joins_no_block(target, expected, monkeypatch):
    take_any_plan(monkeypatch)
    first = direct(Port(F16, 16, 28, 28), 64, SAME, float_weights=True, steps=(*AFFINE, Step.SIGN), values=F16)
    calls = [Call(first, ["x"], ["values0", "bits0"]), *shortcut_tower(1, side=28)]
    assert families(after(calls, *passes(), targets=[target])) == expected


def test_a_block_stores_only_what_is_read_outside():
    calls = shortcut_tower(3)
    calls.append(Call(make(Op.PACK_BITS, calls[0].layer.values), ["values1"], ["signs"]))
    schedule = after(calls, choose_forms, fuse_blocks, outputs=["bits3"])
    block = schedule.groups[0].calls
    assert schedule.boundary(block) == {"bits0", "values0", "values1", "bits3"}
    assert [own[3:] for own in schedule.block(block).members] == [(True, False), (False, False), (False, True)]


def test_large_images_take_the_block_at_every_batch_and_need_no_workspace():
    schedule = after(shortcut_tower(2, F32, side=112, channels=32), *passes(), precision=Precision.EXACT)
    assert (schedule.tensors["values1"].home, schedule.workspace_per_sample) == (NULL, 0)
    assert [(kernel.min_batch, kernel.max_batch) for kernel, _ in emit(schedule)[1][HOPPER]] == [(1, MAX_INDEX)]


def test_at_each_batch_either_the_block_runs_or_all_its_layers_do():
    _, launches = emit(after(shortcut_tower(2, channels=32), *passes(), targets=[TURING, HOPPER]))
    for planned in launches.values():
        start = planned[0][0].min_batch
        for batch in (1, start - 1, start, MAX_INDEX):
            running = [kernel for kernel, _ in planned if kernel.min_batch <= batch <= kernel.max_batch]
            assert ["RollingBlock" in kernel.source for kernel in running] == ([False] * 2 if batch < start else [True])


def test_a_stream_is_updated_in_place():
    schedule = after(shortcut_tower(4), choose_forms, place_memory)
    assert len({schedule.tensors[f"values{i}"].home for i in (1, 2, 3)}) == 1


def test_a_shortcut_that_is_read_later_is_not_written_over():
    calls = shortcut_tower(3)
    schedule = after([*calls[:2], calls[2]._replace(operands=["bits2", "values1"])], choose_forms, place_memory)
    assert schedule.tensors["values1"].home != schedule.tensors["values2"].home


def assert_no_tensor_is_written_over(schedule, fused):
    """Each byte of the workspace remembers its tensor. A fused launch may write before any of its reads."""
    owners = np.full(schedule.workspace_per_sample, None)

    def place(key):
        layout, (space, position), _ = schedule.tensors[key]
        return owners[position : position + layout.nbytes * (space is Space.WORKSPACE)]

    for group in (own for whole in schedule.groups for own in (() if fused else whole.fallback) or [whole]):
        made = {key for call in group.calls for key in call.results}
        reads = schedule.boundary(group.calls) - made
        shortcut = group.calls[0].operands[1:] if group.family == "product" else []
        assert all((place(key) == key).all() for key in reads)
        for key in made if len(group.calls) == 1 else made & schedule.boundary(group.calls):
            place(key)[:] = key
        assert all((place(key) == key).all() for key in reads - set(shortcut))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_no_tensor_is_written_over_before_its_last_reader(seed, fused):
    calls = residual_block(seed, F16)
    late = Call(make(Op.PACK_BITS, calls[0].layer.values), ["values0"], ["late"])
    schedule = after([*calls, late] if seed % 2 else calls, *passes(), outputs=calls[-1].results)
    assert_no_tensor_is_written_over(schedule, fused)


@pytest.mark.parametrize("fused", [False, True])
def test_a_block_s_separate_layers_use_the_place_of_its_operands(fused):
    schedule = after(shortcut_tower(14, channels=32), *passes())
    assert_no_tensor_is_written_over(schedule, fused)
    middle = schedule.groups[1].calls
    operands, inner = middle[0].operands, [key for call in middle[:-1] for key in call.results]
    assert {schedule.tensors[key].home for key in operands} & {schedule.tensors[key].home for key in inner}
