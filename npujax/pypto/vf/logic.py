"""The `vf` operations that take either registers or masks, and combine or choose their bits."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.pypto.builder import Builder
from npujax.pypto.vf import masking, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import MergeMode
from npujax.pypto.vf.registers import ZEROS, Mask, Register


def _bitwise(
    op: str, call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None, dtype: Any = None
) -> Register | Mask:
    masking.require_zeroing(call, mode)
    mask = call.mask(preg)
    if isinstance(src0, Mask):
        return _on_masks(call.build, op, mask, src0, call.mask(src1, "its second source"))
    first = call.labelled(call.register(src0), dtype)
    second = call.register(src1, "its second source")
    known = _known_bytes(op, first.row, second.row)
    if known:
        return masking.chosen(call.build, mask, first.with_row(known))
    return _on_registers(call.build, op, mask, first, second)


def _not(call: Call, src: Any, preg: Any, mode: Any = None) -> Register | Mask:
    masking.require_zeroing(call, mode)
    if isinstance(src, Mask):
        return _on_masks(call.build, "not", call.mask(preg), src)
    return _on_registers(call.build, "not", call.mask(preg), call.register(src))


def _known_bytes(op: str, first: rows.Row, second: rows.Row) -> rows.Row | None:
    """Return the result if each of its bytes is a source's. That is how narrowed floats are joined."""
    if first == second:
        return ZEROS if op == "xor" else first
    if op == "and" or any(a and b for a, b in zip(first, second, strict=True)):
        return None
    return tuple(a or b for a, b in zip(first, second, strict=True))


def _on_registers(build: Builder, op: str, mask: Mask, *sources: Register) -> Register:
    label = sources[0].dtype
    dtype = label.unsigned if label.is_float else label
    # Inactive lanes are cleared before their bits are taken, since a NaN there would call for an exact run.
    cleared = [masking.chosen(build, mask, sources[0].with_row(source.row)) for source in sources]
    result: ir.Value = build.apply(op, *(source.operand(build, dtype) for source in cleared))
    if op == "not":
        result = masking.filled(build, mask.active(build, dtype.itemsize), result)
    return sources[0].with_row(Register.of(result).row)


def _on_masks(build: Builder, op: str, mask: Mask, *sources: Mask) -> Mask:
    width = mask.width  # the result has no bit that the mask cannot have
    flags = build.apply(op, *(source.active(build, width) for source in sources))
    return sources[0].with_flags(masking.both(build, mask.active(build, width), flags), width)


def _chosen_bits(build: Builder, mask: Mask, first: Mask, second: Mask) -> Mask:
    width = math.gcd(first.width, second.width)
    active = mask.active(build, width)
    if isinstance(active, ir.Const):
        return first if active == TRUE else second
    flags = build.select(active, first.active(build, width), second.active(build, width))
    return first.with_flags(flags, width)


def _select(call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None) -> Register | Mask:
    masking.require_zeroing(call, mode)
    mask = call.mask(preg)
    if isinstance(src0, Mask):
        return _chosen_bits(call.build, mask, src0, call.mask(src1, "its second source"))
    return masking.chosen(call.build, mask, call.register(src0), call.register(src1, "its second source").row)


def _move(call: Call, src: Any, preg: Any = None, mode: Any = None) -> Register | Mask:
    mask = masking.mask_or_all(call, preg)
    mode = call.option(mode, MergeMode.MERGING, "mode")
    if isinstance(src, Mask):
        return _chosen_bits(call.build, mask, src, src.with_flags(FALSE, 1))
    source = call.register(src)
    if mode is MergeMode.ZEROING and preg is not None:
        hint = "it keeps the inactive lanes; vf.select can take them from a register of zeros"
        raise call.refuse("type", "does not take MergeMode.ZEROING for registers", hint)
    kept = masking.kept_bytes(call, mask, mode, source.dtype.itemsize)
    return masking.chosen(call.build, mask, source, kept)


def _move_merg(call: Call, dst: Any, src: Any, preg: Any, mode: Any = None) -> Register | Mask:
    return _select(call, src, dst, preg)


HANDLERS: dict[str, Handler] = {
    "and_": partial(_bitwise, "and"),
    "or_": partial(_bitwise, "or"),
    "xor": partial(_bitwise, "xor"),
    "not_": _not,
    "select": _select,
    "move": _move,
    "copy": _move,
    "move_merg": _move_merg,
    "move_acc": _move_merg,
}
