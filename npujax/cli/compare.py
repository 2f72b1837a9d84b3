"""`npujax compare`."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npujax.cli.flags import (
    AsJson,
    StandardName,
    Thresholds,
    Unordered,
    sizes,
    threshold_values,
    with_option_flags,
)
from npujax.cli.reporting import FAULT, FINE, print_json, working
from npujax.diagnostics import error
from npujax.options import Options

if TYPE_CHECKING:
    from npujax.golden.case import Case
    from npujax.runtime.runnable import Runnable

_ORDER = "write the golden and then the device's outputs, as in: npujax compare golden output.bin"


@with_option_flags("max_nesting")
def compare(
    golden: Annotated[Path, typer.Argument(help="A golden's folder, a TTK case's, or one golden file.")],
    actual: Annotated[
        list[str] | None,
        typer.Argument(help="The device's outputs in order, NAME=FILE for some, or their folder."),
    ] = None,
    *,
    standard: StandardName = None,
    threshold: Thresholds = None,
    unordered: Unordered = False,
    rule: Annotated[
        list[str] | None,
        typer.Option(help="file.py:function, or NAME=file.py:function: judges an output, given its golden."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="golden or float64; by default the standard's choice.")
    ] = None,
    second: Annotated[
        list[str] | None, typer.Option(help="A second implementation's output, for L0 to L2.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(help="file.py:name, to try causes and orders on a PyPTO Pro kernel.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="The type in a raw golden that has no manifest.")] = None,
    shape: Annotated[str | None, typer.Option(help="Its shape, such as 8x4096.")] = None,
    explain: Annotated[
        bool | None,
        typer.Option(help="Try causes for every output, or for none. By default, for those that fail."),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write a report to this file.")] = None,
    as_json: AsJson = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Under a standard, fail if mismatches fill a tile or a tail.")
    ] = False,
    options: dict[str, Any],
) -> None:
    """Judge a device's outputs against a golden, and say where and why they differ.

    Example: npujax compare golden output.bin --html report.html
    """
    from npujax.golden import reader
    from npujax.golden.api import compare_case
    from npujax.golden.folder import write_whole
    from npujax.golden.rules import rules_of
    from npujax.golden.standards import chosen_standard

    Options().updated(**options)  # makes the stack for a golden that was written with a high max_nesting
    chosen = chosen_standard(standard, threshold_values(threshold), has_reference=bool(against or second))
    rules = rules_of(unordered, _functions(rule or ()))
    if html and html.exists() and html.suffix.lower() not in (".html", ".htm"):
        raise error("usage", "the report would replace a file that is no HTML page", file=str(html))
    golden, actual = _sides(golden, actual or [])
    listing = reader.listing_of(golden) if golden.is_file() else None
    if (dtype or shape) and (listing or golden.is_dir()):
        raise error("usage", "--dtype and --shape are for a bare file; this golden has its own")
    if listing or not golden.is_file():
        case = reader.read_case(listing[0] if listing else golden)
    else:
        case = _bare_case(golden, dtype, shape)
    numbers = [listing[1]] if listing else range(len(case.outputs))
    actuals = _files(actual, case, numbers)
    seconds = _files(second or (), case, numbers)
    for path in actuals.values():
        if path.resolve() == golden.resolve() or reader.listing_of(path):
            print(f"note: {path} is itself a golden, and not a device's output", file=sys.stderr)
    runnable = _runnable(kernel, case) if kernel else None
    with working("comparing"):
        comparison = compare_case(
            case, actuals, chosen, runnable, against, seconds, explain=explain, rules=rules
        )
    verdict = comparison.to_dict()
    if as_json:
        print_json(verdict)
    else:
        print(comparison)
    if html:
        write_whole(html, comparison.to_html())
    is_hidden = any(output["hidden"] for output in verdict["outputs"])
    raise typer.Exit(FINE if comparison.passed and not (strict and is_hidden) else FAULT)


def _functions(texts: Sequence[str]) -> Any:
    """Return the one function for every output, or the functions by the name of their output."""
    from npujax.cli.sources import python_object

    named = {}
    for text in texts:
        name, _, reference = text.rpartition("=")
        if name.strip() in named or (not name and len(texts) > 1):
            raise error("usage", "several rules would judge one output", help="write NAME=file.py:function")
        named[name.strip()] = python_object(reference)
    return named.get("") or named


def _sides(golden: Path, actual: list[str]) -> tuple[Path, list[str]]:
    """Return the golden and the device's outputs, in whichever order they came."""
    from npujax.golden.formats import MANIFEST
    from npujax.golden.manifest import is_ours

    for text in (str(golden), *actual):
        if re.search(r"\.(mlir|py(:\w*)?)$", text.lower()) and not Path(text).is_dir():
            hint = f"`npujax golden {text} --out DIR` writes its golden; then: npujax compare DIR OUTPUT"
            raise error("usage", f"{text} is a kernel, and compare takes a golden and outputs", help=hint)
        if "=" not in text and not Path(text).exists() and not golden.is_dir():
            raise error("file", "there is no such file or folder", file=text, help=_ORDER)
    if not actual:
        lacking = (
            "the device's outputs are" if _is_golden(golden) else "the golden, or the device's output, is"
        )
        raise error("usage", f"{lacking} missing", help=_ORDER)
    if not _is_golden(golden) and _is_golden(Path(actual[-1])):  # verify_result.py takes the golden last
        first = str(golden)
        golden = Path(actual[-1])
        actual = [first, *actual[:-1]]
        print(f"note: took {golden} for the golden", file=sys.stderr)
    is_part = golden.name in (MANIFEST, "input", "output") and not _is_golden(golden)
    if is_part and is_ours(golden.parent / MANIFEST):
        raise error("usage", f"{golden} is only a part of a golden", help=f"give its folder, {golden.parent}")
    return golden, actual


