"""A pass that reports integer arithmetic which overflows on its way to an index.

It is taint tracking. Each value between an operation that may overflow (a source) and an index gets a shadow:
what the value would be in 64 bits, and which source is to blame if the two differ. A probe before the index
reports a shadow that has a blame. So a wrap that a later one undoes is no finding. A remainder, a mask or
another bit operation drops the shadow, because that is how a hash is brought into range.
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
_PROPAGATING = {*_OVERFLOWING, "floordiv", "shr", "minnum", "maxnum"}
_LEAST_HASH_FACTOR = 2**24  # an odd constant factor from here up may be there to mix bits
_NO_BLAME = ir.Const(0, I32)

Source = ir.Apply | ir.Cast
Edges = dict[ir.Value, list[ir.Value]]


class _Shadow(NamedTuple):
    wide: ir.Value  # the value as computed in 64 bits
    blame: ir.Value  # 0, or the number of the source; negated once the wrap may be deliberate


def probe_overflows(program: ir.Module, ranges: Ranges, build: Builder) -> ir.Body:
    """Return the program's body, with a probe before each index that an overflow may reach."""
    statements = list(ir.walk(program.body))
    inputs: Edges = {}
    for statement in statements:
        for result in statement.results()[:1]:
            inputs.setdefault(result, []).extend(_propagated(statement))
    feeds_index = reached((index for statement in statements for index in _indices(statement)), inputs)
    users: Edges = {}
    for value in feeds_index:
        for operand in inputs.get(value, ()):
            users.setdefault(operand, []).append(value)
    applies = [statement for statement in statements if isinstance(statement, ir.Apply)]
    from_arithmetic = reached((apply.result for apply in applies if apply.op in _OVERFLOWING), users)
    candidates = feeds_index - _hashes(applies, inputs, users)
    sources = [
        statement
        for statement in statements
        if isinstance(statement, Source)
        and statement.result in candidates
        and _may_overflow(statement, ranges, from_arithmetic)
    ]
    if not sources:
        return program.body
    tainted = reached((source.result for source in sources), users)
    return _Shadowing(build, sources, tainted, feeds_index).body(program.body)


def _indices(statement: ir.Statement) -> tuple[ir.Value, ...]:
    """Return the values that a statement uses as indices.

    Those of any other access are seen in the bounds check that the front end puts before it.
    """
    if isinstance(statement, ir.Require) and statement.code == "out-of-bounds":
        return statement.values
    if isinstance(statement, ir.Load | ir.Store | ir.Atomic):
        return statement.index
    return ()


def _propagated(statement: ir.Statement) -> tuple[ir.Value, ...]:
    """Return the operands whose shadows pass to the result. Any other statement's result has no blame."""
    match statement:
        case ir.For():
            return (statement.start, statement.stop, statement.step)
        case ir.Let() | ir.Assign() | ir.Shuffle() if is_integer(statement.result):
            return (statement.value,)
        case ir.Cast() if is_integer(statement.value) and is_integer(statement.result):
            is_mask = statement.result.dtype.bits < 32 and statement.result.dtype != I16
            return () if is_mask else (statement.value,)
        case ir.Apply() if statement.op in _PROPAGATING and is_integer(statement.result):
            return statement.inputs
    return ()


def _hashes(applies: list[ir.Apply], inputs: Edges, users: Edges) -> set[ir.Value]:
    """Return the values that come from a multiplicative hash, which wraps on purpose.

    A hash is scaled down afterwards. If a product goes to an index as it is, its factor is a pitch.
    """
    dividends = (apply.inputs[0] for apply in applies if apply.op in ("shr", "floordiv"))
    scaled_down = reached(dividends, inputs)
    return reached(
        (apply.result for apply in applies if _mixes_bits(apply) and apply.result in scaled_down), users
    )


def _mixes_bits(statement: ir.Apply) -> bool:
    factors = [int(operand.value) for operand in statement.inputs if isinstance(operand, ir.Const)]
    return statement.op == "mul" and any(abs(n) >= _LEAST_HASH_FACTOR and n % 2 for n in factors)


def _may_overflow(statement: Source, ranges: Ranges, from_arithmetic: set[ir.Value]) -> bool:
    dtype = statement.result.dtype
    if dtype.bits == 64 or not _propagated(statement):
        return False
    if isinstance(statement, ir.Apply) and statement.op not in _OVERFLOWING:
        return False
    # To narrow a value that no arithmetic made is to unpack a field of it.
    narrows = isinstance(statement, ir.Cast) and statement.value.dtype.bits > dtype.bits
    if narrows and from_arithmetic.isdisjoint(_propagated(statement)):
        return False
    unwrapped = ranges.unwrapped(statement)
    return unwrapped is None or not unwrapped.fits(dtype)


def _may_be_deliberate(statement: Source) -> bool:
    """Whether kernels wrap this way on purpose: to shift a field or a hash down, or to test `0 <= i < n`."""
    is_shift = isinstance(statement, ir.Apply) and statement.op == "shl"
    return is_shift or statement.result.dtype.kind == "uint"


