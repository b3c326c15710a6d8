"""Every kernel and tile against the reference, in dirty memory."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from layer_cases import CASES, F32, SAME, assert_same, direct, model_of, operands_of, planar

from bnnrt.compiler import add_gpu_code, program_of
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser import tiles
from bnnrt.plugins.specialiser.problem import Problem
from bnnrt.plugins.specialiser.target import Precision, Target, Unit
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import Executor

pytestmark = pytest.mark.gpu

GUARD = 4096  # bytes after each result, which no kernel may touch


def here(unit=None):
    best = Target.parse(f"sm_{cuda.gpu().sm}")
    if unit and unit.value < best.unit.value:
        pytest.skip(f"this GPU has no {unit.name.lower()} instructions")
    return replace(best, unit=unit or best.unit)


def every_kind_of_tile(problem, target):
    yield tiles.split(problem)
    if streamed := tiles.streamed(problem, target):
        yield from (streamed, replace(streamed, paired=False, slots=3))
    for index, columns in enumerate(tiles.widths(problem, target)):
        tile = replace(tiles.resident(problem, target, columns), slots=0, overlap=index == 1, lookahead=2 * index)
        staged = replace(tile, slots=2 + index, overlap=index == 0)
        fits = tiles.can_stage(problem, target) and staged.shared_bytes(problem) <= target.shared_bytes
        yield from [tile, staged] if fits and target.wgmma else [tile]


def launcher(layer, target, precision=Precision.EXACT, tile=None):
    model = model_of(layer)
    add_gpu_code(model, [target], precision, choose=(lambda *_: [(1, tile)]) if tile else tiles.choose)
    cuda.gpu().enter()
    node, stream = model.graph[0], cuda.Stream()
    executor = Executor(program_of(node), node.inputs[-1].const_value.numpy(), stream)

    def launch(operands):
        batch = len(operands[0])
        inputs = [cuda.Buffer(operand.nbytes) for operand in operands]
        outputs = [cuda.Buffer(batch * port.nbytes + GUARD) for port in layer.results]
        workspace = cuda.Buffer(executor.program.workspace_bytes(batch) + GUARD)
        for buffer, operand in zip(inputs, operands, strict=True):
            stream.upload(buffer, operand)
        for buffer in (*outputs, workspace):
            stream.fill(buffer, 0xA5)
        executor.enqueue(
            batch, [b.address for b in inputs], [b.address for b in outputs], workspace.address, stream.handle
        )
        *written, _ = dumps = [stream.download(b, (b.nbytes,), np.dtype(np.uint8)) for b in (*outputs, workspace)]
        assert all((dump[-GUARD:] == 0xA5).all() for dump in dumps)
        return [
            dump[:-GUARD].view(port.encoding.dtype).reshape(batch, *port.shape)
            for dump, port in zip(written, layer.results, strict=True)
        ]

    return launch


def check(layer, launchers, batches):
    operands = operands_of(layer, max(batches))
    expected = reference.run(layer, operands)
    for launch, batch in itertools.product(launchers, batches):
        assert_same(launch([operand[:batch] for operand in operands]), [result[:batch] for result in expected])


@pytest.mark.parametrize("name", CASES)
def test_default_configuration(name):
    check(CASES[name], [launcher(CASES[name], here())], (1, 3, 67))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", [name for name, layer in CASES.items() if layer.weights is not None])
def test_every_tile(name, unit):
    layer, target = CASES[name], here(unit)
    kinds = every_kind_of_tile(Problem(layer, Precision.EXACT), target)
    check(layer, [launcher(layer, target, tile=tile) for tile in kinds], (1, 131))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", ["fc", "fc-odd", "conv-128-channels", "conv-pooled", "residual", "direct"])
def test_teams_that_walk_many_tiles(name, unit):
    layer, target = CASES[name], here(unit)
    kinds = every_kind_of_tile(Problem(layer, Precision.EXACT), target)
    check(layer, [launcher(layer, target, tile=tile) for tile in kinds], (70001 if layer.op == "BinaryFC" else 2503,))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("direct")])
def test_half_precision_is_exact_on_what_half_holds(name, unit):
    check(CASES[name], [launcher(CASES[name], here(unit), Precision.FP16)], (2, 300))


@pytest.mark.parametrize("float_weights", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_exact_precision_keeps_float32_accuracy(float_weights, scale):
    rng = np.random.default_rng(0)
    layer = direct(planar(8, 9, 9), 64, SAME, steps=(), values=F32, float_weights=float_weights)
    if float_weights:
        layer = replace(layer, weights=rng.normal(size=layer.weights.shape).astype(np.float32))
    image = (rng.normal(size=(5, 8, 9, 9)) * scale).astype(np.float32)
    (got,), (expected,) = launcher(layer, here())([image]), reference.run(layer, [image])
    assert np.linalg.norm((got - expected) / scale) < 1e-6 * np.linalg.norm(expected / scale)
