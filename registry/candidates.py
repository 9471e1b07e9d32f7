"""The queue of files that a host has listed, by repo, commit and path, and their contents."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, Self

from registry.database import format_timestamp, parse_skip_reason
from registry.retries import MAX_FAILURES, RetryQueue
from watermarking.errors import SkipCode, SkipReason
from watermarking.keys.derivation import compute_digest, encode_canonical_json
from watermarking.records import Layout

PermanentFailure = Literal["gated", "disabled", "gone", "renamed", "too_large", "unreadable"]

_IS_DUE_SQL = "hub = ? AND state = 'listed' AND coalesce(retry_at, '') <= ?"
_INTERRUPTED = SkipReason(SkipCode.PENDING, "reading it was interrupted")
_QUARANTINED = SkipReason(SkipCode.QUARANTINED, _INTERRUPTED.message)


@dataclass(frozen=True)
class Location:
    hub: str
    repo: str
    commit: str
    path: str


@dataclass(frozen=True)
class Candidate:
    id: int
    location: Location
    content_hash: str | None
    state: str
    """`listed`, `read`, `failed`, `set_aside`, a PermanentFailure, or `other` (not an adapter)."""
    skip_reason: SkipReason | None

    @property
    def is_unattempted(self) -> bool:
        """True after a fetch only if the scan was stopped or its disk budget was exhausted."""
        return self.state == "listed" and not self.skip_reason


@dataclass(frozen=True)
class ArtifactHashes:
    """The identity of an adapter's bytes. It includes the config, which sets the scale."""

    weights_sha256: str
    config_sha256: str | None

    @classmethod
    def from_config(cls, weights_sha256: str, config: bytes | None) -> Self:
        return cls(weights_sha256, None if config is None else hashlib.sha256(config).hexdigest())

    @property
    def hash(self) -> str:
        return compute_digest("content", [self.weights_sha256, self.config_sha256])


@dataclass(frozen=True)
class ContentRecord:
    hashes: ArtifactHashes
    first_seen_at: datetime
    skip_reason: SkipReason | None
    """Why the file could not be read."""
    partial_reason: SkipReason | None
    """Why its layout may omit some of its tensors."""
    layout_ids: tuple[int | None, int | None]
    """The layouts of its low-rank modules, and of the matrices that it stores in full."""


def scope_source_id(repo: str, source_id: str) -> str:
    """Return the id for a conclusion from unhashed bytes, which is valid only within `repo`."""
    return f"{repo}:{source_id}"