class _Shadowing:
    """Rewrites a body so that it computes the shadows of the tainted values, and probes them."""

    def __init__(
        self, build: Builder, sources: Sequence[Source], tainted: set[ir.Value], feeds_index: set[ir.Value]
    ) -> None:
        self._build = build
        self._sources = sources
        self._feeds_index = feeds_index
        self._numbers = {source: number for number, source in enumerate(sources, start=1)}
        self._shadows = {value: _Shadow(ir.Var(I64), ir.Var(I32)) for value in tainted}

    def body(self, body: ir.Body) -> ir.Body:
        build = self._build
        probed: set[ir.Value] = set()
        with build.into([]) as result:
            for statement in body:
                with build.located(statement.at):
                    self._statement(statement, probed)
        return tuple(result)

    def _statement(self, statement: ir.Statement, probed: set[ir.Value]) -> None:
        """Emit a statement with its probes and shadows. `probed` has the values unchanged since a probe."""
        indices = _indices(statement)
        if isinstance(statement, ir.For) and statement.result in self._feeds_index:
            indices = _propagated(statement)  # a loop's bounds are probed once, in place of its variable
        for index in indices:
            if index in self._shadows and index not in probed:
                probed.add(index)
                self._probe(index)
        for inner in ir.walk((statement,)):
            probed.difference_update(inner.results())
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
                shadow = self._result_shadow(statement)
                for variable, value in zip(self._shadows[result], shadow, strict=True):
                    self._build.emit(kind, variable, value)

    def _shadow(self, value: ir.Value) -> _Shadow:
        return self._shadows.get(value) or self._blameless(value)

    def _blameless(self, value: ir.Value) -> _Shadow:
        return _Shadow(self._build.convert(value, I64), _NO_BLAME)

    def _result_shadow(self, statement: ir.Statement) -> _Shadow:
        build = self._build
        match statement:
            case ir.Let() | ir.Assign():
                return self._shadow(statement.value)
            case ir.Shuffle():
                parts = self._shadow(statement.value)
                return _Shadow(*(build.define(ir.Shuffle, x.dtype, x, statement.source) for x in parts))
            case ir.Cast() if _propagated(statement):
                wide, blame = self._shadow(statement.value)
                if _may_be_deliberate(statement):
                    blame = build.apply("minnum", blame, build.apply("neg", blame))  # make it negative
                return self._with_blame(statement, wide, [blame])
            case ir.Apply() if _propagated(statement):
                return self._apply_shadow(statement)
        return self._blameless(statement.results()[0])

    def _apply_shadow(self, statement: ir.Apply) -> _Shadow:
        build = self._build
        operands = [self._shadow(_as_addend(x) if statement.op == "add" else x) for x in statement.inputs]
        wide = build.apply(statement.op, *(operand.wide for operand in operands))
        blames = [operand.blame for operand in operands]
        if statement.op == "shr":
            blames = [build.apply("maxnum", blames[0], 0)]  # it takes a field out of a deliberate wrap
        shadow = self._with_blame(statement, wide, blames)
        if statement.op != "sub" or _NO_BLAME in blames:
            return shadow
        # A difference of two values with a blame is taken for a remainder, spelled `h - h // n * n`.
        is_remainder = build.apply("and", *(build.test("ne", blame, 0) for blame in blames))
        return self._cleared_where(is_remainder, shadow, statement.result)

    def _with_blame(self, statement: Source, wide: ir.Value, blames: Iterable[ir.Value]) -> _Shadow:
        """Return a result's shadow. The first overflow on the way is to blame, if a difference is left."""
        build = self._build
        number = self._numbers.get(statement, 0)
        blame: ir.Value = ir.Const(-number if _may_be_deliberate(statement) else number, I32)
        for earlier in blames:
            if earlier != _NO_BLAME:
                blame = build.select(build.test("ne", earlier, 0), earlier, blame)
        is_equal = build.test("eq", wide, build.convert(statement.result, I64))
        is_clear = build.apply("or", is_equal, build.test("eq", blame, 0))
        return self._cleared_where(is_clear, _Shadow(wide, blame), statement.result)

    def _cleared_where(self, condition: ir.Value, shadow: _Shadow, value: ir.Value) -> _Shadow:
        """Return `shadow`, or the blameless shadow of `value` where the condition holds."""
        pairs = zip(self._blameless(value), shadow, strict=True)
        return _Shadow(*(self._build.select(condition, clear, kept) for clear, kept in pairs))

    def _probe(self, index: ir.Value) -> None:
        build = self._build
        wide, blame = self._shadows[index]
        # An unsigned value that stands for a negative one is a range test or a clamp, or else out of bounds.
        is_unsigned_fault = build.apply("and", build.test("lt", blame, 0), build.test("ge", wide, 0))
        failing = build.apply("or", build.test("gt", blame, 0), is_unsigned_fault)
        describe = functools.partial(_describe, self._sources, build.at)
        build.emit(ir.If, failing, (ir.Probe(build.at, (blame, wide, index), describe),))


def _as_addend(value: ir.Value) -> ir.Value:
    """Return a constant as signed, since adding an unsigned one with its top bit set is subtracting."""
    if isinstance(value, ir.Const):
        return ir.Const(wrapped(int(value.value), value.dtype.signed), value.dtype.signed)
    return value


def _describe(sources: Sequence[Source], used_at: Location, blame: int, wide: int, actual: int) -> Diagnostic:
    source = sources[abs(blame) - 1]
    what = _OVERFLOWING[source.op] if isinstance(source, ir.Apply) else "conversion"
    message = (
        f"this {what} overflows {source.result.dtype.name}, so an index or offset at "
        f"{line_of(used_at, source.at)} is {actual:,} where it should be {wide:,}"
    )
    hint = "compute it in 64 bits: cast an operand to pl.DT_INT64 first"
    return diagnostic("index-overflow", message, source.at, help=hint)
