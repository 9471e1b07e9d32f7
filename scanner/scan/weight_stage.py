"""The stage that tests weights without a model."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from threading import Event

from registry.results import PendingTest
from registry.targets import ScanTarget
from scanner.deadlines import StoppedError
from scanner.scan.stage import Attempt, Stage, group_by_content
from scanner.sources.interface import SourceError, is_fatal_error
from watermarking.adapters.adapter import Adapter
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.errors import NotAnAdapterError
from watermarking.models.process_state import create_compute_pool
from watermarking.results.trials import DetectionResult
from watermarking.weights.screening import needs_full_test, run_weight_tests, select_sample

MAX_CONCURRENT_FILES = 4


class _CancelableFile:
    """A file that raises StoppedError at its next read once any of `events` is set."""

    def __init__(self, file: AdapterFile, *events: Event) -> None:
        self.layout = file.layout
        self.skip_messages = file.skip_messages
        self._file = file
        self._events = events

    def select_modules(self, modules: Collection[str]) -> Adapter:
        if any(event.is_set() for event in self._events):
            raise StoppedError
        return self._file.select_modules(modules)


class WeightStage(Stage):
    def run_tests(self, tests: Sequence[PendingTest]) -> list[Attempt]:
        """Run and record `tests`. An error in one file defers only that file's tests."""
        groups = group_by_content(self.begin_attempts(tests))
        attempts, jobs = [], []
        results: dict[PendingTest, DetectionResult] = {}
        canceled = Event()
        thread_count = min(len(groups), MAX_CONCURRENT_FILES)
        with create_compute_pool(thread_count) as pool, ExitStack() as stack:
            stack.callback(canceled.set)  # After Ctrl-C, the pool must not wait for entire files.
            for content_hash, group in groups.items():
                try:
                    targets = [self.targets[test.commitment] for test in group]
                    jobs.append((group, self._start_job(content_hash, targets, pool, canceled)))
                except Exception as error:
                    attempts += self.defer_tests(group, error)
            for group, wait_for_results in jobs:
                try:
                    results.update(zip(group, wait_for_results(), strict=True))
                except Exception as error:
                    attempts += self.defer_tests(group, error)
        return attempts + self.record_results(results)

    def rerun_sampled(self, content_hash: str) -> list[Attempt]:
        """Repeat the tests that read a sample of a file that has since been downloaded."""
        tests = self.registry.results.requeue_sampled(content_hash)
        tests = [test for test in tests if test.commitment in self.targets]
        return self.run_tests(tests) if tests else []

    def _start_job(
        self, content_hash: str, targets: list[ScanTarget], pool: Executor, canceled: Event
    ) -> Callable[[], list[DetectionResult]]:
        """Fetch on this thread, which owns the registry, and run the full tests on `pool`."""
        if self.stop.is_set():
            raise StoppedError
        if not (self.settings.thorough or self.file_cache.store.contains(content_hash)):
            results = self._screen_file(content_hash, targets)
            if results and not needs_full_test(results):
                return lambda: results
        file = _CancelableFile(self.file_cache.open_file(content_hash), self.stop, canceled)
        weight_targets = [target.weight_target for target in targets]
        return pool.submit(run_weight_tests, file, weight_targets).result

    def _screen_file(
        self, content_hash: str, targets: list[ScanTarget]
    ) -> list[DetectionResult] | None:
        """Test a sample of the file's modules. Return None if it has to be downloaded."""
        try:
            ranged_file = self.file_cache.open_ranged(content_hash)
        except NotAnAdapterError:  # It was recorded as an adapter, so these bytes are corrupt.
            return None
        if ranged_file is None:
            return None
        layouts = [target.tested_modules.get(target.weight_test, {}) for target in targets]
        secret = self.registry.keys.derive_screening_secret(content_hash)
        sample = select_sample(
            ranged_file.file, layouts, secret, ranged_file.remaining_screening_bytes
        )
        if not sample:
            return None
        weight_targets = [target.weight_target for target in targets]
        try:
            return run_weight_tests(ranged_file.file, weight_targets, sample)
        except SourceError as error:
            if is_fatal_error(error):
                raise
            return None  # The ranges come from one repo, and a download tries every copy.
