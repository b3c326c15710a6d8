"""Every kernel and tile against the reference, in dirty memory."""

from dataclasses import replace

import numpy as np
import pytest
from layer_cases import CASES, F32, SAME, assert_same, direct, model_of, operands_of, planar

from bnnrt.compiler import add_gpu_code, program_of
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser import tiles
from bnnrt.plugins.specialiser.problem import Problem
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import Executor

pytestmark = pytest.mark.gpu

GUARD = 4096  # bytes after each result, which no kernel may touch


def here(wgmma=True):
    return Target.parse(f"sm_{cuda.gpu().sm}", wgmma)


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


def check(layer, launch, batches):
    operands = operands_of(layer, max(batches))
    expected = reference.run(layer, operands)
    for batch in batches:
        assert_same(launch([operand[:batch] for operand in operands]), [result[:batch] for result in expected])


@pytest.mark.parametrize("name", CASES)
def test_default_configuration(name):
    check(CASES[name], launcher(CASES[name], here()), (1, 3, 67))


@pytest.mark.parametrize("wgmma", [True, False], ids=["wgmma", "mma.sync"])
@pytest.mark.parametrize("name", [name for name, layer in CASES.items() if layer.weights is not None])
def test_every_tile(name, wgmma):
    layer, target = CASES[name], here(wgmma)
    if wgmma and not target.wgmma:
        pytest.skip("this GPU has no wgmma")
    problem = Problem(layer, Precision.EXACT)
    for tile in [tiles.split(problem), *(tiles.resident(problem, target, n) for n in tiles.widths(problem, target))]:
        check(layer, launcher(layer, target, tile=tile), (1, 131))


@pytest.mark.parametrize("wgmma", [True, False], ids=["wgmma", "mma.sync"])
@pytest.mark.parametrize("name", ["fc-odd", "conv-33-channels", "conv-pooled-odd", "residual", "direct"])
def test_teams_that_walk_many_tiles(name, wgmma):
    layer = CASES[name]
    check(layer, launcher(layer, here(wgmma)), (70001 if name == "fc-odd" else 2503,))


@pytest.mark.parametrize("wgmma", [True, False], ids=["wgmma", "mma.sync"])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("direct")])
def test_half_precision_is_exact_on_what_half_holds(name, wgmma):
    check(CASES[name], launcher(CASES[name], here(wgmma), Precision.FP16), (2, 300))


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
