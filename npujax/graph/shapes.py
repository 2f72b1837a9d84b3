"""Shape inference: the shape of every value in terms of the arguments' sizes.

A condition on static sizes is checked at once. One on dynamic sizes is kept as a `Requirement`, and checked
when the arguments are known.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from npujax.diagnostics import Error, error
from npujax.graph import dims
from npujax.graph.bodies import body_of, split_captures
from npujax.graph.dims import Dim, Shape, Sizes
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import OPS, loops
from npujax.graph.ops.row import Indexing


@dataclass(frozen=True)
class Requirement:
    """A condition that `node` puts on two sizes. `what` words it for the error message."""

    left: Dim
    right: Dim
    is_equality: bool  # else left <= right
    node: Node
    what: str

    def check(self, sizes: Sizes) -> None:
        left = dims.evaluate(self.left, sizes)
        right = dims.evaluate(self.right, sizes)
        if left > right or (self.is_equality and left < right):
            if self.left == 0 and not self.is_equality:
                which = "it" if isinstance(self.right, int) else self.right
                raise error("shape", f"{self.what}, but {which} is {right}", self.node.at)
            relation = "is not" if self.is_equality else "exceeds"
            raise error("shape", f"{self.what}, but {left} {relation} {right}", self.node.at)


class Shapes:
    """The result of `infer_shapes`. A dynamic size is a symbol, such as `x.0` for axis 0 of `%x`."""

    def __init__(self, given: Mapping[Value, Shape]) -> None:
        self._shapes = dict(given)
        self._producers: dict[Value, Node] = {}
        self._integers: dict[Value, Dim] = {}
        self._same_as: dict[Dim, Dim] = {}
        self.requirements: list[Requirement] = []
        self.size_arguments: dict[Value, Dim] = {}  # the scalar arguments that some shape depends on

    def shape(self, value: Value) -> Shape:
        return self._shapes[value]

    def integer(self, value: Value, user: Node) -> Dim:
        """Return the value of an integer scalar as a size, or raise an error at `user`."""
        if value.type.is_tensor or value.type.dtype.is_float:
            raise error("type", f"{value} must be an index, but is {value.type}", user.at)
        if value not in self._integers:
            node = self._producers.get(value)
            rule = OPS[node.op].integer if node else None
            if node is None:
                self.size_arguments[value] = self._integers[value] = dims.symbol(value.name[1:])
            elif rule:
                try:
                    self._integers[value] = dims.plain(rule(node, self))
                except ZeroDivisionError:
                    raise error("divide-by-zero", "a size is divided by zero", node.at) from None
            else:
                raise error("unsupported", f"a size that is computed by {node.op}", user.at)
        return self._integers[value]

    def known_integer(self, value: Value, user: Node) -> Dim | None:
        """Return the value of an integer scalar, if constants and sizes alone determine it."""
        pending = [value]
        seen = set()
        while pending:
            item = pending.pop()
            if item in seen or self.is_size(item, user):
                continue
            node = self._producers.get(item)
            if node is None or not OPS[node.op].integer:
                return None
            seen.add(item)
            pending += node.inputs
        return self.integer(value, user)

    def is_size(self, value: Value, user: Node) -> bool:
        return value in self._integers

    def inside(self, loop: Node) -> Shapes:
        """Return the shapes in the body of an `scf.for`, and adopt the body's requirements."""
        inner = _LoopShapes(self, loop)
        self.requirements += [new for new in inner.requirements if new not in self.requirements]
        return inner

    def require_equal(self, a: Dim, b: Dim, node: Node, what: str) -> None:
        if a != b:
            self._require(Requirement(a, b, True, node, what))
            a, b = self.canonical(a), self.canonical(b)
            if a != b and not (isinstance(a, int) and isinstance(b, int)):
                alias, representative = (a, b) if isinstance(b, int) else (b, a)
                self._same_as[alias] = representative

    def require_at_most(self, a: Dim, b: Dim, node: Node, what: str) -> None:
        self._require(Requirement(a, b, False, node, what))

    def _require(self, requirement: Requirement) -> None:
        if isinstance(requirement.left, int) and isinstance(requirement.right, int):
            requirement.check({})
        else:
            self.requirements.append(requirement)

    def canonical(self, dim: Dim) -> Dim:
        """Return one representative for all the sizes that the requirements make equal."""
        while dim in self._same_as:
            dim = self._same_as[dim]
        return dim

    def check(self, sizes: Sizes) -> None:
        """Refuse arguments whose sizes do not fit together."""
        for requirement in self.requirements:
            try:
                requirement.check(sizes)
            except ZeroDivisionError:
                raise error("divide-by-zero", "a size is divided by zero", requirement.node.at) from None

    def extended(self, graph: Graph) -> Shapes:
        """Return these shapes, and those of the values that a pass has added in `graph`."""
        shapes = Shapes({})
        vars(shapes).update({name: known.copy() for name, known in vars(self).items()})
        shapes.infer(node for node in graph.nodes if node.results and node.results[0] not in self._shapes)
        return shapes

    def infer(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            rule = OPS[node.op].shapes
            maps = loops(node)
            found: Sequence[Shape] = ()
            if maps:
                found = self._by_loops(node, maps)
            elif rule:
                found = rule(node, self)
            for value, shape in zip(node.results, found, strict=True):
                self._producers[value] = node
                self._shapes[value] = self._as_declared(node, value, shape)
            if node.op == "tensor.dim":
                self.integer(node.result, node)

    def _by_loops(self, node: Node, maps: Indexing) -> list[Shape]:
        """Return the result shapes of an op whose operands must agree on the length of each loop."""
        first: dict[int, tuple[Dim, Value, int]] = {}
        for value, along in zip(node.operands, maps.operands, strict=True):
            for axis, (loop, size) in enumerate(zip(along, self._shapes[value], strict=True)):
                extent, other, other_axis = first.setdefault(loop, (size, value, axis))
                if extent != size:
                    what = f"axis {axis} of {value} must equal axis {other_axis} of {other}"
                    self.require_equal(size, extent, node, what)
        if len(first) != maps.rank:
            raise _no_size(node)
        return [tuple(first[loop][0] for loop in along) for along in maps.results]

    def _as_declared(self, node: Node, value: Value, shape: Shape) -> Shape:
        if len(shape) != value.type.rank:
            raise error("shape", f"{node.op} gives rank {len(shape)} here, not {value.type}", node.at)
        pairs = list(zip(value.type.shape, map(dims.plain, shape), strict=True))
        for axis, (declared, size) in enumerate(pairs):
            if declared is not None and declared != size:
                self.require_equal(
                    size, declared, node, f"axis {axis} of {value} must be as {value.type} says"
                )
        return tuple(size if declared is None else declared for declared, size in pairs)


class _LoopShapes(Shapes):
    """The shapes in the body of an `scf.for`. Sizes may come from outside, but not from the loop's state."""

    def __init__(self, outer: Shapes, loop: Node) -> None:
        body = body_of(loop)
        super().__init__(dict(zip(body.args, map(outer.shape, loop.inputs[2:]), strict=True)))
        self._outer = outer
        captures = (split_captures(loop, values)[1] for values in (body.args, loop.inputs))
        self._captured = dict(zip(*captures, strict=True))
        self.infer(body.nodes)

    def is_size(self, value: Value, user: Node) -> bool:
        if value in self._captured:
            return self._outer.known_integer(self._captured[value], user) is not None
        return super().is_size(value, user)

    def integer(self, value: Value, user: Node) -> Dim:
        if value in self._captured:
            return self._outer.integer(self._captured[value], user)
        if value not in self._producers:
            raise error("unsupported", f"a size that depends on {value}, which changes in the loop", user.at)
        return super().integer(value, user)


def _no_size(node: Node) -> Error:
    return error("shape", f"no operand of {node.op} has the shape of its result", node.at)


def argument_shapes(graph: Graph) -> Mapping[Value, Shape]:
    def size(value: Value, axis: int, declared: int | None) -> Dim:
        return dims.symbol(f"{value.name[1:]}.{axis}") if declared is None else declared

    return {arg: tuple(size(arg, *item) for item in enumerate(arg.type.shape)) for arg in graph.args}


def _tie_named_axes(graph: Graph, shapes: Shapes) -> None:
    first: dict[str, tuple[Value, int]] = {}
    header = Node("func.func", (), (), graph.args, at=graph.at)
    for arg in graph.args:
        for axis, name in enumerate(arg.axis_names):
            if name:
                other, other_axis = first.setdefault(name, (arg, axis))
                what = f"axis {axis} of {arg} and axis {other_axis} of {other} are both {name}"
                shapes.require_equal(shapes.shape(arg)[axis], shapes.shape(other)[other_axis], header, what)


def infer_shapes(graph: Graph) -> Shapes:
    """Infer the shapes of a graph without calls. What can be checked without arguments is checked now."""
    shapes = Shapes(argument_shapes(graph))
    _tie_named_axes(graph, shapes)
    shapes.infer(graph.nodes)
    return shapes