def _is_golden(path: Path) -> bool:
    from npujax.golden import reader

    if path.is_dir():
        return bool(reader.find_manifest(path) or reader.numbered_files(path, "golden"))
    return path.is_file() and bool(reader.listing_of(path) or "golden" in path.name.lower())


def _bare_case(path: Path, dtype: str | None, shape: str | None) -> Case:
    from npujax.golden import files
    from npujax.golden.case import Case, Output
    from npujax.golden.numbers import dtype_named, dtype_of

    if not dtype and path.suffix.lower() == ".bin" and not files.described_by_name(path)[0]:
        hint = "give the folder that `npujax golden` wrote; or, for a bare golden, --dtype and --shape"
        raise error(
            "file", "this was taken for the golden, and nothing says its type", file=str(path), help=hint
        )
    wanted = dtype_named(dtype) if dtype else None
    extents = None if shape is None else sizes(shape, "--shape")
    array = files.read_array(path, wanted, extents)
    array = files.conforming(
        array, wanted or dtype_of(array), array.shape if extents is None else extents, str(path)
    )
    return Case((), (Output(path.stem, array),))


def _files(texts: Sequence[str], case: Case, numbers: Sequence[int]) -> dict[int | str, Path]:
    from npujax.golden.api import key_of

    named: dict[int | str, Path] = {}
    bare: list[Path] = []
    for text in texts:
        name, equals, file = text.partition("=")
        if not equals or Path(text).exists():
            bare += _outputs_in(Path(text)) if Path(text).is_dir() else [Path(text)]
            continue
        key = key_of(name.strip(), case)
        if key in named:
            raise error("usage", f"{name} is given twice")
        named[key] = Path(file)
    rest = [number for number in numbers if number not in named]
    if bare and len(bare) != len(rest):
        names = ", ".join(case.outputs[number].name for number in rest)
        files = "file" if len(rest) == 1 else "files"
        message = f"expected {len(rest)} output {files} ({names}), but found {len(bare)}"
        hint = "to compare only some, write NAME=FILE" if len(bare) < len(rest) else _ORDER
        raise error("usage", message, help=hint)
    return {**dict(zip(rest, bare, strict=False)), **named}


def _outputs_in(folder: Path) -> list[Path]:
    """Return a folder's outputs in the order of their numbers. A file called golden is never one."""
    found = []
    for path in folder.iterdir():
        named = re.fullmatch(r"(?:output|actual)_?(\d*)(?:_.*)?\.(?:bin|npy|pt)", path.name)
        if named:
            found.append((int(named[1] or 0), path))
    if not found or sorted(number for number, _ in found) != list(range(len(found))):
        names = ", ".join(sorted(path.name for _, path in found)) or "none"
        message = f"expected output.bin, or output_0.bin, output_1.bin and so on, but found {names}"
        hint = "this is a golden; give the files that the device wrote" if _is_golden(folder) else None
        raise error("file", message, file=str(folder), help=hint or "name the files themselves")
    return [path for _, path in sorted(found)]


def _runnable(reference: str, case: Case) -> Runnable:
    """Return the program that `--kernel` names. A kernel is launched as the manifest says."""
    from npujax.cli.sources import kernel_object, names_python
    from npujax.golden.recorded import as_recorded, recorded_options
    from npujax.runtime.api import load
    from npujax.runtime.kernels.jit import Kernel

    if reference.lower().endswith(".py"):
        reference += ":"  # the refusal of an empty name lists the file's kernels
    found = kernel_object(reference, None) if names_python(reference) else None
    kind = case.origin.get("kernel", {}).get("kind")
    if kind == "graph" and isinstance(found, Kernel):
        message = f"this is the golden of a graph, and {reference} is a PyPTO Pro kernel"
        raise error("usage", message, help="leave --kernel out: the golden holds its graph")
    if found is not None:
        return as_recorded(found, case.origin)
    if kind == "pypto":
        own = case.origin["kernel"]
        message = f"this is the golden of a PyPTO Pro kernel, and {reference} names none"
        raise error("usage", message, help=f"it was made from {own['file']}:{own['name']}")
    if kind != "graph":
        return load(reference)
    options = recorded_options(case.origin) | {"scheduler": None}
    return load(reference, case.origin["kernel"]["name"], **options)
