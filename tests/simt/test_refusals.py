"""What upstream refuses at compile time is refused here, at its line. The line at fault ends in `#!`."""

import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, floats, ints, outer_kernel, refusal, run

ARRAYS = {"x": floats(4, 8), "m": ints(8), "h": np.zeros(8, np.float16), "n": np.int32(1)}


def simt(signature, body, options=""):
    return f'@pl.vector_function(mode="simt"{options})\ndef {signature}:\n    {body}\n'


def entry(signature, body="pass", threads=8):
    return simt(signature, body, f", max_threads={threads}")


def assert_refused(found, code, words):
    assert (found.code, found.source.endswith("#!")) == (code, True), str(found)
    assert words in str(found)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("x[0] = 1 #!", "shape", "2 axes"),
        ("m[-1] = 1 #!", "out-of-bounds", "m[-1]"),
        ("x[t, 8] = 1 #!", "out-of-bounds", "x[_, 8]"),
        ("m[1.0] = 1 #!", "type", "must be an integer"),
        ("m[t > 0] = 1 #!", "type", "not bool"),
        ("m[0:2] = 1 #!", "unsupported", "slices"),
        ("m[0] = x #!", "type", "not a tensor"),
        ("m[0] = t // 0 #!", "divide-by-zero", "constant zero"),
        ("m[0] = 2**64 - 1 #!", "type", "64 bits"),
        ("x[0, 0] = 2**-10 #!", "type", "negative power"),
        ("m[0] = x[0, 0] & 1 #!", "type", "bitwise"),
        ("m[0] = simt.thread_idx().w #!", "type", "no attribute w"),
        ("m[0] = simt.thread_id().x #!", "syntax", "did you mean thread_idx"),
        ("m[0] = missing #!", "syntax", "not defined"),
        ("m[0] = (1, 2.0)[t] #!", "type", "one type"),
        ("m[0] = [k for k in (1, 2) if k][0] #!", "syntax", "comprehension"),
        ("try: #!\n    pass\nfinally:\n    pass", "syntax", "try"),
        ("for k in range(3): #!\n    pass", "unsupported", "use pl.range"),
        ("for k in (1, 2): #!\n    pass", "syntax", "pl.range"),
        ("for k in pl.range(3, 0, 0): #!\n    pass", "type", "must be positive"),
        ("for k in pl.range(2.0): #!\n    pass", "type", "integer"),
        ("c = n\nfor k in pl.range(3): #!\n    c = c + 1", "type", "enters the loop as i32, but becomes i64"),
        ("c = 0\nwhile c < 3: #!\n    c += 0.5", "type", "becomes f32"),
        ("for k in pl.range(3):\n    c = k\nm[0] = c #!", "type", "c cannot be used here"),
        ("if t:\n    c = 1\nm[0] = c #!", "type", "only one arm"),
        ("c = 1\nif t:\n    c = 1.0\nm[0] = c #!", "type", "f32 and i64"),
        ("return 1 #!", "type", "cannot return a value"),
        ("pl.load(m, x, [0, 0]) #!", "syntax", "inside a SIMT function"),
        ("pl.system.bar_all() #!", "syntax", "inside a SIMT function"),
        ("m[0] = pl.get_block_idx() #!", "syntax", "inside a SIMT function"),
        ("m[0] = min(t, 1) #!", "syntax", "use pl.simt.min"),
        ("simt.max(*t) #!", "type", "unpacks"),
        ("simt.max(h[0], x[0, 0]) #!", "type", "must be f16, but is f32"),
        ("simt.sqrt(t) #!", "type", "not i64"),
        ("simt.cast(t, pl.DT_INT32, mode=1) #!", "type", "RoundMode"),
        ("simt.bitcast(n, pl.DT_UINT32) #!", "type", "does not read i32 as u32"),
        ("simt.bitcast(h[0], pl.DT_INT32) #!", "type", "does not read f16 as i32"),
        ("simt.erf(h[0]) #!", "type", "takes f32, not f16"),
        ("simt.rint(h[0], dtype=pl.DT_INT64) #!", "type", "only f32 to i64"),
        ("simt.ldexp(x[0, 0], t) #!", "type", "exponent takes i32, not i64"),
        ("simt.sad(n, n, n) #!", "type", "addend of pl.simt.sad must be u32"),
        ("simt.jn(20000, x[0, 0]) #!", "limit", "is 20000"),
        ("simt.this_grid().sync() #!", "unsupported", 'pl.jit(mode="simt")'),
        ("simt.this_thread_block().shfl(n, 0) #!", "type", "no attribute shfl"),
        ("simt.coalesced_threads().mask #!", "type", "no attribute mask"),
        ("simt.tiled_partition(simt.this_thread_block(), 12) #!", "out-of-bounds", "width is 12"),
        ("simt.tiled_partition(simt.this_grid(), 4) #!", "type", "not a grid"),
        ("simt.binary_partition(simt.this_thread_block(), n) #!", "type", "not a thread block"),
        ("c = m[0]\nsimt.atomic_add(c, 1) #!", "type", "subscript"),
        ("simt.atomic_add(m[0], t) #!", "type", "must be i32, but is i64"),
        ("simt.atomic_add(m[0], 0.5) #!", "type", "cannot hold"),
        ("simt.atomic_inc(m[0], 1) #!", "type", "u32, u64"),
        ("c = simt.atomic_add(h[0], 1.0) #!", "type", "returns nothing"),
        ("c = simt.syncthreads() #!", "type", "returns nothing"),
        ("simt.warp_shfl(n, 0, width=3) #!", "out-of-bounds", "width is 3"),
        ("simt.warp_shfl_up(n, n) #!", "type", "must be u32"),
    ],
)
def test_inside_simt_code(body, code, words):
    assert_refused(refusal(run, body, **ARRAYS), code, words)


