"""What `plan` returns, for a graph or a kernel, and its text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from npujax.diagnostics import Diagnostic

_BAR_WIDTH = 32


class Plan:
    """The kernels of a program in execution order, each with its tiling and its UB map."""

    def __init__(self, facts: Callable[[], dict[str, Any]], findings: Callable[[], list[Diagnostic]]) -> None:
        self._facts = facts
        self._findings = findings

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """The errors and warnings that are known without running."""
        return self._findings()

    def facts(self) -> dict[str, Any]:
        """`to_dict` without the diagnostics, which take longer: they plan the compiled form too."""
        return self._facts()

    def to_dict(self) -> dict[str, Any]:
        """What `npujax plan --json` prints."""
        return self._facts() | {"diagnostics": [finding.to_dict() for finding in self.diagnostics]}

    def __str__(self) -> str:
        facts = self._facts()
        heading = f"{facts['entry']} on {facts['target']}, in {facts['mode']} mode"
        return "\n\n".join([heading, *("\n".join(_kernel_lines(kernel)) for kernel in facts["kernels"])])


def _kernel_lines(kernel: Mapping[str, Any]) -> Iterator[str]:
    yield f"kernel {kernel['name']}" + (f": {kernel['kind']}" if kernel.get("kind") else "")
    ops = ", ".join(name + f" x{count}" * (count > 1) for name, count in dict(kernel["ops"]).items())
    tiling = ", ".join(f"{name} {value}" for name, value in (kernel["tiling"] or {}).items())
    alignments = [
        f"{kind} of axis {axis} to {unit}"
        for kind in ("stride", "size")
        for axis, unit in kernel.get(f"{kind}_alignments", {}).items()
    ]
    sections = {
        "note": [kernel.get("note")],
        "ops": [ops],
        "anchor": ["x".join(map(str, kernel.get("anchor", ())))],
        "buffers": [kernel.get("buffer_count")],
        "aligned": [", ".join(alignments)],
        "tiling": [tiling, *kernel.get("expressions", ())],
        "schedule": kernel.get("schedule", ()),
        "loops": kernel.get("loops", ()),
        "UB": _ub_lines(kernel["ub"]),
    }
    for title, lines in sections.items():
        for number, line in enumerate(filter(None, lines)):
            yield f"  {'' if number else title:<9}{line}"


def _ub_lines(ub: Mapping[str, Any]) -> Iterator[str]:
    if not ub["buffers"]:
        return
    yield f"peak {ub['peak']:,} of {ub['capacity']:,} bytes"
    yield f"{'':{_BAR_WIDTH + 2}} {'offset':>9} {'padded':>9} {'logical':>9}  buffer"
    scale = _BAR_WIDTH / max(ub["peak"], ub["capacity"])
    for buffer in ub["buffers"]:
        start = min(int(buffer["offset"] * scale), _BAR_WIDTH - 1)
        bar = " " * start + "#" * min(max(round(buffer["padded_bytes"] * scale), 1), _BAR_WIDTH - start)
        numbers = " ".join(f"{buffer[name]:>9,}" for name in ("offset", "padded_bytes", "logical_bytes"))
        shape = "x".join(map(str, (*buffer["shape"], buffer["dtype"])))
        reused = f", then {', '.join(buffer['reused_by'])}" if buffer.get("reused_by") else ""
        yield f"|{bar:<{_BAR_WIDTH}}| {numbers}  {buffer['name']}: {shape}{reused}"
