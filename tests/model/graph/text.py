"""Reads valid MLIR as nested brackets cut into ops. It verifies nothing: the vendor's compiler does that."""

import ast
import functools
import operator
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\s+ | //[^\n]* | (
        "(?:[^"\\]|\\.)*" | tensor<[^<>]*> | -> | %[\w.$-]+(?:\#\d+|:\d+(?=\s*[=,]))?
        | -?\d[\w.]*(?:(?<=[eE])[-+]\d+)? | [#@^!]?[\w.$]+ | .
    )""",
    re.VERBOSE,
)
_OP_NAME = re.compile(r'"?[a-z_]+\.[\w.]+"?|return|call|module')
_ELEMENT = re.compile(r"[su]?i\d+|b?f\d+\w*|index")


class Token(NamedTuple):
    """A word, or a bracket with everything up to its partner."""

    head: str
    text: str
    line: int
    inside: tuple = ()


class Type(NamedTuple):
    element: str
    shape: tuple | None  # None for a scalar; a dynamic dim is None


def _tokens(text):
    line, stack = 1, [("", 0, 0, [])]
    for match in _TOKEN.finditer(text):
        word = match[1]
        if word in ("(", "[", "{", "<"):
            stack.append((word, match.start(), line, []))
        elif word in (")", "]", "}", ">"):
            head, start, first_line, inside = stack.pop()
            stack[-1][3].append(
                Token(head, text[start : match.end()], first_line, _without_locations(inside))
            )
        elif word:
            stack[-1][3].append(Token(word, word, line))
        line += match[0].count("\n")
    return _without_locations(stack[0][3])


def _without_locations(tokens):
    marks = {at + step for at, token in enumerate(tokens) if token.head == "loc" for step in (0, 1)}
    return tuple(token for at, token in enumerate(tokens) if at not in marks)


def separated(tokens):
    """The runs of tokens between commas."""
    runs = [[]]
    for token in tokens:
        if token.head == ",":
            runs.append([])
        else:
            runs[-1].append(token)
    return [run for run in runs if run]


def names_in(tokens):
    """Every SSA name, in order, outside regions."""
    names = []
    for token in tokens:
        if token.head.startswith("%"):
            names.append(token.head)
        elif token.head in ("(", "["):
            names += names_in(token.inside)
    return names


def types_in(tokens):
    types = []
    for token in tokens:
        if token.head.startswith("tensor<"):
            dims, element = re.fullmatch(r"tensor<((?:[\d?]+x)*)(\w+)>", token.head.replace(" ", "")).groups()
            types.append(Type(element, tuple(None if d == "?" else int(d) for d in dims.split("x")[:-1])))
        elif _ELEMENT.fullmatch(token.head):
            types.append(Type(token.head, None))
        elif token.head == "(":
            types += types_in(token.inside)
    return types


@dataclass
class Block:
    parameters: list
    ops: list


@dataclass
class Op:
    name: str
    results: list
    line: int
    tokens: list = field(default_factory=list)

    def after(self, word):
        """The token that follows `word` or `word =`, or None."""
        heads = [token.head for token in self.tokens]
        if word not in heads:
            return None
        at = heads.index(word) + 1
        return self.tokens[at + (heads[at] == "=")]

    def integers(self, word):
        return ast.literal_eval(self.after(word).text)

    def groups(self, bracket):
        return [token for token in self.tokens if token.head == bracket]

    @functools.cached_property
    def operands(self):
        return names_in(self.tokens)

    @functools.cached_property
    def types(self):
        return types_in(self.tokens)

    @functools.cached_property
    def attributes(self):
        """{name: the tokens of its value}, from every dictionary of the op."""
        groups = [*self.groups("{"), *(inner for outer in self.groups("<") for inner in outer.inside)]
        entries = [run for group in groups if not _is_region(group) for run in separated(group.inside)]
        return {run[0].text: run[2:] for run in entries}

    def attribute(self, name, default=None):
        """A simple attribute as text: `rint` for `#hfusion.round_mode<rint>`, `1` for `1 : i32`."""
        value = self.attributes.get(name)
        if not value:
            return default
        return value[-1].text.strip("<> ") if value[-1].head == "<" else value[0].text.strip('"')

    @functools.cached_property
    def body(self):
        """The op's region, or None."""
        for at, token in enumerate(self.tokens):
            if _is_region(token):
                if token.inside[0].head.startswith("^"):
                    return Block(names_in(token.inside[1:2]), _ops(token.inside[3:]))
                return Block(names_in(self.tokens[max(at - 1, 0) : at]), _ops(token.inside))
        return None


def _is_region(token):
    heads = (inner.head for inner in token.inside)
    return token.head == "{" and any(head[0] == "%" or head in ("return", "func.func") for head in heads)


def _ops(tokens):
    ops = []
    for token in tokens:
        if not _OP_NAME.fullmatch(token.head):
            if ops:
                ops[-1].tokens.append(token)
            continue
        before = ops[-1].tokens if ops else list(tokens[: tokens.index(token)])
        results, line = [], token.line
        mark = "="
        while len(before) > 1 and before[-1].head == mark and before[-2].head.startswith("%"):
            name, _, count = before[-2].head.partition(":")
            results[:0] = [f"{name}#{n}" for n in range(int(count))] if count else [name]
            line, mark = before[-2].line, ","
            del before[-2:]
        ops.append(Op(token.head.strip('"'), results, line))
    return ops


@dataclass
class Function:
    parameters: list
    types: list
    ops: list
    attributes: dict


@dataclass
class Module:
    functions: dict
    maps: dict  # the affine maps, by alias

    def entries(self):
        """The functions that nothing calls."""
        ops = [op for function in self.functions.values() for op in walk(function.ops)]
        called = {op.tokens[0].head[1:] for op in ops if op.name in ("call", "func.call")}
        return [name for name in self.functions if name not in called]


def walk(ops):
    for op in ops:
        yield op
        if op.body:
            yield from walk(op.body.ops)


@functools.lru_cache(maxsize=64)
def read(text):
    tokens = _tokens(text)
    maps = {
        tokens[at - 2].head: tokens[at + 1] for at, token in enumerate(tokens) if token.head == "affine_map"
    }
    functions = {}
    for op in walk(_ops(tokens)):
        if op.name == "func.func" and op.body:
            name = next(token.head[1:] for token in op.tokens if token.head.startswith("@"))
            signature = op.groups("(")[:1]
            functions[name] = Function(names_in(signature), types_in(signature), op.body.ops, op.attributes)
    return Module(functions, maps)


_AFFINE = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: lambda a, b: -(-a // b),
}


@functools.cache
def affine_map(text):
    """(variable names, expressions) of `<(d0)[s0] -> (...)>`; `@` stands for ceildiv, which binds alike."""
    variables, results = text[1:-1].split("->")
    for word, symbol in (("floordiv", "//"), ("ceildiv", "@"), ("mod", "%")):
        results = results.replace(word, symbol)
    return re.findall(r"\w+", variables), ast.parse(f"[{results.strip()[1:-1]}]", mode="eval").body.elts


def apply_map(text, values):
    variables, expressions = affine_map(text)
    known = dict(zip(variables, values, strict=True))

    def value(node):
        if isinstance(node, ast.BinOp):
            return _AFFINE[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand)
        return known[node.id] if isinstance(node, ast.Name) else node.value

    return [value(expression) for expression in expressions]
