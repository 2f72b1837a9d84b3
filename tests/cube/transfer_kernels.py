"""Makes kernels that move data through the Cube's memories, from the text of their sections."""

import textwrap

import ml_dtypes
import numpy as np

import npujax
import npujax.language as pl
from tests.simt.build import cell

BF16 = ml_dtypes.bfloat16
FP8 = ml_dtypes.float8_e4m3fn
_NAMES = {
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float8_e4m3fn": "FP8",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
}

# Each memory has one mutex, so Auto Mutex orders all that a core does, however its tiles overlap.
_HEAD = """
F16, BF16, F32, FP8 = pl.DT_FP16, pl.DT_BF16, pl.DT_FP32, pl.DT_FP8E4M3FN
I8, U8, I32, I64, FP4, E8M0 = pl.DT_INT8, pl.DT_UINT8, pl.DT_INT32, pl.DT_INT64, pl.DT_FP4E2M1, pl.DT_FP8E8M0
_, Vec, Mat, Left, Right, Acc, Bias, Scaling, ScaleLeft, ScaleRight = pl.MemorySpace
MUTEX = {space: number for number, space in enumerate(pl.MemorySpace)}
Mode, Pipe = pl.AccToVecMode, pl.PipeType

def tile(space, shape, dtype=F16, at=0, valid=None, layout=None, compact=None, pad=None):
    kind = pl.TileType(shape, dtype, space, layout=layout, compact=compact, pad=pad)
    made = pl.make_tile_group(type=kind, addrs=at, mutex_ids=[MUTEX[space]]).current()
    if valid is not None:
        pl.set_validshape(made, valid)
    return made

def signal(pipe):
    pl.system.set_cross_core(pipe=pipe, event_id=0)

def wait(pipe):
    pl.system.wait_cross_core(pipe=pipe, event_id=0)

def fetch(operand, tensor, at, valid=None):
    staged = tile(Mat, operand.shape, operand.dtype, at, valid)
    pl.load(staged, tensor, [0, 0])
    pl.move(operand, staged)
    return operand

def product(a, b, m, k, n, dtype=F16, valid=None):
    rows, depth, columns = (m, k, n) if valid is None else valid
    left = tile(Left, [m, k], dtype, 0, [rows, depth], compact=1)
    right = tile(Right, [k, n], dtype, 0, [depth, columns], compact=1)
    acc = tile(Acc, [m, n], I32 if dtype == I8 else F32, 0, [rows, columns], compact=1)
    pl.matmul(acc, fetch(left, a, 0x40000, [rows, depth]), fetch(right, b, 0x60000, [depth, columns]))
    return acc
"""


def name_of(dtype):
    return _NAMES[np.dtype(dtype).name]


def _section(kind, body):
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return f"    with pl.section_{kind}():\n{lines}\n" if body else ""


def kernel_of(cube="", vector="", shared="", annotations=None, **arrays):
    """`annotations` has the subscripts of each tensor that is not annotated like its array."""
    given = {name: f"{list(x.shape)}, {name_of(x.dtype)}" for name, x in arrays.items() if x.ndim}
    types = {name: f"pl.Tensor[{text}]" for name, text in (given | (annotations or {})).items()}
    parameters = ", ".join(f"{name}: {types.get(name, 'I32')}" for name in arrays)
    outside = textwrap.indent(textwrap.dedent(shared).strip("\n"), " " * 4)
    sections = _section("cube", cube) + _section("vector", vector)
    return cell(f"{_HEAD}\n@pl.jit\ndef kernel({parameters}):\n{outside}\n{sections}", pl=pl)["kernel"]


def run(cube="", vector="", shared="", annotations=None, **arrays):
    """The tensors that the kernel writes."""
    kernel = kernel_of(cube, vector, shared, annotations, **arrays)
    return {name: np.asarray(x) for name, x in npujax.as_function(kernel)(**arrays).items()}


def small(*shape, dtype=np.float16, seed=0):
    """Integers whose products and sums are exact in every type."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def times(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def to_nz(x):
    """The elements of `[..., M, N]` in the order `[..., N / C0, M / 16, 16, C0]`, with zeros as padding."""
    width = 32 // x.itemsize
    *batch, rows, columns = x.shape
    padded = np.pad(x, [(0, 0)] * len(batch) + [(0, -rows % 16), (0, -columns % width)])
    return np.moveaxis(padded.reshape(*batch, -1, 16, padded.shape[-1] // width, width), -2, -4).ravel()
