"""Mixed kernels in other styles than the examples'. Each is launched, so each must also check clean."""

import numpy as np
import pytest

import npujax
import npujax.language as pl

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("error::npujax.KernelWarning")]

Pipe = pl.PipeType
Memory = pl.MemorySpace
ROWS = pl.DYNAMIC
F16 = pl.DT_FP16
F32 = pl.DT_FP32
ALL_BLOCKS = pl.CrossCoreSyncMode.INTER_BLOCK
ONE_CORE = pl.CrossCoreSyncMode.UNICAST_BLOCK
system = pl.system


def tiles(shape, dtype, memory, address, depth=1, ids=None, layout=None):
    compact = 1 if memory in (Memory.Left, Memory.Right, Memory.Acc) else None
    kind = pl.TileType(shape, dtype, memory, valid_shape=[-1, -1], layout=layout, compact=compact)
    return pl.make_tile_group(type=kind, addrs=address, depth=depth, mutex_ids=ids)


def tile(shape, dtype, memory, address, mutex):
    return tiles(shape, dtype, memory, address, ids=[mutex]).current()


def shaped(target, rows, columns):
    pl.set_validshape(target, [rows, columns])
    return target


def lock(pipe, number):
    system.mutex_lock(pipe=pipe, mutex_id=number)


def unlock(pipe, number):
    system.mutex_unlock(pipe=pipe, mutex_id=number)


@pl.jit(auto_mutex=False)
def two_layers(
    x: pl.Tensor[[ROWS, 128], F16],
    w1: pl.Tensor[[64, 128], F16],
    w2: pl.Tensor[[64, 64], F16],
    out: pl.Tensor[[ROWS, 64], F32],
):
    """The hidden layer is computed transposed, split by columns, and turned back by `insert`."""
    hidden = tiles([64, 32], F32, Memory.Vec, 0, depth=2)
    activated = tiles([64, 64], F16, Memory.Mat, 0x20000, depth=2, layout=pl.ZN)
    y = tiles([32, 64], F32, Memory.Vec, 0x8000)[0]
    with pl.section_vector():
        narrow = tiles([64, 32], F16, Memory.Vec, 0x4000)[0]
        strips = tiles([64, 32], F16, Memory.Vec, 0x6000, layout=pl.NZ)[0]
        own = pl.get_subblock_idx()
        system.set_cross_core(pipe=Pipe.V, event_id=2)
        system.set_cross_core(pipe=Pipe.V, event_id=3)
        system.set_cross_core(pipe=Pipe.MTE3, event_id=9)
    with pl.section_cube():
        w1_l1 = tiles([64, 128], F16, Memory.Mat, 0)[0]
        w2_l1 = tiles([64, 64], F16, Memory.Mat, 0x4000)[0]
        x_l1 = tiles([128, 64], F16, Memory.Mat, 0x8000, layout=pl.ZN)[0]
        left = tiles([64, 64], F16, Memory.Left, 0, depth=2)
        right = tiles([64, 64], F16, Memory.Right, 0, depth=2)
        acc = tiles([64, 64], F32, Memory.Acc, 0)[0]
        pl.load(w1_l1, w1, [0, 0])
        pl.load(w2_l1, w2, [0, 0])
    slot = 0
    block = pl.get_block_idx() // pl.get_subblock_num()
    for first in pl.range(64 * block, x.shape[0], 64 * pl.get_block_num()):
        rows = pl.min(64, x.shape[0] - first)
        with pl.section_vector():
            half = (rows + 31) // 32 * 16
            columns = pl.max(pl.min(half, rows - own * half), 0)
            h = shaped(hidden[slot], 64, columns)
            system.wait_cross_core(pipe=Pipe.V, event_id=slot)
            pl.relu(h, h)
            pl.cast(shaped(narrow, 64, columns), h)
            system.set_cross_core(pipe=Pipe.V, event_id=2 + slot)
            lock(Pipe.V, 0)
            pl.move(shaped(strips, 64, columns), narrow)
            unlock(Pipe.V, 0)
            lock(Pipe.MTE3, 0)
            pl.insert(activated[slot], strips, [0, own * half])
            unlock(Pipe.MTE3, 0)
            system.set_cross_core(pipe=Pipe.MTE3, event_id=4)

            share = (rows + 1) // 2
            system.wait_cross_core(pipe=Pipe.MTE3, event_id=8)
            pl.store(out, shaped(y, rows - share if own == 1 else share, 64), [first + own * share, 0])
            system.set_cross_core(pipe=Pipe.MTE3, event_id=9)
        with pl.section_cube():
            lock(Pipe.MTE2, 4)
            pl.load(shaped(x_l1, 128, rows), x, [first, 0], order=[1, 0])
            unlock(Pipe.MTE2, 4)
            for k in pl.range(2):
                lock(Pipe.MTE1, 4)
                lock(Pipe.MTE1, k)
                pl.move(shaped(left[k], 64, 64), w1_l1, [0, 64 * k])
                pl.move(shaped(right[k], 64, rows), x_l1, [64 * k, 0])
                unlock(Pipe.MTE1, k)
                unlock(Pipe.MTE1, 4)
                lock(Pipe.M, k)
                if k == 0:
                    pl.matmul(shaped(acc, 64, rows), left[k], right[k], phase=pl.AccPhase.Partial)
                else:
                    pl.matmul_acc(acc, acc, left[k], right[k], phase=pl.AccPhase.Final)
                unlock(Pipe.M, k)
            system.wait_cross_core(pipe=Pipe.FIX, event_id=2 + slot)
            pl.move(hidden[slot], acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitN, phase=pl.STPhase.Final)
            system.set_cross_core(pipe=Pipe.FIX, event_id=slot)

            system.wait_cross_core(pipe=Pipe.MTE1, event_id=4)
            lock(Pipe.MTE1, 0)
            pl.move(shaped(left[0], rows, 64), shaped(activated[slot], rows, 64))
            pl.move(shaped(right[0], 64, 64), w2_l1)
            unlock(Pipe.MTE1, 0)
            lock(Pipe.M, 0)
            pl.matmul(shaped(acc, rows, 64), left[0], right[0], phase=pl.AccPhase.Final)
            unlock(Pipe.M, 0)
            system.wait_cross_core(pipe=Pipe.FIX, event_id=9)
            pl.move(y, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM, phase=pl.STPhase.Final)
            system.set_cross_core(pipe=Pipe.FIX, event_id=8)
        slot = 1 - slot


