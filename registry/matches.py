"""The log of matches and leads: one for each key, repo, path and content."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Literal

from registry.candidates import Location
from registry.database import MAX_ROW_ID, RegistryError, Store, format_timestamp, parse_rows
from registry.results import ResultStore
from watermarking.results.trials import Operation
from watermarking.results.verdicts import Verdict

MatchStatus = Literal["new", "dismissed", "reported", "removed"]

IS_ALLOWED_SQL = """EXISTS (
    SELECT 1 FROM allowances WHERE allowances.key_id = matches.key_id
    AND allowances.name IN (repo, substr(repo, 1, instr(repo, '/') - 1))
)"""
_SELECT_SQL = f"""
SELECT hub, repo, commit_sha, path, key_id, found_at, gone_at, matches.id, content_hash,
    (SELECT name FROM keys JOIN owners ON owners.id = owner_id WHERE keys.id = key_id),
    release_number, verdict, operation, log10_p, similarity, status,
    {IS_ALLOWED_SQL}, iif(similarity NOTNULL, repo_created_at, NULL)
FROM matches JOIN candidates ON candidates.id = candidate_id
"""  # noqa: S608 - every part is a literal.
# The date that the owner declared, or that of their oldest repo with the file.
_WORK_DATE_SQL = f"""
SELECT min(timestamp) FROM (
    SELECT created_at AS timestamp FROM releases WHERE key_id = :key
    UNION ALL
    SELECT repo_created_at FROM matches JOIN candidates ON candidates.id = candidate_id
    WHERE key_id = :key AND {IS_ALLOWED_SQL}
)"""  # noqa: S608 - every part is a literal.
# An entry keeps its verdict while all of its tests are pending.
_UPDATE_SQL = """
UPDATE matches
SET release_number = coalesce(:release, release_number), verdict = :verdict,
    operation = :operation, log10_p = :log10_p, similarity = :similarity
WHERE +key_id = :key AND candidate_id IN (SELECT id FROM candidates WHERE {condition})
AND EXISTS (
    SELECT 1 FROM results JOIN releases ON releases.id = release_id
    WHERE results.content_hash = :hash AND +releases.key_id = :key AND outcome IS NOT NULL
)
"""
# Grouped, because a later commit that leaves the file as it was is not a new match.
_INSERT_SQL = """
INSERT INTO matches
    (candidate_id, key_id, release_number, verdict, operation, log10_p, similarity, found_at)
