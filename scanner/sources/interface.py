"""The `ModelSource` interface and its host-neutral data types."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from errno import EDQUOT, ENOSPC
from functools import partial
from http import HTTPStatus
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from registry.candidates import ArtifactHashes, Location, PermanentFailure
from watermarking.containers.limits import MAX_ADAPTER_BYTES, MAX_CONFIG_BYTES
from watermarking.dialects.peft.names import CONFIG_FILE, WEIGHT_FILES
from watermarking.errors import LoraGuardError, SkipCode


class ListedRepo(NamedTuple):
    """A repo at the head of its main branch, whose commit id is `sha`."""

    id: str
    modified: datetime | None
    created: datetime | None
    sha: str | None
    paths: list[str]
    disabled: bool


class ListingPage(NamedTuple):
    repos: list[ListedRepo]
    malformed: list[str]
    """One error message per entry that could not be parsed."""
    next_url: str | None


class Ref(NamedTuple):
    name: str
    """The full name, such as `refs/heads/main`."""
    target_commit: str


class RepoRefs(NamedTuple):
    branches: list[Ref]
    tags: list[Ref]
    pull_requests: list[Ref]


class RepoFile(NamedTuple):
    path: str
    size: int
    digest: str
    """The host's hash of the file: the SHA-256 of its content, or a git blob id."""
    sha256: str | None
    """The SHA-256 of its content, if the host reports it."""


@dataclass(frozen=True)
class RemoteAdapter:
    """A weights file on a host, with the adapter config beside it."""

    location: Location
    """Under the repo's current name."""
    weights: RepoFile
    config: RepoFile | None

    @property
    def has_oversized_config(self) -> bool:
        return bool(self.config and self.config.size > MAX_CONFIG_BYTES)

    @property
    def source_id(self) -> str:
        """The host's hashes of the files, which are known without a download."""
        return "+".join(file.digest for file in (self.weights, self.config) if file)


class RangedFile:
    """A remote file that is read by byte range. `fetch_range` bypasses the cache."""

    def __init__(self, size: int, request_range: Callable[[int, int], bytearray]) -> None:
        self.size = size
        self.bytes_read = 0
        self._request_range = request_range
        self._segments: dict[int, bytearray] = {}

    def read_range(self, start: int, stop: int) -> bytearray:
        """Return the bytes from `start` up to `stop`, and fetch only those that are not cached."""
        for offset, segment in self._segments.items():
            if offset <= start < offset + len(segment):
                if offset + len(segment) < stop:
                    segment += self.fetch_range(offset + len(segment), stop)
                return segment[start - offset : stop - offset]
        if start < stop:
            self._segments[start] = self.fetch_range(start, stop)
        return self._segments.get(start, bytearray())[: stop - start]

    def fetch_range(self, start: int, stop: int) -> bytearray:
        data = self._request_range(start, stop)
        self.bytes_read += len(data)
        return data


class ModelSource(ABC):
    """A host of model files. Its methods are thread-safe, and raise SourceError on any failure.

    An instance may cache file lists and signed URLs, so create one per scan or command.
    """

    endpoint: str
    """The host's base URL, which is stored as `Location.hub`."""

    @abstractmethod
    def get_first_page_url(self) -> str:
        """Return the URL of the first page of all repos, ordered by last change, newest first."""

    @abstractmethod
    def read_page(self, url: str) -> ListingPage:
        """Read one page of the listing. A malformed entry does not fail the page."""

    @abstractmethod
    def read_repo(self, repo: str) -> ListedRepo:
        """Read the current state of `repo`, following a rename."""

    @abstractmethod
    def list_refs(self, repo: str, include_pull_requests: bool = False) -> RepoRefs:
        """List the branches and tags of `repo`."""

    @abstractmethod
    def list_commit_ids(self, repo: str, revision: str) -> list[str]:
        """List the history of `revision`, newest commit first."""

    @abstractmethod
    def list_files(self, repo: str) -> dict[str, RemoteAdapter]:
        """Resolve every file on the main branch of `repo`, by path."""

    @abstractmethod
    def resolve_adapters(self, locations: Sequence[Location]) -> list[RemoteAdapter | None]:
        """Get the sizes and hashes of files in one commit, with None for a missing file."""

    @abstractmethod
    def read_file(self, location: Location, path: str, max_bytes: int) -> bytes:
        """Read `path` in the commit of `location`. Fail if it exceeds `max_bytes`."""

    @abstractmethod
    def read_range(self, location: Location, start: int, stop: int) -> bytearray:
        """Read the bytes from `start` up to `stop`, or raise RangesIgnoredError."""

    @abstractmethod
    def download_file(self, location: Location, file: RepoFile, output: BinaryIO) -> str:
        """Write `file` to `output`, verify it against `file.digest`, and return its SHA-256."""

    def resolve_adapter(self, location: Location) -> RemoteAdapter:
        """Resolve one file, or raise MissingFileError."""
        (remote,) = self.resolve_adapters([location])
        if remote is None:
            raise MissingFileError
        return remote

    def open_ranges(self, location: Location, size: int) -> RangedFile:
        return RangedFile(size, partial(self.read_range, location))

    def read_config(self, remote: RemoteAdapter) -> bytes | None:
        """Download the adapter's config, if it has one."""
        if remote.config is None:
            return None
        if remote.has_oversized_config:
            message = f"its config is over the limit of {MAX_CONFIG_BYTES >> 20} MiB"
            raise SourceError(message, "too_large")
        self.download_file(remote.location, remote.config, buffer := BytesIO())
        return buffer.getvalue()

    def download_adapter(self, remote: RemoteAdapter, directory: Path) -> ArtifactHashes:
        """Save the files in `directory` under PEFT's names, so that no untrusted path is used."""
        for file in filter(None, (remote.weights, remote.config)):
            if file.size > MAX_ADAPTER_BYTES:
                name = PurePosixPath(file.path).name
                message = f"{name} is over the limit of {MAX_ADAPTER_BYTES >> 30} GiB"
                raise SourceError(message, "too_large")
        safetensors_name, pickle_name = WEIGHT_FILES
        weights_name = pickle_name if remote.weights.path.endswith(".bin") else safetensors_name
        with (directory / weights_name).open("wb") as output:
            weights_sha256 = self.download_file(remote.location, remote.weights, output)
            output.flush()
            os.fsync(output.fileno())
        if remote.config is None:
            return ArtifactHashes(weights_sha256, None)
        # An oversized config is saved too: it is skipped later, and the weights are still tested.
        with (directory / CONFIG_FILE).open("wb") as output:
            config_sha256 = self.download_file(remote.location, remote.config, output)
        return ArtifactHashes(weights_sha256, config_sha256)


class SourceError(LoraGuardError):
    """A request to a host failed. A retry may succeed unless `permanent_failure` is set."""

    def __init__(
        self, message: str, permanent_failure: PermanentFailure | None = None, status: int = 0
    ) -> None:
        super().__init__(message, code=SkipCode(permanent_failure or SkipCode.FETCH_FAILED))
        self.permanent_failure = permanent_failure
        self.status = status


class MissingFileError(SourceError):
    """The commit has no file at the path."""

    def __init__(self) -> None:
        super().__init__("the file is missing from its commit", "gone")


class RangesIgnoredError(SourceError):
    """The host responds to a range request with the full file."""


def is_fatal_error(error: BaseException) -> bool:
    """Return whether `error` would fail every file: a full disk or an exhausted download quota."""
    is_disk_full = getattr(error, "errno", None) in (ENOSPC, EDQUOT)
    return is_disk_full or getattr(error, "status", 0) == HTTPStatus.PAYMENT_REQUIRED
