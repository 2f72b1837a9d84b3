"""Takes the notes of a traced run on the host, and turns them into the checker's events."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, idioms
from npujax.kernel.analysis.buffers import Buffer
from npujax.memory import events
from npujax.memory.events import BLOCK_SHIFT, CORE, FIRST_THREAD, Access, Array, Call, Kind, Memory, Site
from npujax.simt.host_tensor import HostTensor

_EVENT_BYTES = 512  # besides its arrays


@dataclass(frozen=True, eq=False)
class Elements:
    """A note with an address for each element that a lane touches."""

    statement: ir.Statement
    view: ir.View
    kind: Kind
    threads: int  # 0 outside a launch
    order: Any  # an index that puts them in the order in which they land
    has_values: bool = False  # then a second row has the bits that are stored


@dataclass(frozen=True, eq=False)
class Box:
    """A note with each block's first address, its rows and columns, and their two strides."""

    statement: ir.Statement
    view: ir.View
    kind: Kind


@dataclass(frozen=True, eq=False)
class Signal:
    """A note that lanes have come to a statement, with its ids."""

    statement: ir.Statement
    threads: int


Topic = Elements | Box | Signal


class Note(NamedTuple):
    """Describes some of the numbers that a traced run sends."""

    topic: Topic
    checks: int  # how many checks came before it, since the last delivery
    shape: tuple[int, int, int]  # lanes, rows, and numbers in a lane's row


# Compiled code can hold a number, but no Python object. An entry lasts only while its kernel runs.
_open: dict[int, Recording] = {}
_numbers = itertools.count()


def receive(notes: Sequence[Note], dtype: type, words: Any) -> Any:
    """The numbers start with that of the recording, and with how many checks passed before any fault."""
    flat: Array = np.asarray(words).view(dtype)
    passed, start = flat[1], 2
    if recording := _open.get(int(flat[0])):  # it is gone if the caller was interrupted
        for topic, checks, shape in notes:
            numbers = flat[start : start + math.prod(shape)].reshape(shape)
            start += numbers.size
            if checks <= passed:  # nothing counts after a fault
                recording.take(topic, numbers.swapaxes(0, 1).reshape(shape[1], -1))
    return np.int32(flat[0])


def read_tensor(buffer: Buffer, width: int, number: Any, words: Any) -> tuple[Any, Array]:
    """Return the recording's number, and the bytes of the elements at some 64-bit addresses."""
    addresses = np.asarray(words).view(np.int64)
    if recording := _open.get(int(number)):
        return number, recording.tensors[buffer].read(addresses, width)
    return number, np.zeros((addresses.size, width), np.uint8)


def write_tensor(buffer: Buffer, width: int, number: Any, words: Any, raw: Any) -> Any:
    if recording := _open.get(int(number)):
        recording.tensors[buffer].write(np.asarray(words).view(np.int64), width, np.asarray(raw))
    return number


