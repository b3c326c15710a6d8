"""A PyTorch module with what each of its submodules returns, which is where an export can be held against it.

Its outputs alone would not do. One rounding flips a bit, which spreads through every later layer, so a correct export
of a deep binary network may share no digit with its module. Here each submodule goes on from the export's own values.
"""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from bnnrt.core.errors import ArgumentError, BnnrtError, one_line
from bnnrt.core.layers import Array

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # of a tensor's typical magnitude
_MOST_WRONG = 0.05  # of its values: a bit may still flip between two taps

Visit = Callable[[str, torch.Tensor], torch.Tensor | None]


class Tapped(torch.nn.Module):
    """Takes the example's tensors in a row, and returns the module's outputs and then its taps."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self._tapped, (ordered, named) = module, _arguments(example)
        given = dict(zip(_names_of(module, ordered, named), ordered, strict=True)) | named
        leaves, self._tree = pytree.tree_flatten_with_path(given)
        self._leaves, self._ordered = [leaf for _, leaf in leaves], len(ordered)
        self._places = [place for place, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor | np.ndarray)]
        if not self._places:
            raise ArgumentError("example must be a tensor, or a tuple or a dict of the module's arguments")
        # A path reads as ['pair'][0] or ['batch'].mask
        names = ("_".join(re.findall(r"\w+", pytree.keystr(leaves[place][0]))) for place in self._places)
        device = next((own.device for own in module.parameters()), None)
        self.inputs = {
            name: _input(name, self._leaves[place], device)
            for name, place in zip(_distinct(names, (), "_in"), self._places, strict=True)
        }

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        taps: list[torch.Tensor] = []
        outputs = self.run(tensors, lambda _, tap: taps.append(tap.clone()))
        return (*outputs.values(), *taps)

    def run(self, tensors: Sequence[torch.Tensor], visit: Visit) -> dict[str, torch.Tensor]:
        """`visit` may replace a submodule's result."""

        def hook(name: str, _: object, __: object, y: object) -> torch.Tensor | None:
            if not (isinstance(y, torch.Tensor) and y.is_floating_point()):
                return None
            return visit(name, _runnable(f"the result of {name!r}", y))

        leaves = list(self._leaves)
        for place, x in zip(self._places, tensors, strict=True):
            leaves[place] = x.clone()
        named = pytree.tree_unflatten(leaves, self._tree)
        ordered = [named.pop(name) for name in list(named)[: self._ordered]]
        with contextlib.ExitStack() as hooks:
            for name, own in self._tapped.named_modules():
                if name:
                    hooks.enter_context(own.register_forward_hook(partial(hook, name)))
            try:
                outputs = list(_flattened(self._tapped(*ordered, **named)))
            except BnnrtError:
                raise
            except Exception as error:  # the caller's code
                raise BnnrtError(f"the module fails on example: {type(error).__name__}: {one_line(error)}") from error
        names = _distinct((name for name, _ in outputs), self.inputs, "_out")
        return {name: _runnable(repr(name), y) for name, (_, y) in zip(names, outputs, strict=True)}

    def require_equal(self, tensors: Sequence[torch.Tensor], outputs: Sequence[Array], taps: Sequence[Array]) -> None:
        """To these results of its export."""
        remaining = iter(taps)

        def visit(name: str, tap: torch.Tensor) -> torch.Tensor:
            _require_close(f"the result of {name!r}", tap, theirs := next(remaining, None))
            return torch.empty_like(tap).copy_(torch.as_tensor(theirs))

        for (name, y), theirs in zip(self.run(tensors, visit).items(), outputs, strict=False):
            _require_close(repr(name), y, theirs)


def _arguments(example: Any) -> tuple[list[Any], dict[str, Any]]:
    if example is None:
        raise ArgumentError("a torch.nn.Module needs example inputs, as in example=torch.zeros(1, 3, 224, 224)")
    if isinstance(example, Mapping):
        return [], dict(example)
    return list(example) if isinstance(example, tuple | list) else [example], {}


def _names_of(module: torch.nn.Module, ordered: Sequence[Any], named: Mapping[str, Any]) -> list[str]:
    """Of the arguments that are given in order."""
    try:
        signature = inspect.signature(module.forward)
        signature.bind(*ordered, **named)
    except TypeError as error:
        raise ArgumentError(f"example does not fit the module's forward: {error}") from None
    plain = [name for name, own in signature.parameters.items() if own.kind <= own.POSITIONAL_OR_KEYWORD]
    return [*plain, *(f"input{index}" for index in range(len(plain), len(ordered)))][: len(ordered)]


def _input(name: str, given: torch.Tensor | Array, device: torch.device | None) -> torch.Tensor:
    try:
        x = torch.from_numpy(given.copy()) if isinstance(given, np.ndarray) else given.detach().to_dense()
        x = x.to(device, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"example holds no usable tensor for {name!r}: {one_line(error)}") from error
    if not x.numel():
        raise ArgumentError("example holds an empty tensor")
    return _runnable(f"the input {name!r}", x)


def _runnable(what: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bfloat16:
        raise BnnrtError(f"{what} is bfloat16, which ONNX Runtime cannot run: use .float() or .half(), and no autocast")
    return tensor


def _distinct(names: Iterable[str], taken: Collection[str], suffix: str) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in taken or name in found:
            name += suffix
        found.append(name)
    return found


def _flattened(result: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = {own.name: getattr(result, own.name) for own in dataclasses.fields(result)}
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping | tuple | list):
        for key, own in result.items() if isinstance(result, Mapping) else enumerate(result):
            prefixed = name or str(key).isdigit()  # the tracer takes no number for a name
            yield from _flattened(own, f"{name or 'output'}_{key}" if prefixed else str(key))
    elif result is not None:
        raise BnnrtError(f"the module returns a {type(result).__name__}, where a model can return only tensors")


def _require_close(what: str, tensor: torch.Tensor, theirs: Array | None) -> None:
    if theirs is None or theirs.shape != tensor.shape:
        raise BnnrtError(
            f"the module's export differs from it in the shape of {what}. A trace keeps only the path that it took, "
            "and takes a Python number for a constant"
        )
    ours, theirs = tensor.double().cpu().numpy(), theirs.astype(np.float64)
    sizes = np.abs(ours[np.isfinite(ours) & (ours != 0)])
    tolerance = _HALF_TOLERANCE if tensor.element_size() == 2 else _TOLERANCE
    close = np.isclose(theirs, ours, tolerance, tolerance * np.median(sizes) if sizes.size else 0, equal_nan=True)
    if (wrong := np.count_nonzero(~close)) > _MOST_WRONG * np.count_nonzero((ours != 0) | (theirs != 0)):
        raise BnnrtError(
            f"the module's export differs from it in {wrong / ours.size:.0%} of {what}. A trace does not see an "
            "assignment to `.data`, NumPy or `.item()`: write a sign as `x + (x.sign() - x).detach()`. "
            "Nor may the module draw random numbers, as `F.dropout` does without `training=self.training`"
        )
