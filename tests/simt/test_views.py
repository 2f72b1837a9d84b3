"""A launch is given the address of each argument's first element, and the storage behind it."""

import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, ints, outer_kernel, refusal, simt_kernel
from tests.support import BF16

pytestmark = pytest.mark.filterwarnings("error::npujax.KernelWarning")

Words, Size = pl.Ptr[pl.DT_INT32], pl.DT_INT64
TILE = "tile = pl.make_tile(pl.TileType([4, 8], pl.DT_INT32), addr=0)\n"
COPY = TILE + "pl.load(tile, x, [0, 0])\npl.system.bar_all()\npl.store(out, tile, [0, 0])"


@pl.jit
def copy_by_strides(x: Words, out: Words, rows: Size, columns: Size, a: Size, b: Size, c: Size, d: Size):
    with pl.section_vector():
        for i in pl.range(rows):
            for j in pl.range(columns):
                source = pl.make_tensor(pl.addptr(x, i * a + j * b), [1])
                target = pl.make_tensor(pl.addptr(out, i * c + j * d), [1])
                target[0] = source[0]


@pl.jit
def copy_rows(x: Words, out: Words, x_pitch: Size, out_pitch: Size):
    tile = pl.make_tile(pl.TileType([4, 8], pl.DT_INT32), addr=0)
    with pl.section_vector():
        pl.load(tile, pl.make_tensor(x, [4, 8], [x_pitch, 1]), [0, 0])
        pl.system.bar_all()
        pl.store(pl.make_tensor(out, [4, 8], [out_pitch, 1]), tile, [0, 0])


