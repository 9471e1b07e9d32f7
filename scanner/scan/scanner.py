"""One scan: crawl the listing, fetch new candidates, and run every pending test."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import chain
from threading import Event

from registry.candidates import Candidate
from registry.database import MAX_ROW_ID
from registry.keys import DecryptedKeys
from registry.registry import Registry
from registry.results import SCAN_STOPPED
from registry.targets import list_targets
from scanner.deadlines import StoppedError
from scanner.file_store import FileStore
from scanner.scan.crawler import Crawler
from scanner.scan.fetcher import Fetcher
from scanner.scan.file_cache import FileCache
from scanner.scan.lock import acquire_scan_lock
from scanner.scan.reporting import Reporter, ScanResult
from scanner.scan.scheduler import DetectionScheduler, ProcessedContents
from scanner.scan.trigger_stage import TriggerStage
from scanner.scan.weight_stage import WeightStage
from scanner.settings import Settings
from scanner.sources.factory import create_source
from scanner.sources.interface import SourceError
from scanner.workers.pool import LocalWorker, WorkerError, WorkerPool, create_detector
from watermarking.detection.detector import Detector
from watermarking.dialects.filenames import may_contain_weights
from watermarking.errors import LoraGuardError
from watermarking.progress import report_progress
from watermarking.records import EPOCH

FETCH_BATCH_SIZE = 64


class NoKeyError(LoraGuardError):
    """No key or fingerprint is registered."""


@dataclass
class ScanSummary:
    repo_count: int = 0
    test_count: int = 0
    pending_count: int = 0
    timed_out: bool = False
    crawl_error: str | None = None
    verdict_counts: Counter[str] = field(default_factory=Counter)


def create_workers(settings: Settings, detector: Detector | None = None) -> WorkerPool:
    if not settings.ray_address:
        return LocalWorker(detector or create_detector(settings))
    try:
        from scanner.workers.ray import RayWorkerPool
    except ModuleNotFoundError as error:
        raise WorkerError("ray_address needs Ray: install the `ray` extra") from error
    return RayWorkerPool(settings)


def run_scan(
    settings: Settings,
    detector: Detector | None,
    on_result: Callable[[ScanResult], None],
    *,
    full: bool = False,
    stop: Event | None = None,
) -> ScanSummary:
    with closing(create_workers(settings, detector)) as workers:
        return Scanner(settings, workers, on_result, stop or Event()).scan(full=full)


@dataclass
class Scanner:
    """Setting `stop` ends a scan after its current job, and the next scan resumes from there."""

    settings: Settings
    workers: WorkerPool
    on_result: Callable[[ScanResult], None]
    stop: Event
    decrypted_keys: DecryptedKeys = field(default_factory=dict, repr=False)

    def scan(
        self, *, full: bool = False, timeout: float = math.inf, summary: ScanSummary | None = None
    ) -> ScanSummary:
        """Run one scan. `full` lists the host's entire history, and retries every failed file.

        `timeout` is in seconds, and applies separately to new files (newest first) and the backlog.
        `summary` is updated during the scan, so that a caller has it even after an exception.
        """
        self.workers.clear_failures()
        with (
            self.settings.open_registry() as registry,
            acquire_scan_lock(self.settings),
            ThreadPoolExecutor(self.settings.downloads, "fetch") as pool,
        ):
            registry.results.requeue_outdated()
            self.decrypted_keys = registry.keys.decrypt_all(self.decrypted_keys)
            if not self.decrypted_keys:
                raise NoKeyError("no key is registered: run `loraguard register` first")
            try:
                pipeline = _Pipeline(self, registry, pool, summary or ScanSummary())
                return pipeline.run_stages(full, timeout)
            except KeyboardInterrupt:
                self.stop.set()  # Cancel the downloads, for which the pool would otherwise wait.
                registry.candidates.rollback_attempts()  # Ctrl-C does not count as a crash.
                registry.results.rollback_attempts(SCAN_STOPPED)
                raise
            finally:
                pool.shutdown(cancel_futures=True)


class _Pipeline:
    """The stages of one scan, each of which receives the result of the previous one."""

    def __init__(
        self, scanner: Scanner, registry: Registry, pool: Executor, summary: ScanSummary
    ) -> None:
        self._settings = settings = scanner.settings
        self._stop = stop = scanner.stop
        self._registry = registry
        self._summary = summary
        self._targets = list(chain(*map(list_targets, scanner.decrypted_keys.values())))
        self._source = source = create_source(settings, stop=stop)
        store = FileStore(settings.files_directory, pool.submit)
        self._cache = cache = FileCache(source, store, registry, round(settings.cache_gib * 2**30))
        targets_by_commitment = {target.commitment: target for target in self._targets}
        dependencies = settings, registry, targets_by_commitment, cache, stop
        trigger_stage = TriggerStage(*dependencies, scanner.workers, WeightStage(*dependencies))
        self._scheduler = scheduler = DetectionScheduler(trigger_stage)
        interval = timedelta(seconds=settings.retry_seconds)
        self._fetcher = Fetcher(registry, cache, pool, interval, scheduler.needs_full_download)
        self._reporter = Reporter(registry, scanner.on_result, summary.verdict_counts)

    def run_stages(self, full: bool, timeout: float) -> ScanSummary:
        self._cache.prune_cache()
        if self._settings.thorough:
            self._registry.results.requeue_screened()
        if self._crawl_listing(full):
            self._process_candidates(time.monotonic() + timeout)
        self._test_and_report([])
        deadline = time.monotonic() + timeout
        for contents in self._scheduler.run_backlog():
            self._report_and_release(contents, ())
            if any(contents.values()) and self._check_deadline(deadline):
                break
        self._cache.store.clear_staging()
        self._summary.test_count = self._scheduler.completed_count
        self._summary.pending_count = self._registry.measure_backlog().test_count
        return self._summary

    def _crawl_listing(self, full: bool) -> bool:
        """Run the crawler. Return whether the host served at least one page."""
        registry = self._registry
        recrawled_at = registry.crawls.get_last_recrawl_time(self._source.endpoint) or EPOCH
        recrawl_interval = timedelta(days=self._settings.sweep_days)
        recrawl = full or datetime.now(UTC) - recrawled_at > recrawl_interval
        since = min(target.earliest_copy_time for target in self._targets)
        earliest_work_at = min(target.created_at for target in self._targets) - timedelta(days=1)
        crawler = Crawler(self._source, registry, EPOCH if full else earliest_work_at)
        is_reachable = False
        try:
            with suppress(StoppedError):
                for page in crawler.crawl(EPOCH if full else since, recrawl=recrawl):
                    is_reachable = True
                    for location, reason in page.skipped_files:
                        self._reporter.report_skip(location, reason)
                    self._summary.repo_count += page.repo_count
                    message = f"Listing the Hub: {self._summary.repo_count} repos"
                    report_progress(message, transient=True)
                if recrawl:
                    registry.candidates.reset_failures(self._source.endpoint, full=full)
                    registry.results.reset_failures()
        except SourceError as error:
            self._summary.crawl_error = str(error)
        if full:
            registry.results.reset_crash_counts()
        return is_reachable

    def _process_candidates(self, deadline: float) -> None:
        """Fetch and test the due candidates in batches, then the interrupted ones in isolation."""
        needs_another_pass = True
        while needs_another_pass and not self._summary.timed_out:
            needs_another_pass = False
            for candidates in self._fetcher.fetch_batches(self._iter_due_batches(deadline)):
                needs_another_pass |= any(candidate.is_unattempted for candidate in candidates)
                self._test_and_report(candidates)
        for candidate in self._registry.candidates.list_interrupted(self._source.endpoint):
            if not self._stop.is_set():
                self._test_and_report(*self._fetcher.fetch_batches([[candidate]]))

    def _iter_due_batches(self, deadline: float) -> Iterator[list[Candidate]]:
        """Yield the first batch, and then more until `deadline`."""
        newest_first = deadline != math.inf
        cursor = first_cursor = MAX_ROW_ID if newest_first else 0
        while not self._stop.is_set():
            candidates = self._registry.candidates.list_due(
                self._source.endpoint, cursor, FETCH_BATCH_SIZE, newest_first=newest_first
            )
            if not candidates or (cursor != first_cursor and self._check_deadline(deadline)):
                return
            cursor = candidates[-1].id
            yield candidates

    def _check_deadline(self, deadline: float) -> bool:
        """Return whether `deadline` has passed, and if so record it in the summary."""
        has_passed = time.monotonic() > deadline
        self._summary.timed_out |= has_passed
        return has_passed

    def _test_and_report(self, candidates: Sequence[Candidate]) -> None:
        skipped_hashes = sorted(self._registry.results.enqueue_tests(self._targets))
        hashes = [candidate.content_hash for candidate in candidates if candidate.content_hash]
        hashes = list(dict.fromkeys(hashes))
        changed_hashes = self._scheduler.run_batch(hashes).union(skipped_hashes)
        hashes += skipped_hashes
        pending_hashes = set(filter(self._scheduler.has_remaining_tests, hashes))
        final_hashes = changed_hashes - pending_hashes
        excluded_hashes = changed_hashes | pending_hashes
        reportable = filter(self._is_reportable, candidates)
        self._report_and_release(
            {content_hash: content_hash in final_hashes for content_hash in hashes},
            [
                candidate
                for candidate in reportable
                if candidate.content_hash not in excluded_hashes
            ],
        )

    def _is_reportable(self, candidate: Candidate) -> bool:
        if candidate.is_unattempted:
            return self._stop.is_set()
        if candidate.state == "other" and candidate.skip_reason:
            return may_contain_weights(candidate.location.path, candidate.skip_reason)
        return candidate.state != "renamed"  # It is reported under the repo's new name.

    def _report_and_release(
        self, contents: ProcessedContents, candidates: Iterable[Candidate]
    ) -> None:
        """Report `candidates`, and every copy of a changed content, whose verdict may differ."""
        changed_hashes = filter(contents.get, contents)
        copies = map(self._registry.candidates.list_by_content, changed_hashes)
        self._reporter.report_candidates(chain(*copies, candidates))
        for content_hash in contents:
            self._cache.release_file(content_hash)
