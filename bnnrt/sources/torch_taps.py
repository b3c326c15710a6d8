"""A PyTorch module with what each of its submodules returns, which is where an export can be held against it.

Its outputs alone would not do. One rounding flips a bit, which spreads through every later layer, so a correct export
of a deep binary network may share no digit with its module. Here each submodule goes on from the export's own values.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bnnrt.core.errors import ArgumentError, BnnrtError, one_line
from bnnrt.core.layers import Array

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # of a tensor's typical magnitude
_MOST_WRONG = 0.05  # of its values: a bit may still flip between two taps

Visit = Callable[[str, torch.Tensor], torch.Tensor | None]


class Tapped(torch.nn.Module):
    """Takes the example's tensors in a row, and returns the module's outputs and then its taps."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self._tapped, self._ordered, self._named = module, *_arguments(example)
        try:
            signature = inspect.signature(module.forward)
            signature.bind(*self._ordered, **self._named)
        except TypeError as error:
            raise ArgumentError(f"example does not fit the module's forward: {error}") from None
        plain = [name for name, own in signature.parameters.items() if own.kind <= own.POSITIONAL_OR_KEYWORD]
        names = [*plain, *(f"input{index}" for index in range(len(plain), len(self._ordered)))][: len(self._ordered)]
        self._given = dict(zip(names, self._ordered, strict=True)) | self._named
        device = next((own.device for own in module.parameters()), None)
        self.inputs = {
            name: torch.as_tensor(own).detach().to(device, copy=True)
            for name, own in self._given.items()
            if isinstance(own, torch.Tensor | np.ndarray)
        }
        if not self.inputs:
            raise ArgumentError("example must be a tensor, or a tuple or a dict of the module's arguments")
        if not all(own.numel() for own in self.inputs.values()):
            raise ArgumentError("example holds an empty tensor")

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        taps: list[torch.Tensor] = []
        outputs = self.run(tensors, lambda _, tap: taps.append(tap.clone()))
        return (*outputs.values(), *taps)

    def run(self, tensors: Sequence[torch.Tensor], visit: Visit) -> dict[str, torch.Tensor]:
        """`visit` may replace a submodule's result."""

        def hook(name: str) -> Callable[..., torch.Tensor | None]:
            return lambda _, __, y: visit(name, y) if isinstance(y, torch.Tensor) and y.is_floating_point() else None

        given = self._given | {name: x.clone() for name, x in zip(self.inputs, tensors, strict=True)}
        ordered = [given.pop(name) for name in list(given)[: len(self._ordered)]]
        with contextlib.ExitStack() as hooks:
            for name, own in self._tapped.named_modules():
                if name:
                    hooks.enter_context(own.register_forward_hook(hook(name)))
            try:
                return dict(_flattened(self._tapped(*ordered, **given), "output"))
            except BnnrtError:
                raise
            except Exception as error:  # the caller's code
                raise BnnrtError(f"the module fails on example: {type(error).__name__}: {one_line(error)}") from error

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


def _flattened(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, own in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _flattened(own, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(result, tuple | list):
        for index, own in enumerate(result):
            yield from _flattened(own, f"{name}_{index}")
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
            "assignment to `.data`, NumPy or `.item()`: write a sign as `x + (x.sign() - x).detach()`"
        )
