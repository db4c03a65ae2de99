"""Each native operation and its gradients, against its twin in plain JAX.

Unless a test says otherwise, the unused rows of every input hold NaN.
"""

from dataclasses import replace

import numpy as np
import pytest

from kjbert.kernels.choice import runnable_forms
from kjbert.kernels.native import NativeOps
from kjbert.kernels.plain import PlainOps
from tests.kernels.cases import CASES, EXAMPLES, draw, has_rows, run
from tests.kernels.conftest import build_of

TOLERANCES = {"float32": 3e-5, "int16": 2e-3}


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def native(case, library, sample, threads=1, **options):
    return run(case, NativeOps(case.precision, library=library, threads=threads), sample, **options)


def full(case):
    """Lengths that leave no row unused, so that a sanitizer sees a step past the end."""
    return [37, case.longest, 1, 33, 39]


def assert_like_twin(case, library, sample):
    pairs = zip(native(case, library, sample), run(case, PlainOps(), sample), strict=True)
    for number, (found, expected) in enumerate(pairs):
        assert np.isfinite(expected).all()
        # By the row, so that an outlier excuses no error elsewhere.
        scale = np.abs(expected).max(-1, keepdims=True, initial=1)
        if case.precision == "int16":  # which rounds each column by its size too
            scale = np.maximum(scale, np.abs(expected).max(0, initial=1))
        error = (np.abs(found - expected) / scale).max(initial=0)
        assert error < TOLERANCES[case.precision], f"result {number}, lengths {sample.lengths}"


def assert_same_bits(these, those):
    for one, other in zip(these, those, strict=True):
        np.testing.assert_array_equal(one.view(np.uint32), other.view(np.uint32))


@over(CASES)
def test_it_matches_its_twin_at_any_count(case, library):
    rng = np.random.default_rng(0)
    ragged = [rng.integers(1, 30, rng.integers(1, EXAMPLES + 1)).tolist() for _ in range(4)]
    for seed, lengths in enumerate([[], [1], [16, 32], *ragged, full(case)]):
        assert_like_twin(case, library, draw(case, lengths, seed))


@over(CASES)
def test_rows_of_zeros(case, library):
    sample = draw(case, [9, 1, 20])
    for array in sample.arrays[1:]:
        array[::3] = 0
    sample.arrays[0][::2] = 0
    assert_like_twin(case, library, sample)


@over(CASES)
def test_outliers(case, library):
    # Softmax multiplies the rounding of a score by the score's size, in both twins.
    size = 30 if case.name.startswith("attention") else 1000
    for number in range(len(case.results)):
        sample = draw(case, [9, 1, 20], number)
        sample.arrays[number].flat[[0, -1]] = size, -size
        assert_like_twin(case, library, sample)


@over(CASES)
def test_the_unused_rows_change_no_bit(case, library):
    sample = draw(case, [13, 4])
    assert_same_bits(native(case, library, sample), native(case, library, sample, unused=1e30))


@over(CASES)
def test_nan_in_a_real_row_reaches_the_results(case, library):
    for number, shape in enumerate(case.results):
        sample = draw(case, [9, 1, 20])
        # Several, since dropout may take some.
        sample.arrays[number][(-1, slice(-3, None)) if has_rows(shape) else (..., -1)] = np.nan
        output, *gradients = native(case, library, sample)
        if number == 0:
            assert all(np.isnan(gradient).any() for gradient in gradients)
        else:
            assert np.isnan(output).any()
            np.testing.assert_array_equal(
                np.isnan(output), np.isnan(run(case, PlainOps(), sample)[0])
            )


@over(CASES)
def test_threads_change_no_bit(case, library):
    for lengths in ([], [2], [29, 27], full(case)):
        sample = draw(case, lengths)
        for threads in (2, 16):
            found = native(case, library, sample, threads)
            assert_same_bits(found, native(case, library, sample))


@over(CASES)
def test_an_example_does_not_depend_on_its_neighbours(case, library):
    sample = draw(case, [37, 11, 1, 23])
    together = native(case, library, sample)
    apart = native(case, library, sample.without_first_example(case))
    own = [n for n, shape in enumerate(case.results) if has_rows(shape)]
    assert_same_bits([together[n][-len(apart[n]) :] for n in own], [apart[n] for n in own])


IN_INT16 = [case for case in CASES if case.precision == "int16"]


@over(IN_INT16)
def test_int16_does_not_overflow_on_parallel_operands(case, library):
    sample = draw(case, full(case))
    for array, value in zip(sample.arrays, (-3, 5, -7, 0), strict=True):
        array[...] = value
    assert_like_twin(case, library, sample)


@over(IN_INT16)
def test_int16_rounds_by_the_size_of_each_row(case, library):
    sample = draw(case, [21])
    sample.arrays[1] *= np.logspace(-10, 10, 21, dtype=np.float32)[:, None]
    sample.arrays[3][:] = 0
    _, x, kernel, _ = (array.astype(float) for array in sample.arrays)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(kernel, axis=0))
    error = np.abs(native(case, library, sample)[0] - x @ kernel) / sizes
    assert 3e-6 < error.max() < 1e-4  # float32 would be below both


@over(IN_INT16)
def test_int16_does_not_make_infinity_finite(case, library):
    sample = draw(case, [8])
    sample.arrays[1][5, -1] = np.inf
    finite = np.isfinite(native(case, library, sample)[0])
    assert not finite[5].any() and np.delete(finite, 5, 0).all()


@over(IN_INT16)
def test_amx_and_vnni_change_no_bit(case):
    """Without those instructions, the best form is compared with itself on other threads."""
    forms = [form for form in runnable_forms() if form.header == runnable_forms()[0].header]
    sample = draw(case, full(case))
    best, plainest = build_of(forms[0]), build_of(forms[-1])
    assert_same_bits(native(case, best, sample, threads=2), native(case, plainest, sample))


@over(IN_INT16)
def test_bfloat16_rounds_as_its_twin_does(case):
    """Without AMX the twin itself runs."""
    case, library = replace(case, precision="bfloat16"), build_of(runnable_forms()[0])
    for lengths in ([1], [16, 33], full(case)):
        sample = draw(case, lengths)
        found = native(case, library, sample)
        assert_same_bits(found, native(case, library, sample, threads=3))
        for own, expected in zip(found, run(case, PlainOps("bfloat16"), sample), strict=True):
            np.testing.assert_allclose(own, expected, atol=3e-5 * np.abs(expected).max())
