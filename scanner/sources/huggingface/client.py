"""Requests to a Hub: deadlines, quotas and retries, with the token sent only to its endpoint.

Signed URLs are removed from error messages and logs.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from threading import Event, Lock

import httpx2
import tenacity
from huggingface_hub import HfApi, constants, errors, get_session, set_client_factory, utils

from scanner import http
from scanner.deadlines import Deadline, StoppedError
from scanner.settings import Settings
from scanner.sources.interface import MissingFileError, SourceError
from watermarking.progress import report_progress

MAX_JSON_BYTES = 2**28
MAX_WAIT_SECONDS = 330.0
"""The Hub's windows last five minutes, so a longer wait is a server error."""
MIN_BYTES_PER_SECOND = 2**16
TIMEOUT_SECONDS = 60.0
_MIN_PAUSE_SECONDS = 0.25
_MAX_ERROR_BYTES = 4096
_RETRY_WAITS = (0.25, 1.0, 4.0)
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
_DEFAULT_ENDPOINT = constants.ENDPOINT.rstrip("/")
_URL_QUERY = re.compile(r"(https?://[^\s?]+)\?[^\s'\"]+")
_URL_LOGGERS = ("httpx2", "huggingface_hub.file_download", "huggingface_hub.utils._http")
# These implement HF_HUB_OFFLINE and request ids.
_REQUEST_HOOKS = list(get_session().event_hooks["request"])
_REQUEST_ERRORS = (httpx2.HTTPError, httpx2.InvalidURL, errors.HFValidationError, ConnectionError)


class RateLimiter:
    """The quota of one class of requests, shared by all threads."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._remaining_count = 0
        self._active_count = 0
        self._resets_at: float | None = None
        """None while the window is unknown. Requests are then sent one at a time to discover it."""
        self._is_limited = True

    def acquire(self, stop: Event) -> None:
        """Wait until a request may be sent. Raises StoppedError if `stop` is set first."""
        while not stop.is_set():
            with self._lock:
                if self._resets_at is not None and time.monotonic() >= self._resets_at:
                    self._resets_at = None
                max_active_count = 1 if self._resets_at is None else self._remaining_count
                if self._active_count < max_active_count or not self._is_limited:
                    self._active_count += 1
                    return
                delay = 0.005 if self._active_count else (self._resets_at or 0) - time.monotonic()
            if delay > 1:
                report_progress(f"Waiting {delay:.0f} s for the Hub's quota", transient=True)
            stop.wait(min(delay, 1))
        raise StoppedError

    def release(self, response: httpx2.Response | None) -> None:
        """Update the quota from the headers of `response`, which is None if the request failed."""
        limit = utils.parse_ratelimit_headers(response.headers) if response else None
        with self._lock:
            self._active_count -= 1
            if limit:
                # Responses arrive out of order, so the count never rises within a window.
                if self._resets_at is None or limit.remaining < self._remaining_count:
                    self._remaining_count = limit.remaining
                self._is_limited = True
                self._resets_at = self._resets_at or _compute_reset_time(limit.reset_in_seconds + 1)
            elif response is None:
                self._remaining_count -= 1
            elif self._resets_at is None:
                self._is_limited = False
            if response and response.status_code == httpx2.codes.TOO_MANY_REQUESTS:
                retry_after = response.headers.get("Retry-After", "")
                pause_seconds = (
                    float(retry_after) if retry_after.isdecimal() else _MIN_PAUSE_SECONDS
                )
                if limit and self._remaining_count <= 0:
                    pause_seconds = max(pause_seconds, limit.reset_in_seconds + 1)
                self._remaining_count = 0
                self._resets_at = _compute_reset_time(pause_seconds)
                self._is_limited = True


_QUOTAS: dict[tuple[str, str], RateLimiter] = defaultdict(RateLimiter)
"""Global to the process, so that a scan starts from the quota that the previous one left."""


class HubClient:
    """Replaces HfApi, whose calls have no deadline and whose retries can sleep for half an hour."""

    def __init__(self, settings: Settings, endpoint: str, stop: Event) -> None:
        self.endpoint = endpoint
        self._token = _select_token(settings, endpoint)
        self._timeout = settings.timeout_seconds
        self._stop = stop

    def is_same_origin(self, url: str) -> bool:
        return self.get_relative_path(url) is not None

    def get_relative_path(self, url: str | httpx2.URL) -> str | None:
        """Return the decoded path of `url` below the endpoint, or None on another origin."""
        try:
            parsed_url, endpoint = httpx2.URL(url), httpx2.URL(self.endpoint)
        except httpx2.InvalidURL:
            return None
        if parsed_url.origin != endpoint.origin:
            return None
        return parsed_url.path.removeprefix(endpoint.path.rstrip("/"))

    @contextmanager
    def stream_response(self, url: str, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        """Yield a successful response whose body has not been read, or raise SourceError."""
        with _translate_errors(self.endpoint):
            response = self._send_request("GET", url, headers)
            with closing(response):
                yield response

    def head_file(self, url: str) -> httpx2.Response:
        """Send HEAD to a resolve `url`. Stop at the redirect that has the file's X-Linked-Etag."""
        with _translate_errors(self.endpoint):
            response = self._send_request("HEAD", url, {"Accept-Encoding": "identity"})
            response.read()  # There is no body, but only a finished connection is reused.
            return response

    def read_json(self, url: str) -> tuple[bytes, str | None]:
        """Return the unparsed body of an API response, and the URL of its next page."""
        with self.stream_response(url, {}) as response:
            body = http.read_body(response, MAX_JSON_BYTES)
        return body, response.links.get("next", {}).get("url")

    def get_repo_url(self, repo_id: str) -> str:
        """Return the API URL of a repo. Raises SourceError if `repo_id` is invalid."""
        with _translate_errors(self.endpoint):
            utils.validate_repo_id(repo_id)
        return f"{self.endpoint}/api/models/{repo_id}"

    def _send_request(self, method: str, url: str, headers: Mapping[str, str]) -> httpx2.Response:
        token = self._token if self.is_same_origin(url) else False
        headers = {**utils.build_hf_headers(token=token, library_name="loraguard"), **headers}
        request = _get_client().build_request(method, url, headers=headers)
        is_transient = tenacity.retry_if_exception_type(
            httpx2.TransportError
        ) | tenacity.retry_if_result(lambda result: result.status_code in _RETRY_STATUSES)
        retrier = http.create_retrier(_RETRY_WAITS, is_transient, self._stop)
        response = retrier(self._follow_redirects, request)
        if not (response.is_success or response.next_request):
            utils.hf_raise_for_status(response)
            raise SourceError(f"the Hub at {self.endpoint} failed (HTTP {response.status_code})")
        return response

    def _follow_redirects(self, request: httpx2.Request) -> httpx2.Response:
        """Follow redirects one at a time, since they can count against different quotas."""
        for _ in range(http.MAX_REDIRECTS + 1):
            response = self._send_within_quota(request)
            if response.is_error:
                # hf_raise_for_status would read a body of any length.
                with closing(response):
                    body = http.read_prefix(response, _MAX_ERROR_BYTES)
                return http.copy_response(response, body)
            is_resolved = request.method == "HEAD" and "X-Linked-Etag" in response.headers
            if is_resolved or response.next_request is None:
                return response
            request = response.next_request
        raise httpx2.TooManyRedirects("too many redirects")

    def _send_within_quota(self, request: httpx2.Request) -> httpx2.Response:
        path = self.get_relative_path(request.url) or ""
        if path.startswith("/api/models"):
            quota = _QUOTAS[self.endpoint, "api"]
        elif path.startswith("/api/resolve-cache/") or "/resolve/" in path:
            quota = _QUOTAS[self.endpoint, "resolvers"]
        else:
            quota = RateLimiter()  # The CDN has no quota.
        quota.acquire(self._stop)
        response = None
        request.extensions["deadline"] = Deadline(self._timeout, self._stop, MIN_BYTES_PER_SECOND)
        try:
            response = _get_client().send(request, stream=True, follow_redirects=False)
            return response
        finally:
            quota.release(response)


