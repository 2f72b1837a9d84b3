"""Goldens of kernels that use the Cube or registers: their inputs, labels, verdicts and explanations."""

import functools
import itertools
from types import SimpleNamespace

import flash_attention
import int8_matmul
import mx_matmul
import numpy as np
import pipelined_attention
import pytest
import tiled_matmul
import vf_rms_norm
import vf_softmax

import npujax
import npujax.language as pl
from npujax.golden.explain.hypotheses import Hypothesis
from npujax.golden.kinds import inspector_of
from npujax.golden.kinds.kernel import KernelInspector
from npujax.golden.making import draw
from npujax.runtime.kernels.function import KernelFunction
from tests.golden import cube_devices as devices
from tests.golden import cube_kernels as kernels
from tests.golden.cube_devices import BF16, CUBES, F16, F32, F64, product
from tests.model.cube_numbers import NUMBERS, hf8_code, packed, truncated
from tests.simt.build import cell

BLOCKS = 3
HEADS = [(1, 70, 128), (1, 300, 128), (1, 300, 128), (1, 70, 128)]
KERNELS = {
    "linear": (kernels.linear(), []),
    "coded": (kernels.coded, []),
    "workspace": (kernels.exponential(0x4000), []),
    "two types": (kernels.exponential(0), []),
    "matmul": (tiled_matmul.matmul, [(130, 1100), (1100, 40), (130, 40)]),
    "int8": (int8_matmul.int8_matmul, []),
    "mx": (mx_matmul.mx_matmul, []),
    "softmax": (vf_softmax.softmax, []),
    "rms norm": (vf_rms_norm.rms_norm, []),
    "attention": (flash_attention.flash_attention, HEADS),
    "pipelined": (pipelined_attention.pipelined_attention, HEADS),
}
ONE_BLOCK = ("coded", "workspace", "two types", "attention", "pipelined")


def function_of(name):
    return npujax.as_function(KERNELS[name][0], 1 if name in ONE_BLOCK else BLOCKS)


def drawn(name, **data):
    function = function_of(name)
    shapes = KERNELS[name][1] or [each.shape for each in function.parameters()]
    return draw(function, shapes, 0, {None if key == "all" else key: text for key, text in data.items()})[0]


@pytest.fixture(scope="module")
def golden_of(tmp_path_factory):
    @functools.cache
    def saved(name, data=None, **by_name):
        folder = tmp_path_factory.mktemp("golden")
        return npujax.save_golden(folder, function_of(name), *KERNELS[name][1], data=data or by_name)

    return saved


def passes(golden, **outputs):
    return npujax.compare(outputs, golden).passed


def causes(golden, name, **outputs):
    """Return the code and the text of each output's first cause, which must explain nearly all of it."""
    found = {}
    for output in npujax.compare(outputs, golden, program=function_of(name)).to_dict()["outputs"]:
        assert not output["passed"] and output["causes"], output["name"]
        assert output["unexplained_wrong"] <= output["wrong"] / 50, output["causes"]
        found[output["name"]] = "{code}: {text}".format(**output["causes"][0])
    return found


def first_cause(golden, name, **output):
    (cause,) = causes(golden, name, **output).values()
    return cause


def unpacked(pairs):
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)


# Inputs and labels, which need no run.


def test_an_integer_product_gets_inputs_that_fill_its_output():
    x, weights, bias, words, _ = drawn("int8", all="1,2")
    factors = words.astype(np.uint32).view(F32)
    assert (words >> 32 == 1 << 14).all()  # only the bit for a signed result
    out = (x.astype(np.int32) @ weights + bias) * factors
    assert min(x.min(), weights.min()) == -128 and bias.min() < -1000
    assert np.mean(np.abs(out) < 127) > 0.9 and out.std() > 30


