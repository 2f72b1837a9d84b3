"""Works out from a kernel's statements how closely a faultless device can match each output.

Labels spread through variables and memory to a fixed point. A read of a tile takes the labels of its last
writers or, where those are not known, of everything that is ever written to the tile.
"""

from collections.abc import Iterator

from npujax.golden import sensitivity
from npujax.golden.case import Label
from npujax.golden.kernel_ops import described, float_op, is_atomic, is_product, is_reduction
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, tile_ops
from npujax.kernel.analysis.controls import with_clauses
from npujax.kernel.analysis.reaching import last_writers
from npujax.ops.dtypes import BOOL

Holder = ir.Var | ir.Allocation | ir.Statement  # a statement stands for what it wrote

_ACCESSES = ir.Load | ir.Store | ir.Transfer
_NO_ARITHMETIC = ir.Let | ir.Assign | ir.Bitcast | ir.Position | ir.Shuffle | ir.Vote | ir.For | ir.Fill
_ON_LANES = ir.Select | ir.Iota | ir.CreateMask
_LANE_MOVES = {"move_lanes", "regroup_bytes", "take_lanes", "squeeze_lanes", "pack_nibbles", "unpack_nibbles"}
# The array ops whose float results are the same on every device.
_EXACT_CALLS = {"transpose", "pack_rows", "scatter", "reinterpret", "decode", "truncate_factor"}
_EXACT_CALLS |= {"sort_runs", "merge_blocks", "merge_lists"}


def labels(analysis: Analysis) -> list[Label]:
    """Return the label of each of `analysis.outputs`."""
    spread = _Spread(analysis)
    return [spread.of(output.holds) for output in analysis.outputs]


def _steps(body: ir.Body) -> Iterator[ir.Statement]:
    """Yield each tile operation as one step, and a register function statement by statement."""
    for step in tile_ops.steps(body):
        if isinstance(step, ir.Instruction) and step.is_register_code:
            yield from ir.walk(step.body)
        else:
            yield step


def _controls(analysis: Analysis) -> dict[ir.Statement, list[ir.Var]]:
    """Return the variables that decide whether each statement runs, how often, and for which elements."""
    controls = {
        statement: [variable for clause in clauses for variable in clause]
        for statement, clauses in with_clauses(analysis.module.body)
    }
    for statement in analysis.statements:
        if isinstance(statement, ir.Where):
            for masked in ir.walk(statement.body):
                controls[masked] += statement.uses()
    return controls


