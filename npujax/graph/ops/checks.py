"""Checks of operand counts, types, ranks and sizes that many ops share. Each raises an error at the node."""

from collections.abc import Iterable

from npujax.diagnostics import error
from npujax.graph.dims import Shape
from npujax.graph.ir import INDEX, Node, Value
from npujax.graph.ops.row import Inference


def count(node: Node, *allowed: int) -> None:
    if len(node.inputs) not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise error("syntax", f"{node.op} takes {wanted} inputs here, not {len(node.inputs)}", node.at)


def tensors(node: Node, values: Iterable[Value]) -> None:
    for value in values:
        if not value.type.is_tensor:
            raise error("type", f"{node.op} needs a tensor, but {value} is {value.type}", node.at)


def indices(node: Node, values: Iterable[Value]) -> None:
    for value in values:
        if value.type != INDEX:
            raise error("type", f"{node.op} needs an index, but {value} is {value.type}", node.at)


def integers(node: Node, values: Iterable[Value]) -> None:
    for value in values:
        if value.type.dtype.is_float:
            raise error("type", f"{node.op} needs integers, but {value} is {value.type}", node.at)


def one_element_type(node: Node, values: Iterable[Value]) -> None:
    found = list(dict.fromkeys(str(value.type.element) for value in values))
    if len(found) > 1:
        raise error("type", f"{node.op} needs one element type, but has {' and '.join(found)}", node.at)


def alike(node: Node, *values: Value) -> None:
    """Require tensors of one element type and one rank."""
    tensors(node, values)
    one_element_type(node, values)
    one_rank(node, values)


def one_rank(node: Node, values: Iterable[Value]) -> None:
    found = list(dict.fromkeys(str(value.type.rank) for value in values))
    if len(found) > 1:
        raise error("shape", f"{node.op} needs tensors of one rank, not {' and '.join(found)}", node.at)


def axis(node: Node, number: int, least: int = 0) -> int:
    """Check an axis of the first input. With a negative `least`, axes may count from the end."""
    declared = node.inputs[0].type
    if not (least <= number < declared.rank and declared.rank):
        raise error("shape", f"{declared} has no axis {number}", node.at)
    return number % declared.rank


def same_sizes(node: Node, known: Inference, values: Iterable[Value], but: int | None = None) -> Shape:
    """Require one shape of all, except along the axis `but`. Return that of the first."""
    first, *others = values
    for other in others:
        for number, sizes in enumerate(zip(known.shape(other), known.shape(first), strict=True)):
            if number != but:
                known.require_equal(*sizes, node, f"axis {number} of {other} must equal that of {first}")
    return known.shape(first)
