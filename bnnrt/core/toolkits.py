"""The major versions of CUDA that bnnrt works with. Code from any release of one runs on that one's first driver."""

from typing import NamedTuple

from cuda import bindings


class Toolkit(NamedTuple):
    driver: int  # the oldest
    nvrtc: str  # its package
    suffix: str  # of our extras for it


def major(version: str) -> int:
    return int(version.partition(".")[0])


TOOLKITS = {12: Toolkit(525, "nvidia-cuda-nvrtc-cu12", "-cu12"), 13: Toolkit(580, "nvidia-cuda-nvrtc", "")}
BINDINGS: str = bindings.__version__
CUDA = major(BINDINGS)
INSTALLED = TOOLKITS[CUDA]
