"""The present GPU's peak rates, measured."""

import functools

import numpy as np

from bnnrt.core.layers import Encoding, Port
from bnnrt.plugins.specialiser import kernels, nvrtc
from bnnrt.plugins.specialiser.kernels.peak_rate import peak
from bnnrt.plugins.specialiser.problems.product import Math
from bnnrt.plugins.specialiser.program import Code, Pointer, Program, Space, TensorType
from bnnrt.plugins.specialiser.target import Target, Unit
from bnnrt.runtimes import cuda
from bnnrt.runtimes.native import time_program

_COPY_BYTES = 256 << 20  # well past any L2 cache
_BLOCKS = 4096


@functools.cache
def bytes_per_microsecond() -> float:
    """Read plus written, in a large copy."""
    cuda.gpu().enter()
    stream, source, destination = cuda.Stream(), cuda.Buffer(_COPY_BYTES), cuda.Buffer(_COPY_BYTES)
    copy = cuda.Graph(stream, lambda: cuda.copy(destination.address, source.address, _COPY_BYTES, stream.handle))
    return 2 * _COPY_BYTES / min(copy.microseconds() for _ in range(3))


@functools.cache
def operations_per_microsecond(math: Math) -> float:
    """Of the tensor cores, doing nothing but products."""
    target = Target.parse(cuda.gpu().arch)
    kernel, operations = peak(Math.XOR_BITS if math is Math.BITS and target.unit is Unit.TURING else math, target)
    word = TensorType.of(Port(Encoding.SIGNS, 32 * kernel.threads))
    launch = kernel.launch(0, kernels.Buffers(bits=Pointer(Space.OUTPUT), inputs=(Pointer(Space.INPUT),)).pointers())
    code = Code(target.sm, tuple(nvrtc.cubins([kernel.source], target).values()), (launch,))
    program = Program((word,), (word,), 1, 0, _BLOCKS, (code,), cuda=nvrtc.cuda())
    return _BLOCKS * operations / time_program(program, np.zeros(1, np.int32), _BLOCKS)
