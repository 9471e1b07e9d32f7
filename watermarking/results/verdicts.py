"""The verdict that follows from a key's results on one suspect. No torch."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Literal

from pydantic import Field

from watermarking.keys import protocol
from watermarking.records import Record
from watermarking.results.trials import DetectionResult, Operation

MATCH_LOG10_P = -12
LEAD_LOG10_P = -6
CONCLUSIVE_LOG10_P = -24
"""Required of one test of one packet alone, because a claimant can resample seeds."""
MIN_LEAD_SIMILARITY = 0.8
"""Adapters trained independently, on one task and from one seed, have reached 0.63."""

Verdict = Literal["match", "lead", "no_match", "untested"]

UNKNOWN_OPERATION_REASON = "the weights do not show whether it was added or negated"
_UNLINKED_PACKETS_REASON = (
    "no packet matches alone, and this release does not link its packets, "
    "so their sum could be forged: mark the adapter again"
)


class ReleaseResult(Record):
    """A result, with the packets that were still secret when the suspect was first seen."""

    release: int
    result: DetectionResult
    secret_packets: frozenset[int] = protocol.ALL_PACKETS
    lead_only_reason: str | None = None
    """Why a claimant could have forged the result, which then gives at most a lead."""

    @property
    def is_conclusive(self) -> bool:
        """Whether one secret packet alone reaches CONCLUSIVE_LOG10_P."""
        values = (self.result.compute_log10_p([index]) for index in self.secret_packets)
        return not self.lead_only_reason and min(values, default=0) <= CONCLUSIVE_LOG10_P


class Finding(Record):
    """The verdict on one suspect under one key."""

    verdict: Verdict
    operation: Operation | None = None
    log10_p: float | None = None
    reason: str | None = None
    release: int | None = None
    tests: dict[str, dict[str, float]] = Field(default_factory=dict)
    """Each test that ran. A tag or a similarity that read only a sample has `screened` set."""

    @property
    def similarity(self) -> float | None:
        return self.tests.get("similarity", {}).get("score")


def create_untested_finding(reason: str) -> Finding:
    """Create the finding for a suspect on which no test could run."""
    return Finding(verdict="untested", reason=reason)


def is_possible_lead(result: DetectionResult) -> bool:
    """Return False only if no subset of packets gives a lead. It is cheaper than a verdict."""
    if abs(result.similarity or 0) >= MIN_LEAD_SIMILARITY:
        return True
    return any(trial.compute_best_log10_p() <= LEAD_LOG10_P for trial in result.trials)


def compute_verdict(results: Sequence[ReleaseResult]) -> Finding:
    """Combine a key's results on one suspect. An incomplete test never gives `no_match`."""
    if results and results[0].result.similarity is not None:
        return _compute_similarity_verdict(results[0].result, results[0].result.similarity)
    skip_message = next(filter(None, map(_get_skip_message, results)), None)
    correction = math.log10(len({entry.release for entry in results}) or 1)
    scores = [
        (min(0.0, entry.result.compute_log10_p(entry.secret_packets) + correction), entry)
        for entry in (_limit_unlinked_result(entry, correction) for entry in results)
        if entry.result.trials and entry.secret_packets
    ]
    if not scores:
        return create_untested_finding(skip_message or "no test was run")
    scores.sort(key=itemgetter(0))
    unforgeable = [(log10_p, entry) for log10_p, entry in scores if not entry.lead_only_reason]
    matches = [entry for log10_p, entry in unforgeable if log10_p <= MATCH_LOG10_P]
    if matches:
        # A release trained from an earlier one contains both marks. The later one is reported,
        # unless only the earlier one is conclusive. No value may come from a forgeable result.
        release = max((entry.is_conclusive, entry.release) for entry in matches)[1]
        scores = unforgeable
    else:
        release = scores[0][1].release
    scores.sort(key=lambda score: score[1].release != release)
    tests = {
        entry.result.test: {"log10_p": log10_p} | _get_coverage(entry.result)
        for log10_p, entry in reversed(scores)
    }
    best_log10_p, best_result = scores[0]
    if best_log10_p > LEAD_LOG10_P:
        if skip_message:
            return Finding(verdict="untested", reason=skip_message, tests=tests)
        return Finding(verdict="no_match", log10_p=best_log10_p, tests=tests)
    leads = (entry for log10_p, entry in scores if log10_p <= LEAD_LOG10_P)
    operations = (entry.result.infer_operation(entry.secret_packets) for entry in leads)
    operation = next(filter(None, operations), None)
    operation_reason = None if operation else UNKNOWN_OPERATION_REASON
    reasons = [best_result.lead_only_reason, best_result.result.skip_message, operation_reason]
    return Finding(
        verdict="match" if matches else "lead",
        operation=operation,
        log10_p=best_log10_p,
        reason="; ".join(filter(None, reasons)) or None,
        release=best_result.release,
        tests=tests,
    )


def _limit_unlinked_result(entry: ReleaseResult, correction: float) -> ReleaseResult:
    """Limit `entry` to a lead if it matches only as a sum of unlinked packets.

    Four packets reach a joint p-value in about 4·p^(-1/4) attempts: seconds, for a match.
    """
    if entry.lead_only_reason or not entry.result.unlinked:
        return entry
    packet_scores = (entry.result.compute_log10_p([index]) for index in entry.secret_packets)
    is_match = entry.result.compute_log10_p(entry.secret_packets) + correction <= MATCH_LOG10_P
    if is_match and min(packet_scores) + correction > MATCH_LOG10_P:
        return entry.model_copy(update={"lead_only_reason": _UNLINKED_PACKETS_REASON})
    return entry


def _compute_similarity_verdict(result: DetectionResult, similarity: float) -> Finding:
    tests = {"similarity": {"score": abs(similarity)} | _get_coverage(result)}
    if abs(similarity) >= MIN_LEAD_SIMILARITY:
        operation: Operation = "addition" if similarity > 0 else "negation"
        return Finding(verdict="lead", operation=operation, release=1, tests=tests)
    return Finding(
        verdict="untested" if result.skip_message else "no_match",
        reason=result.skip_message,
        tests=tests,
    )


def _get_coverage(result: DetectionResult) -> dict[str, float]:
    return {"screened": result.screened_count} if result.screened_count else {}


def _get_skip_message(entry: ReleaseResult) -> str | None:
    if not entry.secret_packets:
        return f"every packet of release {entry.release} was disclosed before this file was seen"
    return entry.result.skip_message
