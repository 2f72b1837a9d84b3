"""A case's bits in a bucket equal those of running it alone."""

import random
from collections import Counter

import numpy as np
import pytest

import npujax
from npujax.sweeps.batcher import Job
from npujax.sweeps.kinds import batcher_of
from npujax.sweeps.space import Space
from tests.numerics.kernels import reduce_kernel
from tests.random_graphs import random_kernel
from tests.support import assert_same_bits, ordinary, with_specials
from tests.sweeps import kernels

pytestmark = pytest.mark.filterwarnings("ignore::npujax.KernelWarning")


def assert_as_alone(program, cases, draw=ordinary):
    """Return the buckets that served the cases."""
    batcher, rng = batcher_of(program), np.random.default_rng(0)
    tightest = [batcher.place(sizes) for sizes in cases]
    homes = batcher.merged(Counter(tightest))
    for home in set(homes.values()):
        own = [sizes for sizes, bucket in zip(cases, tightest, strict=True) if homes[bucket] == home]
        jobs = [
            Job(
                batcher.check(sizes),
                [draw(rng, s or (), p.dtype.numpy) for s, p in zip(sizes, batcher.parameters, strict=True)],
            )
            for sizes in own
        ]
        jobs = [job for job in jobs if not job.checked.findings]
        for (_, arrays), ran in zip(jobs, batcher.run(home, jobs), strict=True):
            alone = program(*arrays)
            for got, wanted in zip(ran.results, alone if isinstance(alone, tuple) else [alone], strict=True):
                assert_same_bits(got, wanted)
    return set(homes.values())


def random_cases(program, seed, count, most):
    space, rng = Space(batcher_of(program), {}, {}), random.Random(seed)
    longest = max(round(most ** (1 / max(len(space.free), 1))), 2)
    fitted = (space.fitted(tuple(rng.randint(1, longest) for _ in space.free)) for _ in range(count))
    return [space.sizes(point) for point, _ in filter(None, fitted)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled(1)
def test_random_dynamic_kernels(seed):
    program = npujax.parse(random_kernel(seed, elements=300, dynamic=True, steps=(2, 5)).text)
    assert assert_as_alone(program, random_cases(program, seed, 2, 300))


def test_a_split_reduce_over_cores():
    program = npujax.parse(reduce_kernel(("?", 3), [0]), deterministic=False)
    (bucket,) = assert_as_alone(program, [((n, 3),) for n in (5, 9000)])
    assert bucket.padded and bucket.members == 2


def test_special_values_and_empty_tensors():
    cases = [((3, 70),), ((2, 0),), ((0, 5),)]
    assert len(assert_as_alone(npujax.parse(kernels.ROW_SUM), cases, with_specials)) == 1


def test_a_large_reduce_of_nothing_that_ignores_nans():
    text = reduce_kernel((1 << 17, "?"), [1], combiner="maxnumf", start="%empty")
    batcher = batcher_of(npujax.parse(text))
    sizes = ((1 << 17, 0),)
    (ran,) = batcher.run(batcher.place(sizes), [Job(batcher.check(sizes), [np.zeros(sizes[0], np.float32)])])
    assert np.isnan(ran.results[0]).all()


def test_a_graph_that_padding_would_spoil_is_compiled_for_each_shape():
    program = npujax.trace(lambda x: x[::-1] + x, npujax.spec("N", dtype="float32"))
    buckets = assert_as_alone(program, [((5,),), ((6,),), ((5,),)])
    assert [bucket.padded for bucket in buckets] == [(), ()]


def test_many_small_shapes_share_a_compilation():
    batcher = batcher_of(npujax.load(kernels.RMS_NORM))
    counts = Counter(batcher.place(((rows, n), (n,))) for rows in range(1, 60, 3) for n in range(1, 500, 11))
    assert len(set(batcher.merged(counts).values())) == 1


def test_rows_shorter_than_a_group_are_not_padded_to_one():
    (bucket,) = assert_as_alone(npujax.parse(kernels.ROW_SUM), [((3, 5),), ((4, 13),)], with_specials)
    assert bucket.elements == 4 * 16
