"""What each argument of the public functions may be. One name means the same in all of them."""

import difflib
import functools
import inspect
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from bnnrt.core.errors import ArgumentError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Kind(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


def _of(words: str, *types: type) -> _Kind:
    return _Kind(words, lambda value: isinstance(value, types))


def _several(value: Any, each: type) -> bool:
    """An iterator is not looked into, since that would use it up."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return False
    return not isinstance(value, Collection) or all(isinstance(own, each) for own in value)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(path := os.fspath(value), str) and "\0" not in path


_TEXT, _WHOLE = _of("a string", str), _of("a whole number", numbers.Integral)
_FLAG = _of("True or False", numbers.Integral, np.bool_, type(None))
_PATH = _Kind("a path", _is_path)
_NAMES = _Kind("a name, or a list of names", lambda value: isinstance(value, str) or _several(value, str))
_NUMBERS = _Kind("a list of whole numbers", lambda own: own is None or own is False or _several(own, numbers.Integral))
_AMOUNT = _Kind(
    "a finite number from 0", lambda value: isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
)
_SHAPES = _Kind("a dict by the names of inputs or axes", lambda own: isinstance(own, Mapping) and _several(own, str))

_KINDS = {
    **dict.fromkeys(("backend", "name", "plugin_library", "precision", "winograd", "zero"), _TEXT),
    **dict.fromkeys(("batch", "instances", "max_batch", "optimization_level", "queue_delay_us", "version"), _WHOLE),
    **dict.fromkeys(("cpu", "layers", "merge", "strict", "verify", "version_compatible", "wgmma"), _FLAG),
    **dict.fromkeys(("mount", "output", "timing_cache", "triton"), _PATH),
    **dict.fromkeys(("arch", "keep_float"), _NAMES),
    **dict.fromkeys(("gpus", "tune"), _NUMBERS),
    **dict.fromkeys(("seconds", "workspace"), _AMOUNT),
    "shapes": _SHAPES,
    "explain": _Kind("a function, such as print", callable),
}
_EXCEPTIONS = {("bench", "tune"): _FLAG, ("build", "batch"): None}


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Refuses a wrong argument before any work. Models and arrays are judged where they are read."""
    signature, title = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def call(*ordered: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        for name in sorted(named.keys() - signature.parameters.keys()):
            hints = (f": did you mean {own!r}?" for own in difflib.get_close_matches(name, signature.parameters, 1))
            raise ArgumentError(f"{title} has no argument {name!r}{''.join(hints)}")
        try:
            given = signature.bind(*ordered, **named).arguments
        except TypeError as error:
            raise ArgumentError(f"{title}: {error}") from None
        for name, value in given.items():
            kind = _EXCEPTIONS.get((title, name), _KINDS.get(name))
            if kind and not (_means_default(value, signature.parameters[name].default) or kind.holds(value)):
                raise ArgumentError(f"{title}: {name} must be {kind.words}, not {reprlib.repr(value)}")
        return function(*ordered, **named)

    return call


def _means_default(value: Any, default: Any) -> bool:
    return value is None and (default is None or isinstance(default, str))
