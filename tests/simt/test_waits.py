"""Cores wait for each other at flags and barriers. These tests are of the values, so nothing is checked."""

import numpy as np
import pytest

import npujax
import npujax.language as pl

BLOCKS = 3
MODE = pl.CrossCoreSyncMode
PIPE = pl.PipeType
Cells = pl.Tensor[[BLOCKS, 3], pl.DT_INT64]  # one for each core: the Cube's, and then the vector cores'


def run(kernel, *arguments):
    cells = np.arange(3 * BLOCKS).reshape(BLOCKS, 3)
    kernel[None, BLOCKS](cells, *arguments, check=False)
    return cells


def test_cores_take_turns_in_nested_loops_of_unequal_lengths():
    @pl.jit
    def kernel(cells: Cells, rounds: pl.DT_INT64):
        block = pl.get_block_idx() // pl.get_subblock_num()
        with pl.section_vector():
            own = 1 + pl.get_subblock_idx()
            total = 0
            for turn in pl.range(rounds * block):
                pl.system.wait_cross_core(pipe=PIPE.V, event_id=turn % 2)
                total += cells[block, 0]
                cells[block, own] = total % 11 + own
                pl.system.set_cross_core(pipe=PIPE.V, event_id=2)
        with pl.section_cube():
            for outer in pl.range(block):
                for inner in pl.range(100):
                    if inner == rounds:
                        break
                    pl.system.set_cross_core(pipe=PIPE.FIX, event_id=(outer * rounds + inner) % 2)
                    pl.system.wait_cross_core(pipe=PIPE.FIX, event_id=2)
                    cells[block, 0] = cells[block, 1] * cells[block, 2] + outer

    expected = np.arange(3 * BLOCKS).reshape(BLOCKS, 3)
    for block, cells in enumerate(expected):
        total = 0
        for turn in range(3 * block):
            total += cells[0]
            cells[1:] = total % 11 + np.array([1, 2])
            cells[0] = cells[1] * cells[2] + turn // 3
    np.testing.assert_array_equal(run(kernel, 3), expected)


def test_each_mode_of_flag_reaches_its_own_partners():
    @pl.jit
    def chain(cells: Cells):
        block = pl.get_block_idx() // pl.get_subblock_num()
        with pl.section_cube():
            pl.system.wait_cross_core(pipe=PIPE.S, event_id=16, sync_mode=MODE.UNICAST_BLOCK)
            cells[block, 0] += cells[block, 2]
            pl.system.set_cross_core(pipe=PIPE.S, event_id=1, sync_mode=MODE.UNICAST_BLOCK)
        with pl.section_vector():
            if pl.get_subblock_idx() == 1:
                cells[block, 2] *= 10
                pl.system.set_cross_core(pipe=PIPE.S, event_id=0, sync_mode=MODE.UNICAST_BLOCK)
            else:
                pl.system.wait_cross_core(pipe=PIPE.S, event_id=1, sync_mode=MODE.UNICAST_BLOCK)
                cells[block, 1] += cells[block, 0]
            pl.system.set_cross_core(pipe=PIPE.V, event_id=2, sync_mode=MODE.INTER_SUBBLOCK)
            pl.system.wait_cross_core(pipe=PIPE.V, event_id=2, sync_mode=MODE.INTER_SUBBLOCK)
            if pl.get_subblock_idx() == 1:
                cells[block, 2] = cells[block, 1] + 1
            pl.system.set_cross_core(pipe=PIPE.V, event_id=3, sync_mode=MODE.INTER_BLOCK)
            pl.system.wait_cross_core(pipe=PIPE.V, event_id=3, sync_mode=MODE.INTER_BLOCK)
            if pl.get_subblock_idx() == 0:
                cells[block, 1] = -cells[(block + 1) % BLOCKS, 2]

    cube, first, second = np.arange(3 * BLOCKS).reshape(BLOCKS, 3).T
    cube = cube + 10 * second
    second = first + cube + 1
    np.testing.assert_array_equal(run(chain).T, [cube, -np.roll(second, -1), second])


def test_sync_all_joins_both_kinds_of_core():
    @pl.jit
    def kernel(cells: Cells):
        block = pl.get_block_idx() // pl.get_subblock_num()
        for _ in pl.range(2):
            with pl.section_vector():
                own = 1 + pl.get_subblock_idx()
                cells[block, own] += cells[(block + own) % BLOCKS, 0]
            pl.system.sync_all()
            with pl.section_cube():
                cells[block, 0] = cells[(block + 1) % BLOCKS, 1] * cells[block, 2]
            pl.system.sync_all()

    cube, first, second = np.arange(3 * BLOCKS).reshape(BLOCKS, 3).T
    for _ in range(2):
        first = first + np.roll(cube, -1)
        second = second + np.roll(cube, -2)
        cube = np.roll(first, -1) * second
    np.testing.assert_array_equal(run(kernel).T, [cube, first, second])


@pytest.mark.exhaustive
def test_a_core_that_misses_sync_all_is_named():
    @pl.jit
    def kernel(cells: Cells):
        with pl.section_cube():
            pl.system.sync_all()
        with pl.section_vector():
            if pl.get_block_idx() != 3:
                pl.system.sync_all()
            cells[0, 0] = 1

    with pytest.raises(npujax.Error) as raised:
        run(kernel)
    (fault,) = raised.value.diagnostics
    assert (fault.code, fault.block) == ("barrier-divergence", 1)


def test_a_set_on_another_pipe_overtakes_a_wait():
    @pl.jit
    def kernel(cells: Cells):
        block = pl.get_block_idx() // pl.get_subblock_num()
        with pl.section_cube():
            pl.system.wait_cross_core(pipe=PIPE.MTE1, event_id=0)
            pl.system.set_cross_core(pipe=PIPE.FIX, event_id=1)
            pl.system.bar_all()
            cells[block, 0] = cells[block, 1] + cells[block, 2]
        with pl.section_vector():
            pl.system.wait_cross_core(pipe=PIPE.V, event_id=1)
            cells[block, 1 + pl.get_subblock_idx()] = 5
            pl.system.set_cross_core(pipe=PIPE.V, event_id=0)

    assert run(kernel).tolist() == [[10, 5, 5]] * BLOCKS


@pytest.mark.exhaustive
def test_a_set_overtakes_a_wait_of_the_iteration_before():
    def give_room(turn):
        if turn > 0:
            pl.system.wait_cross_core(pipe=PIPE.FIX, event_id=turn % 2)

    @pl.jit
    def kernel(cells: Cells):
        block = pl.get_block_idx() // pl.get_subblock_num()
        with pl.section_cube():
            for turn in pl.range(4):
                pl.system.set_cross_core(pipe=PIPE.MTE1, event_id=2)
                pl.system.bar_fix()
                give_room(turn + 1)
            pl.system.set_cross_core(pipe=PIPE.MTE1, event_id=2)
            pl.system.bar_all()
            cells[block, 0] = cells[block, 1] + cells[block, 2]
        with pl.section_vector():
            pl.system.wait_cross_core(pipe=PIPE.S, event_id=2)
            for turn in pl.range(4):
                pl.system.wait_cross_core(pipe=PIPE.S, event_id=2)
                cells[block, 1 + pl.get_subblock_idx()] = turn
                pl.system.set_cross_core(pipe=PIPE.S, event_id=(turn + 1) % 2)

    assert run(kernel).tolist() == [[6, 3, 3]] * BLOCKS
    found = npujax.check(kernel[BLOCKS], np.zeros((BLOCKS, 3), np.int64))
    assert [each for each in found if each.severity == "error"] == []
