"""The IR builder, with what PyPTO's rules need to know while a kernel is read."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from npujax.diagnostics import Diagnostic, Error, Location, Severity, Subcode, diagnostic, error, warning
from npujax.kernel import builder, ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import BOOL, DType
from npujax.options import Options, past_limit, too_deep
from npujax.pypto.pipeline.marks import SharedGroup
from npujax.pypto.source import Source
from npujax.pypto.vf.reach import Reach
from npujax.targets import ONE_VECTOR_CORE, CoreKind, Pipe, Space

UNNAMED = "tile"  # what messages call a tile that is assigned to no name


class Builder(builder.Builder):
    """Collects the program of one kind of core. All its readers and handlers share one builder."""

    def __init__(
        self,
        at: Location,
        auto_mutex: bool = False,
        limits: Options | None = None,
        core: CoreKind = CoreKind.VECTOR,
        cores: tuple[CoreKind, ...] = ONE_VECTOR_CORE,
        reach: Reach = Reach.TILE,
    ) -> None:
        super().__init__(at)
        self.reach = reach
        self.core = core  # the kind whose program this is
        self.cores = cores  # those of one block
        self.auto_mutex = auto_mutex
        self._limits = limits or Options()
        self._op_count = 0
        self._depth = 0
        self.source_of = functools.cache(Source)  # finding a function's source takes a walk of its file
        self.prologue: list[ir.Statement] = []  # defines the variables of `persistent_copy`
        self._special_registers: dict[str, ir.Var] = {}
        self.read_only: set[str] = set()  # the names of the list fields of a tiling struct
        self.auto_ranges: list[tuple[Space, int, int]] = []  # the bytes of each tile with mutex_ids="auto"
        self.tiles: list[ir.Allocation] = []
        self.earlier_tiles: Sequence[ir.Allocation] = ()  # those in the program of the other kind of core
        self.shared_groups: list[SharedGroup] = []
        self.warnings: list[Diagnostic] = []
        self.threads: tuple[int, ...] | None = None  # the block's extents, inside SIMT code
        self.grid: tuple[int, int] | None = None  # the grid's y and z, if the host launches the threads
        # Arithmetic on 8- and 16-bit integers is done in i32. This maps each narrow result to that i32.
        self.wide_results: dict[ir.Value, ir.Value] = {}
        self.section: CoreKind | None = None  # the kind of the section that is open
        self.sections_met: set[CoreKind] = set()  # skipped ones too
        self.target_name = UNNAMED  # what the statement being read assigns to

    @property
    def in_simt(self) -> bool:
        """Whether a SIMT function is being read, and not the outer kernel."""
        return self.threads is not None

    def refuse(self, code: str, message: str, **details: Any) -> Error:
        """Return an error at the current line, for the caller to raise."""
        return error(code, message, self.at, **details)

    def warn(self, code: str, message: str) -> None:
        self.warnings.append(warning(code, message, self.at))

    def bind(
        self, name: str, signature: inspect.Signature, arguments: list[Any], keywords: dict[str, Any]
    ) -> inspect.BoundArguments:
        """Match the arguments of a call of `name` to its parameters, or refuse the call."""
        try:
            return signature.bind(*arguments, **keywords)
        except TypeError as problem:
            raise self.refuse("type", f"{name}: {problem}") from None

    def count(self, ops: int) -> None:
        """Count ops against `max_ops`. Discarded readings of a loop count too, as a nest multiplies them."""
        self._op_count += ops
        if self._op_count > self._limits.max_ops:
            what = "with its calls inlined, the kernel has more ops"
            raise past_limit("max_ops", self._limits, what, self.at)

    def emit(self, kind: type[ir.Statement], *fields: Any) -> None:
        self.count(1)
        super().emit(kind, *fields)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Count the body of a function, a branch or a loop against `max_nesting`."""
        self._depth += 1
        if self._depth > self._limits.max_nesting:
            raise too_deep("calls, branches and loops", self._limits, self.at)
        try:
            yield
        finally:
            self._depth -= 1

    def declare(self, tile: ir.Allocation) -> ir.Allocation:
        """Add a tile to the kernel and return it, or the same tile as the other kind of core has made it."""
        same = (each for each in self.earlier_tiles if vars(each) == vars(tile) and each not in self.tiles)
        self.tiles.append(next(same, tile))
        return self.tiles[-1]

    def persistent_copy(self, value: ir.Value) -> ir.Var:
        """Return a copy that is defined in the prologue, so that it outlives the loops around it."""
        result = ir.Var(value.dtype)
        self.prologue.append(ir.Let(self.at, result, ir.Const(0, value.dtype)))
        self.emit(ir.Assign, result, value)
        return result

    def special_register(self, name: str, initial: ir.Const) -> ir.Var:
        """Return the variable for a register of the core, which holds `initial` as the kernel starts."""
        if name not in self._special_registers:
            self._special_registers[name] = ir.Var(initial.dtype, name=name)
            self.prologue.append(ir.Let(self.at, self._special_registers[name], initial))
        return self._special_registers[name]

    @contextlib.contextmanager
    def auto_locked(self, pipe: Pipe, ids: tuple[ir.Value, ...]) -> Iterator[None]:
        """Lock these mutexes around what the block emits, if the kernel has Auto Mutex."""
        locks = bool(ids) and self.auto_mutex
        if locks:
            self.emit(ir.Sync, SyncKind.AUTO_LOCK, (pipe,), ids)
        yield
        if locks:
            self.emit(ir.Sync, SyncKind.AUTO_UNLOCK, (pipe,), ids)

    def convert(self, value: ir.Value, dtype: DType) -> ir.Value:
        if value.dtype != dtype and value in self.wide_results:
            return self.convert(self.wide_results[value], dtype)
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
        """Fault unless all conditions hold: now if one is constant false, or else when the kernel runs.

        `values` fill the `{}` of `message`. The first `index_rank` of them are the index that is reported.
        """
        if FALSE in conditions:
            known = [value.value if isinstance(value, ir.Const) else "_" for value in values]
            index = tuple(known[:index_rank]) if index_rank and "_" not in known else None
            raise self.refuse(code, message.format(*known), help=help, index=index, subcode=subcode)
        at_run_time = [condition for condition in conditions if condition != TRUE]
        if at_run_time:
            combined = at_run_time[0]
            for condition in at_run_time[1:]:
                combined = self.apply("and", combined, condition)
            self.emit(ir.Require, combined, code, message, values, help, index_rank, subcode)

    def probe(
        self,
        condition: ir.Value,
        code: str,
        message: str,
        values: tuple[ir.Value, ...],
        help: str,
        severity: Severity = "warning",
    ) -> None:
        """Have a check report it if a condition holds, or any element of one. `values` fill the `{}`."""
        at = self.at

        def describe(*numbers: int) -> Diagnostic:
            return diagnostic(code, message.format(*numbers), at, severity=severity, help=help)

        with self.where(condition) if condition.shape else self.when(condition):
            self.emit(ir.Probe, values, describe)

    def check_only_if(self, condition: ir.Value, first: int) -> None:
        """Move the run-time checks among the statements from number `first` on under a condition."""
        recent = self.statements[first:]
        checks = tuple(statement for statement in recent if isinstance(statement, ir.Require))
        self.statements[first:] = [statement for statement in recent if statement not in checks]
        if checks:
            self.emit(ir.If, condition, checks)

    def within(self, value: ir.Value, low: int, high: int, *, high_varies: bool = False) -> list[ir.Value]:
        """Return the conditions for an integer to lie in low..high, less those that its type ensures."""
        if isinstance(value, ir.Const):
            return [ir.Const(low <= value.value <= high, BOOL)]
        least, greatest = value.dtype.limits
        if low > high:
            return [FALSE]
        conditions: list[ir.Value] = []
        if low > least:
            conditions.append(self.test("ge", value, low))
        if high < greatest:
            conditions.append(self.test("le", value, ir.Const(high, value.dtype, varies=high_varies)))
        return conditions
