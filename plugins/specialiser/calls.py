"""A layer in its place in a program."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from bnnrt.layers import Layer


class Call(NamedTuple):
    """A layer with the tensors that it reads and writes, each known by any key."""

    layer: Layer
    operands: Sequence[Hashable]
    results: Sequence[Hashable]
