"""Sub-views of a tile are served from the registers of earlier writes, where those hold all of them."""

import os

import numpy as np
import pytest

from npujax.simt.dense import nodes
from tests.simt.build import floats, run_on_tiles
from tests.support import assert_same_bits

ROWS, COLUMNS, BLOCKS = 4, 32, 2


def uses_ub(program):
    return any(buffer.is_on_chip for buffer in nodes.written(program.body))


def test_halves_are_read_and_written_in_a_ragged_loop_without_ub(programs):
    body = """
    source, result = tile(0, F32, [8, 16]), tile(1, F32, [8, 16])
    for row in pl.range(b * 8, 37, 16):
        pl.set_validshape(source, [pl.min(8, 37 - row), 16])
        pl.set_validshape(result, [pl.min(8, 37 - row), 16])
        pl.load(source, x, [row, 0])
        pl.sub(result[:, 8:16], source[:, 0:8], source[:, 8:16])
        pl.move(result[:, 0:8], source[:, 8:16])
        pl.store(out, result, [row, 0])
    """
    x = np.random.default_rng(0).standard_normal((37, 16), np.float32)
    x[3, 9] = 1e-40
    left, right = np.split(x, 2, axis=1)
    assert_same_bits(run_on_tiles(body, 2, x=x, out=floats(37, 16))["out"], np.hstack([right, left - right]))
    assert not uses_ub(programs[0])


def random_part(rng, height, width):
    row = rng.integers(0, ROWS - height + 1)
    column = 8 * rng.integers(0, (COLUMNS - width) // 8 + 1)
    return np.s_[row : row + height, column : column + width]


def spelt(part):
    return "whole[{0.start}:{0.stop}, {1.start}:{1.stop}]".format(*part)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "12"))))
@pytest.mark.sampled(4)
def test_random_parts_give_what_numpy_does(seed, programs):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((BLOCKS, ROWS, COLUMNS), np.float32)
    lines = [
        f"whole, spare = tile(0, F32, [{ROWS}, {COLUMNS}]), tile(1, F32, [{ROWS}, {COLUMNS}])",
        f"pl.load(whole, x, [b * {ROWS}, 0])",
    ]
    tiles = x.copy()
    for _ in range(rng.integers(1, 4)):
        height, width = rng.choice([1, 2, ROWS, ROWS]), rng.choice([5, 8, 16, COLUMNS])
        source, target = (random_part(rng, height, width) for _ in range(2))
        kind = rng.choice(["add", "add", "add in one block", "load"])
        if kind == "load":  # it fills the rest of each row's last 32 bytes with the row's first element
            lines.append(f"pl.load({spelt(target)}, x, [0, 0])")
            rows, columns = target
            tiles[:, rows, columns.stop : columns.stop + -width % 8] = x[0, :height, :1]
            tiles[:, rows, columns] = x[0, :height, :width]
            continue
        count = BLOCKS if kind == "add" else 1
        lines.append(f"pl.add(spare[0:{height}, 0:{width}], {spelt(source)}, 1.0)")
        lines.append(f"if b < {count}: pl.move({spelt(target)}, spare[0:{height}, 0:{width}])")
        tiles[:count, *target] = tiles[:count, *source] + 1
    height, width = rng.choice([2, ROWS]), rng.choice([8, 24, COLUMNS])
    stored = random_part(rng, height, width)
    lines.append(f"pl.store(out, {spelt(stored)}, [b * {height}, 0])")
    arrays = {"x": x.reshape(-1, COLUMNS), "out": floats(BLOCKS * height, width)}
    out = run_on_tiles("\n".join(lines), BLOCKS, **arrays)["out"]
    assert_same_bits(out, tiles[:, *stored].reshape(-1, width))
    assert programs[0] is not None
