"""The IR builder, with what PyPTO's rules need to know while a kernel is read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from npujax.diagnostics import Diagnostic, Error, Location, Subcode, error, warning
from npujax.kernel import builder, ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import BOOL, DType
from npujax.options import Options, past_limit, too_deep
from npujax.pypto.source import Source
from npujax.targets import Pipe


class Builder(builder.Builder):
    def __init__(self, at: Location, auto_mutex: bool = False, limits: Options | None = None) -> None:
        super().__init__(at)
        self.auto_mutex = auto_mutex
        self._limits, self._ops, self._depth = limits or Options(), 0, 0
        self.source_of = functools.cache(Source)  # finding a function's source takes a walk of its file
        self.prologue: list[ir.Statement] = []
        self.read_only: set[str] = set()  # the lists of a tiling struct
        self.auto_ranges: list[tuple[int, int]] = []
        self.tiles: list[ir.Allocation] = []
        self.warnings: list[Diagnostic] = []
        self.threads: tuple[int, ...] | None = None  # the block's extents, inside SIMT code
        # Arithmetic on 8- and 16-bit integers is done in i32. This has that i32 for each such result.
        self.unwrapped: dict[ir.Value, ir.Value] = {}
        self.in_vector_section = False
        self.target_name = "tile"  # what the statement being read assigns to

    def refuse(self, code: str, message: str, **details: Any) -> Error:
        return error(code, message, self.at, **details)

    def warn(self, code: str, message: str) -> None:
        self.warnings.append(warning(code, message, self.at))

    def count(self, ops: int) -> None:
        """Those of a loop's earlier readings stay counted, as they multiply in a nest of loops."""
        self._ops += ops
        if self._ops > self._limits.max_ops:
            what = "with its calls inlined, the kernel has more ops"
            raise past_limit("max_ops", self._limits, what, self.at)

    def emit(self, kind: type[ir.Statement], *fields: Any) -> None:
        self.count(1)
        super().emit(kind, *fields)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Around the body of a function, a branch or a loop."""
        self._depth += 1
        if self._depth > self._limits.max_nesting:
            raise too_deep("calls, branches and loops", self._limits, self.at)
        yield
        self._depth -= 1

    def state(self, value: ir.Value) -> ir.Var:
        """A variable that outlives the loops around this statement, as its tile or struct may."""
        result = ir.Var(value.dtype)
        self.prologue.append(ir.Let(self.at, result, ir.Const(0, value.dtype)))
        self.emit(ir.Assign, result, value)
        return result

    @contextlib.contextmanager
    def holding(self, pipe: Pipe, ids: tuple[ir.Value, ...]) -> Iterator[None]:
        """Auto Mutex, around one operation."""
        is_guarded = bool(ids) and self.auto_mutex
        if is_guarded:
            self.emit(ir.Sync, SyncKind.AUTO_LOCK, (pipe,), ids)
        yield
        if is_guarded:
            self.emit(ir.Sync, SyncKind.AUTO_UNLOCK, (pipe,), ids)

    def convert(self, value: ir.Value, dtype: DType) -> ir.Value:
        if value.dtype != dtype and value in self.unwrapped:
            return self.convert(self.unwrapped[value], dtype)
        return super().convert(value, dtype)

    def require(
        self,
        conditions: list[ir.Value],
        code: str,
        message: str,
        values: tuple[ir.Value, ...] = (),
        help: str | None = None,
        index_rank: int = 0,
        subcode: Subcode | None = None,
    ) -> None:
        """Fault unless all conditions hold: now if constants settle it, otherwise when the kernel runs."""
        if FALSE in conditions:
            known = [value.value if isinstance(value, ir.Const) else "_" for value in values]
            index = tuple(known[:index_rank]) if index_rank and "_" not in known else None
            raise self.refuse(code, message.format(*known), help=help, index=index, subcode=subcode)
        if unsettled := [condition for condition in conditions if condition != TRUE]:
            combined = unsettled[0]
            for condition in unsettled[1:]:
                combined = self.apply("and", combined, condition)
            self.emit(ir.Require, combined, code, message, values, help, index_rank, subcode)

    def check_only_if(self, condition: ir.Value, first: int) -> None:
        """Move the run-time checks among the statements from number `first` on under a condition."""
        recent = self.statements[first:]
        checks = tuple(statement for statement in recent if isinstance(statement, ir.Require))
        self.statements[first:] = [statement for statement in recent if statement not in checks]
        if checks:
            self.emit(ir.If, condition, checks)

    def within(self, value: ir.Value, low: int, high: int) -> list[ir.Value]:
        """The conditions for an integer to lie in low..high."""
        if isinstance(value, ir.Const):
            return [ir.Const(low <= value.value <= high, BOOL)]
        least, greatest = value.dtype.limits
        if low > high:
            return [FALSE]
        limits = [("ge", low)] * (low > least) + [("le", high)] * (high < greatest)
        return [self.test(op, value, limit) for op, limit in limits]
