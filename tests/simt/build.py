"""Makes kernels from source text, as a notebook would."""

import itertools
import linecache
import os
import textwrap

import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.simt.dense import compaction, moves, schedule

_cells = itertools.count()
_PREFIXES = {"bfloat": "BF", "float": "FP", "uint": "UINT", "int": "INT", "bool": "BOOL"}


def dt(dtype):
    """The spelling of a NumPy type in a kernel."""
    name = np.dtype(dtype).name
    kind = name.rstrip("0123456789")
    return f"pl.DT_{_PREFIXES[kind]}{name.removeprefix(kind)}"


def some_of(cases, *usual):
    """Each type is a compilation of its own, so only the usual ones run unless NPUJAX_EVERY_TYPE is set."""
    assert all(case in list(cases) for case in usual)
    return list(cases if os.environ.get("NPUJAX_EVERY_TYPE") else usual)


def cell(text, **names):
    file, text = f"<cell {next(_cells)}>", textwrap.dedent(text)
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"pl": pl, "simt": pl.simt, **names}
    exec(compile(text, file, "exec"), namespace)
    return namespace


def _block(text, depth):
    return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * depth)


def _annotated(arrays):
    return ", ".join(
        f"{name}: pl.Tensor[{list(x.shape)}, {dt(x.dtype)}]" if x.ndim else f"{name}: {dt(x.dtype)}"
        for name, x in arrays.items()
    )


def outer_kernel(body, before="", **arrays):
    """A kernel whose vector section is `body`, with a parameter like each array."""
    head = f"@pl.jit\ndef kernel({_annotated(arrays)}):\n    with pl.section_vector():"
    return cell(f"{_block(before, 0)}\n{head}\n{_block(body, 2)}\n")["kernel"]


def simt_kernel(body, threads=1, before="", ub=None, **arrays):
    """A kernel that launches `body`. There `t` is the thread, `b` the block, and `i` counts through both."""
    names = ", ".join([*arrays, *["ub"] * bool(ub)])
    entry = f"""
@pl.vector_function(mode="simt", max_threads=2048)
def entry({names}):
    t, b = simt.linear_thread_idx() + 0, simt.block_idx().x + 0
    i = b * {np.prod(threads)} + t
{_block(body, 1)}
"""
    tile = f"ub = pl.make_tile(pl.TileType([1, {ub[0]}], {dt(ub[1])}), addr=0)\n" if ub else ""
    return outer_kernel(f"{tile}entry[{threads}]({names})", _block(before, 0) + entry, **arrays)


def run(body, threads=1, blocks=1, before="", ub=None, options=None, **arrays):
    """The tensors that `body` writes, as NumPy arrays."""
    kernel = simt_kernel(body, threads, before, ub, **arrays)
    results = npujax.as_function(kernel, blocks, **(options or {}))(**arrays)
    return {name: np.asarray(result) for name, result in results.items()}


TILE = """
    def tile(number, dtype, shape, valid=None, layout=None, pad=None):
        made = pl.make_tile(pl.TileType(shape, dtype, layout=layout, pad=pad), addr=24576 * number)
        if valid is not None:
            pl.set_validshape(made, valid)
        return made

    F32, F16, I32 = pl.DT_FP32, pl.DT_FP16, pl.DT_INT32
"""


def tile_function(body, blocks=1, options=None, **arrays):
    """The pure function of a vector section, in which `b` is the block and `tile` makes a tile."""
    kernel = outer_kernel(f"b = pl.get_block_idx()\n{_block(body, 0)}", TILE, **arrays)
    return npujax.as_function(kernel, blocks, **(options or {}))


def run_on_tiles(body, blocks=1, options=None, **arrays):
    """The tensors that such a section writes, as NumPy arrays."""
    results = tile_function(body, blocks, options, **arrays)(**arrays)
    return {name: np.asarray(result) for name, result in results.items()}


def refusal(function, *arguments, **keywords):
    """The one diagnostic with which a call fails."""
    with pytest.raises(npujax.Error) as caught:
        function(*arguments, **keywords)
    (found,) = caught.value.diagnostics
    return found


def ints(*shape):
    return np.zeros(shape, np.int32)


def floats(*shape):
    return np.zeros(shape, np.float32)


def shrink_cache(monkeypatch, lanes):
    """Make the dense engine run in chunks of about so many lanes, wherever it has temporaries."""
    monkeypatch.setattr(schedule, "WHOLE_BYTES", 4 * lanes)
    monkeypatch.setattr(schedule, "CHUNK_BYTES", 4 * lanes)
    monkeypatch.setattr(schedule, "DIVERGENT_LANES", lanes)
    monkeypatch.setattr(schedule, "IN_TURN_LANES", lanes)
    monkeypatch.setattr(schedule, "RETRIED_WORK", lanes // 2)
    monkeypatch.setattr(compaction, "FEWEST_LANES", lanes // 2)
    monkeypatch.setattr(compaction, "SHRINKS_BY", 4 if lanes < 1024 else 24)
    monkeypatch.setattr(moves, "CHEAP_COPY", lanes)
