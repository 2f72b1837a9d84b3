"""The flags that `pipeline=` puts around shared groups, the slots that it needs, and its rules."""

import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, refusal

# For each tile x of 32 rows: y = x @ w + 1, and out = y @ w + y.
KERNEL = """
Rows = pl.Tensor[[160, 16], pl.DT_FP32]
Memory = pl.MemorySpace
HALF = pl.TileType([16, 16], pl.DT_FP32)
WHOLE = pl.TileType([32, 16], pl.DT_FP32, Memory.Mat)

def group(memory, rows, address, mutex, layout=None):
    kind = pl.TileType([rows, 16], pl.DT_FP32, memory, layout=layout)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex]).current()

def multiply(target, source, t):
    pl.move(t.left, source)
    pl.matmul(t.acc, t.left, t.right)
    pl.move(target, t.acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)

@pl.pipeline.stage
def first(i, x, products, t):
    pl.load(t.x, x, [32 * i, 0])
    multiply(products.next(), t.x, t)

@pl.pipeline.stage
def second(products, kept, ys, t):
    y = kept.next()
    pl.add(y, products.next(), 1.0)
    pl.move(t.strips, y)
    pl.insert(ys.next(), t.strips, [16 * pl.get_subblock_idx(), 0])

@pl.pipeline.stage
def third(ys, results, t):
    multiply(results.next(), ys.next(), t)

@pl.pipeline.stage
def fourth(i, results, kept, out):
    result = results.next()
    pl.add(result, result, kept.current())
    pl.store(out, result, [32 * i + 16 * pl.get_subblock_idx(), 0])

@pl.jit(pipeline=pl.pipeline.PipelineConfig(preload=2))
def kernel(x: Rows, w: pl.Tensor[[16, 16], pl.DT_FP32], out: Rows):
    products = pl.make_tile_group(type=HALF, addrs=0, mutex_ids=[0, 1], fwd_ids=[0, 1], bwd_ids=[2, 3])
    ys = pl.make_tile_group(type=WHOLE, addrs=0, mutex_ids=[2, 3], fwd_ids=[4, 5], bwd_ids=[6, 7])
    results = pl.make_tile_group(type=HALF, addrs=4096, mutex_ids=[4, 5], fwd_ids=[8], bwd_ids=[9])
    kept = pl.make_tile_group(type=HALF, addrs=8192, mutex_ids=[20, 21, 22])
    t = pl.make_tuple(
        x=group(Memory.Mat, 32, 8192, 10),
        w=group(Memory.Mat, 16, 16384, 11),
        left=group(Memory.Left, 32, 0, 12),
        right=group(Memory.Right, 16, 0, 13),
        acc=group(Memory.Acc, 32, 0, 14),
        strips=group(Memory.Vec, 16, 16384, 15, pl.NZ),
    )
    with pl.section_cube():
        pl.load(t.w, w, [0, 0])
        pl.move(t.right, t.w)
    for i in pl.range(5):
        with pl.section_cube():
            first(i, x, products, t)
        with pl.section_vector():
            second(products, kept, ys, t)
        with pl.section_cube():
            third(ys, results, t)
        with pl.section_vector():
            fourth(i, results, kept, out)
"""
LOOP = KERNEL[KERNEL.index("    for i in") :]
THIRD = "        with pl.section_cube():\n            third(ys, results, t)\n"
LAST = "            fourth(i, results, kept, out)\n"

_rng = np.random.default_rng(0)
X = _rng.integers(-4, 5, (160, 16)).astype(np.float32)
W = _rng.integers(-4, 5, (16, 16)).astype(np.float32)
Y = X @ W + 1
ARGUMENTS = (X, W, np.zeros_like(X))


def edited(*changes):
    text = KERNEL
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return cell(text)["kernel"]


def outcome(*changes):
    kernel = edited(*changes)
    out = np.asarray(npujax.as_function(kernel)(*ARGUMENTS)["out"])
    return SimpleNamespace(out=out, findings=npujax.check(kernel, *ARGUMENTS))


def indented(text):
    return textwrap.indent(text, "    ")


