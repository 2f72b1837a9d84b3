"""The public framework: legal schedules keep the bits, and illegal ones are refused by name."""

import dataclasses
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

import npujax
from npujax.autoschedule import AnyPBRScheduler, KernelInfo, PureElemwiseScheduler, Scheduler, Tiling
from tests.model.graph import Split, evaluate
from tests.numerics.checks import assert_same_results
from tests.numerics.kernels import layer_norm, reduce_kernel
from tests.random_graphs import FAMILIES, random_kernel
from tests.support import assert_same_bits, ordinary

EXAMPLES = Path(__file__).parents[2] / "examples"


class ByHand(Scheduler):
    def __init__(self, steps, tile_sizes=(1,)):
        self.steps, self.tile_sizes = steps, tile_sizes

    def tiling(self, info):
        return Tiling(self.tile_sizes)

    def schedule(self, info, tiling, schedule):
        return self.steps(schedule)


def random_steps(seed, applied):
    """Try primitives at random, and keep those that are legal."""
    rng = random.Random(seed)

    def attempt(schedule, number):
        ops = [node for node in schedule.kernel.nodes if node.outs] + schedule.outputs * 3
        op, loops = rng.choice(ops), rng.choices([*schedule.loops] or [""], k=2)
        rank = max(op.results[0].type.rank, op.inputs[0].type.rank if op.inputs else 0, 1)
        tiles = {
            axis: rng.choice([1, 2, 3]) * 32 for axis in rng.sample(range(rank), rng.randint(1, min(rank, 2)))
        }
        tiles = {axis: rng.choice([size, size // 32]) for axis, size in tiles.items()}
        names = [f"i{number}_{axis}" for axis in tiles]

        def some(loop):
            return [node for node in schedule.producers(loop) if rng.random() < 0.8]

        return rng.choice(
            [
                lambda: schedule.tile_using_for(op, tiles, names),
                lambda: schedule.tile_using_forall(op, tiles, names),
                lambda: schedule.tile_reduction(op, tiles, names),
                lambda: schedule.fuse_loops(*loops),
                lambda: schedule.coalesce_loops(*loops),
                lambda: schedule.fuse_into_containing(loops[0], some(loops[0])),
                lambda: schedule.bind_to_cores(loops[0], rng.randint(2, 5)),
            ]
        )()

    def steps(schedule):
        for number in range(40):
            try:
                schedule = attempt(schedule, number)
            except npujax.Error as refusal:
                assert refusal.diagnostics[0].code == "schedule"
        applied.extend(schedule.steps)
        return schedule

    return steps


@pytest.mark.filterwarnings("ignore::npujax.KernelWarning")
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(5)
def test_any_legal_schedule_gives_the_same_bits(seed):
    """Integer reduces, and float graphs without reduces, do not depend on the order."""
    no_reduce = tuple(family for family in FAMILIES if family != "reduce")
    kinds = {"families": no_reduce} if seed % 2 else {"floats": ()}
    drawn, applied = random_kernel(seed, elements=600, **kinds), []
    inputs = drawn.inputs(np.random.default_rng(seed))
    for variant in range(20):  # some draws leave a tile misaligned
        applied.clear()
        scheduler = ByHand(random_steps(100 * seed + variant, applied))
        program = npujax.parse(drawn.text, scheduler=scheduler, tiles_per_step=1 + seed % 3)
        if all(found.severity == "warning" for found in program.plan(*inputs).diagnostics):
            break
    assert any(step.startswith("tile") for step in applied)
    assert_same_results(program(*inputs), evaluate(drawn.text, *inputs))


def store(schedule):
    return schedule.outputs[0]


def rows(schedule):
    return schedule.tile_using_for(store(schedule), {0: 2}, ["i"])


def both_axes(schedule):
    return schedule.tile_using_for(store(schedule), {0: 2, 1: 8}, ["i", "j"])


def first_reduce(schedule):
    return next(node for node in schedule.kernel.nodes if node.op == "linalg.reduce")


def two_loops(schedule, size):
    return rows(schedule).tile_using_for(first_reduce(schedule), {0: size}, ["k"])


ILLEGAL = [
    ("cache_read", "already cached", lambda s: s.cache_read(s.kernel.args[0])),
    ("cache_write", "nothing needs it", lambda s: s.cache_write(first_reduce(s))),
    ("flatten", "before every other", lambda s: s.flatten()),
    ("tile_using_for", "use tile_reduction", lambda s: s.tile_using_for(first_reduce(s), {1: 8}, ["i"])),
    ("tile_using_for", "no axis 2", lambda s: s.tile_using_for(store(s), {2: 8}, ["i"])),
    ("tile_using_for", "positive integer", lambda s: s.tile_using_for(store(s), {0: 0}, ["i"])),
    ("tile_using_for", "a new name", lambda s: rows(s).tile_using_for(store(s), {1: 8}, ["i"])),
    ("tile_using_forall", "still whole", lambda s: rows(s).tile_using_forall(store(s), {0: 1}, ["j"])),
    ("tile_using_for", "already fused", lambda s: two_loops_after_fusing(s)),
    ("tile_reduction", "is not reduced", lambda s: s.tile_reduction(first_reduce(s), {0: 8}, ["i"])),
    ("fuse_loops", "ranges differ", lambda s: two_loops(s, 4).fuse_loops("i", "k")),
    ("fuse_loops", "needs all of", lambda s: two_loops(s, 2).fuse_loops("i", "k")),
    ("fuse_loops", "no loop 'z'", lambda s: rows(s).fuse_loops("i", "z")),
    ("coalesce_loops", "perfectly nested", lambda s: both_axes(s).coalesce_loops("j", "i")),
    (
        "coalesce_loops",
        "perfectly nested",
        lambda s: both_axes(s).fuse_into_containing("i").coalesce_loops("i", "j"),
    ),
    (
        "fuse_into_containing",
        "no untiled producer",
        lambda s: two_loops(s, 2).fuse_into_containing("k", [store(s)]),
    ),
    ("set_buffer_size", "positive integer", lambda s: s.set_buffer_size(-32)),
    ("bind_to_cores", "already bound", lambda s: both_axes(s).bind_to_cores("i", 2).bind_to_cores("j", 2)),
]


def two_loops_after_fusing(schedule):
    return rows(schedule).fuse_into_containing("i").tile_using_for(first_reduce(schedule), {0: 2}, ["k"])


@pytest.mark.parametrize(("primitive", "cause", "steps"), ILLEGAL)
def test_an_illegal_step_is_refused_by_name(primitive, cause, steps):
    with pytest.raises(npujax.Error, match=f"error.schedule.: {primitive}: .*{cause}"):
        npujax.parse(layer_norm(8, 64), scheduler=ByHand(steps)).plan().to_dict()


def test_ops_cannot_compute_in_gm():
    class WithoutLoads(ByHand):
        def pre(self, schedule):
            return schedule.cache_write()

    with pytest.raises(npujax.Error, match=r"cache_read: %\w+ is needed in UB"):
        npujax.parse(layer_norm(8, 64), scheduler=WithoutLoads(rows)).plan().to_dict()


def test_each_primitive_changes_the_nest():
    def planned(steps):
        (kernel,) = npujax.parse(layer_norm(8, 64), scheduler=ByHand(steps)).plan().to_dict()["kernels"]
        return kernel

    nests = [
        lambda s: s,
        rows,
        both_axes,
        lambda s: s.tile_using_forall(store(s), {0: 2, 1: 8}, ["i", "j"]),
        lambda s: both_axes(s).coalesce_loops("i", "j"),
        lambda s: rows(s).fuse_into_containing("i"),
        lambda s: rows(s).bind_to_cores("i", 4),
        lambda s: s.tile_reduction(first_reduce(s), {1: 16}, ["r"]),
    ]
    assert len({tuple(planned(steps)["loops"]) for steps in nests}) == len(nests)
    assert planned(nests[5])["ub"]["peak"] < planned(rows)["ub"]["peak"] / 3


def test_a_buffer_size_is_enforced():
    def codes(size):
        def steps(schedule):
            return rows(schedule).fuse_into_containing("i").set_buffer_size(size)

        return [
            found.code
            for found in npujax.parse(layer_norm(8, 64), scheduler=ByHand(steps)).plan().diagnostics
        ]

    assert (codes(512), codes(480)) == ([], ["ub-overflow"])


def test_a_reduction_on_cores_by_hand_has_the_models_bits():
    text, x = reduce_kernel((1000, 8), [0]), ordinary(np.random.default_rng(0), (1000, 8), np.float32)

    def steps(schedule):
        return (
            schedule.tile_reduction("%result", {0: 48}, ["r"]).fuse_into_containing("r").bind_to_cores("r", 3)
        )

    (expected,) = evaluate(text, x, splits={"%result": Split({0: 48}, 3)})
    assert_same_bits(npujax.parse(text, scheduler=ByHand(steps))(x), expected)


def test_the_example_scheduler():
    path = EXAMPLES / "row_scheduler.py"
    text, scheduler = layer_norm(5, 3000), runpy.run_path(str(path))["RowScheduler"]
    program = npujax.parse(text, scheduler=scheduler)
    inputs = [ordinary(np.random.default_rng(1), shape, np.float32) for shape in ((5, 3000), 3000, 3000)]
    splits = {
        each["value"]: Split({1: 1024}) for each in program.plan().to_dict()["kernels"][0]["reductions"]
    }
    assert len(splits) == 2 and len(path.read_text().splitlines()) < 60
    assert_same_results(program(*inputs), evaluate(text, *inputs, splits=splits))
    with pytest.raises(npujax.Error, match="RowScheduler recognises no kernel"):
        npujax.parse(reduce_kernel((8, 8), [0]), scheduler=scheduler)


def test_a_scheduler_takes_a_whole_graph_that_no_fusion_kind_covers():
    def function(x):
        return x.sum(0)[None, :] * x + x.sum(1)[:, None]

    specs = [npujax.spec(16, 24, dtype="int32")]
    assert len(npujax.trace(function, *specs).plan().to_dict()["kernels"]) > 1
    program = npujax.trace(function, *specs, scheduler=ByHand(lambda s: rows(s).fuse_into_containing("i")))
    x = np.arange(16 * 24, dtype=np.int32).reshape(16, 24)
    assert len(program.plan().to_dict()["kernels"]) == 1
    np.testing.assert_array_equal(program(x), function(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_pure_elemwise_tiles_one_flattened_axis(dynamic):
    spec = npujax.spec("N" if dynamic else 37, 5, 301, dtype="float32")
    program = npujax.trace(lambda a, b: (a * b + a, a - b), spec, spec, scheduler=PureElemwiseScheduler())
    a, b = ordinary(np.random.default_rng(2), (2, 37, 5, 301), np.float32)
    (kernel,) = program.plan(a, b).to_dict()["kernels"]
    assert (kernel["tiling"]["key"], kernel["anchor"]) == (100, [37 * 5 * 301])
    assert kernel["tiling"]["tile_sizes"] == [kernel["tiling"]["buffer_bytes"] // 4]
    assert_same_results(program(a, b), [a * b + a, a - b])


def test_kernel_info_can_be_extended():
    @dataclasses.dataclass(frozen=True)
    class RowInfo(KernelInfo):
        rows: int

    class TwoRows(AnyPBRScheduler):
        def analyse(self, info):
            assert info.common_axes(info.kernel.args[1]) == (False, True)
            return info.extended(RowInfo, rows=2)

        def tiling(self, info):
            return Tiling([info.rows, info.extents[1]])

    (kernel,) = npujax.parse(layer_norm(8, 64), scheduler=TwoRows()).plan().to_dict()["kernels"]
    assert kernel["tiling"]["tile_sizes"] == [2, 64]


def rows_of(size):
    return lambda s: s.tile_using_for(store(s), {0: size(s.shape(store(s))[0])}, ["i"]).fuse_into_containing(
        "i"
    )


def softmax_by(steps, **options):
    return npujax.load(EXAMPLES / "softmax.mlir", scheduler=ByHand(steps), **options)


@pytest.mark.parametrize("size", [lambda n: n // 5, lambda n: n % 13, lambda n: np.int64(6)])
def test_sizes_may_be_written_with_pythons_operators(size):
    assert softmax_by(rows_of(size)).plan((32, 64)).to_dict()["kernels"][0]["cores"][0]["grid"] == [6]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (rows_of(lambda n: n // 48), "tile_using_for: the tile size of i is 0"),
        (rows_of(lambda n: n / 5), "must be an integer"),
        (rows_of(lambda n: 2.0), "tile_using_for: a size must be a positive integer"),
        (lambda s: rows(s).bind_to_cores("i", 5), "bind_to_cores: i takes 5 of the 4 cores"),
        (
            lambda s: s.tile_reduction("%sum", {1: 8}, ["r"]).bind_to_cores("r", 2),
            "bind_to_cores: .* only in GM",
        ),
        (lambda s: s.tile_using_for("%summ", {0: 8}, ["i"]), "tile_using_for: the kernel has no value"),
        (lambda s: s.outputs[7], r"test_schedules.py:\d+: .*schedule.. raised IndexError"),
        (lambda s: None, "must return a Schedule"),
    ],
)
def test_mistakes_that_show_only_with_sizes(steps, cause):
    with pytest.raises(npujax.Error, match=cause):
        softmax_by(steps, block_dim=4).plan((32, 64)).to_dict()


def test_a_scheduler_is_offered_the_vector_kernels_around_a_matmul():
    spec = npujax.spec(16, 16, dtype="float32")
    program = npujax.trace(lambda x, w: (x + 1) @ w + 1, spec, spec, scheduler=PureElemwiseScheduler)
    assert "PureElemwiseScheduler" in [
        kernel.get("scheduler") for kernel in program.plan().to_dict()["kernels"]
    ]
