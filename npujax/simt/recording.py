"""Receives the trace records of a run on the host, and turns them into the checker's events.

A trace record is some rows of numbers, with a column for each lane or for each element that a lane touches.
Its kind, which is known when the kernel is compiled, says what they mean. The first row is negative in the
lanes that take no part.

A *lane* is a thread, or a core outside SIMT code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, idioms
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.footprints.summary import Part
from npujax.memory.arrays import Array
from npujax.memory.events import Access, Event, Kind, Memory, Site, SyncCall, SyncKind
from npujax.memory.lanes import Topology, outer_lane, thread_lane
from npujax.simt.boxes import locate, ranges, strip_boxes
from npujax.simt.host_tensor import HostTensor
from npujax.simt.matrix_records import carries, matrices_of
from npujax.simt.register_calls import RegisterCalls, access_of, as_declared
from npujax.targets import L0C, L1, CoreKind, Pipe

_EVENT_BYTES = 512  # the memory that an event is charged, apart from its arrays


@dataclass(frozen=True, eq=False)
class Elements:
    """The kind of record that has an address for each element that a lane touches."""

    statement: ir.Statement
    view: ir.View
    kind: Kind
    threads: int  # 0 outside a launch
    order: Any  # an index that sorts the columns by when their writes take effect
    has_values: bool = False  # then a second row has the bits that are stored


@dataclass(frozen=True, eq=False)
class Box:
    """The kind of record that has each core's first address, its rows and columns, and their two strides."""

    statement: ir.Statement
    view: ir.View
    kind: Kind
    strips: ir.Strips | None = None  # then the box is a logical matrix, and a last row has its pitch


@dataclass(frozen=True, eq=False)
class Signal:
    """The kind of record that says which lanes have come to a statement. Further rows have its ids."""

    statement: ir.Statement
    threads: int  # 0 outside a launch


@dataclass(frozen=True, eq=False)
class Integers:
    """The kind of record whose further rows have the low and the high halves of 64-bit integers.

    They are the inputs of a call of register code, or the result of a statement in one.
    """

    statement: ir.Statement


RecordKind = Elements | Box | Signal | Integers


class TraceRecord(NamedTuple):
    """Describes one record among the numbers that a traced run sends."""

    kind: RecordKind
    checks: int  # how many checks came before it, since the last delivery
    shape: tuple[int, int, int]  # lanes, rows, and numbers in a lane's row
    core_kind: CoreKind  # it has lanes for all cores of this kind, and for no others


# Compiled code can hold a number, but no Python object. An entry lasts only while its kernel runs.
_open: dict[int, Recording] = {}
_numbers = itertools.count()


