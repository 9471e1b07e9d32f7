"""The schema. A released migration never changes: append another, and raise SCHEMA_VERSION."""

import logging
import os
import sqlite3
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from sqlite_utils import Database, Migrations

migrations = Migrations("loraguard")
log = logging.getLogger("loraguard.registry")

_FIRST_SCHEMA = """
CREATE TABLE owners (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    created_at TEXT NOT NULL
);
CREATE TABLE keys (
    id TEXT PRIMARY KEY,
    owner_id INTEGER NOT NULL REFERENCES owners,
    sealed BLOB NOT NULL,
    registered_at TEXT NOT NULL
);
CREATE TABLE allowances (
    key_id TEXT NOT NULL REFERENCES keys ON DELETE CASCADE,
    name TEXT NOT NULL COLLATE NOCASE,
    PRIMARY KEY (key_id, name)
);
CREATE TABLE releases (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key_id TEXT NOT NULL REFERENCES keys ON DELETE CASCADE,
    number INTEGER NOT NULL,
    commitment TEXT NOT NULL UNIQUE,
    created_at TEXT NOT NULL,
    queued_through INTEGER NOT NULL DEFAULT 0,
    UNIQUE (key_id, number)
);
CREATE TABLE openings (
    commitment TEXT NOT NULL,
    packet INTEGER NOT NULL,
    opened_at TEXT NOT NULL,
    PRIMARY KEY (commitment, packet)
);
CREATE TABLE crawls (
    hub TEXT PRIMARY KEY,
    covered_from TEXT NOT NULL,
    covered_to TEXT NOT NULL
);
CREATE TABLE layouts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest TEXT NOT NULL UNIQUE,
    modules TEXT NOT NULL
);
CREATE TABLE contents (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    hash TEXT NOT NULL UNIQUE,
    weights_sha256 TEXT NOT NULL,
    config_sha256 TEXT,
    layout_id INTEGER REFERENCES layouts,
    problem TEXT,
    first_seen_at TEXT NOT NULL,
    CHECK ((layout_id IS NULL) != (problem IS NULL))
);
CREATE TABLE candidates (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    hub TEXT NOT NULL,
    repo TEXT NOT NULL,
    commit_sha TEXT NOT NULL,
    path TEXT NOT NULL,
    seen_at TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'listed',
    interruptions INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    retry_at TEXT,
    problem TEXT,
    source_id TEXT,
    content_hash TEXT REFERENCES contents (hash),
    UNIQUE (hub, repo, commit_sha, path)
);
CREATE INDEX candidates_by_state ON candidates (hub, state, id);
CREATE INDEX candidates_by_source ON candidates (source_id);
CREATE INDEX candidates_by_content ON candidates (content_hash, repo);
CREATE TABLE results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    content_hash TEXT NOT NULL REFERENCES contents (hash),
    release_id INTEGER NOT NULL REFERENCES releases ON DELETE CASCADE,
    test TEXT NOT NULL,
    outcome TEXT,
    delay TEXT,
    interruptions INTEGER NOT NULL DEFAULT 0,
    tested_at TEXT,
    UNIQUE (content_hash, release_id, test)
);
CREATE INDEX results_owed ON results (id) WHERE outcome IS NULL;
CREATE TABLE matches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    candidate_id INTEGER NOT NULL REFERENCES candidates,
    key_id TEXT NOT NULL REFERENCES keys ON DELETE CASCADE,
    release_number INTEGER NOT NULL,
    verdict TEXT NOT NULL,
    operation TEXT,
    log10_p REAL NOT NULL,
    found_at TEXT NOT NULL,
    UNIQUE (candidate_id, key_id)
);
CREATE INDEX matches_by_key ON matches (key_id);
"""


@migrations()
def m001_first_schema(db: Database) -> None:
    db.executescript(_FIRST_SCHEMA)


