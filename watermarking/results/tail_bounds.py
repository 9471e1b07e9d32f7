"""Upper bounds on the p-value of a score, for any suspect made without the key."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

_EXPONENTS = np.geomspace(1e-2, 64, 256)
"""The values of t over which Chernoff's bound is minimized."""


def compute_rank_log10_p(surprisal: float, token_count: int, pool_size: int) -> float:
    """Bound the probability that Σ -ln(rank / pool_size) over uniform ranks reaches `surprisal`.

    Each term is stochastically below an exponential, which gives the Gamma tail. Chernoff's
    bound on the discrete ranks is far tighter once many ranks are near 1. Both bound the same
    tail, so the smaller one is valid.
    """
    if surprisal <= 0:
        return 0.0
    log_terms = np.arange(token_count) * math.log(surprisal) - _compute_log_factorials(token_count)
    gamma = np.logaddexp.reduce(log_terms) - surprisal
    chernoff = np.min(token_count * _compute_rank_log_moments(pool_size) - _EXPONENTS * surprisal)
    return min(0.0, float(gamma), float(chernoff)) / math.log(10)


def compute_draw_log10_p(
    surprisal: float, scores: Sequence[Sequence[float]], pool_size: int
) -> float:
    """Compute Chernoff's bound, where every uniform draw scores one of its `scores`, or else 0."""
    log_moments = sum(_compute_draw_log_moments(tuple(sorted(row)), pool_size) for row in scores)
    return min(0.0, float(np.min(log_moments - _EXPONENTS * surprisal))) / math.log(10)


@lru_cache(maxsize=1024)
def _compute_draw_log_moments(scores: tuple[float, ...], pool_size: int) -> NDArray[np.float64]:
    """Compute ln E[exp(t · score)] of one uniform draw, for each t in _EXPONENTS."""
    log_sums = np.logaddexp.reduce(_EXPONENTS[:, None] * np.array(scores), axis=1)
    moments: NDArray[np.float64] = np.logaddexp(log_sums, math.log(pool_size - len(scores)))
    return moments - math.log(pool_size)


@cache
def _compute_log_factorials(count: int) -> NDArray[np.float64]:
    return np.cumsum(np.log(np.arange(count).clip(min=1)))


@cache
def _compute_rank_log_moments(pool_size: int) -> NDArray[np.float64]:
    """Compute ln E[(pool_size / rank)^t] for each t in _EXPONENTS."""
    powers = np.arange(1.0, pool_size + 1) ** -_EXPONENTS[:, None]
    moments: NDArray[np.float64] = np.log(powers.mean(axis=1)) + _EXPONENTS * math.log(pool_size)
    return moments
