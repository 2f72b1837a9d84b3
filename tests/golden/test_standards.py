"""Each standard, on both sides of each of its thresholds."""

import ml_dtypes
import numpy as np
import pytest

import npujax
from npujax.golden.standards import find_standard
from npujax.golden.verdicts import judge

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
PRECISION = {F16: 2**-10, BF16: 2**-7, F32: 2**-13, E4M3: 2**-3, E5M2: 2**-2}
UNDER, OVER = 1 - 1e-6, 1 + 1e-6


def passes(standard, error, count=1000, *, dtype=F32, value=0.0, size=1000, **thresholds):
    """The device holds `value` everywhere, and the first `count` goldens lie `error` below it."""
    golden = np.full(size, value, np.float64)
    golden[:count] -= error
    return npujax.compare(np.full(size, value, dtype), golden, standard, **thresholds).passed


def edge(check):
    """Whether `check` passes just under its threshold, and fails just over it."""
    return check(UNDER) and not check(OVER)


def test_exact():
    golden = np.array([0.0, np.nan, np.inf, 1], F32)
    other_nan = np.array([0, 0xFFFFFFFF, 0x7F800000, 0x3F800000], np.uint32).view(F32)
    assert npujax.compare(other_nan, golden, "exact")
    assert not npujax.compare(np.nextafter(golden, F32(np.inf)), golden, "exact")
    negative_zero = golden * np.array([-1, 1, 1, 1], F32)
    assert "zeros have the other sign" in str(comparison := npujax.compare(negative_zero, golden, "exact"))
    assert not comparison and npujax.compare(negative_zero, golden, "exact", signed_zeros=0)


@pytest.mark.parametrize(
    ("standard", "dtype", "rtol", "atol", "floor"),
    [
        *(("mixed", t, x, x, {F32: 0.01, F16: 0.1, BF16: 0.1}.get(t, 1)) for t, x in PRECISION.items()),
        ("mixed-v1", F16, 2**-9, 2**-9, 0.1),
        ("mixed-v1", BF16, 2**-6, 2**-6, 1),
        ("mixed-v1", F32, 2**-10, 2**-16, 0.01),
        ("mixed-v1", E4M3, 2**-2, 2**-4, 1),
        ("mixed-v1", E5M2, 2**-1, 2**-3, 0.1),
    ],
)
def test_mixed(standard, dtype, rtol, atol, floor):
    for value in (0, 4):  # solves error = atol + rtol * |value - error|
        limit = (atol + rtol * value) / (1 + rtol if value else 1 - rtol)
        assert edge(lambda x: passes(standard, limit * x, dtype=dtype, value=value, floor=9))  # noqa: B023
    assert edge(lambda x: passes(standard, floor * x, 1, dtype=dtype, ulps=0))
    wrong = 3 * atol / (1 - rtol)
    assert passes(standard, wrong, 10, dtype=dtype) and not passes(standard, wrong, 11, dtype=dtype)


def test_mixed_allows_32_ulp_of_a_large_golden():
    assert edge(lambda x: passes("mixed", 32 * x, 1, dtype=F16, value=1500))  # an ULP is 1 there
    assert edge(lambda x: passes("mixed", 2 * x, 1, value=1e6))


@pytest.mark.parametrize(("dtype", "t"), PRECISION.items())
def test_mere_and_mare(dtype, t):
    def error(relative):  # with the golden above the device's 1
        return -relative * (1 + 1e-7) / (1 - relative)

    assert edge(lambda x: passes("mere", error(t * x), dtype=dtype, value=1))
    assert edge(
        lambda x: passes("MERE/MARE", (1 + 1e-7) * 10 * t * x / (1 + 10 * t * x), 1, dtype=dtype, value=1)
    )
    assert passes("mere", 1e-6, 1, dtype=dtype) == (10 * t > 1)  # no small value is excused


def dual(level, ours, theirs, golden=1.0, dtype=F32):
    """The errors are given in steps of 2**-16."""
    golden = np.full(len(ours), golden)
    device, second = ((golden + np.array(steps) * 2.0**-16).astype(dtype) for steps in (ours, theirs))
    return {check.name: check.passed for check in judge(device, golden, level, second=second).checks}


@pytest.mark.parametrize(("level", "mare", "mean"), [("L0", 10, 2), ("L1", 5, 1.5), ("L2", 2, 1.2)])
def test_dual_benchmark(level, mare, mean):
    theirs = [100] * 1000
    for step, fits in ((-1, True), (1, False)):
        found = dual(level, [100 * mare + step] + [0] * 999, theirs)
        assert found.pop("MARE ratio") == fits and all(found.values())
        found = dual(level, [100 * mean + step] * 1000, theirs)
        assert found["MERE ratio"] == found["RMSE ratio"] == fits
        found = dual(level, [200 * mean + step] * 250 + [0] * 750, theirs)
        assert (found["MERE ratio"], found["RMSE ratio"]) == (True, fits)


@pytest.mark.parametrize(
    ("dtype", "small", "slack"),
    [(F16, -11, -16), (BF16, -8, -16), (F32, -14, -30), (E4M3, -4, -6), (E5M2, -3, -5)],
)
def test_dual_benchmark_on_small_values(dtype, small, slack):
    def fits(golden, wrong):
        """The second is right but for rounding; the device holds zero in `wrong` places."""
        goldens = np.array([golden] * wrong + [1.0])
        device = np.array([0] * wrong + [1], dtype)
        return judge(device, goldens, find_standard("L0", skip_small=1), second=goldens).passed

    assert edge(lambda x: fits(2.0**slack * x, 3))
    assert edge(lambda x: fits(2.0**small * x, 2)) and not fits(2.0**small * UNDER, 3)


