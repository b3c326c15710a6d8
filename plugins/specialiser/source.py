"""The source of one kernel: structs of constants and a template's instantiation. Only numbers reach it."""

import enum
from collections.abc import Mapping

import numpy as np

from bnnrt.core.layers import Port


def instantiate(
    header: str,
    kernel: str,
    structs: Mapping[str, Mapping[str, object]],
    bounds: tuple[int, int],
    arguments: str = "Arguments<1>",
    cluster: int = 1,
) -> str:
    """`bounds` are the threads of a block and the blocks that must fit on a multiprocessor."""
    return "\n".join(
        [
            f'#include "kernels/{header}"',
            *(_struct(name, constants) for name, constants in structs.items()),
            f'extern "C" __global__ __launch_bounds__({bounds[0]}, {bounds[1]})',
            *([f"__cluster_dims__(1, {cluster}, 1)"] if cluster > 1 else []),
            f"void bnnrt_kernel(const __grid_constant__ {arguments} arguments) {{",
            f"  {kernel}<{', '.join(structs)}>::run(arguments);",
            "}",
            "",
        ]
    )


def _struct(name: str, constants: Mapping[str, object]) -> str:
    lines = [f"  static constexpr {_declaration(key, value)};" for key, value in constants.items()]
    return "\n".join([f"struct {name} {{", *lines, "};"])


def _declaration(name: str, value: object) -> str:
    if isinstance(value, list):
        return f"{type(value[0]).__name__} {name}[] = {{{', '.join(map(_literal, value))}}}"
    return f"auto {name} = {_literal(value)}"


def _literal(value: object) -> str:
    """Python's enumerations and named tuples have C++ namesakes in plugins/cuda."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}::k{value.name.title().replace('_', '')}"
    if isinstance(value, tuple):
        return f"{type(value).__name__}{{{', '.join(map(_literal, value))}}}"
    if isinstance(value, np.ndarray):
        rows = (", ".join(f"{number:.9e}f" for number in row) for row in value.astype(np.float32))
        return "Matrix{{{" + "}, {".join(rows) + "}}}"
    if value is None:
        return f"{Port.__name__}{{}}"
    assert isinstance(value, int), value
    return str(value).lower()
