"""Random register functions, with loops, branches and moving pointers, against a model of bytes."""

import contextlib
import os
from types import SimpleNamespace

import numpy as np
import pytest

from npujax.simt import selection
from tests.model import registers
from tests.vf.functions import bytes_of, numbers, run

ROWS = 32
CHANCE_OF_A_LOOP = (0.3, 0.1, 0)  # by depth
START = """
a = vf.load_align(x)
b = vf.load_align(x + 8 * {block})
c = vf.load_align(out)
m = vf.update_mask(40, dtype=U32)
p = x + 0
q = out + 0
"""
END = """
vf.store_align(out2, vf.bit_cast(a, dtype=U8), every)
vf.store_align(out2, vf.bit_cast(b, dtype=U8), every, 8 * {block})
vf.store_align(out2, vf.bit_cast(c, dtype=U8), m, 16 * {block})
"""
STATEMENTS = [
    "{d} = vf.load_align({tile}, {blocks} * {block})",
    "{d} = vf.load_align({tile}, {blocks} * {block}, dist=L.UNPK_B16)",
    "{d} = vf.load_align({tile}, {number} * {word}, dist=L.BRC_B32)",
    "{d} = vf.load_align({cursor}, {step} * {block}, post_update=True)",
    "{d} = vf.load_align({tile} + {number} * {block}, {mask}, data_copy_mode=BLOCKS, block_stride={step})",
    "{d} = vf.load({tile} + {number})",
    "vf.store_align({target}, {r}, {mask}, {blocks} * {block})",
    "vf.store_align({target}, {r}, {mask}, {blocks} * {block}, dist=S.PACK_B32)",
    "vf.store_align({target}, {r}, {mask}, {number} * {word}, dist=S.FIRST_ELEMENT_B32)",
    "vf.store_align(q, {r}, {mask}, {step} * {block}, post_update=True)",
    "vf.store_align({target} + {number} * {block}, {r}, {mask}, data_copy_mode=BLOCKS, block_stride={step})",
    "vf.store({target} + {number}, {r}, {number} % 9)",
    "{d} = vf.add({r}, {s}, {mask})",
    "{d} = vf.add({r}, {s}, every)",
    "{d} = vf.max({r}, {s}, {mask})",
    "{d} = vf.xor({r}, {s}, {mask})",
    "{d} = vf.select({r}, {s}, {mask})",
    "{d} = vf.full(vf.reduce_sum(vf.bit_cast({s}, dtype=U32), {mask}), every)",
    "a, b = vf.de_interleave({r}, {s})",
    "{d} = {s}",
    "m = vf.update_mask(30 + 7 * {number}, dtype={label})",
    "m = vf.gt({r}, {s}, {mask})",
    "p = {tile} + {number} * {block}",
]


def random_lines(rng, sizes, counters, count):
    """Statements that may use `counters`. `sizes` has the elements in a block and in a word."""

    def pick(*options):
        return options[rng.integers(len(options))]

    lines = []
    for _ in range(count):
        number = pick(*counters, *counters, "n", 3)
        if rng.random() < CHANCE_OF_A_LOOP[len(counters)]:
            counter = "ij"[len(counters)]
            lines.append(f"for {counter} in pl.range({pick('n', 'n', 4, 'n - 5', '1, n, 2')}):")
            lines += [f"    {line}" for line in random_lines(rng, sizes, [*counters, counter], 4)]
            continue
        statement = pick(*STATEMENTS).format(
            d=pick(*"abc"),
            r=f"vf.bit_cast({pick(*'abc')}, dtype={pick('U8', 'U16', 'U32', 'U32')})",
            s=pick(*"abc"),
            label=pick("U8", "U16", "U32"),
            mask=pick("m", "every", f"vf.update_mask(50 + 3 * {number}, dtype=U32)"),
            tile=pick("x", "x", "out", "p"),
            target=pick("out", "out", "x"),
            cursor=pick("p", "q"),
            number=number,
            blocks=f"({pick(1, 4, 8, 8)} * {number} + {pick(0, 0, 8)})",
            step=pick(1, 4, 8),
            **sizes,
        )
        if rng.random() < 0.15:
            lines += [f"if {pick(*counters, 'n')} % 2 == {pick(0, 1)}:", f"    {statement}"]
        else:
            lines.append(statement)
    return lines


def modelled(body, x, out, out2, n):
    """The two outputs, as Python computes them from the same text."""
    memories = {"x": bytes_of(x).copy(), "out": bytes_of(out).copy(), "out2": bytes_of(out2).copy()}
    names = {name: registers.Pointer(memory, x.itemsize) for name, memory in memories.items()}
    names |= {f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32)}
    names |= {
        "vf": registers.Vf(),
        "pl": SimpleNamespace(range=range),
        "every": np.ones(256, bool),
        "n": int(n),
    }
    dists = SimpleNamespace(
        **{name: name for name in ("UNPK_B16", "BRC_B32", "PACK_B32", "FIRST_ELEMENT_B32")}
    )
    exec(body, names | {"L": dists, "S": dists, "BLOCKS": True})
    return memories["out"], memories["out2"]


def random_case(seed):
    """A body that stays inside its tiles, its arguments, and its results."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(["uint8", "int16", "uint32", "float32"][seed % 4])
    sizes = {"block": 32 // dtype.itemsize, "word": 4 // dtype.itemsize}
    x, out, out2 = (numbers(dtype, rows, seed=seed + number) for number, rows in enumerate((ROWS, ROWS, 3)))
    arrays = {"x": x, "out": out, "out2": out2, "n": np.int32(5)}
    while True:
        lines = "\n".join(random_lines(rng, sizes, [], 7))
        body = START.format(**sizes) + lines + END.format(**sizes)
        if "for" in lines:
            with contextlib.suppress(IndexError):
                return body, arrays, modelled(body, **arrays)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "4"))))
@pytest.mark.parametrize("large", [0, 2**62], ids=["dense", "grid"])
def test_random_functions_give_the_bytes_of_the_model(seed, large, monkeypatch):
    monkeypatch.setattr(selection, "LARGE", large)
    body, arrays, expected = random_case(seed)
    for actual, wanted in zip(run(body, **arrays), expected, strict=True):
        np.testing.assert_array_equal(bytes_of(actual), wanted, err_msg=body)
