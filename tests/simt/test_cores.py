"""The cores of a block run side by side, and feed each other through memory and cross-core flags."""

import dataclasses

import jax
import numpy as np
import pytest

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.analysis import analyse
from npujax.kernel.builder import Builder
from npujax.kernel.passes.linking import link
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import F32, I64
from npujax.runtime.kernels.check import Trace
from npujax.runtime.kernels.executables import Executables
from npujax.runtime.kernels.function import KernelOptions, run_settings
from npujax.targets import KERNEL_TARGET, L1, CoreKind, Pipe
from tests.kernel.modules import AT, module_of, number, region, tensor, tile

BLOCKS, ROUNDS, WIDTH = 3, 4, 8
READY, DONE = 0, 1  # flags
CORES = KERNEL_TARGET.block_cores  # the Cube, and two vector cores


def flag(build, kind, pipe, flag_id, line):
    with build.located(Location("k.py", line, 1, "")):
        build.emit(ir.Sync, kind, (pipe,), (number(flag_id),))


def hand_over(build, source, target):
    for kind in (SyncKind.SYNC_SRC, SyncKind.SYNC_DST):
        build.emit(ir.Sync, kind, (source, target), (number(0),))


def copy(build, pipe, source, target, op=None):
    with build.instruction("copy", pipe):
        values = build.read(source)
        build.emit(ir.WriteRegion, target, build.apply(op, values, values) if op else values)


def transfer(build, direction, pipe, rows, whole, offset):
    window = dataclasses.replace(whole, offset=offset)
    with build.instruction(direction, pipe):
        filled = rows if direction is ir.Direction.LOAD else None
        build.emit(ir.Transfer, direction, rows, window, (number(WIDTH), number(1)), filled)


def ping_pong(order, cube_waits=True, vector_sets=True):
    """In each round the Cube doubles two rows in L1, and then each vector core squares one of them.

    Each needs the other's result of the round before, so no order of whole programs can run it.
    """
    x = tensor("x", F32, BLOCKS, 2, WIDTH)
    shared = tile("shared", F32, 2, WIDTH, space=L1)
    own = region(tile("own", F32, 1, WIDTH))

    cube = Builder(AT)
    start = cube.apply("mul", cube.define(ir.Position, I64, ir.Coordinate.BLOCK), 2 * WIDTH)
    transfer(cube, ir.Direction.LOAD, Pipe.MTE2, region(shared), x, start)
    hand_over(cube, Pipe.MTE2, Pipe.M)
    with cube.loop(number(ROUNDS)):
        copy(cube, Pipe.M, region(shared), region(shared), "add")
        flag(cube, SyncKind.CROSS_CORE_SET, Pipe.M, READY, line=10)
        if cube_waits:
            flag(cube, SyncKind.CROSS_CORE_WAIT, Pipe.M, DONE, line=11)
    hand_over(cube, Pipe.M, Pipe.FIX)
    transfer(cube, ir.Direction.STORE, Pipe.FIX, region(shared), x, start)

    vector = Builder(AT)
    row = vector.define(ir.Position, I64, ir.Coordinate.SUBBLOCK)
    view = dataclasses.replace(shared, shape=(1, WIDTH), offset=vector.apply("mul", row, WIDTH))
    own_row = ir.Region(view, (number(1), number(WIDTH)), "shared", None)
    with vector.loop(number(ROUNDS)):
        flag(vector, SyncKind.CROSS_CORE_WAIT, Pipe.V, READY, line=20)
        copy(vector, Pipe.V, own_row, own, "mul")
        copy(vector, Pipe.V, own, own_row)
        if vector_sets:
            flag(vector, SyncKind.CROSS_CORE_SET, Pipe.V, DONE, line=21)

    programs = {CoreKind.CUBE: tuple(cube.statements), CoreKind.VECTOR: tuple(vector.statements)}
    build = Builder(AT)
    build.add(*link({kind: programs[kind] for kind in order}, AT))
    return run_settings(analyse(module_of(build, x, cores=CORES)), KernelOptions(block_dim=BLOCKS))


X = np.random.default_rng(0).uniform(0.2, 0.3, (BLOCKS, 2, WIDTH)).astype(np.float32)
CUBE_FIRST = (CoreKind.CUBE, CoreKind.VECTOR)


def findings(run):
    return Trace(run, [X], KERNEL_TARGET, 2**30).findings()


@pytest.mark.parametrize("order", [CUBE_FIRST, CUBE_FIRST[::-1]])
@pytest.mark.sampled(1)
def test_cores_feed_each_other_in_either_order_of_their_programs(order):
    run = ping_pong(order)
    expected = X
    for _ in range(ROUNDS):
        expected = np.square(expected + expected)
    outcome = Executables(run)([X])
    assert not outcome.faults.diagnostics
    assert np.asarray(outcome.results[0]).tobytes() == expected.tobytes()
    assert findings(run) == []


@pytest.mark.exhaustive
def test_a_gradient_passes_from_core_to_core():
    executables = Executables(ping_pong(CUBE_FIRST))
    slopes = jax.grad(lambda x: executables([x]).results[0].sum())(X)
    # Each round maps 4x to (4x)^2, so the result is (4x)^16 / 4.
    np.testing.assert_allclose(slopes, 16 * (4 * X.astype(float)) ** 15, rtol=1e-5)


def test_the_checker_sees_a_core_that_does_not_wait():
    found = findings(ping_pong(CUBE_FIRST, cube_waits=False, vector_sets=False))
    assert found and all(finding.severity == "error" for finding in found)
    assert any("Cube" in finding.message and "vector core" in finding.message for finding in found)


def test_a_wait_that_nothing_ends_is_a_fault_at_its_line():
    (fault,) = Executables(ping_pong(CUBE_FIRST, vector_sets=False))([X]).faults.diagnostics
    assert (fault.code, fault.line, fault.block) == ("no-progress", 11, 0)
    assert f"cross-core flag {DONE}" in fault.message
