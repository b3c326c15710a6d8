"""The source of one kernel: structs of constants and a template's instantiation. Only numbers reach it."""

import enum
from collections.abc import Iterator, Mapping

import numpy as np

from bnnrt.core.expressions import Size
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
    sizes = sizes_in(structs)
    general = f", const __grid_constant__ Sizes<{len(sizes)}>" if sizes else ""
    return "\n".join(
        [
            f'#include "kernels/{header}"',
            *(_struct(name, constants, sizes) for name, constants in structs.items()),
            f'extern "C" __global__ __launch_bounds__({bounds[0]}, {bounds[1]})',
            *([f"__cluster_dims__(1, {cluster}, 1)"] if cluster > 1 else []),
            f"void bnnrt_kernel(const __grid_constant__ {arguments} arguments{general}) {{",
            f"  {kernel}<{', '.join(structs)}>::run(arguments);",
            "}",
            "",
        ]
    )


def sizes_in(structs: Mapping[str, Mapping[str, object]]) -> tuple[int, ...]:
    """Those that vary, in the order in which the kernel is passed them."""

    def within(value: object) -> Iterator[Size]:
        if isinstance(value, Size):
            yield value
        elif isinstance(value, tuple | list):
            yield from (size for own in value for size in within(own))

    return tuple(dict.fromkeys(within([list(constants.values()) for constants in structs.values()])))


def _struct(name: str, constants: Mapping[str, object], sizes: tuple[int, ...]) -> str:
    lines = [f"  static constexpr {_declaration(key, value, sizes)};" for key, value in constants.items()]
    return "\n".join([f"struct {name} {{", *lines, "};"])


def _declaration(name: str, value: object, sizes: tuple[int, ...]) -> str:
    if isinstance(value, list):
        return f"{type(value[0]).__name__} {name}[] = {{{', '.join(_literal(own, sizes) for own in value)}}}"
    return f"auto {name} = {_literal(value, sizes)}"


def _literal(value: object, sizes: tuple[int, ...]) -> str:
    """Python's enumerations and named tuples have C++ namesakes in plugins/cuda."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}::k{value.name.title().replace('_', '')}"
    if isinstance(value, tuple):
        return f"{type(value).__name__}{{{', '.join(_literal(own, sizes) for own in value)}}}"
    if isinstance(value, Size):
        return f"Size{{~{sizes.index(value)}}}"
    if isinstance(value, np.ndarray):
        rows = (", ".join(f"{number:.9e}f" for number in row) for row in value.astype(np.float32))
        return "Matrix{{{" + "}, {".join(rows) + "}}}"
    if value is None:
        return f"{Port.__name__}{{}}"
    assert isinstance(value, int), value
    return str(value).lower()
