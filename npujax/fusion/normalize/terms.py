"""The small language in which normalising rules are written.

A rule gets a `Site`, which is the op to replace, and computes with `Term`s, whose Python operators each add
one op. Ops are added in Python's order of evaluation. Reordering a rule's statements therefore reorders the
ops, which can change the kernel's count of buffers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from npujax.diagnostics import Subcode
from npujax.fusion.layout.editor import Editor, Step
from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Node, Type, Value
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.elementwise import HFUSION_BINARY, HFUSION_UNARY
from npujax.ops.dtypes import BOOL, DType


class Site(Builder):
    """A node that a rule may replace, and a builder for the nodes that replace it."""

    def __init__(self, editor: Editor, node: Node) -> None:
        super().__init__(node.at, node.results[0].name if node.results else "%")
        self.editor = editor
        self.node = node
        self.cautions: list[tuple[str, bool, Subcode | None]] = []  # the arguments of each call of `warn`
        self.copies: set[Value] = set()  # the results of `clone`, which still count as the user's op
        self.rewirings: list[tuple[Step, int, Value]] = []  # a user, an operand's number, its new value
        self.spent_marks: list[Step] = []  # the `annotation.mark` ops to erase if the rule matches
        self.sizes_from: Value | None = None  # if set, every new destination takes its sizes from this
        self._empties: dict[tuple[Value, DType], Value] = {}
        self._size_sources: dict[Value, Value] = {}

    def term(self, value: Value) -> Term:
        return Term(self, value)

    @property
    def inputs(self) -> list[Term]:
        return [Term(self, value) for value in self.node.inputs]

    @property
    def out(self) -> Term:
        return Term(self, self.node.outs[0])

    @property
    def dtype(self) -> DType:
        return self.node.results[0].type.dtype

    def warn(self, message: str, *, always: bool = False, subcode: Subcode | None = None) -> None:
        """Warn if the user wrote this op. With `always`, warn even if an earlier rule made it."""
        self.cautions.append((message, always, subcode))

    def scalar(self, number: float, dtype: DType) -> Term:
        return Term(self, self.constant(number, Type(dtype, is_tensor=False)))

    def empty(self, like: Term, dtype: DType | None = None) -> Term:
        """Return an unfilled destination with the sizes of `like`. Equal requests share one."""
        source = self.sizes_from or self._size_sources.get(like.value, like.value)
        key = (source, dtype or like.dtype)
        if key not in self._empties:
            self._empties[key] = self.empty_like(*key)
            self._size_sources[self._empties[key]] = source
        return Term(self, self._empties[key])

    def emit(self, op: str, inputs: Sequence[Term], out: Term, **attrs: Any) -> Term:
        """Add an op that writes into the destination `out`."""
        result = self.into(op, [x.value for x in inputs], out.value, **attrs)
        self._size_sources[result] = self._size_sources.get(out.value, out.value)
        return Term(self, result)

    def plain(self, op: str, inputs: Sequence[Term], declared: Type, **attrs: Any) -> Term:
        """Add an op that has no destination."""
        return Term(self, self.add(op, [x.value for x in inputs], [declared], **attrs)[0])

    def clone(
        self,
        inputs: Sequence[Term] | None = None,
        outs: Sequence[Term] | None = None,
        types: Sequence[Type] | None = None,
        body: Graph | None = None,
        **attrs: Any,
    ) -> list[Term]:
        """Add a copy of the node, with other operands or attributes."""
        node = self.node
        read = node.inputs if inputs is None else [x.value for x in inputs]
        written = node.outs if outs is None else [x.value for x in outs]
        types = types or [value.type for value in written or node.results]
        results = self.add(node.op, read, types, written, body or node.body, **{**node.attrs, **attrs})
        self.copies.update(results)
        return [Term(self, value) for value in results]

    def call(self, fun: str, *args: Operand, out: Term | None = None) -> Term:
        """Add the elementwise op of that name: hfusion's, where both dialects have one."""
        inputs = self._terms(args)
        dialect = "hfusion" if fun in HFUSION_UNARY or fun in HFUSION_BINARY else "linalg"
        op = f"{dialect}.elemwise_{'unary' if len(args) == 1 else 'binary'}"
        return self.emit(op, inputs, out or self.destination(inputs, inputs[0].dtype), fun=fun)

    def compare(self, fun: str, a: Operand, b: Operand, out: Term | None = None) -> Term:
        inputs = self._terms((a, b))
        return self.emit("hfusion.compare", inputs, out or self.destination(inputs, BOOL), compare_fn=fun)

    def select(self, mask: Term, a: Operand, b: Operand, out: Term | None = None) -> Term:
        choices = self._terms((a, b))
        out = out or self.destination([*choices, mask], choices[0].dtype)
        return self.emit("hfusion.select", [mask, *choices], out)

    def fill(self, scalar: Operand, out: Term) -> Term:
        return self.emit("linalg.fill", self._terms((scalar, out))[:1], out)

    def _terms(self, args: Sequence[Operand]) -> list[Term]:
        dtype = next(arg.dtype for arg in args if isinstance(arg, Term))
        return [arg if isinstance(arg, Term) else self.scalar(arg, dtype) for arg in args]

    def destination(self, inputs: Sequence[Term], dtype: DType) -> Term:
        """Return an unfilled tensor as large as the input or destination of the highest rank."""
        tensors = [x for x in (*inputs, *map(self.term, self.node.outs)) if x.is_tensor]
        return self.empty(max(tensors, key=lambda x: x.type.rank), dtype)


