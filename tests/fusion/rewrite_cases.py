"""Small kernels that reach each of the compiler's rewrites, as MLIR text."""

import itertools
import random
import re

FLOATS, INTEGERS = ("f32", "f16", "bf16"), ("i8", "i16", "i32", "i64")
ROUNDINGS = ("rint", "round", "floor", "ceil", "trunc", "odd", "truncwithoverflow")

_UNARY = {
    FLOATS: {
        "linalg": "exp log abs ceil floor negf tanh erf rsqrt",
        "hfusion": "relu sqrt rsqrt rec tanh sin cos tan atan erf log2 log10 log1p exp2 expm1 ilogb"
        " asin acos asinh acosh atanh sinh lgamma",
    },
    INTEGERS: {"hfusion": "relu vnot absi"},
}
_BINARY = {
    FLOATS: {
        "linalg": "add sub mul div max_signed min_signed",
        "hfusion": "minf maxf minnumf maxnumf powf mod ldexp atan2",
    },
    INTEGERS: {
        "linalg": "add sub mul div div_unsigned max_signed min_signed max_unsigned min_unsigned",
        "hfusion": "vor vand vxor mod modui shli shrsi shrui ceildivsi ceildivui floordivsi powi",
    },
    ("i1",): {"linalg": "add mul", "hfusion": "vor vand vxor"},
}
_COMBINERS = {
    FLOATS: "addf mulf maximumf minimumf",
    (*INTEGERS, "i1"): "addi muli maxsi minsi maxui minui andi ori xori",
}


def _functions(table, element):
    by_dialect = next((names for elements, names in table.items() if element in elements), {})
    return [(dialect, fun) for dialect, names in by_dialect.items() for fun in names.split()]


def comparisons(element):
    signed = ["veq", "vne", "vlt", "vle", "vgt", "vge"]
    return signed if element in FLOATS else [*signed, "vult", "vule", "vugt", "vuge"]


class Kernel:
    """Values are (name, element, shape) triples; a scalar's shape is None."""

    def __init__(self, shape=(4, 16)):
        self.shape, self.args, self.lines = shape, [], []

    @staticmethod
    def type(value):
        _, element, shape = value
        return element if shape is None else f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"

    def typed(self, *values):
        return f"{', '.join(value[0] for value in values)} : {', '.join(map(self.type, values))}"

    def argument(self, element, shape=...):
        self.args.append((f"%x{len(self.args)}", element, self.shape if shape is ... else shape))
        return self.args[-1]

    def line(self, text, element, shape):
        """Add an op; {type} in the text stands for its result's type."""
        value = (f"%{len(self.lines)}", element, shape)
        self.lines.append(f"{value[0]} = {text.replace('{type}', self.type(value))}")
        return value

    def constant(self, number, element, shape=None):
        text = f"{float(number):e}" if element[0] != "i" else str(int(number))
        return self.line(
            f"arith.constant {text if shape is None else f'dense<{text}>'} : {{type}}", element, shape
        )

    def empty(self, element, shape):
        sizes = []
        for axis in (axis for axis, size in enumerate(shape) if size == "?"):
            like = next(arg for arg in reversed(self.args) if arg[2] == self.shape)
            index = self.line(f"arith.constant {self.shape.index('?', axis)} : index", "index", None)
            sizes.append(self.line(f"tensor.dim {like[0]}, {index[0]} : {self.type(like)}", "index", None)[0])
        return self.line(f"tensor.empty({', '.join(sizes)}) : {{type}}", element, shape)

    def into(self, op, inputs, element, tail="-> {type}", shape=None):
        out = self.empty(element, self.shape if shape is None else shape)
        return self.line(f"{op} ins({self.typed(*inputs)}) outs({self.typed(out)}) {tail}", element, out[2])

    def call(self, dialect, fun, *inputs):
        arity = "unary" if len(inputs) == 1 else "binary"
        op = f"{dialect}.elemwise_{arity} {{fun = #{dialect}.{arity}_fn<{fun}>}}"
        return self.into(op, inputs, inputs[0][1])

    def cast(self, x, element, rounding="rint", wraps=True, sign="signed"):
        modes = f"round_mode = #hfusion.round_mode<{rounding}>, enable_overflow = {str(wraps).lower()}"
        return self.into(f"hfusion.cast {{{modes}, cast = #hfusion.type_fn<cast_{sign}>}}", [x], element)

    def compare(self, fun, a, b):
        return self.into(f"hfusion.compare {{compare_fn = #hfusion.compare_fn<{fun}>}}", [a, b], "i1")

    def select(self, mask, a, b):
        return self.into("hfusion.select", [mask, a, b], a[1])

    def fill(self, scalar, shape=None):
        return self.into("linalg.fill", [scalar], scalar[1], shape=shape)

    def broadcast(self, x):
        added = list(range(len(x[2]), len(self.shape)))
        return self.into("linalg.broadcast", [x], x[1], f"dimensions = {added}")

    def reduce(self, combiner, x, start):
        init = self.fill(self.constant(start, x[1]), x[2][:-1])
        text = f"linalg.reduce {{ arith.{combiner} }} ins({self.typed(x)}) outs({self.typed(init)})"
        return self.line(f"{text} dimensions = [{len(init[2])}]", *init[1:])

    def plain(self, op, *inputs, element=None):
        """An `arith` or `math` op."""
        last, names = inputs[-1], ", ".join(value[0] for value in inputs)
        types = f"{self.type(last)} to {{type}}" if element and len(inputs) == 1 else self.type(last)
        return self.line(f"{op} {names} : {types}", element or last[1], last[2])

    def listed(self, op, *inputs, element=None, shape=None, tail=""):
        """An `hfusion` op without a destination."""
        text = f"hfusion.{op} {self.typed(*inputs)} {tail} -> {{type}}"
        return self.line(text, element or inputs[0][1], shape or inputs[0][2])

    def signbit(self, x):
        return self.line(f'"hfusion.signbit"({x[0]}) : ({self.type(x)}) -> {{type}}', "i1", x[2])

    def text(self, *results):
        parameters = ", ".join(f"{arg[0]}: {self.type(arg)}" for arg in self.args)
        header = f"func.func @kernel({parameters}) -> ({', '.join(map(self.type, results))})"
        place = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
        return "\n  ".join([f"{header} {place} {{", *self.lines, f"return {self.typed(*results)}"]) + "\n}\n"


