"""The checker's findings about integers: overflow on the way to an index, and negative division."""

import itertools
import math

import numpy as np
import pytest

import npujax
from npujax.kernel.passes.probes import with_probes
from tests.memory.twins import BEFORE, TILES, kinds
from tests.simt.build import cell, floats, ints, outer_kernel, simt_kernel

TYPES = "I32, U32, I64, cast = pl.DT_INT32, pl.DT_UINT32, pl.DT_INT64, simt.cast"
SCALARS = {"p": np.int32(0), "q": np.int32(0)}

# Each has a kernel, arguments that are fine, and arguments whose wrapped index lands in bounds.
OVERFLOWS = {
    "a product": ("v = x[p * q] #!", (2, 3), (2**16, 2**16)),
    "an unsigned product": ("k = cast(p, U32) * cast(q, U32) #!\nx[k + t] = 1", (2, 3), (2**16, 2**16)),
    "a sum": ("k = p + p + q #!\nsimt.atomic_add(x[k], 1)", (2, 3), (2**31 - 1, 3)),
    "a shift": ("v = x[p << q] #!", (1, 2), (4, 30)),
    "a narrowing cast": ("k = cast(p * 65536 + q, I32) #!\nv = x[k]", (0, 3), (2**16, 3)),
    "a product that is widened": ("k = p * q #!\nv = x[cast(k, I64) * 4 + t]", (1, 3), (2**16, 2**16)),
    "a large odd pitch": ("k = p * cast(2**24 + 1, I32) #!\nv = x[k - q]", (0, 0), (256, 256)),
    "a quotient": ("k = p * q #!\nv = x[k // 1024]", (2, 3), (2**16, 2**16)),
    "a clamp": ("k = p * q #!\nv = x[simt.min(cast(k, I64), 15)]", (2, 300), (2**16, 2**16)),
    "a running sum": (
        "k = cast(0, I32)\nfor j in pl.range(4):\n    k = k + p #!\nv = x[k]",
        (2, 0),
        (2**30, 0),
    ),
    "one arm": ("k = p\nif t == 0:\n    k = p * q #!\nv = x[k]", (4, 2), (4, 2**30)),
    "a loop's bound": ("for j in pl.range(p * q): v = x[j] #!", (2, 3), (2**16, 2**15)),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_on_the_way_to_an_index(name):
    body, fine, wrapping = OVERFLOWS[name]
    kernel = simt_kernel(f"{body}\nv = x[15]", 2, TYPES, x=ints(16), **SCALARS)
    assert npujax.check(kernel, ints(16), *fine) == []
    (found,) = npujax.check(kernel, ints(16), *wrapping)
    assert (found.code, found.severity, "#!" in found.source) == ("index-overflow", "error", True)


@pytest.mark.parametrize(
    "access",
    [
        "pl.load(a, x, [k, 0])",
        "v = x[k, 0]",
        "v = pl.getval(x, k)",
        "v = pl.make_tensor(pl.addptr(x, k), [4])[0]",
    ],
)
def test_an_overflow_in_the_outer_kernel(access):
    kernel = outer_kernel(f"{TILES}k = p * q #!\n{access}", BEFORE, x=floats(2, 16), **SCALARS)
    assert npujax.check(kernel, floats(2, 16), 1, 1) == []
    (found,) = npujax.check(kernel, floats(2, 16), 2**16, 2**16)
    assert (found.code, "#!" in found.source) == ("index-overflow", True)
    assert "overflows i32" in found.message and found.count == 1


def test_an_overflow_is_named_before_the_fault_that_it_causes():
    kernel = simt_kernel("v = x[cast(t, I32) * p * q]", 2, TYPES, x=ints(16), **SCALARS)
    overflow, fault = npujax.check(kernel, ints(16), 2**16, 2**15)
    assert (overflow.code, overflow.thread, fault.code) == ("index-overflow", 1, "out-of-bounds")
    assert "is -2,147,483,648 where it should be 2,147,483,648" in overflow.message


@pytest.mark.parametrize("seed", range(2))
def test_an_overflow_is_reported_where_32_bits_and_python_disagree(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.choice(["+", "-"], 2)
    formula = f"p * q {first} q {second} p"
    kernel = simt_kernel(
        f"x[simt.max(simt.min({formula}, cast(15, I32)), cast(0, I32))] += 1", 1, TYPES, x=ints(16), **SCALARS
    )
    verdicts = set()
    for p, q in (rng.integers(-(2**17), 2**17, (40, 2))).tolist():
        exact = eval(formula, {"p": p, "q": q})
        narrow = (exact + 2**31) % 2**32 - 2**31
        differs = bool(np.clip(exact, 0, 15) != np.clip(narrow, 0, 15))
        assert kinds(npujax.check(kernel, ints(16), p, q)) == [("index-overflow", "error")] * differs
        verdicts.add(differs)
    assert verdicts == {False, True}


def test_wrapping_on_purpose_is_no_finding():
    body = """
h, u, one = p * q, cast(p, U32) * cast(q, U32), cast(1, U32)
v = x[u % 16] + x[h & 15] + x[u >> 28] + x[(u ^ (u >> 16)) >> 28] + x[cast(h, U32) >> 28]
v = x[cast(p * 2654435761, U32) // 268435456] + x[(cast(u, I64) * 16) >> 32] + x[u - u // 16 * 16]
v = x[cast(h, pl.DT_UINT8) >> 4] + x[((p << cast(28, I32)) >> cast(28, I32)) + 8]
w = simt.thread_idx().x - one
v = x[w + one] + x[simt.min(w, cast(15, U32))] + x[cast(packed[0], I32)]
if w < 4: v = x[w]
x[t] = h
"""
    packed = np.int64([5 << 32 | 3])
    kernel = simt_kernel(body, 1, TYPES, x=ints(16), packed=packed, **SCALARS)
    assert npujax.check(kernel, ints(16), packed, 123456789, 987654321) == []


@pytest.mark.parametrize("operator", ["//", "%"])
def test_a_division_is_reported_where_flooring_and_truncating_differ(operator):
    in_threads = simt_kernel(f"x[t] = p {operator} q", x=ints(1), **SCALARS)
    in_core = outer_kernel(f"v = p\nv {operator}= q\nx[0] = v", x=ints(1), **SCALARS)
    for kernel, p, q in itertools.product((in_threads, in_core), (-8, -3, 0, 3, 8), (-4, 4)):
        floored = p // q if operator == "//" else p % q
        truncated = math.trunc(p / q) if operator == "//" else int(math.fmod(p, q))
        found = npujax.check(kernel, ints(1), p, q)
        assert kinds(found) == [("negative-division", "warning")] * (floored != truncated)
        for each in found:
            assert each.message.startswith(f"{p} {operator} {q} is {floored} ")
            assert f"but {truncated} in" in each.message


def test_a_division_is_reported_only_for_the_lanes_that_make_it():
    body = "for k in pl.range(3):\n    if t >= p: x[t] = (t - 2) % 8"
    kernel = simt_kernel(body, 8, x=ints(8), p=np.int32(0))
    assert "negative-division" not in [each.code for each in npujax.check(kernel, ints(8), 2)]
    found = npujax.check(kernel, ints(8), 1)[0]
    assert (found.code, found.thread, found.count) == ("negative-division", 1, 3)


def test_releases_agree_on_floats_and_on_the_divisions_that_npujax_adds():
    body = """
group = pl.make_tile_group(type=ROW, addrs=0, mutex_ids=[0, 1, 2])
for i in pl.range(p):
    pl.expands(group.next(), x[0] % 2.0 + x[0] // 2.0)
    pl.expands(group.previous(), pl.ceildiv(q, 4))
"""
    x = np.float32([-3])
    assert npujax.check(outer_kernel(body, BEFORE, x=x, **SCALARS), x, 4, -3) == []


def test_a_dynamic_size_is_divided_at_run_time_and_a_constant_is_not():
    def check(extent):
        source = f"@pl.jit\ndef k(x: pl.Tensor[[{extent}], pl.DT_INT32]):\n    x[0] = (x.shape[0] - 4) // 2"
        return kinds(npujax.check(cell(source)["k"], ints(1)))

    assert check("pl.DYNAMIC") == [("negative-division", "warning")]
    assert check("pl.STATIC") == []


def test_a_kernel_that_cannot_fail_them_gets_no_probes():
    body = "k = simt.block_idx().x * simt.block_dim().x + simt.thread_idx().x\nx[k // 4, k % 4] = p * q"
    function = npujax.as_function(simt_kernel(body, 8, x=ints(4, 4), **SCALARS), 2)
    facts = function.describe([ints(4, 4), 1, 1]).analysis
    assert with_probes(facts, 2) is facts
