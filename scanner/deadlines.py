"""An HTTP transport whose socket operations share one deadline and end on a stop event.

httpx has only per-operation timeouts, which a server resets with every byte that it sends.
"""

import os
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from threading import Event, Thread
from typing import Any, cast

import httpcore2
import httpx2

_POLL_SECONDS = 0.1


class StoppedError(Exception):
    """The stop event was set while a request waited or ran."""


@dataclass
class Deadline:
    """Expires `timeout` seconds after its creation.

    With `min_rate`, in bytes per second, every body byte extends it by 1 / `min_rate` seconds, to
    at most `timeout` from now. A download of any size then succeeds unless it is slower than that.
    """

    timeout: float
    stop: Event | None = None
    min_rate: float | None = None

    def __post_init__(self) -> None:
        self._expires_at = time.monotonic() + self.timeout

    def get_remaining_seconds(self) -> float:
        """Return the time left. Raise StoppedError if stopped, or a timeout error after expiry."""
        if self.stop and self.stop.is_set():
            raise StoppedError
        remaining_seconds = self._expires_at - time.monotonic()
        if remaining_seconds <= 0:
            raise httpx2.TimeoutException(f"the deadline of {self.timeout:g} seconds expired")
        return remaining_seconds

    def record_progress(self, byte_count: int) -> None:
        if self.min_rate:
            extended_expiry = self._expires_at + byte_count / self.min_rate
            self._expires_at = min(extended_expiry, time.monotonic() + self.timeout)


_ACTIVE_DEADLINE: ContextVar[Deadline] = ContextVar("active_deadline")
"""Set before every socket operation, since a pooled connection serves many requests."""


class DeadlineTransport(httpx2.HTTPTransport):
    """Applies the Deadline in a request's "deadline" extension."""

    def __init__(self, proxy: str | None) -> None:
        # The number of connections is not limited, so no request waits for the pool.
        limits = httpx2.Limits(max_connections=None)
        ssl_context = _get_ssl_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
        super().__init__(verify=ssl_context, proxy=proxy, limits=limits)
        # httpx does not pass httpcore's `network_backend` parameter through.
        self._pool._network_backend = _DeadlineBackend()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        deadline = request.extensions["deadline"]
        _ACTIVE_DEADLINE.set(deadline)
        response = super().handle_request(request)
        # A compressed body can grow without limit and decode to nothing, so it is no progress.
        is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
        body = cast(httpx2.SyncByteStream, response.stream)
        response.stream = _DeadlineBody(body, deadline, is_encoded)
        return response


@cache
def _get_ssl_context(*_trust_store_paths: str | None) -> ssl.SSLContext:
    """Load the root certificates once per trust store, since that takes longer than a request."""
    return httpx2.create_ssl_context()


@dataclass
class _DeadlineBody(httpx2.SyncByteStream):
    body: httpx2.SyncByteStream
    deadline: Deadline
    is_encoded: bool

    def __iter__(self) -> Iterator[bytes]:
        _ACTIVE_DEADLINE.set(self.deadline)
        for chunk in self.body:
            if not self.is_encoded:
                self.deadline.record_progress(len(chunk))
            yield chunk
            _ACTIVE_DEADLINE.set(self.deadline)  # The consumer may have sent another request.

    def close(self) -> None:
        self.body.close()


@dataclass
class _DeadlineStream(httpcore2.NetworkStream):
    stream: httpcore2.NetworkStream

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        while True:
            with suppress(httpcore2.ReadTimeout):
                return self.stream.read(max_bytes, _get_poll_seconds())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self.stream.write(buffer, _ACTIVE_DEADLINE.get().get_remaining_seconds())

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore2.NetworkStream:
        return _open_stream(partial(self.stream.start_tls, ssl_context, server_hostname), timeout)

    def close(self) -> None:
        self.stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self.stream.get_extra_info(info)


class _DeadlineBackend(httpcore2.SyncBackend):
    def connect_tcp(  # type: ignore[override]
        self, host: str, port: int, timeout: float | None = None, **_options: Any
    ) -> httpcore2.NetworkStream:
        return _open_stream(partial(super().connect_tcp, host, port), timeout)


def _close_abandoned_stream(future: Future[httpcore2.NetworkStream]) -> None:
    if future.exception() is None:
        future.result().close()


def _get_poll_seconds() -> float:
    return min(_POLL_SECONDS, _ACTIVE_DEADLINE.get().get_remaining_seconds())


def _open_stream(
    connect: Callable[[float], httpcore2.NetworkStream], timeout: float | None
) -> _DeadlineStream:
    """Run `connect` in a daemon thread, since DNS lookups and handshakes cannot be interrupted."""
    remaining_seconds = _ACTIVE_DEADLINE.get().get_remaining_seconds()
    future: Future[httpcore2.NetworkStream] = Future()

    def run_connect() -> None:
        try:
            future.set_result(connect(min(timeout or remaining_seconds, remaining_seconds)))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run_connect, daemon=True).start()
    try:
        while not future.done():
            wait([future], _get_poll_seconds())
    except BaseException:
        future.add_done_callback(_close_abandoned_stream)
        raise
    return _DeadlineStream(future.result())
