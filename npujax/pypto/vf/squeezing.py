"""`vf.squeeze` and `vf.unsqueeze`, and the register AR, which counts the bytes that squeezes have kept.

A squeeze with STORE_REG then awaits the unaligned store that appends its lanes.
"""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BY_NAME, I32, I64
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO
from npujax.pypto.operation import INTEGERS
from npujax.pypto.terms import Term
from npujax.pypto.vf import masking, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import SqueezeMode
from npujax.pypto.vf.registers import Register


def _ar(build: Builder) -> ir.Var:
    return build.special_register("ar", ZERO)


def get_spr(build: Builder) -> ir.Value:
    """Return the value of AR."""
    return build.copy(_ar(build))


def _clear_spr(call: Call) -> None:
    call.build.emit(ir.Assign, _ar(call.build), ZERO)


def awaiting_store(call: Call) -> ir.Var:
    """Return the variable with the bytes of the squeeze that awaits its store. It is negative for none."""
    return call.outermost.state("awaiting store")


def _squeeze(call: Call, src: Any, preg: Any, gather_mode: Any = None, dtype: Any = None) -> Register:
    """Return the active lanes, packed from lane 0 on."""
    build = call.build
    source = call.labelled(call.register(src), dtype)
    element = source.type_to_move
    active = call.mask(preg).read(build, element.itemsize)
    kept = masking.filled(build, active, source.operand(build, element))
    packed = ir.Var(element, kept.shape)
    count = ir.Var(I64)
    build.call("squeeze_lanes", [kept, active], packed, count)
    if call.option(gather_mode, SqueezeMode.NO_STORE_REG, "gather_mode") is SqueezeMode.STORE_REG:
        _add_to_ar(call, Term(build, count) * element.itemsize)
    return source.with_row(rows.row_of(packed))


def _add_to_ar(call: Call, size: Term) -> None:
    build = call.build
    follows_another = Term(build, awaiting_store(call)) >= 0
    message = "this vf.squeeze with STORE_REG follows another, with no vf.store_unalign between"
    hint = "let the two alternate, or pass NO_STORE_REG; the core may hang otherwise"
    build.probe(follows_another.value, "unaligned-sequence", message, (), hint, "error")
    build.emit(ir.Assign, awaiting_store(call), size.value)
    build.emit(ir.Assign, _ar(build), (size + _ar(build)).value)


def _unsqueeze(call: Call, mask: Any, dtype: Any = None) -> Register:
    """Return in each lane the number of active lanes below it."""
    build = call.build
    given = call.mask(mask)
    element = call.element_type(dtype or BY_NAME[f"i{8 * given.made_for}"], INTEGERS)
    active = given.read(build, element.itemsize)
    counts = build.call("count_below", [active], ir.Var(I32, active.shape))
    return Register.of(build.cast(counts, element))


HANDLERS: dict[str, Handler] = {"squeeze": _squeeze, "unsqueeze": _unsqueeze, "clear_spr": _clear_spr}
