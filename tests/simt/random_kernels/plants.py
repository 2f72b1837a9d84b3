"""Small faults to plant in the passes, each with a kernel on which the comparison catches it.

A plant replaces a piece of one function's source. If that function is rewritten, plant a like fault in the
new one. If a seed no longer catches its plant, as after a change to the generator, this finds another:

    python -m tests.simt.random_kernels 0 1000 --plant NAME
"""

import __future__

import inspect
import pkgutil
import textwrap
from typing import NamedTuple

from npujax.ops import casts


class Plant(NamedTuple):
    place: str  # a module of npujax, and a function in it
    right: str
    wrong: str
    features: str  # of the kernels that may catch it
    seed: int  # of one that does

    @property
    def function(self):
        return pkgutil.resolve_name(f"npujax.{self.place}")

    def faulty_code(self):
        source = inspect.getsource(self.function)
        assert source.count(self.right) == 1, f"`{self.right}` must be in {self.place} once"
        faulty = textwrap.dedent(source.replace(self.right, self.wrong))
        module = compile(faulty, "<plant>", "exec", flags=__future__.annotations.compiler_flag)
        (code,) = filter(inspect.iscode, module.co_consts)
        return code

    def __call__(self, monkeypatch):
        """Replace the function's code, and so reach every module and table that holds the function."""
        monkeypatch.setattr(self.function, "__code__", self.faulty_code())
        # Casts are traced once for all kernels. Without this, a fault in one would be missed, or would stay.
        monkeypatch.setattr(casts, "_cast", inspect.unwrap(casts._cast))


