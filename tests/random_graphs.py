"""Seeded random kernels as MLIR text.

    kernel = random_kernel(7)                    # small, for numbers
    kernel = random_kernel(7, elements=LARGE)    # reaches every tiling key
    kernel.text, kernel.shapes, kernel.inputs(rng)

No op is undefined on any input: integers are divided and shifted only by constants. The vendor's
compiler reads every kernel, but its scheduler gives up on a few in a hundred; skip those seeds.
"""

import math
import random
from typing import NamedTuple

from tests.model.graph.numbers import DTYPES
from tests.model.rounding import MODES
from tests.support import ordinary

SMALL, LARGE = 3000, 1 << 25
FLOATS = ("f32", "f16", "bf16")
INTEGERS = ("i8", "i16", "i32", "i64")
FAMILIES = ("unary", "binary", "cast", "select", "broadcast", "reduce", "transpose", "reshape")
_WEIGHTS = dict(zip(FAMILIES, (3, 6, 2.5, 1, 2.5, 2.5, 0.8, 0.8), strict=True))

_UNARY = {
    True: {"linalg": "abs negf floor ceil exp log", "hfusion": "relu sqrt rsqrt rec tanh sin cos erf"},
    False: {"hfusion": "relu vnot absi"},
}
_BINARY = {
    True: {"linalg": "add add add sub sub mul mul mul div div max_signed min_signed", "hfusion": "maxf minf"},
    False: {"linalg": "add add sub mul div max_signed min_signed", "hfusion": "vand vor vxor shli shrsi"},
}
_STARTS = {
    **{"addf": "0.0", "mulf": "1.0", "maximumf": "-3.0e4", "minimumf": "3.0e4"},
    **{"addi": "0", "maxsi": "-128", "minsi": "127"},
}


class Kernel(NamedTuple):
    text: str
    shapes: list  # per argument; a dynamic dim has the size that it was drawn with
    elements: list  # per argument: "f32", "i8", ...

    def inputs(self, rng, draw=ordinary):
        """One array per argument; `draw` is as in tests/support.py."""
        return [draw(rng, shape, DTYPES[e]) for shape, e in zip(self.shapes, self.elements, strict=True)]


class _Axis(NamedTuple):
    number: int
    size: int
    is_dynamic: bool = False


class _Tensor(NamedTuple):
    name: str
    axes: tuple
    element: str

    @property
    def type(self):
        return f"tensor<{''.join('?x' if a.is_dynamic else f'{a.size}x' for a in self.axes)}{self.element}>"


class _Scalar(NamedTuple):
    name: str
    type: str


def random_kernel(
    seed,
    elements=SMALL,
    floats=FLOATS,
    integers=INTEGERS,
    families=FAMILIES,
    dynamic=False,
    steps=(2, 9),
    plain_inits=False,
):
    """A `DEVICE` function named `kernel`, whose tensors hold up to about `elements` values.

    `floats`, `integers` and `families` limit the element types and kinds of op; `steps` bounds how
    many are drawn. With `dynamic`, at least one axis is `?`. With `plain_inits`, every reduce starts
    from a filled value that leaves ordinary results alone, so it does not matter if the compiler drops it.
    """
    writer = _Writer(random.Random(seed), elements, floats, integers, dynamic, plain_inits)
    rng = writer.rng
    wanted = rng.randint(*steps)
    while len(writer.made) < wanted:
        (family,) = rng.choices(families, [_WEIGHTS[family] for family in families])
        # With dynamic shapes the compiler finds no kind for a kernel of unconnected parts.
        roots = writer.made if dynamic else [*writer.made, writer.arguments[0]]
        known = roots if rng.random() < 0.25 else writer.made[-1:]
        source = rng.choice(known or writer.arguments[:1])
        result = getattr(writer, family)(source) or writer.binary(source)
        writer.made.append(result)
    return writer.finish()


