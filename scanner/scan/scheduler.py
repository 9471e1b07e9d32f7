"""The order of pending tests: weights, then triggers by base, then interrupted tests isolated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import filterfalse, groupby
from operator import attrgetter

from registry.results import PendingTest
from registry.retries import MAX_INTERRUPTIONS
from registry.targets import ScanTarget
from scanner.scan.trigger_stage import TriggerStage
from watermarking.errors import get_skip_reason
from watermarking.records import Layout, TestName

CONTENT_BATCH_SIZE = 128

ProcessedContents = dict[str, bool]
"""The hashes of processed contents, and whether each has a new result to report."""


class DetectionScheduler:
    def __init__(self, trigger_stage: TriggerStage) -> None:
        self.completed_count = 0
        self._trigger_stage = trigger_stage
        self._results = trigger_stage.registry.results
        self._targets = trigger_stage.targets
        self._stop = trigger_stage.stop
        self._targets_by_base: dict[tuple[str, str], list[ScanTarget]] = defaultdict(list)
        for target in self._targets.values():
            if target.trigger_part:
                self._targets_by_base[target.base_id].append(target)
        self._usable_base_ids: set[tuple[str, str]] = set()
        self._deferred_test_ids: set[int] = set()

    def needs_full_download(self, layout: Layout) -> bool:
        """Return whether a test is certain to need the entire file. This is thread-safe."""
        if self._trigger_stage.settings.thorough:
            return any(target.select_tests(layout) for target in self._targets.values())
        return any(
            target.trigger_part and target.trigger_part.fits_layout(layout)
            for base_id in self._usable_base_ids.copy()
            for target in self._targets_by_base[base_id]
        )

    def has_remaining_tests(self, content_hash: str) -> bool:
        """Return whether this scan will still attempt one of the content's tests."""
        crash_counts = (test.crash_count for test in self._iter_due_tests([content_hash]))
        return not self._stop.is_set() and any(count < MAX_INTERRUPTIONS for count in crash_counts)

    def run_batch(self, content_hashes: Sequence[str], *, allow_eviction: bool = False) -> set[str]:
        """Run the contents' tests that need no isolation. Return the hashes with new results."""
        tests = [test for test in self._iter_due_tests(content_hashes) if not test.crash_count]
        return self._run_tests(tests, allow_eviction=allow_eviction)

    def run_backlog(self) -> Iterator[ProcessedContents]:
        """Run the tests of new keys, those that waited for a base, and the interrupted ones."""
        for target in self._targets.values():
            yield from self._run_queues([[target]], target.weight_test)
        would_evict = self._trigger_stage.workers.would_evict
        list_pending = self._results.list_pending_for_target
        groups = list(self._targets_by_base.values())
        while groups and not self._stop.is_set():
            groups.sort(key=lambda targets: would_evict(targets[0].base))
            queues: dict[str, list[ScanTarget]] = defaultdict(list)
            # A base may evict another only if no base that this round loaded has pending tests.
            while groups and not (queues and would_evict(groups[0][0].base)):
                targets = groups.pop(0)
                if not any(list_pending(target, "triggers", 0, 1) for target in targets):
                    continue
                try:
                    self._trigger_stage.load_base(targets[0].base)
                except Exception as error:
                    for target in targets:
                        hashes = self._results.defer_trigger_tests(target, get_skip_reason(error))
                        yield dict.fromkeys(hashes, True)
                else:
                    queues[targets[0].base.fingerprint] += targets
            yield from self._run_queues(list(queues.values()), "triggers")
        for _ in range(MAX_INTERRUPTIONS):
            yield from self._run_interrupted()

    def _run_queues(
        self, queues: list[list[ScanTarget]], test_name: TestName
    ) -> Iterator[ProcessedContents]:
        """Take a page of tests from every queue for each batch, so that workers run in parallel."""
        deferred_ids = self._deferred_test_ids
        cursors: dict[ScanTarget, int] = defaultdict(int)
        while any(queues) and not self._stop.is_set():
            hashes: list[str] = []
            for queue in filter(None, queues):
                target = queue[-1]
                tests = self._results.list_pending_for_target(
                    target, test_name, cursors[target], CONTENT_BATCH_SIZE
                )
                hashes += (test.content_hash for test in tests if test.id not in deferred_ids)
                if tests:
                    cursors[target] = tests[-1].id
                else:
                    queue.pop()
            changed_hashes = self.run_batch(list(dict.fromkeys(hashes)))
            final_hashes = filterfalse(self.has_remaining_tests, changed_hashes)
            yield dict.fromkeys(hashes, False) | dict.fromkeys(final_hashes, True)

    def _run_interrupted(self) -> Iterator[ProcessedContents]:
        """Run each content in isolation, so that one which crashes its worker affects no other."""

        def get_sort_key(test: PendingTest) -> tuple[int, str, str]:
            base_name = self._targets[test.commitment].base.name if test.name == "triggers" else ""
            return test.crash_count, base_name, test.content_hash

        tests = [
            test
            for test in self._results.list_interrupted()
            if test.commitment in self._targets and test.crash_count < MAX_INTERRUPTIONS
        ]
        tests.sort(key=get_sort_key)
        for content_hash, group in groupby(tests, attrgetter("content_hash")):
            if not self._stop.is_set():
                self._run_tests(list(group), allow_eviction=True)
                self.run_batch([content_hash], allow_eviction=True)
                yield {content_hash: not self.has_remaining_tests(content_hash)}

    def _run_tests(self, tests: list[PendingTest], *, allow_eviction: bool) -> set[str]:
        trigger_tests = [test for test in tests if test.name == "triggers"]
        weight_tests = [test for test in tests if test.name != "triggers"]
        attempts = self._trigger_stage.weight_stage.run_tests(weight_tests)
        attempts += self._trigger_stage.run_tests(trigger_tests, allow_eviction=allow_eviction)
        deferred_ids = [attempt.test.id for attempt in attempts if attempt.skip_reason]
        self._deferred_test_ids.update(deferred_ids)
        self.completed_count += len(attempts) - len(deferred_ids)
        hashes = {attempt.test.content_hash for attempt in attempts if attempt.has_changed_result}
        for test in trigger_tests:
            if test.content_hash in hashes and test.id not in self._deferred_test_ids:
                self._usable_base_ids.add(self._targets[test.commitment].base_id)
        return hashes

    def _iter_due_tests(self, content_hashes: Sequence[str]) -> Iterator[PendingTest]:
        for content_hash in content_hashes:
            for test in self._results.list_pending_for_content(content_hash):
                is_deferred = test.id in self._deferred_test_ids
                if test.is_due and not is_deferred and test.commitment in self._targets:
                    yield test
