"""Runs a planned program: its kernels in order, and the ops that stand between them."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.graph.dims import Sizes
from npujax.graph.ir import Graph, Node
from npujax.graph.moves import moved_from
from npujax.graph.shapes import Shapes
from npujax.lowering import whole
from npujax.lowering.frame import Frame, Sites
from npujax.lowering.loops import run_nest
from npujax.ops.dtypes import BF16, F16
from npujax.ops.faults import Outcome
from npujax.ops.numerics import Numerics, Path
from npujax.ops.xla import has_nan
from npujax.options import Options

Step = Node | ScheduledKernel


@dataclasses.dataclass(frozen=True)
class Lowered:
    graph: Graph
    shapes: Shapes
    steps: Sequence[Step]
    sizes: Sizes
    options: Options
    sites: Sites

    def __call__(
        self,
        numerics: Numerics,
        arrays: Sequence[jax.Array],
        true_sizes: Mapping[ScheduledKernel | None, Sizes] | None = None,
    ) -> Outcome:
        """With `true_sizes`, for the program under None and for each kernel, the arrays are padded."""
        frame = Frame(
            numerics, self.shapes, self.sizes, true_sizes[None] if true_sizes else self.sizes, self.sites
        )
        # The fast path screens an argument's elements tile by tile, and not at all if they are only moved.
        values = {
            arg: numerics.take(x, arg.type.dtype) for arg, x in zip(self.graph.args, arrays, strict=True)
        }
        unscreened = set(values)
        given = {
            arg: x
            for arg, x in zip(self.graph.args, arrays, strict=True)
            if numerics.path is Path.FAST and arg.type.dtype in (F16, BF16)
        }
        for step in self.steps:
            if isinstance(step, Node):
                unscreened |= moved_from(unscreened.intersection(step.inputs), [step])
                operands = [
                    numerics.screen(values[v], v.type.dtype)
                    if v in unscreened and step.results[0] not in unscreened
                    else values[v]
                    for v in step.operands
                ]
                values.update(zip(step.results, whole.run_node(frame, step, operands), strict=True))
                continue
            kernel, scheduled = step.symbolic.kernel, step.schedule.kernel
            moved = moved_from(unscreened.intersection(kernel.args), scheduled.nodes)
            true = true_sizes[step] if true_sizes else step.sizes
            inner = dataclasses.replace(frame, shapes=step.schedule.shapes, sizes=step.sizes, true_sizes=true)
            held = [values[arg] for arg in kernel.args]
            results = run_nest(inner, step.nest, self.options, held, moved, given)
            values.update(zip(kernel.results, results, strict=True))
            unscreened.update(
                v for v, own in zip(kernel.results, scheduled.results, strict=True) if own in moved
            )
        outputs = tuple(numerics.decode(jnp.asarray(values[v]), v.type.dtype) for v in self.graph.results)
        for value, output in zip(self.graph.results, outputs, strict=True):
            if numerics.path is Path.FAST and value.type.dtype.is_float and value not in unscreened:
                frame.doubts.append(has_nan(output))
        found = frame.findings()
        return Outcome(
            outputs, found.faults(self.sites) if frame.faults else None, found.doubt if frame.doubts else None
        )
