"""The first launch of a kernel with each set of shapes is checked."""

import warnings

import jax
import numpy as np
import pytest

import npujax
from npujax.runtime import quick_compilation
from npujax.runtime.kernels import launch
from npujax.runtime.kernels.jit import launching_with
from tests.simt.build import cell, ints, outer_kernel, refusal, simt_kernel

pytestmark = pytest.mark.filterwarnings("error::npujax.KernelWarning")

# The threads race if `stride` is 0.
RACY = """
@pl.vector_function(mode="simt", max_threads=4)
def entry(out, stride):
    t = simt.thread_idx().x
    out[t * stride] += t + 1

@pl.jit({options})
def kernel(out: pl.Tensor[[pl.STATIC], pl.DT_INT32], stride: pl.DT_INT64):
    with pl.section_vector():
        entry[4](out, stride)
"""


def racy(options=""):
    return cell(RACY.format(options=options))["kernel"]


def test_a_race_stops_each_launch_until_one_has_passed_with_those_shapes():
    kernel, out = racy(), ints(4)
    npujax.as_function(kernel)(out, 0)
    kernel(ints(4), 0, check=False)
    for _ in range(2):
        assert refusal(kernel, out, 0).code == "data-race"
    assert not out.any()
    kernel(out, 1)
    assert out.tolist() == [1, 2, 3, 4]
    kernel(out, 0)
    assert refusal(kernel, out, 0, check=True).code == "data-race"
    assert refusal(kernel, ints(5), 0).code == "data-race"
    assert refusal(kernel[2], out, 1).code == "data-race"


def test_the_keyword_comes_before_the_flag_and_the_flag_before_the_decorator():
    always, never = racy("check=True"), racy("check=False")
    always(ints(4), 1)
    assert refusal(always, ints(4), 0).code == "data-race"
    never(ints(4), 0)
    with launching_with(check=False):
        always(ints(4), 0)
        assert refusal(always, ints(4), 0, check=True).code == "data-race"
    with launching_with(check=True):
        assert refusal(never, ints(4), 0).code == "data-race"
    assert refusal(always, ints(4), 1, check="no").code == refusal(racy, "check=0").code == "usage"


def test_a_parameter_may_be_named_check():
    out = ints(1)
    outer_kernel("out[0] = check", out=out, check=np.int32(0))(out, check=7)
    assert out[0] == 7


def test_a_warning_comes_once_and_counts_as_a_failure_where_it_is_raised():
    kernel, out = outer_kernel("out[0] = (out[1] - 1) % 2", out=ints(2)), ints(2)
    with pytest.raises(npujax.KernelWarning, match="negative-division"):
        kernel[1](out)
    assert not out.any()
    with warnings.catch_warnings(record=True, action="always") as caught:
        kernel(out)
        kernel(out)
        kernel[1](out, check=True)
    assert [each.filename for each in caught] == [__file__] * 2
    assert out.tolist() == [1, 0]


def test_only_a_check_that_was_asked_for_reports_what_an_output_keeps():
    kernel, out = outer_kernel("out[0] = 1", out=ints(2)), ints(2)
    kernel(out)
    with pytest.warns(npujax.KernelWarning, match="unwritten-output"):
        kernel(out, check=True)


def test_a_checked_launch_prints_once_even_if_it_faults(capsys):
    kernel = outer_kernel('pl.printf("at %d\\n", n)\nout[n] = 1', out=ints(1), n=np.int64(0))
    assert refusal(kernel, ints(1), 1).code == "out-of-bounds"
    kernel(ints(1), 0)
    assert capsys.readouterr().out == "at 1\nat 0\n"


def test_a_long_launch_runs_and_says_what_was_not_checked_unless_the_check_was_asked_for(monkeypatch):
    monkeypatch.setattr(launch, "FIRST_CHECK_BYTES", 4096)
    body = "if t * early > 0:\n    out[0] = 9\nfor k in pl.range(50):\n    out[t] += 1"
    kernel, out = simt_kernel(body, 4, out=ints(4), early=np.int64(0)), ints(4)
    with pytest.raises(npujax.Error, match="data-race"):
        kernel(out, 1)
    with pytest.warns(npujax.KernelWarning, match="only its start was checked"):
        kernel(out, 0)
    kernel(out, 0)
    kernel(out, 0, check=True)
    with launching_with(max_bytes=4096):
        assert refusal(kernel, out, 0, check=True).code == "limit"
    assert out.tolist() == [150] * 4


def test_equal_stores_do_not_stop_a_long_launch(monkeypatch):
    monkeypatch.setattr(launch, "FIRST_CHECK_BYTES", 4096)
    body = "done[0] = 1\nfor k in pl.range(50):\n    out[i] += 1"
    kernel, out = simt_kernel(body, 2, out=ints(4), done=ints(1)), ints(4)
    with pytest.warns(npujax.KernelWarning) as caught:
        kernel[2](out, ints(1))
    assert "only its start was checked" in str(caught[-1].message)
    assert out.tolist() == [50] * 4


def test_a_compiler_that_lacks_an_option_still_compiles(monkeypatch):
    monkeypatch.setitem(quick_compilation._LEAST_EFFORT, "xla_retired_option", True)
    assert quick_compilation.QuicklyCompiled(jax.numpy.negative)(np.int32(3)) == -3
