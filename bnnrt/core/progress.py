"""Progress of long work. The command line turns it on; the Python API is silent."""

import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Self, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TaskID

_Item = TypeVar("_Item")
_LOG_SECONDS = 5

console: ContextVar[Console | None] = ContextVar("console", default=None)


class Phases:
    """Bars on a terminal, and a line every few seconds in a log."""

    def __init__(self) -> None:
        self._console = console.get()
        self._bars = Progress(
            console=self._console, transient=True, disable=not (self._console and self._console.is_terminal)
        )
        self._tasks: dict[str, TaskID] = {}
        self._due = time.monotonic() + _LOG_SECONDS

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def start(self, phase: str, total: int) -> None:
        self._tasks[phase] = self._bars.add_task(escape(phase), total=total)

    def advance(self, phase: str, done: int) -> None:
        self._bars.update(self._tasks[phase], completed=done)
        if self._console and self._bars.disable and time.monotonic() > self._due:
            total = next(task.total for task in self._bars.tasks if task.id == self._tasks[phase])
            self._console.print(f"{phase}: {done} of {total}", markup=False)
            self._due = time.monotonic() + _LOG_SECONDS

    def finish(self, phase: str) -> None:
        self._bars.remove_task(self._tasks.pop(phase))


def track(items: Iterable[_Item], description: str, total: int) -> Iterator[_Item]:
    if console.get() is None:
        yield from items
        return
    with Phases() as phases:
        phases.start(description, total)
        for done, item in enumerate(items):
            phases.advance(description, done)
            yield item
