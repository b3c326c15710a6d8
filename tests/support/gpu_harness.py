"""Runs layers on the GPU in dirty memory, with a guard after everything that a kernel may write."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from bnnrt.compiler import program_of
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.plugins.specialiser.assemble import assemble, assemble_any_size
from bnnrt.plugins.specialiser.kernels import stem_conv
from bnnrt.plugins.specialiser.kernels.resident_conv import can_stage, resident, widths
from bnnrt.plugins.specialiser.kernels.split_conv import split
from bnnrt.plugins.specialiser.kernels.streamed_conv import streamed
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.program import TensorType
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision, Target
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import Executor, NativeModel
from support.random_layers import varying

GUARD = 4096


def here(unit=None):
    best = Target.parse(cuda.gpu().arch)
    if unit and unit.value < best.unit.value:
        pytest.skip(f"this GPU has no {unit.name.lower()} instructions")
    return replace(best, unit=unit or best.unit)


def tuners_tiles(problem, target):
    """The defaults and the candidates, at every batch."""
    defaults = tiles.choose(problem, target)
    return list(
        dict.fromkeys(own for start, tile in defaults for own in (tile, *tiles.candidates(problem, target, start)))
    )


def every_kind_of_tile(problem, target):
    if stem_conv.applies(problem):
        yield from tiles.candidates(problem, target, 1)
        return
    yield split(problem)
    yield from (tile for large in (False, True) if (tile := streamed(problem, target, large)))
    for index, columns in enumerate(widths(problem, target)):
        tile = resident(problem, target, columns)
        deep = problem.slices > tile.stage_slices
        tile = replace(tile, slots=0, overlap=deep and index == 1, lookahead=2 * index, stagger=index == 0)
        staged = replace(tile, slots=2 + index, overlap=deep and index == 0)
        fits = can_stage(problem, target) and staged.shared_bytes(problem) <= target.shared_bytes
        yield from [tile, staged] if fits and target.wgmma else [tile]


def launcher(layer, target, precision=Precision.EXACT, tile=None):
    reads, writes = range(len(layer.operands)), range(-len(layer.results), 0)
    choose = (lambda *_: [(1, tile)]) if tile else tiles.choose
    return run_launcher([Call(layer, reads, writes)], target, precision, choose)


def run_launcher(calls, target, precision=Precision.EXACT, choose=tiles.choose, merge=True):
    return assembly_launcher(assembled(calls, target, precision, choose, merge))


def in_a_row(layers):
    return [Call(layer, [i], [i + 1, "bits"][: len(layer.results)]) for i, layer in enumerate(layers)]


def inputs_of(calls):
    """The ports of the operands that no layer makes."""
    made = {key for call in calls for key in call.results}
    read = (pair for call in calls for pair in zip(call.operands, call.layer.operands, strict=True))
    return {key: port for key, port in read if key not in made}


def assembled(calls, target, precision, choose=tiles.choose, merge=True):
    """The last layer's results come out."""
    inputs, last = {key: TensorType.of(port) for key, port in inputs_of(calls).items()}, calls[-1]
    outputs = dict(zip(last.results, map(TensorType.of, last.layer.results), strict=True))
    return assemble(calls, inputs, outputs, [target], precision, choose, merge)


def opened(calls):
    return [call._replace(layer=varying(call.layer)) for call in calls]


def general(calls, target, precision, likely=None, specialise=False, merge=True):
    """`likely` are the same calls at one size."""
    shapes = {key: port.shape for key, port in inputs_of(likely or []).items()}
    return assemble_any_size(calls, calls[-1].results, [target], precision, shapes, specialise, merge=merge)


def assembly_launcher(assembly):
    cuda.gpu().enter()
    stream = cuda.Stream()
    executor = Executor(*assembly.compiled(), stream)

    def launch(operands):
        batch, program = len(operands[0]), executor.program.at([operand.shape[1:] for operand in operands])
        inputs = [cuda.Buffer(operand.nbytes) for operand in operands]
        outputs = [cuda.Buffer(batch * tensor.nbytes + GUARD) for tensor in program.outputs]
        workspace = cuda.Buffer(program.workspace_bytes(batch) + GUARD)
        for buffer, operand in zip(inputs, operands, strict=True):
            stream.upload(buffer.address, operand)
        for buffer in (*outputs, workspace):
            stream.fill(buffer, 0xFF)  # NaN, in either precision
        executor.step([operand.shape for operand in operands])(
            [b.address for b in inputs], [b.address for b in outputs], workspace.address, stream.handle
        )
        *written, _ = dumps = [
            stream.download(b.address, (b.nbytes,), np.dtype(np.uint8)) for b in (*outputs, workspace)
        ]
        assert all((dump[-GUARD:] == 0xFF).all() for dump in dumps)
        return [
            dump[:-GUARD].view(tensor.dtype).reshape(batch, *tensor.shape)
            for dump, tensor in zip(written, program.outputs, strict=True)
        ]

    launch.program = executor.program
    return launch


def variants(compiled):
    """For each range of batches, a model that runs that range's kernels at any batch. Some begin at gigabytes."""
    model = read(compiled)
    programs = {node: program_of(node) for node in model.graph if nodes.is_compiled(node)}
    for start in {launch.min_batch for program in programs.values() for launch in program.targets[0].launches}:
        for node, program in programs.items():
            (code,) = program.targets
            launches = [
                launch._replace(min_batch=1, max_batch=program.max_batch)
                for launch in code.launches
                if launch.min_batch <= start <= launch.max_batch
            ]
            forced = replace(program, targets=(code._replace(launches=launches),))
            node.attributes["program"] = ir.AttrTensor("program", ir.tensor(forced.encode()))
        yield NativeModel(model)
