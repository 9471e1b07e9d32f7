"""Files of every earlier format version must load in every later release.

The files come from local tests, so their secrets protect nothing. Never regenerate them.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from registry.registry import Registry
from scanner.evidence.bundle import read_claim
from scanner.evidence.pages import render_page
from watermarking.keys.keyfile import load_key

VERSION_1 = Path(__file__).with_name("version1")
VERSION_2 = Path(__file__).with_name("version2")


def load_registry(sample_directory, directory):
    with closing(sqlite3.connect(directory / "registry.sqlite")) as connection:
        connection.executescript((sample_directory / "registry.sql").read_text())
    return Registry(directory / "registry.sqlite", sample_directory / "vault.hex")


def test_version1_key_derives_probes_of_its_evidence(tiny_model):
    key = load_key(VERSION_1 / "key.json")
    pool = tiny_model("t5").pool
    claim = read_claim((VERSION_1 / "evidence.json").read_bytes())
    probes = key.derive_packets(key.releases[0])[claim.disclosed_packet.index].probes
    assert [(pool.to_text(probe.trigger), pool.to_text(probe.target)) for probe in probes] == [
        (probe.trigger, probe.target) for probe in claim.triggers.probes
    ]
    assert "thief/merged carries a watermark" in render_page(claim)


def test_version1_registry_loads_completely(tmp_path):
    key = load_key(VERSION_1 / "key.json")
    with load_registry(VERSION_1, tmp_path) as registry:
        assert registry.keys.get_key(key.id).key == key
        assert len(registry.keys.get_disclosures(key.releases[0].commitment)) == 1
        coverage = registry.measure_coverage()
        assert (coverage.file_count, coverage.completed_test_count) == (10, 10)
        matches = registry.matches.list_all()
        assert len(matches) == 5
        for match in matches:
            finding = registry.results.get_findings(match.content_hash)[key.id]
            assert (finding.verdict, finding.operation) == ("match", match.operation)
            assert finding.log10_p == pytest.approx(match.log10_p)


def test_version2_tag_matches_and_its_evidence_verifies(cli):
    marked = VERSION_2 / "style.safetensors"
    exit_code, (line,), _ = cli("verify", marked, "--key", VERSION_2 / "key.json")
    assert exit_code == 1 and "by addition, p <= 1e-1741" in line
    assert cli("check", VERSION_2 / "evidence.json", "--suspect", marked, "--file-only")[0] == 0


def test_version2_registry_loads_completely(tmp_path):
    key = load_key(VERSION_2 / "key.json")
    with load_registry(VERSION_2, tmp_path) as registry:
        assert registry.keys.get_key(key.id).key == key
        assert [match.status for match in registry.matches.list_all()] == ["reported"]
        assert [token.is_revoked for token in registry.owners.list_tokens()] == [True]


def test_version2_tag_result_is_unlinked_and_matches_on_one_packet(tmp_path):
    key = load_key(VERSION_2 / "key.json")
    with load_registry(VERSION_2, tmp_path) as registry:
        (match,) = registry.matches.list_all()
        (result,) = registry.results.get_results(match.content_hash)[key.id]
        assert result.result.unlinked
        assert registry.results.get_findings(match.content_hash)[key.id].verdict == "match"
