"""Shadow adapters, which simulate the adapters that an attacker merges with the marked one."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.errors import AdapterError
from watermarking.models.compatibility import AdaptableModel, select_compatible_modules
from watermarking.models.hooks import AdapterMixture
from watermarking.training.covariances import Covariance, Covariances

_NOISE_RANK = 2
_GENERATED_SHADOW_COUNT = 64
_MAX_CALIBRATION_ROUNDS = 6


class ShadowSampler(NamedTuple):
    """Samples shadows with a Bernoulli mask per row (the paper's equations 7 and 8)."""

    candidates: Sequence[Adapter]
    shadow_count: int
    keep_probability: float

    def sample_mixture(
        self, row_count: int, scale: float, unshadowed_fraction: float = 0.0
    ) -> AdapterMixture:
        """Sample up to `shadow_count` candidates, each with a weight of 0 or ±`scale` per row."""
        indices = torch.randperm(len(self.candidates))[: self.shadow_count].tolist()
        mask = torch.bernoulli(torch.full((row_count, len(indices)), self.keep_probability))
        mask *= torch.rand(row_count, 1) >= unshadowed_fraction
        # Both signs occur, because negating a merged suspect negates every adapter in it.
        signs = torch.randint(2, mask.shape) * 2 - 1
        return AdapterMixture([self.candidates[index] for index in indices], mask * signs * scale)


def validate_shadows(model: AdaptableModel, shadows: Sequence[Adapter]) -> list[Adapter]:
    """Return `shadows` under the model's names. Raise AdapterError unless every module fits."""
    selections = [select_compatible_modules(shadow, model) for shadow in shadows]
    for number, (_, mismatch) in enumerate(selections, start=1):
        if mismatch:
            raise AdapterError(f"cannot use shadow {number}: {mismatch}")
    return [shadow for shadow, _ in selections]


def recombine_shadows(shadows: Sequence[Adapter], rng: random.Random) -> list[Adapter]:
    """Add shadows that take each module from any of `shadows`, since a few would be overfitted."""
    choices = {}
    for name in dict.fromkeys(name for shadow in shadows for name in shadow.updates):
        updates = [shadow.updates[name] for shadow in shadows if name in shadow.updates]
        choices[name] = updates + [LowRank(update.down, -update.up) for update in updates]
    return list(shadows) + [
        Adapter({name: rng.choice(updates) for name, updates in choices.items()})
        for _ in range(_GENERATED_SHADOW_COUNT)
    ]


def make_noise_shadows(
    adapter: Adapter,
    covariances: Covariances,
    divergence_functions: Sequence[Callable[[Adapter], float]],
    target_divergence: float,
) -> list[Adapter]:
    """Sample Gaussian adapters that each cause about `target_divergence` (the paper's Way 2).

    They follow `covariances` as trained updates do. Isotropic noise of the same norm would change
    the outputs far less. Each function returns the divergence from `adapter` on one batch.
    """
    shadows = []
    for _ in range(_GENERATED_SHADOW_COUNT):
        updates = {}
        for name, (inputs, gradients) in covariances.items():
            updates[name] = LowRank(_sample_rows(inputs), _sample_rows(gradients).T)
        shadows.append(Adapter(updates))
    scale = 0.75 / math.sqrt(len(covariances))
    for _ in range(_MAX_CALIBRATION_ROUNDS):
        pairs = zip(divergence_functions, shadows, strict=False)
        divergences = [measure(adapter + shadow * scale) for measure, shadow in pairs]
        ratio = target_divergence / max(statistics.median(divergences), 1e-6)
        scale *= min(4.0, max(0.25, math.sqrt(ratio)))
        if 0.5 < ratio < 2:
            break
    return [shadow * scale for shadow in shadows]


def _sample_rows(covariance: Covariance) -> torch.Tensor:
    """Sample Gaussian rows from `covariance`, whose products with its samples have an RMS of 1."""
    rows = torch.randn(_NOISE_RANK, len(covariance.directions), device=covariance.directions.device)
    return covariance.apply_matrix_power(rows, 0.5) / math.sqrt(covariance.compute_mean_square(0.5))
