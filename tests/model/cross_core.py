"""Random programs for one Cube core (0) and two vector cores (1, 2), and their faults by brute force.

A program has a list of steps for each core. A step is an operation and two numbers. `source` spells a kernel
that interprets any program, with one line for each operation. `Model` draws a graph with an edge for each
rule of order, and compares every pair of accesses. It shares no code with the package.
"""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

BLOCKS, ROWS, LENGTH = 2, 8, 96  # the tensor has ROWS tiles, and a core at most LENGTH steps
CUBE, LEFT, RIGHT = range(3)
CORES = list(itertools.product(range(BLOCKS), range(3)))
PIPES = ("S", "MTE1", "MTE2", "MTE3", "V", "M", "FIX")
IN_ORDER = ("S", "V", "M")


class Op(NamedTuple):
    """`touches` has a kind, a memory, and which of the step's numbers is the slot."""

    text: str
    kind: str
    pipes: tuple = ()
    touches: tuple = ()
    detail: str = ""  # a phase, a mode, or the kinds of core at a barrier


def _work(text, pipe, target, source, phase=""):
    keyword = f", phase=pl.{'AccPhase' if pipe == 'M' else 'STPhase'}.{phase}" if phase else ""
    reads = [("read", memory, 1) for memory in source.split()]
    return Op(text.format(keyword), "work", (pipe,), (*reads, ("write", target, 0)), phase)


def _syncs(flags, mutexes, barriers, crossings, meetings):
    ops = {"bar_all": Op("system.bar_all()", "bar", PIPES)}
    for pipe in barriers.split():
        ops["bar", pipe] = Op(f"system.bar_{pipe.lower()}()", "bar", (pipe,))
    for pair in flags.split():
        ops["flag", pair] = Op(f"flag({pair.replace('>', ', ')})", "flag", tuple(pair.split(">")))
    for pipe in mutexes.split():
        ops["hold", pipe] = Op(f"hold({pipe}, i)", "hold", (pipe,))
    for kind, mode, pipes in crossings:
        for pipe in pipes.split():
            text = f"system.{kind}_cross_core(pipe={pipe}, event_id=i, sync_mode=Mode.{mode})"
            ops[kind, mode, pipe] = Op(text, kind, (pipe,), detail=mode)
    for kinds in meetings.split():
        ops["meet", kinds] = Op(
            f"system.sync_all(core_type=pl.SyncCoreType.{kinds})", "meet", PIPES, detail=kinds
        )
    return ops


PHASES = ("", "Partial", "Final")
CUBE_OPS = {
    "load": _work("pl.load(l1[i], g, [16 * j, 0])", "MTE2", "l1", "g"),
    "move": _work("pl.move(l0a[i], l1[j])", "MTE1", "l0a", "l1"),
    **{("matmul", p): _work("pl.matmul(l0c[i], l0a[j], l0b{})", "M", "l0c", "l0a", p) for p in PHASES},
    **{("store", p): _work("pl.store(g, l0c[j], [16 * i, 0]{})", "FIX", "g", "l0c", p) for p in PHASES},
    "to left": _work("pl.move(ub[i], l0c[j])", "FIX", "left ub", "l0c"),
    "to right": _work("pl.move(ub[i], l0c[j], acc_to_vec_mode=TO_RIGHT)", "FIX", "right ub", "l0c"),
    **_syncs(
        "MTE1>FIX FIX>MTE2",
        "M FIX",
        "FIX MTE1",
        [
            ("set", "INTRA_BLOCK", "FIX MTE1"),
            ("wait", "INTRA_BLOCK", "MTE1 MTE2 FIX S"),
            ("set", "UNICAST_BLOCK", "FIX"),
            ("wait", "UNICAST_BLOCK", "MTE1"),
            ("set", "INTER_BLOCK", "FIX"),
            ("wait", "INTER_BLOCK", "MTE2"),
        ],
        "MIX AIC_ONLY",
    ),
}
VECTOR_OPS = {
    "load": _work("pl.load(ub[i], g, [16 * j, 0])", "MTE2", "ub", "g"),
    "store": _work("pl.store(g, ub[j], [16 * i, 0])", "MTE3", "g", "ub"),
    "add": _work("pl.add(ub[i], ub[j], 1.0)", "V", "ub", "ub"),
    "insert": _work("pl.insert(l1[i], nz[j], [0, 0])", "MTE3", "l1", "nz"),
    "poke": _work("ub[i][0, 0] = 1.0", "S", "ub", ""),
    **_syncs(
        "V>MTE3 MTE3>MTE2",
        "V MTE3",
        "MTE3",
        [
            ("set", "INTRA_BLOCK", "V MTE3"),
            ("wait", "INTRA_BLOCK", "V MTE2 MTE3 S"),
            ("set", "INTER_SUBBLOCK", "MTE3"),
            ("wait", "INTER_SUBBLOCK", "MTE2 MTE3"),
            ("set", "INTER_BLOCK", "MTE3"),
            ("wait", "INTER_BLOCK", "MTE2"),
        ],
        "MIX AIV_ONLY",
    ),
}
OPS = (CUBE_OPS, VECTOR_OPS, VECTOR_OPS)
# `nz` is `ub` in another layout, and only its first slot has the same mutex.
MUTEXES = {"ub": (0, 1), "nz": (0, 2), "l1": (3, 4), "l0a": (5, 6), "l0c": (7, 8)}

