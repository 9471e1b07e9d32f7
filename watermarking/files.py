"""File hashing, locks and atomic writes, so that a crash leaves no partial output."""

import errno
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from watermarking.errors import OutputPathError
from watermarking.progress import report_progress

StrPath = str | os.PathLike[str]


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    report_progress(f"Hashing {path.name}", transient=True)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_private_file(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically, with mode 0600."""
    path = path.resolve()
    with _create_staging_path(path) as staging_path:
        staging_path.touch(mode=0o600)
        staging_path.write_bytes(data)
        _fsync_path(staging_path)
        staging_path.replace(path)


def create_directory(path: Path) -> None:
    """Create `path` and its missing parents, and fsync each new directory entry."""
    missing_directories = [entry for entry in (path, *path.parents) if not entry.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for directory in missing_directories:
        _fsync_path(directory.parent)


def require_unused_path(path: Path) -> None:
    """Raise OutputPathError unless `path` is absent or an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise OutputPathError(f"{path} already exists and will not be overwritten")
    if path.is_mount():
        raise OutputPathError(f"{path} is a mount point: name a new directory inside it")


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a staging path, and rename it to `path` only if the block succeeds."""
    path = path.resolve()
    require_unused_path(path)
    with _create_staging_path(path) as staging_path:
        yield staging_path
        for entry in (*staging_path.rglob("*"), staging_path):
            if not entry.is_symlink():
                _fsync_path(entry)
        require_unused_path(path)
        if path.is_dir():
            path.rmdir()
        staging_path.rename(path)


@contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Yield an empty staging directory, and rename it to `path` only if the block succeeds."""
    with stage_file(path) as staging_path:
        staging_path.mkdir()
        yield staging_path


@contextmanager
def _create_staging_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path on the file system of `path`, then fsync the parent of `path`."""
    create_directory(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".loraguard-") as directory:
        yield Path(directory, path.name)
    _fsync_path(path.parent)


def _fsync_path(path: Path) -> None:
    """Flush a file's content or a directory's entries, so that they survive a power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot fsync a directory.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def acquire_lock(lock_path: Path, wait_message: str | None = None) -> Iterator[None]:
    """Acquire an exclusive lock on `lock_path`. Report `wait_message` if the call blocks.

    The lock is not reentrant. The kernel releases it if the process is killed.
    """
    while True:
        with lock_path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if wait_message:
                    report_progress(wait_message)
                fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_open_at(file.fileno(), lock_path):
                continue  # The previous holder has unlinked this inode.
            try:
                yield
            finally:
                lock_path.unlink(missing_ok=True)
            return


def _is_open_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
