"""Every store of a register function changes the bytes that NumPy changes, and no others."""

import numpy as np
import pytest

from tests.simt.build import dt
from tests.vf.functions import bytes_of, lanes_of, numbers, run
from tests.vf.test_vf_loads import ONE_OF_EACH_KIND, each_type

BITS = (np.random.default_rng(2).random((1, 256)) < 0.6).astype(np.uint8)
FLAGS = BITS[0].astype(bool)
SETUP = "r = vf.load_align(x)\ns = vf.load_align(x, [1, 0])\nm = vf.ne(vf.load_align(bits), 0, every)"


def assert_stores(cases, x, **arrays):
    """`cases` maps statements that store from `p` on to the places and the values of the bytes they write."""
    before = numbers(x.dtype, len(cases), row_bytes=1024, seed=3)
    lines = [SETUP]
    for number, statements in enumerate(cases):
        lines += [f"p = out + {number * before.shape[1]}", statements]
    out = run("\n".join(lines), x=x, bits=BITS, out=before, **arrays)
    for old, new, (statements, (places, values)) in zip(before, out, cases.items(), strict=True):
        expected = bytes_of(old).copy()
        expected[np.ravel(places)] = np.ravel(values)
        np.testing.assert_array_equal(bytes_of(new), expected, err_msg=statements)


def in_place(lanes, active=slice(None), start=0):
    """The places and values of the active ones among consecutive lanes."""
    return start + np.arange(lanes.size).reshape(lanes.shape)[active], lanes[active]


