"""Random SIMT programs, and a scalar interpreter for them that works on their source text.

Threads advance together, statement by statement: all read, and then all write in (block, thread) order.
Integers are Python's, wrapped to 64 bits; floats are NumPy's float32.
"""

import ast
import operator

import numpy as np

CELLS = 16
INTEGERS, REALS = ("p", "q", "r"), ("u", "v")
_ATOMICS = {
    "add": operator.add,
    "sub": operator.sub,
    "max": max,
    "min": min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exch": lambda old, value: value,
    "cas": lambda old, compare, value: value if old == compare else old,
}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
}


class Writer:
    """Writes a body over the tensors `m` (int64) and `f` (float32), which ends by storing every variable."""

    def __init__(self, seed):
        self.rng, self.loops = np.random.default_rng(seed), 0

    def one_of(self, *choices):
        chosen = choices[self.rng.integers(len(choices))]
        return chosen() if callable(chosen) else chosen

    def cell(self, tensor):
        return f"{tensor}[({self.integer(1)}) % {CELLS}]"

    def integer(self, depth=2):
        variable = self.one_of(*INTEGERS, "i", "t")
        if depth == 0:
            return variable
        inner = self.integer(depth - 1)
        return self.one_of(
            lambda: f"({inner} {self.one_of(*'+-*&|^')} {self.integer(depth - 1)})",
            lambda: f"({inner} {self.one_of('+', '*', '//', '%')} {self.one_of(-7, -2, 3, 5, 2**40 + 1)})",
            lambda: f"({inner} {self.one_of('<<', '>>')} ({variable} & 7))",
            lambda: f"({inner} if {self.condition(depth - 1)} else {variable})",
            lambda: f"m[{inner} % {CELLS}]",
        )

    def real(self, depth=2):
        if depth == 0:
            return self.one_of(*REALS)
        inner = self.real(depth - 1)
        return self.one_of(
            lambda: f"({inner} {self.one_of(*'+-**/')} {self.real(depth - 1)})",
            lambda: f"({inner} {self.one_of(*'+-*/')} {self.one_of(0.1, 3.0, -1.7, 1e-20)})",
            lambda: f"({inner} + {self.integer(0)} % 9)",
            lambda: self.cell("f"),
        )

    def condition(self, depth=1):
        return self.one_of(
            lambda: f"{self.integer(depth)} % 3 == {self.one_of(0, 1)}",
            lambda: f"{self.real(depth)} {self.one_of('<', '>=')} {self.real(0)}",
            lambda: (
                f"({self.integer(0)} < {self.integer(0)} {self.one_of('and', 'or')} "
                f"not {self.integer(0)} & 2)"
            ),
        )

    def block(self, depth, in_loop, length=3):
        return [f"    {line}" for _ in range(length) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        op = self.one_of(*_ATOMICS)
        operands = ", ".join(self.integer(1) for _ in range(1 + (op == "cas")))
        jump = self.one_of("break", "continue", "break", "continue", "return") if in_loop else "return"
        simple = (
            lambda: [f"{self.one_of(*INTEGERS)} = {self.integer()}"],
            lambda: [f"{self.one_of(*REALS)} = {self.real()}"],
            lambda: [self.one_of("p, q = q, p", "u, v = v, u", "r += 1")],
            lambda: [f"{self.cell('m')} = {self.integer()}"],
            lambda: [f"{self.cell('f')} = {self.real()}"],
            lambda: [f"{self.one_of('', 'p = ', 'q = ')}simt.atomic_{op}({self.cell('m')}, {operands})"],
            lambda: [f"{self.one_of('', 'u = ')}simt.atomic_add({self.cell('f')}, {self.real(1)})"],
            lambda: [f"if {self.condition()} and {self.integer(0)} & 1:", f"    {jump}"],
        )
        compound = [lambda: self.branch(depth - 1, in_loop), lambda: self.loop(depth - 1)] * 2
        return self.one_of(*simple, *(compound if depth else ()))

    def branch(self, depth, in_loop):
        return [
            f"if {self.condition()}:",
            *self.block(depth, in_loop, 2),
            "else:",
            *self.block(depth, in_loop, 1),
        ]

    def loop(self, depth):
        self.loops += 1
        k = f"k{self.loops}"
        if self.one_of(True, False):
            start, stop, step = self.one_of(0, "t % 3"), self.one_of(4, "p % 6"), self.one_of(1, 2)
            head = [f"for {k} in pl.range({start}, {stop}, {step}):"]
        else:
            head = [f"{k} = 0", f"while {k} < {self.integer(1)} % 5:", f"    {k} += 1"]
        return [*head, f"    r += {k}", *self.block(depth, True)]

    def program(self):
        start = ["p, q, r = i * 7 + 1, t - 3, b", f"u, v = f[i % {CELLS}], i * 0.3"]
        stores = [f"ints[i, {n}] = {name}" for n, name in enumerate(INTEGERS)]
        stores += [f"reals[i, {n}] = {name}" for n, name in enumerate(REALS)]
        return "\n".join([*start, *self.statement(2, False), *self.loop(2), *self.branch(1, False), *stores])


def _wrapped(number):
    return (number + 2**63) % 2**64 - 2**63 if isinstance(number, int) else number


class Interpreter:
    def __init__(self, tensors):
        self.tensors = tensors

    def run(self, text, blocks, threads):
        grid = [
            {"b": b, "t": t, "i": b * threads + t, "jump": None}
            for b in range(blocks)
            for t in range(threads)
        ]
        with np.errstate(all="ignore"):
            self.block(ast.parse(text).body, grid)

    def value(self, node, thread):
        match node:
            case ast.Constant(value):
                return np.float32(value) if isinstance(value, float) else value
            case ast.Name(name):
                return thread[name]
            case ast.Tuple(items):
                return tuple(self.value(item, thread) for item in items)
            case ast.Subscript(ast.Name(name), index):
                return self.read(name, self.value(index, thread))
            case ast.UnaryOp(op, operand):
                return (
                    not self.value(operand, thread)
                    if isinstance(op, ast.Not)
                    else -self.value(operand, thread)
                )
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(self.value(x, thread) for x in operands)
            case ast.IfExp(test, body, orelse):
                return self.value(body if self.value(test, thread) else orelse, thread)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _wrapped(_OPERATORS[type(op)](self.value(left, thread), self.value(right, thread)))
        raise NotImplementedError(ast.dump(node))

    def read(self, name, index):
        element = self.tensors[name][index]
        return int(element) if element.dtype == np.int64 else element

    def values(self, node, threads):
        if not isinstance(node, ast.Call):
            return [self.value(node, thread) for thread in threads]
        target, *operands = node.args
        update, olds = _ATOMICS[node.func.attr.removeprefix("atomic_")], []
        for index, *given in [
            [self.value(x, thread) for x in (target.slice, *operands)] for thread in threads
        ]:
            olds.append(self.read(target.value.id, index))
            self.tensors[target.value.id][index] = _wrapped(update(olds[-1], *given))
        return olds

    def block(self, body, threads):
        for statement in body:
            self.statement(statement, [thread for thread in threads if not thread["jump"]])

    def statement(self, node, threads):
        match node:
            case ast.Expr(call):
                self.values(call, threads)
            case ast.AugAssign(target, op, value):
                self.statement(ast.Assign([target], ast.BinOp(target, op, value)), threads)
            case ast.Assign([ast.Subscript(ast.Name(name), index)], value):
                for place, element in zip(
                    self.values(index, threads), self.values(value, threads), strict=True
                ):
                    self.tensors[name][place] = element
            case ast.Assign([target], value):
                for thread, new in zip(threads, self.values(value, threads), strict=True):
                    is_name = isinstance(target, ast.Name)
                    thread.update(
                        {target.id: new} if is_name else zip((x.id for x in target.elts), new, strict=True)
                    )
            case ast.If(test, body, orelse):
                taken = list(zip(threads, self.values(test, threads), strict=True))
                self.block(body, [thread for thread, holds in taken if holds])
                self.block(orelse, [thread for thread, holds in taken if not holds])
            case ast.For(ast.Name(name), ast.Call(args=bounds), body):
                ranges = {
                    thread["i"]: iter(range(*(self.value(x, thread) for x in bounds))) for thread in threads
                }

                def advances(thread):
                    thread[name] = next(ranges[thread["i"]], None)
                    return thread[name] is not None

                self.loop(advances, body, threads)
            case ast.While(test, body):
                self.loop(lambda thread: self.value(test, thread), body, threads)
            case ast.Break() | ast.Continue() | ast.Return():
                for thread in threads:
                    thread["jump"] = type(node)

    def loop(self, goes_on, body, threads):
        while threads := list(filter(goes_on, threads)):
            self.block(body, threads)
            staying = [thread for thread in threads if thread["jump"] in (None, ast.Continue)]
            for thread in threads:
                if thread["jump"] is not ast.Return:
                    thread["jump"] = None
            threads = staying