_HEAD = f"""\
S, MTE1, MTE2, MTE3, V, M, FIX = (pl.PipeType[name] for name in {PIPES})
system, Mode, Space = pl.system, pl.CrossCoreSyncMode, pl.MemorySpace
TO_RIGHT = pl.AccToVecMode.SingleModeVec1
Steps = pl.Tensor[[{len(CORES)}, {LENGTH}, 3], pl.DT_INT32]
def flag(source, target):
    system.sync_src(set_pipe=source, wait_pipe=target, event_id=0)
    system.sync_dst(set_pipe=source, wait_pipe=target, event_id=0)
def hold(pipe, number):
    system.mutex_lock(pipe=pipe, mutex_id=number)
    system.mutex_unlock(pipe=pipe, mutex_id=number)
def group(space, ids, layout=None):
    kind = pl.TileType([16, 16], pl.DT_FP32, space, layout=layout)
    return pl.make_tile_group(type=kind, addrs=0, mutex_ids=ids)
@pl.jit
def kernel(g: pl.Tensor[[{16 * ROWS}, 16], pl.DT_FP32], steps: Steps):
    ub, nz = group(Space.Vec, {list(MUTEXES["ub"])}), group(Space.Vec, {list(MUTEXES["nz"])}, pl.NZ)
    l1, l0a = group(Space.Mat, {list(MUTEXES["l1"])}), group(Space.Left, {list(MUTEXES["l0a"])})
    l0c = group(Space.Acc, {list(MUTEXES["l0c"])})
    l0b = pl.make_tile(pl.TileType([16, 16], pl.DT_FP32, Space.Right), addr=0)
    first = 3 * (pl.get_block_idx() // pl.get_subblock_num())"""


def source():
    """Return the kernel's text, and the line of each operation by core and name."""
    lines = _HEAD.splitlines()
    found = {}
    for section, core, places in (("cube", "first", [CUBE]), ("vector", "first + 1 + me", [LEFT, RIGHT])):
        lines += [
            f"    with pl.section_{section}():",
            "        me = pl.get_subblock_idx()",
            f"        for n in pl.range({LENGTH}):",
            f"            op, i, j = steps[{core}, n, 0], steps[{core}, n, 1], steps[{core}, n, 2]",
            "            if op < 0: break",
        ]
        for number, (name, op) in enumerate(OPS[places[0]].items()):
            lines.append(f"            if op == {number}: {op.text}")
            found |= {(place, name): len(lines) for place in places}
    return "\n".join(lines), found


LINES = source()[1]


def table(program):
    """Return the kernel's argument `steps`."""
    rows = []
    for core in CORES:
        names = list(OPS[core[1]])
        steps = [[names.index(name), i, j] for name, i, j in program[core]]
        rows.append(steps + [[-1, 0, 0]] * (LENGTH - len(steps)))
    return rows


