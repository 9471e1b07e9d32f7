"""Evidence requires decoy keys to score like noise."""

from dataclasses import replace

import numpy as np
import pytest
from fixtures.evidence import create_signed_bundle, list_disclosures, measure_tag
from fixtures.tags import create_tagged_adapter, make_realistic_adapter

from scanner.evidence.errors import FalseClaimError
from scanner.evidence.results import DECOY_COUNT, TagResult, TextResult
from watermarking.keys.packets import Packet


def test_valid_statistics_pass():
    generator = np.random.default_rng(0)
    for _ in range(5000):
        z_scores = generator.normal(size=DECOY_COUNT).tolist()
        TagResult.model_construct(decoys=z_scores).validate_decoys()
        scores = (-np.log10(generator.uniform(size=DECOY_COUNT))).tolist()
        TextResult.model_construct(decoys=scores).validate_decoys()


@pytest.mark.parametrize(
    ("result_type", "decoys"),
    [
        (TagResult, [-9.0] + [0.0] * 49),
        (TagResult, [2.0, -2.0] * 25),
        (TagResult, [1e200] * 50),
        (TextResult, [15.0] + [0.0] * 49),
        (TextResult, [1.2] * 50),
    ],
)
def test_outlier_or_inflated_variance_fails(result_type, decoys):
    with pytest.raises(FalseClaimError, match="not noise"):
        result_type.model_construct(decoys=decoys).validate_decoys()


def test_report_and_check_reject_statistic_that_matches_every_key(
    hub, cli, check, monkeypatch, tmp_path
):
    """Signs that ignore the seed simulate any defect that invalidates the bound."""
    draw_signs = Packet.draw_tag_signs
    monkeypatch.setattr(
        Packet,
        "draw_tag_signs",
        lambda self, carrier: draw_signs(replace(self, seed=bytes(32)), carrier),
    )
    tagged = create_tagged_adapter(make_realistic_adapter(77), tmp_path / "tagged")
    cli("register", tagged.key_path, "--owner", "An Owner")
    hub.publish("good/one", tagged.marked)
    cli("scan")
    exit_code, _, errors = cli("report", 1, "--out", tmp_path / "out")
    assert exit_code == 2 and "not noise" in errors[0] and not list_disclosures(tagged.key)

    result = measure_tag(tagged.marked, tagged.packets[0])
    for claimed in (result, result.model_copy(update={"decoys": ()})):
        exit_code, result = check(create_signed_bundle(tagged.key, hub, "good/one", tag=claimed))
        assert exit_code == 1 and "not noise" in result["failures"]
