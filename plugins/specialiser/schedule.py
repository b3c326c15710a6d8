"""A schedule: a run's layers in groups, each of which is one launch, and a table of the tensors between them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from bnnrt.core.layers import Layer, Port, Reduce
from bnnrt.plugins.specialiser.kernels import (
    halo_conv,
    resident_conv,
    rolling_block,
    split_conv,
    stem_conv,
    streamed_conv,
    swept_stem,
)
from bnnrt.plugins.specialiser.problems.block import Block, Member
from bnnrt.plugins.specialiser.problems.in_block import InRing
from bnnrt.plugins.specialiser.problems.product import Pooled, Problem
from bnnrt.plugins.specialiser.program import Pointer, Space
from bnnrt.plugins.specialiser.target import Precision, Target

Tile = (
    resident_conv.ResidentTile
    | streamed_conv.StreamedTile
    | split_conv.SplitTile
    | stem_conv.StemTile
    | swept_stem.SweptTile
    | halo_conv.HaloTile
)
Choices = list[tuple[int, Tile]]  # with the batch from which each applies, in rising order
# A product's tile says which of the *_conv kernels it is.
Family = (
    Literal["product", "weightless", "pool_bits", "pool_strips", "pooled_stem", "chain", "block", "range"]
    | Literal["winograd", "transform", "multiply", "attention"]
)


class Call(NamedTuple):
    """A layer with the tensors that it reads and writes, each known by any key."""

    layer: Layer
    operands: Sequence[Hashable]
    results: Sequence[Hashable]


def scratch(call: Call, role: str) -> Hashable:
    """The key of a tensor that passes between the launches of one layer."""
    return call.results[0], role


class Tensor(NamedTuple):
    layout: Port
    home: Pointer = Pointer(Space.WORKSPACE)  # NULL if it stays on chip, within one group
    pooled_by: Reduce | None = None  # if it holds the 2×2 pool of what its layer computes


@dataclass(frozen=True, eq=False)
class Group:
    calls: tuple[Call, ...]
    family: Family | None = None
    tiles: Mapping[Target, Choices] = field(default_factory=dict)  # none, if the family has one for each shape
    rolling: Mapping[Target, rolling_block.Rolling] = field(default_factory=dict)  # of a block
    domain_in: Hashable = None  # the tensors that it reads and writes between the launches of a layer, tower or mean
    domain_out: Hashable = None
    fallback: tuple["Group", ...] = ()  # for the GPUs and batches that a fused kernel does not take
    why: str = ""  # it was fused
    widest: int = 0  # image of a general block


@dataclass(frozen=True)
class Schedule:
    groups: Sequence[Group]
    tensors: Mapping[Hashable, Tensor]
    targets: Sequence[Target]
    precision: Precision
    workspace_per_sample: int = 0
    equalities: frozenset[frozenset[int]] = frozenset()  # pairs of sizes that vary, which a run's checks hold equal

    @classmethod
    def of(
        cls,
        calls: Sequence[Call],
        inputs: Iterable[Hashable],
        outputs: Iterable[Hashable],
        targets: Sequence[Target],
        precision: Precision,
    ) -> "Schedule":
        """A group for each layer, with nothing chosen yet."""
        homes = {key: Pointer(Space.INPUT, index) for index, key in enumerate(inputs)}
        homes |= {key: Pointer(Space.OUTPUT, index) for index, key in enumerate(outputs)}
        tensors: dict[Hashable, Tensor] = {}
        for layer, operands, results in calls:
            for key, port in zip((*operands, *results), layer.operands + layer.results, strict=True):
                tensors.setdefault(key, Tensor(port, homes.get(key, Pointer(Space.WORKSPACE))))
        return cls([Group((call,)) for call in calls], tensors, targets, precision)

    @cached_property
    def calls(self) -> list[Call]:
        """Each once, in order."""
        return list({call.results[0]: call for group in self.groups for call in group.calls}.values())

    def readers(self, key: Hashable) -> list[Call]:
        """A call counts once for each time that it reads the tensor."""
        return [call for call in self.calls for operand in call.operands if operand == key]

    def is_private(self, key: Hashable) -> bool:
        """Whether a tensor has one reader, and is not the host's."""
        return self.tensors[key].home.space is Space.WORKSPACE and len(self.readers(key)) == 1

    def are_equal(self, these: Iterable[int], those: Iterable[int]) -> bool:
        return all(a == b or {a, b} in self.equalities for a, b in zip(these, those, strict=True))

    def boundary(self, calls: Sequence[Call]) -> set[Hashable]:
        """The tensors that some calls read from outside, and those that they write for a reader outside."""
        made = {key for call in calls for key in call.results}
        inside = Counter(key for call in calls for key in call.operands)
        taken = {key for key in made if self.tensors[key].home.space is Space.OUTPUT}
        return (inside.keys() - made) | taken | {key for key in made if len(self.readers(key)) > inside[key]}

    def problem(self, call: Call) -> Problem:
        layout, _, pooled_by = self.tensors[call.results[0]]
        pooled = None if pooled_by is None else Pooled(layout, pooled_by)
        return Problem(call.layer, self.precision, pooled, scratch(call, "strips") in self.tensors)

    def block(self, calls: Sequence[Call], widest: int = 0) -> Block:
        writers = {key: index for index, call in enumerate(calls) for key in call.results}
        stored = self.boundary(calls)

        def member(call: Call) -> Member:
            layer, operands, results = call
            sources = writers.get(operands[0]), writers.get(operands[-1]) if layer.shortcut else None
            stores = bool(layer.values) and results[0] in stored, bool(layer.bits) and results[-1] in stored
            problem = self.problem(call)
            problem = InRing(layer, self.precision, problem.pooled) if layer.op.is_binary else problem
            return Member(problem, *sources, *stores)

        return Block(tuple(map(member, calls)), widest)

    def with_layers(self, rewrite: Callable[[Layer], Layer]) -> "Schedule":
        """While there is a group for each layer."""
        return replace(self, groups=[Group((call._replace(layer=rewrite(call.layer)),)) for call in self.calls])

    def replacing(self, old: Sequence[Group], new: Group) -> "Schedule":
        """`new` takes the place of the first of `old`, and the others go."""
        return replace(self, groups=[new if own is old[0] else own for own in self.groups if own not in old[1:]])

    def storing(self, key: Hashable, tensor: Tensor | None) -> "Schedule":
        """With one entry of the table changed, or dropped."""
        return replace(self, tensors={name: own for name, own in {**self.tensors, key: tensor}.items() if own})

    def __str__(self) -> str:
        groups = (line for group in self.groups for line in _describe(group))
        return "\n".join([*groups, *(f"tensor {_name(key)}: {_place(own)}" for key, own in self.tensors.items())])


def _describe(group: Group) -> Iterator[str]:
    layers = (f"{call.layer.op} -> {', '.join(map(_name, call.results))}" for call in group.calls)
    yield f"{group.family}: {'; '.join(layers)}"
    if group.why:
        yield f"  fused: {group.why}"
    if group.widest:
        yield f"  up to a width of {group.widest}"
    for target, choices in group.tiles.items():
        yield from (f"  {target.arch}, from batch {start}: {tile}" for start, tile in choices)
    yield from (f"  {target.arch}: {own}" for target, own in group.rolling.items())
    yield from (f"  | {line}" for own in group.fallback for line in _describe(own))


def _place(tensor: Tensor) -> str:
    (encoding, channels, height, width, last), (space, position), pooled_by = tensor
    layout = f"{encoding.name} {f'{height}x{width}x{channels}' if last else f'{channels}x{height}x{width} planar'}"
    home = "on chip" if space is Space.NULL else f"{space.name} {position}"
    return f"{layout}, {home}{'' if pooled_by is None else f', pooled by {pooled_by.name}'}".lower()


def _name(key: Hashable) -> str:
    return ".".join(map(_name, key)) if isinstance(key, tuple) else str(getattr(key, "name", key))
