"""Seeded random kernels that are mostly changes of shape, on small f32 tensors."""

import math
import random
from typing import NamedTuple

import numpy as np


class Size(NamedTuple):
    length: int
    name: str | None = None  # of the index value, if the size is dynamic

    def __str__(self):
        return self.name or str(self.length)


class Tensor(NamedTuple):
    name: str
    shape: tuple

    @property
    def type(self):
        return type_of(self.shape)

    def __str__(self):
        return f"{self.name} : {self.type}"


def type_of(shape):
    return f"tensor<{''.join('?x' if size.name else f'{size.length}x' for size in shape)}f32>"


def _listed(items):
    return f"[{', '.join(map(str, items))}]"


def _with(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


_COMPUTING = {
    "binary": 5,
    "unary": 2,
    "broadcast": 2,
    "reduce": 3,
    "transpose": 2,
    "expand": 4,
    "collapse": 4,
}
_MOVING = {"slice": 3, "insert": 1, "concat": 2, "pad": 1, "interleave": 0.5, "deinterleave": 0.5}
_RARE = dict.fromkeys(("cumsum", "flip", "extract", "row", "gather", "argmax"), 0.4)


def random_glue(seed, dynamic=False, families=None):
    """MLIR text of a DEVICE function, and the shapes of its arguments."""
    weights = {
        name: w for name, w in (_COMPUTING | _MOVING | _RARE).items() if not families or name in families
    }
    writer = _Writer(random.Random(seed), dynamic)
    rng = writer.rng
    made = [writer.first]
    for _ in range(rng.randint(2, 12)):
        (family,) = rng.choices(list(weights), list(weights.values()))
        source = rng.choice(made) if rng.random() < 0.25 else made[-1]
        if result := getattr(writer, family)(source):
            made.append(result)
            writer.known.append(result)
    results = [
        t
        for t in made[1:]
        if not any(
            f"{t.name}{end}" in line for line in writer.lines[writer.defined[t.name] :] for end in " ,["
        )
    ]
    results = results or [writer.unary(made[-1])]
    types = ", ".join(tensor.type for tensor in results)
    attributes = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
    head = f"func.func @kernel({', '.join(map(str, writer.arguments))}) -> ({types}) {attributes} {{"
    tail = f"return {', '.join(tensor.name for tensor in results)} : {types}\n}}\n"
    shapes = [tuple(size.length for size in tensor.shape) for tensor in writer.arguments]
    return "\n".join([head, *writer.lines, tail]), shapes


class _Writer:
    def __init__(self, rng, dynamic):
        self.rng, self.lines, self.arguments, self.known, self.defined = rng, [], [], [], {}
        shape = [self.size() for _ in range(rng.randint(1, 4))]
        for axis in rng.sample(range(len(shape)), rng.randint(1, min(2, len(shape)))) if dynamic else ():
            shape[axis] = Size(shape[axis].length, f"%d{axis}")
        self.first = self.argument(tuple(shape))
        for axis, size in enumerate(shape):
            if size.name:
                self.lines.append(f"{size} = tensor.dim %a0, {self.index(axis)} : {self.first.type}")

    def size(self):
        return Size(self.rng.choice((1, 1, 2, 3, 4, 4, 6, 8)))

    def emit(self, text):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.defined[name] = len(self.lines)
        return name

    def index(self, number):
        return self.emit(f"arith.constant {number} : index")

    def scalar(self, number):
        return self.emit(f"arith.constant {number} : f32")

    def argument(self, shape):
        self.arguments.append(Tensor(f"%a{len(self.arguments)}", shape))
        return self.arguments[-1]

    def other(self, shape):
        fitting = [tensor for tensor in (*self.known, *self.arguments) if tensor.shape == shape]
        return self.rng.choice(fitting) if fitting and self.rng.random() < 0.7 else self.argument(shape)

    def empty(self, shape):
        sizes = ", ".join(size.name for size in shape if size.name)
        return Tensor(self.emit(f"tensor.empty({sizes}) : {type_of(shape)}"), shape)

    def into(self, op, inputs, out, suffix=None):
        ins = f"{', '.join(x.name for x in inputs)} : {', '.join(x.type for x in inputs)}"
        return Tensor(self.emit(f"{op} ins({ins}) outs({out}) {suffix or f'-> {out.type}'}"), out.shape)

    def static_axis(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if not size.name]
        return self.rng.choice(axes) if axes else None

    def binary(self, x, y=None):
        op = f"linalg.elemwise_binary {{fun = #linalg.binary_fn<{self.rng.choice(('add', 'mul', 'div'))}>}}"
        return self.into(op, [x, y or self.other(x.shape)], self.empty(x.shape))

    def unary(self, x):
        dialect, fun = self.rng.choice((("linalg", "abs"), ("hfusion", "sqrt")))
        return self.into(
            f"{dialect}.elemwise_unary {{fun = #{dialect}.unary_fn<{fun}>}}", [x], self.empty(x.shape)
        )

    def broadcast(self, x):
        if len(x.shape) > 3:
            return None
        rank = len(x.shape) + self.rng.randint(1, 2)
        added, kept = sorted(self.rng.sample(range(rank), rank - len(x.shape))), iter(x.shape)
        shape = tuple(self.size() if axis in added else next(kept) for axis in range(rank))
        return self.into("linalg.broadcast", [x], self.empty(shape), f"dimensions = {added}")

    def reduce(self, x):
        if not x.shape:
            return None
        axes = sorted(self.rng.sample(range(len(x.shape)), self.rng.randint(1, min(2, len(x.shape)))))
        out = self.empty(tuple(size for axis, size in enumerate(x.shape) if axis not in axes))
        fill = f"linalg.fill ins({self.scalar(0.0)} : f32) outs({out}) -> {out.type}"
        init, suffix = Tensor(self.emit(fill), out.shape), f"dimensions = {axes}"
        result = self.into("linalg.reduce { arith.addf }", [x], init, suffix)
        if self.rng.random() < 0.3:
            return self.binary(
                result, self.into("linalg.reduce { arith.maximumf }", [self.other(x.shape)], init, suffix)
            )
        return result

    def transpose(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        shape = tuple(x.shape[axis] for axis in order)
        return (
            self.into("linalg.transpose", [x], self.empty(shape), f"permutation = {order}") if order else None
        )

    def expand(self, x):
        parts = [self.factors(size) if self.rng.random() < 0.5 else [size] for size in x.shape]
        shape = (
            tuple(size for part in parts for size in part) if parts else (Size(1),) * self.rng.randint(1, 2)
        )
        if len(shape) == len(x.shape) or len(shape) > 5:
            return None
        axes = iter(range(len(shape)))
        groups = [[next(axes) for _ in part] for part in parts]
        text = f"tensor.expand_shape {x.name} {groups} output_shape {_listed(shape)}"
        return Tensor(self.emit(f"{text} : {x.type} into {type_of(shape)}"), shape)

    def factors(self, size):
        if size.name:
            return self.rng.sample([size, Size(1)], 2)
        first = self.rng.choice([n for n in range(1, size.length + 1) if size.length % n == 0])
        return [Size(first), Size(size.length // first)]

    def collapse(self, x):
        if len(x.shape) < 2:
            return None
        axis = self.rng.randrange(len(x.shape) - 1)
        pair = x.shape[axis : axis + 2]
        merged = Size(math.prod(size.length for size in pair))
        if any(size.name for size in pair):
            a, b = (size.name or self.index(size.length) for size in pair)
            merged = Size(merged.length, self.emit(f"arith.muli {a}, {b} : index"))
        shape = (*x.shape[:axis], merged, *x.shape[axis + 2 :])
        groups = [[n] if n < axis else [n, n + 1] if n == axis else [n + 1] for n in range(len(shape))]
        return Tensor(
            self.emit(f"tensor.collapse_shape {x.name} {groups} : {x.type} into {type_of(shape)}"), shape
        )

    def window(self, x):
        offsets, sizes, strides = [0] * len(x.shape), list(x.shape), [1] * len(x.shape)
        for axis in {self.static_axis(x) for _ in range(self.rng.choice((1, 1, 2)))} - {None}:
            offsets[axis], strides[axis] = (
                self.rng.randrange(sizes[axis].length),
                self.rng.choice((1, 1, 1, 1, 2)),
            )
            sizes[axis] = Size(
                self.rng.randint(1, len(range(offsets[axis], sizes[axis].length, strides[axis])))
            )
            strides[axis] = min(strides[axis], sizes[axis].length)
        return f"{offsets} {_listed(sizes)} {strides}", tuple(sizes)

    def slice(self, x):
        window, shape = self.window(x)
        return Tensor(
            self.emit(f"tensor.extract_slice {x.name}{window} : {x.type} to {type_of(shape)}"), shape
        )

    def insert(self, x):
        window, shape = self.window(x)
        part = self.other(shape)
        text = f"tensor.insert_slice {part.name} into {x.name}{window} : {part.type} into {x.type}"
        return Tensor(self.emit(text), x.shape)

    def concat(self, x):
        if (axis := self.static_axis(x)) is None:
            return None
        y = self.other(self.rng.choice((x.shape, _with(x.shape, axis, self.size()))))
        a, b = self.rng.sample([x, y], 2)
        shape = _with(x.shape, axis, Size(x.shape[axis].length + y.shape[axis].length))
        text = f"tensor.concat dim({axis}) {a.name}, {b.name} : ({a.type}, {b.type}) -> {type_of(shape)}"
        return Tensor(self.emit(text), shape)

    def pad(self, x):
        if (axis := self.static_axis(x)) is None:
            return None
        low, high = ([self.rng.randint(0, 2) * (n == axis) for n in range(len(x.shape))] for _ in range(2))
        shape = _with(x.shape, axis, Size(low[axis] + x.shape[axis].length + high[axis]))
        indices = ", ".join(f"%i{n}: index" for n in range(len(shape)))
        region = f"{{\n^bb0({indices}):\ntensor.yield {self.scalar(self.rng.choice((2.0, 3.0)))} : f32\n}}"
        text = f"tensor.pad {x.name} low{low} high{high} {region} : {x.type} to {type_of(shape)}"
        return Tensor(self.emit(text), shape)

    def interleave(self, x):
        if not x.shape or x.shape[-1].name:
            return None
        y, shape = self.other(x.shape), (*x.shape[:-1], Size(2 * x.shape[-1].length))
        return Tensor(
            self.emit(f"hfusion.interleave {x.name}, {y.name} : {x.type}, {y.type} -> {type_of(shape)}"),
            shape,
        )

    def deinterleave(self, x):
        if not x.shape or x.shape[-1].name or x.shape[-1].length % 2:
            return None
        shape = (*x.shape[:-1], Size(x.shape[-1].length // 2))
        text = (
            f"hfusion.deinterleave {x.name} channel<{self.rng.randint(0, 1)}> : {x.type} -> {type_of(shape)}"
        )
        return Tensor(self.emit(text), shape)

    def along(self, x, template):
        text = template.format(x=x, axis=self.rng.randrange(len(x.shape) or 1))
        return Tensor(self.emit(f"{text} -> {x.type}"), x.shape) if x.shape else None

    def cumsum(self, x):
        return self.along(x, "hfusion.cumsum {x} cum_dims = [{axis}] reverse = false")

    def flip(self, x):
        return self.along(x, "hfusion.flip {x} flip_axis = {axis}")

    def extract(self, x):
        indices = _listed(self.index(self.rng.randrange(size.length)) for size in x.shape)
        element, y = self.emit(f"tensor.extract {x.name}{indices} : {x.type}"), self.first
        op = "linalg.elemwise_binary {fun = #linalg.binary_fn<add>}"
        text = f"{op} ins({y.name}, {element} : {y.type}, f32) outs({self.empty(y.shape)}) -> {y.type}"
        return Tensor(self.emit(text), y.shape)

    def row(self, x):
        """A slice that leaves out an axis, at an offset that is an operand."""
        if (axis := self.static_axis(x)) is None:
            return None
        offsets = _with([0] * len(x.shape), axis, self.index(self.rng.randrange(x.shape[axis].length)))
        window = f"{_listed(offsets)} {_listed(_with(x.shape, axis, 1))} {[1] * len(x.shape)}"
        shape = _with(x.shape, axis)
        return Tensor(
            self.emit(f"tensor.extract_slice {x.name}{window} : {x.type} to {type_of(shape)}"), shape
        )

    def gather(self, x):
        if not x.shape or any(size.name for size in x.shape):
            return None
        axis, integers = self.static_axis(x), x.type.replace("f32", "i32")
        picks = np.random.default_rng(0).integers(x.shape[axis].length, size=[s.length for s in x.shape])
        indices = self.emit(f"arith.constant dense<{picks.tolist()}> : {integers}")
        text = f"ins({x.name}, {indices} : {x.type}, {integers}) outs({self.empty(x.shape)}) axis = {axis}"
        return Tensor(self.emit(f"hfusion.gather {text} -> {x.type}"), x.shape)

    def argmax(self, x):
        if not x.shape:
            return None
        axis = self.rng.randrange(len(x.shape))
        out = self.empty(_with(x.shape, axis))
        integers, sizes = out.type.replace("f32", "i32"), ", ".join(s.name for s in out.shape if s.name)
        places, name = self.emit(f"tensor.empty({sizes}) : {integers}"), f"%best{len(self.lines)}"
        self.lines.append(
            f"{name}:2 = hfusion.reduce_with_index {{tie_break_left = true}} <max> ins({x}) outs({out.name}, "
            f"{places} : {out.type}, {integers}) dimensions = [{axis}] -> {out.type}, {integers}"
        )
        cast = f"hfusion.cast ins({name}#1 : {integers}) outs({out}) -> {out.type}"
        return Tensor(self.emit(cast), out.shape)
