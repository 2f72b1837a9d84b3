"""Defines the matrix products and convolutions. They run on the cube, so npujax does not tile them."""

from npujax.diagnostics import error
from npujax.graph import dims
from npujax.graph.dims import Shape
from npujax.graph.ir import Node
from npujax.graph.mlir import forms
from npujax.graph.ops import attributes, checks
from npujax.graph.ops.elementwise import LINALG_CAST
from npujax.graph.ops.row import Indexing, Inference, Op, Role, destinations, only_inputs

# The axes of both inputs and of the result. The sum runs along k.
MATMULS = {
    "linalg.matmul": "mk kn mn",
    "linalg.matmul_transpose_a": "km kn mn",
    "linalg.matmul_transpose_b": "mk nk mn",
    "linalg.batch_matmul": "bmk bkn bmn",
    "linalg.batch_matmul_transpose_a": "bkm bkn bmn",
    "linalg.batch_matmul_transpose_b": "bmk bnk bmn",
    "linalg.matvec": "mk k m",
    "linalg.vecmat": "k kn n",
    "linalg.dot": "k k ",
}
CONVOLUTIONS = {f"hfusion.conv{rank}d": rank for rank in (1, 2, 3)}


def _matmul(name: str, axes: str) -> Op:
    order = axes.split(" ")[2] + "k"
    operands = tuple(tuple(map(order.index, part)) for part in axes.split(" "))
    loops = Indexing(len(order), operands, operands[2:], (len(order) - 1,))

    def check(node: Node) -> None:
        checks.tensors(node, node.inputs)

    attrs = {"cast": LINALG_CAST}
    return Op(
        name,
        Role.OTHER,
        forms.structured,
        2,
        has_outs=True,
        attrs=attrs,
        check=check,
        loops=lambda node: loops,
        inits=destinations,
    )


def per_axis(node: Node, name: str) -> tuple[int, ...]:
    """Return a convolution's stride, padding or dilation along each axis of its window."""
    written = node.attrs[name]
    return (written,) * CONVOLUTIONS[node.op] if isinstance(written, int) else written


def _check_convolution(node: Node) -> None:
    checks.count(node, 2, 3)
    checks.tensors(node, node.inputs)
    checks.one_element_type(node, node.operands)
    rank = CONVOLUTIONS[node.op]
    ranks = [value.type.rank for value in node.inputs]
    if ranks[0] not in (rank + 1, rank + 2) or ranks[1:] not in ([rank + 2], [rank + 2, 1]):
        wanted = f"an input of rank {rank + 1} or {rank + 2}, weights of rank {rank + 2} and a bias of rank 1"
        raise error("shape", f"{node.op} needs {wanted}", node.at)
    checks.one_rank(node, (node.inputs[0], node.result))
    for name, least in (("stride", 1), ("dilation", 1), ("padding", 0), ("groups", 1)):
        if len(per_axis(node, name)) != rank or min(per_axis(node, name)) < least:
            raise error("shape", f"{node.op} cannot have {name} = {node.attrs[name]}", node.at)


def _convolved(node: Node, known: Inference) -> list[Shape]:
    rank = CONVOLUTIONS[node.op]
    groups = node.attrs["groups"]
    source = known.shape(node.inputs[0])
    filters, depth, *window = known.shape(node.inputs[1])
    known.require_equal(source[-rank - 1], depth * groups, node, "the channels must be those of the weights")
    whole_groups = groups * dims.floor_div(filters, groups)
    known.require_equal(filters, whole_groups, node, "the groups must divide the filters")
    for bias in node.inputs[2:]:
        known.require_equal(known.shape(bias)[0], filters, node, "each filter needs one bias")
    shape = [*source[: -rank - 1], filters]
    steps = (per_axis(node, name) for name in ("stride", "padding", "dilation"))
    for size, taps, stride, padding, dilation in zip(source[-rank:], window, *steps, strict=True):
        known.require_at_most(1, taps, node, "a window cannot be empty")
        reach = dilation * (taps - 1) + 1
        known.require_at_most(reach, size + 2 * padding, node, "the window must fit in the padded input")
        shape.append(dims.floor_div(size + 2 * padding - reach, stride) + 1)
    for axis, sizes in enumerate(zip(known.shape(node.outs[0]), shape, strict=True)):
        known.require_equal(
            *sizes, node, f"axis {axis} of {node.outs[0]} must be as the convolution gives it"
        )
    return [tuple(shape)]


OPS = (
    *(_matmul(name, axes) for name, axes in MATMULS.items()),
    *(
        Op(
            name,
            Role.OTHER,
            forms.structured,
            has_outs=True,
            attrs={
                **dict.fromkeys(("stride", "padding", "dilation"), attributes.per_axis()),
                "groups": attributes.integer(written_as="i32"),
            },
            check=_check_convolution,
            shapes=_convolved,
            reads=only_inputs,  # the compiler clears the accumulator, whatever the destination holds
        )
        for name in CONVOLUTIONS
    ),
)
