"""A cursor that reads values, types and attributes from the clauses of one op, left to right.

The grammar only groups an op's text into clauses, because each op has a syntax of its own. That syntax is
read with this cursor, which also expands aliases and words the syntax errors.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from npujax.diagnostics import Error, Location, error
from npujax.graph.ir import INDEX, Type
from npujax.graph.mlir.syntax import Clause
from npujax.ops.dtypes import DTYPES
from npujax.options import Options, too_deep

T = TypeVar("T")

LEVEL = "npujax reads the tensor level: HFusion, linalg and tensor ops, before bufferization and HIVM"

_ELEMENTS = {str(t): t for t in (INDEX, *(Type(dtype, is_tensor=False) for dtype in DTYPES))}
_ELEMENTS |= {f"s{name}": _ELEMENTS[name] for name in ("i8", "i16", "i32", "i64")}
_DYNAMIC = -(2**63)  # how the generic form marks a size that an operand gives


@dataclass(frozen=True)
class Use:
    name: str
    at: Location


@dataclass(frozen=True)
class Literal:
    """A number or `dense<...>` with its type, kept as text until the type says how to read it."""

    text: str
    type: Type


@dataclass(frozen=True)
class Tagged:
    """An attribute such as `#hfusion.round_mode<rint>` or `affine_map<...>`."""

    tag: str
    text: str


@dataclass(frozen=True)
class Context:
    """The aliases and options of the file that is being read."""

    aliases: Mapping[str, Sequence[Clause]]
    options: Options


class Cursor:
    def __init__(self, clauses: Sequence[Clause], at: Location, context: Context, depth: int = 0) -> None:
        if depth > context.options.max_nesting:  # this also stops an alias that refers to itself
            raise too_deep("aliases", context.options, at)
        self._left = list(reversed(clauses))
        self._at = at
        self._context = context
        self._depth = depth

    @property
    def done(self) -> bool:
        return not self._left

    def sees(self, *wanted: str) -> bool:
        """Whether the next clause has one of these kinds or, for a name or mark, spellings."""
        if self.done:
            return False
        clause = self._left[-1]
        return clause.kind in wanted or (clause.kind in ("WORD", "MARK", "SIGIL") and clause.text in wanted)

    def accept(self, *wanted: str) -> Clause | None:
        """Take the next clause if it is one of those wanted; otherwise return None."""
        if not self.sees(*wanted):
            return None
        self._at = self._left[-1].at
        return self._left.pop()

    def expect(self, wanted: str, description: str | None = None) -> Clause:
        clause = self.accept(wanted)
        if clause:
            return clause
        raise self.unexpected(description or repr(wanted))

    def unexpected(self, description: str) -> Error:
        if self.done:
            return error("syntax", f"expected {description} after this", self._at)
        return error("syntax", f"expected {description}, found {self._left[-1].text!r}", self._left[-1].at)

    def finish(self) -> None:
        if not self.done:
            raise self.unexpected("nothing more")

    def inside(self, group: Clause) -> Cursor:
        return Cursor(group.items, group.at, self._context, self._depth + 1)

    def whole(self, read: Callable[[Cursor], T]) -> T:
        """Read with `read`, and refuse anything that is left over."""
        result = read(self)
        self.finish()
        return result

    def separated(self, read: Callable[[Cursor], T]) -> list[T]:
        items = [read(self)]
        while self.accept("COMMA"):
            items.append(read(self))
        return items

    def group(self, kind: str, read: Callable[[Cursor], T]) -> list[T]:
        """Read `( a, b )` or `[ a, b ]`, which may be empty."""
        inner = self.inside(self.expect(kind, "'('" if kind == "parens" else "'['"))
        return [] if inner.done else inner.whole(lambda cursor: cursor.separated(read))

    def use(self) -> Use:
        clause = self.expect("VALUE", "a value such as %0")
        return Use(clause.text, clause.at)

    def uses(self) -> list[Use]:
        return self.separated(Cursor.use) if self.sees("VALUE") else []

    def integer(self) -> int:
        return _integer(self.expect("NUMBER", "an integer"))

    def type(self) -> Type:
        if self.sees("SIGIL"):
            return self._alias(self.expect("SIGIL")).whole(Cursor.type)
        word = self.expect("WORD", "a type")
        angle = self.accept("ANGLE")
        if word.text != "tensor" or angle is None:
            return self._element(word.text + (angle.text if angle else ""), word.at)
        match = re.fullmatch(r"<((?:(?:\d{1,19}|\?)x)*)(.*)>", "".join(angle.text.split()))
        assert match is not None
        element = self._element(match[2], word.at)
        shape = tuple(None if size == "?" else int(size) for size in match[1].split("x")[:-1])
        return Type(element.dtype, shape, is_index=element.is_index)

    def _element(self, text: str, at: Location) -> Type:
        if text in _ELEMENTS:
            return _ELEMENTS[text]
        if text in self._context.aliases:
            return self._alias(Clause("SIGIL", text, at)).whole(Cursor.type)
        if re.match(r"(t?f|[su]?i)\d+($|E|,)|(memref|vector|complex|tuple)<|\*x|!", text):
            raise error("unsupported", f"the type {text}", at, help=LEVEL if "memref" in text else None)
        raise error("syntax", f"expected a type, found {text!r}", at)

    def types(self) -> list[Type]:
        """Read `a, b` or `(a, b)`."""
        return self.group("parens", Cursor.type) if self.sees("parens") else self.separated(Cursor.type)

    def _alias(self, name: Clause) -> Cursor:
        if name.text not in self._context.aliases:
            code = "unsupported" if "." in name.text else "syntax"
            raise error(code, f"{name.text} is neither an alias nor a type that npujax knows", name.at)
        return Cursor(self._context.aliases[name.text], name.at, self._context, self._depth + 1)

    def dictionary(self, kind: str = "dictionary") -> dict[str, Cursor]:
        """Read `{...}`, if it comes next. Its values stay unread, as unknown ones may have any syntax."""
        group = self.accept(kind)
        entries = group.items[::2] if group else ()  # commas stand between them
        found: dict[str, Cursor] = {}
        for entry in entries:
            name = entry.text.strip('"')
            if name in found:
                raise error("syntax", f"the attribute {name} is given twice", entry.at)
            found[name] = self.inside(entry)
        return found

    def take_value(self) -> Cursor:
        """Split off the single clause that follows a `name =` of some op's own syntax."""
        if self.done:
            raise self.unexpected("a value")
        self._at = self._left[-1].at
        return Cursor([self._left.pop()], self._at, self._context)

    def take_until(self, *stops: str) -> Cursor:
        """Split off the clauses before the first of `stops`, to be read later or never."""
        taken = []
        while not self.done and not self.sees(*stops):
            taken.append(self._left.pop())
        return Cursor(taken, self._at, self._context)

    def attribute(self) -> Any:
        """Read an attribute as a bool, int, str, tuple, Literal or Tagged. A unit attribute is True."""
        if self.done:
            return True
        if self.sees("brackets"):
            return tuple(self.group("brackets", Cursor.attribute))
        text = self.accept("STRING", "SYMBOL")
        if text:
            return text.text.removeprefix("@").strip('"')
        number = self.accept("NUMBER")
        if number:
            return Literal(number.text, self.type()) if self.accept(":") else _integer(number)
        truth = self.accept("true", "false")
        if truth:
            if self.accept(":"):
                self.type()
            return truth.text == "true"
        name = self.accept("SIGIL") or self.expect("WORD", "an attribute")
        angle = self.accept("ANGLE")
        if angle is None:
            return self._alias(name).whole(Cursor.attribute) if name.kind == "SIGIL" else name.text
        return self._parametric(name, angle.text[1:-1].strip())

    def _parametric(self, name: Clause, text: str) -> Any:
        if name.text == "dense":
            self.expect(":")
            return Literal(text, self.type())
        if name.text == "array":
            items = [item.strip() for item in text.partition(":")[2].split(",") if item.strip()]
            numbers = (_integer(Clause("NUMBER", item, name.at)) for item in items)
            return tuple(None if number == _DYNAMIC else number for number in numbers)
        if name.text in ("dense_resource", "sparse"):
            raise error("unsupported", f"{name.text} constants", name.at, help="pass the data as an argument")
        return Tagged(name.text, text.strip('"'))


def _integer(clause: Clause) -> int:
    try:
        return int(clause.text, 16 if "x" in clause.text else 10)
    except ValueError:
        raise error("syntax", f"expected an integer, found {clause.text!r}", clause.at) from None
