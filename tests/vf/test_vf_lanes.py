"""Masks, bitwise operations, movements of lanes and reductions, against NumPy."""

import numpy as np
import pytest

from tests.support import BF16, any_bits, is_float, ordinary
from tests.vf.expressions import (
    E4M3,
    E5M2,
    F16,
    F32,
    I16,
    I32,
    INTEGERS,
    NUMBERS,
    SCATTERED,
    U8,
    U16,
    U32,
    U64,
    N,
    assert_gives,
    each_mask,
    lanes,
    mask_bits,
    spelled,
)


def first(values, dtype):
    """A register with these values in its first lanes, and zeros after them."""
    register = np.zeros(lanes(dtype), dtype)
    register[: len(values)] = values
    return register


def woven(a, b):
    return np.split(np.stack([a, b], axis=1).reshape(-1, *a.shape[1:]), 2)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [U8, F16, F32, U64], ids=str)
def test_masks_of_each_width(dtype):
    lane = np.arange(lanes(dtype))
    patterns = {f"VL{count}": lane < count for count in (1, 2, 3, 4, 8, 16, 32, 64, 128)}
    patterns |= {"ALL": lane >= 0, "ALLF": lane < 0, "M3": lane % 3 == 0, "M4": lane % 4 == 0}
    patterns |= {"H": lane < len(lane) // 2, "Q": lane < len(lane) // 4}
    label = f"dtype={spelled(dtype)}"
    expected = {
        f"vf.create_mask(pattern=pl.MaskPattern.{name}, {label})": mask_bits(flags)
        for name, flags in patterns.items()
    }
    for text, count in {"0": 0, "5": 5, "n": N, "n * 100": 256, "0xFFFFFFFF": 256, "n - 22": 256}.items():
        expected[f"vf.update_mask({text}, {label})"] = mask_bits(lane < count)
    tail = mask_bits(lane < N)
    made = f"t = vf.update_mask(n, {label}); "
    logic = {
        "and_(m, t, every)": SCATTERED.bits & tail,
        "or_(t, m, every)": SCATTERED.bits | tail,
        "xor(m, every, t)": ~SCATTERED.bits & tail,
        "not_(t, m)": ~tail & SCATTERED.bits,
        "select(t, every, m)": np.where(SCATTERED.bits, tail, True),
        "move(t)": tail,
        "move(m, t)": SCATTERED.bits & tail,
        "move_merg(m, t, m)": SCATTERED.bits & tail,
        "pack(m, part=pl.PackPart.UPPER)": np.concatenate([np.zeros(128, bool), SCATTERED.bits[::2]]),
        "unpack(m)": mask_bits(SCATTERED.bits[:128]),
    }
    expected |= {f"{made}d = vf.{text}": bits for text, bits in logic.items()}
    groups = [bits.reshape(len(lane), -1) for bits in (tail, SCATTERED.bits)]
    for number, half in enumerate(woven(*groups)):
        expected[f"{made}h0, h1 = vf.interleave(t, m); d = h{number}"] = half.ravel()
        apart = np.concatenate(groups[::-1])[number::2].ravel()
        expected[f"{made}h0, h1 = vf.de_interleave(m, t, {label}); d = h{number}"] = apart
    assert_gives(expected)


@pytest.mark.exhaustive
def test_masks_from_bits():
    words = any_bits(np.random.default_rng(0), 64, U32)
    bits = np.unpackbits(words.view(U8), bitorder="little") != 0
    spr = np.unpackbits(np.array([N, 2**63 + 6], U64).view(U8), bitorder="little") != 0
    expected = {
        "vf.create_mask()": mask_bits(np.ones(64, bool)),
        "vf.mask_gen_with_reg_tensor(words)": mask_bits(bits[:64]),
        "vf.mask_gen_with_reg_tensor(words, offset=31)": mask_bits(bits[-64:]),
        "vf.mask_gen_with_reg_tensor(halves, offset=3)": mask_bits(bits[384:512]),
        "vf.get_mask_spr()": spr[:64].repeat(4),
        "vf.get_mask_spr(width=pl.MaskWidth.B16)": spr.repeat(2),
    }
    for dtype in (I16, U16, F16, BF16, I32, U32, F32):
        source = f"vf.bit_cast(words, dtype={spelled(dtype)})"
        expected[f"vf.mask_gen_with_reg_tensor({source}, 1)"] = mask_bits(bits.reshape(-1, lanes(dtype))[1])
    for dtype in (*NUMBERS, E4M3, E5M2):
        first_three = mask_bits(np.arange(lanes(dtype)) < 3)
        expected[f"vf.create_mask(pl.MaskPattern.VL3, {spelled(dtype)})"] = first_three
        expected[f"vf.update_mask(3, {spelled(dtype)})"] = first_three
    setup = "pl.set_vec_mask(0, 0); pl.reset_mask(); pl.set_vec_mask(2**63 + 6, n)"
    assert_gives(expected, setup, words=words, halves=words.view(U16))


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [*NUMBERS, E4M3, E5M2], ids=str)
def test_bits_and_movements(dtype, mask):
    rng = np.random.default_rng(dtype.num)
    size = lanes(dtype)
    word = np.dtype(f"u{dtype.itemsize}")
    a, b = ((ordinary if is_float(dtype) else any_bits)(rng, size, dtype) for _ in range(2))
    index = any_bits(rng, size, word)
    p, q = a.view(word), b.view(word)
    on = mask.active(dtype)
    label = f"dtype={spelled(dtype)}"
    expected = {
        "vf.and_(a, b, m)": mask.zeroed(p & q),
        "vf.or_(a, b, m)": mask.zeroed(p | q),
        "vf.xor(a, b, m)": mask.zeroed(p ^ q),
        "vf.xor(a, a, m)": p ^ p,
        "vf.and_(a, a, m)": mask.zeroed(a),
        "vf.not_(a, m)": mask.zeroed(~p),
        "vf.full(a, m)": mask.zeroed(np.full_like(a, a[0])),
        "vf.full(a, every, pos=pl.DuplicatePos.HIGHEST)": np.full_like(a, a[-1]),
        f"vf.full(3, {label})": np.full_like(a, 3),
        f"d = a; d = vf.full(3, m, {label}, mode=pl.MergeMode.MERGING)": np.where(on, np.full_like(a, 3), a),
        "d = b; d = vf.move(a, m)": np.where(on, a, b),
        "d = b; d = vf.copy(a)": a,
        "vf.move_merg(b, a, m)": np.where(on, a, b),
        "vf.move_acc(b, a, m)": np.where(on, a, b),
        "vf.squeeze(a, m)": first(a[on], dtype),
        "vf.gather(a, index)": a[index % np.uint64(size)],
        "vf.bit_cast(a, dtype=pl.DT_UINT16)": a.view(U16),
    }
    for number, half in enumerate(woven(a, b)):
        expected[f"h0, h1 = vf.interleave(a, b); d = h{number}"] = half
        expected[f"h0, h1 = vf.de_interleave(a, b); d = h{number}"] = np.concatenate([a, b])[number::2]
    if dtype in (*INTEGERS, F16, F32):
        rising = (N + np.arange(size)).astype(dtype)
        expected[f"vf.arange(n, {label})"] = rising
        expected[f"vf.arange({N}, index_order=pl.IndexOrder.DECREASE_ORDER, {label})"] = rising[::-1]
    if dtype in INTEGERS:
        expected[f"vf.unsqueeze(m, {label})"] = (np.cumsum(on) - on).astype(dtype)
    if dtype in INTEGERS[2:]:
        low = a.astype(f"u{dtype.itemsize // 2}")
        expected[f"vf.pack(a, dtype={spelled(low.dtype)})"] = first(low, low.dtype)
        expected["vf.pack(a, part=pl.PackPart.UPPER)"] = np.roll(first(low, low.dtype), size)
    if dtype in INTEGERS[:-2]:
        wide = a.astype(f"{dtype.kind}{dtype.itemsize * 2}")
        expected[f"vf.unpack(a, dtype={spelled(wide.dtype)})"] = wide[: size // 2]
        expected["vf.unpack(a, part=pl.PackPart.UPPER)"] = wide[size // 2 :]
    assert_gives(expected, mask=mask, a=a, b=b, index=index)


@pytest.mark.exhaustive
@each_mask
def test_registers_of_storage_types_are_filled_moved_and_combined_as_bytes(mask):
    a, b = (any_bits(np.random.default_rng(seed), 256, U8) for seed in range(2))
    results = {
        "full(p, m)": mask.zeroed(np.full_like(a, a[0])),
        "full(p, m, pos=pl.DuplicatePos.HIGHEST)": mask.zeroed(np.full_like(a, a[-1])),
        "and_(p, b, m)": mask.zeroed(a & b),
        "or_(p, b, m)": mask.zeroed(a | b),
        "xor(p, b, m)": mask.zeroed(a ^ b),
        "select(p, b, m)": np.where(mask.bits, a, b),
        "interleave(p, b)[1]": woven(a, b)[1],
    }
    expected = {
        f"p = vf.load_align(a_tile, dtype=pl.DT_{name}); d = vf.{text}": result
        for name in ("HF8", "FP8E8M0", "FP4E2M1", "FP4E1M2", "INT4")
        for text, result in results.items()
    }
    assert_gives(expected, mask=mask, a=a, b=b)


def tree(values, count):
    """Add neighbours until `count` sums are left."""
    while len(values) > count:
        values = values[::2] + values[1::2]
    return values


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [each for each in NUMBERS if each.itemsize > 1 and each != BF16], ids=str)
def test_reductions(dtype, mask):
    rng = np.random.default_rng(dtype.num)
    a = (ordinary if is_float(dtype) else any_bits)(rng, lanes(dtype), dtype)
    on = mask.active(dtype)
    word = np.dtype(f"u{dtype.itemsize}")
    limits = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    a[np.flatnonzero(on)[-2:]] = a[on].max(), a[on].min()  # so that each extreme comes twice
    a[~on] = np.nan if is_float(dtype) else np.resize(np.array(limits, dtype), (~on).sum())
    total = {I16: I32, U16: U32}.get(dtype, dtype)
    none = "vf.create_mask(pattern=pl.MaskPattern.ALLF)"
    expected = {
        "vf.reduce_sum(a, m)": first(tree(mask.zeroed(a).astype(total), 1), total),
        "vf.reduce_sum(a, m, datablock=True)": first(tree(mask.zeroed(a), 8), dtype),
        f"vf.reduce_sum(a, {none}, dtype={spelled(total)})": first([], total),
    }

    def with_index(value, index):
        return first([np.array(value, dtype).view(word), word.type(index)], word).view(dtype)

    for name, worst, find in (("max", limits[0], np.argmax), ("min", limits[1], np.argmin)):
        padded = np.where(on, a, np.array(worst, dtype))
        best = padded[find(padded)]
        expected[f"vf.reduce_{name}(a, m)"] = with_index(best, find(padded))
        expected[f"vf.full(vf.reduce_{name}(a, m), every)"] = np.full_like(a, best)
        expected[f"vf.reduce_{name}(a, every)"] = with_index(a[find(a)], find(a))
        expected[f"vf.reduce_{name}(a, {none})"] = with_index(worst, 0)
        by_block = getattr(np, name)(padded.reshape(8, -1), axis=1)
        expected[f"vf.reduce_{name}(a, m, datablock=True)"] = first(by_block, dtype)
    if is_float(dtype):
        expected["vf.pair_reduce_sum(a, m)"] = first(tree(mask.zeroed(a), len(a) // 2), dtype)
    assert_gives(expected, mask=mask, a=a)


@pytest.mark.sampled(1)
@each_mask
def test_histograms_add_to_the_assigned_name(mask):
    rng = np.random.default_rng(0)
    values = any_bits(rng, 256, U8)
    before = any_bits(rng, 128, U16)
    counts = np.bincount(values[mask.bits], minlength=256).astype(U16)
    expected = {}
    for kind, table in (("FREQUENCY", counts), ("ACCUMULATE", counts.cumsum(dtype=U16))):
        for number, half in enumerate(np.split(table, 2)):
            options = f"bin_type=pl.BinType.BIN{number}, hist_type=pl.HistType.{kind}"
            expected[f"d = before; d = vf.histograms(values, m, {options})"] = before + half
    expected["vf.histogram_acc(before, pairs, m)"] = before + counts.cumsum(dtype=U16)[:128]
    assert_gives(expected, mask=mask, values=values, before=before, pairs=values.view(U16))
