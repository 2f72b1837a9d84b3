"""Short ways to write a program around a few ops, and to run it under JAX's transforms."""

import functools
import string

import jax
import numpy as np

import npujax
from npujax.graph.mlir.reader import read_module
from npujax.graph.ops import OPS
from tests import corpus, vendor
from tests.graph.equality import reads_back
from tests.support import assert_same_bits

HAS_COMPILER = not vendor.needs_compiler.args[0]

_ELEMENTS = {"bool": "i1", "bfloat16": "bf16", "float8_e4m3fn": "f8E4M3FN", "float8_e5m2": "f8E5M2"}


def type_of(array):
    """A Python int is an index, and a NumPy scalar a scalar."""
    if isinstance(array, int):
        return "index"
    element = _ELEMENTS.get(array.dtype.name, array.dtype.name.replace("float", "f").replace("int", "i"))
    if isinstance(array, np.generic):
        return element
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>"


def module_text(ops, arguments, results, types=None):
    """Arguments are %a, %b, ..., of types $a, $b, ...; results are %r, %s, ..., of types $r, $s, ...."""
    given = dict(zip("abcdefg", map(type_of, arguments), strict=False))
    returned = dict(zip("rstuvw", map(type_of, results), strict=False))
    header = ", ".join(f"%{name}: ${name}" for name in given)
    names, kinds = (", ".join(sigil + name for name in returned) for sigil in "%$")
    text = f"func.func @f({header}) -> ({kinds}) {{\n{ops}\nreturn {names} : {kinds}\n}}"
    return string.Template(text).substitute(given | returned | (types or {}))


def program_for(ops, arguments, results, types=None, vendor_reads=True, **options):
    """Every program that a test writes also has to survive printing."""
    text = module_text(ops, arguments, results, types)
    assert reads_back(read_module(text, "test.mlir"))
    program = npujax.parse(text, **options)
    if HAS_COMPILER and vendor_reads:
        vendor.opt(program.to_mlir())
    return program


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def expect(ops, arguments, *results, **keywords):
    program = program_for(ops, arguments, results, **keywords)
    for actual, expected in zip(as_tuple(program(*arguments)), results, strict=True):
        assert_same_bits(actual, expected)
    return program


def assert_transforms_hold(program, reference, x, *others):
    """Batch and differentiate by the first argument, as a 32-bit caller. `reference` is plain JAX."""

    def first(x):
        return as_tuple(program(x, *others))[0]

    batch = np.stack([x, np.flip(x)])
    assert_same_bits(jax.jit(jax.vmap(first))(batch), np.stack([first(member) for member in batch]))
    assert_gradients_hold(program, reference, x, *others)


def assert_gradients_hold(program, reference, x, *others):
    def first(x):
        return as_tuple(program(x, *others))[0].astype(np.float32)

    def slope(function):
        def weighted(x):
            y = function(x)
            return (y * np.arange(1, y.size + 1, dtype=np.float32).reshape(y.shape)).sum()

        return jax.grad(weighted)

    batch = np.stack([x, np.flip(x)])
    expected = jax.jit(jax.vmap(slope(lambda x: reference(x, *others))))(batch)
    np.testing.assert_allclose(jax.jit(jax.vmap(slope(first)))(batch), expected, rtol=2e-5, atol=1e-4)


@functools.cache
def one_module_for_each_op():
    """The shortest module of the corpus that has it."""
    entries = {
        path: case["entries"][0] for name in corpus.FOLDERS for path, case in corpus.cases(name).items()
    }
    texts = sorted(
        ((path.read_text(encoding="utf-8"), entry) for path, entry in entries.items()), key=_length
    )
    found = (next((pair for pair in texts if op in pair[0] and "f128" not in pair[0]), None) for op in OPS)
    return list(dict.fromkeys(filter(None, found)))


def _length(pair):
    return len(pair[0]), pair


def refusal(call, *arguments, **keywords):
    """The one diagnostic with which a call is refused."""
    try:
        call(*arguments, **keywords)
    except npujax.Error as problem:
        (found,) = problem.diagnostics
        return found
    raise AssertionError("the call was not refused")
