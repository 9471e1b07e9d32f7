"""Migrating a registry of schema version 4, and backing one up."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from fixtures.demo import COMMAND
from fixtures.dialects import save_tensors
from fixtures.scans import get_match_verdicts, get_reason_codes, register_key, run_scan
from fixtures.tags import make_realistic_adapter
from safetensors.torch import load_file
from sqlite_utils import Database

from registry.migrations import migrations
from scanner.settings import load_settings

VERSION_2 = Path(__file__).parents[1] / "formats/version2"
WEIGHTS = "adapter_model.safetensors"


def downgrade_to_schema_4(home, statements):
    """Rebuild the registry with the rows and columns that schema 4 has, then run `statements`."""
    source = (home / "registry.sqlite").rename(home.parent / "current.sqlite")
    with Database(home / "registry.sqlite") as db:
        migrations.apply(db, stop_before="m005_skip_reasons_and_retests")
        db.attach("source", source)
        for table in db.tables:
            if "sqlite_" not in table.name:
                names = ", ".join(column.name for column in table.columns)
                db.execute(f"INSERT INTO {table.name} SELECT {names} FROM source.{table.name}")
        db.conn.commit()
        db.executescript(f"{statements}; PRAGMA user_version = 4;")


def test_status_backs_up_an_old_registry_before_migrating_it(cli, home):
    home.mkdir()
    with closing(sqlite3.connect(home / "registry.sqlite")) as connection:
        connection.executescript((VERSION_2 / "registry.sql").read_text())
        expected_dump = sorted(connection.iterdump())
    exit_code, (status_line,), (message,) = cli("status", "--json")
    assert exit_code == 0 and json.loads(status_line)["keys"] == 1
    (backup_path,) = home.glob("*.backup.sqlite")
    assert message.endswith(str(backup_path))
    assert backup_path.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(backup_path)) as connection:
        assert sorted(connection.iterdump()) == expected_dump
    assert cli("status")[2] == [] and len(list(home.glob("*.backup.sqlite"))) == 1


def test_new_registry_needs_no_backup(cli, home):
    assert cli("status")[2] == [] and not list(home.glob("*backup*"))


def test_scan_after_migration_corrects_old_results_and_keeps_statuses(
    tagged, hub, cli, home, start_portal
):
    register_key(cli, tagged)
    hub.publish("thief/copy", tagged.marked)
    hub.publish("good/accused", make_realistic_adapter(1))
    weights = hub.publish("thief/matrix", make_realistic_adapter(2)) / WEIGHTS
    name, update = next(iter(tagged.marked.updates.items()))
    matrices = {f"base_model.model.{name}.base_layer.weight": update.up @ update.down}
    save_tensors(load_file(weights) | matrices, weights)
    save_tensors({"vector": torch.ones(3)}, hub.root / "thief/plain/embedding.safetensors")
    shutil.make_archive(hub.root / "thief/archive/style", "zip", tagged.directory / "marked")
    run_scan(cli)
    expected_codes = get_reason_codes(cli)
    assert len(expected_codes) == 3
    commitment = tagged.key.releases[0].commitment
    with load_settings().open_registry() as registry:
        disclosures = {0: registry.keys.record_disclosure(commitment, 0)}
        content_hash = registry.matches.get_match(1).content_hash
        first_seen_at = registry.candidates.get_content(content_hash).first_seen_at
    # Schema 4 stored no partial results or skips, and allowed a match from an underflowed sum.
    downgrade_to_schema_4(
        home,
        """UPDATE results SET outcome = json_remove(outcome, '$.gap');
        UPDATE candidates SET problem = NULL;
        UPDATE results
        SET outcome = json_set(outcome, '$.trials[0].shares.0', json('[1e-20, 1e-45]'))
        WHERE content_hash = (SELECT content_hash FROM candidates WHERE repo = 'good/accused');
        INSERT INTO matches (candidate_id, key_id, release_number, verdict, log10_p, found_at)
        SELECT candidates.id, keys.id, 1, 'match', -926, seen_at FROM candidates, keys
        WHERE repo = 'good/accused';
        INSERT INTO messages (uid, owner_id, match_id, event, channel, created_at, due_at)
        SELECT 'unsent', 1, id, 'match.found', 'email', found_at, found_at FROM matches
        WHERE log10_p = -926;
        UPDATE matches SET status = 'reported'""",
    )

    assert get_match_verdicts(cli) == {"thief/copy": "match", "good/accused": "untested"}
    with load_settings().open_registry() as registry:
        assert registry.outbox.claim_next() is None
    run_scan(cli)
    assert get_match_verdicts(cli) == {"thief/copy": "match", "good/accused": "no_match"}
    assert get_reason_codes(cli) == expected_codes
    with load_settings().open_registry() as registry:
        assert [match.status for match in registry.matches.list_all()] == ["reported"] * 2
        assert registry.keys.get_disclosures(commitment) == disclosures
        assert registry.candidates.get_content(content_hash).first_seen_at == first_seen_at
        withdrawn_id = registry.matches.list_all()[1].id
    assert "withdrawn" in cli("matches")[1][1]
    pages = start_portal().create_user("An Owner").pages
    assert "withdrawn" in pages.get(f"/matches/{withdrawn_id}").text
    assert run_scan(cli)[1].endswith("ran 0 tests: nothing new.")


def test_backup_and_restore_stream_through_a_dash(tagged, cli, tmp_path, monkeypatch):
    register_key(cli, tagged)
    monkeypatch.chdir(tmp_path)
    backup = subprocess.run([COMMAND, "backup", "-"], capture_output=True, check=True, timeout=60)
    assert not (tmp_path / "-").exists()
    monkeypatch.setenv("LORAGUARD_HOME", str(tmp_path / "restored"))
    subprocess.run([COMMAND, "restore", "-"], input=backup.stdout, check=True, timeout=60)
    with load_settings().open_registry() as registry:
        assert registry.keys.get_key(tagged.key.id).key == tagged.key


def test_backup_is_not_streamed_to_a_terminal(tagged, cli, monkeypatch):
    register_key(cli, tagged)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    exit_code, lines, (message,) = cli("backup", "-")
    assert (exit_code, lines) == (2, []) and "stdout is a terminal" in message


@pytest.mark.parametrize(
    "arguments",
    [
        ["embed", "{original}", "--weights-only", "--key", "-", "--out", "marked"],
        ["embed", "{original}", "--weights-only", "--key", "new.key", "--out=-"],
        ["withhold", "{key}", "--out", "-"],
        ["report", "1", "--out", "-"],
    ],
)
def test_other_commands_reject_a_dash_as_a_path(tagged, cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    paths = {"original": tagged.directory / "original", "key": tagged.key_path}
    exit_code, _, errors = cli(*(argument.format(**paths) for argument in arguments))
    assert exit_code == 2 and "cannot use -" in errors[0]
    assert list(tmp_path.iterdir()) == []