def _random_axes(rng, elements, dynamic):
    rank = rng.choice((1, 2, 2, 2, 3, 3, 4, 4))
    shares = [0 if rank > 1 and rng.random() < 0.12 else rng.expovariate(1) + 0.1 for _ in range(rank)]
    if rng.random() < 0.3:  # the last tiling keys need a long last axis
        shares[-1] += 2 * sum(shares)
    total = math.log(elements) * rng.uniform(0.55, 1) / (sum(shares) or 1)
    sure = rng.randrange(rank)
    axes = []
    for number, share in enumerate(shares):
        size = max(round(math.exp(total * share)), 2) if share else 1
        size = (
            size | 1 if rng.random() < 0.6 else -(-size // 8) * 8 if size > 5 and rng.random() < 0.5 else size
        )
        axes.append(_Axis(number, size, dynamic and (number == sure or rng.random() < 0.4)))
    return tuple(axes)


def _listed(values):
    return f"{', '.join(value.name for value in values)} : {', '.join(value.type for value in values)}"


class _Writer:
    """Each family's method appends ops and returns their result, or None where it does not apply."""

    def __init__(self, rng, elements, floats, integers, dynamic, plain_inits):
        self.plain_inits = plain_inits
        self.rng, self.floats, self.integers = rng, floats, integers
        self.axes = _random_axes(rng, elements, dynamic)
        self.shares_empties, self.has_destinations = rng.random() < 0.4, rng.random() < 0.35
        self.lines, self.arguments, self.made, self.used, self.empties = [], [], [], set(), {}
        self.moves_last_axis = self.has_masks = False
        self.reduced = None  # the axes of the first reduce
        self.outs = {}  # by result: (its line, its `outs`)
        first = self.argument(self.axes, self.any_element())
        self.extents = {}
        for at, axis in enumerate(self.axes):
            if axis.is_dynamic:
                index = self.constant(at, "index")
                self.extents[axis] = self.emit(f"tensor.dim {first.name}, {index.name} : {first.type}")

    def any_element(self):
        is_float = self.floats and (not self.integers or self.rng.random() < 0.8)
        return self.rng.choice(self.floats if is_float else self.integers)

    def emit(self, text):
        name = f"%{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def argument(self, axes, element):
        self.arguments.append(_Tensor(f"%arg{len(self.arguments)}", axes, element))
        return self.arguments[-1]

    def constant(self, value, element):
        return _Scalar(self.emit(f"arith.constant {value} : {element}"), element)

    def empty(self, axes, element):
        if not self.shares_empties or (axes, element) not in self.empties:
            sizes = ", ".join(self.extents[axis] for axis in axes if axis.is_dynamic)
            blank = _Tensor("", axes, element)
            self.empties[axes, element] = blank._replace(
                name=self.emit(f"tensor.empty({sizes}) : {blank.type}")
            )
        return self.empties[axes, element]

    def op(self, head, ins, axes, element, tail=None, init=None):
        out = init or self.empty(axes, element)
        self.used.update(value.name for value in ins)
        name = self.emit(f"{head} ins({_listed(ins)}) outs({_listed([out])}) {tail or f'-> {out.type}'}")
        if not init:
            self.outs[name] = (len(self.lines) - 1, out)
        return _Tensor(name, axes, element)

    def elemwise(self, dialect, fun, *ins):
        arity = "unary" if len(ins) == 1 else "binary"
        like = next(value for value in ins if isinstance(value, _Tensor))
        head = f"{dialect}.elemwise_{arity} {{fun = #{dialect}.{arity}_fn<{fun}>}}"
        return self.op(head, ins, like.axes, like.element)

    def any_fun(self, table, x):
        funs = table[x.element not in INTEGERS]
        return self.rng.choice([(dialect, fun) for dialect in funs for fun in funs[dialect].split()])

    def any_scalar(self, element):
        values = (2, 3, 5, 7) if element in INTEGERS else ("0.1", "0.5", "1.0", "-1.7", "3.0", "1.0e-2")
        return self.constant(self.rng.choice(values), element)

    def partner(self, x):
        """Another tensor of the same type: an earlier one, a new argument, or either one broadcast."""
        others = [t for t in self.made + self.arguments if t != x and t.element == x.element]
        fitting = [t for t in others if t.axes == tuple(axis for axis in x.axes if axis in t.axes)]
        if fitting and self.rng.random() < 0.6:
            other = self.rng.choice(fitting)
        else:
            keep = 1 if self.rng.random() < 0.6 else 0.5
            other = self.argument(tuple(axis for axis in x.axes if self.rng.random() < keep), x.element)
        return self.spread(other, x.axes)

    def spread(self, x, axes):
        added = [at for at, axis in enumerate(axes) if axis not in x.axes]
        return self.op("linalg.broadcast", [x], axes, x.element, f"dimensions = {added}") if added else x

    def unary(self, x):
        dialect, fun = self.any_fun(_UNARY, x)
        if fun in ("log", "sqrt", "rsqrt"):  # or half of all ordinary inputs would turn into NaN
            x = self.elemwise("linalg", "abs", x)
        return self.elemwise(dialect, fun, x)

    def binary(self, x):
        dialect, fun = self.any_fun(_BINARY, x)
        if x.element in INTEGERS and fun in ("div", "shli", "shrsi"):
            return self.elemwise(dialect, fun, x, self.any_scalar(x.element))
        other = self.any_scalar(x.element) if self.rng.random() < 0.25 else self.partner(x)
        return self.elemwise(dialect, fun, *self.rng.sample([x, other], 2))

    def cast(self, x):
        rng, element = self.rng, self.any_element()
        if x.element == element != "f32":
            return None
        if {x.element, element} == {"f16", "bf16"}:  # the compiler has no direct cast between them
            element = "f32"
        attributes = []
        if x.element in INTEGERS and element in INTEGERS:
            narrows = INTEGERS.index(element) < INTEGERS.index(x.element)
            mode = rng.choice(("rint", "truncwithoverflow")) if narrows else "rint"
        else:
            mode = rng.choice(MODES[:5] if x.element == element or element in INTEGERS else MODES)
            mode = mode if rng.random() < 0.6 else "rint"
        if (x.element in INTEGERS or element in INTEGERS) and rng.random() < 0.2:
            attributes.append("cast = #hfusion.type_fn<cast_unsigned>")
        if element in INTEGERS and mode != "truncwithoverflow" and rng.random() < 0.4:
            attributes.append("enable_overflow = false")
        attributes.append(f"round_mode = #hfusion.round_mode<{mode}>")
        return self.op(f"hfusion.cast {{{', '.join(attributes)}}}", [x], x.axes, element)

    def select(self, x):
        if self.moves_last_axis:
            return None
        self.has_masks = True
        fun = self.rng.choice(("veq", "vne", "vlt", "vle", "vgt", "vge"))
        bound = self.any_scalar(x.element) if self.rng.random() < 0.4 else self.partner(x)
        mask = self.op(
            f"hfusion.compare {{compare_fn = #hfusion.compare_fn<{fun}>}}", [x, bound], x.axes, "i1"
        )
        return self.op("hfusion.select", [mask, *self.rng.sample([x, self.partner(x)], 2)], x.axes, x.element)

    def broadcast(self, x):
        if x.axes == self.axes or x.axes != tuple(axis for axis in self.axes if axis in x.axes):
            return None
        return self.binary(self.spread(x, self.axes))

    def reduce(self, x):
        rng, rank = self.rng, len(x.axes)
        if not rank:
            return None
        count = 1 if rng.random() < 0.7 else rng.randint(1, rank)
        reduced = [rank - 1] if rng.random() < 0.3 else sorted(rng.sample(range(rank), count))
        if self.reduced and rng.random() < 0.85:  # reduces over different axes often cannot be scheduled
            if not self.reduced <= set(x.axes):
                return None
            reduced = [at for at, axis in enumerate(x.axes) if axis in self.reduced]
        self.reduced = self.reduced or {x.axes[at] for at in reduced}
        kept = tuple(axis for at, axis in enumerate(x.axes) if at not in reduced)
        if x.element in INTEGERS:
            combiner = rng.choice(("addi", "addi", "maxsi", "minsi"))
        else:
            (combiner,) = rng.choices(("addf", "maximumf", "minimumf", "mulf"), (14, 3, 2, 1))
        init = None
        if self.plain_inits or rng.random() < 0.8:
            start = self.constant(_STARTS[combiner], x.element)
            start = self.any_scalar(x.element) if rng.random() < 0.15 and not self.plain_inits else start
            init = self.op("linalg.fill", [start], kept, x.element)
        total = self.op(
            f"linalg.reduce {{arith.{combiner}}}", [x], kept, x.element, f"dimensions = {reduced}", init
        )
        if rng.random() < 0.35:  # the shape of a norm or a softmax
            return self.elemwise("linalg", rng.choice(("sub", "mul")), x, self.spread(total, x.axes))
        return total

    def transpose(self, x):
        if len(x.axes) < 2:
            return None
        order = list(range(len(x.axes)))
        a, b = self.rng.sample(order, 2)
        order[a], order[b] = b, a
        if len(order) - 1 in (a, b):
            # The compiler aborts on these unless the kernel's narrowest type has 8 to 32 bits.
            if self.has_masks or x.element == "i64":
                return None
            self.moves_last_axis = True
        axes = tuple(x.axes[at] for at in order)
        return self.op("linalg.transpose", [x], axes, x.element, f"permutation = {order}")

    def reshape(self, x):
        """Add a reshaped argument, since the scheduler takes reshapes only at a kernel's edges."""
        if not x.axes:
            return None
        other, groups = self.other_shape(x)
        return self.elemwise(
            "linalg", "add", x, self.reshaped(self.argument(other, x.element), x.axes, groups)
        )

    def other_shape(self, x):
        """Axes with as many elements as those of `x`, and the grouping between the two."""
        at = self.rng.randrange(len(x.axes))
        pair = x.axes[at : at + 2]
        if len(pair) == 2 and not any(axis.is_dynamic for axis in pair):
            axes = (*x.axes[:at], _Axis(-1, pair[0].size * pair[1].size), *x.axes[at + 2 :])
        else:
            axes = (*x.axes[: at + 1], _Axis(-1, 1), *x.axes[at + 1 :])
        rank = max(len(axes), len(x.axes))
        return axes, [[n, n + 1] if n == at else [n] for n in range(rank) if n != at + 1]

    def reshaped(self, x, axes, groups):
        result = _Tensor("", axes, x.element)
        text = f"tensor.collapse_shape {x.name} {groups}"
        if len(axes) > len(x.axes):
            sizes = ", ".join(self.extents.get(axis, str(axis.size)) for axis in axes)
            text = f"tensor.expand_shape {x.name} {groups} output_shape [{sizes}]"
        return result._replace(name=self.emit(f"{text} : {x.type} into {result.type}"))

    def result(self, x):
        if x.axes and self.rng.random() < 0.1:
            return self.reshaped(x, *self.other_shape(x))
        if self.has_destinations and x.name in self.outs:
            line, out = self.outs[x.name]
            destination = self.argument(x.axes, x.element)
            self.lines[line] = self.lines[line].replace(f"outs({out.name} ", f"outs({destination.name} ")
        return x

    def finish(self):
        results = [self.result(x) for x in self.made if x.name not in self.used or self.rng.random() < 0.08]
        parameters = ", ".join(f"{argument.name}: {argument.type}" for argument in self.arguments)
        lines = [
            f"func.func @kernel({parameters}) -> ({', '.join(result.type for result in results)})",
            "    attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {",
            *(f"  {line}" for line in self.lines),
            f"  return {_listed(results)}",
            "}\n",
        ]
        shapes = [tuple(axis.size for axis in argument.axes) for argument in self.arguments]
        return Kernel("\n".join(lines), shapes, [argument.element for argument in self.arguments])
