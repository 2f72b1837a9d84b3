"""Runs many expressions on registers in one kernel, since each kernel takes seconds to compile."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import npujax
from tests.simt.build import cell, dt, refusal
from tests.support import BF16, assert_same_bits

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
I8, U8, I16, U16, I32, U32, I64, U64 = (np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu")
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
INTEGERS = (I8, U8, I16, U16, I32, U32, I64, U64)
NUMBERS = (*INTEGERS, F16, BF16, F32)

N = 21  # the value of `n`, which is a run-time integer


@dataclass(frozen=True)
class Mask:
    """The mask `m`: the first `count` of some loaded bits. It means something else at each width."""

    loaded: np.ndarray
    count: int

    @property
    def bits(self):
        return self.loaded & (np.arange(256) < self.count)

    def active(self, dtype):
        """The lanes of this type that it enables."""
        return self.bits[:: np.dtype(dtype).itemsize]

    def zeroed(self, values):
        return only(self.active(values.dtype), values)


SCATTERED = Mask(np.random.default_rng(5).random(256) < 0.6, 256)
TAIL = Mask(np.ones(256, bool), 150)
# Both are data of one kernel, so the second costs no compilation.
each_mask = pytest.mark.parametrize("mask", [SCATTERED, TAIL], ids=["scattered", "tail"])

_KERNEL = """
@pl.vector_function
def body({tiles}, n, count):
    every = vf.create_mask(dtype=pl.DT_UINT8)
{loads}
    m = vf.ne(bits, 0, vf.update_mask(count, dtype=pl.DT_UINT8))
{cases}

@pl.jit
def kernel({parameters}, n: pl.DT_INT32, count: pl.DT_INT32):
    with pl.section_vector():
{makes}
{ins}
        pl.system.sync_src(set_pipe=pl.PipeType.MTE2, wait_pipe=pl.PipeType.V, event_id=0)
        pl.system.sync_dst(set_pipe=pl.PipeType.MTE2, wait_pipe=pl.PipeType.V, event_id=0)
        {setup}
        body({tiles}, n, count)
        pl.system.sync_src(set_pipe=pl.PipeType.V, wait_pipe=pl.PipeType.MTE3, event_id=0)
        pl.system.sync_dst(set_pipe=pl.PipeType.V, wait_pipe=pl.PipeType.MTE3, event_id=0)
{outs}
"""


def spelled(dtype):
    return {E4M3: "pl.DT_FP8E4M3FN", E5M2: "pl.DT_FP8E5M2"}.get(dtype) or dt(dtype)


def lanes(dtype):
    return 256 // np.dtype(dtype).itemsize


def only(flags, values):
    return np.where(flags, values, np.zeros((), values.dtype))


def mask_bits(flags):
    """The 256 bits of a mask with these flags for its lanes."""
    bits = np.zeros(256, bool)
    bits[:: 256 // len(flags)] = flags
    return bits


def _lines(depth, lines):
    return "\n".join("    " * depth + line for line in lines)


@functools.lru_cache(maxsize=4)
def _kernel(text):
    return cell(text)["kernel"]


def kernel_for(cases, setup="pass", mask=SCATTERED, **registers):
    """The kernel and its arguments. `cases` gives the type of each text's result, which is bool for a mask.

    A text is an expression, or statements that set `d`. Each result is a row of the output for its type.
    """
    inputs = {name: values[None] for name, values in (registers | {"bits": mask.loaded.astype(U8)}).items()}
    counts = {}
    lines = []
    for text, given in cases.items():
        dtype = U8 if given is bool else np.dtype(given)
        row = counts[dtype] = counts.get(dtype, -1) + 1
        lines.append(text if text.startswith("d = ") or "; " in text else f"d = {text}")
        if given is bool:
            lines.append("d = vf.full(1, d, dtype=pl.DT_UINT8)")
        lines.append(f"vf.store_align({dtype.name}_tile, d, every, {row * lanes(dtype)})")
    outputs = {dtype.name: np.zeros((last + 1, lanes(dtype)), dtype) for dtype, last in counts.items()}
    arrays = inputs | outputs
    addresses = np.cumsum([0, *(x.nbytes for x in arrays.values())])
    makes = [
        f"{name}_tile = pl.make_tile(pl.TileType({list(x.shape)}, {spelled(x.dtype)}), addr={address})"
        for (name, x), address in zip(arrays.items(), addresses, strict=False)
    ]
    text = _KERNEL.format(
        tiles=", ".join(f"{name}_tile" for name in arrays),
        parameters=", ".join(
            f"{name}: pl.Tensor[{list(x.shape)}, {spelled(x.dtype)}]" for name, x in arrays.items()
        ),
        loads=_lines(1, (f"{name} = vf.load_align({name}_tile, 0)" for name in inputs)),
        cases=_lines(1, lines),
        makes=_lines(2, makes),
        ins=_lines(2, (f"pl.load({name}_tile, {name}, [0, 0])" for name in inputs)),
        outs=_lines(2, (f"pl.store({name}, {name}_tile, [0, 0])" for name in outputs)),
        setup=setup,
    )
    return _kernel(text), arrays | {"n": np.int32(N), "count": np.int32(mask.count)}


def results(cases, setup="pass", mask=SCATTERED, **registers):
    """The result of each text, for `cases` as `kernel_for` takes them."""
    kernel, arguments = kernel_for(cases, setup, mask, **registers)
    outputs = npujax.as_function(kernel, 1)(**arguments)
    rows = {name: iter(np.asarray(output)) for name, output in outputs.items()}
    return {
        text: next(rows["uint8"]) != 0 if dtype is bool else next(rows[np.dtype(dtype).name])
        for text, dtype in cases.items()
    }


def assert_gives(expected, setup="pass", mask=SCATTERED, **registers):
    """Compare the bits of each text's result with an array. That of a mask is 256 booleans."""
    cases = {text: bool if values.dtype == bool else values.dtype for text, values in expected.items()}
    for text, actual in results(cases, setup, mask, **registers).items():
        try:
            assert_same_bits(actual, expected[text])
        except AssertionError as problem:
            raise AssertionError(f"{text}: {problem}") from None


def refused(text, setup="pass", **registers):
    """The error for a text. It comes before any compilation."""
    kernel, arguments = kernel_for({text: U8}, setup, **registers)
    return refusal(lambda: npujax.as_function(kernel, 1)(**arguments))


def findings(cases, setup="pass", **registers):
    kernel, arguments = kernel_for(cases, setup, **registers)
    return npujax.check(kernel[None, 1], *arguments.values())
