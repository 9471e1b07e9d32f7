"""The fourth stage: trigger tests, in batches of suspects that share a base model."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

import structlog

from registry.results import PendingTest
from scanner.scan.stage import Attempt, Stage, group_by_content
from scanner.scan.weight_stage import WeightStage
from scanner.workers.pool import WorkerLostError, WorkerPool
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.errors import BaseModelError, format_error
from watermarking.keys.parts import BaseIdentity
from watermarking.results.trials import DetectionResult
from watermarking.triggers.requests import TriggerTestRequest, select_screening_mode

MAX_BATCH_BYTES = 2**30
"""The memory budget of the suspects in one job."""

Batches = Iterator[list[PendingTest]]
RunningJob = tuple[list[PendingTest], Callable[[], list[DetectionResult]]]

log = structlog.get_logger()


@dataclass
class TriggerStage(Stage):
    workers: WorkerPool
    weight_stage: WeightStage
    _loaded_fingerprints: set[str] = field(default_factory=set)

    def run_tests(self, tests: Sequence[PendingTest], *, allow_eviction: bool) -> Iterator[Attempt]:
        """Run and record `tests`. Those whose base would evict another need `allow_eviction`."""
        tests_by_base = defaultdict(list)
        for test in tests:
            tests_by_base[self.targets[test.commitment].base_id].append(test)
        queues: list[Batches] = []
        for group in tests_by_base.values():
            base = self.targets[group[0].commitment].base
            if self.workers.would_evict(base):
                if not allow_eviction:
                    continue
                yield from self._drain_queues(queues)
                queues = []
            try:
                # Before the attempts begin, so that a crash here is not attributed to a file.
                self.load_base(base)
            except Exception as error:
                yield from self.defer_tests(group, error)
            else:
                queues.append(self._split_batches(group))
        yield from self._drain_queues(queues)

    def load_base(self, base: BaseIdentity) -> None:
        """Load `base`. Raise BaseModelError if it is unavailable, or loading it keeps crashing."""
        if base.fingerprint in self._loaded_fingerprints:
            self.workers.load_base(base)
            return
        base_loads = self.registry.base_loads
        if not base_loads.begin_attempt(base.fingerprint):
            raise BaseModelError(f"loading {base.name} was interrupted repeatedly")
        try:
            self.workers.load_base(base)
        finally:
            base_loads.end_attempt(base.fingerprint)
        self._loaded_fingerprints.add(base.fingerprint)

    def _drain_queues(self, queues: list[Batches]) -> Iterator[Attempt]:
        """Keep one job running for each base, so that separate workers run in parallel."""
        while batches := [tests for queue in queues if (tests := next(queue, None))]:
            jobs = []
            for tests in batches:
                jobs.append((yield from self._start_job(tests)))
            for job in filter(None, jobs):
                yield from self._finish_job(*job)

    def _split_batches(self, tests: list[PendingTest]) -> Batches:
        """Yield batches within `MAX_BATCH_BYTES`, starting with contents that the tag matched."""
        store = self.file_cache.store
        groups = group_by_content(tests)
        content_hashes = sorted(groups, key=self.registry.matches.has_matches)
        while content_hashes and not self.stop.is_set():
            batch = []
            batch_bytes = 0
            while content_hashes and batch_bytes < MAX_BATCH_BYTES:
                content_hash = content_hashes.pop()
                batch += groups[content_hash]
                if store.contains(content_hash):
                    batch_bytes += 2 * store.get_size(content_hash)
                else:  # The size is unknown until it is downloaded.
                    batch_bytes += MAX_BATCH_BYTES // 16
            yield batch

    def _start_job(self, tests: list[PendingTest]) -> Generator[Attempt, None, RunningJob | None]:
        """Submit `tests` to a worker, and yield the attempts that end before it is submitted."""
        requests: dict[PendingTest, TriggerTestRequest] = {}
        for content_hash, group in group_by_content(self.begin_attempts(tests)).items():
            try:
                suspect = self.file_cache.open_file(content_hash)
                yield from self.weight_stage.rerun_sampled(content_hash)
                requests |= self._create_requests(suspect, group)
            except Exception as error:  # An error in one file must not block the others.
                yield from self.defer_tests(group, error)
        if not requests:
            return None
        base = self.targets[tests[0].commitment].base
        try:
            self.workers.load_base(base)  # Its worker may have been lost since the last job.
            return list(requests), self.workers.start_job(base, list(requests.values()))
        except Exception as error:
            yield from self.defer_tests(list(requests), error)
            return None

    def _create_requests(
        self, suspect: AdapterFile, tests: list[PendingTest]
    ) -> dict[PendingTest, TriggerTestRequest]:
        thorough = self.settings.thorough
        results_by_key = self.registry.results.get_results(tests[0].content_hash)
        requests = {}
        for test in tests:
            target = self.targets[test.commitment]
            packets = target.trigger_packets
            key_results = results_by_key.get(target.key_id, ())
            results = [result for result in key_results if result.release == target.number]
            if thorough or not results:
                requests[test] = TriggerTestRequest(suspect, packets, thorough=thorough)
            else:
                mode = select_screening_mode([result.result for result in results])
                secret_packets = results[0].secret_packets
                requests[test] = TriggerTestRequest(suspect, packets, mode, secret_packets)
        return requests

    def _finish_job(
        self, tests: list[PendingTest], wait_for_results: Callable[[], list[DetectionResult]]
    ) -> list[Attempt]:
        """Record a job's results. Unrecorded tests keep their crash count, and rerun isolated."""
        try:
            results = wait_for_results()
        except WorkerLostError:
            return []
        except Exception as error:
            if len(group_by_content(tests)) == 1:
                return self.defer_tests(tests, error)
            log.warning("batch failed, so its files are tried alone", problem=format_error(error))
            return []
        return self.record_results(dict(zip(tests, results, strict=True)))
