"""Times PyPTO kernels beside NVIDIA Warp's CPU back end, after checking their results.

npujax and Warp start from arrays that they already hold. npujax checks every index and returns new arrays;
Warp's release mode checks none and writes in place. Warp is left out where it is absent, or JAX has a GPU.
"""

import argparse
import dataclasses
import warnings

import jax
import numpy as np

import npujax
from bench.kernels import held_aside, report, tuning
from bench.kernels.case import Case, MakeCase
from bench.kernels.measure import Runner
from bench.kernels.tiny import report_tiny_call

GROUPS = {"tuning": tuning.CASES, "held_aside": held_aside.CASES}
LARGE_SCALE = 10  # from here on, peak memory is measured in place of launches, NaNs and gradients


def made_case(make: MakeCase, scale: int, spelling: str) -> Case:
    """Return a case with the spellings whose names hold this text. Above scale 1, keep the first alone."""
    case = make(np.random.default_rng(0), scale)
    variants = [variant for variant in case.variants if spelling in variant.spelling]
    if not variants:
        raise SystemExit(f"no spelling of {make.__name__} has {spelling!r} in its name")
    if scale > 1:
        variants = [variant for variant in variants if variant.spelling == variants[0].spelling]
    return dataclasses.replace(case, variants=variants)


def run_group(group: str, names: list[str], scale: int, spelling: str, is_quick: bool) -> None:
    report.print_speed_titles(group, scale)
    found = {}
    for name in names:
        runner = Runner(made_case(GROUPS[group][name], scale, spelling))
        speeds, warp = runner.speeds()
        report.print_speeds(speeds, warp)
        if is_quick:
            found[name] = report.Figures(speeds)
        elif scale >= LARGE_SCALE:
            found[name] = report.Figures(speeds, peak=runner.peak())
        else:
            found[name] = report.Figures(speeds, costs=runner.costs())
    if not is_quick:
        report.print_ratios(found)
    report.print_summary(group, found, scale)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.kernels", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="SCALE|NAME", help="by default, scale 1 and all kernels")
    parser.add_argument("--group", choices=[*GROUPS, "all"], default="tuning", help="by default, tuning")
    parser.add_argument("--spelling", default="", help="run only the spellings with this text in their names")
    parser.add_argument("--quick", action="store_true", help="leave out launches, NaNs, gradients and memory")
    options = parser.parse_intermixed_args()
    scales = [int(word) for word in options.words if word.isdigit()] or [1]
    names = [word for word in options.words if not word.isdigit()]
    groups = list(GROUPS) if options.group == "all" else [options.group]
    if 0 in scales:
        parser.error("a scale is at least 1")
    for name in names:
        if not any(name in GROUPS[group] for group in groups):
            known = ", ".join(each for group in groups for each in GROUPS[group])
            parser.error(f"no kernel is called {name}; there are {known}")

    # A grid with a thread for each item has more blocks than the chip has cores.
    warnings.filterwarnings("ignore", "(?s).*block_dim is .* vector cores", npujax.KernelWarning)
    print(f"On {jax.devices()[0].device_kind}.")
    for scale in scales:
        for group in groups:
            chosen = [name for name in names or GROUPS[group] if name in GROUPS[group]]
            if chosen:
                run_group(group, chosen, scale, options.spelling, options.quick)
    if not options.quick and not names:
        report_tiny_call()


if __name__ == "__main__":
    main()
