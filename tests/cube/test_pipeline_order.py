"""The order in which `pipeline=` runs stages, and the values that each sees. The stages write a log."""

import numpy as np
import pytest

import npujax
from tests.simt.build import cell

STAGES = """
    def note(log, count, stage, first, second):
        core = pl.get_subblock_num() - 1 + pl.get_subblock_idx()
        log[core, count.lines, 0] = stage
        log[core, count.lines, 1] = first
        log[core, count.lines, 2] = second
        count.lines += 1

    @pl.pipeline.stage
    def s1(log, count, first, second): note(log, count, 1, first, second)
    @pl.pipeline.stage
    def s2(log, count, first, second): note(log, count, 2, first, second)
    @pl.pipeline.stage
    def s3(log, count, first, second): note(log, count, 3, first, second)
    @pl.pipeline.stage
    def s4(log, count, first, second): note(log, count, 4, first, second)
    @pl.pipeline.stage
    def s5(log, count, first, second): note(log, count, 5, first, second)

    Log = pl.Tensor[[3, 64, 3], pl.DT_INT64]
"""


def define(text, preload):
    config = None if preload is None else npujax.language.pipeline.PipelineConfig(preload=preload)
    return cell(STAGES + text, CONFIG=config)["kernel"]


def logs(kernel, *scalars):
    """The lines of the Cube core and of the vector cores, which must agree."""
    log = np.asarray(npujax.as_function(kernel)(np.zeros((3, 64, 3), np.int64), *scalars)["log"])
    np.testing.assert_array_equal(log[1], log[2])
    return [[tuple(line) for line in lines.tolist() if line[0]] for lines in log[:2]]


def shifted(stages, iterations, preload):
    """The lines of one core, on which each stage is `preload` iterations behind the one before."""
    timed = [
        (number + place * preload, stage, values)
        for number, values in enumerate(iterations)
        for place, stage in enumerate(stages)
    ]
    return [(stage, *values) for _, stage, values in sorted(timed)]


NESTED = """
    @pl.jit(pipeline=CONFIG)
    def kernel(log: Log, rows: pl.DT_INT64, columns: pl.DT_INT64):
        count = pl.struct("Count", lines=0)
        place = pl.struct("Place", row=0)
        tick = 0
        for row in pl.range(rows):
            if row == 1:
                continue
            if row == 4:
                break
            place.row = row
            for column in pl.range(row, columns, 2):
                if column != 5:
                    with pl.section_cube():
                        s1(log, count, place.row, 100 * tick + column)
                    with pl.section_vector():
                        s2(log, count, place.row, 100 * tick + column)
                    with pl.section_cube():
                        s3(log, count, place.row, 100 * tick + column)
                    with pl.section_vector():
                        s4(log, count, place.row, 100 * tick + column)
                    with pl.section_cube():
                        s5(log, count, place.row, 100 * tick + column)
                    tick += 1
"""


@pytest.mark.parametrize("preload", [2, None, 0, 1, 3])
@pytest.mark.sampled(2)
def test_later_stages_run_behind_through_outer_loops_with_their_own_values(preload):
    kernel = define(NESTED, preload)
    for rows, columns in [(0, 5), (1, 1), (3, 0), (4, 3), (6, 8)]:
        places = [(r, c) for r in range(min(rows, 4)) for c in range(r, columns, 2) if r != 1 and c != 5]
        iterations = [(row, 100 * tick + column) for tick, (row, column) in enumerate(places)]
        expected = [shifted(stages, iterations, preload or 0) for stages in ([1, 3, 5], [2, 4])]
        assert logs(kernel, rows, columns) == expected


def test_a_late_stage_sees_the_struct_the_cursor_and_the_valid_shape_of_its_iteration():
    text = """
    @pl.pipeline.stage
    def take(tiles, i):
        pl.set_validshape(tiles.next(), [1, i + 1])

    @pl.pipeline.stage
    def look(log, count, info, tiles):
        info.items[0] += 100  # on a copy
        note(log, count, 4, info.items[0] + info.items[1], tiles.current().valid_shape[1])

    @pl.jit(pipeline=CONFIG)
    def kernel(log: Log):
        count = pl.struct("Count", lines=0)
        info = pl.struct("Info", items=[0, 0])
        tiles = pl.make_tile_group(type=pl.TileType([1, 8], pl.DT_FP32), addrs=0, mutex_ids=[0, 1, 2])
        for i in pl.range(5):
            info.items[i % 2] = i
            with pl.section_cube():
                s1(log, count, i, 0)
            with pl.section_vector():
                take(tiles, i)
            with pl.section_cube():
                s3(log, count, i, 0)
            with pl.section_vector():
                look(log, count, info, tiles)
    """
    _, vector = logs(define(text, 2))
    assert vector == [(4, 100 + total, i + 1) for i, total in enumerate([0, 1, 3, 5, 7])]


def test_each_loop_has_its_own_preload_and_other_work_in_an_outer_loop_waits_for_all_stages():
    text = """
    @pl.jit(pipeline=CONFIG)
    def kernel(log: Log):
        count = pl.struct("Count", lines=0)
        for i in pl.range(4):
            with pl.section_vector():
                s1(log, count, i, 0)
            with pl.section_cube():
                s2(log, count, i, 0)
            with pl.section_vector():
                s3(log, count, i, 0)
        for row in pl.range(2):
            for i in pl.range(3):
                with pl.section_cube():
                    s1(log, count, i, row)
                with pl.section_vector():
                    s2(log, count, i, row)
                with pl.section_cube():
                    s3(log, count, i, row)
            with pl.section_vector():
                note(log, count, 9, 0, row)
    """
    first = [(i, 0) for i in range(4)]
    cube = shifted([2], first, 2)
    vector = shifted([1, 3], first, 2)
    for row in range(2):
        second = [(i, row) for i in range(3)]
        cube += shifted([1, 3], second, 1)
        vector += [*shifted([2], second, 1), (9, 0, row)]
    assert logs(define(text, [2, 1])) == [cube, vector]
