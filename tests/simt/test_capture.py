"""A kernel keeps the values that its names had when it was decorated."""

import dataclasses
import types
import warnings

import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, refusal

pytestmark = pytest.mark.filterwarnings("error::npujax.KernelWarning")

Out = pl.Tensor[[pl.STATIC], pl.DT_INT64]


def written(kernel, size=1):
    out = np.zeros(size, np.int64)
    kernel(out, check=False)
    return out.tolist()


@pytest.mark.parametrize("in_a_function", [False, True])
def test_kernels_from_a_loop_keep_their_own_constants_in_helpers_and_simt_functions(in_a_function):
    text = """
    def inlined(out):
        out[1] = factor

    def on_the_host():
        return factor

    @pl.vector_function(mode="simt", max_threads=1)
    def shared(out):
        out[2] = factor

    for factor in (2, 3):
        @pl.vector_function(mode="simt", max_threads=1)
        def own(out):
            out[3] = factor

        @pl.jit
        def kernel(out: Out):
            with pl.section_vector():
                out[0] = factor
                inlined(out)
                out[4] = on_the_host()
                pl.system.bar_all()
                shared[1](out)
                own[1](out)

        kernels.append(kernel)
    factor = 9
    """
    kernels = []
    cell(f"def make():{text}\nmake()" if in_a_function else text, Out=Out, kernels=kernels)
    assert [written(kernel, 5) for kernel in kernels] == [[2] * 5, [3] * 5]


def test_simt_functions_from_a_loop_keep_their_constants_for_a_later_kernel():
    text = """
    entries = []
    for place in (0, 1):
        @pl.vector_function(mode="simt", max_threads=1)
        def entry(out):
            out[place] = place + 5
        entries.append(entry)

    @pl.jit
    def kernel(out: Out):
        with pl.section_vector():
            entries[0][1](out)
            entries[1][1](out)
    """
    assert written(cell(text, Out=Out)["kernel"], 2) == [5, 6]


CONTENTS = """
class Defaults:
    size = 1

class Settings:
    size = 1

number, items, table, array, settings = 1, [[1]], {"a": 1}, np.ones(1, int), Settings()

def looked_up():
    return int(array[0])

@pl.jit
def kernel(out: Out):
    with pl.section_vector():
        out[0] = number
        out[1] = items[0][0]
        out[2] = table["a"]
        out[3] = looked_up()
        out[4] = settings.size
        out[5] = Defaults.size
        out[6] = module.size

def change():
    global number
    number = items[0][0] = table["a"] = array[0] = settings.size = Defaults.size = module.size = 9
"""


def with_contents():
    module = types.ModuleType("settings")
    module.size = 1
    return cell(CONTENTS, Out=Out, np=np, module=module, __name__="script")


def test_changes_after_the_first_launch_reach_no_shape():
    names = with_contents()
    assert written(names["kernel"], 7) == [1] * 7
    names["change"]()
    assert written(names["kernel"], 7) == written(names["kernel"], 8)[:7] == [1] * 7


def test_contents_that_change_before_the_first_launch_are_not_used_and_are_named():
    names = with_contents()
    names["change"]()
    with warnings.catch_warnings(action="ignore"):
        assert written(names["kernel"], 7) == [1] * 7
    found = npujax.check(names["kernel"], (7,))
    assert {each.code for each in found} == {"changed-constant"}
    changed = ["Defaults.size", "array", "items", "module.size", "settings.size", "table"]
    assert [each.message.split()[0] for each in found] == changed


def test_a_name_defined_further_down_is_read_at_the_first_launch():
    text = """
    @pl.jit
    def kernel(out: "Later"):
        with pl.section_vector():
            entry[1](out)

    @pl.vector_function(mode="simt", max_threads=1)
    def entry(out):
        out[0] = callee()

    @pl.vector_function(mode="simt")
    def callee():
        return LAST

    Later, LAST = Out, 4
    """
    names = cell(text, Out=Out)
    assert written(names["kernel"]) == [4]
    names["LAST"] = 5
    assert written(names["kernel"], 2) == [4, 0]


def test_a_tiling_struct_may_have_constants_and_a_postponed_annotation():
    text = """
    @dataclasses.dataclass
    class Tiling:
        rows: int
        STEP = 3

    @pl.jit
    def kernel(out: Out, tiling: "Tiling"):
        out[0] = tiling.rows * Tiling.STEP
    """
    names = cell(text, Out=Out, dataclasses=dataclasses, __name__=__name__)
    out = np.zeros(1, np.int64)
    names["kernel"](out, names["Tiling"](rows=2))
    assert out[0] == 6


def test_jit_leaves_host_code_to_python():
    text = """
    calls = []

    @pl.jit()
    def host(size, device: str = "npu", tensor: "torch.Tensor" = None):
        calls.append(size)
        return LAST

    class Tests:
        @pl.jit
        def method(self):
            return self

    LAST = 1
    """
    names = cell(text)
    assert names["host"](3) == 1
    names["LAST"] = 2
    assert names["host"](size=4) == 2
    assert names["calls"] == [3, 4]
    tests = names["Tests"]()
    assert tests.method() is tests


def test_a_kernel_that_lacks_its_annotations_is_not_taken_for_host_code():
    kernel = cell("@pl.jit\ndef kernel(out):\n    with pl.section_vector():\n        out[0] = 1")["kernel"]
    assert "annotate out" in refusal(kernel, np.zeros(1)).message
