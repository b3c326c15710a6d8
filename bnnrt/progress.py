"""Progress of long work. The command line turns it on; the Python API is silent."""

import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

_Item = TypeVar("_Item")
_LOG_SECONDS = 5

console: ContextVar[Console | None] = ContextVar("console", default=None)


def track(items: Iterable[_Item], description: str, total: int) -> Iterator[_Item]:
    """A bar on a terminal, and a line every few seconds in a log."""
    output = console.get()
    if output is None:
        yield from items
    elif output.is_terminal:
        with Progress(console=output, transient=True) as bar:
            yield from bar.track(items, total, description=description)
    else:
        due = time.monotonic() + _LOG_SECONDS
        for done, item in enumerate(items):
            if time.monotonic() > due:
                output.print(f"{description}: {done} of {total}")
                due = time.monotonic() + _LOG_SECONDS
            yield item
