"""Keeps what earlier releases named importable, from the table in moves.toml. Nothing in the package uses it."""

import functools
import importlib
import operator
import pkgutil
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

MOVES = tomllib.loads(Path(__file__).with_name("moves.toml").read_text("utf-8"))


class _OldPaths:
    """Finds and loads a module's old path. It is the new module itself, so that the two cannot drift apart."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVES["modules"] else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVES["modules"][module.__name__])


def _old_name(module: str, name: str) -> Any:
    if f"{module}.{name}" in MOVES["modules"]:
        return importlib.import_module(f"{module}.{name}")
    if name in MOVES["names"].get(module, ()):
        return pkgutil.resolve_name(MOVES["names"][module][name])
    if name == "__all__":
        return [*(own for own in vars(sys.modules[module]) if own[0] != "_"), *MOVES["names"].get(module, ())]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _take_old_members(owner: Any, members: dict[str, str]) -> None:
    """As attributes, and as the constructor's keywords."""
    construct = owner.__init__

    @functools.wraps(construct)
    def renaming(*arguments: Any, **given: Any) -> None:
        renamed = {new: given.pop(old) for old, new in members.items() if old in given}
        construct(*arguments, **given | renamed)

    owner.__init__ = renaming
    for old, new in members.items():
        setattr(owner, old, property(operator.attrgetter(new)))


def install() -> None:
    sys.meta_path.insert(0, _OldPaths())
    for module in {*MOVES["names"], *(old.rpartition(".")[0] for old in MOVES["modules"])}:
        vars(importlib.import_module(module))["__getattr__"] = functools.partial(_old_name, module)
    for owner, members in MOVES["members"].items():
        _take_old_members(pkgutil.resolve_name(owner), members)
