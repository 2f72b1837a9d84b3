"""The `vf` operations that combine the lanes of a register: sums, extremes and histograms."""

from __future__ import annotations

from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I16, I32, U8, U16, U32
from npujax.ops.identities import identity_value
from npujax.pypto.operation import FLOATS
from npujax.pypto.vf import masking, rows
from npujax.pypto.vf.arithmetic import PRODUCTS
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import BinType, HistType
from npujax.pypto.vf.registers import BLOCKS, REGISTER_BYTES, Register, lane_count

_SUMMED_IN = {I16: I32, U16: U32}


def _active_lanes(call: Call, source: Register, preg: Any, op: str) -> ir.Value:
    """Return all lanes, with the identity of `op` in the inactive ones."""
    active = call.mask(preg).active(call.build, source.dtype.itemsize)
    return masking.filled(call.build, active, source.read(call.build), identity_value(op, source.dtype))


def _reduced(call: Call, lanes: ir.Value, op: str, count: int) -> ir.Value:
    """Return the results of `count` equal groups of neighbours."""
    return call.build.call("reduce_lanes", [lanes], ir.Var(lanes.dtype, (count,)), op=op, count=count)


def _in_first_lanes(*values: ir.Value) -> Register:
    return Register(rows.padded(rows.join(map(rows.row_of, values)), REGISTER_BYTES), values[0].dtype)


def _reduce(
    op: str, call: Call, src: Any, preg: Any, datablock: Any = None, merge_mode: Any = None, dtype: Any = None
) -> Register:
    """Return the result in lane 0 and an extreme's index in lane 1, or else a result for each block."""
    build = call.build
    source = call.register(src)
    names_wider_sum = op == "add" and dtype == _SUMMED_IN.get(source.dtype)
    source = call.source(source if names_wider_sum else call.labelled(source, dtype), PRODUCTS)
    element = source.dtype
    masking.require_zeroing(call, merge_mode)
    lanes = _active_lanes(call, source, preg, op)
    if call.flag(datablock, "datablock"):
        return _in_first_lanes(_reduced(call, lanes, op, BLOCKS))
    if op == "add":
        return _in_first_lanes(_reduced(call, build.cast(lanes, _SUMMED_IN.get(element, element)), op, 1))
    index = ir.Var(element.unsigned if element.is_float else element, (1,))
    active = preg.read(build, element.itemsize)
    build.call("find_lane", [lanes, active], index, largest=op == "maximum", dtype=index.dtype)
    return _in_first_lanes(_reduced(call, lanes, op, 1), index)


def _pair_reduce_sum(call: Call, src: Any, preg: Any, mode: Any = None) -> Register:
    source = call.source(src, FLOATS)
    masking.require_zeroing(call, mode)
    lanes = _active_lanes(call, source, preg, "add")
    return _in_first_lanes(_reduced(call, lanes, "add", lane_count(source.dtype) // 2))


def _histograms(call: Call, src: Any, preg: Any, bin_type: Any = None, hist_type: Any = None) -> Register:
    build = call.build
    before = masking.accumulator(call).operand(build, U16)
    active = call.mask(preg).read(build, 1)
    values = masking.filled(build, active, call.register(src).operand(build, U8))
    size = lane_count(U16)
    first = 0 if call.option(bin_type, BinType.BIN0, "bin_type") is BinType.BIN0 else size
    accumulates = call.option(hist_type, HistType.ACCUMULATE, "hist_type") is HistType.ACCUMULATE
    counts = ir.Var(U16, (size,))
    build.call("count_bytes", [values, active], counts, first=first, size=size, accumulates=accumulates)
    return Register.of(build.apply("add", before, counts))


def _histogram_acc(
    call: Call, dst: Any, src: Any, preg: Any, bin_type: Any = None, hist_type: Any = None
) -> Register:
    return _histograms(call.into(dst), src, preg, bin_type, hist_type)


HANDLERS: dict[str, Handler] = {
    "reduce_sum": partial(_reduce, "add"),
    "reduce_max": partial(_reduce, "maximum"),
    "reduce_min": partial(_reduce, "minimum"),
    "pair_reduce_sum": _pair_reduce_sum,
    "histograms": _histograms,
    "histogram_acc": _histogram_acc,
}
