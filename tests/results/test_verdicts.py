"""Combining detection results into a verdict."""

import math

import pytest

from watermarking.results.trials import DetectionResult, SignTrial, Trial
from watermarking.results.verdicts import UNKNOWN_OPERATION_REASON, ReleaseResult, compute_verdict

MAX_SURPRISAL, NULL_MEAN = 16 * math.log(4096), 16.0


def create_trigger_result(*surprisals, operation="addition", skip_message=None):
    trial = Trial(
        operation=operation,
        score="plain",
        scale=1,
        modules="all",
        packet_sums=dict(enumerate(surprisals)),
    )
    return DetectionResult(trials=(trial,), skip_message=skip_message)


def combine_releases(*results, **options):
    return compute_verdict(
        [
            ReleaseResult(release=number, result=result, **options)
            for number, result in enumerate(results, start=1)
        ]
    )


@pytest.mark.parametrize(
    ("surprisal", "verdict"), [(NULL_MEAN, "no_match"), (33, "lead"), (40, "match")]
)
def test_verdict_follows_thresholds(surprisal, verdict):
    assert combine_releases(create_trigger_result(*[surprisal] * 4)).verdict == verdict


def test_p_value_is_corrected_for_trials_and_releases():
    result = create_trigger_result(*[MAX_SURPRISAL] * 4)
    assert combine_releases(result).log10_p == pytest.approx(
        -64 * math.log10(4096) + math.log10(1024)
    )
    assert combine_releases(result, result).log10_p == pytest.approx(
        combine_releases(result).log10_p + math.log10(2)
    )


def test_incomplete_test_neither_clears_nor_hides_match():
    assert (
        combine_releases(create_trigger_result(*[NULL_MEAN] * 4, skip_message="NaN")).verdict
        == "untested"
    )
    assert (
        combine_releases(
            create_trigger_result(*[NULL_MEAN] * 4), DetectionResult(skip_message="no base")
        ).reason
        == "no base"
    )
    assert (
        combine_releases(create_trigger_result(*[MAX_SURPRISAL] * 4, skip_message="NaN")).verdict
        == "match"
    )


def test_disclosed_packet_is_excluded():
    result = create_trigger_result(MAX_SURPRISAL, NULL_MEAN, NULL_MEAN, NULL_MEAN)
    assert combine_releases(result).verdict == "match"
    assert combine_releases(result, secret_packets={1, 2, 3}).verdict == "no_match"
    assert combine_releases(result, secret_packets=set()).verdict == "untested"


def test_latest_matching_release_is_reported():
    finding = combine_releases(
        create_trigger_result(*[MAX_SURPRISAL] * 4),
        create_trigger_result(*[110] * 4, operation="negation"),
        create_trigger_result(*[NULL_MEAN] * 4),
    )
    assert (finding.release, finding.operation) == (2, "negation")
    assert (
        combine_releases(
            create_trigger_result(*[MAX_SURPRISAL] * 4), create_trigger_result(*[50] * 4)
        ).release
        == 1
    )


def create_tag_result(span, product=0.0):
    trials = [(None, span), ("addition", product), ("negation", -product)]
    return DetectionResult(
        test="tag",
        trials=tuple(
            SignTrial(
                operation=operation,
                score="view",
                packet_sums=dict.fromkeys(range(4), (z_score / 2, 1)),
            )
            for operation, z_score in trials
        ),
    )


def combine_tests(*results):
    return compute_verdict([ReleaseResult(release=1, result=result) for result in results])


def test_p_values_of_two_tests_are_listed_and_not_multiplied():
    finding = combine_tests(create_trigger_result(*[40] * 4), create_tag_result(10, 10))
    assert finding.tests.keys() == {"triggers", "tag"}
    assert finding.log10_p == min(values["log10_p"] for values in finding.tests.values())
    assert finding.tests["tag"]["log10_p"] == pytest.approx(math.log10(1024 * math.exp(-50)))


def test_negative_tag_does_not_clear_skipped_trigger_test():
    finding = combine_tests(DetectionResult(skip_message="no base"), create_tag_result(0))
    assert (finding.verdict, list(finding.tests)) == ("untested", ["tag"])
    assert (
        combine_tests(DetectionResult(skip_message="no base"), create_tag_result(20)).verdict
        == "match"
    )


def test_operation_requires_significant_signed_trial():
    assert combine_tests(create_tag_result(50, -6)).operation == "negation"
    finding = combine_tests(create_tag_result(50, 3))
    assert (finding.operation, finding.reason) == (None, UNKNOWN_OPERATION_REASON)
    trigger_result = create_trigger_result(*[40] * 4, operation="negation")
    assert combine_tests(trigger_result, create_tag_result(50)).operation == "negation"


def test_result_json_uses_stored_field_names():
    result = create_trigger_result(NULL_MEAN, skip_message="NaN")
    assert result.model_dump_json() == (
        '{"test":"triggers","trials":[{"operation":"addition","score":"plain","strength":1.0,'
        '"modules":"all","shares":{"0":16.0}}],"similarity":null,"screened":null,"gap":"NaN"}'
    )
    assert DetectionResult.model_validate_json(result.model_dump_json()) == result
