"""Fills in the manual's tables and signatures from the package: `python docs/make_reference.py`.

A page marks such a part with `<!-- generated: FUNCTION ARGUMENTS -->` and `<!-- end -->`.
"""

import enum
import inspect
import pkgutil
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import typer

from npujax.cli.commands import app
from npujax.graph.ops import OPS as GRAPH_OPS
from npujax.graph.ops import arith, elementwise
from npujax.graph.ops.attributes import REQUIRED
from npujax.kernel import ir
from npujax.ops.elementwise import OPS as ROWS
from npujax.pypto import functions, intrinsics, threads, tile_operations

PART = re.compile(r"(<!-- generated: ([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def grouped(pairs):
    """Return the values of each key, in the order of first appearance."""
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
        meaning = ROWS[name].doc
        if unsigned:
            meaning += " Integers are read as unsigned."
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
        meaning = ROWS[function.op or function.name].doc
        if function.doc:
            meaning = function.doc
        elif function.then:
            meaning += " Gives i32."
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
        default = Spelled(f"pl.{type(default).__name__}.{default.name}")
    return parameter.replace(default=default, annotation=parameter.empty)


def parameters_text(parameters):
    return str(inspect.Signature([as_written(parameter) for parameter in parameters]))


def handler_parameters(handler):
    """The front end itself supplies a handler's first parameter, and `pto_assert`'s `source`."""
    _, *parameters = inspect.signature(handler).parameters.values()
    return parameters_text(parameter for parameter in parameters if parameter.name != "source")


def calls(group):
    """Return the table of the calls in `pl`, `pl.simt` or `pl.system`, or of the operations on `tiles`."""
    on_tiles = tile_operations.OPERATIONS
    listed = {f"simt.{function.name}" for function in functions.FUNCTIONS}
    listed |= {f"simt.atomic_{name}" for name in threads.ATOMICS}

    def group_of(name):
        return "tiles" if name in on_tiles else f"pl.{name}".rpartition(".")[0]

    by_parameters = grouped(
        (handler_parameters(handler), name.rpartition(".")[2])
        for name, handler in sorted((intrinsics.HANDLERS | on_tiles).items())
        if name not in listed and group_of(name) == group
    )
    rows = [[quoted(names), f"`{parameters}`"] for parameters, names in by_parameters.items()]
    return table(["Calls", "Parameters"], rows)


def refused():
    by_prefix = grouped(f"pl.{name}".rpartition(".")[::2] for name in sorted(intrinsics.UNSUPPORTED))
    return table(["In", "Names"], [[f"`{key}`", quoted(names)] for key, names in sorted(by_prefix.items())])


def signatures(*names):
    """Return a code block with the signatures of these functions, methods or classes."""
    lines = []
    for name in names:
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        shown = name.replace("npujax.language.", "pl.").removeprefix("npujax.autoschedule.")
        text = shown + parameters_text(parameter for parameter in parameters if parameter.name != "self")
        lines += textwrap.wrap(text, width=90, subsequent_indent="    ")
    # ruff would format a signature as if it were a call.
    return "\n".join(["<!-- fmt:off -->", "", "```python", *lines, "```", "", "<!-- fmt:on -->"])


def flags(name):
    """Return the table of a command's own arguments and flags, and a sentence about its shared options."""
    rows = []
    options = []
    for parameter in typer.main.get_command(app).commands[name].params:
        if parameter.rich_help_panel == "Emulation":
            options.append(parameter.opts[0])
        elif parameter.param_type_name == "argument":
            rows.append([quoted([parameter.name.upper()]), help_text(parameter)])
        else:
            rows.append([quoted([*parameter.opts, *parameter.secondary_opts]), help_text(parameter)])
    own = table(["Argument or flag", "Meaning"], rows)
    return f"{own}\n\nIt also takes these [options](options.md): {quoted(options)}."


def help_text(parameter):
    text = parameter.help.replace("*", r"\*")
    if parameter.default is None or isinstance(parameter.default, bool):
        return text
    return f"{text} The default is `{parameter.default}`."


WRITERS = (graph_functions, graph_ops, simt_functions, simt_casts, atomics, calls, refused, signatures, flags)


def filled(text):
    """Return the text of a page with its generated parts up to date."""
    writers = {writer.__name__: writer for writer in WRITERS}

    def part(found):
        name, *arguments = found[2].split()
        return f"{found[1]}\n{writers[name](*arguments)}\n\n{found[3]}"

    return PART.sub(part, text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