SELECT min(candidates.id), :key, :release, :verdict, :operation, :log10_p, :similarity, :now
FROM candidates LEFT JOIN matches ON candidate_id = candidates.id AND key_id = :key
WHERE {condition}
GROUP BY hub, repo, path HAVING count(matches.id) = 0
"""
_PAGE_SQL = f"""
SELECT matches.id FROM matches JOIN candidates ON candidates.id = candidate_id
WHERE key_id = :group AND status = :status AND matches.id < :before
AND {IS_ALLOWED_SQL} = :allowed
"""  # noqa: S608 - every part is a literal.


@dataclass(frozen=True)
class Match:
    location: Location
    key_id: str
    detected_at: datetime
    removed_at: datetime | None
    """When a reported file was first detected as removed from its host."""
    id: int
    content_hash: str
    owner: str
    release_number: int
    verdict: Verdict
    operation: Operation | None
    log10_p: float | None
    similarity: float | None
    """Replaces the p-value in a lead on an unmarked adapter."""
    status: MatchStatus
    is_allowed: bool
    """Whether the repo belongs to the owner or to a licensee."""
    is_possible_source: bool
    """Whether the repo is older than an unmarked adapter, which may then derive from it."""

    @property
    def is_confirmed(self) -> bool:
        """False once a retest has withdrawn the match or lead."""
        return self.verdict in ("match", "lead")


@dataclass
class MatchStore(Store):
    _results: ResultStore

    def upsert_matches(self, content_hash: str, repo: str | None = None) -> None:
        """Update the log from a content's results, in `repo` or in all repos.

        An entry that a retest does not confirm takes the new verdict, and keeps its status.
        """
        condition = "content_hash = :hash" + (" AND repo = :repo" if repo else "")
        with self._db.write_transaction():
            for key_id, finding in self._results.get_findings(content_hash).items():
                values = vars(finding) | {"key": key_id, "hash": content_hash, "repo": repo}
                values |= {"similarity": finding.similarity, "now": format_timestamp()}
                self._db.execute(_UPDATE_SQL.format(condition=condition), values)
                if finding.verdict in ("match", "lead"):
                    self._db.execute(_INSERT_SQL.format(condition=condition), values)

    def list_all(self) -> list[Match]:
        return self._select_matches("ORDER BY matches.id", [])

    def list_in_repo(self, content_hash: str, repo: str) -> list[Match]:
        return self._select_matches("WHERE content_hash = ? AND repo = ?", [content_hash, repo])

    def list_by_content(self, content_hash: str) -> list[Match]:
        return self._select_matches("WHERE content_hash = ? ORDER BY matches.id", [content_hash])

    def list_page(
        self,
        key_ids: Iterable[str],
        status: MatchStatus,
        *,
        allowed: bool,
        before: int = MAX_ROW_ID,
    ) -> list[Match]:
        values = {"status": status, "allowed": allowed, "before": before}
        ids = [match_id for (match_id,) in self._db.select_newest_rows(_PAGE_SQL, key_ids, values)]
        clause = f"WHERE matches.id IN ({', '.join('?' * len(ids))}) ORDER BY matches.id DESC"
        return self._select_matches(clause, ids)

    def set_status(self, match_id: int, status: MatchStatus) -> None:
        sql = "UPDATE matches SET status = ?1, gone_at = iif(?1 = 'removed', gone_at, NULL)"
        self._db.execute(f"{sql} WHERE id = ?2", [status, self.get_match(match_id).id])

    def list_reported(self, hub: str, limit: int) -> list[Match]:
        """List the matches that are monitored for removal, least recently checked first."""
        where = "WHERE status IN ('reported', 'removed') AND +hub = ? ORDER BY looked_at LIMIT ?"
        return self._select_matches(where, [hub, limit])

    def record_presence(self, match_id: int, present: bool | None) -> bool:
        """Record a removal check, or a failed one as None. Return whether presence changed."""
        values = {"id": match_id, "present": present, "now": format_timestamp()}
        with self._db.write_transaction():
            self._db.execute("UPDATE matches SET looked_at = :now WHERE id = :id", values)
            cursor = self._db.execute(
                """UPDATE matches SET gone_at = iif(:present, NULL, :now),
                    status = iif(:present, 'reported', 'removed')
                WHERE id = :id AND status IN ('reported', 'removed')
                AND :present = (gone_at IS NOT NULL)""",
                values,
            )
        return bool(cursor.rowcount)

    def has_matches(self, content_hash: str) -> bool:
        sql = """SELECT 1 FROM matches JOIN candidates ON candidates.id = candidate_id
            WHERE content_hash = ?"""
        return bool(self._db.execute(sql, [content_hash]).fetchone())

    def get_match(self, match_id: int) -> Match:
        if abs(match_id) <= MAX_ROW_ID:
            for match in self._select_matches("WHERE matches.id = ?", [match_id]):
                return match
        raise RegistryError(f"there is no match with the id {match_id}")

    def _select_matches(self, clause: str, values: list[object]) -> list[Match]:
        @cache
        def get_work_date(key_id: str) -> str:
            return str(self._db.execute(_WORK_DATE_SQL, {"key": key_id}).fetchone()[0])

        matches = []
        for row in self._db.execute(_SELECT_SQL + clause, values).fetchall():
            key_id, *fields, repo_created_at = row[4:]
            is_older = bool(repo_created_at and repo_created_at < get_work_date(key_id))
            matches.append((Location(*row[:4]), key_id, *fields, is_older))
        return parse_rows(Match, matches)
