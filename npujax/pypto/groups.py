"""Cooperative groups: the grid, a block, and parts of a warp. Kernels can call a group's public methods."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import I32, I64, U32, U64
from npujax.pypto import scalars, threads
from npujax.pypto.builder import Builder
from npujax.pypto.objects import Xyz
from npujax.pypto.terms import Term, values

_ZERO = ir.Const(0, U32)
_ONE = ir.Const(1, U32)
_TWO = ir.Const(2, U32)
_ALL_LANES = ir.Const(2**ir.WARP_SIZE - 1, U32)


class Group:
    """A set of threads that includes the caller."""

    @property
    def methods(self) -> list[str]:
        """The names of the methods that kernels can call."""
        defined = inspect.getmembers(type(self), inspect.isfunction)
        return [name for name, _ in defined if not name.startswith("_")]


class ThreadBlock(Group):
    """The result of `this_thread_block`."""

    KIND = "a thread block"

    def thread_rank(self, build: Builder) -> ir.Value:
        return threads.linear_thread_idx(build)

    def size(self, build: Builder) -> ir.Value:
        assert build.threads
        return build.copy(ir.Const(math.prod(build.threads), U32))

    def thread_index(self, build: Builder) -> Xyz:
        return threads.thread_idx(build)

    def group_index(self, build: Builder) -> Xyz:
        return threads.block_idx(build)

    def group_dim(self, build: Builder) -> Xyz:
        return threads.block_dim(build)

    def sync(self, build: Builder) -> None:
        build.emit(ir.Barrier)


class Grid(Group):
    """The result of `this_grid`."""

    KIND = "a grid"

    def block_rank(self, build: Builder) -> ir.Value:
        return build.convert(threads.linear_block_idx(build), U64)

    def num_blocks(self, build: Builder) -> ir.Value:
        return build.convert(threads.block_count(build), U64)

    def thread_rank(self, build: Builder) -> ir.Value:
        assert build.threads
        first = build.apply("mul", self.block_rank(build), math.prod(build.threads))
        return build.apply("add", first, build.convert(threads.linear_thread_idx(build), U64))

    def size(self, build: Builder) -> ir.Value:
        assert build.threads
        return build.apply("mul", self.num_blocks(build), math.prod(build.threads))

    def is_valid(self, build: Builder) -> ir.Value:
        return TRUE

    def group_dim(self, build: Builder) -> Xyz:
        return threads.grid_dim(build)

    def block_index(self, build: Builder) -> Xyz:
        return threads.block_idx(build)

    def sync(self, build: Builder) -> None:
        if build.grid is None:
            message = 'the sync of a grid is supported only in a kernel with pl.jit(mode="simt")'
            hint = "end the SIMT function here, and call pl.system.sync_all before the next one"
            raise build.refuse("unsupported", message, help=hint)
        build.emit(ir.GridBarrier)


@dataclass(frozen=True, eq=False)
class WarpGroup(Group):
    """Some lanes of the caller's warp, ranked by lane. All its fields are u32."""

    KIND = "a group of lanes"
    mask: ir.Value  # a bit for each member
    rank: ir.Value
    count: ir.Value
    number: ir.Value  # among the groups into which its parent was split
    siblings: ir.Value  # how many those are

    def thread_rank(self, build: Builder) -> ir.Value:
        return self.rank

    def size(self, build: Builder) -> ir.Value:
        return self.count

    def meta_group_rank(self, build: Builder) -> ir.Value:
        return self.number

    def meta_group_size(self, build: Builder) -> ir.Value:
        return self.siblings

    def ballot(self, build: Builder, predicate: Any) -> ir.Value:
        return self._by_rank(build, _votes(build, self, _truth(build, predicate)))

    def any(self, build: Builder, predicate: Any) -> ir.Value:
        in_favour = _votes(build, self, _truth(build, predicate))
        return build.convert(build.test("ne", in_favour, 0), I32)

    def all(self, build: Builder, predicate: Any) -> ir.Value:
        against = _votes(build, self, build.apply("not", _truth(build, predicate)))
        return build.convert(build.test("eq", against, 0), I32)

    def shfl(self, build: Builder, value: Any, src_rank: Any) -> ir.Value:
        return self._read(build, value, _shuffle_operand(build, src_rank) % _as_i64(build, self.count))

    def shfl_up(self, build: Builder, value: Any, delta: Any) -> ir.Value:
        return self._read(build, value, _as_i64(build, self.rank) - _shuffle_operand(build, delta))

    def shfl_down(self, build: Builder, value: Any, delta: Any) -> ir.Value:
        return self._read(build, value, _as_i64(build, self.rank) + _shuffle_operand(build, delta))

    def shfl_xor(self, build: Builder, value: Any, lane_mask: Any) -> ir.Value:
        wanted = build.apply("xor", _as_i64(build, self.rank).value, _shuffle_operand(build, lane_mask).value)
        return self._read(build, value, Term(build, wanted))

    def sync(self, build: Builder) -> None:
        """Order the members that are here. Lanes of a warp cannot wait for those in another branch."""
        build.emit(ir.Sync, SyncKind.GROUP_SYNC, (), (_votes(build, self, TRUE),))

    def _read(self, build: Builder, value: Any, wanted: Term) -> ir.Value:
        """Return the value in the member of this rank or, if there is no such member, the caller's own."""
        value = scalars.scalar(build, value, "the shuffled value")
        exists = (wanted >= 0) & (wanted < _as_i64(build, self.count))
        rank = build.select(exists.value, build.convert(wanted.value, U32), self.rank)
        return build.define(ir.Shuffle, value.dtype, value, build.convert(self._lane_of(build, rank), I32))

    def _lane_of(self, build: Builder, rank: ir.Value) -> ir.Value:
        """Return the lane of the member with this rank."""
        return build.apply("nth_set_bit", self.mask, rank)

    def _by_rank(self, build: Builder, by_lane: ir.Value) -> ir.Value:
        """Return a mask that has a bit for each lane as one that has a bit for each rank."""
        return build.apply("extract_bits", by_lane, self.mask)


