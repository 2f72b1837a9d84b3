"""Looks for a legal order of atomics that gives a device's outputs, one counter after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npujax.golden.atomics.claims import claimed
from npujax.golden.atomics.contradictions import broken_chain, broken_order
from npujax.golden.atomics.dependence import Dependence, dependence_of, output_buffers, sources
from npujax.golden.atomics.groups import sorted_by, starts_run
from npujax.golden.atomics.guesses import Guess, Trust
from npujax.golden.atomics.observations import Observations, close, same
from npujax.golden.atomics.results import NoOrder, Replay, Undecided
from npujax.golden.atomics.runs import Guesses, Run
from npujax.golden.atomics.slots import read_slots
from npujax.golden.atomics.symmetry import broken_count, fixed_elements
from npujax.golden.atomics.trace import TooLongError, Tracer
from npujax.golden.atomics.values import read_values
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import BY_NUMPY, DType
from npujax.runtime.kernels.function import KernelFunction


def find_order(
    function: KernelFunction, arrays: Sequence[Any], actuals: Sequence[Array | None]
) -> Replay | NoOrder | Undecided:
    """Return a legal order for the device's outputs, a proof that there is none, or `Undecided`.

    `actuals` has an array of the same size for each of the kernel's outputs, or None where it is not known.

    A `Replay` is no pass: the caller must still judge the device against its outputs. They may differ from
    the device's in floats by rounding, and in elements where no other order would come nearer.
    """
    call = function.bind(arrays, {})
    dependence = dependence_of(call.analysis)
    if not dependence.counters:
        outputs = tuple(map(np.asarray, function.finish(call).values()))
        return Replay(call.analysis, tuple(call.arrays), outputs)
    if _has_mixed_sizes(dependence):
        return _undecided(dependence, "memory that depends on it is seen as types of different sizes")
    pairs = zip(actuals, call.analysis.outputs, strict=True)
    flat = [None if actual is None else _flat(actual, output.dtype) for actual, output in pairs]
    try:
        return _Search(Tracer(dependence, function.options, call.arrays), flat).result()
    except TooLongError:
        return _undecided(dependence, "the kernel makes too many accesses that depend on it")


def _flat(actual: Array, dtype: DType) -> Array:
    """Return the values flat, and in the output's own type if that holds them all."""
    given = np.asarray(actual).ravel()
    with np.errstate(all="ignore"):
        own = given.astype(dtype.numpy, copy=False)
    return own if same(own.astype(given.dtype, copy=False), given).all() else given


def _has_mixed_sizes(dependence: Dependence) -> bool:
    sizes: dict[Buffer, set[int]] = {buffer: set() for buffer in dependence.watched}
    for statement in dependence.steps:
        if not isinstance(statement, ir.Instruction | ir.Dump):  # these are not logged
            for view in (*statement.views_read(), *statement.views_written()):
                sizes.get(dependence.buffer(view), set()).add(view.dtype.itemsize)
    for output, buffer in zip(dependence.analysis.outputs, output_buffers(dependence.analysis), strict=True):
        sizes.get(buffer, set()).add(output.dtype.itemsize)
    return any(len(seen) > 1 for seen in sizes.values())


def _undecided(dependence: Dependence, why: str) -> Undecided:
    atomics = (atomic for counter in dependence.counters for atomic in dependence.atomics[counter])
    *others, last = sorted({atomic.at.line for atomic in atomics})
    where = f"lines {', '.join(map(str, others))} and {last}" if others else f"line {last}"
    question = f"whether some order of the atomics at {where} gives these values"
    return Undecided(f"It was not decided {question}: {why}.")