def test_manual_mutexes_and_phases_with_a_tail_that_leaves_a_vector_core_nothing():
    rng = np.random.default_rng(0)
    shapes = [(5 * 64 + 1, 128), (64, 128), (64, 64)]
    x, w1, w2 = (rng.integers(-2, 3, shape).astype(np.float16) for shape in shapes)
    out = np.zeros((len(x), 64), np.float32)
    two_layers[None, 2](x, w1, w2, out)
    np.testing.assert_array_equal(out, np.maximum(x.astype(float) @ w1.T, 0) @ w2)


def quantise(x, rounded):
    source = tile([16, 64], F16, Memory.Vec, 0, 0)
    target = tile([16, 64], pl.DT_INT8, Memory.Vec, 0x1000, 1)
    for row in pl.range(16 * pl.get_block_idx(), x.shape[0], 32 * pl.get_block_num()):
        pl.load(source, x, [row, 0])
        pl.cast(target, source)
        pl.store(rounded, target, [row, 0])


def send(note, core):
    system.wait_cross_core(pipe=Pipe.S, event_id=2 + 16 * core, sync_mode=ONE_CORE)
    pl.ssbuf_store(note, 32 * core)
    system.set_cross_core(pipe=Pipe.S, event_id=16 * core, sync_mode=ONE_CORE)


def deal_products(rounded, w, product, note):
    with pl.section_cube():
        a = tile([32, 64], pl.DT_INT8, Memory.Mat, 0, 0)
        b = tile([64, 32], pl.DT_INT8, Memory.Mat, 0x1000, 1)
        left = tile([32, 64], pl.DT_INT8, Memory.Left, 0, 2)
        right = tile([64, 32], pl.DT_INT8, Memory.Right, 0, 3)
        acc = tile([32, 32], pl.DT_INT32, Memory.Acc, 0, 4)
        pl.load(b, w, [0, 0])
        pl.move(right, b)
        system.wait_cross_core(pipe=Pipe.MTE2, event_id=7)
        core = 0
        for row in pl.range(32 * pl.get_block_idx(), rounded.shape[0], 32 * pl.get_block_num()):
            note.row = row
            send(note, core)
            pl.load(a, rounded, [row, 0])
            pl.move(left, a)
            pl.matmul(acc, left, right)
            system.wait_cross_core(pipe=Pipe.FIX, event_id=3 + 16 * core, sync_mode=ONE_CORE)
            if core == 0:
                pl.move(product, acc, acc_to_vec_mode=pl.AccToVecMode.SingleModeVec0)
            else:
                pl.move(product, acc, acc_to_vec_mode=pl.AccToVecMode.SingleModeVec1)
            system.set_cross_core(pipe=Pipe.FIX, event_id=1 + 16 * core, sync_mode=ONE_CORE)
            core = 1 - core
        note.is_last = True
        send(note, 0)
        send(note, 1)