def default_rounding(source: DType, target: DType) -> str:
    return "trunc" if source.is_float and not target.is_float else "rint"


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """A value at a site. Its methods and operators add ops there."""

    site: Site
    value: Value

    @property
    def type(self) -> Type:
        return self.value.type

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def is_tensor(self) -> bool:
        return self.value.type.is_tensor

    def made_by(self, *kinds: str) -> Step | None:
        """Return the step that made this value, if it is of one of the kinds (see `kind_of`)."""
        node = self.site.editor.producer(self.value)
        return node if node and (node.op in kinds or kind_of(node) in kinds) else None

    def source(self, *kinds: str) -> Term | None:
        """Return the first input of the step that made this value, if that is of one of the kinds."""
        node = self.made_by(*kinds)
        return Term(self.site, node.inputs[0]) if node else None

    @property
    def elements(self) -> np.ndarray[Any, Any] | None:
        node = self.made_by("arith.constant")
        return constant_elements(node.node()) if node else None

    @property
    def number(self) -> Any:
        """The value of a constant whose elements are all the same; otherwise None."""
        elements = self.elements
        if elements is None or not elements.size:
            return None
        first = elements.flat[0]
        return first.item() if elements.tobytes() == first.tobytes() * elements.size else None

    def first_element(self) -> Term:
        """Return the first element of a constant, as a scalar."""
        assert self.elements is not None
        return self.site.plain("arith.constant", [], self.type.element, value=self.elements.flat[0].tobytes())

    def mark(self, name: str) -> Step | None:
        """Return the `annotation.mark` that gives this value the attribute, if there is one."""
        users = self.site.editor.users(self.value)
        return next((user for user in users if user.op == "annotation.mark" and user.attrs.get(name)), None)

    def apply(self, fun: str, *others: Operand, out: Term | None = None) -> Term:
        return self.site.call(fun, self, *others, out=out)

    def choose(self, a: Operand, b: Operand, out: Term | None = None) -> Term:
        """Select `a` where this mask is true, and `b` elsewhere."""
        return self.site.select(self, a, b, out)

    def filled(self, scalar: Operand) -> Term:
        """Return a tensor like this one, full of `scalar`."""
        return self.site.fill(scalar, self.site.empty(self))

    def bits_as(self, dtype: DType) -> Term:
        return self.site.emit("hfusion.bitcast", [self], self.site.destination([self], dtype))

    def to(
        self,
        dtype: DType,
        rounding: str | None = None,
        *,
        wraps: bool = True,
        unsigned: bool = False,
        out: Term | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Term:
        """Cast. For a scalar the compiler uses `arith`, which has no choice of rounding or overflow."""
        if not self.is_tensor:
            return self._scalar_to(dtype, "ui" if unsigned else "si")
        return self.site.emit(
            "hfusion.cast",
            [self],
            out or self.site.empty(self, dtype),
            round_mode=rounding or default_rounding(self.dtype, dtype),
            enable_overflow=wraps,
            cast="cast_unsigned" if unsigned else "cast_signed",
            **(attrs or {}),
        )

    def _scalar_to(self, dtype: DType, sign: str) -> Term:
        widens = dtype.bits > self.dtype.bits
        if self.dtype.is_float != dtype.is_float:
            op = f"{sign}tofp" if dtype.is_float else f"fpto{sign}"
        elif self.type.is_index:
            op = "index_cast"
        elif dtype.bits == self.dtype.bits:
            return self
        elif dtype.is_float:
            op = "extf" if widens else "truncf"
        else:
            op = f"ext{sign}" if widens else "trunci"
        return self.site.plain(f"arith.{op}", [self], Type(dtype, is_tensor=False))

    def equals(self, other: Operand) -> Term:
        return self.site.compare("veq", self, other)

    def differs(self, other: Operand) -> Term:
        return self.site.compare("vne", self, other)

    def __lt__(self, other: Operand) -> Term:
        return self.site.compare("vlt", self, other)

    def __le__(self, other: Operand) -> Term:
        return self.site.compare("vle", self, other)

    def __gt__(self, other: Operand) -> Term:
        return self.site.compare("vgt", self, other)

    def __ge__(self, other: Operand) -> Term:
        return self.site.compare("vge", self, other)

    def __add__(self, other: Operand) -> Term:
        return self.site.call("add", self, other)

    def __radd__(self, other: float) -> Term:
        return self.site.call("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return self.site.call("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return self.site.call("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return self.site.call("mul", self, other)

    def __rmul__(self, other: float) -> Term:
        return self.site.call("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return self.site.call("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return self.site.call("div", other, self)

    def __and__(self, other: Operand) -> Term:
        return self.site.call("vand", self, other)

    def __or__(self, other: Operand) -> Term:
        return self.site.call("vor", self, other)

    def __invert__(self) -> Term:
        return self.site.call("vnot", self)

    def __neg__(self) -> Term:
        return self.site.call("negf", self)

    def __abs__(self) -> Term:
        return self.site.call("abs", self)


Operand: TypeAlias = Term | float


def kind_of(node: Node | Step) -> str:
    """Return `hfusion:sin` or the like for an op with a `fun`; for any other op, its name."""
    fun = node.attrs.get("fun")
    return f"{node.op.partition('.')[0]}:{fun}" if fun else node.op
