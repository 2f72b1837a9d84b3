"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import itertools
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from npujax.cli.compare import compare
from npujax.cli.flags import AsJson, Data, Seed, Strict, with_option_flags
from npujax.cli.golden import golden
from npujax.cli.process import ending_clearly, prepare
from npujax.cli.reporting import exit_status, print_findings, print_json, working
from npujax.cli.selection import Selection, draw_and_tell, with_selection
from npujax.cli.sweep import sweep
from npujax.compat import LAUNCH_OPTIONS
from npujax.diagnostics import Error, did_you_mean, error

app = typer.Typer(
    help="Run Ascend NPU programs on JAX, with no card and no CANN.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich" if sys.stdout.isatty() and sys.stderr.isatty() else None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"npujax {version('npujax')} (jax {version('jax')})")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Carries the flags that come before a command."""


app.command()(golden)
app.command()(compare)


@app.command()
@with_option_flags()
@with_selection
def plan(
    selection: Selection,
    *,
    with_ir: Annotated[
        bool, typer.Option("--ir", help="Print a kernel's IR too, or a graph's MLIR.")
    ] = False,
    as_json: AsJson = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Show the fusion groups, tilings, schedules and UB maps, and a kernel's engine.

    Example: npujax plan softmax.mlir --block-dim 20
    """
    runnable, arguments = selection.open(options)
    described = arguments.described() if selection.gives_arguments else ()
    planned = runnable.plan(*described)
    listing = {"ir": runnable.ir_text(*described)} if with_ir else {}
    if as_json:
        print_json(planned.to_dict() | listing)
    else:
        print(planned, *listing.values(), sep="\n\n")
    print_findings(planned.diagnostics)
    raise typer.Exit(exit_status(planned.diagnostics, strict=strict))


@app.command()
@with_option_flags()
@with_selection
def check(
    selection: Selection,
    *,
    seed: Seed = 0,
    data: Data = None,
    as_json: AsJson = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Report a kernel's faults and warnings, and write nothing.

    Example: npujax check softmax.mlir --shape 8x4096 --strict
    """
    try:
        runnable, arguments = selection.open(options)
        found = runnable.plan(*arguments.described()).diagnostics
        if not exit_status(found):
            with working("checking"):
                arrays, _ = draw_and_tell(runnable, arguments, seed, data)
                found = runnable.check(*arrays)
    except Error as refusal:
        found = refusal.diagnostics
    if as_json:
        print_json({"diagnostics": [finding.to_dict() for finding in found]})
    elif not found:
        print("no faults found")
    print_findings(found)
    raise typer.Exit(exit_status(found, strict=strict))


class _Run(TyperCommand):
    """Refuses unknown flags before `--`. Otherwise a misspelt `--check` would go to the script unseen."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spellings = (flag for each in self.get_params(ctx) for flag in (*each.opts, *each.secondary_opts))
        known = [flag for flag in spellings if flag.startswith("-")]
        for word in itertools.takewhile("--".__ne__, args):
            flag = word.partition("=")[0]
            if re.match(r"--|-[^\d.]", word) and flag not in known:
                hint = did_you_mean(flag, known) or f"its flags are {', '.join(known)}."
                hint += f" A script's own flags follow `--`: npujax run SCRIPT -- {flag}"
                raise error("usage", f"npujax run has no flag {flag}", help=hint)
        return super().parse_args(ctx, args)


@app.command(cls=_Run, context_settings={"ignore_unknown_options": True})  # a negative number is no flag
@with_option_flags(*LAUNCH_OPTIONS)
def run(
    script: Annotated[Path, typer.Argument(help="A PyPTO Pro script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Its own arguments. Put `--` before the first that is a flag.")
    ] = None,
    *,
    check: Annotated[
        bool | None,
        typer.Option(
            "--check/--no-check",
            help="Check every launch for races and missing flags, or none. "
            "By default, the first launch of each kernel with each set of shapes is checked.",
            show_default=False,
        ),
    ] = None,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Run a script that imports pypto_pro and torch_npu, with no edit and no card.

    Example: npujax run affine.py --check --order-seed 1
    """
    from npujax.cli.scripts import script_status

    raise typer.Exit(script_status(script, arguments or [], options | {"check": check}, strict=strict))


app.command()(sweep)


def main() -> None:
    with ending_clearly():
        prepare()
        app(prog_name="npujax")
