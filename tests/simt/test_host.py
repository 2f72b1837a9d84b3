"""A launch writes into the caller's own arrays and tensors."""

import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.runtime.kernels.function import KernelFunction
from tests.simt.build import floats, ints, refusal, simt_kernel
from tests.support import BF16, assert_same_bits

SHIFT = "next = x[(t + 1) % 4]\nsimt.syncthreads()\nout[t] = next\nout[t] = out[t] + x[t]"


@pytest.fixture(scope="module")
def shift():
    return simt_kernel(SHIFT, 4, x=ints(4), out=ints(4))


def test_a_row_is_written_in_place_and_nothing_around_it(shift):
    backing = np.full((3, 4), -1, np.int32)
    shift(np.arange(0, 8, 2, dtype=">i4"), backing[1])
    assert backing.tolist() == [[-1] * 4, [2, 6, 10, 6], [-1] * 4]
    assert "byte order" in refusal(shift, np.arange(8, dtype=">i4")[::2], backing[1]).message


def test_one_array_passed_twice_is_one_memory_in_a_launch_but_not_in_a_function(shift):
    x = np.int32([1, 2, 3, 4])
    assert npujax.as_function(shift)(x, x)["out"].tolist() == [3, 5, 7, 5]
    shift(x, x)
    assert x.tolist() == [4, 6, 8, 2]


def test_what_cannot_be_written_is_refused(shift):
    frozen = ints(4)
    frozen.flags.writeable = False
    for out in (frozen, jnp.zeros(4, jnp.int32), np.broadcast_to(ints(1), 4)):
        assert refusal(shift, ints(4), out).code == "usage"


def test_a_repeated_launch_still_checks_its_arguments_and_its_faults():
    arguments = {"x": ints(4), "out": floats(4), "step": np.uint8(0), "gain": np.float32(0)}
    kernel = simt_kernel("out[t] = x[t * step] * gain", 4, **arguments)
    x, out = np.int32([1, 2, 3, 4]), floats(4)
    for gain in (0.1, 1e-40, -0.0, 1e39, 3, 2**24 + 1, np.nan):
        kernel(x, out, 1, gain)
        with np.errstate(over="ignore"):
            assert_same_bits(out, x.astype(np.float32) * np.float32(gain))
    assert refusal(kernel, x, out, 2, 1.0).code == "out-of-bounds"
    assert refusal(kernel, x, out, 256, 1.0).code == refusal(kernel, x, out, 1.0, 1.0).code == "type"
    longer = ints(5)
    assert refusal(kernel, longer[:4], longer[1:].view(np.float32), 1, 1.0).code == "data-race"
    out.flags.writeable = False
    assert refusal(kernel, x, out, 1, 1.0).code == "usage"


def test_a_large_array_may_start_anywhere():
    backing, out = np.arange(2**21 + 3, dtype=np.int32), ints(4)
    kernel = simt_kernel("out[t] = x[t * 349525]", 4, x=ints(2**20), out=out)
    for x in (backing[1 : 2**20 + 1], backing[2 : 2**20 + 2]):
        kernel(x, out)
        np.testing.assert_array_equal(out, x[::349525])
    x = backing[: 2**21 : 2]
    np.testing.assert_array_equal(npujax.as_function(kernel)(x, out)["out"], x[::349525])


def test_a_large_launch_sees_changes_and_writes_nothing_if_it_faults():
    table, rows, cache = ints(2**11, 64), np.int32([5, 0]), ints(2**11, 64)
    kernel = simt_kernel("cache[rows[b], t] += table[rows[b], t]", 64, table=table, rows=rows, cache=cache)
    for value in (1, 2, 4):
        table[...] = value
        kernel[2](table, rows, cache)
    rows[1] = 2**11
    assert refusal(kernel[2], table, rows, cache).code == "out-of-bounds"
    expected = ints(2**11, 64)
    expected[[0, 5]] = 7
    np.testing.assert_array_equal(cache, expected)


def test_a_repeated_launch_still_sees_which_arguments_are_one_memory(shift):
    for _ in range(2):
        x, out = np.int32([1, 2, 3, 4]), ints(4)
        shift(x, out)
        shift(x, x[:])
        assert (out.tolist(), x.tolist()) == ([3, 5, 7, 5], [4, 6, 8, 2])
    assert refusal(shift, np.broadcast_to(x, 4), x).code == "usage"  # a read-only view of the output
    assert x.tolist() == [4, 6, 8, 2]


def test_a_repeated_launch_on_torch_tensors_binds_nothing_and_tells_autograd(shift, monkeypatch):
    torch = pytest.importorskip("torch")
    x, out = torch.tensor([1, 2, 3, 4], dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    shift(x, out)
    monkeypatch.delattr(KernelFunction, "bind")
    weight = torch.ones(4, requires_grad=True)
    x *= 2
    from_input, from_output = (weight * x).sum(), (weight * out).sum()
    shift(x, out)
    assert out.tolist() == [6, 10, 14, 10]
    from_input.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        from_output.backward()


def test_torch_tensors_of_the_types_that_numpy_lacks_or_torch_barely_has():
    torch = pytest.importorskip("torch")
    arrays = {
        "h": np.zeros((2, 2), BF16),
        "u": np.zeros(2, np.uint64),
        "s": np.zeros(2, np.uint32),
        "f": np.zeros(2, bool),
    }
    kernel = simt_kernel("h[0, t] += 2.0\nu[t] = 2**63 + t\ns[t] = s[t] // 2 + 2**31\nf[t] = t", 2, **arrays)
    h = torch.full((2, 2), 2.5, dtype=torch.bfloat16, requires_grad=True)
    u, signed, f = (
        torch.zeros(2, dtype=torch.uint64),
        torch.tensor([-2, 4], dtype=torch.int32),
        torch.ones(2, dtype=torch.bool),
    )
    kernel(h, u, signed, f)
    assert h.tolist() == [[4.5, 4.5], [2.5, 2.5]]
    assert (u.tolist(), signed.tolist(), f.tolist()) == ([2**63, 2**63 + 1], [-1, 2 - 2**31], [False, True])
    assert refusal(kernel, h.float(), u, signed, f).code == "type"
