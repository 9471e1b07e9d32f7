"""Resolving a suspect argument, which is a file, a directory or a Hub id."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from scanner.settings import Settings
from scanner.sources.factory import create_source
from scanner.sources.headers import format_download_error, read_header
from scanner.sources.interface import ModelSource, SourceError
from watermarking.adapters.adapter import Adapter
from watermarking.containers.sniffing import MIN_WEIGHTS_BYTES, open_container
from watermarking.containers.source import ByteSource, TensorSource
from watermarking.detection.suspect_files import SIGNATURE_BYTES, LocalFiles, SuspectFiles
from watermarking.detection.suspects import NO_ADAPTER_MESSAGE
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.filenames import classify_paths, has_adapter_name
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, NotAnAdapterError, format_error
from watermarking.files import compute_sha256
from watermarking.keys.fingerprint import Fingerprint
from watermarking.models.locations import is_hub_id
from watermarking.weights.similarity import compute_fingerprint

_MIN_BYTES_WITHOUT_CONFIG = 2**20
"""A signature costs a request, so smaller files are checked only beside an adapter's config."""


def resolve_name(source: ModelSource, name: str) -> SuspectFiles:
    """List the files of `name`. Raises SourceError if it is a repo that cannot be listed."""
    if not is_hub_id(name):
        return LocalFiles(name)
    try:
        return RemoteFiles(source, name)
    except SourceError as error:
        raise SourceError(f"no such path exists, and as a Hub id: {error}") from error


def load_adapters(settings: Settings, names: Sequence[str], role: str) -> list[Adapter]:
    """Load every adapter in `names`. `role`, such as "shadow", is for error messages."""
    source = create_source(settings)
    prefix = f"cannot use the {role}"
    return [file.adapter for name in names for _, file in _read_adapters(source, name, prefix)]


def compute_fingerprints(
    settings: Settings, name: str, owner: str, parents: Sequence[str], published: datetime | None
) -> list[Fingerprint]:
    """Compute one fingerprint per distinct adapter in `name`."""
    source = create_source(settings)
    parent_adapters = load_adapters(settings, parents, "parent")
    fingerprints = {}
    for label, file in _read_adapters(source, name, "cannot use"):
        if not published and is_hub_id(name):
            published = source.read_repo(name).created
        sha256 = compute_sha256(file.path)
        fingerprints[sha256] = compute_fingerprint(
            file,
            parent_adapters,
            name=label,
            owner=owner.strip(),
            sha256=sha256,
            published=(published or datetime.now(UTC)).astimezone(UTC),
        )
    return list(fingerprints.values())


def _read_adapters(
    source: ModelSource, name: str, error_prefix: str
) -> Iterator[tuple[str, AdapterFile]]:
    """Yield the labeled adapters in `name`, and ignore other weights. Any failure is an error."""
    try:
        files = resolve_name(source, name)
    except SourceError as error:
        raise AdapterError(f"{error_prefix} {name}: {error}") from error
    paths = files.paths if files.is_single_file else classify_paths(files.paths).candidates
    is_empty = True
    for path, label in files.label_files(paths).items():
        try:
            with files.open_adapter(path) as file:
                is_empty = False
                yield label, file
        except files.read_errors as error:
            expects_adapter = files.is_single_file or has_adapter_name(path)
            if expects_adapter or not isinstance(error, NotAnAdapterError):
                raise AdapterError(f"{error_prefix} {label}: {format_error(error)}") from error
    if is_empty:
        raise AdapterError(f"{error_prefix} {name}: {NO_ADAPTER_MESSAGE}")


class RemoteFiles(SuspectFiles):
    """Adapters are downloaded one at a time, and full checkpoints are read by range."""

    read_errors = (*SuspectFiles.read_errors, SourceError)

    def __init__(self, source: ModelSource, repo: str) -> None:
        self._source = source
        self._files = source.list_files(repo)
        self.name = repo
        self.paths = self._files.keys()

    @contextmanager
    def open_adapter(self, path: str) -> Iterator[AdapterFile]:
        read_header(self._source, self._files[path])  # Rejects a checkpoint before its download.
        with tempfile.TemporaryDirectory(prefix="loraguard-") as directory:
            self._source.download_adapter(self._files[path], Path(directory))
            try:
                adapter = read_adapter(directory)
            except AdapterError as error:
                raise type(error)(format_download_error(error), code=error.code) from error
            yield adapter

    def open_weights(self, path: str) -> TensorSource:
        remote = self._files[path]
        ranges = self._source.open_ranges(remote.location, remote.weights.size)
        file = ByteSource(PurePosixPath(path).name, ranges.size, ranges.fetch_range)
        return open_container(file, allow_model=True)

    def read_signature(self, path: str) -> bytes:
        remote = self._files[path]
        min_bytes = MIN_WEIGHTS_BYTES if remote.config else _MIN_BYTES_WITHOUT_CONFIG
        if remote.weights.size < min_bytes:
            return b""
        return bytes(self._source.read_range(remote.location, 0, SIGNATURE_BYTES))
