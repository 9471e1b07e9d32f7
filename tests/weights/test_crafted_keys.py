"""The tag's bound for a claimant who has seen the suspect and selects all but the key's signs."""

import math
import random
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks.edits import map_updates
from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.carriers import Carrier, PacketCarriers, TagPart
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key
from watermarking.keys.packets import Packet
from watermarking.results.trials import DetectionResult, SignTrial
from watermarking.results.verdicts import ReleaseResult, compute_verdict, is_possible_lead
from watermarking.weights.tag.scoring import MIN_RELEASES_TO_ESTIMATE, run_tag_tests

OUTPUT_SIZE, INPUT_SIZE = 24, 256
MODULES = [f"layers.{index}.q_proj" for index in range(4)]
KEY_COUNT = 48
PACKET_SUBSETS = [subset for size in range(1, 5) for subset in combinations(range(4), size)]
MAGNITUDES = [1e-44, 1e-39, 1e-30, 1e-18, 1.0, 1e18, 1e30, 1e37]
UNDERFLOW_SCALE = 10**-20.8
"""At this column scale, float32 rounds all but a few squares of X to zero."""


def create_suspect(column_scales, rank=4, down_scale=1.0, up_scale=1.0, alias_scales=()):
    """Create a random adapter whose first input column is scaled by one value for each module."""
    generator = torch.Generator().manual_seed(0)
    updates = {}
    for module, column_scale in zip(MODULES, column_scales, strict=True):
        down = torch.randn(rank, INPUT_SIZE, generator=generator)
        up = torch.randn(OUTPUT_SIZE, rank, generator=generator) * up_scale
        down[:, 0] *= column_scale
        for depth, alias_scale in enumerate([1.0, *alias_scales]):
            updates["model." * depth + module] = LowRank(down * down_scale, up * alias_scale)
    return Adapter(updates)


def create_tag(suspect, kind="one_hot"):
    """Create a tag with one carrier a packet, for the module of the same index."""
    packets = []
    for module in MODULES:
        right = np.zeros((2, INPUT_SIZE), np.int8)
        left = np.random.default_rng(0).integers(-128, 128, (2, OUTPUT_SIZE), np.int8)
        if kind == "one_hot":
            right[0, 0] = 127
        elif kind == "duplicate_rows":
            right[:, 0] = -128
        elif kind == "suspect_rows":
            rows = suspect.updates[module].down[:2].double()
            right[:] = (127 * rows / rows.abs().max()).round().numpy()
        packets.append(PacketCarriers(carriers=(Carrier.from_rows(module, right, left),)))
    return TagPart(packets=tuple(packets))


def draw_releases(tag):
    rng = random.Random(0)
    return [
        [
            Packet(index, rng.randbytes(32), None, carriers)
            for index, carriers in enumerate(tag.packets)
        ]
        for _ in range(KEY_COUNT)
    ]


def assert_scores_are_noise(results):
    """Assert the bounds of a standard normal z, for every subset of packets."""
    for subset in PACKET_SUBSETS:
        z_scores = np.array(
            [trial.compute_z(subset) for result in results for trial in result.trials]
        )
        assert np.abs(z_scores).max() < 5
    best_log10_p = min(
        trial.compute_best_log10_p() for result in results for trial in result.trials
    )
    assert -8 < best_log10_p <= 0
    for result in results:
        assert DetectionResult.model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize("skip_estimate", [True, False])
def test_one_hot_carrier_scores_like_noise_for_every_column_scale(skip_estimate):
    for exponent in np.arange(16, 26, 0.5):
        suspect = create_suspect([10.0**-exponent] * 4)
        releases = draw_releases(create_tag(suspect))
        assert_scores_are_noise(run_tag_tests(suspect, releases, skip_estimate=skip_estimate))