class CandidateStore(RetryQueue):
    _table = "candidates"
    _message_column = "problem"

    def add_locations(
        self, locations: Iterable[Location], creation_times: Mapping[str, datetime] | None = None
    ) -> None:
        """Queue the `locations` that are new. `creation_times` is keyed by repo."""
        now = format_timestamp()
        times = {repo: format_timestamp(time) for repo, time in (creation_times or {}).items()}
        with self._db.write_transaction():
            self._db.executemany(
                """INSERT INTO candidates (hub, repo, commit_sha, path, seen_at, repo_created_at)
                VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
                SET repo_created_at = coalesce(repo_created_at, excluded.repo_created_at),
                    state = iif(state = 'renamed', 'listed', state)
                WHERE repo_created_at ISNULL OR state = 'renamed' """,
                [(*vars(file).values(), now, times.get(file.repo)) for file in locations],
            )

    def get_candidate(self, candidate_id: int) -> Candidate:
        return self._select_candidates("id = ?", candidate_id)[0]

    def list_due(
        self, hub: str, cursor: int, limit: int, *, newest_first: bool = False
    ) -> list[Candidate]:
        """List the candidates beyond the id `cursor` that are due and may be fetched in a batch."""
        order = "id < ? ORDER BY id DESC" if newest_first else "id > ? ORDER BY id"
        where = f"{_IS_DUE_SQL} AND interruptions = 0 AND {order} LIMIT ?"
        return self._select_candidates(where, hub, format_timestamp(), cursor, limit)

    def list_interrupted(self, hub: str) -> list[Candidate]:
        """List the candidates that were in progress during a crash, by ascending crash count."""
        where = f"{_IS_DUE_SQL} AND interruptions > 0 ORDER BY interruptions, id"
        return self._select_candidates(where, hub, format_timestamp())

    def list_by_content(self, content_hash: str) -> list[Candidate]:
        return self._select_candidates("content_hash = ? ORDER BY id", content_hash)

    def get_first_seen_at(self, location: Location, content_hash: str) -> datetime | None:
        """Return when the content was first listed at this hub, repo and path, in any commit."""
        sql = """SELECT min(seen_at) FROM candidates
            WHERE content_hash = :hash AND repo = :repo AND +hub = :hub AND path = :path"""
        (seen_at,) = self._db.execute(sql, vars(location) | {"hash": content_hash}).fetchone()
        return datetime.fromisoformat(seen_at) if seen_at else None

    def list_sources(self, content_hash: str, hub: str) -> list[Candidate]:
        """List the candidates from which a content may still be fetched, newest first."""
        where = "content_hash = ? AND +hub = ? AND +state IN ('read', 'listed') ORDER BY id DESC"
        return self._select_candidates(where, content_hash, hub)

    def find_duplicate(self, hub: str, source_id: str) -> Candidate | None:
        """Find a processed candidate for whose files `hub` reported the same hashes."""
        where = "source_id = ? AND +hub = ? ORDER BY id DESC LIMIT 1"
        return next(iter(self._select_candidates(where, source_id, hub)), None)

    def begin_attempt(self, candidate_id: int) -> bool:
        """Increment the crash count, or quarantine at the limit. Return whether to fetch."""
        if not self._increment_crash_count(candidate_id, _INTERRUPTED):
            self.end_attempt(candidate_id, _QUARANTINED, state="set_aside")
        return self.get_candidate(candidate_id).state == "listed"

    def record_permanent_failure(
        self, candidate_id: int, reason: SkipReason, state: PermanentFailure
    ) -> None:
        self.end_attempt(candidate_id, reason, state=state)

    def schedule_retry(self, row_id: int, reason: SkipReason, interval: timedelta) -> None:
        """Retry with backoff. After `MAX_FAILURES`, only `reset_failures` requeues it."""
        with self._db.write_transaction():
            super().schedule_retry(row_id, reason, interval)
            sql = "UPDATE candidates SET state = 'failed' WHERE id = ? AND failures >= ?"
            self._db.execute(sql, [row_id, MAX_FAILURES])

    def reset_failures(self, hub: str, *, full: bool) -> None:
        """Requeue failed candidates, since a repo may have become accessible.

        `full` adds those that are quarantined, too large or unreadable, and those that were
        skipped because of unhashed bytes, which may have been corrupted in transit.
        """
        with self._db.write_transaction():
            if full:
                unverified_files = self._db.execute(
                    """UPDATE candidates SET state = 'listed', source_id = NULL, problem = NULL
                    WHERE hub = ? AND state = 'other' AND instr(source_id, repo || ':') = 1
                    RETURNING hub, repo, path, commit_sha""",
                    [hub],
                ).fetchall()
                sql = "DELETE FROM skipped_files WHERE (hub, repo, path, commit_sha) = (?, ?, ?, ?)"
                self._db.executemany(sql, unverified_files)
            self._db.execute(
                """UPDATE candidates SET state = 'listed', retry_at = NULL, failures = 0,
                    interruptions = iif(state = 'set_aside', 0, interruptions)
                WHERE hub = ? AND (
                    state IN ('listed', 'gated', 'disabled', 'gone', 'failed')
                    OR ? AND state IN ('set_aside', 'too_large', 'unreadable')
                )""",
                [hub, full],
            )

    def link_content(self, candidate_id: int, content_hash: str, source_id: str) -> None:
        columns = {"state": "read", "content_hash": content_hash, "source_id": source_id}
        self.end_attempt(candidate_id, None, **columns)

    def record_non_adapter(self, candidate_id: int, reason: SkipReason, source_id: str) -> None:
        self.end_attempt(candidate_id, reason, state="other", source_id=source_id)

    def add_unreadable_content(self, content: ArtifactHashes, reason: SkipReason) -> None:
        """Record a read failure, unless an earlier read succeeded: its results must remain."""
        previous_record = self.get_content(content.hash)
        if not previous_record or previous_record.skip_reason:
            self._upsert_content(content, (None, None), reason.message, reason.code, None)

    def add_content(
        self, content: ArtifactHashes, layout: Layout, whole_matrices: Layout, omission: str | None
    ) -> None:
        """Record a readable content. `omission` describes tensors that `layout` does not cover.

        A known content keeps its `first_seen_at`. If its modules have changed, its results are
        deleted and its tests are requeued.
        """
        with self._db.write_transaction():
            previous_record = self.get_content(content.hash)
            matrices_id = self._add_layout(whole_matrices) if whole_matrices else None
            layout_ids = self._add_layout(layout), matrices_id
            self._upsert_content(content, layout_ids, None, None, omission)
            if previous_record and previous_record.layout_ids != layout_ids:
                self._db.execute("DELETE FROM results WHERE content_hash = ?", [content.hash])
                sql = """UPDATE releases SET queued_through
                    = min(queued_through, (SELECT id - 1 FROM contents WHERE hash = ?))"""
                self._db.execute(sql, [content.hash])

    def get_content(self, content_hash: str) -> ContentRecord | None:
        row = self._db.execute(
            """SELECT weights_sha256, config_sha256, first_seen_at, problem,
                coalesce(reason_code, 'unreadable'), gap, layout_id, whole_matrices_id
            FROM contents WHERE hash = ?""",
            [content_hash],
        ).fetchone()
        return row and ContentRecord(
            hashes=ArtifactHashes(*row[:2]),
            first_seen_at=datetime.fromisoformat(row[2]),
            skip_reason=parse_skip_reason(row[4], row[3]),
            partial_reason=parse_skip_reason(SkipCode.PARTLY_APPLIED, row[5]),
            layout_ids=row[6:],
        )

    def get_layout(self, layout_id: int | None) -> Layout:
        if layout_id is None:
            return {}
        row = self._db.execute("SELECT modules FROM layouts WHERE id = ?", [layout_id]).fetchone()
        return {name: (shape[0], shape[1]) for name, shape in json.loads(row[0]).items()}

    def _upsert_content(
        self, content: ArtifactHashes, layout_ids: tuple[int | None, ...], *reasons: str | None
    ) -> None:
        hashes = content.hash, content.weights_sha256, content.config_sha256
        self._db.execute(
            """INSERT INTO contents (hash, weights_sha256, config_sha256, first_seen_at,
                layout_id, whole_matrices_id, problem, reason_code, gap)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE
            SET layout_id = ?5, whole_matrices_id = ?6, problem = ?7, reason_code = ?8, gap = ?9""",
            [*hashes, format_timestamp(), *layout_ids, *reasons],
        )

    def _add_layout(self, layout: Layout) -> int:
        digest = compute_digest("layout", layout)
        sql = "INSERT OR IGNORE INTO layouts (digest, modules) VALUES (?, ?)"
        self._db.execute(sql, [digest, encode_canonical_json(layout).decode()])
        cursor = self._db.execute("SELECT id FROM layouts WHERE digest = ?", [digest])
        return int(cursor.fetchone()[0])

    def _select_candidates(self, where: str, *parameters: object) -> list[Candidate]:
        sql = """SELECT id, hub, repo, commit_sha, path, content_hash, state, reason_code, problem
            FROM candidates WHERE """
        return [
            Candidate(row[0], Location(*row[1:5]), row[5], row[6], parse_skip_reason(*row[7:]))
            for row in self._db.execute(sql + where, parameters)
        ]
