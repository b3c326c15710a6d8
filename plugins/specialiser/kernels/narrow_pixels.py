"""plugins/cuda/kernels/narrow_pixels.cuh, with which a program serves a host that cannot hand it uint8."""

from dataclasses import dataclass, replace

from onnx import TensorProto

from bnnrt.core.expressions import minimum
from bnnrt.core.layers import ceil_div, round_up
from bnnrt.plugins.specialiser import nvrtc
from bnnrt.plugins.specialiser.kernels import MAX_INDEX, BlockShape, Buffers, Grid, specialised
from bnnrt.plugins.specialiser.program import Code, Pointer, Program, Space
from bnnrt.plugins.specialiser.target import Target


@dataclass(frozen=True)
class WidenedImage:
    elements: int


def taking_halves(program: Program, index: int) -> Program:
    """That uint8 input becomes float16. A first launch narrows it into the workspace, where the others read it."""
    image, inputs = program.inputs[index], list(program.inputs)
    inputs[index] = image._replace(element=TensorProto.FLOAT16)
    given, narrowed = Pointer(Space.INPUT, index), Pointer(Space.WORKSPACE, program.workspace_per_sample)
    grid = Grid(ceil_div(image.nbytes, 8), 256)
    kernel = specialised("NarrowPixels", BlockShape(256), grid, Image=WidenedImage(image.nbytes))

    def with_narrowing(code: Code) -> Code:
        first = kernel.launch(len(code.cubins), Buffers(values=narrowed, inputs=(given,)).pointers())
        rest = (
            launch._replace(pointers=tuple(narrowed if own == given else own for own in launch.pointers))
            for launch in code.launches
        )
        return Code(code.sm, (*code.cubins, *nvrtc.cubins([kernel.source], Target(code.sm)).values()), (first, *rest))

    return replace(
        program,
        inputs=tuple(inputs),
        workspace_per_sample=program.workspace_per_sample + round_up(image.nbytes, 16),
        max_batch=minimum(program.max_batch, MAX_INDEX // 2 // grid.items),
        targets=tuple(map(with_narrowing, program.targets)),
        cuda=max(program.cuda, nvrtc.cuda()),
    )
