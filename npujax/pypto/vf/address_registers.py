"""`vf.create_addr_reg`, in the spellings of both releases."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import F32
from npujax.pypto import objects, scalars
from npujax.pypto.terms import dot
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.pointers import AddressRegister

_MAX_LOOPS = 4
_PAIRS = [f"{kind}{loop}" for loop in range(_MAX_LOOPS) for kind in ("index", "stride")]
_STRIDES = _PAIRS[1::2]


def _create_addr_reg(call: Call, *args: Any, dtype: Any = None, **named: Any) -> AddressRegister:
    """Return the sum of an index times a stride for each loop.

    Newer releases take only the strides. The indices then count the trips of the loops around the call.
    """
    loops = call.outermost.loops
    if _has_indices(call, args, named):
        numbers = _integers(call, _PAIRS, args, named)
        indices = numbers[::2]
        strides = numbers[1::2]
    else:
        strides = _integers(call, _STRIDES, args, named)
        indices = [loop.trips_done for loop in loops[: len(strides)]]
    if len(indices) != len(strides) or not 1 <= len(strides) <= _MAX_LOOPS:
        problem = f"takes an index and a stride for each of 1 to {_MAX_LOOPS} loops, or only the strides"
        raise call.refuse("type", f"{problem} of the loops around it, of which there are {len(loops)}")
    itemsize = objects.stored_type(call.build, dtype or F32).itemsize
    return AddressRegister(dot(call.build, indices, strides).value, itemsize)


def _has_indices(call: Call, args: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether the arguments are pairs: a loop variable is an index, and each loop has one stride at most."""
    loops = call.outermost.loops
    if any(name.startswith("index") for name in named):
        return True
    if any(index is loop.variable for index in args[::2] for loop in loops):
        return True
    count = len(args) + len(named)
    return bool(args) and count > len(loops) and count % 2 == 0


def _integers(
    call: Call, parameters: list[str], args: tuple[Any, ...], named: dict[str, Any]
) -> list[ir.Value]:
    """Return the arguments that are not None, in the order of their parameters."""
    remaining = parameters[len(args) :]
    for name in named:
        if name not in remaining:
            raise call.refuse("type", f"has no parameter {name}, or is given it twice")
    given = [*args, *map(named.get, remaining)]
    return [scalars.integer(call.build, each, "an index or a stride") for each in given if each is not None]


HANDLERS: dict[str, Handler] = {"create_addr_reg": _create_addr_reg}
