"""A pass that reports integer arithmetic which overflows on its way to an index.

Each value between an operation that may overflow and an index gets a shadow: what the value would be in 64
bits, and which operation is to blame if that differs. So a wrap that a later one undoes is no finding. A
remainder, a mask or another bit operation ends the way, because that is how a hash is brought into range.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from npujax.diagnostics import Diagnostic, Location, diagnostic
from npujax.kernel import ir
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.analysis.ranges import Ranges, is_integer
from npujax.kernel.builder import Builder
from npujax.kernel.folding import wrapped
from npujax.memory.findings import line_of
from npujax.ops.dtypes import I16, I32, I64

_OVERFLOWING = {"add": "sum", "sub": "difference", "mul": "product", "shl": "shift", "neg": "negation"}
_CARRYING = {*_OVERFLOWING, "floordiv", "shr", "minnum", "maxnum"}
_LEAST_HASH_FACTOR = 2**24  # an odd constant factor from here up may be there to mix bits
_NOBODY = ir.Const(0, I32)

Source = ir.Apply | ir.Cast


class _Shadow(NamedTuple):
    exact: ir.Value
    # 0, or the number of the source. It is negated once the wrap might be meant: see `_may_be_meant`.
    blame: ir.Value


def probe_overflows(program: ir.Module, ranges: Ranges, build: Builder) -> ir.Body:
    """Return the program's body, with a probe before each index that an overflow may reach."""
    statements = list(ir.walk(program.body))
    inputs: dict[ir.Value, list[ir.Value]] = {}
    for statement in statements:
        for result in statement.results()[:1]:
            inputs.setdefault(result, []).extend(_carried(statement))
    on_the_way = reached((index for statement in statements for index in _indices(statement)), inputs)
    users: dict[ir.Value, list[ir.Value]] = {}
    for value in on_the_way:
        for operand in inputs.get(value, ()):
            users.setdefault(operand, []).append(value)
    arithmetic = [s for s in statements if isinstance(s, ir.Apply) and s.op in _OVERFLOWING]
    computed = reached((statement.result for statement in arithmetic), users)
    # A hash must be brought into range. A product that goes to an index as it is has a pitch for its factor.
    dividends = (s.inputs[0] for s in statements if isinstance(s, ir.Apply) and s.op in ("shr", "floordiv"))
    scaled_down = reached(dividends, inputs)
    hashes = reached((s.result for s in arithmetic if _mixes_bits(s) and s.result in scaled_down), users)
    candidates = on_the_way - hashes
    sources = [
        statement
        for statement in statements
        if isinstance(statement, Source)
        and statement.result in candidates
        and _may_overflow(statement, ranges, computed)
    ]
    if not sources:
        return program.body
    suspects = reached((source.result for source in sources), users)
    return _Shadowing(build, sources, suspects, on_the_way).body(program.body)


def _indices(statement: ir.Statement) -> tuple[ir.Value, ...]:
    """The front end puts a bounds check before each offset and size of a view, a transfer or a tile."""
    match statement:
        case ir.Require(code="out-of-bounds"):
            return statement.values
        case ir.Load() | ir.Store() | ir.Atomic():
            return statement.index
    return ()


def _carried(statement: ir.Statement) -> tuple[ir.Value, ...]:
    """The operands whose overflow shows in the result."""
    match statement:
        case ir.For():
            return (statement.start, statement.stop, statement.step)
        case ir.Let() | ir.Assign() | ir.Shuffle() if is_integer(statement.result):
            return (statement.value,)
        case ir.Cast() if is_integer(statement.value) and is_integer(statement.result):
            is_mask = statement.result.dtype.bits < 32 and statement.result.dtype != I16
            return () if is_mask else (statement.value,)
        case ir.Apply() if statement.op in _CARRYING and is_integer(statement.result):
            return statement.inputs
    return ()


def _mixes_bits(statement: ir.Apply) -> bool:
    factors = [int(operand.value) for operand in statement.inputs if isinstance(operand, ir.Const)]
    return statement.op == "mul" and any(abs(n) >= _LEAST_HASH_FACTOR and n % 2 for n in factors)


def _may_overflow(statement: Source, ranges: Ranges, computed: set[ir.Value]) -> bool:
    dtype = statement.result.dtype
    if dtype.bits == 64 or not _carried(statement):
        return False
    if isinstance(statement, ir.Apply) and statement.op not in _OVERFLOWING:
        return False
    # To narrow a value that no arithmetic made is to unpack a field of it.
    narrows = isinstance(statement, ir.Cast) and statement.value.dtype.bits > dtype.bits
    if narrows and computed.isdisjoint(_carried(statement)):
        return False
    unwrapped = ranges.unwrapped(statement)
    return unwrapped is None or not unwrapped.fits(dtype)


def _may_be_meant(statement: Source) -> bool:
    """Whether kernels wrap this way on purpose: to shift a field or a hash down, or to test `0 <= i < n`."""
    is_shift = isinstance(statement, ir.Apply) and statement.op == "shl"
    return is_shift or statement.result.dtype.kind == "uint"


