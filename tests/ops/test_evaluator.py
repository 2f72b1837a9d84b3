"""The evaluator's guard, on every row: a fast run that raises no flag has the bits of the exact run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.dtypes import BF16, BY_NUMPY, F32, I32
from npujax.ops.elementwise import OPS
from npujax.ops.evaluate import Evaluator
from npujax.ops.modes import Rounding
from npujax.ops.numerics import Numerics, Path

ORDINARY = [0.75, 1.5]
TINY = [1e-45, -1e-40, 1e-38, 1e-32, 1e-20]
SPECIAL = [0.0, -0.0, np.inf, np.nan, 3e38]


def evaluated(path, compute, operands, active):
    """Run `compute` on each member of a batch. Return the results' bits, and who needs the exact path."""

    def member(arrays, is_active):
        math = Evaluator(Numerics(path))
        memory = math.numerics.for_memory
        loaded = [math.from_memory(memory.encode(x, BY_NUMPY[x.dtype]), BY_NUMPY[x.dtype]) for x in arrays]
        results = [
            memory.decode(math.to_memory(x, is_active), x.dtype) for x in compute(math, loaded, is_active)
        ]
        return results, jnp.stack([jnp.bool_(False), *map(jnp.any, math.needs_exact)]).any()

    with jax.enable_x64(True):
        results, needs_exact = jax.jit(jax.vmap(member))(operands, active)
    return [np.asarray(x).reshape(len(active), -1).view(np.uint8) for x in results], np.asarray(needs_exact)


def assert_guarded(compute, operands):
    """The first member is ordinary. Each runs once as an active lane, and once as an inactive one."""
    count = len(operands[0])
    operands = [np.concatenate([x, x]) for x in operands]
    active = np.arange(2 * count) < count
    fast, needs_exact = evaluated(Path.FAST, compute, operands, active)
    exact, _ = evaluated(Path.EXACT, compute, operands, active)
    assert not needs_exact[0] and not needs_exact[~active].any()
    trusted = active & ~needs_exact
    for fast_bits, exact_bits in zip(fast, exact, strict=True):
        np.testing.assert_array_equal(fast_bits[trusted], exact_bits[trusted])


def arity(op):
    for count in (1, 2, 3, 4):
        try:
            with jax.enable_x64(True):
                jax.eval_shape(op.real, *[jnp.zeros(1)] * count)
        except TypeError:
            continue
        return count


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.real])
@pytest.mark.sampled(30)
def test_every_scalar_row(name, dtype):
    values = np.array([1.5 if name == "acosh" else 0.75, *ORDINARY, *TINY, *SPECIAL], np.float32)
    operands = [x.ravel().astype(dtype.numpy) for x in np.meshgrid(*[values] * arity(OPS[name]))]
    assert_guarded(lambda math, inputs, active: [math.apply(name, *inputs, active=active)], operands)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("mul", "div", "erf") else pytest.mark.exhaustive)
        for name, op in OPS.items()
        if op.fast or op.underflows
    ],
)
def test_a_tiny_difference_as_an_operand(name, dtype):
    """A sum is not guarded, so it can bring an op a value that no loaded operand has."""
    least_guarded = 2.0**-103
    gaps = [1.5, *2.0 ** np.arange(-126, -102), *3 * 2.0 ** np.arange(-126, -102)]
    factors = [1.5, 1 + 2**-7, 1 + 2**-23, 1 - 2**-8, 1, -1.25, 3]
    gap, factor = (x.ravel() for x in np.meshgrid(gaps, factors))
    operands = [
        x.astype(dtype.numpy) for x in (least_guarded + gap, np.full_like(gap, least_guarded), factor)
    ]

    def compute(math, inputs, active):
        difference = math.apply("sub", *inputs[:2])
        result = math.apply(name, *[difference, inputs[2]][: arity(OPS[name])])
        return [math.apply("sub", result, difference)]

    assert_guarded(compute, operands)


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_cast_to_an_integer(is_computed):
    def compute(math, inputs, active):
        x = math.apply("mul", *inputs, *inputs, active=active) if is_computed else inputs[0]
        return [math.cast(x, I32, Rounding.CEIL, active=active)]

    assert_guarded(compute, [np.float32([*ORDINARY, *TINY, *SPECIAL])])


ROWS, COLUMNS = 2, 32
EVERYWHERE = np.ones((ROWS, COLUMNS), bool)
PLACES = np.arange(ROWS * COLUMNS, dtype=np.uint32).reshape(ROWS, COLUMNS)[:, ::-1]
# For each array op on floats: the operands after the first, and its attributes.
CALLS = {
    "transpose": ([], {}),
    "concatenate": ([np.full((ROWS, COLUMNS), 1.5, np.float32)], {"axis": 1}),
    "repeat_columns": ([], {"count": 2, "width": 40}),
    "pack_rows": ([np.int64(5)], {"length": 10}),
    "scatter": ([PLACES, EVERYWHERE], {"rows": ROWS, "columns": COLUMNS, "order": "C"}),
    "reinterpret": ([], {"dtype": I32}),
    "reduce": ([np.int64(COLUMNS)], {"op": "add", "axis": 1, "size": COLUMNS}),
    "find_extreme": ([], {"largest": False, "axis": 1, "dtype": I32}),
    "find_matches": ([PLACES[:, :1] * 0, EVERYWHERE, np.int64(COLUMNS)], {"greater": True, "width": COLUMNS}),
    "encode": ([], {"format": "fp4e2m1", "rounding": Rounding.CEIL}),
    "matmul": (
        [np.full((COLUMNS, 3), 1.5, np.float32), np.float32(0), *np.int64([ROWS, COLUMNS - 1, 3])],
        {"shape": (ROWS, 3)},
    ),
    "truncate_factor": ([], {}),
    "sort_runs": ([PLACES, EVERYWHERE], {"run": 32, "record": 2}),
    "merge_blocks": ([], {"length": 4, "record": 2}),
    "merge_lists": ([np.int64(64)], {"record": 2, "width": 64, "stops": False}),
}
# The same for the ops on a register, which has one axis.
LANE_CALLS = {
    "move_lanes": ([], {"sources": (5, -1, 0, 63, 5)}),
    "take_lanes": ([PLACES.ravel()], {}),
    "squeeze_lanes": ([PLACES.ravel() % 3 == 0], {}),
    "reduce_lanes": ([], {"op": "add", "count": 8}),
    "find_lane": ([EVERYWHERE.ravel()], {"largest": True, "dtype": I32}),
}
ON_INTEGERS = {
    *("pack_bits", "unpack_bits", "histogram", "decode", "pack_nibbles", "unpack_nibbles"),
    *("regroup_bytes", "count_below", "count_bytes", "repeated_lanes"),
}


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("name", sorted(set(ARRAY_OPS) - ON_INTEGERS))
@pytest.mark.sampled(10)
def test_every_array_row(name, is_computed):
    others, attributes = (CALLS | LANE_CALLS)[name]
    scales = np.array([*ORDINARY, *TINY, *SPECIAL], np.float32)
    with np.errstate(all="ignore"):
        tiles = scales[:, None, None] * np.random.default_rng(0).uniform(-1, 1, (ROWS, COLUMNS)).astype(
            np.float32
        )
    if name in LANE_CALLS:
        tiles = tiles.reshape(len(scales), -1)

    def compute(math, inputs, active):
        first, *rest = inputs
        if is_computed:
            first = math.apply("add", first, first, active=active)
        return math.call(ARRAY_OPS[name], [first, *rest], attributes, active)

    assert_guarded(compute, [tiles, *(np.stack([x] * len(scales)) for x in others)])