@migrations()
def m002_every_dialect_and_unmarked_adapters(db: Database) -> None:
    db.executescript(
        """
        ALTER TABLE candidates ADD COLUMN repo_created_at TEXT;
        ALTER TABLE matches ADD COLUMN similarity REAL;
        ALTER TABLE matches RENAME COLUMN log10_p TO required_log10_p;
        ALTER TABLE matches ADD COLUMN log10_p REAL;
        UPDATE matches SET log10_p = required_log10_p;
        ALTER TABLE matches DROP COLUMN required_log10_p;

        -- Files that were passed over, or that could not be read, get another look.
        DELETE FROM crawls;
        UPDATE candidates SET state = 'listed', content_hash = NULL, source_id = NULL
        WHERE content_hash IN (SELECT hash FROM contents WHERE problem IS NOT NULL);
        DELETE FROM contents WHERE problem IS NOT NULL;
        """
    )


@migrations()
def m003_resumable_crawls_and_gaps(db: Database) -> None:
    db.executescript(
        """
        CREATE TABLE passes (
            hub TEXT PRIMARY KEY,
            since TEXT NOT NULL,
            cutoff TEXT NOT NULL,
            started TEXT NOT NULL,
            newest TEXT NOT NULL,
            next_url TEXT NOT NULL
        );
        ALTER TABLE crawls ADD COLUMN swept_at TEXT;
        ALTER TABLE crawls ADD COLUMN finished_at TEXT;
        ALTER TABLE contents ADD COLUMN gap TEXT;
        ALTER TABLE results ADD COLUMN failures INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE results ADD COLUMN retry_at TEXT;
        CREATE TABLE base_loads (
            fingerprint TEXT PRIMARY KEY,
            interruptions INTEGER NOT NULL,
            begun_at TEXT NOT NULL
        );
        DROP INDEX results_owed;
        CREATE INDEX results_owed ON results (release_id, test, id) WHERE outcome IS NULL;
        CREATE INDEX results_interrupted ON results (interruptions, id) WHERE interruptions > 0;
        CREATE INDEX candidates_by_file ON candidates (hub, repo, path, id);
        """
    )


_PORTAL_SCHEMA = """
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner_id INTEGER NOT NULL REFERENCES owners,
    hash TEXT NOT NULL UNIQUE,
    issued_at TEXT NOT NULL,
    revoked_at TEXT
);
CREATE TABLE sessions (
    hash TEXT PRIMARY KEY,
    token_id INTEGER NOT NULL REFERENCES tokens,
    expires_at TEXT NOT NULL
);
CREATE TABLE contacts (
    owner_id INTEGER PRIMARY KEY REFERENCES owners,
    email TEXT,
    webhook BLOB
);
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    uid TEXT NOT NULL UNIQUE,
    owner_id INTEGER NOT NULL REFERENCES owners,
    match_id INTEGER NOT NULL REFERENCES matches ON DELETE CASCADE,
    event TEXT NOT NULL,
    channel TEXT NOT NULL,
    created_at TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    due_at TEXT,
    sent_at TEXT,
    problem TEXT
);
CREATE INDEX messages_due ON messages (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX messages_by_owner ON messages (owner_id);
CREATE INDEX messages_by_match ON messages (match_id);
CREATE TABLE exports (
    match_id INTEGER PRIMARY KEY REFERENCES matches ON DELETE CASCADE,
    owner_id INTEGER NOT NULL REFERENCES owners,
    asked_at TEXT NOT NULL,
    running INTEGER NOT NULL DEFAULT TRUE,
    problem TEXT
);

ALTER TABLE keys ADD COLUMN work TEXT NOT NULL DEFAULT '{}';
-- It covers the list of keys, whose other columns lie behind megabytes of sealed key.
CREATE INDEX keys_by_owner ON keys (owner_id, id, registered_at, work);

ALTER TABLE matches ADD COLUMN status TEXT NOT NULL DEFAULT 'new';
ALTER TABLE matches ADD COLUMN announced_at TEXT;
ALTER TABLE matches ADD COLUMN looked_at TEXT;
ALTER TABLE matches ADD COLUMN gone_at TEXT;
CREATE INDEX matches_by_status ON matches (key_id, status);
CREATE INDEX matches_unannounced ON matches (id)
WHERE announced_at IS NULL AND verdict = 'match' AND status = 'new';
CREATE INDEX matches_reported ON matches (looked_at) WHERE status IN ('reported', 'removed');

CREATE INDEX candidates_unfetched ON candidates (id)
WHERE content_hash IS NULL AND problem IS NOT NULL;
CREATE INDEX candidates_waiting ON candidates (seen_at) WHERE state = 'listed';
CREATE INDEX contents_unreadable ON contents (id) WHERE coalesce(problem, gap) IS NOT NULL;
CREATE INDEX results_of_release ON results (release_id);
CREATE INDEX results_unfinished_by_release ON results (release_id)
WHERE (outcome IS NULL OR json_extract(outcome, '$.gap') IS NOT NULL);

ALTER TABLE releases ADD COLUMN requeue INTEGER NOT NULL DEFAULT FALSE;

-- Running totals, since counting a million results would take longer than a page may.
ALTER TABLE releases ADD COLUMN tests_total INTEGER NOT NULL DEFAULT 0;
ALTER TABLE releases ADD COLUMN tests_unfinished INTEGER NOT NULL DEFAULT 0;
UPDATE releases SET (tests_total, tests_unfinished) = (
    SELECT count(*), total(outcome IS NULL OR json_extract(outcome, '$.gap') IS NOT NULL)
    FROM results WHERE release_id = releases.id
);
CREATE TRIGGER total_added_test AFTER INSERT ON results BEGIN
    UPDATE releases SET tests_total = tests_total + 1, tests_unfinished = tests_unfinished
        + (NEW.outcome IS NULL OR json_extract(NEW.outcome, '$.gap') IS NOT NULL)
    WHERE id = NEW.release_id;
END;
CREATE TRIGGER total_changed_test AFTER UPDATE OF outcome ON results BEGIN
    UPDATE releases SET tests_unfinished = tests_unfinished
        + (NEW.outcome IS NULL OR json_extract(NEW.outcome, '$.gap') IS NOT NULL)
        - (OLD.outcome IS NULL OR json_extract(OLD.outcome, '$.gap') IS NOT NULL)
    WHERE id = NEW.release_id;
END;
CREATE TRIGGER total_removed_test AFTER DELETE ON results BEGIN
    UPDATE releases SET tests_total = tests_total - 1, tests_unfinished = tests_unfinished
        - (OLD.outcome IS NULL OR json_extract(OLD.outcome, '$.gap') IS NOT NULL)
    WHERE id = OLD.release_id;
END;
"""


