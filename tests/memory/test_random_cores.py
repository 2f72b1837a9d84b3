"""The checker against a brute-force model, on random programs for the Cube and two vector cores."""

import collections
import functools
import random
import re

import numpy as np
import pytest

import npujax
from npujax.diagnostics import Location
from npujax.memory.checker import Replay
from npujax.memory.cross_core import FlagMode
from npujax.memory.events import Access, Memory, Phase, Site, SyncCall, SyncKind
from npujax.memory.lanes import Topology, outer_lane
from npujax.pypto.hints import SPELLINGS
from npujax.runtime.kernels.function import run_settings
from npujax.runtime.kernels.trace import record
from npujax.targets import GM, KERNEL_TARGET, L0A, L0C, L1, UB, CoreKind, Pipe
from tests.model import cross_core as model
from tests.simt.build import cell, floats

TOPOLOGY = Topology(model.BLOCKS, KERNEL_TARGET.block_cores)
TILE = 256  # cells
SPACES = {"g": GM, "ub": UB, "l1": L1, "l0a": L0A, "l0c": L0C}
KINDS = {"MIX": tuple(CoreKind), "AIV_ONLY": (CoreKind.VECTOR,), "AIC_ONLY": (CoreKind.CUBE,)}
ALL_VERDICTS = {"deadlock", "phase", "race", "clean", "overflow"}


def compare(program, events):
    """Assert that the checker finds what the model does, and return the kinds of fault."""
    found = Replay(events, TOPOLOGY).check(SPELLINGS, {}, is_whole=True).findings
    expected = model.Model(program)
    stuck = {each.line for each in found if "cross-core" in each.message and each.code == "unpaired-sync"}
    assert bool(stuck) == bool(expected.stuck_lines())
    assert stuck <= expected.stuck_lines()
    if stuck:
        return {"deadlock"}
    errors = {each.code for each in found if each.severity == "error"}
    assert bool(errors & {"unpaired-sync", "phase-mismatch"}) == expected.has_phase_error()
    if expected.has_phase_error():
        return {"phase"}
    races = {
        frozenset(map(int, re.findall(r"at line (\d+)", each.message)))
        for each in found
        if each.code in ("missing-sync", "data-race")
    }
    assert races == expected.races()
    overflows = {each.line: each.severity == "error" for each in found if each.code == "flag-counter"}
    assert overflows == expected.overflows()
    return {"race" if races else "clean", *(["overflow"] if overflows else [])}


def memory_of(space):
    copies = TOPOLOGY.copies(space)
    return Memory(space, copies * TILE * (model.ROWS if space is GM else 2), 4, copies)


MEMORIES = {name: memory_of(space) for name, space in SPACES.items()}


@functools.cache
def site_of(op, at, kind, name):
    phase = Phase[op.detail.upper()] if op.detail and name == "l0c" else None
    pipe = Pipe[op.pipes[0]]
    return Site(at, at, "work", kind, pipe, MEMORIES[name], lambda _: (name, ()), phase=phase, instruction=op)


def events_of(core, name, *numbers):
    """Yield the events of one step."""
    op = model.OPS[core[1]][name]
    at = Location("kernel.py", model.LINES[core[1], name])
    lanes = outer_lane(np.array([model.CORES.index(core)]))
    pipes = tuple(Pipe[pipe] for pipe in op.pipes)

    def call(kind, *ids, **details):
        return SyncCall(at, SyncKind(kind), lanes, pipes, tuple(np.array([each]) for each in ids), **details)

    if op.kind == "flag":
        yield from (call("sync_src", 0), call("sync_dst", 0))
    elif op.kind == "hold":
        yield from (call("mutex_lock", numbers[0]), call("mutex_unlock", numbers[0]))
    elif op.kind == "bar":
        yield call(name if name == "bar_all" else f"bar_{pipes[0].lower()}")
    elif op.kind == "meet":
        yield call("sync_all", among=KINDS[op.detail])
    elif op.kind != "work":
        yield call(f"cross_core_{op.kind}", numbers[0], mode=FlagMode[op.detail])
    else:
        yield call("auto_lock", *model.locks(op, numbers))
        for kind, memory, owner, slot in model.places_touched(core, op, numbers):
            copy = model.CORES.index(owner) if isinstance(owner, tuple) else owner or 0
            start = np.array([(2 * copy + slot) * TILE])
            yield Access(site_of(op, at, kind, memory), lanes, start, start + TILE)
        yield call("auto_unlock", *model.locks(op, numbers))


def interleaved(program, rng):
    """Return all cores' events in any order that keeps each core's own, whatever they wait for."""
    queues = {
        core: collections.deque(event for step in steps for event in events_of(core, *step))
        for core, steps in program.items()
    }
    turns = [core for core, queue in queues.items() for _ in queue]
    if rng.random() < 0.7:
        rng.shuffle(turns)
    return [queues[core].popleft() for core in turns]


@pytest.mark.parametrize("first_seed", range(0, 1500, 150))
@pytest.mark.sampled(1)
def test_findings_equal_the_models_however_the_cores_are_interleaved(first_seed):
    verdicts = set()
    for seed in range(first_seed, first_seed + 150):
        rng = random.Random(seed)
        program = model.random_program(rng)
        print(seed)
        verdicts |= compare(program, interleaved(program, rng))
    assert verdicts >= ALL_VERDICTS - {"phase"}


@pytest.mark.exhaustive
def test_findings_equal_the_models_for_a_real_kernel():
    """This takes the first replay, since the model does not know which stores are equal."""
    text, _ = model.source()
    function = npujax.as_function(cell(text)["kernel"], model.BLOCKS)
    verdicts = set()
    for seed in range(150):
        program = model.random_program(random.Random(seed))
        call = function.bind((floats(16 * model.ROWS, 16), np.array(model.table(program), np.int32)), {})
        if not seed:
            run = run_settings(call.analysis, function.options)
        print(seed)
        verdicts |= compare(program, record(run, call.arrays, None, 2**30).recording.events)
    assert verdicts == ALL_VERDICTS
