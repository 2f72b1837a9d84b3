"""Each rule on the Cube's tiles and transfers, with a faulty kernel and a clean twin."""

import re

import numpy as np
import pytest

import npujax
from tests.cube.transfer_kernels import kernel_of, small
from tests.simt.build import floats, refusal

ARRAYS = {
    "x": small(64, 64),
    "y": floats(64, 64),
    "nz": floats(64, 64),
    "scales": np.zeros((16, 2, 2), np.uint8),
    "triples": np.zeros((16, 2, 3), np.uint8),
}
ANNOTATIONS = {"nz": "[64, 64], F32, pl.NZ", "scales": "[16, 2, 2], E8M0", "triples": "[16, 2, 3], E8M0"}
L1 = "tile(Mat, [32, 32])"
ACC = "tile(Acc, [32, 32], F32)"
FACTORS = "tile(Left, [32, 32]), tile(Right, [32, 32])"
CUT = "tile(Vec, [16, 32], layout=pl.NZ)"
ZZ = "tile(Mat, [16, 4], E8M0, layout=pl.ZZ)"

# In `<faulty|clean>`, the first text makes the fault.
ON_THE_CUBE = [
    ("tile(Mat, [16, 16], at=<16|32>)", "misaligned", "multiple of 32"),
    ("tile(Left, [16, 16], at=<256|512>)", "misaligned", "multiple of 512"),
    ("tile(Right, [16, 16], at=<32|1024>)", "misaligned", "multiple of 512"),
    ("tile(Acc, [16, 16], F32, <32|64>)", "misaligned", "multiple of 64"),
    ("tile(Acc, [16, <24|32>], F32)", "misaligned", "96 bytes"),
    ("tile(Right, [<24|32>, 16])", "misaligned", "a column"),
    ("tile(Mat, [16, 16], at=512 * 1024 - <480|512>)", "memory-overflow", "of L1"),
    ("tile(Left, [256, <144|128>])", "memory-overflow", "64 KiB"),
    ("tile(Right, [256, <144|128>])", "memory-overflow", "of L0B"),
    ("tile(Acc, [256, <272|256>], F32)", "memory-overflow", "256 KiB"),
    ("tile(Bias, [1, <1032|1024>], F32)", "memory-overflow", "4 KiB"),
    ("tile(ScaleLeft, [16, 2], E8M0, <4096|4064>)", "memory-overflow", "of ScaleLeft"),
    ("tile(Right, [16, 16], layout=pl.<NZ|ZN>)", "type", "must be ZN"),
    ("tile(Left, [16, 16], layout=pl.<ZN|ZZ>)", "type", "NZ or ZZ"),
    ("tile(Mat, [16, 16], <F16|I64>, layout=pl.ND)", "type", "not ND"),
    ("tile(Mat, [16, 2], <U8|E8M0>, layout=pl.ZZ)", "type", "not ZZ"),
    ("tile(Mat, [16, 16], compact=<3|1>)", "type", "compact"),
    ("pl.load(tile(<Vec|Mat>, [16, 16]), x, [0, 0])", "syntax", "needs a vector core"),
    ("pl.load(tile(<Left|Mat>, [16, 16]), x, [0, 0])", "type", "Vec or Mat"),
    ("pl.store(y, tile(<Mat|Acc>, [16, 16], F32), [0, 0])", "type", "Vec or Acc"),
    (f"pl.move(tile(<Acc|Left>, [32, 32]), {L1})", "type", "no path from Mat to Acc"),
    (f"<pl.exp({L1}, {L1})|pl.expands({L1}, 0.0)>", "type", "must be in pl.MemorySpace.Vec"),
    (f"<{L1}|x>[0, 0]", "type", "only transfers"),
    (f"pl.move(tile(Left, [32, 32], <BF16|F16>), {L1})", "type", "does not convert"),
    ("pl.move(tile(Bias, [1, 32], <F16|F32>), tile(Mat, [1, 32]))", "type", "f32 or i32"),
    (f"pl.move(tile(Left, [32, 32]), {L1}<, scale=2.0|>)", "type", "only from an Acc"),
    (f"pl.move(tile(Left, [32, 16]), {L1}, [0, <32|16>])", "out-of-bounds", "leaves its shape"),
    (f"pl.move(tile(Left, [32, 16]), {L1}, [0, <8|16>])", "misaligned", "inside a fractal"),
    (f"{L1}[:, <4|16>:]", "misaligned", "inside a fractal of 16 columns"),
    (f"{L1}[<8|16>:, :]", "misaligned", "inside a fractal of 16 rows"),
    (f"pl.matmul({ACC}, {FACTORS}, tile(Bias, [<2|1>, 32], F32))", "shape", "as one row"),
    (f"pl.store(y, {ACC}, [0, 0], scale=tile(Scaling, [1, <16|32>], I64))", "out-of-bounds", "has 16 words"),
    ("pl.load(tile(Mat, [32, 32], layout=pl.ZN), x, [0, 0]<|, order=[1, 0]>)", "layout", "descending"),
    (f"pl.store(y, {ACC}, [0, 0], order=<[1, 0]|[0, 1]>)", "shape", "ascending"),
    (f"pl.load({ZZ}, <triples|scales>, [0, 0, 0])", "shape", "a pair"),
    (f"pl.load({ZZ}, scales, [0, 0, 0], order=[0, <2|1>])", "shape", "last axis"),
    (f"pl.move(tile(ScaleLeft, [16, 4], E8M0), <tile(Mat, [16, 32], E8M0)|{ZZ}>)", "layout", "NZ tile"),
    ("pl.load(tile(Mat, [<8|16>, 8], F32), nz, [0, 0])", "misaligned", "whole fractals"),
    ("pl.load(tile(Mat, [16, 8], F32, valid=[16, <4|8>]), nz, [0, 0])", "misaligned", "16 x 4 elements"),
    ("pl.load(tile(Mat, [16, 8], F32), nz, [0, <4|8>])", "misaligned", "whole fractals"),
    ("pl.store(nz, tile(Acc, [<32|64>, 16], F32), [0, 0])", "layout", "all 64 rows"),
    (
        f"pl.move(tile(Vec, [<8|16>, 32], F32), {ACC}, acc_to_vec_mode=Mode.DualModeSplitM)",
        "out-of-bounds",
        "16 x 32",
    ),
    (f"pl.dump_data({ACC}<|, workspace=y>)", "type", "workspace"),
]
ON_A_VECTOR_CORE = [
    ("pl.load(tile(<Mat|Vec>, [16, 16]), x, [0, 0])", "syntax", "needs a Cube core"),
    (
        f"pl.move(tile(Vec, [32, 32], F32, 8192), <{ACC}|tile(Vec, [32, 32], F32)>)",
        "syntax",
        "needs a Cube core",
    ),
    (f"<pl.matmul({ACC}, {FACTORS})|pass>", "syntax", "pl.matmul needs a Cube core"),
    (f"<pl.move(tile(Left, [32, 32]), {L1})|pass>", "syntax", "from L1 needs a Cube core"),
    (f"pl.insert({L1}, <tile(Vec, [16, 32])|{CUT}>, [0, 0])", "layout", "scrambled"),
    (f"pl.insert({L1}, {CUT}, [<17|16>, 0])", "out-of-bounds", "leaves its shape"),
    (f"pl.insert(tile(Mat, [32, 64], layout=pl.ZN), {CUT}, <[0, 16]|[48, 0]>)", "out-of-bounds", "[64, 32]"),
    (f"pl.load(<{CUT}|tile(Vec, [16, 32])>, x, [0, 0])", "layout", "keeps the layout"),
    ("pl.store(nz, tile(Vec, [16, 16], F32<|, layout=pl.NZ>), [0, 0])", "layout", "nz is NZ"),
    (f"pl.exp({CUT}, tile(Vec, [16, 32], at=1024<|, layout=pl.NZ>))", "layout", "as they lie"),
    (f"<{CUT}|tile(Vec, [16, 32])>[0, 0]", "layout", "is NZ"),
]