@migrations()
def m004_owners_portal(db: Database) -> None:
    db.executescript(_PORTAL_SCHEMA)


_SKIP_REASONS_SCHEMA = """
ALTER TABLE candidates ADD COLUMN reason_code TEXT;
ALTER TABLE contents ADD COLUMN reason_code TEXT;
ALTER TABLE contents ADD COLUMN whole_matrices_id INTEGER REFERENCES layouts;
ALTER TABLE results ADD COLUMN reason_code TEXT;
ALTER TABLE releases ADD COLUMN retest INTEGER NOT NULL DEFAULT FALSE;

CREATE TABLE skipped_files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    hub TEXT NOT NULL,
    repo TEXT NOT NULL,
    commit_sha TEXT NOT NULL,
    path TEXT NOT NULL,
    reason_code TEXT NOT NULL,
    problem TEXT NOT NULL,
    seen_at TEXT NOT NULL,
    UNIQUE (hub, repo, path)
);
CREATE INDEX skipped_files_by_code ON skipped_files (reason_code);
CREATE TABLE skipped_totals (
    reason_code TEXT PRIMARY KEY,
    file_count INTEGER NOT NULL
);
CREATE TRIGGER total_added_skip AFTER INSERT ON skipped_files BEGIN
    INSERT INTO skipped_totals VALUES (NEW.reason_code, 1)
    ON CONFLICT DO UPDATE SET file_count = file_count + 1;
END;
CREATE TRIGGER total_changed_skip AFTER UPDATE OF reason_code ON skipped_files BEGIN
    UPDATE skipped_totals SET file_count = file_count - 1 WHERE reason_code = OLD.reason_code;
    INSERT INTO skipped_totals VALUES (NEW.reason_code, 1)
    ON CONFLICT DO UPDATE SET file_count = file_count + 1;
END;
CREATE TRIGGER total_removed_skip AFTER DELETE ON skipped_files BEGIN
    UPDATE skipped_totals SET file_count = file_count - 1 WHERE reason_code = OLD.reason_code;
END;
CREATE TRIGGER supersede_skip AFTER INSERT ON candidates BEGIN
    DELETE FROM skipped_files WHERE hub = NEW.hub AND repo = NEW.repo AND path = NEW.path;
END;

-- A withdrawn match is not announced, unless a later test confirms it again.
CREATE TRIGGER cancel_announcement AFTER UPDATE OF verdict ON matches
WHEN OLD.verdict = 'match' AND NEW.verdict != 'match' BEGIN
    UPDATE matches SET announced_at = NULL WHERE id = NEW.id AND EXISTS (
        SELECT 1 FROM messages WHERE match_id = NEW.id AND event = 'match.found' AND sent_at IS NULL
    );
    DELETE FROM messages WHERE match_id = NEW.id AND event = 'match.found' AND sent_at IS NULL;
END;

DROP INDEX candidates_unfetched;
CREATE INDEX candidates_unfetched ON candidates (id)
WHERE content_hash IS NULL AND problem IS NOT NULL AND state != 'other';
CREATE INDEX candidates_without_content ON candidates (id)
WHERE content_hash IS NULL AND state != 'other';

-- The next scan lists, reads and tests everything again. Contents keep their first_seen_at, which
-- decides which packets count, and candidates keep their contents, to which matches refer.
DELETE FROM crawls;
DELETE FROM passes;
UPDATE candidates SET state = 'listed', problem = NULL, source_id = NULL, retry_at = NULL,
    failures = 0, interruptions = 0
WHERE state != 'renamed';
UPDATE candidates SET reason_code = 'renamed' WHERE state = 'renamed';
UPDATE contents SET reason_code = 'unreadable' WHERE problem IS NOT NULL;
UPDATE releases SET retest = TRUE, requeue = TRUE;

-- No earlier key links its packets, so a stored tag outcome matches only on one packet alone.
UPDATE results SET outcome = json_set(outcome, '$.unlinked', json('true'))
WHERE test = 'tag' AND outcome IS NOT NULL AND content_hash IN (
    SELECT content_hash FROM candidates JOIN matches ON candidate_id = candidates.id
);

-- A tag score whose sum of squares underflowed is no basis for a verdict until it is repeated.
UPDATE matches SET verdict = 'untested', operation = NULL, log10_p = NULL WHERE EXISTS (
    SELECT 1 FROM candidates JOIN results USING (content_hash)
    JOIN releases ON releases.id = release_id,
        json_each(outcome, '$.trials') AS trial, json_each(trial.value, '$.shares') AS share
    WHERE candidates.id = matches.candidate_id AND releases.key_id = matches.key_id
    AND test = 'tag' AND json_extract(share.value, '$[0]') != 0
    AND json_extract(share.value, '$[1]') < 1e-20
);
"""


