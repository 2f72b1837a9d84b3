"""The outer kernel's language: views, structs, plain functions, debugging calls and the memory rules."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, floats, ints, outer_kernel, refusal, run
from tests.support import assert_same_bits

HELPERS = """
    def tile(address, rows=4, columns=8, dtype=pl.DT_FP32, layout=None, pad=None):
        return pl.make_tile(pl.TileType([rows, columns], dtype, layout=layout, pad=pad), addr=address)

    F16, I32, U32 = pl.DT_FP16, pl.DT_INT32, pl.DT_UINT32

    @pl.vector_function(mode="simt", max_threads=1)
    def entry(a):
        pass
"""
X = np.arange(2 * 8 * 16, dtype=np.float32).reshape(2, 8, 16)


def test_views_orders_strides_and_atomic_stores():
    body = """
        a, column, turned = tile(0), tile(128, 8, 1), tile(256, 8, 4, layout=pl.DN)
        view = pl.make_tensor(pl.addptr(pl.make_ptr(x), n), [n + 1, 8], [n * 5, 2])
        pl.load(a, view, [0, 0]); pl.store(out, a, [0, 0, 0])
        pl.set_validshape(a, [2, 8]); pl.load(a, x, [0, 5, 3], order=[0, 2]); pl.store(out, a, [1, 0, 0])
        pl.load(turned, x, [1, 2, 8], order=[2, 1]); pl.store(out, turned, [2, 0, 0])
        pl.load_tile(column, x, [1, 0, 5]); pl.store(out, pl.reinterpret(column, shape=[1, 8]), [3, 0, 0])
        pl.set_stride(x, [32, 1]); pl.load(a, x, [0, 1, 0]); pl.store_tile(out, a, [4, 1, 0])
        pl.init_output(out, offset=5 * 64 + 1, size=n * 4, value=0.5)
        pl.system.sync_all([out], core_type=pl.SyncCoreType.AIV_ONLY, mode=pl.SyncAllMode.SOFT)
        pl.store(out, a, [6, 0, 0], atomic=pl.AtomicType.AtomicAdd)
        pl.setval(column, 2, pl.getval(x, 17) + view[1, 1])
        pl.setval(out, 7 * 64, column[2, 0] + pl.getval(turned, 9))
    """
    out, expected = floats(8, 8, 8), floats(8, 8, 8)
    outer_kernel(body, HELPERS, x=X, n=np.int32(0), out=out)[3](X, 3, out, check=False)
    expected[0, :4] = 3 + 15 * np.arange(4)[:, None] + 2 * np.arange(8)
    expected[1, :2], expected[2, :, :4], expected[3, 0] = X[:, 5, 3:11], X[1, 2:6, 8:].T, X[1, :, 5]
    expected[4, 4:6], expected[6, :2] = X[0, 1:5:2, :8], 3 * X[0, 1:5:2, :8]
    expected[5].flat[1:13], expected[7, 0, 0] = 0.5, 17 + 20 + X[1, 3, 9]
    assert_same_bits(out, expected)


def test_sub_views_and_tiles_that_are_chosen_at_run_time():
    body = """
        big, ping, pong = tile(0, 8, 16), tile(512, 1), tile(544, 1)
        group = pl.make_tile_group(type=pl.TileType([1, 8], pl.DT_FP32), addrs=576, depth=2, fwd_ids=[0, 1])
        pl.load(big, x, [0, 0, 0]); pl.expands(ping, 0); pl.expands(pong, 100)
        ahead = group.next()
        pl.expands(ahead, -1)
        for r in pl.range(n):
            pl.add(ping, ping, big[r : r + 1, 8:])
            ping, pong = pong, ping
            pl.store(out, ahead, [4 + r, 0])
            ahead = group.next()
            pl.expands(ahead, r)
        pl.store(out, ping if n > 2 else pong, [0, 0]); pl.store(out, (ping, pong)[n % 2], [1, 0])
        pl.set_validshape(big, [2, 11]); pl.add(big[:, :3], big[:, :3], big[:, 8:])
        pl.store(out, big[:4, :8], [2, 0])
    """
    out = floats(7, 8)
    outer_kernel(body, HELPERS, x=X, n=np.int32(0), out=out)(X, 3, out, check=False)
    corner = X[0, :2, :8] + np.pad(X[0, :2, 8:11], ((0, 0), (0, 5)))
    assert_same_bits(
        out,
        np.float32([100 + X[0, 1, 8:], X[0, 0, 8:] + X[0, 2, 8:], *corner, *[[n] * 8 for n in (-1, 0, 1)]]),
    )


@dataclass
class Tiling:
    count: int
    scale: float
    on: bool
    steps: int[3]


def first_above(limit, steps, default=-1):
    for i in pl.range(3):
        if steps[i] > limit:
            return i, steps[i]
    return default, 0


def bump(state, amount):
    state.total += amount
    state.seen[state.calls] = amount
    state.calls = state.calls + 1


def address_after(count):
    total = 0
    for n in range(count):
        total += 32 * n
    return total


@pl.jit
def with_structs(out: pl.Tensor[[pl.DYNAMIC], pl.DT_FP32], tiling: Tiling):
    state = pl.struct("State", total=0, calls=0, seen=[0, 0, 0])
    many, alias = pl.struct_array(2, "Pair", a=1, b=0.5), state
    named = pl.make_tuple(
        tile=pl.make_tile(pl.TileType([1, 8], pl.DT_FP32), addr=address_after(3)), target=out
    )
    for i in pl.range(tiling.count):
        bump(alias, tiling.steps[i])
        many[i % 2].b *= tiling.scale
    place, step = first_above(5, tiling.steps)
    named.tile[0, 0] = first_above(99, tiling.steps)[0]
    results = (state.total, state.seen[1], many[0].b, place, step, named.tile[0, 0], tiling.on)
    out[0], out[1], out[2], out[3], out[4], out[5], named.target[6] = results
    out[7] = pl.ceildiv(tiling.count, 2) + (7 in pl.range(1, 9, tiling.count)) * 10 + abs(-tiling.count) * 100
    out[8] = pl.floor(tiling.scale / 2) + len(results) * pl.constexpr(
        pl.DT_FP16.get_bit() + pl.DT_BOOL.bits()
    )


def test_tiling_structs_structs_tuples_and_plain_functions():
    out = floats(9)
    with_structs(out, Tiling(3, 3.0, True, [4, 6, 9]))
    assert out.tolist() == [19, 6, 4.5, 1, 6, -1, 1, 312, 169]
    assert npujax.as_function(with_structs).plan((9,), 3, 3.0, True, (3,)).kernels[0].ub.peak == 128
    with pytest.raises(ValueError, match=r"tiling.steps must have shape \[3\]"):
        with_structs(out, Tiling(3, 3.0, True, [4, 6]))


def test_printing(capsys):
    body = r"""
        b, a = pl.get_block_idx(), tile(0, 4, 16, F16)
        pl.printf("%d: %5.2f %#x %u %p\n", b, x[0, 0, 3] / 2, 255 - b, True, pl.addptr(pl.make_ptr(x), 4))
        pl.pto_assert(b % 2 == 0, "block %i", b)
        pl.expands(a, 1.5)
        if b == 1:
            pl.dump_data(x, [1, 2, 3], [1, 1, 2], flag="window"); pl.dump_data(a[:1, :3])
        if n > b: pl.trap()
    """
    kernel = outer_kernel(body, HELPERS, x=X, n=np.int32(0))[2]
    kernel(X, 0)
    assert capsys.readouterr().out.splitlines() == [
        *("0:  1.50 0xff 1 0x10", "1:  1.50 0xfe 1 0x10", "Assertion failed: b % 2 == 0", "block 1"),
        *(
            "window: f32 [1, 1, 2] in block 1",
            "[[[163. 164.]]]",
            "a: f16 [1, 3] in block 1",
            "[[1.5 1.5 1.5]]",
        ),
    ]
    found = npujax.check(kernel, X, 1)
    assert [(each.code, each.block) for each in found] == [("trap", 0), ("assertion", 1)]
    assert capsys.readouterr().out == ""


def test_code_behind_a_branch_that_a_dynamic_size_settles():
    kernel = cell("""
        @pl.jit
        def kernel(x: pl.Tensor[[pl.DYNAMIC], pl.DT_INT32]):
            if x.shape[0] < 2:
                return
            else:
                last = x[1]
            x[0] = last + (5, 6, 7)[x.shape[0]]
    """)["kernel"]
    assert [npujax.as_function(kernel)(ints(n))["x"][0] for n in (1, 2)] == [0, 7]
    assert refusal(kernel, ints(3)).code == "out-of-bounds"


def test_a_row_sum_is_stored_as_a_column():
    """Field case 6."""
    body = """
        a, tmp, sums = tile(0, 16, 128), tile(8192, 16, 128), tile(16384, 16, 1)
        pl.load(a, x, [0, 0]); pl.system.bar_all(); pl.sum(sums, a, tmp); pl.system.bar_all()
        pl.store(out, sums, [0, 0])
    """
    x, out = np.random.default_rng(0).integers(-99, 99, (16, 128)).astype(np.float32), floats(16, 1)
    kernel = outer_kernel(body, HELPERS, x=x, out=out)
    kernel(x, out)
    assert_same_bits(out, x.sum(1, keepdims=True))
    assert npujax.check(kernel, x, out) == []


STATIC_RULES = [
    ("tile(253952 - 96)", "tile(253952 - 128)", "ub-overflow"),
    ("entry[1](tile(221184))", "tile(221184)", "ub-overflow"),
    ("tile(16)", "tile(32)", "misaligned"),
    ("tile(0, 8, 4)", "tile(0, 8, 4, layout=pl.DN)", "misaligned"),
    ("tile(0, 4, 1)", "tile(0, 8, 1)", "misaligned"),
    (
        "pl.make_tile(pl.TileType([1, 8], I32), addr=0, size=31)",
        "pl.make_tile(pl.TileType([1, 8], I32), 0, 32)",
        "shape",
    ),
    (
        "pl.load(tile(0, 4, 16)[:, 1:9], x, [0, 0, 0])",
        "pl.load(tile(0, 4, 16)[:, 8:], x, [0, 0, 0])",
        "misaligned",
    ),
    ("pl.make_tensor(pl.addptr(pl.make_ptr(x), 1), [256])", "pl.make_tensor(x, [256])", "out-of-bounds"),
    ("tile(0)[:5, :]", "tile(0)[:4, :]", "out-of-bounds"),
    (
        "pl.reinterpret(tile(0), shape=[5, 8])",
        "pl.reinterpret(tile(0), dtype=F16, shape=[4, 16])",
        "out-of-bounds",
    ),
    (
        "pl.sort32(tile(256, 1, 64), tile(32, 1, 32), tile(512, 1, 32, U32))",
        "pl.sort32(tile(256, 1, 64), tile(0, 1, 32), tile(512, 1, 32, U32))",
        "misaligned",
    ),
    (
        "pl.mrgsort2(tile(0, 1), tile(32, 1), tile(64, 1), tile(96, 1))",
        "pl.mrgsort2(tile(0, 1), tile(32, 1), tile(64, 1), tile(96, 1, 16))",
        "limit",
    ),
    *(
        (call.format(wrong), call.format(right), code)
        for call, wrong, right, code in [
            (
                "pl.system.sync_src(set_pipe=pl.PipeType.V, wait_pipe=pl.PipeType.S, event_id={})",
                8,
                7,
                "limit",
            ),
            ("pl.system.mutex_lock(pipe=pl.PipeType.V, mutex_id={})", 32, 31, "out-of-bounds"),
            ("pl.system.mutex_lock(pipe=pl.PipeType.V, mutex_id={})", True, 1, "type"),
            ("pl.make_tile_group(type=pl.TileType([1, 8], I32), addrs=0, mutex_ids=[[1, {}]])", 1, 2, "type"),
            (
                "pl.make_tile_group(type=pl.TileType([1, 16], I32), addrs=[0, {}], "
                "mutex_ids='auto', depth=2)",
                32,
                64,
                "type",
            ),
            ("entry[1]({})", "tile(0, 8, 1)", "tile(0)", "type"),
            ("entry[1]({})", "tile(0)[:1, :]", "tile(0)", "type"),
            ("pl.sum({}, tile(0, 8), tile(256, 8))", "tile(512, 1)", "tile(512, 8, 1)", "shape"),
            ("pl.fillpad(tile(128, pad={}), tile(0))", "pl.TilePad.null", "pl.TilePad.max", "type"),
            ("pl.cast(tile(0, 4, 32, pl.DT_{}), tile(512, 4, 32))", "FP8E8M0", "HF8", "type"),
            ("pl.{}(tile(0), tile(128))", "img2col", "move", "unsupported"),
            *(
                (f"pl.{op}(tile(0, 8), tile(256, 8, layout=pl.{{}}))", "DN", "ND", "shape")
                for op in ("exp", "move", "cast")
            ),
            ("pl.printf('%{}', 1)", "s", "d", "type"),
            ("pl.printf('%f', {})", 1, 1.0, "type"),
            ("pl.pto_assert({})", 1, True, "type"),
            ("x.shape[{}]", "pl.get_block_idx()", -1, "type"),
        ]
    ),
]


@pytest.mark.parametrize(("wrong", "right", "code"), STATIC_RULES)
def test_a_rule_that_holds_before_the_run(wrong, right, code):
    assert [found.code for found in npujax.check(outer_kernel(wrong, HELPERS, x=X))] == [code]
    assert npujax.check(outer_kernel(right, HELPERS, x=X)) == []


def test_the_rules_that_depend_on_values():
    """Each line is fine while `k` is 0, and is the first fault when `k` is 1."""
    lines = {
        "pl.load(wide[:, k : k + 8], x, [0, 0, 0])": "misaligned",
        "pl.load(a, x, [0, 4 + k, 0])": "out-of-bounds",
        "pl.make_tensor(x, [256 + k])": "out-of-bounds",
        "pl.make_tensor(x, [4, 4 - k])[3, 3]": "out-of-bounds",
        "pl.set_stride(x, [16 + k, 1]); pl.load(a, x, [1, 4, 8])": "out-of-bounds",
        "pl.move(a, wide, [0, 8 + k])": "out-of-bounds",
        "pl.getval(a, 31 + k)": "out-of-bounds",
        "pl.expands(i, 31 + k); pl.gather(c, a, i)": "out-of-bounds",
        "pl.expands(i, -k); pl.scatter(c, a, i)": "out-of-bounds",
        "pl.expands(i, 96 + 4 * k); pl.gatherb(c, a, i)": "out-of-bounds",
        "pl.div(i, i, 1 - k)": "divide-by-zero",
        "pl.set_validshape(a, [4 - k, 8]); pl.exp(c, a)": "out-of-bounds",
        "pl.exp(wide[:, :8], wide[:, 8 - k : 16 - k])": "operand-overlap",
        "pl.transpose(wide[:, :4], wide[:, 4 - 4 * k :])": "operand-overlap",
        "pl.gathermask(wide[2 - k :, :], wide[:2, :], pattern_mode=1)": "operand-overlap",
        "pl.gathermask(wide[:1, 8 - 2 * k : 12], wide[:1, :8], pattern_mode=1)": "operand-overlap",
        "pl.gathermask(c[:, :4], wide[: 1 + k, :8], pattern_mode=1)": "out-of-bounds",
        "pl.gathermask(c, wide[: 2 + k, :], pattern_mode=7)": "out-of-bounds",
        "pl.set_validshape(tile(0), [-k, 8])": "out-of-bounds",
        "pl.sort32(tile(2048, 1, 64), row, numbers, row if k else tile(2304, 1, 32))": "operand-overlap",
        "pl.xor(i, i, i, i if k else tile(512, dtype=I32))": "operand-overlap",
    }
    body = "a, c, i, wide = tile(0), tile(128), tile(256, dtype=I32), tile(1024, 4, 16)\n"
    body += "row, numbers = tile(2560, 1, 32), tile(2816, 1, 32, U32); pl.expands(numbers, 0)\n"
    body += "\n".join(f"k = (n == {number}) + 0; {line}" for number, line in enumerate(lines))
    function = npujax.with_faults(
        npujax.as_function(outer_kernel(body, HELPERS, x=X, n=np.int32(0)), mode="float64")
    )
    assert function(X, -1)[1].diagnostics == []
    for number, (line, code) in enumerate(lines.items()):
        (found,) = function(X, number)[1].diagnostics
        assert (found.code, found.source.endswith(line)) == (code, True), str(found)


def test_tile_operations_are_differentiable_and_can_be_batched():
    body = """
        a, o, tmp, mask = tile(0, 8, 32), tile(1024, 8, 32), tile(2048, 8, 32), tile(3072, 8, 32, pl.DT_UINT8)
        column, row = tile(4096, 8, 1), tile(4224, 1, 32)
        index, records = tile(4352, 1, 32, I32), tile(4608, 1, 64)
        pl.set_validshape(a, [3, 32]); pl.set_validshape(o, [3, 32])
        pl.load(a, x, [0, 0]); pl.maximum(column, a, tmp, dim=0); pl.expand_sub(o, a, column); pl.exp(o, o)
        pl.sum(column, o, tmp); pl.expand_div(o, o, column); pl.gt(mask, a, 0); pl.select(o, mask, o, a, tmp)
        pl.sum(row, o, tmp, dim=1); pl.fill_index(index, 0)
        pl.sort32(records, row, pl.reinterpret(index, dtype=U32, shape=[1, 32]))
        pl.gathermask(row, records, pattern_mode=1)
        pl.store(out, row, [0], atomic=pl.AtomicType.AtomicAdd)
    """
    xs, weights = (
        np.random.default_rng(0).standard_normal((2, 3, 32), dtype=np.float32),
        np.arange(32.0, dtype="f4"),
    )
    function = npujax.as_function(outer_kernel(body, HELPERS, x=xs[0], out=floats(32)), mode="float64")

    def plain(x):
        return -jnp.sort(-jnp.where(x > 0, jax.nn.softmax(x), x).sum(0)) @ weights

    with jax.enable_x64(True):
        ours, theirs = (
            jax.jit(jax.vmap(jax.grad(f)))(xs.astype(np.float64))
            for f in (lambda x: function(x, floats(32))["out"] @ weights, plain)
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_the_modes_and_switches_reach_tiles_and_threads():
    before = """
        @pl.vector_function(mode="simt", max_threads=1)
        def threads(x, half):
            x[1, 0], x[1, 1], half[1, 0] = 1 - x[0, 0] * x[0, 0], simt.sqrt(x[0, 1]), half[0, 0] + half[0, 0]
    """
    body = """
        a, o, h = tile(0, 1), tile(32, 1), tile(64, 1, 16, F16)
        threads[1](x, half)
        pl.load(a, x, [0, 0]); pl.expands(o, -1); pl.axpy(o, a, x[0, 0]); pl.store(x, o, [2, 0])
        pl.sqrt(o, a); pl.store(x, o, [3, 0]); pl.load(h, half, [0, 0]); pl.add(h, h, h)
        pl.store(half, h, [2, 0])
    """
    x, half = floats(4, 8), np.full((3, 16), 60000, np.float16)
    x[0, :2] = 1 + 2**-13, 2.0**-140
    kernel = outer_kernel(body, HELPERS + before.replace("\n    ", "\n"), x=x, half=half)

    def results(**options):
        got = {
            name: np.asarray(value) for name, value in npujax.as_function(kernel, **options)(x, half).items()
        }
        return [-got["x"][1, 0], got["x"][1, 1], got["half"][1, 0]], [
            got["x"][2, 0],
            got["x"][3, 1],
            got["half"][2, 0],
        ]

    assert results() == ([2**-12, 2**-70, np.inf], [2**-12 + 2**-26, 2**-70, np.inf])  # axpy is always fused
    assert results(mode="compiled", saturate=True, contract=True) == ([2**-12 + 2**-26, 0, 65504],) * 2
    assert results(mode="float64") == ([2**-12 + 2**-26, 2**-70, 120000],) * 2


def test_a_derivative_through_bytes_of_two_types_names_the_tiles():
    body = "words = tile(0, dtype=I32)\nreals = tile(0)\n"
    body += "pl.expands(words, 0); pl.load(reals, x, [0, 0]); pl.store(x, reals, [0, 0])"
    function = npujax.as_function(outer_kernel(body, HELPERS, x=floats(4, 8)))
    found = refusal(jax.make_jaxpr(jax.grad(lambda x: function(x)["x"].sum())), floats(4, 8))
    assert (found.code, "words and reals" in found.message) == ("unsupported", True)


def test_constants_keep_their_types_and_their_names():
    before = "import collections\nMANY, STEPS = tuple(range(0, 900)), ((0, 1), (5, 0))\n"
    before += "SIZE = collections.namedtuple('Size', 'n')(7)"
    body = """
        big = pl.const(1, pl.DT_UINT64) << 40
        x[1], x[2] = (big | x[0]) >> 60, (pl.const(1, pl.DT_UINT64) - 2) >> 60
        x[3] = ((0x9E3779B97F4A7C15 >> 1) ^ x[0]) >> 60
        k = simt.thread_idx().x
        for k in pl.range(2):
            x[4] += STEPS[k][0] + SIZE.n
        x[5] = k + (5 in MANY)
        if simt.thread_idx().y > 0:
            x[0] = 1 // (simt.block_dim().y - 1)
    """
    assert run(body, before=before, x=np.uint64([2**63, 0, 0, 0, 0, 0]))["x"].tolist() == [
        2**63,
        8,
        15,
        12,
        19,
        2,
    ]
    for wrong in ("simt.atomic_add(x[0], pl.const(1, pl.DT_INT64))", "if simt.syncthreads(): pass"):
        assert refusal(run, wrong, x=ints(1)).code == "type"


def test_one_array_as_two_types_and_scalars_that_do_not_fit():
    kernel = cell(
        "@pl.jit\ndef k(o: pl.Ptr[pl.DT_INT32], raw: pl.Ptr[pl.DT_UINT8], n: pl.DT_INT32):\n"
        "    pl.make_tensor(o, [2])[0] = n"
    )["k"]
    out = ints(2)
    kernel(out, out.view(np.uint8), 1)
    assert out.tolist() == [1, 0]
    with pytest.raises(TypeError, match="does not fit"):
        kernel(out, out.view(np.uint8), 3_000_000_000)
    with pytest.raises(ValueError, match="stream"):
        kernel["foo", 1]
