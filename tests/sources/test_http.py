"""The HTTP policy: deadlines, size limits, retries and proxies."""

import gzip
import time
import tracemalloc
from itertools import chain, repeat
from threading import Event, Timer

import httpx2
import pytest
from fixtures.raw_servers import serve_raw

from scanner import http
from scanner.deadlines import Deadline, StoppedError

OK = b"HTTP/1.1 200 OK\r\n"
SLOW_RESPONSES = {
    "silent": lambda: repeat(b""),
    "headers": lambda: chain([OK + b"X-Slow: "], repeat(b"a")),
    "informational": lambda: repeat(b"HTTP/1.1 102 Processing\r\n\r\n"),
    "body": lambda: chain([OK + b"\r\n"], repeat(b"a")),
    "chunk_size": lambda: chain([OK + b"Transfer-Encoding: chunked\r\n\r\n1;"], repeat(b"a")),
    "redirect_body": lambda: chain([b"HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n"], repeat(b"a")),
}


def build_response(status, body=b"", headers=b""):
    head = b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n" % (status, len(body))
    return head + headers + b"\r\n" + body


@pytest.fixture
def set_proxy(monkeypatch):
    def set_variables(url, no_proxy=""):
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("no_proxy", no_proxy)

    return set_variables


@pytest.mark.parametrize("phase", SLOW_RESPONSES)
def test_slow_response_does_not_extend_deadline(phase):
    with serve_raw(SLOW_RESPONSES[phase], 0.02) as (url, _):
        start = time.monotonic()
        with pytest.raises(http.DeadlineExceededError):
            http.send_request("GET", url, timeout=0.2, max_bytes=2**20)
        assert time.monotonic() - start < 3


@pytest.mark.parametrize(
    ("scheme", "phase"), [("http", "headers"), ("http", "body"), ("https", "silent")]
)
def test_stop_event_interrupts_request(scheme, phase):
    stop = Event()
    with serve_raw(SLOW_RESPONSES[phase], 0.02) as (url, _):
        start = time.monotonic()
        Timer(0.2, stop.set).start()
        with http.create_client(30) as client, pytest.raises(StoppedError):
            client.get(scheme + url[4:], extensions={"deadline": Deadline(30, stop)})
        assert time.monotonic() - start < 3


def test_interleaved_responses_keep_separate_deadlines():
    with serve_raw(SLOW_RESPONSES["body"], 0.02) as (url, _), http.create_client(30) as client:
        extensions = {"deadline": Deadline(0.5)}
        start = time.monotonic()
        with (
            client.stream("GET", url, extensions=extensions) as short_response,
            client.stream("GET", url) as long_response,
            pytest.raises(httpx2.TimeoutException, match=r"0\.5 seconds"),
        ):
            list(zip(short_response.iter_bytes(), long_response.iter_bytes(), strict=True))
        assert time.monotonic() - start < 3


def test_download_above_min_rate_may_exceed_timeout():
    chunks = [OK + b"\r\n", *[b"a" * 1000] * 15]
    with serve_raw(lambda: chunks, 0.05) as (url, _):
        with http.create_client(0.5, min_rate=1000) as client:
            assert len(client.get(url).content) == 15_000
        with (
            http.create_client(0.5, min_rate=10**6) as client,
            pytest.raises(httpx2.TimeoutException),
        ):
            client.get(url)


def test_size_limit_applies_to_decoded_body():
    response = build_response(200, gzip.compress(bytes(2**26), 1), b"Content-Encoding: gzip\r\n")
    with serve_raw(lambda: [response]) as (url, _):
        tracemalloc.start()
        with pytest.raises(http.ResponseTooLargeError):
            http.send_request("GET", url, timeout=10, max_bytes=2**20)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 2**24


@pytest.mark.parametrize("head", [b"400 Bad", b"302 Found\r\nLocation: /next"])
def test_unbounded_body_of_unsuccessful_response_is_truncated(head):
    chunks = chain([b"HTTP/1.1 %b\r\n\r\n" % head], repeat(bytes(2**16)))
    with serve_raw(lambda: chunks) as (url, requests):
        response = http.send_request("GET", url, timeout=10, max_bytes=100)
    assert response.status_code == int(head[:3])
    assert len(response.content) <= 100
    assert len(requests) == 1


@pytest.mark.parametrize(("retry_count", "expected_status"), [(1, 429), (2, 200)])
def test_transient_status_is_retried(retry_count, expected_status):
    statuses = iter([503, 429, 200])
    with serve_raw(lambda: [build_response(next(statuses))]) as (url, _):
        waits = [0.01] * retry_count
        response = http.send_request("GET", url, timeout=10, max_bytes=10, retry_waits=waits)
    assert response.status_code == expected_status


def test_loopback_request_bypasses_proxy(set_proxy):
    with (
        serve_raw(lambda: [build_response(200, b"proxy")]) as (proxy_url, proxy_requests),
        serve_raw(lambda: [build_response(200, b"direct")]) as (url, _),
    ):
        set_proxy(proxy_url)
        response = http.send_request("GET", url, timeout=9, max_bytes=9, proxy_policy="any_scheme")
    assert (response.content, proxy_requests) == (b"direct", [])


def test_deadline_applies_through_proxy(set_proxy, monkeypatch):
    monkeypatch.setattr(http, "is_loopback", lambda host: False)
    with serve_raw(SLOW_RESPONSES["headers"], 0.02) as (url, requests):
        set_proxy(url)
        with pytest.raises(http.DeadlineExceededError):
            http.send_request("GET", f"https{url[4:]}", timeout=0.5, max_bytes=9)
    assert requests[0].startswith(b"CONNECT 127.0.0.1:")


@pytest.mark.parametrize(
    ("url", "policy", "headers", "is_proxied"),
    [
        ("https://a.example", "https_only", {"Authorization": "x"}, True),
        ("https://a.example", "never", {}, False),
        ("http://a.example", "https_only", {}, False),
        ("http://a.example", "any_scheme", {}, True),
        ("http://a.example", "any_scheme", {"Authorization": "x"}, False),
        ("https://a.internal.example:8443", "any_scheme", {}, False),
        ("https://192.0.2.7", "any_scheme", {}, False),
        *[
            (f"https://{host}", "any_scheme", {}, False)
            for host in ("localhost.", "a.localhost", "127.1", "0.0.0.0", "[::ffff:127.0.0.1]")
        ],
    ],
)
def test_proxy_selection(set_proxy, url, policy, headers, is_proxied):
    set_proxy("127.0.0.1:3128", no_proxy="internal.example, 192.0.2.0/24")
    proxy = http.select_proxy(httpx2.Request("GET", url, headers=headers), policy)
    assert proxy == ("http://127.0.0.1:3128" if is_proxied else None)
