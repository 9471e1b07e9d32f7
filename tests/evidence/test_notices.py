"""A notice states only what is true, and a rejected report discloses no packet."""

import multiprocessing
import os
import shutil
from contextlib import closing
from datetime import UTC, datetime
from sqlite3 import connect
from unittest.mock import Mock

import pytest
from fastapi.responses import PlainTextResponse
from fixtures.evidence import WEIGHTS_FILE, export_match, list_disclosures, list_matches
from fixtures.tags import make_realistic_adapter

from scanner.evidence.bundle import sign_claim


@pytest.fixture
def repo_directory(tagged, hub, cli):
    """The directory of thief/copy, which is match 1."""
    cli("register", tagged.key_path, "--owner", "An Owner", "--allow", "Licensee")
    repo_directory = hub.publish("thief/copy", tagged.marked)
    cli("scan")
    return repo_directory


def assert_rejected(cli, key, output_path, expected_message, *options, match_id=1):
    exit_code, _, errors = cli("report", match_id, "--out", output_path, *options)
    assert exit_code == 2 and expected_message in errors[0], errors
    assert not list_disclosures(key) and not output_path.exists()


def test_first_seen_is_time_in_reported_repo(
    tagged, repo_directory, hub, cli, check, home, tmp_path
):
    with closing(connect(home / "registry.sqlite")) as database, database:
        database.execute("UPDATE contents SET first_seen_at = '2020' || substr(first_seen_at, 5)")
    export_match(cli, "thief/copy", tmp_path / "first")
    published_at = datetime.now(UTC)
    hub.publish("later/copy", tagged.marked)
    cli("scan")
    claim = export_match(cli, "later/copy", tmp_path / "later")
    assert f"First seen: {published_at.year}-" in (tmp_path / "later/notice-dmca.txt").read_text()
    assert claim.disclosed_packet.disclosed_at < published_at < claim.suspect.first_seen_at
    # The content predates the disclosure, so it reuses the packet and is still conclusive.
    assert claim.suspect.content_first_seen_at.year == 2020
    assert len(list_disclosures(tagged.key)) == 1 and check(sign_claim(claim, tagged.key))[0] == 0


def test_report_against_allowed_repo_is_rejected(tagged, repo_directory, hub, cli, tmp_path):
    hub.publish("licensee/copy", tagged.marked)
    cli("scan")
    assert_rejected(cli, tagged.key, tmp_path / "out", "allows Licensee", "--removed", match_id=2)
    shutil.rmtree(repo_directory)
    hub.set_metadata("thief/copy", renamed_to="licensee/copy")
    assert_rejected(cli, tagged.key, tmp_path / "out", "allows Licensee")


@pytest.mark.parametrize("change", ["deleted", "private", "disabled", "squashed", "outage"])
def test_unavailable_file_gets_no_notice(tagged, repo_directory, hub, cli, tmp_path, change):
    if change == "deleted":
        shutil.rmtree(repo_directory)
    elif change == "squashed":
        (repo_directory / WEIGHTS_FILE).unlink()
        hub.squash("thief/copy")
    elif change == "outage":
        hub.faults["thief/copy"] = PlainTextResponse("", 500)
    else:
        hub.set_metadata("thief/copy", **{change: True})
    assert_rejected(cli, tagged.key, tmp_path / "out", "--removed")
    assert export_match(cli, "thief/copy", tmp_path / "out", "--removed").is_conclusive
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"evidence.json", "index.html"}
    assert "may no longer be online" in (tmp_path / "out/index.html").read_text()


def test_notice_for_replaced_file_cites_earlier_commit(
    tagged, repo_directory, hub, cli, check, tmp_path
):
    shutil.copy(hub.publish("good/one", make_realistic_adapter(1)) / WEIGHTS_FILE, repo_directory)
    assert_rejected(cli, tagged.key, tmp_path / "out", "no longer holds")
    claim = export_match(cli, "thief/copy", tmp_path / "out", "--removed")
    for name in ("notice-dmca.txt", "notice-dsa.txt", "index.html"):
        text = (tmp_path / "out" / name).read_text()
        assert "no longer holds the file" in text and "Last seen" not in text
    assert check(sign_claim(claim, tagged.key))[0] == 0


@pytest.mark.parametrize("change", ["config", "path"])
def test_weights_on_main_branch_are_current_after_config_edit_or_rename(
    tagged, repo_directory, hub, cli, check, tmp_path, change
):
    scanned_commit = hub.commit("thief/copy")
    if change == "config":
        config_path = repo_directory / "adapter_config.json"
        config_path.write_text(config_path.read_text() + "\n")
    else:
        (repo_directory / WEIGHTS_FILE).rename(repo_directory / "v2.safetensors")
    assert hub.commit("thief/copy") != scanned_commit
    claim = export_match(cli, "thief/copy", tmp_path / "out")
    assert (claim.suspect.availability, claim.suspect.commit) == ("current", scanned_commit)
    notice = (tmp_path / "out/notice-dmca.txt").read_text()
    assert "Last seen" in notice and "no longer" not in notice
    assert check(sign_claim(claim, tagged.key))[0] == 0


def test_report_cites_current_repo_name_and_head(tagged, repo_directory, hub, cli, check, tmp_path):
    repo_directory.rename(hub.root / "thief/renamed")
    hub.set_metadata("thief/copy", renamed_to="thief/renamed")
    head = hub.squash("thief/renamed")
    claim = export_match(cli, "thief/copy", tmp_path / "out")
    assert (claim.suspect.repo, claim.suspect.commit) == ("thief/renamed", head)
    assert check(sign_claim(claim, tagged.key))[0] == 0


def test_unverifiable_dates_are_labeled(repo_directory, cli, tmp_path):
    export_match(cli, "thief/copy", tmp_path / "out")
    for name in ("index.html", "notice-dmca.txt", "notice-dsa.txt"):
        lines = (tmp_path / "out" / name).read_text().splitlines()
        dated_lines = [line for line in lines if " UTC" in line]
        assert dated_lines and all("the claimant's word" in line for line in dated_lines)


def test_portal_rejects_allowed_and_deleted_repos(tagged, hub, start_portal, cli, monkeypatch):
    def create_inline_process(target, args, daemon):
        return Mock(start=lambda: target(*args))

    # A subprocess would spend most of the test importing torch.
    monkeypatch.setattr(multiprocessing.get_context("spawn"), "Process", create_inline_process)
    monkeypatch.setattr(os, "nice", lambda _: 0)
    owner = start_portal().create_user("An Owner")
    cli("register", tagged.key_path, "--owner", "An Owner", "--allow", "licensee")
    for repo in ("thief/copy", "licensee/copy"):
        hub.publish(repo, tagged.marked)
        cli("scan")
    assert list_matches(cli)["thief/copy"]["id"] == 1
    assert "allows licensee" in owner.api.post("matches/2/export", json={}).json()["error"]
    shutil.rmtree(hub.root / "thief")
    assert owner.api.post("matches/1/export", json={}).status_code == 202
    assert "cannot confirm that thief/copy still publishes" in owner.wait_for_export(1)["problem"]
    assert not list_disclosures(tagged.key)