@migrations()
def m005_skip_reasons_and_retests(db: Database) -> None:
    db.executescript(_SKIP_REASONS_SCHEMA)


def migrate(path: Path, *, create_backup: bool) -> None:
    """Apply the pending migrations. With `create_backup`, first copy a non-empty database."""
    with (
        FileLock(path.with_suffix(".lock")),
        Database(sqlite3.connect(path, timeout=60), execute_plugins=False) as db,
    ):
        version = len(migrations.applied(db))
        if create_backup and version and migrations.pending(db):
            message = "Migrating %s from schema version %d. Its backup is %s"
            log.warning(message, path, version, _write_backup(db, path, version))
        db.enable_wal()
        migrations.apply(db)
        db.execute(f"PRAGMA user_version = {len(migrations.applied(db))}")


def _write_backup(db: Database, path: Path, version: int) -> Path:
    """Copy the database to a new file beside `path` that only its owner can read."""
    timestamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S%fZ")
    backup_path = path.with_name(f"{path.stem}-schema{version}-{timestamp}.backup{path.suffix}")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".loraguard-") as directory:
        staging_path = Path(directory, backup_path.name)
        staging_path.touch(mode=0o600)
        db.execute("VACUUM INTO ?", [str(staging_path)])
        with staging_path.open("rb") as file:
            os.fsync(file.fileno())
        staging_path.rename(backup_path)
    return backup_path
