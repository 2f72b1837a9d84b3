"""Lets launches of different shapes run the same compiled code.

Every shape is still read by the front end, so refusals, warnings and the rules for constants are its own. Its
module is then generalised, and modules of equal structure have one *template*, which is what gets compiled.
An *instance* fits one launch to a template, and translates the template's faults and trace records to the
launch's own statements.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.analysis.faults import Fault
from npujax.kernel.passes.constants import fold_constants
from npujax.kernel.passes.generalisation import generalise, with_spare_blocks
from npujax.kernel.passes.probes import without_probes
from npujax.kernel.structure import structure_of
from npujax.ops.faults import NO_FAULT, Faults
from npujax.runtime.kernels.sharing import Sharing, capacity_for
from npujax.simt.common.run import Run

_PADDED_BLOCKS = (8, 64, 512)

_making_template = threading.Lock()  # a sweep's threads must get the same one


@dataclass(frozen=True, eq=False)
class Instance:
    """One launch, fitted to a template."""

    own: Run
    shared: Run  # the template's; it is equal for all the launches that share code
    constants: tuple[np.ndarray[Any, Any], ...]  # the arguments for the template's further parameters
    lengths: Mapping[int, int]  # by number, the parameters that are padded
    # For each allocation of the template, and the origin of each of its statements, the launch's own.
    counterparts: Mapping[Any, Any]

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        """Return what the template takes, given the launch's arguments."""
        return [*(self.padded(number, array) for number, array in enumerate(arrays)), *self.constants]

    def padded(self, number: int, array: Any) -> Any:
        """Return the argument `number` flat and padded with zeros, or as it is if its size is fixed."""
        if number not in self.lengths:
            return array
        padded = np.zeros(self.lengths[number], array.dtype)
        padded[: array.size].reshape(array.shape)[...] = array
        return padded

    def trimmed(self, results: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
        """Return an array for each output, without its padding and in its own shape."""
        pairs = zip(results, self.own.analysis.outputs, strict=True)
        return [np.asarray(x).ravel()[: math.prod(output.shape)].reshape(output.shape) for x, output in pairs]

    def own_statement(self, statement: ir.Statement) -> Any:
        """Return the launch's own statement for one of the template's that has been reached."""
        return self.own.analysis.by_origin[self.counterparts[statement.origin]]

    def own_faults(self, faults: Faults) -> Faults:
        """Return the template's fault as the launch's own module reports it."""
        if faults.site == NO_FAULT:
            return self.own.faultless
        analysis = self.own.analysis
        number, fault = divmod(int(faults.site), len(Fault))
        statement = self.own_statement(self.shared.analysis.statements[number - 1])
        site = np.array(analysis.site(statement, Fault(fault)), np.int32)
        details = np.zeros(analysis.detail_count, np.int32)
        given = np.asarray(faults.details)[: details.size]
        details[: given.size] = given
        return Faults(site, details, analysis.describe)  # type: ignore[arg-type]

    def may_have_stopped_early(self, site: int) -> bool:
        """Whether a fault may be due to the spare blocks, which lower the default `max_steps`."""
        is_too_long = site != NO_FAULT and site % len(Fault) == Fault.TOO_MANY_STEPS
        return is_too_long and self.shared.max_steps < self.own.max_steps


def instances(
    run: Run, sharing: Sharing, max_steps_for: Callable[[int], int], *, lifts_fractions: bool = True
) -> Iterator[Instance]:
    """Yield the ways to run a launch on shared code, the most widely shared first. There may be none.

    The first template keeps each branch on a DYNAMIC size, and so serves every shape. The second has just the
    statements of this launch, after folding. `max_steps_for` gives that limit for a number of blocks. Unless
    it `lifts_fractions`, a float such as `1 / size` stays a constant, which only equal floats share.
    """
    own = run.analysis
    lengths = _padded_lengths(own, sharing.capacities)
    # The order of a seed depends on the numbers of the statements, and views are compiled for their strides.
    if lengths is None or run.order_seed is not None or any(each.placements for each in own.layout):
        return
    blocks = _padded_blocks(run) if sharing.pads_blocks else None
    working_blocks = run.blocks if blocks else None
    # Statements that no lane reaches still help to decide when a waiting lane gives way.
    must_fold = own.may_wait or bool(own.watches)
    for is_folded in (True,) if must_fold else (False, True):
        fit = _fit(own, is_folded, working_blocks, lifts_fractions)
        if fit is None:
            continue
        template, constants, counterparts = fit
        shared = dataclasses.replace(run, analysis=template)
        if blocks:
            # A run that is known to have no fault may still meet the lower limit.
            shared = dataclasses.replace(
                shared, blocks=blocks, max_steps=max_steps_for(blocks), can_fault=True
            )
        yield Instance(run, shared, constants, lengths, counterparts)


def _padded_blocks(run: Run) -> int | None:
    """Return how many blocks shared code launches, or None if it must launch just those of this run."""
    # Spare blocks would never reach a barrier or set a flag, and a run that `may_have_stopped_early` would
    # print twice.
    if (
        run.analysis.block_barriers
        or run.analysis.has_grid_barrier
        or run.analysis.has_cross_core_flags
        or run.analysis.prints
    ):
        return None
    return next((count for count in _PADDED_BLOCKS if count >= run.blocks), None)


def _padded_lengths(own: Analysis, capacities: Sequence[int]) -> dict[int, int] | None:
    """Return by number the padded length of each resizable parameter, or None if one is too large."""
    padded_bytes: dict[ir.Allocation, int] = {}  # one array may be passed twice, even as two types
    lengths = {}
    for number, parameter in enumerate(own.module.parameters):
        tensor = parameter.holds
        if isinstance(tensor, ir.Allocation) and tensor.is_resizable:
            elements = tensor.slot_bytes // tensor.dtype.itemsize
            is_given = number < len(capacities) and capacities[number] >= elements
            capacity = capacities[number] if is_given else capacity_for(elements)
            if capacity is None:
                return None
            size = padded_bytes.setdefault(tensor, capacity * tensor.dtype.itemsize)
            lengths[number] = size // parameter.dtype.itemsize
    return lengths


@functools.lru_cache(maxsize=64)
def _fit(
    own: Analysis, is_folded: bool, working_blocks: int | None, lifts_fractions: bool
) -> tuple[Analysis, tuple[np.ndarray[Any, Any], ...], dict[Any, Any]] | None:
    """Return a template, and an instance's `constants` and `counterparts`; or None if their `_traits` differ.

    Given `working_blocks`, the template runs as on so many blocks, and any further ones do nothing.
    """
    module = own.module if is_folded else own.unfolded
    if not own.probes:
        module = without_probes(module)
    if working_blocks:
        module = with_spare_blocks(module, working_blocks)
    module, constants = generalise(module, lambda constant: lifts_fractions or constant.value % 1 == 0)
    key, parts = structure_of(module)
    with _making_template:
        template, template_parts = _template(_Source(key, is_folded, module, parts))
    counterparts: dict[Any, Any] = dict(zip(template_parts, parts, strict=True))
    if _traits(template, counterparts) != _traits(own, {}):
        return None
    return template, tuple(np.asarray(each.value, each.dtype.numpy) for each in constants), counterparts


@dataclass(frozen=True)
class _Source:
    """A generalised module, which equals all others of its structure."""

    key: Hashable
    is_folded: bool
    module: ir.Module = field(compare=False)
    parts: tuple[object, ...] = field(compare=False)


@functools.lru_cache(maxsize=256)
def _template(source: _Source) -> tuple[Analysis, tuple[object, ...]]:
    """Return the template for a structure, with the parts of the module from which it was made."""
    return analyse(source.module if source.is_folded else fold_constants(source.module)), source.parts


def _traits(analysis: Analysis, counterparts: Mapping[Any, Any]) -> tuple[object, ...]:
    """Return the facts in which a template must agree with a launch's own module, to behave as that does.

    The grid and the checker derive them from all statements, even those that no lane reaches.
    """

    def own(part: Any) -> Any:
        return counterparts.get(part, part)

    buffers = {(frozenset(map(own, each.allocations)), each.cell) for each in analysis.layout.values()}
    loops = (each for each in analysis.statements if isinstance(each, ir.For))
    left_early = {own(loop.origin) for loop in loops if ir.escapes(loop.body)}
    watched = {own(loop.origin) for loop in analysis.watches}
    outputs = [output.name for output in analysis.outputs]
    return buffers, outputs, left_early, watched, analysis.may_wait, analysis.prints
