"""Elementwise ops, casts and reductions, which take `ins` and `outs`."""

import ast

import numpy as np

from tests.model.graph import folds
from tests.model.graph.numbers import convert, is_float, rounded, signed, unsigned, whole, wide
from tests.model.graph.pointwise import elemwise, vector_compare
from tests.model.graph.tensors import Unfilled
from tests.model.graph.text import Block, Op, affine_map, apply_map, separated, types_in

BLOCK = 1 << 19


def implicitly_cast(op, x, dtype):
    """An operand in the type of the result, as linalg-style ops take it."""
    x = np.asarray(x)
    if x.dtype == dtype:
        return x
    return convert(x, dtype, "rint" if is_float(dtype) else "trunc", op.attribute("cast") == "cast_unsigned")


def _mapping(compute):
    """Elementwise work goes block by block, or its float64 temporaries would outgrow memory."""

    def run(frame, op):
        (out,), xs = frame.group(op, "outs"), [np.asarray(x) for x in frame.group(op, "ins")]
        if out.size <= BLOCK or not any(x.ndim for x in xs):
            return np.broadcast_to(compute(frame, op, out, *xs), out.shape)
        result, axis = np.empty(out.shape, out.dtype), int(np.argmax(out.shape))
        step = max(out.shape[axis] * BLOCK // out.size, 1)
        for start in range(0, out.shape[axis], step):
            block = (*[slice(None)] * axis, slice(start, start + step))
            result[block] = compute(frame, op, out[block], *(x[block] if x.ndim else x for x in xs))
        return result

    return run


def _elemwise(default):
    def compute(frame, op, out, *xs):
        return elemwise(op.attribute("fun", default), *(implicitly_cast(op, x, out.dtype) for x in xs))

    return _mapping(compute)


def _copy(frame, op, out, x):
    return implicitly_cast(op, x, out.dtype)


def _select(frame, op, out, mask, *choices):
    return np.where(mask, *(implicitly_cast(op, x, out.dtype) for x in choices))


def _store(frame, op, out, x):
    kind = op.attribute("atomic_kind", "none")
    funs = {"and": "vand", "or": "vor", "xor": "vxor", "umax": "max_unsigned", "umin": "min_unsigned"}
    if kind == "none" or isinstance(out, Unfilled):
        return _copy(frame, op, out, x)
    return elemwise(funs.get(kind, kind), out, x)


def _cast(frame, op, out, x):
    source, target = (types_in([op.after(word)])[0].element for word in ("ins", "outs"))
    mode, mark = op.attribute("round_mode", "rint"), frame.overflow_marks.get(op.results[0])
    wraps = op.attribute("enable_overflow", "true") == "true" or mode == "truncwithoverflow"
    mode = mode.removesuffix("withoverflow")
    if op.attribute("cast") == "bitcast":
        return x.view(out.dtype)
    if target == "i1":
        return (wide(x) if is_float(x.dtype) else x) != 0
    if source == target and is_float(x.dtype):
        return rounded(whole(x, mode), x.dtype)
    as_unsigned = op.attribute("cast") == "cast_unsigned" or source == "i1"
    return convert(x, out.dtype, mode, as_unsigned, clamp=mark == "saturate" or not wraps)


def _short_body(op, count):
    """The region that `{ arith.addf }` abbreviates."""
    (name,) = (name for name in op.attributes if name.startswith(("arith.", "math.")))
    names = [f"%operand {n}" for n in range(count)]
    inner, last = Op(name, ["%result "], op.line), Op("linalg.yield", [], op.line)
    inner.operands, last.operands = names[::-1] if op.name == "linalg.reduce" else names, inner.results
    return Block(names, [inner, last])


def _combiners(body, count):
    """Per result (combiner, the op that applies it, its term), or None unless each is `out op term`."""
    makers = {op.results[0]: op for op in body.ops[:-1]}
    uses = [name for op in body.ops for name in op.operands]
    found = []
    for out, result in zip(body.parameters[-count:], body.ops[-1].operands, strict=True):
        maker = makers.get(result)
        combiner = maker and maker.name.removeprefix("arith.")
        if combiner not in folds.COMBINERS or out not in maker.operands:
            return None
        if uses.count(out) > 1 or uses.count(result) > 1:
            return None
        found.append((combiner, maker, next(name for name in maker.operands if name != out)))
    return found


def _reduction(frame, op, body, xs, inits, shape, axes):
    """Reduce `axes` of inputs that span `shape`, into inits that span the other axes."""
    combiners = _combiners(body, len(inits))
    has_terms = op.name == "linalg.reduce" and len(body.ops) > len(inits) + 1
    if combiners is None or has_terms or frame.in_index_order:
        return _step_by_step(frame, op, body, xs, inits, shape, axes)
    frame.values.update(zip(body.parameters, xs, strict=False))
    for inner in body.ops[:-1]:
        if all(inner is not maker for _, maker, _ in combiners):
            frame.execute(inner)
    split = frame.splits.get(op.line) or frame.splits.get(op.results[0].partition("#")[0])
    results = []
    for (combiner, _, term), init in zip(combiners, inits, strict=True):
        start = folds.identity(combiner, init.shape, init.dtype) if isinstance(init, Unfilled) else init
        results.append(folds.reduce(combiner, np.broadcast_to(frame.values[term], shape), axes, start, split))
    return results


def _step_by_step(frame, op, body, xs, inits, shape, axes):
    """A region of any other kind runs in index order, as MLIR's own loops would."""
    indices, state = frame.indices, [np.asarray(init) for init in inits]
    for position in np.ndindex(*(shape[axis] for axis in axes)):
        at = tuple(position[axes.index(axis)] if axis in axes else slice(None) for axis in range(len(shape)))
        frame.indices = [np.broadcast_to(index, shape)[at] for index in indices]
        elements = [np.asarray(np.broadcast_to(x, shape)[at]) for x in xs]
        state = frame.run(body, [*elements, *state])
        if op.name == "linalg.reduce" and not any(position):
            firsts = zip(elements, state, inits, strict=True)
            state = [element if isinstance(init, Unfilled) else value for element, value, init in firsts]
    return [np.broadcast_to(value, init.shape) for value, init in zip(state, inits, strict=True)]


def _reduce(frame, op):
    xs, inits = frame.group(op, "ins"), frame.group(op, "outs")
    frame.indices = ()
    return _reduction(
        frame, op, op.body or _short_body(op, 2), xs, inits, xs[0].shape, op.integers("dimensions")
    )


def _map(frame, op):
    xs, (out,) = frame.group(op, "ins"), frame.group(op, "outs")
    frame.indices = np.indices(out.shape, sparse=True)
    return np.broadcast_to(frame.run(op.body or _short_body(op, len(xs)), xs)[0], out.shape)


def _generic(frame, op):
    ins, outs = frame.group(op, "ins"), frame.group(op, "outs")
    maps = [frame.map_text(run) for run in separated(op.attributes["indexing_maps"][0].inside)]
    kinds = ast.literal_eval(op.attributes["iterator_types"][0].text)
    # Per operand, the loop that each of its axes follows; None where the index is a formula.
    loops = [
        [names.index(e.id) if isinstance(e, ast.Name) else None for e in expressions]
        for names, expressions in map(affine_map, maps)
    ]
    extents = {
        loop: size
        for x, axes in zip([*ins, *outs], loops, strict=True)
        for loop, size in zip(axes, x.shape, strict=False)
    }
    shape = tuple(extents[loop] for loop in range(len(kinds)))
    frame.indices = np.indices(shape, sparse=True)
    xs = [np.asarray(x)[tuple(apply_map(text, frame.indices))] for x, text in zip(ins, maps, strict=False)]
    orders = [np.argsort(axes).astype(int) for axes in loops[len(ins) :]]
    inits = [out.transpose(order) for out, order in zip(outs, orders, strict=True)]
    axes = [axis for axis, kind in enumerate(kinds) if kind == "reduction"]
    if axes:
        results = _reduction(frame, op, op.body, xs, inits, shape, axes)
    else:
        results = [np.broadcast_to(x, shape) for x in frame.run(op.body, [*xs, *inits])]
    return [x.transpose(np.argsort(order)) for x, order in zip(results, orders, strict=True)]


def _reduce_with_index(frame, op):
    (x, *given), inits = frame.group(op, "ins"), frame.group(op, "outs")
    x, (axis,), kind = np.asarray(x), op.integers("dimensions"), op.groups("<")[0].text.strip("<>")
    indices = given[0] if given else np.indices(x.shape, sparse=True)[axis]
    pair = [x, np.broadcast_to(indices, x.shape).astype(inits[1].dtype)]
    if not isinstance(inits[0], Unfilled):
        pair = [np.concatenate([np.expand_dims(i, axis), a], axis) for i, a in zip(inits, pair, strict=True)]
    if op.attribute("tie_break_left", "true") == "false":
        pair = [np.flip(array, axis) for array in pair]
    is_unsigned = kind.endswith("ui") or op.attribute("unsigned_src") == "true"
    keys = (wide if is_float(x.dtype) else unsigned if is_unsigned else signed)(np.asarray(pair[0]))
    winner = (np.argmax if kind.startswith("max") else np.argmin)(
        keys, axis, keepdims=True
    )  # or the first NaN
    return [np.take_along_axis(np.asarray(array), winner, axis).squeeze(axis) for array in pair]


_NAMED = "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf"
_NAMED += " add sub mul div div_unsigned max min powf"

OPS = {
    **{f"linalg.{name}": _elemwise(name) for name in _NAMED.split()},
    "linalg.elemwise_unary": _elemwise("exp"),
    "linalg.elemwise_binary": _elemwise("add"),
    "hfusion.elemwise_unary": _elemwise("sqrt"),
    "hfusion.elemwise_binary": _elemwise("vand"),
    "linalg.fill": _mapping(_copy),
    "linalg.copy": _mapping(_copy),
    "hfusion.load": _mapping(_copy),
    "hfusion.store": _mapping(_store),
    "hfusion.compare": _mapping(
        lambda frame, op, out, a, b: vector_compare(op.attribute("compare_fn", "veq"), a, b)
    ),
    "hfusion.select": _mapping(_select),
    "linalg.select": _mapping(_select),
    "hfusion.cast": _mapping(_cast),
    "linalg.reduce": _reduce,
    "linalg.map": _map,
    "linalg.generic": _generic,
    "linalg.index": lambda frame, op: frame.indices[int(op.tokens[0].head)],
    "hfusion.reduce_with_index": _reduce_with_index,
}
