"""What each argument of the public functions may be. One name means the same in all of them."""

import difflib
import functools
import inspect
import math
import numbers
import operator
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from bnnrt.core.errors import ArgumentError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Kind(NamedTuple):
    words: str
    plain: Callable[[Any], Any]  # gives it in Python's own types, or raises one of `_UNFIT`


def _one(value: Any, *types: Any) -> Any:
    if not isinstance(value, types):
        raise TypeError
    return value


def _text(value: Any) -> str:
    return _one(value, str)


def _flag(value: Any) -> bool:
    return bool(_one(value, numbers.Integral, np.bool_, type(None)))


def _path(value: Any) -> str:
    if "\0" in (path := _text(os.fspath(value))):
        raise ValueError
    return path


def _amount(value: Any) -> float:
    if not 0 <= float(_one(value, numbers.Real)) < math.inf:
        raise ValueError
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _names(value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(map(_text, value))


def _numbers(value: Any) -> tuple[int, ...]:
    if isinstance(value, str | bytes):
        raise TypeError
    return () if value is None or value is False else tuple(map(operator.index, value))


def _shapes(value: Any) -> dict[str, Any]:
    return {_text(name): own for name, own in _one(value, Mapping).items()}


_UNFIT = TypeError, ValueError, OverflowError
_TEXT, _WHOLE = _Kind("a string", _text), _Kind("a whole number", operator.index)
_FLAG, _PATH = _Kind("True or False", _flag), _Kind("a path", _path)
_NAMES, _NUMBERS = _Kind("a name, or a list of names", _names), _Kind("a list of whole numbers", _numbers)
_AMOUNT = _Kind("a finite number from 0", _amount)

_KINDS = {
    **dict.fromkeys(("backend", "name", "plugin_library", "precision", "winograd", "zero"), _TEXT),
    **dict.fromkeys(("batch", "instances", "max_batch", "optimization_level", "queue_delay_us", "version"), _WHOLE),
    **dict.fromkeys(("cpu", "layers", "merge", "strict", "verify", "version_compatible", "wgmma"), _FLAG),
    **dict.fromkeys(("mount", "output", "path", "timing_cache", "triton"), _PATH),
    **dict.fromkeys(("arch", "keep_float"), _NAMES),
    **dict.fromkeys(("gpus", "tune"), _NUMBERS),
    **dict.fromkeys(("seconds", "workspace"), _AMOUNT),
    "shapes": _Kind("a dict by the names of inputs or axes", _shapes),
    "explain": _Kind("a function, such as print", lambda value: _one(value, Callable)),
}
_EXCEPTIONS = {("bench", "tune"): _FLAG, ("build", "batch"): None}


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Refuses a wrong argument before any work, and makes the others plain. Models and arrays pass as they are."""
    signature, title = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def call(*ordered: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        for name in sorted(named.keys() - signature.parameters.keys()):
            hints = (f": did you mean {own!r}?" for own in difflib.get_close_matches(name, signature.parameters, 1))
            raise ArgumentError(f"{title} has no argument {name!r}{''.join(hints)}")
        try:
            bound = signature.bind(*ordered, **named)
        except TypeError as error:
            raise ArgumentError(f"{title}: {error}") from None
        for name, value in bound.arguments.items():
            kind = _EXCEPTIONS.get((title, name), _KINDS.get(name))
            if kind and not _means_default(value, signature.parameters[name].default):
                try:
                    bound.arguments[name] = kind.plain(value)
                except _UNFIT:
                    raise ArgumentError(f"{title}: {name} must be {kind.words}, not {reprlib.repr(value)}") from None
        return function(*bound.args, **bound.kwargs)

    return call


def _means_default(value: Any, default: Any) -> bool:
    return value is None and (default is None or isinstance(default, str))
