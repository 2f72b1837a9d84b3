"""Converts between the flags of a mask and the bytes that hold them in UB, lowest bit first."""

from __future__ import annotations

import functools

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I32, U8
from npujax.pypto.builder import Builder
from npujax.pypto.vf import rows
from npujax.pypto.vf.rows import Row


def unpacked(build: Builder, data: Row) -> Row:
    """Return a flag for each bit of the bytes."""
    octets = rows.read(build, rows.repeated(data, 1, 8), U8)
    numbers = build.cast(build.apply("and", build.iota(I32, octets.shape, axis=0), 7), U8)
    bits = build.apply("and", build.apply("shr", octets, numbers), 1)
    return rows.row_of(build.test("ne", bits, 0))


def packed(build: Builder, flags: Row) -> Row:
    """Return a byte for every eight flags."""
    zero = ir.Const(0, U8)
    terms = [
        build.select(rows.read(build, flags[bit::8], BOOL), ir.Const(1 << bit, U8), zero)
        for bit in range(8)
        if any(flags[bit::8])
    ]
    if not terms:
        return rows.zeros(len(flags) // 8)
    return rows.row_of(functools.reduce(functools.partial(build.apply, "or"), terms))
