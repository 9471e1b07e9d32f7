"""The lock that allows one scan for each home. The OS releases it when its process exits."""

from contextlib import AbstractContextManager

from filelock import FileLock, Timeout

from scanner.settings import Settings
from watermarking.errors import LoraGuardError


class ScanRunningError(LoraGuardError):
    """Another process is scanning for the same home."""


def acquire_scan_lock(settings: Settings) -> AbstractContextManager[object]:
    """Acquire the lock, and return a context manager that releases it."""
    try:
        return FileLock(settings.home / "scan.lock").acquire(timeout=0)
    except Timeout as error:
        raise ScanRunningError(f"another scan is running on {settings.home}") from error
