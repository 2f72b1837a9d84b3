"""The matmul family: `matmul`, `matmul_acc`, `matmul_mx` and `matmul_mx_acc`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, I8, I32, DType
from npujax.ops.sizes import MX_RUN
from npujax.pypto import scalars, storage, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, TileValue, declared_type
from npujax.pypto.phases import phased
from npujax.pypto.terms import Term, values
from npujax.pypto.types import FP4E1M2, FP4E2M1, FP8E8M0, HF8, AccPhase, ElementType
from npujax.targets import BIAS, L0A, L0B, L0C, SCALE_LEFT, SCALE_RIGHT, CoreKind, Pipe

_LONGEST = 4095  # of M, K and N
_SCALE_ADDRESS_DIVISOR = 16  # the scales of an operand lie at its address >> 4

# Two operands may be multiplied if their types are in one family. Each family has its type of Acc.
Families = dict[tuple[ElementType, ...], DType]
_FP8 = (F8E4M3FN, F8E5M2)
_PLAIN: Families = {(F16,): F32, (BF16,): F32, (F32,): F32, (HF8,): F32, _FP8: F32, (I8,): I32}
_MX: Families = {_FP8: F32, (FP4E2M1, FP4E1M2): F32}


class _Operand(NamedTuple):
    """A tile, and the rows and columns of it that the product uses."""

    tile: TileValue
    extents: tuple[ir.Value, ir.Value]


class _Size(NamedTuple):
    """One axis of a tile: how much of it is valid, and how long it is."""

    valid: Term
    whole: Term

    @property
    def has_tail(self) -> Term:
        return self.valid < self.whole


def matmul(
    build: Builder, dst_tile: Any, lhs_tile: Any, rhs_tile: Any, *bias: Any, phase: Any = None
) -> None:
    if len(bias) > 1:
        raise build.refuse("type", "pl.matmul takes at most four tiles", help="pass phase= by its name")
    _multiply(build, "pl.matmul", dst_tile, lhs_tile, rhs_tile, phase, bias=bias[0] if bias else None)


def matmul_acc(
    build: Builder, dst_tile: Any, acc_tile: Any, lhs_tile: Any, rhs_tile: Any, *, phase: Any = None
) -> None:
    _multiply(build, "pl.matmul_acc", dst_tile, lhs_tile, rhs_tile, phase, acc=tiles.tile_of(build, acc_tile))


def matmul_mx(
    build: Builder,
    dst_tile: Any,
    lhs_tile: Any,
    rhs_tile: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    phase: Any = None,
) -> None:
    _multiply(build, "pl.matmul_mx", dst_tile, lhs_tile, rhs_tile, phase, scales=(scale_a, scale_b))


def matmul_mx_acc(
    build: Builder,
    dst_tile: Any,
    acc_tile: Any,
    lhs_tile: Any,
    rhs_tile: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    phase: Any = None,
) -> None:
    acc = tiles.tile_of(build, acc_tile)
    _multiply(
        build, "pl.matmul_mx_acc", dst_tile, lhs_tile, rhs_tile, phase, acc=acc, scales=(scale_a, scale_b)
    )


def set_mm_layout_transform(build: Builder, *, enabled: Any) -> None:
    """Do nothing: it only changes the order in which Acc is drained."""
    scalars.scalar(build, enabled, "enabled")


def _multiply(
    build: Builder,
    name: str,
    dst: Any,
    lhs: Any,
    rhs: Any,
    phase: Any,
    *,
    acc: TileValue | None = None,
    bias: Any = None,
    scales: tuple[Any, ...] = (),
) -> None:
    """Emit one instruction of the family. `lhs` sets M and K by its valid shape, and `rhs` sets N."""
    tiles.require_core(build, name, CoreKind.CUBE)
    tiles.tile_in(build, dst, f"the result of {name}", L0C)
    tiles.tile_in(build, lhs, f"the left operand of {name}", L0A)
    tiles.tile_in(build, rhs, f"the right operand of {name}", L0B)
    _check_types(build, name, dst, lhs, rhs, _MX if scales else _PLAIN)
    m, k, n = _agreed_extents(build, name, dst, lhs, rhs)
    left = _Operand(lhs, (m, k))
    right = _Operand(rhs, (k, n))
    start = None
    if acc is not None:
        start = _Operand(tiles.tile_in(build, acc, f"the sum of {name}", L0C), (m, n))
        _check_in_place(build, name, dst, acc, phase)
    elif bias is not None:
        start = _Operand(_bias(build, name, bias), (ONE, n))
    if start:
        _check_start(build, name, start, dst)
    scale_operands = _scales(build, name, left, right, *scales) if scales else []

    with build.into([]) as body:
        factors = [_read_numbers(build, factor) for factor in (left, right)]
        first = build.read(_region(build, start)) if start else ir.Const(0, dst.view.dtype)
        codes = [build.read(_region(build, scale)) for scale in scale_operands]
        total = ir.Var(dst.view.dtype, dst.view.shape)
        build.call("matmul", [*factors, first, m, k, n, *codes], total, shape=total.shape)
        build.emit(ir.WriteRegion, _region(build, _Operand(dst, (m, n))), total)
    with phased(build, Pipe.M, phase, dst, acc, lhs, rhs, bias, *scales) as handshake:
        build.emit(ir.Instruction, tuple(body), name, Pipe.M, (m, n), handshake)


def _region(build: Builder, operand: _Operand) -> ir.Region:
    """Return an operand as the Cube sees it: with the pitch of `compact=1`, whatever its type says."""
    return tiles.stored_region(build, operand.tile, compactly=True, valid=operand.extents)


def _read_numbers(build: Builder, factor: _Operand) -> ir.Value:
    """Read a factor. The codes of a storage type become float16, which holds all their values."""
    region = _region(build, factor)
    elements = build.read(region)
    if factor.tile.is_packed:
        elements = storage.unpack(build, elements, region.inner_axis)
    return storage.decode(build, elements, factor.tile.storage, F16) if factor.tile.storage else elements


def _check_types(
    build: Builder, name: str, dst: TileValue, lhs: TileValue, rhs: TileValue, families: Families
) -> None:
    left = declared_type(lhs)
    right = declared_type(rhs)
    family = next((each for each in families if left in each and right in each), None)
    if family is None:
        choices = "; ".join(" or ".join(map(str, each)) for each in families)
        hint = f"both operands must be in one of these groups: {choices}"
        raise build.refuse("type", f"{name} does not multiply {left} by {right}", help=hint)
    if declared_type(dst) != families[family]:
        message = f"{name} of {left} gives {families[family]}, but {dst.name} holds {declared_type(dst)}"
        raise build.refuse("type", message, help="the store or move from Acc converts the result")


def _sizes(build: Builder, tile: TileValue) -> list[_Size]:
    pairs = zip(tiles.region(build, tile).valid, tiles.shape_of(build, tile), strict=True)
    return [_Size(Term(build, valid), Term(build, whole)) for valid, whole in pairs]


def _agreed_extents(
    build: Builder, name: str, dst: TileValue, lhs: TileValue, rhs: TileValue
) -> list[ir.Value]:
    """Return M, K and N, and require that the valid shapes of all three tiles agree on them.

    The chip takes M and K from `lhs` and N from `rhs`, and ignores the other three sizes. So if only one of
    two tiles is narrowed to a tail, and the product stays within what was moved, that is just a warning.
    """
    m, k = _sizes(build, lhs)
    depth, n = _sizes(build, rhs)
    rows, columns = _sizes(build, dst)
    pairs = [(m, rows), (k, depth), (n, columns)]
    moved_depth = depth.valid if rhs.compact == 1 else depth.whole
    fits = [m.valid <= rows.whole, k.valid <= moved_depth, n.valid <= columns.whole]
    is_explained = [one.valid.equals(other.valid) | one.has_tail | other.has_tail for one, other in pairs]
    all_agree = functools.reduce(operator.and_, (one.valid.equals(other.valid) for one, other in pairs))

    shape = "[{}, {}]"
    product = f"{name} multiplies {lhs.name} {shape} by {rhs.name} {shape} into {dst.name} {shape}"
    shown = tuple(size.valid.value for size in (m, k, depth, n, rows, columns))
    message = f"{product}, but these valid shapes do not agree"
    hint = "give all three tiles their valid shapes with pl.set_validshape, before the moves and the product"
    build.require(values(*fits, *is_explained), "shape", message, shown, hint)
    build.probe(build.apply("not", all_agree.value), "shape", message, shown, hint)

    # An M or N of 0 does nothing, as an empty transfer does. A K of 0 would leave the result undefined.
    in_range = values(k.valid >= 1, *(size.valid <= _LONGEST for size in (m, k, n)))
    message = f"{product}, but M, K and N must lie in 1..{_LONGEST}"
    build.require(in_range, "out-of-bounds", message, shown, "skip an empty product, and split a long one")
    return values(m.valid, k.valid, n.valid)


def _require_room(build: Builder, name: str, operand: _Operand) -> None:
    shape = tiles.shape_of(build, operand.tile)
    fits = [(Term(build, size) <= whole).value for size, whole in zip(operand.extents, shape, strict=True)]
    message = f"{name} reads [{{}}, {{}}] of {operand.tile.name}, whose shape is [{{}}, {{}}]"
    build.require(fits, "shape", message, (*operand.extents, *shape))


def _bias(build: Builder, name: str, given: Any) -> TileValue:
    bias = tiles.tile_in(build, given, f"the bias of {name}", BIAS)
    if bias.view.shape[0] != 1:
        message = f"{name} needs the bias {bias.name} as one row, not {list(bias.view.shape)}"
        raise build.refuse("shape", message, help="give it the shape [1, N]: it is added to every row")
    return bias


def _check_start(build: Builder, name: str, start: _Operand, dst: TileValue) -> None:
    """Check the earlier sum or the bias, to which the products are added."""
    wanted = declared_type(dst)
    actual = declared_type(start.tile)
    if actual != wanted:
        raise build.refuse(
            "type", f"{name} needs {start.tile.name} as {wanted}, like {dst.name}, not {actual}"
        )
    _require_room(build, name, start)


def _check_in_place(build: Builder, name: str, dst: TileValue, acc: TileValue, phase: Any) -> None:
    """With a phase, require the sum to stay where it is: the unit flag belongs to those bytes."""
    if phase not in (AccPhase.Partial, AccPhase.Final):
        return
    written = tiles.first_byte(build, dst.view)
    read = tiles.first_byte(build, acc.view)
    message = f"{name} with a phase reads {acc.name} at byte {{}}, but writes {dst.name} at byte {{}}"
    hint = "pass the same tile twice"
    build.require(values(written.equals(read)), "phase-mismatch", message, (read.value, written.value), hint)


def _scales(
    build: Builder, name: str, left: _Operand, right: _Operand, scale_a: Any, scale_b: Any
) -> list[_Operand]:
    """Return the scales of both factors, one for each run of 32 along K."""
    m, k = left.extents
    _, n = right.extents
    pair = 2 * MX_RUN
    message = f"{name} needs a K that is a multiple of {pair}, but {left.tile.name} has {{}} valid columns"
    is_whole = (Term(build, k) % pair).equals(0)
    build.require(values(is_whole), "misaligned", message, (k,), "pad both operands with zeros along K")
    runs = (Term(build, k) // MX_RUN).value
    of_left = _Operand(tiles.tile_in(build, scale_a, f"the left scale of {name}", SCALE_LEFT), (m, runs))
    of_right = _Operand(tiles.tile_in(build, scale_b, f"the right scale of {name}", SCALE_RIGHT), (runs, n))
    _check_scale(build, name, of_left, left.tile)
    _check_scale(build, name, of_right, right.tile)
    return [of_left, of_right]


def _check_scale(build: Builder, name: str, scale: _Operand, factor: TileValue) -> None:
    """Check a scale tile. The chip ignores the one that is passed, so it must lie where the chip looks."""
    tile = scale.tile
    if tile.storage != FP8E8M0:
        raise build.refuse("type", f"{name} needs {tile.name} as {FP8E8M0}, not {declared_type(tile)}")
    _require_room(build, name, scale)
    wanted = tiles.first_byte(build, factor.view) // _SCALE_ADDRESS_DIVISOR
    actual = tiles.first_byte(build, tile.view)
    message = f"{name} reads the scales of {factor.name} at byte {{}}, but {tile.name} is at byte {{}}"
    hint = "place each scale tile at its operand's address >> 4"
    build.require(values(actual.equals(wanted)), "misaligned", message, (wanted.value, actual.value), hint)


HANDLERS: dict[str, Callable[..., Any]] = {
    **{handler.__name__: handler for handler in (matmul, matmul_acc, matmul_mx, matmul_mx_acc)},
    "system.set_mm_layout_transform": set_mm_layout_transform,
}
