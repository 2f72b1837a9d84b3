"""Calls, names, loops and branches of register functions, and what their reader refuses."""

import numpy as np
import pytest

import npujax
from tests.simt.build import cell, refusal
from tests.vf.functions import bytes_of, kernel_of, numbers, run

X = numbers(np.float32, 6)
N = np.int32(3)


def zeros(rows):
    return np.zeros((rows, 64), np.float32)


@pytest.mark.exhaustive
def test_loops_and_branches_carry_registers_masks_and_pointers(engine):
    body = """
        a = vf.load_align(x)
        b = vf.load_align(x, 64)
        m = vf.create_mask(pattern=pl.MaskPattern.ALLF)
        left = n
        for i in pl.range(n):
            a, b = b, vf.add(a, b, every)
            if i > 0:
                difference = vf.sub(vf.load_align(x, [i, 0]), earlier, every)
            earlier = vf.load_align(x, [i, 0])
            m = vf.update_mask(20 * i + 1, dtype=F16)
            left = left - 1
        vf.store_align(out, a, every, 64, post_update=True)
        vf.store_align(out, difference, every, 64, post_update=True)
        vf.store_align(out, earlier, m, 64, post_update=True)
        for i in pl.range(left):
            a = vf.neg(a, every)
        vf.store_align(out, a, every, 64, post_update=True)
        for i in pl.range(n):
            if i == 1:
                source = y + 64
            else:
                source = x + i * 64
            if i == 0:
                total = vf.load_align(source)
            else:
                total = vf.mul_add_dst(vf.load_align(source), vf.full(2.0), every)
        vf.store_align(out, total, every)
    """
    y = numbers(np.float32, 2, seed=1)
    third = X[1] + (X[0] + X[1])
    total = X[0] + 2 * y[1] + 2 * X[2]
    expected = [third, X[2] - X[1], np.where(np.arange(64) < 21, X[2], 0), third, total]
    np.testing.assert_array_equal(run(body, x=X, y=y, out=zeros(5), n=N), expected)


@pytest.mark.exhaustive
def test_a_label_may_change_in_a_loop_and_an_unset_register_is_nan(engine):
    body = """
        r = vf.load_align(x)
        for i in pl.range(n):
            r = vf.shift_right(vf.bit_cast(r, dtype=U32), 1, every)
        vf.store_align(out, vf.adds(r, 1, every), every)
        for i in pl.range(n - 3):
            never = vf.load_align(x)
        vf.store_align(out, never, every, 64)
        p = x
        q = out + 128
        for i in pl.range(n):
            p, q = q, p
        vf.store_align(p, vf.load_align(q), every)
    """
    out = run(body, x=X, out=zeros(3), n=N)
    np.testing.assert_array_equal(bytes_of(out[0]), bytes_of((X[0].view(np.uint32) >> 3) + 1))
    assert np.isnan(out[1]).all()
    np.testing.assert_array_equal(out[2], X[0])


def test_a_run_time_index_chooses_among_pointers_and_among_masks():
    body = """
        masks = (every, vf.update_mask(5))
        for i in pl.range(n):
            source = (x, x + 64, x + 192)[i]
            vf.store_align(out, vf.load_align(source), masks[i % 2], i * 64)
    """
    out = run(body, x=X, out=zeros(3), n=N)
    expected = X[[0, 1, 3]]
    expected[1, 5:] = 0
    np.testing.assert_array_equal(out, expected)


@pytest.mark.sampled(1)
def test_a_cursor_belongs_to_one_name_in_one_call(engine):
    before = """
        def doubled(r, mask):
            return pl.Vf.add(r, r, mask)

        @pl.vector_function
        def copy(source, target, rows: pl.DT_INT32 = 2):
            every = vf.create_mask()
            for row in pl.range(rows):
                vf.store_align(target, vf.load_align(source, 64, post_update=True), every, [row, 0])

        def from_python(*tiles):
            body(tiles[0], tiles[1], n=0)
    """
    body = """
        alias = x
        further = 64 + x
        r = vf.load_align(x, 2 * x.shape[1], post_update=True)
        copy(x, out)
        copy(x, target=out + 128, rows=1)
        vf.store_align(out, doubled(vf.load_align(alias), every), every, [3, 0])
        vf.store_align(out, vf.load_align(further, n), every, [4, 0])
    """
    out = run(body, before, "from_python(x[1:6, :], out)", x=X, out=zeros(5), n=N)
    np.testing.assert_array_equal(out, [X[3], X[4], X[3], 2 * X[1], X[2]])


