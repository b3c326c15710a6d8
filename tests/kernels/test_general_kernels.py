"""General kernels, at seeded sizes from one pixel up, against the reference and against the specialised kernels."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import Op
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser import sizing
from bnnrt.plugins.specialiser.passes.halves import in_halves
from bnnrt.plugins.specialiser.target import Unit
from support.general_runs import (
    ATTENTION,
    BLOCKS,
    EXACT,
    FP16,
    LAYERS,
    LONG_ATTENTION,
    RUNS,
    STEMS,
    any_size,
    general_assembly,
)
from support.gpu_harness import assembled, assembly_launcher, general, here, inputs_of
from support.layer_cases import AFFINE, assert_same, tensors_for

pytestmark = pytest.mark.gpu

SAMPLES, MOST_BYTES = 3, 64 << 20
ON_EVERY_UNIT = ["conv-pooled", "conv-lopsided", "w2a2", "streamed", "stem", "block-0", "block-3", "attention-0"]


def sizes_for(name):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    sizes = [(1, 1), *rng.integers(1, [[5], [12], [40]], (3, 2)).tolist(), rng.integers(13, 40, 2).tolist()]
    if name in LAYERS:
        sizes += [rng.integers(40, 50, 2).tolist()]
    if name in STEMS or "stem" in name:
        sizes += [(16, 224), (24, 520), (9, 451)]
    if name in BLOCKS:
        sizes += [(1, 30), (3, 31), (7, 60), (5, 77)]
    return (
        sizes
        + [(64, 128), (130, 257)] * (name in ATTENTION)
        + [(8, 8), (16, 12), (33, 31), (32, 64)] * ("whole" in name)
    )


def rounds(calls):
    """Otherwise than the reference, even on the tests' small numbers. A uint8 image's shift joins its layer's own."""
    layers = [call.layer for call in calls]
    return any(
        own.op in (Op.ROW_NORM, Op.LINE_SOFTMAX) or (own.reads_uint8 and own.op.has_weights and own.steps[:2] == AFFINE)
        for own in layers
    )


def by_reference(calls, operands, precision):
    tensors = dict(zip(inputs_of(calls), operands, strict=True))
    for layer, reads, writes in calls:
        layer = in_halves(layer) if precision is FP16 else layer
        tensors |= zip(writes, reference.run(layer, [tensors[key] for key in reads]), strict=True)
    return [tensors[key] for key in calls[-1].results]


def by_specialised_kernels(calls, operands, target, precision):
    assembly = assembled(calls, target, precision, merge=False)
    needed = [own for own in assembly.launches[target] if own[0].min_batch <= SAMPLES <= own[0].max_batch]
    return assembly_launcher(replace(assembly, launches={target: needed}))(operands)


def batches_for(program):
    """One for each launch, as far as memory allows."""
    each = program.workspace_per_sample + sum(tensor.nbytes for tensor in program.inputs + program.outputs)
    starts = {launch.min_batch for launch in program.targets[0].launches}
    return {1, SAMPLES, *(start + 1 for start in starts if start * each < MOST_BYTES)}


def each_size(name):
    for size in sizes_for(name):
        if written := RUNS[name][0](*size):
            ports = inputs_of(written)
            calls = sizing.fixed(any_size(name), {key: port.shape for key, port in ports.items()})
            yield size, calls, tensors_for(ports.values(), SAMPLES)


@pytest.mark.parametrize(
    ("name", "unit"),
    [*((name, None) for name in RUNS), *((name, unit) for name in ON_EVERY_UNIT for unit in (Unit.WARP, Unit.TURING))],
)
def test_sizes_from_one_up(name, unit):
    target, precision = here(unit), RUNS[name][1]
    launch = assembly_launcher(general_assembly(name, target))
    for index, (size, calls, operands) in enumerate(reversed(list(each_size(name)))):
        if rounds(calls) or index == 0 or "whole" in name:  # on floats of any digits, which shows the sums' order too
            rng = np.random.default_rng(0)
            noisy = [x + rng.normal(size=x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for x in operands]
            assert_same(launch(noisy), by_specialised_kernels(calls, noisy, target, precision))
        expected = launch(operands) if rounds(calls) else by_reference(calls, operands, precision)
        for batch in batches_for(launch.program.at([x.shape[1:] for x in operands])):
            rows = np.arange(batch) % SAMPLES
            for got, wanted in zip(launch([x[rows] for x in operands]), expected, strict=True):
                if not np.array_equal(got, wanted[rows]):
                    np.testing.assert_array_equal(got, wanted[rows], f"{size} at batch {batch}", strict=True)


@pytest.mark.parametrize("name", ["residual-pooled-bits", "stem-exact", "attention-0"])
def test_the_usual_size_beside_the_others(name):
    at_size, precision = RUNS[name]
    launch = assembly_launcher(general(any_size(name), here(), precision, at_size(12, 20), specialise=True))
    for written in (at_size(12, 20), at_size(20, 12), at_size(13, 21), at_size(3, 4), at_size(12, 20)):
        ports = inputs_of(written)
        calls = sizing.fixed(any_size(name), {key: port.shape for key, port in ports.items()})
        operands = tensors_for(ports.values(), SAMPLES)
        assert_same(launch(operands), by_reference(calls, operands, precision))


def test_attention_whose_scores_would_be_too_large_to_store():
    shapes = (
        {key: own.shape for key, own in inputs_of(RUNS[LONG_ATTENTION][0](n, 30_000)).items()} for n in (50, 30_000)
    )
    few, many = (sizing.fixed(any_size(LONG_ATTENTION), own) for own in shapes)
    queries, *others = tensors_for(inputs_of(few).values(), SAMPLES)
    launch = assembly_launcher(general_assembly(LONG_ATTENTION, here()))
    expected = [
        np.concatenate([own] * 600, axis=-2) for own in by_specialised_kernels(few, [queries, *others], here(), EXACT)
    ]
    operands = [np.concatenate([queries] * 600, axis=-2), *others]
    assert_same(launch(operands), expected)
    assert_same(assembly_launcher(assembled(many, here(), EXACT))(operands), expected)


def test_a_norm_of_many_pixels():
    calls = RUNS["norm"][0](70, 90)
    operands = tensors_for(inputs_of(calls).values(), 1)
    got = assembly_launcher(assembled(calls, here(), EXACT))(operands)
    np.testing.assert_allclose(got[0], by_reference(calls, operands, EXACT)[0], rtol=1e-4, atol=1e-4)


def test_an_empty_batch():
    launch = assembly_launcher(general(any_size("direct-pooled"), here(), EXACT))
    assert launch([np.zeros((0, 1, 6, 6), np.float32)])[0].shape == (0, 1, 1, 1)
