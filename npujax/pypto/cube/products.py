"""The matmul family: `matmul`, `matmul_acc`, `matmul_mx` and `matmul_mx_acc`."""

from __future__ import annotations

import functools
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
from npujax.pypto.types import FP4E1M2, FP4E2M1, FP8E8M0, HF8, AccPhase, StorageType
from npujax.targets import BIAS, L0A, L0B, L0C, SCALE_LEFT, SCALE_RIGHT, CoreKind, Pipe

_LONGEST = 4095  # of M, K and N
_SCALE_ADDRESS_DIVISOR = 16

# Two operands may be multiplied if their types are in one family. Each family has its type of Acc.
Families = dict[tuple[DType | StorageType, ...], DType]
_FP8 = (F8E4M3FN, F8E5M2)
_PLAIN: Families = {(F16,): F32, (BF16,): F32, (F32,): F32, (HF8,): F32, _FP8: F32, (I8,): I32}
_MX: Families = {_FP8: F32, (FP4E2M1, FP4E1M2): F32}


class _Operand(NamedTuple):
    """A tile, and the rows and columns of it that the product uses."""

    tile: TileValue
    extents: tuple[ir.Value, ir.Value]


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
    m, k = tiles.region(build, lhs).valid
    n = tiles.region(build, rhs).valid[1]
    result = _Operand(dst, (m, n))
    left = _Operand(lhs, (m, k))
    right = _Operand(rhs, (k, n))
    _check_extents(build, name, result, left, right)
    start = None
    if acc is not None:
        start = _start(build, name, tiles.tile_in(build, acc, f"the sum of {name}", L0C), dst, (m, n))
        _check_in_place(build, name, dst, acc, phase)
    elif bias is not None:
        start = _start(build, name, tiles.tile_in(build, bias, f"the bias of {name}", BIAS), dst, (ONE, n))
    codes = _scales(build, name, left, right, *scales) if scales else []
    with phased(build, Pipe.M, phase, dst, acc, lhs, rhs, bias, *scales) as handshake:
        with build.into([]) as body:
            factors = [_read_numbers(build, left), _read_numbers(build, right)]
            first = build.read(_region(build, start)) if start else ir.Const(0, dst.view.dtype)
            inputs = [*factors, first, m, k, n, *(build.read(_region(build, each)) for each in codes)]
            total = build.call("matmul", inputs, ir.Var(dst.view.dtype, dst.view.shape), shape=dst.view.shape)
            build.emit(ir.WriteRegion, _region(build, result), total)
        build.emit(ir.Instruction, tuple(body), name, Pipe.M, (m, n), handshake)


def _region(build: Builder, operand: _Operand) -> ir.Region:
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


def _check_extents(build: Builder, name: str, result: _Operand, left: _Operand, right: _Operand) -> None:
    """Require the valid shapes to agree. A tail that only some tiles have is a warning, if it is harmless."""
    m, k = (Term(build, size) for size in left.extents)
    n = Term(build, right.extents[1])
    depth = tiles.region(build, right.tile).valid[0]
    rows, columns = tiles.region(build, result.tile).valid
    whole_m, whole_k = tiles.shape_of(build, left.tile)
    whole_depth, whole_n = tiles.shape_of(build, right.tile)
    whole_rows, whole_columns = tiles.shape_of(build, result.tile)
    allowed = [k <= depth, m <= whole_rows, n <= whole_columns]
    differences = []
    for size, whole, other, other_whole in (
        (m, whole_m, rows, whole_rows),
        (k, whole_k, depth, whole_depth),
        (n, whole_n, columns, whole_columns),
    ):
        has_tail = (size < whole) | (Term(build, other) < other_whole)
        allowed.append(size.equals(other) | has_tail)
        differences.append(build.test("ne", size.value, other))

    shapes = "{} by {} into {}".format(*(f"{each.tile.name} [{{}}, {{}}]" for each in (left, right, result)))
    shown = (m.value, k.value, depth, n.value, rows, columns)
    message = f"{name} multiplies {shapes}, but these valid shapes do not agree"
    hint = "give all three tiles their valid shapes with pl.set_validshape, before the moves and the product"
    build.require(values(*allowed), "shape", message, shown, hint)
    build.probe(
        functools.reduce(functools.partial(build.apply, "or"), differences), "shape", message, shown, hint
    )

    in_range = values(k >= 1, m <= _LONGEST, k <= _LONGEST, n <= _LONGEST)
    message = f"{name} multiplies {shapes}, but M, K and N must lie in 1..{_LONGEST}"
    build.require(in_range, "out-of-bounds", message, shown, "skip an empty product, and split a long one")


def _require_room(build: Builder, name: str, operand: _Operand) -> None:
    shape = tiles.shape_of(build, operand.tile)
    fits = [(Term(build, size) <= whole).value for size, whole in zip(operand.extents, shape, strict=True)]
    message = f"{name} reads [{{}}, {{}}] of {operand.tile.name}, whose shape is [{{}}, {{}}]"
    build.require(fits, "shape", message, (*operand.extents, *shape))


def _start(
    build: Builder, name: str, tile: TileValue, dst: TileValue, extents: tuple[ir.Value, ir.Value]
) -> _Operand:
    """Return the earlier sum or the bias, to which the products are added."""
    if declared_type(tile) != declared_type(dst):
        message = (
            f"{name} needs {tile.name} as {declared_type(dst)}, like {dst.name}, not {declared_type(tile)}"
        )
        raise build.refuse("type", message)
    start = _Operand(tile, extents)
    _require_room(build, name, start)
    return start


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
    """Return the scales of both factors. They must lie where the chip looks, whatever tiles are passed."""
    m, k = left.extents
    message = (
        f"{name} needs a K that is a multiple of {2 * MX_RUN}, but {left.tile.name} has {{}} valid columns"
    )
    is_whole = (Term(build, k) % (2 * MX_RUN)).equals(0)
    build.require(values(is_whole), "misaligned", message, (k,), "pad both operands with zeros along K")
    runs = (Term(build, k) // MX_RUN).value
    found = [
        _Operand(tiles.tile_in(build, scale_a, f"the left scale of {name}", SCALE_LEFT), (m, runs)),
        _Operand(
            tiles.tile_in(build, scale_b, f"the right scale of {name}", SCALE_RIGHT), (runs, right.extents[1])
        ),
    ]
    for scale, factor in zip(found, (left.tile, right.tile), strict=True):
        if scale.tile.storage != FP8E8M0:
            message = f"{name} needs {scale.tile.name} as {FP8E8M0}, not {declared_type(scale.tile)}"
            raise build.refuse("type", message)
        _require_room(build, name, scale)
        wanted = tiles.first_byte(build, factor.view) // _SCALE_ADDRESS_DIVISOR
        actual = tiles.first_byte(build, scale.tile.view)
        message = (
            f"{name} reads the scales of {factor.name} at byte {{}}, but {scale.tile.name} is at byte {{}}"
        )
        hint = "place each scale tile at its operand's address >> 4"
        build.require(
            values(actual.equals(wanted)), "misaligned", message, (wanted.value, actual.value), hint
        )
    return found


HANDLERS: dict[str, Callable[..., Any]] = {
    **{handler.__name__: handler for handler in (matmul, matmul_acc, matmul_mx, matmul_mx_acc)},
    "system.set_mm_layout_transform": set_mm_layout_transform,
}