def test_a_recipe_gives_the_numbers_that_codes_stand_for():
    words = drawn("int8", words="constant:0.375")[3]
    assert (words.astype(np.uint32).view(F32) == 0.375).all()
    x, scales, whole, *_ = drawn("coded")
    assert set(NUMBERS["FP4E1M2"][unpacked(x)].flat) == set(NUMBERS["FP4E1M2"])
    assert np.mean(np.abs(NUMBERS["FP4E1M2"][unpacked(x)]) == 1.75) < 0.2
    assert NUMBERS["FP8E8M0"][scales].max() <= 4 and (unpacked(whole) > 8).any()
    x, _, whole, *_ = drawn("coded", x="constant:-0.75", whole="constant:-2")
    assert (NUMBERS["FP4E1M2"][unpacked(x)] == -0.75).all() and (whole == 0xEE).all()
    _, _, a_scales, b_scales, _ = drawn("mx", all="normal:0,100")
    assert set(NUMBERS["FP8E8M0"][np.append(a_scales, b_scales)]) == {0.25, 0.5, 1, 2, 4}


LABELS = {
    "linear": ["order-dependent through matmul"] * 6,
    "coded": ["exact", "ulp-bounded through sqrt"],
    "workspace": ["order-dependent through matmul"] * 2,
    "int8": ["exact"],
    "mx": ["order-dependent through matmul"],
    "rms norm": ["order-dependent through the sum"],
    "pipelined": ["order-dependent through matmul"],
}


@pytest.mark.parametrize("name", LABELS)
def test_the_label_of_each_output(name):
    labels = inspector_of(function_of(name), drawn(name)).labels()
    assert len(labels) == len(LABELS[name])
    assert all(map(str.startswith, map(str, labels), LABELS[name])), labels
    assert not any(label.reordered or label.moved for label in labels)


MIXED = """
    @pl.jit
    def kernel(a: pl.Tensor[[32, 32], TYPE], zeros: Sums, out: Sums, added: pl.Tensor[[32, 32], pl.DT_FP16]):
        sums = tile(Space.Vec, [32, 32], out.dtype, 0, 0)
        with pl.section_vector():
            pl.expands(sums, 0)
            pl.store(zeros, sums, [0, 0])
            pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=1)
            pl.store(out, sums, [0, 0])
        with pl.section_cube():
            left, right = tile(Space.Left, [32, 32], TYPE, 0, 1), tile(Space.Right, [32, 32], TYPE, 0, 2)
            staged, acc = tile(Space.Mat, [32, 32], TYPE, 0, 3), tile(Space.Acc, [32, 32], out.dtype, 0, 4)
            fetch(left, staged, a, [0, 0], [32, 32])
            pl.move(right, staged)
            pl.matmul(acc, left, right)
            pl.store(added, acc, [0, 0], atomic=pl.AtomicType.AtomicAdd)
            pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=0)
            pl.move(sums, acc)
            pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=1)
"""


@pytest.mark.parametrize(
    ("operand", "total", "expected"),
    [(pl.DT_FP16, pl.DT_FP32, "order-dependent"), (pl.DT_INT8, pl.DT_INT32, "exact")],
)
def test_a_label_follows_what_another_core_writes(operand, total, expected):
    names = vars(kernels) | {"TYPE": operand, "Sums": pl.Tensor[[32, 32], total]}
    function = npujax.as_function(cell(MIXED, **names)["kernel"])
    labels = inspector_of(function, [(32, 32)] * 4).labels()
    assert [label.kind for label in labels] == ["exact", expected, "order-dependent"]


