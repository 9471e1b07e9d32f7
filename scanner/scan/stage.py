"""The base class of the test stages, which records attempts so that a crash loses nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from threading import Event
from typing import NamedTuple

from registry.registry import Registry
from registry.results import PendingTest
from registry.targets import ScanTarget
from scanner.scan.file_cache import FileCache, get_failure_reason
from scanner.settings import Settings
from scanner.sources.interface import SourceError, is_fatal_error
from watermarking.errors import SkipReason
from watermarking.records import TestName
from watermarking.results.trials import DetectionResult
from watermarking.results.verdicts import is_possible_lead


class Attempt(NamedTuple):
    """What a stage returns for a test that it has completed or deferred."""

    test: PendingTest
    skip_reason: SkipReason | None = None
    """Why the test was deferred, or None if its result was stored."""

    @property
    def has_changed_result(self) -> bool:
        last_reason = self.test.skip_reason
        return not (
            self.skip_reason and last_reason and self.skip_reason.message == last_reason.message
        )


def group_by_content(tests: Iterable[PendingTest]) -> dict[str, list[PendingTest]]:
    groups = defaultdict(list)
    for test in tests:
        groups[test.content_hash].append(test)
    return groups


@dataclass
class Stage:
    """Records attempts, so that a crash at any point loses nothing."""

    settings: Settings
    registry: Registry
    targets: dict[str, ScanTarget]
    """By commitment. Keys that are registered during a scan join the next one."""
    file_cache: FileCache
    stop: Event

    def __post_init__(self) -> None:
        self._get_partial_reason = lru_cache(maxsize=2**14)(self._find_partial_reason)

    def begin_attempts(self, tests: Sequence[PendingTest]) -> list[PendingTest]:
        """Increment the crash counts of `tests`, and return those that are not quarantined."""
        with self.registry.open_transaction():
            return [test for test in tests if self.registry.results.begin_attempt(test)]

    def record_results(self, results: dict[PendingTest, DetectionResult]) -> list[Attempt]:
        """Store `results`. If that fails for one content, only its tests are deferred."""
        attempts: list[Attempt] = []
        failures = []
        with self.registry.open_transaction():
            for content_hash, tests in sorted(group_by_content(results).items()):
                try:
                    with self.registry.open_savepoint():
                        self._record_content(content_hash, {test: results[test] for test in tests})
                except Exception as error:
                    failures.append((tests, error))
                else:
                    attempts += map(Attempt, tests)
        for tests, failure in failures:
            attempts += self.defer_tests(tests, failure)
        return attempts

    def defer_tests(self, tests: Sequence[PendingTest], error: Exception) -> list[Attempt]:
        """Leave `tests` pending, with backoff if the host failed. Reraise a fatal `error`."""
        reason = get_failure_reason(error)
        interval = timedelta(seconds=self.settings.retry_seconds)
        with self.registry.open_transaction():
            for test in tests:
                if isinstance(error, SourceError) and not is_fatal_error(error):
                    self.registry.results.schedule_retry(test.id, reason, interval)
                else:
                    self.registry.results.end_attempt(test.id, reason)
        if is_fatal_error(error):
            raise error
        return [Attempt(test, reason) for test in tests]

    def _record_content(
        self, content_hash: str, results: dict[PendingTest, DetectionResult]
    ) -> None:
        record = self.registry.candidates.get_content(content_hash)
        layout_ids = record.layout_ids if record else (None, None)
        for test, result in results.items():
            target = self.targets[test.commitment]
            if not result.skip_message and (
                reason := self._get_partial_reason(target, test.name, layout_ids)
            ):
                result = result.model_copy(update={"skip_message": reason.message})
            self.registry.results.record_result(test, result)
        matches = self.registry.matches
        if any(map(is_possible_lead, results.values())) or matches.has_matches(content_hash):
            matches.upsert_matches(content_hash)

    def _find_partial_reason(
        self, target: ScanTarget, test_name: TestName, layout_ids: tuple[int | None, int | None]
    ) -> SkipReason | None:
        layout, whole_matrices = map(self.registry.candidates.get_layout, layout_ids)
        return target.find_partial_reason(test_name, layout, whole_matrices)
