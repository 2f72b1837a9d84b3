"""Loops over tiles as dense programs, at ragged sizes."""

import os

import jax
import numpy as np
import pytest

import npujax
from npujax.simt.dense import nodes
from tests.simt.build import floats, outer_kernel
from tests.support import assert_same_bits

HEAD = """
kind = pl.TileType([{height}, {width}], pl.DT_FP32, valid_shape=[-1, -1])
pair = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1])
other, spare = pl.make_tile(kind, addr=8192), pl.make_tile(kind, addr=12288)
line = pl.make_tile(pl.TileType([1, {width}], pl.DT_FP32, valid_shape=[-1, -1]), addr=16384)
column = pl.make_tile(pl.TileType([{height}, 1], pl.DT_FP32, valid_shape=[-1, -1]), addr=20480)
pl.expands(other, 0.5)
across = pl.ceildiv({columns}, {width})
for n in pl.range(pl.get_block_idx(), pl.ceildiv({rows}, {height}) * across, pl.get_block_num()):
    row, start = n // across * {height}, n % across * {width}
    high, wide = pl.min({height}, {rows} - row), pl.min({width}, {columns} - start)
    tile = pair.next()
    pl.set_validshape(tile, [high, wide])
    pl.set_validshape(line, [1, wide])
    pl.set_validshape(column, [high, 1])
    pl.load(tile, x, [row, start])
"""
STORE = "pl.store(out, tile, [row, start])"


def _less_largest(x, out, width):
    return np.hstack([p - p.max(1, keepdims=True) for p in np.split(x, range(width, x.shape[1], width), 1)])


# The rest of the loop, what it gives, and whether UB is skipped.
KERNELS = {
    "invariant": (["pl.mul(tile, tile, other)", STORE], lambda x, out, width: x * 0.5, True),
    "bias": (
        ["pl.load(line, x, [0, start])", "pl.expand_mul(tile, tile, line, dim=1)", STORE],
        lambda x, out, width: x * x[0],
        True,
    ),
    "in place": (
        [
            "pl.set_validshape(spare, [high, wide])",
            "pl.load(spare, out, [row, start])",
            "pl.sub(tile, tile, spare)",
            STORE,
        ],
        lambda x, out, width: x - out,
        True,
    ),
    "rule": (
        ["pl.maximum(column, tile, spare, dim=0)", "pl.expand_sub(tile, tile, column)", STORE],
        _less_largest,
        True,
    ),
    "atomic": (
        ["pl.store(out, tile, [row, start], atomic=pl.AtomicType.AtomicAdd)"],
        lambda x, out, width: out + x,
        True,
    ),
    "carried": (
        ["pl.mul(tile, tile, other)", "pl.expands(other, 0.5)", STORE],
        lambda x, out, width: x * 0.5,
        False,
    ),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "4")) // 2))
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sampled(4)
def test_tiles_of_any_size_give_what_numpy_does(name, seed, programs):
    lines, expected, skips_ub = KERNELS[name]
    rng = np.random.default_rng([seed, len(name)])
    height = 8 * int(rng.integers(1, 3))
    width = 8 * int(rng.integers(1, 4))
    blocks = int(rng.integers(1, 6))
    rows, columns = (int(size * rng.integers(1, 5) - rng.choice([0, 1, 5])) for size in (height, width))
    x, out = rng.standard_normal((2, rows, columns), dtype=np.float32)
    x[0, 0] *= 1e-39 if seed % 2 else 1
    head = HEAD.format(height=height, width=width, rows=rows, columns=columns)
    function = npujax.as_function(
        outer_kernel(head + "".join(f"    {x}\n" for x in lines), x=x, out=out), blocks
    )
    assert_same_bits(function(x, out)["out"], expected(x, out, width))
    assert any(buffer.is_on_chip for buffer in nodes.written(programs[0].body)) != skips_ub


@pytest.mark.exhaustive
def test_gradients_and_batches_pass_through_ragged_tiles(programs):
    x, weights = np.random.default_rng(0).standard_normal((2, 21, 19), dtype=np.float32)
    body = HEAD.format(height=8, width=8, rows=21, columns=19) + "".join(
        f"    {x}\n" for x in KERNELS["bias"][0]
    )
    function = npujax.as_function(outer_kernel(body, x=x, out=x), 2)
    slopes = jax.grad(lambda x, out: (function(x, out)["out"] * weights).sum(), (0, 1))(x, x)
    np.testing.assert_allclose(slopes[0], jax.grad(lambda x: (x * x[0] * weights).sum())(x), 1e-5, 1e-6)
    assert not slopes[1].any()
    both = np.stack([x, weights])
    assert_same_bits(jax.vmap(function, (0, None))(both, x)["out"], both * both[:, :1])


def test_a_tile_keeps_what_a_narrower_write_leaves(programs):
    body = """
        tile = pl.make_tile(pl.TileType([1, 16], pl.DT_FP32, valid_shape=[-1, -1]), addr=0)
        pl.set_validshape(tile, [1, 16])
        pl.load(tile, x, [0])
        pl.set_validshape(tile, [1, 5])
        pl.muls(tile, tile, 2.0)
        pl.set_validshape(tile, [1, 16])
        pl.store(out, tile, [0])
    """
    x = np.arange(16, dtype=np.float32)
    got = npujax.as_function(outer_kernel(body, x=x, out=x))(x, floats(16))["out"]
    assert_same_bits(got, np.where(x < 5, 2 * x, x))
    assert programs[0]