DECIDED = """
    Row = pl.Tensor[[1, 64], pl.DT_FP32]

    @pl.vector_function
    def masked(source, target):
        every = vf.create_mask(dtype=pl.DT_FP32)
        x = vf.load_align(source, 0)
        vf.store_align(target, x, vf.gt(vf.OP(x, every), 1.5, every))

    @pl.jit
    def kernel(x: Row, chosen: Row, first_few: Row):
        source, target = tile(Space.Vec, [1, 64], x.dtype, 0, 0), tile(Space.Vec, [1, 64], x.dtype, 256, 1)
        with pl.section_vector():
            pl.load(source, x, [0, 0])
            pl.expands(target, 0)
            masked(source, target)
            pl.store(chosen, target, [0, 0])
            results = tile(Space.Vec, [1, 64], x.dtype, 512, 2)
            pl.OP(results, source)
            for i in pl.range(64):
                pl.setval(first_few, i, 1.0)
                if pl.getval(results, i) > 1.5:
                    break
"""


@pytest.mark.parametrize(("op", "expected"), [("exp", "ulp-bounded"), ("abs", "exact")])
def test_a_label_follows_a_mask_and_a_break(op, expected):
    function = npujax.as_function(cell(DECIDED.replace("OP", op), **vars(kernels))["kernel"])
    assert [label.kind for label in inspector_of(function, [(1, 64)] * 3).labels()] == [expected] * 2


def test_the_plan_names_the_units():
    kinds = {name: function_of(name).plan().kernels[0].kind for name in ("int8", "workspace", "softmax")}
    assert kinds == {"int8": "Cube", "workspace": "Cube+SIMD", "softmax": "SIMD"}


@pytest.mark.parametrize("name", sorted(set(KERNELS) - {"pipelined", "matmul"}))
@pytest.mark.sampled(2)
def test_every_hypothesis_is_a_valid_kernel(name, monkeypatch):
    """Nothing runs here, but each rewritten kernel passes the verifier."""
    function = function_of(name)
    arrays = drawn(name, all="-5,5+specials")
    outputs = {each.name: np.ones(each.shape, each.dtype.numpy) for each in function.outputs(*arrays)}
    modules = set()

    def run_call(self, call):
        modules.add(call.analysis)
        return outputs, SimpleNamespace(diagnostics=[])

    monkeypatch.setattr(KernelFunction, "run_call", run_call)
    monkeypatch.setattr("npujax.golden.explain.kernel_hypotheses.with_flushing", lambda *_: None)
    monkeypatch.setattr("npujax.golden.inspector.results_of", lambda *_: None)
    base = list(outputs.values())
    for group in inspector_of(function, arrays).hypotheses(base, [2 * x for x in base]):
        for hypothesis in group:
            hypothesis.runs[0]()
    assert modules


# Each way out of Acc.


def ways_out(acc, keep=truncated):
    scaled = acc * keep(kernels.SCALE)
    return {
        "plain": acc,
        "halves": np.maximum(scaled, 0).astype(F16),
        "quantised": np.rint(scaled).clip(-128, 127).astype(np.int8),
        "coded": np.vectorize(hf8_code, otypes=[np.uint8])(scaled, False),
        "added": acc + acc + acc,
        "strips": acc.astype(F16).reshape(kernels.M, -1, 16).swapaxes(0, 1).reshape(acc.shape),
    }


@pytest.mark.exhaustive
def test_each_way_out_of_acc_passes_in_any_order_and_fails_with_a_fault(golden_of):
    golden = golden_of("linear")
    a, b, bias = golden.inputs[:3]
    for name, cube in CUBES.items():
        assert passes(golden, **ways_out(product(a, b, bias, cube=cube))), name
    faulty = {
        "a lost step": product(a, b, bias, lost=2),
        "a lost term": product(a[:, :-1], b[:-1], bias),
        "no bias": product(a, b),
        "a float16 sum": product(a, b, bias, held_in=F16),
        "a stale tile": product(a, np.concatenate([b[:64], b[:64], b[128:]]), bias),
    }
    for fault, acc in faulty.items():
        for name, output in ways_out(acc).items():
            assert not passes(golden, **{name: output}), (fault, name)
    whole_factor = ways_out(product(a, b, bias), keep=F32)
    for name in ("halves", "quantised"):
        assert not passes(golden, **{name: whole_factor[name]}), name