RULES = [("cube", *case) for case in ON_THE_CUBE] + [("vector", *case) for case in ON_A_VECTOR_CORE]


def needs_a_run(rule):
    """Valid shapes are known only when the kernel runs, and bounds and whole fractals depend on them."""
    _, text, code, _ = rule
    return code == "out-of-bounds" or (re.search(r"\bnz\b", text) and "Vec" not in text)


def variant(section, text, side):
    body = re.sub(r"<(.*?)\|(.*?)>", rf"\{side}", text)
    sections = {"cube": "pass", "vector": "pass", section: body}
    return npujax.as_function(kernel_of(**sections, annotations=ANNOTATIONS, **ARRAYS))


def errors(section, text, side):
    try:
        return variant(section, text, side).plan(*ARRAYS.values()).diagnostics
    except npujax.Error as fault:
        return fault.diagnostics


@pytest.mark.parametrize(
    ("section", "text", "code", "words"), [rule for rule in RULES if not needs_a_run(rule)]
)
def test_a_fault_is_refused_and_its_twin_is_not(section, text, code, words):
    (found,) = errors(section, text, 1)
    assert (found.code, found.severity) == (code, "error")
    assert words in found.message
    assert errors(section, text, 2) == []


@pytest.mark.sampled(1)
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(("section", "text", "code", "words"), list(filter(needs_a_run, RULES)))
def test_a_fault_stops_the_run_and_its_twin_does_not(section, text, code, words):
    found = refusal(variant(section, text, 1), **ARRAYS)
    assert found.code == code
    assert words in found.message
    variant(section, text, 2)(**ARRAYS)