PLANTS = {
    "counted_loop_stops_short": Plant(
        "kernel.passes.counted_loops:_stop_offset", '"le": 1', '"le": 0', "one_item counted_while", 3
    ),
    "counter_may_wrap": Plant(
        "kernel.passes.counted_loops:_assume_ends",
        "if highest_stop - 1 + longest_step > limit:",
        "if False:",
        "one_item wrapping_while",
        1,
    ),
    "function_returns_its_first_value": Plant(
        "kernel.passes.scopes:_defined_once",
        "ir.Let(statement.at, statement.result, statement.value)",
        "next(each for each in body if statement.result in each.results())",
        "one_item function_calls",
        0,
    ),
    "return_only_breaks": Plant(
        "kernel.passes.exits:with_flags",
        "has_jumped[statement.label], _TRUE",
        "has_jumped[statement.label], _FALSE",
        "one_item data_trips",
        11,
    ),
    "merge_has_a_lane_too_many": Plant(
        "simt.dense.lanes:Merge.bound", "(total - 1)", "total", "block_chunks divided_indices", 1
    ),
    "merge_of_axes_that_are_not_nested": Plant(
        "simt.dense.lanes:Merge.index",
        "value.strides.get(outer) != stride * inner.size",
        "outer not in value.strides",
        "one_item leading_exit",
        5,
    ),
    "split_rounds_down": Plant(
        "simt.dense.lanes:Lanes.split",
        "ceil_div(axis.size, size)",
        "axis.size // size",
        "grid_stride matrix_indices",
        3,
    ),
    "trim_forgets_its_start": Plant(
        "simt.dense.lanes:Lanes.trimmed", " + kept.start", "", "one_item colliding_stores", 2
    ),
    "moved_axis_stands_still": Plant(
        "simt.dense.lanes:Lanes.moved",
        "along(same)",
        "StaticIndex(0)",
        "two_dimensions matrix_indices",
        1,
    ),
    "colliding_writes_lose_their_order": Plant(
        "simt.dense.lanes:Lanes.merged",
        "lanes.unordered | {both}",
        "lanes.unordered",
        "several_items colliding_stores",
        3,
    ),
    "trim_drops_the_last_lane": Plant(
        "simt.dense.layouts:_trims",
        "else effective",
        "else effective[:-1] or effective",
        "one_item gather",
        0,
    ),
    "affine_product_forgets_a_factor": Plant(
        "simt.dense.affine:Affine.times", "own * factor", "factor", "one_item flat_rows", 0
    ),
    "wrapped_rows_are_taken_as_distinct": Plant(
        "simt.dense.accesses:_as_affine",
        "_assume_within(state, array, _LARGEST_TERM // abs(factor))",
        "pass",
        "grid_stride flat_rows",
        500,
    ),
    "row_is_checked_short_of_its_end": Plant(
        "simt.dense.partial_evaluator:_at_the_ends",
        "axis.size - 1",
        "axis.size - 2",
        "one_item flat_rows",
        98,
    ),
    "run_time_count_is_inclusive": Plant(
        "simt.dense.trips:_is_less", '"lt"', '"le"', "grid_stride gather traced", 0
    ),
    "count_past_the_tensor_is_no_fault": Plant(
        "simt.dense.trips:_up_to_a_fault",
        "state.array(first_past, I64), stop",
        "state.array(first_past, I64), state.array(start, I64)",
        "grid_stride in_place traced",
        2,
    ),
    "unrolling_drops_the_rest": Plant(
        "simt.dense.unrolling:sections", "rest, 1, rest)", "rest, 0, rest)", "one_item long_loop", 0
    ),
    "any_leading_exit_is_a_skip": Plant(
        "simt.dense.loops:_emit_with_skips",
        " or not stays_true",
        "",
        "one_item leading_exit",
        2,
    ),
    "static_while_ends_with_its_first_lane": Plant(
        "simt.dense.loops:_emit_unrolled_while",
        "if is_going is NEVER:",
        "if not state.mask.implies(is_going):",
        "one_item uncounted_while",
        1,
    ),
    "induction_trusts_the_first_step": Plant(
        "simt.dense.induction:histories",
        "each in found and found[each].equals(value)",
        "each in found",
        "one_item cursor_loop",
        1,
    ),
    "separation_misses_the_last_step": Plant(
        "simt.dense.addresses:_has_step", "// stride + 1", "// stride", "one_item recurrence", 2
    ),
    "reads_do_not_count_as_dependences": Plant(
        "simt.dense.independence:_are_disjoint",
        "for change in changes for access in accesses",
        "for change in changes for access in changes",
        "one_item recurrence",
        2,
    ),
    "joined_arms_are_swapped": Plant(
        "simt.dense.store_merging:_joined_arms",
        "condition, write.value, value",
        "condition, value, write.value",
        "one_item branch_stores",
        0,
    ),
    "stores_pass_a_read": Plant(
        "simt.dense.store_merging:_may_pass",
        "node.buffer is not buffer or",
        "node.buffer is not buffer or isinstance(node, nodes.Read) or",
        "one_item spaced_stores",
        0,
    ),
    "uneven_stores_are_stacked": Plant(
        "simt.dense.store_merging:_stack",
        "distances != [stride * number for number in range(1, len(group))]",
        "not stride",
        "one_item spaced_stores",
        0,
    ),
    "narrowing_drops_a_lane": Plant(
        "simt.dense.chunking:narrowed",
        "len(kept))",
        "max(1, len(kept) - 1))",
        "one_item gather block_reduction",
        0,
    ),
    "rest_of_the_chunks_starts_early": Plant(
        "simt.dense.chunking:in_chunks",
        "StaticIndex(steps * width)",
        "StaticIndex(steps * width - 1)",
        "grid_stride atomics small_cache",
        41,
    ),
    "stragglers_start_afresh": Plant(
        "simt.dense.compaction:_stragglers",
        "initial=each.variable",
        "initial=each.initial",
        "one_item skewed_trips small_cache",
        4,
    ),
    "stragglers_repeat_an_iteration": Plant(
        "simt.dense.repetition:_run",
        "counts, state.done,",
        "counts, state.done - 1,",
        "one_item skewed_trips small_cache",
        4,
    ),
    "retry_does_not_undo_an_update": Plant(
        "simt.dense.schedule:_undoing",
        "write.buffer in read or depends_on_data",
        "depends_on_data",
        "grid_stride in_place_with_nans small_cache",
        5,
    ),
    "retry_misses_stored_nans": Plant(
        "simt.dense.recomputation:_flagged",
        "write.buffer in fast.unchecked",
        "write.buffer not in fast.unchecked",
        "grid_stride in_place_with_nans small_cache",
        15,
    ),
    "folded_flags_are_lost": Plant(
        "simt.dense.moves:_bits_to_store",
        "value = frame.math.flagged(value, flags)",
        "frame.math.flagged(value, flags)",
        "one_item bad_data_index",
        0,
    ),
    "assert_ignores_its_mask": Plant(
        "simt.dense.elementwise:check",
        "frame.any_active(node.active, axes) & ~",
        "~",
        "one_item masked_bad_data_index",
        1,
    ),
    "reversed_slice_is_not_flipped": Plant(
        "simt.dense.boxes:from_lanes",
        "_flipped(strided, transposed(array, union(strided.axes), strided.axes))",
        "transposed(array, union(strided.axes), strided.axes)",
        "one_item reversed_stores",
        0,
    ),
    "skipped_row_is_clipped": Plant(
        "simt.common.rows:scattered", '"drop"', '"clip"', "one_item row_scatter", 1
    ),
    "step_count_forgets_while_loops": Plant(
        "simt.dense.step_count:most_steps",
        "each += 1\n",
        "each += 1 / INNER_ITERATIONS_PER_STEP\n",
        "while_stride gather few_steps",
        3,
    ),
    "stream_runs_backwards": Plant(
        "simt.dense.streaming:_for_all_steps",
        "static_part.substituted(serial, along(steps))",
        "static_part.substituted(serial, -along(steps) + (steps.size - 1))",
        "one_item long_loop gradients",
        4,
    ),
    "cast_loses_large_floats": Plant(
        "ops.casts:_low_bits",
        "significand << places | significand >> -places",
        "significand >> -places",
        "one_item float_to_integer",
        1,
    ),
}