def random_program(rng):
    """Return a program whose calls pair up, but for a few planted faults."""
    program = {core: [] for core in CORES}
    for _ in range(rng.randrange(4, 24)):
        steps = rng.choices([_access, _local, _handover, _meeting, _chain], [5, 4, 8, 2, 1])[0](rng)
        for block in range(BLOCKS):
            for place, name, i, j in steps:
                rows = {index for _, memory, index in OPS[place][name].touches if memory == "g"}
                # Most rows of the tensor are the block's own.
                i, j = (x + 3 * block if k in rows and x < 3 else x for k, x in enumerate((i, j)))
                program[block, place].append((name, i, j))
    for _ in range(rng.choice((0, 0, 1, 2))):
        _plant(rng, program[rng.choice(CORES)])
    return {core: steps[:LENGTH] for core, steps in program.items()}


def _names(place, *start):
    return [name for name in OPS[place] if name[: len(start)] == start]


def _access(rng):
    place = rng.randrange(3)
    name = rng.choice([name for name, op in OPS[place].items() if op.kind == "work" and not op.detail])
    numbers = [rng.randrange(2), rng.randrange(2)]
    for _, memory, index in OPS[place][name].touches:
        numbers[index] = {"g": rng.choice((0, 0, 1, 2, 7)), "l0c": 0}.get(memory, numbers[index])
    return [(place, name, *numbers)]


def _chain(rng):
    """Products and transfers with phases, in the second slot of Acc."""
    products = [(CUBE, ("matmul", phase), 1, rng.randrange(2)) for phase in PHASES[rng.randint(1, 2) :]]
    return products + [(CUBE, ("store", phase), rng.randrange(3), 1) for phase in PHASES[rng.randint(1, 2) :]]


def _local(rng):
    places = rng.choice([[CUBE], [LEFT, RIGHT]])
    name = rng.choice([name for name, op in OPS[places[0]].items() if op.kind in ("bar", "flag", "hold")])
    mutex = rng.choice((0, 1, 2, 7))
    return [(place, name, mutex, 0) for place in places]


def _handover(rng):
    flag = rng.randrange(3)
    vectors = rng.choice([[LEFT, RIGHT], [LEFT, RIGHT], [LEFT], [RIGHT]])
    mode, cube_id = "INTRA_BLOCK", flag
    if len(vectors) == 1:
        mode, cube_id = "UNICAST_BLOCK", flag + 16 * (vectors == [RIGHT])
    cube_call, vector_call = rng.sample(["set", "wait"], 2)
    vector_name = rng.choice(_names(LEFT, vector_call, "INTRA_BLOCK"))
    cube_step = (CUBE, rng.choice(_names(CUBE, cube_call, mode)), cube_id, 0)
    return [cube_step, *((place, vector_name, flag, 0) for place in vectors)]


def _meeting(rng):
    places, kinds = rng.choice([([CUBE], "AIC_ONLY"), ([LEFT, RIGHT], "AIV_ONLY"), (range(3), "MIX")])
    modes = {"AIC_ONLY": ["INTER_BLOCK"], "AIV_ONLY": ["INTER_BLOCK", "INTER_SUBBLOCK"], "MIX": []}[kinds]
    mode = rng.choice([None, *modes, *modes])
    if mode is None:
        return [(place, ("meet", kinds), 0, 0) for place in places]
    names = [rng.choice(_names(places[0], call, mode)) for call in ("set", "wait")]
    return [(place, name, 0, 0) for place in places for name in names]


def _plant(rng, steps):
    """Drop a call, move it earlier, change its phase, or repeat a set beyond what its counter holds."""
    calls = [n for n, (name, _, _) in enumerate(steps) if name[0] in ("set", "wait", "matmul", "store")]
    if not calls:
        return
    number = rng.choice(calls)
    name, i, j = steps.pop(number)
    fault = rng.choice(["drop", "move", "move", "change"])
    if fault == "move":
        steps.insert(rng.randint(0, number), (name, i, j))
    elif fault == "change" and name[0] in ("matmul", "store"):
        steps.insert(number, ((name[0], rng.choice(PHASES)), i, j))
    elif fault == "change":
        steps[number:number] = [(name, i, j)] * (
            rng.randint(15, 17) if name[:2] == ("set", "INTRA_BLOCK") else 1
        )