def store_products(product, note, out):
    floats = tile([32, 32], F32, Memory.Vec, 0x4000, 4)
    system.set_cross_core(pipe=Pipe.V, event_id=3, sync_mode=ONE_CORE)
    while True:
        system.set_cross_core(pipe=Pipe.S, event_id=2, sync_mode=ONE_CORE)
        system.wait_cross_core(pipe=Pipe.S, event_id=0, sync_mode=ONE_CORE)
        pl.ssbuf_load(note, 32 * pl.get_subblock_idx())
        if note.is_last:
            break
        system.wait_cross_core(pipe=Pipe.V, event_id=1, sync_mode=ONE_CORE)
        pl.cast(floats, product)
        system.set_cross_core(pipe=Pipe.V, event_id=3, sync_mode=ONE_CORE)
        pl.store(out, floats, [note.row, 0])


@pl.jit
def quantised_matmul(
    x: pl.Tensor[[ROWS, 64], F16],
    w: pl.Tensor[[64, 32], pl.DT_INT8],
    rounded: pl.Tensor[[ROWS, 64], pl.DT_INT8],
    out: pl.Tensor[[ROWS, 32], F32],
):
    product = tile([32, 32], pl.DT_INT32, Memory.Vec, 0x8000, 7)
    note = pl.struct("Note", row=0, is_last=False)
    deal_products(rounded, w, product, note)
    with pl.section_vector():
        quantise(x, rounded)
        system.set_cross_core(pipe=Pipe.MTE3, event_id=6, sync_mode=ALL_BLOCKS)
        system.wait_cross_core(pipe=Pipe.MTE3, event_id=6, sync_mode=ALL_BLOCKS)
        system.set_cross_core(pipe=Pipe.MTE3, event_id=7)
        store_products(product, note, out)


def test_a_workspace_for_all_blocks_and_tiles_that_go_to_one_vector_core_with_a_note():
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (17 * 32, 64)).astype(np.float16)
    w = rng.integers(-9, 9, (64, 32), np.int8)
    out = np.zeros((len(x), 32), np.float32)
    quantised_matmul[None, 3](x, w, np.zeros(x.shape, np.int8), out)
    np.testing.assert_array_equal(out, x.astype(float) @ w)


def test_blocks_that_all_do_the_same_work_may_share_a_workspace():
    square = pl.Tensor[[16, 16], F32]

    @pl.jit
    def kernel(x: square, workspace: square, out: square, waits: pl.DT_BOOL):
        with pl.section_cube():
            matrix = tile([16, 16], F32, Memory.Mat, 0, 0)
            left = tile([16, 16], F32, Memory.Left, 0, 1)
            right = tile([16, 16], F32, Memory.Right, 0, 2)
            acc = tile([16, 16], F32, Memory.Acc, 0, 3)
            pl.load(matrix, x, [0, 0])
            pl.move(left, matrix)
            pl.move(right, matrix)
            pl.matmul(acc, left, right)
            pl.store(workspace, acc, [0, 0])
            system.set_cross_core(pipe=Pipe.FIX, event_id=0)
        with pl.section_vector():
            own = tile([16, 16], F32, Memory.Vec, 0, 0)
            if waits:
                system.wait_cross_core(pipe=Pipe.MTE2, event_id=0)
            pl.load(own, workspace, [0, 0])
            pl.store(out, own, [0, 0])

    x = np.arange(256, dtype=np.float32).reshape(16, 16)

    def severities(waits):
        return {each.severity for each in npujax.check(kernel[2], x, 0 * x, 0 * x, waits)}

    assert severities(True) == {"warning"}
    assert "error" in severities(False)
