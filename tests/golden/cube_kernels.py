"""Small kernels that reach what the examples do not: each way out of Acc, a workspace, and coded types."""

import npujax.language as pl
from npujax.language import Vf as vf

M, K, N, TILE_K = 32, 150, 64, 64
SCALE = 0.1
Space = pl.MemorySpace
RELU = pl.ReluPreMode.NormalRelu


def tile(memory, shape, dtype, address, mutex_id, layout=None):
    kind = pl.TileType(shape, dtype, memory, layout=layout, compact=None if memory == Space.Vec else 1)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex_id]).current()


def fetch(target, staged, tensor, offsets, shape):
    pl.set_validshape(staged, shape)
    pl.set_validshape(target, shape)
    pl.load(staged, tensor, offsets)
    pl.move(target, staged)


def multiplied(a, b, bias):
    """Return an Acc tile that holds `bias + a @ b`."""
    a_l1 = tile(Space.Mat, [M, TILE_K], a.dtype, 0x0000, 0)
    b_l1 = tile(Space.Mat, [TILE_K, N], b.dtype, 0x4000, 1)
    bias_l1 = tile(Space.Mat, [1, N], pl.DT_FP32, 0x8000, 2)
    left = tile(Space.Left, [M, TILE_K], a.dtype, 0, 3)
    right = tile(Space.Right, [TILE_K, N], b.dtype, 0, 4)
    start = tile(Space.Bias, [1, N], pl.DT_FP32, 0, 5)
    acc = tile(Space.Acc, [M, N], pl.DT_FP32, 0, 6)
    fetch(start, bias_l1, bias, [0, 0], [1, N])
    for k in pl.range(0, K, TILE_K):
        depth = pl.min(TILE_K, K - k)
        fetch(left, a_l1, a, [0, k], [M, depth])
        fetch(right, b_l1, b, [k, 0], [depth, N])
        if k == 0:
            pl.matmul(acc, left, right, start)
        else:
            pl.matmul_acc(acc, acc, left, right)
    return acc


def linear(stores_codes=True):
    """Return a kernel that stores `bias + a @ b` in every way. A cast to HF8 has no derivative."""

    @pl.jit
    def kernel(
        a: pl.Tensor[[M, K], pl.DT_FP16],
        b: pl.Tensor[[K, N], pl.DT_FP16],
        bias: pl.Tensor[[1, N], pl.DT_FP32],
        plain: pl.Tensor[[M, N], pl.DT_FP32],
        halves: pl.Tensor[[M, N], pl.DT_FP16],
        quantised: pl.Tensor[[M, N], pl.DT_INT8],
        coded: pl.Tensor[[M, N], pl.DT_HF8],
        added: pl.Tensor[[M, N], pl.DT_FP32],
        strips: pl.Tensor[[M, N], pl.DT_FP16, pl.NZ],
    ):
        with pl.section_cube():
            acc = multiplied(a, b, bias)
            pl.store(added, acc, [0, 0], atomic=pl.AtomicType.AtomicAdd)
            if pl.get_block_idx() == 0:
                pl.store(plain, acc, [0, 0])
                pl.store(halves, acc, [0, 0], relu_pre_mode=RELU, scale=SCALE)
                pl.store(quantised, acc, [0, 0], scale=SCALE)
                pl.store(strips, acc, [0, 0])
                if stores_codes:
                    pl.store(coded, acc, [0, 0], scale=SCALE)

    return kernel


@pl.vector_function
def exponentiate(source, target):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(M // 2):
        powers = vf.exp(vf.muls(vf.load_align(source, row * N), 1 / 64, every), every)
        vf.store_align(
            target, vf.astype(powers, every, dtype=pl.DT_FP16), every, row * N, dist=pl.StoreDist.PACK
        )


def through_a_workspace(a, b, bias, workspace, out, target_address):
    with pl.section_cube():
        pl.store(workspace, multiplied(a, b, bias), [0, 0])
        pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=0)
    with pl.section_vector():
        source = tile(Space.Vec, [M // 2, N], pl.DT_FP32, 0, 0)
        target = tile(Space.Vec, [M // 2, N], pl.DT_FP16, target_address, 0)
        row = pl.get_subblock_idx() * (M // 2)
        pl.system.wait_cross_core(pipe=pl.PipeType.MTE2, event_id=0)
        pl.load(source, workspace, [row, 0])
        exponentiate(source, target)
        pl.store(out, target, [row, 0])


def exponential(target_address):
    """Return a kernel for `exp((bias + a @ b) / 64)`. At address 0, the result overwrites its source."""

    @pl.jit
    def kernel(
        a: pl.Tensor[[M, K], pl.DT_FP16],
        b: pl.Tensor[[K, N], pl.DT_FP16],
        bias: pl.Tensor[[1, N], pl.DT_FP32],
        workspace: pl.Tensor[[M, N], pl.DT_FP32],
        out: pl.Tensor[[M, N], pl.DT_FP16],
    ):
        through_a_workspace(a, b, bias, workspace, out, target_address)

    return kernel


@pl.vector_function
def recode(x, scales, target, nibbles):
    every = vf.create_mask(dtype=pl.DT_UINT8)
    numbers = vf.astype(vf.load_align(x, 0, dist=pl.LoadDist.UNPK4), every, dtype=pl.DT_BF16)
    factors = vf.astype(vf.load_align(scales, 0, dist=pl.LoadDist.UNPK_B8), every, dtype=pl.DT_BF16)
    products = vf.mul(numbers, factors, every)
    vf.store_align(target, vf.astype(products, every, dtype=pl.DT_FP4E2M1), every, dist=pl.StoreDist.PACK4)
    roots = vf.sqrt(
        vf.astype(vf.load_align(nibbles, 0, dist=pl.LoadDist.UNPK4), every, dtype=pl.DT_FP16), every
    )
    vf.store_align(nibbles, vf.astype(roots, every, dtype=pl.DT_INT4), every, dist=pl.StoreDist.PACK4)


@pl.jit
def coded(
    x: pl.Tensor[[1, 128], pl.DT_FP4E1M2],
    scales: pl.Tensor[[1, 128], pl.DT_FP8E8M0],
    whole: pl.Tensor[[1, 128], pl.DT_INT4],
    scaled: pl.Tensor[[1, 128], pl.DT_FP4E2M1],
    roots: pl.Tensor[[1, 128], pl.DT_INT4],
):
    x_tile = tile(Space.Vec, [1, 128], x.dtype, 0x000, 0)
    scales_tile = tile(Space.Vec, [1, 128], scales.dtype, 0x100, 1)
    target = tile(Space.Vec, [1, 128], scaled.dtype, 0x200, 2)
    nibbles = tile(Space.Vec, [1, 128], whole.dtype, 0x300, 3)
    with pl.section_vector():
        pl.load(x_tile, x, [0, 0])
        pl.load(scales_tile, scales, [0, 0])
        pl.load(nibbles, whole, [0, 0])
        recode(x_tile, scales_tile, target, nibbles)
        pl.store(scaled, target, [0, 0])
        pl.store(roots, nibbles, [0, 0])
