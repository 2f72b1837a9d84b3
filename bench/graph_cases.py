"""The benchmark's graphs. Each is written once, over the few functions that every peer has."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import npujax

WIDTH = 2048
DTYPES = ("float32", "bfloat16")


class Library(NamedTuple):
    cast: Callable[[Any, str], Any]
    exp: Callable[[Any], Any]
    sqrt: Callable[[Any], Any]
    row_max: Callable[[Any], Any]
    transposed: Callable[[Any], Any]


def library(module: Any, *, wide: bool = False) -> Library:
    """For NumPy or jax.numpy. With `wide`, exp goes through float64, as it does in npujax."""

    def cast(x: Any, dtype: str) -> Any:
        return x if x.dtype == jnp.dtype(dtype) else x.astype(jnp.dtype(dtype))

    exp = (lambda x: cast(module.exp(cast(x, "float64")), "float32")) if wide else module.exp
    return Library(cast, exp, module.sqrt, lambda x: x.max(1), lambda x: x.T.copy() if module is np else x.T)


def torch_library(torch: Any) -> Library:
    return Library(
        lambda x, dtype: x.to(getattr(torch, dtype)),
        torch.exp,
        torch.sqrt,
        lambda x: x.amax(1),
        lambda x: x.T.contiguous(),
    )


def layer_norm(on: Library, x: Any, gamma: Any, beta: Any) -> Any:
    centred = x - (x.sum(1) / WIDTH)[:, None]
    return centred / on.sqrt((centred * centred).sum(1) / WIDTH + 1e-5)[:, None] * gamma + beta


def rms_norm(on: Library, x: Any, gamma: Any) -> Any:
    return x * (1 / on.sqrt((x * x).sum(1) / WIDTH + 1e-5))[:, None] * gamma


def softmax(on: Library, x: Any) -> Any:
    exp = on.exp(x - on.row_max(x)[:, None])
    return exp / exp.sum(1)[:, None]


def swiglu(on: Library, x: Any, y: Any) -> Any:
    return x / (1 + on.exp(-x)) * y


def chain(on: Library, a: Any, b: Any, c: Any) -> Any:
    """Ten ops."""
    return (((a * b + c) / (b * b + 1.5) - a) * c + b) / 3 - c


def split_sum(on: Library, x: Any) -> Any:
    return (x * x).sum(1)


def column_sum(on: Library, x: Any) -> Any:
    return (x * x).sum(0)


def transpose(on: Library, x: Any) -> Any:
    return on.transposed(x)


class Case(NamedTuple):
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]

    @property
    def name(self) -> str:
        return self.function.__name__

    def inputs(self, dtype: str) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in self.shapes]

    def mlir(self, dtype: str) -> str:
        specs = (npujax.spec(*shape, dtype=dtype) for shape in self.shapes)
        return npujax.trace(self.typed(library(jnp), dtype), *specs).to_mlir()

    def check(self, ours: Any, expected: np.ndarray) -> None:
        """Sums differ from NumPy's in their order, and exp at near-ties; the tests hold them to the bit."""
        may_differ = self.function not in (chain, transpose)
        tolerance = 0 if not may_differ else 2e-5 if expected.dtype == np.float32 else 2**-7
        np.testing.assert_allclose(np.float32(ours), np.float32(expected), rtol=tolerance, atol=tolerance)

    def typed(self, on: Library, dtype: str) -> Callable[..., Any]:
        """As kernels do, bfloat16 is computed in float32 and only moved as it is."""
        work = dtype if self.function is transpose else "float32"
        return lambda *arrays: on.cast(self.function(on, *(on.cast(x, work) for x in arrays)), dtype)


def cases(scale: int = 1, names: Sequence[str] = ()) -> list[Case]:
    """Each has 4M elements, times `scale`. No `names` means all."""
    matrix, row = (WIDTH * scale, WIDTH), (WIDTH,)
    every = [
        Case(layer_norm, [matrix, row, row]),
        Case(rms_norm, [matrix, row]),
        Case(softmax, [matrix]),
        Case(swiglu, [matrix] * 2),
        Case(chain, [(WIDTH * WIDTH * scale,)] * 3),
        Case(split_sum, [(8, WIDTH * WIDTH * scale // 8)]),
        Case(column_sum, [matrix]),
        Case(transpose, [matrix]),
    ]
    return [case for case in every if not names or case.name in names]
