"""Scans for a mark that has both triggers and a tag."""

import json
import math
import shutil
from threading import Event

from fastapi.responses import PlainTextResponse
from fixtures.bases import make_random_adapter

from scanner.scan.scanner import run_scan
from scanner.settings import load_settings
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key

WEIGHTS = "adapter_model.safetensors"


def scan_by_directory(cli, *options):
    exit_code, lines, _ = cli("scan", *options)
    assert exit_code == 0
    return {line.split()[1].rpartition("/")[0]: line for line in lines[:-1]}


def list_match_rows(cli, *options):
    rows = [json.loads(line) for line in cli("matches", "--json", *options)[1]]
    return sorted((row["repo"], row["verdict"], row["operation"]) for row in rows)


def test_demo_finds_every_stolen_copy_and_no_other(demo, cli, monkeypatch):
    monkeypatch.setenv("LORAGUARD_HOME", str(demo.directory / "home"))
    assert list_match_rows(cli) == [
        ("thief/copied", "match", "addition"),
        ("thief/diluted", "match", "addition"),
        ("thief/merged", "match", "addition"),
        ("thief/merged-negated", "match", "negation"),
        ("thief/negated", "match", "negation"),
    ]
    assert demo.output.count("no_match  innocent/") == 5
    assert f"Evidence page: {demo.directory / 'evidence/index.html'}" in demo.output
    assert demo.key.secret not in demo.output


def test_invalid_repos_do_not_stop_scan_and_rescan_repeats_nothing(registered, hub, cli, home):
    hub.publish("thief/early", registered.marked)
    (hub.publish("bad/empty", registered.original) / WEIGHTS).write_bytes(b"")
    truncated_path = hub.publish("bad/cut", registered.original) / WEIGHTS
    truncated_path.write_bytes(truncated_path.read_bytes()[:5000])
    hub.publish("bad/nan", registered.original * math.nan)
    (hub.publish("bad/config", registered.original) / "adapter_config.json").write_text("[")
    hub.publish("other/base", make_random_adapter({"h.0.c_attn": (6, 2)}))
    hub.publish("bad/gated", registered.original)
    hub.faults["bad/gated"] = PlainTextResponse("", 401, {"X-Error-Code": "GatedRepo"})
    hub.publish("good/one", registered.original)
    hub.publish("thief/late/checkpoint-5", -registered.marked)

    lines = scan_by_directory(cli)
    for repo, message in {
        "bad/empty": "is empty",
        "bad/cut": "truncated",
        "bad/nan": "NaN",
        "bad/config": "adapter_config.json is damaged",
        "bad/gated": "gated",
    }.items():
        assert lines[repo].startswith("untested") and message in lines[repo]
        assert any(repo in line and message in line for line in cli("status")[1])
    assert lines["other/base"].startswith("no_key")
    assert lines["good/one"].startswith("no_match")
    expected_matches = [("thief/early", "match", "addition"), ("thief/late", "match", "negation")]
    assert list_match_rows(cli) == expected_matches
    assert len(list((home / "files").iterdir())) == 2, "only the matches' files are retained"

    hub.requests.clear()
    assert "ran 0 tests" in cli("scan")[1][-1]
    assert hub.list_request_paths() == ["/api/models"]
    assert list_match_rows(cli) == expected_matches

    hub.faults.clear()
    assert scan_by_directory(cli, "--full")["bad/gated"].startswith("no_match")


def test_known_content_is_not_fetched_tested_or_logged_twice(registered, hub, cli):
    directory = hub.publish("thief/one", registered.marked)
    scan_by_directory(cli)
    (directory / "README.md").write_text("A new commit, with the same adapter.")
    hub.copy("thief/two", directory)
    hub.requests.clear()
    assert "ran 0 tests" in cli("scan")[1][-1]
    assert (
        hub.list_request_paths("/api/cdn/") == hub.list_request_paths("/api/resolve-cache/") == []
    )
    assert [repo for repo, *_ in list_match_rows(cli)] == ["thief/one", "thief/two"]


def test_corrupt_download_is_retried_by_next_scan(registered, hub, cli):
    hub.publish("thief/one", registered.marked)
    hub.faults["/api/cdn/"] = PlainTextResponse("other bytes")
    assert "does not have the hash" in scan_by_directory(cli)["thief/one"]
    hub.faults.clear()
    assert scan_by_directory(cli)["thief/one"].startswith("match")


