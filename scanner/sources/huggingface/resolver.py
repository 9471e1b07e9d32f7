"""Reading files through the Hub's `/resolve/` route, which returns a hash and a signed URL."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from threading import Event, Lock
from typing import BinaryIO
from urllib.parse import quote

import httpx2
from cachetools import LRUCache, cached

from registry.candidates import Location
from scanner.http import read_body, read_prefix
from scanner.settings import Settings
from scanner.sources.huggingface.client import HubClient
from scanner.sources.interface import (
    MissingFileError,
    ModelSource,
    RangesIgnoredError,
    RepoFile,
    SourceError,
)
from watermarking.progress import report_progress

DIGEST_PATTERN = r"^[0-9a-f]{40}([0-9a-f]{24})?$"
MAX_GIT_FILE_BYTES = 2**24
"""The Hub requires LFS above 10 MB."""
MAX_SIGNED_URLS = 4096
_SHA256_LENGTH = 64


class ResolverSource(ModelSource):
    """The file reads of a Hub source. It caches signed URLs, so rereads cost no resolver quota."""

    def __init__(self, settings: Settings, endpoint: str, stop: Event) -> None:
        self.endpoint = endpoint
        self._client = HubClient(settings, endpoint, stop)
        self._lock = Lock()
        self._signed_urls: LRUCache[str, str] = LRUCache(MAX_SIGNED_URLS)

    def read_file(self, location: Location, path: str, max_bytes: int) -> bytes:
        with self._open_file(location, path) as response:
            return read_body(response, max_bytes)

    def read_range(self, location: Location, start: int, stop: int) -> bytearray:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        with self._open_file(location, location.path, headers) as response:
            content_range = response.headers.get("Content-Range", "")
            if start and not content_range.startswith(f"bytes {start}-"):
                raise RangesIgnoredError("the Hub does not support range requests for this file")
            data = read_prefix(response, stop - start)
        if len(data) < stop - start:
            raise SourceError(f"the Hub sent {len(data)} of the {stop - start} bytes requested")
        return data

    def download_file(self, location: Location, file: RepoFile, output: BinaryIO) -> str:
        """Replace `hf_hub_download`, which checks no hash or size, and sends a second request."""
        if not file.sha256:
            content = self._read_git_file(location, file.path, file.digest)
            output.write(content)
            return hashlib.sha256(content).hexdigest()
        sha256 = hashlib.sha256()
        with self._open_file(location, file.path) as response:
            for chunk in response.iter_bytes():
                output.write(chunk)
                sha256.update(chunk)
                fraction = output.tell() / (file.size or 1)
                report_progress(f"Downloading {location.repo}: {fraction:.0%}", transient=True)
                if output.tell() > file.size:
                    break
        _require_digest(file.path, sha256.hexdigest(), file.digest)
        return file.digest

    def _resolve_file(self, location: Location, path: str) -> tuple[str, RepoFile | None]:
        """Return the repo's id after any redirect, and the file, or None if it is missing."""
        try:
            response, _ = self._request_signed_url(get_file_url(location, path))
        except MissingFileError:
            return location.repo, None
        headers = response.headers
        etag = headers.get("X-Linked-Etag") or headers.get("ETag", "")
        digest = etag.removeprefix("W/").strip('"')
        if not re.fullmatch(DIGEST_PATTERN, digest):
            raise SourceError(f"the Hub at {self.endpoint} reported no valid hash for the file")
        final_path = self._client.get_relative_path(response.url) or ""
        prefix, separator, _ = final_path.partition(f"/resolve/{location.commit}/")
        repo = prefix.removeprefix("/") if separator else location.repo
        size = _parse_size(headers.get("X-Linked-Size"))
        if size is None and response.is_success:
            size = _parse_size(headers.get("Content-Length"))
        if size is None:
            # A git file's size costs as much quota as its content, which is needed next.
            content = self._read_git_file(location, path, digest)
            return repo, RepoFile(path, len(content), digest, None)
        return repo, RepoFile(path, size, digest, digest if len(digest) == _SHA256_LENGTH else None)

    @cached(
        LRUCache(2**25, getsizeof=lambda content: len(content) + 256),
        key=lambda self, location, path, blob_id: (self.endpoint, blob_id),
        lock=Lock(),
    )
    def _read_git_file(self, location: Location, path: str, blob_id: str) -> bytes:
        """Read a file that is not in LFS. Cached by `blob_id`, since checkpoints share a config."""
        content = self.read_file(location, path, MAX_GIT_FILE_BYTES)
        algorithm = "sha256" if len(blob_id) == _SHA256_LENGTH else "sha1"
        blob = b"blob %d\0%b" % (len(content), content)
        digest = hashlib.new(algorithm, blob, usedforsecurity=False).hexdigest()
        _require_digest(path, digest, blob_id)
        return content

    @contextmanager
    def _open_file(
        self, location: Location, path: str, headers: Mapping[str, str] | None = None
    ) -> Iterator[httpx2.Response]:
        """Stream a file from its signed URL. On 403, as after expiry, resolve it again once.

        `headers` go only to that URL, since the resolver would bind a Range into the signature.
        """
        url = get_file_url(location, path)
        headers = {"Accept-Encoding": "identity", **(headers or {})}
        with self._lock:
            cached_url = self._signed_urls.get(url)
        signed_url = cached_url or self._request_signed_url(url)[1]
        with ExitStack() as stack:
            try:
                response = stack.enter_context(self._client.stream_response(signed_url, headers))
            except SourceError as error:
                if error.status != httpx2.codes.FORBIDDEN:
                    raise
                _, signed_url = self._request_signed_url(url)
                response = stack.enter_context(self._client.stream_response(signed_url, headers))
            yield response

    def _request_signed_url(self, url: str) -> tuple[httpx2.Response, str]:
        response = self._client.head_file(url)
        signed_url = str((response.next_request or response.request).url)
        with self._lock:
            self._signed_urls[url] = signed_url
        return response, signed_url


def _require_digest(path: str, actual: str, expected: str) -> None:
    if actual != expected:
        name = PurePosixPath(path).name
        raise SourceError(f"the download of {name} does not have the hash that the Hub gave")


def get_file_url(location: Location, path: str) -> str:
    """Build the resolve URL. Reject dot and empty segments, which could select another repo."""
    if {"", ".", ".."} & set(f"{location.repo}/{location.commit}/{path}".split("/")):
        raise MissingFileError
    revision = quote(location.commit, safe="")
    return f"{location.hub}/{quote(location.repo)}/resolve/{revision}/{quote(path)}"


def _parse_size(header: str | None) -> int | None:
    return int(header) if header and header.isdecimal() and len(header) < 20 else None
