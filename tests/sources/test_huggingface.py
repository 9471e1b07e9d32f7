"""The Hugging Face source, against the strict local Hub and slow servers."""

import hashlib
import json
import logging
import shutil
import subprocess
import sys
import time
from collections import Counter
from itertools import chain, repeat
from threading import Event, Timer

import pytest
from fixtures.dialects import write_kohya
from fixtures.raw_servers import serve_raw
from fixtures.tags import LAYOUT, make_realistic_adapter
from starlette.responses import PlainTextResponse

from registry.candidates import Location
from scanner.deadlines import StoppedError
from scanner.settings import load_settings
from scanner.sources.factory import create_source
from scanner.sources.huggingface.client import create_base_client
from scanner.sources.interface import SourceError

WEIGHTS = "adapter_model.safetensors"
SMALL_ADAPTER = make_realistic_adapter(1, {"q": (8, 8)})


def create_test_source(stop=None, **settings):
    return create_source(load_settings(**settings), stop=stop)


def list_matches(cli):
    return sorted(json.loads(line)["repo"] for line in cli("matches", "--json")[1])


@pytest.fixture
def location(hub):
    hub.publish("some/one", SMALL_ADAPTER)
    return Location(hub.url, "some/one", hub.commit("some/one"), WEIGHTS)


@pytest.fixture
def content(hub, location):
    return (hub.root / "some/one" / WEIGHTS).read_bytes()


def test_cdn_receives_ranges_without_token_after_one_resolve(hub, location, content):
    file = create_test_source(hub_token="secret").open_ranges(location, len(content))
    assert [file.fetch_range(0, 8), file.fetch_range(20, 30)] == [content[:8], content[20:30]]
    assert [
        (request.url.hostname, request.headers.get("range"), request.headers.get("authorization"))
        for request in hub.requests
    ] == [
        ("127.0.0.1", None, "Bearer secret"),
        ("localhost", "bytes=0-7", None),
        ("localhost", "bytes=20-29", None),
    ]


