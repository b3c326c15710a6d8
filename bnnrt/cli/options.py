"""The options that several commands share, and their parsers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bnnrt.converters.convert import Zero
from bnnrt.converters.recognise.winograd import Rule
from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import Backend
from bnnrt.core.ranges import RANGE, Whole
from bnnrt.plugins.specialiser.target import Precision
from bnnrt.runtimes.manifest import Batches

_SIZE = r"\d{1,9}(?::\d{1,9}:\d{1,9})?"

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model at any earlier stage.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]

Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=SIZE",
        help="Fix an axis (height=224) or an input (images=1x3x224x224). "
        f"A size that is {RANGE} (height=64:224:1024) goes on varying.",
    ),
]
ZeroRule = Annotated[
    Zero,
    Option(
        "--zero",
        help="Where Sign(0) stays 0 and is not taken as +1. "
        "keep: wherever a black image or whole-number inputs reach it. exact: everywhere. plus: nowhere.",
    ),
]
KeepFloat = Annotated[list[str] | None, Option("--keep-float", metavar="NAME", help="Leave this layer as it is.")]
Winograd = Annotated[Rule, Option("--winograd", help="For float 3x3 layers. A form's name is `always`, in that form.")]

Archs = Annotated[
    list[str] | None,
    Option("--arch", metavar="SM", help="Such as sm_90; repeat it or use commas. Default: the GPU present."),
]
FloatPrecision = Annotated[Precision | None, Option("--precision", help="Of float parts on a GPU. Default: exact.")]
Merge = Annotated[bool, Option("--merge/--no-merge", help="Make one node of each run of layers.")]
Wgmma = Annotated[bool, Option("--wgmma/--no-wgmma", help="--no-wgmma runs other GPUs' kernels on sm_90.")]
Tune = Annotated[bool, Option("--tune", help="Time candidate kernels on the GPU present, and cache the choice.")]
BackendName = Annotated[Backend | None, Option("--backend", help="Default: the best one present.")]


def conversion(shapes: list[str] | None, zero: Zero, keep_float: list[str] | None, winograd: Rule) -> dict[str, Any]:
    sizes = dict(map(_shape, shapes or ()))
    return {"shapes": sizes, "zero": zero, "keep_float": keep_float or (), "winograd": winograd}


def profile(text: str) -> Batches | Mapping[str, Batches]:
    """An input's name may hold any character, so it runs up to the `=` that sizes follow."""
    named = list(re.finditer(r"(.+?)=([\d:]+)(?:,|$)", text, re.DOTALL))
    if named and named[-1].end() == len(text):
        return {match[1]: _batch_range(match[2]) for match in named}
    return _batch_range(text)


def gpus(text: str | None) -> list[int]:
    if text is not None and not re.fullmatch(r" *\d{1,4}( *, *\d{1,4})* *", text):
        raise BnnrtError(f"--gpus {text!r} is not a list of numbers, such as 0,1")
    return list(dict.fromkeys(map(int, text.split(",")))) if text else []


def _batch_range(text: str) -> Batches:
    if not re.fullmatch(r"\d{1,9}(:\d{1,9}:\d{1,9})?", text):
        raise BnnrtError(f"--batch {text!r} is not MIN:OPT:MAX, such as 1:32:256, or one size")
    least, usual, most = map(int, text.split(":") if ":" in text else [text] * 3)
    return least, usual, most


def _shape(text: str) -> tuple[str, int | Whole]:
    match = re.fullmatch(rf"(.+)=({_SIZE}(?:[x×,]{_SIZE})*)", text)
    if not match:
        raise BnnrtError(
            f"--shape {text!r} is not NAME=SIZE or NAME=SIZExSIZEx..., such as images=1x3x224x224, "
            f"where a size is one number or {RANGE}"
        )
    sizes = Whole(list(map(int, own.split(":"))) if ":" in own else int(own) for own in re.split("[x×,]", match[2]))
    return match[1], int(match[2]) if match[2].isdecimal() else sizes