def with_a_lost_step_in_one_tile(a, b, bias):
    acc = product(a, b, bias)
    acc[16:, 32:] = product(a, b, bias, lost=3)[16:, 32:]
    return acc


def with_a_transposed_block(a, b, bias):
    acc = product(a, b, bias)
    acc[16:, :16] = acc[16:, :16].T.copy()
    return acc


# In another order, a few sums would round the other way, and every other cause would be tried on those.
IN_TURN = functools.partial(product, cube=CUBES["first to last"])
# Each output has a fault of its own, so that one compilation serves them all.
FAULTS = {
    "of a sum": {
        "plain": ("lost-part: step 3 along K", with_a_lost_step_in_one_tile),
        "halves": ("lost-part: the terms along K", lambda a, b, bias: product(a[:, :144], b[:144], bias)),
        "quantised": ("lost-part: step 1 along K", functools.partial(product, lost=1)),
        "coded": ("lost-part: step 2 along K", functools.partial(product, lost=2)),
        "added": ("lost-part: the bias", lambda a, b, bias: product(a, b)),
        "strips": ("lost-part: matmul_acc at line", lambda a, b, bias: product(a[:, 128:], b[128:])),
    },
    "of a type or a layout": {
        "plain": ("transposed: blocks of 16 x 16", with_a_transposed_block),
        "halves": ("accumulator: Acc is rounded to float16", functools.partial(IN_TURN, held_in=F16)),
        "added": ("accumulator: Acc is rounded to bfloat16", functools.partial(IN_TURN, held_in=BF16)),
    },
}


@pytest.mark.parametrize(
    "kind", ["of a sum", pytest.param("of a type or a layout", marks=pytest.mark.exhaustive)]
)
def test_the_cause_of_a_fault_of_the_cube(golden_of, kind):
    golden = golden_of("linear")
    outputs = {name: ways_out(fault(*golden.inputs[:3]))[name] for name, (_, fault) in FAULTS[kind].items()}
    found = causes(golden, "linear", **outputs)
    assert all(found[name].startswith(expected) for name, (expected, _) in FAULTS[kind].items()), found


@pytest.mark.exhaustive
def test_the_cause_of_another_rounding_or_layout(golden_of):
    golden = golden_of("linear")
    acc = product(*golden.inputs[:3])
    strips = ways_out(devices.towards_zero(acc, F16).astype(F32))["strips"]
    assert "rounds towards zero" in first_cause(golden, "linear", strips=strips)
    found = npujax.compare(acc.astype(F16), golden.outputs[-1]).to_dict()["outputs"][0]["causes"]
    assert found[0]["text"].startswith("the golden has the NZ layout")


# The examples.


@pytest.mark.exhaustive
@pytest.mark.parametrize("data", ["-5,5", "0,1"])
def test_a_long_sum_along_k(golden_of, data):
    golden = golden_of("matmul", data)
    a, b, _ = golden.inputs
    for name, cube in CUBES.items():
        assert passes(golden, out=product(a, b, cube=cube)), name
    assert not passes(golden, out=product(a[:, :-1], b[:-1]))
    assert not passes(golden, out=product(a, b, held_in=F16))
    assert "step 17 along K" in first_cause(golden, "matmul", out=product(a, b, lost=17))


@pytest.mark.exhaustive
def test_an_integer_product_must_be_exact(golden_of):
    golden = golden_of("int8")
    x, weights, bias, words, _ = golden.inputs
    factors = words.astype(np.uint32).view(F32)
    kept = truncated(factors)

    def device(bias=bias, factors=kept, rounding=np.rint):
        sums = (x.astype(np.int32) @ weights + bias).astype(F32)
        return rounding(sums * factors).clip(-128, 127).astype(np.int8)

    assert np.array_equal(device(), golden.outputs[0])
    assert not passes(golden, out=device(factors=np.roll(kept, 1)))
    assert "keeps all its digits" in first_cause(golden, "int8", out=device(factors=factors))
    nearest = truncated((factors.view(np.uint32) + 0x1000).view(F32))
    assert "is rounded to nearest" in first_cause(golden, "int8", out=device(factors=nearest))
    assert "the bias" in first_cause(golden, "int8", out=device(bias=0))
    assert "rounds towards zero" in first_cause(golden, "int8", out=device(rounding=np.trunc))