@pytest.mark.usefixtures("unoptimised")
def test_a_window_is_checked_at_run_time_unless_it_is_empty():
    body = f"pl.move(tile(Left, [32, 16], valid=[rows, 16], compact=1), {L1}, [0, column])"
    kernel = kernel_of(body, rows=np.int32(0), column=np.int32(0))
    assert refusal(kernel[None, 1], 32, 8).code == "misaligned"
    assert refusal(kernel[None, 1], 32, 32).index == (0, 32)
    kernel[None, 1](0, 40)


@pytest.mark.exhaustive
def test_tiles_overlap_only_within_one_memory():
    body = """
        a, b = tile(Mat, [32, 32]), tile(Mat, [32, 32], at=1024)
        pl.load(a, x, [0, 0])
        pl.move(tile(Left, [32, 32]), a)
        pl.load(b, x, [0, 0])
    """
    (found,) = npujax.check(kernel_of(body, x=ARRAYS["x"]), ARRAYS["x"])
    assert (found.code, found.byte_range) == ("tile-overlap", (1024, 2048))
    assert "of L1" in found.message


def test_automatic_mutexes_belong_to_their_memory():
    text = """
        pl.make_tile_group(type=pl.TileType([32, 32], F16, Mat), addrs=0, depth=1, mutex_ids="auto")
        pl.make_tile_group(type=pl.TileType([32, 32], F16, <Mat|Left>), addrs=1024, depth=1, mutex_ids="auto")
    """
    assert "in part" in errors("cube", text, 1)[0].message
    assert errors("cube", text, 2) == []


def test_a_plan_has_a_map_of_each_memory_in_use():
    x = small(32, 32)
    plan = npujax.as_function(kernel_of("product(x, x, 32, 32, 32)", x=x)).plan(x)
    (entry,) = plan.to_dict()["kernels"]
    peaks = {name: (each["peak"], each["capacity"] // 1024) for name, each in entry["memories"].items()}
    assert peaks == {"L1": (0x60000 + 2048, 512), "L0A": (2048, 64), "L0B": (2048, 64), "L0C": (4096, 256)}
    assert entry["ub"]["buffers"] == []
    assert "L0C      peak 4,096 of 262,144 bytes" in str(plan)
