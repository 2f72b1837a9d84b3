"""PyPTO kernels beside NVIDIA Warp's CPU back end and NumPy: `python -m bench.kernels [SCALE] [NAME...]`.

npujax and Warp start from arrays that they already hold. npujax checks every index and returns new arrays;
Warp's release mode checks none and writes in place. Warp is left out where it is absent, or JAX has a GPU.
"""

import importlib.util
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from bench.kernel_cases import CASES, Case, tiny
from bench.memory import peak_megabytes
from bench.timing import median_milliseconds

ODD_VALUES = 4  # NaNs, and as many subnormals
TINY_CALLS = 200  # to a timing
IS_ON_CPU = jax.default_backend() == "cpu"


class Figures(NamedTuple):
    """Times are in milliseconds."""

    ours: float
    warp: float | None
    numpy: float
    launch: float  # on NumPy arrays
    first: float
    odd: float | None  # with NaNs and subnormals, over `ours`
    gradient: float | None  # over `ours`
    peak: float  # MB
    share: float  # of inputs plus outputs


def _waited(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(function(*arguments))


def _warp(name: str, case: Case, expected: np.ndarray) -> Callable[[], Any] | None:
    if not IS_ON_CPU or not importlib.util.find_spec("warp"):
        return None
    from bench.warp_kernels import launcher

    launch, result = launcher(name, case)
    launch()
    np.testing.assert_allclose(
        result.reshape(expected.shape), expected, 1e-5, 1e-2 * (name == "reduction") + 1e-5
    )
    return launch


def _variants(case: Case, function: Any, held: dict[str, jax.Array]) -> dict[str, Callable[[], Any]]:
    """The call on odd values, and the gradient; both checked."""
    if not (name := case.varied):
        return {}

    def result(varied: jax.Array, held: dict[str, jax.Array]) -> jax.Array:
        return function(*(held | {name: varied}).values(), *case.scalars)["out"]

    @jax.jit
    def gradient(held: dict[str, jax.Array], weights: jax.Array) -> jax.Array:
        ordered = {key: held[key] for key in case.tensors}
        return jax.vjp(lambda varied: result(varied, ordered), held[name])[1](weights)[0]

    # Each kernel is affine in that input, so a finite step tells the slope along it.
    values, rng = case.tensors[name], np.random.default_rng(1)
    usual, before, weights = values.copy(), case.script(), rng.random(held["out"].shape, np.float32)
    step = rng.random(values.shape, np.float32)
    values += step
    rise = np.vdot(np.float64(case.script() - before), weights)
    slopes = _waited(gradient, held, jnp.asarray(weights))
    np.testing.assert_allclose(np.vdot(np.asarray(slopes(), np.float64), step), rise, 1e-2)

    values[...] = usual
    values.flat[rng.choice(values.size, 2 * ODD_VALUES)] = [np.nan, 1e-40] * ODD_VALUES
    odd = _waited(result, jnp.array(values), held)
    np.testing.assert_array_equal(odd(), case.script())
    values[...] = usual
    return {"odd": odd, "gradient": slopes}


def measure(name: str, scale: int) -> Figures:
    case = CASES[name](np.random.default_rng(0), scale)
    function, expected = npujax.as_function(case.kernel, case.blocks), case.script()
    held = {key: jnp.array(tensor) for key, tensor in case.tensors.items()}
    own = {key: tensor.copy() for key, tensor in case.tensors.items()}
    ours = _waited(function, *jax.block_until_ready(list(held.values())), *case.scalars)

    def launch() -> None:
        case.kernel[None, case.blocks](*own.values(), *case.scalars)

    (first,) = median_milliseconds(ours, repeats=1)
    launch()
    for result in (ours()["out"], own["out"]):
        np.testing.assert_array_equal(result, expected)
    peak, repeats = peak_megabytes(ours), 21 if scale == 1 else 5
    touched = sum(tensor.nbytes for tensor in (*case.tensors.values(), *ours().values())) / 1e6
    warp = _warp(name, case, expected)
    time, *theirs = median_milliseconds(ours, *filter(None, [warp]), repeats=repeats)
    others = {"numpy": case.script, "launch": launch, **_variants(case, function, held)}
    times = {key: median_milliseconds(call, repeats=repeats // 3 + 2)[0] for key, call in others.items()}
    odd, gradient = (times[key] / time if key in times else None for key in ("odd", "gradient"))
    warp_time = theirs[0] if theirs else None
    return Figures(
        time, warp_time, times["numpy"], times["launch"], first, odd, gradient, peak, peak / touched
    )


def _usual_milliseconds(name: str) -> float:
    case = CASES[name](np.random.default_rng(0), 1)
    function = npujax.as_function(case.kernel, case.blocks)
    return median_milliseconds(_waited(function, *map(jnp.array, case.tensors.values()), *case.scalars))[0]


def report(names: list[str], scale: int) -> None:
    titles = (
        "npujax",
        "Warp",
        "ratio",
        "NumPy",
        "launch",
        "first",
        "NaNs",
        "grad",
        "peak MB",
        "of I/O",
        "growth",
    )
    print(f"\n{f'{scale}x, ms':<12}" + "".join(f"{title:>8}" for title in titles))
    found = {}
    for name in names:
        f = found[name] = measure(name, scale)
        ratio, growth = f.warp and f.ours / f.warp, f.ours / _usual_milliseconds(name) if scale > 1 else None
        row = (f.ours, f.warp, ratio, f.numpy, f.launch, f.first, f.odd, f.gradient, f.peak, f.share, growth)
        cells = ("-" if x is None else f"{x:.{2 if x < 10 else 1 if x < 100 else 0}f}" for x in row)
        print(f"{name:<12}" + "".join(f"{cell:>8}" for cell in cells), flush=True)
    if ratios := [f.ours / f.warp for f in found.values() if f.warp]:
        mean = statistics.geometric_mean(ratios)
        print(f"Of Warp's time: {mean:.2f} by geometric mean (target 1.5), and at most {max(ratios):.2f} (3)")
    if "affine" in found:
        x = jnp.array(CASES["affine"](np.random.default_rng(0), scale).tensors["x"])
        (copy,) = median_milliseconds(_waited(jax.jit(jnp.copy), x))
        print(f"affine has {copy / found['affine'].ours:.2f} of a copy's bandwidth (target on a GPU: 0.5)")


def report_tiny_call() -> None:
    x = jnp.arange(32, dtype=np.float32)
    calls = [
        _waited(npujax.as_function(tiny), x, x),
        _waited(jax.jit(lambda x, out: {"out": x * 2 + 1}), x, x),
    ]
    np.testing.assert_array_equal(*(call()["out"] for call in calls))
    times = median_milliseconds(*(lambda call=call: [call() for _ in range(TINY_CALLS)] for call in calls))
    ours, plain = (1000 * time / TINY_CALLS for time in times)
    print(
        f"\nA repeated tiny call: {ours:.0f} us, or {ours / plain:.1f} times jax.jit's {plain:.0f} (target 5)"
    )


def main(words: list[str]) -> None:
    scales, names = [int(word) for word in words if word.isdigit()], [w for w in words if not w.isdigit()]
    if unknown := set(names) - set(CASES):
        sys.exit(f"no kernel is called {min(unknown)}; there are {', '.join(CASES)}")
    print(f"On {jax.devices()[0].device_kind}. NaNs and grad are multiples of npujax's time (target 4).")
    print("At ten times the size, the targets are a growth of 12 and a peak of 3 times inputs plus outputs.")
    for scale in scales or [1]:
        report(names or list(CASES), scale)
    report_tiny_call()


if __name__ == "__main__":
    main(sys.argv[1:])