@pytest.mark.exhaustive
def test_an_mx_product(golden_of):
    golden = golden_of("mx")
    a, b, a_scales, b_scales, _ = golden.inputs
    for_a = NUMBERS["FP8E8M0"][a_scales].reshape(len(a), -1).repeat(32, 1)
    for_b = NUMBERS["FP8E8M0"][b_scales].transpose(0, 2, 1).reshape(-1, b.shape[1]).repeat(32, 0)
    a, b = a.astype(F64), b.astype(F64)
    for name, cube in CUBES.items():
        assert passes(golden, out=product(a * for_a, b * for_b, depth=128, cube=cube)), name
    assert not passes(golden, out=product(a * np.roll(for_a, 32, 1), b * for_b))
    assert "MX scales are not applied" in first_cause(golden, "mx", out=product(a, b))


@pytest.mark.exhaustive
def test_softmax_in_registers(golden_of):
    golden = golden_of("softmax")
    x = golden.inputs[0]
    for bias in (-1, 0, 1):
        assert passes(golden, out=devices.softmax(x, devices.approximation(bias)))
    assert passes(
        golden, out=devices.softmax(x.astype(F64), F64, lambda x: x.sum(1, keepdims=True)).astype(F32)
    )
    assert not passes(golden, out=devices.softmax(x, total=lambda x: devices.running_sum(x[:, :-1])))

    def tree_in_float16(powers):
        lanes = np.pad(powers, [(0, 0), (0, 28)]).reshape(-1, 2, 64).sum(1).astype(F16)
        while lanes.shape[1] > 1:
            lanes = lanes[:, ::2] + lanes[:, 1::2]
        return lanes

    cause = first_cause(golden, "softmax", out=devices.softmax(x, total=tree_in_float16))
    assert cause.startswith("accumulator: the sum at line")


@pytest.mark.exhaustive
def test_rms_norm_in_registers(golden_of):
    golden = golden_of("rms norm")
    x, gain, _ = golden.inputs
    for bias in (-1, 0, 1):
        assert passes(golden, out=devices.rms_norm(x, gain, devices.approximation(bias)))
    assert not passes(golden, out=devices.rms_norm(x, gain, total=lambda x: devices.running_sum(x[:, :-1])))
    assert not passes(golden, out=devices.rms_norm(x, gain, total=lambda x: devices.running_sum(x, F16)))
    chopped = devices.rms_norm(
        x, gain, narrow=lambda y: (y.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    )
    assert "rounds towards zero" in first_cause(golden, "rms norm", out=chopped)


@pytest.mark.exhaustive
@pytest.mark.parametrize("data", ["-5,5", "normal:0,1", "0,1"])
def test_flash_attention(golden_of, data):
    golden = golden_of("pipelined", data)
    q, k, v = (x[0] for x in golden.inputs[:3])
    for name, cube in CUBES.items():
        for bias in (-1, 0, 1):
            out = devices.attention(q, k, v, cube, devices.approximation(bias), is_fused=bias == 0)
            assert passes(golden, out=out[None]), (name, bias)
    beyond_the_mask = [np.pad(x, [(0, 1), (0, 0)], mode="edge") for x in (k, v)]
    faulty = {
        "a lost tail": devices.attention(q, k[:256], v[:256]),
        "a mask one too short": devices.attention(q, k[:-1], v[:-1]),
        "a mask one too long": devices.attention(q, *beyond_the_mask),
        "stale values": devices.attention(q, k, np.concatenate([v[:256], v[:44]])),
        "transposed keys": devices.attention(q, np.concatenate([k[:128].T, k[128:]]), v),
        "another scale": devices.attention(q, k, v, scale=1 / 11),
        "scores in float16": devices.attention(q, k, v, scores=F16),
        "an output in float16": devices.attention(q, k, v, output=F16),
    }
    assert [fault for fault, out in faulty.items() if passes(golden, out=out[None])] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["workspace", "two types"])