def one_op(build, *elements, shape=(4, 16)):
    """The kernel that returns `build(kernel, *arguments)`."""
    kernel = Kernel(shape)
    return kernel.text(build(kernel, *map(kernel.argument, elements)))


def _method(name, *fixed, **options):
    return lambda kernel, *args: getattr(kernel, name)(*fixed, *args, **options)


def function_cases(shape=(4, 16)):
    """{name: text} for each function, comparison and reduce on each of its types."""
    cases = {}
    for element in (*FLOATS, *INTEGERS, "i1"):
        for arity, table in ((1, _UNARY), (2, _BINARY)):
            for dialect, fun in _functions(table, element):
                build = _method("call", dialect, fun)
                cases[f"{dialect}.{fun}-{element}"] = one_op(build, *[element] * arity, shape=shape)
        for fun in comparisons(element):
            cases[f"{fun}-{element}"] = one_op(_method("compare", fun), element, element, shape=shape)
        cases[f"select-{element}"] = one_op(Kernel.select, "i1", element, element, shape=shape)
        for name in next(names for elements, names in _COMBINERS.items() if element in elements).split():
            build = _method("reduce", name, start=int(name.startswith(("mul", "and"))))
            cases[f"reduce.{name}-{element}"] = one_op(build, element, shape=shape)
        for op in ("cumsum", "cumprod") if element != "i1" else ():
            build = _method("listed", op, tail="cum_dims = [1] reverse = false")
            cases[f"{op}-{element}"] = one_op(build, element, shape=shape)
    for element in FLOATS:
        cases[f"signbit-{element}"] = one_op(Kernel.signbit, element, shape=shape)
        for op in ("isinf", "isnan", "isfinite"):
            cases[f"{op}-{element}"] = one_op(_method("listed", op, element="i1"), element, shape=shape)
        for op, arity in (("erfinv", 1), ("cyl_bessel_i0", 1), ("nextafter", 2), ("hypot", 2), ("hypot", 3)):
            cases[f"{op}{arity}-{element}"] = one_op(_method("listed", op), *[element] * arity, shape=shape)
    return cases


def cast_cases(roundings=ROUNDINGS):
    elements, cases = (*FLOATS, *INTEGERS, "i1"), {}
    for source, target, *modes in itertools.product(
        elements, elements, roundings, (True, False), ("signed", "unsigned")
    ):
        options = dict(zip(("rounding", "wraps", "sign"), modes, strict=True))
        name = "-".join(map(str, ("cast", source, target, *modes)))
        cases[name] = one_op(_method("cast", element=target, **options), source)
    return cases


