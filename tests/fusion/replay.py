"""Replays the compiler's fusion passes, and makes random functions to try them on."""

import dataclasses
import random
import re
from collections import Counter

from npujax.fusion.kernels import fuse_ops, outline_single_ops
from npujax.fusion.kinds import with_kinds
from npujax.fusion.options import FusionOptions
from npujax.graph.ir import Module
from npujax.graph.mlir.reader import read_module
from tests import vendor

_PASS_DEFAULTS = FusionOptions(move_out_to_param=True)
_WORDS = {"true": True, "false": False}


def replay(module, arguments):
    """Do to `module` what `bishengir-opt` does with these arguments."""
    for argument in arguments:
        name, _, settings = argument.partition("=")
        if name == "-hfusion-infer-func-fusion-kind":
            module = with_kinds(module)
        elif name == "-fusion-kind":
            module = with_kinds(module, settings)
        elif name == "-hfusion-fuse-ops":
            module = fuse_ops(module, _options(settings))
        elif name == "-hfusion-outline-single-op":
            module = outline_single_ops(module, _options(settings))
        elif name != "-test-assign-fusion-kind":
            raise ValueError(f"{name} is no fusion pass")
    return module


def _options(settings):
    pairs = (setting.split("=") for setting in settings.split())
    given = {k.replace("-", "_"): int(v) if k.endswith("size") else _WORDS.get(v, v) for k, v in pairs}
    return dataclasses.replace(_PASS_DEFAULTS, **given)


def read_all(text, entries):
    """One module with the functions of all the entries."""
    modules = [read_module(text, "test.mlir", entry) for entry in entries]
    functions = {name: f for module in modules for name, f in module.functions.items()}
    return Module(functions[entries[0]], functions)


def op_counts(names):
    """As the corpus counts ops, less the `:function` after a name."""
    counts = Counter()
    for name, count in names.items():
        counts[name.partition(":")[0]] += count
    return {k: n for k, n in counts.items() if k not in ("tensor.empty", "tensor.dim", "arith.constant")}


def corpus_misses(path, case):
    """For each recorded run of a `fusion/` case, (the run, what differs or None)."""
    for run in case["runs"]:
        text, arguments = path.read_text(encoding="utf-8"), run["args"]
        if "error" in run:
            continue
        if arguments[0] == "-hfusion-normalize-ops":  # not a part of fusion
            text, arguments = vendor.opt(text, arguments[0]), arguments[1:]
        functions = replay(read_all(text, case["entries"]), arguments).functions
        counts = {name: op_counts(Counter(node.op for node in f.nodes)) for name, f in functions.items()}
        got = {
            name: (f.kind, len(f.args), len(f.results), counts[name])
            for name, f in functions.items()
            if name not in case["functions"]
        }
        want = {
            k["name"]: (k["kind"], k["num_args"], k["num_results"], op_counts(k["ops"]))
            for k in run["kernels"]
        }
        got |= {name: counts[name] for name in run["remaining"]}
        want |= {name: op_counts(ops) for name, ops in run["remaining"].items()}
        yield run, None if got == want else f"got {got}, want {want}"


def listing(module):
    """Every function op by op, with values numbered in order: equal only if all orders are."""
    lines = {}
    for name, function in module.functions.items():
        number = {value: count for count, value in enumerate(function.values())}
        lines[name] = [(function.place, function.kind, [str(arg.type) for arg in function.args])]
        lines[name] += [(n.op, dict(n.attrs), [number[v] for v in n.operands]) for n in function.nodes]
        lines[name].append([number[value] for value in function.results])
    return lines


def live_misses(texts, arguments):
    """The functions, each named `f`, for which the installed compiler gives another module than we do."""
    joined = "\n// -----\n".join(texts)
    finished = vendor.run("opt", joined, "--split-input-file", *arguments)
    answers = re.split(r"^// -----$", finished.stdout, flags=re.MULTILINE)
    if finished.returncode < 0 and len(texts) > 1:
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return [verdict for half in halves for verdict in live_misses(half, arguments)]
    verdicts = []
    for text, answer in zip(texts, answers, strict=True):
        if "func.func" in answer:  # else the compiler refused it, or crashed
            ours, theirs = replay(read_all(text, ["f"]), arguments), read_all(answer, ["f"])
            verdicts.append(None if listing(ours) == listing(theirs) else text)
    return verdicts


