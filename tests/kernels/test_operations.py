"""Each native operation and its gradients, against its twin in plain JAX."""

from functools import cache

import jax
import numpy as np
import pytest

from kjbert.kernels.jax_ops import JaxOps
from kjbert.kernels.program import SELECTED, TOKENS
from kjbert.kernels.tape import Sampling
from kjbert.model.ops import RowLayout
from tests.kernels.cases import CASES, dense, draw, has_rows, run_native
from tests.kernels.conftest import AMX, INSTRUCTION_SETS, WIDE

TOLERANCES = {"float32": 3e-5, "bfloat16": 3e-5, "int16": 2e-3, "int8": 0.1}
MOST_EXAMPLES = 5


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@cache
def compiled_twin(case):
    ops = JaxOps("bfloat16" if case.precision == "bfloat16" else "float32")

    def with_gradients(layout, dy, *inputs):
        y, backward = jax.vjp(lambda *inputs: case.apply(ops, *layout, *inputs), *inputs)
        return y, *backward(dy)

    return jax.jit(with_gradients)


def run_twin(case, sample):
    """It has one capacity, so that it compiles once."""
    capacities = {TOKENS: sum(case.most_lengths), SELECTED: MOST_EXAMPLES}

    def filled(array, size, value=0):
        padding = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding, constant_values=value)

    def rows(axis, lengths):
        starts = filled(np.cumsum([0, *lengths], dtype=np.int32), MOST_EXAMPLES + 1, sum(lengths))
        keys = filled(sample.keys[axis], capacities[axis])
        return RowLayout(starts[-1], keys, np.int32(len(lengths)), starts)

    arrays = [
        filled(array, capacities.get(shape[0], len(array)))
        for array, shape in zip(sample.arrays, case.results, strict=True)
    ]
    layout = rows(TOKENS, sample.lengths), rows(SELECTED, [1] * len(sample.lengths))
    results = compiled_twin(case)((*layout, filled(sample.ids, capacities[TOKENS])), *arrays)
    return [np.asarray(r)[: len(a)] for r, a in zip(results, sample.arrays, strict=True)]


def assert_like_twin(case, library, sample):
    pairs = zip(run_native(case, library, sample), run_twin(case, sample), strict=True)
    for number, (found, expected) in enumerate(pairs):
        assert np.isfinite(expected).all()
        # By the row, so that an outlier excuses no error elsewhere.
        scale = np.abs(expected).max(-1, keepdims=True, initial=1)
        if case.precision != "float32":  # Integers round each column by its size too.
            scale = np.maximum(scale, np.abs(expected).max(0, initial=1))
        error = (np.abs(found - expected) / scale).max(initial=0)
        assert error < TOLERANCES[case.precision], f"result {number}, lengths {sample.lengths}"


def assert_same_bits(these, those):
    for one, other in zip(these, those, strict=True):
        np.testing.assert_array_equal(one.view(np.uint32), other.view(np.uint32))


@over(CASES)
def test_it_matches_its_twin_at_any_count(case, library):
    rng = np.random.default_rng(0)
    ragged = [rng.integers(1, 30, rng.integers(1, MOST_EXAMPLES + 1)).tolist() for _ in range(3)]
    for seed, lengths in enumerate([[], [1], [16, 32], *ragged, case.most_lengths]):
        assert_like_twin(case, library, draw(case, lengths, seed))


@over(CASES)
def test_rows_of_zeros_and_outliers(case, library):
    sample = draw(case, [9, 1, 20])
    for array in sample.arrays[1:]:
        array[1::3] = 0
    sample.arrays[0][::2] = 0
    assert_like_twin(case, library, sample)
    # Softmax multiplies the rounding of a score by the score's size, in both twins.
    size = 30 if case.name.startswith(("attention", "tied_words")) else 1000
    for number in range(len(case.results)):
        sample = draw(case, [9, 1, 20], number)
        sample.arrays[number].flat[[0, -1]] = size, -size
        assert_like_twin(case, library, sample)


