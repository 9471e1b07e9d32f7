"""The weight tag: robustness, null distribution and format."""

import math
import random
from itertools import product

import numpy as np
import pytest
import torch
from fixtures.bases import compute_dense_updates
from fixtures.tags import LAYOUT, create_tagged_adapter, make_realistic_adapter
from hypothesis import given
from hypothesis import strategies as st

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks import edits
from watermarking.attacks.edits import merge_adapters, merge_factors
from watermarking.detection.detector import Detector
from watermarking.errors import WeakMarkError
from watermarking.keys.carriers import Carrier, PacketCarriers, TagPart
from watermarking.keys.key import Key
from watermarking.keys.packets import Packet
from watermarking.weights.tag.scoring import MIN_RELEASES_TO_ESTIMATE, run_tag_tests


def project_on_eight_inputs(update):
    """Keep eight input directions, as a thief would who knows those that the task uses."""
    basis = torch.linalg.qr(torch.randn(update.shape[1], 8)).Q
    return LowRank(update.down @ basis @ basis.T, update.up)


OTHER_ADAPTERS = [make_realistic_adapter(seed) for seed in range(1, 10)]
ATTACKS = {
    "copy": lambda adapter: adapter,
    "fp16": lambda adapter: edits.round_adapter(adapter, torch.float16),
    "bf16": lambda adapter: edits.round_adapter(adapter, torch.bfloat16),
    "remixed": edits.remix_factors,
    "low weight among nine": lambda adapter: merge_adapters(
        adapter, OTHER_ADAPTERS, "addition", 0.02
    ),
    "half the modules": lambda adapter: edits.drop_modules(adapter, 0.5, random.Random(0)),
    "padded": edits.pad_rank,
    "a quarter of the rank": lambda adapter: edits.select_directions(adapter, slice(2)),
    "top directions removed": lambda adapter: edits.select_directions(adapter, slice(2, None)),
    "pruned": lambda adapter: edits.prune_adapter(adapter, 0.9),
    "svd merge": lambda adapter: edits.select_directions(
        merge_adapters(adapter, OTHER_ADAPTERS[:3], "addition"), slice(8)
    ),
    "linear merge": lambda adapter: merge_factors([adapter, *OTHER_ADAPTERS[:3]], "linear"),
    "ties merge": lambda adapter: merge_factors([adapter, *OTHER_ADAPTERS[:3]], "ties"),
    "eight inputs": lambda adapter: edits.map_updates(adapter, project_on_eight_inputs),
    "scaled by 1e18": lambda adapter: edits.map_factors(adapter, lambda factor: factor * 1e18),
}


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("operation", ["addition", "negation"])
def test_tag_survives_attack_and_identifies_operation(tagged, attack, operation):
    torch.manual_seed(0)
    suspect = ATTACKS[attack](merge_adapters(tagged.marked, [], operation))
    finding = Detector().examine(suspect, tagged.key)
    assert (finding.verdict, finding.operation) == ("match", operation)


def test_tag_is_small_and_preserves_up_factor(tagged):
    marked_updates = compute_dense_updates(tagged.marked)
    for name, original in compute_dense_updates(tagged.original).items():
        assert 0.05 < (marked_updates[name] - original).norm() / original.norm() < 0.15
        assert torch.equal(tagged.marked.updates[name].up, tagged.original.updates[name].up)


def draw_packets(part, rng):
    return [
        Packet(index, rng.randbytes(32), None, group) for index, group in enumerate(part.packets)
    ]


