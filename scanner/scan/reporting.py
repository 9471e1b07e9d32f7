"""The result that a scan reports for each candidate."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from registry.candidates import Candidate, Location
from registry.registry import Registry
from watermarking.errors import SkipCode, SkipReason, get_skip_reason
from watermarking.results.verdicts import Finding, create_untested_finding

_SEVERITY_ORDER = ("no_match", "untested", "lead", "match")
_NOT_FETCHED = SkipReason(SkipCode.PENDING, "it has not been fetched yet")


@dataclass(frozen=True)
class ScanResult:
    location: Location
    finding: Finding | None
    """The most severe finding over all keys, or None if the adapter fits no key."""
    is_allowed: bool
    """Whether that finding is a match in a repo of the owner or a licensee."""
    is_possible_source: bool = False
    reason_code: SkipCode | None = None
    """Set if the verdict is `untested`."""

    @property
    def verdict(self) -> str:
        if self.finding is None:
            return "no_key"
        return "allowed" if self.is_allowed else self.finding.verdict


def _create_skip_result(location: Location, reason: SkipReason) -> ScanResult:
    finding = create_untested_finding(reason.message)
    return ScanResult(location, finding, is_allowed=False, reason_code=reason.code)


def _create_result(
    registry: Registry, candidate: Candidate, get_findings: Callable[[str], dict[str, Finding]]
) -> ScanResult:
    location = candidate.location
    content_hash = candidate.content_hash
    record = registry.candidates.get_content(content_hash) if content_hash else None
    if record is None or candidate.state == "other":
        return _create_skip_result(location, candidate.skip_reason or _NOT_FETCHED)
    if record.skip_reason:
        return _create_skip_result(location, record.skip_reason)
    findings = get_findings(record.hashes.hash)
    matches = registry.matches.list_in_repo(record.hashes.hash, location.repo)
    allowed_ids = {match.key_id for match in matches if match.is_allowed and match.is_confirmed}
    if not findings and record.partial_reason:
        return _create_skip_result(location, record.partial_reason)
    if not findings:
        return ScanResult(location, None, is_allowed=False)

    def get_severity(key_id: str) -> tuple[float, float]:
        finding = findings[key_id]
        level = 0.5 if key_id in allowed_ids else _SEVERITY_ORDER.index(finding.verdict)
        return level, finding.similarity or -(finding.log10_p or 0)

    key_id = max(findings, key=get_severity)
    is_older = any(match.is_possible_source for match in matches if match.key_id == key_id)
    code = None
    if findings[key_id].verdict == "untested":
        code = registry.results.get_reason_code(record.hashes.hash, key_id) or SkipCode.ERROR
    return ScanResult(location, findings[key_id], key_id in allowed_ids, is_older, code)


@dataclass
class Reporter:
    _registry: Registry
    _on_result: Callable[[ScanResult], None]
    _verdict_counts: Counter[str]
    """Counts the latest verdict of each file that was passed to `_on_result`."""
    _reported: dict[int, tuple[str, int]] = field(default_factory=dict)
    """By candidate id: the verdict, and a hash of the entire result."""

    def report_skip(self, location: Location, reason: SkipReason) -> None:
        result = _create_skip_result(location, reason)
        self._verdict_counts[result.verdict] += 1
        self._on_result(result)

    def report_candidates(self, candidates: Iterable[Candidate]) -> None:
        """Report each candidate, unless this scan has already reported the same result for it."""
        get_findings = lru_cache(maxsize=1)(self._registry.results.get_findings)
        for candidate in candidates:
            try:
                result = _create_result(self._registry, candidate, get_findings)
            except Exception as error:  # One file's stored result must not hide the others.
                result = _create_skip_result(candidate.location, get_skip_reason(error))
            summary = result.verdict, hash(repr(result))
            previous = self._reported.get(candidate.id)
            if summary == previous:
                continue
            self._reported[candidate.id] = summary
            if previous:
                self._verdict_counts -= Counter([previous[0]])
            self._verdict_counts[result.verdict] += 1
            self._on_result(result)
