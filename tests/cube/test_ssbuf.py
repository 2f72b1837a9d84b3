"""Structs that pass between the cores of a block through SSBUF."""

import numpy as np
import pytest

import npujax
from tests.simt.build import cell, outer_kernel, refusal

MESSAGE = """
    Numbers = pl.Tensor[[2, 8], pl.DT_INT64]

    @pl.jit
    def kernel(ordered: pl.DT_INT32, numbers: Numbers, out: pl.Tensor[[2, 16], pl.DT_FP32]):
        short = pl.const(0, pl.DT_INT16)
        message = pl.struct("Message", is_set=False, big=0, small=short, x=0.0, items=[0, 0])
        block = pl.get_block_idx() // pl.get_subblock_num()
        offset = 4 + 8 * block
        S, UNICAST = pl.PipeType.S, pl.CrossCoreSyncMode.UNICAST_BLOCK
        with pl.section_cube():
            pl.system.wait_cross_core(pipe=S, event_id=15, sync_mode=UNICAST)
            pl.ssbuf_load(message, offset)
            numbers[block, 0] = message.is_set
            numbers[block, 1] = message.big
            numbers[block, 2] = message.small
            numbers[block, 3] = message.items[1]
            out[block, 0] = message.x
        with pl.section_vector():
            if pl.get_subblock_idx() == 0:
                message.is_set = True
                message.big = -(2**40) - block
                message.small = -3
                message.x = 1.5 + block
                message.items[1] = 2**32 - 1
                if ordered == 0:
                    pl.system.set_cross_core(pipe=S, event_id=15)
                pl.ssbuf_store(struct_var=message, offset=offset)
                if ordered == 1:
                    pl.system.set_cross_core(pipe=S, event_id=15)
"""


def test_a_struct_reaches_the_cube_of_its_own_block_and_needs_the_flag_after_the_store():
    kernel = cell(MESSAGE)["kernel"]
    numbers = np.zeros((2, 8), np.int64)
    out = np.zeros((2, 16), np.float32)
    kernel[None, 2](1, numbers, out)
    assert numbers[:, :4].tolist() == [[1, -(2**40) - block, -3, 2**32 - 1] for block in range(2)]
    assert out[:, 0].tolist() == [1.5, 2.5]
    errors = [found for found in npujax.check(kernel[2], 0, numbers, out) if found.severity == "error"]
    assert errors and all("SSBUF" in found.message for found in errors)


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("pl.ssbuf_store(3, 0)", "type", "takes a pl.struct"),
        ("pl.ssbuf_store(message, 2)", "misaligned", "multiple of 4, not 2"),
        ("pl.ssbuf_load(message, -4)", "out-of-bounds", "at offset -4"),
        ("pl.ssbuf_load(message, 4084)", "out-of-bounds", "has 16 bytes"),
    ],
)
def test_a_struct_must_fit_at_a_whole_word(call, code, words):
    kernel = outer_kernel(f"message = pl.struct('Message', flag=True, count=0)\n{call}")
    found = refusal(kernel)
    assert found.code == code and words in found.message


def test_a_struct_beyond_the_usual_size_of_ssbuf_gets_a_warning():
    def warnings(offset):
        kernel = outer_kernel(f"pl.ssbuf_store(pl.struct('Message', count=0), {offset})")
        return [found.message for found in npujax.check(kernel)]

    assert warnings(248) == []
    assert warnings(252) == ["Message ends at byte 260 of SSBUF, which usually has 256"]
