"""Random small kernels, and their races and sync faults by brute force.

A kernel is a list of steps. `Writer.source` spells it for npujax; `Model` runs it one block and one thread at
a time, draws an edge for each rule of order, and compares every pair of accesses. It shares no code with the
package.
"""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass, field

PIPES = ("S", "MTE2", "V", "MTE3")
BLOCKS, THREADS, WIDTH, CELLS = 2, 3, 8, 32
HEAD = f"""\
@pl.jit
def kernel(g: pl.Tensor[[1, {CELLS}], pl.DT_INT32],
           tickets: pl.Tensor[[2], pl.DT_INT32], on: pl.Ptr[pl.DT_BOOL]):
    kind, b, switches = pl.TileType([1, {WIDTH}], pl.DT_INT32), pl.get_block_idx(), pl.make_tensor(on, [256])
    group = pl.make_tile_group(type=kind, addrs=64, mutex_ids=[0, 1])
    t0, t1, t2, t3 = pl.make_tile(kind, addr=0), pl.make_tile(kind, addr=32), group[0], group[1]
    with pl.section_vector():
        for i in pl.range(2):"""


@dataclass
class Step:
    kind: str
    parts: tuple
    line: int = 0
    switch: int = 0  # the step runs only if this switch is on, so that one compilation serves many programs
    body: list = field(default_factory=list)


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.switches = itertools.count()
        self.steps = [step for _ in range(14) for step in self._outer()]
        launches = (Step("launch", (self.rng.randrange(4),), switch=next(self.switches)) for _ in range(2))
        for launch in launches:
            launch.body = [self._inner() for _ in range(6)]
            self.steps.insert(self.rng.randrange(len(self.steps) + 1), launch)

    def _outer(self):
        rng = self.rng
        switch = next(self.switches)
        tile = rng.randrange(4)
        other = rng.randrange(4)
        pipes = rng.sample(PIPES, 2)
        window = (rng.choice((0, 8, 8)), rng.choice((0, 4, 16)))  # the factor of the block, and a constant
        kind = rng.choice(
            ["load", "store", "store", "add_to", "add", "get", "set", "bar", "flag", "flag", "mutex"]
        )
        if kind == "flag":  # a pair, mostly under one switch
            parts = (*pipes, rng.randrange(2))
            second = switch if rng.random() < 0.9 else next(self.switches)
            return [Step("sync_src", parts, switch=switch), Step("sync_dst", parts, switch=second)]
        if kind == "mutex":
            parts = (pipes[0], rng.randrange(3))
            inside = Step("add", (tile, other), switch=next(self.switches))
            return [
                Step("mutex_lock", parts, switch=switch),
                inside,
                Step("mutex_unlock", parts, switch=switch),
            ]
        if kind == "bar":
            return [Step(rng.choice(["bar_all", "bar_mte2", "bar_mte3", "sync_all"]), (), switch=switch)]
        parts = {"add": (tile, other), "get": (tile, other), "set": (tile, other)}.get(kind, (tile, *window))
        return [Step(kind, parts, switch=switch)]

    def _inner(self):
        rng = self.rng
        kind = rng.choice(["read", "write", "write", "atomic", "syncthreads", "ticket", "ticket"])
        place = (rng.choice("gt"), rng.choice((0, 1, 1)), rng.choice((0, 4)), rng.randrange(2))
        fence = (rng.choice(["threadfence", "threadfence", "threadfence_block"]), rng.randrange(2))
        return Step(kind, {"syncthreads": (), "ticket": fence}.get(kind, place), switch=next(self.switches))

    def source(self):
        lines = []

        def add(step, depth, switches, text):
            lines.append(f"{'    ' * depth}if {switches}[{step.switch}]: {text}")
            step.line = len(lines)

        launches = [step for step in self.steps if step.kind == "launch"]
        for number, launch in enumerate(launches):
            lines += [
                f'@pl.vector_function(mode="simt", max_threads={THREADS})',
                f"def entry{number}(g, t, tickets, on):",
                "    me, b = pl.simt.thread_idx().x, pl.simt.block_idx().x",
            ]
            for step in launch.body:
                add(step, 1, "on", _thread_text(step))
        lines += HEAD.splitlines()
        for step in self.steps:
            name = f"entry{launches.index(step)}" if step.kind == "launch" else None
            add(step, 3, "switches", _core_text(step, name))
        return "\n".join(lines)


