"""What a run-time branch or index may choose, and the Python with which kernels build their constants."""

import numpy as np
import pytest

import npujax
from tests.simt.build import floats, ints, outer_kernel, refusal, run, run_on_tiles

X = np.arange(32, dtype=np.float32).reshape(4, 8)
Y = -np.arange(48, dtype=np.float32).reshape(6, 8)


def test_a_tuple_of_integers_takes_a_run_time_index(engine):
    body = """
        for i in pl.range(n):
            out[i] = (7, 5, 3)[i % 3]
    """
    assert run_on_tiles(body, out=ints(5), n=np.int64(4))["out"].tolist() == [7, 5, 3, 7, 0]


def test_tensors_and_pointers_are_chosen():
    body = """
        t = tile(0, F32, [1, 8])
        source = x if b == 0 else y
        if b == 2:
            source = pl.make_tensor(pl.addptr(y, 4 * b), [b + 1, 8])
        pl.load(t, source, [source.shape[0] - 1, 0])
        pl.store((even, odd)[b % 2], t, [b, 0])
        pointer = pl.make_ptr(odd) if b == 0 else pl.addptr(even, 1)
        pl.make_tensor(pointer, [31])[24 + b] = source[0, 1]
    """
    results = run_on_tiles(body, blocks=3, x=X, y=Y, even=floats(4, 8), odd=floats(4, 8))
    even = floats(4, 8)
    even[0] = X[3]
    even[2] = Y[3]
    even[3, 2:4] = Y[:2, 1]
    odd = floats(4, 8)
    odd[1] = Y[5]
    odd[3, 0] = X[0, 1]
    np.testing.assert_array_equal(results["even"], even)
    np.testing.assert_array_equal(results["odd"], odd)


def test_only_the_chosen_group_moves_its_cursor():
    body = """
        kind = pl.TileType([2, 8], F32)
        groups = [pl.make_tile_group(type=kind, addrs=128 * k, depth=2) for k in range(2)]
        for i in pl.range(3):
            pl.load(groups[(i + b) % 2].next(), x, [i, 0])
        first = groups[0].current()
        pl.store(out, first[:1, :] if b == 0 else first[1:, :], [b, 0])
    """
    out = run_on_tiles(body, blocks=2, x=X, out=floats(2, 8))["out"]
    np.testing.assert_array_equal(out, X[[2, 2]])


def test_threads_that_choose_differently_meet_in_a_callee():
    before = """
        @pl.vector_function(mode="simt")
        def total(source: pl.Tensor[[32], pl.DT_INT32], t):
            simt.syncthreads()
            return simt.warp_reduce_add(source[t])
    """
    x = np.arange(32, dtype=np.int32)
    y = 100 * x
    out = run("out[t] = total(y if t % 2 else x, t)", 32, before=before, x=x, y=y, out=ints(32))["out"]
    np.testing.assert_array_equal(out, x[::2].sum() + y[1::2].sum())


@pytest.mark.parametrize(
    "comparison",
    ["(p if n else q) == p", "(p if n else q) is p", "pl.addptr(p, n) != p", "structs[n] in [structs[0]]"],
)
def test_what_is_chosen_at_run_time_is_not_compared_before_it(comparison):
    body = f"""
        p, q = pl.make_ptr(x), pl.make_ptr(y)
        structs = (pl.struct("S", a=1), pl.struct("S", a=2))
        same = {comparison}
    """
    found = refusal(outer_kernel(body, x=X, y=Y, n=np.int64(0)), X, Y, 1)
    assert "must be a scalar" in found.message or "this operator" in found.message


def test_tensors_of_two_types_are_not_chosen():
    arrays = {"x": X, "m": ints(4, 8), "n": np.int64(0)}
    found = refusal(outer_kernel("chosen = x if n else m", **arrays), *arrays.values())
    assert "of one type can be chosen" in found.message


def test_lists_methods_and_unpacking_work_as_in_python():
    before = """
        import functools

        class Sizes:
            rows = 3

            def times(self, factor):
                return self.rows * factor

        @functools.cache
        def aligned(size):
            return (size + 31) // 32 * 32

        def difference(*terms, **named):
            return subtract(*terms, **named)

        def subtract(left, right):
            return left - right

        SIZES = Sizes()
        NAMED = {"right": 2}
    """
    body = """
        items = [0] * 2 + list(range(4, 6)) + [SIZES.times(k) for k in (2, n)]
        items = [*items, aligned(33), difference(n, **NAMED)]
        for i in pl.range(len(items)):
            out[i] = items[i]
    """
    kernel = outer_kernel(body, before, out=ints(8), n=np.int64(0))
    assert npujax.as_function(kernel)(ints(8), 7)["out"].tolist() == [0, 0, 4, 5, 6, 21, 64, 5]


def test_calls_on_constants_give_what_python_does():
    before = """
        import functools

        class Sizes:
            @functools.cache
            def twice(self, size=1):
                return 2 * size

            def of(self, tile):
                return self

            def both(self):
                return 3, 4

        def is_square(shape):
            return shape == [8, 8] and not shape != (8, 8)

        SIZES = Sizes()
    """
    body = """
        out[0] = SIZES.twice(5)
        out[1] = is_square([8, 8])
        group = pl.make_tile_group(type=pl.TileType([1, 8], pl.DT_INT32), addrs=0, depth=2)
        group[0][0, 0] = 7
        group[1][0, 0] = 9
        out[2] = list(SIZES.of(group.next()).both())[1]
        out[3] = group.current()[0, 0]
    """
    kernel = outer_kernel(body, before, out=ints(4))
    assert npujax.as_function(kernel)(ints(4))["out"].tolist() == [10, 1, 4, 7]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("out[0] = pl.min(*n)", "* unpacks a list"),
        ("out[0] = pl.min(**n)", "** unpacks a dict"),
        ("items = [0] * n", "compile-time constant"),
        ("items = [k for k in range(n)]", "compile-time constant"),
        ("items = alias = [1]; items += [2]", "cannot change the list items in place"),
        ("items = (out[k] for k in range(2))", "cannot hold a generator"),
    ],
)
def test_lists_are_constant_in_length_and_read_at_once(body, words):
    kernel = outer_kernel(body, out=ints(8), n=np.int64(0))
    assert words in refusal(kernel, ints(8), 1).message


def test_a_tile_outgrows_a_size_that_is_too_small():
    body = """
        t = pl.make_tile(pl.TileType([4, 8], F32), addr=0, size=32)
        pl.load(t, x, [0, 0])
        pl.store(out, t, [0, 0])
    """
    with pytest.warns(npujax.KernelWarning, match="size is 32, but the tile needs 128 bytes"):
        np.testing.assert_array_equal(run_on_tiles(body, x=X, out=floats(4, 8))["out"], X)
