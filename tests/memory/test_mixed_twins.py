"""The rules on cross-core flags and phases, on real kernels.

Each kernel is clean when its argument `fault` is 0, so that one compilation serves all its faults. A comment
`#name` marks a line that a finding must name.
"""

import functools
import re

import numpy as np
import pytest

import npujax
from tests.simt.build import cell, floats, refusal

BEFORE = """
S, MTE1, MTE2, MTE3, V, M, FIX = (pl.PipeType[name] for name in "S MTE1 MTE2 MTE3 V M FIX".split())
system, Mode, Space = pl.system, pl.CrossCoreSyncMode, pl.MemorySpace
PARTIAL, FINAL, Drain = pl.AccPhase.Partial, pl.AccPhase.Final, pl.STPhase
Matrix = pl.Tensor[[32, 32], pl.DT_FP32]

def tile(space, mutex, rows=32, address=0, layout=None, compact=None):
    kind = pl.TileType([rows, 32], pl.DT_FP32, space, layout=layout, compact=compact)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex]).current()

def flag(source, target):
    system.sync_src(set_pipe=source, wait_pipe=target, event_id=0)
    system.sync_dst(set_pipe=source, wait_pipe=target, event_id=0)
"""

# The vector cores fill L1, the Cube squares that into their UB, and they store it.
ROUND_TRIP = """
@pl.jit
def kernel(x: Matrix, out: Matrix, fault: pl.DT_INT32):
    shared, half = tile(Space.Mat, 0), tile(Space.Vec, 1, rows=16)
    with pl.section_cube():
        left, right, acc = tile(Space.Left, 2), tile(Space.Right, 3), tile(Space.Acc, 4)
        if fault != 5: system.set_cross_core(pipe=MTE1, event_id=1)
        for n in pl.range(3):
            system.wait_cross_core(pipe=MTE1, event_id=0) #awaits_data
            pl.move(left, shared) #move
            pl.move(right, shared)
            system.set_cross_core(pipe=MTE1, event_id=1) #gives_credit
            pl.matmul(acc, left, right)
            pl.move(half, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM) #result
            if fault == 1: system.set_cross_core(pipe=M, event_id=2) #wrong_set
            elif fault != 3 and (fault != 7 or n < 2): system.set_cross_core(pipe=FIX, event_id=2) #done
    with pl.section_vector():
        row = 16 * pl.get_subblock_idx()
        loaded, nz = tile(Space.Vec, 5, 16, 0x1000), tile(Space.Vec, 6, 16, 0x2000, pl.NZ)
        for n in pl.range(3):
            pl.load(loaded, x, [row, 0])
            pl.move(nz, loaded)
            if fault != 4: system.wait_cross_core(pipe=MTE3, event_id=1) #awaits_credit
            pl.insert(shared, nz, [row, 0]) #insert
            if fault != 6 or row == 0: system.set_cross_core(pipe=MTE3, event_id=0) #gives_data
            if fault == 2: system.wait_cross_core(pipe=V, event_id=2) #wrong_wait
            elif fault != 3: system.wait_cross_core(pipe=MTE3, event_id=2) #awaits_result
            pl.store(out, half, [row, 0]) #store
            system.bar_mte3()
"""

CHAIN = """
@pl.jit
def kernel(x: Matrix, out: Matrix, fault: pl.DT_INT32):
    with pl.section_cube():
        l1, acc = tile(Space.Mat, 0), tile(Space.Acc, 3)
        left, right = tile(Space.Left, 1), tile(Space.Right, 2)
        pl.load(l1, x, [0, 0])
        pl.move(left, l1)
        pl.move(right, l1)
        for n in pl.range(1 if fault >= 7 else 2):
            if fault != 4: pl.matmul(acc, left, right, phase=PARTIAL) #first
            if fault == 5: pl.matmul(acc, left, right, phase=PARTIAL) #again
            if fault == 1: pl.matmul_acc(acc, acc, left, right, phase=PARTIAL) #partial
            else: pl.matmul_acc(acc, acc, left, right, phase=FINAL) #final
            pl.set_validshape(acc, [32, 16 if fault == 8 else 32])
            if fault == 2: pl.store(out, acc, [0, 0]) #plain
            elif fault == 3 or fault == 7: pl.store(out, acc, [0, 0], phase=PARTIAL)
            else: pl.store(out, acc, [0, 0], phase=Drain.Final) #drain
            if fault == 6: pl.store(x, acc, [0, 0], phase=Drain.Final) #twice
"""

