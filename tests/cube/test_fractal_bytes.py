"""Each way in which a kernel can observe the bytes of a fractal layout."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax.compat.stand_ins import stand_ins
from tests.cube.transfer_kernels import BF16, FP8, kernel_of, name_of, run, small, times, to_nz
from tests.simt.build import floats, refusal

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.int8, np.int64])
def test_the_pitch_in_ub_follows_compact(dtype):
    x = small(12, 64, dtype=dtype)
    width = 32 // x.itemsize
    cases = {(0, 33): 33, (1, 32): 16, (2, 17): 17}
    vector = "plain = tile(Vec, [12, 64], x.dtype)\npl.load(plain, x, [0, 0])\n"
    for compact, rows in cases:
        vector += f"""
raw = tile(Vec, [1, 33 * 64], x.dtype, 8192)
pl.expands(raw, 99)
pl.move(tile(Vec, [{rows}, 64], x.dtype, 8192, [12, 64], pl.NZ, {compact}), plain)
pl.store(out, raw, [{compact}, 0])
"""
    out = run(vector=vector, x=x, out=np.zeros((3, 33 * 64), dtype))["out"]
    row, column = np.indices(x.shape)
    for actual, pitch in zip(out, cases.values(), strict=True):
        expected = np.full_like(actual, 99)
        expected[(column // width * pitch + row) * width + column % width] = x
        assert_array_equal(actual, expected)


@pytest.mark.exhaustive
def test_nz_bytes_written_through_an_nd_tile_give_a_zn_tile_their_transpose():
    a, b = small(32, 16), small(32, 16, seed=1)
    vector = """
        half = pl.get_subblock_idx()
        raw = tile(Vec, [1, 512])
        pl.load(raw, halves, [half, 0])
        pl.insert(a_l1, pl.reinterpret(raw, shape=[32, 16], layout=pl.NZ), [0, 16 * half])
        signal(Pipe.MTE3)
    """
    cube = """
        left, acc = tile(Left, [32, 32]), tile(Acc, [32, 16], F32)
        wait(Pipe.MTE1)
        pl.move(left, a_l1)
        pl.matmul(acc, left, fetch(tile(Right, [32, 16]), b, 4096))
        pl.store(out, acc, [0, 0])
    """
    halves = np.stack([to_nz(a), to_nz(-a[::-1])])
    got = run(
        cube, vector, "a_l1 = tile(Mat, [32, 32], layout=pl.ZN)", halves=halves, b=b, out=floats(32, 16)
    )
    assert_array_equal(got["out"], times(np.vstack([a.T, -a[::-1].T]), b))


def test_aliases_join_and_cut_tiles_by_address():
    a, b, c = small(32, 32), small(32, 32, seed=1), small(48, 64)
    body = """
        fetch(tile(Left, [32, 32]), a, 0)
        fetch(tile(Left, [32, 32], at=2048), b, 2048)
        pl.load(tile(Mat, [48, 64], at=4096), c, [0, 0])
        right = tile(Right, [64, 48])
        pl.move(right, tile(Mat, [64, 48], at=4096, layout=pl.ZN))
        pl.matmul(tile(Acc, [32, 48], F32), tile(Left, [32, 64]), right)
        pl.store(out, tile(Acc, [32, 32], F32, 2048), [0, 0])
    """
    out = run(body, a=a, b=b, c=c, out=floats(32, 32))["out"]
    assert_array_equal(out, times(np.hstack([a, b]), c.T)[:, 16:])


def test_whole_tiles_of_one_type_that_overlap_share_their_strips():
    a, b, c = small(32, 32), small(32, 32, seed=1), small(32, 16)
    body = """
        first = fetch(tile(Left, [32, 32]), a, 0)
        fetch(tile(Left, [32, 32], at=1024), b, 2048)
        acc = tile(Acc, [32, 16], F32)
        pl.matmul(acc, first, fetch(tile(Right, [32, 16]), c, 4096))
        pl.store(out, acc, [0, 0])
    """
    out = run(body, a=a, b=b, c=c, out=floats(32, 16))["out"]
    assert_array_equal(out, times(np.hstack([a[:, :16], b[:, :16]]), c))


def test_a_tail_without_compact_is_misplaced_as_on_the_chip():
    a, b = small(32, 32), small(32, 16)
    body = """
        left, acc = fetch(tile(Left, [32, 32], valid=[16, 32]), a, 0), tile(Acc, [16, 16], F32)
        pl.matmul(acc, left, fetch(tile(Right, [32, 16]), b, 4096))
        pl.store(out, acc, [0, 0])
    """
    out = run(body, a=a, b=b, out=floats(16, 16))["out"]
    assert_array_equal(out, times(np.hstack([a[:16, :16], a[16:, :16]]), b))


NZ_PRODUCT = """
    a_l1, left = tile(Mat, [32, 32]), tile(Left, [32, 32])
    acc = tile(Acc, [32, 16], F32)
    pl.load(a_l1, a, [1, 0, 16])
    pl.move(left, a_l1)
    pl.matmul(acc, left, fetch(tile(Right, [32, 16]), b, 4096))
    pl.store(out, acc, [0, 8])
