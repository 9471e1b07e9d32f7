"""The state that all requests share: settings, registry connections, rate limits, exports."""

import threading
from typing import Self

from fastapi import HTTPException
from limits import RateLimitItem, RateLimitItemPerHour, RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from registry.registry import Registry
from scanner.jobs.exports import Exporter
from scanner.settings import Settings

FAILED_SIGN_IN_LIMIT = RateLimitItemPerMinute(10, 5, "sign-in")
UPLOAD_LIMIT = RateLimitItemPerHour(30, 1, "upload")
EXPORT_LIMIT = RateLimitItemPerHour(30, 1, "export")
CONTACT_CHANGE_LIMIT = RateLimitItemPerHour(30, 1, "contact")
_SHUTDOWN_MESSAGE = "the portal stopped before it had finished: export again"


class Portal:
    """A context manager that marks unfinished exports as failed, on entry and on exit."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.exporter = Exporter(settings)
        self._limiter = MovingWindowRateLimiter(MemoryStorage())
        self._thread_local = threading.local()

    @property
    def registry(self) -> Registry:
        """The current thread's connection, cached since opening one takes longer than a page."""
        if not hasattr(self._thread_local, "registry"):
            self._thread_local.registry = self.settings.open_registry()
        registry: Registry = self._thread_local.registry
        return registry

    def enforce_rate_limit(
        self, limit: RateLimitItem, client: str | int, *, consume: bool = True
    ) -> None:
        """Raise a 429 error if `client` has reached `limit`. `consume` counts this request."""
        if not (self._limiter.hit if consume else self._limiter.test)(limit, str(client)):
            seconds = limit.get_expiry()
            message = f"too many requests: the limit is {limit.amount} in {seconds // 60} minutes"
            raise HTTPException(429, message, {"Retry-After": str(seconds)})

    def __enter__(self) -> Self:
        self.registry.exports.end_all_jobs(_SHUTDOWN_MESSAGE)
        return self

    def __exit__(self, *_: object) -> None:
        self.registry.exports.end_all_jobs(_SHUTDOWN_MESSAGE)
        self.exporter.close()