SHARING_SLOTS = [
    (
        "addrs=4096, mutex_ids=[4, 5], fwd_ids=[8], bwd_ids=[9]",
        "addrs=0, mutex_ids=[0, 1], fwd_ids=[8], bwd_ids=[9, 10]",
    ),
    ("mutex_ids=[2, 3], fwd_ids=[4, 5], bwd_ids=[6, 7]", "mutex_ids=[2, 3, 4], fwd_ids=[4], bwd_ids=[6]"),
]
NESTED = "    for j in pl.range(2, 5, 2):\n" + indented(LOOP.replace("(5)", "(j, min(j + 2, 5))"))
VARIANTS = {
    "as written": [],
    "serial": [("preload=2", "preload=0"), ("[20, 21, 22]", "[20]")],
    "two loops, one nested": [(LOOP, LOOP.replace("range(5)", "range(2)") + NESTED)],
    "two groups in the same slots": SHARING_SLOTS,
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.exhaustive
def test_the_inserted_flags_give_the_serial_answer_and_check_clean(name):
    got = outcome(*VARIANTS[name])
    np.testing.assert_array_equal(got.out, Y @ W + Y)
    assert [found for found in got.findings if found.code != "tile-overlap"] == []


@pytest.mark.exhaustive
def test_too_few_slots_give_the_chips_answer_and_a_finding():
    got = outcome(("[20, 21, 22]", "[20, 21]"))
    overwritten = np.concatenate([Y[64:], Y[96:]])  # tile i + 2, where there is one
    np.testing.assert_array_equal(got.out, Y @ W + overwritten)
    (found,) = got.findings
    assert found.code == "too-few-slots"
    assert (
        "kept[0]" in found.message
        and "for iteration 0" in found.message
        and "for iteration 2" in found.message
    )
    assert "give kept at least 3 slots" in found.help


@pytest.mark.parametrize(
    "change",
    [
        (", bwd_ids=[2, 3]", ""),
        ("pipeline=pl.pipeline.PipelineConfig(preload=2)", ""),
    ],
    ids=["no backward ids", "no pipeline"],
)
@pytest.mark.exhaustive
def test_what_has_no_flags_races(change):
    found = npujax.check(edited(change), *ARGUMENTS)
    assert "missing-sync" in {each.code for each in found if each.severity == "error"}


SIMT = '@pl.vector_function(mode="simt", max_threads=32)\ndef threads():\n    pass\n\n@pl.jit'
MAKE_RESULTS = KERNEL[KERNEL.index("    results = ") : KERNEL.index("    kept = ")]
BROKEN = {
    "must be a pl.range": [("for i in pl.range(5):", "i = 0\n    while x[0, 0] > 9:")],
    "is called outside any section": [
        (THIRD, "        idle()\n"),
        ("@pl.jit", "@pl.pipeline.stage\ndef idle():\n    pass\n\n@pl.jit"),
    ],
    "both run in a vector section": [(THIRD, "")],
    "is the only stage": [
        (
            LOOP,
            LOOP[: LOOP.index("        with pl.section_vector")]
            + "    with pl.section_vector():\n        pass\n",
        )
    ],
    "are in different loops": [
        (
            "        with pl.section_vector():\n" + LAST,
            "        for j in pl.range(2):\n            with pl.section_vector():\n    " + LAST,
        ),
        (THIRD, ""),
        ("second(products, kept, ys, t)\n        ", "pass\n        "),
    ],
    "only a constant condition may guard": [(THIRD, "        if i > 0:\n" + indented(THIRD))],
    "belongs to no stage": [(LAST, LAST + "            pl.expands(kept.current(), 0.0)\n")],
    "a `return` in a loop": [("range(5):\n", "range(5):\n        if i == 3:\n            return\n")],
    "returns a value": [("ys.next(), t)\n", "ys.next(), t)\n    return 1\n")],
    "calls another stage, multiply": [("def multiply", "@pl.pipeline.stage\ndef multiply")],
    "launches SIMT code": [
        ("@pl.jit", SIMT),
        ("    y = kept.next()\n", "    y = kept.next()\n    threads[32]()\n"),
    ],
    "preload has 2 entries": [("preload=2", "preload=[2, 1]")],
    "shares an outer loop": [(LOOP, "    for j in pl.range(2):\n" + indented(LOOP + LOOP))],
    "written by one stage and read by the next": [(LAST, LAST.replace("kept", "products"))],
    "is made inside a loop": [(MAKE_RESULTS, ""), ("range(5):\n", "range(5):\n" + indented(MAKE_RESULTS))],
    "has 3 ids, but its depth is 2": [("fwd_ids=[8]", "fwd_ids=[8, 10, 11]")],
    "second fills ys 3 iterations ahead of third": [("preload=2", "preload=3")],
    "would set flag 0 for both products and results": [("fwd_ids=[8]", "fwd_ids=[0]")],
    "flag 9 is set by hand": [
        (LAST, LAST + "            pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=9)\n")
    ],
    "need the same depth and mutex_ids": [("addrs=4096", "addrs=0")],
}


@pytest.mark.parametrize("words", BROKEN)
def test_each_broken_rule_is_refused_by_name(words):
    found = refusal(edited(*BROKEN[words]), *ARGUMENTS)
    assert found.code == "pipeline" and words in found.message


def test_a_flag_id_must_exist():
    found = refusal(edited(("fwd_ids=[8]", "fwd_ids=[16]")), *ARGUMENTS)
    assert found.code == "out-of-bounds" and "fwd_ids of results" in found.message


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("need 2 slots in results", [("mutex_ids=[4, 5]", "mutex_ids=[4]")]),
        (
            "no struct array",
            [
                ("second(products, kept, ys, t):", "second(products, kept, ys, t, _):"),
                ("ys, t)\n        w", "ys, t, pl.struct_array(2, 'S', n=0))\n        w"),
            ],
        ),
    ],
)
def test_what_only_newer_releases_refuse_gets_a_warning(words, changes):
    (found,) = npujax.as_function(edited(*changes)).describe(()).analysis.module.warnings
    assert (found.code, found.severity) == ("pipeline", "warning") and words in found.message


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: pl.pipeline.PipelineConfig(preload=-1),
        lambda: pl.pipeline.PipelineConfig(preload=[1, 2.0]),
        lambda: pl.pipeline.stage(3),
        lambda: pl.jit(pipeline=True),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(mistake):
    assert refusal(mistake).code == "usage"
