"""Groups the sizes of a graph into buckets, each of which one compilation serves.

Arrays are padded to a bucket's extents, and the true extents and tile sizes are run-time values.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from npujax.graph import dims
from npujax.graph.dims import Dim, Sizes
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.graph.shapes import Shapes
from npujax.runtime.graphs.program import Program
from npujax.runtime.graphs.signature import Signature
from npujax.runtime.graphs.sized import SizedGraph
from npujax.sweeps.buckets import Bucket, next_power_of_two

if TYPE_CHECKING:
    import jax

    from npujax.ops.faults import Outcome
    from npujax.ops.numerics import Numerics

COMPILATION_COST = 1 << 26  # the padded elements that run in the time of one compilation
_MOST_PADDED = 1 << 22  # merging never makes a bucket's largest tensor larger than this


class Padding:
    def __init__(self, program: Program) -> None:
        self._program = program
        fused = program.fused
        shapes = fused.shapes
        dynamic = {
            size for arg in fused.graph.args for size in shapes.shape(arg) if not isinstance(size, int)
        }
        self.symbols = sorted({*dynamic, *shapes.size_arguments.values()}, key=str)
        # The positions of the symbols that the graph forces to one value. These are not padded.
        self._fixed = {
            n for n, symbol in enumerate(self.symbols) if isinstance(shapes.canonical(symbol), int)
        }
        self._shapes = {shapes.shape(value) for value in fused.graph.values()}
        # The order of cores is drawn for their true count, and saturation turns NaN + padding into 0.
        may_pad = bool(self.symbols) and fused.options.order_seed is None and not fused.options.saturate
        scheduled = {node for kernel in fused.kernels if kernel.symbolic for node in kernel.graph.nodes}
        self.is_possible = may_pad and tolerates_padding(fused.graph, shapes, scheduled)
        self._is_possible_under: dict[tuple[int, ...], bool] = {}  # by tiling keys

    def extents(self, sized: SizedGraph) -> list[int]:
        """Return the numbers that vary in a bucket: the graph's sizes, then each kernel's tiles and cores."""
        sizes = sized.sizes or {}
        extents = [sizes[symbol] for symbol in self.symbols]
        for kernel in sized.scheduled.values():
            extents += [extent for name, extent in kernel.sizes.items() if name not in sizes]
        return extents

    def sizes(self, extents: Sequence[Any]) -> dict[Dim, Any]:
        """Return the graph's sizes, which `extents` starts with, by symbol."""
        return dict(zip(self.symbols, extents, strict=False))

    def elements(self, sizes: Sizes) -> int:
        """Return the elements of the largest tensor."""
        return max((math.prod(dims.evaluate(n, sizes) for n in shape) for shape in self._shapes), default=1)

    def has_empty_tensor(self, sizes: Sizes) -> bool:
        return any(dims.evaluate(size, sizes) == 0 for shape in self._shapes for size in shape)

    def tightest(self, signature: Signature) -> Bucket:
        """Return the smallest bucket that serves a signature."""
        sized = self._program.at(signature)
        keys = sized.tiling_keys
        if keys not in self._is_possible_under:
            schedules = (kernel.schedule for kernel in sized.scheduled.values())
            self._is_possible_under[keys] = self.is_possible and all(
                tolerates_padding(each.kernel, each.shapes, set(each.kernel.nodes)) for each in schedules
            )
        if self._is_possible_under[keys]:
            padded = tuple(
                extent if position in self._fixed else next_power_of_two(extent)
                for position, extent in enumerate(self.extents(sized))
            )
            elements = self.elements(self.sizes(padded))
            if elements <= COMPILATION_COST:
                return Bucket(keys, padded, only=None, elements=elements, example=signature)
        return Bucket.for_one(signature, keys, self.elements(sized.sizes or {}))

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        """Return `bucket`, padded to serve the sizes of `other` too."""
        if not (bucket.padded and other.padded):
            return bucket
        padded = tuple(map(max, bucket.padded, other.padded))
        return dataclasses.replace(bucket, padded=padded, elements=self.elements(self.sizes(padded)))

    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        """Map each bucket to the bucket in which its cases run, given the number of cases in each.

        Going from small to large, a bucket joins an earlier one and widens it, if the extra padding costs
        less than a compilation would. The choice is greedy, and affects only speed.
        """
        targets: list[Bucket] = []
        cases: Counter[int] = Counter()  # by position in `targets`
        chosen: dict[Bucket, int] = {}  # each bucket's position in `targets`
        padded = [bucket for bucket in counts if bucket.padded]
        for bucket in sorted(padded, key=lambda each: (each.elements, each.keys, each.padded)):
            # A candidate is (cost, position, bucket). The first one stands for a new compilation.
            candidates = [(COMPILATION_COST + counts[bucket] * bucket.elements, len(targets), bucket)]
            for number, target in enumerate(targets):
                if target.keys == bucket.keys:
                    wider = self.widened(target, bucket)
                    cost = (
                        cases[number] * (wider.elements - target.elements) + counts[bucket] * wider.elements
                    )
                    if wider.elements <= max(target.elements, bucket.elements, _MOST_PADDED):
                        candidates.append((cost, number, wider))
            _, number, target = min(candidates)
            if number == len(targets):
                targets.append(target)
            else:
                targets[number] = target
            cases[number] += counts[bucket]
            chosen[bucket] = number
        targets = [target.batched(cases[number]) for number, target in enumerate(targets)]
        return {each: targets[chosen[each]] if each.padded else each.batched(n) for each, n in counts.items()}

    def run(
        self, bucket: Bucket, numerics: Numerics, arrays: Sequence[jax.Array], extents: Sequence[jax.Array]
    ) -> Outcome:
        """Trace one case. `arrays` are its padded arguments, and `extents` its values of `self.extents`."""
        lowered = self._program.at(bucket.example).lowered
        if not bucket.padded:
            return lowered(numerics, arrays)
        padded = self.sizes(bucket.padded)
        true = self.sizes(extents)
        true_sizes: dict[Any, Sizes] = {None: true}  # by kernel, and under None for the nodes between them
        steps = list(lowered.steps)
        position = len(self.symbols)
        for number, kernel in enumerate(lowered.steps):
            if isinstance(kernel, Node):
                continue
            names = [name for name in kernel.sizes if name not in padded]
            own = slice(position, position + len(names))
            position = own.stop
            own_padded = dict(zip(names, bucket.padded[own], strict=True))
            steps[number] = dataclasses.replace(kernel, sizes=padded | own_padded)
            true_sizes[steps[number]] = true | dict(zip(names, extents[own], strict=True))
        return dataclasses.replace(lowered, steps=steps, sizes=padded)(numerics, arrays, true_sizes)