COUNTING = """
@pl.jit
def kernel(x: Matrix, sets: pl.DT_INT32, waits: pl.DT_INT32, number: pl.DT_INT32, pace: pl.DT_INT32):
    with pl.section_cube():
        for n in pl.range(sets):
            system.set_cross_core(pipe=FIX, event_id=number) #set
            if pace == 1: system.wait_cross_core(pipe=FIX, event_id=1)
        if pace == 2: system.set_cross_core(pipe=FIX, event_id=1)
    with pl.section_vector():
        if pace == 2: system.wait_cross_core(pipe=V, event_id=1)
        for n in pl.range(waits):
            system.wait_cross_core(pipe=V, event_id=number) #wait
            if pace == 1: system.set_cross_core(pipe=V, event_id=1)
    system.sync_all() #barrier
"""


class Twins:
    def __init__(self, text):
        self.kernel = cell(BEFORE + text)["kernel"]
        lines = enumerate((BEFORE + text).splitlines(), start=1)
        self.lines = {line.partition("#")[2]: number for number, line in lines if "#" in line}

    def check(self, *scalars):
        x = np.arange(1024, dtype=np.float32).reshape(32, 32)
        return npujax.check(self.kernel, x, floats(32, 32), *scalars)

    def names(self, finding):
        """Return the marks of a finding's own line, and of the lines that it and its help mention."""
        marks = {number: name for name, number in self.lines.items()}
        mentioned = re.findall(r"line (\d+)", f"{finding.message} {finding.help}")
        return marks.get(finding.line), {marks.get(int(number)) for number in mentioned}

    def at(self, mark, found):
        return next(each for each in found if each.line == self.lines[mark] and each.severity == "error")


twins = functools.cache(Twins)


def test_the_round_trip_is_clean():
    assert twins(ROUND_TRIP).check(0) == []


@pytest.mark.parametrize(
    ("fault", "line", "others", "cure"),
    [
        (
            1,
            "store",
            {"result", "wrong_set", "awaits_result"},
            "pass pipe=pl.PipeType.FIX at line {wrong_set};",
        ),
        (2, "store", {"result", "done", "wrong_wait"}, "pass pipe=pl.PipeType.MTE3 at line {wrong_wait};"),
        (3, "store", {"result"}, "(pipe=pl.PipeType.FIX, event_id=2) after line {result}"),
    ],
)
def test_a_race_between_cores_names_both_lines_and_the_pipes(fault, line, others, cure):
    kernel = twins(ROUND_TRIP)
    found = kernel.at(line, kernel.check(fault))
    assert found.code == "missing-sync"
    assert kernel.names(found)[1] == {line, *others}
    assert cure.format(**kernel.lines) in found.help


def test_a_flag_that_another_one_implies_is_not_needed():
    assert twins(ROUND_TRIP).check(4) == []


@pytest.mark.parametrize(
    ("fault", "line", "others", "cure"),
    [
        (5, "awaits_data", {"gives_data", "awaits_credit"}, "one credit for each slot before its loop"),
        (6, "awaits_data", {"gives_data"}, "sync_mode=pl.CrossCoreSyncMode.UNICAST_BLOCK"),
        (7, "awaits_result", {"done"}, "once for each wait"),
    ],
)
def test_a_deadlock_names_both_lines_and_the_cure(fault, line, others, cure):
    kernel = twins(ROUND_TRIP)
    (found,) = kernel.check(fault)
    assert (found.code, found.severity) == ("unpaired-sync", "error")
    assert kernel.names(found) == (line, others)
    assert cure in found.help


@pytest.mark.exhaustive
def test_a_launch_raises_the_checkers_explanation_of_a_deadlock():
    kernel = twins(ROUND_TRIP)
    found = refusal(kernel.kernel, floats(32, 32), floats(32, 32), 5)
    assert kernel.names(found) == ("awaits_data", {"gives_data", "awaits_credit"})