@pytest.mark.exhaustive
def test_doubtful_code_runs_with_a_warning():
    body = """
        pair = (x, x)
        for i in pl.range(n):
            r = vf.load_align(pair[0], 64, post_update=True)
            merged = vf.move(r, vf.update_mask(64 - 20 * i))
            vf.store_align(out + 64, r, every, 64, post_update=True)
        vf.store_align(out, merged, every)
        vf.store_align(out[2:, 0:], vf.load_align(x[n:5, 8:]), every)
    """
    with pytest.warns(npujax.KernelWarning) as caught:
        out = run(body, x=X, out=zeros(3), n=N)
    messages = [str(each.message) for each in caught]
    for words in ("holds no register yet", "so nothing moves", "refuse a slice"):
        assert any(words in message for message in messages)
    merged = np.concatenate([X[2, :24], X[1, 24:44], X[0, 44:]])
    np.testing.assert_array_equal(out, [merged, X[2], X.ravel()[200:264]])


def test_a_call_is_one_instruction_that_locks_every_tile():
    before = "@pl.vector_function\ndef inner(t):\n    vf.store(t, vf.full(1.0))"
    kernel = kernel_of("inner(out)", before, unused=X, out=zeros(1))
    text = npujax.as_function(kernel).ir_text()
    assert text.count(" on V:") == 1
    assert "auto_lock V 0, 1\n" in text


def test_vf_is_an_ordinary_name_in_the_outer_kernel():
    kernel = kernel_of("vf.store(out, vf.full(1.0))", call="vf = out\nbody(vf)", out=zeros(1))
    assert "body on V" in npujax.as_function(kernel).ir_text()


GROUP = "pl.make_tile_group(type=pl.TileType([1, 64], F32), addrs=4096, mutex_ids=[8])"
SIMT = '@pl.vector_function(mode="simt")\ndef threads():\n    pass'


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("return", "syntax", "cannot contain `return`"),
        ("while n > 0:\n    pass", "syntax", "cannot contain `while`"),
        ("for i in pl.range(2):\n    break", "syntax", "cannot contain `break`"),
        ("with pl.section_vector():\n    pass", "syntax", "cannot contain `with`"),
        ("pl.exp(x, x)", "syntax", "cannot call pl.exp"),
        ("b = pl.get_block_idx()", "syntax", "cannot call pl.get_block_idx"),
        ("part = x[0:4:2, :]", "shape", "two axes, and no steps"),
        ("element = x[0, 0]", "syntax", "cannot read a single element"),
        ("pointer = (x, every, x)[n % 3]", "type", "do not agree"),
        ("for i in pl.range(n):\n    k = n / 2\n    if k:\n        pass", "syntax", "cannot divide"),
        ("half = n / 2", "syntax", "cannot divide scalars as floats"),
        ("threads()", "syntax", "cannot call the SIMT function"),
        ("body(x, n)", "syntax", "calls itself"),
        ("r = vf.load_aligned(x)", "syntax", "has no attribute load_aligned"),
        ("r = vf.load_align(n)", "type", "takes a tile, not i32"),
        ("r = vf.load_align(x, 0.5)", "type", "must be an integer"),
        ("r = vf.load_align(x, dist=S.NORM)", "type", "member of pl.LoadDist"),
        ("r = vf.load_align(x, post_update=n > 0)", "type", "compile-time constant"),
        ("r = vf.mem_bar()", "type", "returns nothing"),
        ("a, b = vf.load_align(x)", "type", "tuple of 2"),
        ("vf.store_align(x, vf.full(1.0), every, dist=S.INTLV)", "type", "two registers"),
        ("vf.store_align(x, vf.full(1.0), every, 0, offset=0)", "type", "by position and by keyword"),
        ("vf.store_align(x, every, dist=S.PACK4)", "type", "NORM or PACK"),
        ("a = vf.create_addr_reg(64)", "type", "of which there are 0"),
        ("a = vf.create_addr_reg(n, 64, step=1)", "type", "has no parameter step"),
        ("vf.store_unalign_post(x, every)", "type", "takes an unaligned register, not a mask"),
        ("for i in pl.range(2):\n    r = vf.add(r, r, every)", "syntax", "r is not defined"),
        ("r = every\nif n:\n    r = vf.full(1.0)\nvf.store(x, r)", "type", "a register and a mask"),
        ("for i in pl.range(n):\n    k = i\nr = vf.full(k)", "type", "nothing before the loop"),
    ],
)
def test_refusals_in_the_body(body, code, words):
    found = refusal(run, body, SIMT, x=X, n=N)
    assert found.code == code
    assert words in found.message


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (f"body({GROUP}, n)", "is a tile group"),
        ("body(x)", "missing a required argument"),
        ("body[32](x, n)", "without brackets"),
        ("r = pl.Vf.load_align(x)", "only be called inside a register function"),
    ],
)
def test_refusals_of_the_call(call, words):
    found = refusal(run, "pass", call=call, x=X, n=N)
    assert words in found.message


def test_a_call_needs_a_vector_section():
    text = "@pl.vector_function\ndef v():\n    pass\n@pl.jit\ndef kernel(n: pl.DT_INT32):\n    v()"
    assert "section_vector" in refusal(npujax.as_function(cell(text)["kernel"]), 1).message