"""
NZ_TENSORS = {"a": "[2, 20, 40], F16, pl.NZ", "out": "[20, 24], F32, pl.NZ"}


def nz_product(a, b):
    return np.pad(times(a[1, :, 16:], b[:24]), ((0, 0), (8, 0))).astype(np.float32)


@pytest.mark.exhaustive
def test_an_nz_tensor_is_padded_to_fractals_in_its_storage():
    a, b = small(2, 20, 40), small(32, 16)
    kernel = kernel_of(NZ_PRODUCT, annotations=NZ_TENSORS, a=a, b=b, out=floats(20, 24))
    storage = floats(32 * 24)
    kernel[None, 1](to_nz(a)[: a.size].reshape(a.shape), b, storage[: 20 * 24].reshape(20, 24))
    assert_array_equal(storage, to_nz(nz_product(a, b)))
    assert "padded to fractals" in refusal(kernel[None, 1], a, b, floats(20, 24)).message


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "result"), [(BF16, BF16), (np.float32, np.float16), (FP8, np.float32), (np.int8, np.int32)]
)
def test_nz_tensors_of_each_type_are_loaded_as_they_lie_or_transposed(dtype, result):
    a, b, out = small(48, 96, dtype=dtype), small(48, 64, dtype=dtype), np.zeros((32, 48), result)
    body = """
        a_l1, b_l1 = tile(Mat, [32, 64], a.dtype), tile(Mat, [64, 32], a.dtype, 8192, layout=pl.ZN)
        left, right = tile(Left, [32, 64], a.dtype), tile(Right, [64, 32], a.dtype)
        acc = tile(Acc, [32, 32], I32 if a.dtype == I8 else F32)
        pl.load(a_l1, a, [16, 32])
        pl.load(b_l1, b, [16, 0], order=[1, 0])
        pl.move(left, a_l1)
        pl.move(right, b_l1)
        pl.matmul(acc, left, right)
        pl.store(out, acc, [0, 16])
    """
    arrays = {"a": a, "b": b, "out": out}
    annotations = {name: f"{list(x.shape)}, {name_of(x.dtype)}, pl.NZ" for name, x in arrays.items()}
    stored = {name: to_nz(x).reshape(x.shape) for name, x in arrays.items()}
    expected = np.pad(times(a[16:, 32:], b[16:].T), ((0, 0), (16, 0))).astype(result)
    assert_array_equal(run(body, annotations=annotations, **stored)["out"].ravel(), to_nz(expected))


@pytest.mark.exhaustive
def test_npu_format_cast_keeps_values_and_shows_kernels_fractals():
    torch = pytest.importorskip("torch")
    a, b = small(2, 20, 40), small(32, 16)
    kernel = kernel_of(NZ_PRODUCT, annotations=NZ_TENSORS, a=a, b=b, out=floats(20, 24))
    with stand_ins():
        import torch_npu

        a_nz = torch_npu.npu_format_cast(torch.from_numpy(a).npu(), 29)
        first = torch_npu.npu_format_cast(torch.ones(20, 24, device="npu"), torch_npu.Format.FRACTAL_NZ)
        first[:, :8].zero_()
        for out in (
            first,
            torch.zeros_like(first),
            torch_npu.npu_format_cast_(torch.zeros(20, 24).npu(), 29),
        ):
            kernel[None, 1](a_nz.clone(), torch.from_numpy(b).npu(), out)
            plain = torch_npu.npu_format_cast(out, 2)
            assert [torch_npu.get_npu_format(each) for each in (out, plain, out + 1)] == [29, 2, 2]
            assert out.is_npu and plain.is_npu
            assert_array_equal(out.cpu().numpy(), nz_product(a, b))
            assert torch.equal(plain, out)
        assert_array_equal(a_nz.cpu().numpy(), a)
        assert refusal(torch_npu.npu_format_cast, first, 4).code == "unsupported"


@pytest.mark.exhaustive
def test_nz_tiles_in_ub_take_elementwise_operations_and_go_to_nz_tensors():
    x = small(32, 32, dtype=np.float32)
    vector = """
        cut = tile(Vec, [32, 16], F32, 0, None, pl.NZ)
        padded = tile(Vec, [32, 16], F32, 4096, None, pl.NZ, pad=1)
        pl.load(cut, x, [0, 8])
        pl.mul(cut, cut, cut)
        pl.set_validshape(cut, [20, 11])
        pl.fillpad(padded, cut)
        pl.store(out, padded, [0, 16])
    """
    annotations = dict.fromkeys(["x", "out"], "[32, 32], F32, pl.NZ")
    out = run(vector=vector, annotations=annotations, x=to_nz(x).reshape(32, 32), out=floats(32, 32))["out"]
    assert_array_equal(out.ravel(), to_nz(np.pad(x[:20, 8:19] ** 2, ((0, 12), (16, 5)))))


@pytest.mark.exhaustive
def test_gradients_and_float64_pass_through_fractals():
    a, b = small(20, 24, dtype=np.float32), small(24, 30, dtype=np.float32)
    weights = small(20, 30, dtype=np.float32)
    body = "pl.store(out, product(a, b, 32, 32, 32, F32, (20, 24, 30)), [0, 0])"
    kernel = kernel_of(body, a=a, b=b, out=weights)
    function = npujax.as_function(kernel)
    gradients = jax.grad(lambda a, b: (function(a, b, weights)["out"] * weights).sum(), (0, 1))(a, b)
    assert_array_equal(gradients[0], weights @ b.T)
    assert_array_equal(gradients[1], a.T @ weights)
    fine = a.astype(np.float64) + 2.0**-40
    assert_array_equal(npujax.as_function(kernel, mode="float64")(fine, b, weights)["out"], fine @ b)
