"""Register functions as real kernels write them. Each gives what NumPy does, and checks clean."""

import numpy as np
import pytest

import npujax
from tests.support import BF16
from tests.vf.functions import bytes_of, kernel_of, numbers

pytestmark = pytest.mark.filterwarnings("error::npujax.KernelWarning")


def launched(body, before="", call=None, **arrays):
    """The tiles named `out...` after a launch, which is checked since it is the first."""
    arrays = {name: x.copy() for name, x in arrays.items()}
    kernel_of(body, before, call, **arrays)[None, 1](*arrays.values())
    return [x for name, x in arrays.items() if name.startswith("out")]


def scratch(name, shape, dtype, address, mutex):
    kind = f"pl.TileType({shape}, {dtype})"
    return f"{name} = pl.make_tile_group(type={kind}, addrs={address}, mutex_ids=[{mutex}]).next()\n"


@pytest.mark.exhaustive
def test_the_softmax_of_an_attention_kernel(engine):
    rows = 5
    x = numbers(np.float32, rows, row_bytes=512)
    hidden = (np.random.default_rng(1).random((rows, 128)) < 0.3).astype(np.uint8)
    before = """
        @pl.vector_function
        def weigh(x, hidden, peaks, peaks_start, strips, sums, rows, pitch):
            all32 = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=F32)
            all16 = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=U16)
            hide_low = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=F32)
            hide_high = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=F32)
            lowest = vf.full(-1e30, dtype=F32)
            for_peaks = vf.unalign_reg_for_store()
            for_sums = vf.unalign_reg_for_store()
            for row in pl.range(0, rows):
                hide_low = vf.load_align(hidden, row * 128, dist=L.DS)
                hide_high = vf.load_align(hidden, row * 128 + 64, dist=L.DS)
                low = vf.select(lowest, vf.load_align(x, row * 128), hide_low)
                high = vf.select(lowest, vf.load_align(x, row * 128 + 64), hide_high)
                vf.store_align(x + row * 128, low, all32)
                vf.store_align(x + row * 128 + 64, high, all32)
                peak = vf.reduce_max(vf.max(low, high, all32), all32)
                vf.store_unalign(peaks, peak, for_peaks, 1, post_update=True)
            vf.store_unalign_post(peaks, for_peaks, 0, post_update=True)
            vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
            for row in pl.range(0, rows):
                peak = vf.load_align(peaks_start, row, dist=L.BRC_B32)
                even, odd = vf.load_align(x, row * 128, dist=L.DINTLV_B32)
                even = vf.exp_sub(even, peak, all32)
                odd = vf.exp_sub(odd, peak, all32)
                total = vf.reduce_sum(vf.add(even, odd, all32), all32)
                vf.store_unalign(sums, total, for_sums, 1, post_update=True)
                narrow_even = vf.astype(even, all32, dtype=F16, layout=pl.CastLayout.ZERO)
                narrow_odd = vf.astype(odd, all32, dtype=F16, layout=pl.CastLayout.ONE)
                joined = vf.or_(narrow_even, narrow_odd, all16)
                vf.store_align(strips, joined, all16, pitch, 1, data_copy_mode=BLOCKS, post_update=True)
            vf.store_unalign_post(sums, for_sums, 0, post_update=True)
    """
    call = scratch("peaks", [8, 1], "F32", 16384, 9) + "weigh(x, hidden, peaks, peaks, out, out2, n, 6)"
    outputs = {"out": np.zeros((48, 16), np.float16), "out2": np.zeros((1, 8), np.float32)}
    strips, sums = launched("pass", before, call, x=x, hidden=hidden, **outputs, n=np.int32(rows))
    scores = np.where(hidden, -np.inf, x.astype(np.float64))
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    by_rows = strips.reshape(8, 6, 16).transpose(1, 0, 2).reshape(6, 128)
    np.testing.assert_allclose(by_rows, np.pad(weights, [(0, 1), (0, 0)]), rtol=2**-10)
    np.testing.assert_allclose(sums[0], np.pad(weights.sum(axis=1), (0, 3)), rtol=1e-6)


