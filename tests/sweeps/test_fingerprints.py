"""A change of the user's code, or of what it leads to, is seen; and the same code looks the same."""

import functools
import importlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from npujax.sweeps.fingerprints import fingerprint
from tests.sweeps import kernels


def typed(text):
    exec(text, names := {})
    return names["f"]


def closed_over(value):
    return lambda x: x * value


PROGRAMS = {
    "constant": "def f(x): return x + N",
    "helper": "EPS = N\ndef g(x): return x + EPS\ndef f(x): return g(f(x))",
    "default": "def f(x, *, by=[N]): return x * by[0]",
    "list": "BY = [1, [N]]\ndef f(x): return x * BY[1][0]",
    "set": "BY = {'a', 'b', N}\ndef f(x): return x in BY",
    "dict of functions": "BY = {'a': lambda x: x * N}\ndef f(x): return BY['a'](x)",
    "cycle": "BY = [N]\nBY.append(BY)\ndef f(x): return x * BY[0]",
    "class attribute": "class A: by = N\nclass B(A): pass\ndef f(x): return x * B.by",
    "property": "class A:\n @property\n def by(self): return N\na = A()\ndef f(x): return x * a.by",
    "slots": "import dataclasses as d\nA = d.make_dataclass('A', ['by'], slots=True)\nf = A(N)",
    "enum": "import enum\nclass A(enum.Enum): BY = N\ndef f(x): return x * A.BY.value",
    "namespace": "from types import SimpleNamespace as S\ns = S(by=N)\ndef f(x): return x * s.by",
    "method": "class A:\n def f(self, x): return x * self.by\na = A()\na.by = N\nf = a.f",
    "beside a lock": "import threading\nclass A: pass\nf = A()\nf.lock, f.by = threading.Lock(), N",
    "function attribute": "def f(x): return x * f.by\nf.by = N",
    "cached": "import functools\n@functools.cache\ndef g(): return N\ndef f(x): return x * g()",
    "jitted": "import jax\nf = jax.jit(lambda x: x * N)",
    "vectorised": "import numpy as np\nf = np.vectorize(lambda x: x * N)",
    "long array": "import numpy as np\nw = np.zeros(5000)\nw[2500] = N\ndef f(x): return x * w",
    "jax array": "import jax\nw = jax.device_put(N)\ndef f(x): return x * w",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_change_of_a_value_is_seen(name):
    def version(number):
        return fingerprint(typed(re.sub(r"\bN\b", number, PROGRAMS[name])))

    assert version("2.0") == version("2.0") != version("3.0")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: functools.partial(kernels.add, out=n),
        lambda n: closed_over(np.full(3, n)),
        lambda n: closed_over(closed_over(n)),
    ],
)
def test_a_change_of_a_closure_is_seen(make):
    assert fingerprint(make(2.0)) == fingerprint(make(2.0)) != fingerprint(make(3.0))


def test_a_cache_that_holds_results_differs_from_an_empty_one():
    function = typed(PROGRAMS["cached"].replace("N", "2"))
    empty = fingerprint(function)
    function(1)
    assert fingerprint(function) != empty


def test_a_change_of_a_torch_modules_weights_is_seen():
    torch = pytest.importorskip("torch")

    def version(number):
        layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
        torch.nn.init.constant_(layer.weight, number)
        return fingerprint(torch.no_grad()(closed_over(layer)))

    assert version(2.0) == version(2.0) != version(3.0)


@pytest.mark.parametrize(
    ("body", "edited"),
    [
        ("import sw_first", "sw_first.py"),
        ("import sw_first", "sw_second.py"),
        ("from sw_package import inner", "sw_package/inner.py"),
        ("import sw_package.inner", "sw_package/__init__.py"),
        ("import sw_package.inner", "sw_package/relative.py"),
        ("__import__('sw_second')", "sw_second.py"),
        ("open('weights.txt')", "weights.txt"),
    ],
)
def test_an_edit_of_a_file_that_is_only_reached_in_a_call_is_seen(tmp_path, body, edited):
    (tmp_path / "sw_package").mkdir()
    texts = {
        "main.py": f"def f(x):\n    {body}\n",
        "sw_first.py": "def g():\n    import sw_second, sw_first, numpy\n",
        "sw_package/inner.py": "from .relative import BY\n",
    }
    others = ("sw_second.py", "sw_package/__init__.py", "sw_package/relative.py", "weights.txt", "unused.py")
    for name, text in (texts | dict.fromkeys(others, "BY = 2\n")).items():
        (tmp_path / name).write_text(text)
    function = runpy.run_path(str(tmp_path / "main.py"))["f"]
    before = fingerprint(function)
    (tmp_path / "unused.py").write_text("BY = 3\n")
    assert fingerprint(function) == before
    (tmp_path / edited).write_text("BY = 3\n")
    assert fingerprint(function) != before


def test_a_setting_of_a_module_or_of_the_environment_is_seen(tmp_path, monkeypatch):
    (tmp_path / "sw_settings.py").write_text("BY = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("sw_settings")
    del sys.modules["sw_settings"]

    def function(x):
        return x * settings.BY * float(os.environ.get("SW_BY", 1))

    first = fingerprint(function)
    settings.BY = 3
    second = fingerprint(function)
    monkeypatch.setenv("SW_BY", "2")
    assert len({first, second, fingerprint(function)}) == 3


@pytest.mark.exhaustive
def test_another_process_agrees():
    script = """
import npujax
from npujax.sweeps.fingerprints import fingerprint, program_digest
from npujax.sweeps.kinds import batcher_of
from tests.sweeps import kernels
WORDS = {"a", "b", "c", "d"}
program = batcher_of(kernels.scatter).analysis([(8,)] * 3).module
print(fingerprint(kernels.scatter, kernels.add_and_die, lambda x: x in WORDS), program_digest(program))
"""
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(printed) == 1