@pytest.mark.exhaustive
def test_a_set_that_must_overtake_held_work_is_no_deadlock_but_cannot_run():
    kernel = twins("""
@pl.jit
def kernel(x: Matrix, out: Matrix):
    with pl.section_cube():
        system.wait_cross_core(pipe=MTE2, event_id=0) #wait
        pl.load(tile(Space.Mat, 0), x, [0, 0])
        system.set_cross_core(pipe=FIX, event_id=1)
    with pl.section_vector():
        system.wait_cross_core(pipe=V, event_id=1)
        system.set_cross_core(pipe=V, event_id=0)
""")
    (found,) = kernel.check()
    assert (found.code, found.line) == ("no-progress", kernel.lines["wait"])
    assert "move the set" in found.help


def test_the_chain_is_clean():
    assert twins(CHAIN).check(0) == []


@pytest.mark.parametrize(
    ("fault", "code", "severity", "line", "others"),
    [
        (1, "unpaired-sync", "error", "drain", {"partial"}),
        (2, "phase-mismatch", "error", "plain", {"final"}),
        (3, "unpaired-sync", "error", "first", {"final"}),
        (4, "phase-mismatch", "error", "final", set()),
        (5, "phase-mismatch", "warning", "again", {"first"}),
        (6, "unpaired-sync", "error", "twice", {"drain"}),
        (7, "unpaired-sync", "error", "final", set()),
        (8, "phase-mismatch", "warning", "final", set()),
    ],
)
def test_faults_of_phase(fault, code, severity, line, others):
    kernel = twins(CHAIN)
    found = [each for each in kernel.check(fault) if each.code in ("unpaired-sync", "phase-mismatch")]
    assert (found[0].code, found[0].severity) == (code, severity)
    assert kernel.names(found[0]) == (line, others)


@pytest.mark.parametrize(
    ("sets", "waits", "number", "pace", "severity", "others"),
    [
        (15, 0, 0, 0, None, None),
        (16, 0, 0, 0, "error", set()),
        (40, 40, 0, 1, None, None),
        (16, 16, 0, 0, "warning", {"wait"}),
        (15, 15, 0, 2, None, None),
        (16, 16, 0, 2, "error", {"wait"}),
        (1, 1, 12, 0, "warning", {"barrier"}),
        (2, 1, 12, 0, "error", {"barrier"}),
    ],
)
@pytest.mark.exhaustive
def test_counters_that_overflow_or_that_sync_all_uses(sets, waits, number, pace, severity, others):
    kernel = twins(COUNTING)
    found = npujax.check(kernel.kernel, floats(32, 32), sets, waits, number, pace)
    expected = [("flag-counter", severity, ("set", others))] if severity else []
    assert [(each.code, each.severity, kernel.names(each)) for each in found] == expected


@pytest.mark.exhaustive
def test_blocks_that_meet_need_a_cube_core_each():
    kernel = twins(COUNTING).kernel
    assert npujax.check(kernel[32], floats(32, 32), 0, 0, 0, 0) == []
    found = npujax.check(kernel[33], floats(32, 32), 0, 0, 0, 0)
    assert [each.code for each in found] == ["launch", "barrier-deadlock"]
    assert "has 32 Cube cores" in found[1].message


@pytest.mark.exhaustive
def test_vector_cores_meet_through_flags_of_all_blocks():
    kernel = twins("""
@pl.jit
def kernel(x: pl.Tensor[[65, 32], pl.DT_FP32], fault: pl.DT_INT32):
    with pl.section_vector():
        own, other, b = tile(Space.Vec, 0, 1), tile(Space.Vec, 1, 1, 0x100), pl.get_block_idx()
        pl.expands(own, 1.0)
        pl.store(x, own, [b, 0])
        system.set_cross_core(pipe=MTE3, event_id=3, sync_mode=Mode.INTER_BLOCK)
        if fault: system.wait_cross_core(pipe=V, event_id=3, sync_mode=Mode.INTER_BLOCK)
        else: system.wait_cross_core(pipe=MTE2, event_id=3, sync_mode=Mode.INTER_BLOCK)
        pl.load(other, x, [(b + 1) % pl.get_block_num(), 0])
""").kernel
    assert npujax.check(kernel[64], floats(65, 32), 0) == []
    (found,) = npujax.check(kernel[64], floats(65, 32), 1)
    assert "pass pipe=pl.PipeType.MTE2" in found.help
    assert [each.code for each in npujax.check(kernel[65], floats(65, 32), 0)] == [
        "launch",
        "barrier-deadlock",
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["pl.insert(shared, nz, [0, 0])", "pl.store(out, loaded, [0, 0])"])
def test_two_vector_cores_may_store_the_same_bytes(target):
    kernel = twins(f"""
@pl.jit
def kernel(x: Matrix, out: Matrix, fault: pl.DT_INT32):
    shared = tile(Space.Mat, 0)
    with pl.section_vector():
        loaded, nz = tile(Space.Vec, 1), tile(Space.Vec, 2, 32, 0x1000, pl.NZ)
        pl.load(loaded, x, [0, 0])
        if pl.get_subblock_idx() * fault == 1: pl.add(loaded, loaded, 1.0)
        pl.move(nz, loaded)
        {target}
        system.set_cross_core(pipe=MTE3, event_id=0)
    with pl.section_cube():
        system.wait_cross_core(pipe=MTE1, event_id=0)
        if {"insert" in target}: pl.move(tile(Space.Left, 1), shared)
""")
    assert [(each.code, each.severity) for each in kernel.check(0)] == [("data-race", "warning")]
    assert [(each.code, each.severity) for each in kernel.check(1)] == [("data-race", "error")]


