"""Checks and times one kernel. Times are in milliseconds."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

import npujax
from bench.kernels.case import Case, Outputs, Variant
from bench.kernels.checks import check_gradient, check_results
from bench.memory import peak_megabytes
from bench.timing import finished, median_milliseconds, steady_milliseconds

ODD_VALUES = 4  # NaNs, and as many subnormal numbers
HAS_PEER = jax.default_backend() == "cpu" and importlib.util.find_spec("warp") is not None


class Speed(NamedTuple):
    variant: Variant
    time: float
    over_warp: float | None
    first_call: float
    engine: str
    temporary_megabytes: float


class Costs(NamedTuple):
    """What the first variant costs in other uses."""

    launch: float  # in place on NumPy arrays, over the pure function plus one copy of its outputs
    nans: float | None  # over the plain run
    gradient: float | None  # over the plain run


class Runner:
    """A case, with its arguments as JAX holds them and the results that its script gives."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.expected = case.script(**case.arguments)
        self.on_device = {name: jnp.array(tensor) for name, tensor in case.tensors.items()}
        self.functions = {each: npujax.as_function(each.kernel, each.blocks) for each in case.variants}
        self.first = case.variants[0]
        jax.block_until_ready(self.on_device)

    def speeds(self) -> tuple[list[Speed], float | None]:
        """Return the figures of each variant, and Warp's time. All take turns in one timing."""
        variants = self.case.variants
        starts = [self._start(variant) for variant in variants]
        calls = [self._call(variant) for variant in variants]
        if HAS_PEER:
            from bench.kernels.peers import checked_launch

            *times, warp = steady_milliseconds(*calls, checked_launch(self.case, self.expected))
        else:
            times = steady_milliseconds(*calls)
            warp = None
        speeds = [
            Speed(variant, time, time / warp if warp else None, first_call, self._engine(variant), temporary)
            for variant, time, (first_call, temporary) in zip(variants, times, starts, strict=True)
        ]
        return speeds, warp

    def costs(self) -> Costs:
        plain = self._call(self.first)
        launch = self._launch_cost()
        if self.case.varied is None:
            return Costs(launch, None, None)
        nans = _ratio(self._call_with_nans(), plain)
        floats = {name: output for name, output in self.expected.items() if output.dtype.kind == "f"}
        gradient = _ratio(self._gradient_call(floats), plain) if floats else None
        return Costs(launch, nans, gradient)

    def peak(self) -> float:
        """Return the most that a variant raises memory, over the size of its inputs and outputs."""
        touched = sum(tensor.nbytes for tensor in (*self.case.tensors.values(), *self.expected.values()))
        return max(peak_megabytes(self._call(variant)) for variant in self.case.variants) * 1e6 / touched

    def _arguments(self, tensors: dict[str, Any]) -> list[Any]:
        return list((self.case.arguments | tensors).values())

    def _call(self, variant: Variant, **replaced: jax.Array) -> Callable[[], Any]:
        return finished(self.functions[variant], *self._arguments(self.on_device | replaced))

    def _start(self, variant: Variant) -> tuple[float, float]:
        """Check a variant. Return its first call's time, and the megabytes of XLA's temporary arrays."""
        backend = jax.extend.backend.get_backend()
        call = self._call(variant)
        earlier = backend.live_executables()
        (first_call,) = median_milliseconds(call, repeats=1)
        compiled = [each for each in backend.live_executables() if each not in earlier]
        sizes = [each.get_compiled_memory_stats().temp_size_in_bytes for each in compiled]
        check_results(f"{variant.spelling} on {variant.grid}", call(), self.expected, self.case.tolerance)
        return first_call, max(sizes, default=np.nan) / 1e6

    def _engine(self, variant: Variant) -> str:
        """Return the engine's name, with its reasons unless the dense engine runs the whole kernel."""
        (kernel,) = self.functions[variant].plan(*self.case.arguments.values()).to_dict()["kernels"]
        name = kernel["engine"]["name"]
        reasons = kernel["engine"]["reasons"]
        return "; ".join([name, *(reasons[1:] if name == "dense" else reasons)])

    def _launch_cost(self) -> float:
        tensors = {name: tensor.copy() for name, tensor in self.case.tensors.items()}
        copies = {name: output.copy() for name, output in self.expected.items()}
        plain = self._call(self.first)

        def launch() -> None:
            self.first.kernel[None, self.first.blocks](*self._arguments(tensors), check=False)

        def call_and_copy() -> None:
            for name, result in plain().items():
                np.copyto(copies[name], result)

        launch()
        written = {name: tensors[name] for name in self.expected}
        check_results(f"a launch of {self.first.spelling}", written, self.expected, self.case.tolerance)
        return _ratio(launch, call_and_copy)

    def _call_with_nans(self) -> Callable[[], Any]:
        case = self.case
        values = case.arguments[case.varied].copy()
        places = np.random.default_rng(1).integers(0, values.size, (2, ODD_VALUES))
        values.flat[places[0]] = np.nan
        values.flat[places[1]] = np.finfo(values.dtype).smallest_normal / 100
        call = self._call(self.first, **{case.varied: jnp.array(values)})
        expected = case.script(**case.arguments | {case.varied: values})
        check_results(f"{self.first.spelling} with NaNs", call(), expected, case.tolerance)
        return call

    def _gradient_call(self, floats: Outputs) -> Callable[[], Any]:
        varied = self.case.varied
        rng = np.random.default_rng(1)
        weights = {name: rng.random(each.shape).astype(each.dtype) for name, each in floats.items()}

        @jax.jit
        def gradient(tensors: dict[str, jax.Array], weights: dict[str, jax.Array]) -> jax.Array:
            def outputs(values: jax.Array) -> dict[str, jax.Array]:
                results = self.functions[self.first](*self._arguments(tensors | {varied: values}))
                return {name: results[name] for name in weights}

            _, pull_back = jax.vjp(outputs, tensors[varied])
            return pull_back(weights)[0]

        call = finished(gradient, self.on_device, jax.tree.map(jnp.array, weights))
        check_gradient(self.first.spelling, self.case, weights, call())
        return call


def _ratio(call: Callable[[], Any], base: Callable[[], Any]) -> float:
    time, base_time = steady_milliseconds(call, base)
    return time / base_time
