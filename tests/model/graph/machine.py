"""Runs the functions of a module, op by op."""

from dataclasses import dataclass, field, replace

import numpy as np

from tests.model.graph import products, structured, tensors
from tests.model.graph.numbers import DTYPES, convert, is_float, literal, rounded
from tests.model.graph.pointwise import FUNCTIONS, compare, scalar_function
from tests.model.graph.text import Block, Module, apply_map, names_in, read, separated, walk


def evaluate(text, *arguments, entry=None, splits=None, mode="source", core=None, in_index_order=False):
    """The list of results of `entry`, or of the module's only uncalled function.

    `splits` maps a reduce's line, or its first result's name, to a `Split`. In scheduled IR, `core`
    picks the share of one core from each reduction loop that is bound to cores. `in_index_order`
    reduces from left to right, as MLIR's own loops do.
    """
    module = read(text)
    if entry is None:
        (entry,) = module.entries()
    frame = Frame(module, splits or {}, mode == "float64", core, in_index_order)
    with np.errstate(all="ignore"):
        values = []
        for argument, declared in zip(arguments, module.functions[entry].types, strict=True):
            dtype = DTYPES[declared.element]
            if hasattr(argument, "dtype") and not frame.in_float64:
                assert declared.shape is None or argument.dtype == dtype, f"{argument.dtype} is no {dtype}"
            values.append(np.asarray(argument, frame.dtype(declared)))
        return [np.asarray(result) for result in frame.call(entry, values)]


@dataclass
class Frame:
    module: Module
    splits: dict
    in_float64: bool
    core: int | None
    in_index_order: bool
    values: dict = field(default_factory=dict)
    overflow_marks: dict = field(default_factory=dict)
    indices: tuple = ()  # what `linalg.index` reads

    def dtype(self, declared):
        if declared.element not in DTYPES:
            raise NotImplementedError(declared.element)
        dtype = DTYPES[declared.element]
        return np.dtype(np.float64) if self.in_float64 and is_float(dtype) else dtype

    def get(self, names):
        return [self.values[name] for name in names]

    def group(self, op, word):
        """The values in `word(...)`."""
        token = op.after(word)
        return self.get(names_in([token])) if token else []

    def mixed(self, token):
        """A bracketed list of integers and index values."""
        words = [run[0].head for run in separated(token.inside)]
        return [int(self.values[word] if word[0] == "%" else word) for word in words]

    def map_text(self, tokens):
        return self.module.maps[tokens[0].head].text if tokens[0].head[0] == "#" else tokens[1].text

    def call(self, name, arguments):
        function = self.module.functions[name]
        frame = replace(self, values={}, overflow_marks={})
        for op in walk(function.ops):
            if op.name == "annotation.mark" and op.attribute("overflow_mode"):
                frame.overflow_marks[op.operands[0]] = op.attribute("overflow_mode")
        return frame.run(function, arguments, free=True)

    def run(self, block, arguments, free=False):
        self.values.update(zip(block.parameters, arguments, strict=True))
        last_uses = _last_uses(block.ops) if free else {}
        for at, op in enumerate(block.ops[:-1]):
            self.execute(op)
            for name in last_uses.get(at, ()):
                self.values.pop(name, None)
        return self.get(block.ops[-1].operands)

    def execute(self, op):
        dialect, _, short = op.name.partition(".")
        if op.name in OPS:
            results = OPS[op.name](self, op)
        elif dialect in ("arith", "math", "mathExt", "hfusion") and short in FUNCTIONS:
            results = scalar_function(short, *self.get(op.operands))
        else:
            raise NotImplementedError(op.name)
        results = results if isinstance(results, list | tuple) else [results]
        self.values.update(zip(op.results, map(np.asanyarray, results), strict=True))


def _last_uses(ops):
    """{position: the names that die there}, so that large modules fit in memory."""
    last = {name: at for at, op in enumerate(ops) for inner in walk([op]) for name in inner.operands}
    dying = {}
    for name, at in last.items():
        dying.setdefault(at, []).append(name)
    return dying


def _constant(frame, op):
    if not op.types:
        return literal(op.tokens[-1].head, DTYPES["i1"])
    declared = op.types[-1]
    held, dtype = frame.dtype(declared), DTYPES[declared.element]
    if declared.shape is None:
        return literal(op.tokens[-3].head, dtype).astype(held)
    text = op.after("dense").text[1:-1]
    if text.startswith('"'):
        values = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        values = np.array([literal(word.strip("[] \n"), dtype) for word in text.split(",")], dtype)
    values = values.astype(held)
    return np.broadcast_to(values[0], declared.shape) if values.size == 1 else values.reshape(declared.shape)


def _conversion(mode="rint", as_unsigned=False):
    def run(frame, op):
        return convert(np.asarray(frame.values[op.operands[0]]), frame.dtype(op.types[-1]), mode, as_unsigned)

    return run


def _bitcast(frame, op):
    x, source, target = np.asarray(frame.values[op.operands[0]]), op.types[0], op.types[-1]
    if x.dtype != DTYPES[source.element]:
        x = rounded(x, DTYPES[source.element])
    return x.view(DTYPES[target.element]).astype(frame.dtype(target))


def _compare(frame, op):
    return compare(op.tokens[0].head, *map(np.asarray, frame.get(op.operands)))


def _affine(choose):
    def run(frame, op):
        return np.int64(choose(apply_map(frame.map_text(op.tokens), map(int, frame.get(op.operands)))))

    return run


def _for(frame, op):
    counter, *bounds = op.operands[:4]
    carried = op.operands[4:]
    steps = range(*map(int, frame.get(bounds)))
    shares_a_reduce = "mapping" in op.attributes and all(o.name != "hfusion.store" for o in walk([op]))
    if frame.core is not None and shares_a_reduce:
        steps = steps[frame.core : frame.core + 1]
    state = frame.get(carried[1::2])
    body = Block([counter, *carried[::2]], op.body.ops)
    for step in steps:
        state = frame.run(body, [np.asarray(step, frame.values[bounds[0]].dtype), *state])
    return state


def _call(frame, op):
    return frame.call(op.tokens[0].head[1:], frame.get(op.operands))


def _assert(frame, op):
    assert frame.values[op.operands[0]], op.tokens[-1].text
    return []


OPS = {
    **tensors.OPS,
    **structured.OPS,
    **products.OPS,
    **{
        f"arith.{name}": _conversion()
        for name in ("extf", "truncf", "extsi", "trunci", "sitofp", "index_cast")
    },
    **{f"arith.{name}": _conversion(as_unsigned=True) for name in ("extui", "uitofp", "index_castui")},
    "arith.fptosi": _conversion("trunc"),
    "arith.fptoui": _conversion("trunc", as_unsigned=True),
    "arith.constant": _constant,
    "arith.bitcast": _bitcast,
    "hfusion.bitcast": _bitcast,
    "arith.cmpf": _compare,
    "arith.cmpi": _compare,
    "affine.apply": _affine(max),
    "affine.max": _affine(max),
    "affine.min": _affine(min),
    "scf.for": _for,
    "call": _call,
    "func.call": _call,
    "cf.assert": _assert,
    "annotation.mark": lambda frame, op: [],
    "symbol.bind_symbolic_shape": lambda frame, op: [],
}