@pytest.mark.exhaustive
def test_a_flag_of_either_pipe_orders_the_move_to_scaling():
    kernel = twins("""
@pl.jit
def kernel(x: Matrix, words: pl.Tensor[[1, 32], pl.DT_INT64], out: pl.Tensor[[32, 32], pl.DT_INT8],
           way: pl.DT_INT32):
    with pl.section_cube():
        l1, acc = tile(Space.Mat, 0), tile(Space.Acc, 3)
        left, right = tile(Space.Left, 1), tile(Space.Right, 2)
        staged = pl.make_tile(pl.TileType([1, 32], pl.DT_INT64, Space.Mat), addr=0x1000)
        scales = pl.make_tile(pl.TileType([1, 32], pl.DT_INT64, Space.Scaling), addr=0)
        pl.load(l1, x, [0, 0]); pl.move(left, l1); pl.move(right, l1); pl.matmul(acc, left, right)
        pl.load(staged, words, [0, 0])
        if way == 1: flag(MTE2, MTE1)
        if way == 2: flag(MTE2, FIX)
        pl.move(scales, staged)
        if way == 1: flag(MTE1, FIX)
        pl.store(out, acc, [0, 0], scale=scales)
""").kernel
    arrays = (floats(32, 32), np.full((1, 32), 1 << 46 | 0x3F800000), np.zeros((32, 32), np.int8))
    codes = [[each.code for each in npujax.check(kernel, *arrays, way)] for way in range(3)]
    assert codes == [["missing-sync"], [], []]


@pytest.mark.parametrize(
    ("section", "call", "words"),
    [
        ("cube", "flag(MTE2, V)", "on a Cube core the pipes are pl.PipeType.S, MTE2, MTE1, M and FIX"),
        ("vector", "system.bar_fix()", "on a vector core the pipes are"),
        ("vector", "system.set_cross_core(pipe=pl.PipeType.ALL, event_id=0)", "the pipes are"),
        ("cube", "system.wait_cross_core(pipe=M, event_id=16)", "0..15"),
        ("cube", "system.wait_cross_core(pipe=M, event_id=32, sync_mode=Mode.UNICAST_BLOCK)", "0..31"),
        ("vector", "system.set_cross_core(pipe=V, event_id=16, sync_mode=Mode.UNICAST_BLOCK)", "0..15"),
        (
            "cube",
            "system.set_cross_core(pipe=M, event_id=0, sync_mode=Mode.INTER_SUBBLOCK)",
            "two vector cores",
        ),
        ("cube", "system.sync_all()", "AIC_ONLY"),
        ("vector", "system.sync_all(core_type=pl.SyncCoreType.AIC_ONLY)", "AIV_ONLY"),
        ("cube", "pl.store(x, tile(Space.Acc, 0), [0, 0], phase=V)", "pl.STPhase"),
    ],
)
def test_calls_that_a_core_cannot_make(section, call, words):
    kernel = Twins(
        f"@pl.jit\ndef kernel(x: Matrix):\n    with pl.section_{section}():\n        {call}"
    ).kernel
    assert words in refusal(kernel, floats(32, 32)).message
