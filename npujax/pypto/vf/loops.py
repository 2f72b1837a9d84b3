"""What a `for` loop of a register function carries from trip to trip, and the limits of its bounds.

A name that the loop changes needs a holder (see `merging`), whose form must suit both the value before the
loop and those with which a trip ends. Only a reading of the body shows the latter. So the body is read with
guessed holders, and again with better ones until they no longer change.
"""

from __future__ import annotations

import ast
from collections.abc import Container
from typing import Any

from npujax.kernel import ir
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, Range, Unusable
from npujax.pypto.terms import Term
from npujax.pypto.vf import merging
from npujax.pypto.vf.outermost import OutermostCall
from npujax.pypto.vf.pointers import TilePointer, UnalignedRegister
from npujax.pypto.vf.registers import Mask, Register

MAX_COUNTER = 2**16 - 1

Names = dict[str, Any]
Endings = dict[str, list[Any]]  # for a name, the values with which earlier readings of the body ended


def require_16_bits(outermost: OutermostCall, bounds: Range) -> None:
    """Fault unless the loop's counter, which has 16 bits, can hold each of its values and the one after."""
    build = outermost.build
    if bounds.is_negated:
        raise build.refuse("type", "in a register function, the step of pl.range must be positive")
    fits = [*build.within(bounds.start, 0, MAX_COUNTER), *build.within(bounds.stop, 0, MAX_COUNTER)]
    if bounds.step != ONE:
        start = Term(build, bounds.start)
        distance = (Term(build, bounds.stop) - start).at_least(0)
        trips = (distance + bounds.step - 1) // bounds.step
        fits.append((trips * bounds.step + start <= MAX_COUNTER).value)
    message = f"pl.range({{}}, {{}}, {{}}) takes the counter of a register function outside 0..{MAX_COUNTER}"
    hint = "count registers and not elements; where a count may be negative, use pl.max(count, 0)"
    outermost.require(fits, "out-of-bounds", message, (bounds.start, bounds.stop, bounds.step), hint)


def likely_endings(node: ast.For, before: Names) -> Endings:
    """Guess that each name which the loop may change keeps its form. That spares most a second reading."""
    changed = []
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
            changed.append(inner.id)
        elif isinstance(inner, ast.Call) and any(each.arg == "post_update" for each in inner.keywords):
            names = (each.id for each in inner.args if isinstance(each, ast.Name))
            changed += (name for name in names if isinstance(before.get(name), TilePointer))
    return {name: [] for name in changed if name in before}


class Carried:
    """The holders of a loop, during one reading of its body."""

    def __init__(self, build: Builder, before: Names, endings: Endings) -> None:
        self._build = build
        self._before = before
        self._endings = endings
        self._what = f"the trips of the loop at line {build.at.line}"
        self._unset = Unusable(f"the loop at line {build.at.line} sets it, and nothing before the loop does")
        self._holders = {name: self._holder(name) for name in endings}
        self._after: Names = {}  # holders for the names that leave the loop in another form than they enter
        self._at_top: Names = {}

    def _holder(self, name: str) -> Any:
        return merging.holder_for([self._before.get(name, self._unset), *self._endings[name]], self._what)

    def enter(self) -> Names:
        """Emit the start of a trip, and return the names there."""
        copies = {name: merging.copied(self._build, holder) for name, holder in self._holders.items()}
        self._at_top = self._before | copies
        return dict(self._at_top)

    def _changed(self, names: Names) -> Names:
        return {name: value for name, value in names.items() if value is not self._at_top.get(name)}

    def learn(self, names: Names, read_early: Container[str | None]) -> bool:
        """Note how a trip has ended. Return whether the body must be read again, with other holders.

        A register that is new in the loop is carried only if a trip may read it before it sets it.
        """
        is_outdated = False
        for name, value in self._changed(names).items():
            is_new = name not in self._at_top
            if is_new and not (name in read_early and isinstance(value, Register | Mask)):
                continue
            self._endings.setdefault(name, []).append(value)
            needed = merging.form_of(self._holder(name))
            is_outdated |= name not in self._holders or needed != merging.form_of(self._holders[name])
        return is_outdated

    def leave(self, names: Names, wanted: set[str]) -> None:
        """Emit the end of a trip. Code outside the loop may read the `wanted` names."""
        for name, value in self._changed(names).items():
            suits_holder = _label(value) == _label(self._holders.get(name))
            if name in wanted and isinstance(value, Register | Mask) and not suits_holder:
                self._after[name] = merging.holder_for([value, self._entry(name, value)], self._what)
            elif isinstance(value, UnalignedRegister):
                self._after[name] = value
            elif name not in self._holders:
                self._after[name] = self._unset
        for name, holder in (*self._holders.items(), *self._after.items()):
            merging.put(self._build, ir.Assign, holder, names[name])

    def _entry(self, name: str, like: Any) -> Any:
        """Return what a name holds if the loop makes no trip, provided that it is of the same kind."""
        value = self._before.get(name)
        return value if type(value) is type(like) else self._unset

    def declare(self) -> Names:
        """Emit what must come before the loop, and return the names after it."""
        for name, holder in (*self._holders.items(), *self._after.items()):
            merging.put(self._build, ir.Let, holder, self._before.get(name))
        return self._before | self._holders | self._after


def _label(value: Any) -> object:
    return (value.dtype, value.storage, value.held_type) if isinstance(value, Register) else type(value)
