"""Lanes outside a tile get the bytes of UB if they are used, and else leave each tile its own type."""

import jax
import numpy as np
import pytest

import npujax
from tests.support import BF16
from tests.vf.functions import bytes_of, kernel_of, numbers, run

SMALL = numbers(np.float32, 1, row_bytes=96)
NEXT = numbers(np.int16, 2)  # the tile after it
ROW = np.zeros((1, 64), np.float32)
UB = np.concatenate([bytes_of(SMALL), bytes_of(NEXT)])


def has_typed_tiles(function, *arguments):
    layout = function.describe(arguments).analysis.layout
    return all(buffer.cell == allocation.dtype for allocation, buffer in layout.items())


@pytest.mark.parametrize("launches", [False, True])
@pytest.mark.filterwarnings("ignore::npujax.KernelWarning")
@pytest.mark.exhaustive
def test_lanes_past_the_tile_join_the_buffers_only_once_they_are_used(launches, unoptimised):
    body = """
        for i in pl.range(1):
            r = vf.load_align(x, start)
        vf.store_align(out, vf.select(r, vf.full(0.0), vf.update_mask(n)), every)
    """
    kernel = kernel_of(body, x=SMALL, y=NEXT, out=ROW, start=np.int32(0), n=np.int32(0))
    function = npujax.as_function(kernel)
    for count, is_typed in ((16, True), (16, True), (17, False), (64, False)):
        arguments = (SMALL, NEXT, ROW.copy(), 8, count)
        if launches:
            kernel[None, 1](*arguments)
        out = arguments[2] if launches else function(*arguments)["out_"]
        np.testing.assert_array_equal(bytes_of(out), np.pad(UB[32:][: 4 * count], (0, 256 - 4 * count)))
        assert has_typed_tiles(function, *arguments) == is_typed


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled(1)
def test_random_uses_of_a_load_past_its_tile_give_what_a_larger_tile_gives(seed, unoptimised):
    generator = np.random.default_rng(seed)
    steps = [
        "r = vf.adds(r, 1, vf.update_mask({count}, dtype={dtype}))",
        "r = vf.bit_cast(r, dtype={dtype})",
        "r, _ = vf.interleave(r, r)",
        "_, r = vf.de_interleave(vf.not_(r, every), r)",
        "m = vf.gt(r, 99, vf.update_mask(n))\nr = vf.select(vf.full(1, dtype={dtype}), vf.full(2), m)",
        "for i in pl.range(n // 8):\n    r = vf.xor(r, vf.load_align(x, 32), vf.update_mask({count}))",
    ]
    lines = ["r = vf.load_align(x, dtype=U16)"]
    for step in generator.choice(steps, 4):
        lines.append(
            step.format(count=generator.integers(1, 64), dtype=generator.choice(["U8", "U16", "U32"]))
        )
    body = "\n".join([*lines, "vf.store_align(out, r, vf.update_mask(n))"])
    small = UB[None, :96]
    rest = {"y": NEXT, "out": np.zeros((1, 256), np.uint8), "n": np.int32(generator.integers(8, 32))}
    np.testing.assert_array_equal(run(body, x=small, **rest), run(body, x=UB[None], **rest))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_stores_and_gathers_reach_the_next_tile(dtype, programs):
    after = numbers(dtype, 1, seed=1)
    body = """
        vf.store_align(out2, vf.gather(x, vf.arange(20, dtype=U32), every), every)
        vf.store_align(x, vf.full(1.0), every, n)
    """
    out, out2 = run(body, x=SMALL, out=after, out2=ROW, n=np.int32(8))
    np.testing.assert_array_equal(
        bytes_of(out), np.r_[bytes_of(np.ones(48, np.float32)), bytes_of(after)[192:]]
    )
    np.testing.assert_array_equal(bytes_of(out2), np.r_[bytes_of(SMALL)[80:], bytes_of(after)[:240]])


SCALING = """
    for start in pl.range(0, n, 64):
        mask = vf.update_mask(n - start)
        wide = vf.astype(vf.load_align(x, start, dist=L.UNPK_B16), mask, dtype=F32)
        narrow = vf.astype(vf.mul(wide, vf.load_align(gain, dist=L.BRC), mask), mask, dtype=BF16)
        vf.store_align(out, vf.bit_cast(narrow, dtype=U32), mask, start, dist=S.PACK)
"""
HALVES = numbers(BF16, 1, row_bytes=160)
GAIN = np.full((1, 8), 3, np.float32)


def scaling(**options):
    kernel = kernel_of(SCALING, x=HALVES, gain=GAIN, out=HALVES, n=np.int32(0))
    return npujax.as_function(kernel, **options)


@pytest.mark.exhaustive
def test_a_packed_store_and_a_load_past_the_tile_keep_the_derivative(engine):
    function = scaling()

    def total(gain):
        return function(HALVES, gain, HALVES, 70)["out_"].astype(np.float32).sum()

    expected = HALVES[0, :70].astype(np.float64).sum()
    np.testing.assert_allclose(jax.grad(total)(GAIN), [[expected, *[0] * 7]], rtol=1e-6)


@pytest.mark.exhaustive
def test_they_keep_float64_mode_too():
    gain = np.full((1, 8), 1 / 3)
    out = scaling(mode="float64")(HALVES, gain, HALVES, 80)["out_"]
    np.testing.assert_array_equal(out, HALVES.astype(np.float64) * gain[0, 0])


@pytest.mark.exhaustive
def test_a_transform_needs_an_earlier_call_to_use_bytes_outside_a_tile():
    function = npujax.as_function(kernel_of("vf.store(out, vf.load(x))", x=SMALL, y=NEXT, out=ROW))
    _, faults = jax.jit(function.with_faults)(SMALL, NEXT, ROW)
    assert "outside the transform" in faults.diagnostics[0].help
    function(SMALL, NEXT, ROW)
    out = jax.jit(lambda x: function(x, NEXT, ROW))(SMALL)["out_"]
    np.testing.assert_array_equal(bytes_of(out), UB[:256])