def test_rejected_signed_url_is_resolved_again(hub, location, content, tmp_path):
    source = create_test_source()
    remote = source.resolve_adapter(location)
    file = source.open_ranges(location, len(content))
    for start in (8, 16):
        hub.app.state.cdn.signing_key += b"rotated"
        assert file.fetch_range(start, start + 8) == content[start : start + 8]
    hub.app.state.cdn.signing_key += b"rotated"
    source.download_adapter(remote, tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == content
    assert sum(path.endswith(WEIGHTS) for path in hub.list_request_paths("/resolve/")) == 4


def test_signed_url_is_not_in_errors_or_logs(hub, location, caplog, tmp_path):
    caplog.set_level(logging.INFO, "httpx2")
    hub.app.state.cdn.url_lifetime_seconds = 0
    with pytest.raises(SourceError, match="HTTP 403") as range_error:
        create_test_source().open_ranges(location, 99).fetch_range(8, 16)
    assert range_error.value.permanent_failure is None
    with pytest.raises(OSError, match="403") as base_error:
        create_base_client(load_settings(base_hub=hub.url)).hf_hub_download(
            "some/one", WEIGHTS, local_dir=tmp_path
        )
    assert "/api/cdn/" in caplog.text
    assert "signature" not in f"{range_error.value} {base_error.value} {caplog.text}"


def test_scan_makes_at_most_one_api_call_per_repo(tagged, hub, cli):
    cli("register", tagged.key_path, "--owner", "An Owner")
    stolen = tagged.marked.select_modules(list(LAYOUT)[:4])
    innocent_path = write_kohya(SMALL_ADAPTER, hub.root / "mirror/large/0/style.safetensors")
    for index in range(1, 1100):
        shutil.copy(innocent_path, innocent_path.with_stem(f"style{index}"))
    write_kohya(stolen, hub.root / "mirror/large/0/style1000.safetensors")
    for index in range(3):
        hub.publish(f"thief/run/checkpoint-{index}", stolen * (index + 2))
    hub.publish("thief/single", -stolen)
    cli("scan")
    assert list_matches(cli) == ["mirror/large", *["thief/run"] * 3, "thief/single"]
    api_calls = Counter(
        "/".join(path.split("/")[3:5]) for path in hub.list_request_paths("/api/models/")
    )
    assert api_calls == {"mirror/large": 1, "thief/run": 1}
    assert hub.quotas.request_counts["resolvers"] < 20


@pytest.mark.parametrize("is_file_list_failing", [False, True])
def test_file_list_and_resolver_report_the_same_files(hub, location, is_file_list_failing):
    write_kohya(SMALL_ADAPTER, hub.root / "some/one/a b#?/style.safetensors")
    (hub.root / "some/one/in-git.sft").write_bytes(b"weights")
    paths = [WEIGHTS, "a b#?/style.safetensors", "in-git.sft", "missing.safetensors"]
    locations = [Location(hub.url, "SOME/one", hub.commit("some/one"), path) for path in paths]
    if is_file_list_failing:
        hub.faults["/revision/"] = PlainTextResponse("", 504)
    remotes = create_test_source().resolve_adapters(locations)
    assert remotes == [create_test_source().resolve_adapters([item])[0] for item in locations]
    assert [bool(remote and remote.config) for remote in remotes] == [True, False, True, False]
    assert [remotes[2].weights.size, remotes[2].location.repo, remotes[3]] == [7, "some/one", None]


@pytest.mark.parametrize("location_count", [1, 3])
def test_gated_repo_is_rejected_unless_token_has_access(hub, location, content, location_count):
    hub.set_metadata("some/one", gated=True, granted_tokens=["granted"])
    locations = [location] * location_count
    for token in (None, "other"):
        with pytest.raises(SourceError) as error_info:
            create_test_source(hub_token=token).resolve_adapters(locations)
        assert error_info.value.permanent_failure == "gated"
    remote = create_test_source(hub_token="granted").resolve_adapters(locations)[0]
    assert remote.weights.sha256 == hashlib.sha256(content).hexdigest()


def test_dot_segments_in_path_do_not_select_another_repo(hub, location):
    path = f"../../../../some/one/resolve/{location.commit}/{WEIGHTS}"
    with pytest.raises(SourceError, match="missing"):
        create_test_source().resolve_adapter(Location(hub.url, "innocent/repo", "0" * 40, path))
    assert not hub.requests


def test_refs_and_paged_commits_are_listed(hub, location, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.api.COMMITS_PAGE_SIZE", 1)
    hub.publish("some/one/.refs/pr/1", -SMALL_ADAPTER)
    source = create_test_source()
    (pull_request,) = source.list_refs("some/one", include_pull_requests=True).pull_requests
    commit_ids = source.list_commit_ids("some/one", pull_request.name)
    assert commit_ids == [pull_request.target_commit, location.commit]


def create_slow_headers():
    return chain([b"HTTP/1.1 200 OK\r\nX-Slow: "], repeat(b"a", 400))


def test_slow_headers_do_not_extend_deadline(monkeypatch):
    monkeypatch.setattr("scanner.sources.huggingface.client._RETRY_WAITS", ())
    with serve_raw(create_slow_headers, 0.02) as (url, _):
        start = time.monotonic()
        with pytest.raises(SourceError, match="too slowly"):
            create_test_source(hub=url, timeout_seconds=0.3).read_repo("some/one")
        assert time.monotonic() - start < 4


def test_stop_event_interrupts_slow_headers():
    stop = Event()
    with serve_raw(create_slow_headers, 0.02) as (url, _):
        start = time.monotonic()
        Timer(0.2, stop.set).start()
        with pytest.raises(StoppedError):
            create_test_source(stop, hub=url).read_repo("some/one")
        assert time.monotonic() - start < 4


def test_crawling_keeps_global_client_of_huggingface_hub(location):
    script = """
from huggingface_hub import get_session
session = get_session()
from scanner.settings import load_settings
from scanner.sources.factory import create_source
create_source(load_settings()).read_repo("some/one")
assert get_session() is session
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
