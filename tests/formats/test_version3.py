"""The samples of bundle version 3 and registry schema 5 must load in every later release.

The commands wrote them on a local Hub from random weights, so their secrets protect nothing.
Never regenerate them.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from registry.registry import Registry
from scanner.evidence.bundle import read_claim, sign_claim
from scanner.evidence.pages import NOTICE_FILES, render_notices, render_page
from watermarking.keys.keyfile import load_key

SAMPLE_DIRECTORY = Path(__file__).with_name("version3")
KEY_PATH = SAMPLE_DIRECTORY / "key.json"
BUNDLE_PATH = SAMPLE_DIRECTORY / "evidence.json"
MARKED_PATH = SAMPLE_DIRECTORY / "style.safetensors"


def test_key_has_linked_tag_bound_to_base():
    key = load_key(KEY_PATH)
    (release,) = key.releases
    assert release.bound and release.commitment.startswith("476c03052853f027")
    for packet in key.derive_packets(release):
        assert packet.tag.links and packet.tag.base.name == "example/base"


def test_marked_file_matches_and_its_evidence_verifies(cli):
    exit_code, (line,), _ = cli("verify", MARKED_PATH, "--key", KEY_PATH)
    assert exit_code == 1 and "by addition, p <= 1e-870" in line
    assert cli("check", BUNDLE_PATH, "--suspect", MARKED_PATH, "--file-only")[0] == 0


def test_claim_signs_to_identical_bytes():
    bundle = BUNDLE_PATH.read_bytes()
    assert sign_claim(read_claim(bundle), load_key(KEY_PATH)) == bundle


def test_page_and_notices_render_from_bundle_alone():
    claim = read_claim(BUNDLE_PATH.read_bytes())
    page = render_page(claim)
    for expected in ("thief/copy carries a watermark", "CC BY 4.0", "mit", "Thanks to An Owner."):
        assert expected in page
    notices = render_notices(claim)
    assert tuple(notices) == NOTICE_FILES
    assert all(claim.suspect.file_url in notice for notice in notices.values())


def test_registry_loads_completely(tmp_path):
    with closing(sqlite3.connect(tmp_path / "registry.sqlite")) as connection:
        connection.executescript((SAMPLE_DIRECTORY / "registry.sql").read_text())
    key = load_key(KEY_PATH)
    with Registry(tmp_path / "registry.sqlite", SAMPLE_DIRECTORY / "vault.hex") as registry:
        assert registry.keys.get_key(key.id).key == key
        assert registry.works.get_work(key.id).title == "Style"
        assert set(registry.keys.get_disclosures(key.releases[0].commitment)) == {1}
        (match,) = registry.matches.list_all()
        assert (match.location.repo, match.status) == ("thief/copy", "reported")
        (record,) = registry.results.get_results(match.content_hash)[key.id]
        assert not record.result.unlinked
        finding = registry.results.get_findings(match.content_hash)[key.id]
        assert (finding.verdict, finding.operation) == ("match", "addition")
        assert finding.log10_p == pytest.approx(match.log10_p)
        assert registry.skipped.count_by_code() == {"archive": 1, "checkpoint": 1}
