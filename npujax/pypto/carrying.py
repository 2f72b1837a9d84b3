"""The names that a loop carries from one iteration to the next."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64, DType
from npujax.pypto import joins, scalars
from npujax.pypto.aggregates import Struct
from npujax.pypto.builder import Builder
from npujax.pypto.objects import TileValue, Unusable


class Loop:
    """One reading of a loop.

    A name that holds a handle may be given others, as when two tiles swap. `revised` then has a model that
    covers them too, or None if there is none, and the loop must be read again with these `models`.
    """

    def __init__(
        self,
        build: Builder,
        before: dict[str, Any],
        changed: list[str],
        counter: str | None,
        models: dict[str, Any],
    ) -> None:
        self.build, self.end, self.next_iteration = build, ir.Label(), ir.Label()
        self.revised: dict[str, Any] = {}
        self._older = {statement.result for statement in build.prologue if isinstance(statement, ir.Let)}
        self._carried: dict[str, Any] = {}
        for name in changed:
            value = before.get(name)
            if name == counter:
                is_integer = isinstance(value, ir.Value) and value.dtype.kind in ("int", "uint")
                value = build.convert(value, I64) if is_integer else None  # type: ignore[arg-type]
            if (_is_scalars(value) or isinstance(value, joins.Handle)) and joins.can_copy(
                models.get(name, value)
            ):
                self._carried[name] = joins.copied(build, value, models.get(name))
        lost = Unusable(
            f"the loop at line {build.at.line} sets it, and before that it held nothing of that type to carry"
        )
        self.names_after = before | dict.fromkeys(changed, lost) | self._carried

    def names_inside(self) -> dict[str, Any]:
        return self.names_after | {name: joins.copied(self.build, x) for name, x in self._carried.items()}

    def carry(self, names: dict[str, Any]) -> None:
        for name, variable in self._carried.items():
            if isinstance(variable, joins.Handle):
                self._carry_handle(name, variable, names[name])
            else:
                self._carry_scalars(name, variable, names[name])

    def _carry_handle(self, name: str, variable: joins.Handle, value: Any) -> None:
        both = joins.common_handle([self.revised.get(name, variable), value])
        if both is None or not self._older.issuperset(_state_of(both)):
            self.revised[name] = None
        elif joins.members_of(both) != joins.members_of(variable):
            self.revised[name] = both
        else:
            joins.assign(self.build, variable, value)

    def _carry_scalars(self, name: str, variable: Any, value: Any) -> None:
        if isinstance(variable, tuple) and type(value) is type(variable) and len(value) == len(variable):
            for pair in zip(variable, value, strict=True):
                self._carry_scalars(name, *pair)
        elif (
            isinstance(variable, ir.Var)
            and isinstance(value, ir.Value)
            and _widens(value.dtype, variable.dtype)
        ):
            joins.assign(self.build, variable, value)
        elif isinstance(value, Unusable):
            raise self.build.refuse("type", f"the loop cannot carry {name}: {value.reason}")
        else:
            message = (
                f"{name} enters the loop as {scalars.kind_of(variable)}, but becomes {scalars.kind_of(value)}"
            )
            raise self.build.refuse(
                "type", message, help="cast it back; literals are i64 or f32, so `x + 1` is i64"
            )


def _state_of(handle: joins.Handle) -> list[ir.Var]:
    """A variable of each tile or struct that the handle may be, which tells when that was made."""
    if isinstance(handle, Struct):
        fields = (next(iter(record.fields.values())) for record in handle.records)
        return [field[0] if isinstance(field, tuple) else field for field in fields]
    return [slot.valid[0] for slot in handle.slots] if isinstance(handle, TileValue) else []


def _widens(source: DType, target: DType) -> bool:
    both_integers = {source.kind, target.kind} <= {"int", "uint"}
    return source == target or (both_integers and source.bits < target.bits)


def _is_scalars(value: Any) -> bool:
    return all(map(_is_scalars, value)) if isinstance(value, tuple) else isinstance(value, ir.Value)
