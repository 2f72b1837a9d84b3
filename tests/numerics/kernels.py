"""Small kernels as MLIR text, for tests that need one of a certain form."""

from tests.model.graph import Split

DEVICE = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"


def tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def kernel(parameters, result, *lines):
    """A kernel whose arguments are %a, %b, ... and that returns %result; %empty has its type."""
    signature = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abc", parameters, strict=False))
    body = [f"%empty = tensor.empty() : {result}", *lines, f"return %result : {result}"]
    return "\n  ".join([f"func.func @kernel({signature}) -> {result} {DEVICE} {{", *body]) + "\n}\n"


def reduce_kernel(shape, axes, element="f32", combiner="addf", start="0.0"):
    """Reduce %a from the constant `start`; from a second argument if that is "%b", or from "%empty"."""
    source = tensor(shape, element)
    result = tensor([size for axis, size in enumerate(shape) if axis not in axes], element)
    lines = []
    if not start.startswith("%"):
        lines.append(f"%start = arith.constant {start} : {element}")
        lines.append(f"%init = linalg.fill ins(%start : {element}) outs(%empty : {result}) -> {result}")
    operands = f"ins(%a : {source}) outs({'%init' if lines else start} : {result})"
    lines.append(f"%result = linalg.reduce {{arith.{combiner}}} {operands} dimensions = {list(axes)}")
    return kernel([source, result] if start == "%b" else [source], result, *lines)


def one_op_kernel(op, shape, sources, target):
    """`op` is a name and attributes, such as `hfusion.cast {...}`."""
    types, result = [tensor(shape, source) for source in sources], tensor(shape, target)
    names = ", ".join(f"%{name}" for name in "abc"[: len(types)])
    return kernel(
        types, result, f"%result = {op} ins({names} : {', '.join(types)}) outs(%empty : {result}) -> {result}"
    )


def many_results_kernel(size, parameters, ops):
    """A kernel over vectors that returns each (op, operands, element); op n is named %r<n>."""
    types = {name: tensor([size], element) for name, element in parameters.items()}
    signature, lines = ", ".join(f"{name}: {type_}" for name, type_ in types.items()), []
    for n, (op, operands, element) in enumerate(ops):
        result = types[f"%r{n}"] = tensor([size], element)
        ins = f"{', '.join(operands)} : {', '.join(types[name] for name in operands)}"
        lines.append(f"%e{n} = tensor.empty() : {result}")
        lines.append(f"%r{n} = {op} ins({ins}) outs(%e{n} : {result}) -> {result}")
    names = [f"%r{n}" for n in range(len(ops))]
    results = ", ".join(types[name] for name in names)
    lines.append(f"return {', '.join(names)} : {results}")
    return "\n  ".join([f"func.func @kernel({signature}) -> ({results}) {DEVICE} {{", *lines]) + "\n}\n"


class Rows:
    """Writes a kernel over the rows of a matrix %a; each method returns the name of its result."""

    def __init__(self, rows, columns, element):
        self.element, self.lines = element, []
        self.matrix, self.column, self.row = (
            tensor(s, element) for s in ([rows, columns], [rows], [columns])
        )
        self.types = {"%a": self.matrix, "%b": self.row, "%c": self.row}

    def emit(self, text, type_):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.types[name] = type_
        return name

    def op(self, head, ins, type_, tail=None, init=None):
        out = init or self.emit(f"tensor.empty() : {type_}", type_)
        operands = f"{', '.join(ins)} : {', '.join(self.types[name] for name in ins)}"
        return self.emit(f"{head} ins({operands}) outs({out} : {type_}) {tail or f'-> {type_}'}", type_)

    def constant(self, value):
        return self.emit(f"arith.constant {value:.17e} : {self.element}", self.element)

    def apply(self, fun, *ins):
        arity = "unary" if len(ins) == 1 else "binary"
        names = [name if isinstance(name, str) else self.constant(name) for name in ins]
        return self.op(
            f"linalg.elemwise_{arity} {{fun = #linalg.{arity}_fn<{fun}>}}", names, self.types[ins[0]]
        )

    def reduce(self, combiner, x, start):
        init = self.op("linalg.fill", [self.constant(start)], self.column)
        return self.op(f"linalg.reduce {{arith.{combiner}}}", [x], self.column, "dimensions = [1]", init)

    def spread(self, x, axis):
        return self.op("linalg.broadcast", [x], self.matrix, f"dimensions = [{axis}]")

    def text(self, parameters):
        last = self.lines[-1].partition(" = ")[2]
        return kernel(parameters, self.matrix, *self.lines[:-1], f"%result = {last}")


def layer_norm(rows, columns, element="f32"):
    k = Rows(rows, columns, element)
    mean = k.apply("div", k.reduce("addf", "%a", 0), columns)
    centred = k.apply("sub", "%a", k.spread(mean, 1))
    variance = k.apply("div", k.reduce("addf", k.apply("mul", centred, centred), 0), columns)
    normal = k.apply("div", centred, k.spread(k.apply("sqrt", k.apply("add", variance, 1e-5)), 1))
    k.apply("add", k.apply("mul", normal, k.spread("%b", 0)), k.spread("%c", 0))
    return k.text([k.matrix, k.row, k.row])


def softmax(rows, columns, element="f32"):
    k = Rows(rows, columns, element)
    powers = k.apply("exp", k.apply("sub", "%a", k.spread(k.reduce("maximumf", "%a", -6e4), 1)))
    k.apply("div", powers, k.spread(k.reduce("addf", powers, 0), 1))
    return k.text([k.matrix])


def split_from_tiling(key, tile_sizes, axes, cores=1):
    """How a tiling cuts a reduce over `axes` whose input is the anchor."""
    return Split({axis: tile_sizes[axis] for axis in axes if axis <= key}, cores)