@over([case for case in CASES if case.name.startswith(("dense", "add_norm", "gelu", "attention"))])
def test_nan_reaches_the_results(case, library):
    for number, shape in enumerate(case.results):
        sample = draw(case, [9, 1, 20])
        # Several, since dropout may take some.
        sample.arrays[number][(-1, slice(-3, None)) if has_rows(shape) else (..., -1)] = np.nan
        output, *gradients = run_native(case, library, sample)
        if number == 0:
            assert all(np.isnan(gradient).any() for gradient in gradients)
        else:
            assert np.isnan(output).any()
            np.testing.assert_array_equal(np.isnan(output), np.isnan(run_twin(case, sample)[0]))


@over(CASES)
def test_threads_and_neighbours_change_no_bit(case, library):
    sample = draw(case, [37, 11, 1, 23])
    together = run_native(case, library, sample)
    for threads in (2, 16):
        assert_same_bits(run_native(case, library, sample, threads), together)
    apart = run_native(case, library, sample.without_first_example(case))
    own = [n for n, shape in enumerate(case.results) if has_rows(shape)]
    assert_same_bits([together[n][-len(apart[n]) :] for n in own], [apart[n] for n in own])


IN_INTEGERS = [case for case in CASES if case.precision.startswith("int")]


@over(IN_INTEGERS)
def test_integers_do_not_overflow_on_parallel_operands(case, library):
    sample = draw(case, [37, 40, 1, 33, 39])
    for array, value in zip(sample.arrays, (-3, 5, -7, 0), strict=True):
        array[...] = value
    assert_like_twin(case, library, sample)


@over(IN_INTEGERS)
def test_integers_round_by_the_size_of_each_row(case, library):
    sample = draw(case, [21])
    sample.arrays[1] *= np.logspace(-10, 10, 21, dtype=np.float32)[:, None]
    sample.arrays[3][:] = 0
    _, x, kernel, _ = (array.astype(float) for array in sample.arrays)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(kernel, axis=0))
    error = np.abs(run_native(case, library, sample)[0] - x @ kernel) / sizes
    limit = {"int16": 1e-4, "int8": 1.5e-2}[case.precision]
    assert limit / 50 < error.max() < limit  # A finer precision would be below both.


@over(IN_INTEGERS)
def test_integers_do_not_make_infinity_finite(case, library):
    sample = draw(case, [8])
    sample.arrays[1][5, -1] = np.inf
    finite = np.isfinite(run_native(case, library, sample)[0])
    assert not finite[5].any() and np.delete(finite, 5, 0).all()


def test_in_int8_the_weights_gradient_is_as_exact_as_in_int16(library):
    case = dense(150, 140, "int8")
    sample = draw(case, [30, 40])
    dy, x = sample.arrays[:2]
    error = run_native(case, library, sample)[2] - x.T.astype(float) @ dy
    assert np.linalg.norm(error) < 3e-4 * np.linalg.norm(x.T @ dy)


@over(IN_INTEGERS)
def test_amx_vnni_and_the_dot_product_change_no_bit(case, libraries):
    """Without such instructions, the best instruction_set is compared with itself on other
    threads."""
    best, *_ = INSTRUCTION_SETS.values()
    *_, plainest = (
        instruction_set
        for instruction_set in INSTRUCTION_SETS.values()
        if instruction_set.header == best.header
    )
    sample = draw(case, case.most_lengths)
    for one, other in ((best.name, plainest.name), (AMX, WIDE)):
        found = run_native(case, libraries[one], sample, threads=2)
        assert_same_bits(found, run_native(case, libraries[other], sample))


def test_the_mean_of_many_sampled_gradients_is_the_exact_one(library):
    case, lengths, count = dense(5, 4, "float32"), [9, 1, 20, 6], 1000
    sample = draw(case, lengths)
    sample.arrays[0] *= np.random.default_rng(1).lognormal(size=(sum(lengths), 1))
    exact, draws = run_native(case, library, sample)[1:], []
    for seed in range(count):
        sample.keys = draw(case, lengths, seed).keys
        draws.append(run_native(case, library, sample, sampling=Sampling(1, 0.5, 1))[1:])
    assert 0.5 < np.mean([dx.any(1) for dx, *_ in draws]) < 0.8
    for expected, each in zip(exact, zip(*draws, strict=True), strict=True):
        error, spread = np.mean(each, 0) - expected, np.std(each, 0)
        assert np.linalg.norm(spread) > 0.1 * np.linalg.norm(expected)
        assert np.linalg.norm(error) < 2 * np.linalg.norm(spread) / count**0.5