@dataclass(frozen=True, eq=False)
class TiledGroup(WarpGroup):
    """The result of `tiled_partition`, whose members are consecutive."""

    first_lane: ir.Value

    def _lane_of(self, build: Builder, rank: ir.Value) -> ir.Value:
        return build.apply("or", self.first_lane, rank)

    def _by_rank(self, build: Builder, by_lane: ir.Value) -> ir.Value:
        return build.apply("shr", by_lane, self.first_lane)


def _as_i64(build: Builder, value: ir.Value) -> Term:
    return Term(build, build.convert(value, I64))


def _shuffle_operand(build: Builder, given: Any) -> Term:
    return _as_i64(build, scalars.integer(build, given, "the second operand of a shuffle"))


def _truth(build: Builder, predicate: Any) -> ir.Value:
    return scalars.truth(build, scalars.scalar(build, predicate, "the predicate"))


def _votes(build: Builder, group: WarpGroup, predicate: ir.Value) -> ir.Value:
    """Return a mask of the members that are active, and in which the predicate holds."""
    return build.apply("and", build.define(ir.Vote, U32, predicate), group.mask)


def _group_of(build: Builder, mask: ir.Value, number: ir.Value, siblings: ir.Value) -> WarpGroup:
    """Return the group of the lanes whose bits are set in the mask."""
    own_bit = build.apply("shl", _ONE, build.convert(threads.lane_id(build), U32))
    below = build.apply("and", mask, build.apply("sub", own_bit, 1))
    return WarpGroup(mask, build.apply("popcount", below), build.apply("popcount", mask), number, siblings)


def _checked_width(build: Builder, width: Any, widest: ir.Value) -> ir.Value:
    """Return the width of a partition as a u32, and require it to be a power of two up to `widest`."""
    given = _as_i64(build, scalars.integer(build, width, "width"))
    most = _as_i64(build, widest)
    lower_bits = Term(build, scalars.binary(build, "and", given.value, (given - 1).value))
    conditions = values(given >= 1, given <= most, lower_bits.equals(0))
    message = "width is {}, but must be a power of two from 1 to {}"
    build.require(conditions, "out-of-bounds", message, (given.value, most.value))
    return build.copy(build.convert(given.value, U32))


def tiled_partition(build: Builder, parent: Any, width: Any) -> TiledGroup:
    """Return the run of `width` consecutive members of `parent` that the caller is in."""
    if not isinstance(parent, ThreadBlock | TiledGroup):
        what = scalars.kind_of(parent)
        raise build.refuse("type", f"tiled_partition splits a thread block or one of its tiles, not {what}")
    widest = parent.count if isinstance(parent, TiledGroup) else ir.Const(ir.WARP_SIZE, U32)
    count = _checked_width(build, width, widest)
    in_parent = parent.thread_rank(build)
    rank = build.apply("and", in_parent, build.apply("sub", count, 1))
    first_lane = build.apply("xor", build.convert(threads.lane_id(build), U32), rank)
    low_lanes = build.apply("shr", _ALL_LANES, build.apply("sub", ir.WARP_SIZE, count))
    mask = build.apply("shl", low_lanes, first_lane)
    number = build.apply("floordiv", in_parent, count)
    siblings = build.apply("ceildiv", parent.size(build), count)
    return TiledGroup(mask, rank, count, number, siblings, first_lane)


def coalesced_threads(build: Builder) -> WarpGroup:
    return _group_of(build, build.define(ir.Vote, U32, TRUE), _ZERO, _ONE)


def binary_partition(build: Builder, parent: Any, predicate: Any) -> WarpGroup:
    """Return the active members of `parent` that agree with the caller on the predicate."""
    if not isinstance(parent, WarpGroup):
        raise build.refuse("type", f"binary_partition splits lanes of a warp, not {scalars.kind_of(parent)}")
    holds = _truth(build, predicate)
    in_favour = _votes(build, parent, holds)
    against = _votes(build, parent, build.apply("not", holds))
    is_split = build.apply("and", build.test("ne", in_favour, 0), build.test("ne", against, 0))
    number = build.convert(build.apply("and", is_split, holds), U32)
    siblings = build.select(is_split, _TWO, _ONE)
    return _group_of(build, build.select(holds, in_favour, against), number, siblings)


HANDLERS: dict[str, Callable[..., Any]] = {
    "this_thread_block": lambda build: ThreadBlock(),
    "this_grid": lambda build: Grid(),
    "tiled_partition": tiled_partition,
    "coalesced_threads": coalesced_threads,
    "binary_partition": binary_partition,
}
