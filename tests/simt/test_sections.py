"""A kernel's sections decide which cores a block has, and each core has scalars of its own."""

import numpy as np
import pytest

import npujax
import npujax.language as pl

LINE = 8  # each core writes a cache line of its own


def where_am_i(out, row):
    out[row, 0] = pl.get_block_idx()
    out[row, 1] = pl.get_block_num()
    out[row, 2] = pl.get_subblock_idx()
    out[row, 3] = pl.get_subblock_num()


def on_the_cube(out):
    with pl.section_cube():
        where_am_i(out, pl.get_block_idx())


def test_a_mixed_block_has_one_cube_core_and_two_vector_cores():
    @pl.jit
    def kernel(cube: pl.Tensor[[2, LINE], pl.DT_INT64], vector: pl.Tensor[[4, LINE], pl.DT_INT64]):
        count = 10
        with pl.section_vector():
            count += 1
        on_the_cube(cube)  # the kernel's own source does not show this section
        with pl.section_vector():
            where_am_i(vector, pl.get_block_idx())
            vector[pl.get_block_idx(), 4] = count
        if pl.get_subblock_num() == 1:
            cube[pl.get_block_idx(), 4] = count

    cube = np.zeros((2, LINE), np.int64)
    vector = np.zeros((4, LINE), np.int64)
    kernel[None, 2](cube, vector)
    assert cube[:, :5].tolist() == [[0, 2, 0, 1, 10], [1, 2, 0, 1, 10]]
    assert vector[:, :5].tolist() == [[n, 2, n % 2, 2, 11] for n in range(4)]


def test_a_section_that_a_constant_leaves_out_starts_no_core():
    with_cube = False

    @pl.jit
    def kernel(out: pl.Tensor[[2, LINE], pl.DT_INT64]):
        if with_cube:
            with pl.section_cube():
                pass
        with pl.section_vector():
            where_am_i(out, pl.get_block_idx())

    out = np.zeros((2, LINE), np.int64)
    kernel[None, 2](out)
    assert out[:, :4].tolist() == [[0, 2, 0, 1], [1, 2, 0, 1]]


def test_helpers_may_hold_all_the_sections():
    half = pl.TileType([16, 16], pl.DT_FP32)

    def hand_over():
        with pl.section_cube():
            acc = pl.make_tile(pl.TileType([16, 16], pl.DT_FP32, pl.MemorySpace.Acc), addr=0)
            pl.move(pl.make_tile(half, addr=0), acc)

    def store(out):
        with pl.section_vector():
            pl.store(out, pl.make_tile(half, addr=0), [0, 0])

    @pl.jit
    def kernel(out: pl.Tensor[[16, 16], pl.DT_FP32]):
        pl.system.sync_all()  # this and the `move` would be refused in a kernel with one kind of core
        hand_over()
        store(out)

    assert len(npujax.as_function(kernel).describe(()).analysis.module.cores) == 3


def test_a_name_from_the_other_kind_of_section_is_refused():
    @pl.jit
    def kernel(out: pl.Tensor[[LINE], pl.DT_INT64]):
        with pl.section_cube():
            n = 3
        with pl.section_vector():
            out[0] = n

    with pytest.raises(npujax.Error, match=r"only the Cube section at line \d+ sets it"):
        kernel(np.zeros(LINE, np.int64))


def test_sections_of_two_kinds_do_not_nest():
    @pl.jit
    def kernel(out: pl.Tensor[[LINE], pl.DT_INT64]):
        with pl.section_vector():
            on_the_cube(out)

    with pytest.raises(npujax.Error, match="no core runs a Cube section inside a vector section"):
        kernel(np.zeros(LINE, np.int64))
