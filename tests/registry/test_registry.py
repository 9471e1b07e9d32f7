"""Key storage, the retry queues, and opening the database."""

import sqlite3
from datetime import timedelta

import pytest

from registry.candidates import Location
from registry.database import SCHEMA_VERSION, RegistryError
from registry.registry import Registry
from registry.retries import MAX_FAILURES, MAX_INTERRUPTIONS, MAX_LOAD_INTERRUPTIONS
from watermarking.errors import SkipCode, SkipReason
from watermarking.keys.key import Key
from watermarking.keys.parts import BaseIdentity, TriggerPart

BASE = BaseIdentity(name="a/b", revision=None, files={"config.json": "11" * 32})
PART = TriggerPart(base=BASE, pool="22" * 32, modules={"q": (4, 8)})
KEY = Key.generate().with_release(PART)
LOCATION = Location("http://hub", "a/b", "c" * 40, "adapter_model.bin")


@pytest.fixture
def open_registry(tmp_path):
    return lambda: Registry(tmp_path / "registry.sqlite", tmp_path / "vault.key")


def test_key_is_encrypted_at_rest_and_round_trips(open_registry, tmp_path):
    with open_registry() as registry:
        registry.keys.register_key(KEY, "Robert'); DROP TABLE keys;--")
        database_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("registry.sqlite*"))
    for secret in (
        bytes.fromhex(KEY.secret),
        *(packet.seed for packet in KEY.derive_packets(KEY.releases[0])),
    ):
        assert secret not in database_bytes
        assert secret.hex().encode() not in database_bytes
    assert {
        (tmp_path / name).stat().st_mode & 0o777 for name in ("vault.key", "registry.sqlite")
    } == {0o600}
    with open_registry() as registry:
        assert registry.keys.get_key(KEY.id).key == KEY


@pytest.mark.parametrize("replacement", [None, "00" * 32])
def test_missing_or_wrong_vault_key_is_reported_and_not_replaced(
    open_registry, tmp_path, replacement
):
    with open_registry() as registry:
        registry.keys.register_key(KEY, "owner")
        (tmp_path / "vault.key").unlink()
        if replacement:
            (tmp_path / "vault.key").write_text(replacement)
        with pytest.raises(RegistryError, match="restore"):
            registry.keys.register_key(Key.generate().with_release(PART), "another")
        assert registry.keys.list_ids() == [KEY.id]
    assert (tmp_path / "vault.key").exists() == bool(replacement)


def test_repeated_registration_only_adds_releases(open_registry):
    extended_key = KEY.with_release(PART)
    with open_registry() as registry:
        for key in (KEY, extended_key, KEY):
            registry.keys.register_key(key, "owner")
        assert registry.keys.get_key(KEY.id).key == extended_key
        forked_key = KEY.with_release(PART.model_copy(update={"pool": "33" * 32}))
        with pytest.raises(RegistryError, match="releases differ"):
            registry.keys.register_key(forked_key, "owner")
        with pytest.raises(RegistryError, match="already registered to owner"):
            registry.keys.register_key(KEY, "someone else")


def test_repeatedly_crashing_candidate_is_quarantined(open_registry):
    with open_registry() as registry:
        registry.candidates.add_locations([LOCATION])
        attempts = [registry.candidates.begin_attempt(1) for _ in range(MAX_INTERRUPTIONS + 1)]
        assert attempts == [True] * MAX_INTERRUPTIONS + [False]
        assert registry.candidates.list_due("http://hub", 0, 10) == []
        assert (
            registry.measure_coverage().examples["set_aside"][0].reason_message
            == "reading it was interrupted"
        )


def test_failing_candidate_backs_off_until_reset(open_registry):
    with open_registry() as registry:
        candidates = registry.candidates
        candidates.add_locations([LOCATION])
        reason = SkipReason(SkipCode.FETCH_FAILED, "the Hub failed")
        due_flags = []
        for _ in range(MAX_FAILURES):
            assert candidates.begin_attempt(1)
            candidates.schedule_retry(1, reason, timedelta(minutes=10))
            due_flags.append(bool(candidates.list_due("http://hub", 0, 10)))
        assert due_flags == [True] + [False] * (MAX_FAILURES - 1)
        assert registry.measure_coverage().untested_counts == {"failed": 1}
        candidates.reset_failures("http://hub", full=False)
        assert candidates.list_due("http://hub", 0, 10)


def test_rollback_restores_the_crash_count(open_registry):
    with open_registry() as registry:
        registry.candidates.add_locations([LOCATION])
        registry.candidates.begin_attempt(1)
        assert registry.candidates.list_interrupted("http://hub")
        registry.candidates.rollback_attempts()
        (candidate,) = registry.candidates.list_due("http://hub", 0, 10)
        assert candidate.skip_reason is None


def test_crashing_base_gets_another_attempt_after_the_cooldown(open_registry, monkeypatch):
    with open_registry() as registry:
        attempts = [
            registry.base_loads.begin_attempt("a") for _ in range(MAX_LOAD_INTERRUPTIONS + 1)
        ]
        assert attempts == [True] * MAX_LOAD_INTERRUPTIONS + [False]
        monkeypatch.setattr("registry.retries._COOLDOWN", timedelta(0))
        assert registry.base_loads.begin_attempt("a")


def test_newer_or_damaged_database_is_not_modified(open_registry, tmp_path):
    with open_registry():
        pass
    connection = sqlite3.connect(tmp_path / "registry.sqlite")
    assert connection.execute("PRAGMA user_version").fetchone() == (SCHEMA_VERSION,)
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    connection.close()
    with pytest.raises(RegistryError, match="newer LoRAGuard"):
        open_registry()
    (tmp_path / "registry.sqlite").write_text("not a database" * 100)
    with pytest.raises(RegistryError, match="cannot open"):
        open_registry()
    assert (tmp_path / "registry.sqlite").read_text() == "not a database" * 100
