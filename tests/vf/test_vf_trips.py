"""Trips that run at once give the bits of trips that run in turn, and are merged wherever that is safe."""

import random

import numpy as np
import pytest

import npujax
from npujax.kernel import ir
from npujax.kernel.analysis.runs import run_lengths
from npujax.kernel.passes.redundancy import remove_redundancy, without_checker_statements
from npujax.kernel.trips.rewriting import with_trips_at_once
from npujax.kernel.verifier import verify
from npujax.simt import selection
from tests.simt.build import outer_kernel
from tests.vf.functions import kernel_of, numbers, run
from tests.vf.register_code import Core

LANES = 64
SHAPE = (24, 256)
REGISTERS = ("a", "b", "c")
OPS = {"add": np.add, "sub": np.subtract, "max": np.maximum}


class Model:
    """Runs the functions that `Writer` draws, one trip at a time in NumPy."""

    def __init__(self, x, out):
        self.tiles = {"x": x.ravel().copy(), "out": out.ravel().copy()}

    def load(self, tile, start):
        return self.tiles[tile][start : start + LANES].copy()

    def store(self, start, register, count):
        count = np.clip(count, 0, LANES)
        self.tiles["out"][start : start + count] = register[:count]

    def masked(self, values, count):
        return np.where(np.arange(LANES) < count, values, np.float32(0))

    def total(self, register):
        while len(register) > 1:
            register = register[::2] + register[1::2]
        return np.repeat(register, LANES)


