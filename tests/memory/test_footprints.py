"""Footprints of random register functions, against a model that follows each lane forwards."""

import numpy as np
import pytest

import npujax
from npujax.kernel import ir
from npujax.kernel.footprints.slicing import slice_of
from npujax.kernel.footprints.summary import footprint_of
from npujax.memory.events import SyncKind
from tests.simt.build import floats, outer_kernel

LANES = 64
NAMES = "abc"
NOTHING = frozenset()
FIRST_LINE = 4  # of the statements in the source


def random_statement(rng):
    """Return a kind, the names of a target and two sources, a count of lanes, and an offset."""
    kinds = [
        "load",
        "load",
        "broadcast",
        "add",
        "merge",
        "select",
        "split",
        "reduce",
        "store",
        "store",
        "barrier",
    ]
    names = map(str, rng.choice(list(NAMES), 3))
    return str(rng.choice(kinds)), *names, int(rng.integers(1, LANES + 1)), 8 * int(rng.integers(12))


def text_of(statement, i):
    kind, target, first, second, count, offset = statement
    mask = f"vf.update_mask({count} - {i})"
    place = f"tile + ({offset} + 8 * {i})"
    return {
        "load": f"{target} = vf.load_align({place})",
        "broadcast": f"{target} = vf.load_align({place}, dist=pl.LoadDist.BRC_B32)",
        "add": f"{target} = vf.add({first}, {second}, {mask})",
        "merge": f"{target} = vf.add({first}, {second}, {mask}, mode=pl.MergeMode.MERGING)",
        "select": f"{target} = vf.select({first}, {second}, {mask})",
        "split": f"unused, {target} = vf.de_interleave({first}, {second})",
        "reduce": f"{target} = vf.reduce_sum({first}, {mask})",
        "store": f"vf.store_align({place}, {first}, {mask})",
        "barrier": f"vf.mem_bar(mode=pl.MemBarMode.{'VST_VLD' if count % 2 else 'VST_VST'})",
    }[kind]


def modelled(run):
    """Return the elements read before any store, those written, and the lines that lack a `VST_VLD`.

    Each lane holds the loaded elements that it stems from. Such a source says whether the call had stored the
    element, and by which line if no barrier has come since.
    """
    registers = {name: [NOTHING] * LANES for name in NAMES}
    written = set()
    pending = {}
    used = set()
    for line, i, (kind, target, first, second, count, offset) in run:
        a, b, old = registers[first], registers[second], registers[target]
        active = range(count - i)
        start = offset + 8 * i
        if kind in ("load", "broadcast"):
            registers[target] = []
            for lane in range(LANES):
                element = start + (lane if kind == "load" else 0)
                store_line, name = pending.get(element, (None, target))
                hazard = None if name == target else (store_line, line)
                registers[target].append(frozenset({(element, element in written, hazard)}))
        elif kind in ("add", "merge"):
            rest = old if kind == "merge" else [NOTHING] * LANES
            registers[target] = [a[n] | b[n] if n in active else rest[n] for n in range(LANES)]
        elif kind == "select":
            registers[target] = [a[n] if n in active else b[n] for n in range(LANES)]
        elif kind == "split":
            registers[target] = (a + b)[1::2]
        elif kind == "reduce":
            registers[target] = [NOTHING.union(*(a[n] for n in active))] + [NOTHING] * (LANES - 1)
        elif kind == "store":
            for lane in active:
                used |= a[lane]
                written.add(start + lane)
                pending[start + lane] = (line, first)
        elif count % 2:
            pending = {}
    read = {element for element, was_stored, _ in used if not was_stored}
    return read, written, {hazard for _, _, hazard in used if hazard}


def footprint(lines):
    function = "@pl.vector_function\ndef function(tile):\n    "
    function += "; ".join(f"{name} = vf.full(0.0)" for name in NAMES)
    function += "".join(f"\n    {line}" for line in lines)
    body = "function(pl.make_tile(pl.TileType([1, 256], pl.DT_FP32), addr=0))"
    kernel = outer_kernel(body, function, x=floats(1))
    statements = npujax.as_function(kernel, 1).bind((floats(1),), {}).analysis.statements
    (call,) = (each for each in statements if isinstance(each, ir.Instruction))
    assert not slice_of(call).inputs
    assert not slice_of(call).observed
    return footprint_of(call, b"", ())


def elements(found, kind):
    parts = (part for part in found.parts if part.kind == kind)
    ranges = (each for part in parts for each in zip(part.starts // 4, part.stops // 4, strict=True))
    return {element for start, stop in ranges for element in range(start, stop)}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(5))
def test_footprints_equal_those_of_a_model(seed):
    rng = np.random.default_rng(seed)
    programs_with_hazards = 0
    for _ in range(25):
        before, inside, after = ([random_statement(rng) for _ in range(count)] for count in (3, 6, 3))
        after.append(("store", "a", "a", "a", LANES, 192))
        trips = min(int(rng.integers(4)), *(count + 1 for *_, count, _ in inside))
        lines = [text_of(each, 0) for each in before]
        lines += [f"for i in pl.range(0, {trips}):", *(f"    {text_of(each, 'i')}" for each in inside)]
        lines += [text_of(each, 0) for each in after]
        run = [(line, 0, each) for line, each in enumerate(before, FIRST_LINE)]
        run += [(line, i, each) for i in range(trips) for line, each in enumerate(inside, FIRST_LINE + 4)]
        run += [(line, 0, each) for line, each in enumerate(after, FIRST_LINE + 10)]

        found = footprint(lines)
        to_loads = (each for each in found.hazards if each.missing is SyncKind.STORE_TO_LOAD)
        hazards = {(each.store.line, each.later.line) for each in to_loads}
        assert (elements(found, "read"), elements(found, "write"), hazards) == modelled(run), "\n".join(lines)
        programs_with_hazards += bool(hazards)
    assert 0 < programs_with_hazards < 25
