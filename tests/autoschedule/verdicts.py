"""UB verdicts of npujax and of the compiler: the bytes required if a kernel overflows, else None."""

import re
import tempfile

from npujax.autoschedule.allocation import ub_allocations
from npujax.graph.mlir.reader import read_module
from npujax.runtime.graphs.fused import fuse_graph
from npujax.runtime.graphs.options import GraphOptions
from tests import corpus, vendor

UB_BYTES = 196608
SETTINGS = (
    ({}, []),
    ({"max_buffer_count_tuning": -1}, ["-hfusion-max-buffer-count-tuning=-1"]),
    ({"multi_buffer": True}, ["-enable-auto-multi-buffer=true"]),
)


class NoVerdictError(Exception):
    """The compiler stopped for another reason."""


def ours(text, entries=(None,), **given):
    options = GraphOptions().updated(mode="compiled", block_dim=20, **given)
    fused = (fuse_graph(read_module(text, "test.mlir", entry), options) for entry in entries)
    kernels = (kernel.symbolic for graph in fused for kernel in graph.kernels if kernel.symbolic)
    allocations = (one for each in kernels for one in ub_allocations(each.info, each.tiling, each.options))
    most = max((one.required_bytes for one in allocations), default=0)
    return most if most > UB_BYTES else None


def theirs(text, flags=()):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-enable-hfusion-compile=true", "-block-dim=20", "-o", f"{folder}/kernel.o", *flags]
        said = vendor.run("compile", text, *flags).stderr
    if required := re.findall(r"ub overflow, requires (\d+) bits", said):
        return max(map(int, required)) // 8
    if "External hivmc run fails" not in said:
        raise NoVerdictError(said)
    return None


def recorded():
    """(path, entries, the recorded verdict) for each corpus module that has one."""
    for path, case in corpus.cases("schedule").items():
        for plan in (run.get("memory_plan") for run in case["runs"]):
            if plan not in (None, "other_failure"):
                yield path, case["entries"], None if plan == "fits" else plan["overflow_bits"] // 8
