"""The policy for every outgoing HTTP request: deadlines, size limits, retries and proxies."""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from threading import Event
from typing import Any, Literal
from urllib.request import getproxies, proxy_bypass

import httpx2
import tenacity

from scanner.deadlines import Deadline, DeadlineTransport, StoppedError
from watermarking.errors import LoraGuardError

ProxyPolicy = Literal["never", "https_only", "any_scheme"]
"""Which requests may use the environment's proxy. A proxy reads all of a plain http request."""

MAX_REDIRECTS = 5
_MAX_DISCARDED_BYTES = 2**16
_RETRY_STATUSES = (429, 503)


class HttpError(LoraGuardError):
    """A request got no complete response. The message contains no URL, header or body."""


class DeadlineExceededError(HttpError):
    """The response was not complete within the timeout."""


class ResponseTooLargeError(HttpError):
    """The decoded response body exceeds the size limit."""


def send_request(
    method: str,
    url: str | httpx2.URL,
    *,
    timeout: float,
    max_bytes: int,
    headers: Mapping[str, str] | None = None,
    content: bytes | None = None,
    json: Any = None,
    proxy_policy: ProxyPolicy = "https_only",
    retry_waits: Sequence[float] = (),
) -> httpx2.Response:
    """Send a request and return its response, whatever the status, with the body read.

    An attempt ends within `timeout` seconds. Redirects are not followed. Status 429 or 503 is
    retried once per item of `retry_waits`. The body of an unsuccessful response is truncated to
    `max_bytes`. Raises HttpError.
    """

    def send_attempt() -> httpx2.Response:
        with client.stream(method, url, headers=headers, content=content, json=json) as response:
            read_content = read_body if response.is_success else read_prefix
            return copy_response(response, read_content(response, max_bytes))

    is_transient = tenacity.retry_if_result(lambda result: result.status_code in _RETRY_STATUSES)
    try:  # No cause is chained, since it can quote a URL or a header.
        with create_client(timeout, proxy_policy) as client:
            return create_retrier(retry_waits, is_transient)(send_attempt)
    except httpx2.TimeoutException:
        raise DeadlineExceededError(f"no complete response within {timeout:g} seconds") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise HttpError(format_http_error(error)) from None


def create_client(
    timeout: float, proxy_policy: ProxyPolicy = "https_only", min_rate: float | None = None
) -> httpx2.Client:
    """Create a client that applies the policy, for connection reuse and streamed bodies.

    A request runs under the Deadline in its "deadline" extension, or else under a new one with
    `timeout` and `min_rate`. Redirects share their request's deadline.
    """
    transport = _PolicyTransport(partial(Deadline, timeout, min_rate=min_rate), proxy_policy)
    return httpx2.Client(transport=transport, timeout=None, max_redirects=MAX_REDIRECTS)


def create_retrier(
    waits: Sequence[float], condition: tenacity.retry_base, stop: Event | None = None
) -> tenacity.Retrying:
    """Create a retrier that sleeps `waits` between attempts, and returns or raises the last."""

    def wait_or_stop(seconds: float) -> None:
        if (stop or Event()).wait(seconds):
            raise StoppedError

    return tenacity.Retrying(
        retry=condition,
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*waits, 0))),
        stop=tenacity.stop_after_attempt(len(waits) + 1),
        sleep=wait_or_stop,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )


def read_body(response: httpx2.Response, max_bytes: int) -> bytes:
    """Read the decoded body. Raises ResponseTooLargeError if it exceeds `max_bytes`."""
    body = read_prefix(response, max_bytes + 1)
    if len(body) > max_bytes:
        raise ResponseTooLargeError(f"the response exceeds the limit of {max_bytes:,} bytes")
    return bytes(body)


def read_prefix(response: httpx2.Response, max_bytes: int) -> bytearray:
    """Read at most `max_bytes` of the decoded body."""
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > max_bytes:
            del body[max_bytes:]
            break
    return body


def copy_response(response: httpx2.Response, body: bytes | bytearray) -> httpx2.Response:
    """Return a closed copy of `response` whose decoded body is `body`."""
    headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
    return httpx2.Response(
        response.status_code, headers=headers, content=bytes(body), request=response.request
    )


def format_http_error(error: Exception) -> str:
    """Name a transport error. Most messages are omitted, since they can quote a URL or a header."""
    if isinstance(error, httpx2.ConnectError | ConnectionError):
        return f"{type(error).__name__}: {error}"
    return type(error).__name__


def select_proxy(request: httpx2.Request, policy: ProxyPolicy) -> str | None:
    """Return the URL of the environment's proxy for `request`, or None for a direct connection."""
    url = request.url
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or policy == "never" or is_loopback(url.host):
        return None
    if url.scheme != "https" and (policy == "https_only" or "Authorization" in request.headers):
        return None
    if proxy_bypass(url.netloc.decode()) or _is_in_networks(url.host, proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def is_loopback(host: str) -> bool:
    """Return whether `host` is a name or a numeric address of this machine, without using DNS."""
    if address := _parse_address(host):
        return address.is_loopback or address.is_unspecified
    return f".{host}".lower().removesuffix(".").endswith(".localhost")


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    """Parse `host` as the socket library does, which also accepts forms such as 127.1."""
    try:
        address = ip_address(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except (OSError, ValueError):
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_in_networks(host: str, no_proxy: str) -> bool:
    """Match `host` against the CIDR entries of `no_proxy`, which urllib ignores."""
    if address := _parse_address(host):
        for entry in no_proxy.split(","):
            with suppress(ValueError):
                if address in ip_network(entry.strip(), strict=False):
                    return True
    return False


class _PolicyTransport(httpx2.BaseTransport):
    """Selects the proxy per request, so that a redirect cannot bypass the policy."""

    def __init__(self, create_deadline: Callable[[], Deadline], proxy_policy: ProxyPolicy) -> None:
        self._create_deadline = create_deadline
        self._proxy_policy = proxy_policy
        self._transports: dict[str | None, DeadlineTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.extensions.setdefault("deadline", self._create_deadline())
        proxy = select_proxy(request, self._proxy_policy)
        if proxy not in self._transports:
            try:
                self._transports.setdefault(proxy, DeadlineTransport(proxy))
            except (ValueError, ImportError):  # The cause can quote the proxy's password.
                raise httpx2.ConnectError("the environment's proxy URL is unsupported") from None
        response = self._transports[proxy].handle_request(request)
        if not response.has_redirect_location:
            return response
        # The client would read a redirect's body of any size. Draining keeps the connection open.
        response.request = request
        with closing(response):
            read_prefix(response, _MAX_DISCARDED_BYTES)
        return copy_response(response, b"")

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()