def arith_cases():
    """The spellings of `arith` and `math` on tensors."""
    on_floats = {
        1: "math.exp math.log math.absf math.floor math.rsqrt math.tanh math.erf math.sinh arith.negf",
        2: "arith.addf arith.subf arith.divf arith.remf arith.maxnumf arith.minimumf math.powf math.atan2",
        3: "math.fma",
    }
    on_integers = "addi subi muli divsi divui remsi remui maxsi minui xori shli shrui floordivsi ceildivsi"
    cases = {}
    for element in ("f32", "f16"):
        for arity, op in ((arity, op) for arity, ops in on_floats.items() for op in ops.split()):
            cases[f"{op}-{element}"] = one_op(_method("plain", op), *[element] * arity)
    for element, name in itertools.product(("i8", "i32"), on_integers.split()):
        cases[f"arith.{name}-{element}"] = one_op(_method("plain", f"arith.{name}"), element, element)
    for op, element, predicates in (
        ("cmpf", "f32", "oeq one olt ueq une uge"),
        ("cmpi", "i32", "ne slt uge"),
    ):
        for name in predicates.split():
            cases[f"{op}-{name}"] = one_op(
                _method("plain", f"arith.{op} {name},", element="i1"), element, element
            )
    integers = ("i1", *INTEGERS)
    conversions = [
        *((op, a, b) for a, b in itertools.combinations(integers, 2) for op in ("extsi", "extui")),
        *(("trunci", b, a) for a, b in itertools.combinations(integers, 2)),
        *((f"{sign}tofp", a, b) for a in integers for b in FLOATS for sign in ("si", "ui")),
        *((f"fpto{sign}", b, a) for a in integers for b in FLOATS for sign in ("si", "ui")),
        *(case for half in FLOATS[1:] for case in (("extf", half, "f32"), ("truncf", "f32", half))),
    ]
    for op, source, target in conversions:
        cases[f"{op}-{source}-{target}"] = one_op(_method("plain", f"arith.{op}", element=target), source)
    return cases


def tangle(seed, dynamic=False):
    """A random chain in which rewrites meet: fills, scalars, neutral constants, casts and reciprocals."""
    rng, kernel = random.Random(seed), Kernel(("?" if dynamic else 4, 16))
    elements = (*FLOATS, *FLOATS, *INTEGERS, "i1")
    made = [kernel.argument(rng.choice(elements))]

    def scalar(element):
        if rng.random() < 0.2:
            return kernel.argument(element, None)
        return kernel.constant(
            rng.choice([0, 1] if element == "i1" else [0, 1, 1, 2, 3, -1, 0.5, 2.5]), element
        )

    def tensor(element):
        earlier = [value for value in made if value[1] == element]
        match rng.randrange(7):
            case 0 | 1 if earlier:
                return rng.choice(earlier)
            case 2:
                return kernel.fill(scalar(element))
            case 3:
                return kernel.broadcast(kernel.argument(element, rng.choice([(), kernel.shape[:1]])))
            case 4 if not dynamic and element != "i1":
                return kernel.constant(rng.choice([0, 1, 2]), element, kernel.shape)
            case 5:
                return cast(tensor(rng.choice(elements)), element)
        return kernel.argument(element)

    def cast(x, element):
        rounding = "trunc" if x[1] in FLOATS and element not in FLOATS else "rint"
        return kernel.cast(x, element, rounding if rng.random() < 0.8 else rng.choice(ROUNDINGS[:5]))

    for _ in range(rng.randint(2, 6)):
        x = made[-1] if rng.random() < 0.8 else rng.choice(made)
        element, draw = x[1], rng.random()
        if draw < 0.2 and element != "i1":
            made.append(
                kernel.call(
                    *rng.choice(_functions(_UNARY, element) + [("hfusion", "rec")] * 4 * (element in FLOATS)),
                    x,
                )
            )
        elif draw < 0.65:
            functions = _functions(_BINARY, element)
            dialect, fun = rng.choice(functions[:4] if rng.random() < 0.6 else functions)
            other = scalar(element) if dialect == "linalg" and rng.random() < 0.3 else tensor(element)
            made.append(kernel.call(dialect, fun, *rng.sample([x, other], 2)))
        elif draw < 0.88:
            made.append(cast(x, rng.choice(elements)))
        else:
            mask = kernel.compare(rng.choice(comparisons(element)), x, tensor(element))
            made += [mask, kernel.select(mask, tensor(element), x)]
    return kernel.text(*dict.fromkeys([made[-1], rng.choice(made[1:])]))


def chain(length):
    """A bf16 kernel of `length` ops, each reading the one before."""
    kernel = Kernel()
    x = first = kernel.argument("bf16")
    for step in range(length):
        if step % 4:
            x = kernel.call("linalg", ("add", "mul", "sub")[step % 4 - 1], x, first)
        else:
            x = kernel.call("hfusion", "rsqrt", x)
    return kernel.text(x)


def _function(parameters, results, body):
    place = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
    text = f"func.func @kernel({parameters}) -> ({results}) {place} {{{body}}}\n"
    return re.sub(r"\bT<", "tensor<", text)


