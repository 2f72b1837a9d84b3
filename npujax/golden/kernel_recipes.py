"""Chooses the data for the arguments of a kernel that the usual random values would not suit."""

from collections.abc import Iterator

from npujax.golden.inputs import Recipe
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.copies import Holder, arguments_behind, calls_of, copies, scale_arguments
from npujax.ops.dtypes import I8, I32, DType

_BIASES = Recipe(parameters=(-10_000, 10_000))
_MX_SCALES = Recipe(parameters=(0.25, 4))
# With these factors, a sum of some hundred products spreads over most values of an 8-bit integer.
_FACTORS_OF_INTEGERS = Recipe(parameters=(0.0001, 0.001))
_FACTORS_OF_FLOATS = Recipe(parameters=(0.05, 0.5))


def special_recipes(analysis: Analysis) -> dict[int, Recipe]:
    """Return a recipe for each argument that serves as an index, a scale, or an integer of a product."""
    return _product_recipes(analysis) | _index_recipes(analysis)


def _product_recipes(analysis: Analysis) -> dict[int, Recipe]:
    products = calls_of(analysis, "matmul")
    recipes: dict[int, Recipe] = {}
    for product in products:
        a, b, start, _, _, _, *mx_scales = product.inputs
        recipes |= dict.fromkeys(arguments_behind(analysis, mx_scales), _MX_SCALES)
        if a.dtype == I8:
            recipes |= _for_type(analysis, I8, [a, b], Recipe(parameters=I8.limits))
            recipes |= _for_type(analysis, I32, [start], _BIASES)
    sums_integers = any(product.outputs[0].dtype == I32 for product in products)
    factors = _FACTORS_OF_INTEGERS if sums_integers else _FACTORS_OF_FLOATS
    return recipes | dict.fromkeys(scale_arguments(analysis), factors)


def _for_type(analysis: Analysis, dtype: DType, values: list[ir.Value], recipe: Recipe) -> dict[int, Recipe]:
    """Give the recipe to the arguments behind the values, but not to those that were cast to their type."""
    parameters = analysis.module.parameters
    return {n: recipe for n in arguments_behind(analysis, values) if parameters[n].dtype == dtype}


def _index_recipes(analysis: Analysis) -> dict[int, Recipe]:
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
            for source, target in copies(statement):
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
