"""Holds npujax's tilings against the compiler's: the recorded ones, and live ones."""

import re
import subprocess
from typing import NamedTuple

import numpy as np

import npujax
from tests import vendor
from tests.model.graph import evaluate
from tests.model.graph.numbers import DTYPES
from tests.model.graph.text import read
from tests.random_graphs import LARGE, random_kernel

PASSES = ("hfusion-auto-schedule", "lower-hfusion-pipeline")

_SETTINGS = (
    "block-dim=20",
    "block-dim=48 enable-auto-multi-buffer=true",
    "block-dim=40 enable-count-buffer-dma-opt=true",
    "block-dim=40 enable-deterministic-computing=false",
    "block-dim=7 max-buffer-count-tuning=1",
)
_FLAGS = {
    "block-dim": ("block_dim", int),
    "max-buffer-count-tuning": ("max_buffer_count_tuning", int),
    "hfusion-max-buffer-count-tuning": ("max_buffer_count_tuning", int),
    "enable-auto-multi-buffer": ("multi_buffer", "true".__eq__),
    "enable-count-buffer-dma-opt": ("count_buffer_dma_opt", "true".__eq__),
    "enable-hfusion-count-buffer-dma-opt": ("count_buffer_dma_opt", "true".__eq__),
    "enable-deterministic-computing": ("deterministic", "true".__eq__),
    "enable-symbol-analysis": ("symbol_analysis", "true".__eq__),
}
_FIELDS = ("key", "tile_sizes", "parallel_cores", "reduce_cores", "buffer_bytes")


class Comparison(NamedTuple):
    mode: str
    what: str
    theirs: object
    ours: object

    @property
    def agrees(self):
        return self.theirs == self.ours


def options_of(argument):
    """npujax's options for `-hfusion-auto-schedule=...` or `-lower-hfusion-pipeline=...`."""
    name, _, settings = argument.partition("=")
    options = {"mode": "compiled" if "pipeline" in name else "source", "block_dim": 1}
    for flag, _, value in (setting.partition("=") for setting in settings.split()):
        if flag in _FLAGS:
            options[_FLAGS[flag][0]] = _FLAGS[flag][1](value or "true")
    return options


def _kernels(text, entry, arguments, options):
    try:
        program = npujax.parse(text, entry, **options)
        shapes = [tuple(given) if isinstance(given, list) else given or 0 for given in arguments]
        return {kernel.name: kernel.to_dict() for kernel in program.plan(*shapes).kernels}
    except npujax.Error as refusal:
        return {"": {"tiling": str(refusal).splitlines()[0]}}


def recorded(path, case):
    """One comparison for each recorded tiling of a vector kernel."""
    text = path.read_text(encoding="utf-8")
    for run in case["runs"]:
        options, planned = options_of(run["args"][-1]), {}
        for name, kernel in run.get("kernels", {}).items():
            static = [{"entry": None, "args": [], "tiling": kernel.get("tiling")}]
            for sample in kernel.get("samples", static):
                if kernel["kind"] == "SINGLE_CUBE":
                    continue
                found = {}
                for entry in [sample["entry"]] if sample["entry"] else case["entries"]:
                    key = entry, str(sample["args"])
                    planned[key] = planned.get(key) or _kernels(text, entry, sample["args"], options)
                    found |= planned[key]
                ours = found.get(name) or found.get("") or {"tiling": f"no such kernel in {list(found)}"}
                what = f"{path.stem} @{name} {run['args'][-1]} {sample['args'] or ''}"
                yield Comparison(options["mode"], what, sample["tiling"], ours["tiling"])


def live(kernel, argument):
    """Compare one random kernel; None where the compiler gives up on it."""
    options = options_of(argument)
    if options["mode"] == "source":
        finished = vendor.run("opt", kernel.text, "-hfusion-infer-func-fusion-kind", argument)
        scheduled = finished.stdout
    else:
        finished = vendor.run("opt", kernel.text, argument, "--mlir-print-ir-after=hfusion-auto-schedule")
        scheduled = finished.stderr
    functions = re.findall(r"(?ms)^  func\.func @(\w+)_tiling_function(\(.*?^  \}$)", scheduled)
    if finished.returncode or len(functions) != 1 or "SHALLOW" in scheduled:
        return None
    ((name, function),) = functions
    maps = "\n".join(re.findall(r"(?m)^#map\d* = .*$", scheduled))
    ours = _kernels(kernel.text, None, [list(shape) for shape in kernel.shapes], options)
    theirs = _evaluated(f"{maps}\nfunc.func @tiling{function}", kernel.shapes)
    return Comparison(
        options["mode"], argument, theirs, (ours.get(name) or next(iter(ours.values())))["tiling"]
    )


def kernel_and_argument(seed, name):
    """One kernel in four has dynamic sizes, and the options vary."""
    settings = _SETTINGS[seed % len(_SETTINGS)]
    if "pipeline" in name:
        settings = settings.replace("enable-count", "enable-hfusion-count").replace(
            "max-buf", "hfusion-max-buf"
        )
    return random_kernel(seed, elements=LARGE, dynamic=seed % 4 == 0), f"-{name}={settings}"


def live_by_seed(seed, name):
    try:
        comparison = live(*kernel_and_argument(seed, name))
    except subprocess.TimeoutExpired:  # the compiler never finishes a few kernels
        return None
    return comparison and comparison._replace(what=f"seed {seed} {comparison.what}")


def _evaluated(function, shapes):
    """A tiling function reads only the sizes of its tensors, and never those of added outputs."""
    function = re.sub(r"(?m)^\s*cf\.assert.*$", "", function)
    types = read(function).functions["tiling"].types
    shapes = [*shapes, *(tuple(size or 1 for size in added.shape or ()) for added in types[len(shapes) :])]
    stand_ins = [
        np.broadcast_to(np.zeros((), DTYPES[t.element]), s) for t, s in zip(types, shapes, strict=True)
    ]
    key, *tiles, parallel, reduce, size = map(int, evaluate(function, *stand_ins))
    return dict(zip(_FIELDS, (key, tiles, parallel, reduce, size), strict=True))