def tolerates_padding(graph: Graph, shapes: Shapes, scheduled: set[Node]) -> bool:
    """Whether the graph is known to give the right elements when each dynamic axis is padded at its end.

    Flattening an N x M tensor, for example, would put padding between true elements. `scheduled` has the ops
    whose lowering takes the true sizes at run time, and so can leave the padding out.
    """

    def is_static(values: Iterable[Value]) -> bool:
        return all(isinstance(size, int) for value in values for size in shapes.shape(value))

    def dynamic_structure(value: Value) -> list[Dim]:
        """Return the dynamic axes, with the product of the static ones between each two."""
        parts: list[Dim] = [1]
        for size in map(shapes.canonical, shapes.shape(value)):
            if isinstance(size, int):
                parts[-1] *= size
            else:
                parts += [size, 1]
        return parts

    def tolerates(node: Node) -> bool:
        if role(node) is Role.RESHAPE or node.op == "tensor.cast":
            return dynamic_structure(node.inputs[0]) == dynamic_structure(node.result)
        if role(node) is Role.EMPTY or node.op == "tensor.dim" or (is_tiled(node) and node in scheduled):
            return True
        return is_static((*node.operands, *node.results))

    sizes = [size for value in graph.values() for size in shapes.shape(value)]
    sizes += (side for each in shapes.requirements if each.is_equality for side in (each.left, each.right))
    return all(map(_is_plain, sizes)) and all(map(tolerates, graph.nodes))


def _is_plain(size: Dim) -> bool:
    """Whether it is a number or a symbol. An expansion by unit axes leaves a symbol divided by one."""
    if isinstance(size, int) or size.is_Symbol:
        return True
    return bool(size.args) and size.args[0].is_Symbol and size == dims.floor_div(size.args[0], 1)
