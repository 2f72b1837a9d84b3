"""UB capacity and alignment for graphs."""

import itertools
import re

import numpy as np
import pytest

import npujax
from tests.autoschedule.test_schedules import ByHand
from tests.numerics.kernels import kernel, one_op_kernel, reduce_kernel, tensor
from tests.random_graphs import LARGE, random_kernel

ADD = "linalg.elemwise_binary {fun = #linalg.binary_fn<add>}"


def add(*shape, **options):
    return npujax.parse(one_op_kernel(ADD, shape, ["f32", "f32"], "f32"), **options)


def ub_of(program):
    return program.plan().to_dict()["kernels"][0]["ub"]


def test_two_live_buffers_that_do_not_fit():
    """Field case 1."""
    program = add(48000, tile_sizes=[48000])
    (found,) = npujax.check(program)
    assert (found.code, found.severity) == ("ub-overflow", "error")
    assert "384,000 of 196,608 bytes" in found.message
    assert re.findall(r"(%\w)\.load: 48000xf32, 192,000 bytes", found.message) == ["%a", "%b"]
    assert "the largest tile that fits is 24576" in found.help
    assert (ub_of(program)["peak"], ub_of(program)["capacity"]) == (384000, 196608)
    assert npujax.check(program, tile_sizes=[24576]) == []
    assert [each.code for each in npujax.check(program, tile_sizes=[24584])] == ["ub-overflow"]
    with pytest.raises(npujax.Error, match="ub-overflow"):
        program(*np.ones((2, 48000), np.float32))


def test_the_capacity_is_the_targets():
    assert npujax.check(add(48000, tile_sizes=[32000], target="Ascend310B1")) == []
    assert [found.code for found in npujax.check(add(48000, tile_sizes=[32000]))] == ["ub-overflow"]


def by_hand(schedule):
    tiled = schedule.tile_using_for(schedule.outputs[0], {0: 1}, ["i"])
    return tiled.fuse_into_containing("i")


@pytest.mark.parametrize(
    "options", [{"tile_sizes": [1, 256, 256]}, {"scheduler": ByHand(by_hand, [1, 256, 256])}]
)
def test_a_copy_scheduled_by_hand_names_the_axis_to_split(options):
    """Field case 2."""
    text = one_op_kernel("linalg.copy", (4, 256, 256), ["f32"], "f32")
    (found,) = npujax.check(npujax.parse(text, **options))
    assert found.code == "ub-overflow" and "262,144 of 196,608" in found.message
    assert "split axis 1" in found.help


def test_the_map_shows_logical_and_padded_bytes_apart():
    """Field case 3. Rows of two floats are padded to 32 bytes where an op needs them aligned."""
    program = npujax.parse(reduce_kernel((64, 2, 2, 2, 2, 2, 2), [6]))
    load = next(buffer for buffer in ub_of(program)["buffers"] if buffer["name"] == "%a.load")
    rows = np.prod(load["shape"][:-1])
    assert (load["logical_bytes"], load["padded_bytes"]) == (8 * rows, 32 * rows)
    assert re.search(rf"{32 * rows:,} +{8 * rows:,}  %a.load", str(program.plan()))


@pytest.mark.parametrize(("tiles", "codes"), [([4, 100], ["misaligned"]), ([4, 96], []), ([3, 1000], [])])
def test_forced_tiles_must_start_on_32_bytes(tiles, codes):
    assert [found.code for found in npujax.check(add(16, 1000), tile_sizes=tiles)] == codes


def test_forced_tiles_keep_a_transposes_size_alignment():
    source, result = tensor((300, 500), "f32"), tensor((500, 300), "f32")
    line = f"%result = linalg.transpose ins(%a : {source}) outs(%empty : {result}) permutation = [1, 0]"
    program = npujax.parse(kernel([source], result, line))
    (found,) = npujax.check(program, tile_sizes=[24, 64])
    assert found.code == "misaligned" and "multiple of 16" in found.message
    assert npujax.check(program, tile_sizes=[32, 64]) == []


def test_a_second_buffer_counts():
    single, double = (
        ub_of(add(4096, 64, tile_sizes=[8, 64], multi_buffer=on))["peak"] for on in (False, True)
    )
    assert (single, double) == (2 * 2048, 3 * 2048)


def test_the_compilers_overflow_is_an_error_when_compiled_and_else_a_warning():
    """The compiler answers "requires 3144704 bits" for this kernel."""
    program = add(1 << 20, max_buffer_count_tuning=-2)
    compiled = program.with_options(mode="compiled")
    assert [(found.code, found.severity) for found in npujax.check(compiled)] == [("ub-overflow", "error")]
    assert ub_of(compiled)["peak"] == 3144704 // 8
    found = npujax.check(program, tile_sizes=[1024])
    assert [(each.code, each.severity) for each in found] == [("ub-overflow", "warning")]


@pytest.mark.parametrize("seed", range(40))
def test_live_buffers_are_aligned_and_never_overlap(seed):
    drawn = random_kernel(seed, elements=LARGE)
    for entry in npujax.parse(drawn.text, multi_buffer=seed % 2 == 0).plan().kernels:
        planned = entry.to_dict()
        buffers = planned["ub"]["buffers"]
        assert all(b["offset"] % 32 == 0 and b["logical_bytes"] <= b["padded_bytes"] for b in buffers)
        assert planned["ub"]["peak"] == max(b["offset"] + b["padded_bytes"] for b in buffers)
        for a, b in itertools.combinations(sorted(buffers, key=lambda buffer: buffer["offset"]), 2):
            at_once = a["live"][0] <= b["live"][1] and b["live"][0] <= a["live"][1]
            assert not at_once or a["offset"] + a["padded_bytes"] <= b["offset"]
