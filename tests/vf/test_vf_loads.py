"""Every load of a register function gives the bytes that NumPy picks from the tile."""

import numpy as np
import pytest

from tests.support import BF16
from tests.vf.functions import bytes_of, lanes_of, numbers, run

TYPES = ["int8", "uint8", "int16", "uint16", "float16", BF16, "int32", "uint32", "float32", "int64", "uint64"]
ONE_OF_EACH_KIND = ["uint8", BF16, "float32", "int64"]
each_type = pytest.mark.parametrize(
    ("dtype", "engine"),
    [(np.dtype(each), "grid") for each in TYPES] + [(np.dtype(each), "dense") for each in ONE_OF_EACH_KIND],
    indirect=["engine"],
    ids=str,
)


def assert_registers(cases, setup="", **arrays):
    """`cases` maps statements that set `r` to its 256 bytes."""
    dtype = arrays["x"].dtype
    lines = [setup]
    for number, statements in enumerate(cases):
        lines += [statements, f"vf.store_align(out, r, every, [{number}, 0])"]
    out = run("\n".join(lines), out=np.zeros((len(cases), 256), np.uint8).view(dtype), **arrays)
    for row, (statements, expected) in zip(out, cases.items(), strict=True):
        np.testing.assert_array_equal(bytes_of(row), np.ravel(expected), err_msg=statements)


def with_zeros(lanes, count):
    return np.hstack([lanes, np.zeros((len(lanes), count), np.uint8)])


