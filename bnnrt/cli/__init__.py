"""The `bnnrt` command."""

import sys

from rich.console import Console

from bnnrt import progress
from bnnrt.cli.commands import app
from bnnrt.errors import BnnrtError, VerificationError, one_line


def main() -> None:
    progress.console.set(Console(stderr=True))
    try:
        app(prog_name="bnnrt")
    except (BnnrtError, MemoryError) as error:
        print(f"bnnrt: {one_line(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(1 if isinstance(error, VerificationError) else 2)