def _thread_text(step):
    if step.kind == "syncthreads":
        return "pl.simt.syncthreads()"
    if step.kind == "ticket":  # the index uses the old value, and is 0 all the same
        return "pl.simt.{}(); on[0 * pl.simt.atomic_add(tickets[{}], 1)]".format(*step.parts)
    memory, by_thread, by_block, constant = step.parts
    element = f"{memory}[0, {by_thread} * me + {by_block} * b + {constant}]"
    return {
        "read": element,
        "write": f"{element} = {step.switch} * 9 + b * 3 + me",
        "atomic": f"pl.simt.atomic_add({element}, 1)",
    }[step.kind]


def _core_text(step, name):
    return {
        "launch": f"{name}[{THREADS}](g, t{{}}, tickets, switches)",
        "load": "pl.load(t{}, g, [0, {} * b + {}])",
        "store": "pl.store(g, t{}, [0, {} * b + {}])",
        "add_to": "pl.store(g, t{}, [0, {} * b + {}], atomic=pl.AtomicType.AtomicAdd)",
        "add": "pl.add(t{}, t{}, 1)",
        "get": "t{}[0, {}]",
        "set": "t{}[0, {}] = 1",
        "sync_all": "pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)",
        **{
            f"sync_{end}": f"pl.system.sync_{end}"
            "(set_pipe=pl.PipeType.{}, wait_pipe=pl.PipeType.{}, event_id={})"
            for end in ("src", "dst")
        },
        **{
            f"mutex_{what}": f"pl.system.mutex_{what}(pipe=pl.PipeType.{{}}, mutex_id={{}})"
            for what in ("lock", "unlock")
        },
    }.get(step.kind, f"pl.system.{step.kind}()").format(*step.parts)