def test_trigger_test_stays_pending_until_base_is_available(
    registered, hub, cli, monkeypatch, tmp_path
):
    directory = hub.publish("thief/one", registered.marked)
    monkeypatch.setenv("LORAGUARD_BASES", json.dumps({registered.base: str(tmp_path)}))
    hub.publish("good/one", registered.original)
    lines = scan_by_directory(cli)
    assert lines["thief/one"].startswith("match") and "ran tag)" in lines["thief/one"]
    assert lines["good/one"].startswith("untested")
    assert "cannot get the base model" in lines["good/one"]
    assert "Tests pending: 2" in cli("status")[1]
    lines = cli("report", 1, "--out", tmp_path / "evidence")[1]
    assert any("rests on the tag alone: cannot get the base" in line for line in lines)
    shutil.rmtree(directory.parent.parent / "good")
    shutil.rmtree(directory)
    monkeypatch.delenv("LORAGUARD_BASES")
    lines = scan_by_directory(cli)
    assert lines["good/one"].startswith("no_match")
    assert lines["thief/one"].startswith("match") and "triggers" in lines["thief/one"]


def test_later_key_is_tested_on_known_contents(demo, hub, cli, tmp_path):
    save_key(Key.generate().with_release(demo.key.releases[0].triggers), tmp_path / "other.key")
    cli("register", tmp_path / "other.key", "--owner", "Another Owner")
    hub.publish("thief/one", demo.marked)
    assert scan_by_directory(cli)["thief/one"].startswith("no_match")
    cli("register", demo.key_path, "--owner", "An Owner")
    assert scan_by_directory(cli)["thief/one"].startswith("match")
    assert [json.loads(line)["owner"] for line in cli("matches", "--json")[1]] == ["An Owner"]


def test_deleted_content_is_tested_when_it_reappears(demo, hub, cli, tmp_path):
    save_key(Key.generate().with_release(demo.key.releases[0].triggers), tmp_path / "other.key")
    cli("register", tmp_path / "other.key", "--owner", "Another Owner")
    directory = hub.publish("thief/one", demo.marked)
    scan_by_directory(cli)
    shutil.rmtree(directory)
    cli("register", demo.key_path, "--owner", "An Owner")
    assert "offers the file any more" in scan_by_directory(cli)["thief/one"]
    assert scan_by_directory(cli) == {}
    hub.publish("thief/two", demo.marked)
    assert scan_by_directory(cli)["thief/two"].startswith("match")


def test_duplicate_with_wrong_extension_does_not_hide_copy(registered, hub, cli):
    directory = hub.publish("thief/one", registered.marked)
    shutil.copy(directory / WEIGHTS, directory / "adapter_model.bin")
    assert cli("scan")[1][-1].endswith("ran 2 tests: 2 match.")


def test_stopped_scan_reports_its_results_and_resumes(registered, hub, cli, monkeypatch):
    monkeypatch.setattr("scanner.scan.scanner.FETCH_BATCH_SIZE", 1)
    for index in range(5):
        hub.publish(f"thief/copy{index}", registered.marked * (1 + index / 10))
    stop = Event()
    results = []
    run_scan(load_settings(), None, lambda result: (results.append(result), stop.set()), stop=stop)
    assert [result.verdict for result in results[:2]] == ["match", "untested"]
    assert [line.split()[0] for line in scan_by_directory(cli).values()] == ["match"] * 4
    assert len(list_match_rows(cli)) == 5


def test_match_in_allowed_repo_is_recorded_as_allowed(demo, hub, cli):
    options = ["--owner", "An Owner", "--allow", "Me", "--allow", "shop/licensed"]
    cli("register", demo.key_path, *options)
    for repo in ("me/mine", "shop/licensed", "shop/other", "me-too/mine"):
        hub.publish(repo, demo.marked)
    assert scan_by_directory(cli)["me/mine"].startswith("allowed")
    assert [repo for repo, *_ in list_match_rows(cli)] == ["me-too/mine", "shop/other"]
    assert len(list_match_rows(cli, "--all")) == 4


def test_control_characters_in_file_name_are_escaped(registered, hub, cli):
    hub.publish("bad/name/\x1b[2J", registered.original)
    lines = cli("scan")[1]
    assert "\\x1b[2J" in lines[0]
    assert "\x1b" not in "".join(lines)