class _Spread:
    """The label of each variable, allocation and statement."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._writers = last_writers(analysis)
        self._labels: dict[Holder, Label] = {}
        controls = _controls(analysis)
        steps = list(_steps(analysis.module.body))
        before = None
        while before != self._labels:
            before = dict(self._labels)
            for step in steps:
                deciding = sensitivity.joined(map(self.of, controls[step]))
                self._add(step, sensitivity.joined([self._of_result(step), _as_choice(deciding)]))

    def of(self, holder: Holder) -> Label:
        return self._labels.get(holder, sensitivity.UNTOUCHED)

    def _add(self, step: ir.Statement, label: Label) -> None:
        holders: list[Holder] = [*step.results(), *tile_ops.parts(step)]
        for view in tile_ops.views_written(step):
            holders += self._analysis.layout[view.allocation].allocations
        for holder in holders:
            self._labels[holder] = sensitivity.joined([self.of(holder), label])

    def _of_inputs(self, step: ir.Statement) -> Label:
        # Of equally loose labels, the first gives the reason. A gather's table goes before its indices.
        readers = sorted(tile_ops.parts(step), key=lambda part: not isinstance(part, ir.Load))
        found: list[Label] = []
        for reader in readers:
            for view in reader.views_read():
                # A register function may load what it has stored itself.
                is_followed = view.allocation.is_on_chip and reader not in self._analysis.register_calls
                writers = self._writers.get(reader) if is_followed else None
                found += map(self.of, writers or [view.allocation])
        for variable in tile_ops.uses(step):
            is_stored = isinstance(step, ir.Store) and variable is step.value
            is_address = isinstance(step, _ACCESSES) and not is_stored
            chooses = is_address or (isinstance(step, ir.Select) and variable is step.condition)
            found.append(_as_choice(self.of(variable)) if chooses else self.of(variable))
        return sensitivity.joined(found)

    def _of_result(self, step: ir.Statement) -> Label:
        label = self._of_inputs(step)
        if isinstance(step, ir.Instruction):
            return _after_tile_op(label, step)
        place = described(step, self._analysis)
        if isinstance(step, ir.Apply):
            return sensitivity.after_op(label, step.op, place, gives_float=step.result.dtype.is_float)
        if isinstance(step, ir.Cast):
            to_integer = not step.result.dtype.is_float and step.result.dtype != BOOL
            return sensitivity.after_cast(label, from_float=step.value.dtype.is_float, to_integer=to_integer)
        if isinstance(step, ir.Call):
            return _after_register_op(label, step, place)
        if isinstance(step, _ACCESSES | _NO_ARITHMETIC | _ON_LANES) and not is_atomic(step):
            return label
        if self._is_exact_in_any_order(step):
            return Label(label.kind, label.because)
        return sensitivity.unordered(label, place)

    def _is_exact_in_any_order(self, step: ir.Statement) -> bool:
        if isinstance(step, ir.Transfer):
            return not step.tensor.dtype.is_float
        if not isinstance(step, ir.Atomic | ir.WarpReduce):
            return False
        rounds = step.result.dtype.is_float and step.op in ("add", "sub")
        shows_order = is_atomic(step) and step.result in self._analysis.used
        return not (rounds or shows_order or step.op in ("exch", "cas"))


def _as_choice(label: Label) -> Label:
    """Return the label that an index or a condition passes on to the value that it chooses.

    Choosing is no arithmetic on that value, so the label is `moved` however the index was computed.
    """
    return Label(label.kind, label.because, moved=True)


def _after_register_op(label: Label, call: ir.Call, place: str) -> Label:
    if call.op in _LANE_MOVES:
        return label
    if _may_round_otherwise(call):
        return sensitivity.unordered(label, place)
    return Label(label.kind, label.because)


def _after_tile_op(label: Label, instruction: ir.Instruction) -> Label:
    place = sensitivity.named(instruction.short_name, instruction.at)
    parts = tile_ops.parts(instruction)
    if any(map(_may_round_otherwise, parts)):
        return sensitivity.unordered(label, place)
    writes = [part for part in parts if isinstance(part, ir.WriteRegion | ir.Store | ir.Transfer)]
    gives_float = writes[-1].views_written()[0].dtype.is_float
    if gives_float and any(map(is_atomic, parts)):
        return sensitivity.unordered(label, sensitivity.named("the atomic store", instruction.at))
    reductions = [part for part in parts if is_reduction(part)]
    # Integers outside a mask, and booleans, are indices and checks.
    masked = {inner for part in parts if isinstance(part, ir.Where) for inner in part.body}
    ops = [str(reduction.attributes["op"]) for reduction in reductions]
    ops += [part.op for part in parts if is_product(part)]
    for part in parts:
        if isinstance(part, ir.Apply) and (float_op(part) or (part in masked and part.result.dtype != BOOL)):
            ops.append(part.op)
    for op in ops:
        label = sensitivity.after_op(label, op, place, gives_float=gives_float)
    from_float = any(isinstance(part, ir.Cast) and part.value.dtype.is_float for part in parts)
    return sensitivity.after_cast(label, from_float=from_float, to_integer=not gives_float and not reductions)


def _may_round_otherwise(part: ir.Statement) -> bool:
    """Whether it is an array op that may combine floats in an order of the device's own."""
    if is_reduction(part):
        return float_op(part) in ("add", "mul")
    return isinstance(part, ir.Call) and part.outputs[0].dtype.is_float and part.op not in _EXACT_CALLS
