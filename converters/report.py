"""What became of each Conv, Gemm and MatMul."""

import json
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

LOST_SIGN_HINT = (
    "The weights are binary but no activation is. `x.data = x.data.sign()` is lost in export: "
    "write `x = x + (x.sign() - x).detach()` instead, and export again."
)


class Verdict(NamedTuple):
    """Why a node is no binary layer, from the place that refuses it."""

    reason: str
    missed: bool = False  # it looks meant to be one
    cure: str | None = None  # where the fault is the layer's own. Those of its operands are for `explain` to find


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
    multiply_adds: int | None = None  # for one sample, if that is known
    # Of a layer that stayed float:
    weight_levels: str | None = None  # or those of its second operand
    input_levels: str | None = None
    stopped_at: str | None = None  # the node at which recognition stopped
    cure: str | None = None  # the change to the source that makes it binary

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
    crossings: list[str] = field(default_factory=list)  # the host's node, for each tensor between it and our layers

    @property
    def binary_share(self) -> float | None:
        """Of the layers' multiply-adds, if all are known."""
        return share((layer for layer in self.layers if layer.reason is None), self.layers)

    @property
    def groups(self) -> list[list[LayerReport]]:
        """The layers that differ in nothing but their names and numbers."""

        def likeness(own: LayerReport) -> Hashable:
            became = own.op, own.inputs, own.weights, own.zero_is_plus, own.form, *own.fused
            return own.source_op, became, _gist(own.winograd), _trouble(own)

        return _grouped(self.layers, likeness)

    @property
    def float_groups(self) -> list[list[LayerReport]]:
        """The float layers that have one reason and one cure. Those that look meant to be binary come first."""
        groups = _grouped((layer for layer in self.layers if layer.reason), _trouble)
        return sorted(groups, key=lambda group: (not group[0].missed, -(share(group, self.layers) or 0)))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"binary_share": self.binary_share}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False)


def share(some: Iterable[LayerReport], layers: list[LayerReport]) -> float | None:
    """Of the multiply-adds of all the layers."""
    counts = [layer.multiply_adds for layer in layers if layer.multiply_adds is not None]
    known = len(counts) == len(layers) and any(counts)
    return sum(layer.multiply_adds or 0 for layer in some) / sum(counts) if known else None


def _grouped(layers: Iterable[LayerReport], key: Callable[[LayerReport], Hashable]) -> list[list[LayerReport]]:
    groups: dict[Hashable, list[LayerReport]] = {}
    for layer in layers:
        groups.setdefault(key(layer), []).append(layer)
    return list(groups.values())


def _trouble(layer: LayerReport) -> Hashable:
    return _gist(layer.reason), layer.missed, layer.cure


def _gist(text: str | None) -> str:
    """Without its numbers and quoted names."""
    return re.sub(r"""(?<!\w)(['"]).*?\1|\d[\d.,]*""", "", text or "")
