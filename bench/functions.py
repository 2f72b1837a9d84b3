"""Single functions beside plain `jax.jit` and NumPy: `python -m bench.functions [NAME...]`.

npujax is exact, and takes a library function through float64. Its peers work in the operands' own type.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import npujax
from bench.timing import finished, steady_milliseconds

ELEMENTS = 1 << 20  # with more, the times are mostly those of fresh pages


class Case(NamedTuple):
    function: Callable[..., Any]  # of NumPy or jax.numpy, and then the operands
    low: float = -6
    high: float = 6
    dtype: str = "float32"
    operands: int = 1


def _erf(on: Any, x: Any) -> Any:
    return scipy.special.erf(x) if on is np else jax.lax.erf(x)


def _named(name: str, low: float = -6, operands: int = 1) -> Case:
    return Case(lambda on, *arrays: getattr(on, name)(*arrays), low, operands=operands)


def _ten_ops(on: Any, a: Any, b: Any) -> Any:
    return (((a * b + a) / (b * b + a) + a) * a + b) / a + b


CASES = {
    **{name: _named(name) for name in ("exp", "exp2", "tanh", "sin", "cos", "rint", "floor")},
    **{name: _named(name, low=0.01) for name in ("log", "log2", "log1p", "sqrt")},
    **{name: _named(name, low=0.01, operands=2) for name in ("power", "divide", "maximum")},
    "erf": Case(_erf),
    "rsqrt": Case(lambda on, x: 1 / np.sqrt(x) if on is np else jax.lax.rsqrt(x), low=0.01),
    "cube": Case(lambda on, x: x**3.0),
    "gelu": Case(lambda on, x: 0.5 * x * (1 + _erf(on, x * 0.5**0.5))),
    "gelu_tanh": Case(lambda on, x: 0.5 * x * (1 + on.tanh(0.7978846 * (x + 0.044715 * x * x * x)))),
    "silu": Case(lambda on, x: x / (1 + on.exp(-x))),
    "ten_f16": Case(_ten_ops, low=0.5, dtype="float16", operands=2),
    "ten_bf16": Case(_ten_ops, low=0.5, dtype="bfloat16", operands=2),
    "to_int8": Case(lambda on, x: on.rint(x).astype("int8"), -100, 100),
    "to_int32": Case(lambda on, x: x.astype("int32"), -1e6, 1e6),
    "from_int32": Case(lambda on, x: x.astype("float32"), -1e9, 1e9, "int32"),
    "to_fp8": Case(lambda on, x: x.astype(jnp.float8_e4m3fn)),
    "floor_divide": Case(lambda on, x: x // 100, -1e6, 1e6, "int32"),
}


def measure(case: Case) -> list[float]:
    """Return the milliseconds of npujax, `jit` and NumPy, having checked npujax's result."""
    rng = np.random.default_rng(0)
    arrays = list(rng.uniform(case.low, case.high, (case.operands, ELEMENTS)).astype(jnp.dtype(case.dtype)))
    held = jax.device_put(arrays)
    in_jax = functools.partial(case.function, jnp)
    program = npujax.trace(in_jax, *(npujax.spec(ELEMENTS, dtype=case.dtype) for _ in arrays))
    in_numpy = functools.partial(case.function, np, *arrays)
    np.testing.assert_allclose(np.float32(program(*held)), np.float32(in_numpy()), rtol=1e-6, atol=1e-6)
    return steady_milliseconds(finished(program, *held), finished(jax.jit(in_jax), *held), in_numpy)


def main(*names: str) -> None:
    print(f"{'ms':<14}{'npujax':>8}{'jit':>8}{'NumPy':>8}  ours/jit  ours/NumPy")
    rows = []
    for name in names or CASES:
        ours, jitted, numpy = measure(CASES[name])
        rows.append((ours / jitted, ours / numpy))
        print(
            f"{name:<14}{ours:8.2f}{jitted:8.2f}{numpy:8.2f}{ours / jitted:10.1f}{ours / numpy:12.1f}",
            flush=True,
        )
    of_jit, of_numpy = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"geometric mean: {of_jit:.2f} times jit's time, {of_numpy:.2f} times NumPy's")


if __name__ == "__main__":
    main(*sys.argv[1:])
