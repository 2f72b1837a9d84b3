"""Loop-carried names: those that a loop assigns, and that keep their value into the next iteration."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64, DType
from npujax.pypto import joins, scalars
from npujax.pypto.aggregates import Struct
from npujax.pypto.builder import Builder
from npujax.pypto.objects import TileValue, Unusable


class Loop:
    """The labels and carried variables of a loop, during one attempt to read its body.

    The body may give a name another handle, as when two tiles swap, which its variables cannot yet hold.
    `widened` then has a handle that covers both, or None if the name cannot be carried. The reader passes
    these as `handles` to a new attempt, until nothing more is widened.
    """

    def __init__(
        self,
        build: Builder,
        before: dict[str, Any],
        assigned: list[str],
        counter: str | None,
        handles: dict[str, joins.Handle | None],
    ) -> None:
        self.build = build
        self.end = ir.Label()
        self.next_iteration = ir.Label()
        self.widened: dict[str, joins.Handle | None] = {}
        self._made_before = {each.result for each in build.prologue if isinstance(each, ir.Let)}
        self._carried: dict[str, Any] = {}
        for name in assigned:
            value: Any = before.get(name)
            if name == counter:
                is_integer = isinstance(value, ir.Value) and scalars.is_integer_type(value.dtype)
                value = build.convert(value, I64) if is_integer else None
            has_carried_type = _is_scalars(value) or isinstance(value, joins.Handle)
            if has_carried_type and joins.can_copy(handles.get(name, value)):
                self._carried[name] = joins.copied(build, value, name, like=handles.get(name))
        lost = Unusable(
            f"the loop at line {build.at.line} sets it, and before that it held nothing of that type to carry"
        )
        self.names_after = before | dict.fromkeys(assigned, lost) | self._carried

    def names_inside(self) -> dict[str, Any]:
        """Return the names at the top of the body. They are copies, so that `carry` can swap two."""
        copies = {name: joins.copied(self.build, value, name) for name, value in self._carried.items()}
        return self.names_after | copies

    def carry(self, names: dict[str, Any]) -> None:
        """Assign the carried variables from `names`, where an iteration ends."""
        for name, variable in self._carried.items():
            if isinstance(variable, joins.Handle):
                self._carry_handle(name, variable, names[name])
            else:
                self._carry_scalars(name, variable, names[name])

    def _carry_handle(self, name: str, variable: joins.Handle, value: Any) -> None:
        both = joins.joined_handle([self.widened.get(name, variable), value])
        if both is None or not self._was_made_before(both):
            self.widened[name] = None
        elif joins.members_of(both) != joins.members_of(variable):
            self.widened[name] = both
        else:
            joins.assign(self.build, variable, value)

    def _was_made_before(self, handle: joins.Handle) -> bool:
        """Whether each member is older than the loop, which shows in any one of its variables."""
        if isinstance(handle, TileValue):
            return all(slot.valid[0] in self._made_before for slot in handle.slots)
        if isinstance(handle, Struct):
            first_fields = (next(iter(record.fields.values())) for record in handle.records)
            return all(scalars.as_tuple(field)[0] in self._made_before for field in first_fields)
        return True

    def _carry_scalars(self, name: str, variable: Any, value: Any) -> None:
        if isinstance(variable, tuple) and type(value) is type(variable) and len(value) == len(variable):
            for variable_item, item in zip(variable, value, strict=True):
                self._carry_scalars(name, variable_item, item)
            return
        if isinstance(value, Unusable):
            raise self.build.refuse("type", f"the loop cannot carry {name}: {value.reason}")
        are_scalars = isinstance(variable, ir.Var) and isinstance(value, ir.Value)
        if not are_scalars or not _widens(value.dtype, variable.dtype):
            before = scalars.kind_of(variable)
            message = f"{name} enters the loop as {before}, but becomes {scalars.kind_of(value)}"
            hint = "cast it back; literals are i64 or f32, so `x + 1` is i64"
            raise self.build.refuse("type", message, help=hint)
        joins.assign(self.build, variable, value)


def _widens(source: DType, target: DType) -> bool:
    """Whether `target` is the same type as `source`, or a wider integer."""
    are_integers = scalars.is_integer_type(source) and scalars.is_integer_type(target)
    return source == target or (are_integers and source.bits < target.bits)


def _is_scalars(value: Any) -> bool:
    """Whether it is a scalar, or a tuple of nothing else."""
    return all(map(_is_scalars, value)) if isinstance(value, tuple) else isinstance(value, ir.Value)