def counted(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def steps(array):
    return [stride // array.itemsize for stride in array.strides]


def random_view(rng, shape):
    """Return a function that takes such a view of any 12 x 12 array."""
    is_transposed = rng.random() < 0.5
    slices = []
    for size in shape[::-1] if is_transposed else shape:
        step = rng.choice([1, 2, 3, -1, -2])
        span = (size - 1) * abs(step) + 1
        low = rng.integers(0, 13 - span)
        slices.append((slice(low, low + span), slice(None, None, step)))
    spans, strides = zip(*slices, strict=True)
    return lambda array: array[spans][strides].T if is_transposed else array[spans][strides]


@pytest.mark.parametrize("seed", range(6))
def test_a_kernel_with_its_own_strides_copies_any_view_to_any_other(seed):
    rng = np.random.default_rng(seed)
    read, written = random_view(rng, (3, 4)), random_view(rng, (3, 4))
    source, target = counted(12, 12), -counted(12, 12)
    expected = target.copy()
    written(expected)[...] = read(source)
    x, out = read(source), written(target)
    copy_by_strides(x, out, 3, 4, *steps(x), *steps(out))
    np.testing.assert_array_equal(target, expected)


def test_torch_slices_expansions_and_interleaved_halves():
    torch = pytest.importorskip("torch")
    whole = torch.arange(5 * 24, dtype=torch.int32).reshape(5, 24)
    expected = whole.clone()
    expected[:4, 16:] = expected[1:, :8]
    assert npujax.check(copy_rows, whole[1:, :8], whole[:4, 16:], 24, 24) == []
    copy_rows(whole[1:, :8], whole[:4, 16:], 24, 24)
    assert torch.equal(whole, expected)
    out = torch.zeros(4, 8, dtype=torch.int32)
    copy_rows(whole[2, 8:16].expand(4, 8), out, 0, 8)
    assert out.tolist() == [list(range(56, 64))] * 4


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_pointer_to_one_row_reaches_its_storage_and_no_further(library):
    x, out = counted(5, 8), ints(6, 8)
    convert = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray
    assert npujax.check(copy_rows, convert(x)[1], convert(out)[2], 8, 8) == []
    copy_rows(convert(x)[1], convert(out)[2], 8, 8)
    np.testing.assert_array_equal(out, np.vstack([ints(2, 8), x[1:]]))
    assert refusal(copy_rows, convert(x)[2], convert(out)[0], 8, 8).code == "out-of-bounds"
    assert not out[:2].any()


def test_a_repeated_launch_still_sees_strides_and_storage():
    x, out = counted(8, 16), ints(4, 8)
    for _ in range(2):
        copy_rows(counted(4, 8), out, 8, 8)
    copy_rows(x[:4, :8], out, 16, 8)
    np.testing.assert_array_equal(out, x[:4, :8])
    copy_rows(x.reshape(16, 8)[1:5], out, 16, 8)
    np.testing.assert_array_equal(out, x[:4, 8:])


VIEWS = {
    "columns": lambda: counted(4, 24)[:, 8:16],
    "transposed": lambda: counted(8, 4).T,
    "backwards": lambda: counted(4, 8)[::-1],
    "broadcast": lambda: np.lib.stride_tricks.as_strided(counted(8), (4, 8), (0, 4)),
}


@pytest.fixture(scope="module")
def dense_copy():
    return outer_kernel(COPY, x=ints(4, 8), out=ints(4, 8))


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.sampled(1)
def test_a_view_that_is_indexed_as_if_dense_is_refused_but_a_function_takes_its_values(dense_copy, kind):
    view, plain = VIEWS[kind](), ints(4, 8)
    for arguments, name in (((view, plain), "x"), ((plain, view), "out")):
        found = refusal(dense_copy, *arguments)
        assert found.message.startswith(f"{name} has shape [4, 8]") and ".contiguous()" in found.message
    assert npujax.check(dense_copy, plain, view) == [found]
    np.testing.assert_array_equal(view, VIEWS[kind]())
    np.testing.assert_array_equal(npujax.as_function(dense_copy)(view, plain)["out"], view)
    assert ".contiguous()" in str(refusal(copy_rows, view, plain, 8, 8))


@pytest.mark.parametrize(
    "body",
    [
        "out[0, 0] = x[1, 0]",
        "out[0, 0] = pl.getval(x, 9)",
        "pl.init_output(x, size=32)",
        "out[0, 0] = pl.make_tensor(x, [32])[9]",
        "entry[1](x, out)",
        "entry[1](pl.make_tensor(x, [4, 8], [24, 1]), out)",
    ],
)
def test_every_kind_of_dense_access_is_refused(body):
    entry = '@pl.vector_function(mode="simt", max_threads=1)\ndef entry(x, out):\n    out[0, 0] = x[1, 0]'
    kernel = outer_kernel(body, entry, x=ints(4, 8), out=ints(4, 8))
    assert ".contiguous()" in npujax.check(kernel, VIEWS["columns"](), ints(4, 8))[-1].message


@pl.jit
def copy_row_by_row(x: Words, out: Words, x_pitch: Size, out_pitch: Size):
    tile = pl.make_tile(pl.TileType([1, 8], pl.DT_INT32), addr=0)
    row = pl.get_block_idx()
    with pl.section_vector():
        pl.load(tile, pl.make_tensor(pl.addptr(x, row * x_pitch), [1, 8]), [0, 0])
        pl.system.bar_all()
        pl.store(pl.make_tensor(pl.addptr(out, row * out_pitch), [1, 8]), tile, [0, 0])


def test_a_view_that_is_walked_as_if_dense_a_row_at_a_time_is_refused():
    whole, plain = counted(4, 24), ints(4, 8)
    view, kernel = whole[:, 8:16], copy_row_by_row[4]
    for arguments, name in (((view, plain), "x"), ((plain, view), "out")):
        found = refusal(kernel, *arguments, 8, 8)
        assert found.message.startswith(f"{name} has shape [4, 8]") and ".contiguous()" in found.message
    np.testing.assert_array_equal(whole, counted(4, 24))
    kernel(view, plain, 24, 8)
    np.testing.assert_array_equal(plain, view)
    kernel(view, whole[:, 16:], 24, 24)
    np.testing.assert_array_equal(whole[:, 16:], plain)


WHOLE_PITCH = {
    "threads": "entry[8](pl.make_tensor(x, [4, 24]), out, first)",
    "a load": TILE + "pl.load(tile, pl.make_tensor(x, [4, 24]), [0, first])\npl.system.bar_all()\n"
    "pl.store(out, tile, [0, 0])",
    "a flat tensor": "flat = pl.make_tensor(x, [96])\n"
    "for k in pl.range(32):\n    out[k // 8, k % 8] = flat[k // 8 * 24 + k % 8 + first]",
}


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("kind", WHOLE_PITCH)
@pytest.mark.sampled(2)
def test_rows_of_the_whole_pitch_may_end_past_the_storage_but_no_access_may(kind, is_dense, request):
    programs = request.getfixturevalue("programs") if is_dense else None
    entry = """
    @pl.vector_function(mode="simt", max_threads=8)
    def entry(x, out, first):
        t = simt.thread_idx().x
        for row in pl.range(4):
            out[row, t] = x[row, first + t]
    """
    kernel = outer_kernel(WHOLE_PITCH[kind], entry, x=ints(4, 8), out=ints(4, 8), first=np.int64(0))
    whole, out = counted(4, 24), ints(4, 8)
    kernel(whole[:, 8:16], out, 0)
    np.testing.assert_array_equal(out, whole[:, 8:16])
    assert not is_dense or programs[0] is not None
    kernel(whole[:, 8:16], out, 8)
    np.testing.assert_array_equal(out, whole[:, 16:])
    assert refusal(kernel, whole[:, 8:16], out, 9).code == "out-of-bounds"


def test_a_tensor_parameter_may_take_the_strides_of_its_view():
    body = "if pitch != 8:\n    pl.set_stride(x, [pitch, 1])\n" + COPY
    kernel = outer_kernel(body, x=ints(4, 8), out=ints(4, 8), pitch=np.int64(0))
    view, out = VIEWS["columns"](), ints(4, 8)
    kernel(view, out, 24)
    np.testing.assert_array_equal(out, view)
    assert refusal(kernel, view, out, 8).code == "shape"


def test_a_matrix_beside_its_own_transpose():
    body = "out[0] = x[0, 1]\nout[1] = pl.make_tensor(turned, [3, 3], [1, 3])[0, 1]"
    kernel = outer_kernel(body, x=ints(3, 3), turned=ints(3, 3), out=ints(2))
    x, out = counted(3, 3), ints(2)
    kernel(x, x.T, out)
    assert out.tolist() == [x[0, 1], x.T[0, 1]]


def test_unit_axes_may_have_any_stride():
    kernel = outer_kernel("out[0, 2] = x[0, 1]", x=ints(1, 3), out=ints(1, 3))
    target = ints(4, 3)
    kernel(counted(3, 1).T, target[1::5])
    assert target.tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]


def test_unwritten_elements_are_those_of_the_view_and_not_its_gaps():
    kernel = outer_kernel("pl.set_stride(out, [24, 1])\n" + COPY, x=ints(4, 8), out=ints(5, 8))
    (found,) = npujax.check(kernel, counted(4, 8), ints(5, 24)[:, 8:16])
    assert (found.code, found.index) == ("unwritten-output", (4, 0))
    assert "8 of the 40 elements of out" in found.message


def test_views_that_overlap_in_part_are_one_memory():
    body = "for i in pl.range(4):\n    out[i] = x[i] * 2"
    storage = np.int32([1, 0, 0, 0, 0, 7])
    outer_kernel(body, x=ints(4), out=ints(4))(storage[:4], storage[1:5])
    assert storage.tolist() == [1, 2, 4, 8, 16, 7]
    racy = simt_kernel("out[t] = x[t]", 4, x=ints(4), out=ints(4))
    assert refusal(racy, storage[:4], storage[1:5]).code == "data-race"


def test_views_of_two_types_share_their_bytes():
    body = "for i in pl.range(3):\n    low[i] = i + 1\nwords[1] = words[0]"
    storage = np.full(13, 9, np.uint8)
    kernel = outer_kernel(body, low=np.zeros(3, np.uint8), words=ints(2))
    kernel(storage[3:6], storage[4:12].view(np.int32))
    assert storage.tolist() == [9, 9, 9, 1, 2, 3, 9, 9, 2, 3, 9, 9, 9]


@pytest.mark.parametrize(("dtype", "name"), [(BF16, "BF16"), (np.float32, "FP32"), (np.bool_, "BOOL")])
def test_the_gaps_of_an_output_keep_their_bits(dtype, name):
    text = f"""
    @pl.jit
    def kernel(out: pl.Ptr[pl.DT_{name}]):
        column = pl.make_tensor(out, [512], [2])
        for i in pl.range(512):
            column[i] = 1
    """
    storage = np.random.default_rng(0).integers(0, 256, 1024 * np.dtype(dtype).itemsize, np.uint8)
    expected = storage.copy()
    expected.view(dtype)[::2] = 1
    cell(text)["kernel"](storage.view(dtype)[::2])
    np.testing.assert_array_equal(storage, expected)


def test_a_dense_program_sees_the_same_memory(programs):
    kernel = outer_kernel(COPY, x=ints(4, 8), out=ints(4, 8))
    assert refusal(kernel, VIEWS["backwards"](), ints(4, 8)).code == "shape"
    whole = counted(4, 32)
    expected = whole.copy()
    expected[:, 24:] = expected[:, 8:16]
    copy_rows[1](whole[:, 8:16], whole[:, 24:], 32, 32)
    np.testing.assert_array_equal(whole, expected)
    assert programs[-1] is not None


def test_autograd_learns_of_a_write():
    torch = pytest.importorskip("torch")
    kernel = outer_kernel("out[0] = x[0]", x=np.zeros(1, np.float32), out=np.zeros(1, np.float32))
    weight, x, out = torch.ones(1, requires_grad=True), torch.ones(1), torch.ones(2)
    from_input, from_output = (weight * x).sum(), (weight * out).sum()
    kernel(x, out[1:])
    from_input.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        from_output.backward()
    with torch.inference_mode():
        fresh = torch.zeros(1)
        kernel(x, fresh)
    assert fresh.item() == 1
