"""Opening a known content's weights when a test needs them, and releasing them afterward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from registry.candidates import ArtifactHashes
from registry.registry import Registry
from registry.results import SCAN_STOPPED
from scanner.deadlines import StoppedError
from scanner.file_store import FileStore
from scanner.sources.headers import RangedAdapter, read_header
from scanner.sources.interface import ModelSource, RemoteAdapter, SourceError
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.reading import read_adapter
from watermarking.errors import SkipReason, get_skip_reason

MAX_PRELOADED_BYTES = 2**25
"""An adapter up to this size is loaded once for all of its tests."""

T = TypeVar("T")


@dataclass
class FileCache:
    """`_free_bytes` limits the files that are retained only because a test is pending."""

    source: ModelSource
    store: FileStore
    _registry: Registry
    _free_bytes: int
    _retained_sizes: dict[str, int] = field(default_factory=dict)
    open_files: dict[str, AdapterFile | RangedAdapter] = field(default_factory=dict)

    def open_file(self, content_hash: str) -> AdapterFile:
        """Open the complete file, downloading it if it is not in the store."""
        file = self.open_files.get(content_hash)
        if not self.store.contains(content_hash):
            self._fetch_from_any_copy(
                content_hash, lambda remote: self.download_file(remote).hash == content_hash
            )
            file = None
        if not isinstance(file, AdapterFile):
            file = read_adapter(self.store.get_directory(content_hash))
            self.open_files[content_hash] = file
        if file.count_loaded_bytes(file.modules) <= MAX_PRELOADED_BYTES:
            file.load()
        return file

    def download_file(self, remote: RemoteAdapter) -> ArtifactHashes:
        """Download `remote` into the store. This is thread-safe."""
        with self.store.create_staging_directory() as directory:
            hashes = self.source.download_adapter(remote, directory)
            self.store.commit(directory, hashes)
        return hashes

    def open_ranged(self, content_hash: str) -> RangedAdapter | None:
        """Open the file for range requests. Return None if it has to be downloaded."""
        if isinstance(file := self.open_files.pop(content_hash, None), RangedAdapter):
            return file
        # The list is truthy even if it contains None, so the first response is used.
        (ranged_file,) = self._fetch_from_any_copy(
            content_hash, lambda remote: [read_header(self.source, remote)]
        )
        return ranged_file

    def release_file(self, content_hash: str) -> None:
        """Close a file. Retain a match permanently, and a pending file until it is evicted."""
        self.open_files.pop(content_hash, None)
        self._free_bytes += self._retained_sizes.pop(content_hash, 0)
        has_matches = self._registry.matches.has_matches
        if not self.store.contains(content_hash) or has_matches(content_hash):
            return
        if not self._registry.results.list_pending_for_content(content_hash):
            self.store.delete(content_hash)
            return
        self._retained_sizes[content_hash] = self.store.get_size(content_hash)
        self._free_bytes -= self._retained_sizes[content_hash]
        while self._free_bytes < 0:
            oldest_hash = next(iter(self._retained_sizes))
            self._free_bytes += self._retained_sizes.pop(oldest_hash)
            if not has_matches(oldest_hash):
                self.store.delete(oldest_hash)

    def prune_cache(self) -> None:
        """Apply the retention rules to the files of earlier scans."""
        self.store.clear_staging()
        for content_hash in self.store.list_hashes():
            self.release_file(content_hash)

    def _fetch_from_any_copy(self, content_hash: str, fetch: Callable[[RemoteAdapter], T]) -> T:
        """Call `fetch` on each copy of the content, and return the first truthy result."""
        candidates = self._registry.candidates
        last_error = SourceError("no repo on this Hub offers the file any more")
        for candidate in candidates.list_sources(content_hash, self.source.endpoint):
            try:
                if result := fetch(self.source.resolve_adapter(candidate.location)):
                    return result
            except SourceError as error:
                if state := error.permanent_failure:
                    candidates.record_permanent_failure(candidate.id, get_skip_reason(error), state)
                else:
                    last_error = error
        raise last_error


def get_failure_reason(error: BaseException) -> SkipReason:
    return SCAN_STOPPED if isinstance(error, StoppedError) else get_skip_reason(error)
