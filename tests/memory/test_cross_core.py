"""The cores of one block feeding each other, on events that are made by hand."""

import itertools
import re

import numpy as np
import pytest

from npujax.diagnostics import Location
from npujax.memory.checker import Replay
from npujax.memory.events import Access, Memory, Site, SyncCall, SyncKind
from npujax.memory.lanes import Topology, outer_lane
from npujax.pypto.hints import SPELLINGS
from npujax.targets import GM, KERNEL_TARGET, L1, UB, CoreKind, Pipe

BLOCKS, CELLS = 2, 16
CUBE, LEFT, RIGHT = range(3)  # the places of the cores in a block
VECTORS = (LEFT, RIGHT)
MIXED = Topology(BLOCKS, KERNEL_TARGET.block_cores)


class Script:
    """Each call adds an event on the next line, in every block. Each vector core owns half of a buffer."""

    def __init__(self, space=GM, topology=MIXED):
        self.topology = topology
        self.events = []
        self.lines = itertools.count(1)
        self.sites = {}
        # A tensor has a buffer for each block, as L1 has. In UB the halves are the vector cores' copies.
        cells = topology.core_count * CELLS
        self.memory = Memory(space, cells, 4, topology.copies(space))

    def cores(self, places, blocks=range(BLOCKS)):
        return np.array([block * len(self.topology.cores) + k for block in blocks for k in places])

    def access(self, kind, pipe, cores, halves, line=None):
        """Each of `cores` touches the half that belongs to the core beside it in `halves`."""
        line = line or next(self.lines)
        at = Location("kernel.py", line)
        site = Site(at, at, "copy", kind, pipe, self.memory, lambda byte: ("x", (byte // 4,)))
        site = self.sites.setdefault(line, site)
        self.events.append(Access(site, outer_lane(cores), halves * CELLS, (halves + 1) * CELLS))
        return line

    def by_cube(self, kind, pipe, line=None):
        return self.access(kind, pipe, self.cores((CUBE, CUBE)), self.cores(VECTORS), line)

    def by_vectors(self, kind, pipe, line=None):
        return self.access(kind, pipe, self.cores(VECTORS), self.cores(VECTORS), line)

    def sync(self, kind, places, pipes=(), flag_id=0, blocks=range(BLOCKS)):
        cores = self.cores(places, blocks)
        at = Location("kernel.py", next(self.lines))
        self.events.append(SyncCall(at, kind, outer_lane(cores), pipes, (np.full(cores.size, flag_id),)))
        return at.line

    def set(self, places, pipe, **keywords):
        return self.sync(SyncKind.CROSS_CORE_SET, places, (pipe,), **keywords)

    def wait(self, places, pipe, **keywords):
        return self.sync(SyncKind.CROSS_CORE_WAIT, places, (pipe,), **keywords)

    def findings(self, is_whole=True):
        return Replay(self.events, self.topology).check(SPELLINGS, {}, is_whole).findings


def round_trip(space, pipes):
    """The vector cores feed the Cube, which feeds them in turn. `pipes` are those of the two flags."""
    script = Script(space)
    script.by_vectors("write", Pipe.MTE3, 101)
    if pipes[0]:
        script.set(VECTORS, pipes[0])
        script.wait([CUBE], pipes[1])
    script.by_cube("read", Pipe.MTE2, 102)
    script.sync(SyncKind.BAR_ALL, [CUBE])
    script.by_cube("write", Pipe.FIX, 103)
    if pipes[2]:
        script.set([CUBE], pipes[2])
        script.wait(VECTORS, pipes[3])
    script.by_vectors("read", Pipe.MTE2, 104)
    return script.findings()


def racing_lines(found):
    assert {(each.code, each.severity) for each in found} <= {("missing-sync", "error")}
    return {tuple(sorted(map(int, re.findall(r"at line (\d+)", each.message)))) for each in found}


@pytest.mark.parametrize("space", [GM, L1, UB], ids=lambda space: space.name)
@pytest.mark.parametrize(
    ("pipes", "races"),
    [
        ((Pipe.MTE3, Pipe.MTE2, Pipe.FIX, Pipe.MTE2), set()),
        ((None, None, Pipe.FIX, Pipe.MTE2), {(101, 102), (101, 103), (101, 104)}),
        ((Pipe.V, Pipe.MTE2, Pipe.FIX, Pipe.MTE2), {(101, 102), (101, 103), (101, 104)}),
        ((Pipe.MTE3, Pipe.MTE1, Pipe.FIX, Pipe.MTE2), {(101, 102)}),
        ((Pipe.MTE3, Pipe.MTE2, None, None), {(103, 104), (101, 104)}),
        ((Pipe.MTE3, Pipe.MTE2, Pipe.M, Pipe.MTE2), {(103, 104)}),
        ((Pipe.MTE3, Pipe.MTE2, Pipe.FIX, Pipe.V), {(103, 104), (101, 104)}),
    ],
)
def test_cores_feed_each_other_only_through_flags_on_the_right_pipes(space, pipes, races):
    assert racing_lines(round_trip(space, pipes)) == races


def test_a_flag_on_the_wrong_pipe_names_both_cores_and_the_calls():
    (found,) = round_trip(L1, (Pipe.MTE3, Pipe.MTE2, Pipe.M, Pipe.MTE2))
    assert found.message == (
        "nothing orders FIX on the Cube core to MTE2 on vector core 0: copy on MTE2 reads x[16] "
        "(bytes 64 to 128 of L1) at line 104, which copy on FIX writes at line 103 (4 times)"
    )
    assert found.help == (
        "flag 0 is on the wrong pipe: it is set on M at line 4 and awaited on MTE2 at line 5, "
        "so pass pipe=pl.PipeType.FIX at line 4; if it is for other data, "
        "call pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=1) after line 103, "
        "and pl.system.wait_cross_core(pipe=pl.PipeType.MTE2, event_id=1) before line 104"
    )
    assert (found.block, found.thread) == (0, None)


def test_a_flag_within_the_core_carries_a_cross_core_flag_on():
    script = Script(UB)
    script.by_cube("write", Pipe.FIX)
    script.set([CUBE], Pipe.FIX)
    script.wait(VECTORS, Pipe.V)
    script.sync(SyncKind.SYNC_SRC, VECTORS, (Pipe.V, Pipe.MTE3))
    script.sync(SyncKind.SYNC_DST, VECTORS, (Pipe.V, Pipe.MTE3))
    script.by_vectors("read", Pipe.MTE3)
    assert script.findings() == []


@pytest.mark.parametrize("waits", [1, 2])
def test_each_wait_takes_the_oldest_set(waits):
    script = Script()
    script.set([CUBE], Pipe.FIX)
    write = script.by_cube("write", Pipe.FIX)
    script.set([CUBE], Pipe.FIX)
    for _ in range(waits):
        script.wait(VECTORS, Pipe.MTE2)
    read = script.by_vectors("read", Pipe.MTE2)
    assert racing_lines(script.findings(is_whole=False)) == ({(write, read)} if waits == 1 else set())


@pytest.mark.parametrize("returns_credit", [True, False])
def test_a_buffer_that_a_loop_reuses_needs_a_flag_back(returns_credit):
    script = Script(L1)
    for trip in range(3):
        if trip and returns_credit:
            script.set([CUBE], Pipe.MTE1)
            script.wait(VECTORS, Pipe.MTE3)
        script.sync(SyncKind.BAR_MTE3, VECTORS)
        script.by_vectors("write", Pipe.MTE3, 101)
        script.set(VECTORS, Pipe.MTE3)
        script.wait([CUBE], Pipe.MTE1)
        script.by_cube("read", Pipe.MTE1, 102)
    found = script.findings()
    assert racing_lines(found) == (set() if returns_credit else {(101, 102)})
    assert all(each.line == 101 for each in found)


def test_a_flag_does_not_reach_another_block():
    script = Script()
    script.by_cube("write", Pipe.FIX)
    script.set([CUBE], Pipe.FIX)
    script.wait(VECTORS, Pipe.MTE2)
    script.access("read", Pipe.MTE2, script.cores([RIGHT], [1]), script.cores([RIGHT], [0]))
    (found,) = script.findings()
    assert (found.code, found.block) == ("data-race", 1)
    assert found.message.startswith("copy in vector core 1 of block 1 reads")
    assert "copy in the Cube core of block 0 writes" in found.message


def test_the_two_vector_cores_race_with_each_other():
    script = Script(L1)
    script.access("write", Pipe.MTE3, script.cores(VECTORS), script.cores((LEFT, LEFT)))
    (found,) = script.findings()
    assert (found.code, found.count) == ("data-race", BLOCKS)
    assert "order the cores" in found.help


def test_each_core_has_its_own_flags_and_its_own_ub():
    script = Script(UB)
    script.sync(SyncKind.SYNC_SRC, [LEFT], (Pipe.MTE2, Pipe.V))
    script.sync(SyncKind.SYNC_DST, VECTORS, (Pipe.MTE2, Pipe.V))
    script.access("write", Pipe.V, script.cores([LEFT]), script.cores([LEFT]))
    script.by_vectors("read", Pipe.V)
    assert [each.message for each in script.findings()] == [
        "deadlock: V on vector core 1 waits for flag 0 from MTE2 to V, which is not set (2 times)",
        "copy on vector core 1 reads x[0] (bytes 0 to 64 of UB), which nothing has written (2 times)",
    ]


def test_the_cube_waits_for_both_vector_cores():
    script = Script()
    script.set([LEFT], Pipe.MTE3, flag_id=3)
    script.set([RIGHT], Pipe.MTE3, flag_id=3, blocks=[0])
    line = script.wait([CUBE], Pipe.MTE1, flag_id=3)
    (found,) = script.findings()
    assert (found.code, found.severity, found.line, found.block) == ("unpaired-sync", "error", line, 1)
    assert found.message == (
        "deadlock: MTE1 on the Cube core waits for cross-core flag 3, which vector core 1 never sets; "
        "vector core 0 sets it at line 1"
    )
    assert "UNICAST_BLOCK" in found.help


@pytest.mark.parametrize("waiters", [(), (LEFT,)])
def test_credits_may_be_left_over(waiters):
    script = Script()
    script.set([CUBE], Pipe.FIX)
    if waiters:
        script.wait(waiters, Pipe.V)
    assert script.findings() == []


def test_a_wait_takes_only_sets_of_its_id_and_from_the_other_kind():
    script = Script()
    script.set([CUBE], Pipe.FIX, flag_id=1)
    lines = [script.wait([CUBE], Pipe.MTE2, flag_id=1), script.wait(VECTORS, Pipe.V, flag_id=2)]
    found = script.findings()
    assert [each.line for each in found if each.message.startswith("deadlock")] == lines
    assert found[1].message.endswith("nothing takes its set of flag 1 (INTRA_BLOCK) at line 1 (4 times)")
    assert script.findings(is_whole=False) == []


def test_cross_core_flags_in_a_block_of_one_core_never_pair():
    script = Script(topology=Topology(BLOCKS, (CoreKind.VECTOR,)))
    script.set([0], Pipe.V)
    script.wait([0], Pipe.MTE2)
    assert [each.message for each in script.findings()] == [
        "deadlock: MTE2 waits for cross-core flag 0, which no core can set (2 times)",
    ]
