"""How far rounding alone can move each output from its float64 value. docs/sweeps.md states the bound."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.golden.numbers import Array
from npujax.golden.sensitivity import EXACT_OPS
from npujax.graph.formula import Apply, Cast, Operand, walk
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import accumulates, formula_of, read_operands
from npujax.lowering import whole
from npujax.lowering.frame import Frame
from npujax.ops.dtypes import BOOL, DType

SUM_ROUNDINGS = 4  # a sum may be off by so many half ULPs of its summed magnitudes
# In 16 bits, that share of a long row exceeds any element. But roundings seldom all go one way, so there
# the summed magnitudes count for no more than the sum's own plus so many roots of the summed squares.
_ROOTS = 4
_SIGN_TRIALS = 16  # from which a PyPTO kernel's summed squares are estimated
_CORRECTLY_ROUNDED = EXACT_OPS - {"ldexp", "nextafter"}

Errors = dict[Value, jax.Array]  # bounds in float64; a value that is exact has none


def unit(dtype: DType) -> float:
    """The largest relative error of one rounding."""
    return 2.0 ** -(dtype.fraction_bits + 1)


def graph_bounds(frame: Frame, graph: Graph, arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Carry a bound beside each value of a float64 run on whole tensors."""
    values = {arg: frame.numerics.hold(x, arg.type.dtype) for arg, x in zip(graph.args, arrays, strict=True)}
    errors: Errors = {}
    products: dict[Value, float] = {}
    for node in graph.nodes:
        operands = [values[value] for value in node.operands]
        values.update(zip(node.results, whole.run_node(frame.inner(), node, operands), strict=True))
        if _is_sum(node):
            errors |= _of_sum(frame, node, values, errors, products)
        else:
            errors |= _of_other(frame, node, values, errors)
            products |= _narrow_products(node, products)
    return tuple(errors.get(value, jnp.zeros(frame.shape(value))) for value in graph.results)


def _is_sum(node: Node) -> bool:
    combiners = node.attrs.get("combiners")
    adds = set(combiners) <= {"arith.addf", "arith.mulf"} if combiners else accumulates(node)
    return adds and all(value.type.dtype.is_float for value in node.operands)


def _narrow_products(node: Node, known: Mapping[Value, float]) -> dict[Value, float]:
    """The result, if it is a narrow product or a widened copy of one, with the relative size of its ULP."""
    match None if node.body else formula_of(node):
        case Apply(name="mul", dtype=dtype) if _is_narrow(dtype):
            return {node.results[0]: 2 * unit(dtype)}
        case Cast(args=(Operand(number=n),)) as cast if node.operands[n] in known and _widens(cast):
            return {node.results[0]: known[node.operands[n]]}
    return {}


def _of_sum(
    frame: Frame,
    node: Node,
    values: Mapping[Value, jax.Array],
    errors: Errors,
    products: Mapping[Value, float],
) -> Errors:
    """Sums and products grow with the magnitude of each operand, so the magnitudes' growth bounds theirs."""
    sizes = [jnp.abs(values[value]) for value in node.operands]
    grown = [size + errors.get(value, 0.0) for size, value in zip(sizes, node.operands, strict=True)]
    # The roundings of a dot product's terms scatter as those of the sum do, so they are counted with them.
    scattered = products.get(node.operands[0], 0.0) * (
        list(node.attrs.get("combiners") or ()) == ["arith.addf"]
    )
    grown[0] = jnp.maximum(grown[0] - scattered * sizes[0], sizes[0])
    plain, larger = (whole.run_node(frame.inner(), node, each) for each in (sizes, grown))
    squares = whole.run_node(frame.inner(), node, [size * size for size in sizes])
    found = {}
    for value, low, high, square in zip(node.results, plain, larger, squares, strict=True):
        likely = jnp.minimum(low, jnp.abs(values[value]) + _ROOTS * jnp.sqrt(square))
        own = SUM_ROUNDINGS * unit(value.type.dtype) * (likely if _is_narrow(value.type.dtype) else low)
        found[value] = _finite(high - low + own + (scattered * likely if scattered else 0.0))
    return found


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _of_other(frame: Frame, node: Node, values: Mapping[Value, jax.Array], errors: Errors) -> Errors:
    """Move each operand to both ends of its bound. That follows steps too, as of `floor` or a comparison."""
    found: Errors = {}
    for number in read_operands(node):
        if (operand := node.operands[number]) not in errors:
            continue
        ends = []
        for moved in _ends(values[operand], errors[operand], operand.type.dtype):
            operands = [moved if n == number else values[value] for n, value in enumerate(node.operands)]
            ends.append(whole.run_node(frame.inner(), node, operands))
        for value, *results in zip(node.results, *ends, strict=True):
            centre = values[value].astype(jnp.float64)
            apart = jnp.stack([_finite(jnp.abs(each.astype(jnp.float64) - centre)) for each in results])
            found[value] = found.get(value, 0.0) + apart.max(0)
    if steps := _rounding_steps(node):
        value = node.results[0]
        dtype, centre, carried = value.type.dtype, values[value], found.get(value, 0.0)
        own = 2 * unit(dtype) * jnp.maximum(jnp.abs(centre), 2.0 ** (1 - dtype.bias))
        if len(steps) == 1 and (isinstance(steps[0], Cast) or steps[0].name in _CORRECTLY_ROUNDED):
            # An exact result gets no ULP, which a later cast or comparison would turn into a whole step.
            narrowed = lax.reduce_precision(centre, dtype.bits - dtype.fraction_bits - 1, dtype.fraction_bits)
            own = jnp.where((narrowed == centre) & (carried == 0), 0.0, own)
        found[value] = carried + _finite(own)
    return found