def test_a_result_that_passes_between_cores(golden_of, name):
    golden = golden_of(name)
    a, b, bias = golden.inputs[:3]

    def device(acc, approximate=F32):
        return approximate(np.exp(acc.astype(F64) / 64)).astype(F16)

    for cube in CUBES.values():
        acc = product(a, b, bias, cube=cube)
        assert passes(golden, workspace=acc, out=device(acc, devices.approximation(0)))
    assert not passes(golden, out=device(product(a, b, bias, held_in=F16)))
    assert "step 2 along K" in first_cause(golden, name, out=device(product(a, b, bias, lost=2)))


SHARED_TILES = """
    Row = pl.Tensor[[1, 64], pl.DT_FP32]

    @pl.jit
    def kernel(x: Row, y: Row, out: Row, halves: pl.Tensor[[1, 128], pl.DT_UINT16]):
        first, second = tile(Space.Vec, [1, 64], x.dtype, 0, 0), tile(Space.Vec, [1, 64], x.dtype, 256, 1)
        words = tile(Space.Vec, [1, 128], halves.dtype, WORDS, 0)
        with pl.section_vector():
            pl.expands(words, 7)
            pl.load(first, x, [0, 0])
            pl.store(halves, words, [0, 0])
            pl.load(second, y, [0, 0])
            pl.exp(first, first)
            pl.exp(second, second)
            pl.sub(first, first, second)
            pl.store(out, first, [0, 0])
"""


@pytest.mark.exhaustive
def test_a_float_keeps_its_interval_in_memory_of_two_types(monkeypatch):
    """With a single run, ends that were picked at each store could not span the same bounds."""
    monkeypatch.setattr("npujax.golden.bounds.runs._with_other_outcomes", lambda first, *_: first)
    x, y = np.random.default_rng(0).uniform(-1, 0, (2, 1, 64)).astype(F32)
    arrays = [x, y, np.zeros_like(x), np.zeros((1, 128), np.uint16)]

    def bounds(address):
        function = npujax.as_function(cell(SHARED_TILES, WORDS=address, **vars(kernels))["kernel"])
        return inspector_of(function, arrays).bounds()

    (apart, _), (shared, halves) = bounds(1024), bounds(0)
    assert (shared.low <= apart.low).all() and (shared.high >= apart.high).all()
    assert (shared.high - shared.low < 2 * (apart.high - apart.low)).all()
    assert np.array_equal(halves.low, x.view(np.uint16)) and np.array_equal(halves.high, halves.low)


@pytest.mark.exhaustive
def test_atomic_sums_in_memory_of_two_types_may_take_any_order():
    text = """
        @pl.jit
        def kernel(x: pl.Tensor[[3, 8], pl.DT_FP32], out: pl.Tensor[[2, 8], pl.DT_FP32]):
            row = tile(Space.Vec, [1, 8], x.dtype, 0, 0)
            words = tile(Space.Vec, [1, 16], pl.DT_UINT16, 32, 1)
            with pl.section_vector():
                pl.load(words, pl.make_tensor(out, [2, 16], [16, 1], dtype=pl.DT_UINT16), [1, 0])
                pl.load(row, x, [pl.get_block_idx(), 0])
                pl.store(out, row, [0, 0], atomic=pl.AtomicType.AtomicAdd)
    """
    function = npujax.as_function(cell(text, **vars(kernels))["kernel"], 3)
    x = F32([[1e8], [-1e8], [1.5]]) * F32(2) ** -np.arange(8, dtype=F32)
    (bound,) = inspector_of(function, [x, F32([[0] * 8, [7] * 8])]).bounds()
    for a, b, c in itertools.permutations(x):
        assert (bound.low[0] <= a + b + c).all() and (a + b + c <= bound.high[0]).all()
    assert (bound.high[0] < x[0] / 1e5).all()
    assert (bound.low[1] == 7).all() and (bound.high[1] == 7).all()


