"""The arithmetic of a transfer from Acc: ReLU, then a scale, then rounding to the target's type."""

from __future__ import annotations

from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, BOOL, F8E4M3FN, F16, F32, I8, I32, I64, U8, U32, U64, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.pypto import scalars, storage, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, TileValue, member
from npujax.pypto.operation import bounded
from npujax.pypto.terms import Term, values
from npujax.pypto.types import HF8, ElementType, ReluPreMode, StorageType, held_as
from npujax.targets import SCALING

_UNSCALED_TARGETS: dict[DType, tuple[ElementType, ...]] = {F32: (F32, F16, BF16), I32: (I32, F16, BF16)}
_SCALED_TARGETS: dict[DType, tuple[ElementType, ...]] = {
    F32: (I8, U8, F16, BF16, F32, F8E4M3FN, HF8),
    I32: (I8, U8, F16, BF16),
}
_MOST_SCALES = 512
_SCALES_ALIGNMENT = 16
# The fields of a word in a Scaling tile. Its low half is a float32, the factor.
OFFSET_BIT = 37
OFFSET_WIDTH = 9
SIGN_BIT = 46


class _Quantisation(NamedTuple):
    """What `scale=` stands for. Each part is a scalar, or a row with an element for each column."""

    factor: ir.Value
    offset: ir.Value | None = None  # for 8-bit integer targets
    is_signed: ir.Value | None = None  # None leaves that to the target's type


def read_converted(
    build: Builder, acc: ir.Region, target: ElementType, *, relu_pre_mode: Any = None, scale: Any = None
) -> ir.Value:
    """Read a region of Acc, and return its elements as they reach a tensor or tile of type `target`.

    Call it inside the transfer's instruction, whose locks must cover `scale` if that is a tile.
    """
    target = target if isinstance(target, StorageType) else held_as(target)
    _check_types(build, acc.view.dtype, target, is_scaled=scale is not None)
    if relu_pre_mode is not None:
        member(build, relu_pre_mode, ReluPreMode, "relu_pre_mode")
    quantisation = None if scale is None else _quantisation(build, scale, acc)
    x: ir.Value = build.read(acc)
    if relu_pre_mode is None and scale is None and target == x.dtype:
        return x
    with build.where(build.inside(acc)):
        if relu_pre_mode is not None:
            x = build.apply("relu", x)
        if quantisation:
            x = build.apply("mul", build.cast(x, F32), quantisation.factor)
        if isinstance(target, StorageType):
            return storage.encode(build, x, target, Rounding.ROUND, saturates=False)
        if quantisation and not target.is_float:
            return _as_bytes(build, x, quantisation, target)
        return build.cast(x, target)


def _check_types(build: Builder, source: DType, target: ElementType, is_scaled: bool) -> None:
    allowed = (_SCALED_TARGETS if is_scaled else _UNSCALED_TARGETS).get(source, ())
    if target in allowed:
        return
    how = "with" if is_scaled else "without"
    hint = f"{how} scale= it gives {', '.join(map(str, allowed)) or 'nothing'}"
    if target in _SCALED_TARGETS.get(source, ()):
        hint = "pass scale=, even if it is 1.0"
    raise build.refuse("type", f"an Acc tile of {source} cannot become {target} {how} a scale", help=hint)


def _quantisation(build: Builder, scale: Any, acc: ir.Region) -> _Quantisation:
    """Read `scale=`. An integer is the factor if it is a constant, and otherwise the bits of a float32."""
    if isinstance(scale, TileValue):
        return _from_words(build, _read_words(build, scale, acc))
    if not isinstance(scale, ir.Value):
        hint = "for a scale in each column, load the words into a Mat tile and move that to a Scaling tile"
        raise build.refuse("type", f"scale is a number or a tile, not {scalars.kind_of(scale)}", help=hint)
    if isinstance(scale, ir.Const) and scale.dtype != BOOL:
        factor = build.convert(scale, F32)
    elif scale.dtype in (I32, I64, U32, U64):
        factor = build.bitcast(build.cast(scale, U32), F32)
    elif scale.dtype == F32:
        factor = scale
    else:
        message = f"a run-time scale is an f32, or its bits in an i32 or i64, but this is {scale.dtype}"
        raise build.refuse("type", message, help="declare it pl.DT_FP32")
    return _Quantisation(_truncated(build, factor))


def _truncated(build: Builder, factor: ir.Value) -> ir.Value:
    return build.call("truncate_factor", [factor], ir.Var(F32, factor.shape))


def _read_words(build: Builder, tile: TileValue, acc: ir.Region) -> ir.Value:
    """Return a row with a word of a Scaling tile for each column of `acc`."""
    if tile.space is not SCALING or tile.view.dtype not in (I64, U64):
        raise build.refuse("type", f"the scale {tile.name} must be an i64 tile in pl.MemorySpace.Scaling")
    rows, count = tile.view.shape
    if rows != 1 or count % _SCALES_ALIGNMENT or count > _MOST_SCALES:
        wanted = f"[1, N], with N a multiple of {_SCALES_ALIGNMENT} and at most {_MOST_SCALES}"
        message = f"the scale {tile.name} must have the shape {wanted}, not {[rows, count]}"
        raise build.refuse("shape", message, help="there is one word for each column, and none for a row")
    needed = acc.valid[1]
    message = f"the scale {tile.name} has {count} words, but {{}} columns of {acc.name} are valid"
    build.require(values(Term(build, needed) <= count), "out-of-bounds", message, (needed,))
    used = tiles.region(build, tile, valid=(ONE, needed))
    columns = acc.view.shape[1]
    words = build.read(bounded(used, (1, min(count, columns))))
    if count < columns:  # Acc is wider than it is valid, so pad the row with zeros
        padded = ir.Var(words.dtype, (1, columns))
        words = build.call("pack_rows", [words, ir.Const(count, I64)], padded, length=columns)
    return build.cast(words, I64)


def _from_words(build: Builder, words: ir.Value) -> _Quantisation:
    factor = build.bitcast(build.cast(words, U32), F32)
    # Shifting the field to the top and back extends its sign.
    at_the_top = build.apply("shl", words, 64 - OFFSET_BIT - OFFSET_WIDTH)
    offset = build.apply("shr", at_the_top, 64 - OFFSET_WIDTH)
    is_signed = build.test("ne", build.apply("and", words, 1 << SIGN_BIT), 0)
    return _Quantisation(_truncated(build, factor), build.cast(offset, F32), is_signed)


def _as_bytes(build: Builder, scaled: ir.Value, quantisation: _Quantisation, target: DType) -> ir.Value:
    """Round to 8-bit integers, ties to even, and saturate."""
    if quantisation.offset is not None:
        scaled = build.apply("add", scaled, quantisation.offset)

    def saturated(dtype: DType) -> ir.Value:
        return build.cast(build.cast(scaled, dtype, Rounding.RINT, Overflow.SATURATE), target)

    if quantisation.is_signed is None:
        return saturated(target)
    return build.select(quantisation.is_signed, saturated(I8), saturated(U8))