def test_dual_benchmark_measures_small_values_too():
    golden = np.linspace(0, 1, 1000)
    device = golden.astype(F32)
    device[0] = 1000
    assert not judge(device, golden, "L0", second=golden.astype(F32)).passed


def test_dual_benchmark_accepts_the_seconds_infinity_and_needs_a_second():
    golden, overflowed = np.array([1.0, 60000.0]), np.array([1, np.inf], F16)
    assert judge(overflowed, golden, "L1", second=overflowed).passed
    assert not judge(overflowed, golden, "L1", second=golden.astype(F16)).passed
    with pytest.raises(npujax.Error, match="second implementation"):
        npujax.compare(overflowed, golden, "L1")


def test_ulp():
    def steps(count, ulps, dtype=F32, size=1000):
        return passes(
            "ulp", ulps * float(ml_dtypes.finfo(dtype).eps), count, dtype=dtype, value=1.5, size=size
        )

    assert edge(lambda x: steps(1000, 64 * x))
    assert steps(49, 10_000) and not steps(50, 10_000)
    assert edge(lambda x: passes("ulp", 32 * x * 2**-23, value=1.5, mean_ulps=0))
    for dtype in (F16, BF16):
        assert edge(lambda x: steps(1000, x, dtype))  # noqa: B023
        assert steps(9, 5, dtype, 10_000) and not steps(10, 5, dtype, 10_000)
    golden = np.ones(10, F16)
    one, two = (golden + (np.arange(10) < count) for count in (1, 2))
    assert npujax.compare(one, golden, "ulp", second=two) and not npujax.compare(
        one, golden, "ulp", second=one
    )


@pytest.mark.parametrize(("dtype", "rtol"), [(F16, 1e-3), (BF16, 1e-3), (F32, 1e-4)])
def test_tolerance_with_a_share(dtype, rtol):
    assert edge(lambda x: passes("tolerance", x * (1e-8 + rtol) / (1 + rtol), dtype=dtype, value=1))
    assert edge(lambda x: passes("tolerance", x * 1e-8 / (1 - rtol), dtype=dtype))
    allowed = round(rtol * 20_000)
    assert [passes("tolerance", 9, n, dtype=dtype, size=20_000) for n in (allowed, allowed + 1)] == [
        True,
        False,
    ]
    assert passes("tolerance", 9, 50, share=0.05) and not passes("tolerance", 9, 51, share=0.05)


@pytest.mark.parametrize("standard", ["exact", "mixed", "mere", "ulp"])
def test_nans_and_infinities_must_agree(standard):
    golden = np.concatenate([[np.nan, np.inf, -np.inf, 1e6], np.ones(10_000)])
    with np.errstate(over="ignore"):
        actual = golden.astype(F16)
    assert npujax.compare(actual, golden, standard)
    for position, value in ((0, 1), (1, -np.inf), (2, np.nan), (3, -np.inf), (4, np.nan), (4, np.inf)):
        wrong = actual.copy()
        wrong[position] = value
        assert not npujax.compare(wrong, golden, standard)
        assert npujax.compare(wrong, golden, "tolerance") and npujax.compare(wrong, golden, nonfinite=1)


@pytest.mark.parametrize("standard", ["exact", "mixed", "mere", "L0", "ulp", "tolerance"])
@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_integers_must_be_equal(standard, dtype):
    info = np.iinfo(dtype)
    golden = np.array([info.max, info.min] + [0] * 20_000, dtype)
    assert npujax.compare(golden, golden, standard)
    for value, within_one in ((info.max - 1, True), (info.max - 2, False), (info.min, False)):
        actual = golden.copy()
        actual[0] = value
        assert not npujax.compare(actual, golden, standard)
        assert npujax.compare(actual, golden, standard, off_by=1).passed == within_one


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_figures_equal_those_of_plain_numpy(scale):
    rng = np.random.default_rng(0)
    golden = (rng.standard_normal(100_001) * scale).astype(F32)
    actual = (golden * (1 + 3e-4 * rng.standard_normal(golden.size))).astype(F32)
    errors = judge(actual, golden).errors
    a, g = actual.astype(np.float64), golden.astype(np.float64)
    apart = np.abs(a - g)
    relative = apart / (np.abs(g) + 1e-7)
    assert (errors.outside, errors.worst) == ((apart > 2**-13 * (1 + np.abs(g))).sum(), apart.argmax())
    expected = [apart.max(), relative.mean(), relative.max(), np.sqrt(np.mean(apart**2))]
    np.testing.assert_allclose([errors.max_error, errors.mere, errors.mare, errors.rmse], expected, rtol=1e-5)


@pytest.mark.parametrize("standard", ["exact", "mixed", "mere", "ulp", "tolerance"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_rank_0_and_empty_outputs(standard, shape):
    comparison = npujax.compare(np.ones(shape, F32), np.zeros(shape, F32), standard)
    assert comparison.passed == (shape != ()) and comparison.to_html() and str(comparison)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"standard": "mixd"}, "did you mean mixed"),
        ({"mare": 1}, "no threshold"),
        ({"share": 5}, "from 0 to 1"),
        ({"rtol": np.nan}, "must be a number"),
    ],
)
def test_a_wrong_standard_is_refused(keywords, words):
    with pytest.raises(npujax.Error, match=words):
        npujax.compare(np.ones(2), np.ones(2), **keywords)
