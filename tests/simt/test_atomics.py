"""Every atomic in every type, against a loop over the threads."""

import numpy as np
import pytest

from tests.simt.build import floats, ints, run, some_of
from tests.support import BF16, assert_same_bits, is_float, ordinary, with_specials

UPDATES = {
    "add": lambda old, value, _: old + value,
    "sub": lambda old, value, _: old - value,
    "max": lambda old, value, _: value if value > old or old != old else old,
    "min": lambda old, value, _: value if value < old or old != old else old,
    "exch": lambda old, value, _: value,
    "cas": lambda old, value, compare: value if old.tobytes() == compare.tobytes() else old,
    "and": lambda old, value, _: old & value,
    "or": lambda old, value, _: old | value,
    "xor": lambda old, value, _: old ^ value,
    "inc": lambda old, limit, _: 0 if old >= limit else old + 1,
    "dec": lambda old, limit, _: limit if old == 0 or old > limit else old - 1,
}
NAMES = list(UPDATES)
OFFERED = {"int32": 9, "uint32": 11, "int64": 9, "uint64": 11, "float32": 6}
CASES = [(np.dtype(name), NAMES[:count]) for name, count in OFFERED.items()]
CASES += [(dtype, ["add", "max", "min"]) for dtype in (np.dtype(np.float16), BF16)]
THREADS, BLOCKS, CELLS = 45, 2, 16
PLACED = [(*case, space) for case in CASES for space in ("GM", "UB") if space == "GM" or case[0].itemsize < 8]
USUAL = {("int32", "UB"), ("uint64", "GM"), ("float32", "GM"), ("float16", "UB"), ("bfloat16", "GM")}


@pytest.mark.parametrize(
    ("dtype", "ops", "space"), some_of(PLACED, *(case for case in PLACED if (case[0].name, case[2]) in USUAL))
)
@pytest.mark.sampled(3)
def test_atomics_apply_in_thread_order(dtype, ops, space, engine):
    rng, lanes, has_old = np.random.default_rng(0), THREADS * BLOCKS, dtype.itemsize > 2
    values = (
        with_specials(rng, lanes, dtype) if dtype.kind != "u" else rng.integers(0, 6, lanes).astype(dtype)
    )
    values[values == 0] = 0  # the order of the two zeros is tested with the scalar functions
    place, compare = rng.integers(0, 5, lanes, dtype=np.int32), rng.choice(values[:4], lanes)
    start = rng.choice(values[:4], (len(ops), BLOCKS, CELLS))
    lines = []
    for n, op in enumerate(ops):
        target, index = ("cells", f"{n}, 0, place[i]") if space == "GM" else ("ub", "0, place[i]")
        where = f"{target}[{index}]" if space == "GM" else f"{target}, [{index}]"  # both spellings
        call = f"simt.atomic_{op}({where}, {'compare[i], ' * (op == 'cas')}values[i])"
        lines += [f"if t < {CELLS}:\n    ub[0, t] = cells[{n}, b, t]\nsimt.syncthreads()"] * (space == "UB")
        lines += [f"if i % 7:\n    {f'old[{n}, i] = ' * has_old}{call}"]
        lines += [f"simt.syncthreads()\nif t < {CELLS}:\n    cells[{n}, b, t] = ub[0, t]"] * (space == "UB")
    cells, old = start.copy(), np.zeros((len(ops), lanes), dtype)
    given = {"cells": start, "old": old.copy(), "place": place, "values": values, "compare": compare}
    got = run("\n".join(lines), THREADS, BLOCKS, ub=(CELLS, dtype), **given)
    for n, op in enumerate(ops):
        for i in filter(lambda i: i % 7, range(lanes)):
            at = (n, i // THREADS if space == "UB" else 0, place[i])
            with np.errstate(all="ignore"):
                old[n, i], cells[at] = cells[at], UPDATES[op](cells[at], values[i], compare[i])
    assert_same_bits(got["cells"], cells)
    if has_old:
        assert_same_bits(got["old"], old)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.uint64, 1), (np.int32, 1), (np.float32, 1), (np.float32, 1e-39)]
)
def test_atomics_whose_old_value_is_unused(dtype, scale, engine):
    rng = np.random.default_rng(1)
    values, place = ordinary(rng, 4096, dtype) * dtype(scale), rng.integers(0, 3, 4096)
    ufuncs = {"add": np.add, "sub": np.subtract} | (
        {} if is_float(dtype) else {"max": np.maximum, "min": np.minimum}
    )
    body = "\n".join(f"simt.atomic_{op}(cells[{n}, place[i]], values[i])" for n, op in enumerate(ufuncs))
    cells = np.full((len(ufuncs), 3), 50 * scale, dtype)
    got = run(body, 1024, 4, cells=cells.copy(), place=place, values=values)["cells"]
    for row, ufunc in zip(cells, ufuncs.values(), strict=True):
        ufunc.at(row, place, values)
    assert_same_bits(got, cells)


def test_the_old_value_is_returned_and_the_new_one_kept():
    got = run("out[0] = simt.atomic_add(cell[0], 1)", cell=np.int32([10]), out=ints(1))
    assert (got["out"], got["cell"]) == ([10], [11])


def test_order_seed_shuffles_threads_but_not_a_threads_own_order():
    body = "for k in pl.range(2):\n    tickets[k, i] = simt.atomic_add(counter[0], 1)\nlast[0] = i"
    first, again, other, plain = (
        run(body, 32, 2, options={"order_seed": seed}, counter=ints(1), tickets=ints(2, 64), last=floats(1))
        for seed in (1, 1, 2, None)
    )
    np.testing.assert_equal(first, again)
    np.testing.assert_array_equal(plain["tickets"].ravel(), np.arange(128))
    assert len({str(got["tickets"]) for got in (first, other, plain)}) == 3
    assert len({got["last"][0] for got in (first, other, plain)}) > 1
    np.testing.assert_array_equal(np.sort(first["tickets"], axis=None), np.arange(128))
    assert (first["tickets"][0] < first["tickets"][1]).all()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "body",
    [
        "simt.atomic_add(w[0], 0.0)",
        "simt.atomic_sub(w[0], -0.0)",
        "v = w[0]\nw[0] = 0.0\nsimt.atomic_add(w[0], v)",
        "v = w[0]\nw[0] = 0.0\nw[0] += v",
        "u = simt.atomic_add(w[0], 0.0)\nw[0] += u",
    ],
)
def test_a_lone_sum_of_opposite_zeros_is_positive(body, size, engine):
    w = np.full(size, -0.0, np.float32)
    assert_same_bits(run(body, 1, w=w)["w"], np.append(w[0] + np.float32(0), w[1:]))
