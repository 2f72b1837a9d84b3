"""The switch between the two engines, and XLA's optimiser, which only the tests of bits need."""

import pytest

from npujax.simt import selection
from npujax.simt.declined import Declined
from tests.simt.build import shrink_cache

# These test messages, control flow and arguments. Their kernels are tiny, so nearly all their time is
# compilation. The others keep the optimiser, since it is what could change a float's bits.
UNOPTIMISED = """
    capture check debugging_hints default_check documented_forms faults front_end functions groups host
    host_launches large_tensors launches long_kernels outer probes progress refusals selection views
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    if request.path.stem.removeprefix("test_") in UNOPTIMISED:
        request.getfixturevalue("unoptimised")


@pytest.fixture
def programs(monkeypatch):
    """Treats every launch as large, with a tiny cache. The list gets each dense program, or else None."""
    made = []
    choose = selection.choose

    def recording(*arguments):
        chosen = choose(*arguments)
        made.append(None if isinstance(chosen, Declined) else chosen)
        return chosen

    monkeypatch.setattr(selection, "LARGE", 0)
    shrink_cache(monkeypatch, lanes=32)
    monkeypatch.setattr(selection, "choose", recording)
    return made


@pytest.fixture(params=["grid", "dense"])
def engine(request, monkeypatch):
    """Runs a test on each engine. The dense one must take every launch."""
    if request.param == "grid":
        monkeypatch.setattr(selection, "LARGE", 2**62)
        yield request.param
        return
    made = request.getfixturevalue("programs")
    yield request.param
    assert made and all(program and not program.fallbacks for program in made)
