"""Cores that take turns inside random loops and branches, against the same program in plain Python.

At each *turn* the Cube core hands a number to the vector cores, and each hands one back. So the program has
one legal order, however its sections are arranged.
"""

import random
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from tests.simt.build import cell

BLOCKS = 3

HEAD = f"""
S = pl.PipeType.S

def ask(cells, block, x, flag):
    cells[block, 0] = (cells[block, 0] * 3 + x) % 1009
    pl.system.set_cross_core(pipe=S, event_id=flag)
    pl.system.wait_cross_core(pipe=S, event_id=2)
    cells[block, 0] += cells[block, 1] * cells[block, 2]

def answer(cells, block, x, flag):
    own = 1 + pl.get_subblock_idx()
    if own == 1:  # so that the two vector cores wait at different lines
        pl.system.wait_cross_core(pipe=S, event_id=flag)
    else:
        for step in pl.range(2):
            if step == x % 2:
                pl.system.wait_cross_core(pipe=S, event_id=flag)
    cells[block, own] = (cells[block, own] * own + cells[block, 0] + x) % 101
    pl.system.set_cross_core(pipe=S, event_id=2)

def turn(cells, block, x, flag):
    with pl.section_vector():
        answer(cells, block, x, flag)
    with pl.section_cube():
        ask(cells, block, x, flag)

@pl.jit
def kernel(cells: pl.Tensor[[{BLOCKS}, 3], pl.DT_INT64]):
    block = pl.get_block_idx() // pl.get_subblock_num()
    state = pl.struct("State", count=2)
    x = block + 1
"""


def serial_turn(cells, block, x, _):
    cube = (cells[block, 0] * 3 + x) % 1009
    cells[block, 1:] = (cells[block, 1:] * [1, 2] + cube + x) % 101
    cells[block, 0] = cube + cells[block, 1] * cells[block, 2]


def indented(text):
    return textwrap.indent(text, "    ")


def random_body(rng, depth, in_loop=False):
    """Return statements that change `x` and `state.count`, and take turns."""
    lines = []
    for _ in range(2):
        choices = ["for", "for", "while", "if"] if depth else []
        kind = rng.choice([*choices, "scalar", *(["jump"] if in_loop else [])])
        condition = f"(x + block) % {rng.randint(2, 4)} == 0"
        name = f"i{depth}"
        if kind == "scalar":
            lines += [f"x = (x * 5 + {rng.randrange(7)}) % 23", "state.count = x % 4"]
        elif kind == "jump":
            lines.append(f"if {condition}: {rng.choice(['break', 'continue', 'continue', 'return'])}")
        elif kind == "if":
            lines += [f"if {condition}:", indented(random_body(rng, depth - 1, in_loop))]
            lines += ["else:", "    x += 1"]
        else:
            bounds = rng.choice(["3", "state.count", "x % 3, 4", "state.count, x % 7, 2", "block + 1"])
            heads = {
                "for": [f"for {name} in pl.range({bounds}):"],
                "while": [f"{name} = 0", f"while {name} < 1 + block:", f"    {name} += 1"],
            }
            lines += [*heads[kind], f"    x += {name}", indented(random_body(rng, depth - 1, in_loop=True))]
    lines.insert(rng.choice([0, len(lines)]), "turn(cells, block, x, x % 2)")
    return "\n".join(lines)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(4))
def test_cores_take_turns_as_a_serial_program_does(seed):
    rng = random.Random(seed)
    body = random_body(rng, depth=2)
    sections = [
        f"with pl.section_{kind}():\n{indented(body.replace('turn(', f'{call}('))}\n"
        for kind, call in (("vector", "answer"), ("cube", "ask"))
    ]
    kernel = cell(HEAD + indented("".join(sections) if seed % 2 else body))["kernel"]
    serial = cell(
        f"def serial(cells, block, state, x):\n{indented(body)}",
        pl=SimpleNamespace(range=range),
        turn=serial_turn,
    )["serial"]

    cells = np.arange(3 * BLOCKS).reshape(BLOCKS, 3)
    expected = cells.copy()
    for block in range(BLOCKS):
        serial(expected, block, SimpleNamespace(count=2), block + 1)
    kernel[None, BLOCKS](cells, check=False)
    np.testing.assert_array_equal(cells, expected)
