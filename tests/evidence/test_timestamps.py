"""RFC 3161 timestamps: `stamp`, the pinned roots, and their verification by `check`."""

import base64
import shutil
import time
from datetime import timedelta
from itertools import chain, repeat

import certifi
import pytest
from fastapi import Response
from fixtures.evidence import export_match, override_field
from fixtures.raw_servers import serve_raw

from scanner.evidence.bundle import sign_claim
from scanner.evidence.timestamps import load_trusted_roots, request_timestamp
from watermarking.keys.keyfile import load_key, save_key


@pytest.fixture
def key_path(tagged, tmp_path):
    return shutil.copy(tagged.key_path, tmp_path / "key")


def test_timestamp_verifies_only_under_trusted_root(
    tagged, key_path, start_authority, hub, cli, check, tmp_path
):
    public, private = map(start_authority, ("public", "private"))
    cli("register", key_path, "--owner", "An Owner")
    assert cli("stamp", key_path, "--authority", public.url, "--trust", public.root)[0] == 0
    assert "Every release has" in cli("stamp", key_path, "--authority", public.url)[1][0]
    cli("register", key_path, "--owner", "An Owner")
    hub.publish("thief/copy", tagged.marked)
    cli("scan")
    claim = export_match(cli, "thief/copy", tmp_path / "out")
    (timestamp,) = claim.release.timestamps
    commitment = tagged.key.releases[0].commitment
    assert "Test Authority" in (tmp_path / "out/index.html").read_text()
    command = f"ts -verify -digest {commitment} -token_in -in /dev/stdin -CAfile root.pem"
    assert b"OK" in public.run_openssl(command, base64.b64decode(timestamp.token))

    def check_timestamp(replacement, *options):
        changed_claim = override_field(claim, release__timestamps=(replacement,))
        return check(sign_claim(changed_claim, tagged.key), *options)

    trust_option = ["--trust", public.root]
    assert check_timestamp(timestamp, *trust_option)[0] == 0
    assert check_timestamp(timestamp)[0] == 3
    exit_code, result = check_timestamp(request_timestamp(private.url, commitment), *trust_option)
    assert exit_code == 3 and "do not trust" in result["failures"]

    token = base64.b64decode(timestamp.token)
    year = b"\x18\x0f%d" % timestamp.time.year
    backdated = base64.b64encode(token.replace(year, b"\x18\x0f2001")).decode()
    for forged in [
        override_field(timestamp, time=timestamp.time - timedelta(days=9)),
        override_field(timestamp, token=backdated, time=timestamp.time.replace(year=2001, day=1)),
        override_field(timestamp, token="AAAA"),
        request_timestamp(public.url, "ab" * 32),
    ]:
        assert check_timestamp(forged, *trust_option)[0] == 1


def test_concurrent_release_does_not_lose_timestamp(tagged, key_path, start_authority, cli):
    public = start_authority("public")
    cli("stamp", key_path, "--authority", public.url, "--trust", public.root)
    save_key(tagged.key.with_release(None, tag=tagged.key.releases[0].tag), key_path)
    assert [len(release.timestamps) for release in load_key(key_path).releases] == [1, 0]


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (Response(status_code=500), "status 500"),
        (Response(b"<html>"), "gave no timestamp"),
        (Response(bytes(10**5)), "too long"),
    ],
)
def test_authority_failure_leaves_key_unchanged(
    tagged, key_path, webhook_receiver, cli, response, expected_message
):
    webhook_receiver.response = response
    exit_code, _, (line,) = cli("stamp", key_path, "--authority", webhook_receiver.url)
    assert exit_code == 2 and expected_message in line
    assert key_path.read_bytes() == tagged.key_path.read_bytes()


def test_stamp_rejects_untrusted_authority(tagged, key_path, start_authority, cli):
    private, other = map(start_authority, ("private", "other"))
    for options in ([], ["--trust", other.root]):
        exit_code, _, errors = cli("stamp", key_path, "--authority", private.url, *options)
        assert exit_code == 2 and "--trust" in errors[0] and "timestamp.digicert.com" in errors[0]
        assert key_path.read_bytes() == tagged.key_path.read_bytes()


def test_stamp_help_names_default_authority(cli):
    assert "default:http://timestamp.digicert.com" in "".join(
        "".join(cli("stamp", "--help")[1]).split()
    )


def test_pinned_roots_do_not_depend_on_certifi(monkeypatch, tmp_path):
    (tmp_path / "empty.pem").touch()
    monkeypatch.setattr(certifi, "where", lambda: str(tmp_path / "empty.pem"))
    expected_sha256_prefixes = {
        "DigiCert Assured ID Root CA": "3e9099b5",
        "DigiCert Trusted Root G4": "552f7bdc",
        "GlobalSign Root CA - R6": "2cabeafe",
        "IdenTrust Commercial Root CA 1": "5d56499b",
        "IdenTrust Public Sector Root CA 1": "30d0895a",
        "SSL.com Root Certification Authority RSA": "85666a56",
    }
    pinned = {root.sha256.hex()[:8]: root.subject.human_friendly for root in load_trusted_roots([])}
    for name, prefix in expected_sha256_prefixes.items():
        assert name in pinned.get(prefix, "")


@pytest.mark.parametrize(
    "prefix", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"]
)
def test_slow_response_ends_at_deadline(key_path, cli, monkeypatch, prefix):
    monkeypatch.setattr("scanner.evidence.timestamps._TIMEOUT_SECONDS", 0.5)
    with serve_raw(lambda: chain([prefix], repeat(b"a", 200)), interval=0.05) as (url, _):
        started_at = time.monotonic()
        exit_code, _, (line,) = cli("stamp", key_path, "--authority", url)
        assert time.monotonic() - started_at < 8
    assert exit_code == 2 and "within 0.5 seconds" in line


def test_embed_suggests_stamp_command(tagged, cli, tmp_path):
    files = ["--key", tmp_path / "key", "--out", tmp_path / "out"]
    _, stdout, _ = cli("embed", tagged.directory / "original", *files, "--weights-only")
    assert stdout[-1].split()[:3] == ["loraguard", "stamp", str(tmp_path / "key")]
