"""A Cube loop and a vector loop that feed each other, with their sections in any order."""

import textwrap

import numpy as np
import pytest

import npujax
from tests.simt.build import cell

HEAD = """
Matrix = pl.Tensor[[32, 32], pl.DT_FP32]
Memory, Pipe = pl.MemorySpace, pl.PipeType

def tile(memory, rows, address, mutex, layout=None):
    kind = pl.TileType([rows, 32], pl.DT_FP32, memory, layout=layout)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex]).current()

def multiply(t, x, i):
    if i == 0:
        pl.load(t.matrix, x, [0, 0])
    else:
        pl.system.wait_cross_core(pipe=Pipe.MTE1, event_id=1)
    pl.move(t.left, t.matrix)
    pl.move(t.right, t.matrix)
    pl.matmul(t.product, t.left, t.right)
    pl.move(t.half, t.product, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
    pl.system.set_cross_core(pipe=Pipe.FIX, event_id=0)

def clip(t, out, i):
    row = 16 * pl.get_subblock_idx()
    pl.system.wait_cross_core(pipe=Pipe.V, event_id=0)
    pl.minimum(t.half, t.half, 2.0)
    pl.maximum(t.half, t.half, -2.0)
    if i == 2:
        pl.store(out, t.half, [row, 0])
    else:
        pl.move(t.strips, t.half)
        pl.insert(t.matrix, t.strips, [row, 0])
        pl.system.set_cross_core(pipe=Pipe.MTE3, event_id=1)

@pl.jit
def kernel(x: Matrix, out: Matrix):
    t = pl.make_tuple(
        matrix=tile(Memory.Mat, 32, 0, 0),
        left=tile(Memory.Left, 32, 0, 1),
        right=tile(Memory.Right, 32, 0, 2),
        product=tile(Memory.Acc, 32, 0, 3),
        half=tile(Memory.Vec, 16, 0, 4),
        strips=tile(Memory.Vec, 16, 4096, 5, pl.NZ),
    )
"""
LOOP = "for i in pl.range(3):\n"
WORK = {"cube": "multiply(t, x, i)\n", "vector": "clip(t, out, i)\n"}


def under(head, body):
    return head + textwrap.indent(body, "    ")


def section(kind, body):
    return under(f"with pl.section_{kind}():\n", body)


@pytest.mark.parametrize("loop_is_outside", [False, True])
@pytest.mark.parametrize("kinds", [("vector", "cube"), ("cube", "vector")], ids="-".join)
@pytest.mark.sampled(1)
def test_the_order_of_sections_means_nothing(kinds, loop_is_outside):
    if loop_is_outside:
        body = under(LOOP, "".join(section(kind, WORK[kind]) for kind in kinds))
    else:
        body = "".join(section(kind, under(LOOP, WORK[kind])) for kind in kinds)
    kernel = cell(under(HEAD, body))["kernel"]
    x = np.random.default_rng(0).integers(-1, 2, (32, 32)).astype(np.float32)
    expected = x
    for _ in range(3):
        expected = np.clip(expected @ expected, -2, 2)
    np.testing.assert_array_equal(npujax.as_function(kernel)(x, np.zeros_like(x))["out"], expected)
    assert npujax.check(kernel, x, np.zeros_like(x)) == []
