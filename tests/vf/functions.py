"""Makes a kernel around the body of a register function, and models UB as bytes."""

import textwrap

import numpy as np

import npujax
from tests.simt.build import cell, dt

_KERNEL = """
L, S, BLOCKS = pl.LoadDist, pl.StoreDist, pl.DataCopyMode.DATA_BLOCK_COPY
U8, U16, U32, F16, BF16, F32 = pl.DT_UINT8, pl.DT_UINT16, pl.DT_UINT32, pl.DT_FP16, pl.DT_BF16, pl.DT_FP32
{before}

@pl.vector_function
def body({names}):
    every = vf.create_mask(dtype=U8)
{body}

@pl.jit
def kernel({parameters}):
    with pl.section_vector():
{section}
"""


def _indented(text, depth):
    return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * depth)


def kernel_of(body, before="", call=None, **arrays):
    """A kernel with a tile for each matrix, one after another in UB. Those named `out...` are stored back."""
    parameters = []
    loads = []
    stores = []
    address = 0
    for number, (name, x) in enumerate(arrays.items()):
        if not x.ndim:
            parameters.append(f"{name}: {dt(x.dtype)}")
            continue
        parameters.append(f"{name}_: pl.Tensor[{list(x.shape)}, {dt(x.dtype)}]")
        kind = f"pl.TileType({list(x.shape)}, {dt(x.dtype)})"
        loads.append(f"{name} = pl.make_tile_group(type={kind}, addrs={address}, mutex_ids=[{number}])[0]")
        loads.append(f"pl.load({name}, {name}_, [0, 0])")
        if name.startswith("out"):
            stores.append(f"pl.store({name}_, {name}, [0, 0])")
        address += x.nbytes
    names = ", ".join(arrays)
    section = "\n".join([*loads, _indented(call or f"body({names})", 0), *stores])
    text = _KERNEL.format(
        before=_indented(before, 0),
        names=names,
        body=_indented(body, 1),
        parameters=", ".join(parameters),
        section=_indented(section, 2),
    )
    return cell(text)["kernel"]


def run(body, before="", call=None, **arrays):
    """The tiles named `out...` after the call. Only the array is returned if there is one."""
    results = npujax.as_function(kernel_of(body, before, call, **arrays))(*arrays.values())
    outputs = [np.asarray(results[f"{name}_"]) for name in arrays if name.startswith("out")]
    return outputs[0] if len(outputs) == 1 else outputs


def numbers(dtype, rows, row_bytes=256, seed=0):
    """Distinct-looking finite elements, with all of their bytes in use."""
    dtype = np.dtype(dtype)
    generator = np.random.default_rng(seed)
    if dtype.kind in "iu":
        return generator.integers(0, 256, (rows, row_bytes), np.uint8).view(dtype)
    return generator.standard_normal((rows, row_bytes // dtype.itemsize)).astype(dtype)


def bytes_of(array):
    return np.ascontiguousarray(array).view(np.uint8).ravel()


def lanes_of(data, width):
    """Bytes as a matrix with a row for each lane."""
    return data.reshape(-1, width)