def _ends(x: jax.Array, bound: jax.Array, dtype: DType) -> Iterator[jax.Array]:
    if dtype == BOOL:
        yield x ^ (bound > 0)
    else:
        yield from (x + bound.astype(x.dtype), x - bound.astype(x.dtype))


def _rounding_steps(node: Node) -> list[Apply | Cast]:
    formula = None if node.body else formula_of(node)
    if not (formula and node.results[0].type.dtype.is_float):
        return []
    return [
        step
        for step in walk(formula)
        if isinstance(step, Apply) or (isinstance(step, Cast) and not _widens(step))
    ]


def _widens(cast: Cast) -> bool:
    return cast.args[0].dtype.is_float and cast.dtype.bits > cast.args[0].dtype.bits


def _finite(bound: jax.Array) -> jax.Array:
    """A bound that is infinite would excuse anything."""
    return jnp.where(jnp.isfinite(bound), bound, 0.0)


def kernel_bounds(
    run: Callable[[list[list[Array]]], list[Sequence[Array]]],
    arrays: Sequence[Array],
    dtypes: Sequence[DType],
) -> list[Array]:
    """For a PyPTO kernel, given a function that runs it in float64, and the types of its outputs.

    The kernel gives its own summed magnitudes when it is run on magnitudes, if doubling those doubles or
    quadruples the result, as for sums and dot products. Any other gets what a nudge of its inputs does.
    """
    nudge = 2.0**-30

    def changed(change: Callable[[Array], Array]) -> list[Array]:
        return [np.asarray(change(x)) if x.dtype == np.float64 else x for x in arrays]

    with np.errstate(all="ignore"):
        changes: list[Callable[[Array], Array]] = [
            np.abs,
            lambda x: 2 * np.abs(x),
            # The slope between two nudges leaves out a step at the input itself, as of ceil at 3.
            lambda x: x + nudge * np.abs(x),
            lambda x: x + 2 * nudge * np.abs(x),
        ]
        signs = np.random.default_rng(0)
        if any(map(_is_narrow, dtypes)):  # under random signs, a sum's mean square is its summed squares
            changes += [lambda x: np.copysign(x, signs.random(x.shape) - 0.5)] * _SIGN_TRIALS
        bounds = []
        for dtype, plain, sized, doubled, nudged, further, *signed in zip(
            dtypes, *run([list(arrays), *map(changed, changes)]), strict=True
        ):
            magnitude = np.zeros(plain.shape)
            if dtype.is_float:
                scales = (doubled == 2 * sized) | (doubled == 4 * sized)
                magnitude = np.fmax(np.abs(sized) * scales, np.abs(further - nudged) / nudge)
            if _is_narrow(dtype):
                likely = np.abs(plain) + _ROOTS * np.sqrt(np.mean(np.square(signed), axis=0))
                magnitude = np.where(scales, np.fmin(magnitude, likely), magnitude)
            bounds.append(np.where(np.isfinite(magnitude), SUM_ROUNDINGS * unit(dtype) * magnitude, 0.0))
    return bounds
