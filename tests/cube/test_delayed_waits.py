"""A set may overtake a wait on another pipe, but work that follows the wait through any pipe may not."""

import numpy as np
import pytest

import npujax
from tests.simt.build import cell, ints

KERNEL = """
system = pl.system
S, V, MTE3 = pl.PipeType.S, pl.PipeType.V, pl.PipeType.MTE3

@pl.jit
def kernel(mail: pl.Tensor[[1], pl.DT_INT32], out: pl.Tensor[[2, 4], pl.DT_INT32]):
    for i in pl.range(4):
        with pl.section_cube():
            system.wait_cross_core(pipe=S, event_id=2)
            mail[0] = 10 + i
            system.set_cross_core(pipe=S, event_id=i % 2)
        with pl.section_vector():
            system.wait_cross_core(pipe=V, event_id=i % 2)
            system.set_cross_core(pipe=MTE3, event_id=2)
            if i == 0:
                system.bar_all()
            elif i == 1:
                system.mutex_lock(pipe=V, mutex_id=0)
                system.mutex_unlock(pipe=V, mutex_id=0)
                system.mutex_lock(pipe=S, mutex_id=0)
                system.mutex_unlock(pipe=S, mutex_id=0)
            else:
                system.sync_src(set_pipe=V, wait_pipe=S, event_id=0)
                system.sync_dst(set_pipe=V, wait_pipe=S, event_id=0)
            out[pl.get_subblock_idx(), i] = mail[0]
"""


@pytest.mark.exhaustive
def test_scalar_code_follows_a_wait_through_a_barrier_a_mutex_or_a_flag():
    out = npujax.as_function(cell(KERNEL)["kernel"])(ints(1), ints(2, 4))["out"]
    np.testing.assert_array_equal(out, [[10, 11, 12, 13], [10, 11, 12, 13]])