@pytest.mark.exhaustive
def test_a_radix_selection_of_the_largest_keys(engine):
    keys = numbers(np.uint16, 4)
    body = """
        all16 = vf.create_mask(dtype=U16)
        all32 = vf.create_mask(dtype=U32)
        lower = vf.full(0, dtype=U16)
        upper = vf.full(0, dtype=U16)
        for i in pl.range(2):
            low_bytes, high_bytes = vf.load_align(keys, i * 256, dist=L.DINTLV_B8)
            lower = vf.histograms(high_bytes, every, bin_type=pl.BinType.BIN0)
            upper = vf.histograms(high_bytes, every, bin_type=pl.BinType.BIN1)
        for_counts = out3
        even = vf.astype(lower, all16, dtype=U32, layout=pl.CastLayout.ZERO)
        odd = vf.astype(lower, all16, dtype=U32, layout=pl.CastLayout.ONE)
        vf.store_align(for_counts, even, odd, all32, 128, dist=S.INTLV_B32, post_update=True)
        even = vf.astype(upper, all16, dtype=U32, layout=pl.CastLayout.ZERO)
        odd = vf.astype(upper, all16, dtype=U32, layout=pl.CastLayout.ONE)
        vf.store_align(for_counts, even, odd, all32, 128, dist=S.INTLV_B32, post_update=True)
        vf.mem_bar()

        vf.clear_spr()
        u = vf.unalign_reg_for_store()
        for i in pl.range(4):
            counts = vf.load_align(out3, i * 64)
            is_enough = vf.ge(counts, n, all32)
            bins = vf.squeeze(vf.arange(i * 64, dtype=U32), is_enough, gather_mode=pl.SqueezeMode.STORE_REG)
            vf.store_unalign(out2, bins, u, post_update=True)
        vf.store_unalign_post(out2, u)
        vf.mem_bar()

        first_bin = vf.load_align(out2, 0, dist=L.BRC_B8)
        vf.clear_spr()
        for i in pl.range(4):
            high = vf.shift_right(vf.load_align(keys, i * 128), 8, all16)
            is_above = vf.gt(high, first_bin, all16, cmp_dtype=U8)
            places = vf.squeeze(vf.arange(i * 128, dtype=U16), is_above, gather_mode=pl.SqueezeMode.STORE_REG)
            vf.store_unalign(out, places, u, post_update=True)
        vf.store_unalign_post(out, u)
    """
    words = np.zeros((1, 256), np.uint32)
    places, _, counts = launched(body, keys=keys, out=0 * keys, out2=words, out3=words, n=np.int32(400))
    high = keys.ravel() >> 8
    np.testing.assert_array_equal(counts[0], np.bincount(high, minlength=256).cumsum())
    above = np.flatnonzero(high > np.sort(high)[399])
    np.testing.assert_array_equal(places.ravel(), np.pad(above, (0, keys.size - above.size)))


@pytest.mark.exhaustive
def test_rows_of_bfloat16_are_quantised_with_tails_that_read_past_their_tiles(engine):
    x = numbers(BF16, 3, row_bytes=192)
    body = """
        all32 = vf.create_mask()
        for row in pl.range(3):
            largest = vf.full(0.0, dtype=F32)
            for start in pl.range(0, n, 64):
                tail = vf.update_mask(n - start, dtype=F32)
                wide = vf.astype(vf.load_align(x, [row, start], dist=L.UNPK_B16), tail, dtype=F32)
                largest = vf.max(largest, vf.abs(wide, tail), all32)
            scale = vf.muls(vf.reduce_max(largest, all32), 1 / 127, all32)
            vf.store_align(out2 + row, scale, all32, dist=S.FIRST_ELEMENT)
            scale = vf.full(scale, all32)
            for start in pl.range(0, n, 64):
                tail = vf.update_mask(n - start, dtype=F32)
                wide = vf.astype(vf.load_align(x, [row, start], dist=L.UNPK_B16), tail, dtype=F32)
                half = vf.astype(vf.div(wide, scale, tail), tail, dtype=F16)
                codes = vf.astype(half, tail, dtype=pl.DT_INT8, saturate=pl.SaturateMode.ON)
                vf.store_align(out + row * 96 + start, codes, tail, dist=S.PACK4)
    """
    outputs = {"out": np.zeros((3, 96), np.int8), "out2": np.zeros((1, 8), np.float32)}
    codes, scales = launched(body, x=x, **outputs, n=np.int32(90))
    wide = x[:, :90].astype(np.float32)
    expected = np.abs(wide).max(axis=1) * np.float32(1 / 127)
    np.testing.assert_array_equal(scales[0, :3], expected)
    np.testing.assert_array_equal(codes[:, :90], np.rint((wide / expected[:, None]).astype(np.float16)))
    assert not codes[:, 90:].any()


