"""Puts a kernel and its launches together from a seed."""

import re
from dataclasses import dataclass

import numpy as np

from tests.simt.random_kernels import actions, loops
from tests.simt.random_kernels.draft import Draft, lines
from tests.simt.random_kernels.walks import WALKS, block_reduction, warp_to_a_row, while_stride

ACTIONS = [
    actions.divided_indices,
    actions.branch_stores,
    loops.counted_while,
    actions.row_scatter,
    actions.float_to_integer,
    loops.short_loop,
    actions.clamped_neighbours,
    actions.bad_data_index,
    actions.matrix_indices,
    actions.atomics,
    actions.masked_bad_static_index,
    actions.guarded_neighbours,
    actions.in_place,
    loops.data_trips,
    actions.gather,
    actions.row_stores,
    actions.bad_static_index,
    actions.colliding_stores,
    loops.long_loop,
    actions.warp_reduction,
    actions.masked_bad_data_index,
    loops.wrapping_while,
    loops.uncounted_while,
    actions.flat_rows,
    loops.skewed_trips,
    actions.spaced_stores,
    loops.cursor_loop,
    actions.in_place_with_nans,
    loops.leading_exit,
    actions.reversed_stores,
    loops.recurrence,
    actions.function_calls,
    loops.colliding_iterations,
]
# These mostly fault. None is added as a second action, since it would hide the first one's results.
FAULTY = (actions.bad_data_index, actions.bad_static_index, loops.wrapping_while)
SECOND_ACTIONS = [each for each in ACTIONS if each not in FAULTY]

# With the share of kernels that have each.
TRAITS = {
    "large": 0.15,  # around 16,384 threads
    "small_cache": 0.5,  # small launches run in chunks, are compacted and are retried, as large ones are
    "special_values": 0.15,  # a few NaNs, infinities and subnormals
    "count_argument": 0.2,
    "many_counts": 0.08,  # also none, a negative number and one too many
    "traced": 0.1,  # those counts, under `jax.jit`
    "order_seed": 0.08,
    "few_steps": 0.08,  # `max_steps` is about what the kernel needs
    "block_reduction": 0.08,
    "gradients": 0.12,  # these are compared too
}
FEATURES = [*(each.__name__ for each in (*WALKS, *ACTIONS)), *TRAITS]


@dataclass(frozen=True, eq=False)
class Case:
    seed: int
    features: tuple[str, ...]
    functions: str
    body: str
    blocks: int
    threads: int | tuple[int, int]
    ub: tuple[int, type] | None
    tensors: dict[str, np.ndarray]
    counts: tuple[int, ...]  # the argument `n` of each launch, which the body need not use
    options: dict[str, int]

    def __str__(self):
        tensors = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.tensors.items())
        return lines(
            f"seed {self.seed}: {' '.join(self.features)}",
            f"{self.blocks} blocks of {self.threads}, n in {self.counts}, options {self.options}",
            tensors,
            self.functions,
            self.body,
        )


def random_case(seed, *wanted):
    """Return the kernel of a seed. Given some features, it has those, and no other trait or second action."""
    assert set(wanted) <= set(FEATURES), f"the features are {FEATURES}"
    rng = np.random.default_rng(seed)
    traits = {name for name, share in TRAITS.items() if rng.random() < share}
    if wanted:
        traits = TRAITS.keys() & wanted
    draft = Draft(rng, traits)

    chosen = [each for each in ACTIONS if each.__name__ in wanted] or [ACTIONS[seed % len(ACTIONS)]]
    if not wanted and draft.chance(0.4):
        chosen.insert(draft.between(0, 1), draft.one_of(*SECOND_ACTIONS))
    walk = draft.one_of(*([each for each in WALKS if each.__name__ in wanted] or WALKS))
    if "few_steps" in traits and walk.__name__ not in wanted:
        walk = while_stride
    if walk is warp_to_a_row:
        draft.use_whole_warps()

    draft.choose_items(WALKS[walk])
    body = walk(draft, lines(*(action(draft) for action in chosen)))
    if "block_reduction" in traits:
        body = lines(block_reduction(draft), body)
    used = set(re.findall(r"\w+", body))
    return Case(
        seed=seed,
        features=(walk.__name__, *(action.__name__ for action in chosen), *sorted(traits)),
        functions=lines(*draft.functions),
        body=body,
        blocks=draft.blocks,
        threads=draft.block_shape,
        ub=draft.ub,
        tensors={name: tensor for name, tensor in draft.tensors.items() if name in used},
        counts=_counts(draft),
        options=_options(draft),
    )


def _counts(draft):
    items = draft.items
    if draft.traits.isdisjoint({"many_counts", "traced"}):
        is_fewer = "count_argument" in draft.traits and draft.chance(0.5)
        return (draft.between(1, items) if is_fewer else items,)
    # An engine may compile the first few counts as constants, so the odd ones come both early and late.
    counts = [items, 0, -3, items - 1, draft.between(1, items), draft.between(1, items)]
    if draft.chance(0.5):  # a fault is slow to compile
        counts.append(items + 1)
    return tuple(draft.rng.permutation(counts).tolist())


def _options(draft):
    options = {}
    if "order_seed" in draft.traits:
        options["order_seed"] = draft.between(0, 99)
    if "few_steps" in draft.traits:
        needed = draft.while_steps * ((draft.items + draft.lanes - 1) // draft.lanes)
        options["max_steps"] = max(1, needed + draft.one_of(-1, -1, 0, 0, 1))
    return options
