"""Large launches of threads, which run as dense programs. With `programs`, small ones count as large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.runtime.kernels.specialisation import AT_ONCE, FREQUENT
from npujax.simt.common import memory
from npujax.simt.dense import nodes, patterns
from npujax.simt.dense.state import cells_of
from tests.model.threads import Interpreter
from tests.simt.build import floats, ints, refusal, run, simt_kernel
from tests.support import assert_same_bits

N = 77  # for 2 blocks of 8 threads
RNG = np.random.default_rng(0)
X = RNG.standard_normal(N, dtype=np.float32)
INDEX = RNG.integers(0, 5, N, dtype=np.int32)


def strided(*lines):
    return "\n    ".join([f"for j in pl.range(i, {N}, 16):", *lines])


def is_slice(access, blocks):
    slice_of = patterns.read_slice if isinstance(access, nodes.Read) else patterns.write_slice
    return not isinstance(access, nodes.Update) and slice_of(access, cells_of(access.buffer, blocks))


def outline(program, blocks=2):
    """Return the kinds of the loops, the checks and the accesses that are not slices."""
    return {
        type(node).__name__
        for node in nodes.walk(program.body)
        if isinstance(node, nodes.Loop | nodes.Assert)
        or (isinstance(node, nodes.MemoryAccess) and not is_slice(node, blocks))
    }


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (strided("out[j] = x[j] * 1.7 + 0.3"), ""),
        (strided("out[j] = out[j] + x[j // 4]"), ""),
        (strided("if j >= 1 and j < 70:", "    out[j] = x[j - 1] - x[j + 1]"), ""),
        ("p = i\nfor k in pl.range(0, 4, 1):\n    out[p] = x[p]\n    p += 16", ""),
        ("if i >= 9:\n    return\nfor k in pl.range(0, 8, 1):\n    out[i * 8 + k] = x[k] * x[i]", ""),
        (strided("out[j] = x[m[j]]"), "Assert Read"),
        (strided("out[76 - j] = x[j]"), ""),
        (strided("out[j * 5 % 77] = x[j]"), "Write"),
        (strided("if j >= 16:", "    out[j] = out[j - 16] + x[j]"), "Steps"),
        (strided("simt.atomic_add(out[m[j]], x[j])"), "Assert Update"),
        ("u = 0.0\n" + strided("u += x[j]") + "\nout[i] = u", ""),
        ("for k in pl.range(0, m[i], 1):\n    out[i] = out[i] + x[k]", "Repeat Assert Read"),
    ],
)
def test_only_what_depends_on_data_or_on_order_is_left_to_run_time(body, left, programs):
    tensors = {"x": X, "m": INDEX.astype(np.int64), "out": X[::-1].copy()}
    got = run(body, 8, 2, **tensors)["out"]
    Interpreter(tensors).run(body, 2, 8)
    assert_same_bits(got, tensors["out"])
    assert outline(programs[0]) == set(left.split())


def test_one_array_passed_twice_is_one_memory_also_in_a_repeated_launch(programs):
    body = strided("if j >= 16:", "    out[j] = x[j - 16] * 2")
    launch = simt_kernel(body, 8, x=X, out=X)[2]
    out = X.copy()
    launch(X, out)
    np.testing.assert_array_equal(out[16:], X[:-16] * 2)
    launch(out, out)
    np.testing.assert_array_equal(out, np.resize(X[:16], N) * 2.0 ** (np.arange(N) // 16))
    assert len(programs) == 2 and all(programs)


@pytest.mark.parametrize(
    ("body", "index", "block", "thread"),
    [
        # The later statement fails in an earlier iteration, and so comes first.
        (strided("out[j] = x[m[j]]", "out[j] += x[m[j] - 50 * (j // 27)]"), -48, 1, 3),
        ("for k in pl.range(m[i] * 100000):\n    out[i] += x[k]", 77, 0, 0),
        (strided("out[j] = x[j + 1]"), 77, 1, 4),
    ],
)
def test_the_first_fault_is_found_in_the_order_of_the_grid(body, index, block, thread, programs):
    places = np.where(np.arange(N) == 40, 99, 2).astype(np.int32)
    found = refusal(run, body, 8, 2, x=X, m=places, out=X)
    assert (found.code, found.index, found.block, found.thread) == ("out-of-bounds", (index,), block, thread)


@pytest.mark.exhaustive
def test_transforms_keep_the_bits_and_the_faults(programs):
    body = strided(
        "u = x[j]", "for k in pl.range(m[j]):", "    u = u * 0.3 + x[k]", "simt.atomic_add(out[m[j]], u * u)"
    )
    function = npujax.as_function(simt_kernel(body, 8, x=X, m=INDEX, out=X), 2, max_gradient_steps=4)

    def plain(x, m):
        u = x
        for k in range(4):
            u = jnp.where(k < m, u * 0.3 + x[k], u)
        return jnp.zeros(N).at[m].add(u * u) @ X

    xs = np.stack([X, X * 1e-20, X])
    places = np.stack([INDEX, INDEX[::-1], INDEX - 1])
    results, faults = jax.jit(jax.vmap(npujax.with_faults(function), (0, 0, None)))(xs, places, floats(N))
    assert faults.failed.tolist() == [False, False, True] and faults.diagnostics[0].index == (-1,)
    for x, m, got in zip(xs[:2], places, results["out"], strict=False):
        tensors = {"x": x, "m": m.astype(np.int64), "out": floats(N)}
        Interpreter(tensors).run(body.replace("range(m[j])", "range(0, m[j], 1)"), 2, 8)
        assert_same_bits(got, tensors["out"])
    slopes = jax.grad(lambda x, m: function(x, m, floats(N))["out"] @ X)
    np.testing.assert_allclose(slopes(X, INDEX), jax.grad(plain)(X, INDEX), rtol=1e-5)
    assert refusal(slopes, X, INDEX + 1).code == "limit"
    assert all(programs)


def test_only_the_first_few_counts_and_frequent_ones_get_a_program_of_their_own(programs):
    body = "for j in pl.range(i, n, 16):\n    out[j] = j + seed"
    function = npujax.as_function(simt_kernel(body, 8, n=np.int32(0), seed=np.int32(0), out=ints(N)), 2)
    for seed, count in enumerate([N, N, 0, 1, 16, 17, 50, N]):
        expected = np.where(np.arange(N) < count, np.arange(N) + seed, -1)
        np.testing.assert_array_equal(function(count, seed, ints(N) - 1)["out"], expected)
    np.testing.assert_array_equal(jax.jit(function)(N, 0, ints(N))["out"], np.arange(N))
    assert [len(each.scalars) for each in programs] == [1] * AT_ONCE + [2]
    assert "Repeat" not in outline(programs[-1])
    fault = refusal(function, N + 1000, 0, ints(N))
    assert (fault.code, fault.index) == ("out-of-bounds", (N,))
    for _ in range(FREQUENT):
        function(33, 0, ints(N))
    assert [len(each.scalars) for each in programs[AT_ONCE:]] == [2, 1]


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.sampled(1)
def test_many_atomics_land_in_order_by_either_back_ends_recipe(is_cpu, monkeypatch):
    if not is_cpu:
        monkeypatch.setattr(memory, "is_cpu", lambda: False)
    count = 2 * 2**16 + 4099
    m = RNG.integers(-1, 3000, count, dtype=np.int32)
    x = RNG.standard_normal(count, dtype=np.float32)
    body = f"""
        for j in pl.range(i, {count}, 8192):
            if m[j] >= 0:
                simt.atomic_add(sums[m[j]], x[j])
                tickets[j] = simt.atomic_add(counts[m[j]], 1)
    """
    function = npujax.as_function(
        simt_kernel(body, 1024, m=m, x=x, sums=x[:3000], counts=m[:3000], tickets=m), 8
    )
    m[m == 7] = 8
    m[[5, 70000]] = 7
    for odd in ([1, 1], [1e-40, 3e-40], [np.inf, -np.inf]):
        x[[5, 70000]] = odd
        sums = floats(3000)
        counts = [0] * 3000
        tickets = ints(count)
        got = function(m, x, sums, ints(3000), tickets)
        with np.errstate(invalid="ignore"):
            np.add.at(sums, m[m >= 0], x[m >= 0])
        for j, cell in enumerate(m.tolist()):
            if cell >= 0:
                tickets[j] = counts[cell]
                counts[cell] = counts[cell] + 1
        for name, expected in {"sums": sums, "counts": np.int32(counts), "tickets": tickets}.items():
            assert_same_bits(got[name], expected)


def test_a_tiny_cell_is_not_flushed_by_a_sum(programs):
    out = np.float32([1e-40, 1])
    assert_same_bits(run("simt.atomic_add(out[t], 0.0)", 2, out=out)["out"], out)


def test_rows_are_gathered_whole_and_keep_every_bit():
    table = RNG.integers(0, 2**32, (700, 96), dtype=np.uint32).view(np.float32)
    rows = np.int32([699, 0, *RNG.integers(0, 700, 298)])
    body = (
        "for j in pl.range(i, 300, 128):\n    for k in pl.range(96):\n        out[j, k] = table[rows[j], k]"
    )
    got = run(body, 64, 2, table=table, rows=rows, out=floats(300, 96))["out"]
    np.testing.assert_array_equal(got.view(np.uint32), table.view(np.uint32)[rows])


def test_square_blocks_cover_a_ragged_image_without_masks(programs):
    body = """
        for y in pl.range(b * 4 + t // 4, 101, 12):
            for x in pl.range(t % 4, 90, 4):
                left = image[y, x - 1] if x > 0 else 0.5
                out[y, x] = (image[y + 1, x] if y < 100 else left) * gains[x] - left
    """
    image = RNG.standard_normal((101, 90), dtype=np.float32)
    gains = RNG.random(90, np.float32)
    left = np.pad(image, ((0, 0), (1, 0)), constant_values=0.5)[:, :-1]
    got = run(body, 16, 3, image=image, gains=gains, out=image)["out"]
    assert_same_bits(got, np.concatenate([image[1:], left[-1:]]) * gains - left)
    assert programs[0].patterns.overwritten and not outline(programs[0])


def test_barriers_and_warp_functions_reduce_in_a_fixed_order(programs):
    body = """
        ub[0, t] = simt.warp_reduce_add(x[i])
        for level in pl.range(2):
            simt.syncthreads()
            if t < 64 >> level:
                ub[0, t] += ub[0, t + (64 >> level)]
        if t == 0:
            out[b] = ub[0, 0]
    """
    sums = x = RNG.standard_normal(384, dtype=np.float32)
    for _ in range(5):
        sums = sums[::2] + sums[1::2]
    first, second, third, fourth = sums.reshape(3, 4).T
    got = run(body, 128, 3, ub=(128, np.float32), x=x, out=floats(3))["out"]
    assert_same_bits(got, (first + third) + (second + fourth))
    assert programs[0]


def test_a_long_formula_over_square_blocks_is_dense(programs):
    body = "u = x[t % 4, t // 4]\n" + "u = u ^ 5\nu = u + u // 2\n" * 150 + "out[t % 4, t // 4] = u"
    x = expected = np.arange(16).reshape(4, 4)
    for _ in range(150):
        expected = (expected ^ 5) + (expected ^ 5) // 2
    np.testing.assert_array_equal(run(body, 16, x=x, out=x)["out"], expected)
    assert programs[0]