@pytest.mark.parametrize(
    ("before", "body", "code", "words"),
    [
        (entry("f()"), "f() #!", "syntax", "is an entry"),
        (entry("f()"), "f[9]() #!", "launch", "max_threads of 8"),
        (entry("f()"), "f[1, 1, 1, 1]() #!", "launch", "one to three"),
        (entry("f()"), "f[0]() #!", "launch", "positive"),
        (entry("f()"), "f[n]() #!", "type", "compile-time"),
        (entry("f()", threads=2049), "f[1]() #!", "launch", "1..2048"),
        (entry("f()", threads=True), "f[1]() #!", "launch", "1..2048"),
        (entry("f(a)"), "f[1]() #!", "type", "missing"),
        (entry("f(a)"), "f[1]((1, 2)) #!", "type", "must be a scalar"),
        (entry("f(a: pl.DT_INT32)"), "f[1](1.0) #!", "type", "annotated i32"),
        (entry("f(a: pl.Tensor[[8], pl.DT_FP32])"), "f[1](m) #!", "type", "tensor of f32"),
        (entry("f(a: pl.Tensor[[9], pl.DT_INT32])"), "f[1](m) #!", "shape", "[9]"),
        (entry("f(a=1)").replace("):", "): #!"), "f[1]()", "syntax", "required positional"),
        (entry("g()") + entry("f()", "g[1]() #!"), "f[1]()", "syntax", "outer kernel"),
        (simt("g()", "pass"), "g[1]() #!", "syntax", "cannot be launched"),
        (simt("g()", "pass"), "g() #!", "syntax", "only SIMT code"),
        (simt("g()", "g() #!") + entry("f()", "g()"), "f[1]()", "syntax", "recursive"),
        (simt("g(a)", "return a #!") + entry("f(a)", "g(a)"), "f[1](m)", "type", "not a tensor"),
        (
            simt("g(a)", "if a:\n        return 1\n    return 1.0 #!") + entry("f(a)", "g(a)"),
            "f[1](n)",
            "type",
            "another path",
        ),
        ("@pl.vector_function\ndef v():\n    pass", "v[1]() #!", "syntax", "register function"),
        ("", "simt.thread_idx() #!", "syntax", "only be called inside"),
        ("", "pl.gemm(x, x, x) #!", "unsupported", "pl.gemm"),
        ("", "pl.make_tile(pl.TileType([1, 7], pl.DT_FP32), addr=0) #!", "misaligned", "28 bytes"),
        ("", "pl.make_tile(pl.TileType([1, 8], pl.DT_FP32), addr=n) #!", "type", "compile-time"),
        (
            "",
            "pl.make_tile(pl.TileType([1, 8], pl.DT_FP32, pl.MemorySpace.DDR), addr=0) #!",
            "type",
            "on-chip",
        ),
        ("", "pl.make_tensor(m, [3, 3]) #!", "out-of-bounds", "36 bytes"),
        ("", "pl.system.mutex_lock(pipe=pl.PipeType.V, mutex_id=32) #!", "out-of-bounds", "0..31"),
    ],
)
def test_in_the_outer_kernel(before, body, code, words):
    assert_refused(refusal(outer_kernel(body, before, **ARRAYS), *ARRAYS.values()), code, words)


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("@pl.jit\ndef k(x): #!\n    pass", "type", "annotate x"),
        ("@pl.jit\ndef k(x: X):\n    f[1](x) #!", "syntax", "section_vector"),
        ('@pl.jit(arch="a3")\ndef k(x: X): #!\n    pass', "unsupported", "a3"),
        ('@pl.jit(mode="aicpu_kernel")\ndef k(x: X): #!\n    pass', "unsupported", "aicpu_kernel"),
        ("@pl.jit\ndef k(x: pl.Tensor[[8], pl.DT_INT32, pl.ZN]): #!\n    pass", "unsupported", "ZN"),
        ("@pl.jit\ndef k(x: pl.Tensor[[8], pl.DT_INT4]): #!\n    pass", "type", "must be uint8"),
        (
            "@pl.jit\ndef k(x: pl.Ptr[pl.DT_INT32]):\n    with pl.section_vector():\n        f[1](x) #!",
            "type",
            "pointer",
        ),
        (
            "@pl.jit\ndef k(x: pl.Tensor[[pl.DYNAMIC], pl.DT_INT32]):\n"
            "    with pl.section_vector():\n        f[1](x) #!",
            "shape",
            "DYNAMIC",
        ),
    ],
)
def test_in_a_definition(text, code, words):
    kernel = cell(entry("f(x)") + text, X=pl.Tensor[[8], pl.DT_INT32])["k"]
    assert_refused(refusal(lambda: kernel[1](ints(8))), code, words)


def test_a_function_without_source_says_so():
    names = {"pl": pl}
    exec("@pl.jit\ndef k():\n    pass", names)
    with pytest.raises(npujax.Error, match="source of k cannot be found"):
        names["k"][1]()