class Recording:
    def __init__(
        self, analysis: Analysis, blocks: int, max_bytes: int, tensors: dict[Buffer, HostTensor]
    ) -> None:
        self.events: list[events.Event] = []
        self.failed_assertions: list[tuple[ir.Statement, Array]] = []
        self.memories = {buffer: _memory(buffer, blocks) for buffer in analysis.layout.values()}
        self.tensors = tensors  # those that stay on the host
        self._analysis, self._blocks, self._room = analysis, blocks, max_bytes
        self._sites: dict[tuple[ir.Statement, ir.View, Kind], Site] = {}
        launches = (statement for statement in analysis.statements if isinstance(statement, ir.Launch))
        self._launches: dict[ir.Statement, ir.Statement] = {s: x for x in launches for s in ir.walk(x.body)}
        self._lanes: dict[tuple[int, int], Array] = {}
        self._awaited = idioms.awaited_reads(analysis)
        self._guarding_atomics = idioms.reads_guarding_atomics(analysis)
        self._guarding_stores = idioms.reads_guarding_stores(analysis)
        self._polling = idioms.polling_reads(analysis)

    @property
    def is_full(self) -> bool:
        return self._room < 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        number = next(_numbers) % 2**31
        _open[number] = self
        try:
            yield number
        finally:
            del _open[number]

    def take(self, topic: Topic, rows: Array) -> None:
        who = self._who(0 if isinstance(topic, Box) else topic.threads, rows.shape[1])
        if isinstance(topic, Elements):
            rows, who = rows[:, topic.order], who[topic.order]
        is_active = rows[0] >= 0
        if self.is_full or not is_active.any():
            return
        if not is_active.all():
            rows, who = rows[:, is_active], who[is_active]
            self._room -= who.nbytes
        self._room -= rows.nbytes + _EVENT_BYTES
        if isinstance(topic, Signal):
            self._signal(topic, who, rows[1:].copy())
            return
        site = self._site(topic)
        width = topic.view.dtype.itemsize // site.memory.cell_bytes
        if isinstance(topic, Box):
            boxes, starts, lengths = _runs(*rows.astype(np.int64))
            access = Access(site, who[boxes], starts * width, (starts + lengths) * width)
            self._room -= 3 * starts.nbytes
        elif topic.has_values:
            access = _with_values(site, who, rows[0], rows[1], width)
        elif width == 1 and (topic.threads or site.pipe != events.S):
            access = Access(site, who, rows[0].copy())
        else:
            access = Access(site, who, rows[0] * width, (rows[0] + 1) * width)
        if access.who.size:
            self.events.append(access)

    def _who(self, threads: int, count: int) -> Array:
        """For `count` numbers, of which each lane sends equally many."""
        if (threads, count) not in self._lanes:
            within = np.arange(threads) + FIRST_THREAD if threads else CORE
            lanes = ((np.arange(self._blocks)[:, None] << BLOCK_SHIFT) + within).astype(np.int32)
            self._lanes[threads, count] = np.repeat(lanes, count // lanes.size)
        return self._lanes[threads, count]

    def _signal(self, topic: Signal, who: Array, ids: Array) -> None:
        match statement := topic.statement:
            case ir.Sync():
                pipes = tuple(events.PIPES.index(pipe.name) for pipe in statement.pipes)
                buffer = self._analysis.layout.get(statement.tensor) if statement.tensor else None
                memory = self.memories[buffer] if buffer else None
                self.events.append(Call(statement.at, statement.kind, who, pipes, tuple(ids), memory))
            case ir.Launch():
                self.events.append(Call(statement.at, "launch", who))
            case ir.Barrier():
                self.events.append(Call(statement.at, "syncthreads" if topic.threads else "sync_all", who))
            case _:
                self.failed_assertions.append((statement, events.block_of(who)))

    def _site(self, topic: Elements | Box) -> Site:
        statement, view, kind = key = topic.statement, topic.view, topic.kind
        if key not in self._sites:
            action, pipe = _action(statement, isinstance(topic, Elements) and topic.threads > 0)
            self._sites[key] = Site(
                statement.at,
                self._launches.get(statement, statement).at,
                action,
                kind,
                pipe,
                self.memories[self._analysis.layout[view.allocation]],
                functools.partial(_locate, view),
                pads=isinstance(statement, ir.Store) or action in ("pl.expands", "pl.fillpad"),
                observes=isinstance(statement, ir.Atomic) and statement.result in self._analysis.used,
                stores=is_store(statement, view, kind),
                is_awaited=statement in self._awaited,
                guards_atomic=statement in self._guarding_atomics,
                guards_store=statement in self._guarding_stores,
                polls=statement in self._polling,
            )
        return self._sites[key]


def is_store(statement: ir.Statement, view: ir.View, kind: Kind) -> bool:
    """Whether an access writes a tensor, or one element of a tile. A run can record the values of those."""
    return kind == "write" and (isinstance(statement, ir.Store) or not view.allocation.is_on_chip)


def _with_values(site: Site, who: Array, addresses: Array, bits: Array, width: int) -> Access:
    """An element of `width` cells gives each its share of the bits."""
    if width == 1:
        return Access(site, who, addresses.copy(), values=bits.copy())
    cell_bits = 8 * site.memory.cell_bytes
    values = (bits[:, None] >> cell_bits * np.arange(width)) & ((1 << cell_bits) - 1)
    cells = addresses[:, None] * width + np.arange(width)
    return Access(site, np.repeat(who, width), cells.ravel(), values=values.ravel())


def _memory(buffer: Buffer, blocks: int) -> Memory:
    itemsize = buffer.cell.itemsize
    if not buffer.per_block:
        return Memory("GM", buffer.allocations[0].slot_bytes // itemsize, itemsize)
    return Memory("UB", blocks * buffer.bytes // itemsize, itemsize, buffer.start, buffer.bytes // itemsize)


def _action(statement: ir.Statement, by_threads: bool) -> tuple[str, int]:
    match statement:
        case ir.Transfer(direction="load"):
            return "pl.load", events.MTE2
        case ir.Transfer():
            return "pl.store", events.MTE3
        case ir.Fill():
            return "pl.init_output", events.MTE3
        case ir.TileApply():
            return f"pl.{statement.name}", events.V
        case ir.Dump():
            return "pl.dump_data", events.V
    return ("SIMT code", events.V) if by_threads else ("scalar code", events.S)


def _locate(view: ir.View, byte: int) -> tuple[str, tuple[int, ...]]:
    owner = view.allocation
    if not owner.is_on_chip:
        return owner.name, tuple(map(int, np.unravel_index(byte // owner.dtype.itemsize, owner.shape)))
    start = max((address for address in owner.addresses if address <= byte), default=min(owner.addresses))
    element, is_by_columns = (byte - start) // owner.dtype.itemsize, view.strides[0] == 1 < owner.shape[0]
    row, column = divmod(element, owner.shape[0])[::-1] if is_by_columns else divmod(element, owner.shape[1])
    return f"{owner.name}[{owner.addresses.index(start)}]" if len(owner.addresses) > 1 else owner.name, (
        row,
        column,
    )


def _runs(
    start: Array, rows: Array, columns: Array, down: Array, across: Array
) -> tuple[Array, Array, Array]:
    """The unbroken runs of elements in each box: its number, and their starts and lengths."""
    turned = (across != 1) & ((down == 1) | (columns == 1))
    rows, columns, down, across = np.where(
        turned, [columns, rows, across, down], [rows, columns, down, across]
    )
    is_unbroken = across == 1
    is_dense = is_unbroken & (down == columns)
    rows, columns = np.where(is_dense, 1, rows), np.where(is_dense, rows * columns, columns)
    per_row = np.where(is_unbroken, np.minimum(columns, 1), columns)
    boxes, places = events.spread(rows * per_row)
    row, column = np.divmod(places, per_row[boxes])
    return (
        boxes,
        start[boxes] + row * down[boxes] + column * across[boxes],
        np.where(is_unbroken, columns, 1)[boxes],
    )
