"""`npujax compare`."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npujax.cli.flags import AsJson, StandardName, Thresholds, sizes, threshold_values
from npujax.cli.reporting import FAULT, FINE, print_json, working
from npujax.diagnostics import error

if TYPE_CHECKING:
    from npujax.golden.case import Case
    from npujax.golden.subject import Subject


def compare(
    golden: Annotated[Path, typer.Argument(help="A golden's folder, a TTK case's, or one golden file.")],
    actual: Annotated[
        list[str], typer.Argument(help="The device's outputs in order, NAME=FILE for some, or their folder.")
    ],
    *,
    standard: StandardName = "mixed",
    threshold: Thresholds = None,
    against: Annotated[
        str | None, typer.Option(help="golden or float64; by default the standard's choice.")
    ] = None,
    second: Annotated[
        list[str] | None, typer.Option(help="A second implementation's output, for L0 to L2.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(help="file.py:name, to try causes on a PyPTO Pro kernel.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="The type in a raw golden that has no manifest.")] = None,
    shape: Annotated[str | None, typer.Option(help="Its shape, such as 8x4096.")] = None,
    explain: Annotated[bool, typer.Option(help="Try causes by running them.")] = True,
    html: Annotated[Path | None, typer.Option(help="Write a report to this file.")] = None,
    as_json: AsJson = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if mismatches fill a tile or a tail.")
    ] = False,
) -> None:
    """Judge a device's outputs against a golden, and say where and why they differ.

    Example: npujax compare golden output.bin --html report.html
    """
    from npujax.golden import reader
    from npujax.golden.api import compare_case
    from npujax.golden.folder import write_whole
    from npujax.golden.standards import find_standard

    chosen = find_standard(standard, **threshold_values(threshold))
    if html and html.exists() and html.suffix.lower() not in (".html", ".htm"):
        raise error("usage", "the report would replace a file that is no HTML page", file=str(html))
    if not _is_golden(golden) and _is_golden(Path(actual[-1])):  # verify_result.py takes the golden last
        golden, actual = Path(actual[-1]), [str(golden), *actual[:-1]]
        print(f"note: took {golden} for the golden", file=sys.stderr)
    listing = reader.listing_of(golden) if golden.is_file() else None
    if (dtype or shape) and (listing or golden.is_dir()):
        raise error("usage", "--dtype and --shape are for a bare file; this golden has its own")
    if listing or not golden.is_file():
        case = reader.read_case(listing[0] if listing else golden)
    else:
        case = _bare_case(golden, dtype, shape)
    numbers = [listing[1]] if listing else range(len(case.outputs))
    actuals, seconds = (_files(texts or (), case, numbers) for texts in (actual, second))
    subject = _subject(kernel, case) if kernel else None
    with working("comparing"):
        comparison = compare_case(case, actuals, chosen, subject, against, seconds, explain=explain)
    facts = comparison.to_dict()
    if as_json:
        print_json(facts)
    else:
        print(comparison)
    if html:
        write_whole(html, comparison.to_html())
    is_hidden = any(output["hidden"] for output in facts["outputs"])
    raise typer.Exit(FINE if comparison.passed and not (strict and is_hidden) else FAULT)


def _is_golden(path: Path) -> bool:
    from npujax.golden import reader

    if path.is_dir():
        return bool(reader.find_manifest(path) or reader.numbered_files(path, "golden"))
    return path.is_file() and bool(reader.listing_of(path) or "golden" in path.name.lower())


def _bare_case(path: Path, dtype: str | None, shape: str | None) -> Case:
    from npujax.golden import files
    from npujax.golden.case import Case, Output
    from npujax.golden.numbers import dtype_named, dtype_of

    wanted, extents = (
        dtype_named(dtype) if dtype else None,
        None if shape is None else sizes(shape, "--shape"),
    )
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
        elif (key := key_of(name.strip(), case)) in named:
            raise error("usage", f"{name} is given twice")
        else:
            named[key] = Path(file)
    rest = [number for number in numbers if number not in named]
    if bare and len(bare) != len(rest):
        names = ", ".join(case.outputs[number].name for number in rest)
        message = f"expected {len(rest)} output files ({names}), but found {len(bare)}"
        raise error("usage", message, help="to compare only some, write NAME=FILE")
    return {**dict(zip(rest, bare, strict=False)), **named}


def _outputs_in(folder: Path) -> list[Path]:
    """Only numbers give an order, and a file called golden is never taken for the device's."""
    found = [
        (int(named[1] or 0), path)
        for path in folder.iterdir()
        if (named := re.fullmatch(r"(?:output|actual)_?(\d*)(?:_.*)?\.(?:bin|npy|pt)", path.name))
    ]
    if not found or sorted(number for number, _ in found) != list(range(len(found))):
        names = ", ".join(sorted(path.name for _, path in found)) or "none"
        message = f"expected output.bin, or output_0.bin, output_1.bin and so on, but found {names}"
        raise error("file", message, file=str(folder), help="name the files themselves")
    return [path for _, path in sorted(found)]


def _subject(reference: str, case: Case) -> Subject | None:
    """A kernel is launched as the manifest says."""
    from npujax.cli.sources import kernel_object, names_python, open_program
    from npujax.golden.subject import recorded_subject

    if names_python(reference):
        return recorded_subject(case.origin, kernel_object(reference, None))
    is_graph = case.origin.get("kernel", {}).get("kind") == "graph"
    program = open_program(reference, case.origin["kernel"]["name"] if is_graph else None, {})
    options = case.origin["options"] | {"scheduler": None} if is_graph else {}
    return recorded_subject({}, program.with_options(**options))
