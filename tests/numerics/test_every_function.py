"""Every elementwise function, in every type, on each pair of edge values and on random bits."""

import numpy as np
import pytest

import npujax
from tests.model.graph import evaluate
from tests.model.graph.numbers import DTYPES
from tests.numerics.kernels import many_results_kernel
from tests.support import any_bits, assert_same_bits, ordinary, special_values

FLOAT_FUNCTIONS = {
    "linalg.unary": "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf",
    "linalg.binary": "add sub mul div max_signed min_signed powf",
    "hfusion.unary": "relu rec sin cos atan tan log2 log10 log1p exp2 expm1 ilogb"
    " asin acos asinh acosh atanh sinh lgamma",
    "hfusion.binary": "minf maxf mod ldexp minnumf maxnumf atan2",
    "hfusion.compare": "veq vne vle vlt vge vgt",
}
INTEGER_FUNCTIONS = {
    "linalg.binary": "add sub mul div div_unsigned max_signed min_signed max_unsigned min_unsigned",
    "hfusion.unary": "relu vnot absi",
    "hfusion.binary": "vor vand vxor mod modui shli shrsi shrui ceildivsi ceildivui floordivsi",
    "hfusion.compare": "veq vne vle vlt vge vgt vule vult vuge vugt",
}


def operands(dtype):
    rng, edges = np.random.default_rng(0), np.array(special_values(dtype), dtype)
    return [
        np.concatenate([grid.ravel(), any_bits(rng, [1500], dtype), ordinary(rng, [1500], dtype)])
        for grid in np.meshgrid(edges, edges)
    ]


def ops_of(functions, element):
    for family, names in functions.items():
        dialect, kind = family.split(".")
        for name in names.split():
            if kind == "compare":
                yield f"hfusion.compare {{compare_fn = #hfusion.compare_fn<{name}>}}", ["%a", "%b"], "i1"
            else:
                head = f"{dialect}.elemwise_{kind} {{fun = #{family}_fn<{name}>}}"
                yield head, ["%a", "%b"] if kind == "binary" else ["%a"], element


@pytest.mark.parametrize("element", ["f32", "f16", "bf16", "i8", "i64"])
@pytest.mark.sampled(2)
def test_each_function_gives_the_models_bits(element):
    a, b = operands(DTYPES[element])
    if element.startswith("i"):
        b[b == 0] = 1
    ops = list(ops_of(INTEGER_FUNCTIONS if element.startswith("i") else FLOAT_FUNCTIONS, element))
    text = many_results_kernel(len(a), {"%a": element, "%b": element}, ops)
    failures = []
    for (head, _, _), got, want in zip(ops, npujax.parse(text)(a, b), evaluate(text, a, b), strict=True):
        try:
            assert_same_bits(got, want)
        except AssertionError as error:
            failures.append(f"{head}: {error}")
    assert not failures, "\n".join(failures)
