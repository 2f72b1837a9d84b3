"""What a program does with each of its arguments, for those who make its inputs."""

from dataclasses import dataclass
from typing import Literal

from npujax.graph.ir import Graph, Value
from npujax.graph.ops import is_view, read_operands, role
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import DType

Use = Literal["read", "written", "accumulated"]  # "accumulated": nothing but atomics touches it


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for a scalar; dynamic sizes that must be equal have one name
    use: Use
    size: str | None = None  # for a scalar that sets a size, that size's name


def uses(graph: Graph) -> dict[Value, Use]:
    """How each argument is used, by itself or through reshapes and slices."""
    found: dict[Value, set[Use]] = {value: set() for value in graph.values()}
    for value in graph.results:
        found[value].add("read")
    for node in reversed(graph.nodes):
        read = read_operands(node)
        for number, value in enumerate(node.operands):
            if is_view(node) and number == 0:
                found[value] |= found[node.result]
            elif number in read:
                found[value].add("accumulated" if role(node) is Role.STORE and number == 1 else "read")
            elif number >= len(node.inputs):
                found[value].add("written")
    order: tuple[Use, ...] = ("read", "accumulated", "written")
    return {arg: next((use for use in order if use in found[arg]), "read") for arg in graph.args}