class Writer:
    """Draws a nest of two loops, both as a register function and as Python for the `Model`."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.source = []
        self.model = []
        self.depth = 0
        self.counters = []
        # Most accesses of a function share their strides, as in real kernels. The others make conflicts.
        self.strides = self.draw_strides()
        for name in REGISTERS:
            self.emit(f"{name} = vf.full(1.0, every, dtype=F32)", f"{name} = np.ones(64, np.float32)")
        self.emit("cursor = out + 2048", "cursor = 2048")
        self.loop()
        if self.rng.random() < 0.4:
            self.emit("vf.store_align(out, a, every, 6080)", "ub.store(6080, a, 64)")
        if self.rng.random() < 0.4:
            self.emit("vf.store_align(cursor, b, every)", "ub.store(cursor, b, 64)")

    def emit(self, source, model=None):
        self.source.append("    " * self.depth + source)
        self.model.append("    " * self.depth + (model or source))

    def draw_strides(self):
        return self.rng.choice(
            [(320, 64), (384, 64), (448, 64), (328, 64), (64, 384), (128, 64), (32, 8), (320, 0)]
        )

    def start(self):
        strides = self.strides if self.rng.random() < 0.95 else self.draw_strides()
        terms = [f"{counter} * {stride}" for counter, stride in zip(self.counters, strides, strict=False)]
        return " + ".join([*terms, str(self.rng.choice([0] * 12 + [8, 64, 320]))])

    def count(self):
        return self.rng.choice(["64", "64", "20", f"pl.max(n * 40 - {self.counters[-1]} * 24, 0)"])

    def loop(self):
        counter = "ij"[len(self.counters)]
        bounds = ["4", "5", "1, 5", "0, 5, 2", "n", "pl.min(n, 5)", "pl.min(n, 1)"]
        self.emit(
            f"for {counter} in pl.range({self.rng.choice(bounds + [f'{x} + 1' for x in self.counters])}):"
        )
        self.counters.append(counter)
        self.depth += 1
        for name in self.rng.sample(REGISTERS, 3 if self.rng.random() < 0.7 else 2):
            self.load(name)
        self.statements(self.rng.randint(1, 3))
        if len(self.counters) == 1 and self.rng.random() < 0.7:
            self.loop()
            self.statements(1)
        if self.rng.random() < 0.7:
            self.store()
        self.depth -= 1
        self.counters.pop()

    def load(self, name):
        tile = self.rng.choice(["x"] * 9 + ["out"])
        start = self.start()
        self.emit(f"{name} = vf.load_align({tile}, {start})", f"{name} = ub.load('{tile}', {start})")

    def store(self):
        name = self.rng.choice(REGISTERS)
        count = self.count()
        mask = f"vf.update_mask({count})"
        if self.rng.random() < 0.15:
            step = self.rng.choice([64, 64, 16])
            source = f"vf.store_align(cursor, {name}, {mask}, {step}, post_update=True)"
            self.emit(source, f"ub.store(cursor, {name}, {count}); cursor += {step}")
        else:
            start = self.start()
            self.emit(f"vf.store_align(out, {name}, {mask}, {start})", f"ub.store({start}, {name}, {count})")

    def statements(self, count):
        for _ in range(count):
            target, left, right = self.rng.choices(REGISTERS, k=3)
            match self.rng.choice(["apply", "apply", "apply", "total", "branch", "branch", "store"]):
                case "apply":
                    op = self.rng.choice(list(OPS))
                    count = self.count()
                    source = f"{target} = vf.{op}({target}, {right}, vf.update_mask({count}))"
                    self.emit(source, f"{target} = ub.masked(OPS['{op}']({target}, {right}), {count})")
                case "total":
                    source = f"{target} = vf.full(vf.reduce_sum({left}, every), every)"
                    self.emit(source, f"{target} = ub.total({left})")
                case "branch":
                    self.emit(f"if {self.rng.choice([*self.counters, 'n'])} > 1:")
                    self.depth += 1
                    self.statements(1)
                    self.depth -= 1
                case "store":
                    self.store()

    def expected(self, x, out, n):
        ub = Model(x, out)
        text = "\n".join(self.model).replace("pl.", "")
        exec(text, {"np": np, "OPS": OPS, "ub": ub, "n": n})
        return ub.tiles["out"].reshape(SHAPE)


def compare_with_model(seed):
    writer = Writer(seed)
    x, out = (numbers(np.float32, SHAPE[0], 4 * SHAPE[1], seed + each) for each in range(2))
    function = npujax.as_function(kernel_of("\n".join(writer.source), x=x, out=out, n=np.int64(0)))
    if seed % 4 == 3:  # a NaN sends the run to the exact path
        x[::3, 70] = np.nan
    for n in (0, 2, 5):
        result = function(x, out, np.int64(n))["out_"]
        np.testing.assert_array_equal(result, writer.expected(x, out, n), "\n".join(writer.source))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(16))
def test_random_loops_give_what_one_trip_at_a_time_gives(seed, engine):
    compare_with_model(seed)


def rewritten(body):
    """The module of a function on the tiles `x` and `out` with its trips at once, and its layout."""
    x = np.zeros(SHAPE, np.float32)
    arrays = {"x": x, "out": x.copy(), "n": np.int64(3)}
    analysis = npujax.as_function(kernel_of(body, **arrays)).bind(tuple(arrays.values()), {}).analysis
    module = remove_redundancy(without_checker_statements(analysis.module), blocks=1)
    module = with_trips_at_once(module, analysis.layout, blocks=1)
    verify(module)
    return module, analysis.layout


def assert_whole_runs(places, length):
    runs = places.reshape(-1, length)
    np.testing.assert_array_equal(runs, runs[:, :1] // length * length + np.arange(length))
    assert len(np.unique(runs)) == runs.size


def compare_in_numpy(body, expected):
    """Run the rewritten function with no engine. `expected(x, out, n)` gives what it must leave in `out`."""
    module, layout = rewritten(body)
    lengths = run_lengths(module.body, layout)
    x, out = (numbers(np.float32, SHAPE[0], 4 * SHAPE[1], seed) for seed in range(2))
    for n in (0, 1, 2, 5):
        core = Core({"x": x, "out": out})
        core.run_module(module, n=n)
        np.testing.assert_array_equal(core.tiles["out"], expected(x, out, n).ravel(), body)
        for access, places in core.accesses:
            if access in lengths:
                assert_whole_runs(places, lengths[access])


@pytest.mark.sampled(20)
@pytest.mark.parametrize("seed", range(100, 200))
def test_random_loops_are_rewritten_to_the_same_effect(seed):
    writer = Writer(seed)
    compare_in_numpy("\n".join(writer.source), writer.expected)


def compare_copies(loops, source, target):
    """Compare with Python a nest of loops that only copies registers within `out`, and adds those of `x`."""

    def nest(statement):
        lines = [*(f"for {loop}:" for loop in loops), statement]
        return "\n".join("    " * depth + line for depth, line in enumerate(lines))

    def expected(x, out, n):
        ub = Model(x, out)
        statement = f"ub.store({target}, ub.load(*{source}) + ub.load('x', i * 64), 64)"
        exec(nest(statement).replace("pl.", ""), {"ub": ub, "n": n, "x": "x", "out": "out"})
        return ub.tiles["out"]

    total = f"vf.add(vf.load_align{source}, vf.load_align(x, i * 64), every)"
    compare_in_numpy(nest(f"vf.store_align(out, {total}, every, {target})"), expected)


FOUR = "i in pl.range(4)"


@pytest.mark.parametrize(
    ("loops", "source", "target"),
    [
        ([FOUR], "(out, i * 64)", "i * 64 + 64"),  # each trip loads what the last has stored
        ([FOUR], "(out, i * 64)", "i * 64 + n * 64"),  # whether it does depends on `n`
        ([FOUR], "(out, i * 64)", "i * 128"),
        ([FOUR], "(out, 256 - i * 64)", "i * 64"),
        ([FOUR], "(out, i // 2 * 64)", "i // 2 * 64"),
        (["i in pl.range(0, 8, 2)"], "(out, i * 64)", "i * 64 + 384"),  # only the first and the last meet
        (["i in pl.range(n)"], "(x, i * 128)", "i * 32"),  # the last of overlapping stores wins
        (["i in pl.range(1, n * 9, 2)"], "(x, 0)", "i * 64"),
        (["i in pl.range(n * 9)"], "(x, 0)", "i * 128 + n * 8"),
        (["i in pl.range(n, pl.min(n, 1) + 1)"], "(x, 0)", "i * 64"),
        ([FOUR, "j in pl.range(n)"], "(x, j * 128)", "(i + j) * 64"),
        ([FOUR, "j in pl.range(pl.min(n, 2))"], "(out, i * 64)", "(i + j) * 64"),
        ([FOUR, "j in pl.range(i)"], "(x, j * 128)", "i * 256 + j * 64"),
    ],
)
def test_trips_that_may_meet_in_memory_keep_their_order(loops, source, target):
    compare_copies(loops, source, target)


@pytest.mark.parametrize("bounds", ["n", "2, n", "1, n, 3", "0, 7, n + 1", "0, 37, 2"])
def test_a_pointer_and_a_sum_leave_a_loop_as_its_last_trip_left_them(bounds):
    body = f"""
    total = vf.load_align(out, 0)
    for i in pl.range({bounds}):
        a = vf.load_align(x, 72, post_update=True)
        total = vf.sub(a, total, every)
    vf.store_align(out, vf.add(total, vf.load_align(x, 0), every), every, 0)
    """

    def expected(x, out, n):
        ub = Model(x, out)
        total = ub.load("out", 0)
        trips = len(eval(f"range({bounds})"))
        for trip in range(trips):
            total = ub.load("x", trip * 72) - total
        ub.store(0, total + ub.load("x", trips * 72), LANES)
        return ub.tiles["out"]

    compare_in_numpy(body, expected)


def test_each_trip_takes_its_own_arm_of_a_branch():
    body = """
    for i in pl.range(4):
        a = vf.load_align(x, i * 64)
        if i < n:
            vf.store_align(out, a, every, i * 128)
        else:
            vf.store_align(out, a, every, i * 128 + 64)
    """

    def expected(x, out, n):
        ub = Model(x, out)
        for i in range(4):
            ub.store(i * 128 + (0 if i < n else 64), ub.load("x", i * 64), LANES)
        return ub.tiles["out"]

    assert loops_left(body) == []
    compare_in_numpy(body, expected)


def loops_left(body):
    """The step of each loop that remains."""
    module, _ = rewritten(body)
    return [each.step.value for each in ir.walk(module.body) if isinstance(each, ir.For)]


ROWS = """
for i in pl.range({rows}):
    total = vf.full(0.0, every, dtype=F32)
    for j in pl.range(4):
        a = vf.load_align(out, {load})
        total = vf.add(total, a, every)
        vf.store_align(out, {stored}, every, {store})
    vf.store_align(x + i, vf.reduce_sum(total, every), every, dist=S.FIRST_ELEMENT)
