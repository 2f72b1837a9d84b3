import contextlib
import itertools
import random

import pytest

from npujax.autoschedule.allocation import UbAllocation
from npujax.autoschedule.allocation.placement import place
from npujax.autoschedule.allocation.program import Block, Buffer, Instruction, Unit
from tests import corpus, vendor
from tests.autoschedule import verdicts
from tests.random_graphs import LARGE, random_kernel

ADD = """
func.func @f(%a: tensor<99999xf32>, %b: tensor<99999xf32>) -> tensor<99999xf32>
    attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {
  %0 = tensor.empty() : tensor<99999xf32>
  %1 = linalg.elemwise_binary {fun = #linalg.binary_fn<add>}
      ins(%a, %b : tensor<99999xf32>, tensor<99999xf32>) outs(%0 : tensor<99999xf32>) -> tensor<99999xf32>
  return %1 : tensor<99999xf32>
}"""


def needed(*steps, capacity=0):
    return UbAllocation(0, tuple(place(Block(list(steps)), capacity))).required_bytes


def load(buffer):
    return Instruction(Unit.DMA, (), (buffer,))


def compute(result, *inputs, in_place=False):
    return Instruction(Unit.VECTOR, inputs, (result,), may_overwrite=inputs if in_place else ())


def test_a_result_overwrites_only_a_dying_input_that_is_large_enough():
    a, same, wide = Buffer("a", 64), Buffer("same", 64), Buffer("wide", 128)
    assert needed(load(a), compute(same, a, in_place=True)) == 64
    assert needed(load(a), compute(same, a)) == 128
    assert needed(load(a), compute(wide, a, in_place=True)) == 192
    assert needed(load(a), compute(same, a, in_place=True), Instruction(Unit.DMA, (a,), ())) == 128


def test_a_buffer_from_before_a_loop_lives_through_it():
    a, b, c = (Buffer(name, 32) for name in "abc")
    body = [compute(b, a), compute(c, b)]
    assert needed(load(a), *body) == 64
    assert needed(load(a), Block(body)) == 96


def test_a_search_finds_room_that_first_fit_misses():
    tile, dot, first, second, extra = (Buffer("", size) for size in (320, 32, 320, 320, 320))
    steps = [compute(first), compute(second), load(tile), compute(second, tile)]
    steps += [
        Instruction(Unit.VECTOR, (first, second), (dot,), scratch=(extra,)),
        Instruction(Unit.DMA, (dot,), ()),
    ]
    assert needed(*steps) == 4 * 320
    assert needed(*steps, capacity=1000) == 3 * 320 + 32


@pytest.mark.parametrize("seed", range(30))
def test_buffers_that_are_live_together_never_overlap(seed):
    rng = random.Random(seed)
    buffers = [Buffer("", rng.choice((1, 32, 100, 640))) for _ in range(12)]
    steps = [
        Instruction(rng.choice(list(Unit)), tuple(rng.sample(buffers[:n], min(n, 2))), (buffer,))
        for n, buffer in enumerate(buffers)
    ]
    last = {buffer: now for now, step in enumerate(steps) for buffer in (*step.reads, *step.writes)}
    for capacity in (0, needed(*steps) - 32):
        placed = {placement.buffers[0]: placement for placement in place(Block(steps), capacity)}
        for (_, a), (born, b) in itertools.combinations(enumerate(buffers), 2):
            apart = (
                placed[a].offset + a.size <= placed[b].offset or placed[b].offset + b.size <= placed[a].offset
            )
            assert apart or last[a] < born


def test_too_few_buffers_overflow_by_what_the_compiler_says():
    assert verdicts.ours(ADD) is None
    assert verdicts.ours(ADD, max_buffer_count_tuning=-2) == 3144704 // 8


@corpus.needs_corpus
def test_recorded_verdicts_are_reproduced_to_the_byte():
    rows = list(verdicts.recorded())
    overflows = [row for row in rows if row[2]]
    for path, entries, verdict in (*overflows, *[row for row in rows if not row[2]][::6]):
        assert verdicts.ours(path.read_text(encoding="utf-8"), entries) == verdict, path.name


@vendor.needs_compiler
@pytest.mark.parametrize(("options", "flags"), verdicts.SETTINGS)
@pytest.mark.sampled(1)
def test_verdicts_equal_the_compilers(options, flags):
    pairs = []
    for seed in range(6):
        text = random_kernel(seed, elements=LARGE, dynamic=seed % 4 == 0).text
        with contextlib.suppress(verdicts.NoVerdictError):
            pairs.append((verdicts.theirs(text, flags) is None, verdicts.ours(text, **options) is None))
    assert len(pairs) >= 3
    assert [theirs for theirs, _ in pairs] == [ours for _, ours in pairs]
