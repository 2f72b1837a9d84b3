"""Groups the sizes of a program into buckets, each of which one compilation serves.

Arrays are padded to a bucket's rooms, and the true extents and tile sizes are run-time values.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from npujax.graph import dims
from npujax.graph.dims import Dim, Sizes
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.graph.shapes import Shapes
from npujax.runtime.graphs.program import Program, Signature
from npujax.runtime.graphs.sized import SizedGraph

if TYPE_CHECKING:
    import jax

    from npujax.lowering.program import Lowered
    from npujax.ops.faults import Outcome
    from npujax.ops.numerics import Numerics

COMPILATION_COST = 1 << 26  # the padded elements that run in the time of one compilation
_MOST_PADDED = 1 << 22  # merging never makes a bucket's largest tensor larger than this
_BATCH_ELEMENTS, _MOST_MEMBERS = 1 << 19, 64


@dataclass(frozen=True)
class Bucket:
    keys: tuple[int, ...]  # the tiling key of each kernel
    rooms: tuple[int, ...]  # an upper bound for each of `Buckets.numbers`; none if nothing is padded
    exact: Signature | None  # the one signature that it serves, if nothing is padded
    members: int = 1  # of a batch
    elements: int = field(default=1, compare=False)  # of its largest tensor
    example: Signature = field(default=(), compare=False)  # any that it serves

    def batched(self, cases: int) -> Bucket:
        fitting = max(_BATCH_ELEMENTS // max(self.elements, 1), 1)
        return dataclasses.replace(self, members=min(_room(cases), _room(fitting + 1) // 2, _MOST_MEMBERS))


class Buckets:
    def __init__(self, program: Program) -> None:
        self._program, self._planner = program, program._planner
        graph, shapes = self._planner.graph, self._planner.shapes
        sizes = (size for arg in graph.args for size in shapes.shape(arg) if not isinstance(size, int))
        self.symbols = sorted({*sizes, *shapes.size_arguments.values()}, key=str)
        self._is_fixed = [isinstance(shapes.canonical(symbol), int) for symbol in self.symbols]
        self._shapes = {shapes.shape(value) for value in graph.values()}
        options = self._planner.options
        # The order of cores is drawn for their true count, and saturation turns NaN + padding into 0.
        may_pad = bool(self.symbols) and options.order_seed is None and not options.saturate
        scheduled = {
            node for kernel in self._planner.kernels if kernel.planner for node in kernel.graph.nodes
        }
        self.can_pad = may_pad and tolerates_padding(graph, shapes, scheduled)
        self._keys_can_pad: dict[tuple[int, ...], bool] = {}

    def plan(self, signature: Signature) -> SizedGraph:
        return self._program._at(signature).plan

    def numbers(self, plan: SizedGraph) -> list[int]:
        """The program's sizes, and then each kernel's tile sizes and core counts."""
        sizes = plan.sizes or {}
        own = (
            n for kernel in plan.scheduled.values() for name, n in kernel.sizes.items() if name not in sizes
        )
        return [*(sizes[symbol] for symbol in self.symbols), *own]

    def sizes(self, numbers: Sequence[Any]) -> dict[Dim, Any]:
        return dict(zip(self.symbols, numbers, strict=False))

    def elements(self, sizes: Sizes) -> int:
        """Of the largest tensor."""
        return max((math.prod(dims.evaluate(n, sizes) for n in shape) for shape in self._shapes), default=1)

    def has_nothing(self, sizes: Sizes) -> bool:
        return any(dims.evaluate(size, sizes) == 0 for shape in self._shapes for size in shape)

    def tightest(self, signature: Signature) -> Bucket:
        plan = self.plan(signature)
        keys = tuple(kernel.tiling.key for kernel in plan.scheduled.values())
        if keys not in self._keys_can_pad:
            schedules = (kernel.schedule for kernel in plan.scheduled.values())
            self._keys_can_pad[keys] = self.can_pad and all(
                tolerates_padding(each.kernel, each.shapes, set(each.kernel.nodes)) for each in schedules
            )
        elements = self.elements(plan.sizes or {})
        numbers = self.numbers(plan)
        fixed = self._is_fixed + [False] * (len(numbers) - len(self.symbols))
        rooms = tuple(n if is_fixed else _room(n) for n, is_fixed in zip(numbers, fixed, strict=True))
        if self._keys_can_pad[keys] and (padded := self.elements(self.sizes(rooms))) <= COMPILATION_COST:
            return Bucket(keys, rooms, None, 1, padded, signature)
        return Bucket(keys, (), signature, 1, elements, signature)

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        """`bucket`, with room for the sizes of `other` too."""
        if not (bucket.rooms and other.rooms):
            return bucket
        rooms = tuple(map(max, bucket.rooms, other.rooms))
        return dataclasses.replace(bucket, rooms=rooms, elements=self.elements(self.sizes(rooms)))

    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        """Give each bucket a home, shared wherever the padding costs less than a compilation would."""
        homes: list[Bucket] = []
        cases: Counter[int] = Counter()
        chosen: dict[Bucket, int] = {}
        padded = [bucket for bucket in counts if bucket.rooms]
        for bucket in sorted(padded, key=lambda each: (each.elements, each.keys, each.rooms)):
            offers = [(COMPILATION_COST + counts[bucket] * bucket.elements, len(homes), bucket)]
            for number, home in enumerate(homes):
                if home.keys == bucket.keys:
                    wider = self.widened(home, bucket)
                    cost = cases[number] * (wider.elements - home.elements) + counts[bucket] * wider.elements
                    if wider.elements <= max(home.elements, bucket.elements, _MOST_PADDED):
                        offers.append((cost, number, wider))
            _, number, home = min(offers)
            homes[number : number + 1] = [home]
            cases[number] += counts[bucket]
            chosen[bucket] = number
        homes = [home.batched(cases[number]) for number, home in enumerate(homes)]
        return {each: homes[chosen[each]] if each.rooms else each.batched(n) for each, n in counts.items()}

    def run(
        self, bucket: Bucket, numerics: Numerics, arrays: Sequence[jax.Array], numbers: Sequence[jax.Array]
    ) -> Outcome:
        """Trace one case, given its padded arrays and its `numbers`."""
        lowered: Lowered = self._program._at(bucket.example).lowered
        if not bucket.rooms:
            return lowered(numerics, arrays)
        rooms, true = self.sizes(bucket.rooms), self.sizes(numbers)
        rest = iter(list(zip(bucket.rooms, numbers, strict=True))[len(self.symbols) :])
        true_sizes: dict[Any, Sizes] = {None: true}
        roomy = {}
        for kernel in lowered.steps:
            if not isinstance(kernel, Node):
                own = {name: next(rest) for name in kernel.sizes if name not in rooms}
                roomy[kernel] = dataclasses.replace(kernel, sizes=rooms | {k: v[0] for k, v in own.items()})
                true_sizes[roomy[kernel]] = true | {k: v[1] for k, v in own.items()}
        steps = [step if isinstance(step, Node) else roomy[step] for step in lowered.steps]
        return dataclasses.replace(lowered, steps=steps, sizes=rooms)(numerics, arrays, true_sizes)


def tolerates_padding(graph: Graph, shapes: Shapes, scheduled: set[Node]) -> bool:
    """Whether padding at the end of each dynamic axis stays there, and out of every true element."""

    def is_static(values: Iterable[Value]) -> bool:
        return all(isinstance(size, int) for value in values for size in shapes.shape(value))

    def outline(value: Value) -> list[Dim]:
        """The dynamic axes, with the product of the static ones between each two."""
        parts: list[Dim] = [1]
        for size in map(shapes.canonical, shapes.shape(value)):
            parts[-1:] = [parts[-1] * size] if isinstance(size, int) else [parts[-1], size, 1]
        return parts

    def tolerates(node: Node) -> bool:
        if role(node) is Role.RESHAPE or node.op == "tensor.cast":
            return outline(node.inputs[0]) == outline(node.result)
        if role(node) is Role.EMPTY or node.op == "tensor.dim" or (is_tiled(node) and node in scheduled):
            return True
        return is_static((*node.operands, *node.results))

    sizes = [size for value in graph.values() for size in shapes.shape(value)]
    sizes += (side for each in shapes.requirements if each.is_equality for side in (each.left, each.right))
    return all(map(_is_plain, sizes)) and all(map(tolerates, graph.nodes))


def _is_plain(size: Dim) -> bool:
    """A number or a symbol. An expansion by unit axes leaves a symbol divided by one."""
    if isinstance(size, int) or size.is_Symbol:
        return True
    return bool(size.args) and size.args[0].is_Symbol and size == dims.floor_div(size.args[0], 1)


def _room(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