@pytest.mark.parametrize(
    ("suspect", "min_releases"),
    # An aliased module is always scored exactly, even if the estimator is enabled.
    [*product(["original", "marked", "other", "constant"], [1, 10**6]), ("aliased", 1)],
)
def test_z_scores_are_standard_normal_under_random_keys(tagged, suspect, min_releases, monkeypatch):
    monkeypatch.setattr("watermarking.weights.tag.scoring.MIN_RELEASES_TO_ESTIMATE", min_releases)
    modules = list(LAYOUT)[:6]
    original = tagged.original.select_modules(modules)
    suspects = {
        "original": original,
        "marked": tagged.marked.select_modules(modules),
        "other": OTHER_ADAPTERS[0].select_modules(modules),
        "constant": edits.map_factors(original, torch.ones_like),
        # Each alias is scored separately under each key, so one module keeps the test short.
        "aliased": Adapter(
            {"model." * depth + modules[0]: original.updates[modules[0]] for depth in range(4)}
        ),
    }
    rng = random.Random(0)
    part = tagged.key.releases[0].tag
    releases = [draw_packets(part, rng) for _ in range(600)]
    results = run_tag_tests(suspects[suspect], releases, sample=suspects[suspect].layout)
    trial_count = min(len(result.trials) for result in results)
    z_scores = np.array(
        [[trial.compute_z() for trial in result.trials[:trial_count]] for result in results]
    )
    assert np.abs(z_scores.mean(axis=0)).max() < 0.2
    is_scored = z_scores.any(axis=0)
    assert is_scored[:3].all() and np.abs(z_scores.std(axis=0)[is_scored] - 1).max() < 0.15
    assert min(result.compute_log10_p() for result in results) > -3


def make_rows_nearly_parallel(update):
    """Refactor `update` by adding one large row to every row of A, and canceling it in B."""
    large_row = torch.nn.functional.normalize(torch.randn(1, update.shape[1])) * 1e6
    up = torch.cat([-update.up.sum(dim=1, keepdim=True), update.up], dim=1)
    return LowRank(
        torch.cat([large_row, large_row + torch.nn.functional.normalize(update.down)]), up
    )


EDITS = ATTACKS | {
    "nearly parallel rows": lambda adapter: edits.map_updates(adapter, make_rows_nearly_parallel)
}


@pytest.mark.parametrize("attack", EDITS)
def test_estimator_rescores_copy_exactly_and_approximates_others(tagged, attack):
    torch.manual_seed(0)
    rng = random.Random(0)
    modules = list(LAYOUT)[:16]
    suspect = EDITS[attack](tagged.marked).select_modules(modules)
    tag = tagged.key.releases[0].tag
    releases = [*(draw_packets(tag, rng) for _ in range(MIN_RELEASES_TO_ESTIMATE)), tagged.packets]
    assert run_tag_tests(suspect, releases)[-1] == run_tag_tests(suspect, releases[-1:])[0]
    innocent = EDITS[attack](OTHER_ADAPTERS[8]).select_modules(modules)
    sampled, complete = (
        run_tag_tests(innocent, releases, sample) for sample in (innocent.layout, None)
    )
    for index, exact in enumerate(run_tag_tests(innocent, releases[:3])):
        for estimated_trial, exact_trial in zip(sampled[index].trials, exact.trials, strict=False):
            assert estimated_trial.compute_z() == pytest.approx(exact_trial.compute_z(), abs=0.2)
        assert (
            complete[index].find_best_trial().compute_log10_p()
            == sampled[index].find_best_trial().compute_log10_p()
        )


def test_low_weight_copy_matches_in_high_rank_merge(tagged):
    merged = Adapter(
        {
            name: LowRank.sum([adapter.updates[name] for adapter in OTHER_ADAPTERS])
            for name in LAYOUT
        }
    )
    suspect = (
        merged + make_realistic_adapter(10) + make_realistic_adapter(11) - 0.02 * tagged.marked
    )
    assert next(iter(suspect.updates.values())).rank > 64
    finding = Detector().examine(suspect, tagged.key)
    assert (finding.verdict, finding.operation) == ("match", "negation")


def test_original_of_tagged_adapter_does_not_match(tmp_path):
    for seed in range(3):
        tagged_copy = create_tagged_adapter(OTHER_ADAPTERS[seed], tmp_path / str(seed))
        assert Detector().examine(OTHER_ADAPTERS[seed], tagged_copy.key).verdict == "no_match"


