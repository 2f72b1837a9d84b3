"""Casts between registers, and the control register, against exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.model import cube_numbers
from tests.model.rounding import exact_float, exact_integer
from tests.simt.build import run_on_tiles
from tests.support import BF16, any_bits, is_float, ordinary, special_values
from tests.vf.expressions import (
    E4M3,
    E5M2,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    SCATTERED,
    U8,
    U16,
    U32,
    assert_gives,
    each_mask,
    findings,
    lanes,
    only,
    refused,
    spelled,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PAIRS = {
    I8: (I16, I32, F16),
    U8: (U16, U32, F16),
    I16: (U8, I32, U32, F16, F32),
    U16: (U8, U32),
    I32: (U8, I16, U16, I64, F32),
    U32: (U8, I16, U16),
    I64: (I32, F32),
    E4M3: (F32,),
    E5M2: (F32,),
    F16: (I8, U8, I16, I32, BF16, F32),
    BF16: (I32, F16, F32),
    F32: (I16, I32, I64, E4M3, E5M2, F16, BF16),
}
LAYOUTS = ("ZERO", "ONE", "TWO", "THREE")
MODES = ("rint", "round", "floor", "ceil", "trunc")


def converted(value, target, mode, saturates):
    if is_float(target):
        if saturates:
            largest = float(ml_dtypes.finfo(target).max)
            value = 0.0 if value != value else min(max(value, -largest), largest)
        return exact_float(value, target, mode)
    info = np.iinfo(target)
    if not math.isfinite(value):
        return 0 if value != value else info.max if value > 0 else info.min
    whole = exact_integer(Fraction(value), mode)
    return min(max(whole, info.min), info.max) if saturates else (whole - info.min) % 2**info.bits + info.min


def cast(x, target, position=0, mode="rint", saturates=False, bits=SCATTERED.bits):
    """The register that a cast gives: each narrow value lies inside the bytes of its wide lane."""
    source = x.dtype
    width = max(source.itemsize, target.itemsize)
    numbers = (x.astype(np.float64) if is_float(source) else x).tolist()
    result = np.zeros(lanes(target), target)
    for start in range(0, 256, width):
        read, written = (start + position * each.itemsize % width for each in (source, target))
        if bits[read]:
            result[written // target.itemsize] = converted(
                numbers[read // source.itemsize], target, mode, saturates
            )
    return result


def edges(dtype):
    """Values of every size, ties among them."""
    rng = np.random.default_rng(dtype.num)
    values = any_bits(rng, lanes(dtype), dtype)
    if not is_float(dtype):
        return values >> rng.integers(0, 8 * dtype.itemsize, len(values)).astype(dtype)
    if dtype.itemsize == 1:
        return values
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, -1 - 2.0**-11, 1 + 2.0**-4, 257, -129.5, 40000.5, 464, 470, 65520]
    special = np.array([*special_values(dtype), *ties]).astype(dtype)
    values[: len(special)] = special
    values[-16:] = ordinary(rng, 16, dtype) * dtype.type(100)
    return rng.permutation(values)


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize(("source", "target"), [(a, b) for a in PAIRS for b in PAIRS[a]], ids=str)
def test_each_pair_in_each_layout_and_mode(source, target, mask):
    x = edges(source)
    ratio = max(source.itemsize, target.itemsize) // min(source.itemsize, target.itemsize)
    is_exact = is_float(target) and target.itemsize > source.itemsize
    modes = (
        ["rint"]
        if is_exact or target in (E4M3, E5M2) or not (is_float(source) or is_float(target))
        else MODES
    )
    if (source, target) == (F32, F16):
        modes = [*modes, "odd"]
    always = (source, target) == (I16, U32)
    never = is_float(target) and (target == F32 or (source, target) == (F16, BF16) or not is_float(source))
    never |= not is_float(source) and target.itemsize > source.itemsize
    start = f"vf.astype(x, m, dtype={spelled(target)}"
    expected = {
        f"{start}, layout=pl.CastLayout.{layout})": cast(x, target, position, "rint", always, mask.bits)
        for position, layout in enumerate(LAYOUTS[:ratio])
    }
    for mode in modes:
        for flag in ("OFF",) if never else ("OFF", "ON"):
            options = f"round_mode=pl.VFRoundMode.CAST_{mode.upper()}, saturate=pl.SaturateMode.{flag}"
            result = cast(x, target, 0, mode, always or flag == "ON", np.ones(256, bool))
            expected[f"vf.astype(x, every, dtype={spelled(target)}, {options})"] = result
    assert_gives(expected, mask=mask, x=x)


FOUR_BITS = cube_numbers.NUMBERS | {"INT4": np.array([*range(8), *range(-8, 0)])}


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "wide"),
    [("FP4E2M1", BF16), ("FP4E1M2", BF16), ("INT4", F16), ("INT4", I16), ("INT4", BF16)],
    ids=str,
)
def test_four_bit_values_go_in_pairs(name, wide, mask):
    table = FOUR_BITS[name]
    rng = np.random.default_rng(0)
    packed = any_bits(rng, 256, U8)
    codes = rng.integers(0, 16, 128).astype(U8)
    x = table[codes].astype(wide)
    narrow = f"dtype=pl.DT_{name}"
    expected = {}
    for position, layout in enumerate(LAYOUTS):
        where = f"layout=pl.CastLayout.{layout}"
        chosen = packed[position::4]
        values = table[np.stack([chosen & 15, chosen >> 4], axis=1)].astype(wide)
        values[~mask.bits[position::4]] = 0
        expected[f"vf.astype(vf.bit_cast(packed, {narrow}), m, dtype={spelled(wide)}, {where})"] = (
            values.ravel()
        )
        if (name, wide) != ("INT4", BF16):
            result = np.zeros(256, U8)
            result[position::4] = np.where(mask.bits[::4], codes[::2] | codes[1::2] << 4, 0)
            expected[f"vf.astype(x, m, {narrow}, {where})"] = result
    assert_gives(expected, mask=mask, packed=packed, x=x)


@pytest.mark.exhaustive
@each_mask
@pytest.mark.parametrize(("name", "wide"), [("HF8", F16), ("HF8", F32), ("FP8E8M0", BF16)], ids=str)
def test_eight_bit_codes_in_each_layout(name, wide, mask):
    table = cube_numbers.NUMBERS[name]
    codes = np.random.default_rng(0).permutation(256).astype(U8)
    width = wide.itemsize
    x = edges(wide) if name == "HF8" else table[codes[::width]].astype(wide)
    encoded = [cube_numbers.hf8_code(each, saturates=True) for each in x] if name == "HF8" else codes[::width]
    narrow = f"dtype=pl.DT_{name}"
    expected = {}
    for position, layout in enumerate(LAYOUTS[:width]):
        where = f"layout=pl.CastLayout.{layout}"
        values = only(mask.bits[position::width], table[codes[position::width]].astype(wide))
        expected[f"vf.astype(vf.bit_cast(codes, {narrow}), m, dtype={spelled(wide)}, {where})"] = values
        result = np.zeros(256, U8)
        result[position::width] = only(mask.active(wide), np.array(encoded, U8))
        expected[f"vf.astype(x, m, {narrow}, {where}, saturate=pl.SaturateMode.ON)"] = result
    assert_gives(expected, mask=mask, codes=codes, x=x)


@pytest.mark.exhaustive
def test_storage_types_round_and_saturate():
    """1.0625 lies between two numbers of HF8, and 0x08 and 0x09 are the codes of 1 and 1.125."""
    half = np.resize(np.array([1, 1.0625, -1.0625, 60000, np.nan, 0], F16), 128)
    codes = np.resize(np.array([0x08, 0x09, 0x89, 0x6F, 0x80, 0], U8), 128)
    clamped = np.resize(np.array([0x08, 0x09, 0x89, 0x6E, 0, 0], U8), 128)
    back = np.resize(np.array([1, 1.125, -1.125, np.inf, np.nan, 0], F16), 128)
    powers = (2.0 ** np.arange(-64, 64)).astype(BF16)
    whole = np.resize(np.array([-9, 7, 8, 2.5], F16), 128)
    off = "dtype=pl.DT_HF8, saturate=pl.SaturateMode.OFF"
    expected = {
        f"vf.astype(half, every, {off})": codes.astype(U16),
        "vf.astype(half, every, dtype=pl.DT_HF8, saturate=pl.SaturateMode.ON)": clamped.astype(U16),
        f"vf.astype(single, every, {off}, layout=pl.CastLayout.TWO)": codes[:64].astype(U32) << 16,
        f"vf.astype(vf.astype(half, every, {off}), every, dtype=pl.DT_FP16)": back,
        f"vf.astype(vf.astype(half, every, {off}), every, dtype=pl.DT_FP32)": back[::2].astype(F32),
        "vf.astype(powers, every, dtype=pl.DT_FP8E8M0)": np.arange(63, 191, dtype=U16),
        "vf.astype(vf.astype(powers, every, dtype=pl.DT_FP8E8M0), every, dtype=pl.DT_BF16)": powers,
        "vf.astype(whole, every, dtype=pl.DT_INT4)": np.resize(np.array([0x77, 0x28], U32), 64),
        "vf.astype(whole, every, dtype=pl.DT_INT4, saturate=pl.SaturateMode.ON)": np.resize(
            np.array([0x78, 0x27], U32), 64
        ),
    }
    assert_gives(expected, half=half, single=half[:64].astype(F32), powers=powers, whole=whole)


@pytest.mark.sampled(1)
@each_mask
def test_muls_cast_rounds_ties_away(mask):
    x = ((1 + (2 * np.arange(64) + 1) * 2.0**-11) / 2).astype(F32)
    expected = {
        f"vf.muls_cast(x, 2.0, m, dtype=pl.DT_FP16, layout=pl.CastLayout.{layout})": cast(
            x * 2, F16, position, "round", bits=mask.bits
        )
        for position, layout in enumerate(LAYOUTS[:2])
    }
    assert (cast(x * 2, F16, 0, "round") != cast(x * 2, F16)).any()
    assert_gives(expected, mask=mask, x=x)


def flag(mode, enable):
    return f"pl.set_saturation_flag(mode=pl.SaturationFlagMode.{mode}, enable={enable})"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("setup", "saturating"),
    [
        ("pass", ""),
        (flag("CAST", True), "CAST"),
        (f"{flag('FLOAT', 'n > 0')}; {flag('INT', 'n < 0')}", "FLOAT"),
        (f"pl.set_ctrl_spr(53, 53, 1); {flag('FLOAT8', False)}", "INT keeps-nan"),
        (f"{flag('CAST', True)}; {flag('FLOAT', True)}; pl.set_ctrl_spr(60, 60, 0)", ""),
        (f"pl.set_ctrl_spr(60, 60, 1); {flag('CAST', False)}", "FLOAT"),
        (f"{flag('CAST', True)}; {flag('INT', True)}; pl.reset_ctrl_spr(48, 60)", ""),
    ],
)
def test_the_control_register_governs_calls_that_do_not_say(setup, saturating, unoptimised):
    x = edges(F32)
    half = np.resize(np.array([40000, 1, -40000], F16), 128)
    whole = edges(U32) | 2**31
    every = np.ones(256, bool)
    eight = cast(x, E4M3, saturates=True, bits=every)
    if "keeps-nan" in saturating:
        eight[::4][np.isnan(x)] = np.nan
    expected = {
        "vf.astype(x, m, dtype=pl.DT_INT16)": cast(x, I16, saturates="CAST" in saturating),
        "vf.astype(x, m, dtype=pl.DT_FP16)": cast(x, F16, saturates="FLOAT" in saturating),
        "vf.astype(x, m, dtype=pl.DT_INT16, saturate=pl.SaturateMode.OFF)": cast(x, I16),
        "vf.astype(x, every, dtype=pl.DT_FP8E4M3FN, saturate=pl.SaturateMode.ON)": eight,
        "vf.add(half, half, every)": np.clip(half + half, -65504, 65504)
        if "FLOAT" in saturating
        else half + half,
        "vf.mul(whole, whole, every)": np.full(64, 2**32 - 1, U32) if "INT" in saturating else whole * whole,
        "vf.subs(vf.full(1, dtype=pl.DT_UINT8), 2, every)": np.full(
            256, 0 if "INT" in saturating else 255, U8
        ),
    }
    assert_gives(expected, setup, x=x, half=half, whole=whole)


@pytest.mark.usefixtures("unoptimised")
def test_the_control_register_reads_back_and_lasts_across_iterations():
    body = f"""
        for i in pl.range(0, 2):
            out[i] = pl.get_ctrl_spr(6, 8)
            pl.set_ctrl_spr(6, 10, 0b11101)
        pl.reset_ctrl_spr(6, 8)
        out[2] = pl.get_ctrl_spr(6, 10)
        out[3] = pl.get_saturation_flag(pl.SaturationFlagMode.CAST)
        {flag("CAST", False)}
        out[4] = pl.get_saturation_flag(pl.SaturationFlagMode.CAST)
        out[5] = pl.get_ctrl_spr(59, 60)
    """
    assert run_on_tiles(body, out=np.zeros(6, I64))["out"].tolist() == [0, 0b101, 0b11000, 1, 0, 0b11]


@pytest.mark.parametrize(
    ("text", "setup", "words"),
    [
        ("vf.astype(x, m, dtype=pl.DT_INT8)", "pass", "does not convert f32 to i8"),
        ("vf.astype(x, m, dtype=pl.DT_FP16, layout=pl.CastLayout.TWO)", "pass", "takes layout ZERO or ONE"),
        ("vf.astype(x, m, dtype=pl.DT_BF16, round_mode=pl.VFRoundMode.CAST_ODD)", "pass", "cannot round"),
        ("vf.astype(x, m, dtype=pl.DT_BF16, round_mode=pl.RoundMode.CAST_RINT)", "pass", "pl.VFRoundMode"),
        ("vf.muls_cast(x, 2.0, m, dtype=pl.DT_BF16)", "pass", "gives f16, not bf16"),
        ("x", "pl.set_ctrl_spr(8, 6, 0)", "bits 8 to 6 are no field"),
    ],
)
def test_cast_refusals(text, setup, words):
    assert words in refused(text, setup, x=np.zeros(64, F32)).message


@pytest.mark.usefixtures("unoptimised")
def test_a_check_warns_of_doubtful_casts_and_not_of_their_clean_twins():
    half = np.where(SCATTERED.bits[::2], 1, 300).astype(F16)
    odd = "dtype=pl.DT_FP32, layout=pl.CastLayout.ONE"
    faulty = {
        f"vf.astype(half, vf.create_mask(dtype=pl.DT_FP32), {odd})": "mask-mismatch",
        f"vf.exp_sub(half, half, vf.update_mask(n), {odd})": "mask-mismatch",
        "vf.astype(half, every, dtype=pl.DT_UINT8)": "cast-overflow",
        "vf.astype(half, every, dtype=pl.DT_HF8, round_mode=pl.VFRoundMode.CAST_HYBRID)": "unsupported",
    }
    clean = [
        f"vf.astype(half, vf.create_mask(dtype=pl.DT_FP16), {odd})",
        "vf.astype(half, vf.create_mask(dtype=pl.DT_FP32), dtype=pl.DT_FP32)",
        "vf.astype(half, m, dtype=pl.DT_UINT8)",
        "vf.astype(half, every, dtype=pl.DT_UINT8, saturate=pl.SaturateMode.OFF)",
    ]
    found = findings(dict.fromkeys([*faulty, *clean], U8), half=half)
    assert {each.source.strip().removeprefix("d = "): each.code for each in found} == faulty
    assert {each.severity for each in found} == {"warning"}