@pytest.mark.parametrize(
    ("error", "explain", "is_short"), [(0.5, None, True), (0.5, True, False), (0.01, None, False)]
)
def test_a_long_kernel_that_is_far_off_is_not_tried_for_roundings(
    golden_of, monkeypatch, error, explain, is_short
):
    golden = golden_of("linear")
    monkeypatch.setattr("npujax.golden.kinds.kernel._LONG_KERNEL", 100)
    monkeypatch.setattr("npujax.golden.explain.kernel_hypotheses.ProductFaults.hypotheses", lambda _: ())
    monkeypatch.setattr(
        "npujax.golden.explain.kernel_hypotheses.KernelHypotheses._saturations", lambda *_: ()
    )
    slight = Hypothesis("rounding", "up", [lambda: golden.outputs])
    monkeypatch.setattr(KernelInspector, "hypotheses", lambda *_: (iter([slight]), iter([])))
    device = {"plain": golden.outputs[0] * F32(1 + error)}
    found = npujax.compare(device, golden, program=function_of("linear"), explain=explain)
    assert ("other rounding modes" not in str(found)) == is_short
    assert ("the kernel is long" in str(found)) == is_short


def test_codes_of_four_bits(golden_of):
    golden = golden_of("coded", whole="0,7")
    x, scales, whole, *_ = golden.inputs
    products = NUMBERS["FP4E1M2"][unpacked(x)] * NUMBERS["FP8E8M0"][scales]
    codes = products.clip(-6, 6).astype("float4_e2m1fn").view(np.uint8)
    roots = np.sqrt(unpacked(whole))
    assert passes(golden, scaled=packed(codes), roots=packed(np.rint(roots).astype(np.uint8)))
    assert not passes(golden, scaled=packed(np.roll(codes, 1)))
    assert not passes(golden, roots=packed(np.floor(roots).astype(np.uint8)))


def test_what_the_bounds_allow_for_is_not_tried(golden_of, monkeypatch):
    golden = golden_of("coded", whole="0,7")
    runs = []
    legal = Hypothesis("contract", "fused", [lambda: runs.append("run") or golden.outputs])
    monkeypatch.setattr(KernelInspector, "hypotheses", lambda *_: (iter([legal]), iter([])))
    for explain, expected in ((None, []), (True, ["run"])):
        str(
            npujax.compare(
                {"roots": ~golden.outputs[1]}, golden, program=function_of("coded"), explain=explain
            )
        )
        assert runs == expected


def test_a_manifest_keeps_a_storage_type(tmp_path):
    text = """
        @pl.jit(datatype={"x": "T", "out": "T"})
        def kernel(x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8]):
            codes = tile(Space.Vec, [1, 32], T, 0, 0)
            with pl.section_vector():
                pl.load(codes, pl.make_tensor(x, [1, 32], [32, 1], dtype=T), [0, 0])
                pl.store(pl.make_tensor(out, [1, 32], [32, 1], dtype=T), codes, [0, 0])
    """
    kernel = cell(text, **vars(kernels))["kernel"]
    datatype = dict.fromkeys(["x", "out"], pl.DT_HF8)
    golden = npujax.save_golden(tmp_path, kernel, (32,), (32,), data="constant:1.5", datatype=datatype)
    assert (NUMBERS["HF8"][golden.outputs[0]] == 1.5).all()
    assert npujax.compare(golden.outputs[0], golden, program=kernel)