class Model:
    """A node is a number, and `before[node]` has a bit for each node that happens before it."""

    def __init__(self, steps, on):
        self.before = []
        self.accesses = []
        self.unpaired = set()  # the lines of faulty sync calls
        self.gate = defaultdict(list)  # by block and pipe: what all its later work waits for
        self.issued = defaultdict(list)  # by block and pipe: all its work so far
        self.flags = {}  # those that are set
        self.held = {}  # the mutexes that are locked
        self.released = {}  # the last unlock of each mutex
        self.published = defaultdict(list)  # by ticket and scope
        self.fenced = defaultdict(list)  # by block and scope: fences that a barrier has made everyone's
        self.on = on
        for step in [step for step in steps if on[step.switch]] * 2:
            if step.kind == "launch":
                self._launch(step)
            elif step.kind == "sync_all":
                self._barrier(list(itertools.product(range(BLOCKS), PIPES)))
            else:
                for block in range(BLOCKS):
                    self._core(step, block)
        self.unpaired |= {line for _, line in [*self.flags.values(), *self.held.values()]}

    def races(self):
        """Return the pairs of lines that race."""
        return {
            frozenset((line, other_line))
            for (a, line, kind, cells), (b, other_line, other_kind, others) in itertools.combinations(
                self.accesses, 2
            )
            if cells & others
            and a != b
            and (kind != other_kind or kind == "write")
            and not self.before[b] >> a & 1
        }

    def _node(self, *earlier):
        bits = 0
        for node in earlier:
            bits |= self.before[node] | 1 << node
        self.before.append(bits)
        return len(self.before) - 1

    def _work(self, block, pipe):
        node = self._node(*self.gate[block, pipe], *(self.issued[block, pipe] if pipe in "SV" else ()))
        self.issued[block, pipe].append(node)
        return node

    def _done(self, block, pipe):
        return self._node(*self.gate[block, pipe], *self.issued[block, pipe])

    def _barrier(self, pipes):
        node = self._node(*(self._done(*pipe) for pipe in pipes))
        for pipe in pipes:
            self.gate[pipe].append(node)

    def _lock(self, block, pipe, number, line):
        node, last_pipe = self.released.get((block, number), (None, pipe))
        if (block, number) in self.held:
            self.unpaired.add(line)
        if last_pipe != pipe:
            self.gate[block, pipe].append(node)
        self.held.setdefault((block, number), (pipe, line))

    def _unlock(self, block, pipe, number, line):
        if self.held.pop((block, number), (None,))[0] != pipe:
            self.unpaired.add(line)
        self.released[block, number] = (self._done(block, pipe), pipe)

    def _guarded(self, block, pipe, tiles, line):
        """Lock as Auto Mutex does, and return a function that unlocks. Tiles 2 and 3 have ids 0 and 1."""
        ids = {tile - 2 for tile in tiles if tile >= 2}
        free = [number for number in ids if (block, number) not in self.held]
        for number in ids:
            self._lock(block, pipe, number, line)
        return lambda: [self._unlock(block, pipe, number, line) for number in free]

    def _core(self, step, block):
        kind, parts, line = step.kind, step.parts, step.line
        if kind == "sync_src":
            self.unpaired |= {line} if (block, parts) in self.flags else set()
            self.flags[block, parts] = (self._done(block, parts[0]), line)
        elif kind == "sync_dst" and (block, parts) in self.flags:
            self.gate[block, parts[1]].append(self.flags.pop((block, parts))[0])
        elif kind == "sync_dst":
            self.unpaired.add(line)
        elif kind.startswith("mutex"):
            (self._lock if kind == "mutex_lock" else self._unlock)(block, *parts, line)
        elif kind.startswith("bar"):
            self._barrier([(block, pipe) for pipe in PIPES if kind[4:].upper() in ("ALL", pipe)])
        else:
            self._access(step, block)

    def _access(self, step, block):
        def tile(number, cells=range(WIDTH)):
            return {(block, number, cell) for cell in cells}

        first, second, *rest = step.parts
        window = {second * block + sum(rest) + cell for cell in range(WIDTH)}
        pipe, *touched = {
            "load": ("MTE2", ("read", window), ("write", tile(first))),
            "store": ("MTE3", ("read", tile(first)), ("write", window)),
            "add_to": ("MTE3", ("read", tile(first)), ("atomic", window)),
            "add": ("V", ("read", tile(second)), ("write", tile(first))),
            "get": ("S", ("read", tile(first, [second]))),
            "set": ("S", ("write", tile(first, [second]))),
        }[step.kind]
        unlock = self._guarded(block, pipe, step.parts[: 1 + (step.kind == "add")], step.line)
        node = self._work(block, pipe)
        self.accesses += [(node, step.line, kind, cells) for kind, cells in touched]
        unlock()

    def _launch(self, launch):
        unlocks = [self._guarded(block, "V", launch.parts, launch.line) for block in range(BLOCKS)]
        starts = [self._work(block, "V") for block in range(BLOCKS)]
        last = {(block, thread): starts[block] for block in range(BLOCKS) for thread in range(THREADS)}
        fences = defaultdict(list)

        def meet():
            for block in range(BLOCKS):
                node = self._node(*(last[block, thread] for thread in range(THREADS)))
                self.issued[block, "V"].append(node)
                last.update({(block, thread): node for thread in range(THREADS)})
            for (block, _, scope), nodes in fences.items():
                self.fenced[block, scope] += nodes

        for step in (step for step in launch.body if self.on[step.switch]):
            if step.kind == "syncthreads":
                meet()
                continue
            for block, thread in last:
                node = last[block, thread] = self._node(last[block, thread])
                if step.kind == "ticket":
                    fences[block, thread, "device" if step.parts[0] == "threadfence" else block].append(node)
                    for scope in ("device", block):
                        last[block, thread] = self._node(
                            last[block, thread], *self.published[step.parts[1], scope]
                        )
                        self.published[step.parts[1], scope] += (
                            fences[block, thread, scope] + self.fenced[block, scope]
                        )
                else:
                    memory, by_thread, by_block, constant = step.parts
                    cell = by_thread * thread + by_block * block + constant
                    cells = {cell if memory == "g" else (block, launch.parts[0], cell)}
                    self.accesses.append((node, step.line, step.kind, cells))
        meet()
        for unlock in unlocks:
            unlock()
