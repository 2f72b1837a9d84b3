"""Asks the vendor's compiler, where its wheel is installed."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

_WHEEL = importlib.util.find_spec("ascendnpuir")

needs_compiler = pytest.mark.skipif(_WHEEL is None, reason="ascendnpu-ir has no wheel for this platform")


def run(tool, text, *arguments):
    """Run `bishengir-<tool>` on MLIR text, and return the finished process."""
    program = Path(_WHEEL.origin).parent / "bin" / f"bishengir-{tool}"
    program.chmod(0o755)  # the wheel ships it without the executable bit
    return subprocess.run([program, "-", *arguments], input=text, capture_output=True, text=True, timeout=120)


def opt(text, *arguments):
    """The module after the given passes."""
    finished = run("opt", text, *arguments)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
