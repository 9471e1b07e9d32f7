"""What a crawl records besides candidates: each host's checkpoint and cursor, and skipped files."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from registry.candidates import Location
from registry.database import Store, format_timestamp
from watermarking.errors import SkipCode, SkipReason

SkippedFile = tuple[Location, SkipReason]

_UPSERT_SKIP_SQL = """
INSERT INTO skipped_files (hub, repo, commit_sha, path, reason_code, problem, seen_at)
SELECT :hub, :repo, :commit, :path, :code, :message, :now WHERE {condition}
ON CONFLICT DO UPDATE SET commit_sha = :commit, reason_code = :code, problem = :message,
    seen_at = :now
WHERE commit_sha != :commit
"""
_COMMITS_SQL = "SELECT commit_sha FROM candidates WHERE (hub, repo, path) = (:hub, :repo, :path)"


class TimeRange(NamedTuple):
    """Every repo last modified between these times has been listed."""

    start: datetime
    end: datetime


class CrawlPass(NamedTuple):
    """One traversal of the listing, from its newest repo back to `cutoff`."""

    since: datetime
    """The start of the covered range once the pass is complete."""
    cutoff: datetime
    started_at: datetime
    newest_modified_at: datetime
    cursor: str

    @property
    def is_full_recrawl(self) -> bool:
        """Whether it relies on no earlier pass."""
        return self.cutoff <= self.since


class CrawlStore(Store):
    def get_covered_range(self, hub: str) -> TimeRange | None:
        sql = "SELECT covered_from, covered_to FROM crawls WHERE hub = ?"
        row = self._db.execute(sql, [hub]).fetchone()
        return row and TimeRange(*map(datetime.fromisoformat, row))

    def get_last_recrawl_time(self, hub: str) -> datetime | None:
        row = self._db.execute("SELECT swept_at FROM crawls WHERE hub = ?", [hub]).fetchone()
        return datetime.fromisoformat(row[0]) if row and row[0] else None

    def get_unfinished_pass(self, hub: str) -> CrawlPass | None:
        sql = "SELECT since, cutoff, started, newest, next_url FROM passes WHERE hub = ?"
        row = self._db.execute(sql, [hub]).fetchone()
        return row and CrawlPass._make([*map(datetime.fromisoformat, row[:4]), row[4]])

    def save_pass(self, hub: str, crawl_pass: CrawlPass) -> None:
        values = [hub, *map(format_timestamp, crawl_pass[:4]), crawl_pass.cursor]
        self._db.execute("INSERT OR REPLACE INTO passes VALUES (?, ?, ?, ?, ?, ?)", values)

    def discard_pass(self, hub: str) -> None:
        self._db.execute("DELETE FROM passes WHERE hub = ?", [hub])

    def finish_pass(self, hub: str, crawl_pass: CrawlPass, covered: TimeRange) -> None:
        recrawled_at = format_timestamp() if crawl_pass.is_full_recrawl else None
        started_at = format_timestamp(crawl_pass.started_at)
        with self._db.write_transaction():
            self._db.execute(
                """INSERT INTO crawls VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                    covered_from = excluded.covered_from, covered_to = excluded.covered_to,
                    swept_at = coalesce(excluded.swept_at, swept_at),
                    finished_at = excluded.finished_at""",
                [hub, *map(format_timestamp, covered), recrawled_at, started_at],
            )
            self.discard_pass(hub)


class SkippedFileStore(Store):
    """Files that could contain weights and were not read as adapters, such as archives.

    A Hub has millions, so a repo and path have one row, and SQL triggers count the rows by code.
    """

    def add_listed(self, files: Iterable[SkippedFile]) -> list[SkippedFile]:
        """Record files that are skipped by name. Return those not yet recorded at their commit."""
        # A file that an earlier scan read, as `scan --full` does, already has a result.
        condition = f"NOT EXISTS ({_COMMITS_SQL} AND commit_sha = :commit)"
        with self._db.write_transaction():
            return [file for file in files if self._upsert_file(condition, *file)]

    def add_fetched(self, location: Location, reason: SkipReason) -> None:
        """Record a candidate that is not an adapter, unless a later commit supersedes it."""
        self._upsert_file(f":commit = ({_COMMITS_SQL} ORDER BY id DESC LIMIT 1)", location, reason)

    def count_by_code(self) -> Counter[str]:
        rows = self._db.execute("SELECT * FROM skipped_totals WHERE file_count > 0")
        return Counter(dict(rows))

    def list_files(self, code: str, limit: int | None) -> list[SkippedFile]:
        """Return the first `limit` files with this code, or all of them if `limit` is None."""
        sql = """SELECT hub, repo, commit_sha, path, problem FROM skipped_files
            WHERE reason_code = ? ORDER BY id LIMIT coalesce(?, -1)"""
        rows = self._db.execute(sql, [code, limit])
        return [(Location(*row[:4]), SkipReason(SkipCode(code), row[4])) for row in rows]

    def _upsert_file(self, condition: str, location: Location, reason: SkipReason) -> bool:
        sql = _UPSERT_SKIP_SQL.format(condition=condition)
        parameters = vars(location) | vars(reason) | {"now": format_timestamp()}
        return bool(self._db.execute(sql, parameters).rowcount)