def distributions(r, s, width):
    lanes = lanes_of(r, width)
    return {
        "NORM": in_place(lanes, FLAGS[::width], 32),
        "FIRST_ELEMENT": in_place(lanes[:1], start=32),
        "PACK": in_place(lanes[:, : width // 2], FLAGS[::width], 32),
        "INTLV": in_place(np.hstack([lanes, lanes_of(s, width)]), start=32),
    }


def store(name):
    return f"vf.store_align(p, {'r, s, every' if 'INTLV' in name else 'r, m'}, n, dist=S.{name})"


@each_type
@pytest.mark.sampled(1)
def test_every_distribution_at_the_width_of_the_tile(dtype, engine):
    x = numbers(dtype, 2)
    r, s = lanes_of(bytes_of(x), 256)
    size = dtype.itemsize
    own = distributions(r, s, size)
    cases = {store(name): own[name] for name in ("NORM", "FIRST_ELEMENT", "INTLV")}
    if size < 4:
        cases[store("PACK")] = distributions(r, s, 2 * size)["PACK"]
    cases["vf.store_align(p + 3, r, dist=S.FIRST_ELEMENT)"] = in_place(r[:size], start=3 * size)
    tail = f"vf.update_mask(n - 1, dtype={dt(dtype)})"
    cases[f"vf.store_align(p, r, {tail})"] = in_place(r[: 32 - size])
    steps = "for i in pl.range(2):\n    vf.store_align(p, r, every, 9 * n, post_update=True)"
    cases[steps] = np.r_[0:256, 288:544], [r, r]
    bits = np.packbits(FLAGS, bitorder="little")
    cases["vf.store_align(p, m)"] = in_place(bits)
    even_bits = np.packbits(FLAGS[::2], bitorder="little")
    cases[f"vf.store_align(p, m, {16 // size}, dist=S.PACK)"] = in_place(even_bits, start=16)
    assert_stores(cases, x, n=np.int32(32 // size))


@pytest.mark.parametrize("dtype", list(map(np.dtype, ONE_OF_EACH_KIND)), ids=str)
@pytest.mark.exhaustive
def test_distributions_of_other_widths(dtype):
    x = numbers(dtype, 2)
    r, s = lanes_of(bytes_of(x), 256)
    cases = {store(name): in_place(lanes_of(r, 4)[:, :1], FLAGS[::4], 32) for name in ("PACK4", "PACK4_B32")}
    for name in ("NORM", "FIRST_ELEMENT", "PACK", "INTLV"):
        for width in (2, 4, 8) if name == "PACK" else (1, 2, 4):
            cases[store(f"{name}_B{8 * width}")] = distributions(r, s, width)[name]
    tail = "vf.update_mask(21)"
    cases[f"vf.store_align(p, r, {tail}, dist=S.PACK_B32)"] = in_place(lanes_of(r, 4)[:21, :2])
    cases[f"vf.store_align(p, r, {tail}, dist=S.PACK4)"] = in_place(lanes_of(r, 4)[:21, :1])
    cases["vf.store_align(p, vf.bit_cast(r, dtype=F16), m, n)"] = distributions(r, s, 2)["NORM"]
    assert_stores(cases, x, n=np.int32(32 // dtype.itemsize))


@each_type
@pytest.mark.exhaustive
def test_blocks_scatters_and_unaligned_stores(dtype, engine):
    x = numbers(dtype, 2)
    r, s = lanes_of(bytes_of(x), 256)
    size = dtype.itemsize
    blocks = lanes_of(np.arange(1024), 32)
    lane = max(size, 2)
    index = np.random.default_rng(4).permutation(1024 // size)[None, :128].astype(f"u{lane}")
    active = FLAGS[::lane]
    scattered = lanes_of(np.arange(1024), size)[index[0, : 256 // lane]]
    appended = np.concatenate([r[: 3 * size], r[: 3 * size], s[:size]])
    cases = {
        "vf.store_align(p, r, every, n, data_copy_mode=BLOCKS)": (blocks[:24:3], r),
        "vf.store_align(p, r, vf.update_mask(14 + n), data_copy_mode=BLOCKS, block_stride=9)": (
            blocks[:27:9],
            r[:96],
        ),
        "for i in pl.range(2):\n"
        "    vf.store_align(p, r, every, n, 1, data_copy_mode=BLOCKS, post_update=True)": (
            [blocks[:24:3], blocks[1:24:3]],
            [r, r],
        ),
        "vf.scatter(p, r, vf.load_align(index), m)": (scattered[active], lanes_of(r, lane)[active, :size]),
        f"vf.scatter(p, r, vf.load_align(index), vf.update_mask(n, dtype=pl.DT_UINT{8 * lane}))": (
            scattered[:3],
            lanes_of(r, lane)[:3, :size],
        ),
        "vf.store(p + 1, r)": in_place(r, start=size),
        "vf.store(p, r, n, post_update=True)\nvf.store(p, s, 2)": in_place(
            np.r_[r[: 3 * size], s[: 2 * size]]
        ),
        "u = vf.unalign_reg_for_store()\nq = p + 1\n"
        "for i in pl.range(2):\n    vf.store_unalign(q, r, u, n, post_update=True)\n"
        "vf.store_unalign(q, s, u, 1, post_update=True)\n"
        "vf.store_unalign_post(q, u, 0, post_update=True)": in_place(appended, start=size),
    }
    if size in (2, 4):
        twice = "vf.store_unalign(p, m, u)\nvf.store_unalign(p, m, u)\nvf.store_unalign_post(p, u)"
        cases[twice] = in_place(np.tile(np.packbits(FLAGS[::size], bitorder="little"), 2))
    assert_stores(cases, x, index=index, n=np.int32(3))


@pytest.mark.parametrize("spelling", ["store_unalign", "squeeze_store_unalign"])
@pytest.mark.exhaustive
def test_squeezed_lanes_are_appended_at_ar_over_several_calls(spelling, engine):
    x = numbers(np.float32, 4)
    body = f"""
        u = vf.unalign_reg_for_store()
        for row in pl.range(2):
            r = vf.load_align(x, [row, 0])
            kept = vf.squeeze(r, vf.gt(r, 0.0, every), gather_mode=pl.SqueezeMode.STORE_REG)
            vf.{spelling}(out, kept, u)
        vf.{spelling}_post(out, u)
    """
    before = "@pl.vector_function\ndef clear():\n    vf.clear_spr()"
    call = """
        body(x[2:4, :], out, out2)
        clear()
        body(x, out, out2)
        body(x[2:4, :], out, out2)
        out2[0, 0] = pl.get_spr()
    """
    out, out2 = run(body, before, call, x=x, out=0 * x, out2=np.zeros((1, 8), np.int32))
    kept = x[x > 0]
    np.testing.assert_array_equal(out.ravel(), np.pad(kept, (0, x.size - kept.size)))
    assert out2[0, 0] == kept.nbytes
