"""The second stage: reading candidates. Threads download, and only the caller's thread runs SQL."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain
from threading import Lock

from registry.candidates import ArtifactHashes, Candidate, scope_source_id
from registry.registry import Registry
from scanner.deadlines import StoppedError
from scanner.scan.file_cache import FileCache, get_failure_reason
from scanner.sources.headers import RangedAdapter, format_download_error, read_header
from scanner.sources.interface import MissingFileError, RemoteAdapter, SourceError, is_fatal_error
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.filenames import (
    has_adapter_name,
    is_small_trainer_state,
    may_contain_weights,
)
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, NotAnAdapterError, SkipCode, SkipReason
from watermarking.records import Layout

MAX_BATCH_BYTES = 2**31
"""The disk budget of one batch's downloads."""

Copies = list[tuple[Candidate, RemoteAdapter]]
"""Candidates for whose files the host reported the same hashes."""
Download = tuple[ArtifactHashes, AdapterFile | RangedAdapter | AdapterError]
"""A content with its file, or with the error that reading its verified bytes raised."""


class _DiskBudgetError(Exception):
    """A download must wait until other files have been tested and released."""


@dataclass
class _Batch:
    candidates: Sequence[Candidate]
    lookups: list[tuple[list[Candidate], Future[list[RemoteAdapter | None]]]]
    downloads: list[tuple[Copies, Future[list[Download | Exception]]]] = field(default_factory=list)
    _reserved_bytes: int = 0
    _lock: Lock = field(default_factory=Lock)

    def reserve_bytes(self, byte_count: int) -> bool:
        """Return whether a download may start. The last one may exceed `MAX_BATCH_BYTES`."""
        with self._lock:
            is_available = self._reserved_bytes < MAX_BATCH_BYTES
            self._reserved_bytes += byte_count
        return is_available


