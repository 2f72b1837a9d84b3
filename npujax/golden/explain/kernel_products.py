"""Makes the hypotheses that the Cube has left out a part of a product, or has rounded or scaled it otherwise.

One rewrite holds every fault, and two new parameters pick one. So they all share one compilation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from enum import IntEnum, auto

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain.hypotheses import MOST_PARTS, Hypothesis, Match, Outputs
from npujax.golden.explain.kernel_edits import rounded
from npujax.golden.kernel_ops import described
from npujax.kernel import ir
from npujax.kernel.analysis.copies import calls_of
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import BF16, F16, F32, I32, U32
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import rewritten, scalar_parameter
from npujax.targets import BIAS, L0C, Space

_FRACTAL_DEPTH = 16  # terms
_UNIT_SCALE = 127  # the E8M0 code of 1
_HALF_A_KEPT_BIT = 1 << (F32.fraction_bits - F16.fraction_bits - 1)  # of a scale's factor


class _Fault(IntEnum):
    LOST_STEP = auto()
    LOST_TAIL = auto()
    LOST_BIAS = auto()
    LOST_SUM = auto()
    IN_FLOAT16 = auto()
    IN_BFLOAT16 = auto()
    NO_MX_SCALES = auto()
    WHOLE_FACTOR = auto()
    ROUNDED_FACTOR = auto()


_ACCUMULATORS = {_Fault.IN_FLOAT16: F16, _Fault.IN_BFLOAT16: BF16}


class ProductFaults:
    """A *step* is one call of the matmul family. A sum along K starts at a step that does not read Acc."""

    def __init__(self, function: KernelFunction, call: Call, base: Outputs) -> None:
        self._analysis = call.analysis
        self._base = base
        self._products = calls_of(call.analysis, "matmul")
        self._factors = calls_of(call.analysis, "truncate_factor")
        self._fault, fault = scalar_parameter(call, "<fault>", I32)
        self._lost_step, lost_step = scalar_parameter(call, "<lost step>", I32)
        self._step, step = scalar_parameter(call, "<step>", I32)  # each core counts in its own copy
        self._rewritten = functools.cache(
            lambda: rewritten(function, call, self._add_faults, [fault, lost_step, step])
        )

    def hypotheses(self) -> Iterator[Hypothesis]:
        if not self._products:
            return
        yield from self._other_scales()
        if any(each.outputs[0].dtype == F32 for each in self._products):
            for fault, dtype in _ACCUMULATORS.items():
                text = f"Acc is rounded to {dtype.numpy.name} after each product"
                yield self._hypothesis("accumulator", text, fault, "rough")
        yield from self._lost_parts()

    def _other_scales(self) -> Iterator[Hypothesis]:
        if self._factors:
            factor = f"the scale of {described(self._factors[0], self._analysis)}"
            golden = "where the golden truncates it to 10 mantissa bits"
            text = f"{factor} keeps all its digits, {golden}"
            yield self._hypothesis("scale", text, _Fault.WHOLE_FACTOR, "rough")
            text = f"{factor} is rounded to nearest, {golden}"
            yield self._hypothesis("scale", text, _Fault.ROUNDED_FACTOR, "rough")
        if any(map(_mx_scales, self._products)):
            yield self._hypothesis("scale", "the MX scales are not applied", _Fault.NO_MX_SCALES, "partly")

    def _lost_parts(self) -> Iterator[Hypothesis]:
        biased = self._starting_from(BIAS)
        continued = self._starting_from(L0C)
        if biased:
            text = f"the bias of {described(biased[0], self._analysis)} is left out"
            yield self._hypothesis("lost-part", text, _Fault.LOST_BIAS, "partly")
        text = f"the terms along K beyond the last multiple of {_FRACTAL_DEPTH} are left out of a product"
        yield self._hypothesis("lost-part", text, _Fault.LOST_TAIL, "partly")
        if not continued:
            return
        place = described(continued[0], self._analysis)
        for step in range(1, MOST_PARTS + 1):
            outputs = self._run(_Fault.LOST_STEP, step)
            if not any(numbers.differ(*pair).any() for pair in zip(outputs, self._base, strict=True)):
                break  # no sum has so many steps
            text = f"step {step} along K, counted from 1, is left out of the sum of {place}"
            yield Hypothesis("lost-part", text, [functools.partial(list, outputs)], "partly")
        text = f"{place} overwrites Acc, so only the last step along K counts"
        yield self._hypothesis("lost-part", text, _Fault.LOST_SUM, "partly")

    def _hypothesis(self, code: str, text: str, fault: _Fault, match: Match) -> Hypothesis:
        return Hypothesis(code, text, [functools.partial(self._run, fault)], match)

    def _run(self, fault: _Fault, lost_step: int = 0) -> Outputs:
        outputs, faults = self._rewritten()(np.int32(fault), np.int32(lost_step), np.int32(0))
        return self._base if faults else outputs

    def _starting_from(self, space: Space) -> list[ir.Call]:
        """Return the products that are added to what a tile in this memory holds."""
        reads = (each for each in self._analysis.statements if isinstance(each, ir.ReadRegion))
        starts = {read.result for read in reads if read.region.view.allocation.space is space}
        return [product for product in self._products if product.inputs[2] in starts]

    def _add_faults(self, statement: ir.Statement, build: Builder) -> None:
        if isinstance(statement, ir.Call) and statement in self._products:
            self._add_faulty_product(statement, build)
        elif isinstance(statement, ir.Call) and statement in self._factors:
            self._add_faulty_factor(statement, build)

    def _under(self, build: Builder, fault: _Fault, faulty: ir.Value, right: ir.Value) -> ir.Value:
        """Emit the choice of `faulty` in a run with this fault, and of `right` in any other."""
        return build.select(build.test("eq", self._fault, int(fault)), faulty, right)

    def _add_faulty_product(self, product: ir.Call, build: Builder) -> None:
        a, b, start, m, k, n, *_ = product.inputs
        (result,) = product.outputs
        step: ir.Value = ir.Const(1, I32)
        if product in self._starting_from(L0C):
            step = build.apply("add", self._step, 1)
            start = self._under(build, _Fault.LOST_SUM, ir.Const(0, start.dtype), start)
        elif product in self._starting_from(BIAS):
            start = self._under(build, _Fault.LOST_BIAS, ir.Const(0, start.dtype), start)
        build.emit(ir.Assign, self._step, step)

        k = self._under(build, _Fault.LOST_TAIL, build.apply("and", k, -_FRACTAL_DEPTH), k)
        k = build.select(build.test("eq", step, self._lost_step), ir.Const(0, k.dtype), k)
        scales = [
            self._under(build, _Fault.NO_MX_SCALES, ir.Const(_UNIT_SCALE, codes.dtype), codes)
            for codes in _mx_scales(product)
        ]
        total: ir.Value = ir.Var(result.dtype, result.shape)
        build.emit(ir.Call, (total,), product.op, (a, b, start, m, k, n, *scales), product.attributes)
        if result.dtype == F32:
            for fault, dtype in _ACCUMULATORS.items():
                total = self._under(build, fault, rounded(build, total, dtype), total)
        build.emit(ir.Let, result, total)

    def _add_faulty_factor(self, truncation: ir.Call, build: Builder) -> None:
        (whole,) = truncation.inputs
        raised = build.bitcast(build.apply("add", build.bitcast(whole, U32), _HALF_A_KEPT_BIT), F32)
        factor = self._under(build, _Fault.ROUNDED_FACTOR, raised, whole)
        truncated = build.call(truncation.op, [factor], ir.Var(F32, whole.shape))
        build.emit(ir.Let, truncation.outputs[0], self._under(build, _Fault.WHOLE_FACTOR, whole, truncated))


def _mx_scales(product: ir.Call) -> tuple[ir.Value, ...]:
    return product.inputs[6:]
