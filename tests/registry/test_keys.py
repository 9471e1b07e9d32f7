"""Keys that are withheld in part, completed later, or deleted."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from fixtures.evidence import list_matches, list_secrets, override_field
from fixtures.tags import create_tagged_adapter, make_realistic_adapter

from registry.database import RegistryError
from registry.targets import list_targets
from scanner.scan.crawler import Crawler
from scanner.scan.file_cache import FileCache
from scanner.scan.weight_stage import WeightStage
from scanner.settings import load_settings
from watermarking.errors import KeyFileError
from watermarking.keys.carriers import Carrier, PacketCarriers, TagPart
from watermarking.keys.copies import strip_carriers
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key


def query_registry(home, sql):
    with closing(sqlite3.connect(home / "registry.sqlite")) as connection:
        return connection.execute(sql).fetchall()


def read_database_bytes(home):
    return b"".join(path.read_bytes() for path in home.glob("registry.sqlite*"))


def read_ciphertext_fragments(home, key_id):
    ((ciphertext,),) = query_registry(home, f"SELECT sealed FROM keys WHERE id = '{key_id}'")
    return [ciphertext[start : start + 16] for start in range(0, len(ciphertext) - 16, 9973)]


def test_key_with_zero_carrier_is_rejected(tagged, tmp_path):
    first_packet, *other_packets = tagged.key.releases[0].tag.packets
    carrier = first_packet.carriers[0]
    zero_carrier = Carrier.from_rows(
        carrier.module, 0 * carrier.decode_right_rows(), carrier.decode_left_rows()
    )
    invalid_tag = TagPart(
        packets=(
            PacketCarriers(carriers=(zero_carrier, *first_packet.carriers[1:])),
            *other_packets,
        )
    )
    with (
        load_settings(home=tmp_path).open_registry() as registry,
        pytest.raises(RegistryError, match="carrier of zeros"),
    ):
        registry.keys.register_key(Key.generate().with_release(None, tag=invalid_tag), "Owner")


def test_decrypt_all_reads_a_snapshot_during_deletion(tagged, monkeypatch):
    part = tagged.key.releases[0].tag
    settings = load_settings()
    keys = [Key.generate().with_release(None, tag=part) for _ in range(2)]
    with settings.open_registry() as scan_registry, settings.open_registry() as portal_registry:
        for key in keys:
            portal_registry.keys.register_key(key, "Owner")
        get_key = scan_registry.keys.get_key
        monkeypatch.setattr(
            scan_registry.keys,
            "get_key",
            lambda key_id: portal_registry.keys.delete_key(keys[1].id) or get_key(key_id),
        )
        assert [*scan_registry.keys.decrypt_all({}).values()] == keys
        assert [*scan_registry.keys.decrypt_all({}).values()] == keys[:1]


def test_withheld_tag_keeps_commitment_and_can_be_added_later(text_mark, hub, cli, home, tmp_path):
    cli("withhold", text_mark.key_path, "--out", tmp_path / "withheld")
    withheld_key = load_key(tmp_path / "withheld")
    assert [packet.hash for packet in withheld_key.derive_packets(withheld_key.releases[0])] == [
        packet.hash for packet in text_mark.packets
    ]
    assert "carriers" not in (tmp_path / "withheld").read_text()

    _, lines, _ = cli("register", text_mark.key_path, "--owner", "An Owner", "--triggers-only")
    assert "  - None of your adapter's weights." in lines
    with load_settings().open_registry() as registry:
        (stored_release,) = registry.keys.get_key(withheld_key.id).key.releases
    assert (
        not stored_release.tag and stored_release.commitment == text_mark.key.releases[0].commitment
    )
    hub.publish("thief/copy", text_mark.marked)
    cli("scan")
    assert query_registry(home, "SELECT test FROM results") == [("triggers",)] and list_matches(cli)

    cli("register", text_mark.key_path, "--owner", "An Owner")
    with load_settings().open_registry() as registry:
        # Simulate a scan that loaded the key before the registration.
        registry.results.enqueue_tests(list_targets(withheld_key))
    cli("scan")
    assert query_registry(home, "SELECT test FROM results WHERE outcome NOTNULL ORDER BY id") == [
        ("triggers",),
        ("tag",),
    ]


def test_tag_only_key_cannot_be_withheld(tagged):
    with pytest.raises(KeyFileError, match="only a tag"):
        strip_carriers(tagged.key)


@pytest.fixture(scope="module")
def other_mark(tmp_path_factory):
    return create_tagged_adapter(make_realistic_adapter(1), tmp_path_factory.mktemp("other"))


@pytest.mark.parametrize(
    ("stage_class", "method_name"),
    [(Crawler, "crawl"), (WeightStage, "run_tests"), (FileCache, "open_file")],
)
def test_key_deleted_during_scan_leaves_no_rows_and_scan_continues(
    tagged, other_mark, hub, cli, home, monkeypatch, stage_class, method_name
):
    settings = load_settings()
    for mark, owner in ((tagged, "Deleted Owner"), (other_mark, "Other Owner")):
        cli("register", mark.key_path, "--owner", owner)
    for index in range(3):
        hub.publish(f"thief/v{index}", (tagged.marked + other_mark.marked) * (index + 1))
    commitment = tagged.key.releases[0].commitment
    fragments = read_ciphertext_fragments(home, tagged.key.id)
    original_method = getattr(stage_class, method_name)

    def delete_key_and_call(*arguments, **options):
        with settings.open_registry() as registry:
            registry.keys.record_disclosure(commitment, 2)
            registry.keys.delete_key(tagged.key.id)
        return original_method(*arguments, **options)

    with monkeypatch.context() as patched:
        patched.setattr(stage_class, method_name, delete_key_and_call)
        assert cli("scan")[0] == 0
    assert [match["owner"] for match in list_matches(cli).values()] == ["Other Owner"] * 3
    assert query_registry(home, "SELECT count(*), count(outcome) FROM results") == [(3, 3)]
    assert query_registry(home, "SELECT tests_total, tests_unfinished FROM releases") == [(3, 0)]
    assert query_registry(home, "SELECT id FROM keys") == [(other_mark.key.id,)]
    database_bytes = read_database_bytes(home)
    assert not any(fragment in database_bytes for fragment in fragments)

    cli("register", tagged.key_path, "--owner", "Deleted Owner")
    cli("scan")
    assert query_registry(home, "SELECT count(*) FROM matches") == [(6,)]
    with settings.open_registry() as registry:
        assert list(registry.keys.get_disclosures(commitment)) == [2], (
            "a disclosure outlives its key"
        )
    database_bytes = read_database_bytes(home)
    assert not [text for text in list_secrets(tagged.key) if text.encode() in database_bytes]


@pytest.mark.parametrize("year", [1, 9999])
def test_key_with_implausible_date_is_rejected(tagged, year):
    release = override_field(tagged.key.releases[0], created_at=datetime(year, 1, 1, tzinfo=UTC))
    with load_settings().open_registry() as registry, pytest.raises(RegistryError, match="clock"):
        registry.keys.register_key(override_field(tagged.key, releases=(release,)), "An Owner")


def test_deletion_erases_every_ciphertext_from_disk(tagged, home):
    with load_settings().open_registry() as registry:
        fragments = []
        for _ in range(2):
            registry.keys.register_key(tagged.key, "An Owner")
            fragments += read_ciphertext_fragments(home, tagged.key.id)
        # The search must find the key before the deletion, or it could not fail afterward.
        database_bytes = read_database_bytes(home)
        assert sum(fragment in database_bytes for fragment in fragments) > 0.4 * len(fragments)
        registry.keys.delete_key(tagged.key.id)
        database_bytes = read_database_bytes(home)
    assert not any(fragment in database_bytes for fragment in fragments)