@pytest.mark.exhaustive
def test_calls_four_deep_with_tuples_structs_slots_and_chosen_pointers(engine):
    x = numbers(np.float32, 4)
    before = """
        @pl.vector_function
        def fourth(source, target, factor, dtype):
            mask: vf.mask_tensor = vf.create_mask(dtype=dtype)
            vf.store_align(target, vf.muls(vf.load_align(source), factor, mask), mask)

        @pl.vector_function
        def third(tiles, row, step, is_doubled=False):
            if row == step.special:
                source = tiles.other
            else:
                source = tiles.source + row * 64
            fourth(source, tiles.target + row * 64, step.factors[1] if is_doubled else 1, F32)

        @pl.vector_function
        def second(tiles, step):
            for row in pl.range(step.rows):
                third(tiles, row, step, is_doubled=row % 2 == 1 and step.rows > 1)

        @pl.vector_function
        def first(tiles, step):
            second(tiles, step)

        def stage(group, x, out, step):
            first(pl.make_tuple(source=group.next(), other=x[3:4, :], target=out), step)
    """
    call = """
        group = pl.make_tile_group(type=pl.TileType([2, 64], F32), addrs=8192, mutex_ids=[8, 9])
        for i in pl.range(2):
            pl.load(group[i], x_, [2 * i, 0])
        for i in pl.range(2):
            step = pl.struct("Step", rows=n, special=i * 2, factors=[0.0, 2.0])
            stage(group, x, out[2 * i : 2 * i + 2, :], step)
    """
    (out,) = launched("pass", before, call, x=x, out=0 * x, n=np.int64(2))
    np.testing.assert_array_equal(out, [x[3], 2 * x[1], x[2], 2 * x[3]])


@pytest.mark.exhaustive
def test_a_tile_is_read_through_an_alias_of_another_type():
    x = numbers(np.float32, 2)
    body = """
        vf.store_align(x, vf.neg(vf.load_align(x), every), every)
        vf.mem_bar()
        low, high = vf.load_align(out2, dist=L.DINTLV_B16)
        vf.store_align(out, high, every)
    """
    call = scratch("halves", [2, 128], "BF16", 0, 0) + "body(x, out, halves)"
    arrays = {"x": x, "out": np.zeros((1, 128), BF16), "out2": np.zeros((1, 8), np.float32)}
    out, _ = launched(body, call=call, **arrays)
    expected = np.concatenate([-x[0], x[1]]).view(np.uint16)[1::2]
    np.testing.assert_array_equal(out.view(np.uint16)[0], expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", list(map(np.dtype, ["float16", BF16, "float32"])), ids=str)
def test_moves_keep_the_bits_of_nans_and_subnormals(dtype, engine):
    word = np.dtype(f"u{dtype.itemsize}")
    exponent = np.array(np.inf, dtype).view(word)
    patterns = numbers(word, 2)
    patterns[:, ::3] |= exponent
    patterns[:, 1::3] &= ~exponent
    body = """
        a = vf.load_align(x)
        b = vf.load_align(x, [1, 0])
        for i in pl.range(n):
            a, b = vf.interleave(vf.select(a, b, vf.update_mask(n * 99, dtype=U8)), b)
        vf.store_align(out, a, every)
        vf.store_align(out, vf.squeeze(b, vf.update_mask(n * 99, dtype=U8)), every, [1, 0])
        vf.store_align(out2, vf.not_(b, every), every)
    """
    x = patterns.view(dtype)
    out, out2 = launched(body, x=x, out=np.zeros_like(x), out2=0 * patterns[:1], n=np.int32(3))
    for _ in range(3):
        patterns = patterns.T.reshape(2, -1)
    np.testing.assert_array_equal(bytes_of(out), bytes_of(patterns))
    np.testing.assert_array_equal(out2[0], ~patterns[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["exact", "float64"])
def test_a_name_serves_for_registers_of_several_types_in_turn(mode, engine):
    x = numbers(np.float16, 2)
    body = """
        r = vf.load_align(x)
        vf.store_align(out, r, every)
        for row in pl.range(n):
            r = vf.astype(vf.load_align(x, [row, 0]), every, dtype=F32)
            vf.store_align(out2, r, every, [row, 0])
    """
    arrays = {"x": x, "out": 0 * x, "out2": np.zeros((2, 64), np.float32), "n": np.int32(2)}
    options = {"mode": mode} if mode == "float64" else {}
    results = npujax.as_function(kernel_of(body, **arrays), **options)(*arrays.values())
    np.testing.assert_array_equal(results["out2_"], x[:, ::2])