def locks(op, numbers):
    """Return the mutexes that Auto Mutex takes for a step."""
    tiles = [(memory.split()[-1], numbers[index]) for _, memory, index in op.touches if memory != "g"]
    return sorted({MUTEXES[memory][slot] for memory, slot in tiles if not (op.detail and memory == "l0c")})


def places_touched(core, op, numbers):
    """Yield the kind of each access of a step, its memory, the core or block that owns that, and the slot."""
    block, _ = core
    owners = {"g": None, "l1": block, "left ub": (block, LEFT), "right ub": (block, RIGHT)}
    for kind, memory, index in op.touches:
        yield kind, memory.split()[-1].replace("nz", "ub"), owners.get(memory, core), numbers[index]


def _partners(core, mode, given):
    block, place = core
    alike = [CUBE] if place == CUBE else [LEFT, RIGHT]
    if mode == "INTER_BLOCK":
        return list(itertools.product(range(BLOCKS), alike))
    if mode == "INTER_SUBBLOCK":
        return [(block, other) for other in alike]
    if mode == "UNICAST_BLOCK":
        return [(block, LEFT + given // 16)]
    return [(block, other) for other in range(3) if other not in alike]


class Model:
    """A node is a number. It starts after the nodes in `after` have ended, and cannot run before `behind`."""

    def __init__(self, program):
        self.after = []
        self.behind = []
        self.gate = defaultdict(list)  # by core and pipe: what all its later work waits for
        self.issued = defaultdict(list)  # by core and pipe: all its work so far
        self.queues = defaultdict(list)  # by core and pipe, flag or mutex: its last node
        self.accesses = []
        self.released = {}  # by core and mutex: the last unlock, and its pipe
        self.sets = defaultdict(list)  # by counter: the node and the line of each
        self.waits = defaultdict(list)
        self.meetings = defaultdict(list)  # by kinds of core and turn: each core's arrival and departure
        self.turns = Counter()
        self.acc = defaultdict(
            lambda: (0, None, None)
        )  # by core and slot: unit flag, open product, last final
        self.misses_phase = False
        self.plain_reads = []  # each transfer without a phase, and the product with one that it reads
        for core, steps in program.items():
            for name, *numbers in steps:
                self._step(core, OPS[core[1]][name], numbers, LINES[core[1], name])
        self.starts = {node: list(self.after[node]) for waits in self.waits.values() for node, _ in waits}
        self._join_cores()
        self.before = self._closure()

    def stuck_lines(self):
        """Return the lines of the waits that never end."""
        return {line for waits in self.waits.values() for node, line in waits if node not in self.before}

    def races(self):
        """Return the pairs of lines that race."""
        return {
            frozenset((line, other_line))
            for (a, line, kind, place), (b, other_line, other_kind, other) in itertools.combinations(
                self.accesses, 2
            )
            if place == other and a != b and "write" in (kind, other_kind)
            if a not in self.before[b] and b not in self.before[a]
        }

    def overflows(self):
        """Return by the line of a set whether its counter must overflow, if it may."""
        found = {}
        for counter, sets in self.sets.items():
            waits = [node for node, _ in self.waits[counter]]
            for number, (node, line) in enumerate(sets[15:]):
                if number >= len(waits):
                    must = number == len(waits)
                elif waits[number] in self.before[node]:
                    continue
                else:
                    must = any(node in self.before[start] for start in self.starts[waits[number]])
                found[line] = found.get(line, False) or must
        return found

    def has_phase_error(self):
        is_left_set = any(flag for flag, _, _ in self.acc.values())
        is_early = any(product not in self.before[read] for read, product in self.plain_reads)
        return self.misses_phase or is_left_set or is_early

    def _node(self, core, queues, after):
        """Add a node that stands in these queues of its core. Pipe S issues it."""
        self.after.append(list(after))
        self.behind.append([node for queue in (*queues, "S") for node in self.queues[core, queue]])
        for queue in queues:
            self.queues[core, queue] = [len(self.after) - 1]
        return len(self.after) - 1

    def _done(self, core, *pipes):
        return [node for pipe in pipes for node in self.gate[core, pipe] + self.issued[core, pipe]]

    def _send(self, core, pipe, queue):
        return self._node(core, (pipe, queue), self._done(core, pipe))

    def _receive(self, core, pipe, queue, sent):
        self.gate[core, pipe].append(self._node(core, (pipe, queue), sent))

    def _step(self, core, op, numbers, line):
        pipe = op.pipes[0]
        if op.kind == "flag":
            self._receive(core, op.pipes[1], op.pipes, [self._send(core, pipe, op.pipes)])
        elif op.kind in ("bar", "meet"):
            self._barrier(core, op)
        elif op.kind in ("set", "wait"):
            self._cross_core(core, op, numbers[0], line)
        else:
            mutexes = numbers[:1] if op.kind == "hold" else locks(op, numbers)
            for mutex in mutexes:
                unlock, last_pipe = self.released.get((core, mutex), (None, pipe))
                self._receive(core, pipe, mutex, [unlock] if last_pipe != pipe else [])
            if op.kind == "work":
                self._work(core, op, numbers, line)
            for mutex in mutexes:
                self.released[core, mutex] = (self._send(core, pipe, mutex), pipe)

    def _barrier(self, core, op):
        node = self._node(core, op.pipes, self._done(core, *op.pipes))
        if op.kind == "meet":
            arrival, node = node, self._node(core, op.pipes, [node])
            self.meetings[op.detail, self.turns[core, op.detail]].append((arrival, node))
            self.turns[core, op.detail] += 1
        for pipe in op.pipes:
            self.gate[core, pipe].append(node)

    def _cross_core(self, core, op, given, line):
        (pipe,) = op.pipes
        flag = (given % 16, op.detail == "INTER_BLOCK")
        queues = (pipe, *((op.kind, flag, partner) for partner in _partners(core, op.detail, given)))
        if op.kind == "set":
            node = self._node(core, queues, self._done(core, pipe, "S"))
            self.issued[core, pipe].append(node)
            for partner in _partners(core, op.detail, given):
                self.sets[core, partner, flag].append((node, line))
            return
        node = self._node(core, queues, self._done(core, pipe) if pipe == "S" else self.gate[core, pipe])
        # Work that follows sees the sets, but only a later signal from this pipe shows that the wait is over.
        passing = self._node(core, queues, [])
        self.issued[core, pipe].append(node)
        for stalled in PIPES if pipe == "S" else (pipe,):
            self.gate[core, stalled].append(node if pipe == "S" else passing)
        for partner in _partners(core, op.detail, given):
            self.waits[partner, core, flag].append((node, line))

    def _work(self, core, op, numbers, line):
        (pipe,) = op.pipes
        touched = list(places_touched(core, op, numbers))
        acc = next(((core, slot) for _, memory, _, slot in touched if memory == "l0c"), None)
        flag, product, last_final = self.acc[acc]
        if op.detail:
            self.misses_phase |= flag != (pipe == "FIX")
            self._receive(core, pipe, "unit flags", [] if last_final is None else [last_final])
        node = self._node(
            core, (pipe,), self._done(core, pipe) if pipe in IN_ORDER else self.gate[core, pipe]
        )
        self.issued[core, pipe].append(node)
        self.accesses += [(node, line, kind, place) for kind, *place in touched]
        if op.detail == "Final":
            flag, last_final = int(pipe == "M"), self._send(core, pipe, "unit flags")
        if pipe == "M" and (op.detail or not flag):
            product = node if op.detail else None
        elif op.detail == "Final":
            product = None
        elif pipe == "FIX" and not op.detail and product is not None:
            self.plain_reads.append((node, product))
        self.acc[acc] = (flag, product, last_final)

    def _join_cores(self):
        for counter, waits in self.waits.items():
            sets = [node for node, _ in self.sets[counter]]
            for number, (node, _) in enumerate(waits):
                taken = sets[number] if number < len(sets) else node  # a node after itself never runs
                self.after[node].append(taken)
                self.after[node + 1].append(taken)
        for members in self.meetings.values():
            for _, departure in members:
                self.after[departure] += [arrival for arrival, _ in members]

    def _closure(self):
        """Return for each node that can run all the nodes that happen before it."""
        before = {}
        for _ in self.after:
            count = len(before)
            for node, after in enumerate(self.after):
                if node not in before and all(each in before for each in after + self.behind[node]):
                    before[node] = set(after).union(*(before[each] for each in after))
            if len(before) == count:
                break
        return before
