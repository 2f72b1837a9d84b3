"""Writes docs/reference.md from the package's tables: `python docs/make_reference.py`."""

import enum
import inspect
from collections import defaultdict
from pathlib import Path

from npujax.graph.ops import OPS as GRAPH_OPS
from npujax.graph.ops import arith, elementwise
from npujax.graph.ops.attributes import REQUIRED
from npujax.kernel import ir
from npujax.ops.elementwise import OPS as ROWS
from npujax.pypto import functions, intrinsics, threads, tile_arithmetic, tile_moves

PAGE = Path(__file__).with_name("reference.md")

TEMPLATE = """\
# Op and function reference

`python docs/make_reference.py` writes this page from the package's tables.
A meaning calls the operands a, b and c.

## Graph ops

[ops.md](ops.md) has the element types, the orders of sums and the assumptions.

### Elementwise functions

The first two columns are the `fun` of `elemwise_unary` and `elemwise_binary`, or the `compare_fn` of
`hfusion.compare`. The named ops, such as `linalg.add`, compute the same.

{graph_functions}

### Every other op

Attributes come with their defaults, and with their choices in braces. Others are ignored, as the compiler
ignores them.

{graph_ops}

## PyPTO Pro

[pypto.md](pypto.md) has the language, the types that tile operations take, and the assumptions.

### Scalar functions of `pl.simt`

{simt_functions}

### `pl.simt.cast`

{simt_casts}

### Atomics

An atomic takes `(t[i], value)` or `(t, [i], value)`, and `atomic_cas` has the value to compare before that.
It gives the old value, except for f16 and bf16. In UB there are no 64-bit atomics.

{atomics}

### Other calls

Calls in one row take the same parameters.

{calls}

### Refused as `unsupported`

{refused}
"""


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def grouped(pairs):
    """The values of each key, in the order of first appearance."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def type_names(dtypes):
    return ", ".join(dtype.name for dtype in dtypes)


def graph_functions():
    dialects = (
        elementwise.LINALG_UNARY | elementwise.LINALG_BINARY,
        elementwise.HFUSION_UNARY | elementwise.HFUSION_BINARY | elementwise.COMPARISONS,
        arith.UNARY | arith.BINARY,
    )
    spellings = grouped(
        ((function.name, function.unsigned), (dialect, spelling))
        for dialect, named in enumerate(dialects)
        for spelling, function in named.items()
    )
    rows = []
    for (name, unsigned), found in sorted(spellings.items()):
        by_dialect = grouped(found)
        meaning = ROWS[name].doc + " Integers are read as unsigned." * unsigned
        rows.append([*(quoted(by_dialect[dialect]) for dialect in range(len(dialects))), meaning])
    return table(["`linalg`", "`hfusion`", "`arith`, `math`", "Meaning"], rows)


def attribute_text(name, attribute):
    default = "" if attribute.default in (REQUIRED, None) else f" = {str(attribute.default).lower()}"
    is_listed_above = name in ("fun", "compare_fn")
    choices = f" {{{', '.join(attribute.choices)}}}" if attribute.choices and not is_listed_above else ""
    return f"`{name}`{default}{choices}"


def graph_ops():
    by_attributes = grouped(
        ((name.partition(".")[0], "; ".join(attribute_text(*item) for item in op.attrs.items())), name)
        for name, op in sorted(GRAPH_OPS.items())
        if name not in arith.UNARY | arith.BINARY
    )
    rows = [[quoted(names), attributes] for (_, attributes), names in by_attributes.items()]
    return table(["Ops", "Attributes"], rows)


def simt_functions():
    def row(function):
        meaning = ROWS[function.op or function.name].doc + " Gives i32." * bool(function.then)
        return [f"`{function.name}({', '.join(function.parameters)})`", type_names(function.dtypes), meaning]

    return table(["Function", "Types", "Meaning"], sorted(map(row, functions.FUNCTIONS)))


def simt_casts():
    targets = grouped(
        ((source, ", ".join(modes)), target) for (source, target), modes in functions.CAST_MODES.items()
    )
    sources = grouped(((type_names(to), modes), source) for (source, modes), to in targets.items())
    rows = sorted([type_names(alike), to, modes] for (to, modes), alike in sources.items())
    return table(["From", "To", "`mode=pl.RoundMode.CAST_...`"], rows)


def atomics():
    by_types = grouped((dtypes, f"atomic_{name}") for name, dtypes in threads.ATOMICS.items())
    return table(["Atomics", "Types"], [[quoted(names), type_names(key)] for key, names in by_types.items()])


class Spelled(str):
    """A default as a kernel would write it, which `inspect` prints without quotes."""

    __repr__ = str.__str__


def as_written(parameter):
    default = parameter.default
    if isinstance(default, ir.Const):
        default = default.value
    elif isinstance(default, enum.Enum):
        default = Spelled(f"pl.{default}")
    return parameter.replace(default=default, annotation=parameter.empty)


def parameters_text(handler):
    """The front end itself supplies a handler's first parameter, and `pto_assert`'s `source`."""
    _, *parameters = inspect.signature(handler).parameters.values()
    return str(inspect.Signature([as_written(p) for p in parameters if p.name != "source"]))


def calls():
    on_tiles = tile_arithmetic.OPERATIONS | tile_moves.OPERATIONS
    listed = {f"simt.{function.name}" for function in functions.FUNCTIONS}
    listed |= {f"simt.atomic_{name}" for name in threads.ATOMICS}

    def place(name):
        return "Tiles" if name in on_tiles else f"`{f'pl.{name}'.rpartition('.')[0]}`"

    by_form = grouped(
        ((place(name), parameters_text(handler)), name.rpartition(".")[2])
        for name, handler in sorted((intrinsics.HANDLERS | on_tiles).items())
        if name not in listed
    )
    rows = sorted([where, quoted(names), f"`{form}`"] for (where, form), names in by_form.items())
    return table(["Group", "Calls", "Parameters"], rows)


def refused():
    by_prefix = grouped(f"pl.{name}".rpartition(".")[::2] for name in sorted(intrinsics.UNSUPPORTED))
    return table(["In", "Names"], [[f"`{key}`", quoted(names)] for key, names in sorted(by_prefix.items())])


def reference():
    parts = (graph_functions, graph_ops, simt_functions, simt_casts, atomics, calls, refused)
    return TEMPLATE.format(**{part.__name__: part() for part in parts})


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
