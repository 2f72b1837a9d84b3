"""Defines the ops that run along an axis or look up elements: scans, sort, gather, histogram and arange."""

from npujax.diagnostics import error
from npujax.graph.dims import Shape
from npujax.graph.ir import Node
from npujax.graph.mlir import forms
from npujax.graph.mlir.templates import Template
from npujax.graph.ops import attributes, checks
from npujax.graph.ops.row import Inference, Op, Role, only_inputs

SCANS = {"hfusion.cumsum": "add", "hfusion.cumprod": "mul"}


def _check_scan(node: Node) -> None:
    checks.tensors(node, (*node.inputs, node.result))
    checks.one_rank(node, (*node.inputs, node.result))
    if len(node.attrs["cum_dims"]) != 1:
        raise error("unsupported", f"{node.op} along {len(node.attrs['cum_dims'])} axes", node.at)
    checks.axis(node, node.attrs["cum_dims"][0])


def _scanned(node: Node, known: Inference) -> list[Shape]:
    # The compiler lets a scan declare other sizes than its input has. Such a graph is read, but cannot run.
    pairs = zip(node.result.type.shape, node.inputs[0].type.shape, known.shape(node.inputs[0]), strict=True)
    return [tuple(size if None in (declared, given) else declared for declared, given, size in pairs)]


def _check_sort(node: Node) -> None:
    if len(node.results) not in (1, 2):
        raise error("syntax", "hfusion.sort gives the values, and perhaps their indices", node.at)
    checks.alike(node, node.inputs[0], node.results[0])
    checks.tensors(node, node.results)
    checks.integers(node, node.results[1:])
    checks.axis(node, node.attrs["sort_axis"], -node.inputs[0].type.rank)


def _check_gather(node: Node) -> None:
    checks.alike(node, node.inputs[0], node.result)
    checks.integers(node, node.inputs[1:])
    checks.one_rank(node, node.operands)
    checks.axis(node, node.attrs["axis"])


def _gathered(node: Node, known: Inference) -> list[Shape]:
    checks.same_sizes(node, known, node.inputs, but=node.attrs["axis"])
    return [checks.same_sizes(node, known, node.operands[1:])]


def _check_histogram(node: Node) -> None:
    checks.count(node, 1, 2)
    checks.tensors(node, (*node.inputs, node.result))
    checks.integers(node, (*node.inputs, node.result))
    checks.one_rank(node, node.inputs)


def _binned(node: Node, known: Inference) -> list[Shape]:
    checks.same_sizes(node, known, node.inputs)
    known.require_at_most(1, node.attrs["num_bins"], node, "a histogram needs a bin")
    return [(node.attrs["num_bins"],)]


def _check_arange(node: Node) -> None:
    checks.count(node, node.result.type.rank, node.result.type.rank + 1)
    checks.indices(node, node.inputs)
    checks.integers(node, node.results)


OPS = (
    *(
        Op(
            name,
            Role.OTHER,
            Template("% {} : type0 cum_dims= reverse= -> results"),
            1,
            attrs={"cum_dims": attributes.integers(), "reverse": attributes.boolean(False)},
            check=_check_scan,
            shapes=_scanned,
        )
        for name in SCANS
    ),
    Op(
        "hfusion.sort",
        Role.OTHER,
        Template("{} ins descending= sort_axis= -> results"),
        1,
        None,
        attrs={"descending": attributes.boolean(False), "sort_axis": attributes.integer()},
        check=_check_sort,
        shapes=lambda node, known: [known.shape(node.inputs[0])] * len(node.results),
    ),
    Op(
        "hfusion.gather",
        Role.OTHER,
        forms.structured,
        2,
        has_outs=True,
        attrs={"axis": attributes.integer()},
        check=_check_gather,
        shapes=_gathered,
        reads=only_inputs,
    ),
    Op(
        "hfusion.histogram",
        Role.OTHER,
        Template("% , #num_bins ,%? {} : types -> results"),
        attrs={"num_bins": attributes.integer()},
        check=_check_histogram,
        shapes=_binned,
    ),
    Op(
        "hfusion.arange",
        Role.OTHER,
        forms.arange,
        has_outs=True,
        check=_check_arange,
        shapes=lambda node, known: [known.shape(node.outs[0])],
        reads=only_inputs,
    ),
)