def distributions(data, width):
    lanes = lanes_of(data, width)
    return {
        "BRC": np.tile(lanes[0], 256 // width),
        "US": lanes[: 128 // width].repeat(2, axis=0),
        "DS": lanes[: 512 // width : 2],
        "UNPK": with_zeros(lanes[: 128 // width], width),
        "E2B": lanes[:8].repeat(32 // width, axis=0),
    }


@each_type
@pytest.mark.sampled(1)
def test_every_distribution(dtype, engine):
    x = numbers(dtype, 4)
    data = bytes_of(x)[64:]
    load = "r = vf.load_align(x, n, dist=L.{})".format
    cases = {
        load("NORM"): data[:256],
        load("BLK"): np.tile(data[:32], 8),
        load("UNPK4"): with_zeros(lanes_of(data[:64], 1), 3),
    }
    cases |= {load(name): expected for name, expected in distributions(data, dtype.itemsize).items()}
    widths = {"BRC": (1, 2, 4), "US": (1, 2), "DS": (1, 2), "UNPK": (1, 2, 4), "E2B": (2, 4)}
    for name, allowed in widths.items():
        cases |= {load(f"{name}_B{8 * width}"): distributions(data, width)[name] for width in allowed}
    for width in (1, 2, 4):
        pair = f"vf.load_align(x, n, dist=L.DINTLV_B{8 * width})"
        cases[f"r, _ = {pair}"] = lanes_of(data[:512], width)[::2]
        cases[f"_, r = {pair}"] = lanes_of(data[:512], width)[1::2]
    element = data[3 * dtype.itemsize :][: dtype.itemsize]
    cases["r = vf.load_align(x + 3, n, dist=L.BRC)"] = np.tile(element, 256 // dtype.itemsize)
    cases["r = vf.load_align(x, n, dist=L.BRC, dtype=U16)"] = np.tile(data[:2], 128)
    assert_registers(cases, x=x, n=np.int32(64 // dtype.itemsize))


@each_type
@pytest.mark.exhaustive
def test_blocks_masks_and_unaligned_loads(dtype, engine, unoptimised):
    x = numbers(dtype, 4)
    data = bytes_of(x)
    size = dtype.itemsize
    blocks = lanes_of(data, 32)
    flags = np.unpackbits(data, bitorder="little")
    first_three = np.arange(8)[:, None] < 3
    by_blocks = "vf.load_align({}, {}, data_copy_mode=BLOCKS, block_stride={})".format
    as_bytes = "m = vf.create_mask()\nm = vf.load_align({})\nr = vf.full(1, m, dtype=U8)".format
    cases = {
        f"r = {by_blocks('x', 'every', 'n')}": blocks[:24:3],
        f"r = {by_blocks('x', 'every', 0)}": blocks[:1].repeat(8, axis=0),
        # The skipped blocks would lie outside UB.
        f"r = {by_blocks('x', 'vf.update_mask(1)', 9000)}": np.vstack([blocks[:1], 0 * blocks[:7]]),
        f"r = {by_blocks('x', 'vf.update_mask(14 + n)', 2)}": blocks[:16:2] * first_three,
        "p = x\nfor i in pl.range(n):\n"
        "    r = vf.load_align(p, every, data_copy_mode=BLOCKS, block_stride=2, repeat_stride=5,"
        " post_update=True)": blocks[10:26:2],
        as_bytes("x"): flags[:256],
        as_bytes(f"x, {16 // size}, dist=L.US"): flags[128:256].repeat(2),
        as_bytes("x, [1, 0], dist=L.DS"): flags[2048:2560:2],
        "r = vf.load(x + n)": data[3 * size :][:256],
        "p = x + 1\nr = vf.load(p, 5, post_update=True)\nr = vf.load(p)": data[6 * size :][:256],
        "p = x + 1\nu = vf.load_unalign_init()\nvf.load_unalign_pre(u, p)\n"
        "for i in pl.range(n):\n    r = vf.load_unalign(u, p, 7)": data[15 * size :][:256],
        "r = vf.load_unalign(p, u, post_update=True)\nr = vf.load_unalign(u, p)": data[22 * size + 256 :][
            :256
        ],
    }
    assert_registers(cases, x=x, n=np.int32(3))


@each_type
@pytest.mark.exhaustive
def test_gathers(dtype, engine, unoptimised):
    x = numbers(dtype, 4)
    size = dtype.itemsize
    elements = lanes_of(bytes_of(x), size)
    indices = np.random.default_rng(1).integers(0, x.size, (1, 128))
    starts = np.resize(np.array([96, 0, 992, 32, 32, 640, 64, 128], np.uint32), (1, 64))
    cases = {}
    for width in {1: (2,), 2: (2, 4), 4: (4,), 8: (4, 8)}[size]:
        lane = max(width, size)
        expected = with_zeros(elements[indices[0, : 256 // lane]], lane - size)
        expected[21:] = 0
        mask = f"vf.update_mask(n, dtype=pl.DT_UINT{8 * lane})"
        cases[f"r = vf.gather(x, vf.load_align(index{width}), {mask})"] = expected
    blocks = lanes_of(bytes_of(x), 32)[starts[0, :8] // 32]
    by_blocks = "r = vf.gather(x, vf.load_align(starts), {}, data_copy_mode=pl.DataCopyMode.DATA_BLOCK_LOAD)"
    cases[by_blocks.format("every")] = blocks
    cases[by_blocks.format("vf.update_mask(n)")] = blocks * (np.arange(8)[:, None] < 3)
    tiles = {f"index{width}": indices.astype(f"u{width}") for width in (2, 4, 8)}
    assert_registers(cases, x=x, starts=starts, n=np.int32(21), **tiles)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["FP8E4M3FN", "FP8E5M2", "FP8E8M0", "HF8", "FP4E2M1", "FP4E1M2"])
def test_tiles_of_storage_types_are_moved_as_bytes(name, unoptimised):
    x = numbers(np.uint8, 3)
    body = """
        vf.store_align(out, vf.load_align(x, [1, 32]), vf.update_mask(n, dtype=x.dtype))
        vf.store(out + 257, vf.load(x + 3), n)
        vf.store_align(out, vf.load_align(x, dist=L.UNPK), every, 512, dist=S.PACK)
    """
    kind = f"pl.TileType([3, {512 if 'FP4' in name else 256}], pl.DT_{name})"
    alias = f"pl.make_tile_group(type={kind}, addrs={{}}, mutex_ids=[{{}}])[0]".format
    out = run(body, call=f"body({alias(0, 0)}, {alias(768, 1)}, n)", x=x, out=0 * x, n=np.int32(21))
    expected = 0 * x
    expected[0, :21] = x[1, 32:53]
    expected[1, 1:22] = x[0, 3:24]
    expected[2, :128] = x[0, :128]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.exhaustive
def test_address_registers_in_both_forms(engine):
    x = numbers(np.float32, 12)
    body = """
        for i in pl.range(2):
            for j in pl.range(1, n):
                pairs = vf.create_addr_reg(i, 256, j, 64, dtype=F32)
                vf.store_align(out, vf.load_align(x, pairs), every, (i * 3 + j - 1) * 64)
                strides = vf.create_addr_reg(128, 512, dtype=F16)
                vf.store_align(out2, vf.load_align(x, strides), every, vf.create_addr_reg(192, 64))
    """
    out, out2 = run(body, x=x, out=0 * x[:6], out2=0 * x[:6], n=np.int32(4))
    np.testing.assert_array_equal(out, x[[1, 2, 3, 5, 6, 7]])
    np.testing.assert_array_equal(out2, x[[0, 4, 8, 1, 5, 9]])


@pytest.mark.parametrize("layout", ["NZ", "DN"])
@pytest.mark.exhaustive
def test_a_pointer_sees_the_bytes_of_a_tile_as_they_lie_in_ub(layout):
    x = numbers(np.float32, 16, row_bytes=64)
    body = """
        for row in pl.range(4):
            vf.store_align(out, vf.load_align(x, row * 64), every, row * 64)
    """
    kind = f"pl.TileType([16, 16], F32, layout=pl.{layout})"
    fill = "pl.move(other, x)" if layout == "NZ" else "pl.load(other, x_, [0, 0], order=[1, 0])"
    call = f"other = pl.make_tile_group(type={kind}, addrs=4096, mutex_ids=[9])[0]\n{fill}\nbody(other, out)"
    expected = x.reshape(16, 2, 8).transpose(1, 0, 2) if layout == "NZ" else x
    np.testing.assert_array_equal(run(body, call=call, x=x, out=0 * x).ravel(), expected.ravel())
