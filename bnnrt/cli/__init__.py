"""The `bnnrt` command."""

import contextlib
import io
import logging
import sys

from rich.console import Console

from bnnrt.cli.commands import app
from bnnrt.core import progress
from bnnrt.core.errors import BnnrtError, VerificationError, one_line
from bnnrt.core.sessions import onnxruntime


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # as stderr does
    progress.console.set(Console(stderr=True))
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of in a damaged model, we say in one line
    with contextlib.suppress(BnnrtError):  # a command that needs it will say so
        onnxruntime().set_default_logger_severity(3)  # errors only: it warns of an exporter's habits in each session
    warnings = io.StringIO()  # held back, since a failure is one line
    logging.getLogger("bnnrt").handlers = [logging.StreamHandler(warnings)]
    try:
        app(prog_name="bnnrt")
    except SystemExit:
        sys.stderr.write(warnings.getvalue())
        raise
    except UnicodeEncodeError as error:
        print(f"bnnrt: the name {error.object!r} does not fit the locale: rename it, or use UTF-8", file=sys.stderr)
        sys.exit(2)
    except (BnnrtError, MemoryError, OSError) as error:
        print(f"bnnrt: {one_line(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(1 if isinstance(error, VerificationError) else 2)
