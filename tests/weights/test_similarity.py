"""Similarity to an unmarked adapter."""

from datetime import UTC, datetime

import pytest
import torch
from fixtures.tags import make_realistic_adapter

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks import edits
from watermarking.errors import AdapterError
from watermarking.weights.similarity import compute_fingerprint, run_similarity_tests

ORIGINAL, PARENT = make_realistic_adapter(0), make_realistic_adapter(1)


def measure_similarity(suspect, original=ORIGINAL, parents=()):
    fingerprint = compute_fingerprint(
        original,
        parents,
        name="original",
        owner="owner",
        sha256="0" * 64,
        published=datetime.now(UTC),
    )
    return run_similarity_tests(suspect, [fingerprint])[0].similarity


def test_similarity_is_invariant_to_remixing_rounding_and_scaling():
    assert measure_similarity(ORIGINAL) == 1
    assert (
        measure_similarity(
            edits.remix_factors(edits.round_adapter(ORIGINAL, torch.bfloat16)) * -0.3
        )
        < -0.99
    )
    assert measure_similarity(ORIGINAL + PARENT) == pytest.approx(0.5**0.5, abs=0.03)


def test_shared_initial_down_factor_gives_no_similarity():
    unrelated = Adapter(
        {
            name: LowRank(update.down, PARENT.updates[name].up)
            for name, update in ORIGINAL.updates.items()
        }
    )
    assert abs(measure_similarity(unrelated)) < 0.1


def test_parent_contribution_is_excluded():
    child, sibling = PARENT + 0.2 * ORIGINAL, PARENT + 0.2 * make_realistic_adapter(2)
    assert measure_similarity(sibling, child) > 0.9
    assert abs(measure_similarity(sibling, child, [PARENT])) < 0.1
    assert measure_similarity(PARENT, child, [PARENT]) == 0
    assert measure_similarity(child, child, [PARENT]) == 1
    with pytest.raises(AdapterError, match="nothing beyond its parents"):
        measure_similarity(PARENT, PARENT, [PARENT])


def test_copy_of_small_residual_has_full_similarity():
    child = PARENT + ORIGINAL.select_modules(list(ORIGINAL.updates)[:2])
    assert measure_similarity(child, child, [PARENT]) == 1


def test_noise_under_alias_does_not_mask_copy():
    noise = {f"model.{name}": update for name, update in (PARENT * 100).updates.items()}
    assert measure_similarity(Adapter(noise | dict(ORIGINAL.updates))) == 1
