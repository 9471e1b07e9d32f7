"""A failure of one repo or one file is recorded for it alone."""

import pytest
from fastapi.responses import PlainTextResponse, Response
from fixtures.scans import get_match_verdicts, get_reason_codes, register_key, run_scan
from fixtures.tags import LAYOUT, make_realistic_adapter

from registry.candidates import CandidateStore
from registry.results import ResultStore
from scanner.scan import reporting
from watermarking.keys.key import Release

WEIGHTS = "adapter_model.safetensors"
FAILURES = {
    "gated": PlainTextResponse("", 401, {"X-Error-Code": "GatedRepo"}),
    "gone": PlainTextResponse("", 404, {"X-Error-Code": "RepoNotFound"}),
    "disabled": PlainTextResponse(
        "", 403, {"X-Error-Message": "Access to this resource is disabled."}
    ),
    "fetch_failed": PlainTextResponse("corrupt bytes"),
}


@pytest.fixture
def large_files(monkeypatch):
    """Have the test adapters read by range, as large files are."""
    monkeypatch.setattr("scanner.sources.headers.MIN_RANGED_READ_BYTES", 2**18)
    monkeypatch.setattr("scanner.sources.headers.SCREENING_BYTE_FRACTION", 0.5)


def publish_between_failing_repos(hub, adapter, *failing_repos):
    """Publish a public copy between failing ones, so that one comes first in either order."""
    first, last = failing_repos
    for repo in (first, "thief/leak", last):
        hub.publish(repo, adapter)


@pytest.mark.parametrize("code", FAILURES)
def test_failed_download_is_not_attributed_to_another_copy(tagged, hub, cli, code):
    register_key(cli, tagged)
    publish_between_failing_repos(hub, tagged.marked, "broken/first", "broken/last")
    hub.faults["/api/cdn/broken/"] = FAILURES[code]
    lines, _ = run_scan(cli)
    assert lines[f"thief/leak/{WEIGHTS}"].startswith("match")
    assert list(get_reason_codes(cli).values()) == [code]


def test_public_leak_of_gated_original_matches(tagged, hub, cli):
    register_key(cli, tagged)
    publish_between_failing_repos(hub, tagged.marked, "owner/first", "owner/last")
    for repo in ("owner/first", "owner/last"):
        hub.set_metadata(repo, gated=True)
    run_scan(cli)
    assert get_match_verdicts(cli) == {"thief/leak": "match"}
    assert list(get_reason_codes(cli).values()) == ["gated", "gated"]


def test_corrupt_first_bytes_do_not_skip_a_later_copy(tagged, hub, cli, large_files):
    register_key(cli, tagged)
    directory = hub.publish("broken/first", tagged.marked)
    (directory / WEIGHTS).rename(directory / "style.safetensors")
    hub.faults["/api/cdn/broken/"] = Response(b"GGUF" + bytes(2**18))
    run_scan(cli)
    hub.copy("thief/leak", directory)
    run_scan(cli)
    assert get_match_verdicts(cli) == {"thief/leak": "match"}


@pytest.mark.parametrize(
    "corrupt_bytes", [b"GGUF" + bytes(2**18), b"plain text " * 2**15], ids=["gguf", "text"]
)
def test_full_scan_retries_file_skipped_for_corrupt_first_bytes(
    tagged, hub, cli, large_files, corrupt_bytes
):
    register_key(cli, tagged)
    directory = hub.publish("thief/one", tagged.marked)
    (directory / WEIGHTS).rename(directory / "style.safetensors")
    hub.faults["/api/cdn/"] = Response(corrupt_bytes)
    run_scan(cli)
    skipped_files = get_reason_codes(cli)
    assert list(skipped_files) == ["thief/one/style.safetensors"]
    run_scan(cli, "--full")
    assert get_reason_codes(cli) == skipped_files
    hub.faults.clear()
    assert run_scan(cli)[0] == {}
    run_scan(cli, "--full")
    assert get_match_verdicts(cli) == {"thief/one": "match"}
    assert get_reason_codes(cli) == {}


def test_failed_ranged_read_falls_back_to_another_copy(tagged, hub, cli, large_files, monkeypatch):
    def link_then_fail(self, *arguments, link=CandidateStore.link_content):
        link(self, *arguments)
        # The repo that served the header fails from now on.
        repo = "/".join(hub.list_request_paths("/api/cdn/")[0].split("/")[3:5])
        hub.faults[f"/api/cdn/{repo}/"] = PlainTextResponse("", 503)

    register_key(cli, tagged)
    for repo in ("thief/one", "thief/two"):
        hub.publish(repo, tagged.marked)
    monkeypatch.setattr(CandidateStore, "link_content", link_then_fail)
    run_scan(cli)
    assert get_match_verdicts(cli) == {"thief/one": "match", "thief/two": "match"}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (CandidateStore, "add_content"),
        (CandidateStore, "link_content"),
        (Release, "select_tests"),
        (ResultStore, "record_result"),
        (reporting, "_create_result"),
    ],
)
def test_exception_for_one_file_does_not_abort_the_batch(
    tagged, hub, cli, monkeypatch, owner, name
):
    original = getattr(owner, name)
    call_count = 0

    def fail_first_call(*arguments):
        nonlocal call_count
        result = original(*arguments)
        call_count += 1
        if call_count == 1:
            raise ValueError("cannot encode x\ud800")
        return result

    register_key(cli, tagged)
    for index in range(3):
        hub.publish(f"thief/{index}", tagged.marked.select_modules(list(LAYOUT)[: 8 + index]))
    monkeypatch.setattr(owner, name, fail_first_call)
    lines, summary = run_scan(cli)
    assert "2 match, 1 untested" in summary
    (failed_line,) = (line for line in lines.values() if line.startswith("untested"))
    assert "cannot encode x\\ud800" in failed_line and failed_line.endswith("[error]")


def test_path_with_lone_surrogate_is_listed_and_does_not_abort_the_crawl(tagged, hub, cli):
    register_key(cli, tagged)
    hub.publish("good/one", make_realistic_adapter(1))
    listing = (
        '[{"id": "odd/name", "sha": "%s", "siblings": [{"rfilename": "x\\ud800.safetensors"}]}]'
    )
    hub.faults["/api/models"] = Response(listing % ("c" * 40))
    run_scan(cli)
    assert get_reason_codes(cli) == {"odd/name/x\\ud800.safetensors": "unsupported"}
