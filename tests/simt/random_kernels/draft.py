"""A kernel in the making: its grid, its tensors, and the random expressions that walks and actions share."""

import textwrap
from types import SimpleNamespace

import numpy as np

from tests.support import BF16

I32 = "pl.DT_INT32"
WARP = 32
SPECIAL_FLOATS = np.array([np.nan, np.nan, 1e-39, -3e-42, 2e-38, np.inf, -0.0], np.float32)
_NUMPY_SIMT = SimpleNamespace(min=np.minimum, max=np.maximum)


def lines(*parts):
    return "\n".join(textwrap.dedent(part).strip("\n") for part in parts if part)


def nested(header, *parts):
    return lines(header, "") + "\n" + textwrap.indent(lines(*parts), "    ")


class Draft:
    """In the source, `j` is the item, from 0 to below `items`. `t`, `b` and `i` are as in `simt_kernel`."""

    def __init__(self, rng, traits):
        self.rng = rng
        self.traits = traits
        if "large" in traits:
            self.blocks, self.threads = self.one_of((33, 512), (17, 1024), (32, 512), (43, 384), (20, 256))
        else:
            self.blocks = self.one_of(1, 2, 3, 5)
            self.threads = self.one_of(4, 8, 12, 32, 48, 64)
        self.lanes = self.blocks * self.threads
        self.block_shape = self.threads
        self.width = self.one_of(2, 3, 4, 6, 8, 16, 24, 32)  # of a row, where items form a matrix
        self.items = 0
        self.count = ""  # the number of items, as the source spells it
        self.tensors = {}
        self.functions = []  # the source of each function that the kernel calls
        self.ub = None  # the length and type of the tile `ub`, if the kernel has it
        self.while_steps = 0  # about how many iterations the `while` loops of one item make

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return self.rng.random() < share

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def use_whole_warps(self):
        self.threads += -self.threads % WARP
        self.lanes = self.blocks * self.threads
        self.block_shape = self.threads

    def choose_items(self, most_per_thread):
        """Settle the number of items: a whole number for each thread, whole rows, or neither."""
        rounds = self.between(1, min(most_per_thread, 3) if "large" in self.traits else most_per_thread)
        full = rounds * self.lanes
        ragged = self.between(max(2, full - self.lanes + 1), full)
        whole_rows = ragged // self.width * self.width or ragged
        self.items = self.one_of(full, ragged, whole_rows, whole_rows)
        takes_count = not self.traits.isdisjoint({"count_argument", "many_counts", "traced"})
        self.count = "n" if takes_count else str(self.items)

    def add(self, stem, array):
        """Add a tensor, and return its name."""
        name = f"{stem}{len(self.tensors)}"
        self.tensors[name] = array
        return name

    def function(self, parameters, *body):
        """Add a function that threads can call, and return its name."""
        name = f"function{len(self.functions)}"
        definition = nested(f"def {name}({parameters}):", *body)
        self.functions.append(lines('@pl.vector_function(mode="simt")', definition))
        return name

    def floats(self, *shape, dtype=np.float32):
        values = self.rng.standard_normal(shape or self.items, dtype=np.float32)
        if "special_values" in self.traits:
            self.put_special_floats(values)
        return self.add("x", values.astype(dtype))

    def put_special_floats(self, values):
        values.flat[self.rng.integers(values.size, size=3)] = self.rng.choice(SPECIAL_FLOATS, 3)

    def integers(self, low, high, *shape):
        """Add a tensor of integers from `low` to below `high`."""
        return self.add("m", self.rng.integers(low, high, shape or self.items, dtype=np.int32))

    def output(self, *shape):
        """Add a float tensor to write. It starts as noise, so that a store too many or too few shows."""
        return self.add("out", self.rng.standard_normal(shape or self.items, dtype=np.float32))

    def values_of(self, index):
        """Return the value of an index expression for each item."""
        return eval(index, {"j": np.arange(self.items), "simt": _NUMPY_SIMT})

    def extent(self, index):
        return int(self.values_of(index).max()) + 1

    def divisor(self):
        return self.one_of(self.width, self.width, 2, 4, 5, 7, 32, self.threads)

    def divided(self, inner="j"):
        """Return an index that splits `inner` at a constant, and may put the parts together again."""
        d = self.divisor()
        e = self.divisor()
        rows = self.extent(f"{inner} // {d}")
        bits = self.between(1, 5)
        return self.one_of(
            f"({inner} // {d})",
            f"({inner} % {d})",
            f"({inner} >> {bits})",
            f"({inner} & {2**bits - 1})",
            f"({inner} & {-(2**bits)})",
            f"({inner} // {d} % {e})",
            f"({inner} % {d * e} // {d})",
            f"({inner} - {inner} // {d} * {d})",
            f"({inner} // {d} * {d + self.one_of(0, 1, 3)} + {inner} % {d})",
            f"({inner} % {d} * {rows} + {inner} // {d})",
            f"({inner} // {d * e} * {d} + {inner} % {d})",
            f"({inner} // {d} * {d} + ({inner} + {self.one_of(1, d // 2)}) % {d})",
            f"(({inner} >> {bits} << {bits}) + {2**bits - 1} - ({inner} & {2**bits - 1}))",
            f"(({inner} - {e}) // {d} + {e})",
        )

    def shifted(self, inner="j"):
        """Return a neighbour of `inner` that is clamped or wraps around, a multiple, or its mirror image."""
        last = self.extent(inner) - 1
        distance = self.one_of(1, 1, 2, self.width)
        return self.one_of(
            f"simt.max({inner} - {distance}, 0)",
            f"simt.min({inner} + {distance}, {last})",
            f"simt.min(simt.max({inner} * 2 - {distance}, 0), {last})",
            f"(({inner} + {distance}) % {last + 1})",
            f"({last} - {inner})",
            f"({inner} + {distance})",
            f"({inner} * {self.one_of(2, 3)} + {self.one_of(0, 1)})",
            f"({inner} ^ 1)",
        )

    def index(self):
        """Return any index that depends on the item alone and is not negative."""
        index = "j"
        for _ in range(self.one_of(0, 1, 1, 1, 2)):
            index = self.one_of(self.divided, self.divided, self.shifted)(index)
        return index

    def load(self, index="j"):
        """Return a float32 from a new tensor, which is just large enough or has a little to spare."""
        size = self.extent(index) + self.one_of(0, 0, 0, 3)
        if self.chance(0.1):
            return f"simt.cast({self.floats(size, dtype=self.one_of(np.float16, BF16))}[{index}], pl.DT_FP32)"
        return f"{self.floats(size)}[{index}]"

    def target(self, index="j"):
        return f"{self.output(self.extent(index))}[{index}]"

    def condition(self):
        d = self.divisor()
        if self.chance(0.5):
            return f"{self.load(self.one_of('j', f'j // {d}'))} > {self.one_of(-0.5, 0.0, 0.7)}"
        return self.one_of(
            f"j % {d} < {self.between(1, d - 1)}",
            f"j % {d} != 0",
            f"j // {d} % 2 == 1",
            f"j < {self.between(0, self.items)}",
            f"j >= {self.between(0, self.items)} or j % {d} == 1",
            f"t < {self.threads // 2}",
            "b != 1",
        )