class _Shadowing:
    def __init__(
        self, build: Builder, sources: Sequence[Source], suspects: set[ir.Value], on_the_way: set[ir.Value]
    ) -> None:
        self._build, self._sources, self._on_the_way = build, sources, on_the_way
        self._numbers = {source: number for number, source in enumerate(sources, start=1)}
        self._shadows = {suspect: _Shadow(ir.Var(I64), ir.Var(I32)) for suspect in suspects}

    def body(self, body: ir.Body) -> ir.Body:
        build = self._build
        probed: set[ir.Value] = set()
        with build.into([]) as result:
            for statement in body:
                with build.located(statement.at):
                    self._statement(statement, probed)
        return tuple(result)

    def _statement(self, statement: ir.Statement, probed: set[ir.Value]) -> None:
        """`probed` holds the values that have had their probe since they last changed."""
        is_indexing_loop = isinstance(statement, ir.For) and statement.result in self._on_the_way
        for index in _carried(statement) if is_indexing_loop else _indices(statement):
            if index in self._shadows and index not in probed:
                probed.add(index)
                self._probe(index)
        probed.difference_update(v for inner in ir.walk((statement,)) for v in inner.results())
        shadowed = statement.map_bodies(self.body)
        if isinstance(shadowed, ir.For):
            with self._build.into([]) as start:
                self._define_shadows(statement)
            shadowed = dataclasses.replace(shadowed, body=(*start, *shadowed.body))
        self._build.add(shadowed)
        if not statement.bodies():
            self._define_shadows(statement)

    def _define_shadows(self, statement: ir.Statement) -> None:
        for result in statement.results():
            if result in self._shadows:
                kind = ir.Assign if isinstance(statement, ir.Assign) else ir.Let
                for variable, value in zip(self._shadows[result], self._computed(statement), strict=True):
                    self._build.emit(kind, variable, value)

    def _of(self, value: ir.Value) -> _Shadow:
        return self._shadows.get(value) or self._blameless(value)

    def _blameless(self, value: ir.Value) -> _Shadow:
        return _Shadow(self._build.convert(value, I64), _NOBODY)

    def _computed(self, statement: ir.Statement) -> _Shadow:
        build = self._build
        match statement:
            case ir.Let() | ir.Assign():
                return self._of(statement.value)
            case ir.Shuffle():
                parts = self._of(statement.value)
                return _Shadow(*(build.define(ir.Shuffle, x.dtype, x, statement.source) for x in parts))
            case ir.Cast() if _carried(statement):
                exact, blame = self._of(statement.value)
                if _may_be_meant(statement):
                    blame = build.apply("minnum", blame, build.apply("neg", blame))
                return self._compared(statement, exact, [blame])
            case ir.Apply() if _carried(statement):
                return self._applied(statement)
        return self._blameless(statement.results()[0])

    def _applied(self, statement: ir.Apply) -> _Shadow:
        build = self._build
        operands = [self._of(_as_addend(x) if statement.op == "add" else x) for x in statement.inputs]
        exact = build.apply(statement.op, *(operand.exact for operand in operands))
        blames = [operand.blame for operand in operands]
        if statement.op == "shr":
            blames = [build.apply("maxnum", blames[0], 0)]
        shadow = self._compared(statement, exact, blames)
        if statement.op != "sub" or _NOBODY in blames:
            return shadow
        # `h - h // n * n` spells a remainder.
        is_remainder = build.apply("and", *(build.test("ne", blame, 0) for blame in blames))
        return self._cleared(is_remainder, shadow, statement.result)

    def _compared(self, statement: Source, exact: ir.Value, blames: Iterable[ir.Value]) -> _Shadow:
        """The shadow of a result: the first overflow on the way is to blame, unless no difference is left."""
        build = self._build
        number = self._numbers.get(statement, 0)
        blame: ir.Value = ir.Const(-number if _may_be_meant(statement) else number, I32)
        for earlier in blames:
            if earlier != _NOBODY:
                blame = build.select(build.test("ne", earlier, 0), earlier, blame)
        is_equal = build.test("eq", exact, build.convert(statement.result, I64))
        is_clear = build.apply("or", is_equal, build.test("eq", blame, 0))
        return self._cleared(is_clear, _Shadow(exact, blame), statement.result)

    def _cleared(self, condition: ir.Value, shadow: _Shadow, value: ir.Value) -> _Shadow:
        pairs = zip(self._blameless(value), shadow, strict=True)
        return _Shadow(*(self._build.select(condition, clear, kept) for clear, kept in pairs))

    def _probe(self, index: ir.Value) -> None:
        build = self._build
        exact, blame = self._shadows[index]
        # An unsigned value that stands for a negative one is a range test or a clamp, or else out of bounds.
        is_unsigned_fault = build.apply("and", build.test("lt", blame, 0), build.test("ge", exact, 0))
        failing = build.apply("or", build.test("gt", blame, 0), is_unsigned_fault)
        describe = functools.partial(_describe, self._sources, build.at)
        build.emit(ir.If, failing, (ir.Probe(build.at, (blame, exact, index), describe),))


def _as_addend(value: ir.Value) -> ir.Value:
    """To add an unsigned constant with its top bit set is to subtract."""
    if isinstance(value, ir.Const):
        return ir.Const(wrapped(int(value.value), value.dtype.signed), value.dtype.signed)
    return value


def _describe(
    sources: Sequence[Source], used_at: Location, blame: int, exact: int, actual: int
) -> Diagnostic:
    source = sources[abs(blame) - 1]
    what = _OVERFLOWING[source.op] if isinstance(source, ir.Apply) else "conversion"
    message = (
        f"this {what} overflows {source.result.dtype.name}, so an index or offset at "
        f"{line_of(used_at, source.at)} is {actual:,} where it should be {exact:,}"
    )
    hint = "compute it in 64 bits: cast an operand to pl.DT_INT64 first"
    return diagnostic("index-overflow", message, source.at, help=hint)