class _Search:
    """The state of one search: the best legal run so far, and the guesses that led to it."""

    def __init__(self, tracer: Tracer, actuals: Sequence[Array | None]) -> None:
        self._tracer = tracer
        self._dependence = tracer.dependence
        self._buffers = output_buffers(self._dependence.analysis)
        self._actuals = actuals
        self._run = Run.unguided(tracer)  # only ever replaced by a legal run
        self._guesses: Guesses = {}
        self._regular: set[Buffer] = set()  # outputs that have the same slots in every order
        self._is_forced = False  # no other order that fits the device could give other outputs

    def result(self) -> Replay | NoOrder | Undecided:
        if self._run.trace.has_fault:
            return _undecided(self._dependence, "the kernel has a fault in the emulator's own order")
        differences = _differences(self._run, self._actuals, exactly=True)
        if not any(differs.any() for differs in differences.values()) or not _has_contention(self._run):
            return self._tracer.replay(self._run.trace)
        first = self._run
        counters = self._dependence.counters
        # What the outputs show of one counter may depend on the order at a later counter. So once all have
        # been solved, each is solved again.
        turns = [(counter, counters[position + 1 :]) for position, counter in enumerate(counters)]
        if len(counters) > 1:
            turns += [(counter, []) for counter in counters]
        for counter, later in turns:
            refusal = self._solve(counter, later)
            if refusal:
                return refusal
            if not later and (self._is_forced or self._is_explained(self._run, self._in_regular_outputs())):
                return self._tracer.replay(self._run.trace)
        for counter in counters:
            observed = Observations(first, counter, self._actuals, [])
            refusal = broken_count(observed) if len(observed.chains) else None
            if refusal:
                return refusal
            if self._is_explained(self._run, fixed_elements(observed)):
                return self._tracer.replay(self._run.trace)
        if self._is_explained(first, {}):  # only floats differ, and the search has made them no better
            return self._tracer.replay(first.trace)
        return _undecided(self._dependence, "none was found, but the search does not cover every order")

    def _solve(self, counter: Buffer, later: Sequence[Buffer]) -> NoOrder | None:
        """Try to replace the run by a legal one that also fits the device on this counter.

        Return a `NoOrder` if that is proved impossible. None means either success or that no better run was
        found. `later` lists the counters that are still to be solved.
        """
        if not len(self._run.chains[counter]):
            return None
        claims = None if self._guesses else claimed(self._tracer, counter, self._actuals)
        observed = Observations(claims.run if claims else self._run, counter, self._actuals, later)
        if not self._guesses:
            observed = _with_stopped_lanes(observed)
        regular: set[Buffer] | NoOrder = set()
        if claims:
            guess = claims.guess
            differs = _differences(claims.run, self._actuals, exactly=True)[claims.output]
            if claims.is_decisive and differs.any():
                why = "threads that find these cells taken, or free, would leave other values in them"
                return observed.no_order(why, claims.output, np.flatnonzero(differs))
        else:
            guess = Guess.blank(observed.chains)
            regular = read_values(observed, guess) or read_slots(observed, guess)
        if isinstance(regular, NoOrder):
            return regular
        refusal = broken_chain(observed, guess)
        if refusal:
            return refusal
        guesses = {**self._guesses, counter: guess}
        reordered = observed.run.reordered(guesses)
        if reordered is None:
            return broken_order(observed, guesses)
        self._run, self._guesses = reordered
        self._regular |= regular
        self._is_forced = bool(claims and claims.is_decisive) or self._is_all_certain()
        return None

    def _is_all_certain(self) -> bool:
        """Whether all old values are certain, and this run has them."""
        for counter, chains in self._run.chains.items():
            guess = self._guesses.get(counter)
            if guess is None or not ((guess.trust == Trust.CERTAIN) & (guess.old == chains.old)).all():
                return False
        return True

    def _is_explained(self, run: Run, fixed: dict[int, Array]) -> bool:
        """Whether the run is close to the device's outputs, apart from the `fixed` elements.

        `fixed` has, by output, a flat mask of elements that no other order would bring nearer. A difference
        there is left for the caller's verdict to judge.
        """
        differences = _differences(run, self._actuals, exactly=False)
        return not any(
            (differs & ~fixed.get(output, np.False_)).any() for output, differs in differences.items()
        )

    def _in_regular_outputs(self) -> dict[int, Array]:
        """Return `fixed` masks for the outputs in which `read_slots` has found the best slots.

        They cover every element of a float output. Of an integer one, they cover what the run never accesses.
        """
        trace = self._run.trace
        fixed = {}
        for output, buffer in enumerate(self._buffers):
            if buffer in self._regular:
                fixed[output] = np.ones(trace.outputs[output].size, bool)
                fixed[output][trace.cell[trace.rows_on(buffer)]] = buffer.cell.is_float
        return fixed


def _has_contention(run: Run) -> bool:
    """Whether two lanes access the same cell of a counter. If none do, all orders give the same outputs."""
    for counter in run.chains:
        rows = run.trace.rows_on(counter)
        rows = rows[sorted_by(run.trace.cell[rows])]
        cells = run.trace.cell[rows]
        if (starts_run(cells, run.trace.lane[rows]) != starts_run(cells)).any():
            return True
    return False


def _with_stopped_lanes(observed: Observations) -> Observations:
    """Return observations of a `Run.prolonged` run, if tickets decide how many atomics a lane makes.

    An event that leads to no write is taken to be the one at which its lane left the loop.
    """
    counter = observed.counter
    chains = observed.chains
    dependence = observed.dependence
    ends_loop = any(
        counter in sources(dependence.of_guards(atomic)) for atomic in dependence.atomics[counter]
    )
    if not ends_loop or not chains.direction.all() or not observed.sites:
        return observed
    is_stop = chains.size > 0
    for site in observed.sites:
        is_stop[observed.writes(site).event] = False
    if not is_stop.any():
        return observed
    return Observations(observed.run.prolonged(counter, is_stop), counter, observed.actuals, observed.later)


def _differences(run: Run, actuals: Sequence[Array | None], exactly: bool) -> dict[int, Array]:
    """Return where each output that depends on the order differs from the device's."""
    dependence = run.trace.dependence
    found = {}
    for output, (buffer, actual) in enumerate(zip(output_buffers(dependence.analysis), actuals, strict=True)):
        if actual is not None and dependence.of_buffer(buffer):
            ours = run.trace.outputs[output].ravel()
            found[output] = ~(same(ours, actual) if exactly else close(ours, actual, BY_NUMPY[ours.dtype]))
    return found