@dataclass(frozen=True)
class Fetcher:
    registry: Registry
    file_cache: FileCache
    pool: Executor
    retry_interval: timedelta
    needs_full_download: Callable[[Layout], bool]

    def fetch_batches(self, batches: Iterable[Sequence[Candidate]]) -> Iterator[list[Candidate]]:
        """Yield each updated batch while the next is downloaded, and the one after is looked up."""
        downloading_batch = resolving_batch = _Batch([], [])
        for candidates in chain(batches, [[], []]):  # Two empty batches flush the pipeline.
            next_batch = self._start_lookups(candidates)
            updated_candidates = self._record_downloads(downloading_batch)
            self._start_downloads(resolving_batch)
            downloading_batch, resolving_batch = resolving_batch, next_batch
            if updated_candidates:
                yield updated_candidates

    def _start_lookups(self, candidates: Sequence[Candidate]) -> _Batch:
        """Begin an attempt on each candidate, and request the metadata of each commit."""
        by_commit = defaultdict(list)
        with self.registry.open_transaction():
            for candidate in candidates:
                if self.registry.candidates.begin_attempt(candidate.id):
                    by_commit[candidate.location.repo, candidate.location.commit].append(candidate)
        batch = _Batch(candidates, [])
        for group in by_commit.values():
            locations = [candidate.location for candidate in group]
            future = self.pool.submit(self.file_cache.source.resolve_adapters, locations)
            batch.lookups.append((group, future))
        return batch

    def _start_downloads(self, batch: _Batch) -> None:
        """Wait for the lookups, and start one download for each content that is not yet known."""
        by_source_id: dict[str, Copies] = defaultdict(list)
        results = [
            (group, future.exception() or future.result()) for group, future in batch.lookups
        ]
        with self.registry.open_transaction():
            for group, result in results:
                for index, candidate in enumerate(group):
                    remote = result if isinstance(result, BaseException) else result[index]
                    with self._isolate_failure(candidate):
                        if not isinstance(remote, RemoteAdapter):
                            self._record_failure(candidate, remote or MissingFileError())
                        elif not self._resolve_without_download(candidate, remote):
                            by_source_id[remote.source_id].append((candidate, remote))
        for copies in by_source_id.values():
            batch.downloads.append((copies, self.pool.submit(self._fetch_content, copies, batch)))
        _raise_fatal_error(result for _, result in results)

    def _fetch_content(self, copies: Copies, batch: _Batch) -> list[Download | Exception]:
        """Try the `copies` of one content in order until one succeeds. Return a result for each.

        A failure is attributed to its copy alone, since a gated, deleted or corrupted copy
        implies nothing about the others.
        """
        results: list[Download | Exception] = []
        for _, remote in copies:
            try:
                results.append(self._fetch_copy(remote, batch))
                break
            except Exception as error:
                results.append(error)
                if _is_scan_wide(error):
                    break
        return results + [results[-1]] * (len(copies) - len(results))

    def _fetch_copy(self, remote: RemoteAdapter, batch: _Batch) -> Download:
        """Fetch the header or the file. Raise NotAnAdapterError if unhashed bytes rule it out."""
        size = remote.weights.size
        if ranged_file := read_header(self.file_cache.source, remote):
            if not (
                self.needs_full_download(ranged_file.file.layout) and batch.reserve_bytes(size)
            ):
                return ranged_file.hashes, ranged_file
        elif not batch.reserve_bytes(size):
            raise _DiskBudgetError
        hashes = self.file_cache.download_file(remote)
        try:
            return hashes, read_adapter(self.file_cache.store.get_directory(hashes.hash))
        except AdapterError as error:
            self.file_cache.store.delete(hashes.hash)
            # The traceback would keep the file's tensors in memory until the batch is recorded.
            return hashes, error.with_traceback(None)

    def _record_downloads(self, batch: _Batch) -> list[Candidate]:
        """Wait for the downloads, and record all of them in one transaction."""
        results = [
            (candidate, remote, result)
            for copies, future in batch.downloads
            for (candidate, remote), result in zip(copies, future.result(), strict=True)
        ]
        with self.registry.open_transaction():
            for candidate, remote, result in results:
                with self._isolate_failure(candidate):
                    self._record_download(candidate, remote, result)
        _raise_fatal_error(result for *_, result in results)
        get_candidate = self.registry.candidates.get_candidate
        return [get_candidate(candidate.id) for candidate in batch.candidates]

    @contextmanager
    def _isolate_failure(self, candidate: Candidate) -> Iterator[None]:
        """Roll back the block's writes if it raises, and record the error for `candidate` alone."""
        try:
            with self.registry.open_savepoint():
                yield
        except Exception as error:
            if is_fatal_error(error):
                raise
            self._record_failure(candidate, error)

    def _resolve_without_download(self, candidate: Candidate, remote: RemoteAdapter) -> bool:
        """Record what the metadata alone determines. Return False if a download is needed."""
        candidates = self.registry.candidates
        location = remote.location
        if location.repo != candidate.location.repo:
            reason = SkipReason(SkipCode.RENAMED, f"the repo is now {location.repo}")
            candidates.record_permanent_failure(candidate.id, reason, "renamed")
            candidates.add_locations([location])
            return True
        if is_small_trainer_state(location.path, remote.weights.size):
            reason = SkipReason(SkipCode.NOT_WEIGHTS, "it is a trainer's state")
            # This depends on the file name, so the id must not apply to a renamed copy.
            self._record_non_adapter(candidate, reason, f"{remote.source_id}@{location.path}")
            return True
        for source_id in (remote.source_id, scope_source_id(location.repo, remote.source_id)):
            duplicate = candidates.find_duplicate(candidate.location.hub, source_id)
            if duplicate and duplicate.state != "other" and duplicate.content_hash:
                self._link_content(candidate, remote, duplicate.content_hash)
                return True
            if duplicate and duplicate.skip_reason and not has_adapter_name(location.path):
                self._record_non_adapter(candidate, duplicate.skip_reason, source_id)
                return True
        return False

    def _record_download(
        self, candidate: Candidate, remote: RemoteAdapter, result: Download | Exception
    ) -> None:
        candidates = self.registry.candidates
        expects_adapter = has_adapter_name(remote.location.path)
        if isinstance(result, NotAnAdapterError):
            reason = get_failure_reason(result)
            if expects_adapter:
                return candidates.record_permanent_failure(candidate.id, reason, "unreadable")
            source_id = scope_source_id(remote.location.repo, remote.source_id)
            return self._record_non_adapter(candidate, reason, source_id)
        if isinstance(result, Exception):
            return self._record_failure(candidate, result)
        hashes, adapter = result
        if isinstance(adapter, AdapterError):
            reason = SkipReason(adapter.code, format_download_error(adapter))
            if isinstance(adapter, NotAnAdapterError) and not expects_adapter:
                return self._record_non_adapter(candidate, reason, remote.source_id)
            candidates.add_unreadable_content(hashes, reason)
        else:
            file = adapter.file if isinstance(adapter, RangedAdapter) else adapter
            omission = next(iter(file.skip_messages), None)
            candidates.add_content(hashes, file.layout, file.dense_matrices, omission)
            self.file_cache.open_files[hashes.hash] = adapter
        return self._link_content(candidate, remote, hashes.hash)

    def _link_content(self, candidate: Candidate, remote: RemoteAdapter, content_hash: str) -> None:
        self.registry.candidates.link_content(candidate.id, content_hash, remote.source_id)
        self.registry.results.reset_failures(content_hash)
        if self.registry.matches.has_matches(content_hash):
            self.registry.matches.upsert_matches(content_hash, candidate.location.repo)

    def _record_non_adapter(self, candidate: Candidate, reason: SkipReason, source_id: str) -> None:
        self.registry.candidates.record_non_adapter(candidate.id, reason, source_id)
        if may_contain_weights(candidate.location.path, reason):
            self.registry.skipped.add_fetched(candidate.location, reason)

    def _record_failure(self, candidate: Candidate, error: BaseException) -> None:
        candidates = self.registry.candidates
        reason = get_failure_reason(error)
        if _is_scan_wide(error):
            candidates.end_attempt(candidate.id, None)
        elif isinstance(error, SourceError) and error.permanent_failure:
            candidates.record_permanent_failure(candidate.id, reason, error.permanent_failure)
        else:
            candidates.schedule_retry(candidate.id, reason, self.retry_interval)


def _is_scan_wide(error: BaseException) -> bool:
    """Return whether `error` is caused by the state of the scan, and not by any file or repo."""
    return isinstance(error, StoppedError | _DiskBudgetError) or is_fatal_error(error)


def _raise_fatal_error(results: Iterable[object]) -> None:
    for result in results:
        if isinstance(result, Exception) and is_fatal_error(result):
            raise result