def receive(records: Sequence[TraceRecord], dtype: type, words: Any) -> Any:
    """Hand a delivery of records to their recording, and return the number of that recording.

    `words` starts with the number of the recording, and with how many checks passed before any fault. The
    numbers of each record follow.
    """
    flat: Array = np.asarray(words).view(dtype)
    number, checks_passed = flat[:2]
    recording = _open.get(int(number))
    if recording:  # it is gone if the caller was interrupted
        start = 2
        for kind, checks, shape, core_kind in records:
            by_lane = flat[start : start + math.prod(shape)].reshape(shape)
            start += by_lane.size
            if checks <= checks_passed:  # nothing counts after a fault
                own_lanes = by_lane[: len(by_lane) * recording.topology.blocks // recording.launched_blocks]
                recording.take(kind, core_kind, own_lanes.swapaxes(0, 1).reshape(shape[1], -1))
    return np.int32(number)


def read_tensor(buffer: Buffer, width: int, number: Any, words: Any) -> tuple[Any, Array]:
    """Return the recording's number, and the bytes of a host tensor's elements at some 64-bit addresses."""
    addresses = np.asarray(words).view(np.int64)
    recording = _open.get(int(number))
    if recording:
        return number, recording.tensors[buffer].read(addresses, width)
    return number, np.zeros((addresses.size, width), np.uint8)


def write_tensor(buffer: Buffer, width: int, number: Any, words: Any, raw: Any) -> Any:
    """Write the bytes of a host tensor's elements at some 64-bit addresses. Return the recording's number."""
    recording = _open.get(int(number))
    if recording:
        recording.tensors[buffer].write(np.asarray(words).view(np.int64), width, np.asarray(raw))
    return number


class Recording:
    """The events of one traced run, as far as they fit in `max_bytes`."""

    def __init__(
        self,
        analysis: Analysis,
        blocks: int,
        max_bytes: int,
        tensors: dict[Buffer, HostTensor],
        counterparts: Mapping[Any, Any],
        launched_blocks: int,
    ) -> None:
        """The events describe `analysis` on `blocks` blocks, even if the code that runs is shared code.

        Then `counterparts` maps that code's allocations, and the origins of its statements, to those of
        `analysis`. And `launched_blocks` includes the spare blocks, whose records are dropped.
        """
        self.launched_blocks = launched_blocks
        self._counterparts = counterparts
        self.topology = Topology(blocks, analysis.module.cores)
        self.events: list[Event] = []
        self.failed_assertions: list[tuple[ir.Statement, Array]] = []  # each has the ids of the failing lanes
        self.memories = {buffer: _memory(buffer, self.topology) for buffer in analysis.layout.values()}
        self.tensors = tensors  # the oversized tensors, which stay on the host
        self.register_calls = RegisterCalls(self.topology)
        self._analysis = analysis
        self._bytes_left = max_bytes
        self._sites: dict[tuple[ir.Statement, ir.View, Kind], Site] = {}
        self._known: dict[tuple[RecordKind, bytes], list[Event]] = {}  # by a record's kind and numbers
        self._register_accesses: dict[tuple[Part, bytes], Access] = {}  # by a part and its lanes
        self._lane_ids: dict[tuple[CoreKind, int, int], Array] = {}
        self._enclosing_launches: dict[ir.Statement, ir.Statement] = {
            statement: launch
            for launch in analysis.statements
            if isinstance(launch, ir.Launch)
            for statement in ir.walk(launch.body)
        }
        self._used_before_overwrite = idioms.reads_used_before_overwrite(analysis)
        self._guarding_atomics = idioms.reads_guarding_atomics(analysis)
        self._guarding_stores = idioms.reads_guarding_stores(analysis)
        self._polling = idioms.polling_reads(analysis)

    @property
    def is_full(self) -> bool:
        return self._bytes_left < 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Yield the number under which compiled code can reach this recording."""
        number = next(_numbers) % 2**31
        _open[number] = self
        try:
            yield number
        finally:
            del _open[number]

    def take(self, record: RecordKind, core_kind: CoreKind, rows: Array) -> None:
        """Add the events for one trace record, given its kind and its rows."""
        if self.is_full:
            return
        if not _tends_to_repeat(record):
            self.events += self._events_of(record, core_kind, rows)
            return
        key = (record, rows.tobytes())
        if key in self._known:
            self._bytes_left -= _EVENT_BYTES * len(self._known[key])
        else:
            self._known[key] = self._events_of(record, core_kind, rows)
        self.events += self._known[key]

    def _events_of(self, record: RecordKind, core_kind: CoreKind, rows: Array) -> list[Event]:
        threads = 0 if isinstance(record, Box | Integers) else record.threads
        lanes = self._lanes(core_kind, threads, rows.shape[1])
        if isinstance(record, Elements):
            rows = rows[:, record.order]
            lanes = lanes[record.order]
        is_active = rows[0] >= 0
        if not is_active.any():
            return []
        if not is_active.all():
            rows = rows[:, is_active]
            lanes = lanes[is_active]
            self._bytes_left -= lanes.nbytes
        self._bytes_left -= rows.nbytes + _EVENT_BYTES
        if isinstance(record, Signal):
            return self._signal(record, lanes, rows[1:].copy())
        if isinstance(record, Integers):
            return self._register_code(record.statement, lanes, rows)
        access = self._access(record, lanes, rows)
        if access.values is not None and isinstance(record.statement, ir.WriteRegion):
            box = self.events.pop()  # the same write, without its values but with its layout
            assert isinstance(box, Access)
            access = dataclasses.replace(access, matrices=box.matrices)
        return [access] if access.lanes.size else []

    def _own(self, statement: ir.Statement) -> ir.Statement:
        """Return the statement of the analysis, given the copy of it that has run."""
        if statement in self._analysis.numbers:
            return statement
        return self._analysis.by_origin[self._counterparts.get(statement.origin, statement.origin)]

    def _lanes(self, kind: CoreKind, threads: int, columns: int) -> Array:
        """Return the lane id for each column of a record. Each lane sends equally many."""
        if (kind, threads, columns) not in self._lane_ids:
            cores = self.topology.cores_of(kind)
            lanes = thread_lane(cores[:, None], np.arange(threads)) if threads else outer_lane(cores)
            self._lane_ids[kind, threads, columns] = np.repeat(lanes.astype(np.int32), columns // lanes.size)
        return self._lane_ids[kind, threads, columns]

    def _signal(self, record: Signal, lanes: Array, ids: Array) -> list[Event]:
        statement = self._own(record.statement)
        match statement:
            case ir.Sync():
                buffer = self._analysis.layout.get(statement.tensor) if statement.tensor else None
                memory = self.memories[buffer] if buffer else None
                call = SyncCall(
                    statement.at,
                    statement.kind,
                    lanes,
                    statement.pipes,
                    tuple(ids),
                    memory,
                    mode=statement.mode,
                    is_automatic=statement.is_automatic,
                )
                return [call]
            case ir.Launch():
                return [SyncCall(statement.at, SyncKind.LAUNCH, lanes)]
            case ir.GridBarrier():
                return [SyncCall(statement.at, SyncKind.GRID_SYNC, lanes)]
            case ir.Barrier():
                kind = SyncKind.SYNCTHREADS if record.threads else SyncKind.SYNC_ALL
                call = SyncCall(
                    statement.at, kind, lanes, among=statement.among, reserved_ids=statement.reserved_ids
                )
                return [call]
            case ir.Print(is_assertion=True):
                self.failed_assertions.append((statement, lanes))
                return []
            case _:
                raise TypeError(f"a {type(statement).__name__} sends no signal")

    def _register_code(self, statement: ir.Statement, lanes: Array, rows: Array) -> list[Event]:
        _, low, high = rows.astype(np.int64)
        lanes = np.unique(lanes)
        numbers = (high << 32 | low & 0xFFFFFFFF).reshape(lanes.size, -1)
        if not isinstance(statement, ir.Instruction):
            self.register_calls.observe(lanes, numbers)
            return []
        parts = self.register_calls.finish(statement, lanes, numbers)
        return [self._register_access(statement, part, own_lanes) for part, own_lanes in parts]

    def _register_access(self, call: ir.Instruction, part: Part, lanes: Array) -> Access:
        key = (part, lanes.tobytes())
        if key not in self._register_accesses:
            access = access_of(self._site(Box(call, part.view, part.kind)), part, lanes)
            self._register_accesses[key] = access
            self._bytes_left -= 3 * access.starts.nbytes
        self._bytes_left -= _EVENT_BYTES
        return self._register_accesses[key]

    def _access(self, record: Elements | Box, lanes: Array, rows: Array) -> Access:
        """Return the access of a record, whose addresses count elements, with addresses that count cells."""
        site = self._site(record)
        width = record.view.dtype.itemsize // site.memory.cell_bytes
        if isinstance(record, Box):
            numbers = rows.astype(np.int64)
            is_followed = site.memory.is_on_chip and (site.carries or record.strips)
            matrices = (
                matrices_of(site.memory, record.view, record.strips, lanes, numbers) if is_followed else None
            )
            if record.strips:
                numbers = strip_boxes(record.strips, numbers)
                lanes = np.repeat(lanes, 2)
            boxes, starts, lengths = ranges(*numbers)
            self._bytes_left -= 3 * starts.nbytes
            return Access(site, lanes[boxes], starts * width, (starts + lengths) * width, matrices=matrices)
        addresses = rows[0]
        if record.has_values:
            return _with_values(site, lanes, addresses, rows[1], width)
        if width == 1 and (record.threads or site.pipe is not Pipe.S):
            return Access(site, lanes, addresses.copy())
        return Access(site, lanes, addresses * width, (addresses + 1) * width)

    def _site(self, record: Elements | Box) -> Site:
        statement = self._own(record.statement)
        key = (statement, record.view, record.kind)
        if key not in self._sites:
            allocation = self._counterparts.get(record.view.allocation, record.view.allocation)
            view = dataclasses.replace(record.view, allocation=allocation)
            if isinstance(statement, ir.Instruction):
                view = as_declared(view, self._analysis.module.tiles)
            action, pipe = self._action(statement)
            instruction = self._analysis.instructions.get(statement)
            self._sites[key] = Site(
                statement.at,
                self._enclosing_launches.get(statement, statement).at,
                action,
                record.kind,
                pipe,
                self.memories[self._analysis.layout[allocation]],
                functools.partial(locate, view, record.strips if isinstance(record, Box) else None),
                survives_narrower_load=_survives_narrower_load(statement),
                observes=isinstance(statement, ir.Atomic) and statement.result in self._analysis.used,
                can_record_values=can_record_values(statement, view, record.kind),
                is_used_before_overwrite=statement in self._used_before_overwrite,
                guards_atomic=statement in self._guarding_atomics,
                guards_store=statement in self._guarding_stores,
                polls=statement in self._polling,
                phase=instruction.phase if instruction and allocation.space is L0C else None,
                carries=instruction is not None and allocation.is_on_chip and carries(instruction),
                is_register_code=isinstance(statement, ir.Instruction),
                instruction=instruction,
            )
        return self._sites[key]

    def _action(self, statement: ir.Statement) -> tuple[str, Pipe]:
        """Return what findings call an access, and the pipe that makes it."""
        instruction = self._analysis.instructions.get(statement, statement)
        if isinstance(instruction, ir.Instruction):
            return instruction.name, instruction.pipe
        if statement in self._enclosing_launches:
            return "SIMT code", Pipe.V
        return "scalar code", Pipe.S


def _tends_to_repeat(record: RecordKind) -> bool:
    """Whether it is a sync call of whole cores or an access to a tile, as a loop sends again and again."""
    if isinstance(record, Signal):
        return isinstance(record.statement, ir.Sync) and not record.threads
    return isinstance(record, Box) and record.view.allocation.is_on_chip


def _survives_narrower_load(statement: ir.Statement) -> bool:
    """Whether what a statement writes into a tile may be padding. A store of single elements always may."""
    if isinstance(statement, ir.WriteRegion):
        return statement.is_padding
    return isinstance(statement, ir.Store | ir.Instruction)


def can_record_values(statement: ir.Statement, view: ir.View, kind: Kind) -> bool:
    """Whether a run can record an access's values: it must write a tensor, L1, or single elements of UB."""
    if isinstance(statement, ir.WriteRegion):
        return kind == "write" and view.allocation.space is L1
    return kind == "write" and (isinstance(statement, ir.Store) or not view.allocation.is_on_chip)


def _with_values(site: Site, lanes: Array, addresses: Array, bits: Array, width: int) -> Access:
    """Return a write in which each of an element's `width` cells has its share of the bits."""
    if width == 1:
        return Access(site, lanes, addresses.copy(), values=bits.copy())
    cell_bits = 8 * site.memory.cell_bytes
    shifts = cell_bits * np.arange(width)
    values = (bits[:, None] >> shifts) & ((1 << cell_bits) - 1)
    cells = addresses[:, None] * width + np.arange(width)
    return Access(site, np.repeat(lanes, width), cells.ravel(), values=values.ravel())


def _memory(buffer: Buffer, topology: Topology) -> Memory:
    allocation = buffer.allocations[0]
    cell_bytes = buffer.cell.itemsize
    if not allocation.is_on_chip:
        return Memory(allocation.space, allocation.slot_bytes // cell_bytes, cell_bytes)
    copies = topology.copies(allocation.space)
    return Memory(allocation.space, copies * buffer.bytes // cell_bytes, cell_bytes, copies, buffer.start)
