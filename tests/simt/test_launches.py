"""The ways to define and launch a kernel."""

import runpy

import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.compat.streams import Stream
from tests.simt.build import cell, ints, refusal, run


def test_the_thread_context_of_a_three_dimensional_block():
    names = [
        f"{call}().{axis}" for call in ("thread_idx", "block_dim", "block_idx", "grid_dim") for axis in "xyz"
    ]
    items = ", ".join(f"simt.{name}" for name in [*names, "linear_thread_idx()"])
    body = f"for k in pl.range(13):\n    out[i, k] = ({items})[k]"
    expected = [
        [x, y, z, 5, 3, 2, b, 0, 0, 2, 1, 1, x + 5 * y + 15 * z] for b, z, y, x in np.ndindex(2, 2, 3, 5)
    ]
    assert run(body, (5, 3, 2), 2, out=ints(60, 13))["out"].tolist() == expected


def test_the_older_spelling_and_every_plain_launch():
    kernel = cell("""
        @pl.simt.function
        def twice(value):
            return value * 2

        @pl.simt.function(max_threads=8)
        def fill(tile: pl.Tile[[1, 8], pl.DT_INT32], first):
            tile[0, simt.linear_thread_idx()] = twice(first + simt.linear_thread_idx())

        @pl.jit(arch="3510", auto_mutex=False, name="other")
        def kernel(out: pl.Tensor([2, 8], pl.DT_INT32, pl.Output), first: pl.DT_INT32):
            tile = pl.make_tile(pl.TileType(shape=[1, 8], dtype=pl.DT_INT32), addr=0, size=32)
            with pl.section_vector():
                pl.simt.launch(fill, threads=(4, 2, 1), args=(tile, first))
                pl.system.bar_all()
                pl.store(out, tile, [pl.get_block_idx(), 0])
    """)["kernel"]
    for launch, blocks in ((kernel, 1), (kernel[2], 2), (kernel[None, 2], 2), (kernel[Stream(), 1], 1)):
        out = ints(2, 8)
        assert launch(out, 3) is None
        assert out.tolist() == [list(range(6, 22, 2))] * blocks + [[0] * 8] * (2 - blocks)
    assert refusal(pl.simt.function).code == "usage"
    assert refusal(kernel, ints(2, 8)).code == "usage"
    assert refusal(kernel, ints(2, 9), 0).code == "shape"
    assert refusal(kernel, np.zeros((2, 8)), 0).code == "type"
    assert refusal(kernel, ints(2, 8), 0.5).code == "type"


SPECIALISED = """
    class Key:
        Negate = pl.TilingKeyField(bits=1, values=[0, 1])
        Threads = pl.TilingKeyField(bits=2, values=[2, 4])

        def is_valid(self, key):
            return key != (1, 4)

    @pl.vector_function(mode="simt", max_threads=4)
    def fill(out):
        value = simt.cast(300, Element)
        out[simt.thread_idx().x] = -value if Negate else value

    @pl.jit(tiling_key=Key, datatype={"x": "Element"})
    def kernel(x: pl.Ptr[pl.DT_UINT8]):
        with pl.section_vector():
            fill[Threads](pl.make_tensor(x, [4], dtype=Element))
"""


def test_tiling_keys_and_dtypes_are_constants_in_every_function():
    kernel, narrow, wide = cell(SPECIALISED)["kernel"], np.zeros(4, np.int8), ints(4)
    kernel[None, 1, {"Negate": 0, "Threads": 4}, {"x": pl.DT_INT8}](narrow)
    kernel[None, 1, {"Threads": 2, "Negate": 1}, {"x": pl.DT_INT32}](wide)
    assert (narrow.tolist(), wide.tolist()) == ([44] * 4, [-300, -300, 0, 0])
    assert refusal(kernel, wide).code == "launch"
    for key, words in (
        ({"Negate": 0}, "fields"),
        ({"Negate": 0, "Threads": 3}, "from [2, 4]"),
        ({"Negate": 1, "Threads": 4}, "is_valid"),
    ):
        assert (
            words in refusal(npujax.as_function, kernel, tiling_key=key, datatype={"x": pl.DT_INT8}).message
        )


FACTORY = '''from __future__ import annotations

import npujax.language as pl


def make(size, dtype, amount):
    """每个线程处理一个元素。"""

    @pl.vector_function(mode="simt", max_threads=size)
    def add(x: pl.Tensor[[size], dtype]):
        """A docstring."""
        位置: pl.DT_UINT32 = pl.simt.thread_idx().x  # 线程编号
        x[位置] += amount + x[位置 + amount // 100] * 0

    @pl.jit()
    def kernel(x: pl.Tensor[[pl.STATIC, ...], dtype]):
        with pl.section_vector():
            add[x.shape[-1]](x)

    return kernel
'''


def test_factories_capture_their_constants_however_the_file_was_saved(tmp_path):
    path = tmp_path / "my kernels.py"
    path.write_bytes(FACTORY.replace("    ", "\t").replace("\n", "\r\n").encode("utf-8-sig"))
    make = runpy.run_path(str(path))["make"]
    small, large, faulty = make(2, pl.DT_INT32, 5), make(3, pl.DT_FP16, 7), make(2, pl.DT_INT32, 100)
    x, y = ints(2), np.ones(3, np.float16)
    small(x)
    large(y)
    assert (x.tolist(), y.tolist()) == ([5, 5], [8, 8, 8])
    found = refusal(faulty, x)
    assert (found.file, found.line, found.source[found.column - 1 :][:5]) == (str(path), 13, "x[位置 ")


def test_a_tensor_whose_dimension_is_static_takes_any_size():
    kernel = cell(
        "@pl.jit\ndef k(x: pl.Tensor[[pl.STATIC], pl.DT_INT32]):\n    x[x.shape[0] - 1] = x.shape[0]"
    )["k"]
    for size in (1, 3):
        x = ints(size)
        kernel(x)
        assert x[-1] == size
    with pytest.raises(npujax.Error, match="empty"):
        kernel(ints(0))