class _Writer:
    def __init__(self, rng, sizes):
        self.rng, self.sizes, self.lines, self.args, self.values = rng, sizes, [], [], []
        self.empties, self.unused = {}, {}

    def emit(self, text):
        self.lines.append(f"  %v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def argument(self, shape):
        self.args.append(f"%a{len(self.args)}: {tensor(shape)}")
        return f"%a{len(self.args) - 1}"

    def pick(self, shape=None):
        known = [item for item in self.values if shape in (None, item[1])]
        if not known or self.rng.random() < 0.15:
            shape = self.shape() if shape is None else shape
            self.values.append((self.argument(shape), shape))
            return self.values[-1]
        name, shape = self.rng.choice(known[-3:] if self.rng.random() < 0.7 else known)
        self.unused.pop(name, None)
        return name, shape

    def shape(self):
        return tuple(self.rng.choice(self.sizes) for _ in range(self.rng.choice((1, 2, 2, 2, 3))))

    def outs(self, shape):
        if shape not in self.empties or self.rng.random() < 0.6:
            sizes = []
            for axis in (axis for axis, size in enumerate(shape) if size == "?"):
                source = self.rng.choice([name for name, other in self.values if other == shape] or [None])
                index = self.emit(f"arith.constant {axis} : index")
                sizes.append(self.emit(f"tensor.dim {source}, {index} : {tensor(shape)}") if source else "%n")
            self.empties[shape] = self.emit(f"tensor.empty({', '.join(sizes)}) : {tensor(shape)}")
        return f"outs({self.empties[shape]} : {tensor(shape)})"

    def op(self, kind):
        rng, (x, shape) = self.rng, self.pick()
        ins, axis, result = f"ins({x} : {tensor(shape)})", rng.randrange(max(len(shape), 1)), shape
        if kind == "binary":
            ins = f"ins({x}, {self.pick(shape)[0]} : {tensor(shape)}, {tensor(shape)})"
            fun = f"{{fun = #linalg.binary_fn<{rng.choice(('add', 'sub', 'mul'))}>}}"
            text = f"linalg.elemwise_binary {fun} {ins} {self.outs(shape)} -> {tensor(shape)}"
        elif kind == "fill":
            scalar = self.emit(f"arith.constant {len(self.lines)}.0 : f32")
            text = f"linalg.fill ins({scalar} : f32) {self.outs(shape)} -> {tensor(shape)}"
            self.unused.update({x: shape} if x.startswith("%v") else {})
        elif kind == "opaque":
            text = f"linalg.abs {ins} {self.outs(shape)} -> {tensor(shape)}"
        elif kind == "broadcast" and len(shape) < 3:
            axis = rng.randint(0, len(shape))
            result = (*shape[:axis], rng.choice(self.sizes), *shape[axis:])
            text = f"linalg.broadcast {ins} {self.outs(result)} dimensions = [{axis}]"
        elif kind == "reduce" and shape:
            axes = sorted({rng.choice((axis, len(shape) - 1)), *([axis] if rng.random() < 0.2 else [])})
            result = tuple(size for number, size in enumerate(shape) if number not in axes)
            text = f"linalg.reduce {{ arith.addf }} {ins} {self.outs(result)} dimensions = {axes}"
        elif kind == "transpose" and len(shape) == 2:
            result = shape[::-1]
            text = f"linalg.transpose {ins} {self.outs(result)} permutation = [1, 0]"
        elif kind == "matmul" and len(shape) == 2:
            result = (shape[0], rng.choice(self.sizes))
            y, other = self.pick((shape[1], result[1]))
            ins = f"ins({x}, {y} : {tensor(shape)}, {tensor(other)})"
            text = f"linalg.matmul {ins} {self.outs(result)} -> {tensor(result)}"
        elif kind == "reshape" and len(shape) == 2 and "?" not in shape:
            result = (shape[0] * shape[1],)
            text = f"tensor.collapse_shape {x} [[0, 1]] : {tensor(shape)} into {tensor(result)}"
        elif kind == "slice" and len(shape) == 1 and "?" not in shape:
            result = (min(shape[0], 4),)
            text = f"tensor.extract_slice {x}[0] [{result[0]}] [1] : {tensor(shape)} to {tensor(result)}"
        else:
            fun = f"{{fun = #linalg.unary_fn<{rng.choice(('abs', 'negf', 'floor'))}>}}"
            text = f"linalg.elemwise_unary {fun} {ins} {self.outs(shape)} -> {tensor(shape)}"
        self.values.append((self.emit(text), result))
        self.unused[self.values[-1][0]] = result


def tensor(shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}f32>"


RARE_OPS = ("fill", "opaque", "broadcast", "reduce", "transpose", "matmul", "reshape", "slice")


def random_function(seed, count=None, rare_ops=RARE_OPS, dynamic=True):
    """A HOST function `f` of elementwise ops and a few of `rare_ops`, with no dead op."""
    rng = random.Random(seed)
    writer = _Writer(rng, (4, "?") if dynamic and rng.random() < 0.2 else (4, 4, 8))
    kinds = ["unary", "binary", "binary", *(op for op in rare_ops if count or rng.random() < 0.5)]
    for _ in range(count or rng.randint(1, 24)):
        writer.op(rng.choice(kinds))
    results = writer.unused | {name: shape for name, shape in writer.values if rng.random() < 0.05}
    types = ", ".join(map(tensor, results.values()))
    place = "attributes {hacc.function_kind = #hacc.function_kind<HOST>}"
    head = f"func.func @f({', '.join(writer.args)}, %n: index) -> ({types}) {place} {{"
    return "\n".join([head, *writer.lines, f"  return {', '.join(results)} : {types}", "}"])
