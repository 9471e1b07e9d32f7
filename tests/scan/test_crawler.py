"""Crawling a listing, and the checkpoint between crawls."""

from datetime import UTC, datetime, timedelta

import pytest
from fastapi.responses import HTMLResponse, JSONResponse

from scanner.scan.crawler import Crawler
from scanner.settings import load_settings
from scanner.sources.factory import create_source
from scanner.sources.interface import SourceError

NOW = datetime.now(UTC)


def create_entry(name, days_ago):
    return {
        "id": f"a/{name}",
        "sha": "c" * 40,
        "lastModified": (NOW - timedelta(days=days_ago)).isoformat(),
        "siblings": [{"rfilename": "sub/adapter_model.bin"}, {"rfilename": "README.md"}],
    }


def crawl_listing(hub, listing, since_days_ago=10):
    hub.faults["/api/models"] = JSONResponse(listing) if isinstance(listing, list) else listing
    settings = load_settings()
    with settings.open_registry() as registry:
        crawler = Crawler(create_source(settings), registry)
        list(crawler.crawl(NOW - timedelta(days=since_days_ago)))
        candidates = registry.candidates.list_due(hub.url, 0, 99)
    return [candidate.location.repo.removeprefix("a/") for candidate in candidates]


def test_malformed_entry_does_not_affect_other_entries(hub):
    listing = [
        create_entry("x", 1),
        5,
        create_entry("bad", 1) | {"siblings": 3},
        create_entry("../y", 1),
        create_entry("z", 2),
    ]
    assert crawl_listing(hub, listing) == ["x", "z"]


def test_earlier_start_time_extends_the_crawl(hub):
    listing = [create_entry("new", 1), create_entry("old", 20), create_entry("ancient", 90)]
    assert crawl_listing(hub, listing) == ["new"]
    assert crawl_listing(hub, listing, since_days_ago=30) == ["new", "old"]


def test_future_commit_date_does_not_hide_later_commits(hub):
    future_entry = create_entry("future", -400)
    crawl_listing(hub, [future_entry])
    assert crawl_listing(hub, [future_entry, create_entry("now", 0)]) == ["future", "now"]


def test_cross_origin_link_fails_without_advancing_the_checkpoint(hub):
    first_entry = create_entry("first", 1)
    link_header = {"Link": '<http://127.0.0.1:1/api/models>; rel="next"'}
    with pytest.raises(SourceError, match="another site"):
        crawl_listing(hub, JSONResponse([first_entry], headers=link_header))
    assert crawl_listing(hub, [first_entry, create_entry("second", 5)]) == ["first", "second"]


def test_html_response_raises_a_listing_error(hub):
    with pytest.raises(SourceError, match="a list of models"):
        crawl_listing(hub, HTMLResponse("<p>Welcome</p>"))


def test_saved_login_is_not_sent_to_another_hub(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "for-the-public-hub")
    crawl_listing(hub, [])
    monkeypatch.setenv("LORAGUARD_HUB_TOKEN", "for-this-hub")
    crawl_listing(hub, [])
    authorizations = [request.headers.get("authorization") for request in hub.requests]
    assert authorizations == [None, "Bearer for-this-hub"]
