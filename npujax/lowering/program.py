"""Runs a planned program: its kernels in order, and the ops that stand between them."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from npujax.autoschedule.plan import KernelPlan
from npujax.graph.dims import Sizes
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.shapes import Shapes
from npujax.lowering import whole
from npujax.lowering.frame import Frame, Sites
from npujax.lowering.loops import run_nest
from npujax.ops.faults import Outcome
from npujax.ops.numerics import Numerics
from npujax.options import Options

Step = Node | KernelPlan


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
        true_sizes: Mapping[KernelPlan | None, Sizes] | None = None,
    ) -> Outcome:
        """With `true_sizes`, for the program under None and for each kernel, the arrays are padded."""
        frame = Frame(
            numerics, self.shapes, self.sizes, true_sizes[None] if true_sizes else self.sizes, self.sites
        )
        values: dict[Value, jax.Array] = {
            arg: numerics.hold(array, arg.type.dtype)
            for arg, array in zip(self.graph.args, arrays, strict=True)
        }
        for step in self.steps:
            if isinstance(step, Node):
                results = whole.run_node(frame, step, [values[value] for value in step.operands])
                values.update(zip(step.results, results, strict=True))
                continue
            kernel, true = step.planner.kernel, true_sizes[step] if true_sizes else step.sizes
            inner = dataclasses.replace(frame, shapes=step.schedule.shapes, sizes=step.sizes, true_sizes=true)
            results = run_nest(inner, step.nest, self.options, [values[arg] for arg in kernel.args])
            values.update(zip(kernel.results, results, strict=True))
        for value in self.graph.results:
            frame.doubt(values[value], value.type.dtype)
        found = frame.findings()
        outputs = tuple(numerics.release(jnp.asarray(values[v]), v.type.dtype) for v in self.graph.results)
        return Outcome(
            outputs, found.faults(self.sites) if frame.faults else None, found.doubt if frame.doubts else None
        )
