"""Runs a scheduled graph: its fused kernels in order, and the nodes that stand between them."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.graph.dims import Sizes
from npujax.graph.ir import Graph, Node
from npujax.graph.shapes import Shapes
from npujax.lowering import whole
from npujax.lowering.frame import Frame, Sites
from npujax.lowering.loops import run_nest
from npujax.ops.dtypes import BF16, F16
from npujax.ops.evaluate import Evaluator
from npujax.ops.faults import Outcome
from npujax.ops.numerics import Numerics, Path
from npujax.ops.xla import any_nan
from npujax.options import Options


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A graph at one set of sizes, as a function that JAX can trace."""

    graph: Graph
    shapes: Shapes
    steps: Sequence[Node | ScheduledKernel]
    sizes: Sizes
    options: Options
    sites: Sites

    def __call__(
        self,
        numerics: Numerics,
        arrays: Sequence[jax.Array],
        true_sizes: Mapping[ScheduledKernel | None, Sizes] | None = None,
    ) -> Outcome:
        """Trace the graph on `arrays`, which has one array for each argument.

        If the arrays are padded, `true_sizes` gives the sizes without padding: by kernel, and under the key
        None for the nodes between kernels.
        """
        math = Evaluator(numerics, find_nans=any_nan)
        frame = Frame(
            math, self.shapes, self.sizes, true_sizes[None] if true_sizes else self.sizes, self.sites
        )
        arguments = dict(zip(self.graph.args, arrays, strict=True))
        values = {arg: math.from_argument(x, arg.type.dtype) for arg, x in arguments.items()}
        holds_raw_bits = numerics.path in (Path.FAST, Path.EXACT) and not numerics.float64
        narrow = {arg: x for arg, x in arguments.items() if holds_raw_bits and arg.type.dtype in (F16, BF16)}
        for step in self.steps:
            if isinstance(step, Node):
                results = whole.evaluate_node(frame, step, [values[value] for value in step.operands])
                values.update(zip(step.results, results, strict=True))
            else:
                kernel = step.symbolic.kernel
                true = true_sizes[step] if true_sizes else step.sizes
                inner = dataclasses.replace(
                    frame, shapes=step.schedule.shapes, sizes=step.sizes, true_sizes=true
                )
                results = run_nest(
                    inner, step.nest, self.options, [values[arg] for arg in kernel.args], narrow
                )
                values.update(zip(kernel.results, results, strict=True))
        outputs = tuple(math.to_result(values[value]) for value in self.graph.results)
        found = frame.findings()
        faults = found.faults(self.sites) if frame.faults else None
        return Outcome(outputs, faults, found.needs_exact if math.needs_exact else None)