@given(
    field=st.sampled_from(["right", "left", "module", "subset"]),
    index=st.integers(0, 2**20),
)
def test_any_carrier_change_redraws_all_packet_signs(tagged, field, index):
    packet = tagged.packets[0]
    unchanged, last = packet.tag.carriers[:-1], packet.tag.carriers[-1]
    arrays = {"right": last.decode_right_rows().copy(), "left": last.decode_left_rows().copy()}
    if field in arrays:
        arrays[field].reshape(-1)[index % arrays[field].size] ^= 1
    changed = Carrier.from_rows(last.module + "x" if field == "module" else last.module, **arrays)
    carriers = PacketCarriers(
        carriers=unchanged if field == "subset" else (*unchanged, changed), links=packet.tag.links
    )
    forged = Packet(0, packet.seed, None, carriers)
    assert forged.hash != packet.hash
    assert (
        abs((forged.draw_tag_signs(unchanged[0]) * packet.draw_tag_signs(unchanged[0])).mean())
        < 0.1
    )


def test_duplicate_module_carrier_is_rejected(tagged):
    packets = tagged.key.releases[0].tag.packets
    with pytest.raises(ValueError, match="two carriers"):
        TagPart(packets=(packets[0], *packets[:3]))


def test_signs_match_reference_vector():
    def create_carriers(name):
        rows = np.arange(1, 17, dtype=np.int8)[None]
        return PacketCarriers(carriers=(Carrier.from_rows(name, rows, rows[:, :2]),))

    part = TagPart(packets=tuple(map(create_carriers, "abcd")))
    key = Key(secret=bytes(range(32)).hex()).with_release(None, "00" * 32, part, bound=False)
    signs = key.derive_packets(key.releases[0])[1].draw_tag_signs(part.packets[1].carriers[0])
    assert "".join("+" if sign > 0 else "-" for sign in signs[0]) == "--++-+-++++---++"
    assert (
        key.releases[0].commitment
        == "ad6e7ef81234c1ffa1fda236e95186e86a2a63b60f425e5acdb0126e66fb84e2"
    )


def test_zero_columns_stay_zero(tmp_path):
    mask = torch.arange(384) % 2
    sparse = edits.map_updates(
        make_realistic_adapter(3), lambda update: LowRank(update.down * mask, update.up)
    )
    for update in create_tagged_adapter(sparse, tmp_path).marked.updates.values():
        assert not update.down[:, ::2].any()


@pytest.mark.parametrize(
    "adapter",
    [make_realistic_adapter(0) * 0, make_realistic_adapter(0).select_modules(list(LAYOUT)[:3])],
)
def test_adapter_with_too_few_nonzero_modules_is_rejected(tmp_path, adapter):
    with pytest.raises(WeakMarkError, match="needs 4 modules"):
        create_tagged_adapter(adapter, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["original"]


def test_retagged_adapter_matches_its_new_release(tmp_path):
    first = create_tagged_adapter(make_realistic_adapter(0), tmp_path)
    (tmp_path / "marked").rename(tmp_path / "first")
    fine_tuned = edits.map_factors(
        first.marked, lambda factor: factor + 0.2 * factor.std() * torch.randn_like(factor)
    )
    second = create_tagged_adapter(fine_tuned, tmp_path)
    assert second.key.releases[0] == first.key.releases[0]
    findings = [Detector().examine(version.marked, second.key) for version in (first, second)]
    assert [finding.release for finding in findings] == [1, 2]
    assert math.isfinite(findings[1].log10_p)


def test_full_rank_padding_does_not_mask_low_weight_copy(tagged):
    padding = LowRank(torch.eye(384), torch.full((192, 384), 1e-20))
    suspect = merge_adapters(tagged.marked, OTHER_ADAPTERS[:3], "addition", 0.02)
    suspect = edits.map_updates(suspect, lambda update: LowRank.sum([update, padding]))
    assert Detector().examine(suspect, tagged.key).log10_p < -1000