"""
IN_PLACE = {"rows": 8, "load": "[i, j * 64]", "stored": "a", "store": "[i, j * 64]"}


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({}, []),
        ({"rows": "pl.min(n, 8)"}, []),
        ({"rows": "n"}, [24]),  # as many at a time as the tile has rows
        ({"load": "64, post_update=True", "store": "0"}, [1, 1]),
        ({"store": "[i + 1, j * 64]"}, [1]),
        ({"store": "[i, j * 64 + 8]"}, [1, 1]),
        ({"stored": "total"}, [1]),
    ],
)
def test_only_loops_whose_trips_meet_in_memory_remain(changes, steps):
    assert loops_left(ROWS.format(**IN_PLACE | changes)) == steps


def test_a_loop_that_may_make_no_trip_still_guards_its_inner_loop():
    body = """
    for i in pl.range(pl.min(n, 4)):
        total = vf.full(0.0, every, dtype=F32)
        for j in pl.range(100 - n):
            total = vf.add(total, vf.load_align(x, j * 64), every)
        vf.store_align(out, total, every, i * 64)
    """
    assert loops_left(body) == [4, 4]


def test_a_trip_that_is_not_made_leaves_the_tile_of_another_core_alone():
    """The second trip of block 1 would lie before its tile, where block 0 stores at that time."""
    before = """
    @pl.vector_function
    def fill(t, row, n):
        every = vf.create_mask(dtype=pl.DT_FP32)
        for i in pl.range(n):
            vf.store_align(t, vf.full(1.0, every, dtype=pl.DT_FP32), every, (row - i) * 64)
    """
    body = """
    t = pl.make_tile(pl.TileType([4, 64], pl.DT_FP32), addr=0)
    b = pl.get_block_idx()
    pl.load(t, out, [b * 4, 0])
    fill(t, 3 - b * 3, n)
    pl.store(out, t, [b * 4, 0])
    """
    arrays = {"out": np.zeros((8, LANES), np.float32), "n": np.int64(1)}
    result = npujax.as_function(outer_kernel(body, before, **arrays), 2)(**arrays)["out"]
    assert result.sum(axis=1).tolist() == [0, 0, 0, LANES, LANES, 0, 0, 0]


def test_pointers_that_move_in_nested_loops_keep_no_loop():
    body = """
    for i in pl.range(8):
        for j in pl.range(2):
            vf.store_align(out, vf.load_align(x, 128, post_update=True), every, 64, post_update=True)
        vf.store_align(out, vf.load_align(x, 0), every, 128, post_update=True)
    """
    assert loops_left(body) == []
    x = numbers(np.float32, SHAPE[0], 4 * SHAPE[1])
    expected = np.zeros(SHAPE, np.float32)
    expected[:8, :192] = np.hstack([x[:8, :64], x[:8, 128:192], x[1:9, :64]])
    np.testing.assert_array_equal(run(body, x=x, out=np.zeros_like(x)), expected)


def test_a_fault_in_a_later_trip_is_reported_with_its_values():
    body = """
    for i in pl.range(4):
        vf.store_align(out, vf.load_align(x, i * 64 + i // 2 * n), every, i * 64)
    """
    x = np.zeros(SHAPE, np.float32)
    with pytest.raises(npujax.Error, match="starts at element 131 of x"):
        run(body, x=x, out=x.copy(), n=np.int64(3))


def test_a_store_that_overlaps_its_own_load_writes_what_was_there_before(monkeypatch):
    """On the dense engine, XLA would compute the values while it writes them in place."""
    monkeypatch.setattr(selection, "LARGE", 0)
    body = """
    for i in pl.range(4):
        b = vf.load_align(x, i * 320)
        a = vf.max(vf.load_align(out, i * 320), b, vf.update_mask(20))
        a = vf.max(a, b, vf.update_mask(64))
        vf.store_align(out, a, vf.update_mask(pl.max(80 - i * 24, 0)), i * 320 + 8)
    vf.store_align(out, a, every, 6080)
    vf.store_align(out, b, every, 2048)
    """
    x, out = (numbers(np.float32, SHAPE[0], 4 * SHAPE[1], seed) for seed in range(2))
    ub = Model(x, out)
    for i in range(4):
        b = ub.load("x", i * 320)
        a = np.maximum(ub.masked(np.maximum(ub.load("out", i * 320), b), 20), b)
        ub.store(i * 320 + 8, a, 80 - i * 24)
    ub.store(6080, a, LANES)
    ub.store(2048, b, LANES)
    np.testing.assert_array_equal(run(body, x=x, out=out).ravel(), ub.tiles["out"])
