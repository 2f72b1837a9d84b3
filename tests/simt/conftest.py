"""These kernels are tiny, and nearly all of their time is compilation."""

import jax
import pytest

from npujax.runtime.kernels import executables as kernel_executables

# XLA's optimiser is what could change a float's bits, so the tests of rounding keep it.
ABOUT_ROUNDING = ("test_scalars", "test_random_programs", "test_atomics")


@pytest.fixture(autouse=True)
def quick_compilation(request):
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in ABOUT_ROUNDING)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def plans(monkeypatch):
    """Treats every launch as large, with a tiny cache. The list gets each plan, or else None."""
    made, plan = [], kernel_executables.plan

    def recording(*arguments):
        made.append(plan(*arguments))
        return made[-1]

    monkeypatch.setattr(kernel_executables, "LARGE", 0)
    monkeypatch.setattr(kernel_executables, "CACHED_LANES", 32)
    monkeypatch.setattr(kernel_executables, "scatters_in_order", lambda: True)  # the same plans on a GPU
    monkeypatch.setattr(kernel_executables, "plan", recording)
    return made


@pytest.fixture(params=["grid", "dense"])
def engine(request):
    """Runs a test on each engine. On the dense one, every launch must get a plan."""
    made = request.getfixturevalue("plans") if request.param == "dense" else None
    yield request.param
    assert made is None or (made and all(made))