STRUCTURES = {
    "a bf16 sum in a loop": _function(
        "%x: T<8xbf16>, %start: T<8xbf16>",
        "T<8xbf16>",
        """
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %turns = arith.constant 40 : index
        %square = arith.mulf %x, %x : T<8xbf16>
        %sum = scf.for %i = %zero to %turns step %one iter_args(%acc = %start) -> T<8xbf16> {
          %next = arith.addf %acc, %square : T<8xbf16>
          scf.yield %next : T<8xbf16>
        }
        return %sum : T<8xbf16>
        """,
    ),
    "an exponent from outside a loop": _function(
        "%x: T<8xf32>",
        "T<8xf32>, T<8xf32>",
        """
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %turns = arith.constant 3 : index
        %two = arith.constant dense<2.0> : T<8xf32>
        %power = scf.for %i = %zero to %turns step %one iter_args(%acc = %x) -> T<8xf32> {
          %next = math.powf %acc, %two : T<8xf32>
          scf.yield %next : T<8xf32>
        }
        %negated = arith.negf %power : T<8xf32>
        return %power, %negated : T<8xf32>, T<8xf32>
        """,
    ),
    "masks behind reshapes": _function(
        "%a: T<16xi1>, %b: T<2x8xi1>",
        "T<16xi1>",
        """
        %rows = tensor.expand_shape %a [[0, 1]] output_shape [2, 8] : T<16xi1> into T<2x8xi1>
        %both = arith.andi %rows, %b : T<2x8xi1>
        %flat = tensor.collapse_shape %both [[0, 1]] : T<2x8xi1> into T<16xi1>
        return %flat : T<16xi1>
        """,
    ),
    "alternating slices": _function(
        "%x: T<3x8xf32>",
        "T<3x8xf32>",
        """
        %even = tensor.extract_slice %x[0, 0] [3, 4] [1, 2] : T<3x8xf32> to T<3x4xf32>
        %odd = tensor.extract_slice %x[0, 1] [3, 4] [1, 2] : T<3x8xf32> to T<3x4xf32>
        %half = tensor.insert_slice %odd into %x[0, 0] [3, 4] [1, 2] : T<3x4xf32> into T<3x8xf32>
        %swapped = tensor.insert_slice %even into %half[0, 1] [3, 4] [1, 2] : T<3x4xf32> into T<3x8xf32>
        return %swapped : T<3x8xf32>
        """,
    ),
    "an inserted row": _function(
        "%x: T<5x8xi8>, %row: T<1x8xi8>",
        "T<5x8xi8>",
        """
        %joined = tensor.insert_slice %row into %x[2, 0] [1, 8] [1, 1] : T<1x8xi8> into T<5x8xi8>
        return %joined : T<5x8xi8>
        """,
    ),
    "consecutive reduces": _function(
        "%x: T<3x4x5xi32>, %start: T<3x4xi32>, %next: T<3xi32>",
        "T<3xi32>",
        """
        %a = linalg.reduce { arith.addi } ins(%x : T<3x4x5xi32>) outs(%start : T<3x4xi32>) dimensions = [2]
        %b = linalg.reduce { arith.addi } ins(%a : T<3x4xi32>) outs(%next : T<3xi32>) dimensions = [1]
        %c = arith.muli %b, %b : T<3xi32>
        return %c : T<3xi32>
        """,
    ),
    "a cast of a constant": _function(
        "%x: T<3xf32>",
        "T<3xf32>",
        """
        %numbers = arith.constant dense<[-1, 2, 3]> : T<3xi32>
        %out = tensor.empty() : T<3xf32>
        %floats = hfusion.cast ins(%numbers : T<3xi32>) outs(%out : T<3xf32>) -> T<3xf32>
        %sum = arith.addf %x, %floats : T<3xf32>
        return %sum : T<3xf32>
        """,
    ),
    "an argmax along the first axis": _function(
        "%x: T<16x8xf32>",
        "T<8xf32>, T<8xi64>",
        """
        %values = tensor.empty() : T<8xf32>
        %places = tensor.empty() : T<8xi64>
        %r:2 = hfusion.reduce_with_index {tie_break_left = true} <max> ins(%x : T<16x8xf32>)
          outs(%values, %places : T<8xf32>, T<8xi64>) dimensions = [0] -> T<8xf32>, T<8xi64>
        return %r#0, %r#1 : T<8xf32>, T<8xi64>
        """,
    ),
    "a size that another operand knows": _function(
        "%x: T<?xf32>, %y: T<8xf32>",
        "T<?xf32>",
        """
        %sum = linalg.elemwise_binary {fun = #linalg.binary_fn<sub>}
          ins(%x, %y : T<?xf32>, T<8xf32>) outs(%x : T<?xf32>) -> T<?xf32>
        return %sum : T<?xf32>
        """,
    ),
}
