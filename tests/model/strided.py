"""Random SIMT programs whose indices are mostly regular, as those of large kernels are.

`threads.Interpreter` runs them, on `a` and `c` (float32) and `m` and `w` (int64), each of `size` elements.
"""

import numpy as np


class StridedWriter:
    def __init__(self, seed, blocks, threads, size):
        self.rng, self.lanes, self.size, self.names = np.random.default_rng(seed), blocks * threads, size, 0

    def one_of(self, *choices):
        chosen = choices[self.rng.integers(len(choices))]
        return chosen() if callable(chosen) else chosen

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def index(self, positions):
        j, other = positions[-1], self.one_of(*positions)
        width = self.one_of(2, 3, 4, 8)
        return self.one_of(
            *[j] * 6,
            f"{j} + {self.one_of(-3, -1, 1, 5)}",
            f"{j} * {width} + {self.one_of(0, 1)}",
            f"{other} * {width} + {j}",
            f"{j} * {self.lanes} + i",
            f"i * {width} + {j}",
            f"{j} {self.one_of('//', '%')} {width}",
            f"{j} % {width} * {self.size // width} + {j} // {width}",
            f"{self.size - 1} - {j}",
            f"({j} ^ 1) + ({other} >> 2)",
            f"m[({j} + {other}) % {self.size}]",
            f"m[{other} % {self.size}] // {width} * {width} + {j}",
            "b",
            "p",
        )

    def guarded(self, positions, statement):
        """Each {} of the statement is an index, and the statement runs if all are inside."""
        names = [self.name() for _ in range(statement.count("{}"))]
        lines = [f"{name} = {self.index(positions)}" for name in names]
        inside = " and ".join(f"{name} >= 0 and {name} < {self.size}" for name in names)
        return [
            *lines,
            f"if {inside}:",
            *f"    {statement.format(*names).replace('@', names[0])}".split("\n"),
        ]

    def access(self, positions, carries):
        j = positions[-1]
        independent = (
            "c[{}] = a[{}] * 1.7 + 0.3",
            "c[{}] = a[@] + i",
            "c[{}] = c[@] * 0.5 + a[@]",
            "c[{}] = c[{}] + 1.5",
            f"w[{{}}] = {j} * 3 + t",
            f"w[{{}}] = w[@] + {j}",
            "w[{}] = m[{}] - p",
            f"simt.atomic_{self.one_of('add', 'max', 'xor', 'exch')}(w[{{}}], {j} + i)",
            "simt.atomic_add(c[{}], a[{}])",
            f"old = simt.atomic_add(w[{{}}], {j})\n    c[{{}}] = old * 1.0",
        )
        carrying = ("u = u * 0.5 + a[{}]", "p += m[{}] % 3", "c[{}] = u", "w[{}] = p")
        return self.guarded(positions, self.one_of(*independent, *carrying * carries))

    def condition(self, positions):
        j = self.one_of(*positions)
        return self.one_of(
            f"{j} < {self.rng.integers(self.size)}",
            f"{j} % 3 == 1",
            f"t == {self.one_of(0, 1)}",
            f"t < 2 or {j} >= {self.size // 2}",
            f"m[{j} % {self.size}] % 2 == 0",
            f"a[{j} % {self.size}] < 0.5",
        )

    def block(self, positions, depth, carries):
        count = self.one_of(1, 1, 2)
        return [f"    {line}" for _ in range(count) for line in self.statement(positions, depth, carries)]

    def statement(self, positions, depth, carries):
        access = [lambda: self.access(positions, carries)] * 4
        steps = [[f"p += {self.one_of(1, self.lanes)}"], ["p = (p + 1) % 3"]] * carries
        compound = [
            lambda: self.loop(positions, depth - 1),
            lambda: self.branch(positions, depth - 1, carries),
        ]
        return self.one_of(*access, *steps, *compound * 2 * bool(depth))

    def branch(self, positions, depth, carries):
        head, then = f"if {self.condition(positions)}:", self.block(positions, depth, carries)
        if self.one_of(True, False, False):
            return [head, *then, "    continue"] if len(positions) > 1 else [head, *then]
        return [head, *then, *self.one_of([], lambda: ["else:", *self.block(positions, depth, carries)])]

    def loop(self, positions, depth):
        k, j = self.name(), positions[-1]
        bounds = self.one_of(
            *[f"i, {self.one_of(self.size, self.size - 3, 'n')}, {self.lanes}"] * 3 * (len(positions) == 1),
            f"0, {self.one_of(2, 3, 4, 8, 9)}, 1",
            f"0, {self.one_of(2, 4, 8)}, 1",
            f"{j} * 2, {j} * 2 + 2, 1",
            "t % 3, 7, 2",
            f"1, m[{j} % {self.size}] % 5, 1",
        )
        return [f"for {k} in pl.range({bounds}):", *self.block([*positions, k], depth, self.one_of(0, 0, 1))]

    def program(self):
        leaving = self.one_of([], [], [f"if {self.condition(['i'])}:", "    return"])
        loops = [line for _ in range(2) for line in self.loop(["i"], 2)]
        return "\n".join(["p, u = i, i * 0.25", *leaving, *loops, "ints[i] = p", "reals[i] = u"])
