"""The tail bounds against exact enumeration, SciPy and simulation."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import gamma

from watermarking.results.tail_bounds import compute_rank_log10_p


@pytest.mark.parametrize(("token_count", "pool_size"), [(1, 64), (2, 32), (3, 16), (5, 8)])
def test_bound_is_never_below_exact_tail(token_count, pool_size):
    products = np.sort(
        [
            math.prod(ranks)
            for ranks in itertools.product(range(1, pool_size + 1), repeat=token_count)
        ]
    )
    for product in np.unique(products):
        exact = np.searchsorted(products, product, side="right") / len(products)
        bound = compute_rank_log10_p(
            token_count * math.log(pool_size) - math.log(product), token_count, pool_size
        )
        assert bound >= math.log10(exact) - 1e-9


@given(surprisal=st.floats(0.01, 500), token_count=st.integers(1, 64))
def test_bound_is_at_least_as_tight_as_gamma_tail(surprisal, token_count):
    assert (
        compute_rank_log10_p(surprisal, token_count, 4096)
        <= gamma.logsf(surprisal, token_count) / math.log(10) + 1e-9
    )


@given(surprisal=st.floats(0, 500), increment=st.floats(0, 30), token_count=st.integers(1, 64))
def test_bound_is_monotonic_in_surprisal(surprisal, increment, token_count):
    assert (
        compute_rank_log10_p(surprisal + increment, token_count, 4096)
        <= compute_rank_log10_p(surprisal, token_count, 4096) + 1e-12
    )


def test_bound_is_exact_for_perfect_score():
    assert compute_rank_log10_p(16 * math.log(4096), 16, 4096) == pytest.approx(
        -16 * math.log10(4096)
    )


def test_p_values_of_uniform_ranks_are_conservative():
    ranks = np.random.default_rng(0).integers(1, 4097, size=(20_000, 16))
    surprisals = -np.log(ranks / 4096).sum(axis=1)
    log10_p_values = np.array(
        [compute_rank_log10_p(surprisal, 16, 4096) for surprisal in surprisals]
    )
    for level in (0.1, 0.01, 0.001):
        expected = level * len(log10_p_values)
        assert (log10_p_values <= math.log10(level)).sum() <= expected + 3 * math.sqrt(expected)