def create_base_client(settings: Settings) -> HfApi:
    """Create the client that downloads base models."""
    _replace_global_client()
    endpoint = settings.base_hub or _DEFAULT_ENDPOINT
    return HfApi(endpoint, _select_token(settings, endpoint), library_name="loraguard")


@cache
def _replace_global_client() -> None:
    """Apply the HTTP policy to base model downloads, which can use only the global client."""
    set_client_factory(_create_http_client)


def _select_token(settings: Settings, endpoint: str) -> str | bool | None:
    """Return the token that belongs to `endpoint`: None for the saved login, False for none."""
    if settings.hub_token and endpoint == settings.hub:
        return settings.hub_token.get_secret_value()
    return None if endpoint == _DEFAULT_ENDPOINT else False


def _create_http_client() -> httpx2.Client:
    client = http.create_client(TIMEOUT_SECONDS, "any_scheme", MIN_BYTES_PER_SECOND)
    client.follow_redirects = True
    client.event_hooks = {"request": _REQUEST_HOOKS, "response": [_redact_failed_url]}
    for name in _URL_LOGGERS:
        logging.getLogger(name).addFilter(_redact_log_record)
    return client


_get_client = cache(_create_http_client)


@contextmanager
def _translate_errors(endpoint: str) -> Iterator[None]:
    """Convert a request's failure to SourceError, without the cause, which can quote its URL."""
    try:
        yield
    except errors.GatedRepoError:
        raise SourceError("the repo is gated", "gated") from None
    except errors.DisabledRepoError:
        raise SourceError("the repo is disabled", "disabled") from None
    except errors.RemoteEntryNotFoundError:
        raise MissingFileError from None
    except http.ResponseTooLargeError as error:
        raise SourceError(str(error)) from None
    except httpx2.TimeoutException:
        raise SourceError(f"the Hub at {endpoint} is sending too slowly") from None
    except _REQUEST_ERRORS as error:
        if _is_not_found(error):
            raise SourceError("the repo, commit or file is missing or private", "gone") from None
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        cause = f"HTTP {status}" if status else http.format_http_error(error)
        raise SourceError(f"the Hub at {endpoint} failed ({cause})", status=status) from None


def _is_not_found(error: Exception) -> bool:
    if not isinstance(error, errors.HfHubHTTPError):
        return isinstance(error, errors.HFValidationError)
    # huggingface_hub recognizes the anonymous 401 for a missing repo only on https.
    return isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError) or (
        error.response.status_code == httpx2.codes.UNAUTHORIZED
        and error.response.headers.get("X-Error-Message") == "Invalid username or password."
    )


def _redact_failed_url(response: httpx2.Response) -> None:
    """Remove the query, which can contain a signature, since errors quote `response.url`."""
    if response.is_error:
        request = response.request
        url = request.url.copy_with(query=None)
        response.request = httpx2.Request(request.method, url, headers=request.headers)


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg = _URL_QUERY.sub(r"\1", record.getMessage())
    record.args = ()
    return True


def _compute_reset_time(seconds: float) -> float:
    return time.monotonic() + min(seconds, MAX_WAIT_SECONDS)