@settings(max_examples=40)
@given(
    column_scales=st.lists(
        st.sampled_from([0.0, 1e-44, 1e-30, 1e-23, 1e-22, UNDERFLOW_SCALE, 1e-10, 1e-9, 1.0]),
        min_size=4,
        max_size=4,
    ),
    rank=st.sampled_from([2, 4, 32, INPUT_SIZE]),
    down_scale=st.sampled_from(MAGNITUDES),
    up_scale=st.sampled_from(MAGNITUDES),
    alias_scales=st.sampled_from([(), (1.0,) * 7, (-1.0,), (-1.0 + 1e-7,)]),
    kind=st.sampled_from(["one_hot", "duplicate_rows", "suspect_rows", "zeros"]),
    skip_estimate=st.booleans(),
)
@example([UNDERFLOW_SCALE] * 4, 4, 1.0, 1.0, (), "one_hot", True)
@example([1e-21] * 4, 4, 1e30, 1e-30, (1.0,) * 7, "duplicate_rows", True)
def test_crafted_keys_score_like_noise_at_extreme_magnitudes(
    column_scales, rank, down_scale, up_scale, alias_scales, kind, skip_estimate
):
    suspect = create_suspect(column_scales, rank, down_scale, up_scale, alias_scales)
    releases = draw_releases(create_tag(suspect, kind))[:MIN_RELEASES_TO_ESTIMATE]
    assert_scores_are_noise(run_tag_tests(suspect, releases, skip_estimate=skip_estimate))


def test_sum_of_squares_is_accurate_below_the_float32_range():
    """X is proportional to the column's scale, so ΣX² must be proportional to its square."""

    def compute_energy(column_scale):
        suspect = create_suspect([column_scale] * 4)
        (result,) = run_tag_tests(suspect, draw_releases(create_tag(suspect))[:1])
        (trial,) = (
            trial
            for trial in result.trials
            if (trial.score, trial.operation) == ("product", "addition")
        )
        return trial.packet_sums[0][1]

    assert compute_energy(1e-28) / compute_energy(1e-8) == pytest.approx(1e-40, rel=1e-4, abs=0)


def test_verify_clears_an_unmarked_adapter_with_a_near_zero_column(cli, tmp_path):
    suspect = create_suspect([UNDERFLOW_SCALE] * 4)
    write_peft(suspect, tmp_path / "suspect", "no/such-base")
    for seed in range(24):
        key = Key(secret=f"{seed:064x}").with_release(None, "0" * 64, create_tag(suspect))
        save_key(key, key_path := tmp_path / f"{seed}.key")
        exit_code, (line,), _ = cli("verify", tmp_path / "suspect", "--key", key_path)
        assert (exit_code, line.split()[0]) == (0, "no_match")


@pytest.mark.parametrize(
    "sums",
    [
        {0: (3e-21, 1.4e-45)},
        {0: (1e-20, 1e-40), 1: (5e-19, 0.0)},
        {0: (5e-19, 1e-39), 1: (0.0, 0.0), 2: (-1e-23, 1e-44)},
    ],
)
def test_stored_result_with_underflowed_sums_is_no_match(sums):
    stored = DetectionResult(
        test="tag", trials=(SignTrial(operation=None, score="span", packet_sums=sums),)
    )
    result = DetectionResult.model_validate_json(stored.model_dump_json())
    assert compute_verdict([ReleaseResult(release=1, result=result)]).verdict == "no_match"
    assert not is_possible_lead(result)


def test_underflowed_sum_leaves_the_other_packets_unchanged():
    sums = {0: (1e-20, 0.0), 1: (30.0, 4.0), 2: (20.0, 5.0)}
    trial = SignTrial(operation=None, score="span", packet_sums=sums)
    assert (trial.compute_z([0]), trial.compute_z([0, 1]), trial.compute_z()) == (
        0,
        15,
        50 / math.sqrt(9),
    )


@pytest.mark.parametrize(
    ("down_scale", "up_scale"), [(1e30, 1e-30), (1e-30, 1e30), (1e-30, 1e-30), (1e30, 1e30)]
)
def test_marked_copy_matches_at_extreme_magnitudes(tagged, down_scale, up_scale):
    suspect = map_updates(
        tagged.marked, lambda update: LowRank(update.down * down_scale, update.up * up_scale)
    )
    expected = Detector().examine(tagged.marked, tagged.key)
    finding = Detector().examine(suspect, tagged.key)
    assert (finding.verdict, finding.operation) == ("match", "addition")
    assert finding.log10_p == pytest.approx(expected.log10_p, rel=0.01)
