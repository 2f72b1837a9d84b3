"""Compares our rewrites with the compiler's, op for op."""

import difflib
import functools
import hashlib
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import sympy

from npujax.diagnostics import Error
from npujax.fusion.normalize import normalize_ops, normalized
from npujax.graph.ir import INDEX
from npujax.graph.mlir.reader import read_module
from npujax.graph.ops import OPS
from npujax.graph.ops.arith import constant_elements
from npujax.graph.passes import without_repeats
from tests import vendor

TIDY = ("-cse", "-canonicalize-ext", "-normalize-tensor-ops")
# How -lower-hfusion-pipeline begins.
PIPELINE = (
    *(f"-convert-{dialect}-to-hfusion" for dialect in ("arith", "math", "linalg", "tensor")),
    "-canonicalize-tensor-reshape",
    *TIDY,
    "-convert-arith-to-hfusion",
    *(f"-hfusion-{name}" for name in ["convert-generic-to-named", "legalize-bf16", "decompose"]),
    *(f"-hfusion-{name}" for name in ["normalize-slice-ops", "normalize-ops", "legalize-bool"]),
    *(f"-hfusion-{name}" for name in ["simplify-ops", "inline-brc", "normalize-ops"]),
    *TIDY,
    "-convert-arith-to-hfusion",
)


@functools.cache
def compiled(text, passes=PIPELINE):
    """The compiler's text, or None if it fails. NPUJAX_VENDOR_CACHE names a folder that keeps answers."""
    folder = os.environ.get("NPUJAX_VENDOR_CACHE")
    kept = folder and Path(folder, hashlib.sha256(repr((text, passes)).encode()).hexdigest())
    if kept and kept.exists():
        return kept.read_text(encoding="utf-8") or None
    finished = vendor.run("opt", text, *passes)
    answer = "" if finished.returncode else finished.stdout
    if kept:
        kept.write_text(answer, encoding="utf-8")
    return answer or None


def _polynomial(node, names):
    """A size in one form, whether `arith` or `affine` computes it."""

    def integer(value, user):
        return sympy.Symbol(names[value], integer=True) if isinstance(names[value], str) else names[value]

    meaning = OPS[node.op].integer
    return meaning and sympy.expand(meaning(node, SimpleNamespace(integer=integer)))


def _as_read(node):
    """Without the attributes that only steer the rewrites, which reading the compiler's text drops."""
    steering = ("arith.fastmath", "already_handle_mod_zero", "already_denaned")
    return node.replace(attrs={name: value for name, value in node.attrs.items() if name not in steering})


def listing(graph):
    """One line for each op on tensors, in order. Scalars and empties are spelled out where they are read."""
    graph = without_repeats(graph.replace(nodes=tuple(map(_as_read, graph.nodes))))
    names = {arg: f"arg{number}" for number, arg in enumerate(graph.args)}
    lines = [", ".join(str(arg.type) for arg in graph.args)]
    for node in graph.nodes:
        attrs = [f"{name}={value}" for name, value in sorted(node.attrs.items())]
        body = f" {{{'; '.join(listing(node.body))}}}" if node.body else ""
        operands = ", ".join(str(names[value]) for value in node.operands)
        text = f"{node.op}[{' '.join(attrs)}]({operands}){body}:{','.join(str(v.type) for v in node.results)}"
        if node.results and node.results[0].type == INDEX and node.op.startswith(("arith.", "affine.")):
            size = _polynomial(node, names)
            names[node.result] = text if size is None else size
        elif node.op == "arith.constant":
            names[node.result] = f"{constant_elements(node).tolist()}:{node.result.type}"
        elif node.op == "tensor.empty" or (len(node.results) == 1 and not node.result.type.is_tensor):
            names[node.result] = text.replace("[]", "")
        elif node.results:
            names |= {value: f"%{len(lines)}#{i}".removesuffix("#0") for i, value in enumerate(node.results)}
            lines.append(f"%{len(lines)} = {text}")
    return [*lines, f"return {', '.join(str(names[value]) for value in graph.results)}"]


def differences(ours, their_text):
    """The lines of a diff from the compiler's module to ours; none if they are the same."""
    theirs = read_module(their_text, "vendor.mlir", ours.entry.name)
    return [
        line
        for name, function in theirs.functions.items()
        for line in difflib.unified_diff(listing(function), listing(ours.functions[name]), lineterm="", n=1)
    ]


def miss(text, entry=None):
    """How `normalized` differs from the compiler: "" if not at all, and None if the compiler fails."""
    ours, theirs = normalized(read_module(text, "test.mlir", entry)), compiled(text)
    return theirs and "\n".join(differences(ours, theirs))


def _counts(graph):
    def name(node):
        function = next(
            (node.attrs[key] for key in ("fun", "compare_fn", "reduce_kind") if key in node.attrs), ""
        )
        if node.op == "linalg.reduce":
            steps = node.attrs["combiners"] or [step.op for step in node.body.nodes]
            function = "+".join(step.partition(".")[2] for step in steps)
        return f"{node.op}:{function}" if function else node.op

    uncounted = ("tensor.empty", "tensor.dim", "arith.constant")
    return Counter(name(node) for node in graph.nodes if node.op not in uncounted)


def count_miss(path, case):
    """How the op counts after normalize-ops alone differ from the record; None if it changes nothing."""
    recorded = case["runs"][0].get("remaining", case["ops"])
    if recorded == case["ops"]:
        return None
    wrong = []
    for name, want in recorded.items():
        try:
            graph = read_module(path.read_text(encoding="utf-8"), path.name, name).entry
        except Error as refusal:
            return f"unreadable: {refusal.diagnostics[0].message}"
        got = _counts(normalize_ops(graph))
        if got != Counter(want):
            wrong.append(f"{name} lacks {dict(Counter(want) - got)} and adds {dict(got - Counter(want))}")
    return "; ".join(wrong)
