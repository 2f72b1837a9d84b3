"""Finds the integer arguments of a kernel that become indices, so that drawn inputs stay in bounds."""

from collections.abc import Iterator

from npujax.golden.inputs import Recipe
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis

Holder = ir.Value | ir.Allocation


def index_recipes(analysis: Analysis) -> dict[int, Recipe]:
    """Return a range for each argument that becomes an index unchanged, or bounds a loop that does."""
    sizes: dict[Holder, int] = {}
    loop_bounds: set[Holder] = set()

    def limit(holder: Holder, size: int, *, bounds_loop: bool = False) -> None:
        if isinstance(holder, ir.Const) or holder.dtype.is_float:
            return
        sizes[holder] = min(sizes.get(holder, size), size)
        if bounds_loop:
            loop_bounds.add(holder)

    before = None
    while before != (sizes, loop_bounds):
        before = (dict(sizes), set(loop_bounds))
        for statement in reversed(analysis.statements):
            for index, size in _indices(statement):
                limit(index, size)
            if isinstance(statement, ir.For) and statement.result in sizes:
                for end in (statement.start, statement.stop):
                    limit(end, sizes[statement.result] + 1, bounds_loop=True)
            for source, target in _copies(statement):
                if target in sizes:
                    limit(source, sizes[target], bounds_loop=target in loop_bounds)
    return {
        number: Recipe(parameters=(0, max(sizes[each.holds] - 1, 0)), ascending=each.holds in loop_bounds)
        for number, each in enumerate(analysis.module.parameters)
        if each.holds in sizes
    }


def _indices(statement: ir.Statement) -> Iterator[tuple[ir.Value, int]]:
    """Yield each index of a statement, with the size that it must stay below."""
    if isinstance(statement, ir.Load | ir.Store | ir.Atomic):
        yield from zip(statement.index, statement.view.shape, strict=False)
    elif isinstance(statement, ir.Call) and statement.op == "scatter":
        rows, columns = statement.outputs[0].shape
        yield statement.inputs[1], rows * columns


def _copies(statement: ir.Statement) -> Iterator[tuple[Holder, Holder]]:
    """Yield the source and the target, if the statement passes an integer on unchanged."""
    if isinstance(statement, ir.Let | ir.Assign | ir.Cast | ir.Bitcast | ir.Shuffle):
        yield statement.value, statement.result
    elif isinstance(statement, ir.Load | ir.ReadRegion):
        yield statement.views_read()[0].allocation, statement.result
    elif isinstance(statement, ir.Store):
        yield statement.value, statement.view.allocation
    elif isinstance(statement, ir.Transfer):
        yield statement.views_read()[0].allocation, statement.views_written()[0].allocation
