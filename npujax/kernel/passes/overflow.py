"""Inserts probes that report an integer overflow which reaches an index. Only the checker's run has them.

It is taint tracking. A *source* is an operation that may overflow. Each value between a source and an index
gets a *shadow*: what the value would be in 64 bits, and which source is to blame if the two differ. A probe
before the index tests the blame. So a wrap that a later one undoes is no finding. A remainder, a mask or
another bit operation drops the shadow, because that is how a hash is brought into range.

Kernels also wrap on purpose in other ways, which this pass recognises by heuristics. Each of them can hide a
real overflow, so docs/checker.md lists them all.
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
from npujax.ops.dtypes import I8, I32, I64, U8, U16

_OVERFLOWING = {"add": "sum", "sub": "difference", "mul": "product", "shl": "shift", "neg": "negation"}
_PROPAGATING = {*_OVERFLOWING, "floordiv", "shr", "minnum", "maxnum"}
_LEAST_HASH_FACTOR = 2**24  # an odd constant factor from here up may be there to mix bits
_NO_BLAME = ir.Const(0, I32)
# A cast to one of these is taken to pick out the low bits, as `& 0xFF` does, and so drops the shadow. I16 is
# not among them: a cast to it is taken to narrow a number, as a cast to I32 is.
_MASKING_TYPES = (I8, U8, U16)

Source = ir.Apply | ir.Cast
Edges = dict[ir.Value, list[ir.Value]]


class _Shadow(NamedTuple):
    """What a value would be without overflow, and the source that made it differ.

    `blame` is 0 if nothing is to blame. Otherwise its magnitude is the number of the source, counted from 1.
    A positive blame is always reported at an index. A negative one marks a wrap that may be deliberate (see
    `_may_be_deliberate`): a right shift clears it, and an index reports it only if `wide` is not negative.
    """

    wide: ir.Value  # the value as computed in 64 bits
    blame: ir.Value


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
    sources = _find_sources(statements, ranges, feeds_index, inputs, users)
    if not sources:
        return program.body
    tainted = reached((source.result for source in sources), users)
    return _Shadowing(build, sources, tainted, feeds_index).body(program.body)


def _find_sources(
    statements: list[ir.Statement], ranges: Ranges, feeds_index: set[ir.Value], inputs: Edges, users: Edges
) -> list[Source]:
    """Return the operations that feed an index, may overflow, and are no part of a hash.

    `inputs` maps a value to the operands whose shadows pass to it, and `users` has the reverse edges.
    """
    applies = [statement for statement in statements if isinstance(statement, ir.Apply)]
    from_arithmetic = reached((apply.result for apply in applies if apply.op in _OVERFLOWING), users)
    candidates = feeds_index - _hashes(applies, inputs, users)
    return [
        statement
        for statement in statements
        if isinstance(statement, Source)
        and statement.result in candidates
        and _may_overflow(statement, ranges, from_arithmetic)
    ]


def _indices(statement: ir.Statement) -> tuple[ir.Value, ...]:
    """Return the values that a statement uses as indices.

    A transfer or a tile operation gives none itself. Its offsets are probed at the bounds check that the
    front end puts before it.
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
            return () if statement.result.dtype in _MASKING_TYPES else (statement.value,)
        case ir.Apply() if statement.op in _PROPAGATING and is_integer(statement.result):
            return statement.inputs
    return ()


def _hashes(applies: list[ir.Apply], inputs: Edges, users: Edges) -> set[ir.Value]:
    """Return the values that come from a multiplicative hash, which wraps on purpose.

    A product with a large odd constant counts as a hash only if it is later divided or shifted right, as in
    `k * 2654435761 >> 28`. Otherwise the constant may be the length of a row, as in `x[row * 16777217 + i]`,
    and an overflow is a fault.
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
    """Whether an operation counts as a source: it is of a kind that wraps, and its range may not fit."""
    dtype = statement.result.dtype
    if dtype.bits == 64 or not _propagated(statement):
        return False
    if isinstance(statement, ir.Apply) and statement.op not in _OVERFLOWING:
        return False
    # Narrowing a value that no arithmetic has touched, such as a loaded word, is taken to unpack a field.
    narrows = isinstance(statement, ir.Cast) and statement.value.dtype.bits > dtype.bits
    if narrows and from_arithmetic.isdisjoint(_propagated(statement)):
        return False
    unwrapped = ranges.unwrapped(statement)
    return unwrapped is None or not unwrapped.fits(dtype)


def _may_be_deliberate(statement: Source) -> bool:
    """Whether kernels often wrap this way on purpose: in a left shift of any type, or in an unsigned result.

    They shift a field up and then down again, take the top bits of an unsigned hash, and test `0 <= i < n` as
    `unsigned(i) < n`.
    """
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
            blames = [build.apply("maxnum", blames[0], 0)]  # a right shift clears a negative blame
        shadow = self._with_blame(statement, wide, blames)
        if statement.op != "sub" or _NO_BLAME in blames:
            return shadow
        # Both operands of the remainder `h - h // n * n` have a blame. That shape is not checked, so every
        # such difference is excused, even `p * q - r * s` where both products overflow.
        may_be_remainder = build.apply("and", *(build.test("ne", blame, 0) for blame in blames))
        return self._cleared_where(may_be_remainder, shadow, statement.result)

    def _with_blame(self, statement: Source, wide: ir.Value, blames: Iterable[ir.Value]) -> _Shadow:
        """Return a result's shadow, given its value in 64 bits and the blames of its operands.

        An operand's blame takes precedence over the statement's own. If the result equals `wide`, nothing is
        to blame.
        """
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
        # A wrap that may be deliberate is excused if the true value is negative, as in the clamp
        # `min(unsigned(i - 1), n)`. If such an index is out of bounds, the bounds check reports it.
        is_unexcused = build.apply("and", build.test("lt", blame, 0), build.test("ge", wide, 0))
        failing = build.apply("or", build.test("gt", blame, 0), is_unexcused)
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
