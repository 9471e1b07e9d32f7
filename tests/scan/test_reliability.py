"""Long-running operation: quotas, faults, crashes, limits and backups."""

import errno
import os
import pty
import shutil
import signal
import sqlite3
import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from select import select
from threading import Event
from unittest.mock import Mock

import pytest
from fastapi.responses import PlainTextResponse, StreamingResponse
from fixtures.bases import make_random_adapter
from fixtures.crashes import run_in_forked_process, scan_and_crash_on_rank
from fixtures.scans import (
    TIMEOUT_SECONDS,
    get_status,
    list_matched_repos,
    populate_hub,
    register_key,
    scan_with_settings,
    start_command,
    wait_until,
)
from fixtures.tags import register_two_bases

from registry.retries import MAX_LOAD_INTERRUPTIONS
from scanner.scan.scanner import Scanner, create_workers
from scanner.settings import load_settings
from scanner.sources.huggingface.source import HuggingFaceSource
from watermarking.keys.key import Key


@pytest.fixture
def registered_tag(tagged, cli):
    register_key(cli, tagged)
    return tagged


def test_requests_stay_within_the_quota(registered_tag, hub, cli, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.api.MAX_PAGE_SIZE", 1)
    hub.quotas.api = 7
    hub.quotas.resolvers = 9
    hub.quotas.window_seconds = 1
    stolen_repos = populate_hub(hub, registered_tag)
    scan_with_settings()
    assert list_matched_repos(cli) == stolen_repos
    assert hub.quotas.rejected_count == 0
    assert hub.quotas.request_counts["api"] > 7 and hub.quotas.request_counts["resolvers"] > 9


def test_unreliable_hub_only_delays_matches(registered_tag, hub, cli):
    stolen_repos = populate_hub(hub, registered_tag, 24)
    hub.fault_config.fraction = 0.25
    for _ in range(8):
        scan_with_settings(timeout_seconds=0.3, retry_seconds=0)
    assert list_matched_repos(cli) == stolen_repos and get_status(cli)["untested"] == {}
    assert hub.fault_config.injected_counts.keys() == {
        "429",
        "5xx",
        "hang",
        "cut",
        "corrupt",
        "malformed",
    }


def test_slow_download_times_out(registered_tag, hub):
    hub.publish("slow/one", registered_tag.marked)
    hub.faults["/api/cdn/"] = StreamingResponse(time.sleep(0.05) or b"x" for _ in range(60))
    assert "too slowly" in scan_with_settings(timeout_seconds=0.3)[1]["slow/one"].finding.reason


def test_sigint_during_download_exits_130_and_loses_nothing(registered_tag, hub, cli):
    hub.publish("thief/one", registered_tag.marked)
    hub.faults["/api/cdn/"] = StreamingResponse(time.sleep(0.2) or b"x" * 999 for _ in range(999))
    controller_fd, terminal_fd = pty.openpty()
    # A shell starts background jobs, and so perhaps these tests, with Ctrl-C ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_command("scan", "--thorough", stderr=terminal_fd) as process:
        signal.signal(signal.SIGINT, previous_handler)
        os.close(terminal_fd)
        output = b""
        while b"Listing the Hub" not in output:
            assert select([controller_fd], [], [], TIMEOUT_SECONDS)[0], "no progress was displayed"
            output += os.read(controller_fd, 999)
        wait_until(lambda: hub.list_request_paths("/api/cdn/"))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    os.close(controller_fd)
    hub.faults.clear()
    scan_with_settings()
    assert list_matched_repos(cli) == ["thief/one"]


@pytest.mark.parametrize(
    "function_path", ["fetcher.Fetcher._start_downloads", "weight_stage.run_weight_tests"]
)
def test_repeated_keyboard_interrupt_does_not_quarantine_file(
    registered_tag, hub, cli, monkeypatch, function_path
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    hub.publish("thief/one", registered_tag.marked)
    with monkeypatch.context() as patched:
        patched.setattr(f"scanner.scan.{function_path}", raise_interrupt)
        assert [cli("scan")[0] for _ in range(6)] == [130] * 6
    scan_with_settings()
    assert list_matched_repos(cli) == ["thief/one"]


def test_keyboard_interrupt_cancels_running_weight_test(registered_tag, hub, cli, monkeypatch):
    def run_until_canceled(file, _):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(600):
            selections.append(file.select_modules([]))
            time.sleep(0.05)

    hub.publish("thief/one", registered_tag.marked)
    monkeypatch.setattr("scanner.scan.weight_stage.run_weight_tests", run_until_canceled)
    selections = []
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    exit_code = cli("scan", "--thorough")[0]
    signal.signal(signal.SIGINT, previous_handler)
    assert exit_code == 130 and len(selections) < 600


def test_crawl_resumes_at_failed_page(registered_tag, hub, cli, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.api.MAX_PAGE_SIZE", 2)
    stolen_repos = populate_hub(hub, registered_tag, 8)
    read_page = HuggingFaceSource.read_page
    requested_urls = []

    def fail_third_page(source, url):
        requested_urls.append(url)
        hub.faults = {"/api/models": PlainTextResponse("", 503)} if len(requested_urls) == 3 else {}
        return read_page(source, url)

    monkeypatch.setattr(HuggingFaceSource, "read_page", fail_third_page)
    assert "HTTP 503" in scan_with_settings()[0].crawl_error
    assert get_status(cli)["covered"] is None and get_status(cli)["files"] == 4
    scan_with_settings()
    assert requested_urls[3] == requested_urls[2] and list_matched_repos(cli) == stolen_repos


def test_inaccessible_repos_get_distinct_reasons(registered_tag, hub, cli):
    for name in ("gated", "disabled", "renamed", "deleted"):
        hub.publish(f"a/{name}", registered_tag.marked * len(name))
    hub.faults["/resolve/"] = PlainTextResponse("", 503)
    scan_with_settings()
    hub.faults.clear()
    hub.set_metadata("a/gated", gated=True)
    hub.set_metadata("a/disabled", disabled=True)
    (hub.root / "a/renamed").rename(hub.root / "a/new")
    hub.set_metadata("a/new", modified="2001-01-01T00:00:00Z")
    hub.set_metadata("a/renamed", renamed_to="a/new")
    shutil.rmtree(hub.root / "a/deleted")
    scan_with_settings()
    scan_with_settings()
    assert get_status(cli)["untested"] == {"gated": 1, "disabled": 1, "renamed": 1, "gone": 1}
    assert list_matched_repos(cli) == ["a/new"]


def test_recrawl_finds_repos_that_became_accessible(registered_tag, hub, cli):
    modified_at = datetime.now(UTC) - timedelta(hours=5)
    for name in ("private", "gated"):
        hub.publish(f"a/{name}", registered_tag.marked * len(name))
        hub.set_metadata(f"a/{name}", modified=modified_at, **{name: True})
    hub.publish("good/one", registered_tag.original)
    scan_with_settings()
    for name in ("private", "gated"):
        hub.set_metadata(f"a/{name}", modified=modified_at)
    scan_with_settings()
    assert list_matched_repos(cli) == []
    scan_with_settings(sweep_days=0)
    assert list_matched_repos(cli) == ["a/gated", "a/private"]


def test_unmarked_adapter_is_tested_on_entire_history(registered_tag, hub, cli):
    hub.publish("old/copy", registered_tag.original)
    hub.set_metadata("old/copy", modified="2023-01-01T00:00:00Z")
    assert scan_with_settings()[1] == {}
    cli("register", "--unmarked", registered_tag.directory / "original", "--owner", "An Owner")
    assert scan_with_settings()[1]["old/copy"].is_possible_source


@pytest.mark.parametrize(
    ("options", "message"),
    [({"allowed_bases": ["google/*"]}, "allowed_bases"), ({"base_memory_gib": 0.001}, "may take")],
)
def test_rejected_base_leaves_tests_pending_and_cache_bounded(
    tiny_mark, hub, cli, home, options, message
):
    cli("register", tiny_mark.key_path, "--owner", "An Owner")
    hub.publish("thief/one", tiny_mark.marked)
    for seed in range(1, 7):
        hub.publish(f"good/{seed}", make_random_adapter(tiny_mark.marked.layout, seed))
    size = sum(path.stat().st_size for path in (hub.root / "good/1").iterdir())
    summary, results = scan_with_settings(cache_gib=2.5 * size / 2**30, **options)
    assert (summary.pending_count, summary.verdict_counts) == (7, {"match": 1, "untested": 6})
    assert message in results["good/1"].finding.reason
    assert len(list((home / "files").iterdir())) == 3
    assert scan_with_settings(**options)[1] == {}
    summary, _ = scan_with_settings()
    assert (summary.pending_count, summary.verdict_counts) == (0, {"match": 1, "no_match": 6})


def test_bases_over_memory_limit_are_each_loaded_once(tiny_mark, tiny_model, hub, monkeypatch):
    from watermarking.models import loading

    register_two_bases(tiny_mark, tiny_model, hub, load_settings())
    load_model = Mock(wraps=loading.load_model)
    monkeypatch.setattr(loading, "load_model", load_model)
    monkeypatch.setattr("scanner.scan.scanner.FETCH_BATCH_SIZE", 2)
    summary, _ = scan_with_settings(base_memory_gib=0.035, precision="bfloat16")
    assert (load_model.call_count, summary.verdict_counts) == (2, {"match": 1, "no_match": 8})


def test_repeatedly_crashing_file_is_quarantined_alone(tiny_mark, hub, cli):
    register_key(cli, tiny_mark)
    hub.publish("thief/one", tiny_mark.marked)
    for rank in (2, 3, 4):
        hub.publish(f"rank/{rank}", make_random_adapter(tiny_mark.marked.layout, rank, rank))
    exit_codes = [run_in_forked_process(scan_and_crash_on_rank, 3) for _ in range(5)]
    assert exit_codes == [-signal.SIGKILL] * 4 + [0]
    (quarantined_file,) = get_status(cli)["examples"]["owed"]
    assert quarantined_file["repo"] == "rank/3"
    assert "`scan --full` retries it" in quarantined_file["reason"]
    assert list_matched_repos(cli) == ["thief/one"]


def test_restore_is_atomic(registered_tag, hub, cli, tmp_path, monkeypatch):
    hub.publish("thief/one", registered_tag.marked)
    scan_with_settings()
    (next(load_settings().files_directory.glob("?" * 64)) / ".DS_Store").touch()
    assert cli("backup", tmp_path / "backup.tar")[0] == 0
    assert (tmp_path / "backup.tar").stat().st_mode & 0o777 == 0o600
    assert "will not be overwritten" in cli("restore", tmp_path / "backup.tar")[2][0]
    monkeypatch.setenv("LORAGUARD_HOME", str(tmp_path / "new"))
    monkeypatch.setenv("LORAGUARD_VAULT_KEY", str(tmp_path / "external.key"))
    (tmp_path / "truncated.tar").write_bytes((tmp_path / "backup.tar").read_bytes()[:-50_000])
    assert "damaged" in cli("restore", tmp_path / "truncated.tar")[2][0]
    assert not (tmp_path / "new").exists()
    assert cli("restore", tmp_path / "backup.tar")[0] == 0
    assert list_matched_repos(cli) == ["thief/one"] and not (tmp_path / "new/vault.key").exists()
    with closing(sqlite3.connect(tmp_path / "new/registry.sqlite")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert cli("report", 1, "--out", tmp_path / "evidence")[0] == 0


def test_failing_old_page_does_not_hide_newer_repos(registered_tag, hub, cli, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.api.MAX_PAGE_SIZE", 2)
    populate_hub(hub, registered_tag, 3)
    read_page = HuggingFaceSource.read_page

    def fail_later_pages(source, url):
        hub.faults = {"/api/models": PlainTextResponse("", 504)} if "cursor" in url else {}
        try:
            return read_page(source, url)
        finally:
            hub.faults = {}

    monkeypatch.setattr(HuggingFaceSource, "read_page", fail_later_pages)
    assert scan_with_settings()[0].crawl_error
    hub.publish("thief/new", registered_tag.marked)
    assert scan_with_settings()[0].crawl_error
    assert "thief/new" in list_matched_repos(cli)


def test_misleading_names_and_padded_config_do_not_hide_copies(registered_tag, hub, cli):
    names = ["model-00001-of-00001.safetensors", "sampler.safetensors"]
    for name in names:
        weights = (
            hub.publish(f"thief/{name[0]}", registered_tag.marked) / "adapter_model.safetensors"
        )
        weights.rename(weights.with_name(name))
    config_path = hub.publish("thief/padded", registered_tag.marked) / "adapter_config.json"
    with config_path.open("a") as config:
        config.write(" " * 2**22)
    scan_with_settings()
    assert list_matched_repos(cli) == ["thief/m", "thief/padded", "thief/s"]


def test_disk_budget_and_timeout_defer_files_to_later_passes(registered_tag, hub, cli, monkeypatch):
    monkeypatch.setattr("scanner.scan.fetcher.MAX_BATCH_BYTES", 1)
    monkeypatch.setattr("scanner.scan.scanner.FETCH_BATCH_SIZE", 3)
    stolen_repos = populate_hub(hub, registered_tag)
    settings = load_settings()
    results = []
    scanner = Scanner(settings, create_workers(settings), results.append, Event())
    assert scanner.scan(timeout=0).timed_out and 0 < len(results) < 12
    assert not scanner.scan().timed_out
    assert len(results) == 12 and list_matched_repos(cli) == stolen_repos


def test_full_disk_fails_scan_without_counting_a_file_failure(
    registered_tag, hub, cli, monkeypatch
):
    stolen_repos = populate_hub(hub, registered_tag, 3)
    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        scan_with_settings()
    reasons = {file["reason"] for file in get_status(cli)["examples"]["waiting"]}
    assert reasons == {"it has not been fetched yet"}
    scan_with_settings()
    assert list_matched_repos(cli) == stolen_repos


def test_unusable_base_does_not_block_other_keys(tiny_mark, hub, cli):
    part = tiny_mark.packets[0].triggers
    bases = {
        name: part.base.model_copy(update={"name": name, "files": {"config.json": name[0] * 64}})
        for name in ("a" * 300, "b/crashing")
    }
    with load_settings().open_registry() as registry:
        registry.keys.register_key(tiny_mark.key, "An Owner")
        for base in bases.values():
            key = Key.generate().with_release(part.model_copy(update={"base": base}))
            registry.keys.register_key(key, "Another")
        for _ in range(MAX_LOAD_INTERRUPTIONS):
            registry.base_loads.begin_attempt(bases["b/crashing"].fingerprint)
    hub.publish("thief/one", tiny_mark.marked)
    summary, results = scan_with_settings(base_hub=hub.url)
    assert summary.pending_count == 2 and "triggers" in results["thief/one"].finding.tests
    assert not hub.list_request_paths("b/crashing/resolve")
