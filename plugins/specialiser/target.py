"""The GPU generations that kernels are compiled for."""

import enum
from dataclasses import dataclass

from bnnrt.core.errors import BnnrtError

# Kilobytes of shared memory that a block may have, and a typical number of multiprocessors.
_GENERATIONS = {
    75: (64, 40),
    80: (163, 108),
    86: (99, 82),
    87: (163, 16),
    89: (99, 128),
    90: (227, 132),
    100: (227, 148),
    103: (227, 148),
    110: (227, 20),
    120: (99, 170),
    121: (99, 48),
}


class Precision(enum.StrEnum):
    EXACT = "exact"
    FP16 = "fp16"


class Unit(enum.Enum):
    """Which matrix instructions the kernels use. A later GPU runs an earlier one's, which is how those are tested."""

    WARPGROUP = enum.auto()  # wgmma
    WARP = enum.auto()  # mma.sync, with AND
    TURING = enum.auto()  # mma.sync, with XOR


@dataclass(frozen=True)
class Target:
    sm: int
    unit: Unit = Unit.WARP

    @classmethod
    def parse(cls, arch: str, wgmma: bool = True) -> "Target":
        """`wgmma=False` selects, on sm_90, the `mma.sync` kernels that other GPUs run."""
        digits = arch.removeprefix("sm_").removesuffix("a")
        if not digits.isdecimal() or int(digits) not in _GENERATIONS:
            known = ", ".join(f"sm_{sm}" for sm in _GENERATIONS)
            raise BnnrtError(f"architecture {arch!r} is not supported: choose from {known}")
        sm = int(digits)
        return cls(sm, Unit.TURING if sm == 75 else Unit.WARPGROUP if sm == 90 and wgmma else Unit.WARP)

    @property
    def arch(self) -> str:
        return f"sm_{self.sm}"

    @property
    def wgmma(self) -> bool:
        return self.unit is Unit.WARPGROUP

    @property
    def nvrtc_arch(self) -> str:
        return f"{self.arch}a" if self.wgmma else self.arch

    @property
    def shared_bytes(self) -> int:
        return _GENERATIONS[self.sm][0] * 1024

    @property
    def multiprocessors(self) -> int:
        return _GENERATIONS[self.sm][1]
