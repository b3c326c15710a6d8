"""What became of each Conv, Gemm and MatMul."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

LOST_SIGN_HINT = (
    "The weights are binary but no activation is. `x.data = x.data.sign()` is lost in export: "
    "write `x = x + (x.sign() - x).detach()` instead, and export again."
)


@dataclass(frozen=True)
class LayerReport:
    name: str
    source_op: str
    op: str  # ours, or the source's if it stayed
    inputs: str = "float"  # or "±1", "{0, 1}", "ternary", "2-bit" and so on, or "offset" before one
    fused: list[str] = field(default_factory=list)
    reason: str | None = None  # why it is not a binary layer
    missed: bool = False  # it looks meant to be one
    zero_is_plus: bool = False  # of the Sign before it
    form: str | None = None  # of a WinogradConv
    winograd: str | None = None  # for a float 3×3 convolution: why it has that form, or none
    weights: str | None = None  # of a binary layer, in the words of `inputs`, unless they are ±α

    @property
    def complaint(self) -> str:
        return f"{self.source_op} {self.name!r} stays float: {self.reason}"


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport]
    source_bytes: int
    converted_bytes: int
    host_ops: dict[str, int]  # the standard nodes that are left
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False)
